"""Two-stage retrieval: a larger SigLIP rescores the narrations that the bundle's own encoder has shortlisted."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.bundle import Bundle
from agent.model.embedding_cache import EmbeddingMatrix, erase_cached_embeddings, load_cached_embeddings
from agent.model.embedding_worker import embed_texts_in_subprocess
from agent.model.image_encoder import ImageEncoder
from agent.model.provisioning import has_reranker, load_or_build_reranker_bundle
from agent.model.scene_scores import average_views
from agent.model.sessions import CPU_PROVIDER
from agent.utils.arrays import FloatArray, l2_normalize, softmax

log = logging.getLogger(__name__)

SHORTLIST_SIZE = 48
_LOGIT_SCALE = 105.0
_RERANKER_WEIGHT = 0.7

CPU_INTERVAL_SECONDS = 2.0
"""The mean stream time between two reranked clips on a CPU. A large frame costs about 1.1 core-seconds."""
_BURST_SIZE = 2
_MAX_LAG_SECONDS = 0.8


def rescore_shortlist(probabilities: FloatArray, log_prior: FloatArray, cosines: FloatArray) -> FloatArray:
    """Return `probabilities` after log-linear pooling with the reranker's posterior. All three have shape `(N,)`.

    A candidate whose cosine is NaN keeps its probability. The others redistribute their total among themselves, so
    the two groups stay comparable.
    """
    is_scored = ~np.isnan(cosines) & (probabilities > 0)
    rescored = probabilities.copy()
    if is_scored.any():
        base_logits = np.log(probabilities[is_scored])
        reranker_logits = _LOGIT_SCALE * cosines[is_scored] + log_prior[is_scored]
        pooled_logits = (1 - _RERANKER_WEIGHT) * base_logits + _RERANKER_WEIGHT * reranker_logits
        rescored[is_scored] = probabilities[is_scored].sum() * softmax(pooled_logits)
    return rescored


@dataclass(slots=True)
class RerankBudget:
    """One stream's rate limit, by the generic cell rate algorithm (GCRA) in stream time."""

    interval_seconds: float
    """The mean time between reranked clips of a file, or of a single live camera. 0 permits every clip."""
    source_count: int = 1
    """Live sources divide the rate equally."""
    _theoretical_arrival_time: float = -math.inf

    def try_acquire(self, clip: Clip, now: float) -> bool:
        """Return whether `clip` may be reranked, and if so charge for it.

        `now` is `time.monotonic()`. A live clip that is already late is refused. A file's result depends on neither
        `now` nor the other sources.
        """
        if self.interval_seconds and clip.is_live and now - clip.completed_at > _MAX_LAG_SECONDS:
            return False
        interval_seconds = self.interval_seconds * (self.source_count if clip.is_live else 1)
        if clip.end < self._theoretical_arrival_time - (_BURST_SIZE - 1) * interval_seconds:
            return False
        self._theoretical_arrival_time = max(self._theoretical_arrival_time, clip.end) + interval_seconds
        return True


class Reranker:
    """`load_texts` may run on another thread than the other methods."""

    def __init__(self, bundle: Bundle, settings: Settings) -> None:
        """`bundle` is the reranker's own, which has neither a head nor a sentence encoder."""
        self.bundle = bundle
        self._settings = settings
        self.encoder = ImageEncoder(bundle, settings.model, settings.cache_dir)
        self.is_on_gpu = self.encoder.provider != CPU_PROVIDER
        self._text_embeddings: tuple[dict[str, int], EmbeddingMatrix] = ({}, np.empty((0, 0), np.float16))
        self._encoded_texts: set[str] = set()

    def load_texts(self, texts: Sequence[str], *, background: bool = False) -> None:
        """Make `texts` the narrations that can be rescored. Blocks while a subprocess embeds the new ones.

        With `background`, that subprocess has low priority. If it fails, those narrations are not rescored.
        """
        cache_dir = self._settings.cache_dir
        # An erasure that ran while the subprocess was embedding a text has left that embedding in the cache.
        if removed_texts := self._encoded_texts.difference(texts):
            erase_cached_embeddings(removed_texts, cache_dir)
            self._encoded_texts -= removed_texts
        matrix, missing_indices = load_cached_embeddings(texts, self.bundle, cache_dir)
        if missing_texts := [texts[index] for index in missing_indices]:
            self._encoded_texts.update(missing_texts)
            try:
                embed_texts_in_subprocess(missing_texts, self.bundle, cache_dir, background=background)
            except NarratorError as error:
                log.warning("New narrations (%s) will not be reranked. %s", f"{len(missing_texts):,}", error)
            matrix, missing_indices = load_cached_embeddings(texts, self.bundle, cache_dir)
        row_by_text = {text: row for row, text in enumerate(texts)}
        for index in missing_indices:
            del row_by_text[texts[index]]
        self._text_embeddings = row_by_text, matrix

    def create_budget(self) -> RerankBudget:
        """Return the rate limit for a new stream. On a GPU it permits every clip."""
        return RerankBudget(0 if self.is_on_gpu else CPU_INTERVAL_SECONDS, max(len(self._settings.sources), 1))

    def encode_clips(self, clips: Sequence[Clip]) -> list[FloatArray]:
        """Return a `(visual_dim,)` embedding of each clip's newest frame. On a GPU they form one batch."""
        return self._encode_each_frame([clip.frames[-1] for clip in clips])

    def encode_frames(self, frames: Sequence[Frame]) -> FloatArray:
        """Return the `(visual_dim,)` embedding of a still, or the mean over every other frame of a short video."""
        return l2_normalize(np.sum(self._encode_each_frame(frames[::-2]), axis=0))

    def rescore(
        self, image_embedding: FloatArray, texts: Sequence[str], probabilities: FloatArray, log_prior: FloatArray
    ) -> FloatArray:
        """Return new `probabilities` for the candidates `texts`, which must be ordered most probable first."""
        row_by_text, matrix = self._text_embeddings
        cosines = np.full(len(texts), np.nan, np.float32)
        indices = [index for index, text in enumerate(texts[:SHORTLIST_SIZE]) if text in row_by_text]
        if indices:
            cosines[indices] = np.vecdot(matrix[[row_by_text[texts[index]] for index in indices]], image_embedding)
        return rescore_shortlist(probabilities, log_prior, cosines)

    def _encode_each_frame(self, frames: Sequence[Frame]) -> list[FloatArray]:
        return [average_views(views) for views in self.encoder.encode_images(self.encoder.resize_frames(frames))]


def load_reranker(settings: Settings, provider: str) -> Reranker | None:
    """Return the reranker that `model.reranker` selects, or None. `provider` runs the bundle's own image encoder."""
    choice = settings.model.reranker
    if choice == "none" or (choice == "auto" and (provider == CPU_PROVIDER or not has_reranker(settings))):
        return None
    return Reranker(load_or_build_reranker_bundle(settings), settings)
