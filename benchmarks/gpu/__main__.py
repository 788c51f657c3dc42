"""Checks a GPU's results against the CPU's, then measures its throughput and the live cameras that it holds."""

import asyncio
import json
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import onnxruntime
import typer
from typer import Argument, Option

from agent.config.loader import load_settings
from agent.config.model import Device, RerankerChoice
from agent.errors import NarratorError
from agent.media.frames import Frame
from agent.model.cuda import get_gpu_identity
from agent.model.narrator import Narrator
from agent.model.sessions import CPU_PROVIDER
from agent.utils.system import get_cpu_count
from benchmarks.gpu import live, step, video
from benchmarks.reporting import report_result

_BATCH_SIZES = (1, 8, 16, 32, 64)
_PEER_BATCH_SIZES = (1, 8, 32, 64, 128, 256)
_CAMERA_COUNTS = (32, 64, 128, 256, 512)


def compare_throughput(
    narrator: Narrator, frames: Sequence[Frame], max_batch_size: int, run_count: int, python: Path | None
) -> None:
    """Report each batch size, and the best beside the peer's best, if the interpreter `python` can run it."""
    results = []
    for batch_size in (size for size in _BATCH_SIZES if size <= max_batch_size):
        results.append(step.measure_throughput(narrator, frames, batch_size, run_count))
        report_result("throughput", **asdict(results[-1]))
    if python is None:
        return
    best = max(results, key=lambda result: result.clips_per_second)
    workload = {
        "device": "cpu" if narrator.provider == CPU_PROVIDER else "cuda",
        "row_count": len(narrator.vocabulary.texts),
        "has_reranker": narrator.reranker is not None,
        # The method as published, and only the work that the default bundle does not skip.
        "variants": [(step.FRAMES_PER_CLIP, True), (best.images_per_clip, False)],
        "batch_sizes": [size for size in _PEER_BATCH_SIZES if size <= max_batch_size],
        "run_count": run_count,
    }
    command = [str(python), "-I", str(Path(__file__).with_name("eager.py")), json.dumps(workload)]
    peer = subprocess.run(command, capture_output=True, text=True, check=False)
    if peer.returncode:
        report_result("eager PyTorch fp16", error=peer.stderr.strip().rpartition("\n")[2])
        return
    for images_per_clip, runs_head, batch_size, clips_per_second in map(json.loads, peer.stdout.splitlines()):
        report_result(
            "eager PyTorch fp16",
            images_per_clip=images_per_clip,
            runs_head=runs_head,
            best_batch_size=batch_size,
            clips_per_second=clips_per_second,
            graph_speedup=max(result.graph_clips_per_second for result in results) / clips_per_second,
            whole_step_speedup=best.clips_per_second / clips_per_second,
        )


def measure_live_cameras(
    access_units: Sequence[bytes], camera_counts: Sequence[int], agent_count: int, seconds: int, options: Sequence[str]
) -> None:
    """Add cameras until clips are dropped or late."""
    chunks = video.mux_frames(access_units, live.START_TIMEOUT_SECONDS + 2 * live.WARM_UP_SECONDS + seconds)
    held_count = 0
    for camera_count in sorted(camera_counts):
        result = asyncio.run(live.measure_live_run(chunks, camera_count, agent_count, seconds, options))
        report_result("live", **asdict(result))
        if not result.is_held:
            break
        held_count = camera_count
    report_result("live cameras held", cameras=held_count)


def main(
    videos: Annotated[list[Path] | None, Argument(help="Use the start of these videos, not generated scenes.")] = None,
    bundle: Path | None = None,
    device: Device = "cuda",
    reranker: RerankerChoice = "auto",
    streams: Annotated[int, Option(min=0, max=64, help="Streams to compare with the CPU. 0 skips that.")] = 16,
    max_batch_size: Annotated[int, Option(min=1)] = _PEER_BATCH_SIZES[-1],
    runs: Annotated[int, Option(min=1, help="Timed batches of each size.")] = 12,
    peer: Annotated[bool, Option(help="Time eager PyTorch too.")] = True,
    peer_python: Annotated[Path, Option(help="An interpreter with torch and transformers.")] = Path(sys.executable),
    cameras: Annotated[list[int] | None, Option(min=1, help="A number of live cameras. May be repeated.")] = None,
    agents: Annotated[int, Option(min=1, help="The processes among which the live cameras are divided.")] = 1,
    seconds: Annotated[int, Option(min=0, help="The duration of each live run. 0 skips them.")] = 20,
) -> None:
    """Print one JSON line for each result. Exits with 1 if the device's results differ from the CPU's."""
    access_units = video.encode_frames(video.read_video_frames(videos) if videos else video.generate_frames())
    frames = video.decode_frames(access_units)
    with tempfile.TemporaryDirectory() as state_directory:

        def load_narrator(device: Device, reranker: RerankerChoice) -> Narrator:
            model = {"bundle": bundle, "device": device, "reranker": reranker}
            return Narrator.load(load_settings(model=model, state_dir=state_directory))

        narrator = load_narrator(device, reranker)
        reranker = "large" if narrator.reranker else "none"
        report_result(
            "machine",
            gpu=get_gpu_identity(),
            cores=get_cpu_count(),
            onnxruntime=onnxruntime.__version__,
            provider=narrator.provider,
            reranker=reranker,
        )
        is_passed = True
        if streams:
            agreement = step.measure_agreement(narrator, load_narrator("cpu", reranker), frames, streams)
            is_passed = agreement.is_passed
            report_result("agreement with the CPU", passed=is_passed, **asdict(agreement))
        compare_throughput(narrator, frames, max_batch_size, runs, peer_python if peer else None)
        del narrator  # The agent needs the GPU's memory.
    if seconds:
        options = ["--device", device, "--reranker", reranker, *(["--bundle", str(bundle)] if bundle else [])]
        measure_live_cameras(access_units, cameras or _CAMERA_COUNTS, agents, seconds, options)
    raise typer.Exit(0 if is_passed else 1)


if __name__ == "__main__":
    try:
        typer.run(main)
    except NarratorError as error:
        sys.exit(str(error))
