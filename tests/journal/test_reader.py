import pytest

from agent.errors import NarratorError
from agent.journal.reader import JournalReader
from agent.journal.schema import open_journal
from tests.support.journal import DAY, build_narration
from tests.support.recordings import FILMED, build_filter, write_import, write_run


def test_pages_hold_each_narration_of_a_day_and_camera_once(state_dir, writer, clock):
    write_import(writer, clock, list("abcdefg"))
    write_import(writer, clock, list("hi"), file="/simultaneous.mp4")
    write_import(writer, clock, ["next day"], file="/next.mp4", filmed=FILMED + DAY)
    write_run(writer, clock, ["other camera"], camera="desk", file="/desk.mp4")
    write_import(writer, clock, ["open"], file="/open.mp4", filmed=FILMED + 60, is_finished=False)
    with open_journal(state_dir) as db:
        reader = JournalReader(db, build_filter(FILMED, FILMED + DAY, "cam"))
        pages = [reader.read_page(3)]
        while cursor := pages[-1].next_cursor:
            pages.append(reader.read_page(3, cursor))
        assert [" ".join(segment.text for segment in page.segments) for page in pages] == [
            "open g f e",
            "d c i",
            "b h a",
        ]
        with pytest.raises(NarratorError, match="cursor"):
            reader.read_page(3, "1 OR 1")


def test_segments_have_both_times(state_dir, writer, clock):
    write_import(writer, clock, ["", "cut", "cut"], [("cooking", 1, 3)])
    writer.write(build_narration("stir", camera="desk"))
    with open_journal(state_dir) as db:
        reader = JournalReader(db, build_filter())
        (segment,) = reader.find_by_field("text", "cut", 9)
        assert (segment.time, segment.file_offset) == ("2027-03-01T12:00:00.100Z", 1)
        assert (segment.start_time, segment.end_time) == ("2026-05-01T09:00:01.000Z", "2026-05-01T09:00:03.000Z")
        assert reader.find_by_field("activity", "Cooking", 9) == reader.read_activities() != []
        assert reader.get_camera_ranges() == {
            "cam": ("2026-05-01T09:00:00.000Z", "2026-05-01T09:00:03.000Z"),
            "desk": ("2027-03-01T12:00:00.300Z",) * 2,
        }
