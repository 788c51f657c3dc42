"""Inexpensive image checks that avoid running the encoder: blank, dark, changed and blurred frames."""

import logging

import numpy as np

from agent.media.frames import Frame, Pixels
from agent.utils.arrays import FloatArray

log = logging.getLogger(__name__)

_THUMBNAIL_SIDE = 28
_SHARPNESS_SIDE = 224
# Grey levels, 0 to 255. Block averaging reduces sensor and codec noise to well below the first two.
_MIN_CONTRAST_LEVELS = 10
MIN_CHANGE_LEVELS = 6
_MIN_HIGHLIGHT_LEVEL = 40
# Shorter darkness is a fade, or a camera that is setting its exposure.
_MIN_DARK_CLIP_COUNT = 3


def compute_thumbnail(pixels: Pixels) -> FloatArray:
    """Block-average a square image of shape (N, N, 3) to grey levels of shape (28, 28)."""
    side = _THUMBNAIL_SIDE
    block = len(pixels) // side
    row_sums = pixels[: block * side, : block * side].reshape(side, block, -1).sum(1, dtype=np.float32)
    return np.asarray(row_sums.reshape(side, side, -1).sum(2) / (block * block * 3), np.float32)


def is_blank(thumbnail: FloatArray) -> bool:
    """Detect darkness, a covered lens or a plain surface. Percentiles ignore small overlays such as a timestamp."""
    levels = np.sort(thumbnail, axis=None)  # Several times faster than np.percentile, at this size.
    low, high = np.interp((0.03 * (len(levels) - 1), 0.97 * (len(levels) - 1)), np.arange(len(levels)), levels)
    return bool(high - low < _MIN_CONTRAST_LEVELS)


def is_too_dark(thumbnail: FloatArray) -> bool:
    """Return whether the image is blank for lack of light, as opposed to showing a plain, lit surface."""
    return bool(np.median(thumbnail) < _MIN_HIGHLIGHT_LEVEL) and is_blank(thumbnail)


class DarknessMonitor:
    """Logs one warning for a camera whose video is too dark to narrate."""

    def __init__(self, camera_name: str) -> None:
        self._camera_name = camera_name
        self._clip_count = self._consecutive_dark_count = 0
        self._has_warned = False

    def update(self, is_dark: bool) -> None:
        """Record the result of `is_too_dark` for the camera's next clip."""
        self._clip_count += 1
        self._consecutive_dark_count = self._consecutive_dark_count + 1 if is_dark else 0
        if self._consecutive_dark_count >= _MIN_DARK_CLIP_COUNT:
            self._warn_once()

    def close(self) -> None:
        """Also warn about a very short source that was dark throughout."""
        if 0 < self._consecutive_dark_count == self._clip_count:
            self._warn_once()

    def _warn_once(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning("%s: the video is too dark to narrate. Add light, or uncover the lens.", self._camera_name)


def has_changed(previous_thumbnail: FloatArray, thumbnail: FloatArray) -> bool:
    return bool(np.abs(thumbnail - previous_thumbnail).max() >= MIN_CHANGE_LEVELS)


def compute_sharpness(frame: Frame) -> float:
    """Return the ratio of high-frequency to low-frequency gradients, or 0 for a dark frame."""
    luminance = frame.to_rgb(_SHARPNESS_SIDE, _SHARPNESS_SIDE)[..., 1].astype(np.float32)
    if np.percentile(luminance, 95) < _MIN_HIGHLIGHT_LEVEL:
        return 0.0
    ratios = []
    for rows in (luminance, luminance.T):
        fine_gradient = np.abs(np.diff(rows, 2, axis=0)).mean()
        coarse_gradient = np.abs(rows[8:] - rows[:-8]).mean()
        ratios.append(float(fine_gradient / (coarse_gradient + 1)))
    return min(ratios)  # Motion blur affects only one axis.
