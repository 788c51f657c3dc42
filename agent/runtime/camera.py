"""The state of one source during a run: its connection status, its next clip and its open spans."""

import logging
import math
import time
from collections.abc import Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Final

from agent import metrics
from agent.config.activities import ActivitySettings
from agent.control import CameraState, CameraStatus
from agent.erasure_record import ErasureRecord
from agent.errors import NarratorError
from agent.events import EndEvent, Event
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.media.quality import DarknessMonitor
from agent.model.types import ClipResult, Prediction
from agent.runtime.activity_tracker import ActivityTracker
from agent.runtime.clock import get_capture_time, get_uptime
from agent.runtime.file_edits import apply_edits
from agent.runtime.inference import StreamContext
from agent.runtime.narration_tracker import NarrationTracker, build_clip_event
from agent.sinks.publisher import Publisher
from agent.sources.base import Outage, Source
from agent.sources.file import RecordingSource
from agent.sources.recordings import Recording
from agent.utils.arrays import FloatArray
from agent.utils.concurrency import ChangeNotifier

log = logging.getLogger(__name__)

DROP_WARNING_INTERVAL_SECONDS = 300
MIN_FILE_GAP_SECONDS = 0.5


class SessionState(Enum):
    IDLE = auto()
    """No clip is waiting for the scheduler."""
    CLIP_READY = auto()
    EXHAUSTED = auto()
    """The source has ended or failed, and its last clip has been taken."""
    CLOSED = auto()


@dataclass(frozen=True, slots=True)
class ScheduledClip:
    camera: CameraSession
    context: StreamContext
    """The camera's context when the clip was taken. A pause or an outage replaces it."""
    clip: Clip


@dataclass(slots=True)
class _RunningMean:
    value: FloatArray | None = None
    count: int = 0

    def add(self, sample: FloatArray) -> None:
        self.count += 1
        self.value = sample if self.value is None else self.value + (sample - self.value) / self.count


class CameraSession:
    def __init__(
        self,
        source: Source,
        publisher: Publisher,
        notifier: ChangeNotifier,
        *,
        per_clip: bool,
        activities: Mapping[str, ActivitySettings],
    ) -> None:
        """`notifier` is shared with the scheduler, and notified whenever `state` changes."""
        self.name: Final = source.name
        self.live: Final = source.live
        self._source = source
        self._publisher = publisher
        self._notifier = notifier
        self._per_clip = per_clip
        self._tracker = NarrationTracker(source.name)
        self._activity_tracker = ActivityTracker(source.name, activities)
        self._embedding_mean = _RunningMean()
        """Of the hand views of the open narration's clips."""
        self._recording: Recording | None = None
        self._last_clip_end = math.inf
        self._darkness_monitor = DarknessMonitor(source.name)
        self._context = StreamContext()
        self._connection_status: CameraStatus = "connecting"
        self._enabled = True
        self._resume_time = -math.inf
        self._accepts_live_clips = False
        self._latest_frame: Frame | None = None
        self._pending_clip: Clip | None = None
        self._has_clip_in_flight = False
        self._final_state: SessionState | None = None
        self._dropped_clip_count = 0
        self._next_drop_warning_time = -math.inf
        publisher.on_erase(self._handle_erasure)
        publisher.on_clock_step(lambda step_seconds: self._redate_open_spans())

    @property
    def enabled(self) -> bool:
        return self._enabled

    @property
    def context(self) -> StreamContext:
        return self._context

    @property
    def latest_frame(self) -> Frame | None:
        return self._latest_frame

    @property
    def state(self) -> SessionState:
        if self._pending_clip:
            return SessionState.CLIP_READY
        return self._final_state or SessionState.IDLE

    def get_camera_state(self) -> CameraState:
        status = self._connection_status if self._enabled else "paused"
        return CameraState(status, self._tracker.open_narration, self._activity_tracker.get_open_activities())

    def get_previous_prediction(self) -> Prediction | None:
        return self._tracker.previous_prediction

    def revise_narration(self, event_id: str, text: str | None) -> None:
        """Apply the user's correction, or with None deletion, to `get_previous_prediction`. It changes no event."""
        self._tracker.revise_narration(event_id, text)

    async def read_source(self, source: Source | None = None) -> NarratorError | None:
        """Read until the source ends, and return its error if it failed. `source` is a directory's next recording."""
        self._final_state = None
        self._recording = source.recording if isinstance(source, RecordingSource) else None
        try:
            async with aclosing((source or self._source).iter_clips()) as items:
                async for item in items:
                    await (self._handle_outage() if isinstance(item, Outage) else self._handle_clip(item))
                    del item  # A paused camera keeps no frame.
        except NarratorError as error:
            return error
        finally:
            self._final_state = SessionState.EXHAUSTED
            self._notifier.notify_all()
        return None

    def start_narrating(self) -> None:
        """Call it once the model is loaded. Until then, a live camera's clips are discarded."""
        self._accepts_live_clips = True

    def set_enabled(self, enabled: bool) -> None:
        if enabled != self._enabled:
            self._enabled = enabled
            self._resume_time = get_uptime()
            self._reset_stream()
            self._publisher.notify_subscribers()

    def pop_clip(self) -> ScheduledClip:
        """Remove the pending clip, in state CLIP_READY. Call `finish_clip` once it has been processed."""
        assert self._pending_clip
        clip, self._pending_clip = self._pending_clip, None
        self._has_clip_in_flight = True
        self._notifier.notify_all()
        return ScheduledClip(self, self._context, clip)

    def finish_clip(self) -> None:
        self._has_clip_in_flight = False
        self._notifier.notify_all()

    def publish_result(self, context: StreamContext, clip: Clip, result: ClipResult, *, is_too_dark: bool) -> None:
        """Merge one clip's result into the open narration and activities, and publish the resulting events."""
        if context is not self._context:
            return  # The camera was paused during inference.
        context.has_result = True
        self._darkness_monitor.update(is_too_dark)
        latency_seconds = time.monotonic() - clip.completed_at
        metrics.CLIPS.labels(self.name).inc()
        metrics.LATENCY_SECONDS.labels(self.name).observe(latency_seconds)
        if not self.live:  # Its events are dated by narration, and the clip may have been queued long before.
            clip = replace(clip, completed_at=time.monotonic())
        if self._recording and clip.start >= self._last_clip_end + MIN_FILE_GAP_SECONDS:
            self._end_spans()  # The gap is an erased range or a damaged chapter.
        self._last_clip_end = clip.end
        file, recorded_at = (clip.origin.file, clip.origin.recorded_at) if clip.origin else (None, None)
        self._publisher.record_clip(self.name, clip.start, clip.end, file=file, recorded_at=recorded_at)
        edits = self._recording.find_edits(clip.start, clip.end) if self._recording else []
        result = apply_edits(result, edits)
        self._update_narration(clip, result, is_corrected=any(edit.correction for edit in edits))
        self._update_activities(clip, result)
        if self._per_clip:
            self._publisher.publish(build_clip_event(self.name, clip, result, latency_seconds))

    def close(self) -> None:
        """End the open narration and activities, and go offline, until `read_source` is called again."""
        self._final_state = SessionState.CLOSED
        self._darkness_monitor.close()
        self._reset_stream()
        self._set_connection_status("offline")

    def _update_narration(self, clip: Clip, result: ClipResult, *, is_corrected: bool) -> None:
        from agent.model.image_encoder import HAND_VIEW

        # An erased span that continues restarts under a new id, which the journal may keep.
        if self._tracker.open_narration and self._publisher.is_erased(self._tracker.open_narration):
            self._publish_events(self._tracker.close(is_erased=True))
        events = self._tracker.update(clip, result.smoothed, result.smoothed_confidence, is_corrected=is_corrected)
        self._publish_events(events)
        if end_event := self._tracker.build_end_event():
            if result.evidence:
                self._embedding_mean.add(result.evidence.image_embedding[HAND_VIEW])
            self._publisher.update_open_span(end_event, self._embedding_mean.value)

    def _update_activities(self, clip: Clip, result: ClipResult) -> None:
        tracker = self._activity_tracker
        for start_event in filter(self._publisher.is_erased, tracker.get_open_activities()):
            self._publish_events(tracker.close_activity(start_event))
        self._publish_events(tracker.update(clip, result.activity_scores))
        for end_event in tracker.build_end_events():
            self._publisher.update_open_span(end_event)

    def _publish_events(self, events: Iterable[Event]) -> None:
        for event in events:
            embedding = None
            if isinstance(event, EndEvent):
                embedding, self._embedding_mean = self._embedding_mean.value, _RunningMean()
            self._publisher.publish(event, embedding)

    def _handle_erasure(self, record: ErasureRecord) -> None:
        self._tracker.erase_previous(record)
        if record.camera in (None, self.name) and self.live:
            self._activity_tracker.discard_unpublished()

    def _redate_open_spans(self) -> None:
        self._tracker.redate_open_narration()
        self._activity_tracker.redate_open_activities()

    async def _handle_clip(self, clip: Clip) -> None:
        self._set_connection_status("online")
        if not self.live:
            await self._publisher.wait_for_capacity()
            await self._notifier.wait_until(lambda: self._pending_clip is None)
        elif not self._enabled or self._started_before_resume(clip):
            return
        self._latest_frame = clip.frames[-1]
        if self.live and not self._accepts_live_clips:
            return
        if self._pending_clip:
            self._record_dropped_clip()
        self._pending_clip = clip
        self._notifier.notify_all()

    async def _handle_outage(self) -> None:
        await self._notifier.wait_until(lambda: self._pending_clip is None and not self._has_clip_in_flight)
        self._reset_stream()
        self._set_connection_status("offline")

    def _record_dropped_clip(self) -> None:
        metrics.DROPPED_CLIPS.labels(self.name).inc()
        self._dropped_clip_count += 1
        if time.monotonic() >= self._next_drop_warning_time:
            self._next_drop_warning_time = time.monotonic() + DROP_WARNING_INTERVAL_SECONDS
            log.warning(
                "%s: dropping clips (%d so far), because inference is slower than the video. "
                "Use fewer cameras, a lower capture.frames_per_clip or a faster device.",
                self.name,
                self._dropped_clip_count,
            )

    def _started_before_resume(self, clip: Clip) -> bool:
        return get_capture_time(clip) < self._resume_time

    def _set_connection_status(self, status: CameraStatus) -> None:
        if status != self._connection_status:
            self._connection_status = status
            self._publisher.notify_subscribers()

    def _reset_stream(self) -> None:
        self._context = StreamContext()
        self._pending_clip = self._latest_frame = None
        self._end_spans()
        self._notifier.notify_all()

    def _end_spans(self) -> None:
        self._publish_events([*self._tracker.close(), *self._activity_tracker.close()])
        self._publisher.end_coverage(self.name)
        self._tracker = NarrationTracker(self.name)
        self._last_clip_end = math.inf
