import sqlite3
import stat
from contextlib import closing

import pytest

from agent.config.journal import JournalSettings
from agent.errors import StorageError
from agent.journal.schema import get_journal_path
from agent.journal.writer import JournalWriter
from tests.support.journal import (
    DAY,
    build_clip_events,
    build_narration,
    open_writer,
    read_journal_bytes,
    read_texts,
    run_forget,
    write_events,
)
from tests.support.recordings import write_run


def test_writer_creates_owner_only_files(state_dir):
    with open_writer(state_dir) as writer:
        writer.write(build_narration("a"))
        assert {path.suffix for path in state_dir.glob("journal*")} >= {".sqlite", ".sqlite-wal", ".sqlite-shm"}
        assert {stat.S_IMODE(path.stat().st_mode) for path in [state_dir, *state_dir.rglob("*")]} == {0o600, 0o700}


def test_writer_recovers_open_narration_once_after_its_agent_exits(state_dir):
    def recover_events():
        with closing(JournalWriter(state_dir, JournalSettings(), broker=None)) as writer:
            return writer.open()

    start, _ = build_narration("a")
    with open_writer(state_dir, "broker") as writer:
        writer.set_recovery_end_event(start.to_end_event(7))
        writer.write([start])
        assert recover_events() == []
    (end,) = recover_events()
    assert (end.id, end.end) == (start.id, 7)
    assert recover_events() == []
    with open_writer(state_dir, "broker") as writer:
        assert [event for _, event in writer.read_unsent(9)] == [start, end]


def test_writer_delivers_events_only_to_their_original_broker(state_dir):
    for broker in (None, "home", "elsewhere"):
        write_events(state_dir, build_narration(f"for {broker}"), broker)
    with open_writer(state_dir, "home") as writer:
        rows = writer.read_unsent(9)
        assert ([event.text for _, event in rows], writer.get_backlog_count()) == (["for home"] * 2, 2)
        writer.mark_sent(rows[0][0], 1)
    with open_writer(state_dir, "home") as writer:
        assert writer.read_unsent(9) == rows[1:]


def test_writer_does_not_redeliver_event_sent_from_queue(state_dir):
    start, end = build_narration("a")
    with open_writer(state_dir, "broker") as writer:
        pending_start = writer.create_pending(start)
        pending_start.is_sent = True
        writer.write([pending_start, end])
        assert [event for _, event in writer.read_unsent(9)] == [end]
        assert writer.read_recent(9) == [start, end]


def test_writer_stores_transient_camera_only_until_sent(state_dir):
    with open_writer(state_dir, "broker", transient_cameras={"demo"}) as writer:
        writer.write(build_narration("a", camera="demo"))
        rows = writer.read_unsent(9)
        assert ([event.text for _, event in rows], writer.read_recent(9)) == (["a", "a"], [])
        writer.mark_sent(rows[-1][0], 2)
    assert read_texts(state_dir) == []


@pytest.mark.parametrize("intact_bytes", [0, 4096])
def test_writer_rejects_corrupt_journal_without_changing_it(state_dir, intact_bytes):
    write_events(state_dir, build_narration("a"))
    path = get_journal_path(state_dir)
    content = path.read_bytes()[:intact_bytes].ljust(path.stat().st_size, b"x")
    path.write_bytes(content)
    with pytest.raises(StorageError, match="damaged"):
        write_events(state_dir, [])
    assert path.read_bytes() == content


def test_writer_rejects_newer_schema(state_dir):
    write_events(state_dir, [])
    with closing(sqlite3.connect(get_journal_path(state_dir))) as db:
        db.execute("PRAGMA user_version = 99")
    with pytest.raises(StorageError, match="newer"):
        write_events(state_dir, [])


def test_writer_lists_recent_events_in_writing_order_whatever_their_dates(state_dir):
    write_events(state_dir, [*build_narration("a"), *build_narration("b")])
    with open_writer(state_dir) as writer:
        writer.write([*build_narration("clock behind", 1e6, 1e6), *build_clip_events(3)])
        assert [event.text for event in writer.read_recent(3)] == ["b", "clock behind", "clock behind"]


def test_writer_keeps_end_event_whose_start_event_was_dropped(state_dir):
    start, end = build_narration("a")
    with open_writer(state_dir) as writer:
        writer.create_pending(start)
        writer.write([end])
        assert writer.read_recent(9) == [end]


def test_overlapping_activities_are_recovered_and_delivered(state_dir, clock):
    with open_writer(state_dir, "broker") as writer:
        write_run(writer, clock, [""] * 5, [("cooking", 0, 9), ("stove", 2, 9)], is_finished=False)
    with open_writer(state_dir, "broker") as writer:
        events = [event for _, event in writer.read_unsent(9)]
    assert [event.type for event in events] == ["activity_start"] * 2 + ["activity_end"] * 2
    assert {(event.activity, event.start, event.end) for event in events[2:]} == {("cooking", 0, 5), ("stove", 2, 5)}


def test_forget_erases_every_activity_that_overlaps_its_range(state_dir, clock):
    with open_writer(state_dir, "broker") as writer:
        starts = write_run(writer, clock, [""] * 5, [(f"secret{index}", 0, 9) for index in range(3)], is_finished=False)
        clock.advance(3 * DAY)
        writer.write([start.to_end_event(3 * DAY) for start in starts[:2]])
        assert run_forget("--since", "60h", "--until", "59h") == 0
        writer.write([starts[2].to_end_event(3 * DAY)])
        assert [(event.type, event.activity, event.label) for _, event in writer.read_unsent(9)] == [
            ("activity_end", "", "")
        ]
        assert b"secret" not in read_journal_bytes(state_dir).lower()


def test_recent_events_include_a_quiet_camera(writer, clock):
    write_run(writer, clock, ["read"], camera="quiet")
    write_run(writer, clock, list("abcdef"), camera="busy")
    assert [event.text for event in writer.read_recent(2, ["quiet", "busy"])][:2] == ["read", "read"]
