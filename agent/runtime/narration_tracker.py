"""Run-length encoding of one camera's clip results as start and end events."""

from dataclasses import dataclass, replace

from agent.erasure_record import ErasureRecord
from agent.events import ClipEvent, Event, SpanEndEvent, StartEvent
from agent.media.clips import Clip
from agent.model.types import ClipResult, Prediction
from agent.runtime.clock import get_uptime, to_unix_time
from agent.runtime.spans import ClipTiming, OpenSpan, round_value


@dataclass(frozen=True, slots=True)
class _EndedNarration:
    event_id: str
    prediction: Prediction
    start_uptime: float
    end_uptime: float


class NarrationTracker:
    def __init__(self, camera: str) -> None:
        self._camera = camera
        self._span: OpenSpan[StartEvent] | None = None
        self._prediction: Prediction | None = None
        """What the open narration will be as the previous one."""
        self._previous: _EndedNarration | None = None

    @property
    def open_narration(self) -> StartEvent | None:
        return self._span.start_event if self._span else None

    @property
    def previous_prediction(self) -> Prediction | None:
        """The last narration that ended, unless it has been erased."""
        return self._previous.prediction if self._previous else None

    def update(
        self, clip: Clip, smoothed: Prediction | None, confidence: float | None = None, *, is_corrected: bool = False
    ) -> list[Event]:
        """Return the events that this clip causes.

        `smoothed` is None if no narration should be open. `confidence` is this clip's confidence in it.
        `is_corrected` means that `smoothed` repeats the user's correction of an earlier import.
        """
        text, start = smoothed.text if smoothed else "", self.open_narration
        has_changed = start and (start.text, bool(start.corrected)) != (text, is_corrected)
        events = self.close() if has_changed else []
        if not (smoothed and text):
            return events
        timing = ClipTiming.from_clip(clip)
        if self._span is None:
            start_event = StartEvent(
                camera=self._camera,
                text=text,
                scene=smoothed.scene,
                confidence=round_value(smoothed.confidence),
                corrected=is_corrected or None,
                **timing.get_position_fields(),
            )
            self._span, self._prediction = OpenSpan(start_event, get_uptime()), smoothed
            events.append(self._span.start_event)
        self._span.extend(timing, smoothed.confidence if confidence is None else confidence)
        return events

    def build_end_event(self) -> SpanEndEvent | None:
        """Return the event that would end the open narration at its last clip."""
        return self._span.build_end_event() if self._span else None

    def close(self, *, is_erased: bool = False) -> list[Event]:
        """End the open narration, if any. It becomes the previous one unless `is_erased`."""
        span, self._span = self._span, None
        if span is None:
            return []
        if self._prediction and not is_erased:
            self._previous = _EndedNarration(span.start_event.id, self._prediction, span.start_uptime, get_uptime())
        return [span.build_end_event()]

    def revise_narration(self, event_id: str, text: str | None) -> None:
        """Make `previous_prediction` report the narration `event_id` as `text`, or not at all if `text` is None."""
        if self.open_narration and self.open_narration.id == event_id and self._prediction:
            self._prediction = replace(self._prediction, text=text) if text else None
        elif (previous := self._previous) and previous.event_id == event_id:
            self._previous = replace(previous, prediction=replace(previous.prediction, text=text)) if text else None

    def erase_previous(self, record: ErasureRecord) -> None:
        if previous := self._previous:
            start_time, end_time = to_unix_time(previous.start_uptime), to_unix_time(previous.end_uptime)
            if record.overlaps(self._camera, start_time, end_time):
                self._previous = None

    def redate_open_narration(self) -> None:
        """Call it after a step of the system clock."""
        if self._span:
            self._span.redate()


def build_clip_event(camera: str, clip: Clip, result: ClipResult, latency_seconds: float) -> ClipEvent:
    return ClipEvent(
        camera=camera,
        text=result.current.text,
        confidence=round_value(result.current.confidence),
        confident=bool(result.current.confident),
        scene=result.current.scene,
        next=result.next,
        end=round_value(clip.end),
        latency_ms=round(latency_seconds * 1000, 1),
        **ClipTiming.from_clip(clip).get_position_fields(),
    )
