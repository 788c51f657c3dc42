"""Video file reading: the presentation interval of each frame, and detection of truncation and damage."""

import logging
import math
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from fractions import Fraction
from heapq import heappop, heappush
from itertools import chain, islice
from pathlib import Path

import av
from av.container import InputContainer
from av.format import Flags

from agent.errors import NarratorError
from agent.media.clips import TimedFrame
from agent.media.decoder import AnyPacket, Decoder, find_video_stream, ignore_unused_option_warnings
from agent.media.frames import Frame
from agent.media.nvdec import create_hwaccel
from agent.media.timestamps import TimestampNormalizer
from agent.media.tracks import get_track_duration
from agent.media.truncation import is_truncated

log = logging.getLogger(__name__)

DEFAULT_FPS = 25

# A longer gap is a timestamp discontinuity. MPEG-TS files are often concatenated; in other containers, a gap
# usually means a static image.
_MAX_CONCATENABLE_GAP_SECONDS = 10
_MAX_GAP_SECONDS = 600
_MAX_REORDER_DEPTH = 16  # In frames, for H.264 and HEVC.
_MAX_CONCEALED_SECONDS = 1.0
_DURATION_TOLERANCE_SECONDS = 0.25
_AVI_UNKNOWN_FRAME_COUNT = 1 << 30  # What FFmpeg writes when its output is not seekable.
# The whitelist keeps a playlist from reaching the network, and "%d" in a file name is not a sequence pattern.
# Merging PMT versions follows the video across concatenated MPEG-TS files whose stream ids differ.
_CONTAINER_OPTIONS = {"protocol_whitelist": "file", "pattern_type": "none", "merge_pmt_versions": "1"}

FrameFilter = Callable[[float, float], bool]
"""Returns whether the frame presented from `start` to `end` seconds is required."""


@dataclass(frozen=True, slots=True)
class VideoInfo:
    duration: float
    keyframe_times: tuple[float, ...] | None
    """None if the file is seekable."""
    lacks_timing: bool = False


class VideoFileReader:
    """An open video file, which one thread must open, read and close. Times are seconds from the first frame."""

    def __init__(self, path: Path, fallback_fps: float | None = None, *, use_nvdec: bool = False) -> None:
        """`fallback_fps` replaces DEFAULT_FPS for a file that stores neither timestamps nor a frame rate."""
        self._path = path
        ignore_unused_option_warnings()
        try:
            self._container = _open_container(path, use_nvdec=use_nvdec)
        except av.FFmpegError as error:
            cause = error.strerror if isinstance(error, OSError) else "it is truncated, damaged or not a video"
            raise NarratorError(f"Cannot read {path}: {cause}. Check the file, or copy it again.") from None
        try:
            self._stream = find_video_stream(self._container, str(path))
        except NarratorError:
            self.close()
            raise
        self.decoder = Decoder(self._stream, threading_threshold_pixels=1280 * 720)
        self.codec = self._stream.codec_context.name
        self.pixel_count = self._stream.codec_context.width * self._stream.codec_context.height
        # FFmpeg presents each tile of a HEIF image as a separate track.
        self.is_heif_image = self._container.metadata.get("major_brand") in ("heic", "heix", "mif1", "avif")
        format_flags = Flags(self._container.format.flags)
        is_raw_stream = Flags.no_timestamps in format_flags or self._container.format.name.endswith("_pipe")
        self.lacks_timing = is_raw_stream and not self._stream.codec_context.framerate
        self._time_base = self._stream.time_base or Fraction(1, av.time_base)
        if self.lacks_timing:
            self._time_base = 1 / Fraction(fallback_fps or DEFAULT_FPS)  # One tick for each frame.
        self._is_concatenable = Flags.ts_discont in format_flags
        # These containers store only the decoding order, so the decoder determines the presentation order.
        self._lacks_pts = not self.decoder.is_intra_only and (
            self._container.format.name == "avi" or Flags.no_timestamps in format_flags
        )
        self._first_pts = None if self._lacks_pts or self.lacks_timing else self._stream.start_time
        self._is_at_start = True
        self._demuxed_seconds = 0.0
        self._damage_message: str | None = None

    def close(self) -> None:
        self._container.close()

    def get_tags(self) -> dict[str, str]:
        """Return the main track's tags and, overriding them, the container's. Keys are in lower case."""
        tags = [*self._stream.metadata.items(), *self._container.metadata.items()]
        return {key.lower(): value for key, value in tags}

    def get_declared_duration(self) -> float:
        """Return the main track's duration in seconds according to the header, or 0 if it has none."""
        if self.lacks_timing:
            return 0.0
        return max(0.0, get_track_duration(self._stream) or (self._container.duration or 0) / av.time_base)

    def measure_duration(self) -> float:
        """Return the seconds of video that can be demuxed, which consumes every packet."""
        deque(self._iter_packets(normalizer := self._create_normalizer()), maxlen=0)
        return max(0.0, self._to_seconds(normalizer.end))

    def read_first_packets(self, byte_count: int) -> bytes:
        """Return the first `byte_count` bytes of the video packets. They are consumed, so close the reader next."""
        data = bytearray()
        with suppress(av.FFmpegError):
            for packet in self._container.demux(self._stream):
                data += bytes(packet)
                if len(data) >= byte_count:
                    break
        return bytes(data[:byte_count])

    def probe(self) -> VideoInfo:
        """Measure the duration without decoding. Raises NarratorError if the file is truncated."""
        if "mp4" in self._container.format.name and self._stream.duration and not self._is_truncated():
            return VideoInfo(float(self._stream.duration * self._time_base), None)
        declared_first_pts = self._first_pts
        normalizer = self._create_normalizer()
        keyframes = [self._to_seconds(packet.pts) for packet in self._iter_packets(normalizer) if packet.is_keyframe]
        self.raise_if_damaged()
        is_seekable = not self._is_concatenable and self._first_pts == declared_first_pts and self._container.duration
        duration = max(0.0, self._to_seconds(normalizer.end))
        return VideoInfo(duration, None if is_seekable else tuple(keyframes), self.lacks_timing)

    def seek(self, seconds: float) -> None:
        """Seek to the last keyframe before `seconds`."""
        self._is_at_start = False
        try:
            self._container.seek((self._first_pts or 0) + int(seconds / self._time_base), stream=self._stream)
        except av.FFmpegError:
            self._damage_message = f"is truncated or damaged before {seconds:.1f} s"
            self.raise_if_damaged()

    def iter_frames(self, is_required: FrameFilter, *, skipped_gops: Container[float] = ()) -> Iterator[TimedFrame]:
        """Yield frames in presentation order, including all required ones. Call `raise_if_damaged` afterwards.

        A group of pictures (GOP) whose keyframe time is in `skipped_gops` is not decoded.
        """
        normalizer = self._create_normalizer()
        current_frame: Frame | None = None
        start = 0.0
        skipping = warned = False
        pending_times: list[float] = []  # A min-heap of the required frames that the decoder has yet to output.
        for packet, next_pts in chain(_pair_with_next_pts(self._iter_packets(normalizer)), [(None, None)]):
            required = next_pts is None or current_frame is None or self._lacks_pts
            if packet is not None:
                packet_time = self._to_seconds(packet.pts)
                if packet.is_keyframe:
                    skipping = packet_time in skipped_gops
                if skipping:
                    continue
                required = required or is_required(packet_time, self._to_seconds(next_pts))
                if required and not packet.is_discard:
                    heappush(pending_times, packet_time)
            av_frames = self.decoder.decode(packet, required=required)
            # Errors before the first frame are normal, because a capture may start between keyframes.
            if av_frames is None and current_frame is not None and not warned:
                log.warning("%s has a corrupt frame near %.1f s, which was skipped", self._path, packet_time)
                warned = True
            for av_frame in av_frames or ():
                use_pending_time = pending_times and (self._lacks_pts or av_frame.pts is None)
                frame_time = max(start, pending_times[0] if use_pending_time else self._to_seconds(av_frame.pts))
                due_times = _pop_up_to(pending_times, frame_time)
                # The first frame also covers the time before it, so that clips start at zero.
                if current_frame is not None:
                    yield TimedFrame(current_frame, start, self._limit_concealment(start, frame_time, due_times))
                    start = frame_time
                current_frame = Frame.from_decoded(av_frame)
        if current_frame is None:
            self._damage_message = self._damage_message or "has no frame that can be decoded"
        else:
            end = max(start, self._to_seconds(normalizer.end))
            yield TimedFrame(current_frame, start, self._limit_concealment(start, end, sorted(pending_times)))

    def raise_if_damaged(self) -> None:
        """Raise NarratorError if the part that has been read was truncated or damaged."""
        if self._damage_message:
            raise NarratorError(f"{self._path} {self._damage_message}. Copy or export the file again.") from None

    def _limit_concealment(self, start: float, end: float, due_times: list[float]) -> float:
        """Return a frame's end time: it conceals briefly lost frames after it, but not a long damaged interval."""
        lost_times = [due_time for due_time in due_times if start < due_time < end]
        if len(lost_times) < 2 or end - lost_times[0] < _MAX_CONCEALED_SECONDS:
            return end
        self._damage_message = self._damage_message or f"is damaged from {lost_times[0]:.1f} s to {end:.1f} s"
        return lost_times[0]

    def _to_seconds(self, ticks: int | None) -> float:
        return ((ticks or 0) - (self._first_pts or 0)) * self._time_base.numerator / self._time_base.denominator

    def _create_normalizer(self) -> TimestampNormalizer:
        ticks_per_second = math.ceil(1 / self._time_base)
        max_gap_seconds = _MAX_CONCATENABLE_GAP_SECONDS if self._is_concatenable else _MAX_GAP_SECONDS
        return TimestampNormalizer(
            frame_ticks=max(1, round(1 / (self._stream.guessed_rate or DEFAULT_FPS) / self._time_base)),
            max_gap_ticks=max_gap_seconds * ticks_per_second,
            max_backward_ticks=0 if self._is_concatenable else ticks_per_second,
        )

    def _iter_packets(self, normalizer: TimestampNormalizer) -> Iterator[AnyPacket]:
        """Yield the video packets with normalized timestamps, and record truncation at the end."""
        is_incomplete = False
        try:
            for packet in self._container.demux():
                if not packet.size:
                    continue
                is_incomplete = packet.is_corrupt and not self._is_concatenable
                timestamp = packet.dts if packet.pts is None else packet.pts
                if timestamp is not None and packet.time_base:
                    packet_end = (timestamp + (packet.duration or 0)) * float(packet.time_base)
                    self._demuxed_seconds = max(self._demuxed_seconds, packet_end)
                if packet.stream is not self._stream:
                    continue
                # An edit list discards packets from the timeline, but other frames still reference them.
                if not packet.is_discard:
                    packet.pts = packet.dts = self._normalize_pts(packet, normalizer)
                    if self._is_at_start:
                        self._check_first_pts(packet.pts)
                yield packet
        except av.FFmpegError:
            is_incomplete = True
        if is_incomplete or self._is_truncated():
            end = max(0, self._to_seconds(normalizer.end))
            self._damage_message = f"is truncated or damaged: its video stops at {end:.1f} s"

    def _check_first_pts(self, pts: int) -> None:
        """FFmpeg gives a track the container's start time if its first packet lies beyond the probed data."""
        self._is_at_start = False
        if self._first_pts is None or self._to_seconds(pts) > _MAX_CONCEALED_SECONDS:
            self._first_pts = pts

    def _normalize_pts(self, packet: AnyPacket, normalizer: TimestampNormalizer) -> int:
        if self.lacks_timing:  # FFmpeg has invented the timestamps.
            return normalizer.normalize_pts(None, None, 1)
        # With B-frames, a packet's duration may belong to another frame.
        duration = None if self._stream.codec_context.has_b_frames else packet.duration
        return normalizer.normalize_pts(None if self._lacks_pts else packet.pts, packet.dts, duration)

    def _is_truncated(self) -> bool:
        """Compare the file with its length fields, its sample index and its declared duration."""
        file_size, format_name = self._container.size or 0, self._container.format.name
        if self._path.is_file() and is_truncated(self._path, format_name):  # A pipe cannot be read again.
            return True
        if "mp4" in format_name and file_size and len(index := self._stream.index_entries):
            return bool(index[len(index) - 1].pos + index[len(index) - 1].size > file_size)
        declared_seconds = (self._container.duration or 0) / av.time_base
        if format_name == "avi":
            frame_count = self._stream.frames if self._stream.frames < _AVI_UNKNOWN_FRAME_COUNT else 0
            declared_seconds = float(frame_count * self._time_base)
        return not self._is_concatenable and self._demuxed_seconds < declared_seconds - _DURATION_TOLERANCE_SECONDS


def _open_container(path: Path, *, use_nvdec: bool) -> InputContainer:
    if use_nvdec:
        try:
            return av.open(f"file:{path}", container_options=_CONTAINER_OPTIONS, hwaccel=create_hwaccel())
        except av.FFmpegError as error:
            log.warning("Decoding %s on the CPU, because NVDEC did not start: %s.", path, error.strerror)
    return av.open(f"file:{path}", container_options=_CONTAINER_OPTIONS)


def _pop_up_to(heap: list[float], limit: float) -> list[float]:
    popped = []
    while heap and heap[0] <= limit:
        popped.append(heappop(heap))
    return popped


def _pair_with_next_pts(packets: Iterable[AnyPacket]) -> Iterator[tuple[AnyPacket, int | None]]:
    """Yield each packet with the PTS of the next frame in presentation order, or None for the last frame."""
    remaining = iter(packets)
    lookahead = deque(islice(remaining, _MAX_REORDER_DEPTH))
    pts_window = deque((packet.pts or 0 for packet in lookahead), maxlen=2 * _MAX_REORDER_DEPTH + 1)
    while lookahead:
        if (next_packet := next(remaining, None)) is not None:
            lookahead.append(next_packet)
            pts_window.append(next_packet.pts or 0)
        packet = lookahead.popleft()
        packet_pts = packet.pts or 0
        yield packet, min((pts for pts in pts_window if pts > packet_pts), default=None)
