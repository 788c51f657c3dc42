"""Ablations: retrieval with one component removed at a time."""

from collections.abc import Callable
from functools import partial

import numpy as np

from agent.model.head import QUERIES, compute_zero_shot_posterior
from agent.model.image_encoder import GLOBAL_VIEW
from agent.model.narrator import Narrator
from agent.model.retrieval import Posterior, compute_posterior, select_narration_index
from agent.model.types import Query
from agent.model.vocabulary_loader import build_vocabulary_matrix
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray
from agent.vocabulary.entries import Entry

TOP_K = 5
type Ranker = Callable[[FloatArray], list[str]]


def rank_narrations(narrator: Narrator, query: Query, embedding: FloatArray) -> list[str]:
    """Return the `TOP_K` answers to `query` for an image `embedding` of shape (2, visual_dim), best first."""
    posterior = narrator.head.run_head(narrator.vocabulary, embedding).compute_posterior(query)
    return _decode_top_k(narrator.vocabulary, posterior, query)


def build_ablations(narrator: Narrator, query: Query) -> dict[str, Ranker]:
    """Return variants of `rank_narrations`, keyed by the name that `narrator eval` prints."""
    vocabulary, head = narrator.vocabulary, narrator.head
    rows, scenes, _ = vocabulary.get_memberships(np.arange(len(vocabulary.texts)))
    weights = 1 / np.bincount(rows)
    uniform_entries = [
        Entry(vocabulary.texts[row], vocabulary.scenes[scene] if scene < len(vocabulary.scenes) else "", weights[row])
        for row, scene in zip(rows, scenes, strict=True)
    ]
    uniform_vocabulary = build_vocabulary_matrix(uniform_entries, narrator.bundle, narrator.vocabulary_loader.cache_dir)

    def rank_without_prior(embedding: FloatArray) -> list[str]:
        posterior = head.run_head(uniform_vocabulary, embedding).compute_posterior(query)
        return _decode_top_k(uniform_vocabulary, posterior, query)

    def rank_without_head(embedding: FloatArray) -> list[str]:
        posterior = compute_zero_shot_posterior(vocabulary, head.center_embedding(embedding))
        return _decode_top_k(vocabulary, posterior, query)

    def rank_without_hierarchy(embedding: FloatArray) -> list[str]:
        vector = head.run_head(vocabulary, embedding).vectors[QUERIES.index("current" if query == "scene" else query)]
        return _decode_top_k(vocabulary, compute_posterior(vocabulary, vector, None), query)

    def rank_without_mbr(embedding: FloatArray) -> list[str]:
        posterior = head.run_head(vocabulary, embedding).compute_posterior(query)
        return [vocabulary.texts[row] for row in posterior.rows[:TOP_K]]

    rankers: dict[str, Ranker] = {
        "without the prior": rank_without_prior,
        "without the head": rank_without_head,
        "without the hierarchy": rank_without_hierarchy,
        "without the near view": lambda embedding: rank_narrations(narrator, query, embedding[[GLOBAL_VIEW] * 2]),
    }
    if query != "scene":
        rankers["without the consensus"] = rank_without_mbr
    if query in ("next", "previous"):
        rankers["repeating the current narration"] = partial(rank_narrations, narrator, "current")
        rankers["its runner-up"] = lambda embedding: rank_narrations(narrator, "current", embedding)[1:] or [""]
        rankers["the opposite query"] = partial(rank_narrations, narrator, "previous" if query == "next" else "next")
    return rankers


def _decode_top_k(vocabulary: VocabularyMatrix, posterior: Posterior, query: Query) -> list[str]:
    if query == "scene":
        ranking = [vocabulary.get_scene_name(scene) for scene in (posterior.scene, *posterior.entries[1][:64])]
    else:
        selected_row = select_narration_index(vocabulary, posterior)
        ranking = [vocabulary.texts[row] for row in (selected_row, *posterior.rows[:TOP_K])]
    return list(dict.fromkeys(ranking))[:TOP_K]
