"""Query parsing: the time filter, and the action or object that a query names."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from itertools import pairwise

from agent.errors import NarratorError
from agent.journal.reader import JournalFilter
from agent.search.lemmas import lemmatize_word
from agent.search.words import (
    ARTICLES,
    GENERIC_VERBS,
    HANDLING_WORDS,
    PREPOSITIONS,
    PRONOUNS,
    STOP_WORDS,
    stem_word,
    tokenize,
)
from agent.utils.timeparse import extract_time_range
from agent.vocabulary.normalization import load_verb_lemmas, to_gerund

MAX_QUERY_LENGTH = 1000

# After an article these are nouns, although they are spelled like a stop word or a verb.
_NOUN_HOMOGRAPHS = frozenset(["can", "saw", "log", "back", "pick", "handle", "leaves"])
_MAIN_VERB_HAVE_PATTERN = re.compile(rf"\bdid (?:{'|'.join(PRONOUNS)}) (have)\b")
_ADVERBS = frozenset(["ever", "just", "already", "last", "first", "really", "actually"])
PREPARATION_STEMS = frozenset(["make", "prepar", "cook", "bake"])
_PARTICLE_ON_PATTERN = re.compile(r"\b(?:turn|switch|put|tr[yi])\w* (?:on\b|.*\bon\W*$)")
# These look like their opposites, and a user who asks about them relies on the answer.
_FINAL_ACTION_PATTERN = re.compile(
    r"\b(?:(?:turn|switch|power)\w* .*?\boff|clos(?:e|ed|ing)|shut|lock(?:ed|ing)?|unplug\w*|put\w* .*?\bback)\b"
)
_STATE_PATTERN = re.compile(
    r"(?:\b(?:leave|left)|^\W*(?:is|are|was|were) (?:the|my)) .*\b(?:on|off|open|closed|shut|running|(?:un)?locked)\W*$"
)
# In one image, these look like their opposites too.
_DIRECTION_PATTERN = re.compile(
    r"\b(?:(?:turn|switch|power)\w* .*?\b(?:on|up|down)"
    r"|(?:put\w*|plac\w+|take|took|taking) .*?\b(?:in|into|from|out|away))\b"
)
_PRESENT_TENSE_PATTERN = re.compile(rf"\W*(?:am|is|are) (?:the )?(?:{'|'.join(PRONOUNS)}) (?:still )?\w+ing\b")
_PRESENT_DURATION = timedelta(minutes=2)


@dataclass(frozen=True, slots=True)
class Subject:
    """The action or the object that a query names."""

    verb: str | None
    phrase: str
    """The subject as a narration: "where did she put the keys?" gives "put keys"."""
    keywords: tuple[str, ...]
    """What a conclusive match must contain."""
    required_keywords: tuple[str, ...]
    """What any match must contain: `keywords` without `HANDLING_WORDS`, unless there are no others."""
    names_final_state: bool
    """True for "turn off", "close", "lock" and the like, and if `is_state` is."""
    is_state: bool
    """True for "is the oven off" and "leave the door open", which a later action may have changed."""
    has_direction: bool
    """True for "turn on", "put milk in fridge" and the like, and if `names_final_state` is."""

    @property
    def gerund_phrase(self) -> str:
        verb, separator, rest = self.phrase.partition(" ")
        return f"{to_gerund(verb)}{separator}{rest}"

    def get_stems(self, keyword: str) -> frozenset[str]:
        """Return the stems that stand for `keyword`. With an object, "make", "cook" and "bake" are synonyms."""
        stem = stem_word(keyword)
        if stem not in PREPARATION_STEMS or len(self.keywords) == 1:
            return frozenset([stem])
        # "prepare vegetables" is no evidence that they were cooked.
        return PREPARATION_STEMS - {"prepar"} if stem in ("cook", "bake") else PREPARATION_STEMS


def parse_subject(text: str) -> Subject | None:
    """Return None if `text`, which is in lower case, has only stop words."""
    tokens = tokenize(text)
    nouns = {token for article, token in pairwise(tokens) if article in ARTICLES and token in _NOUN_HOMOGRAPHS}
    lemmas = {token: token if token in nouns else lemmatize_word(token) for token in tokens}
    exceptions = nouns | set(_MAIN_VERB_HAVE_PATTERN.findall(text))
    indices = [index for index, token in enumerate(tokens) if token in exceptions or token not in STOP_WORDS]
    while len(indices) > 1 and lemmas[tokens[indices[0]]] in ("do", "go") and _is_verb(tokens, indices[1]):
        del indices[0]  # "do I wash up", "go shopping"
    content_words = [tokens[index] for index in indices]
    keywords = [word for word in content_words if word in nouns or lemmas[word] not in GENERIC_VERBS]
    if not keywords:
        return None
    required_keywords = [word for word in keywords if word in nouns or lemmas[word] not in HANDLING_WORDS] or keywords
    words = [word for word in tokens[indices[0] : indices[-1] + 1] if word in content_words or word in PREPOSITIONS]
    verb = words.pop(0) if _is_verb(tokens, indices[0]) else None
    is_state = bool(_STATE_PATTERN.search(text))
    names_final_state = is_state or bool(_FINAL_ACTION_PATTERN.search(text))
    return Subject(
        verb,
        " ".join([lemmas[verb] if verb else "handle", *words]),
        (*keywords, "on") if _PARTICLE_ON_PATTERN.search(text) else tuple(keywords),
        tuple(required_keywords),
        names_final_state,
        is_state,
        has_direction=names_final_state or bool(_DIRECTION_PATTERN.search(text)),
    )


def apply_time_filter(
    text: str, filters: JournalFilter, now: datetime, zone: tzinfo | None = None
) -> tuple[str, JournalFilter]:
    """Validate `text`, and return it without a time such as "yesterday", which narrows `filters` instead.

    So does the present tense, as in "is she cooking?".
    """
    if len(text) > MAX_QUERY_LENGTH:
        raise NarratorError(f"The text is over {MAX_QUERY_LENGTH:,} characters. Shorten it.")
    if not tokenize(text):
        raise NarratorError('The text has no words. Write something like "where did I use the drill".')
    last_day = min(filters.until - timedelta(milliseconds=1), now).astimezone(zone).date() if filters.until else None
    text, time_range = extract_time_range(text, now, zone, last_day)
    since = max(filter(None, (filters.since, time_range.since)), default=None)
    until = min(filter(None, (filters.until, time_range.until)), default=None)
    if not until and _PRESENT_TENSE_PATTERN.match(text.lower()):
        since = max(filter(None, (since, now - _PRESENT_DURATION)))
    if since and until and since >= until:
        raise NarratorError("The time in the text is outside the range of since and until. Give only one of them.")
    return text, replace(filters, since=since, until=until)


def _is_verb(tokens: list[str], index: int) -> bool:
    """A word is a verb after a pronoun. Elsewhere, a lone "drill" is a noun, unlike "drilling" and "drill hole"."""
    token, previous = tokens[index], tokens[max(0, index - 2) : index]
    if previous and previous[-1] in ARTICLES | PREPOSITIONS - {"to"}:
        return False
    if previous and (previous[-1] in PRONOUNS or (previous[0] in PRONOUNS and previous[-1] in _ADVERBS)):
        return True
    lemma, has_object = lemmatize_word(token), index + 1 < len(tokens)
    return (token.endswith("ing") or has_object) and (lemma in GENERIC_VERBS or lemma in load_verb_lemmas())
