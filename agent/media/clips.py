"""Segments a stream of frames into one-second clips."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import count

from agent.media.frames import Frame

MIN_TAIL_SECONDS = 0.2


@dataclass(frozen=True, slots=True)
class ClipOrigin:
    """Where and when the start of a file's clip was filmed."""

    file: str
    """The absolute path, as valid Unicode."""
    offset: float
    """Seconds from the start of `file`. It differs from `Clip.start` in a recording's later chapters."""
    recorded_at: float
    """Unix time."""


@dataclass(frozen=True, slots=True)
class Clip:
    start: float
    """Seconds since the source started. Monotonic, even across reconnections."""
    end: float
    frames: tuple[Frame, ...]
    """At least one and at most `frames_per_clip`, evenly spaced, oldest first."""
    completed_at: float
    """`time.monotonic()` at the clip's end, from which latency is measured."""
    delay_seconds: float = 0.0
    """How long before `completed_at` the clip may have ended at the camera, if its video arrived in a burst."""
    origin: ClipOrigin | None = None
    """None unless the source is a regular file."""
    is_live: bool = False
    """Whether the source continues while this clip waits, so that a delay drops later clips."""


def iter_sample_times(frames_per_clip: int, after: float = 0.0) -> Iterator[float]:
    """Yield the sample times from `after` seconds on: the centres of `frames_per_clip` equal bins per second."""
    for index in count(math.ceil(after * frames_per_clip - 0.5)):
        yield (index + 0.5) / frames_per_clip


@dataclass(frozen=True, slots=True)
class TimedFrame:
    """A frame of a video file and its presentation interval, in seconds."""

    frame: Frame
    start: float
    end: float


def segment_video(video: Iterable[TimedFrame], frames_per_clip: int, clock: Callable[[], float]) -> Iterator[Clip]:
    """Yield one clip per second, holding the frames displayed at its sample times, at any frame rate."""
    second, frames, timed_frame = 0, list[Frame](), None
    for timed_frame in video:
        for sample_time in iter_sample_times(frames_per_clip, timed_frame.start):
            if sample_time >= timed_frame.end:
                break
            if frames and int(sample_time) > second:
                yield Clip(float(second), second + 1.0, tuple(frames), clock())
                frames = []
            second = int(sample_time)
            if not frames or frames[-1] is not timed_frame.frame:
                frames.append(timed_frame.frame)
    if timed_frame is None:
        return
    end = round(timed_frame.end, 3)
    if frames:
        yield Clip(float(second), min(second + 1.0, end), tuple(frames), clock())
        second += 1
    # The tail contains no sample time. A very short one is container rounding, unless it is the whole video.
    if end - second >= MIN_TAIL_SECONDS or not frames:
        yield Clip(float(second), end, (timed_frame.frame,), clock())


class LiveClipSegmenter:
    """Segments a live stream. All times are in seconds on one monotonic clock.

    A second in which nothing arrived gives no clip, so an old frame is never described again.
    """

    def __init__(self, frames_per_clip: int) -> None:
        self._bin_count = frames_per_clip
        self._origin: float | None = None
        self._start = -math.inf
        # Per bin: the selected frame's offset from the bin centre, and that frame.
        self._selected: dict[int, tuple[float, Frame]] = {}

    @property
    def deadline(self) -> float:
        """The end time of the current clip. In the past if the source is idle."""
        return self._start + 1

    def needs_frame(self, now: float) -> bool:
        """Whether a frame that arrives at `now` would be selected, and so must be decoded."""
        if not self._start <= now < self.deadline:
            return now >= self.deadline
        bin_index, offset = self._locate_bin(now)
        return bin_index not in self._selected or self._selected[bin_index][0] < 0 <= offset

    def add_frame(self, frame: Frame, now: float) -> Clip | None:
        """Add a frame that arrived at `now`. Returns the previous clip if it is complete and not yet popped."""
        if now < self._start:
            return None  # Its clip has already been popped.
        clip = self.pop_clip(now)
        if self._origin is None:
            self._origin = now
        if now >= self.deadline:
            self._start = now
        bin_index, offset = self._locate_bin(now)
        if bin_index not in self._selected or self._selected[bin_index][0] < 0:
            self._selected[bin_index] = (offset, frame)
        return clip

    def pop_clip(self, now: float) -> Clip | None:
        """Return the current clip if its deadline has passed."""
        if now < self.deadline or not self._selected or self._origin is None:
            return None
        start = round(self._start - self._origin, 3)
        frames = tuple(frame for _, frame in self._selected.values())
        clip = Clip(start, round(start + 1, 3), frames, self.deadline, is_live=True)
        self._start, self._selected = self.deadline, {}
        return clip

    def _locate_bin(self, now: float) -> tuple[int, float]:
        bin_index, fraction = divmod((now - self._start) * self._bin_count, 1)
        return min(int(bin_index), self._bin_count - 1), fraction - 0.5
