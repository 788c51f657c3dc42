"""The paper's comparison of narration methods, on the test rows of a table of labels.

    narrator train LABELS.csv --out BUNDLE
    python -m benchmarks.comparison LABELS.csv BUNDLE

Each method decodes one still at a time on one thread, from the same cached image embeddings. Times are CPU time.
"""

import json
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Annotated

import numpy as np
import psutil
import torch
import typer
from torch import Tensor

from agent.config.loader import load_settings
from agent.config.settings import Settings
from agent.model.head import HISTORY_LENGTH
from agent.model.image_encoder import HAND_VIEW
from agent.model.narrator import Narrator
from agent.model.text_encoder import TextEncoder
from agent.upgrade.upgrader import VocabularyUpgrader
from agent.upgrade.worker_client import WorkerClient
from agent.utils.arrays import FloatArray
from benchmarks.baselines import GenerativeCaptioner, LinearAdapter
from exporters.evaluation.agreement import compute_agreement
from exporters.evaluation.labels import read_labels
from exporters.finetune.dataset import Example, encode_examples
from exporters.head.model import Head

_TIMED_EXAMPLE_COUNT = 50

Metrics = dict[str, object]


class Comparison:
    def __init__(self, label_path: Path, settings: Settings) -> None:
        self.settings = settings
        self.narrator = narrator = Narrator.load(settings)
        examples = encode_examples(read_labels(label_path), narrator, settings)
        self.training_set = [example for example in examples if example.label.split != "test"]
        self.test_set = [example for example in examples if example.label.split == "test"]
        self.texts = narrator.vocabulary.texts
        encoder = TextEncoder(narrator.bundle, 1)
        encoder.encode_narrations(self.texts[:1])
        start_cpu_time = time.process_time()
        self.text_embeddings = torch.from_numpy(
            encoder.encode_narrations(self.texts)[:, : narrator.vocabulary.visual_dim]
        )
        self.encoding_seconds = round(time.process_time() - start_cpu_time, 1)

    def evaluate_zero_shot(self) -> Metrics:
        return self._evaluate_nearest_neighbor("zero-shot retrieval", lambda embeddings: embeddings)

    def evaluate_adapter(self, steps: int) -> Metrics:
        adapter = LinearAdapter(self.text_embeddings.shape[1])
        labels = torch.tensor([self.texts.index(text) for text in _get_references(self.training_set)])
        adapter.fit(self._stack_hand_embeddings(self.training_set), self.text_embeddings, labels, steps)
        return self._evaluate_nearest_neighbor("trained adapter", adapter)

    def evaluate_generative(self, steps: int) -> Metrics:
        captioner = GenerativeCaptioner(
            self.narrator.bundle.manifest.backbone, self._stack_hand_embeddings(self.training_set)
        )
        captioner.fit(self._stack_hand_embeddings(self.training_set), _get_references(self.training_set), steps)
        predictions = [
            text
            for chunk in self._stack_hand_embeddings(self.test_set).split(128)
            for text in captioner.generate(chunk)
        ]
        return self._build_metrics(
            "generative",
            predictions,
            lambda embedding: captioner.generate(torch.from_numpy(embedding[None, HAND_VIEW])),
        )

    def evaluate_retrieval(self, method: str = "generative retrieval") -> Metrics:
        def narrate(embedding: FloatArray) -> str:
            return self.narrator.head.run_head(self.narrator.vocabulary, embedding).predict("current").text

        metrics = self._build_metrics(method, [narrate(example.embedding) for example in self.test_set], narrate)
        return metrics | {"narrations": len(self.narrator.vocabulary.texts), "encoding_s": self.encoding_seconds}

    def evaluate_retrieval_in_pytorch(self) -> Metrics:
        """Time one head pass in the generative baseline's runtime, to separate the method's gain from ONNX's."""
        manifest = self.narrator.bundle.manifest
        head = Head(manifest.backbone, manifest.sentence_dim).eval()
        head.backbone = head.backbone.merge_and_unload()
        context = torch.randn(1, HISTORY_LENGTH + 1, manifest.sentence_dim)
        times = self._measure_decoding(lambda embedding: head(torch.from_numpy(embedding[None]), context))
        return {"method": "generative retrieval's pass in PyTorch fp32", **times}

    def evaluate_after_upgrades(self, max_upgrades: int) -> Metrics:
        """Upgrade on the first out-of-vocabulary test stills, then evaluate on the whole test set."""
        narrator, loader = self.narrator, self.narrator.vocabulary_loader
        with closing(WorkerClient(self.settings, narrator.bundle)) as worker:
            upgrader = VocabularyUpgrader(self.settings, narrator.bundle, loader.base_entries, worker)
            novel_examples = [
                example
                for example in self.test_set
                if upgrader.detect_novelty(narrator.vocabulary, example.embedding, example.label.read_frames())
            ]

            def run_upgrade(example: Example) -> object:
                result = upgrader.upgrade_from_frames(
                    narrator.vocabulary, example.embedding, example.label.read_frames()
                )
                if result and result.added:
                    narrator.vocabulary = loader.load()
                return result

            start_cpu_time, start_wall_time = time.process_time(), time.perf_counter()
            upgrades = list(islice(filter(None, map(run_upgrade, novel_examples)), max_upgrades))
            worker_seconds = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
            timings = {
                "upgrading_s": round(time.process_time() - start_cpu_time + worker_seconds, 1),
                "upgrading_wall_s": round(time.perf_counter() - start_wall_time, 1),
            }
        return self.evaluate_retrieval("after an upgrade") | {
            "lacking": len(novel_examples),
            "upgrades": len(upgrades),
            **timings,
        }

    def _evaluate_nearest_neighbor(self, method: str, transform: Callable[[Tensor], Tensor]) -> Metrics:
        def narrate(embedding: FloatArray) -> str:
            return self.texts[int((self.text_embeddings @ transform(torch.from_numpy(embedding[HAND_VIEW]))).argmax())]

        metrics = self._build_metrics(method, [narrate(example.embedding) for example in self.test_set], narrate)
        return metrics | {"narrations": len(self.texts), "encoding_s": self.encoding_seconds}

    def _build_metrics(
        self, method: str, predictions: Sequence[str], narrate: Callable[[FloatArray], object]
    ) -> Metrics:
        references = _get_references(self.test_set)
        return {
            "method": method,
            "stills": len(references),
            "r_at_1": round(100 * sum(map(str.__eq__, predictions, references, strict=True)) / len(references), 1),
            "agreement": round(float(compute_agreement(predictions, references).mean()), 1),
            **self._measure_decoding(narrate),
        }

    @torch.no_grad()
    def _measure_decoding(self, narrate: Callable[[FloatArray], object]) -> Metrics:
        embeddings = [example.embedding for example in self.test_set[:_TIMED_EXAMPLE_COUNT]]
        narrate(embeddings[0])
        start_cpu_time, start_wall_time = time.process_time(), time.perf_counter()
        for embedding in embeddings:
            narrate(embedding)
        return {
            "decoding_ms": round(1000 * (time.process_time() - start_cpu_time) / len(embeddings), 2),
            "decoding_wall_ms": round(1000 * (time.perf_counter() - start_wall_time) / len(embeddings), 2),
        }

    @staticmethod
    def _stack_hand_embeddings(examples: Sequence[Example]) -> Tensor:
        return torch.from_numpy(np.stack([example.embedding[HAND_VIEW] for example in examples]))


def _get_references(examples: Sequence[Example]) -> list[str]:
    return [example.label.answers["current"] for example in examples]


def run_comparison(label_path: Path, settings: Settings, steps: int, upgrades: int) -> Iterator[Metrics]:
    comparison = Comparison(label_path, settings)
    yield comparison.evaluate_zero_shot()
    yield comparison.evaluate_adapter(2 * steps)
    yield comparison.evaluate_generative(steps)
    yield comparison.evaluate_retrieval()
    yield comparison.evaluate_retrieval_in_pytorch()
    if upgrades:
        yield comparison.evaluate_after_upgrades(upgrades)


def main(
    label_path: Path,
    bundle: Path,
    steps: Annotated[int, typer.Option(help="For the generative baseline. The adapter gets twice as many.")] = 250,
    upgrades: Annotated[int, typer.Option(help="The maximum number of upgrades.")] = 6,
) -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as state_dir:
        settings = load_settings(state_dir=state_dir, model={"bundle": bundle, "device": "cpu", "threads": 1})
        for metrics in run_comparison(label_path, settings, steps, upgrades):
            print(json.dumps(metrics), flush=True)


if __name__ == "__main__":
    typer.run(main)
