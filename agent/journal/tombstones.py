"""Tombstones: the parts of imported files that were erased, so that importing a file again does not restore them.

A tombstone holds a hash of the file's fingerprint and filming time, and two offsets in the file. It holds no path,
camera or text, so it outlives the import that it refers to.
"""

import hashlib
import sqlite3
from collections.abc import Iterable
from math import inf
from typing import Literal, NamedTuple

from agent.erasure_record import ErasureRecord

type TombstoneKind = Literal["range", "narration", "activity"]

_SELECT_SPANS = """SELECT fingerprint, recorded_at, kind, camera, spans.since / 1000.0, spans.until / 1000.0
                   FROM spans CROSS JOIN file_events USING (seq) JOIN imports ON imports.id = import_id"""


class Tombstone(NamedTuple):
    file_key: str
    kind: TombstoneKind
    """`range` covers everything between the offsets, and the others one span of that kind."""
    start: float
    """Seconds from the start of the file, as is `end`, which may lie in a later chapter. Infinity is the file's end."""
    end: float


def compute_file_key(fingerprint: str, recorded_at: float) -> str:
    return hashlib.sha256(f"{fingerprint} {recorded_at:.3f}".encode()).hexdigest()[:32]


def build_tombstone(
    fingerprint: str, recorded_at: float, kind: TombstoneKind, since: float = -inf, until: float = inf
) -> Tombstone:
    """`recorded_at` is the file's filming time. `since` and `until` are Unix times on the same clock."""
    start, end = round(max(0, since - recorded_at), 3), round(until - recorded_at, 3)
    return Tombstone(compute_file_key(fingerprint, recorded_at), kind, start, end)


def build_range_tombstones(db: sqlite3.Connection, record: ErasureRecord) -> list[Tombstone]:
    """Return one for each file that was filmed in the range, and one for each span that crosses an end of it."""
    parameters = {"since": record.since * 1000, "until": record.until * 1000, "camera": record.camera}
    query = """SELECT DISTINCT fingerprint, imports.recorded_at FROM coverage JOIN imports ON id = import_id
               WHERE camera = ifnull(:camera, camera) AND since < :until AND until > :since"""
    tombstones = [
        build_tombstone(fingerprint, recorded_at, "range", record.since, record.until)
        for fingerprint, recorded_at in db.execute(query, parameters)
    ]
    if tombstones:
        query = f"""{_SELECT_SPANS} WHERE kind IN ('narration', 'activity') AND spans.since < :until
                    AND spans.until > :since AND (spans.since < :since OR spans.until > :until)"""
        tombstones += [
            build_tombstone(fingerprint, recorded_at, kind, since, until)
            for fingerprint, recorded_at, kind, camera, since, until in db.execute(query, parameters)
            if record.overlaps_narration(camera, since, until)
        ]
    return tombstones


def build_span_tombstones(db: sqlite3.Connection, seq: int) -> list[Tombstone]:
    """Return the tombstone of the span whose end event is row `seq`, if an import stored it."""
    rows = db.execute(f"{_SELECT_SPANS} WHERE seq = ?", [seq])
    return [build_tombstone(fingerprint, start, kind, *bounds) for fingerprint, start, kind, _, *bounds in rows]


def save_tombstones(db: sqlite3.Connection, tombstones: Iterable[Tombstone]) -> None:
    db.executemany("INSERT OR IGNORE INTO tombstones VALUES (?, ?, ?, ?)", tombstones)


def read_tombstones(db: sqlite3.Connection, file_key: str) -> list[Tombstone]:
    return list(map(Tombstone._make, db.execute("SELECT * FROM tombstones WHERE file_key = ?", [file_key])))


def delete_tombstones(db: sqlite3.Connection, file_key: str | None = None) -> None:
    """Delete those of one file, or with None of every file."""
    db.execute("DELETE FROM tombstones WHERE file_key = ifnull(?, file_key)", [file_key])
