"""Hedged prediction: the confidence in each level of the narration hierarchy, for one clip of a stream.

A statement's probability is the total of the narrations that imply it, so it grows as the statement gets more general.
"""

from collections.abc import Mapping

import numpy as np

from agent.model.confidence import logit_to_confidence, penalize_probability
from agent.model.head import HeadOutput
from agent.model.retrieval import Posterior, select_narration_index, sum_equivalent_probability
from agent.model.types import Prediction
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.vocabulary.hierarchy import generalize_narration, get_opening_sign

_MIN_ENTRY_PROBABILITY = 2e-4
_ACTIVITY_WINDOW_CLIPS = 10
_MIN_ACTIVITY_PROBABILITY = 0.1


class ActivityAverager:
    """The moving average of each activity's probability since the last scene change."""

    def __init__(self) -> None:
        self._averages: dict[str, float] = {}
        self._clip_count = 0

    def update(self, vocabulary: VocabularyMatrix, posterior: Posterior, *, restart: bool) -> dict[str, float]:
        """Return the averages by the activity's narration, without those that this clip contradicts."""
        masses = np.bincount(vocabulary.get_activity_indices(posterior.entries[1]), posterior.entry_probabilities)
        current = dict(zip(vocabulary.activity_texts, masses.tolist(), strict=False))
        self._clip_count = 1 if restart else min(self._clip_count + 1, _ACTIVITY_WINDOW_CLIPS)
        for text in vocabulary.activity_texts:
            average = self._averages.get(text, 0.0)
            self._averages[text] = average + (current.get(text, 0.0) - average) / self._clip_count
        return {
            text: self._averages[text]
            for text, mass in current.items()
            if text and mass > _MIN_ACTIVITY_PROBABILITY and vocabulary.hierarchy.is_publishable(text)
        }


class StatementScorer:
    def __init__(
        self, output: HeadOutput, posterior: Posterior, activities: Mapping[str, float], opening_motion: float
    ) -> None:
        """`activities` is from `ActivityAverager`. `opening_motion` is the recent change along the opening axis."""
        self._output, self.posterior = output, posterior
        self._activities = activities
        self._opening_motion = opening_motion
        vocabulary = self._vocabulary = output.vocabulary
        self._parameters = vocabulary.calibration.statement
        self._is_in_domain = output.in_domain_weight > 0.5
        count = np.count_nonzero(posterior.entry_probabilities >= _MIN_ENTRY_PROBABILITY)
        rows, scenes = (array[:count].tolist() for array in posterior.entries)
        self._entry_statements = list(map(self._get_statements, rows, scenes, strict=True))
        self._confidences: dict[str, float] = {}

        self.row = select_narration_index(vocabulary, posterior)
        """The most representative narration."""
        self._scene = posterior.get_scene_index(self.row)
        statements = self._get_statements(self.row, self._scene)
        self.activity = max(activities, key=activities.__getitem__, default="")
        """The narration of the most probable activity, or empty."""
        self.chain = list(filter(None, dict.fromkeys([self._find_opening(statements), *statements, self.activity])))
        """What `row` implies, from the finest statement to the activity."""

    def select_statement(self, min_confidence: float) -> Prediction | None:
        """Return the finest statement with at least `min_confidence`."""
        predictions = map(self.build_prediction, self.chain)
        return next((prediction for prediction in predictions if prediction.confidence >= min_confidence), None)

    def build_best_guess(self) -> Prediction:
        """Return the finest statement that needs no evidence of motion, whatever its confidence."""
        statements = self._get_statements(self.row, self._scene)
        return self.build_prediction(statements[0] if statements else self._vocabulary.texts[self.row])

    def build_prediction(self, text: str) -> Prediction:
        confidence = self.estimate_confidence(text)
        scene = self._vocabulary.get_scene_name(self._find_activity_scene() if text == self.activity else self._scene)
        return Prediction(text, confidence, self._output.is_confident(confidence), scene)

    def estimate_confidence(self, text: str) -> float:
        """Return the probability that `text` is true of this clip."""
        if text not in self._confidences:
            self._confidences[text] = self._compute_confidence(text)
        return self._confidences[text]

    def _get_statements(self, row: int, scene: int) -> tuple[str, ...]:
        """On video like its training data, a fine-tuned bundle has learned the directions of its labels."""
        statements = self._vocabulary.get_statements(row, scene)
        return (self._vocabulary.texts[row], *statements) if self._is_in_domain else statements

    def _sum_probability(self, text: str) -> float:
        """Return the probability of the entries that imply `text`."""
        indices = [index for index, statements in enumerate(self._entry_statements) if text in statements]
        return float(self.posterior.entry_probabilities[indices].sum())

    def _compute_confidence(self, text: str) -> float:
        if not self._vocabulary.hierarchy.is_publishable(text):
            return 0.0
        probability = self._sum_probability(text)
        if self._vocabulary.hierarchy.is_guess(text) and not self._is_in_domain:
            return penalize_probability(self._estimate_opening_probability(text), self._output.coverage_penalty)
        if (row := self._vocabulary.row_by_text.get(text)) is not None:
            similar_probability = sum_equivalent_probability(self._vocabulary, self.posterior, row)
            weight = self._parameters.paraphrase_weight * (1 - self._output.in_domain_weight)
            probability += weight * max(similar_probability - probability, 0)
        if self._vocabulary.hierarchy.is_detail(text):
            probability *= self._parameters.detail_weight
        return penalize_probability(max(probability, self._activities.get(text, 0.0)), self._output.coverage_penalty)

    def _find_opening(self, statements: tuple[str, ...]) -> str:
        """Return "open X" or "close X", as the motion suggests, if the clip is about using or opening an X."""
        if self._is_in_domain or abs(self._opening_motion) <= self._parameters.min_opening_motion:
            return ""
        hierarchy = self._vocabulary.hierarchy
        verb = "open" if self._opening_motion > 0 else "close"
        is_opening = get_opening_sign(self._vocabulary.texts[self.row]) != 0
        for statement in statements:
            neutral_verb, _, name = statement.partition(" ")
            text = f"{verb} {name}"
            if (is_opening or neutral_verb == "use") and hierarchy.is_guess(text) and hierarchy.is_publishable(text):
                return text
        return ""

    def _estimate_opening_probability(self, text: str) -> float:
        if not (sign := get_opening_sign(text)):
            return 0.0
        margin = sign * self._opening_motion - self._parameters.min_opening_motion
        neutral_probability = self._sum_probability(next(generalize_narration(text), ""))
        return neutral_probability * logit_to_confidence(self._parameters.opening_logit_scale * margin)

    def _find_activity_scene(self) -> int:
        """Return the scene of the most probable entry of `activity`."""
        scenes = self.posterior.entries[1]
        index = self._vocabulary.activity_texts.index(self.activity)
        return int(scenes[np.argmax(self._vocabulary.get_activity_indices(scenes) == index)])
