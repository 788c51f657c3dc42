"""Correction of stored event times after the system clock steps.

An epoch is the tail of the journal that was dated with one clock offset. The table `epoch` holds it, so that agents
that share the journal apply each step once, and a later run can correct a run that ended before the clock was set.
Call every function inside a write transaction.
"""

import sqlite3
from typing import NamedTuple

from agent.events import format_unix_time, parse_timestamp
from agent.journal.schema import to_milliseconds
from agent.utils.clock import MIN_STEP_SECONDS, MIN_VALID_TIME, ClockReading, get_boot_id, measure_step

DAY_SECONDS = 86_400


class _Epoch(NamedTuple):
    clock_offset: float
    first_seq: int
    start_uptime: float
    last_step_uptime: float

    def is_clock_set(self) -> bool:
        return self.clock_offset + self.last_step_uptime >= MIN_VALID_TIME


def join_epoch(db: sqlite3.Connection, clock: ClockReading, start_uptime: float, *, is_shared: bool) -> None:
    """Start an epoch for a run that began at `start_uptime`, unless the stored one may still need redating.

    That is so if another agent is running (`is_shared`), or if the clock has been unset since an earlier run.
    """
    epoch = _read_epoch(db)
    if epoch is None or (not is_shared and (epoch.is_clock_set() or measure_step(epoch.clock_offset, clock.offset))):
        _start_epoch(db, clock, start_uptime)


def redate_unset_epoch(db: sqlite3.Connection, clock: ClockReading) -> None:
    """Redate the events of this boot that were written with an unset clock, if it is set now."""
    epoch = _read_epoch(db)
    if epoch and not epoch.is_clock_set() and clock.time >= MIN_VALID_TIME:
        _redate_epoch(db, epoch, clock)


def apply_clock_step(db: sqlite3.Connection, before: ClockReading, after: ClockReading) -> None:
    """Redate the epoch for a step that the caller has observed, unless another process has already done so."""
    epoch = _read_epoch(db)
    if epoch is None or measure_step(epoch.clock_offset, before.offset):
        return
    # After a day without a step, the earlier times are probably correct: resuming a virtual machine also
    # steps the clock. The exception is a clock that turns out to have been far ahead.
    was_stable = epoch.is_clock_set() and after.uptime - epoch.last_step_uptime >= DAY_SECONDS
    was_ahead = after.time >= MIN_VALID_TIME and before.offset - after.offset >= DAY_SECONDS
    if was_stable and not was_ahead:
        _start_epoch(db, after, before.uptime)
    else:
        _redate_epoch(db, epoch, after)


def _read_epoch(db: sqlite3.Connection) -> _Epoch | None:
    row = db.execute(f"SELECT {', '.join(_Epoch._fields)} FROM epoch WHERE boot_id = ?", [get_boot_id()]).fetchone()
    return _Epoch(*row) if row else None


def _start_epoch(db: sqlite3.Connection, clock: ClockReading, start_uptime: float) -> None:
    (first_seq,) = db.execute("SELECT ifnull(max(seq), 0) + 1 FROM events").fetchone()
    db.execute("DELETE FROM epoch")
    values = (get_boot_id(), clock.offset, first_seq, start_uptime, clock.uptime)
    db.execute("INSERT INTO epoch VALUES (?, ?, ?, ?, ?)", values)


def _redate_epoch(db: sqlite3.Connection, epoch: _Epoch, clock: ClockReading) -> None:
    step_seconds = measure_step(epoch.clock_offset, clock.offset)

    def redate(unix_time: float) -> float:
        uptime = unix_time - epoch.clock_offset
        # A narration that spans two epochs has a start time from the earlier one.
        is_in_epoch = epoch.start_uptime - MIN_STEP_SECONDS <= uptime <= clock.uptime + MIN_STEP_SECONDS
        return unix_time + step_seconds if is_in_epoch else unix_time

    db.create_function("redate", 1, lambda timestamp: format_unix_time(redate(parse_timestamp(timestamp))))
    db.execute(
        """UPDATE events SET time = redate(time), began = redate(began), body = json_set(body, '$.time', redate(time))
           WHERE seq >= ?""",
        [epoch.first_seq],
    )
    db.execute(
        """UPDATE open
           SET began = redate(began), ending = json_set(ending, '$.time', redate(json_extract(ending, '$.time')))
           WHERE id IN (SELECT id FROM events WHERE seq >= ?)""",
        [epoch.first_seq],
    )
    db.create_function("redate_ms", 1, lambda milliseconds: to_milliseconds(redate(milliseconds / 1000)))
    db.execute(
        "UPDATE coverage SET began = redate_ms(began), time = redate_ms(time) WHERE first_seq >= ?", [epoch.first_seq]
    )
    db.execute("UPDATE epoch SET clock_offset = ?, last_step_uptime = ?", (clock.offset, clock.uptime))
