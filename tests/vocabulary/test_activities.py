import pytest

from agent.vocabulary.activities import get_activity, is_neutral, load_builtin_activities
from agent.vocabulary.default import load_default_entries


@pytest.mark.parametrize(
    ("text", "scene", "expected_id"),
    [
        ("take pill", "taking medicine", "taking_medication"),
        ("drink water", "taking medicine", "drinking"),
        ("blow nose", "taking medicine", "personal_care"),
        ("eat piece of fruit", "cutting fruit", "eating"),
        ("cut kohlrabi", "chopping vegetables", "cooking"),
        ("prepare food", "", "cooking"),
    ],
)
def test_narration_takes_precedence_over_its_scene(text, scene, expected_id):
    assert get_activity(text, scene).id == expected_id


def test_neutral_and_unknown_narrations_have_no_activity():
    assert get_activity("sit down", "resting") is None
    assert get_activity("tune harp", "tuning harp") is None
    assert is_neutral("sit down")
    assert not is_neutral("tune harp")


def test_every_default_narration_is_mapped_and_every_activity_is_used():
    entries = [entry for entry in load_default_entries() if not is_neutral(entry.text)]
    assert {get_activity(entry.text, entry.scene) for entry in entries} == set(load_builtin_activities().values())
