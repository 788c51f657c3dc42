"""The agent and its baselines, in one run: `python -m benchmarks.speed DATA`. Keep the machine otherwise idle."""

import asyncio
import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import agent
from agent.config.loader import load_settings
from agent.metrics import CLIPS, STAGE_SECONDS
from agent.model.narrator import Narrator
from benchmarks import live
from benchmarks.harness import (
    NARRATOR,
    join_clips,
    media,
    read_video_frames,
    report_result,
    run_timed,
    temporary_state_directory,
)
from exporters.evaluation.labels import read_labels


def _collect_totals() -> dict[str, float]:
    samples = [sample for metric in (STAGE_SECONDS, CLIPS) for family in metric.collect() for sample in family.samples]
    return {
        "clips": sum(sample.value for sample in samples if sample.name == "narrator_clips_total"),
        "wall": time.perf_counter(),
        "cpu": time.process_time(),
        **{sample.labels["stage"]: sample.value for sample in samples if sample.name.endswith("_sum")},
    }


async def measure_clip_milliseconds(video: Path) -> float:
    """Return the mean milliseconds per clip, from decoding to event, between a file's first and last events."""
    first, *_, last = [_collect_totals() async for _ in agent.narrate(video)]
    clips = last.pop("clips") - first["clips"]
    per_clip = {f"{name}_ms": 1000 * (total - first[name]) / clips for name, total in last.items()}
    report_result("agent, each clip", clips=int(clips), **per_clip)
    return per_clip["wall_ms"]


def measure_agreement(data: Path, stills: int) -> float:
    from exporters.evaluation.agreement import compute_agreement

    narrator, labels = Narrator.load(load_settings()), read_labels(data / "everyday" / "labels.csv")
    labels = labels[:: max(1, len(labels) // stills)][:stills]
    predictions = [narrator.describe(label.read_frames()).text for label in labels]
    return float(compute_agreement(predictions, [label.answers["current"] for label in labels]).mean())


def _run_baseline(name: str, video: Path, data: Path, clips: int, stills: int) -> dict[str, Any]:
    usage = run_timed(sys.executable, "-m", "benchmarks.peers", name, video, data, "--clips", clips, "--stills", stills)
    return {**json.loads(usage.output), "peak_mb": usage.peak_mb}


def compare_with_captioner(video: Path, data: Path, round_count: int) -> float:
    """Report a caption's time over a clip's, and return the clip's median milliseconds."""
    # Interleaved, because a machine's speed drifts.
    rounds = [
        (asyncio.run(measure_clip_milliseconds(video)), _run_baseline("captioner", video, data, 8, 0))
        for _ in range(round_count)
    ]
    ratios = [round(baseline["p50_ms"] / milliseconds, 1) for milliseconds, baseline in rounds]
    report_result("a caption against a clip", video=video.name, median=np.median(ratios), rounds=ratios)
    return float(np.median([milliseconds for milliseconds, _ in rounds]))


def main(
    data: Path,
    video: Annotated[Path | None, typer.Option(help="Time this video instead of the joined clips.")] = None,
    ratio_only: Annotated[bool, typer.Option(help="Stop after the comparison with the captioner.")] = False,
    rounds: int = 5,
    stills: int = 60,
    live_seconds: float = 60,
    cameras: int = 6,
) -> None:
    with temporary_state_directory() as directory:
        if video is None:
            video = directory / "joined.mp4"
            join_clips(data, video)
        agent_ms = compare_with_captioner(video, data, rounds)
        if ratio_only:
            return
        for name, clips, still_count in (("captioner", 10, stills), ("eager", 30, stills), ("paper", 2, 0)):
            metrics = _run_baseline(name, video, data, clips, still_count)
            report_result(metrics.pop("measure"), **metrics, times_ours=metrics["p50_ms"] / agent_ms)

        motion_video = data / "clips" / "home_washing_cup.mp4"
        one_frame = media.write_video(directory / "frame.mp4", [next(read_video_frames(motion_video, (640, 360)))])
        startup_durations = [run_timed(*NARRATOR, "run", one_frame, "--no-upgrade").seconds for _ in range(3)]
        peak_mb = run_timed(*NARRATOR, "run", video).peak_mb
        report_result(
            "agent",
            start_seconds=np.median(startup_durations),
            peak_mb=peak_mb,
            agreement=measure_agreement(data, stills),
        )
        live.measure_live_run(motion_video, directory, cameras=1, seconds=live_seconds)
        live.measure_live_run(motion_video, directory, cameras=cameras, seconds=live_seconds / 2)
        live.measure_live_run(motion_video, directory, cameras=1, seconds=live_seconds / 3, still=True)


if __name__ == "__main__":
    typer.run(main)
