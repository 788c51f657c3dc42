"""Imports: the events of one video file, which a later import of that file replaces atomically.

An import that replaces others is staged. Its events are stored and delivered, but have no row in `spans`, so readers
see only the earlier import. One transaction then deletes that import and indexes the new one. Call every function that
writes inside a write transaction.
"""

import os
import sqlite3
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

from agent.events import Event, SpanEndEvent, parse_timestamp
from agent.journal.schema import to_milliseconds
from agent.journal.tombstones import compute_file_key

_EVENT_SEQS = "SELECT seq FROM file_events WHERE import_id = ?"
_HAS_EVENTS = "EXISTS (SELECT 1 FROM file_events WHERE import_id = imports.id)"


@dataclass(frozen=True, slots=True)
class ImportRecord:
    id: str
    file: str
    fingerprint: str
    """Identifies the file's content."""
    recorded_at: float
    """The Unix time at which the file starts."""
    token: str | None = None
    """An opaque value that the importer sets on completion. None if the import is running or was interrupted."""

    @property
    def file_key(self) -> str:
        return compute_file_key(self.fingerprint, self.recorded_at)


@dataclass(slots=True, eq=False)
class PendingImport:
    """An import of this run. It can be completed once `stored_count` reaches `published_count`."""

    record: ImportRecord
    replaced_ids: Collection[str]
    published_count: int = 0
    stored_count: int = 0


@dataclass(frozen=True, slots=True, eq=False)
class Completion:
    import_ids: Collection[str]
    token: str
    members: Sequence[PendingImport]
    """Those of `import_ids` that were not yet complete."""


class ImportTracker:
    """The imports of one run. The publishing thread begins and finishes them, and the journal's thread commits them."""

    def __init__(self) -> None:
        self._running: dict[tuple[str, str | None], PendingImport] = {}
        self._completions: list[Completion] = []

    def begin_import(self, record: ImportRecord, camera: str, replaces: Collection[str]) -> None:
        self._running[camera, record.file] = PendingImport(record, replaces)

    def get_import(self, camera: str, file: str | None) -> PendingImport | None:
        return self._running.get((camera, file))

    def finish_import(self, import_ids: Collection[str], token: str) -> None:
        keys = [key for key, member in self._running.items() if member.record.id in import_ids]
        members = [self._running.pop(key) for key in keys]
        for completion in self._completions.copy():
            members += [member for member in completion.members if member.record.id in import_ids]
        self._completions.append(Completion(import_ids, token, members))

    def find_ready_completions(self, batch_counts: Counter[PendingImport]) -> list[Completion]:
        """Return the completions that lack no event once a batch with `batch_counts` is stored."""
        return [
            completion
            for completion in self._completions.copy()
            if all(
                member.stored_count + batch_counts[member] == member.published_count for member in completion.members
            )
        ]

    def mark_committed(self, batch_counts: Counter[PendingImport], completions: Iterable[Completion]) -> None:
        for member, count in batch_counts.items():
            member.stored_count += count
        for completion in completions:
            self._completions.remove(completion)


def read_imports(db: sqlite3.Connection) -> list[ImportRecord]:
    rows = db.execute("SELECT id, file, fingerprint, recorded_at, token FROM imports ORDER BY rowid")
    return [ImportRecord(import_id, os.fsdecode(file), *fields) for import_id, file, *fields in rows]


def save_import(db: sqlite3.Connection, pending: PendingImport, slot: int) -> None:
    """Store the record if it is missing, as it is again after `forget` has erased the start of a running import."""
    record = pending.record
    values = (record.id, os.fsencode(record.file), record.fingerprint, record.recorded_at)
    db.execute(
        "INSERT OR IGNORE INTO imports VALUES (?, ?, ?, ?, NULL, ?)", (*values, slot if pending.replaced_ids else None)
    )


def link_file_event(db: sqlite3.Connection, seq: int, event: Event, import_id: str | None) -> None:
    """Index the row `seq` by its import and its filming time, if it has either."""
    since = until = None
    if event.recorded_at:
        since = until = to_milliseconds(parse_timestamp(event.recorded_at))
        if isinstance(event, SpanEndEvent):
            since -= to_milliseconds(event.end - event.start)
    elif import_id is None:
        return
    db.execute("INSERT INTO file_events VALUES (?, ?, ?, ?)", (seq, import_id, since, until))
    if is_staged(db, seq):
        db.execute("DELETE FROM spans WHERE seq = ?", [seq])


def get_import_id(db: sqlite3.Connection, seq: int | None) -> str | None:
    row = db.execute("SELECT import_id FROM file_events WHERE seq = ?", [seq]).fetchone()
    return row[0] if row else None


def is_staged(db: sqlite3.Connection, seq: int | None) -> bool:
    """Return whether the row `seq` of `events` belongs to a staged import."""
    query = "SELECT 1 FROM file_events JOIN imports ON id = import_id WHERE seq = ? AND staging_slot NOT NULL"
    return db.execute(query, [seq]).fetchone() is not None


def complete_imports(db: sqlite3.Connection, completion: Completion, slot: int) -> None:
    for member in completion.members:
        import_id = member.record.id
        save_import(db, member, slot)
        replaced_ids = set(member.replaced_ids) - {import_id}
        for replaced_id in replaced_ids:
            _move_tombstones(db, replaced_id, member.record.file_key)
        delete_imports(db, replaced_ids)
        db.execute(f"INSERT OR IGNORE INTO spans SELECT * FROM span_source WHERE seq IN ({_EVENT_SEQS})", [import_id])
        db.execute("UPDATE imports SET staging_slot = NULL WHERE id = ?", [import_id])
    rows = [(completion.token, import_id) for import_id in completion.import_ids]
    db.executemany("UPDATE imports SET token = ? WHERE id = ? AND staging_slot IS NULL", rows)


def _move_tombstones(db: sqlite3.Connection, import_id: str, file_key: str) -> None:
    """A file's key changes if it is redated or rewritten."""
    for row in db.execute("SELECT fingerprint, recorded_at FROM imports WHERE id = ?", [import_id]).fetchall():
        statement = "UPDATE OR REPLACE tombstones SET file_key = ? WHERE file_key = ?"
        db.execute(statement, (file_key, compute_file_key(*row)))


def discard_interrupted_imports(db: sqlite3.Connection, held_slots: Collection[int]) -> None:
    """Delete the staged imports of agents that have exited. What they were to replace is intact."""
    rows = db.execute("SELECT id, staging_slot FROM imports WHERE staging_slot NOT NULL").fetchall()
    delete_imports(db, [import_id for import_id, slot in rows if slot not in held_slots])


def delete_imports(db: sqlite3.Connection, import_ids: Iterable[str]) -> None:
    for import_id in import_ids:
        db.execute(f"DELETE FROM open WHERE id IN (SELECT id FROM events WHERE seq IN ({_EVENT_SEQS}))", [import_id])
        db.execute(f"DELETE FROM events WHERE seq IN ({_EVENT_SEQS})", [import_id])
        db.execute("DELETE FROM coverage WHERE import_id = ?", [import_id])
        db.execute("DELETE FROM imports WHERE id = ?", [import_id])


def find_imports_with_events(db: sqlite3.Connection) -> set[str]:
    return {import_id for (import_id,) in db.execute(f"SELECT id FROM imports WHERE {_HAS_EVENTS}")}


def delete_empty_imports(db: sqlite3.Connection) -> list[tuple[str, float]]:
    """Delete the records that have neither events nor coverage left. Return each one's fingerprint and filming time."""
    covered_ids = "SELECT import_id FROM coverage WHERE import_id NOT NULL"
    statement = f"DELETE FROM imports WHERE NOT {_HAS_EVENTS} AND id NOT IN ({covered_ids})"
    return db.execute(f"{statement} RETURNING fingerprint, recorded_at").fetchall()
