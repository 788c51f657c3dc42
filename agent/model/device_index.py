"""Exhaustive maximum inner product search as an ONNX graph, for a matrix that stays in a GPU's memory."""

from collections.abc import Sequence

import numpy as np
import onnx.parser
from onnxruntime import OrtValue

from agent.model.sessions import CPU_PROVIDER, Provider, create_session
from agent.utils.arrays import FloatArray, IndexArray

_SEARCH_GRAPH = """
<ir_version: 10, opset_import: ["": 20]>
search(float[B, D] vectors, float[N, D] matrix, float[N] log_prior, int64[1] count)
    => (int64[B, K] rows, float[B, K] best_products) {
    products = Gemm<transB = 1>(vectors, matrix)
    scores = Add(products, log_prior)
    best_scores, rows = TopK(scores, count)
    best_products = GatherElements<axis = 1>(products, rows)
}
"""


class DeviceIndex:
    """Copies the query vectors in and the best rows out. Any thread may search."""

    def __init__(self, matrix: FloatArray, log_prior: FloatArray, providers: Sequence[Provider]) -> None:
        """`matrix` has shape `(N, dim)` and `log_prior` `(N,)`."""
        self._session = create_session(onnx.parser.parse_model(_SEARCH_GRAPH).SerializeToString(), 1, providers)
        self._row_count, self._dim = matrix.shape
        device = "cpu" if providers[0][0] == CPU_PROVIDER else "cuda"
        self._matrix = OrtValue.ortvalue_from_numpy(matrix, device)
        self._log_prior = OrtValue.ortvalue_from_numpy(log_prior, device)
        self.search_batch(matrix[:1], 1)  # The first run initializes cuBLAS, which must not delay a clip.

    def search_batch(self, vectors: FloatArray, count: int) -> tuple[IndexArray, FloatArray]:
        """As `IvfIndex.search`, for `vectors` of shape `(B, dim or less)`. Both results have B rows."""
        padded_vectors = np.zeros((len(vectors), self._dim), np.float32)
        padded_vectors[:, : vectors.shape[1]] = vectors
        inputs = {
            "vectors": padded_vectors,
            "matrix": self._matrix,
            "log_prior": self._log_prior,
            "count": np.array([min(count, self._row_count)], np.int64),
        }
        rows, products = self._session.run(None, inputs)
        return rows, products
