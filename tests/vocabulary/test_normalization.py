import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.vocabulary.default import load_default_entries
from agent.vocabulary.normalization import format_caption, normalize_text, to_gerund, to_gerund_phrase


@pytest.mark.parametrize(
    ("raw_text", "expected"),
    [
        ("#C C puts the cup on the table.", "puts the cup on the table"),
        ("#c c  Opens   the door", "opens the door"),
        ("#C C sprays the toy with #unsure", "sprays the toy"),
        ("#C cleans the #unsure shelf", "cleans the shelf"),
        ("C cuts onion", "cuts onion"),
        ("#O O waves", "someone waves"),
        ("#O man X opens the door", "man x opens the door"),
        ("\x1b[1;32mcut onion\x1b[0m", "cut onion"),
        ("#C C opens the #unknown box", "opens the box"),
        ("Check pump #3 and #valve", "check pump #3 and #valve"),
        ("use drill #2", "use drill #2"),
        ("saute\u0301\u00a0oni\u200bon\x1b", "saut\u00e9 onion"),
    ],
)
def test_normalize_text_removes_tags_and_control_characters(raw_text, expected):
    assert normalize_text(raw_text) == expected


@settings(max_examples=300)
@given(st.text())
def test_normalize_text_returns_one_printable_line(text):
    normalized = normalize_text(text)
    assert normalized.isprintable()
    assert normalized == " ".join(normalized.split())


@pytest.mark.parametrize(
    "pair",
    [
        *("cut cutting", "cuts cutting", "cutting cutting", "take taking", "open opening", "washes washing"),
        *("press pressing", "tie tying", "carries carrying", "unplug unplugging", "bring bringing", "hoe hoeing"),
        *("stir-fry stir-frying", "mix mixing", "uses using", "squat squatting", "read reading"),
    ],
)
def test_to_gerund_inflects_verbs(pair):
    verb, expected = pair.split()
    assert to_gerund(verb) == expected


def test_format_caption_keeps_an_explicit_subject():
    assert format_caption("cut onion", "a person {}.") == "a person cutting onion."
    assert format_caption("the dog barks", "a person {}.") == "the dog barks."


@pytest.mark.parametrize(
    "text",
    [
        *("gurke schneiden", "butter schmelzen", "hose b\u00fcgeln", "kochen", "teller in den schrank stellen"),
        *("cortar pan", "laver la vaisselle", "tagliare le cipolle", "uien snijden", "\u5207\u83dc"),
    ],
)
def test_to_gerund_phrase_keeps_other_languages_unchanged(text):
    assert to_gerund_phrase(text) == text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("feed gecko", "feeding gecko"),
        ("puts the cup down", "putting the cup down"),
        ("defenestrate piano", "defenestrating piano"),
        ("deburr flange with file", "deburring flange with file"),
    ],
)
def test_to_gerund_phrase_inflects_english_outside_the_default_vocabulary(text, expected):
    assert to_gerund_phrase(text) == expected


def test_every_default_narration_is_recognized_as_english():
    for text in {entry.text for entry in load_default_entries()}:
        assert format_caption(text, "{}.") == f"{to_gerund_phrase(text)}."


def test_format_caption_keeps_other_languages_unchanged():
    assert format_caption("gurke schneiden", "a person {}.") == "gurke schneiden."
