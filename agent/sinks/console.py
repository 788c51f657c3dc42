"""Standard output: readable on a terminal, JSON Lines otherwise."""

import os
from collections.abc import Callable, Collection, Sequence
from datetime import datetime, timedelta
from pathlib import PurePath

from agent.events import ActivityEndEvent, ActivityStartEvent, ClipEvent, Event, StartEvent, VocabularyEvent
from agent.journal.segments import format_duration
from agent.utils.redaction import sanitize_text

STDOUT_FILENO = 1


class ConsoleSink:
    name = "standard output"

    def __init__(self, cameras: Sequence[str], live_cameras: Collection[str], on_closed: Callable[[], object]) -> None:
        """`on_closed` is called once, from the sink's thread, when the reader closes the pipe, as `head` does."""
        self._live_cameras = live_cameras
        self._name_width = max(map(len, cameras)) if len(cameras) > 1 else 0
        self._on_closed = on_closed
        self._is_terminal = os.isatty(STDOUT_FILENO)
        self._is_closed = False
        self._partial_write = b""
        self._file_by_camera: dict[str, str] = {}

    def write(self, events: Sequence[Event]) -> None:
        if self._is_closed:
            return
        lines, file_by_camera = (
            self._format_lines(events) if self._is_terminal else ([event.to_json() for event in events], {})
        )
        data = "".join(f"{line}\n" for line in lines if line).encode()
        # A batch is retried from its start, so skip the bytes that a failed attempt wrote.
        offset = len(self._partial_write) if data.startswith(self._partial_write) else 0
        try:
            while offset < len(data):
                offset += os.write(STDOUT_FILENO, data[offset:])
            self._file_by_camera = file_by_camera
        except BrokenPipeError:
            self._is_closed = True
            self._on_closed()
        finally:
            self._partial_write = data[:offset] if offset < len(data) else b""

    def close(self) -> None:
        pass

    def _format_lines(self, events: Sequence[Event]) -> tuple[list[str], dict[str, str]]:
        """Return the lines, with a heading for each file that its camera's name does not give, and the last files."""
        lines, file_by_camera = [], dict(self._file_by_camera)
        for event in events:
            if (
                isinstance(event, StartEvent | ClipEvent)
                and event.file
                and event.file != file_by_camera.get(event.camera)
            ):
                if event.camera in file_by_camera or PurePath(event.file).stem != event.camera:
                    lines.append(sanitize_text(f"{PurePath(event.file).name}:"))
                file_by_camera[event.camera] = event.file
            lines.append(self.format_event(event))
        return lines, file_by_camera

    def format_event(self, event: Event) -> str:
        """Return a terminal line with the time of day (live cameras) or the position in the file."""
        match event:
            case StartEvent():
                message = f"{event.text}  ({event.scene}, {event.confidence:.0%})"
            case ActivityStartEvent():
                message = f"[{event.label} started, {event.confidence:.0%}]"
            case ActivityEndEvent():
                message = f"[{event.label} ended after {format_duration(event.end - event.start)}]"
            case ClipEvent():
                marker = "?" if event.text and not event.confident else ""
                next_text = f", next: {event.next}" if event.next else ""
                message = f"  · {event.text or 'nothing to see'}{marker}  ({event.confidence:.0%}{next_text})"
            case VocabularyEvent():
                suffix = "" if len(event.added) == 1 else "s"
                message = f"+ learned {len(event.added)} narration{suffix} for {event.scene}"
            case _:
                return ""
        if event.camera in self._live_cameras:
            position = f"{datetime.fromisoformat(event.time).astimezone():%H:%M:%S}"
        elif isinstance(event, VocabularyEvent):
            position = ""
        else:
            seconds = event.start if event.file_offset is None else event.file_offset
            if isinstance(event, ActivityEndEvent):
                seconds += event.end - event.start
            position = str(timedelta(seconds=int(seconds)))
        camera = f"{event.camera:<{self._name_width}}  " if self._name_width else ""
        return sanitize_text(f"{position:>8}  {camera}{message}")
