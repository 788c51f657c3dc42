"""Search with the real sentence encoder, over a journal from the real writer."""

import json
import time

import pytest

from agent.cli.main import main
from agent.config.loader import load_settings
from agent.errors import NarratorError
from agent.journal.reader import JournalFilter
from agent.journal.writer import JournalWriter
from agent.model.provisioning import load_or_build_bundle
from agent.search.searcher import JournalSearcher
from tests.support.fakes import FakeCamera, run_pipeline, send_and_wait
from tests.support.journal import fill_disk, mount_small_disk
from tests.support.journal_data import NARRATIONS, get_time, write_narrations


def search_spans(searcher, text, **filters):
    return [
        (segment.camera, segment.start, segment.end) for segment in searcher.search(text, JournalFilter(**filters), 10)
    ]


def test_search_merges_neighbors_and_returns_latest_first(searcher):
    assert search_spans(searcher, "Where did I use the DRILL?") == [("glasses", 520, 550), ("glasses", 40, 120)]


def test_search_matches_paraphrases_and_scenes(searcher):
    expected = {"chopping vegetables": "cut onion", "my bike": "inflate bicycle tire", "woodwork": "sand wood"}
    assert {text: searcher.search(text, JournalFilter(), 1)[0].text for text in expected} == expected
    assert search_spans(searcher, "cooking") == [("glasses", 590, 690)]
    assert search_spans(searcher, "play the piano") == search_spans(searcher, "'; DROP TABLE events; --") == []


def test_search_needs_every_keyword(searcher, write_span):
    for index, text in enumerate(["wash spoon", "wash dishes", "fold laundry", "sort laundry", "fold dumpling"]):
        write_span(100 * index, 100 * index + 20, text=text)
    expected = {
        "wash the car": [],
        "did she do laundry?": ["sort laundry", "fold laundry"],
        "did I sort the laundry?": ["sort laundry"],
        "dumplings": ["fold dumpling"],
    }
    assert {
        text: [moment.text for moment in searcher.search(text, JournalFilter(), 9)] for text in expected
    } == expected
    assert [moment.certainty for moment in searcher.search("feed the cat", JournalFilter(), 9)] == ["possibly"]


def test_search_pages_agree(searcher, write_span):
    for index in range(7):
        write_span(100 * index, 100 * index + 1 + 3 * index % 10, text="drill hole")
    pages = [searcher.search("drill", JournalFilter(), 4, offset) for offset in (0, 4, 8, 12)]
    assert [len(page) for page in pages] == [4, 4, 1, 0]
    assert [moment for page in pages for moment in page] == searcher.search("drill", JournalFilter(), 100)


def test_search_uses_filming_time_and_names_file(searcher, write_span, capsys):
    origin = {"file": "/videos/GX020001.MP4", "file_offset": 5.0, "recorded_at": "2025-06-15T12:00:00.000Z"}
    write_span(500, 520, text="paint fence", **origin)
    with pytest.raises(SystemExit, match="0"):
        main(["search", "paint in June 2025"])
    assert json.loads(capsys.readouterr().out).items() >= (origin | {"certainty": "likely"}).items()
    assert "(GX020001.MP4 at 0:00:05)" in searcher.search("paint", JournalFilter(), 1)[0].format_line()
    assert search_spans(searcher, "paint", since=get_time(0)) == []


@pytest.mark.parametrize("command", ["search", "ask"])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--until", "soon"], "--until"), (["--since", "1h", "--until", "2h"], "--since"), (["tomorrow"], "'tomorrow'")],
)
def test_bad_time_is_one_line_before_model_loads(monkeypatch, capsys, command, arguments, message):
    monkeypatch.delattr(JournalSearcher, "open")
    with pytest.raises(SystemExit, match="1"):
        main([command, "drill", *arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_search_filter_keeps_overlapping_segments(searcher, state_dir):
    write_narrations(state_dir, [("drill hole", "hanging a picture", 5)], "desk", offset_seconds=45)
    assert search_spans(searcher, "drill", camera="desk") == [("desk", 0, 5)]
    assert search_spans(searcher, "drill", camera="glasses", until=get_time(41)) == [("glasses", 40, 100)]
    assert search_spans(searcher, "drill", since=get_time(549)) == [("glasses", 520, 550)]
    assert (
        search_spans(searcher, "drill", since=get_time(200), until=get_time(500))
        == search_spans(searcher, "drill today")
        == []
    )
    with pytest.raises(NarratorError, match="It has desk, glasses"):
        search_spans(searcher, "drill", camera="hall")


def test_search_finds_open_but_not_erased_narration(searcher, state_dir):
    write_narrations(state_dir, [("feed the gecko", "", None)], offset_seconds=900)
    assert searcher.search("gecko", JournalFilter(), 1)[0].text == "feed the gecko"
    with pytest.raises(SystemExit, match="0"):
        main(["forget", "--all"])
    assert search_spans(searcher, "gecko") == search_spans(searcher, "drill") == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["search", "piano"], "Nothing in the journal matches"),
        (["search", "??"], "has no words"),
        (["search", "what did I do"], "no keywords"),
        (["ask", "drill " * 200], "over 1,000 characters"),
        (["search", "drill", "--since", "soon"], "Cannot read the time"),
        (["ask", "drill", "--state-dir", "nowhere"], "There is no journal"),
    ],
)
def test_commands_explain_empty_output(searcher, capsys, arguments, message):
    with pytest.raises(SystemExit) as exit_info:
        main(arguments)
    out, err = capsys.readouterr()
    assert out == "" and message in err and exit_info.value.code == (arguments[1] != "piano")


def test_search_and_ask_work_when_state_and_cache_disk_is_full(tmp_path, monkeypatch, capsys):
    bundle_directory, disk = load_or_build_bundle(load_settings()).directory, tmp_path / "disk"
    monkeypatch.setenv("NARRATOR_CACHE_DIR", str(disk / "cache"))
    with mount_small_disk(disk, 16):
        write_narrations(disk / "state", NARRATIONS)
        fill_disk(disk)
        for command in (["search", "cooking", "--limit", "1"], ["ask", "How long did I use the drill?"]):
            with pytest.raises(SystemExit, match="0"):
                main([*command, "--state-dir", str(disk / "state"), "--bundle", str(bundle_directory)])
    segment, response = map(json.loads, capsys.readouterr().out.splitlines())
    assert (segment["start"], segment["end"]) == (590, 690)
    assert "2 times, for 2 min" in response["answer"]


async def test_running_agent_reads_events_queued_for_journal(fake_narrator, monkeypatch):
    def slow_write(journal, events, original_write=JournalWriter.write):
        time.sleep(0.3)
        original_write(journal, events)

    fake_narrator.settings = load_settings()
    fake_narrator.bundle = load_or_build_bundle(fake_narrator.settings)
    monkeypatch.setattr(JournalWriter, "write", slow_write)
    camera = FakeCamera()
    async with run_pipeline(fake_narrator.settings, [camera]) as control:
        for text in ("feed dog", "sand wood"):
            await send_and_wait(camera, control, text)
        assert [event.text for event in await control.get_recent_events(3)] == ["feed dog", "feed dog", "sand wood"]
        for text in ("cut onion", "drill hole"):
            await send_and_wait(camera, control, text)
        assert [segment.text for segment in await control.search("drill", JournalFilter(), 5)] == ["drill hole"]
