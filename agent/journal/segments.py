"""Segments: a narration or an activity, as the journal's reader returns it."""

import hashlib
from dataclasses import asdict, dataclass
from datetime import datetime, timedelta
from pathlib import PurePath

from agent.events import format_unix_time, parse_timestamp
from agent.utils.redaction import sanitize_text


@dataclass(frozen=True, slots=True)
class Segment:
    camera: str
    time: str
    """UTC start time; `ended` is the UTC end time. For a file, these are the times when it was narrated."""
    ended: str
    start: float
    """Seconds since the start of the source, as is `end`."""
    end: float
    text: str
    scene: str
    score: float = 1.0
    """Relevance to the query, at most 1."""
    id: str | None = None
    seq: int | None = None
    """The end event's row in the journal. None while the span is open."""
    confidence: float | None = None
    """The mean over the span's clips, where it was stored."""
    file: str | None = None
    file_offset: float | None = None
    recorded_at: str | None = None
    """The filming time of `start`."""
    corrected: bool | None = None
    activity: str | None = None
    """For an activity, its id. `text` is then its label."""

    @property
    def start_time(self) -> str:
        """The filming time where there is one, and otherwise the time of narration, as is `end_time`."""
        return self.recorded_at or self.time

    @property
    def end_time(self) -> str:
        return format_unix_time(parse_timestamp(self.recorded_at) + self.duration) if self.recorded_at else self.ended

    @property
    def duration(self) -> float:
        return self.end - self.start

    @property
    def correction_key(self) -> str:
        """Identifies the narration in the vocabulary store. Unlike `id`, it is the same after a new import."""
        if self.file is None:
            return self.id or ""
        return hashlib.sha256(ascii((self.file, self.recorded_at)).encode()).hexdigest()[:32]

    def to_dict(self) -> dict[str, object]:
        """Return the public JSON fields, without those that do not apply."""
        return {name: value for name, value in asdict(self).items() if value is not None and name != "seq"}

    def get_sort_key(self) -> tuple[str, float]:
        return self.start_time, self.start

    def precedes(self, later: Segment) -> bool:
        return self.camera == later.camera and (self.end_time, self.end) <= later.get_sort_key()

    def is_contiguous_with(self, later: Segment, max_gap_seconds: float) -> bool:
        """Check both clocks: a file is narrated faster than real time, and source time restarts with each run."""
        wall_gap = parse_timestamp(later.start_time) - parse_timestamp(self.end_time)
        source_gap = later.start - self.end
        return self.camera == later.camera and 0 <= source_gap <= max_gap_seconds and wall_gap <= 2 * max_gap_seconds

    def format_time(self) -> str:
        """Format the local start time and the offset in the file, or else in the camera's stream."""
        local_time = datetime.fromisoformat(self.start_time).astimezone()
        source, offset = (PurePath(self.file).name, self.file_offset or 0) if self.file else (self.camera, self.start)
        source = source.encode(errors="replace").decode()  # A file name need not be UTF-8.
        return f"{local_time:%Y-%m-%d %H:%M:%S} ({source} at {timedelta(seconds=int(offset))})"

    def format_line(self) -> str:
        scene = f"  ({self.scene})" if self.scene else ""
        columns = f"{self.format_time()}  {format_duration(self.duration):>6}  {self.confidence or 0:4.0%}"
        return sanitize_text(f"{columns}  {self.text}{scene}")


def format_duration(seconds: float) -> str:
    if seconds < 100:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"
