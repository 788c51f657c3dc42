"""Time `narrator forget --since 15m` on a large journal, while an agent narrates an RTSP camera."""

import argparse
import math
import os
import re
import time
from itertools import islice
from pathlib import Path

from agent.journal.schema import get_journal_path
from benchmarks.harness import (
    FPS,
    NARRATOR,
    media,
    mediamtx,
    process,
    read_video_frames,
    report_result,
    run_timed,
    temporary_state_directory,
)
from benchmarks.journal import build_month

MEGABYTES_PER_DAY = 32.5


def evict_from_page_cache(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("video", type=Path, help="The video that the camera loops.")
    parser.add_argument("--megabytes", type=float, default=1000)
    arguments = parser.parse_args()
    os.environ["NARRATOR_JOURNAL__MAX_MEGABYTES"] = str(2 * arguments.megabytes)
    with temporary_state_directory() as directory:
        frames = islice(read_video_frames(arguments.video, (640, 360)), 10 * FPS)
        video = media.write_video(directory / "loop.mp4", frames, fps=FPS, options={**media.BASELINE, "g": str(FPS)})
        path = get_journal_path(directory / "state")
        build_month(path.parent, days=math.ceil(arguments.megabytes / MEGABYTES_PER_DAY))
        with (
            mediamtx.MediaMtx(directory, video) as server,
            process.AgentProcess(directory, f"live={server.rtsp_url}", "--per-clip", "--no-upgrade") as agent,
        ):
            # The second range contains the first, and adds about as many events.
            for since, is_cached in (("15m", False), ("30m", True)):
                event_count = len(agent.read_events())
                agent.wait_until(lambda event_count=event_count: len(agent.read_events()) > event_count + 3)
                if not is_cached:
                    evict_from_page_cache(path)
                usage = run_timed(*NARRATOR, "forget", "--since", since)
                time.sleep(2)  # A blocked write would be logged by now.
                report_result(
                    f"forget --since {since}",
                    journal_mb=path.stat().st_size / 1e6,
                    in_page_cache=is_cached,
                    erased_events=int(re.findall(r"\d+", usage.output)[0]),
                    seconds=usage.seconds,
                    cpu_seconds=usage.cpu_seconds,
                    agent_was_blocked="Cannot write" in agent.read_log(),
                )


if __name__ == "__main__":
    main()
