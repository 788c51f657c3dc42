"""Selection of a container's main video track."""

import re
from collections.abc import Callable

from av import VideoStream
from av.container import InputContainer
from av.stream import Disposition

_AUXILIARY = Disposition.still_image | Disposition.timed_thumbnails | Disposition.dependent


def select_main_track(container: InputContainer) -> VideoStream | None:
    """Return the main video track, or None if there is none. Cover art is not a video track.

    FFmpeg's own choice favours the default flag and the bit rate, and so can be a motion photo's stills, chapter
    thumbnails or a preview. Tracks that are far below the best on each measure are eliminated first.
    """
    tracks = [track for track in container.streams.video if not track.disposition & Disposition.attached_pic]
    tracks = [track for track in tracks if not track.disposition & _AUXILIARY] or tracks
    tracks = _filter_by_ratio(tracks, _estimate_frame_count, 0.25)
    tracks = _filter_by_ratio(tracks, get_track_duration, 0.8)
    tracks = _filter_by_ratio(tracks, _get_pixel_count, 0.25)
    return max(
        tracks, key=lambda track: (bool(track.disposition & Disposition.default), _get_pixel_count(track)), default=None
    )


def _filter_by_ratio(
    tracks: list[VideoStream], measure: Callable[[VideoStream], float | None], min_ratio: float
) -> list[VideoStream]:
    """Keep the tracks whose measure is above `min_ratio` of the largest. None means unknown, which is kept."""
    values = [measure(track) for track in tracks]
    threshold = min_ratio * max(filter(None, values), default=-1)
    return [track for track, value in zip(tracks, values, strict=True) if value is None or value > threshold] or tracks


def get_track_duration(track: VideoStream) -> float | None:
    """Return seconds. Matroska has only a tag, which holds the end time."""
    time_base = float(track.time_base or 0)
    for key, value in track.metadata.items():
        if key.startswith("DURATION") and (end := re.fullmatch(r"(\d+):(\d\d):(\d\d(?:\.\d+)?)", value)):
            return 3600 * int(end[1]) + 60 * int(end[2]) + float(end[3]) - (track.start_time or 0) * time_base
    return track.duration * time_base if track.duration else None


def _estimate_frame_count(track: VideoStream) -> float | None:
    duration, rate = get_track_duration(track), track.average_rate or track.guessed_rate
    return track.frames or (duration * float(rate) if duration and rate else None)


def _get_pixel_count(track: VideoStream) -> int:
    return track.codec_context.width * track.codec_context.height if track.codec_context else 0
