"""Events that are queued for the journal, and the erasures that apply to them."""

import sqlite3
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from math import inf

from agent.erasure_record import ErasureRecord
from agent.events import Event, SpanEndEvent, SpanStartEvent, format_unix_time, parse_timestamp
from agent.journal.coverage import CoverageUpdate
from agent.journal.embeddings import StoredEmbedding
from agent.journal.imports import PendingImport
from agent.utils.clock import ClockReading, measure_step

MAX_ACTIVE_ERASURES = 100
# Frames, predictions and other data that never reach the journal stay in memory for about this long.
RECENT_DATA_SECONDS = 60


@dataclass(slots=True, eq=False)
class PendingEvent:
    event: Event
    clock_offset: float
    """`ClockReading.offset` when the event was published."""
    embedding: StoredEmbedding | None = None
    pending_import: PendingImport | None = None
    paired_event: PendingEvent | None = None
    """The end event of a start event, once it is published, and the start event of an end event."""
    is_sent: bool = False
    """Whether the broker acknowledged it while the journal could not be written."""
    is_erased: bool = False

    def get_time(self, clock_offset: float) -> float:
        """Return the event's Unix time according to a clock with `clock_offset`."""
        return parse_timestamp(self.event.time) + measure_step(self.clock_offset, clock_offset)

    def to_redated_event(self, clock_offset: float) -> Event:
        if not measure_step(self.clock_offset, clock_offset):
            return self.event
        return replace(self.event, time=format_unix_time(self.get_time(clock_offset)))


@dataclass(slots=True)
class _Erasure:
    record: ErasureRecord
    """Its `until` is at most the time of the `forget`, so it never covers later events."""
    filming_record: ErasureRecord
    """The range as it was given. It applies to the filming time of what was published before `created`."""
    created: float
    clock_offset: float
    has_effect: bool

    def covers(self, pending: PendingEvent) -> bool:
        event, paired_event = pending.event, pending.paired_event
        if isinstance(event, SpanEndEvent):
            return paired_event is not None and self.covers(paired_event)
        start_time = end_time = pending.get_time(self.clock_offset)
        filming_start = filming_end = event.recorded_at
        if isinstance(event, SpanStartEvent):
            end_time = paired_event.get_time(self.clock_offset) if paired_event else inf
            filming_end = paired_event.event.recorded_at if paired_event else filming_start
        if filming_start and filming_end and start_time < self.created:
            filming_times = parse_timestamp(filming_start), parse_timestamp(filming_end)
            if self.filming_record.overlaps_narration(event.camera, *filming_times):
                return True
        return self.record.overlaps_narration(event.camera, start_time, end_time)

    def covers_clip(self, update: CoverageUpdate) -> bool:
        camera, recorded_at, time = update.clip.camera, update.clip.recorded_at, update.get_time(self.clock_offset)
        if recorded_at and time < self.created and self.filming_record.overlaps(camera, recorded_at, recorded_at):
            return True
        return self.record.overlaps(camera, time, time)


class ErasureFeed:
    """Follows the table `erasures`, to which `forget` appends from any process."""

    def __init__(self, start_clock: ClockReading) -> None:
        self._start_time = start_clock.time
        self._generation = 0
        self._active: deque[_Erasure] = deque(maxlen=MAX_ACTIVE_ERASURES)
        self._unreported: dict[int, _Erasure] = {}

    def skip_earlier_runs(self, db: sqlite3.Connection, now: float) -> None:
        query = "SELECT ifnull(max(generation), 0) FROM erasures WHERE created NOT BETWEEN ? AND ?"
        (self._generation,) = db.execute(query, (self._start_time, now)).fetchone()

    def mark_erased(self, db: sqlite3.Connection, queued_events: Iterable[PendingEvent]) -> None:
        """Read new erasures, and set `is_erased` on the events that any erasure of this run covers."""
        query = "SELECT generation, since, until, camera, created, clock_offset FROM erasures WHERE generation > ?"
        for generation, since, until, camera, created, offset in db.execute(query, [self._generation]).fetchall():
            records = ErasureRecord(since, min(until, created), camera), ErasureRecord(since, until, camera)
            erasure = _Erasure(*records, created, offset, has_effect=until > created - RECENT_DATA_SECONDS)
            self._active.append(erasure)
            self._unreported[generation] = erasure
            self._generation = generation
        for pending in queued_events:
            for erasure in self._active:
                if not pending.is_erased and erasure.covers(pending):
                    pending.is_erased = erasure.has_effect = True

    def is_clip_erased(self, update: CoverageUpdate) -> bool:
        return any(erasure.covers_clip(update) for erasure in self._active)

    def was_queued_during_erasure(self, pending: PendingEvent) -> bool:
        return any(pending.get_time(erasure.clock_offset) < erasure.created for erasure in self._active)

    def pop_completed(self, db: sqlite3.Connection) -> list[ErasureRecord]:
        """Return, once each, the erasures that have finished deleting events. Those without effect are omitted."""
        records = []
        query = "SELECT generation, event_count FROM erasures WHERE generation >= ? AND event_count IS NOT NULL"
        for generation, event_count in db.execute(query, [min(self._unreported, default=inf)]).fetchall():
            erasure = self._unreported.pop(generation, None)
            if erasure and (event_count or erasure.has_effect):
                records.append(erasure.record)
        return records
