"""What the user erased and corrected in a file's earlier imports. A new import repeats it."""

import sqlite3
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from agent.journal.imports import ImportRecord
from agent.journal.reader import read_segments
from agent.journal.segments import Segment
from agent.journal.tombstones import TombstoneKind, read_tombstones

# Offsets are rounded to milliseconds, so a span can appear to reach into the adjacent clip.
_MIN_OVERLAP_SECONDS = 0.01


@dataclass(frozen=True, slots=True)
class FileEdit:
    kind: TombstoneKind | Literal["correction"]
    start: float
    """Seconds from the start of the file, as is `end`."""
    end: float
    correction: Segment | None = None
    kept_activities: frozenset[str] = frozenset()
    """For an erased activity, whose id is not stored: the ids of those that overlapped it and were not erased."""

    def overlaps(self, start: float, end: float) -> bool:
        return min(end, self.end) - max(start, self.start) >= _MIN_OVERLAP_SECONDS


def read_file_edits(db: sqlite3.Connection, records: Sequence[ImportRecord]) -> list[FileEdit]:
    """`records` are a new import of one file, and the imports that it replaces."""
    query = """SELECT seq FROM file_events JOIN events USING (seq) WHERE import_id = ?
               AND (type = 'activity_end' OR type = 'end' AND json_extract(body, '$.corrected'))"""
    segments = read_segments(db, [seq for record in records for (seq,) in db.execute(query, [record.id])])
    edits = [
        FileEdit("correction", *_get_offsets(segment), correction=segment)
        for segment in segments
        if segment.activity is None
    ]
    for file_key in {record.file_key for record in records}:
        for _, kind, start, end in read_tombstones(db, file_key):
            edit = FileEdit(kind, start, end)
            kept = (span.activity for span in segments if span.activity and edit.overlaps(*_get_offsets(span)))
            edits.append(replace(edit, kept_activities=frozenset(kept)) if kind == "activity" else edit)
    return edits


def _get_offsets(segment: Segment) -> tuple[float, float]:
    start = segment.file_offset or 0.0
    return start, start + segment.duration
