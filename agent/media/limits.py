"""Documented input limits, set well above real use."""

from agent.errors import NarratorError

MAX_SOURCES = 1024
"""Sources that run at the same time."""
MAX_FILES = 20_000
MAX_VIDEO_PIXELS = 40_000_000
MAX_IMAGE_PIXELS = 250_000_000
MAX_SDP_LENGTH = 65_536


def check_frame_size(width: int, height: int, display_name: str) -> None:
    if width * height > MAX_VIDEO_PIXELS:
        raise NarratorError(
            f"{display_name} has frames of {width}x{height}, over the limit of {MAX_VIDEO_PIXELS // 10**6} megapixels. "
            "Use 8K or less."
        )
