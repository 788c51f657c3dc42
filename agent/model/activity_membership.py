"""The degree, from 0 to 1, to which each narration of a vocabulary belongs to each activity."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray, IndexArray
from agent.vocabulary.activities import get_activity, is_neutral, load_builtin_activities
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.entries import Entry

# Membership in a user-defined activity rises from 0 to 1 between these sentence cosines to its nearest phrase.
_PHRASE_COSINE_RANGE = (0.4, 0.7)
# A narration that is less similar than this to every default narration has no built-in activity.
_MIN_NEIGHBOR_COSINE = 0.5
_NEIGHBOR_COUNT = 5
_NEIGHBOR_LOGIT_SCALE = 20


@dataclass(frozen=True, slots=True)
class PhraseSet:
    """A user-defined activity's phrases. Embeddings have the shape `(N, visual_dim + sentence_dim)`."""

    match_texts: frozenset[str]
    match_embeddings: FloatArray
    exclude_embeddings: FloatArray


def compute_builtin_membership(entries: Iterable[Entry]) -> FloatArray:
    """Return the share of one narration's weight that `entries` give to each built-in activity, in their order."""
    ids = list(load_builtin_activities())
    weights, total_weight = np.zeros(len(ids), np.float32), 0.0
    for text, scene, weight in entries:
        total_weight += weight
        if activity := get_activity(text, scene):
            weights[ids.index(activity.id)] += weight
    return weights / np.float32(total_weight)


class NeighborClassifier:
    """Maps a narration to the built-in activities of its k nearest neighbours in the default vocabulary."""

    def __init__(self, load_sentence_embeddings: Callable[[Sequence[str]], FloatArray]) -> None:
        self._load_sentence_embeddings = load_sentence_embeddings

    def classify(self, sentence_embeddings: FloatArray) -> FloatArray:
        """Map `(N, sentence_dim)` to `(N, activity_count)`."""
        embeddings, memberships = self._references
        cosines = sentence_embeddings @ embeddings.T
        neighbors = np.argpartition(-cosines, _NEIGHBOR_COUNT, axis=1)[:, :_NEIGHBOR_COUNT]
        cosines = np.take_along_axis(cosines, neighbors, axis=1)
        weights = np.exp(_NEIGHBOR_LOGIT_SCALE * cosines)
        weights *= (cosines >= _MIN_NEIGHBOR_COSINE) / weights.sum(axis=1, keepdims=True)
        return np.asarray(np.einsum("nk,nka->na", weights, memberships[neighbors]), np.float32)

    @cached_property
    def _references(self) -> tuple[FloatArray, FloatArray]:
        """Loaded on first use, which never comes with the default vocabulary alone."""
        entries_by_text: dict[str, list[Entry]] = {}
        for entry in load_default_entries():
            entries_by_text.setdefault(entry.text, []).append(entry)
        memberships = np.stack([compute_builtin_membership(entries) for entries in entries_by_text.values()])
        return self._load_sentence_embeddings(list(entries_by_text)), memberships


class MembershipTable:
    """One vocabulary's memberships. A row is computed when it is first read, as most of a large one never are."""

    def __init__(
        self, vocabulary: VocabularyMatrix, phrase_sets: Sequence[PhraseSet], classifier: NeighborClassifier
    ) -> None:
        self.vocabulary = vocabulary
        self._phrase_sets = phrase_sets
        self._classifier = classifier
        self._builtin_count = len(load_builtin_activities())
        self._table = np.zeros((len(vocabulary.texts), self._builtin_count + 2 * len(phrase_sets)), np.float32)
        self._is_computed = np.zeros(len(vocabulary.texts), bool)

    def sum_mass(self, rows: IndexArray, probabilities: FloatArray) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Return the mass of each built-in activity, and of each phrase set's similar and identical narrations."""
        if len(new_rows := rows[~self._is_computed[rows]]):
            self._table[new_rows] = np.column_stack([self._compute_builtin(new_rows), *self._compute_custom(new_rows)])
            self._is_computed[new_rows] = True
        mass = np.einsum("n,na->a", probabilities, self._table[rows])
        return mass[: self._builtin_count], mass[self._builtin_count :: 2], mass[self._builtin_count + 1 :: 2]

    def _compute_builtin(self, rows: IndexArray) -> FloatArray:
        vocabulary = self.vocabulary
        texts = [vocabulary.texts[row] for row in rows]
        entries: list[list[Entry]] = [[] for _ in rows]
        for index, scene, prior in zip(*vocabulary.get_memberships(rows), strict=True):
            scene_name = vocabulary.scenes[scene] if scene < len(vocabulary.scenes) else ""
            entries[index].append(Entry(texts[index], scene_name, prior))
        memberships = np.stack([compute_builtin_membership(row_entries) for row_entries in entries])
        is_unknown = ~memberships.any(axis=1) & np.array([not is_neutral(text) for text in texts])
        if is_unknown.any():
            memberships[is_unknown] = self._classifier.classify(vocabulary.get_sentence_embeddings(rows[is_unknown]))
        return memberships

    def _compute_custom(self, rows: IndexArray) -> list[ArrayLike]:
        """Return two columns for each phrase set: the membership by similarity, and by identical text."""
        vocabulary = self.vocabulary
        embeddings = vocabulary.get_sentence_embeddings(rows)

        def compute_max_cosines(phrases: FloatArray) -> FloatArray:
            cosines = np.vecdot(embeddings[:, None], phrases[:, vocabulary.visual_dim :])
            return np.asarray(cosines.max(axis=1, initial=-1), np.float32)

        columns: list[ArrayLike] = []
        for phrases in self._phrase_sets:
            cosines = compute_max_cosines(phrases.match_embeddings)
            is_excluded = compute_max_cosines(phrases.exclude_embeddings) > cosines
            columns.append(np.where(is_excluded, 0, np.interp(cosines, _PHRASE_COSINE_RANGE, (0, 1))))
            columns.append([vocabulary.texts[row] in phrases.match_texts for row in rows])
        return columns
