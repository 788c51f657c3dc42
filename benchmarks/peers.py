"""Times one baseline narrator, in its own process: `python -m benchmarks.peers NAME VIDEO DATA`."""

import io
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer
from PIL import Image

from agent.config.loader import load_settings
from agent.config.upgrade import UpgradeSettings
from agent.llm.local import LocalGenerator
from agent.media.frames import Frame, Pixels
from agent.media.sampling import read_frames
from agent.model.narrator import Narrator
from agent.model.presets import PRESETS
from agent.utils.arrays import FloatArray
from benchmarks.harness import measure_milliseconds, report_result
from exporters.evaluation.agreement import compute_agreement
from exporters.evaluation.labels import read_labels
from exporters.head.model import Head, get_packaged_weights_path
from exporters.onnx_export.towers import ImageTower
from exporters.pretrained import load_pretrained_model

DescribeFunction = Callable[[Sequence[Frame]], str]

_PROMPT = "This is a first-person photo. What am I doing? Answer with a verb and its object."


def load_captioner() -> DescribeFunction:
    """SmolVLM2-256M on one frame: bf16 where the CPU has it, one tile, 8 new tokens."""
    generator = LocalGenerator(UpgradeSettings(vision_model="HuggingFaceTB/SmolVLM2-256M-Video-Instruct"))

    def describe(frames: Sequence[Frame]) -> str:
        Image.fromarray(frames[-1].to_rgb(512, 512)).save(buffer := io.BytesIO(), "BMP")
        return generator.describe(buffer.getvalue(), _PROMPT, 8, "The person is")

    return describe


def load_eager_narrator() -> Narrator:
    """The narrator with its two graphs replaced by the same models in PyTorch fp32."""
    narrator = Narrator.load(load_settings())
    preset = PRESETS["base"]
    tower = ImageTower(load_pretrained_model(preset.siglip).vision_model)
    head = Head(preset.backbone, narrator.bundle.manifest.sentence_dim)
    head.load_weights(get_packaged_weights_path(preset.backbone))
    head.backbone = head.eval().backbone.merge_and_unload()

    def encode_pixels(images: Sequence[Pixels]) -> FloatArray:
        return np.asarray(tower(torch.from_numpy(np.stack(images))), np.float32)

    class EagerHead:
        def run(self, _: None, inputs: dict[str, Any]) -> list[FloatArray]:
            return [head(torch.from_numpy(inputs["look"]), torch.from_numpy(inputs["context"])).numpy()]

    narrator.encoder._run_graph = encode_pixels
    narrator.head._session = EagerHead()
    return narrator


def load_paper_models() -> DescribeFunction:
    """so400m on 2 frames, and GPT-2 medium for scene, prefix and postfix. For timing only: it is untrained."""
    vision, backbone = (
        load_pretrained_model(PRESETS["paper"].siglip).vision_model,
        load_pretrained_model(PRESETS["paper"].backbone),
    )

    def describe(frames: Sequence[Frame]) -> str:
        pixels = (
            torch.from_numpy(np.stack([frame.to_rgb(384, 384) for frame in frames])).permute(0, 3, 1, 2) / 127.5 - 1
        )
        embeddings = vision(pixel_values=pixels).pooler_output[None, :, : backbone.config.hidden_size]
        for _ in range(3):
            backbone(inputs_embeds=embeddings.repeat(1, 6, 1))
        return ""

    return describe


@torch.no_grad()
def main(name: str, video: Path, data: Path, clips: int = 10, stills: int = 60) -> None:
    start_time = time.perf_counter()
    describe: DescribeFunction
    if name == "eager":
        narrator = load_eager_narrator()
        describe = lambda frames: narrator.describe(frames).text  # noqa: E731
    else:
        describe = {"captioner": load_captioner, "paper": load_paper_models}[name]()
    clip_frames = [read_frames(video, 2, second, second + 1) for second in range(clips)]
    describe(clip_frames[0])
    startup_seconds, start_cpu_time = time.perf_counter() - start_time, time.process_time()
    _, durations_ms = measure_milliseconds(describe, clip_frames)
    metrics = {
        "p50_ms": np.median(durations_ms),
        "p99_ms": np.percentile(durations_ms, 99),
        "start_seconds": startup_seconds,
    }
    metrics["cpu_seconds_per_clip"] = (time.process_time() - start_cpu_time) / clips
    if stills:
        labels = read_labels(data / "everyday" / "labels.csv")
        labels = labels[:: max(1, len(labels) // stills)][:stills]
        predictions = [describe(label.read_frames()) for label in labels]
        metrics["agreement"] = float(
            compute_agreement(predictions, [label.answers["current"] for label in labels]).mean()
        )
    report_result(name, **metrics)


if __name__ == "__main__":
    typer.run(main)
