"""A state directory that commit 8f29229 wrote must open without loss."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from agent.config.journal import JournalSettings
from agent.journal.reader import JournalFilter, JournalReader
from agent.journal.retention import resolve_size_limit
from agent.journal.schema import JOURNAL_SCHEMA, USED_BYTES_QUERY, open_journal
from agent.utils.database import Schema, connect_database, write_transaction
from agent.utils.hub import ModelReference
from agent.vocabulary.store import VocabularyStore
from tests.support.fakes import read_journal_events
from tests.support.journal import (
    build_narration,
    fill_disk,
    mount_small_disk,
    open_writer,
    read_journal_bytes,
    read_texts,
    run_forget,
)
from tests.support.recordings import read_totals

DUMP_DIRECTORY = Path(__file__).parents[1] / "data" / "release_state"


@pytest.fixture(autouse=True)
def _restore_release_state(state_dir):
    state_dir.mkdir()
    for name in ("journal", "vocabulary"):
        with closing(sqlite3.connect(state_dir / f"{name}.sqlite")) as db:
            db.executescript((DUMP_DIRECTORY / f"{name}.sql").read_text())


def test_released_journal_is_searchable(state_dir):
    with open_journal(state_dir) as db:
        segments = JournalReader(db, JournalFilter()).find_by_field("scene", "gardening", 9)
        assert [(segment.text, segment.time) for segment in segments] == [
            ("water the fern", "2026-11-03T09:00:10.250Z")
        ]
        assert resolve_size_limit(db, JournalSettings()) == 250e6


def test_released_journal_keeps_sent_unsent_and_open_events(state_dir):
    with open_writer(state_dir, "broker.example:1883 as home") as writer:
        unsent_events = [event for _, event in writer.read_unsent(99)]
    assert [event.type for event in unsent_events] == ["start", "clip", "end", "vocabulary", "start", "end"]
    recovered = unsent_events[-1]
    assert (recovered.text, recovered.end, recovered.time) == ("oil the bicycle chain", 27, "2026-11-03T09:00:27.250Z")
    events = read_journal_events(state_dir)
    assert [event["text"] for event in events[:2]] == ["grind coffee beans"] * 2
    assert [event["id"] for event in events[2:]] == [event.id for event in unsent_events]


def test_released_vocabulary_store_keeps_every_origin(state_dir):
    store = VocabularyStore(state_dir)
    changes = store.read_changes()
    origins = {entry.text: origin for entry, origin in changes.added.items()}
    assert origins == {"descale the kettle": "user", "smoke the hive": "learned", "check pump three": "taught"}
    assert changes.removed == {"lift a frame", "mop the floor"}
    examples = store.read_examples(ModelReference("example/image-model", "revision"))
    assert examples["check pump three"].tolist() == [[1, 0, 0, 0]]
    assert store.read_handled_scenes("model/vocabulary", 4).tolist() == [[0.5] * 4]


def test_released_state_can_be_erased(state_dir, capsys):
    assert run_forget("--all") == 0
    assert capsys.readouterr().out == "Erased 7 events and 1 learned narration and 1 taught example.\n"
    assert VocabularyStore(state_dir).read_changes().texts == {"descale the kettle", "mop the floor"}


def test_released_state_can_be_read_and_erased_on_a_full_disk(state_dir, tmp_path):
    directory = tmp_path / "disk"
    with mount_small_disk(directory, 1):
        shutil.copytree(state_dir, directory, dirs_exist_ok=True)
        fill_disk(directory)
        assert len(read_journal_events(directory)) == 7
        assert run_forget("--since", "2026-11-03T09:00:10Z", "--state-dir", str(directory)) == 0
        assert [event["text"] for event in read_journal_events(directory)] == ["grind coffee beans"] * 2
        assert b"fern" not in read_journal_bytes(directory) and b"hive" not in read_journal_bytes(directory)


def test_released_journal_is_reported_on_a_full_disk(state_dir, tmp_path):
    directory = tmp_path / "disk"
    with mount_small_disk(directory, 1):
        shutil.copytree(state_dir, directory, dirs_exist_ok=True)
        fill_disk(directory)
        expected = {"grind coffee beans": 10, "water the fern": 10, "oil the bicycle chain": 7}
        assert read_totals(directory) == read_totals(state_dir) == expected


def test_format_2_keeps_its_rows_and_gains_coverage(tmp_path):
    def read_contents():
        with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as db:
            tables = [db.execute(f"SELECT * FROM {table}").fetchall() for table in ("events", "open", "limits")]
            return tables, set(db.execute("SELECT name, sql FROM sqlite_schema"))

    with closing(sqlite3.connect(tmp_path / "journal.sqlite")) as db:
        db.executescript((DUMP_DIRECTORY.parent / "journal_format_2.sql").read_text())
    old_tables, old_schema = read_contents()
    expected = {"fill kettle": 10, "(silence)": 20, "pour water": 10, "stir tea": 20, "drink tea": 5}
    assert read_totals(tmp_path) == expected
    tables, schema = read_contents()
    assert tables == old_tables and schema > old_schema
    with open_writer(tmp_path, "broker.example:1883 as home") as writer:
        assert [event.text for _, event in writer.read_unsent(9)][1::2] == ["pour water", "stir tea", "drink tea"]
    assert read_totals(tmp_path) == expected


@pytest.mark.parametrize("version", [1, 2])
def test_migration_at_the_size_limit_deletes_nothing(tmp_path, clock, version):
    path = tmp_path / "journal.sqlite"
    with closing(connect_database(path, Schema(JOURNAL_SCHEMA.migrations[:version]))) as db, write_transaction(db):
        for number in range(4000):
            for event in build_narration(f"step {number % 50}", 4000 - number, 3999.9 - number):
                row = event.type, event.id, event.camera, event.time, event.time, event.text, event.to_json()
                db.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)", row)
    max_bytes = path.stat().st_size + 20_000
    with open_writer(tmp_path, max_megabytes=max_bytes / 1e6) as writer:
        writer.write([])
        assert len(read_texts(tmp_path)) == 8000
        writer.write([event for _ in range(100) for event in build_narration("new")])
        assert len(read_texts(tmp_path)) >= 7600
        for _ in range(10):
            writer.write([event for _ in range(400) for event in build_narration("new")])
    assert set(read_texts(tmp_path)) == {"new"}
    with open_journal(tmp_path) as db:
        assert 0.9 * max_bytes < db.execute(USED_BYTES_QUERY).fetchone()[0] <= max_bytes
