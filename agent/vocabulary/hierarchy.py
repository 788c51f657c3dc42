"""Entailment between narrations: "chop onion with knife" implies "cut onion", "cut vegetables" and "cut food".

The rules read a narration as `verb [object] [preposition complement]`. Their data is in hierarchy.toml.
"""

import re
import tomllib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from agent.vocabulary.default import load_default_texts
from agent.vocabulary.normalization import to_gerund_phrase

_PREPOSITIONS = (
    "in|into|on|onto|from|out of|off|to|with|over|under|through|at|for|around|along|by|behind|beside|inside|between"
    "|across|against|toward|towards|near|past|up|down|out|away|back|together|apart"
)
_ACTION = re.compile(
    r"(?P<verb>(?:turn|switch|put|take) (?:on|off)|\S+(?: (?:up|down|away|out(?! of)))?)"
    rf"(?: (?!(?:{_PREPOSITIONS})\b)(?P<object>.+?))??"
    rf"(?: (?P<preposition>{_PREPOSITIONS})(?: (?P<complement>.+))?)?"
)
_OPENING_SIGNS = {"open": 1, "close": -1}
_SWITCHING_VERBS = frozenset(["turn on", "turn off", "switch on", "switch off"])
_TRANSFER_VERBS = frozenset(["pick up", "put down", "put on", "take off", "take out", "put away"])
# Without a place, as in "take medicine", these are not transfers.
_PLACING_VERBS = frozenset(["take", "put", "place"])
_PLACE_PREPOSITIONS = frozenset(["in", "into", "on", "onto", "from", "out of", "off", "under", "over", "back"])
_FIXTURE_VERBS = frozenset(["look", "search", "press", "adjust", "set", "turn", "cook", "light"])
_BODY_PARTS = frozenset(["hand", "hands", "foot", "feet", "finger", "fingers", "arm", "arms", "eyes", "mouth", "head"])


@dataclass(frozen=True, slots=True)
class _Rules:
    fixtures: list[str]
    momentary_verbs: list[str]
    complement_verbs: list[str]
    animate_objects: list[str]
    synonyms: dict[str, str]
    verb_categories: dict[str, list[str]]
    categories: dict[str, list[str]]
    scenes: dict[str, str]


@dataclass(frozen=True, slots=True)
class _Action:
    verb: str
    object: str
    preposition: str
    complement: str

    @property
    def has_direction(self) -> bool:
        """Whether the opposite action looks the same in a still frame, as with opening and closing."""
        if not self.object or self.object in _BODY_PARTS:
            return False
        if self.verb in _PLACING_VERBS:
            return self.preposition in _PLACE_PREPOSITIONS
        return self.verb in _OPENING_SIGNS or self.verb in _SWITCHING_VERBS or self.verb in _TRANSFER_VERBS


class NarrationHierarchy:
    """The statements that one vocabulary may publish.

    A vocabulary that extends the default one publishes general statements that it does not list. Any other is closed:
    it publishes only its own texts.
    """

    def __init__(self, texts: Collection[str], removed_texts: Collection[str] = ()) -> None:
        self._texts = texts
        self._removed_texts = removed_texts
        self._default_texts = load_default_texts()
        self.is_closed = 2 * sum(text in texts for text in self._default_texts) < len(self._default_texts)

    def is_publishable(self, statement: str) -> bool:
        is_excluded = self.is_closed or statement in self._default_texts or statement in self._removed_texts
        return statement in self._texts or not is_excluded

    def list_statements(self, text: str, scene: str) -> tuple[str, ...]:
        """Return the statements that the narration `text` in `scene` implies, finest first, without guesses."""
        statements = dict.fromkeys([text, *generalize_narration(text), self._get_summary(scene)])
        return tuple(text for text in statements if text and self.is_publishable(text) and not self.is_guess(text))

    def is_guess(self, text: str) -> bool:
        """Return whether `text` is a built-in narration with a direction, for which a still frame is no evidence."""
        return self.is_momentary(text) and _parse_action(text).has_direction

    def is_detail(self, statement: str) -> bool:
        """Return whether a built-in statement names a held object, a brief action or one member of a category."""
        if self.is_closed or (statement in self._texts and statement not in self._default_texts):
            return False
        return _is_detail(statement)

    def is_momentary(self, text: str) -> bool:
        """Return whether `text` is a built-in narration of an action that is over within a second or two."""
        return text in _load_momentary_texts() and not self.is_closed

    def _get_summary(self, scene: str) -> str:
        """A scene that is not built in is summarized by a narration that names it: "weld pipe" for "welding pipe"."""
        if summary := _load_rules().scenes.get(scene):
            return summary
        gerund, space, rest = scene.partition(" ")
        stems = (gerund[:-3], gerund[:-3] + "e", gerund[:-4])
        texts = (text for stem in stems if (text := stem + space + rest) in self._texts)
        return next((text for text in texts if to_gerund_phrase(text) == scene), "")


def generalize_narration(text: str) -> Iterator[str]:
    """Yield the more general statements that `text` implies, finest first."""
    rules, action = _load_rules(), _parse_action(text)
    verb = rules.synonyms.get(action.verb, action.verb)
    categories = _find_categories(action.object)
    if action.object and not action.has_direction:
        if action.complement and verb not in rules.complement_verbs:
            yield f"{action.verb} {action.object}"
        yield from (f"{verb} {category}" for category in categories if category in rules.verb_categories.get(verb, ()))
    object_fixture = _find_fixture(action.object)
    if action.object and verb in _SWITCHING_VERBS:
        yield f"operate {action.object}"
    elif not object_fixture and (action.has_direction or (categories and verb in rules.verb_categories)):
        yield f"{'hold' if action.object in rules.animate_objects else 'handle'} {action.object}"
    fixture = object_fixture or _find_fixture(action.complement)
    if fixture and (action.has_direction or verb in _FIXTURE_VERBS):
        yield f"use {fixture}"


def parse_verb(text: str) -> str:
    """Return the verb with its particle, as in "pick up"."""
    return _parse_action(text).verb


def get_opening_sign(text: str) -> int:
    """Return 1 if `text` opens something, -1 if it closes something, and otherwise 0."""
    return _OPENING_SIGNS.get(text.partition(" ")[0], 0)


def _parse_action(text: str) -> _Action:
    match = _ACTION.fullmatch(text)
    return _Action(**match.groupdict("")) if match else _Action(text, "", "", "")


@lru_cache(maxsize=4096)
def _is_detail(statement: str) -> bool:
    rules, action = _load_rules(), _parse_action(statement)
    names_member = action.object not in rules.categories and bool(_find_categories(action.object))
    is_detail = names_member or action.verb in ("handle", *rules.momentary_verbs)
    return is_detail and statement not in rules.scenes.values()


def _find_fixture(phrase: str) -> str:
    """Match a fixture, a kind of one such as "front door", or a part of one such as "fridge drawer"."""
    return next((name for name in _load_rules().fixtures if f" {name} " in f" {phrase} "), "")


def _find_categories(phrase: str) -> list[str]:
    """Return the category of `phrase` and the category of that, if they exist."""
    category_by_noun = _load_category_by_noun()
    category = category_by_noun.get(phrase) or category_by_noun.get(phrase.rpartition(" ")[2])
    return list(filter(None, [category, category_by_noun.get(category or "")]))


@cache
def _load_rules() -> _Rules:
    return _Rules(**tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")))


@cache
def _load_category_by_noun() -> dict[str, str]:
    return {
        form: category
        for category, nouns in _load_rules().categories.items()
        for noun in nouns
        for form in (noun.removesuffix("s"), noun, f"{noun}s", f"{noun}es")
    }


@cache
def _load_momentary_texts() -> frozenset[str]:
    rules = _load_rules()
    actions = {text: _parse_action(text) for text in load_default_texts().difference(rules.scenes.values())}
    return frozenset(
        text for text, action in actions.items() if action.has_direction or action.verb in rules.momentary_verbs
    )
