"""Queries on the journal's narrations and activities. They use the filming time where there is one."""

import json
import re
import sqlite3
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from agent.errors import NarratorError, NotFoundError
from agent.events import format_unix_time, parse_timestamp
from agent.journal.embeddings import compute_cosines, read_embedding
from agent.journal.imports import is_staged
from agent.journal.schema import find_start_seq, get_camera_names, to_milliseconds
from agent.journal.segments import Segment
from agent.utils.arrays import FloatArray, IndexArray, l2_normalize
from agent.utils.timeparse import parse_time_range

MAX_TIME = 2**53
"""Stands for an unbounded end of a range, in milliseconds."""
IN_FILTER = """since < :until AND (until > :since OR since >= :since) AND (:camera IS NULL OR camera = :camera)"""
"""The SQL condition that a row of `spans` or `coverage` overlaps `JournalFilter.to_parameters()`."""

# A loose index scan: seek from each distinct value to the next, without reading the rows between them.
_DISTINCT_QUERY = """
WITH RECURSIVE scan(value) AS (
    SELECT min({column}) FROM {source}
    UNION ALL SELECT (SELECT min({column}) FROM {source} AND {column} > value) FROM scan WHERE value NOT NULL
) SELECT value FROM scan WHERE value NOT NULL"""
_SEQS_PER_EMBEDDING_BATCH = 1024
_TIMELINE_BATCH_ROWS = 1000

Field = Literal["text", "scene", "activity"]
"""A narration's text or scene, or an activity's label."""
Kind = Literal["narration", "activity"]
_KIND_AND_COLUMN: dict[Field, tuple[Kind, str]] = {
    "text": ("narration", "name"),
    "scene": ("narration", "scene"),
    "activity": ("activity", "scene"),
}


@dataclass(frozen=True, slots=True)
class JournalFilter:
    since: datetime | None = None
    until: datetime | None = None
    camera: str | None = None

    @classmethod
    def parse(cls, since: str | None, until: str | None, camera: str | None, now: datetime) -> JournalFilter:
        return cls(*parse_time_range(since, until, now), camera)

    def to_parameters(self) -> dict[str, object]:
        since, until = self.get_bounds()
        return {"since": since, "until": until, "camera": self.camera}

    def get_bounds(self) -> tuple[int, int]:
        """Return `since` and `until` as Unix times in milliseconds."""
        since = to_milliseconds(self.since.timestamp()) if self.since else -MAX_TIME
        return since, to_milliseconds(self.until.timestamp()) if self.until else MAX_TIME

    def matches(self, segment: Segment) -> bool:
        """The equivalent of IN_FILTER."""
        (since, until), (start, end) = self.get_bounds(), get_segment_bounds(segment)
        return start < until and (end > since or start >= since) and self.camera in (None, segment.camera)


@dataclass(frozen=True, slots=True)
class NarrationTotal:
    longest_segment: Segment
    seconds: float


class Page(NamedTuple):
    segments: list[Segment]
    next_cursor: str | None
    """None on the last page."""


class JournalReader:
    """Reads the spans that overlap a filter's time range, including those that are still open."""

    def __init__(self, connection: sqlite3.Connection, filters: JournalFilter) -> None:
        self._connection = connection
        self._filters = filters
        self._cameras = sorted(get_camera_names(connection))
        if filters.camera is not None and self._cameras:
            if filters.camera not in self._cameras:
                names = ", ".join(self._cameras[:20])
                raise NotFoundError(f"The journal has no camera {filters.camera!r}. It has {names}.")
            self._cameras = [filters.camera]
        self._open_segments = [segment for segment in read_open_segments(connection) if filters.matches(segment)]

    def get_open_segments(self, kind: Kind = "narration") -> list[Segment]:
        return [segment for segment in self._open_segments if (segment.activity is None) == (kind == "narration")]

    def get_distinct_values(self, field: Field) -> list[str]:
        """Return every value of `field` in the journal, ignoring the filter."""
        kind, column = _KIND_AND_COLUMN[field]
        query = _DISTINCT_QUERY.format(column=column, source=f"spans INDEXED BY spans_by_{column} WHERE kind = ?1")
        values = [value for (value,) in self._connection.execute(query, [kind])]
        return list(dict.fromkeys(values + [_get_field(segment, field) for segment in self.get_open_segments(kind)]))

    def get_camera_ranges(self) -> dict[str, tuple[str, str]]:
        """Return each camera's first and last timestamp within the filter."""
        query = f"SELECT camera, min(since), max(until) FROM coverage WHERE {IN_FILTER} GROUP BY camera"
        rows = self._execute(query)
        if uncovered := set(self._cameras) - {camera for camera, _, _ in rows}:
            query = f"""SELECT camera, min(since), max(until) FROM spans WHERE kind = 'narration' AND {IN_FILTER}
                        AND camera IN (SELECT value FROM json_each(:cameras)) GROUP BY camera"""
            rows += self._execute(query, cameras=json.dumps(list(uncovered)))
        rows += [(segment.camera, *get_segment_bounds(segment)) for segment in self._open_segments]
        times: dict[str, list[int]] = {}
        for camera, *bounds in sorted(rows):
            times.setdefault(camera, []).extend(bounds)
        return {
            camera: (format_unix_time(min(values) / 1000), format_unix_time(max(values) / 1000))
            for camera, values in times.items()
        }

    def get_segments(self, seqs: Iterable[int]) -> list[Segment]:
        """Return the spans with these `Segment.seq` values in that order, without any that has been erased."""
        return read_segments(self._connection, seqs)

    def find_by_field(self, field: Field, value: str, limit: int) -> list[Segment]:
        """Return each camera's latest `limit` spans whose `field` equals `value`, in no particular order."""
        kind, column = _KIND_AND_COLUMN[field]
        query = f"""SELECT seq FROM spans INDEXED BY spans_by_{column} WHERE kind = :kind AND {column} = :value
                    AND camera = :camera AND {IN_FILTER} ORDER BY since DESC LIMIT :limit"""
        rows = [
            row
            for camera in self._cameras
            for row in self._execute(query, kind=kind, value=value, camera=camera, limit=limit)
        ]
        segments = self.get_segments(seq for (seq,) in rows)
        return segments + [segment for segment in self.get_open_segments(kind) if _get_field(segment, field) == value]

    def find_adjacent(self, limit: int, *, forwards: bool, anchor: Segment | None = None) -> list[Segment]:
        """Return the first `limit` narrations in either direction, starting beside `anchor` if it is given."""
        key, camera = None, self._filters.camera
        if anchor:
            start, end = get_segment_bounds(anchor)
            key, camera = (end, 0) if forwards else (start, MAX_TIME), anchor.camera
        # Read extra rows, because several narrations of a file can share a millisecond with `anchor`.
        keys = self._read_keys("narration", limit + 20, key, forwards=forwards, camera=camera)
        segments = self.get_segments(seq for _, seq in keys) + self.get_open_segments()
        if anchor:
            segments = [other for other in segments if (anchor.precedes(other) if forwards else other.precedes(anchor))]
        return sorted(segments, key=Segment.get_sort_key, reverse=not forwards)[:limit]

    def read_page(self, limit: int, cursor: str | None = None) -> Page:
        """Return the `limit` narrations before `cursor`, newest first. The first page also has the open ones."""
        keys = self._read_keys("narration", limit + 1, _parse_cursor(cursor) if cursor else None, forwards=False)
        segments = self.get_segments(seq for _, seq in keys[:limit])
        if not cursor:
            segments = sorted(self.get_open_segments() + segments, key=Segment.get_sort_key, reverse=True)
        return Page(segments, "_".join(map(str, keys[limit - 1])) if len(keys) > limit else None)

    def read_activities(self) -> list[Segment]:
        """Return the activities, oldest first."""
        return sorted([*self.iter_ended("activity"), *self.get_open_segments("activity")], key=Segment.get_sort_key)

    def iter_ended(self, kind: Kind) -> Iterator[Segment]:
        """Yield the spans that have ended, oldest first. A slow consumer holds no lock that would block `forget`."""
        key = None
        while keys := self._read_keys(kind, _TIMELINE_BATCH_ROWS, key, forwards=True):
            yield from self.get_segments(seq for _, seq in keys)
            key = keys[-1]

    def compute_totals(self) -> list[NarrationTotal]:
        """Return the total duration of each (camera, narration, scene), largest first."""
        # With max(), SQLite takes the bare columns from the row that has the maximum.
        query = f"""SELECT seq, sum(seconds), max(seconds) FROM spans INDEXED BY spans_by_time
                    WHERE kind = 'narration' AND {IN_FILTER} GROUP BY camera, name, scene"""
        seconds = {seq: total for seq, total, _ in self._execute(query)}
        totals = [NarrationTotal(segment, seconds[segment.seq]) for segment in self.get_segments(seconds)]
        totals += [NarrationTotal(segment, segment.duration) for segment in self.get_open_segments()]
        return sorted(totals, key=lambda total: -total.seconds)

    def project_embeddings(self, model: str, queries: FloatArray) -> tuple[IndexArray, FloatArray]:
        """Compare unit `queries`, shape `(k, visual_dim)`, with the ended narrations' embeddings from `model`.

        Returns their `Segment.seq` values, shape `(n,)`, and the cosines, shape `(n, k)`.
        """
        [(seq_list,)] = self._execute(f"SELECT group_concat(seq) FROM spans WHERE kind = 'narration' AND {IN_FILTER}")
        filter_seqs = parse_integers(seq_list)
        # Scanning a range of rows and filtering afterwards takes half the time of a join.
        query = """SELECT group_concat(seq), CAST(group_concat(vector, '') AS BLOB) FROM embeddings
                   WHERE seq BETWEEN ? AND ? AND model_id = (SELECT id FROM models WHERE name = ?)"""
        first_seqs = np.unique(filter_seqs // _SEQS_PER_EMBEDDING_BATCH) * _SEQS_PER_EMBEDDING_BATCH
        batches = (
            self._connection.execute(query, (first, first + _SEQS_PER_EMBEDDING_BATCH - 1, model)).fetchall()[0]
            for first in first_seqs.tolist() or [0]
        )

        def project_batch(batch: tuple[str | None, bytes | None]) -> tuple[IndexArray, FloatArray]:
            return parse_integers(batch[0]), compute_cosines(batch[1] or b"", queries)

        with ThreadPoolExecutor(1) as executor:  # This thread reads the next batches meanwhile.
            seqs, cosines = zip(*executor.map(project_batch, batches, buffersize=4), strict=True)
        stored_seqs = np.concatenate(seqs)
        is_in_filter = np.isin(stored_seqs, filter_seqs)
        return stored_seqs[is_in_filter], np.concatenate(cosines)[is_in_filter]

    def has_embeddings(self) -> bool:
        """Return whether any narration has an image embedding, ignoring the filter."""
        return bool(self._execute("SELECT 1 FROM embeddings LIMIT 1"))

    def get_embeddings(self, model: str, seqs: Iterable[int]) -> dict[int, FloatArray]:
        """Return, by `Segment.seq`, the unit embeddings that `model` made of these narrations."""
        embeddings = {seq: read_embedding(self._connection, seq) for seq in map(int, seqs)}
        return {
            seq: l2_normalize(stored.dequantize())
            for seq, stored in embeddings.items()
            if stored and stored.model == model
        }

    def _read_keys(
        self, kind: Kind, limit: int, key: tuple[int, int] | None, *, forwards: bool, **parameters: object
    ) -> list[tuple[int, int]]:
        """Return the next `limit` values of (since, seq) beyond `key` (keyset pagination)."""
        operator, direction, first_key = (">", "ASC", -MAX_TIME) if forwards else ("<", "DESC", MAX_TIME)
        key_since, key_seq = key or (first_key, 0)
        query = f"""SELECT since, seq FROM spans INDEXED BY spans_by_time WHERE kind = :kind AND {IN_FILTER}
                    AND (since, seq) {operator} (:key_since, :key_seq)
                    ORDER BY since {direction}, seq {direction} LIMIT :limit"""
        return self._execute(query, kind=kind, key_since=key_since, key_seq=key_seq, limit=limit, **parameters)

    def _execute(self, query: str, **parameters: object) -> list[Any]:
        return self._connection.execute(query, self._filters.to_parameters() | parameters).fetchall()


def parse_integers(text: str | None) -> NDArray[np.int64]:
    """Parse the result of `group_concat`, which transfers a column much faster than one Python object for each row."""
    return np.fromstring(text or "", np.int64, sep=",")


def get_segment_bounds(segment: Segment) -> tuple[int, int]:
    """Return `start_time` and `end_time` as Unix times in milliseconds."""
    return to_milliseconds(parse_timestamp(segment.start_time)), to_milliseconds(parse_timestamp(segment.end_time))


def read_segments(db: sqlite3.Connection, seqs: Iterable[int]) -> list[Segment]:
    query = "SELECT began, body, seq FROM json_each(?) CROSS JOIN events ON seq = value"
    return [_parse_segment(*row) for row in db.execute(query, [json.dumps(list(map(int, seqs)))]).fetchall()]


def read_open_segments(db: sqlite3.Connection) -> list[Segment]:
    """Return the open spans as they were last saved, without those of staged imports."""
    rows = db.execute("SELECT began, ending, camera, id FROM open").fetchall()
    return [
        _parse_segment(start_time, end_json, None)
        for start_time, end_json, camera, span_id in rows
        if not is_staged(db, find_start_seq(db, camera, start_time, span_id))
    ]


def _get_field(segment: Segment, field: Field) -> str:
    return segment.scene if field == "scene" else segment.text


def _parse_cursor(cursor: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(-?\d{1,16})_(\d{1,16})", cursor)):
        raise NarratorError("cursor is not one that an earlier page returned.")
    return int(match[1]), int(match[2])


def _parse_segment(start_time: str, end_event_json: str, seq: int | None) -> Segment:
    event = json.loads(end_event_json)
    if recorded_at := event.get("recorded_at"):
        recorded_at = format_unix_time(parse_timestamp(recorded_at) - (event["end"] - event["start"]))
    mean_confidence = event.get("mean_confidence")
    return Segment(
        camera=event["camera"],
        time=start_time,
        ended=event["time"],
        start=event["start"],
        end=event["end"],
        text=event["label" if "activity" in event else "text"],
        scene=event.get("scene", ""),
        seq=seq,
        confidence=event.get("confidence") if mean_confidence is None else mean_confidence,
        recorded_at=recorded_at,
        **{name: event.get(name) for name in ("id", "file", "file_offset", "corrected", "activity")},
    )
