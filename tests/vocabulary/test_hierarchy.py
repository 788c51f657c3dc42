import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.vocabulary.default import load_default_entries, load_default_texts
from agent.vocabulary.hierarchy import NarrationHierarchy, generalize_narration


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("chop onion with knife", ["chop onion", "cut vegetables", "cut food", "handle onion"]),
        ("take milk from fridge", ["handle milk", "use fridge"]),
        ("open fridge drawer", ["use fridge"]),
        ("turn off stove", ["operate stove", "use stove"]),
        ("pick up cat", ["hold cat"]),
        ("paint door", []),
        ("take medicine", []),
        ("dig car out of snow", []),
        ("zwiebel schneiden", []),
    ],
)
def test_generalizations_are_implied_and_finest_first(text, expected):
    assert list(generalize_narration(text)) == expected


@given(st.text(max_size=200))
def test_any_text_generalizes_to_other_texts(text):
    assert all(statement for statement in generalize_narration(text))


def test_default_vocabulary_states_no_transfer_or_switch_direction():
    hierarchy = NarrationHierarchy(load_default_texts())
    statements = {text for entry in load_default_entries() for text in hierarchy.list_statements(*entry[:2])}
    assert not [text for text in statements if text.startswith(("pick up ", "put down ", "turn on ", "turn off "))]


def test_added_narration_keeps_its_wording_and_is_generalized():
    hierarchy = NarrationHierarchy(
        load_default_texts() | {"take insulin from fridge", "tune harp", "pluck harp string"}
    )
    assert hierarchy.list_statements("take insulin from fridge", "") == (
        "take insulin from fridge",
        "handle insulin",
        "use fridge",
    )
    assert hierarchy.list_statements("pluck harp string", "tuning harp") == ("pluck harp string", "tune harp")


def test_removed_narration_is_not_published_as_a_generalization():
    hierarchy = NarrationHierarchy(load_default_texts() - {"cut vegetables"})
    assert "cut vegetables" not in hierarchy.list_statements("cut onion", "")


def test_closed_vocabulary_publishes_only_its_own_texts():
    hierarchy = NarrationHierarchy({"cut onion", "cut vegetables", "open fridge"})
    assert hierarchy.list_statements("cut onion", "") == ("cut onion", "cut vegetables")
    assert hierarchy.list_statements("open fridge", "") == ("open fridge",)
    assert not hierarchy.is_momentary("open fridge")
