"""Temporal context: running statistics of one stream's image embeddings, and the posterior that they give."""

from collections import deque

import numpy as np

from agent.model.calibration import StreamCalibration
from agent.model.head import HeadOutput
from agent.model.image_encoder import GLOBAL_VIEW, HAND_VIEW
from agent.model.retrieval import Candidates, Posterior
from agent.model.types import Query
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray, IndexArray, l2_normalize

# The stream's mean is shrunk toward zero as if by this many clips, and covers about the last `_MEAN_WINDOW_CLIPS`.
_MEAN_PSEUDOCOUNT = 11
_MEAN_WINDOW_CLIPS = 300
_COSINE_SMOOTHING_FACTOR = 0.6
_MOTION_WINDOW_CLIPS = 3


class RunningMean:
    """A stream's mean embedding over minutes: what its camera, room and wearer add to every frame."""

    def __init__(self, centering_weight: float) -> None:
        self._centering_weight = centering_weight
        self._mean: FloatArray = np.zeros(1, np.float32)
        self._count = 0

    def update(self, embedding: FloatArray) -> None:
        self._count += 1
        self._mean = self._mean + (embedding - self._mean) / min(self._count + _MEAN_PSEUDOCOUNT, _MEAN_WINDOW_CLIPS)

    def center(self, embedding: FloatArray) -> FloatArray:
        """Return the unit direction of `embedding` after part of the mean is subtracted."""
        return l2_normalize(embedding - self._centering_weight * self._mean)


class EmbeddingFilter:
    """Exponential moving averages of a stream's `(2, visual_dim)` embeddings, on two time scales."""

    def __init__(self, parameters: StreamCalibration, visual_dim: int) -> None:
        self.smoothed: FloatArray = np.zeros((2, visual_dim), np.float32)
        """The average over the last few seconds of the current scene."""
        self.mean_hand_view = RunningMean(parameters.centering_weight)
        self.has_scene_changed = True
        """Whether the latest embedding restarted `smoothed`."""
        self.recent: deque[FloatArray] = deque(maxlen=_MOTION_WINDOW_CLIPS)
        """The latest embeddings of the current scene, oldest first."""
        self._parameters = parameters
        self._consecutive_cosine = 0.0

    @property
    def steadiness(self) -> float:
        """From 0 while the view changes, as when reaching for things, to 1 during a sustained action."""
        return float(np.interp(self._consecutive_cosine, self._parameters.steady_cosines, (0, 1)))

    def update(self, embedding: FloatArray, centered_hand_view: FloatArray) -> None:
        parameters = self._parameters
        cosine = np.dot(embedding[GLOBAL_VIEW], l2_normalize(self.smoothed[GLOBAL_VIEW]))
        self.has_scene_changed = bool(cosine < parameters.scene_change_cosine)
        if self.has_scene_changed:
            self.recent.clear()
            self.smoothed = embedding
            self._consecutive_cosine = sum(parameters.steady_cosines) / 2
        else:
            self.smoothed = embedding + parameters.smoothing_factor * (self.smoothed - embedding)
            if embedding is not self.recent[-1]:  # A skipped clip repeats the embedding, and shows no steadiness.
                cosine = float(np.dot(embedding[HAND_VIEW], self.recent[-1][HAND_VIEW]))
                self._consecutive_cosine = cosine + _COSINE_SMOOTHING_FACTOR * (self._consecutive_cosine - cosine)
        self.recent.append(embedding)
        self.mean_hand_view.update(centered_hand_view)

    def restart(self) -> None:
        """Make the next embedding a scene change."""
        self.smoothed = np.zeros_like(self.smoothed)


def compute_stream_log_prior(vocabulary: VocabularyMatrix, rows: IndexArray, steadiness: float) -> FloatArray:
    """Return the flattened log prior of `rows`, in which a steady view makes momentary actions less likely."""
    parameters = vocabulary.calibration.stream
    penalties = parameters.momentary_penalty * steadiness * vocabulary.is_momentary[rows]
    return np.asarray(parameters.prior_exponent * vocabulary.log_prior[rows] - penalties, np.float32)


def compute_stream_posterior(
    output: HeadOutput, candidates: Candidates, context: EmbeddingFilter, hand_view: FloatArray, query: Query
) -> Posterior:
    """Return the posterior for `query`, given the stream's `context` and its centred, smoothed `hand_view`.

    The activity is scored on the image as it is. Within an activity, narrations are scored on how the image differs
    from the stream's mean, so that an object that is always in view does not become the action. A fine-tuned head
    needs none of this on video like its training data.
    """
    vocabulary, rows = output.vocabulary, candidates.rows
    weight = 1 - output.in_domain_weight
    vector, scene_vector = output.get_vectors(query)
    steadiness = context.steadiness if query == "current" else 0.0
    prior_offsets = compute_stream_log_prior(vocabulary, rows, steadiness) - vocabulary.log_prior[rows]
    logits = candidates.logits + weight * prior_offsets

    offset = np.linalg.norm(vector[: len(hand_view)]) * (
        context.mean_hand_view.center(hand_view) - l2_normalize(hand_view)
    )
    centered_logits = logits + weight * np.vecdot(vocabulary.get_visual_embeddings(rows), offset)

    scene_logits = candidates.score_scenes(scene_vector)
    activities = vocabulary.get_activity_indices(candidates.entry_scenes)
    activity_mass = np.bincount(activities, candidates.compute_entry_probabilities(logits, scene_logits))
    probabilities = candidates.compute_entry_probabilities(centered_logits, scene_logits)
    centered_mass = np.maximum(np.bincount(activities, probabilities), np.finfo(np.float64).tiny)
    return candidates.build_posterior(probabilities / centered_mass[activities] * activity_mass[activities])
