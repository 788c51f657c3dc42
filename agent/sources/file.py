"""Video file sources, decoded as fast as their clips are consumed."""

import logging
import threading
import time
from bisect import bisect_right
from collections.abc import AsyncGenerator, Generator, Iterable, Iterator
from contextlib import aclosing, closing
from dataclasses import dataclass, replace
from itertools import takewhile
from pathlib import Path

from agent.config.capture import CaptureSettings
from agent.errors import NarratorError
from agent.media.clips import Clip, ClipOrigin, TimedFrame, iter_sample_times, segment_video
from agent.media.images import read_image
from agent.media.video_file import DEFAULT_FPS, VideoFileReader
from agent.metrics import STAGE_SECONDS
from agent.sources.base import Source
from agent.sources.recordings import Recording
from agent.sources.threads import iterate_in_thread

log = logging.getLogger(__name__)


class _FiniteSource:
    persist_events = True
    live = is_pushed = requires_web_server = False


@dataclass(frozen=True)
class FileSource(_FiniteSource):
    """One file or pipe, with no filming time."""

    name: str
    path: Path
    settings: CaptureSettings

    def iter_clips(self) -> AsyncGenerator[Clip]:
        return iterate_in_thread(_ClipReader([(self.path, 0.0)], self.settings).read_clips, f"decode-{self.name}")


@dataclass(frozen=True)
class RecordingSource(_FiniteSource):
    """One recording, whose files share a timeline. It yields no clip of a range that `forget` has erased."""

    name: str
    recording: Recording
    settings: CaptureSettings
    allows_nvdec: bool = False

    def iter_clips(self) -> AsyncGenerator[Clip]:
        return iterate_in_thread(self._read_clips, f"decode-{self.name}")

    def _read_clips(self, stop: threading.Event) -> Generator[Clip]:
        files = self.recording.files
        use_nvdec = self.allows_nvdec and self.settings.nvdec and files[0].benefits_from_nvdec
        reader = _ClipReader([(file.path, file.duration) for file in files], self.settings, use_nvdec=use_nvdec)
        with closing(reader.read_clips(stop)) as clips:
            for clip in clips:
                if any(edit.kind == "range" for edit in self.recording.find_edits(clip.start, clip.end)):
                    continue
                index = bisect_right(reader.start_times, clip.start) - 1
                offset = round(clip.start - reader.start_times[index], 3)
                recorded_at = self.recording.filming_time.start + clip.start
                yield replace(clip, origin=ClipOrigin(files[index].absolute_path, offset, recorded_at))


@dataclass(frozen=True)
class ImportSource(_FiniteSource):
    """A camera that consists of recordings. The scheduler reads each as a RecordingSource."""

    name: str
    recordings: tuple[Recording, ...]
    """In filming order."""
    settings: CaptureSettings
    is_directory: bool = False
    is_named: bool = False
    """Whether the user gave the name, which makes it a separate camera that runs concurrently with the others."""
    errors: tuple[NarratorError, ...] = ()
    """One for each file that could not be opened."""

    async def iter_clips(self) -> AsyncGenerator[Clip]:
        for recording in self.recordings:
            async with aclosing(RecordingSource(self.name, recording, self.settings).iter_clips()) as clips:
                async for clip in clips:
                    yield clip
        if self.errors:
            raise self.errors[0]


def list_directory_recordings(sources: Iterable[Source]) -> dict[str, list[list[str]]]:
    """Map the name of each directory source to its recordings, each as the `file` values of its events."""
    return {
        source.name: [[file.absolute_path for file in recording.files] for recording in source.recordings]
        for source in sources
        if isinstance(source, ImportSource) and source.is_directory
    }


class _ClipReader:
    """Decodes files one after another on one timeline. A damaged file does not prevent reading the next."""

    def __init__(self, files: list[tuple[Path, float]], settings: CaptureSettings, *, use_nvdec: bool = False) -> None:
        """Each file comes with its declared duration in seconds, which it keeps on the timeline if it is damaged."""
        self._files = files
        self._use_nvdec = use_nvdec
        self._settings = settings
        self._errors: list[NarratorError] = []
        self._decode_seconds = 0.0
        self.start_times: list[float] = []
        """The position of each file that has been opened."""

    def read_clips(self, stop: threading.Event) -> Generator[Clip]:
        with closing(self._iter_timeline()) as timeline:
            timed_frames = takewhile(lambda _: not stop.is_set(), timeline)
            observed_seconds = 0.0
            for clip in segment_video(timed_frames, self._settings.frames_per_clip, time.monotonic):
                STAGE_SECONDS.labels("decode").observe(self._decode_seconds - observed_seconds)
                observed_seconds = self._decode_seconds
                yield clip
        if self._errors:
            raise NarratorError(" ".join(map(str, self._errors)))

    def _iter_timeline(self) -> Generator[TimedFrame]:
        end = 0.0
        for path, duration in self._files:
            self.start_times.append(start := end)
            earlier_decode_seconds = self._decode_seconds
            try:
                with closing(VideoFileReader(path, self._settings.fallback_fps, use_nvdec=self._use_nvdec)) as reader:
                    for timed_frame in self._iter_frames(path, reader, start):
                        self._decode_seconds = earlier_decode_seconds + reader.decoder.busy_seconds
                        end = start + timed_frame.end
                        yield TimedFrame(timed_frame.frame, start + timed_frame.start, end)
                    reader.raise_if_damaged()
            except NarratorError as error:
                self._errors.append(error)
                end = max(end, start + duration)

    def _iter_frames(self, path: Path, reader: VideoFileReader, offset: float) -> Iterator[TimedFrame]:
        def is_sampled(start: float, end: float) -> bool:
            return next(iter_sample_times(self._settings.frames_per_clip, offset + start)) < offset + end

        if reader.is_heif_image and path.is_file() and (image := read_image(path)):
            yield TimedFrame(image, 0, 1 / DEFAULT_FPS)
            return
        is_rate_assumed = reader.lacks_timing and self._settings.fallback_fps is None
        for index, timed_frame in enumerate(reader.iter_frames(is_sampled)):
            if is_rate_assumed and index == 1:  # A single image needs no rate.
                message = "%s stores no frame rate, so its times assume %d fps. Set capture.fallback_fps to its rate."
                log.warning(message, path, DEFAULT_FPS)
            yield timed_frame
