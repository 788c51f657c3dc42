"""Answers about a whole period: where its time went, how it began or ended, and which dish was made."""

import re
import sqlite3
from collections import defaultdict
from datetime import UTC, datetime
from itertools import accumulate, pairwise

from agent.journal.reader import JournalFilter, JournalReader, NarrationTotal
from agent.journal.report import NO_ACTIVITY, NO_SCENE, NOT_RECORDED, SILENCE, build_report
from agent.journal.report_formats import Grouping
from agent.journal.segments import format_duration
from agent.search.moments import MIN_LIKELY_CONFIDENCE
from agent.search.statements import EMPTY_RANGE, NO_EVIDENCE, AnswerEvidence, format_activities, format_list
from agent.vocabulary.activities import get_activity, load_builtin_activities

_MAX_LISTED_NAMES = 6
_MIN_LISTED_FRACTION = 0.03
_CITED_NARRATION_COUNT = 5
# Additive smoothing, so that a few seconds of the only dish do not make it likely.
_UNKNOWN_DISH_SECONDS = 30
_DISH_SCENE_PATTERN = re.compile(r"(?:making|cooking|baking) (?!on )(.+)")


def summarize_period(connection: sqlite3.Connection, filters: JournalFilter) -> AnswerEvidence:
    """Divide all of the recorded time among the built-in activities or, if there are none, among the scenes."""
    if not (totals := JournalReader(connection, filters).compute_totals()):
        return EMPTY_RANGE
    labels = {activity.id: activity.label.lower() for activity in load_builtin_activities().values()}
    seconds = _read_seconds(connection, filters, "activity")
    if labels.keys().isdisjoint(seconds):
        seconds = _read_seconds(connection, filters, "scene")
    else:  # The user's own activities overlap the built-in ones.
        seconds = {
            labels.get(name, name): value for name, value in seconds.items() if name in {*labels, SILENCE, NO_ACTIVITY}
        }
    seconds.pop(NOT_RECORDED, None)
    total_seconds = sum(seconds.values()) or 1
    silent_seconds = seconds.pop(SILENCE, 0)
    names = [name for name in seconds if name not in (NO_ACTIVITY, NO_SCENE)][:_MAX_LISTED_NAMES]
    parts = {name: seconds.pop(name) for name in names if seconds[name] >= _MIN_LISTED_FRACTION * total_seconds}
    parts |= {"other things": sum(seconds.values()), "not narrated": silent_seconds}
    # Rounding the cumulative sums makes the percentages add up to 100.
    bounds = [round(100 * value / total_seconds) for value in accumulate(parts.values(), initial=0)]
    clauses = [
        f"{end - start}% was {name}" for name, (start, end) in zip(parts, pairwise(bounds), strict=True) if end > start
    ]
    cited = list(
        {total.longest_segment.text: total.longest_segment for total in totals[:_CITED_NARRATION_COUNT]}.values()
    )
    statement = f"Of {format_duration(total_seconds)} recorded, {'; '.join(clauses)}. " if clauses else ""
    return AnswerEvidence(f"{statement}The log mostly has you {format_activities(cited)}.", cited, "likely")


def describe_boundary(reader: JournalReader, *, first: bool) -> AnswerEvidence:
    if not (segments := reader.find_adjacent(1, forwards=first)):
        return EMPTY_RANGE
    statement = f"At {'first' if first else 'the end'} the log has you {format_activities(segments)}."
    if (confidence := segments[0].confidence or 0) < MIN_LIKELY_CONFIDENCE:
        return AnswerEvidence(f"Possibly. {statement}", segments, "possibly", confidence)
    return AnswerEvidence(statement, segments, "likely", confidence)


def describe_dish(reader: JournalReader) -> AnswerEvidence:
    """Name the dish of the longest scene such as "making pizza". The confidence is its share of those scenes."""
    totals_by_dish: defaultdict[str, list[NarrationTotal]] = defaultdict(list)
    for total in reader.compute_totals():
        scene = total.longest_segment.scene
        activity = get_activity("", scene)
        if activity and activity.id == "cooking" and (match := _DISH_SCENE_PATTERN.fullmatch(scene)):
            totals_by_dish[match[1]].append(total)
    seconds = {dish: sum(total.seconds for total in totals) for dish, totals in totals_by_dish.items()}
    if not any(seconds.values()):
        return NO_EVIDENCE
    dishes = sorted(seconds, key=seconds.__getitem__, reverse=True)
    confidence = round(min(seconds[dishes[0]] / (sum(seconds.values()) + _UNKNOWN_DISH_SECONDS), 0.99), 2)
    is_likely = confidence >= MIN_LIKELY_CONFIDENCE
    cited = [total.longest_segment for total in totals_by_dish[dishes[0]][:_CITED_NARRATION_COUNT]]
    statement = f"It looks like you made {dishes[0]}." if is_likely else f"Possibly {format_list(dishes[:2], 'or')}."
    return AnswerEvidence(statement, cited, "likely" if is_likely else "possibly", confidence)


def _read_seconds(connection: sqlite3.Connection, filters: JournalFilter, by: Grouping) -> dict[str, float]:
    """Return the report's totals, longest first."""
    report = build_report(connection, filters, by, datetime.now(UTC))
    return {str(name): float(seconds or 0) for name, seconds, *_ in report.rows}
