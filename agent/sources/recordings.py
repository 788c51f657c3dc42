"""Groups video files into recordings, and puts those in filming order."""

import os
import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from agent.config.capture import CaptureSettings
from agent.journal.file_edits import FileEdit
from agent.media.metadata import read_metadata
from agent.media.nvdec import benefits_from_nvdec
from agent.sources.filming_time import FilmingTime, find_filming_time

# Up to HERO5, GOPR0042 continues in GP010042. Since HERO6, GX010042 continues in GX020042, and GH is the same in H.264.
_GOPRO_STEM = re.compile(r"(?:GOPR|(?P<prefix>G[PHXLS])(?P<chapter>[0-9]{2}))(?P<number>[0-9]{4})", re.IGNORECASE)
_TIME_TOLERANCE_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class VideoFile:
    path: Path
    """As the user gave it."""
    duration: float
    fingerprint: str
    size: int
    filming_time: FilmingTime
    benefits_from_nvdec: bool = False

    @property
    def absolute_path(self) -> str:
        """The path in events."""
        return escape_path(os.path.abspath(self.path))  # noqa: PTH100


@dataclass(frozen=True, slots=True)
class Recording:
    """One continuous take: a file, or a GoPro's chapters."""

    files: tuple[VideoFile, ...]
    edits: tuple[FileEdit, ...] = ()
    """The user's edits of its earlier imports, in seconds from the start of the recording."""

    @property
    def filming_time(self) -> FilmingTime:
        return self.files[0].filming_time

    @property
    def duration(self) -> float:
        return sum(file.duration for file in self.files)

    @property
    def is_erased(self) -> bool:
        ranges = sorted((edit.start, edit.end) for edit in self.edits if edit.kind == "range")
        erased_seconds = 0.0
        for start, end in ranges:
            if start <= erased_seconds + _TIME_TOLERANCE_SECONDS:
                erased_seconds = max(erased_seconds, end)
        return bool(ranges) and erased_seconds >= self.duration - _TIME_TOLERANCE_SECONDS

    def find_edits(self, start: float, end: float) -> list[FileEdit]:
        return [edit for edit in self.edits if edit.overlaps(start, end)]


def escape_path(path: Path | str) -> str:
    """Replace each byte that is not UTF-8 with an escape."""
    return os.fsencode(path).decode(errors="backslashreplace")


def inspect_file(path: Path, settings: CaptureSettings) -> VideoFile:
    """Raises NarratorError if the file cannot be read as a video."""
    metadata = read_metadata(path, settings.fallback_fps)
    stat = path.stat()
    filming_time = find_filming_time(metadata, path.name, stat.st_mtime, settings.camera_clock, time.time())
    benefits = benefits_from_nvdec(metadata.codec, metadata.pixel_count, metadata.duration)
    return VideoFile(path, metadata.duration, metadata.fingerprint, stat.st_size, filming_time, benefits)


def group_chapters(files: Iterable[VideoFile]) -> list[Recording]:
    """Return the recordings, in the order in which their files first appear."""
    groups: defaultdict[object, list[tuple[int, VideoFile]]] = defaultdict(list)
    for index, file in enumerate(files):
        if match := _GOPRO_STEM.fullmatch(file.path.stem):
            prefix = (match["prefix"] or "GP").upper()
            key = (Path(file.absolute_path).parent, prefix, match["number"], file.path.suffix.lower())
            groups[key].append((int(match["chapter"] or 0), file))
        else:
            groups[index].append((0, file))
    return [recording for chapters in groups.values() for recording in _join_chapters(dict(chapters))]


def remove_copies(recordings: Sequence[Recording]) -> list[Recording]:
    """Keep one of the recordings that have the same video and the same filming time, preferring the shortest name."""
    originals: dict[object, Recording] = {}
    for recording in sorted(recordings, key=lambda recording: len(recording.files[0].path.name)):
        identity = (recording.filming_time.start, *(file.fingerprint for file in recording.files))
        originals.setdefault(recording if recording.filming_time.is_estimated else identity, recording)
    kept = set(originals.values())
    return [recording for recording in recordings if recording in kept]


def resolve_overlaps(recordings: Sequence[Recording]) -> list[Recording]:
    """Return `recordings`, in the same order, with estimated times that do not overlap each other.

    Files that were copied together have nearly the same modification time. Each such group is laid out without gaps,
    in the given order, so that it ends at the group's latest time.
    """
    ends = {
        index: recording.filming_time.start + recording.duration
        for index, recording in enumerate(recordings)
        if recording.filming_time.is_estimated
    }
    pending = sorted(ends, key=ends.__getitem__)
    resolved = list(recordings)
    while pending:
        group = [pending.pop()]
        start = recordings[group[0]].filming_time.start
        while pending and ends[pending[-1]] > start:
            group.append(pending.pop())
            start -= recordings[group[-1]].duration
        for index in sorted(group):
            resolved[index] = _move_recording(recordings[index], start)
            start += recordings[index].duration
    return resolved


def _join_chapters(chapters: dict[int, VideoFile]) -> list[Recording]:
    """Return one recording for each run of consecutive chapter numbers.

    Only the first chapter's time is used, because some cameras repeat it in the others. Every chapter but the last
    has about the same duration, which stands in for that of a missing one.
    """
    numbers = sorted(chapters)
    first = chapters[numbers[0]]
    start = first.filming_time.start
    recordings = []
    for index_offset, run in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        recording = Recording(tuple(chapters[number] for _, number in run))
        missing_seconds = (index_offset - numbers[0]) * first.duration
        if recording.filming_time.is_estimated:
            last_end = max(file.filming_time.start + file.duration for file in recording.files)
            recordings.append(_move_recording(recording, last_end - recording.duration))
        else:
            recordings.append(_move_recording(recording, start + missing_seconds))
        start += recording.duration
    return recordings


def _move_recording(recording: Recording, start: float) -> Recording:
    files = []
    for file in recording.files:
        files.append(replace(file, filming_time=replace(recording.filming_time, start=start)))
        start += file.duration
    return Recording(tuple(files))
