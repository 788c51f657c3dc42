"""Evaluating a narrator on labelled stills and clips."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from agent.model.narrator import Narrator
from agent.model.types import Query
from agent.utils.progress import track_progress
from exporters.evaluation.ablations import TOP_K, build_ablations, rank_narrations
from exporters.evaluation.agreement import Metrics, compute_agreement, compute_recall
from exporters.evaluation.labels import Label


def evaluate_labels(narrator: Narrator, labels: Sequence[Label], query: Query, *, ablate: bool) -> Iterator[Metrics]:
    """Yield the metrics of the full model, then, with `ablate`, of each ablation. Each label is encoded once."""
    start_time = time.perf_counter()
    encodings = [narrator.encode_frames(label.read_frames(), query) for label in track_progress(labels, "Encoding")]
    predictions = [narrator.predict(encoded, query) for encoded in encodings]
    elapsed_seconds = time.perf_counter() - start_time
    embeddings = [encoded.image_embedding for encoded in encodings]
    references = [label.answers[query] for label in labels]
    scores = compute_agreement([prediction.text for prediction in predictions], references)
    is_confident = np.array([prediction.confident for prediction in predictions])
    # Teaching, motion and reranking can override retrieval, so the prediction is first in each ranking.
    rankings = [
        list(dict.fromkeys([prediction.text, *rank_narrations(narrator, query, embedding)]))[:TOP_K]
        for prediction, embedding in zip(predictions, embeddings, strict=True)
    ]
    yield _score_rankings("all parts", rankings, references) | {
        "files": len(labels),
        "standard_error": round(float(scores.std()) / len(labels) ** 0.5, 1),
        "confident_share": round(float(is_confident.mean()), 2),
        "confident_agreement": round(float(scores[is_confident].mean()), 1) if is_confident.any() else None,
        "ms_per_file": round(1000 * elapsed_seconds / len(labels), 1),
    }
    if ablate:
        for variant, ranker in build_ablations(narrator, query).items():
            yield _score_rankings(variant, [ranker(embedding) for embedding in embeddings], references)


def _score_rankings(variant: str, rankings: Sequence[list[str]], references: Sequence[str]) -> Metrics:
    return {
        "variant": variant,
        "agreement": round(float(compute_agreement([ranking[0] for ranking in rankings], references).mean()), 1),
        "r_at_1": compute_recall([ranking[:1] for ranking in rankings], references),
        "r_at_5": compute_recall(rankings, references),
    }
