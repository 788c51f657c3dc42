"""The real models, on scikit-image's photographs. Every phrase has a packaged embedding, so none is encoded."""

import numpy as np
import pytest

from agent.config.activities import ActivitySettings
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.activity_scores import ActivityScorer
from agent.model.image_encoder import HAND_VIEW
from agent.model.vocabulary_loader import build_vocabulary_matrix
from agent.vocabulary.entries import Entry
from tests.support.media import load_photograph

PHOTOGRAPHS = {"cat": "chelsea.png", "coffee": "coffee.png", "motorbike": "motorcycle_left.png"}


@pytest.fixture(scope="module")
def clips(narrator):
    frames = {name: Frame.from_rgb(load_photograph(file)) for name, file in PHOTOGRAPHS.items()}
    return {
        name: narrator.encode_clips([(narrator.create_stream_state(), Clip(0, 1, (frame,), 0))])[0]
        for name, frame in frames.items()
    }


def score_clip(narrator, clip, **tables):
    activities = {key: ActivitySettings(**table) for key, table in tables.items()}
    result = narrator.predict_clip(narrator.create_stream_state(), clip)
    scorer = ActivityScorer(narrator, activities, narrator.vocabulary_loader.cache_dir)
    return scorer.score_clip(result.evidence, result.current)


def use_vocabulary(monkeypatch, narrator, texts, examples=None):
    entries, cache_dir = [Entry(text) for text in texts], narrator.vocabulary_loader.cache_dir
    monkeypatch.setattr(narrator, "vocabulary", build_vocabulary_matrix(entries, narrator.bundle, cache_dir, examples))


@pytest.mark.parametrize(("name", "builtin_id"), [("cat", "animal_care"), ("motorbike", "vehicle_care")])
def test_only_the_photographed_activity_is_probable(narrator, clips, name, builtin_id):
    phrases = {"cat": "pet cat", "motorbike": "repair motorbike", "guitar": "play guitar", "stove": "stir pot"}
    scores = score_clip(narrator, clips[name], **{key: {"match": phrase} for key, phrase in phrases.items()})
    assert {key for key, score in scores.items() if score > 0.3} == {name, builtin_id}
    assert all(0 <= score <= 1.001 for score in scores.values())


def test_exclude_removes_the_mass_of_similar_narrations(narrator, clips):
    broad = {"match": ["ride motorbike", "repair bicycle"]}
    scores = score_clip(narrator, clips["motorbike"], broad=broad, narrow={**broad, "exclude": "repair motorbike"})
    assert scores["narrow"] < scores["broad"] / 2


def test_narration_without_a_scene_maps_to_the_activity_of_its_neighbors(narrator, clips, monkeypatch):
    use_vocabulary(monkeypatch, narrator, ["pet cat", "play guitar"])
    assert score_clip(narrator, clips["cat"])["animal_care"] > 0.8


def test_small_vocabulary_does_not_force_an_absent_activity(narrator, clips, monkeypatch):
    use_vocabulary(monkeypatch, narrator, ["play guitar", "play piano"])
    assert max(score_clip(narrator, clips["cat"], music={"match": "play guitar"}).values()) < 0.2


def test_taught_narration_counts_whatever_its_text_means(narrator, clips, monkeypatch):
    examples = {"play guitar": np.stack([clips["coffee"].image_embedding[HAND_VIEW]] * 5)}
    use_vocabulary(monkeypatch, narrator, ["play guitar", "drink coffee"], examples)
    scores = score_clip(narrator, clips["coffee"], taught={"match": "play guitar"}, similar={"match": "play piano"})
    assert {key for key, score in scores.items() if score > 0.5} == {"taught", "making_music"}
