"""An agent's connection to the journal: appending events and tracking open spans."""

import sqlite3
import time
from collections import Counter, deque
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from agent.config.journal import JournalSettings
from agent.erasure_record import ErasureRecord
from agent.errors import NotFoundError, StorageError
from agent.events import (
    ActivityEndEvent,
    ActivityStartEvent,
    EndEvent,
    Event,
    SpanEndEvent,
    SpanStartEvent,
    VocabularyEvent,
    parse_event,
)
from agent.journal import coverage, imports, redating, reserve, retention, slots, tombstones
from agent.journal.delivery import DeliveryCursor
from agent.journal.embeddings import StoredEmbedding, move_embedding, save_embedding
from agent.journal.file_edits import FileEdit, read_file_edits
from agent.journal.imports import ImportRecord, PendingImport
from agent.journal.pending import ErasureFeed, PendingEvent
from agent.journal.reader import JournalFilter, JournalReader
from agent.journal.schema import JOURNAL_SCHEMA, find_start_seq, get_journal_path
from agent.journal.segments import Segment
from agent.utils.arrays import FloatArray
from agent.utils.clock import measure_step, read_clock
from agent.utils.database import connect_database, translate_errors, write_transaction

PRUNE_INTERVAL_SECONDS = 5
MAX_QUEUED_COVERAGE_UPDATES = 100_000


class JournalWriter:
    """Call every method from one thread, unless its docstring says that it is thread-safe."""

    name = "the journal"

    def __init__(
        self, state_dir: Path, settings: JournalSettings, *, broker: str | None, transient_cameras: Collection[str] = ()
    ) -> None:
        """Events are addressed to `broker`. Those of `transient_cameras` are stored only until it has them."""
        self.embedding_model: str | None = None
        """The image encoder of this run. No embedding is stored until it is set."""
        self.imports = imports.ImportTracker()
        self._state_dir = state_dir
        self._path = get_journal_path(state_dir)
        self._settings = settings
        self._broker = broker
        self._transient_cameras = transient_cameras
        self._slot, self._slot_lock = slots.acquire_slot(state_dir)
        self._delivery = DeliveryCursor(self._slot, broker)
        self._clock = read_clock()  # As of the last commit.
        self._erasures = ErasureFeed(self._clock)
        self._age_limit = retention.AgeLimit(settings.max_days)
        self._is_failing = False
        self._pending_starts: dict[str, PendingEvent] = {}
        self._db: sqlite3.Connection | None = None
        self._recovery_end_events: dict[str, PendingEvent] = {}
        self._open_ids: set[str] = set()
        self._erased_ids: frozenset[str] = frozenset()
        self._max_bytes = 0.0
        self._next_prune_time = 0.0
        self._recovered_events: list[Event] = []
        self._last_coverage_updates: dict[str, coverage.CoverageUpdate] = {}
        self._coverage_updates: deque[coverage.CoverageUpdate] = deque()

    def open(self) -> list[Event]:
        """Return the end events of spans that a crash left open. If the disk is full or busy, `write` retries."""
        try:
            self._connect()
        except (sqlite3.DatabaseError, OSError) as error:
            if type(error) is sqlite3.DatabaseError:  # The subclasses are not about corruption.
                raise StorageError(f"{self._path} is damaged ({error}). Move it away to start a new journal.") from None
        return self._recovered_events

    def create_pending(self, event: Event, embedding: FloatArray | None = None) -> PendingEvent:
        """Wrap an event for a later `write`, at the time of its publication. Thread-safe."""
        pending_import = self.imports.get_import(event.camera, event.file)
        pending = PendingEvent(event, read_clock().offset, self._quantize(embedding), pending_import)
        if pending_import:
            pending_import.published_count += 1
        if isinstance(event, SpanStartEvent):
            self._pending_starts[event.id] = pending
        elif isinstance(event, SpanEndEvent):
            self._recovery_end_events.pop(event.id, None)
            if start := self._pending_starts.pop(event.id, None):
                pending.paired_event, start.paired_event = start, pending
        return pending

    def record_clip(self, camera: str, start: float, end: float, file: str | None, recorded_at: float | None) -> None:
        """Extend the camera's coverage with the next `write`. Thread-safe."""
        if camera not in self._transient_cameras and len(self._coverage_updates) < MAX_QUEUED_COVERAGE_UPDATES:
            clip = coverage.CoveredClip(camera, start, end, file, recorded_at, read_clock())
            previous = self._last_coverage_updates.get(camera)
            update = coverage.build_update(previous, clip, self.imports.get_import(camera, file))
            self._last_coverage_updates[camera] = update
            self._coverage_updates.append(update)

    def end_coverage(self, camera: str) -> None:
        """Start a new interval with the camera's next clip. Thread-safe."""
        self._last_coverage_updates.pop(camera, None)

    def read_imports(self) -> list[ImportRecord]:
        with suppress(sqlite3.Error):
            if self._db:
                return imports.read_imports(self._db)
        return []

    def read_file_edits(self, records: Sequence[ImportRecord]) -> list[FileEdit]:
        with translate_errors(self._path):
            return read_file_edits(self._db, records) if self._db else []

    def delete_tombstones(self, record: ImportRecord) -> None:
        with translate_errors(self._path):
            tombstones.delete_tombstones(self._connect(), record.file_key)

    def write(self, events: Sequence[Event | PendingEvent]) -> None:
        """Append all events, or none and raise OSError. Also save the open spans and apply the limits."""
        batch = [event if isinstance(event, PendingEvent) else self.create_pending(event) for event in events]
        # Events queued while the disk was full must not consume the reserve space that `forget` has released.
        if self._is_failing and reserve.is_erasure_running(self._state_dir):
            raise OSError("`narrator forget` is running")
        try:
            db = self._connect()
            self._commit_batch(db, batch)
        except sqlite3.Error as error:
            self._is_failing = True
            raise OSError(f"{error} ({self._path})") from None
        self._is_failing = False
        if time.monotonic() >= self._next_prune_time:
            self._next_prune_time = time.monotonic() + PRUNE_INTERVAL_SECONDS
            reserve.grow_reserve(self._state_dir)
            with suppress(sqlite3.Error):
                self._age_limit.prune_events(db, self._clock)
                retention.prune_to_size(db, self._max_bytes)
                self._delivery.update_backlog_count(db)

    def set_recovery_end_event(self, end_event: SpanEndEvent, embedding: FloatArray | None = None) -> None:
        """Set the event that ends this open span if the agent crashes. Thread-safe."""
        self._recovery_end_events[end_event.id] = PendingEvent(
            end_event, read_clock().offset, self._quantize(embedding)
        )

    def is_erased(self, span_id: str) -> bool:
        """Return whether `forget` has erased this open span. Thread-safe."""
        return span_id in self._erased_ids

    def pop_erasures(self, queued_events: Sequence[PendingEvent] = ()) -> list[ErasureRecord]:
        """Return the erasures completed since the previous call, and mark the `queued_events` that they cover."""
        with suppress(sqlite3.Error):
            if self._db:
                self._erasures.mark_erased(self._db, queued_events)
                records = self._erasures.pop_completed(self._db)
                self._update_erased_ids(self._db)
                return records
        return []

    def get_backlog_count(self) -> int:
        """Return the number of stored events that the broker has not acknowledged. Thread-safe."""
        return self._delivery.backlog_count

    def read_unsent(self, limit: int) -> list[tuple[int, Event]]:
        """Return the oldest unacknowledged events, each with its sequence number."""
        with suppress(sqlite3.Error):
            if self._db:
                return self._delivery.read_unsent(self._db, limit)
        return []

    def mark_sent(self, last_seq: int, count: int) -> None:
        """Acknowledge the `count` events up to the sequence number `last_seq`."""
        self._delivery.mark_sent(self._connect(), last_seq, count)

    def read_recent(self, limit: int, cameras: Collection[str] = ()) -> list[Event]:
        """Return the last `limit` start, end and vocabulary events, and that many of each of `cameras`, in order."""
        query = "SELECT seq, body FROM events WHERE +type IN ('start', 'end', 'vocabulary')"
        with suppress(sqlite3.Error):
            if self._db:
                # Ordering only by time would hide the events of a clock that is behind.
                rows = set(self._db.execute(f"{query} ORDER BY seq DESC LIMIT ?", [limit]))
                for camera in cameras:
                    rows.update(self._db.execute(f"{query} AND camera = ? ORDER BY time DESC LIMIT ?", (camera, limit)))
                return [parse_event(body) for _, body in sorted(rows)]
        return []

    def read_activities(self, filters: JournalFilter) -> list[Segment]:
        with suppress(sqlite3.Error, NotFoundError):
            if self._db:
                return JournalReader(self._db, filters).read_activities()
        return []

    def close(self) -> None:
        if self._db:
            self._db.close()
        self._slot_lock.release()

    def _quantize(self, embedding: FloatArray | None) -> StoredEmbedding | None:
        if embedding is None or self.embedding_model is None or not self._settings.image_embeddings:
            return None
        return StoredEmbedding.quantize(self.embedding_model, embedding)

    def _connect(self) -> sqlite3.Connection:
        if self._db is None:
            with ExitStack() as on_failure:
                db = connect_database(self._path, JOURNAL_SCHEMA, timeout_seconds=0.5)
                on_failure.callback(db.close)
                with write_transaction(db):
                    clock = read_clock()
                    other_slots = slots.find_held_slots(self._state_dir) - {self._slot}
                    self._max_bytes = retention.resolve_size_limit(db, self._settings)
                    retention.save_last_activity_time(db, clock.time)
                    redating.redate_unset_epoch(db, clock)
                    imports.discard_interrupted_imports(db, other_slots)
                    recovered_events = self._recover_orphaned_slots(db, other_slots)
                    redating.join_epoch(db, clock, self._clock.uptime, is_shared=bool(other_slots))
                    self._erasures.skip_earlier_runs(db, clock.time)
                self._delivery.update_backlog_count(db)
                on_failure.pop_all()
            self._db, self._clock, self._recovered_events = db, clock, recovered_events
        return self._db

    def _recover_orphaned_slots(self, db: sqlite3.Connection, other_slots: set[int]) -> list[Event]:
        orphaned_slots = slots.find_orphaned_slots(db, other_slots)
        end_events = []
        for body, start_time, broker, slot in db.execute("SELECT ending, began, broker, slot FROM open").fetchall():
            if slot in orphaned_slots:
                end_events.append(end_event := parse_event(body))
                db.execute("DELETE FROM open WHERE id = ?", [end_event.id])
                import_id = imports.get_import_id(db, find_start_seq(db, end_event.camera, start_time, end_event.id))
                self._insert_event(db, end_event, start_time, broker, import_id)
        slots.adopt_unsent_events(db, orphaned_slots, self._slot, self._broker)
        return end_events

    def _commit_batch(self, db: sqlite3.Connection, batch: Sequence[PendingEvent]) -> None:
        import_event_counts = Counter(pending.pending_import for pending in batch if pending.pending_import)
        completions = self.imports.find_ready_completions(import_event_counts)
        coverage_updates = self._coverage_updates.copy()  # Read last, so it holds every clip of a completed import.
        with write_transaction(db):
            clock = read_clock()
            if measure_step(self._clock.offset, clock.offset):
                redating.apply_clock_step(db, self._clock, clock)
            self._erasures.mark_erased(db, batch)
            for update in coverage_updates:
                if not self._erasures.is_clip_erased(update):
                    self._save_import(db, update.pending_import)
                    coverage.save_update(db, update, clock.offset)
            for pending in batch:
                self._store_event(db, pending, clock.offset)
            for pending in self._recovery_end_events.copy().values():
                _save_open_span(db, pending, clock.offset)
            for completion in completions:
                imports.complete_imports(db, completion, self._slot)
        self._clock = clock
        self._delivery.backlog_count += len(batch) if self._broker else 0
        for _ in coverage_updates:
            self._coverage_updates.popleft()
        self.imports.mark_committed(import_event_counts, completions)
        for pending in batch:
            if isinstance(pending.event, SpanStartEvent) and pending.event.camera not in self._transient_cameras:
                self._open_ids.add(pending.event.id)
            elif isinstance(pending.event, SpanEndEvent):
                self._open_ids.discard(pending.event.id)
        with suppress(sqlite3.Error):  # The batch is committed, and must not be retried.
            self._update_erased_ids(db)

    def _save_import(self, db: sqlite3.Connection, pending_import: PendingImport | None) -> str | None:
        if pending_import is None:
            return None
        imports.save_import(db, pending_import, self._slot)
        return pending_import.record.id

    def _update_erased_ids(self, db: sqlite3.Connection) -> None:
        stored_ids = {event_id for (event_id,) in db.execute("SELECT id FROM open")}
        erased_ids = {event_id for event_id, start in self._pending_starts.copy().items() if start.is_erased}
        self._erased_ids = frozenset(self._open_ids - stored_ids | erased_ids)

    def _store_event(self, db: sqlite3.Connection, pending: PendingEvent, clock_offset: float) -> None:
        event = pending.to_redated_event(clock_offset)
        broker = None if pending.is_sent else self._broker
        if isinstance(event, SpanEndEvent) and event.camera not in self._transient_cameras:
            self._store_end_event(db, pending, clock_offset, broker)
        elif pending.is_erased:
            return
        elif event.camera in self._transient_cameras:
            self._insert_passing_event(db, event, broker)
        else:
            self._insert_event(db, event, event.time, broker, self._save_import(db, pending.pending_import))
            if isinstance(event, SpanStartEvent):
                end_json = event.to_end_event(event.start, event.time).to_json()
                values = (event.id, event.camera, event.time, end_json, self._broker, self._slot)
                db.execute("INSERT INTO open VALUES (?, ?, ?, ?, ?, ?)", values)

    def _store_end_event(
        self, db: sqlite3.Connection, pending: PendingEvent, clock_offset: float, broker: str | None
    ) -> None:
        event, start = pending.to_redated_event(clock_offset), pending.paired_event
        assert isinstance(event, SpanEndEvent)
        is_start_stored = event.id in self._open_ids and not (start and start.is_erased)
        may_be_missing = not is_start_stored or self._erasures.was_queued_during_erasure(pending)
        if rows := db.execute("DELETE FROM open WHERE id = ? RETURNING began", [event.id]).fetchall():
            import_id = self._save_import(db, pending.pending_import)
            self._insert_event(db, event, rows[0][0], broker, import_id, pending.embedding)
        elif start and may_be_missing and not pending.is_erased:
            # Either the full queue dropped the start event, or `forget` treated the span as open although it had
            # ended before the range.
            start_event = start.to_redated_event(clock_offset)
            import_id = self._save_import(db, pending.pending_import)
            if is_start_stored:
                self._insert_event(db, start_event, start_event.time, broker, import_id)
            self._insert_event(db, event, start_event.time, broker, import_id, pending.embedding)
        elif is_start_stored or (start and start.is_sent):
            # The span was erased while open. Subscribers need its end event, but not its content.
            self._insert_passing_event(db, _redact_end_event(event), broker)

    def _insert_event(
        self,
        db: sqlite3.Connection,
        event: Event,
        start_time: str,
        broker: str | None,
        import_id: str | None,
        embedding: StoredEmbedding | None = None,
    ) -> None:
        seq = self._insert_row(db, event.type, event, start_time, broker)
        imports.link_file_event(db, seq, event, import_id)
        if isinstance(event, EndEvent):
            if embedding:
                save_embedding(db, seq, embedding)
            if start_seq := find_start_seq(db, event.camera, start_time, event.id):
                move_embedding(db, start_seq, seq)

    def _insert_passing_event(self, db: sqlite3.Connection, event: Event, broker: str | None) -> None:
        if broker:
            self._insert_row(db, "passing", event, event.time, broker)

    def _insert_row(
        self, db: sqlite3.Connection, row_type: str, event: Event, start_time: str, broker: str | None
    ) -> int:
        row = (row_type, event.id, event.camera, event.time, start_time, _get_text(event), event.to_json())
        slot = self._slot if broker else None
        cursor = db.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", (*row, broker, slot))
        assert cursor.lastrowid
        return cursor.lastrowid


def _save_open_span(db: sqlite3.Connection, pending: PendingEvent, clock_offset: float) -> None:
    end_event = pending.to_redated_event(clock_offset)
    statement = "UPDATE open SET ending = ? WHERE id = ? RETURNING began"
    for (start_time,) in db.execute(statement, (end_event.to_json(), end_event.id)).fetchall():
        if pending.embedding and (start_seq := find_start_seq(db, end_event.camera, start_time, end_event.id)):
            save_embedding(db, start_seq, pending.embedding)


def _redact_end_event(event: SpanEndEvent) -> SpanEndEvent:
    event = replace(event, file=None, file_offset=None, recorded_at=None)
    return replace(event, text="", scene="") if isinstance(event, EndEvent) else replace(event, activity="", label="")


def _get_text(event: Event) -> str:
    """Return the value of the column `text`."""
    if isinstance(event, ActivityStartEvent | ActivityEndEvent):
        return event.activity
    return event.scene if isinstance(event, VocabularyEvent) else event.text
