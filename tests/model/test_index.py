import numpy as np
import pytest

from agent.model.index import IvfIndex
from agent.model.sessions import CPU_PROVIDERS
from agent.utils.arrays import l2_normalize

rng = np.random.default_rng(0)
MATRIX = l2_normalize((rng.normal(size=(40, 1, 24)) + 0.3 * rng.normal(size=(40, 100, 24))).reshape(-1, 24))
LOG_PRIOR = np.log(rng.dirichlet(np.ones(len(MATRIX)))).astype(np.float32)


def search_exhaustively(vector, count):
    return np.argsort(-(MATRIX[:, : len(vector)] @ vector + LOG_PRIOR))[:count]


def test_small_matrix_is_searched_exactly():
    vector = 20 * MATRIX[7, :16]
    rows, products = IvfIndex(MATRIX, LOG_PRIOR).search(vector, 10)
    assert list(rows) == list(search_exhaustively(vector, 10))
    assert np.allclose(products, MATRIX[rows, :16] @ vector, atol=1e-4)


def test_clustered_index_keeps_every_row_and_has_high_recall():
    index = IvfIndex(MATRIX, LOG_PRIOR, probed_rows=600)
    assert np.array_equal(index.get_vectors(np.arange(len(MATRIX))), MATRIX)
    hits = [np.isin(search_exhaustively(vector, 10), index.search(vector, 10)[0]) for vector in 20 * MATRIX[::40]]
    assert np.mean(hits) > 0.95


@pytest.mark.parametrize(("row_count", "dim"), [(len(MATRIX), 24), (len(MATRIX), 16), (3, 24)])
def test_device_search_matches_the_numpy_search(row_count, dim):
    matrix, log_prior, vectors = MATRIX[:row_count], LOG_PRIOR[:row_count], 20 * MATRIX[::400, :dim]
    actual = IvfIndex(matrix, log_prior, providers=CPU_PROVIDERS).search_batch(vectors, 10)
    expected = IvfIndex(matrix, log_prior).search_batch(vectors, 10)
    for (rows, products), (expected_rows, expected_products) in zip(actual, expected, strict=True):
        assert list(rows) == list(expected_rows)
        assert np.allclose(products, expected_products, atol=1e-4)
