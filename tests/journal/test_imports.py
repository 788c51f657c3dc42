import pytest

from agent.events import StartEvent
from agent.journal.imports import ImportRecord
from agent.journal.schema import open_journal
from tests.support.fakes import read_journal_events
from tests.support.journal import DAY, open_writer, read_journal_bytes, run_forget
from tests.support.recordings import FILMED, read_report, read_totals, write_import, write_run

TEXTS = ["cut"] * 3 + [""] * 2 + ["stir"] * 3
ACTIVITIES = [("cooking", 0, 8)]


def count_rows(state_dir):
    tables = ("events", "open", "spans", "embeddings", "imports", "file_events", "coverage")
    with open_journal(state_dir) as db:
        return {table: db.execute(f"SELECT count(*) FROM {table}").fetchone()[0] for table in tables}


def read_state(state_dir):
    return read_report(state_dir, "segment"), read_report(state_dir, "episode"), count_rows(state_dir)


def test_second_import_replaces_only_its_own_file(state_dir, writer, clock):
    write_import(writer, clock, TEXTS, ACTIVITIES)
    write_import(writer, clock, ["wash"], file="/videos/b.mp4", filmed=FILMED + 100)
    expected = read_state(state_dir)
    write_import(writer, clock, TEXTS, ACTIVITIES)
    assert read_state(state_dir) == expected
    assert [(record.file, record.token) for record in writer.read_imports()] == [
        ("/videos/b.mp4", "done"),
        ("/videos/a.mp4", "done"),
    ]


def test_interrupted_second_import_leaves_the_first(state_dir, clock):
    with open_writer(state_dir) as writer:
        write_import(writer, clock, TEXTS, ACTIVITIES)
        expected = read_state(state_dir)
        write_import(writer, clock, ["wash", "dry"], [("cleaning", 0, 2)], is_finished=False)
        assert read_state(state_dir)[:2] == expected[:2]
    with open_writer(state_dir):
        assert read_state(state_dir) == expected


def test_resumed_import_replaces_the_recovered_events(state_dir, clock):
    with open_writer(state_dir) as writer:
        write_import(writer, clock, TEXTS[:2], ACTIVITIES, is_finished=False)
    with open_writer(state_dir) as writer:
        assert [record.token for record in writer.read_imports()] == [None]
        assert read_totals(state_dir) == {"cut": 2} and read_totals(state_dir, "activity") == {"cooking": 2}
        write_import(writer, clock, TEXTS, ACTIVITIES)
    assert read_totals(state_dir) == {"cut": 3, "stir": 3, "(silence)": 2}
    assert len(read_journal_events(state_dir)) == 6


def test_token_is_stored_only_with_the_last_event(state_dir, writer):
    writer.imports.begin_import(ImportRecord("id", "/a.mp4", "fingerprint", FILMED), "cam", [])
    start = StartEvent(camera="cam", text="cut", scene="", confidence=0.5, start=0, file="/a.mp4")
    first, last = writer.create_pending(start), writer.create_pending(start.to_end_event(1))
    writer.imports.finish_import(["id"], "first token")
    writer.imports.finish_import(["id", "unknown"], "second token")
    writer.write([first])
    with open_journal(state_dir) as db:
        db.execute("CREATE TRIGGER fail BEFORE UPDATE ON imports BEGIN SELECT raise(ABORT, 'injected'); END")
        with pytest.raises(OSError, match="injected"):
            writer.write([last])
        db.execute("DROP TRIGGER fail")
    assert [record.token for record in writer.read_imports()] == [None]
    writer.write([last])
    assert [record.token for record in writer.read_imports()] == ["second token"]
    writer.imports.finish_import(["id"], "third token")
    writer.write([])
    assert [record.token for record in writer.read_imports()] == ["third token"]


@pytest.mark.parametrize(
    "arguments", [["--all"], ["--since", "1h"], ["--since", "2026-04-30", "--until", "2026-05-02"]]
)
def test_forget_erases_an_import_by_either_time(state_dir, writer, clock, arguments):
    write_import(writer, clock, ["secret"] * 3 + [""] * 9, [("secret_activity", 0, 3)], file="/secret.mp4")
    write_import(writer, clock, [""] * 5, file="/silent secret.mp4", filmed=FILMED + 50)
    assert run_forget(*arguments) == 0
    assert not any(count_rows(state_dir).values())
    assert b"secret" not in read_journal_bytes(state_dir).lower()


def test_partly_erased_import_stays_complete(state_dir, writer, clock):
    write_import(writer, clock, TEXTS)
    assert run_forget("--since", "2026-05-01T09:00:01Z", "--until", "2026-05-01T09:00:02Z") == 0
    assert [event["text"] for event in read_journal_events(state_dir)] == ["stir", "stir"]
    assert [record.token for record in writer.read_imports()] == ["done"]


def test_forget_by_filming_time_reaches_open_and_queued_events(state_dir, writer, clock):
    (start,) = write_import(writer, clock, ["secret"] * 3, is_finished=False)
    fields = {"camera": "cam", "scene": "", "confidence": 0.5, "start": 0, "recorded_at": start.recorded_at}
    queued = writer.create_pending(StartEvent(text="queued secret", **fields))
    clock.advance(1)
    assert run_forget("--until", "2026-05-02") == 0
    writer.write([queued])
    assert writer.is_erased(start.id)
    clock.advance(1)
    writer.write([start.to_end_event(4), StartEvent(text="imported later", **fields)])
    assert [event["text"] for event in read_journal_events(state_dir)] == ["imported later"]
    assert b"secret" not in read_journal_bytes(state_dir)


def test_age_limit_counts_from_the_import(state_dir, clock):
    with open_writer(state_dir, max_days=0.002) as writer:
        write_import(writer, clock, TEXTS, ACTIVITIES, filmed=FILMED - 900 * DAY)
        assert read_totals(state_dir, "activity") == {"cooking": 8}
        clock.advance(200)
        writer.write([])
    assert not any(count_rows(state_dir).values())


def test_size_limit_leaves_no_false_silence(state_dir, clock):
    with open_writer(state_dir, max_megabytes=1) as writer:
        write_run(writer, clock, [f"step {index}" for index in range(900)])
    totals = read_totals(state_dir)
    assert 100 < len(totals) < 800 and "step 899" in totals and "(silence)" not in totals
    assert count_rows(state_dir)["embeddings"] == len(totals)
