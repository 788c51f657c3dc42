"""From one stream's image embeddings to its narration: filter, retrieve, rerank, generalize and smooth."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from agent.metrics import STAGE_SECONDS
from agent.model.calibration import Calibration
from agent.model.clip_encoder import EncodedClip
from agent.model.direction import MotionModel, estimate_motion
from agent.model.few_shot import FewShotTracker
from agent.model.head import HeadInput, HeadOutput, RetrievalHead
from agent.model.image_encoder import HAND_VIEW
from agent.model.reranker import Reranker
from agent.model.rescoring import apply_motion, rerank_posterior
from agent.model.retrieval import Candidates, Posterior
from agent.model.smoothing import NarrationSmoother
from agent.model.statements import ActivityAverager, StatementScorer
from agent.model.temporal import EmbeddingFilter, compute_stream_log_prior, compute_stream_posterior
from agent.model.types import EMPTY_PREDICTION, ClipEvidence, ClipResult, Prediction, Query
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray

_MAX_RERANKER_AGE_CLIPS = 3


class StreamDecoder:
    def __init__(
        self,
        head: RetrievalHead,
        reranker: Reranker | None,
        calibration: Calibration,
        motion_model: MotionModel,
        min_confidence: float,
    ) -> None:
        self.few_shot = FewShotTracker(calibration.few_shot)
        self._head = head
        self._motion_model = motion_model
        self._min_confidence = min_confidence
        self._filter = EmbeddingFilter(calibration.stream, len(motion_model.opening_axis))
        self._activities = ActivityAverager()
        self._smoother = NarrationSmoother(min_confidence)
        self._output: HeadOutput | None = None
        self._current = EMPTY_PREDICTION
        self._taught: Prediction | None = None
        """The open taught narration, from the first clip in which it reaches `min_confidence`."""
        self._reranker = reranker
        self._reranker_budget = reranker.create_budget() if reranker else None
        self._reranker_embedding: FloatArray | None = None
        self._reranker_age_clips = 0

    @property
    def head_input(self) -> HeadInput:
        return HeadInput(self._filter.smoothed, self._smoother.history)

    def add_embedding(self, embedding: FloatArray) -> None:
        """Account for the next clip's embedding in `head_input`. `decode_clip` must follow."""
        self._filter.update(embedding, self._head.center_embedding(embedding)[HAND_VIEW])

    def decode_clip(self, encoded: EncodedClip, output: HeadOutput, candidates: Candidates) -> ClipResult:
        """Advance the stream by one clip, given what the head has retrieved for `head_input`."""
        context, vocabulary = self._filter, output.vocabulary
        embedding = context.recent[-1]
        self._output = output
        with STAGE_SECONDS.labels("decide").time():
            posterior = self.compute_posterior(output, candidates, "current")
            activities = self._activities.update(vocabulary, posterior, restart=context.has_scene_changed)
            motion = estimate_motion(context.recent)
            opening_motion = float(motion @ self._motion_model.opening_axis)
            # The user's own narrations have no neutral form, so motion decides between them.
            if vocabulary.hierarchy.is_closed or output.in_domain_weight:
                posterior = apply_motion(self._motion_model, motion, output, posterior)
            self._update_reranker_embedding(encoded.reranker_embedding)
            scorer = StatementScorer(output, self._rerank(output, posterior), activities, opening_motion)
        if self._encode_for_reranker(encoded, scorer):
            scorer = StatementScorer(output, self._rerank(output, posterior), activities, opening_motion)
        self._smoother.update(scorer)
        retrieved = scorer.select_statement(self._min_confidence) or scorer.build_best_guess()
        was_taught = self._taught is not None
        self._update_taught_narration(vocabulary, embedding, retrieved)
        self._current = self.few_shot.current or retrieved

        if smoothed := self._taught:
            confidence = self.few_shot.get_confidence(smoothed.text)
        else:
            if was_taught:  # The wording that the taught narration overrode must not outlast it.
                self._smoother.close()
                self._smoother.update(scorer)
            smoothed = self._smoother.smoothed
            confidence = scorer.estimate_confidence(smoothed.text) if smoothed else 0.0
        evidence = ClipEvidence(vocabulary, scorer.posterior, embedding)
        return ClipResult(self._current, smoothed, "", confidence, evidence)

    def query(self, query: Query) -> Prediction:
        """Answer `query` for the latest clip."""
        if self._output is None or query == "current":
            return self._current
        if query == "scene":
            return self._output.predict(query)
        # The history could reveal a previous narration that has been erased since.
        head_input = self.head_input if query == "next" else HeadInput(self._filter.smoothed, ())
        ((output, candidates),) = self._head.retrieve_candidates(self._output.vocabulary, [head_input], query)
        return output.predict(query, self.compute_posterior(output, candidates, query))

    def compute_posterior(self, output: HeadOutput, candidates: Candidates, query: Query) -> Posterior:
        """Rescore `candidates` in the stream's temporal context."""
        hand_view = self._head.center_embedding(self._filter.smoothed)[HAND_VIEW]
        return compute_stream_posterior(output, candidates, self._filter, hand_view, query)

    def decode_blank_clip(self, vocabulary: VocabularyMatrix) -> ClipResult:
        self._output, self._current = None, EMPTY_PREDICTION
        self._filter.restart()
        self._smoother.update_blank()
        self._update_taught_narration(vocabulary, None, EMPTY_PREDICTION)
        return ClipResult(EMPTY_PREDICTION, self._taught or self._smoother.smoothed, "", 0.0)

    def _update_taught_narration(
        self, vocabulary: VocabularyMatrix, embedding: FloatArray | None, retrieved: Prediction
    ) -> None:
        self.few_shot.update(vocabulary, embedding, retrieved)
        if (taught := self.few_shot.smoothed) is None:
            self._taught = None
        elif self._taught is None or self._taught.text != taught.text:
            confidence = self.few_shot.get_confidence(taught.text)
            self._taught = replace(taught, confidence=confidence) if confidence >= self._min_confidence else None

    def _encode_for_reranker(self, encoded: EncodedClip, scorer: StatementScorer) -> bool:
        """On a CPU and within budget, encode the clip if a narration is about to open or is only the activity."""
        if not (self._reranker and self._reranker_budget and encoded.clip) or self._reranker.is_on_gpu:
            return False
        narration = self._smoother.select_narration(scorer)
        is_settled = narration and narration is self._smoother.smoothed and narration.text != scorer.activity
        if is_settled or not self._reranker_budget.try_acquire(encoded.clip, time.monotonic()):
            return False
        self._update_reranker_embedding(*self._reranker.encode_clips([encoded.clip]))
        return True

    def _update_reranker_embedding(self, embedding: FloatArray | None) -> None:
        """Keep a moving average, and discard it once it is stale."""
        average = self._reranker_embedding
        if self._filter.has_scene_changed or self._reranker_age_clips >= _MAX_RERANKER_AGE_CLIPS:
            average = None
        if embedding is None:
            self._reranker_embedding = average
            self._reranker_age_clips += 1
        else:
            self._reranker_embedding = embedding if average is None else (average + embedding) / 2
            self._reranker_age_clips = 0

    def _rerank(self, output: HeadOutput, posterior: Posterior) -> Posterior:
        if self._reranker is None or self._reranker_embedding is None:
            return posterior
        log_prior = compute_stream_log_prior(output.vocabulary, posterior.rows, self._filter.steadiness)
        return rerank_posterior(self._reranker, self._reranker_embedding, output, posterior, log_prior)


def decode_clips(
    head: RetrievalHead,
    vocabulary: VocabularyMatrix,
    clips: Sequence[tuple[StreamDecoder, EncodedClip]],
    *,
    with_next: bool,
) -> list[ClipResult]:
    """Advance each of several streams by one clip. The head and the vocabulary product run on all of them at once."""
    results, visible_clips = {}, {}
    for decoder, encoded in clips:
        # An fp16 encoder can overflow, and one NaN would stay in the stream's moving averages.
        if encoded.image_embedding is None or not np.isfinite(encoded.image_embedding).all():
            results[decoder] = decoder.decode_blank_clip(vocabulary)
        else:
            decoder.add_embedding(encoded.image_embedding)
            visible_clips[decoder] = encoded
    if visible_clips:
        retrievals = head.retrieve_candidates(vocabulary, [decoder.head_input for decoder in visible_clips], "current")
        for (decoder, encoded), (output, candidates) in zip(visible_clips.items(), retrievals, strict=True):
            results[decoder] = decoder.decode_clip(encoded, output, candidates)
    if visible_clips and with_next:
        retrievals = head.retrieve_candidates(vocabulary, [decoder.head_input for decoder in visible_clips], "next")
        for decoder, (output, candidates) in zip(visible_clips, retrievals, strict=True):
            prediction = output.predict("next", decoder.compute_posterior(output, candidates, "next"))
            results[decoder] = replace(results[decoder], next=prediction.text)
    return [results[decoder] for decoder, _ in clips]
