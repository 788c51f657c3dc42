"""The image embedding of each narration, stored with symmetric int8 quantization."""

import sqlite3
from typing import NamedTuple

import numpy as np

from agent.utils.arrays import FloatArray

_INT8_MAX = 127


class StoredEmbedding(NamedTuple):
    model: str
    """The image encoder that made it. Embeddings of different models are not comparable."""
    vector: bytes
    """A little-endian float32 scale, then one int8 for each dimension. Their product is the embedding."""

    @classmethod
    def quantize(cls, model: str, embedding: FloatArray) -> StoredEmbedding:
        """`embedding` has shape `(visual_dim,)`. Its length is kept: that of a mean tells how much the clips varied."""
        scale = max(float(np.abs(embedding).max()), 1e-12) / _INT8_MAX
        return cls(model, np.array(scale, "<f4").tobytes() + np.rint(embedding / scale).astype(np.int8).tobytes())

    def dequantize(self) -> FloatArray:
        (scale,) = np.frombuffer(self.vector, "<f4", count=1)
        return np.asarray(scale * np.frombuffer(self.vector, np.int8, offset=scale.nbytes), np.float32)


def compute_cosines(vectors: bytes, queries: FloatArray) -> FloatArray:
    """Return shape `(n, k)` for n concatenated `StoredEmbedding.vector` and unit `queries` of shape `(k, dim)`."""
    rows = np.frombuffer(vectors, [("scale", "<f4"), ("values", np.int8, queries.shape[1:])])
    values = rows["values"].astype(np.float32)
    norms = np.sqrt(np.maximum(np.vecdot(values, values), 1))
    return np.asarray(values @ queries.T / np.expand_dims(norms, 1), np.float32)


def save_embedding(db: sqlite3.Connection, seq: int, embedding: StoredEmbedding) -> None:
    """Attach `embedding` to the row `seq` of `events`. A trigger deletes it with that row."""
    db.execute("INSERT OR IGNORE INTO models (name) VALUES (?)", [embedding.model])
    db.execute("REPLACE INTO embeddings SELECT ?, id, ? FROM models WHERE name = ?", (seq, *reversed(embedding)))


def move_embedding(db: sqlite3.Connection, start_seq: int, end_seq: int) -> None:
    """Move the embedding that was saved while a narration was open to its end row, unless that has its own."""
    db.execute("UPDATE OR IGNORE embeddings SET seq = ? WHERE seq = ?", (end_seq, start_seq))
    db.execute("DELETE FROM embeddings WHERE seq = ?", [start_seq])


def read_embedding(db: sqlite3.Connection, seq: int) -> StoredEmbedding | None:
    query = "SELECT name, vector FROM embeddings JOIN models ON id = model_id WHERE seq = ?"
    row = db.execute(query, [seq]).fetchone()
    return StoredEmbedding(*row) if row else None
