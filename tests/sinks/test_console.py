from dataclasses import replace
from types import SimpleNamespace

import pytest

from agent.events import ActivityStartEvent, StartEvent
from agent.sinks.console import ConsoleSink


def test_console_sink_resumes_partial_write(monkeypatch):
    written, capacity = bytearray(), 10

    def write_up_to_capacity(descriptor, data):
        if not (accepted := data[: capacity - len(written)]):
            raise OSError(28, "No space left on device")
        written.extend(accepted)
        return len(accepted)

    monkeypatch.setattr("agent.sinks.console.os", SimpleNamespace(write=write_up_to_capacity, isatty=lambda _: 0))
    console = ConsoleSink(["cam"], {"cam"}, lambda: None)
    event = StartEvent(camera="cam", text="a", scene="b", confidence=0.5, start=0)
    with pytest.raises(OSError, match="No space"):
        console.write([event])
    capacity = 1000
    console.write([event])
    assert written.decode() == event.to_json() + "\n"


def test_console_sink_formats_and_sanitizes_terminal_lines():
    console = ConsoleSink(["video", "cam"], {"cam"}, lambda: None)
    event = StartEvent(camera="video", text="mop the floor", scene="cleaning", confidence=0.5, start=65)
    assert console.format_event(event) == " 0:01:05  video  mop the floor  (cleaning, 50%)"
    assert "\x1b" not in console.format_event(replace(event, camera="cam", text="\x1b[2J"))


def test_console_sink_shows_activities_and_each_file_of_a_directory(monkeypatch):
    written = bytearray()
    terminal = SimpleNamespace(write=lambda _, data: written.extend(data) or len(data), isatty=lambda _: True)
    monkeypatch.setattr("agent.sinks.console.os", terminal)
    console = ConsoleSink(["trip"], set(), lambda: None)
    fields = {"camera": "trip", "confidence": 0.5, "start": 605, "file": "/trip/b.mp4", "file_offset": 5}
    start, activity = StartEvent(text="a", scene="b", **fields), ActivityStartEvent(activity="x", label="X", **fields)
    console.write([start, activity])
    console.write([start, activity.to_end_event(625)])
    assert written.decode().splitlines() == [
        "b.mp4:",
        " 0:00:05  a  (b, 50%)",
        " 0:00:05  [X started, 50%]",
        " 0:00:05  a  (b, 50%)",
        " 0:00:25  [X ended after 20 s]",
    ]
