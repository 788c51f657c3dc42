"""What a video file says about itself."""

import hashlib
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from agent.media.video_file import VideoFileReader

_FINGERPRINT_BYTES = 1 << 20


@dataclass(frozen=True, slots=True)
class VideoMetadata:
    duration: float
    """In seconds."""
    fingerprint: str
    """A hash of the duration and the first video packets. Renaming the file or editing its tags keeps it."""
    tags: Mapping[str, str]
    """Those of the container and of the main video track, with lower-case keys."""
    codec: str = ""
    pixel_count: int = 0
    """Of one frame."""


def read_metadata(path: Path, fallback_fps: float | None = None) -> VideoMetadata:
    """Read the start of the file, or all of it if it declares no duration. Raises NarratorError if it is no video."""
    with closing(VideoFileReader(path, fallback_fps)) as reader:
        tags, duration = reader.get_tags(), reader.get_declared_duration()
        digest = hashlib.sha256(reader.read_first_packets(_FINGERPRINT_BYTES))
    if not duration:
        with closing(VideoFileReader(path, fallback_fps)) as reader:
            duration = reader.measure_duration()
    digest.update(f"{duration:.1f}".encode())
    return VideoMetadata(duration, digest.hexdigest()[:32], tags, reader.codec, reader.pixel_count)
