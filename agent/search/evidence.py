"""Collecting the evidence for a question from the journal, and stating it in a template answer."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain

from agent.journal.reader import JournalFilter, JournalReader
from agent.journal.segments import Segment, format_duration
from agent.search.moments import (
    MIN_LIKELY_CONFIDENCE,
    MIN_POSSIBLE_CONFIDENCE,
    Hit,
    Moment,
    merge_hits,
    pool_confidence,
)
from agent.search.query_parser import Subject, parse_subject
from agent.search.questions import Question
from agent.search.searcher import JournalSearcher
from agent.search.statements import (
    EMPTY_RANGE,
    MAX_CITED_SEGMENTS,
    NO_EVIDENCE,
    AnswerEvidence,
    Certainty,
    format_activities,
    format_list,
)
from agent.search.summaries import describe_boundary, describe_dish, summarize_period
from agent.search.word_matching import is_general
from agent.search.words import extract_stems
from agent.vocabulary.normalization import to_gerund_phrase

SEGMENT_BUDGET = 40_000
MAX_NEIGHBOR_COUNT = 3
MAX_NEIGHBOR_GAP_SECONDS = 600
_LISTED_MOMENT_COUNT = 3


def collect_evidence(
    question: Question,
    connection: sqlite3.Connection,
    filters: JournalFilter,
    searcher: JournalSearcher,
    *,
    summary_fallback: bool = False,
) -> AnswerEvidence:
    """With `summary_fallback`, an unanswered question about the whole period gets a summary for an LLM to interpret."""
    reader = JournalReader(connection, filters)
    if not reader.find_adjacent(1, forwards=True):
        return EMPTY_RANGE
    match question:
        case Question(kind="dish"):
            return describe_dish(reader)
        case Question(kind="first" | "last"):
            return describe_boundary(reader, first=question.kind == "first")
        case Question(kind="summary"):
            return summarize_period(connection, filters)
        case Question(anchor=Subject() as anchor):
            evidence = _describe_order(reader, searcher, question.subject, anchor, forwards=question.is_after_anchor)
        case Question(subject=Subject() as subject):
            support = _find_support(reader, searcher, subject)
            evidence = _describe_subject(support, with_occurrences=question.kind == "occurrences")
        case _:
            return replace(NO_EVIDENCE, certainty="cannot_tell")
    if summary_fallback and question.mentions_summary and evidence.certainty == "no_evidence":
        return replace(summarize_period(connection, filters), certainty="cannot_tell")
    return _add_verdict(question, evidence)


@dataclass(frozen=True, slots=True)
class _Support:
    """How well the journal supports a subject."""

    subject: Subject
    confidence: float
    moments: list[Moment]
    """The most certain ones, oldest first. If there is no evidence, these are only the nearest."""
    doubtful_count: int
    """The number of further moments that possibly show the subject."""
    is_truncated: bool
    is_narrated: bool
    """False if it is the images, and not the words, that give `certainty`."""

    @property
    def certainty(self) -> Certainty:
        return _get_certainty(self.confidence)

    def get_best_moments(self, count: int) -> list[Moment]:
        """Return the latest moment of each of the `count` best narrations."""
        latest_by_text = {moment.text: moment for moment in self.moments}
        return sorted(latest_by_text.values(), key=lambda moment: -moment.score)[:count]

    def select_narrated(self, moments: Sequence[Moment]) -> list[Moment]:
        return [moment for moment in moments if self.is_narrated and moment.matched_by != "image"]

    def format_actions(self, moments: Sequence[Moment], conjunction: str = "and") -> str:
        """Name the narrations that match in words or, if none does, the subject."""
        if narrated := self.select_narrated(moments):
            return f"The log has you {format_activities(narrated, conjunction)}"
        return f"The images suggest {self.subject.gerund_phrase}"


def _get_certainty(confidence: float) -> Certainty:
    if confidence >= MIN_LIKELY_CONFIDENCE:
        return "likely"
    return "possibly" if confidence >= MIN_POSSIBLE_CONFIDENCE else "no_evidence"


def _find_support(reader: JournalReader, searcher: JournalSearcher, subject: Subject) -> _Support:
    findings = searcher.find_evidence(reader, subject, SEGMENT_BUDGET)
    hits = list(chain(*findings.groups))
    # An activity of exactly this name gives the durations that `narrator report` does.
    activities = [hit for hit in hits if hit.segment.activity and _names_activity(subject, hit)]
    groups = [[hit] for hit in activities] if pool_confidence(activities) >= MIN_LIKELY_CONFIDENCE else None
    moments = sorted(map(merge_hits, groups or findings.groups or findings.related), key=Segment.get_sort_key)
    likely = [moment for moment in moments if moment.certainty == "likely"]
    possible = [moment for moment in moments if (moment.confidence or 0) >= MIN_POSSIBLE_CONFIDENCE]
    selected = moments if groups else likely or possible or moments
    confidence, word_confidence = pool_confidence(hits), pool_confidence([hit for hit in hits if hit.source == "words"])
    is_narrated = _get_certainty(word_confidence) == _get_certainty(confidence)
    doubtful_count = max(0, len(possible) - len(selected))
    return _Support(subject, confidence, selected, doubtful_count, findings.is_truncated, is_narrated)


def _names_activity(subject: Subject, hit: Hit) -> bool:
    label = parse_subject(hit.segment.text.lower())
    return label is not None and extract_stems(" ".join(label.keywords)) <= extract_stems(" ".join(subject.keywords))


def _add_verdict(question: Question, evidence: AnswerEvidence) -> AnswerEvidence:
    """Start the statement with the answer to a yes-or-no question, or with the doubt about any other."""
    is_yes_no, subject, statement = question.is_yes_no, question.subject, evidence.statement
    reason = question.undecidable_reason
    # "No" is as unsafe here as "Yes" is: "did I leave the stove on?".
    if not reason and subject and subject.names_final_state and evidence.certainty != "likely":
        reason = "The log does not tell on from off, or open from closed."
    if not reason:
        prefix = {
            "likely": "Yes." if is_yes_no else "",
            "possibly": "Possibly.",
            "no_evidence": "No, not as far as the log shows." if is_yes_no else NO_EVIDENCE.statement,
        }[evidence.certainty]
        return replace(evidence, statement=f"{prefix} {statement}".strip(), exact=evidence.exact or is_yes_no)
    return AnswerEvidence(f"Cannot tell. {reason} {statement}".strip(), evidence.segments, "cannot_tell")


def _describe_subject(support: _Support, *, with_occurrences: bool = False) -> AnswerEvidence:
    moments, subject = support.moments, support.subject
    if support.certainty == "no_evidence":
        nearest = [moment for moment in support.get_best_moments(_LISTED_MOMENT_COUNT) if moment.matched_by != "image"]
        statement = f"The nearest it has is {format_activities(nearest)}." if nearest else ""
        return AnswerEvidence(statement, nearest, "no_evidence", support.confidence)
    if subject.names_final_state and support.certainty != "likely":
        return AnswerEvidence(f"The last sign of either is on {moments[-1].format_time()}.", moments[-1:], "possibly")
    best = support.get_best_moments(MAX_CITED_SEGMENTS)
    if with_occurrences:
        statement = f"{support.format_actions(best[:_LISTED_MOMENT_COUNT], 'or')} {_format_occurrences(support)}"
        cited = moments if len(moments) <= MAX_CITED_SEGMENTS else [moments[0], *moments[1 - MAX_CITED_SEGMENTS :]]
        return AnswerEvidence(statement, cited, support.certainty, support.confidence)
    if narrated := support.select_narrated(best):
        actions = {"", *(to_gerund_phrase(moment.text) for moment in narrated)}
        # A confirmation must not state the scene of a general narration, which is only a guess.
        stated = [moment for moment in narrated if support.certainty != "likely" or not is_general(moment.text)]
        scenes = [moment.scene for moment in stated if moment.scene not in actions]
        clause = f", while {format_list(scenes, 'or')}" if scenes else ""
    else:
        logged = format_activities(best[:_LISTED_MOMENT_COUNT])
        clause = ", and so does the log" if logged == subject.gerund_phrase else f", where the log has {logged}"
    statement = f"{support.format_actions(best)}{clause}."
    return AnswerEvidence(statement, best, support.certainty, support.confidence, exact=not narrated)


def _describe_order(
    reader: JournalReader,
    searcher: JournalSearcher,
    subject: Subject | None,
    anchor_subject: Subject,
    *,
    forwards: bool,
) -> AnswerEvidence:
    """Describe what came just after or before the best and latest `anchor_subject`: anything, or `subject`."""
    anchors = _find_support(reader, searcher, anchor_subject)
    if anchors.certainty == "no_evidence":
        return _describe_subject(anchors)
    anchor = max(reversed(anchors.moments), key=lambda moment: round(moment.score, 1))
    activity = anchor_subject.gerund_phrase if anchor.matched_by == "image" else format_activities([anchor])
    direction = "after" if forwards else "before"
    neighbors: list[Segment] = []
    if subject is None:
        for segment in reader.find_adjacent(MAX_NEIGHBOR_COUNT, forwards=forwards, anchor=anchor):
            if not _is_nearby((neighbors or [anchor])[-1], segment, forwards=forwards):
                break
            neighbors.append(segment)
    else:
        moments = _find_support(reader, searcher, subject).moments
        nearby = [moment for moment in moments if _is_nearby(anchor, moment, forwards=forwards)]
        neighbors += nearby[:1] if forwards else nearby[-1:]
    confidence = min(segment.confidence or 0 for segment in [anchor, *neighbors[:1]])
    if not neighbors or (subject and confidence < MIN_POSSIBLE_CONFIDENCE):
        return AnswerEvidence(f"It has no match just {direction} {activity}.", [anchor], "no_evidence")
    separator = ", then " if forwards else ", and before that "
    actions = separator.join(format_activities([segment]) for segment in neighbors)
    certainty = _get_certainty(max(confidence, MIN_POSSIBLE_CONFIDENCE))
    statement = f"{direction.title()} {activity}, the log has you {actions}."
    return AnswerEvidence(statement, [anchor, *neighbors], certainty, confidence)


def _is_nearby(anchor: Segment, other: Segment, *, forwards: bool) -> bool:
    earlier, later = (anchor, other) if forwards else (other, anchor)
    return earlier.precedes(later) and earlier.is_contiguous_with(later, MAX_NEIGHBOR_GAP_SECONDS)


def _format_occurrences(support: _Support) -> str:
    """The duration is the sum of the moments' durations, so it agrees with the citations."""
    moments = support.moments
    duration = format_duration(sum(moment.duration for moment in moments))
    first, last = moments[0].format_time(), moments[-1].format_time()
    if len(moments) == 1:
        text = f"once, for {duration}, on {last}."
    else:
        text = f"{len(moments)} times, for {duration} in all: first on {first}, last on {last}."
    if support.doubtful_count:
        text += f" That leaves out {support.doubtful_count} less certain."
    if support.is_truncated:
        text += " There may be more, so narrow the time for a full count."
    return text
