import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from math import inf
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.cli.main import main
from agent.erasure_record import ErasureRecord
from agent.errors import InvalidStateError, NotFoundError
from agent.utils.database import Schema, open_database
from agent.utils.hub import ModelReference
from agent.vocabulary.entries import Entry
from agent.vocabulary.schema import SCHEMA
from agent.vocabulary.store import CorrectionRecord, ErasedRangeError, TaughtExample, UpgradeRecord, VocabularyStore

MODEL = ModelReference("encoder", "1")


@pytest.fixture
def store(state_dir):
    return VocabularyStore(state_dir)


def learn(store, *texts, camera="cam", max_learned=100, start_time=None):
    entries = [Entry(text, "scene") for text in texts]
    return store.save_upgrade(UpgradeRecord(camera, start_time or time.time(), "key", np.ones(4), entries), max_learned)


def teach(store, text, *timestamps, camera="cam"):
    examples = [TaughtExample(timestamp, np.ones(4)) for timestamp in timestamps or [time.time()]]
    store.save_examples(text, camera, MODEL, examples)


def read_origins(store):
    return {entry.text: origin for entry, origin in store.read_changes().added.items()}


def read_usage_times(store):
    with closing(sqlite3.connect(store.path)) as db:
        return dict(db.execute("SELECT text, used FROM added"))


@pytest.fixture
def set_time(monkeypatch):
    return lambda now: monkeypatch.setattr("agent.vocabulary.store.time", SimpleNamespace(time=lambda: now))


def test_reading_does_not_create_the_file(store):
    assert store.read_changes() == ({}, set(), {})
    assert store.read_examples(MODEL) == {}
    assert not store.path.exists()


def test_save_upgrade_skips_narrations_that_the_user_added_or_removed(store):
    store.add_entries([Entry("added")])
    store.remove_entries(["removed"])
    assert learn(store, "added", "removed", "new") == ["new"]
    assert read_origins(store) == {"added": "user", "new": "learned"}
    assert [len(store.read_handled_scenes(key, 4)) for key in ("key", "other key")] == [1, 0]


def test_save_upgrade_evicts_unused_learned_narrations_and_their_scene(store):
    store.add_entries([Entry("added")])
    teach(store, "taught")
    learn(store, "used", "unused", max_learned=3)
    learn(store, "also unused", max_learned=3)
    store.record_usage([("used", "cam", time.time())])
    assert learn(store, "new", "newer", max_learned=3) == ["new", "newer"]
    assert read_origins(store).keys() == {"added", "taught", "used", "new", "newer"}
    assert len(store.read_handled_scenes("key", 4)) == 2


def test_save_examples_enforces_both_limits(store, monkeypatch):
    monkeypatch.setattr("agent.vocabulary.store.MAX_TAUGHT_NARRATIONS", 1)
    store.save_examples("first", "cam", MODEL, [TaughtExample(index, np.full(4, index)) for index in range(40)])
    with pytest.raises(InvalidStateError, match="limit"):
        teach(store, "second")
    assert store.read_examples(MODEL)["first"][:, 0].tolist() == list(range(10, 40))


def test_delete_examples_rejects_an_untaught_narration(store):
    with pytest.raises(NotFoundError, match="not been taught"):
        store.delete_examples("untaught")


def test_erase_deletes_a_removal_only_with_its_camera(store):
    learn(store, "turn hallway", "mop floor")
    store.remove_entries(["turn hallway", "mop floor"], base_texts={"mop floor"})
    store.delete_learned_entries()
    store.erase(ErasureRecord(-inf, inf, "other"))
    assert store.read_changes().removed == {"turn hallway", "mop floor"}
    store.erase(ErasureRecord(-inf, inf, "cam"))
    assert store.read_changes().removed == {"mop floor"}


def test_forget_erases_only_the_upgrades_of_its_range_and_camera(store, state_dir, capsys):
    learn(store, "feed secret gecko", "keep this")
    learn(store, "oil chain", camera="other")
    store.add_entries([Entry("keep this")])
    assert store.erase(ErasureRecord(-inf, time.time() - 3600)) == (0, 0)
    with pytest.raises(SystemExit, match="0"):
        main(["forget", "--since", "1h", "--camera", "cam"])
    assert "0 events and 1 learned narration" in capsys.readouterr().out
    assert read_origins(store).keys() == {"keep this", "oil chain"}
    assert len(store.read_handled_scenes("key", 4)) == 1
    assert not any(b"gecko" in path.read_bytes() for path in state_dir.rglob("*") if path.is_file())


def test_erase_blocks_an_overlapping_upgrade_that_ends_later(store, set_time):
    set_time(1000)
    store.erase(ErasureRecord(900, inf, "cam"))
    set_time(1003)
    with pytest.raises(ErasedRangeError):
        learn(store, "feed gecko", start_time=990)
    assert not len(store.read_handled_scenes("key", 4))
    assert learn(store, "other camera", camera="other", start_time=990) == ["other camera"]
    assert learn(store, "captured later", start_time=1001) == ["captured later"]


def test_erase_blocks_examples_and_usage_times_that_are_saved_later(store, set_time):
    set_time(500)
    learn(store, "early", "erased", "late", start_time=490)
    set_time(1000)
    store.erase(ErasureRecord(900, 950))
    store.record_usage([("early", "cam", 899), ("erased", "cam", 920), ("late", "cam", 950)])
    assert read_usage_times(store) == {"early": 899, "erased": None, "late": 950}
    with pytest.raises(ErasedRangeError):
        teach(store, "step", 910, 950.5)
    teach(store, "step", 949, 950, 951, 952)
    assert len(store.read_examples(MODEL)["step"]) == 2


def test_erasure_by_a_clock_that_was_ahead_does_not_block_new_data(store, set_time):
    set_time(1e9)
    store.erase(ErasureRecord(-inf, inf))
    set_time(1000)
    assert learn(store, "new", start_time=990) == ["new"]


def test_erase_deletes_a_removed_narration_whose_upgrade_only_starts_in_the_range(store, set_time):
    set_time(1000)
    learn(store, "feed gecko", start_time=900)
    store.remove_entries(["feed gecko"])
    store.delete_learned_entries()
    store.erase(ErasureRecord(890, 910))
    assert b"gecko" not in store.path.read_bytes()


def test_erasing_an_upgrade_keeps_later_teaching_of_its_narration_without_the_scene(store, set_time):
    set_time(1000)
    learn(store, "feed gecko", start_time=990)
    teach(store, "feed gecko", 2000)
    assert store.erase(ErasureRecord(0, 1500)) == (1, 0)
    assert store.read_changes().added == {Entry("feed gecko", "", 0.25): "taught"}


TEXTS = st.sampled_from(["first", "second", "third"])
OPERATIONS = {
    "add": lambda store, text: store.add_entries([Entry(text, "user scene")]),
    "remove": lambda store, text: store.remove_entries([text]),
    "learn": learn,
}


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(list(OPERATIONS)), TEXTS), max_size=4), TEXTS, st.booleans())
def test_unteaching_or_erasing_examples_restores_the_earlier_state(operations, text, by_erasure):
    with tempfile.TemporaryDirectory() as directory:
        store = VocabularyStore(Path(directory))
        for name, operand in operations:
            OPERATIONS[name](store, operand)
        expected = store.read_changes()
        teach(store, text, camera="teaching")
        assert text in read_origins(store)
        assert text not in store.read_changes().removed
        if by_erasure:
            store.erase(ErasureRecord(-inf, inf, "teaching"))
        else:
            store.delete_examples(text)
        assert store.read_changes() == expected


def test_taught_narration_survives_eviction_and_deletion_of_learned_narrations(store):
    learn(store, "taught too", max_learned=1)
    teach(store, "taught too")
    learn(store, "new", max_learned=1)
    assert read_origins(store).keys() == {"taught too", "new"}
    store.delete_learned_entries()
    assert read_origins(store) == {"taught too": "taught"}


def test_shift_times_redates_only_this_runs_rows(store, set_time):
    set_time(100)
    learn(store, "earlier boot", start_time=90)
    teach(store, "taught in earlier boot", 100)
    marker = store.get_row_marker()
    learn(store, "this run", "removed", start_time=90)
    learn(store, "other agent", camera="other", start_time=90)
    store.remove_entries(["removed"])
    teach(store, "taught in this run", 100)
    store.record_usage([("this run", "cam", 110)])
    set_time(1e9 + 121)
    teach(store, "taught after the step", 1e9 + 121)
    store.shift_times(1e9, ["cam"], 50, 120, marker)
    assert read_usage_times(store)["this run"] == 1e9 + 110
    assert store.erase(ErasureRecord(1e9, 1e9 + 115)) == (1, 1)
    assert store.read_changes().texts == {
        "earlier boot",
        "taught in earlier boot",
        "other agent",
        "taught after the step",
    }


def write_version_1_store(store):
    embedding = np.ones(4, "<f2").tobytes()
    with open_database(store.path, Schema(SCHEMA.migrations[:1])) as db:
        db.execute("INSERT INTO lessons VALUES (1, 'cam', 90, 100.5, 'key', ?)", (embedding,))
        db.execute(
            """INSERT INTO added VALUES ('added', 'scene', 1, 'user', 10, NULL, NULL),
               ('feed gecko', 'scene', 2, 'learned', 100.5, 150, 1),
               ('learned then taught', 'scene', 2, 'taught', 100.5, NULL, NULL),
               ('taught', '', 0.25, 'taught', 300, NULL, NULL)"""
        )
        for text in ("learned then taught", "taught"):
            db.execute("INSERT INTO examples VALUES (NULL, ?, 'cam', 300, 'encoder@1', ?)", (text, embedding))
        db.execute("INSERT INTO removed VALUES ('removed', NULL, NULL)")


def test_version_1_store_is_read_unchanged_and_migrated_by_a_write(store):
    write_version_1_store(store)
    content, changes = store.path.read_bytes(), store.read_changes()
    assert changes.texts == {"added", "feed gecko", "learned then taught", "taught", "removed"}
    assert store.path.read_bytes() == content
    store.record_usage([])
    assert store.read_changes().added.keys() == changes.added.keys()
    assert store.read_examples(MODEL).keys() == {"learned then taught", "taught"}
    assert len(store.read_handled_scenes("key", 4)) == 1
    for text in ("learned then taught", "taught"):
        store.delete_examples(text)
    assert read_origins(store) == {"added": "user", "feed gecko": "learned", "learned then taught": "learned"}


def simulate_full_disk(monkeypatch):
    connect = sqlite3.connect

    class FullDiskConnection(sqlite3.Connection):
        def execute(self, statement, *parameters):
            is_write = statement.split()[0] in ("CREATE", "INSERT", "UPDATE", "DELETE", "VACUUM")
            if is_write and super().execute("PRAGMA journal_mode").fetchone() != ("memory",):
                raise sqlite3.OperationalError("database or disk is full")
            return super().execute(statement, *parameters)

    def connect_on_full_disk(*arguments, **options):
        db = connect(*arguments, **options, factory=FullDiskConnection)
        db.execute("PRAGMA max_page_count = 1")  # SQLite raises this to the current size.
        return db

    monkeypatch.setattr(sqlite3, "connect", connect_on_full_disk)


def test_erase_succeeds_on_a_full_disk_without_a_store(store, monkeypatch):
    simulate_full_disk(monkeypatch)
    assert store.erase(ErasureRecord(-inf, inf)) == (0, 0)
    assert store.read_changes() == ({}, set(), {})


@pytest.mark.parametrize("version", [1, 2])
def test_erase_needs_no_rollback_journal_and_no_new_page(store, version, monkeypatch):
    write_version_1_store(store)
    if version == 2:
        store.record_usage([])
    simulate_full_disk(monkeypatch)
    assert store.erase(ErasureRecord(50, 200)).learned_narrations == version
    assert b"gecko" not in store.path.read_bytes()
    assert store.read_changes().texts == {"added", "learned then taught", "taught", "removed"}


WRITER_PROGRAM = """
import itertools, sys, pathlib, numpy
from agent.vocabulary.entries import Entry
from agent.vocabulary.store import UpgradeRecord, VocabularyStore
store = VocabularyStore(pathlib.Path(sys.argv[1]))
for number in itertools.count():
    entries = [Entry(f"{sys.argv[2]} {number} {index}", f"{sys.argv[2]} {number}") for index in range(10)]
    store.save_upgrade(UpgradeRecord("cam", 0, "key", numpy.ones(768), entries), 50)
    print(flush=True)
"""


def test_save_upgrade_is_atomic_under_sigkill(store, state_dir):
    for attempt in range(6):
        command = [sys.executable, "-c", WRITER_PROGRAM, state_dir, str(attempt)]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as writer:
            writer.stdout.readline()
            time.sleep(0.0037 * attempt)  # Varies the point in the transaction at which the kill arrives.
            writer.kill()
        assert writer.returncode == -signal.SIGKILL
        scenes = [entry.scene for entry in store.read_changes().added]
        assert {scenes.count(scene) for scene in scenes} == {10}
        assert len(store.read_handled_scenes("key", 768)) == len(set(scenes))


CORRECTION = CorrectionRecord("row", "cam", [(5000, 5010), (1000, 1060)], np.ones(4))


def test_correction_replaces_earlier_correction_of_its_row(store):
    teach(store, "feed gecko")
    store.save_correction("feed geko", MODEL, CORRECTION)
    store.save_correction("feed gecko", MODEL, CORRECTION)
    assert list(store.read_changes().examples.values()) == ["feed gecko"] * 2
    assert read_origins(store) == {"feed gecko": "taught"}
    store.delete_correction("row")
    assert list(store.read_changes().examples.values()) == ["feed gecko"]


@pytest.mark.parametrize(
    ("record", "expected_count"),
    [
        (ErasureRecord(5001, 5002), 1),
        (ErasureRecord(1020, 1030, "cam"), 1),
        (ErasureRecord(1020, 1030, "other"), 0),
        (ErasureRecord(1060, 5000), 0),
        (ErasureRecord(5010, 5011), 0),
    ],
)
def test_correction_is_erased_by_narration_time_or_filming_time(store, record, expected_count):
    store.save_correction("feed gecko", MODEL, CORRECTION)
    assert store.erase(record).taught_examples == expected_count
    assert (b"feed gecko" not in store.path.read_bytes()) == bool(expected_count)
