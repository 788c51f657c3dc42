"""Hierarchical retrieval (scene, prefix, postfix) with minimum Bayes risk (MBR) decoding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray, IndexArray, softmax

CANDIDATE_COUNT = 384
# MBR decoding chooses among this many of the most probable narrations, so its result is itself plausible.
_MBR_CANDIDATE_COUNT = 48
# A postfix is appended only if it holds more than this fraction of its prefix's probability.
_MIN_POSTFIX_FRACTION = 0.5
_MIN_RELATIVE_LOGIT = -500  # Keeps exp() above zero in float64.

type EntryProbabilities = NDArray[np.float64]


@dataclass(frozen=True, slots=True)
class Posterior:
    """A distribution over the best `CANDIDATE_COUNT` rows, most probable first."""

    rows: IndexArray
    probabilities: FloatArray
    sentence_embeddings: FloatArray
    """Of `rows`."""
    expected_embedding: FloatArray
    """The expected sentence embedding, of shape `(sentence_dim,)`."""
    scene: int
    scene_probability: float
    entries: tuple[IndexArray, IndexArray]
    """The row and the scene index of every candidate entry, most probable first."""
    entry_probabilities: EntryProbabilities

    def get_scene_index(self, row: int) -> int:
        """Return the most probable of the scenes that contain `row`."""
        entry_rows, entry_scenes = self.entries
        scenes = entry_scenes[entry_rows == row]
        return int(scenes[0]) if len(scenes) else self.scene


class Candidates:
    """The best rows of one search, and their entries: one for each scene that lists the row."""

    def __init__(self, vocabulary: VocabularyMatrix, rows: IndexArray, logits: FloatArray) -> None:
        self.vocabulary = vocabulary
        self.rows = rows
        self.logits = logits
        """Of each row, without its prior."""
        self.row_indices, self.entry_scenes, self._entry_priors = vocabulary.get_memberships(rows)
        self._scenes, self._scene_indices = np.unique(self.entry_scenes, return_inverse=True)

    @classmethod
    def search_batch(cls, vocabulary: VocabularyMatrix, vectors: Sequence[FloatArray]) -> list[Candidates]:
        """`vectors` are scaled to logits, and have the length `visual_dim` or `visual_dim + sentence_dim`."""
        return [cls(vocabulary, *hits) for hits in vocabulary.index.search_batch(np.stack(vectors), CANDIDATE_COUNT)]

    def score_scenes(self, scene_vector: FloatArray | None) -> FloatArray | None:
        """Return the logits of the candidates' scenes from their centroids and priors alone."""
        if scene_vector is None:
            return None
        centroids = self.vocabulary.get_scene_vectors(self._scenes)[:, : len(scene_vector)]
        return np.asarray(np.vecdot(centroids, scene_vector) + np.log(self.vocabulary.scene_prior[self._scenes]))

    def compute_entry_probabilities(self, logits: FloatArray, scene_logits: FloatArray | None) -> EntryProbabilities:
        """Return `softmax(logits + log_prior)` over the entries, with each scene's mass reweighted by `scene_logits`.

        Scenes exclude no narration, so a wrong scene cannot hide the right one.
        """
        likelihoods = np.exp(np.maximum(logits - logits.max(), _MIN_RELATIVE_LOGIT), dtype=np.float64)
        joint = self._entry_priors * likelihoods[self.row_indices]
        scene_mass = np.bincount(self._scene_indices, joint)
        pooled_logits = np.log(scene_mass)
        if scene_logits is not None:
            weight = self.vocabulary.calibration.retrieval.scene_weight
            pooled_logits = (pooled_logits + weight * scene_logits) / (1 + weight)
        return joint * (softmax(pooled_logits) / scene_mass)[self._scene_indices]

    def build_posterior(self, entry_probabilities: EntryProbabilities) -> Posterior:
        return _marginalize(self.vocabulary, self.rows, self.row_indices, self.entry_scenes, entry_probabilities)


def compute_posterior(vocabulary: VocabularyMatrix, vector: FloatArray, scene_vector: FloatArray | None) -> Posterior:
    """Return the distribution over the vocabulary for a retrieval vector, and optionally one for the scene."""
    return compute_posteriors(vocabulary, [(vector, scene_vector)])[0]


def compute_posteriors(
    vocabulary: VocabularyMatrix, vector_pairs: Sequence[tuple[FloatArray, FloatArray | None]]
) -> list[Posterior]:
    """Apply `compute_posterior` to each pair of a retrieval vector and a scene vector, with one batched search."""
    batch = Candidates.search_batch(vocabulary, [vector for vector, _ in vector_pairs])
    return [
        candidates.build_posterior(
            candidates.compute_entry_probabilities(candidates.logits, candidates.score_scenes(scene_vector))
        )
        for candidates, (_, scene_vector) in zip(batch, vector_pairs, strict=True)
    ]


def reweight_posterior(vocabulary: VocabularyMatrix, posterior: Posterior, probabilities: FloatArray) -> Posterior:
    """Return `posterior` with new, unnormalized `probabilities` for its rows. A row keeps its split among scenes."""
    ratios = probabilities / probabilities.sum() / np.maximum(posterior.probabilities, np.finfo(np.float32).tiny)
    entry_rows, entry_scenes = posterior.entries
    sorter = np.argsort(posterior.rows)
    row_indices = sorter[np.searchsorted(posterior.rows, entry_rows, sorter=sorter)]
    entry_probabilities = posterior.entry_probabilities * ratios[row_indices]
    return _marginalize(vocabulary, posterior.rows, row_indices, entry_scenes, entry_probabilities)


def _marginalize(
    vocabulary: VocabularyMatrix,
    rows: IndexArray,
    row_indices: IndexArray,
    entry_scenes: IndexArray,
    entry_probabilities: EntryProbabilities,
) -> Posterior:
    """Sum the entries' probabilities by row and by scene. `row_indices` gives each entry's index in `rows`."""
    probabilities = np.bincount(row_indices, entry_probabilities).astype(np.float32)
    scenes, scene_indices = np.unique(entry_scenes, return_inverse=True)
    scene_probabilities = np.bincount(scene_indices, entry_probabilities)
    row_order, entry_order = np.argsort(-probabilities, kind="stable"), np.argsort(-entry_probabilities)
    sentence_embeddings = vocabulary.get_sentence_embeddings(rows[row_order])
    return Posterior(
        rows=rows[row_order],
        probabilities=probabilities[row_order],
        sentence_embeddings=sentence_embeddings,
        expected_embedding=np.einsum("n,nd->d", probabilities[row_order], sentence_embeddings),
        scene=int(scenes[scene_probabilities.argmax()]),
        scene_probability=float(scene_probabilities.max()),
        entries=(rows[row_indices[entry_order]], entry_scenes[entry_order]),
        entry_probabilities=entry_probabilities[entry_order],
    )


def compute_mbr_scores(
    vocabulary: VocabularyMatrix, sentence_embeddings: FloatArray, expected_embedding: FloatArray
) -> FloatArray:
    """Return each sentence's expected cosine to the true narration, less a penalty for its cosine under the prior.

    `sentence_embeddings` has shape `(..., sentence_dim)`, and the result `(...)`.
    """
    penalty = vocabulary.calibration.retrieval.prior_penalty * vocabulary.prior_mean_embedding
    return np.asarray(np.vecdot(sentence_embeddings, expected_embedding - penalty), np.float32)


def sum_equivalent_probability(vocabulary: VocabularyMatrix, posterior: Posterior, row: int) -> float:
    """Return the probability of the narrations whose sentence embedding is close to that of `row`."""
    cosines = np.vecdot(posterior.sentence_embeddings, vocabulary.get_sentence_embeddings(np.array([row])))
    return float(posterior.probabilities[cosines >= vocabulary.calibration.retrieval.equivalent_sentence_cosine].sum())


def select_narration_index(vocabulary: VocabularyMatrix, posterior: Posterior) -> int:
    """Return the row of the prefix with the best MBR score, or of its dominant postfix.

    With equal probability on "cut onion" and "cut carrot", that is "cut vegetables".
    """
    prefix_rows = vocabulary.prefix_rows[posterior.rows]
    candidates = np.unique(prefix_rows[:_MBR_CANDIDATE_COUNT])
    scores = compute_mbr_scores(
        vocabulary, vocabulary.get_sentence_embeddings(candidates), posterior.expected_embedding
    )
    best_prefix = candidates[scores.argmax()]
    completions = np.flatnonzero(prefix_rows == best_prefix)
    probabilities = posterior.probabilities[completions]
    if probabilities[0] > _MIN_POSTFIX_FRACTION * probabilities.sum():
        return int(posterior.rows[completions[0]])
    return int(best_prefix)
