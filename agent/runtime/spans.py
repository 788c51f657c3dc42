"""The timing of an open narration or activity, from which its events are built."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import Self, TypedDict

from agent.events import ActivityStartEvent, SpanEndEvent, SpanStartEvent, format_timestamp, format_unix_time
from agent.media.clips import Clip, ClipOrigin
from agent.runtime.clock import get_completion_time, get_uptime, to_unix_time

MAX_END_DELAY_SECONDS = 2.5
"""After a longer delay since a narration's last clip, its end event gets that clip's timestamp."""


class PositionFields(TypedDict, total=False):
    start: float
    file: str
    file_offset: float
    recorded_at: str


@dataclass(frozen=True, slots=True)
class ClipTiming:
    """A clip's position, without its frames."""

    start: float
    end: float
    completion_uptime: float
    origin: ClipOrigin | None

    @classmethod
    def from_clip(cls, clip: Clip) -> Self:
        return cls(clip.start, clip.end, get_completion_time(clip), clip.origin)

    def get_position_fields(self) -> PositionFields:
        """Return the fields of an event that starts with this clip."""
        fields = PositionFields(start=round_value(self.start))
        if origin := self.origin:
            recorded_at = format_unix_time(origin.recorded_at)
            fields.update({"file": origin.file, "file_offset": round_value(origin.offset), "recorded_at": recorded_at})
        return fields


class OpenSpan[T: SpanStartEvent]:
    def __init__(self, start_event: T, start_uptime: float) -> None:
        """`start_uptime` corresponds to the event's `time`. Call `extend` with the first clip too."""
        self.start_event = start_event
        self.start_uptime = self._end_uptime = start_uptime
        self._end = start_event.start
        self._confidence_sum = 0.0
        self._clip_count = 0

    @property
    def duration(self) -> float:
        return round_value(self._end - self.start_event.start)

    def extend(self, timing: ClipTiming, confidence: float) -> None:
        self._end_uptime = max(timing.completion_uptime, self.start_uptime)
        self._end = round_value(timing.end)
        self._confidence_sum += confidence
        self._clip_count += 1

    def truncate(self, successor: ClipTiming) -> None:
        """End the span where one that starts with the clip `successor` would start, unless it has ended earlier."""
        if round_value(successor.start) <= self._end:
            self._end_uptime = max(successor.completion_uptime, self.start_uptime)
            self._end = round_value(successor.start)

    def build_end_event(self) -> SpanEndEvent:
        """Return the event that would end the span at its last clip, so that it never covers a gap."""
        is_late = get_uptime() - self._end_uptime > MAX_END_DELAY_SECONDS
        is_dated_back = is_late or isinstance(self.start_event, ActivityStartEvent)
        timestamp = format_uptime(self._end_uptime) if is_dated_back else None
        end_event = self.start_event.to_end_event(self._end, timestamp)
        return replace(end_event, mean_confidence=round_value(self._confidence_sum / self._clip_count))

    def redate(self) -> None:
        """Call it after a step of the system clock."""
        self.start_event = replace(self.start_event, time=format_uptime(self.start_uptime))


def format_uptime(uptime: float) -> str:
    return format_timestamp(datetime.fromtimestamp(to_unix_time(uptime), UTC))


def round_value(value: float) -> float:
    return round(float(value), 3)
