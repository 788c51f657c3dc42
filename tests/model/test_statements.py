"""Statement selection and hysteresis on the default vocabulary, with posteriors that the tests specify."""

from dataclasses import replace

import numpy as np
import pytest

from agent.model.head import HeadOutput
from agent.model.retrieval import Candidates
from agent.model.smoothing import NarrationSmoother
from agent.model.statements import ActivityAverager, StatementScorer
from agent.vocabulary.editing import remove_narrations
from agent.vocabulary.store import VocabularyStore

MIN_CONFIDENCE = 0.5
UNCERTAIN_COOKING = dict.fromkeys(["stir curry", "mix salad", "drain pasta", "flip pancake", "peel shrimp"], 1)


@pytest.fixture
def make_scorer(narrator):
    def make_scorer(
        weights, opening_motion=0.0, vocabulary_margin=0.0, in_domain_weight=0.0, vocabulary=narrator.vocabulary
    ):
        rows = np.array([vocabulary.row_by_text[text] for text in weights])
        candidates = Candidates(vocabulary, rows, np.log(list(weights.values())) - vocabulary.log_prior[rows])
        posterior = candidates.build_posterior(candidates.compute_entry_probabilities(candidates.logits, None))
        output = HeadOutput(
            vocabulary, np.empty(0), vocabulary_margin, activity_margin=0.1, in_domain_weight=in_domain_weight
        )
        activities = ActivityAverager().update(vocabulary, posterior, restart=True)
        return StatementScorer(output, posterior, activities, opening_motion)

    return make_scorer


def select_text(scorer):
    statement = scorer.select_statement(MIN_CONFIDENCE)
    return statement and statement.text


@pytest.mark.parametrize(
    ("weights", "expected"),
    [
        ({"cut cucumber": 9, "cut onion": 1}, "cut cucumber"),
        (dict.fromkeys(["cut cucumber", "cut leek", "cut okra", "cut celery", "cut pumpkin"], 1), "cut vegetables"),
        (UNCERTAIN_COOKING, "prepare food"),
        (dict.fromkeys(["mop floor", "play guitar", "knead dough", "mow lawn"], 1), None),
        ({"pick up plate": 9, "put down plate": 1}, "handle plate"),
        ({"turn off stove": 9, "turn on stove": 1}, "operate stove"),
    ],
)
def test_finest_supported_statement_is_selected(make_scorer, weights, expected):
    assert select_text(make_scorer(weights)) == expected


@pytest.mark.parametrize(("motion", "expected"), [(0.08, "open fridge"), (0.01, "use fridge"), (-0.08, "close fridge")])
def test_direction_comes_from_motion_and_not_from_the_still(make_scorer, motion, expected):
    assert select_text(make_scorer({"open fridge": 9, "close fridge": 1}, motion)) == expected


def test_direction_needs_motion_at_any_min_confidence(make_scorer):
    assert make_scorer({"open fridge": 1}, opening_motion=0.0).select_statement(0).text == "use fridge"


@pytest.mark.parametrize("text", ["pick up plate", "open fridge"])
def test_fine_tuned_bundle_states_the_direction_in_its_training_domain(make_scorer, text):
    assert select_text(make_scorer({text: 9, "put down plate": 1}, -0.08, in_domain_weight=1.0)) == text


def test_removed_statement_is_never_selected(make_scorer, narrator, tmp_path):
    loader = replace(narrator.vocabulary_loader, store=VocabularyStore(tmp_path))
    removed_texts = ["prepare food", "handle plate", "open fridge"]
    remove_narrations(loader.store, loader.base_entries, removed_texts)
    vocabulary = loader.load()
    for weights in (UNCERTAIN_COOKING, {"pick up plate": 1}, {"close fridge": 1}):
        assert not {*make_scorer(weights, 0.08, vocabulary=vocabulary).chain} & {*removed_texts}


def test_uncovered_image_gives_no_statement(make_scorer):
    assert select_text(make_scorer({"mop floor": 1}, vocabulary_margin=-0.08)) is None


def smooth_clips(*scorers):
    smoother, texts = NarrationSmoother(MIN_CONFIDENCE), []
    for scorer in scorers:
        smoother.update(scorer) if scorer else smoother.update_blank()
        texts.append(smoother.smoothed and smoother.smoothed.text)
    return texts


def test_open_narration_is_held_below_the_opening_threshold(make_scorer):
    likely, doubtful, absent = (make_scorer(UNCERTAIN_COOKING | {"shake bottle": weight}) for weight in (40, 3.8, 0.1))
    expected = ["prepare food", "shake bottle", "shake bottle", "prepare food"]
    assert smooth_clips(doubtful, likely, doubtful, absent) == expected


def test_narration_survives_one_blank_clip_but_not_two(make_scorer):
    assert smooth_clips(make_scorer({"mop floor": 1}), None, None) == ["mop floor", "mop floor", None]
