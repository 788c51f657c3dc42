"""Shared benchmark helpers: video preparation, the test servers, timing and reporting."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import av

from agent.media.frames import Pixels
from benchmarks.reporting import report_result as report_result
from exporters.evaluation.labels import Label, read_labels

# The test helpers have no annotations, so they are imported dynamically, which mypy does not follow.
fakes, media, mediamtx, mosquitto, process = (
    import_module(f"tests.support.{name}") for name in ("fakes", "media", "mediamtx", "mosquitto", "process")
)

FPS = 15
NARRATOR = (sys.executable, "-m", "agent")


class ProcessUsage(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mb: float
    output: str


@contextmanager
def temporary_state_directory() -> Generator[Path]:
    """Yield a temporary directory, and point NARRATOR_STATE_DIR into it so that the user's state is not used."""
    with tempfile.TemporaryDirectory() as directory:
        os.environ["NARRATOR_STATE_DIR"] = str(Path(directory, "state"))
        yield Path(directory)


def run_timed(*command: object) -> ProcessUsage:
    """Run `command`, and return its wall time, CPU time, peak RSS and standard output."""
    # A small launcher process starts it, because Linux counts the parent's memory toward the peak RSS.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter(); subprocess.run(sys.argv[1:], check=True);"
        "usage = resource.getrusage(resource.RUSAGE_CHILDREN);"
        "print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024, file=sys.stderr)"
    )
    result = subprocess.run([sys.executable, "-c", launcher, *map(str, command)], capture_output=True, text=True)
    if result.returncode:
        raise SystemExit(result.stderr)
    seconds, cpu_seconds, peak_mb = map(float, result.stderr.splitlines()[-1].split())
    return ProcessUsage(seconds, cpu_seconds, peak_mb, result.stdout)


def read_video_frames(video: Path, size: tuple[int, int]) -> Iterator[Pixels]:
    """Yield RGB frames of `size` (width, height), resampled to `FPS`."""
    with av.open(str(video)) as container:
        frame_count = 0
        for frame in container.decode(video=0):
            while (frame.time or 0) >= frame_count / FPS - 1e-3:
                yield frame.to_ndarray(width=size[0], height=size[1], format="rgb24").astype("uint8")
                frame_count += 1


def join_clips(data: Path, path: Path) -> list[Label]:
    """Concatenate the labelled clips into the video `path`, and return the label of each of its seconds."""
    second_labels: list[Label] = []

    def iter_frames() -> Iterator[Pixels]:
        for label in read_labels(data / "clips" / "labels.csv"):
            clip = list(read_video_frames(label.file, (640, 360)))
            second_labels.extend([label] * (len(clip) // FPS))
            yield from clip[: len(clip) // FPS * FPS]

    media.write_video(path, iter_frames(), fps=FPS)
    return second_labels


def parse_events(output: str, event_type: str) -> list[dict[str, Any]]:
    return [event for event in map(json.loads, output.splitlines()) if event["type"] == event_type]


def get_open_narrations(output: str, second_count: int) -> list[str]:
    """Return the narration that is open at the midpoint of each second, or "" if none is."""
    ends = parse_events(output, "end")
    return [
        next((end["text"] for end in ends if end["start"] <= second + 0.5 < end["end"]), "")
        for second in range(second_count)
    ]


def measure_milliseconds(function: Any, items: Sequence[Any]) -> tuple[list[Any], list[float]]:
    results, durations_ms = [], []
    for item in items:
        start_time = time.perf_counter()
        results.append(function(item))
        durations_ms.append(1000 * (time.perf_counter() - start_time))
    return results, durations_ms
