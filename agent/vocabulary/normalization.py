"""Normalizing narrations, and formatting them as captions for SigLIP."""

import re
import unicodedata
from collections import Counter
from functools import cache

from agent.vocabulary.default import load_default_entries

MAX_CHARACTERS = 200

_SUBJECT_TAG = re.compile(r"^\s*#\s*c\b\s*(?:c\b)?", re.IGNORECASE)
_OTHER_PERSON_TAG = re.compile(r"^\s*#\s*[oO]\s+[A-Z]\b")
_TRAILING_UNSURE_TAG = re.compile(
    r"(?:\b(?:with|on|in|to|from|of|at|into|onto)\s+)?(?:\b(?:the|an?|some)\s+)?#\s*unsure\W*$", re.IGNORECASE
)
_EGO4D_MARKER = re.compile(r"^C |^\s*#\s*(?i:cc?|o)\b|#\s*(?i:unsure|summary)")
_TAG = re.compile(r"#\s*unsure|#[^\W\d]+", re.IGNORECASE)
_EXPLICIT_SUBJECT = re.compile(r"(?:an?|the|i|he|she|they|we|someone|somebody|person|man|woman)\b(?!-)")
_PREPOSITIONS = frozenset(["in", "on", "at", "inside", "outside", "under", "with"])
_DOUBLES_FINAL_CONSONANT = re.compile(r"(?:un|re(?=[^aeiou]))?(?:[^aeiou]|qu)*[aeiou][^aeiouwxy]")
_ANSI_COLOR = re.compile(r"\x1b\[[\d;]*m")
_WORD = re.compile(r"[^\W\d_]+")
_ENGLISH_VERB_SUFFIX = re.compile(r"(?:(?:ate|i[sz]e)s?|if(?:y|ies))$")
_ENGLISH_FUNCTION_WORDS = frozenset(["the", "with", "from", "into", "onto", "and", "up", "off", "out", "down"])
# German and Dutch put the infinitive last, after a noun that may be spelled like an English verb: "butter schmelzen".
_INFINITIVE_SUFFIX = re.compile(r"e[lr]?n$")


def normalize_text(text: str) -> str:
    """Return lower-case NFC text without Ego4D tags, control characters, outer punctuation or extra spaces.

    Hashtags are removed only from text in Ego4D's notation, so "check #valve" is unchanged.
    """
    if _EGO4D_MARKER.search(text):
        text = _OTHER_PERSON_TAG.sub("someone", text.removeprefix("C "))  # "C" is Ego4D's name for the wearer.
        text = _TAG.sub(" ", _TRAILING_UNSURE_TAG.sub("", _SUBJECT_TAG.sub("", text)))
    if not text.isprintable():
        text = _ANSI_COLOR.sub("", text)
        text = "".join(char if char.isprintable() else " " for char in text if unicodedata.category(char) != "Cf")
    # A leading apostrophe is a spreadsheet's formula escape.
    return " ".join(unicodedata.normalize("NFC", text).lower().split()).lstrip(" .,;!'").rstrip(" .,;!")


def to_gerund(verb: str) -> str:
    """Convert "cut", "cuts" or "cutting" to "cutting". SigLIP tolerates the few that these rules misspell."""
    stem, hyphen, verb = verb.rpartition("-")
    if re.search(r"[aeiouy].*ing$", verb) or verb in _PREPOSITIONS or not (verb.isascii() and verb.isalpha()):
        return stem + hyphen + verb
    verb = re.sub(r"(?<=..)ies$", "y", verb) if verb != "unties" else "untie"
    verb = re.sub(r"(?:(?<=ss|sh|ch|go|do)|(?<=x))es$|(?<=[^su])s$", "", verb)
    if verb.endswith("ie"):
        verb = verb[:-2] + "y"
    elif re.search(r".[^eoy]e$", verb):
        verb = verb[:-1]
    elif _DOUBLES_FINAL_CONSONANT.fullmatch(verb):
        verb += verb[-1]
    return f"{stem}{hyphen}{verb}ing"


def to_gerund_phrase(narration: str) -> str:
    """Convert "cut onion" to "cutting onion". Text that does not start with an English verb is returned unchanged."""
    return _inflect_first_word(narration) if _starts_with_english_verb(narration) else narration


def format_caption(narration: str, template: str) -> str:
    """SigLIP was trained on captions, so "a person cutting onion." matches far better than "cut onion".

    The template is English, so it is not applied to text without an English word.
    """
    if _EXPLICIT_SUBJECT.match(narration) or _load_english_words().isdisjoint(_WORD.findall(narration)):
        return f"{narration}."
    return template.format(_inflect_first_word(narration))


@cache
def load_verb_lemmas() -> dict[str, str]:
    """Map the base, -s and -ing forms of the default vocabulary's verbs to the base form."""
    counts = Counter(entry.text.partition(" ")[0] for entry in load_default_entries())
    counts["handle"] += 1  # Only the hierarchy's general statements use it.
    verbs = sorted(counts, key=counts.__getitem__)  # The most frequent wins: "putting" is "put", not "putt".
    return {form: verb for verb in verbs for form in (f"{verb}s", to_gerund(verb))} | {verb: verb for verb in verbs}


@cache
def _load_english_words() -> frozenset[str]:
    """Return the words of the default vocabulary, with its verbs' inflections."""
    texts = {text for entry in load_default_entries() for text in (entry.text, entry.scene)}
    return frozenset(_WORD.findall(" ".join([*texts, *load_verb_lemmas()])))


def _inflect_first_word(narration: str) -> str:
    verb, space, rest = narration.partition(" ")
    return narration if _EXPLICIT_SUBJECT.match(narration) else to_gerund(verb) + space + rest


def _starts_with_english_verb(narration: str) -> bool:
    """A lexicon heuristic. It returns False for ambiguous text, because unchanged text is never misspelled."""
    verb, _, rest = narration.partition(" ")
    words, english_words = _WORD.findall(rest), _load_english_words()
    if not _ENGLISH_FUNCTION_WORDS.isdisjoint(words):
        return True
    if words and words[-1] not in english_words and _INFINITIVE_SUFFIX.search(words[-1]):
        return False
    if verb in load_verb_lemmas() or to_gerund(verb) in load_verb_lemmas():
        return True
    return bool(words and _ENGLISH_VERB_SUFFIX.search(verb)) and english_words.issuperset(words)
