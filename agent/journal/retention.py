"""The journal's age and size limits."""

import logging
import sqlite3
from math import inf

from agent import metrics
from agent.config.journal import JournalSettings
from agent.erasure_record import ErasureRecord
from agent.events import format_unix_time, parse_timestamp
from agent.journal.coverage import erase_coverage
from agent.journal.imports import delete_empty_imports
from agent.journal.schema import END_TYPES, START_TYPES, USED_BYTES_QUERY
from agent.journal.tombstones import build_tombstone, save_tombstones
from agent.utils.clock import MIN_VALID_TIME, ClockReading
from agent.utils.database import write_transaction

log = logging.getLogger(__name__)

BATCH_ROWS = 200
MAX_BATCHES_PER_CALL = 50
DAY_SECONDS = 86_400
TIME_SAVE_INTERVAL_SECONDS = 60
MAX_RUNNING_GAP_SECONDS = 300
# Listing every type lets a query by time use the index `by_time`.
_ROW_TYPES = (*START_TYPES, *END_TYPES, "clip", "vocabulary", "passing")
_IN_TIME_RANGE = f"type IN {_ROW_TYPES} AND time >= ? AND time < ?"


class AgeLimit:
    """Deletes events narrated over `max_days` ago, whenever they were filmed. It is safe against a clock that is ahead.

    The journal stores the last time that an agent read. A gap from it to the current time may be a clock fault, so it
    does not count towards any age until the clock has advanced by the shorter of the gap and `max_days`.
    """

    def __init__(self, max_days: float | None) -> None:
        self._max_seconds = (max_days or 0) * DAY_SECONDS
        # Before a run, a gap is usually downtime.
        self._max_gap_seconds = max(DAY_SECONDS, self._max_seconds / 2)

    def prune_events(self, db: sqlite3.Connection, clock: ClockReading) -> None:
        """Delete a bounded number of expired events. Without a limit, only record the time."""
        is_clock_set = clock.time >= MIN_VALID_TIME
        unverified_seconds = self._track_gaps(db, clock.time) if is_clock_set else 0
        if not self._max_seconds:
            return
        # An unset clock gives valid ages only within one boot.
        expired = ErasureRecord(
            MIN_VALID_TIME if is_clock_set else clock.offset, clock.time - unverified_seconds - self._max_seconds
        )
        earliest, cutoff = format_unix_time(expired.since), format_unix_time(expired.until)
        limit = BATCH_ROWS * MAX_BATCHES_PER_CALL
        with write_transaction(db):
            if seqs := _delete_events(db, _IN_TIME_RANGE, limit, earliest, cutoff):
                # An event from an unset clock is at least as old as any event that was written after it.
                unset_bounds = "", format_unix_time(MIN_VALID_TIME)
                _delete_events(db, f"{_IN_TIME_RANGE} AND +seq < ?", limit, *unset_bounds, max(seqs))
                erase_coverage(db, ErasureRecord(-inf, min(MIN_VALID_TIME, expired.until)), "narration", max(seqs))
            if erase_coverage(db, expired, "narration") or seqs:
                _expire_imports(db)
        if seqs:
            db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Until a checkpoint, both files hold the old pages.

    def _track_gaps(self, db: sqlite3.Connection, now: float) -> float:
        """Record the current time and any gap before it. Return the total length of unverified gaps in seconds."""
        with write_transaction(db):
            last_time = _read_limit(db, "last_time")
            gap_seconds = now - (last_time or now)
            if gap_seconds > self._max_gap_seconds:
                db.execute("INSERT INTO clock_gaps VALUES (?, ?)", (last_time, now))
            if last_time is None or not 0 <= gap_seconds < TIME_SAVE_INTERVAL_SECONDS:
                db.execute("REPLACE INTO limits VALUES ('last_time', ?)", [now])
            db.execute("UPDATE clock_gaps SET until = ?1 WHERE until > ?1", [now])  # The clock has stepped back.
            db.execute(
                "DELETE FROM clock_gaps WHERE ? - until >= min(until - since, ?)", (now, self._max_seconds or inf)
            )
            (total_seconds,) = db.execute("SELECT total(until - since) FROM clock_gaps").fetchone()
        if self._max_seconds and gap_seconds > self._max_gap_seconds:
            log.warning(
                "The clock is %.1f days past the journal's last activity. In case it is wrong, journal.max_days does "
                "not count that time yet.",
                gap_seconds / DAY_SECONDS,
            )
        self._max_gap_seconds = MAX_RUNNING_GAP_SECONDS
        return float(total_seconds)


def _read_last_activity_time(db: sqlite3.Connection, now: float) -> float | None:
    """Return the latest Unix time, up to `now`, at which an agent with a set clock used the journal."""
    times = [_read_limit(db, "last_time") or 0.0]
    for row_type in _ROW_TYPES:
        query = "SELECT max(time) FROM events WHERE type = ? AND time <= ?"
        if timestamp := db.execute(query, (row_type, format_unix_time(now))).fetchone()[0]:
            times.append(parse_timestamp(timestamp))
    return max(times) if max(times) >= MIN_VALID_TIME else None


def read_clock_gaps(db: sqlite3.Connection, now: float) -> list[tuple[float, float]]:
    """Return the unverified gaps as pairs of Unix times, including the one since the journal's last activity."""
    gaps = [(_read_last_activity_time(db, now) or now, now)]
    if db.execute("SELECT 1 FROM sqlite_schema WHERE name = 'clock_gaps'").fetchone():  # It may be unmigrated.
        gaps += db.execute("SELECT since, until FROM clock_gaps")
    return gaps


def save_last_activity_time(db: sqlite3.Connection, now: float) -> None:
    """Call this before a run writes events. Journals of earlier releases have no stored time, only events."""
    if last_time := _read_last_activity_time(db, now if now >= MIN_VALID_TIME else inf):
        db.execute("REPLACE INTO limits VALUES ('last_time', ?)", [last_time])


def resolve_size_limit(db: sqlite3.Connection, settings: JournalSettings) -> float:
    """Return the limit in bytes. An explicit one is stored, so that a later run with default settings keeps it."""
    if "max_megabytes" in settings.model_fields_set:
        db.execute("REPLACE INTO limits VALUES ('megabytes', ?)", [settings.max_megabytes])
    return (_read_limit(db, "megabytes") or settings.max_megabytes) * 1e6


def prune_to_size(db: sqlite3.Connection, max_bytes: float) -> None:
    """Delete the oldest events, clips first. The work is bounded, so a lowered limit is reached over several calls."""
    for _ in range(MAX_BATCHES_PER_CALL):
        if get_used_bytes(db) <= max_bytes:
            break
        if not _delete_events(db, "type = 'clip' ORDER BY time", BATCH_ROWS):
            with write_transaction(db):
                _delete_oldest_events(db)


def _delete_oldest_events(db: sqlite3.Connection) -> None:
    """Also delete the coverage up to their time, which a report would otherwise count as silence."""
    oldest = f"SELECT camera, time, seq FROM events ORDER BY seq LIMIT {BATCH_ROWS}"
    query = f"SELECT camera, max(time), max(seq) FROM ({oldest}) GROUP BY camera"
    for camera, timestamp, seq in db.execute(query).fetchall():
        erase_coverage(db, ErasureRecord(-inf, parse_timestamp(timestamp), camera), "narration", seq)
    _delete_events(db, "true ORDER BY seq", BATCH_ROWS)
    _expire_imports(db)


def _expire_imports(db: sqlite3.Connection) -> None:
    """Without a tombstone, the next run of a directory would import the expired files again."""
    save_tombstones(db, [build_tombstone(*row, "range") for row in delete_empty_imports(db)])


def get_used_bytes(db: sqlite3.Connection) -> int:
    """Return the size that counts towards the limit. Migrated spans keep their old size, so an upgrade deletes none."""
    return int(db.execute(f"SELECT ({USED_BYTES_QUERY}) - span_count * bytes_per_span FROM migration").fetchone()[0])


def _read_limit(db: sqlite3.Connection, name: str) -> float | None:
    row = db.execute("SELECT value FROM limits WHERE name = ?", [name]).fetchone()
    return float(row[0]) if row else None


def _delete_events(db: sqlite3.Connection, condition: str, limit: int, *parameters: object) -> list[int]:
    """Return the sequence numbers of the deleted rows."""
    selection = f"SELECT seq FROM events WHERE {condition} LIMIT {limit}"
    rows = db.execute(f"DELETE FROM events WHERE seq IN ({selection}) RETURNING seq, broker", parameters).fetchall()
    if unsent_count := sum(broker is not None for _, broker in rows):
        metrics.LOST_EVENTS.labels("the broker").inc(unsent_count)
        log.warning("The journal's limit removed %d events that the broker never received.", unsent_count)
    return [seq for seq, _ in rows]
