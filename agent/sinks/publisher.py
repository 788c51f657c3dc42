"""Fan-out of each event to the journal, the other sinks and the subscribers."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from datetime import UTC, datetime
from typing import Any

from agent.erasure_record import ErasureRecord
from agent.errors import StorageError
from agent.events import ClockStep, Event, SpanEndEvent, SpanStartEvent, format_unix_time
from agent.journal.file_edits import FileEdit
from agent.journal.imports import ImportRecord
from agent.journal.pending import PendingEvent
from agent.journal.reader import JournalFilter
from agent.journal.segments import Segment
from agent.journal.writer import JournalWriter
from agent.sinks.base import BufferedSink, Sink
from agent.sinks.outbox import Outbox
from agent.utils.arrays import FloatArray
from agent.utils.clock import measure_step, read_clock
from agent.utils.concurrency import ChangeNotifier, DropOldestQueue, run_background_tasks

log = logging.getLogger(__name__)

MAINTENANCE_INTERVAL_SECONDS = 1
FLUSH_TIMEOUT_SECONDS = 10
MAX_QUEUED_NOTIFICATIONS = 256

type Notification = Event | ErasureRecord | ClockStep | None
"""None means that a camera's status has changed."""


class Publisher:
    def __init__(
        self, journal: JournalWriter, sinks: Sequence[Sink], reader: DropOldestQueue[Event] | None = None
    ) -> None:
        """`reader` is the queue of the Python API. Like a sink, it applies backpressure to file sources."""
        self._journal = journal
        self._journal_buffer: BufferedSink[PendingEvent] = BufferedSink(journal)
        self._output_buffers = [BufferedSink(sink) for sink in sinks]
        self._buffers: list[BufferedSink[Any]] = [self._journal_buffer, *self._output_buffers]
        self._reader = reader
        self._recovered_events: list[Event] = []
        self._subscribers: set[DropOldestQueue[Notification]] = set()
        self._erase_callbacks: list[Callable[[ErasureRecord], None]] = []
        self._clock_step_callbacks: list[Callable[[float], None]] = []
        self._clock = read_clock()
        self.outbox = Outbox(journal, self._journal_buffer)
        self.notifier = ChangeNotifier()
        """Notified whenever a camera's state may have changed."""

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Open the journal and run the sinks during the block, then flush them.

        Raises StorageError, also in place of CancelledError, if the journal or a failing output lost events.
        """
        try:
            async with AsyncExitStack() as stack:
                for buffer in self._buffers:
                    await stack.enter_async_context(buffer.open())
                self._recovered_events = await self._journal_buffer.submit(self._journal.open)
                await stack.enter_async_context(run_background_tasks(self._run_maintenance()))
                stack.callback(self._journal_buffer.request_write)  # The last clips' coverage may have no event.
                yield
        except asyncio.CancelledError:
            self._report_losses()
            raise
        self._report_losses()

    def open_outputs(self, live_cameras: Collection[str]) -> None:
        """Create the output files, and write the end events that a crashed run of `live_cameras` never published."""
        for buffer in self._output_buffers:
            buffer.request_write()
            for event in self._recovered_events:
                if event.camera in live_cameras:
                    buffer.put(event)

    def set_embedding_model(self, model: str) -> None:
        """Name the image encoder whose embeddings `publish` and `update_open_span` receive."""
        self._journal.embedding_model = model

    def publish(self, event: Event, embedding: FloatArray | None = None) -> None:
        """`embedding`, of shape `(visual_dim,)`, accompanies an EndEvent. Only the journal receives it."""
        self._check_clock()
        self._journal_buffer.put(self._journal.create_pending(event, embedding))
        for buffer in self._output_buffers:
            buffer.put(event)
        if self._reader:
            self._reader.put(event)
        self.notify_subscribers(event)

    def notify_subscribers(self, notification: Notification = None) -> None:
        for subscriber in self._subscribers:
            subscriber.put(notification)
        self.notifier.notify_all()

    def update_open_span(self, end_event: SpanEndEvent, embedding: FloatArray | None = None) -> None:
        """Set the event with which the next run ends this narration or activity if the agent crashes now."""
        self._journal.set_recovery_end_event(end_event, embedding)

    def record_clip(
        self, camera: str, start: float, end: float, *, file: str | None = None, recorded_at: float | None = None
    ) -> None:
        """Record that `camera` was running from `start` to `end` seconds. `recorded_at` is the Unix time of `start`."""
        self._journal.record_clip(camera, start, end, file, recorded_at)

    def end_coverage(self, camera: str) -> None:
        """Record that `camera` is not running until its next clip."""
        self._journal.end_coverage(camera)

    async def read_imports(self) -> list[ImportRecord]:
        await self.flush_journal()
        return await self._journal_buffer.submit(self._journal.read_imports)

    async def read_file_edits(self, records: Sequence[ImportRecord]) -> list[FileEdit]:
        """`records` are a new import of one file, and the imports that it replaces."""
        return await self._journal_buffer.submit(self._journal.read_file_edits, records)

    async def delete_tombstones(self, record: ImportRecord) -> None:
        """Allow the erased parts of the record's file to be imported again."""
        await self._journal_buffer.submit(self._journal.delete_tombstones, record)

    def begin_import(self, record: ImportRecord, camera: str, replaces: Collection[str] = ()) -> None:
        """Attach the later events of `camera` and `record.file` to `record`. `replaces` holds import ids."""
        self._journal.imports.begin_import(record, camera, replaces)

    def finish_import(self, import_ids: Collection[str], token: str) -> None:
        """Set `token` and delete the replaced imports in one transaction, once every event of these is stored.

        If the queue has dropped one of their events, that never happens. An import that is already complete only gets
        the new `token`, and an unknown id is ignored.
        """
        self._journal.imports.finish_import(import_ids, token)
        self._journal_buffer.request_write()

    async def wait_for_capacity(self) -> None:
        for buffer in self._buffers:
            await buffer.wait_for_capacity()
        if self._reader:
            await self._reader.wait_for_capacity()

    async def finish(self) -> None:
        """Flush every sink. Raise StorageError if any has unwritten events."""
        for error in await asyncio.gather(*(buffer.finish() for buffer in self._buffers), return_exceptions=True):
            if error:
                raise error

    def format_loss_message(self) -> str | None:
        """Return a message with the number of events not written to the journal or a failing output. Thread-safe."""
        buffers: list[BufferedSink[Any]] = [
            self._journal_buffer,
            *(buffer for buffer in self._output_buffers if buffer.error_message),
        ]
        messages = [buffer.format_loss_message() for buffer in buffers if buffer.get_unwritten_count()]
        return f"{' '.join(messages)} Check the disk." if messages else None

    def on_erase(self, callback: Callable[[ErasureRecord], None]) -> None:
        """Call `callback` on the event loop soon after each `forget`, by any process, that may concern this run.

        The record's `until` is at most the time of the `forget`.
        """
        self._erase_callbacks.append(callback)

    def on_clock_step(self, callback: Callable[[float], None]) -> None:
        """Call `callback` on the event loop with each step of the system clock, in seconds (positive is forward)."""
        self._clock_step_callbacks.append(callback)

    def is_erased(self, start: SpanStartEvent) -> bool:
        """Return whether `forget` has erased this open narration or activity."""
        return self._journal.is_erased(start.id)

    async def flush_journal(self) -> None:
        """Wait for queued events, so that a following read of the journal includes them."""
        await self._journal_buffer.flush(FLUSH_TIMEOUT_SECONDS)

    async def get_recent_events(self, limit: int, cameras: Collection[str] = ()) -> list[Event]:
        """Return the last `limit` start, end and vocabulary events, and that many of each of `cameras`."""
        await self.flush_journal()
        return await self._journal_buffer.submit(self._journal.read_recent, limit, cameras)

    async def read_activities(self, camera: str, since: float) -> list[Segment]:
        """Return the activities of `camera` that ended after the Unix time `since`, without the open ones."""
        await self.flush_journal()
        filters = JournalFilter(datetime.fromtimestamp(since, UTC), camera=camera)
        segments = await self._journal_buffer.submit(self._journal.read_activities, filters)
        return [segment for segment in segments if segment.seq is not None]

    @asynccontextmanager
    async def subscribe(self) -> AsyncIterator[AsyncIterator[Notification]]:
        """A slow subscriber loses its oldest events and status changes, but never an erasure or a clock step."""
        subscriber: DropOldestQueue[Notification] = DropOldestQueue(
            MAX_QUEUED_NOTIFICATIONS, is_droppable=lambda item: not isinstance(item, ErasureRecord | ClockStep)
        )
        self._subscribers.add(subscriber)
        try:
            yield subscriber
        finally:
            self._subscribers.remove(subscriber)

    async def _run_maintenance(self) -> None:
        """Apply the journal's limits, save open narrations and report erasures, even while no event is published."""
        while True:
            self._check_clock()
            self._journal_buffer.request_write()
            queued_events = self._journal_buffer.get_queued_events()
            for record in await self._journal_buffer.submit(self._journal.pop_erasures, queued_events):
                for callback in self._erase_callbacks:
                    callback(record)
                self.notify_subscribers(record)
            await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)

    def _check_clock(self) -> None:
        previous_clock, self._clock = self._clock, read_clock()
        if step_seconds := measure_step(previous_clock.offset, self._clock.offset):
            old_time, new_time = format_unix_time(self._clock.time - step_seconds), format_unix_time(self._clock.time)
            log.warning("The system clock stepped by %+.0f s, from %s to %s.", step_seconds, old_time, new_time)
            self._journal_buffer.request_write()  # The write redates the journal, before a callback can read it.
            for callback in self._clock_step_callbacks:
                callback(step_seconds)
            self.notify_subscribers(ClockStep(step_seconds))

    def _report_losses(self) -> None:
        for buffer in self._output_buffers:
            if buffer.get_unwritten_count() and not buffer.error_message:
                log.warning("%s", buffer.format_loss_message())
        if message := self.format_loss_message():
            raise StorageError(message) from None
