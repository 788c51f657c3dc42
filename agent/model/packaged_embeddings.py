"""The default vocabulary's text embeddings, which ship in the package so that no user has to compute them.

`python -m exporters.default_embeddings` writes the file. Its name is the manifest's `text_cache_key`, so a bundle with
other text encoders finds none.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from agent.model.bundle import Manifest
from agent.utils.arrays import FloatArray

DATA_DIRECTORY = Path(__file__).with_name("data")


@dataclass(frozen=True)
class PackagedEmbeddings:
    """Affine int8 quantization with one offset and scale for each column, since SigLIP's columns differ in range."""

    texts: list[str]
    values: NDArray[np.int8]
    """Shape `(len(texts), visual_dim + sentence_dim)`."""
    offsets: FloatArray
    scales: FloatArray
    no_activity_embeddings: FloatArray
    """The SigLIP embeddings of `NO_ACTIVITY_CAPTIONS`. The reranker has none."""

    @classmethod
    def quantize(cls, texts: list[str], embeddings: FloatArray, no_activity: FloatArray) -> PackagedEmbeddings:
        minimum, maximum = embeddings.min(axis=0), embeddings.max(axis=0)
        offsets = (maximum + minimum) / 2
        scales = np.maximum(maximum - minimum, 1e-8) / 254
        values = np.round((embeddings - offsets) / scales).astype(np.int8)
        return cls(texts, values, offsets, scales, no_activity)

    @classmethod
    def load(cls, manifest: Manifest) -> PackagedEmbeddings | None:
        """Return the embeddings for this manifest's text encoders, or None if the package has none."""
        path = get_packaged_path(manifest)
        if not path.exists():
            return None
        with np.load(path) as archive:
            texts = json.loads(archive["texts"].item())
            return cls(texts, archive["values"], archive["offsets"], archive["scales"], archive["no_activity"])

    def save(self, manifest: Manifest) -> Path:
        """Write the file for this manifest's text encoders, and return its path."""
        path = get_packaged_path(manifest)
        np.savez(
            path,
            texts=json.dumps(self.texts).encode(),
            values=self.values,
            offsets=self.offsets,
            scales=self.scales,
            no_activity=self.no_activity_embeddings,
        )
        return path

    def dequantize(self, rows: list[int]) -> FloatArray:
        """Return the embeddings of `texts[row]` for each of `rows`."""
        return np.asarray(self.values[rows] * self.scales + self.offsets, np.float32)


def get_packaged_path(manifest: Manifest) -> Path:
    """Return the path of the file for this manifest's text encoders, which may not exist."""
    return DATA_DIRECTORY / f"{manifest.text_cache_key}.npz"
