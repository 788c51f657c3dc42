"""Retrieval on a toy vocabulary, in which each narration has a visual axis of its own."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.model.head import HeadOutput
from agent.model.retrieval import compute_posterior, reweight_posterior, select_narration_index
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import l2_normalize
from agent.vocabulary.entries import Entry

SENTENCE_EMBEDDINGS = {
    "cut onion": [1, 1, 0, 0, 0, 0],
    "cut onion with knife": [1, 1, 0, 0, 0, 0.3],
    "cut carrot": [1, 0, 1, 0, 0, 0],
    "cut vegetables": [1, 0.5, 0.5, 0, 0, 0],
    "mop floor": [0, 0, 0, 1, 0, 0],
    "feed gecko": [0, 0, 0, 0, 1, 0],
}
SCENES = ["cooking"] * 4 + ["cleaning", ""]
ROWS = np.hstack([np.eye(6), l2_normalize(np.array(list(SENTENCE_EMBEDDINGS.values())))]).astype(np.float16)
VOCABULARY = VocabularyMatrix(
    [Entry(*pair) for pair in zip(SENTENCE_EMBEDDINGS, SCENES, strict=True)], lambda _: ROWS, 6
)


def make_vector(logits):
    return np.array([logits.get(text, 0) for text in SENTENCE_EMBEDDINGS], np.float32)


def select_text(logits, scene_logits=None):
    posterior = compute_posterior(VOCABULARY, make_vector(logits), make_vector(scene_logits or logits))
    return VOCABULARY.texts[select_narration_index(VOCABULARY, posterior)]


@pytest.mark.parametrize("text", SENTENCE_EMBEDDINGS)
def test_every_narration_is_retrievable(text):
    assert select_text({text: 12}) == text


def test_mbr_selects_the_general_narration_between_tied_specific_ones():
    assert select_text({"cut onion": 8, "cut carrot": 8}) == "cut vegetables"


def test_postfix_needs_a_higher_logit_than_its_prefix():
    assert select_text({"cut onion": 9, "cut onion with knife": 8.5}) == "cut onion"
    assert select_text({"cut onion": 8, "cut onion with knife": 9}) == "cut onion with knife"


def test_scene_breaks_ties_without_excluding_narrations():
    assert select_text({"cut carrot": 8, "mop floor": 8}, {"mop floor": 8}) == "mop floor"
    assert select_text({"cut carrot": 15}, {"mop floor": 8}) == "cut carrot"


def test_narration_without_a_scene_is_its_own_scene():
    assert make_head_output("feed gecko").predict("current").scene == "feeding gecko"


@given(st.lists(st.floats(-2000, 2000), min_size=12, max_size=12))
def test_probabilities_sum_to_one_for_any_logits(logits):
    posterior = compute_posterior(VOCABULARY, *np.array(logits, np.float32).reshape(2, 6))
    assert posterior.probabilities.sum() == pytest.approx(1, abs=1e-4)
    assert np.isfinite(posterior.expected_embedding).all()


def make_head_output(text, vocabulary_margin=0.0):
    return HeadOutput(VOCABULARY, np.stack([make_vector({text: 12})] * 4), vocabulary_margin, activity_margin=0.1)


@given(st.lists(st.floats(0.01, 1), min_size=6, max_size=6))
def test_reweighting_keeps_rows_entries_and_scenes_consistent(weights):
    posterior = compute_posterior(VOCABULARY, make_vector({"mop floor": 3}), None)
    reweighted = reweight_posterior(VOCABULARY, posterior, np.array(weights, np.float32))
    expected = dict(zip(posterior.rows, np.array(weights) / sum(weights), strict=True))
    assert dict(zip(reweighted.rows, reweighted.probabilities, strict=True)) == pytest.approx(expected, abs=1e-5)
    assert dict(zip(reweighted.entries[0], reweighted.entry_probabilities, strict=True)) == pytest.approx(
        expected, abs=1e-5
    )


def test_adjacent_queries_are_less_confident_than_the_current_one():
    output = make_head_output("mop floor")
    assert (
        max(output.predict(query).confidence for query in ("next", "previous")) < output.predict("current").confidence
    )
