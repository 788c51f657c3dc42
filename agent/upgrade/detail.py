"""The `detail` query: a retrieved narration, extended by a generated phrase."""

import re
from typing import TYPE_CHECKING

from agent.vocabulary.normalization import to_gerund_phrase

if TYPE_CHECKING:
    from agent.llm.base import TextGenerator

MIN_DETAIL_CONFIDENCE = 0.35
"""A less confident narration gets no detail: the vision model tends to misread the same images as the encoder."""

_MAX_REPLY_CHARACTERS = 2000
_PLACE_PROMPT = "Describe the place and the objects in it."
_ACTION_PROMPT = "What is the person doing, and where? Answer in one short sentence."

_FUNCTION_WORD = (
    r"(?:an?|the|their|his|her|its|and|or|but|that|which|where|while|as|is|are|of|to|by|for|in|on|at|with|from|into"
    r"|onto|under|over|inside|near|next|behind|beside|possibly|likely|probably|perhaps|specifically)\b"
)
_PARTICIPLE_CLAUSE = rf"(?:[a-z]+(?:ing|ed)|made|full) {_FUNCTION_WORD}"
_CONTENT_WORD = rf"(?!{_FUNCTION_WORD})[a-z]+(?:-[a-z]+)?"
# The comma in "a lush, green orchard" does not end the phrase, and the one in "a kitchen, surrounded by" does.
_PHRASE_END = rf"(?=[.;:!]|,? (?:{_FUNCTION_WORD}|{_PARTICIPLE_CLAUSE})(?<! of)|, [a-z]+ing\b)"
_NOUN_PHRASE = rf"(?:an?|the) {_CONTENT_WORD}(?:,? {_CONTENT_WORD}){{0,2}}?{_PHRASE_END}"
_PREPOSITIONAL_PHRASE = re.compile(rf"\b(?:in|on|at|with|from|into|under|over) {_NOUN_PHRASE}")
_PLACE_PHRASE = re.compile(rf"\bin (?:a room with )?{_NOUN_PHRASE}")
# These nouns refer to the image, or say nothing about it.
_BLOCKED_NOUNS = frozenset(["image", "photo", "picture", "scene", "foreground", "background", "room", "person", "hand"])


def add_detail(generator: TextGenerator, jpeg: bytes, narration: str) -> str:
    """Return `narration`, followed by a prepositional phrase about the image if there is a supported one.

    A small model continues "washing plate" with "in a sink" whether or not it sees a sink. As a self-consistency check,
    the continuation counts only if a description that was made without the narration has the same words. Otherwise
    the phrase is the place that this description names.
    """
    description = generator.describe(jpeg, _PLACE_PROMPT, 32, "The person is in")
    continuation = generator.describe(jpeg, _ACTION_PROMPT, 12, f"The person is {to_gerund_phrase(narration)}")
    phrase = select_phrase(narration, continuation, description)
    return f"{narration} {phrase}" if phrase else narration


def select_phrase(narration: str, continuation: str, description: str) -> str:
    """Return the first phrase of `continuation` that `description` supports, or else the place, or else ""."""
    continuation, description = (text[:_MAX_REPLY_CHARACTERS].lower() for text in (continuation, description))
    described_words, known_words = _extract_words(description), _extract_words(narration) | _BLOCKED_NOUNS
    phrases = _PREPOSITIONAL_PHRASE.findall(_get_first_clause(continuation))
    phrases += _PLACE_PHRASE.findall(_get_first_clause(description))[:1]
    for phrase in phrases:
        noun = _extract_words(phrase.split()[-1])
        if _extract_words(phrase) <= described_words and not noun <= known_words:
            return str(phrase)
    return ""


def _get_first_clause(text: str) -> str:
    """Cut `text` at the end of its first sentence, or where it starts to speculate."""
    return re.sub(r"(?s)(?:\.|,? (?:possibly|likely|probably|perhaps)\b).*", ".", text)


def _extract_words(text: str) -> set[str]:
    """Return the content words, without a plural s."""
    return {word.removesuffix("s") for word in re.findall(rf"\b{_CONTENT_WORD}", text)}
