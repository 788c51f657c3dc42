"""Hysteresis on a stream's narration, so that it changes only when the action does."""

from collections import deque

from agent.model.head import HISTORY_LENGTH
from agent.model.statements import StatementScorer
from agent.model.types import Prediction
from agent.utils.arrays import FloatArray

_BLANK_CLIPS_TO_END = 2
_EXIT_THRESHOLD_RATIO = 0.7


class NarrationSmoother:
    """A narration opens at `min_confidence`, and stays open down to a lower threshold.

    Another statement replaces it at once, unless that one is only more general.
    """

    def __init__(self, min_confidence: float) -> None:
        self.smoothed: Prediction | None = None
        """The open narration."""
        self.history: deque[FloatArray] = deque(maxlen=HISTORY_LENGTH)
        """The expected sentence embeddings at which the latest narrations opened."""
        self._min_confidence = min_confidence
        self._generalizations: list[str] = []
        self._blank_clip_count = 0

    def select_narration(self, scorer: StatementScorer) -> Prediction | None:
        """Return the narration that should be open after the clip of `scorer`, and change nothing."""
        candidate, smoothed = scorer.select_statement(self._min_confidence), self.smoothed
        if smoothed is None or (candidate and candidate.text not in (*self._generalizations, scorer.activity)):
            return candidate
        is_same = candidate is not None and candidate.text == smoothed.text
        is_held = scorer.estimate_confidence(smoothed.text) > _EXIT_THRESHOLD_RATIO * self._min_confidence
        return smoothed if is_same or is_held else candidate

    def update(self, scorer: StatementScorer) -> None:
        self._blank_clip_count = 0
        narration = self.select_narration(scorer)
        if narration and narration is not self.smoothed:
            self._generalizations = scorer.chain[scorer.chain.index(narration.text) :]
            self.history.append(scorer.posterior.expected_embedding)
        self.smoothed = narration

    def update_blank(self) -> None:
        """Account for a clip that shows nothing."""
        self._blank_clip_count += 1
        if self._blank_clip_count >= _BLANK_CLIPS_TO_END:
            self.close()

    def close(self) -> None:
        self.smoothed = None
