"""The evidence for an answer, and the phrases that template answers share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from agent.journal.segments import Segment
from agent.vocabulary.normalization import to_gerund_phrase

MAX_CITED_SEGMENTS = 8

Certainty = Literal["likely", "possibly", "no_evidence", "cannot_tell"]


@dataclass(frozen=True, slots=True)
class AnswerEvidence:
    statement: str
    """A template answer, computed from the journal alone."""
    segments: Sequence[Segment]
    certainty: Certainty
    confidence: float | None = None
    exact: bool = True
    """The statement is a time, count, percentage, order or confirmation, which a small model must not rephrase."""


NO_EVIDENCE = AnswerEvidence("The log holds no answer to that.", [], "no_evidence")
EMPTY_RANGE = AnswerEvidence("Cannot tell. Nothing was narrated in that time.", [], "cannot_tell")


def format_activities(segments: Iterable[Segment], conjunction: str = "and") -> str:
    phrases = (segment.text.lower() if segment.activity else to_gerund_phrase(segment.text) for segment in segments)
    return format_list(phrases, conjunction)


def format_list(items: Iterable[str], conjunction: str) -> str:
    *leading, last = dict.fromkeys(items)
    return f"{', '.join(leading)} {conjunction} {last}" if leading else last
