"""Quality and latency of vocabulary upgrades.

    python -m benchmarks.upgrade detector DATA
    python -m benchmarks.upgrade false-alarms DATA [VIDEO...]
    python -m benchmarks.upgrade cost DATA [--sample 3]
    python -m benchmarks.upgrade stills DATA [--sample 70] [--default everyday|kitchen]
    python -m benchmarks.upgrade live DATA [--seconds 120]

DATA holds everyday/, kitchen/ and clips/, each with a labels.csv. `live` needs mediamtx on PATH, and `cost` Linux.
NARRATOR_UPGRADE__VISION_MODEL=HuggingFaceTB/SmolVLM2-500M-Video-Instruct runs `stills` and `live` in PyTorch.
"""

import argparse
import asyncio
import csv
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import replace
from importlib import import_module
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import psutil
from PIL import Image, ImageFilter

from agent.config.loader import load_settings
from agent.llm.provisioning import GENERATOR_MODEL, load_or_build_generator
from agent.media.clips import Clip
from agent.media.frames import Frame, encode_jpeg
from agent.media.sampling import read_frames
from agent.media.video_file import VideoFileReader
from agent.model.bundle import TEXT_GRAPH
from agent.model.narrator import EncodedClip, Narrator
from agent.model.provisioning import ensure_graphs, load_or_build_bundle
from agent.model.scene_scores import BackgroundCosines
from agent.model.text_encoder import TextEncoder
from agent.model.types import Prediction
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.sources.file import FileSource
from agent.upgrade.detection import NoveltyDetector, NoveltyWindow
from agent.upgrade.worker_client import WorkerClient, never_cancelled
from agent.vocabulary.files import read_vocabulary
from agent.vocabulary.store import VocabularyStore

NON_KITCHEN_PREFIXES = ("scene_", "home_arranging_shoes", "home_washing_clothes", "home_mopping")
MIN_RELATED_COSINE = 0.3
"""Narrations with this sentence cosine to a clip's label are withheld, so that the clip is out of vocabulary."""

Report = dict[str, Any]
ClipSample = tuple[Clip, EncodedClip]


def read_label_rows(directory: Path) -> list[dict[str, str]]:
    with (directory / "labels.csv").open(encoding="utf-8", newline="") as file:
        return [row for row in csv.DictReader(file) if row["narration"]]


def write_kitchen_vocabulary(data: Path, work_directory: Path) -> Path:
    path = work_directory / "kitchen.txt"
    path.write_text(
        "\n".join(sorted({row["narration"] for row in read_label_rows(data / "kitchen")})), encoding="utf-8"
    )
    return path


def measure_detector(data: Path, work_directory: Path) -> Report:
    narrator = Narrator.load(load_settings(state_dir=work_directory))
    default, loader = narrator.vocabulary, narrator.vocabulary_loader
    kitchen = replace(loader, base_entries=read_vocabulary(write_kitchen_vocabulary(data, work_directory))).load()
    novelty_detector = NoveltyDetector(narrator.bundle)
    encoder = TextEncoder(narrator.bundle)
    scene_embeddings = encoder.encode_sentences(default.scenes)
    results_by_case: dict[str, list[tuple[list[bool], int | None]]] = {}

    def encode_clips(clips: Sequence[Clip]) -> list[ClipSample]:
        stream = narrator.create_stream_state()
        return [(clip, narrator.encode_clips([(stream, clip)])[0]) for clip in clips]

    def record_case(case: str, vocabulary: VocabularyMatrix, encoded_clips: Sequence[ClipSample]) -> None:
        window, flagged, detection_second = NoveltyWindow(vocabulary.calibration.novelty), [], None
        for second, (clip, encoded_clip) in enumerate(encoded_clips, 1):
            window.add(
                novel_frame := novelty_detector.detect_novelty(vocabulary, encoded_clip.image_embedding, clip.frames)
            )
            flagged.append(novel_frame is not None)
            detection_second = detection_second or (second if window.detect_new_scene() else None)
        results_by_case.setdefault(case, []).append((flagged, detection_second))

    kitchen_videos, other_videos = list[list[ClipSample]](), list[list[ClipSample]]()
    for row in read_label_rows(data / "clips"):
        if len(clips := _read_clips(data / "clips" / row["file"])) < 5:
            continue
        encoded_clips, is_novel = encode_clips(clips), row["file"].startswith(NON_KITCHEN_PREFIXES)
        (other_videos if is_novel else kitchen_videos).append(encoded_clips)
        record_case(f"kitchen vocabulary, {'outside' if is_novel else 'inside'} the kitchen", kitchen, encoded_clips)
        record_case("default vocabulary", default, encoded_clips)
        if is_novel:
            label_embedding = encoder.encode_sentences([row["narration"]])[0]
            similarities = default.get_sentence_embeddings(np.arange(len(default.texts))) @ label_embedding
            unrelated_entries = [
                entry
                for entry in loader.base_entries
                if similarities[default.row_by_text[entry.text]] < MIN_RELATED_COSINE
            ]
            case = "default vocabulary, less all that is related to the clip"
            record_case(case, reduced := replace(loader, base_entries=unrelated_entries).load(), encoded_clips)
            # A real gap of the default vocabulary is missing from the bundle's background scenes too.
            is_unrelated = scene_embeddings @ label_embedding < MIN_RELATED_COSINE
            with _restrict_background_scenes(novelty_detector, is_unrelated):
                record_case(f"{case}, also in the background scenes", reduced, encoded_clips)
            for name, transform in (("blurred", _blur), ("dark", _darken)):
                record_case(
                    f"kitchen vocabulary, outside, {name}",
                    kitchen,
                    encode_clips([_transform_clip(c, transform) for c in clips[:6]]),
                )
    for index, encoded_clips in enumerate(other_videos):
        kitchen_clips = kitchen_videos[index % len(kitchen_videos)]
        record_case(
            "kitchen vocabulary, a 2 s glance outside",
            kitchen,
            [*kitchen_clips[:3], *encoded_clips[:2], *kitchen_clips[3:]],
        )
    return {
        case: {
            "videos": len(results),
            "upgrades": sum(second is not None for _, second in results),
            "seconds": sum(len(flagged) for flagged, _ in results),
            "seconds_flagged": sum(sum(flagged) for flagged, _ in results),
            "fired_after_seconds": sorted(second for _, second in results if second),
        }
        for case, results in results_by_case.items()
    }


def _restrict_background_scenes(detector: NoveltyDetector, mask: Any) -> AbstractContextManager[object]:
    compute_cosines = detector.scorer.compute_background_cosines

    def compute_restricted_cosines(image_embedding: Any) -> BackgroundCosines:
        no_activity, scenes = compute_cosines(image_embedding)
        return BackgroundCosines(no_activity, scenes[mask])

    return patch.object(detector.scorer, "compute_background_cosines", compute_restricted_cosines)


async def measure_false_alarms(data: Path, work_directory: Path, videos: Sequence[Path]) -> Report:
    """Run the detector with the default vocabulary on the everyday stills, and on `videos` that it covers."""
    settings = load_settings(state_dir=work_directory)
    narrator = Narrator.load(settings)
    detector, report = NoveltyDetector(narrator.bundle), dict[str, Counter[str]]()
    with (data / "everyday" / "labels.csv").open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            frames = read_frames(data / "everyday" / row["file"], 1)
            novel_frame = detector.detect_novelty(narrator.vocabulary, narrator.encoder.encode_frames(frames), frames)
            counts = report.setdefault("stills with an activity" if row["narration"] else "other stills", Counter())
            counts.update(stills=1, upgrades=int(novel_frame is not None))
    for path in videos:
        stream, window = narrator.create_stream_state(), NoveltyWindow(narrator.vocabulary.calibration.novelty)
        report[path.name] = counts = Counter()
        async for clip in FileSource(path.stem, path, settings.capture).iter_clips():
            embedding = narrator.encode_clips([(stream, clip)])[0].image_embedding
            window.add(novel_frame := detector.detect_novelty(narrator.vocabulary, embedding, clip.frames))
            is_new_scene = window.detect_new_scene() is not None
            counts.update(seconds=1, seconds_flagged=int(novel_frame is not None), upgrades=int(is_new_scene))
            if is_new_scene:
                window.clear()
    return report


def _read_clips(path: Path) -> list[Clip]:
    with closing(VideoFileReader(path)) as reader:
        seconds = int(reader.probe().duration)
    frames = read_frames(path, 2 * seconds, 0, seconds) if seconds else []
    return [Clip(second, second + 1, tuple(frames[2 * second : 2 * second + 2]), 0) for second in range(seconds)]


def _transform_clip(clip: Clip, transform: Callable[[Image.Image], Image.Image]) -> Clip:
    images = (transform(Image.fromarray(frame.to_rgb(*frame.size))) for frame in clip.frames)
    return replace(clip, frames=tuple(Frame.from_rgb(np.asarray(image)) for image in images))


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(image.width / 100))


def _darken(image: Image.Image) -> Image.Image:
    return image.point(lambda level: level // 8)


def measure_agreement(data: Path, work_directory: Path, sample: int, default: str | None) -> Report:
    """Evaluate the default vocabulary on the dataset `default` or, if None, the kitchen one on other scenes."""
    from exporters.evaluation.agreement import compute_agreement

    directory = data / (default or "everyday")
    rows = [row for row in read_label_rows(directory) if default or (row["scene"] and "kitchen" not in row["scene"])]
    rows = random.Random(0).sample(rows, min(sample, len(rows)))
    arguments = [directory / row["file"] for row in rows]
    options = [] if default else ["--vocabulary", write_kitchen_vocabulary(data, work_directory)]
    report: Report = {"stills": len(rows)}
    for name, flags in (("without", []), ("with", ["--upgrade"])):
        with _run_narrator("describe", *arguments, *options, *flags, "--state-dir", work_directory / "state") as (
            lines,
            memory,
        ):
            times, results = zip((0.0, {}), *lines, strict=True)
        scores = compute_agreement([result["text"] for result in results[1:]], [row["narration"] for row in rows])
        seconds = [later - earlier for earlier, later in pairwise(times)]
        report[name] = {
            "agreement": round(float(scores.mean()), 1),
            "standard_error": round(float(scores.std() / len(scores) ** 0.5), 1),
            "mean_seconds": round(float(np.mean(seconds)), 1),
            "slowest_seconds": round(max(seconds), 1),
            **memory,
        }
    return report


def measure_cost(data: Path, sample: int) -> Report:
    """Time the worker on the same frames with the bundled model, and with the same job's two models in PyTorch.

    The first request includes starting the worker and loading its models.
    """
    paths = sorted((data / "clips").glob("scene_*.mp4"))[:sample]
    frames = [read_frames(path, 1)[0] for path in paths]
    bundle = ensure_graphs(load_or_build_bundle(settings := load_settings()), TEXT_GRAPH)
    load_or_build_generator(bundle, settings.cache_dir)

    def measure_requests(send_request: Callable[[WorkerClient, Frame], object], **upgrade: str) -> Report:
        elapsed_times, cpu_times = [time.monotonic()], [0.0]
        with closing(WorkerClient(load_settings(upgrade={"timeout_seconds": 3600, **upgrade}), bundle)) as worker:
            for frame in frames:
                send_request(worker, frame)
                (process,) = psutil.Process().children()
                elapsed_times.append(time.monotonic())
                cpu_times.append(sum(process.cpu_times()[:2]))
            status = Path(f"/proc/{process.pid}/status").read_text()
        return {
            "seconds": np.diff(elapsed_times).round(1).tolist(),
            "cpu_seconds": np.diff(cpu_times).round(1).tolist(),
            "peak_megabytes": round(int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 1e6),
        }

    def request_candidates(worker: WorkerClient, frame: Frame) -> object:
        return worker.request_candidates(encode_jpeg(frame), never_cancelled)

    return {
        "upgrade": measure_requests(request_candidates),
        "upgrade in PyTorch": measure_requests(request_candidates, vision_model=GENERATOR_MODEL.name),
        "detail": measure_requests(lambda worker, frame: worker.request_detail(Prediction("work", 1, True, ""), frame)),
    }


def measure_live_upgrade(data: Path, work_directory: Path, seconds: int) -> Report:
    options = [
        "--vocabulary",
        write_kitchen_vocabulary(data, work_directory),
        "--state-dir",
        work_directory / "state",
        "--per-clip",
    ]
    report = {}
    with import_module("tests.support.mediamtx").MediaMtx(
        work_directory, data.resolve() / "clips" / "scene_bike.mp4"
    ) as camera:
        for name, duration in (("first", seconds), ("restarted", min(seconds, 45))):
            events, clips = [], []
            with _run_narrator("run", camera.rtsp_url, *options) as (lines, memory):
                for elapsed, event in lines:
                    events.append((elapsed, event))
                    if event["type"] == "clip":
                        clips.append((elapsed, event))
                    if elapsed > duration:
                        break
            learned = {entry.text for entry in VocabularyStore(work_directory / "state").read_changes().added}
            first_use = next((elapsed for elapsed, clip in clips if clip["text"] in learned), None)
            later_texts = [clip["text"] for elapsed, clip in clips if first_use is not None and elapsed >= first_use]
            report[name] = {
                "upgrades": [(round(elapsed, 1), e["added"]) for elapsed, e in events if e["type"] == "vocabulary"],
                "in_use_after_seconds": first_use and round(first_use, 1),
                "clips_since": len(later_texts),
                "narrated_by_learned": sum(text in learned for text in later_texts),
                "dropped_clips": sum(round(b["start"] - a["end"]) for (_, a), (_, b) in pairwise(clips)),
                "worst_latency_ms": max(clip["latency_ms"] for _, clip in clips),
                **memory,
            }
    return report


@contextmanager
def _run_narrator(*arguments: object) -> Iterator[tuple[Iterator[tuple[float, Any]], dict[str, int]]]:
    """Yield `(elapsed seconds, JSON line)` pairs, and the peak memory of the agent and its worker."""
    start_time, stop_event, memory = time.monotonic(), threading.Event(), {"agent_megabytes": 0, "worker_megabytes": 0}

    def sample_memory(agent: psutil.Process) -> None:
        while not stop_event.wait(0.2):
            with suppress(psutil.Error):
                for name, process in zip(memory, [agent, *agent.children()], strict=False):
                    memory[name] = max(memory[name], round(process.memory_info().rss / 1e6))

    with subprocess.Popen([sys.executable, "-m", "agent", *map(str, arguments)], stdout=subprocess.PIPE) as child:
        assert child.stdout is not None
        threading.Thread(target=sample_memory, args=[psutil.Process(child.pid)], daemon=True).start()
        try:
            yield ((time.monotonic() - start_time, json.loads(line)) for line in child.stdout), memory
        finally:
            stop_event.set()
            child.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["detector", "false-alarms", "cost", "stills", "live"])
    parser.add_argument("data", type=Path)
    parser.add_argument("videos", type=Path, nargs="*")
    parser.add_argument("--sample", type=int, default=70)
    parser.add_argument("--default", choices=["everyday", "kitchen"], help="Use the default vocabulary on this set.")
    parser.add_argument("--seconds", type=int, default=120)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.part == "detector":
            report = measure_detector(arguments.data, Path(directory))
        elif arguments.part == "false-alarms":
            report = asyncio.run(measure_false_alarms(arguments.data, Path(directory), arguments.videos))
        elif arguments.part == "cost":
            report = measure_cost(arguments.data, arguments.sample)
        elif arguments.part == "stills":
            report = measure_agreement(arguments.data, Path(directory), arguments.sample, arguments.default)
        else:
            report = measure_live_upgrade(arguments.data, Path(directory), arguments.seconds)
    for name, metrics in report.items():
        print(json.dumps({name: metrics}))


if __name__ == "__main__":
    main()
