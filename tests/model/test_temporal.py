import numpy as np
import pytest

from agent.model.calibration import StreamCalibration
from agent.model.direction import estimate_motion
from agent.model.temporal import EmbeddingFilter
from agent.utils.arrays import l2_normalize

DIM = 256


def make_embeddings(count, noise, seed):
    rng = np.random.default_rng(seed)
    return list(l2_normalize(rng.normal(size=(2, DIM)) + noise * rng.normal(size=(count, 2, DIM))))


def filter_embeddings(embeddings):
    context = EmbeddingFilter(StreamCalibration(), DIM)
    for embedding in embeddings:
        context.update(embedding, embedding[1])
    return context


def test_scene_change_restarts_the_short_average_only():
    first, second = make_embeddings(30, 0.1, seed=0), make_embeddings(1, 0.1, seed=1)
    context = filter_embeddings(first + second)
    assert context.has_scene_changed
    assert np.array_equal(context.smoothed, second[0])
    assert context.mean_hand_view.center(second[0][1]) @ first[0][1] < -0.2


@pytest.mark.parametrize(("noise", "expected"), [(0.1, 1), (0.6, 0)])
def test_steadiness_follows_the_similarity_of_consecutive_clips(noise, expected):
    assert filter_embeddings(make_embeddings(10, noise, seed=0)).steadiness == expected


@pytest.mark.parametrize("count", [2, 3, 8])
def test_motion_of_a_linear_change_is_its_total(count):
    start, end = np.random.default_rng(0).normal(size=(2, DIM))
    embeddings = [np.stack([point, point]) for point in np.linspace(start, end, count)]
    assert estimate_motion(embeddings) == pytest.approx(end - start, abs=1e-4)
    assert not estimate_motion(embeddings[:1]).any()
