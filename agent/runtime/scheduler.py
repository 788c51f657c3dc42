"""Round-robin batching of the cameras' clips. Recordings are read one after another."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.media.nvdec import MAX_CONCURRENT_DECODERS
from agent.runtime.camera import CameraSession, ScheduledClip, SessionState
from agent.runtime.importing import ImportCoordinator, ImportJob
from agent.sinks.publisher import Publisher
from agent.sources.base import Source
from agent.sources.file import ImportSource, RecordingSource
from agent.utils.concurrency import ChangeNotifier, run_background_tasks

log = logging.getLogger(__name__)

MAX_BATCH_SIZE = 64
_MAX_NAMES_IN_MESSAGE = 10


@dataclass(frozen=True, slots=True)
class Batch:
    exhausted_cameras: list[CameraSession]
    """Cameras whose source or recording has no more clips. The consumer closes them."""
    clips: list[ScheduledClip]
    """At most one from each camera."""


@dataclass(eq=False)
class _Reader:
    """A task that feeds one camera at a time."""

    camera: CameraSession
    is_finished: bool = False

    @property
    def is_ready(self) -> bool:
        return self.is_finished or self.camera.state in (SessionState.CLIP_READY, SessionState.EXHAUSTED)


class ClipScheduler:
    def __init__(self, settings: Settings, sources: Sequence[Source], publisher: Publisher) -> None:
        self._publisher = publisher
        self._notifier = ChangeNotifier()
        # Files share their upgrades, so they advance in lockstep. Otherwise results would depend on decoding speed.
        self._lockstep = settings.upgrade.enabled and not any(source.live or source.is_pushed for source in sources)
        self._errors: dict[str, NarratorError] = {}
        self.cameras = tuple(
            CameraSession(source, publisher, self._notifier, per_clip=settings.per_clip, activities=settings.activities)
            for source in sources
        )
        self._camera_by_name = {camera.name: camera for camera in self.cameras}
        self._import_sources = [source for source in sources if isinstance(source, ImportSource)]
        self._imports = ImportCoordinator(settings, self._import_sources, publisher)
        self._stream_readers = [
            _Reader(self._camera_by_name[source.name]) for source in sources if not isinstance(source, ImportSource)
        ]
        job_queues: defaultdict[str | None, list[ImportJob]] = defaultdict(list)
        for job in self._imports.jobs:
            job_queues[job.source.name if job.source.is_named else None].append(job)
        self._import_readers = {
            _Reader(self._camera_by_name[jobs[0].source.name]): jobs for jobs in job_queues.values()
        }
        self._is_narrating = asyncio.Event()
        self._allows_nvdec = False
        self._logs_errors = len(sources) > 1 or any(source.is_directory for source in self._import_sources)

    @asynccontextmanager
    async def read_sources(self) -> AsyncIterator[None]:
        """Read every source in the background. Exiting ends the open narrations."""
        try:
            async with run_background_tasks(*map(self._read_stream, self._stream_readers), self._run_imports()):
                yield
        finally:
            for camera in self.cameras:
                camera.close()

    async def iter_batches(self, *, uses_gpu: bool) -> AsyncGenerator[Batch]:
        """Yield batches, least recently served camera first, until every source has ended."""
        for camera in self.cameras:
            camera.start_narrating()
        self._publisher.open_outputs([camera.name for camera in self.cameras if camera.live])
        self._publisher.notify_subscribers()
        self._allows_nvdec = uses_gpu and len(self._import_readers) <= MAX_CONCURRENT_DECODERS
        self._is_narrating.set()
        queue = [*self._stream_readers, *self._import_readers]
        while queue := await self._wait_for_readers(queue):
            exhausted = [reader.camera for reader in queue if reader.camera.state is SessionState.EXHAUSTED]
            served = [reader for reader in queue if reader.camera.state is SessionState.CLIP_READY][:MAX_BATCH_SIZE]
            served_set = set(served)
            queue = [reader for reader in queue if reader not in served_set] + served
            batch = Batch(exhausted, [reader.camera.pop_clip() for reader in served])
            yield batch
            self._finish_clips(batch)

    def raise_source_errors(self) -> None:
        """Raise NarratorError if any source has failed."""
        names = [camera.name for camera in self.cameras if camera.name in self._errors]
        if names and self._logs_errors:
            listed_names = ", ".join(names[:_MAX_NAMES_IN_MESSAGE]) + (", ..." if names[_MAX_NAMES_IN_MESSAGE:] else "")
            raise NarratorError(f"Could not narrate all of {listed_names}. The cause is logged above.")
        if names:
            raise self._errors[names[0]]

    def _finish_clips(self, batch: Batch) -> None:
        for item in batch.clips:
            if item.clip.origin:
                self._imports.record_position(item.camera.name, item.clip.end)
            item.camera.finish_clip()
        batch.clips.clear()  # The consumer's loop variable must not keep frames during a pause.

    async def _wait_for_readers(self, readers: Sequence[_Reader]) -> list[_Reader]:
        """Wait until there is work or a reader has finished, and return the unfinished readers."""
        quantifier = all if self._lockstep else any
        await self._notifier.wait_until(lambda: not readers or quantifier(reader.is_ready for reader in readers))
        return [reader for reader in readers if not reader.is_finished]

    async def _read_stream(self, reader: _Reader) -> None:
        await self._read_source(reader.camera)
        self._finish_reader(reader)

    async def _run_imports(self) -> None:
        for source in self._import_sources:
            for error in source.errors:
                self._record_error(source.name, error)
        if not self._import_readers:
            return
        await self._is_narrating.wait()
        await self._imports.load_history()
        async with run_background_tasks(self._imports.report_progress()), asyncio.TaskGroup() as group:
            for reader, jobs in self._import_readers.items():
                group.create_task(self._read_recordings(reader, jobs))

    async def _read_recordings(self, reader: _Reader, jobs: Sequence[ImportJob]) -> None:
        for job in jobs:
            reader.camera = self._camera_by_name[job.source.name]
            if job.is_skipped:
                reader.camera.close()
                continue
            await self._imports.start_job(job)
            source = RecordingSource(job.source.name, job.recording, job.source.settings, self._allows_nvdec)
            error = await self._read_source(reader.camera, source)
            self._imports.finish_job(job, has_failed=error is not None)
        self._finish_reader(reader)
        if all(reader.is_finished for reader in self._import_readers):
            self._imports.finish_run()

    async def _read_source(self, camera: CameraSession, source: Source | None = None) -> NarratorError | None:
        """Return once the consumer has closed `camera`, and so has published the source's last event."""
        if error := await camera.read_source(source):
            self._record_error(camera.name, error)
        await self._notifier.wait_until(lambda: camera.state is SessionState.CLOSED)
        return error

    def _finish_reader(self, reader: _Reader) -> None:
        reader.is_finished = True
        self._notifier.notify_all()

    def _record_error(self, camera_name: str, error: NarratorError) -> None:
        self._errors.setdefault(camera_name, error)
        if self._logs_errors:
            log.error("%s", error)
