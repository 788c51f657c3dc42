import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.upgrade.detail import add_detail, select_phrase

KITCHEN = "The person is in a kitchen, surrounded by jars. There are green boards, an onion and a sewing machine."


@pytest.mark.parametrize(
    ("continuation", "description", "expected"),
    [
        ("cutting onion on a green board.", KITCHEN, "on a green board"),
        ("cutting onions with a sewing machine and a", KITCHEN, "with a sewing machine"),
        ("cutting onion in a sink on the board.", KITCHEN, "on the board"),
        ("cutting onion on a red board.", KITCHEN, "in a kitchen"),
        ("cutting onion on a green", KITCHEN, "in a kitchen"),
        ("cutting onion from an onion.", KITCHEN, "in a kitchen"),
        ("cutting onion, possibly on a board.", KITCHEN, "in a kitchen"),
        ("cutting onion. It is on a board.", KITCHEN, "in a kitchen"),
        ("", "The person is in a lush, green orchard, surrounded by trees.", "in a lush, green orchard"),
        ("", "The person is in a room with a mirror reflecting a rack.", "in a room with a mirror"),
        ("", "The person is in a small, cluttered shed, holding tools.", "in a small, cluttered shed"),
        ("", "The person is in a room, possibly in a school.", ""),
        ("", "The person is in the process of cooking.", ""),
        ("", "I see nothing in the image.", ""),
    ],
)
def test_phrase_needs_the_support_of_the_description(continuation, description, expected):
    assert select_phrase("cut onion", continuation, description) == expected


WORDS = st.sampled_from(["in", "on", "a", "the", "red", "board", "shed", "onion", "and", ",", ".", "\n", "<b>", "\x1b"])


@given(st.text(min_size=1), st.lists(WORDS).map(" ".join))
def test_detail_keeps_the_narration_and_adds_only_a_few_plain_words(narration, reply):
    class FakeGenerator:
        def describe(self, jpeg, prompt, max_tokens, prefill):
            return f"{prefill} {reply}"

    text = add_detail(FakeGenerator(), b"", narration)
    assert text.startswith(narration)
    added_words = text.removeprefix(narration).split()
    assert len(added_words) <= 8 and all(word.replace("-", "").rstrip(",").isalpha() for word in added_words)
