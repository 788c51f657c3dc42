"""A source of frames that a Python program supplies."""

import math
import numbers
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Generator
from dataclasses import replace

from agent.config.capture import CaptureSettings
from agent.errors import InvalidStateError, NarratorError, QueueFullError
from agent.media.clips import Clip, LiveClipSegmenter
from agent.media.frames import Pixels
from agent.media.images import convert_array, validate_array
from agent.sources.base import Outage
from agent.sources.names import validate_name
from agent.sources.threads import iterate_in_thread

BACKPRESSURE_CLIP_COUNT = 4
MAX_QUEUED_PIXELS = 500_000_000
_DEFAULTS = CaptureSettings()


class FrameSource:
    """Frames for one call of `narrate`, which ends after `close`. Both methods may be called from any thread.

    By default no second is lost: like a file, the source waits for the model. With `live`, it is a camera: `push`
    never blocks, seconds are dropped while the model is behind, and `stall_seconds` without a frame are an outage.
    """

    persist_events = is_pushed = True
    requires_web_server = False

    def __init__(
        self,
        name: str,
        *,
        live: bool = False,
        frames_per_clip: int = _DEFAULTS.frames_per_clip,
        stall_seconds: float = _DEFAULTS.stall_seconds,
    ) -> None:
        try:
            self._settings = CaptureSettings(frames_per_clip=frames_per_clip, stall_seconds=stall_seconds)
        except ValueError:
            raise NarratorError("frames_per_clip must be from 1 to 8, and stall_seconds from 1 to 600.") from None
        self.name = validate_name(name)
        self.live = bool(live)
        self.closed = False
        self._segmenter = LiveClipSegmenter(self._settings.frames_per_clip)
        self._condition = threading.Condition()
        self._queue: deque[Clip | Outage] = deque(maxlen=BACKPRESSURE_CLIP_COUNT if live else None)
        self._queued_pixel_count = 0
        self._loop_thread: threading.Thread | None = None
        self._has_timestamps: bool | None = None
        self._first_timestamp = self._last_timestamp = -math.inf
        self._stall_deadline = math.inf

    def push(self, array: Pixels, timestamp: float | None = None) -> None:
        """Add a uint8 RGB image of shape `(height, width, 3)`. The caller may then reuse `array`.

        `timestamp` is in seconds on any clock, and None means now. Unless the source is live, the call blocks while
        the model is behind, except on the event loop of `narrate` or before `narrate` has started.
        """
        validate_array(array, "array")
        with self._condition:
            self._wait_for_capacity()
            seconds = self._advance_clock(timestamp)
            if self._segmenter.needs_frame(seconds):
                self._enqueue_clip(self._segmenter.add_frame(convert_array(array), seconds))
            self._stall_deadline = time.monotonic() + self._settings.stall_seconds if self.live else math.inf

    def close(self) -> None:
        """End the video. The frames that were pushed are still narrated."""
        with self._condition:
            self._flush_clip()
            self.closed = True
            self._condition.notify_all()

    def attach(self) -> None:
        """Reserve the source for the `narrate` call whose event loop runs on this thread."""
        with self._condition:
            if self._loop_thread:
                raise InvalidStateError(f"The FrameSource {self.name} was already given to narrate(). Create another.")
            self._loop_thread = threading.current_thread()

    def iter_clips(self) -> AsyncGenerator[Clip | Outage]:
        return iterate_in_thread(lambda stop: self._read_items(), f"frames-{self.name}")

    def _read_items(self) -> Generator[Clip | Outage]:
        while (item := self._pop_item()) is not None:
            yield item

    def _pop_item(self) -> Clip | Outage | None:
        """Block until there is an item. None means that the source is closed and empty."""
        with self._condition:
            while not (self._queue or self.closed):
                if time.monotonic() < self._stall_deadline:
                    self._condition.wait(min(self._stall_deadline - time.monotonic(), self._settings.stall_seconds))
                else:
                    self._stall_deadline = math.inf
                    self._flush_clip()
                    self._queue.append(Outage("no frame was pushed"))
            item = self._queue.popleft() if self._queue else None
            if isinstance(item, Clip):
                self._queued_pixel_count -= _count_pixels(item)
            self._condition.notify_all()
            return item

    def _wait_for_capacity(self) -> None:
        if not self.live and self._loop_thread not in (None, threading.current_thread()):
            self._condition.wait_for(lambda: len(self._queue) < BACKPRESSURE_CLIP_COUNT or self.closed)
        if self.closed:
            raise InvalidStateError(f"The FrameSource {self.name} is closed, or its narrate() call has ended.")
        if not self.live and self._queued_pixel_count > MAX_QUEUED_PIXELS:
            raise QueueFullError(
                f"The FrameSource {self.name} holds {len(self._queue)} s of video that is not yet narrated. "
                "Call push() from another thread while narrate() runs, so that it can wait."
            )

    def _advance_clock(self, timestamp: float | None) -> float:
        """Validate `timestamp`, and return the seconds since the first frame."""
        has_timestamp = timestamp is not None
        if timestamp is None:
            timestamp = time.monotonic()
        if isinstance(timestamp, bool) or not isinstance(timestamp, numbers.Real) or not abs(timestamp) < 1e12:
            raise NarratorError(f"timestamp must be a finite number of seconds, not {timestamp!r:.40}.")
        if self._has_timestamps is None:
            self._has_timestamps, self._first_timestamp = has_timestamp, float(timestamp)
        if has_timestamp != self._has_timestamps:
            raise NarratorError("Give a timestamp with every frame of a FrameSource, or with none.")
        if timestamp < self._last_timestamp:
            raise NarratorError(f"timestamp {timestamp} is before the previous frame's, {self._last_timestamp}.")
        self._last_timestamp = float(timestamp)
        return round(self._last_timestamp - self._first_timestamp, 6)

    def _flush_clip(self) -> None:
        self._enqueue_clip(self._segmenter.pop_clip(self._segmenter.deadline))

    def _enqueue_clip(self, clip: Clip | None) -> None:
        if clip:
            self._queue.append(replace(clip, completed_at=time.monotonic(), is_live=self.live))
            self._queued_pixel_count += _count_pixels(clip)
            self._condition.notify_all()


def _count_pixels(clip: Clip) -> int:
    return sum(math.prod(frame.size) for frame in clip.frames)
