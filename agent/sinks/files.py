"""JSON Lines, WebVTT and SRT files."""

import html
import math
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from io import FileIO
from itertools import count
from pathlib import Path

from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.events import EndEvent, Event, StartEvent
from agent.sinks.base import Sink
from agent.utils.redaction import sanitize_text

# SRT has no escapes, and players read both <tags> and {\codes} in it.
_SRT_MARKUP = str.maketrans("<>{}\\", "\u2039\u203a()\u29f5")


class JsonLinesSink:
    """Appends events to a file. The first write opens it, so a run that fails to start leaves it unchanged."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        self.name = str(path)
        self.path = path
        self._overwrite = overwrite
        self._file: FileIO | None = None

    def write(self, events: Sequence[Event]) -> None:
        self._append("".join(f"{event.to_json()}\n" for event in events))

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None

    def _append(self, text: str) -> None:
        if self._file is None:
            if self._overwrite and self.path.is_file():
                os.truncate(self.path, 0)
            self._overwrite = False
            if _has_unterminated_line(self.path):
                text = "\n" + text
            self._file = _open_private_file(self.path)
        size = os.fstat(self._file.fileno()).st_size
        remaining = text.encode()
        try:
            while remaining:
                remaining = remaining[self._file.write(remaining) :]
        except OSError:
            # A full disk must not leave a partial line.
            with suppress(OSError):
                self._file.truncate(size)
            raise


class SubtitleSink(JsonLinesSink):
    """Writes one WebVTT or SRT cue for each end event of one timeline."""

    def __init__(self, path: Path, *, overwrite: bool) -> None:
        super().__init__(path, overwrite=overwrite)
        self._is_vtt = path.suffix.lower() == ".vtt"
        self._header = "WEBVTT\n\n" if self._is_vtt else ""
        self._cue_count = 0
        self._last_end = -math.inf
        self._open_ids: set[str] = set()

    def write(self, events: Sequence[Event]) -> None:
        # An end event recovered from a crashed run has no start event here, and belongs to another timeline.
        open_ids = self._open_ids | {event.id for event in events if isinstance(event, StartEvent)}
        end_events = [event for event in events if isinstance(event, EndEvent) and event.id in open_ids]
        end_events = [event for event in end_events if event.end > self._last_end]  # A batch may be retried.
        cues = [self._format_cue(number, event) for number, event in enumerate(end_events, self._cue_count + 1)]
        self._append(self._header + "".join(cues))
        self._header = ""
        self._open_ids = open_ids - {event.id for event in end_events}
        self._cue_count += len(cues)
        self._last_end = end_events[-1].end if end_events else self._last_end

    def _format_cue(self, number: int, event: EndEvent) -> str:
        text = sanitize_text(event.text)
        text = html.escape(text, quote=False) if self._is_vtt else text.translate(_SRT_MARKUP)
        return f"{number}\n{self._format_time(event.start)} --> {self._format_time(event.end)}\n{text}\n\n"

    def _format_time(self, seconds: float) -> str:
        minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
        timestamp = f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
        return timestamp if self._is_vtt else timestamp.replace(".", ",")


type _Timeline = tuple[str, str | None]
"""A camera and, for a directory, a file of one of its recordings."""


class SubtitleRouter:
    """Writes the events of each timeline to a subtitle file of its own."""

    def __init__(self, path: Path, sinks: Mapping[_Timeline, SubtitleSink]) -> None:
        self.name = str(path)
        self._sinks = sinks
        self._uncreated_sinks = set(sinks.values())

    def write(self, events: Sequence[Event]) -> None:
        batches = defaultdict[SubtitleSink, list[Event]](list, {sink: [] for sink in self._uncreated_sinks})
        for event in events:
            if sink := self._sinks.get((event.camera, event.file)) or self._sinks.get((event.camera, None)):
                batches[sink].append(event)
        for sink, batch in batches.items():
            sink.write(batch)
            self._uncreated_sinks.discard(sink)
            if len(self._sinks) > 1:
                sink.close()  # There may be more files than descriptors.

    def close(self) -> None:
        for sink in self._sinks.values():
            sink.close()


def create_file_sinks(
    settings: Settings, cameras: Sequence[str], recordings: Mapping[str, Sequence[Sequence[str]]] | None = None
) -> list[Sink]:
    """Validate `settings.outputs` and return their sinks, without creating any file.

    `recordings` maps each camera that is a directory to the files of each of its recordings.
    """
    sinks: list[Sink] = []
    files: list[JsonLinesSink] = []
    for path in {path.resolve(): path for path in settings.outputs}.values():
        if path.suffix.lower() == ".jsonl":
            files.append(JsonLinesSink(path, overwrite=settings.overwrite))
            sinks.append(files[-1])
        elif path.suffix.lower() in (".vtt", ".srt"):
            routes: dict[_Timeline, SubtitleSink] = {}
            for stem, timelines in _iter_subtitle_stems(path.stem, cameras, recordings or {}):
                files.append(sink := SubtitleSink(path.with_stem(stem), overwrite=settings.overwrite))
                routes |= dict.fromkeys(timelines, sink)
            sinks.append(SubtitleRouter(path, routes))
        else:
            raise NarratorError(f"The format of {path} is unknown. End its name in .jsonl, .vtt or .srt.")
    inputs = [*settings.sources, *(spec.partition("=")[2] for spec in settings.sources), settings.vocabulary]
    input_ids = {_get_file_id(Path(name)) for name in inputs if name and os.access(name, os.F_OK)}
    for file in files:
        try:
            _validate_output(file, input_ids, overwrite=settings.overwrite)
        except OSError as error:
            raise NarratorError(f"Cannot write to {file.path}: {error.strerror}. Give --output another path.") from None
    return sinks


def _iter_subtitle_stems(
    stem: str, cameras: Sequence[str], recordings: Mapping[str, Sequence[Sequence[str]]]
) -> Iterator[tuple[str, list[_Timeline]]]:
    for camera in cameras:
        camera_stem = stem if len(cameras) == 1 else f"{stem}.{camera}"
        if camera not in recordings:
            yield camera_stem, [(camera, None)]
        used_names: set[str] = set()
        for files in recordings.get(camera, ()):
            names = (Path(files[0]).stem + (f"-{number}" if number > 1 else "") for number in count(1))
            name = next(name for name in names if name.casefold() not in used_names)
            used_names.add(name.casefold())
            yield f"{camera_stem}.{name}", [(camera, file) for file in files]


def _validate_output(sink: JsonLinesSink, input_ids: Collection[tuple[int, int]], *, overwrite: bool) -> None:
    path = sink.path
    if not path.parent.is_dir():
        raise NarratorError(f"Cannot write to {path}: the directory {path.parent} does not exist. Create it.")
    if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise NarratorError(f"Cannot write to {path}: it is a directory or read-only. Give --output another path.")
    if not path.is_file():
        return
    if _get_file_id(path) in input_ids:
        raise NarratorError(f"{path} is also an input. Give --output another name.")
    if isinstance(sink, SubtitleSink) and path.stat().st_size and not overwrite:
        raise NarratorError(f"{path} exists already. Give --output another name, or add --overwrite.")


def _get_file_id(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_dev, status.st_ino


def _open_private_file(path: Path) -> FileIO:
    """Open for appending, with mode 600. An existing file keeps its mode unless it grants access to other users."""
    file = FileIO(path, "a", opener=lambda name, flags: os.open(name, flags, 0o600))
    mode = os.fstat(file.fileno()).st_mode
    if stat.S_ISREG(mode) and mode & stat.S_IRWXO:
        with suppress(OSError):  # Another account owns the file, or its file system has no modes.
            os.fchmod(file.fileno(), 0o600)
    return file


def _has_unterminated_line(path: Path) -> bool:
    if not path.is_file() or not path.stat().st_size:
        return False
    with path.open("rb") as file:
        file.seek(-1, os.SEEK_END)
        return file.read() != b"\n"
