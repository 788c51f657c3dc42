"""Schedules vocabulary upgrades: in the background if any source is live, and inline if all are files.

The `detail` query shares their worker process.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

from agent.config.settings import Settings
from agent.erasure_record import ErasureRecord
from agent.events import VocabularyEvent
from agent.model.bundle import Bundle
from agent.model.types import Prediction
from agent.runtime.camera import CameraSession, ScheduledClip
from agent.runtime.clock import get_capture_time, to_unix_time
from agent.runtime.detail import DetailService
from agent.runtime.inference import StreamContext
from agent.runtime.vocabulary_manager import VocabularyManager
from agent.sinks.publisher import Publisher
from agent.sources.base import Source
from agent.upgrade.rate_limit import RateLimiter
from agent.utils.concurrency import ChangeNotifier, DaemonThreadExecutor, run_background_tasks
from agent.vocabulary.entries import Entry

if TYPE_CHECKING:
    from agent.model.narrator import EncodedClip
    from agent.upgrade.detection import NovelFrame, NoveltyWindow
    from agent.upgrade.upgrader import VocabularyUpgrader
    from agent.upgrade.worker_client import WorkerClient

# Novelty detection shares the GIL with inference. Beyond about 40 live cameras, it tests a sample of their clips.
_LIVE_TEST_INTERVAL_SECONDS = 0.02
_MAX_QUEUED_LIVE_CLIPS = 32


@dataclass(frozen=True, slots=True)
class _CameraWindow:
    camera: str
    novelty: NoveltyWindow
    capture_times: deque[float]
    """The uptimes at which the window's clips were captured."""

    def get_start_time(self) -> float:
        """Return the capture time of the oldest novel clip. The window must hold one."""
        return self.capture_times[-self.novelty.pending_clip_count]


@dataclass(frozen=True, slots=True)
class _UpgradeJob:
    camera: str
    frame: NovelFrame
    start_time: float
    """The uptime at which the scene's first clip was captured."""
    cancelled: threading.Event = field(default_factory=threading.Event)


class UpgradeCoordinator:
    def __init__(
        self, settings: Settings, sources: Sequence[Source], vocabulary: VocabularyManager, publisher: Publisher
    ) -> None:
        self._settings = settings
        self._vocabulary = vocabulary
        self._publisher = publisher
        self._live = any(source.live for source in sources)
        # The demo is not the user's footage, and should not start a download.
        self._camera_names = {source.name for source in sources if settings.upgrade.enabled and source.persist_events}
        self._rate_limiter = RateLimiter(settings.upgrade.max_per_hour)
        # Weak keys, so that a pause or an outage frees the camera's frames.
        self._windows: WeakKeyDictionary[StreamContext, _CameraWindow] = WeakKeyDictionary()
        self._live_clips: deque[tuple[ScheduledClip, EncodedClip]] = deque(maxlen=_MAX_QUEUED_LIVE_CLIPS)
        self._clip_under_test: ScheduledClip | None = None
        self._file_seconds = 0.0
        self._worker: WorkerClient | None = None
        self._detail: DetailService | None = None
        self._upgrader: VocabularyUpgrader | None = None
        self._job: _UpgradeJob | None = None
        self._notifier = ChangeNotifier()
        self._thread = DaemonThreadExecutor("upgrade")
        publisher.on_erase(self._handle_erasure)
        publisher.on_clock_step(self._handle_clock_step)

    @asynccontextmanager
    async def start(self, bundle: Bundle, base_entries: Sequence[Entry]) -> AsyncIterator[None]:
        """Run upgrades and `detail` queries within the block. Exiting stops the worker process."""
        from agent.upgrade.upgrader import VocabularyUpgrader
        from agent.upgrade.worker_client import WorkerClient

        async with AsyncExitStack() as stack:
            self._worker = worker = stack.enter_context(closing(WorkerClient(self._settings, bundle, live=self._live)))
            self._detail = DetailService(worker)
            if self._camera_names:
                stack.enter_context(self._thread)
                upgrader = await self._thread.submit(VocabularyUpgrader, self._settings, bundle, base_entries, worker)
                self._upgrader = upgrader
                self._vocabulary.on_reload(upgrader.reload_handled_scenes)
                await stack.enter_async_context(run_background_tasks(self._test_live_clips(upgrader)))
            yield

    async def add_detail(self, camera: CameraSession, prediction: Prediction) -> Prediction:
        """Return `prediction`, extended by what the camera's latest frame shows."""
        assert self._detail
        return await self._detail.add_detail(camera, prediction)

    async def observe_clip(self, item: ScheduledClip, encoded_clip: EncodedClip) -> int:
        """Test the clip for a new scene, and return how many of its camera's latest clips must be deferred.

        The count is 0 unless all sources are files.
        """
        upgrader = self._upgrader
        if upgrader is None or item.camera.name not in self._camera_names or self._job:
            return 0
        if self._live:
            self._live_clips.append((item, encoded_clip))
            self._notifier.notify_all()
            return 0
        if upgrader.failure_limit_reached:
            return 0
        self._file_seconds += item.clip.end - item.clip.start
        return await self._test_clip(upgrader, item, encoded_clip)

    def cancel_upgrade(self, camera: str) -> None:
        """Cancel the upgrade if its frame came from `camera`, and stop the worker unless another request needs it."""
        if self._job and self._job.camera == camera:
            self._job.cancelled.set()
        if self._worker:
            self._worker.stop_unless_needed()

    def _handle_erasure(self, record: ErasureRecord) -> None:
        def is_erased(item: ScheduledClip) -> bool:
            return _overlaps_since(record, item.camera.name, get_capture_time(item.clip))

        self._live_clips = deque((pair for pair in self._live_clips if not is_erased(pair[0])), _MAX_QUEUED_LIVE_CLIPS)
        if self._clip_under_test and is_erased(self._clip_under_test):
            self._clip_under_test = None
        for window in self._windows.values():
            if window.novelty.pending_clip_count and _overlaps_since(record, window.camera, window.get_start_time()):
                window.novelty.clear()
        if self._job and _overlaps_since(record, self._job.camera, self._job.start_time):
            self._job.cancelled.set()
        if self._detail and self._worker:
            self._detail.cancel_requests(partial(_overlaps_since, record))
            self._worker.stop_unless_needed()

    def _handle_clock_step(self, step_seconds: float) -> None:
        if self._job:  # Its start time would be stored by the old clock, and its end time by the new one.
            self.cancel_upgrade(self._job.camera)

    async def _test_live_clips(self, upgrader: VocabularyUpgrader) -> None:
        while True:
            await self._notifier.wait_until(lambda: self._live_clips)
            await self._test_clip(upgrader, *self._live_clips.popleft())
            await asyncio.sleep(_LIVE_TEST_INTERVAL_SECONDS)

    async def _test_clip(self, upgrader: VocabularyUpgrader, item: ScheduledClip, encoded_clip: EncodedClip) -> int:
        """Run an upgrade if the clip completes a new scene. Return its window's `pending_clip_count`."""
        from agent.upgrade.detection import WINDOW_CLIPS

        self._clip_under_test = item
        frame = await self._thread.submit(
            upgrader.detect_novelty, self._vocabulary.matrix, encoded_clip.image_embedding, item.clip.frames
        )
        is_erased, self._clip_under_test = self._clip_under_test is None, None
        if is_erased or item.context is not item.camera.context:
            return 0  # The clip was erased, or its camera was paused, meanwhile.
        window = self._windows.setdefault(
            item.context, _CameraWindow(item.camera.name, upgrader.create_window(), deque(maxlen=WINDOW_CLIPS))
        )
        window.novelty.add(frame)
        window.capture_times.append(get_capture_time(item.clip))
        if (scene_frame := window.novelty.detect_new_scene()) and self._rate_limiter.try_acquire(self._get_time()):
            await self._run_job(upgrader, _UpgradeJob(item.camera.name, scene_frame, window.get_start_time()))
            self._rate_limiter.apply_backoff(self._get_time(), upgrader.consecutive_failures)
        return window.novelty.pending_clip_count

    def _get_time(self) -> float:
        """Files are rate-limited by video time, so that their results do not depend on this machine's speed."""
        return time.monotonic() if self._live else self._file_seconds

    async def _run_job(self, upgrader: VocabularyUpgrader, job: _UpgradeJob) -> None:
        self._job = job
        self._live_clips.clear()
        await self._vocabulary.save_usage()
        result = await self._thread.submit(
            upgrader.run_upgrade,
            self._vocabulary.matrix,
            job.frame,
            job.camera,
            job.cancelled.is_set,
            start_time=to_unix_time(job.start_time),
        )
        await self._vocabulary.reload_or_warn()
        for window in self._windows.values():
            window.novelty.clear()  # Their clips were compared with the old vocabulary.
        # A `forget` may have erased the narrations since they were stored.
        if result and (added := tuple(filter(self._vocabulary.is_learned, result.added))):
            self._publisher.publish(VocabularyEvent(camera=job.camera, scene=result.scene, added=added))
        self._job = None


def _overlaps_since(record: ErasureRecord, camera: str, start_uptime: float) -> bool:
    return record.overlaps(camera, to_unix_time(start_uptime), time.time())
