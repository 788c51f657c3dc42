"""Persistent changes to the base vocabulary: added, learned, taught and removed narrations.

Teaching is an overlay. It changes neither a narration's origin nor its removal, so that deleting the examples restores
the earlier state. Only a text that is not otherwise in `added` gets a row with origin "taught".
"""

import json
import sqlite3
import time
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from agent.erasure_record import ErasureRecord
from agent.errors import InvalidStateError, NotFoundError, StorageError
from agent.utils.arrays import FloatArray
from agent.utils.database import Schema, open_database, write_transaction
from agent.vocabulary.entries import Entry
from agent.vocabulary.schema import SCHEMA

if TYPE_CHECKING:
    from agent.utils.hub import ModelReference

MAX_TAUGHT_NARRATIONS = 200
MAX_EXAMPLES_PER_NARRATION = 30
MAX_HANDLED_SCENES = 2000
_MAX_ERASURE_RECORDS = 1000
_CLIP_SECONDS = 1
# A taught narration is recognised by its examples. Its text may mean nothing to SigLIP, so its prior is low.
_TAUGHT_WEIGHT = 0.25
# Without a rollback journal or temporary files, erasure needs no free space, but a power loss during it can corrupt.
_FULL_DISK_SCHEMA = replace(SCHEMA, pragmas=("journal_mode = MEMORY", "temp_store = MEMORY"))
_DELETE_CORRECTION = "DELETE FROM examples WHERE id IN (SELECT example FROM corrections WHERE narration = ?)"

Origin = Literal["user", "learned", "taught"]


class ErasedRangeError(InvalidStateError):
    """The data was captured in a time range that has been erased since."""


class VocabularyChanges(NamedTuple):
    added: dict[Entry, Origin]
    removed: set[str]
    examples: dict[int, str]
    """The narration of each taught example, by example id."""

    @property
    def texts(self) -> set[str]:
        return {entry.text for entry in self.added} | self.removed


class TaughtExample(NamedTuple):
    timestamp: float
    """The end of the clip, in Unix time."""
    embedding: FloatArray
    """The clip's hand-view embedding, shape (visual_dim,)."""


@dataclass(frozen=True, slots=True)
class UpgradeRecord:
    camera: str
    start_time: float
    """The first frame, in Unix time."""
    key: str
    """Identifies the image model and the base vocabulary for which the scene counts as handled."""
    scene_embedding: FloatArray
    """The global-view embedding, shape (visual_dim,)."""
    entries: Sequence[Entry]


@dataclass(frozen=True, slots=True)
class CorrectionRecord:
    narration_id: str
    camera: str
    time_ranges: Sequence[tuple[float, float]]
    """In Unix time: when the row was narrated, then, for a file, when it was filmed."""
    embedding: FloatArray
    """The mean hand-view embedding of the row's clips, shape (visual_dim,)."""


class ErasureCounts(NamedTuple):
    learned_narrations: int
    taught_examples: int


class RowMarker(NamedTuple):
    """The highest row ids at some moment. Unlike timestamps, they identify later rows whatever the clock reads."""

    upgrade_id: int
    example_id: int


class VocabularyStore:
    """Owns vocabulary.sqlite. Each method blocks, is one transaction, and is safe in any thread or process.

    Methods raise StorageError if the file is unusable. Reading never creates or modifies the file.
    """

    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "vocabulary.sqlite"

    def read_changes(self) -> VocabularyChanges:
        added, removed, examples = self._query(
            "SELECT text, scene, weight, origin FROM added ORDER BY added, text",
            "SELECT text FROM removed EXCEPT SELECT text FROM examples",
            "SELECT id, text FROM examples ORDER BY id",
        )
        origins = {Entry(text, scene, weight): origin for text, scene, weight, origin in added}
        return VocabularyChanges(origins, {text for (text,) in removed}, dict(examples))

    def read_examples(self, model: ModelReference) -> dict[str, FloatArray]:
        """Return each narration's embeddings from this image model, shape (examples, visual_dim)."""
        [rows] = self._query("SELECT text, look FROM examples WHERE model = :model", model="@".join(model))
        embeddings = defaultdict(list)
        for text, blob in rows:
            embeddings[text].append(np.frombuffer(blob, "<f2"))
        return {text: np.array(vectors, np.float32) for text, vectors in embeddings.items()}

    def read_handled_scenes(self, key: str, dim: int) -> FloatArray:
        """Return the scene embeddings of the upgrades with this `key`, shape (scenes, dim)."""
        [rows] = self._query("SELECT look FROM lessons WHERE key = :key AND look NOT NULL", key=key)
        return np.frombuffer(b"".join(blob for (blob,) in rows), "<f2").reshape(-1, dim).astype(np.float32)

    def get_camera_names(self) -> set[str]:
        """Return the cameras from which anything was learned or taught."""
        tables = ("lessons", "examples", "removed")
        [rows] = self._query(" UNION ".join(f"SELECT camera FROM {table}" for table in tables))
        return {camera for (camera,) in rows if camera}

    def get_row_marker(self) -> RowMarker:
        """Call it when a run starts, and pass the result to `shift_times`."""
        [rows] = self._query("SELECT name, seq FROM sqlite_sequence")
        highest_ids = dict(rows)
        return RowMarker(highest_ids.get("lessons", 0), highest_ids.get("examples", 0))

    def add_entries(self, entries: Iterable[Entry]) -> None:
        """Store entries with origin "user", which replaces any other origin and undoes a removal."""
        with self._transaction() as db:
            for entry in entries:
                db.execute("DELETE FROM removed WHERE text = ?", (entry.text,))
                db.execute(
                    "REPLACE INTO added (text, scene, weight, origin, added) VALUES (?, ?, ?, 'user', ?)",
                    (*entry, time.time()),
                )

    def remove_entries(self, texts: Iterable[str], base_texts: Container[str] = ()) -> None:
        """Exclude narrations of any origin until the user adds them again. `base_texts` is the base vocabulary."""
        with self._transaction() as db:
            for text in texts:
                provenance = db.execute(
                    """SELECT added, coalesce((SELECT camera FROM lessons WHERE id = lesson),
                                              (SELECT camera FROM examples WHERE text = ?1))
                       FROM added WHERE text = ?1 AND origin != 'user'""",
                    (text,),
                ).fetchone()
                if provenance is None or text in base_texts:
                    provenance = (None, None)
                db.execute("INSERT OR IGNORE INTO removed VALUES (?, ?, ?)", (text, *provenance))
                db.execute("DELETE FROM added WHERE text = ?", (text,))
                db.execute("DELETE FROM examples WHERE text = ?", (text,))

    def save_examples(self, text: str, camera: str, model: ModelReference, examples: Iterable[TaughtExample]) -> None:
        """Teach `text` with embeddings from the image model `model`. The oldest examples over the limit are evicted.

        Examples from an erased range are skipped. Raises ErasedRangeError if none remains.
        """
        with self._transaction() as db:
            remaining_examples = [
                example
                for example in examples
                if not _is_erased(db, camera, example.timestamp - _CLIP_SECONDS, example.timestamp)
            ]
            if not remaining_examples:
                raise ErasedRangeError("Those seconds were erased by `narrator forget`. Teach the narration again.")
            _insert_examples(db, text, camera, model, remaining_examples)

    def save_correction(self, text: str, model: ModelReference, record: CorrectionRecord) -> None:
        """Teach `text` with the embedding of a journal row, in place of the row's earlier correction."""
        with self._transaction() as db:
            db.execute(_DELETE_CORRECTION, [record.narration_id])
            _insert_examples(
                db, text, record.camera, model, [TaughtExample(record.time_ranges[0][1], record.embedding)]
            )
            db.executemany(
                "INSERT INTO corrections SELECT max(id), ?, ?, ? FROM examples",
                [(record.narration_id, *time_range) for time_range in record.time_ranges],
            )

    def delete_correction(self, narration_id: str) -> None:
        """Delete the example that a correction took from this journal row, if any, also from the file's bytes."""
        if not self.path.exists():
            return
        with self._transaction() as db:
            if not db.execute(_DELETE_CORRECTION, [narration_id]).rowcount:
                return
            _sync_taught_entries(db)
        self._vacuum(SCHEMA)

    def delete_examples(self, text: str) -> None:
        """Undo teaching: the narration is again absent, removed, learned or whatever it was before."""
        with self._transaction() as db:
            if not db.execute("DELETE FROM examples WHERE text = ?", (text,)).rowcount:
                raise NotFoundError(f"{text!r} has not been taught. See `narrator vocab list --origin taught`.")
            _sync_taught_entries(db)

    def save_upgrade(self, record: UpgradeRecord, max_learned: int) -> list[str]:
        """Store an upgrade and return its new narrations. Narrations that exist or were removed are skipped.

        Raises ErasedRangeError if any time from `record.start_time` until now has been erased.
        """
        added_texts = []
        with self._transaction() as db:
            now = time.time()
            if _is_erased(db, record.camera, record.start_time, now):
                raise ErasedRangeError("The upgrade's time was erased by `narrator forget`.")
            upgrade_id = db.execute(
                "INSERT INTO lessons (camera, began, ended, key, look) VALUES (?, ?, ?, ?, ?)",
                (record.camera, record.start_time, now, record.key, _to_blob(record.scene_embedding)),
            ).lastrowid
            for entry in record.entries[:max_learned]:
                cursor = db.execute(
                    """INSERT OR IGNORE INTO added (text, scene, weight, origin, added, lesson)
                       SELECT ?1, ?2, ?3, 'learned', ?4, ?5 WHERE ?1 NOT IN (SELECT text FROM removed)""",
                    (*entry, now, upgrade_id),
                )
                if cursor.rowcount:
                    added_texts.append(entry.text)
            _evict_learned_entries(db, max_learned, upgrade_id)
        return added_texts

    def record_usage(self, usages: Iterable[tuple[str, str, float]]) -> None:
        """Store `(text, camera, Unix time)` of learned narrations' predictions, for LRU eviction, unless erased."""
        with self._transaction() as db:
            for text, camera, timestamp in sorted(usages, key=lambda usage: usage[2]):
                if not _is_erased(db, camera, timestamp, timestamp):
                    db.execute("UPDATE added SET used = ? WHERE text = ? AND origin = 'learned'", (timestamp, text))

    def delete_learned_entries(self) -> int:
        """Undo every upgrade, so that its scene can be learned again. Return the number of narrations deleted."""
        with self._transaction() as db:
            deleted_count = db.execute("DELETE FROM added WHERE origin = 'learned'").rowcount
            db.execute("UPDATE lessons SET look = NULL")
            _delete_unreferenced_upgrades(db)
            _sync_taught_entries(db)
        return deleted_count

    def shift_times(
        self, step_seconds: float, cameras: Collection[str], since: float, until: float, after: RowMarker
    ) -> None:
        """Redate a run's rows after a clock step, by adding `step_seconds` to their times.

        Args:
            cameras: The run's cameras. Other agents may share the store.
            since: The start of the run, in Unix time by the old clock.
            until: The moment of the step, in Unix time by the old clock.
            after: Taken when the run started. Earlier boots of a device without a real-time clock have the same times.
        """
        if not self.path.exists():
            return
        values = {"step": step_seconds, "cameras": json.dumps(list(cameras)), "since": since, "until": until}
        values |= after._asdict()
        in_range = "BETWEEN :since AND :until"
        camera_matches = "camera IN (SELECT value FROM json_each(:cameras))"
        upgrade_ids = f"SELECT id FROM lessons WHERE id > :upgrade_id AND ended {in_range} AND {camera_matches}"
        example_ids = f"SELECT id FROM examples WHERE id > :example_id AND seen {in_range} AND {camera_matches}"
        updates = (
            f"added SET added = added + :step WHERE lesson IN ({upgrade_ids})",
            f"added SET used = used + :step WHERE used {in_range}",
            f"lessons SET began = began + :step, ended = ended + :step WHERE id IN ({upgrade_ids})",
            f"""corrections SET since = since + :step, until = until + :step
                WHERE example IN ({example_ids}) AND until {in_range}""",
            f"examples SET seen = seen + :step WHERE id IN ({example_ids})",
            f"removed SET added = added + :step WHERE added {in_range} AND {camera_matches}",
            f"""erasures SET since = since + :step, until = until + :step, erased = erased + :step
                WHERE erased {in_range}""",
        )
        with self._transaction() as db:
            for update in updates:
                db.execute(f"UPDATE {update}", values)
            _sync_taught_entries(db)

    def erase(self, record: ErasureRecord) -> ErasureCounts:
        """Delete what was learned, taught or used in the record's range, also from the file's bytes.

        The record is stored, so that a running agent cannot store data from that range afterwards.
        """
        try:
            with self._transaction() as db:
                counts = _delete_range(db, record)
                _save_erasure(db, record)
        except StorageError:
            counts = self._erase_on_full_disk(record)
        # secure_delete zeroes the rows, but not the stale copies that page splits leave.
        try:
            self._vacuum(SCHEMA)
        except StorageError:
            self._vacuum(_FULL_DISK_SCHEMA)
        return counts

    def _erase_on_full_disk(self, record: ErasureRecord) -> ErasureCounts:
        """Delete before anything that may need a new page. Any other cause of failure raises StorageError again."""
        counts = ErasureCounts(0, 0)
        if self._has_tables():
            with open_database(self.path, _FULL_DISK_SCHEMA, migrate=False) as db, write_transaction(db):
                counts = _delete_range(db, record)
        # The record may not fit. Running agents also observe the erasure through the journal.
        with suppress(StorageError), self._transaction(_FULL_DISK_SCHEMA) as db:
            _delete_range(db, record)
            _save_erasure(db, record)
        return counts

    def _vacuum(self, schema: Schema) -> None:
        if self._has_tables():
            with open_database(self.path, schema, migrate=False) as db:
                db.execute("VACUUM")

    def _has_tables(self) -> bool:
        [rows] = self._query("SELECT 1 FROM sqlite_schema")
        return bool(rows)

    @contextmanager
    def _transaction(self, schema: Schema = SCHEMA) -> Iterator[sqlite3.Connection]:
        with open_database(self.path, schema) as db, write_transaction(db):
            yield db

    def _query(self, *statements: str, **parameters: object) -> list[list[Any]]:
        """Return the rows of each statement, all from one snapshot."""
        if not self.path.exists():
            return [[] for _ in statements]
        with open_database(self.path, SCHEMA, migrate=False) as db:
            db.execute("BEGIN")
            if not db.execute("SELECT 1 FROM sqlite_schema").fetchone():  # The first migration has not committed.
                return [[] for _ in statements]
            return [db.execute(statement, parameters).fetchall() for statement in statements]


def _to_blob(embedding: FloatArray) -> bytes:
    return embedding.astype("<f2").tobytes()


def _insert_examples(
    db: sqlite3.Connection, text: str, camera: str, model: ModelReference, examples: Iterable[TaughtExample]
) -> None:
    (other_count,) = db.execute("SELECT count(DISTINCT text) FROM examples WHERE text != ?", (text,)).fetchone()
    if other_count >= MAX_TAUGHT_NARRATIONS:
        raise InvalidStateError(f"{MAX_TAUGHT_NARRATIONS} narrations are taught, which is the limit. Remove one first.")
    db.executemany(
        "INSERT INTO examples (text, camera, seen, model, look) VALUES (?, ?, ?, ?, ?)",
        [(text, camera, timestamp, "@".join(model), _to_blob(embedding)) for timestamp, embedding in examples],
    )
    db.execute(
        "DELETE FROM examples WHERE id IN (SELECT id FROM examples WHERE text = ? ORDER BY id DESC LIMIT -1 OFFSET ?)",
        (text, MAX_EXAMPLES_PER_NARRATION),
    )
    _sync_taught_entries(db)


def _sync_taught_entries(db: sqlite3.Connection) -> None:
    """Give every text with examples a row in `added`, and delete the rows of origin "taught" that have none."""
    db.execute("DELETE FROM added WHERE origin = 'taught' AND text NOT IN (SELECT text FROM examples)")
    db.execute(
        """INSERT INTO added (text, scene, weight, origin, added)
           SELECT text, '', ?, 'taught', min(seen) FROM examples WHERE true GROUP BY text
           ON CONFLICT (text) DO UPDATE SET added = excluded.added WHERE origin = 'taught'""",
        (_TAUGHT_WEIGHT,),
    )


def _delete_range(db: sqlite3.Connection, record: ErasureRecord) -> ErasureCounts:
    values = asdict(record) | {"clip": _CLIP_SECONDS}
    camera_matches = "(:camera IS NULL OR camera = :camera)"
    upgrades = f"lessons WHERE ended >= :since AND began < :until AND {camera_matches}"
    is_in_range = "seen >= :since AND seen - :clip < :until"
    if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'corrections'").fetchone():  # A full disk skips migration.
        # A correction's ranges are half-open, so erasing an adjacent row keeps it.
        is_in_range = f"""iif(id IN (SELECT example FROM corrections), id IN (
            SELECT example FROM corrections WHERE since < :until AND (until > :since OR since >= :since)
        ), {is_in_range})"""
    example_count = db.execute(f"DELETE FROM examples WHERE {is_in_range} AND {camera_matches}", values).rowcount
    learned_count = db.execute(f"DELETE FROM added WHERE lesson IN (SELECT id FROM {upgrades})", values).rowcount
    db.execute(
        f"""DELETE FROM removed WHERE (added, camera) IN (SELECT ended, camera FROM {upgrades})
            OR added >= :since AND added - :clip < :until AND {camera_matches}""",
        values,
    )
    db.execute(f"DELETE FROM {upgrades}", values)
    db.execute("UPDATE added SET used = added WHERE used >= :since AND used < :until", values)
    _sync_taught_entries(db)
    return ErasureCounts(learned_count, example_count)


def _save_erasure(db: sqlite3.Connection, record: ErasureRecord) -> None:
    """The stored range ends no later than now, because data that is captured later is not erased."""
    now = time.time()
    erasure_id = db.execute(
        "INSERT INTO erasures (since, until, camera, erased) VALUES (?, ?, ?, ?)",
        (record.since, min(record.until, now), record.camera, now),
    ).lastrowid
    db.execute("DELETE FROM erasures WHERE id <= ? - ?", (erasure_id, _MAX_ERASURE_RECORDS))


def _is_erased(db: sqlite3.Connection, camera: str, start_time: float, end_time: float) -> bool:
    """Ignore erasures dated in the future: the clock has stepped back, and they would block new data."""
    rows = db.execute("SELECT since, until, camera FROM erasures WHERE erased <= ?", (time.time(),)).fetchall()
    return any(ErasureRecord(*row).overlaps(camera, start_time, end_time) for row in rows)


def _delete_unreferenced_upgrades(db: sqlite3.Connection) -> None:
    """An upgrade's time range is needed to erase its narrations, including those that the user has removed."""
    db.execute(
        """DELETE FROM lessons WHERE look IS NULL
           AND id NOT IN (SELECT lesson FROM added WHERE lesson NOT NULL)
           AND ended NOT IN (SELECT added FROM removed WHERE added NOT NULL)"""
    )


def _evict_learned_entries(db: sqlite3.Connection, max_learned: int, newest_upgrade_id: int | None) -> None:
    """LRU eviction: narrations that were never used go first, the newest upgrade's last, taught ones never."""
    upgrade_ids = db.execute(
        """DELETE FROM added WHERE text IN (
               SELECT text FROM added WHERE origin = 'learned' AND text NOT IN (SELECT text FROM examples)
               ORDER BY lesson IS ? DESC, used DESC, added DESC, weight DESC, text LIMIT -1 OFFSET ?
           ) RETURNING lesson""",
        (newest_upgrade_id, max_learned),
    ).fetchall()
    # A scene that has lost all its narrations may be learned again.
    db.executemany(
        "UPDATE lessons SET look = NULL WHERE id = ?1 AND NOT EXISTS (SELECT 1 FROM added WHERE lesson = ?1)",
        upgrade_ids,
    )
    db.execute(
        """UPDATE lessons SET look = NULL WHERE id IN (
               SELECT id FROM lessons WHERE look IS NOT NULL ORDER BY id DESC LIMIT -1 OFFSET ?)""",
        (MAX_HANDLED_SCENES,),
    )
    _delete_unreferenced_upgrades(db)
