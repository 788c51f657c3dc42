"""Coverage: the intervals in which a camera delivered clips. It distinguishes silence from time without a camera."""

import sqlite3
import uuid
from dataclasses import dataclass
from math import inf
from typing import Literal

from agent.erasure_record import ErasureRecord
from agent.journal.imports import PendingImport
from agent.journal.schema import to_milliseconds
from agent.utils.clock import ClockReading, measure_step

# A longer wait for a live camera's next clip is a suspend or a stall, not part of the interval.
MAX_CLIP_INTERVAL_SECONDS = 60
MIN_REMAINDER_SECONDS = 0.5

Clock = Literal["narration", "filming"]
_COLUMNS_BY_CLOCK = {"narration": "began, time", "filming": "recorded_at, until"}


@dataclass(frozen=True, slots=True)
class CoveredClip:
    camera: str
    start: float
    end: float
    file: str | None
    recorded_at: float | None
    """The Unix time at which `start` was filmed."""
    clock: ClockReading
    """When the clip was narrated."""


@dataclass(frozen=True, slots=True)
class CoverageUpdate:
    """Adds `seconds` of source time, which end with `clip`, to the interval `stream_id`."""

    stream_id: str
    seconds: float
    clip: CoveredClip
    pending_import: PendingImport | None

    def get_time(self, clock_offset: float) -> float:
        """Return the Unix time of narration according to a clock with `clock_offset`."""
        return self.clip.clock.time + measure_step(self.clip.clock.offset, clock_offset)


def build_update(
    previous: CoverageUpdate | None, clip: CoveredClip, pending_import: PendingImport | None
) -> CoverageUpdate:
    """Extend the interval of the camera's `previous` update if `clip` continues it, and otherwise start a new one."""
    if previous and _is_continuation(previous.clip, clip):
        return CoverageUpdate(previous.stream_id, clip.end - previous.clip.end, clip, pending_import)
    return CoverageUpdate(uuid.uuid4().hex, clip.end - clip.start, clip, pending_import)


def save_update(db: sqlite3.Connection, update: CoverageUpdate, clock_offset: float) -> None:
    clip = update.clip
    recorded_at = clip.recorded_at and to_milliseconds(clip.recorded_at + clip.end - clip.start - update.seconds)
    db.execute(
        """INSERT INTO coverage (stream_id, camera, began, time, recorded_at, seconds, import_id, first_seq)
           VALUES (:stream_id, :camera, :time, :time, :recorded_at, :seconds, :import_id,
                   ifnull((SELECT seq FROM main.sqlite_sequence WHERE name = 'events'), 0) + 1)
           ON CONFLICT (stream_id) DO UPDATE SET time = :time, seconds = round(seconds + :seconds, 3)""",
        {
            "stream_id": update.stream_id,
            "camera": clip.camera,
            "time": to_milliseconds(update.get_time(clock_offset)),
            "recorded_at": recorded_at,
            "seconds": round(update.seconds, 3),
            "import_id": update.pending_import and update.pending_import.record.id,
        },
    )


def erase_coverage(db: sqlite3.Connection, record: ErasureRecord, clock: Clock, max_first_seq: float = inf) -> bool:
    """Cut the record's range, measured on `clock`, out of every interval. Return whether any was cut.

    Intervals that started after the event `max_first_seq` was written are kept. Call it inside a write transaction.
    """
    since, until = record.since * 1000, record.until * 1000
    query = f"""WITH intervals (key, low, high, seconds) AS (
                    SELECT rowid, {_COLUMNS_BY_CLOCK[clock]}, seconds FROM coverage
                    WHERE camera = ifnull(?, camera) AND first_seq <= ?)
                SELECT * FROM intervals WHERE low < ? AND high >= ?"""
    rows = db.execute(query, (record.camera, max_first_seq, until, since)).fetchall()
    for rowid, low, high, seconds in rows:
        length = max(high - low, 1)
        head_fraction, tail_fraction = (since - low) / length, (high - until) / length
        if head_fraction * seconds >= MIN_REMAINDER_SECONDS:
            copy = """INSERT INTO coverage (camera, began, time, recorded_at, seconds, import_id, first_seq)
                      SELECT camera, began, round(began + ?1 * (time - began)), recorded_at, round(?1 * seconds, 3),
                             import_id, first_seq FROM coverage WHERE rowid = ?2"""
            db.execute(copy, (head_fraction, rowid))
        if tail_fraction * seconds >= MIN_REMAINDER_SECONDS:  # The tail keeps `stream_id`, so it can still grow.
            trim = """UPDATE coverage SET began = round(time - ?1 * (time - began)), seconds = round(?1 * seconds, 3),
                             recorded_at = round(recorded_at + (1 - ?1) * seconds * 1000) WHERE rowid = ?2"""
            db.execute(trim, (tail_fraction, rowid))
        else:
            db.execute("DELETE FROM coverage WHERE rowid = ?", [rowid])
    return bool(rows)


def _is_continuation(previous: CoveredClip, clip: CoveredClip) -> bool:
    is_stalled = clip.recorded_at is None and clip.clock.uptime - previous.clock.uptime > MAX_CLIP_INTERVAL_SECONDS
    has_stepped = measure_step(previous.clock.offset, clip.clock.offset)
    return clip.file == previous.file and clip.start > previous.start and not (is_stalled or has_stepped)
