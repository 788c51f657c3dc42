"""The events that the agent publishes, and their JSON form."""

import json
import time
import uuid
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any, ClassVar, get_args

_EPOCH = datetime(1970, 1, 1)
_OPTIONAL_FIELDS = ("file", "file_offset", "recorded_at", "corrected")


def format_timestamp(value: datetime) -> str:
    """Return RFC 3339 in UTC. The width is fixed, so timestamps sort as text."""
    return value.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def format_unix_time(unix_time: float) -> str:
    """Return the timestamp of the nearest millisecond. Any time outside the years 1 to 9999 is clamped."""
    milliseconds = round(min(max(unix_time, -62_135_596_800), 253_402_300_799) * 1000)
    return f"{(_EPOCH + timedelta(milliseconds=milliseconds)).isoformat(timespec='milliseconds')}Z"


def parse_timestamp(timestamp: str) -> float:
    """Return the Unix time."""
    return datetime.fromisoformat(timestamp).timestamp()


def get_current_timestamp() -> str:
    return format_timestamp(datetime.fromtimestamp(time.time(), UTC))


def format_json(value: object) -> str:
    """Return JSON that is encodable as UTF-8. The lone surrogates of a file name that is not UTF-8 become escapes."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()


@dataclass(frozen=True, slots=True, kw_only=True)
class _Event:
    type: ClassVar[str]
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    camera: str
    time: str = field(default_factory=get_current_timestamp)
    file: str | None = None
    """For a file source, the path of the video that holds the event's `start`."""
    file_offset: float | None = None
    """The position of `start` in `file`, in seconds. The two differ if the source has several files."""
    recorded_at: str | None = None
    """For a file source, the filming time of the event's `start` or, in an end event, of its `end`."""

    def to_json(self) -> str:
        fields = {"type": self.type, **asdict(self)}
        optional_fields = {name: value for name in _OPTIONAL_FIELDS if (value := fields.pop(name, None)) is not None}
        return format_json(fields | optional_fields)


@dataclass(frozen=True, slots=True, kw_only=True)
class StartEvent(_Event):
    """A narration has started. `start` is in seconds since the source began."""

    type = "start"
    text: str
    scene: str
    confidence: float
    start: float
    corrected: bool | None = None
    """True once the user has replaced the text."""

    def to_end_event(self, end: float, time: str | None = None) -> EndEvent:
        """Return the event that ends this narration at `end` seconds, with the timestamp `time` (default: now)."""
        return EndEvent(**_build_end_fields(self, end, time))


@dataclass(frozen=True, slots=True, kw_only=True)
class EndEvent(_Event):
    """The narration with the same `id` has ended."""

    type = "end"
    text: str
    scene: str
    confidence: float
    start: float
    end: float
    mean_confidence: float | None = None
    """The mean over the narration's clips. None in an event that version 0.1.0 journaled."""
    corrected: bool | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ActivityStartEvent(_Event):
    """An activity has started. `activity` is its stable id, and `label` its display name. Activities may overlap."""

    type = "activity_start"
    activity: str
    label: str
    confidence: float
    start: float

    def to_end_event(self, end: float, time: str | None = None) -> ActivityEndEvent:
        """Return the event that ends this activity at `end` seconds, with the timestamp `time` (default: now)."""
        return ActivityEndEvent(**_build_end_fields(self, end, time))


@dataclass(frozen=True, slots=True, kw_only=True)
class ActivityEndEvent(_Event):
    """The activity with the same `id` has ended."""

    type = "activity_end"
    activity: str
    label: str
    confidence: float
    start: float
    end: float
    mean_confidence: float | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class ClipEvent(_Event):
    """One clip's result, before smoothing. `text` is empty for a blank clip."""

    type = "clip"
    text: str
    confidence: float
    confident: bool
    scene: str
    next: str
    start: float
    end: float
    latency_ms: float


@dataclass(frozen=True, slots=True, kw_only=True)
class VocabularyEvent(_Event):
    """Narrations were added to the vocabulary."""

    type = "vocabulary"
    scene: str
    added: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class ClockStep:
    """Tells subscribers that the system clock has stepped and the journal is redated. It is not published."""

    seconds: float


# A span is a narration or an activity.
SpanStartEvent = StartEvent | ActivityStartEvent
SpanEndEvent = EndEvent | ActivityEndEvent
Event = SpanStartEvent | SpanEndEvent | ClipEvent | VocabularyEvent

_EVENT_CLASSES: dict[str, type[Event]] = {cls.type: cls for cls in get_args(Event)}


def _build_end_fields(start: SpanStartEvent, end: float, time: str | None) -> dict[str, Any]:
    return asdict(start) | {
        "time": time or get_current_timestamp(),
        "recorded_at": start.recorded_at and format_unix_time(parse_timestamp(start.recorded_at) + end - start.start),
        "end": end,
        "mean_confidence": start.confidence,
    }


def parse_event(text: str) -> Event:
    """The inverse of `to_json`."""
    fields = json.loads(text)
    if "added" in fields:
        fields["added"] = tuple(fields["added"])
    return _EVENT_CLASSES[fields.pop("type")](**fields)
