"""The real decoder, on image embeddings that the tests specify."""

import numpy as np
import pytest

from agent.config.model import ModelSettings
from agent.media.frames import Frame
from agent.model.image_encoder import HAND_VIEW
from agent.model.narrator import EncodedClip, Narrator
from agent.model.vocabulary_loader import build_vocabulary_matrix
from agent.utils.arrays import l2_normalize
from agent.vocabulary.entries import Entry
from tests.support.media import load_photograph


@pytest.fixture(scope="module")
def coffee(narrator):
    return narrator.encoder.encode_frames([Frame.from_rgb(load_photograph("coffee.png"))])


def narrate_embeddings(narrator, embeddings):
    stream = narrator.create_stream_state()
    results = [narrator.predict_clip(stream, EncodedClip(embedding)) for embedding in embeddings]
    return [result.smoothed and result.smoothed.text for result in results]


def test_non_finite_embedding_counts_as_a_blank_clip(narrator, coffee):
    overflowed = np.full_like(coffee, np.nan)
    texts = narrate_embeddings(narrator, [overflowed, coffee, overflowed, coffee])
    assert texts == narrate_embeddings(narrator, [None, coffee, None, coffee]) and texts[-1]


def test_taught_narration_opens_once_it_reaches_min_confidence(narrator, coffee):
    loader = narrator.vocabulary_loader
    strict = Narrator(narrator.bundle, narrator.encoder, narrator.head, loader, ModelSettings(min_confidence=0.9))
    examples = {"mop floor": coffee[HAND_VIEW][None]}
    strict.vocabulary = build_vocabulary_matrix(
        [Entry("mop floor", "", 1.0)], loader.bundle, loader.cache_dir, examples
    )
    noise = l2_normalize(np.random.default_rng(0).standard_normal(coffee.shape, np.float32))
    similar = l2_normalize(coffee + 0.5 * noise)  # Its cosine is about 0.89, and so its confidence about 0.73.
    texts = narrate_embeddings(strict, [similar, similar, similar, coffee, similar])
    assert texts == [None, None, None, "mop floor", "mop floor"]
