"""Classification of a question by pattern: what it asks about, and whether a journal can decide it."""

import re
from dataclasses import dataclass
from typing import Literal

from agent.search.query_parser import Subject, parse_subject
from agent.search.words import ARTICLES, PRONOUNS, STOP_WORDS
from agent.vocabulary.normalization import load_verb_lemmas

_PRONOUN = f"(?:{'|'.join(PRONOUNS)})"
_ARTICLE = f"(?:{'|'.join(ARTICLES)})"
_NUMBER = r"(?:\d+|two|three|four|five|six|seven|eight|nine|ten|fifteen|twenty|thirty|several|a few)"

_ORDER_PATTERN = re.compile(r"\b(after|before)\b")
_TIME_OR_COUNT_PATTERN = re.compile(r"^\W*when\b|\bwhat time\b|\bhow (?:long|often|many times|much time)\b")
_DURATION_PATTERN = re.compile(r"\bhow many (?:hours|minutes|seconds)\b")
_YES_NO_PATTERN = re.compile(r"^\W*(?:did|was|were|have|has|had|do|does|am|is|are)(?:n'?t)?\b|\b(?:whether|if)\b")
_NEGATION_PATTERN = re.compile(r"\b(?:not|never|no|without|forg[eo]t(?:ten)?|skip(?:ped)?|miss(?:ed)?|fail(?:ed)?)\b")
_SUMMARY_PATTERN = re.compile(r"\b(?:mostly|mainly|overall|overview|summar\w+|primary|purpose|goal|about)\b")
_UNANSWERABLE_PATTERN = re.compile(
    r"\b(?:why|who|whose|colou?rs?|brand|size|how (?:many|much)(?! times?\b)|enough|properly|correctly)\b"
)
_QUANTITY_PATTERN = re.compile(
    r"\b(?:(?:(?:more|less) than|at least|over|under) )?"
    rf"(?:(?:{_NUMBER}|one|half an|an?) (?:times|seconds?|min(?:ute)?s?|hours?)|{_NUMBER}|twice|(?<=than )once"
    r"|(?<!at )all|every|both)\b"
)
_OTHER_PERSON_PATTERN = re.compile(rf"\W*did (?:{_ARTICLE} )?(?P<person>\w+) (?P<predicate>(?P<verb>\w+).*)")
_ACTIVITY_PATTERN = re.compile(
    r"\b(?:do|doing|done|up to|happen\w*|going on|work(?:ing)? on|spen[dt]|activit\w+|recap|describe)\b"
)
_FIRST_PATTERN = re.compile(r"\b(?:first|start|beginning)\b")
_LAST_PATTERN = re.compile(r"\b(?:last|latest|just|now|end)\b")
_DISH_PATTERN = re.compile(
    rf"\W*(?:what|which) (?:(?:kind|sort|type) of )?(?:(?:dish|meal|food|recipe)(?:e?s)? (?:did|was|am|is|has|have)"
    rf" {_PRONOUN} (?:ma[kd]|cook|prepar)|(?:did|was|am|is) {_PRONOUN} cook)\w*\W*"
)
# Words that state the type of the answer, such as "tool" in "what tool did I use", and are not part of the subject.
_QUESTION_WORDS_PATTERN = re.compile(
    r"\b(?:what|which) (?:(?:kinds?|sorts?|types?) of )?\w+(?= (?:did|was|were|do|have|had)\b)"
    r"|\b(?:up to|going on|the (?:start|beginning|end))\b"
)

QuestionKind = Literal["dish", "order", "occurrences", "subject", "first", "last", "summary", "unknown"]


@dataclass(frozen=True, slots=True)
class Question:
    kind: QuestionKind
    subject: Subject | None
    anchor: Subject | None
    """In a question of order, the action that follows "after" or "before"."""
    is_after_anchor: bool
    is_yes_no: bool
    mentions_summary: bool
    undecidable_reason: str | None
    """Why the answer is "Cannot tell", whatever the evidence."""


def parse_question(text: str) -> Question:
    """`text` must not contain a time filter."""
    text = _DURATION_PATTERN.sub("how long", text.lower())
    is_yes_no, is_dish = bool(_YES_NO_PATTERN.search(text)), bool(_DISH_PATTERN.fullmatch(text))
    predicate = _find_other_person_predicate(text)
    content = _QUESTION_WORDS_PATTERN.sub("", f"did i {predicate}" if predicate else text)
    content, negation_count = _NEGATION_PATTERN.subn("", content)
    content, quantity_count = _QUANTITY_PATTERN.subn("", content) if is_yes_no else (content, 0)
    subject_text, order, anchor_text = [*_ORDER_PATTERN.split(content, maxsplit=1), "", ""][:3]
    subject, anchor = parse_subject(subject_text), parse_subject(anchor_text)
    mentions_summary = bool(_SUMMARY_PATTERN.search(text))

    kind: QuestionKind = "unknown"
    if is_dish:
        kind = "dish"
    elif anchor:
        kind = "order"
    elif subject:
        kind = "occurrences" if quantity_count or _TIME_OR_COUNT_PATTERN.search(text) else "subject"
    elif mentions_summary or _ACTIVITY_PATTERN.search(text):
        kind = "first" if _FIRST_PATTERN.search(text) else "last" if _LAST_PATTERN.search(text) else "summary"

    reason = None
    if _UNANSWERABLE_PATTERN.search(text):
        reason = "The log does not record that."
    elif negation_count:
        reason = "The log cannot prove that something did not happen."
    elif predicate:
        reason = "The log does not record who did something."
    elif quantity_count:
        reason = "The log's counts and durations are only estimates."
    return Question(kind, subject, anchor, order == "after", is_yes_no, mentions_summary, reason)


def _find_other_person_predicate(text: str) -> str | None:
    """Return "use the stove" for "did my son use the stove", and None if `text` asks about the wearer."""
    match = _OTHER_PERSON_PATTERN.match(text)
    if match and match["person"] not in STOP_WORDS and match["verb"] in load_verb_lemmas():
        return match["predicate"]
    return None
