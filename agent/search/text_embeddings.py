"""The text embeddings that search needs, from the caches where possible."""

from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from agent.errors import StorageError
from agent.model.bundle import Bundle
from agent.model.embedding_cache import EmbeddingMatrix, load_cached_embeddings
from agent.model.text_encoder import TextEncoder
from agent.utils.arrays import FloatArray

_CACHE_BATCH_SIZE = 8192
_ENCODER_BATCH_SIZE = 32


class TextEmbeddings:
    """Loads only the sentence encoder, and writes no cache, so that a query leaves no trace."""

    def __init__(self, bundle: Bundle, cache_dir: Path) -> None:
        self._bundle, self._cache_dir = bundle, cache_dir
        self.encode_sentences = TextEncoder(bundle, threads=1).encode_sentences

    def load_rows(self, texts: Sequence[str]) -> tuple[EmbeddingMatrix, list[int]]:
        """Return the vocabulary matrix rows of `texts`, and the indices of those that are not cached and are zero."""
        try:
            return load_cached_embeddings(texts, self._bundle, self._cache_dir)
        except StorageError:  # The cache only saves time, and cannot be created on a full disk.
            manifest = self._bundle.manifest
            rows = np.zeros((len(texts), manifest.visual_dim + manifest.sentence_dim), np.float16)
            return rows, list(range(len(texts)))

    def load_sentences(self, texts: Sequence[str]) -> FloatArray:
        """Return `(len(texts), sentence_dim)`. Scenes, and narrations from another model, have to be encoded."""
        manifest = self._bundle.manifest
        sentences = np.empty((len(texts), manifest.sentence_dim), np.float32)
        for start in range(0, len(texts), _CACHE_BATCH_SIZE):
            rows, missing_indices = self.load_rows(texts[start : start + _CACHE_BATCH_SIZE])
            sentences[start : start + len(rows)] = rows[:, manifest.visual_dim :]
            for indices in batched((start + index for index in missing_indices), _ENCODER_BATCH_SIZE, strict=False):
                sentences[list(indices)] = self.encode_sentences([texts[index] for index in indices])
        return sentences
