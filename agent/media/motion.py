"""Idle detection by frame differencing of thumbnails."""

import numpy as np

from agent.media.quality import MIN_CHANGE_LEVELS
from agent.utils.arrays import FloatArray

# A burnt-in clock or a blinking light changes fewer cells, and the sway of a worn camera changes more.
_MIN_MOVING_FRACTION = 0.01
# A larger change of brightness is a new image, such as the first after a black frame.
_MAX_EXPOSURE_RATIO = 2


def has_motion(reference: FloatArray, thumbnail: FloatArray) -> bool:
    """Return whether two thumbnails differ by more than noise, a small overlay and a change of exposure."""
    gain = np.clip(reference.mean() / max(float(thumbnail.mean()), 1.0), 1 / _MAX_EXPOSURE_RATIO, _MAX_EXPOSURE_RATIO)
    is_changed = np.abs(gain * thumbnail - reference) >= MIN_CHANGE_LEVELS
    return bool(is_changed.mean() > _MIN_MOVING_FRACTION)


class IdleDetector:
    """Compares each clip with the last one that moved, so that slow motion accumulates."""

    def __init__(self, idle_seconds: float) -> None:
        """With `idle_seconds` of 0, a stream is never idle."""
        self._idle_seconds = idle_seconds
        self._reference: FloatArray | None = None
        self._last_motion_time = 0.0

    def update(self, thumbnail: FloatArray, stream_time: float) -> bool:
        """Account for the frame at `stream_time` seconds, and return whether the stream is idle."""
        if self._reference is None or has_motion(self._reference, thumbnail):
            self._reference = thumbnail
            self._last_motion_time = stream_time
        return 0 < self._idle_seconds <= stream_time - self._last_motion_time
