"""Memory, resumption and repeatability of a directory import: `python -m benchmarks.importing [FILE_COUNT]`."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path

import av
import numpy as np
import psutil
from PIL import Image

from agent.sources.demo import get_photograph_directory

_COMMAND = (sys.executable, "-m", "agent")
_PHOTOGRAPHS = ("coffee.png", "chelsea.png", "motorcycle_left.png")
_FIRST_FILMING_TIME = datetime(2026, 7, 5, 8, tzinfo=UTC)


def write_files(directory: Path, file_count: int) -> None:
    """Write videos of 2 s, a minute apart. Their names sort in the reverse of filming order."""
    directory.mkdir()
    for index in range(file_count):
        with Image.open(get_photograph_directory() / _PHOTOGRAPHS[index % len(_PHOTOGRAPHS)]) as image:
            pixels = np.asarray(image.convert("RGB").resize((320 + index % 50, 240)))[:, :320]
        with av.open(str(directory / f"{file_count - index:05}.MP4"), "w") as container:
            container.metadata["creation_time"] = (_FIRST_FILMING_TIME + timedelta(minutes=index)).isoformat()
            stream = container.add_stream("libx264", 1, {"preset": "ultrafast"}, width=320, height=240)
            for _ in range(2):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")))
            container.mux(stream.encode())


def run_import(root: Path, *options: str, kill_after: int | None = None) -> list[float]:
    """Return the resident megabytes at each file that is narrated. SIGKILL is sent after `kill_after` files."""
    command = [*_COMMAND, "run", str(root / "card"), "--state-dir", str(root / "state"), "--no-upgrade", "--per-clip"]
    start_time, megabytes = time.perf_counter(), dict[str, float]()
    with subprocess.Popen([*command, *options], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        lines: Iterator[bytes] = iter(process.stdout or ())
        for event in map(json.loads, lines):
            megabytes.setdefault(event["file"], psutil.Process(process.pid).memory_info().rss / 1e6)
            if len(megabytes) == kill_after:
                process.kill()
                break
    print(f"{len(megabytes)} files in {time.perf_counter() - start_time:.0f} s, exit status {process.returncode}")
    return list(megabytes.values())


def read_report(root: Path) -> str:
    options = ("--by", "segment", "--format", "csv", "--since", "2026-07-04", "--until", "2026-07-31")
    return subprocess.check_output([*_COMMAND, "report", "--state-dir", str(root / "state"), *options], text=True)


def main() -> None:
    file_count = int(sys.argv[1]) if sys.argv[1:] else 200
    with tempfile.TemporaryDirectory() as directory:
        write_files((root := Path(directory)) / "card", file_count)
        run_import(root, kill_after=file_count // 2)
        run_import(root)
        resumed_report = read_report(root)
        run_import(root)
        skipped_report = read_report(root)
        megabytes = run_import(root, "--overwrite")
        print("Resident MB at each tenth:", *(f"{value:.0f}" for value in megabytes[:: max(1, file_count // 10)]))
        is_identical = resumed_report == skipped_report == read_report(root)
        print(f"Reports of {len(resumed_report.splitlines())} lines are identical: {is_identical}")


if __name__ == "__main__":
    main()
