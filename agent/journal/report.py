"""Totals and timelines of the journal, which account for all of the time.

Each camera's coverage divides into its narrations and its silence. Outside any coverage, time is not recorded.
"""

import heapq
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import datetime
from typing import NamedTuple

import numpy as np

from agent.events import format_unix_time
from agent.journal.intervals import Intervals, build_intervals, clip_intervals, complement_intervals, sum_lengths
from agent.journal.reader import IN_FILTER, JournalFilter, JournalReader, Kind, get_segment_bounds, parse_integers
from agent.journal.report_formats import Cell, Grouping, Report
from agent.journal.schema import to_milliseconds
from agent.journal.segments import Segment

SILENCE = "(silence)"
NO_ACTIVITY = "(no activity)"
NO_SCENE = "(no scene)"
NOT_RECORDED = "(not recorded)"
# A live camera's events carry the time of their publication, so contiguous spans can be milliseconds apart.
MIN_GAP_SECONDS = 0.25
MIN_GAP_MILLISECONDS = 2
_REAL_TIME_RATE = 0.001

_TOTAL_COLUMNS = ("name", "seconds", "count", "first", "last")
_TIMELINE_COLUMNS = {
    "segment": ("start", "end", "seconds", "camera", "name", "scene", "confidence", "file", "file_offset"),
    "episode": ("start", "end", "seconds", "camera", "name", "label", "confidence", "file", "file_offset"),
}
# The SQL equivalent of `_clip_segment`.
_CLIPPED_SECONDS = """iif(since >= :since AND until <= :until, seconds,
                          seconds * (min(until, :until) - max(since, :since)) / (until - since))"""


class _Total(NamedTuple):
    name: str
    seconds: float
    span_count: int
    first: int
    last: int


class _Gaps(NamedTuple):
    """Time without a span, within one coverage interval or outside all of them."""

    name: str
    camera: str | None
    intervals: Intervals
    rate: float
    """Seconds of source time for each millisecond. A pipe, for example, is narrated faster than real time."""


@dataclass(frozen=True, slots=True)
class _Spans:
    totals: list[_Total]
    """Several can have the same name."""
    intervals: Mapping[str, Intervals]
    """By camera, as is `seconds`."""
    seconds: Mapping[str, float]


class _Coverage(NamedTuple):
    start: int
    end: int
    seconds: float
    """Source time within the range."""
    rate: float
    is_filmed: bool


def build_report(db: sqlite3.Connection, filters: JournalFilter, by: Grouping, now: datetime) -> Report:
    """A timeline's rows are read lazily, so `db` must stay open until they are consumed."""
    kind: Kind = "activity" if by in ("activity", "episode") else "narration"
    db.execute("BEGIN")  # One snapshot, in case an import replaces another meanwhile.
    with db:
        reader = JournalReader(db, filters)
        narrations = _read_spans(db, reader, filters, "narration", "scene" if by == "scene" else "name")
        activities = _read_spans(db, reader, filters, "activity", "name") if kind == "activity" else None
        gaps = list(_find_gaps(db, filters, narrations, activities, now))
    if by in _TIMELINE_COLUMNS:
        return Report(_TIMELINE_COLUMNS[by], _iter_timeline(reader, filters, kind, gaps))
    totals = _merge_totals((activities or narrations).totals, filters)
    totals += _merge_totals((_sum_gaps(gap) for gap in gaps if len(gap.intervals)), filters)
    return Report(_TOTAL_COLUMNS, map(_format_total, totals))


def _read_spans(
    db: sqlite3.Connection, reader: JournalReader, filters: JournalFilter, kind: Kind, column: str
) -> _Spans:
    """Aggregate the spans of `kind` by `column` in one scan of a covering index."""
    query = f"""SELECT camera, group_concat(since), group_concat(until),
                       {column}, total({_CLIPPED_SECONDS}), count(*), min(since), max(until)
                FROM spans INDEXED BY spans_by_{column} WHERE kind = :kind AND {IN_FILTER} GROUP BY {column}, camera"""
    totals: list[tuple[str, _Total]] = []
    bounds: defaultdict[str, list[tuple[object, object]]] = defaultdict(list)
    for camera, starts, ends, *total in db.execute(query, filters.to_parameters() | {"kind": kind}):
        totals.append((camera, _Total(*total)))
        bounds[camera].append((starts, ends))
    for segment in reader.get_open_segments(kind):
        name = segment.scene if column == "scene" else segment.activity or segment.text
        seconds = _clip_segment(segment, filters).duration
        totals.append((segment.camera, _Total(name, seconds, 1, *get_segment_bounds(segment))))
        bounds[segment.camera].append(get_segment_bounds(segment))
    intervals = {
        camera: np.column_stack([parse_integers(",".join(map(str, parts))) for parts in zip(*pairs, strict=True)])
        for camera, pairs in bounds.items()
    }
    camera_seconds: defaultdict[str, float] = defaultdict(float)
    for camera, camera_total in totals:
        camera_seconds[camera] += camera_total.seconds
    return _Spans([total for _, total in totals], intervals, camera_seconds)


def _find_gaps(
    db: sqlite3.Connection, filters: JournalFilter, narrations: _Spans, activities: _Spans | None, now: datetime
) -> Iterator[_Gaps]:
    """Yield the silence, the narrated time outside `activities` if they are given, and the time not recorded."""
    query = f"""SELECT camera, since, until, {_CLIPPED_SECONDS}, seconds / max(until - since, 1), recorded_at NOT NULL
                FROM coverage WHERE {IN_FILTER}
                AND NOT EXISTS (SELECT 1 FROM imports WHERE id = import_id AND staging_slot NOT NULL)"""
    coverage: defaultdict[str, list[_Coverage]] = defaultdict(list)
    for camera, *row in db.execute(query, filters.to_parameters()):
        coverage[camera].append(_Coverage(*row))
    since, until = filters.get_bounds()

    def clip_gaps(name: str, camera: str, intervals: Intervals) -> Iterator[_Gaps]:
        for row in coverage[camera]:
            covered_gaps = _drop_short_gaps(clip_intervals(intervals, row.start, row.end), row.rate)
            yield _Gaps(name, camera, clip_intervals(covered_gaps, since, until), row.rate)

    for camera, rows in coverage.items():
        narrated = narrations.intervals.get(camera, build_intervals())
        active = activities.intervals.get(camera, build_intervals()) if activities else build_intervals()
        silent = _drop_short_gaps(complement_intervals(narrated, active), max(rows, key=lambda row: row.seconds).rate)
        camera_gaps = list(clip_gaps(SILENCE, camera, silent))
        if activities:
            camera_gaps += clip_gaps(NO_ACTIVITY, camera, complement_intervals(active, silent))
        if not any(row.is_filmed for row in rows):
            # Times of publication lag by a varying latency, so only source time gives the exact total.
            span_seconds = (activities or narrations).seconds.get(camera, 0) * _measure_union_fraction(active)
            seconds = max(0, sum(row.seconds for row in rows) - span_seconds)
            rate = seconds / max(1, sum(sum_lengths(gaps.intervals) for gaps in camera_gaps))
            camera_gaps = [gaps._replace(rate=rate) for gaps in camera_gaps]
        yield from camera_gaps
    if filters.since or filters.until:
        covered = build_intervals([row[:2] for rows in coverage.values() for row in rows])
        unrecorded = _drop_short_gaps(complement_intervals(covered, *narrations.intervals.values()))
        # The range starts no earlier than the first recording unless it says so, and does not include the future.
        start = since if filters.since else int(unrecorded[0, 1])
        end = min(until, to_milliseconds(now.timestamp()))
        yield _Gaps(NOT_RECORDED, None, clip_intervals(unrecorded, start, end), _REAL_TIME_RATE)


def _measure_union_fraction(intervals: Intervals) -> float:
    """Return the length of their union divided by the sum of their lengths, which is 1 unless they overlap."""
    total = sum_lengths(intervals)
    return sum_lengths(complement_intervals(complement_intervals(intervals))) / total if total else 1.0


def _drop_short_gaps(gaps: Intervals, rate: float = _REAL_TIME_RATE) -> Intervals:
    """`rate` is as in `_Gaps`."""
    min_milliseconds = max(MIN_GAP_MILLISECONDS, round(MIN_GAP_SECONDS / max(rate, _REAL_TIME_RATE)))
    return gaps[gaps[:, 0] + min_milliseconds <= gaps[:, 1]]


def _clip_segment(segment: Segment, filters: JournalFilter) -> Segment:
    """Cut a segment that overlaps the filter's range to that range. Its source time shrinks in proportion."""
    (since, until), (start, end) = filters.get_bounds(), get_segment_bounds(segment)
    if since <= start and end <= until:
        return segment
    head_seconds, tail_seconds = (
        max(0, cut) * segment.duration / (end - start) for cut in (since - start, end - until)
    )
    return replace(
        segment,
        time=_format_time(max(start, since)),
        ended=_format_time(min(end, until)),
        recorded_at=None,
        start=segment.start + head_seconds,
        end=segment.end - tail_seconds,
        file_offset=None if segment.file_offset is None else round(segment.file_offset + head_seconds, 3),
    )


def _sum_gaps(gaps: _Gaps) -> _Total:
    seconds = sum_lengths(gaps.intervals) * gaps.rate
    return _Total(gaps.name, seconds, len(gaps.intervals), int(gaps.intervals[0, 0]), int(gaps.intervals[-1, 1]))


def _merge_totals(totals: Iterable[_Total], filters: JournalFilter) -> list[_Total]:
    """Return one total for each name, longest first."""
    since, until = filters.get_bounds()
    groups: defaultdict[str, list[_Total]] = defaultdict(list)
    for total in totals:
        groups[total.name or NO_SCENE].append(total)
    merged = []
    for name, group in groups.items():
        _, seconds, counts, firsts, lasts = zip(*group, strict=True)
        first, last = max(since, min(firsts)), min(until, max(lasts))
        merged.append(_Total(name, round(sum(seconds), 3), sum(counts), first, last))
    return sorted(merged, key=lambda total: (-total.seconds, total.name))


def _format_total(total: _Total) -> tuple[Cell, ...]:
    return total.name, total.seconds, total.span_count, _format_time(total.first), _format_time(total.last)


def _iter_timeline(
    reader: JournalReader, filters: JournalFilter, kind: Kind, gaps: Iterable[_Gaps]
) -> Iterator[tuple[Cell, ...]]:
    open_segments = sorted(reader.get_open_segments(kind), key=Segment.get_sort_key)
    span_rows = [
        (_format_segment(segment, filters) for segment in segments)
        for segments in (reader.iter_ended(kind), open_segments)
    ]
    return heapq.merge(*span_rows, *map(_iter_gap_rows, gaps), key=lambda row: str(row[0]))


def _format_segment(segment: Segment, filters: JournalFilter) -> tuple[Cell, ...]:
    segment = _clip_segment(segment, filters)
    name, description = (segment.activity, segment.text) if segment.activity else (segment.text, segment.scene)
    times = segment.start_time, segment.end_time, round(segment.duration, 3)
    return *times, segment.camera, name, description, segment.confidence, segment.file, segment.file_offset


def _iter_gap_rows(gaps: _Gaps) -> Iterator[tuple[Cell, ...]]:
    for start, end in gaps.intervals.tolist():
        seconds = round((end - start) * gaps.rate, 3)
        yield _format_time(start), _format_time(end), seconds, gaps.camera, gaps.name, None, None, None, None


def _format_time(milliseconds: int) -> str:
    return format_unix_time(milliseconds / 1000)
