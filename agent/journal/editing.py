"""Reading and correcting one stored narration, concurrently with running agents."""

import sqlite3
from pathlib import Path
from typing import NamedTuple

from agent.errors import InvalidStateError, NotFoundError
from agent.journal.embeddings import read_embedding
from agent.journal.reader import read_open_segments, read_segments
from agent.journal.schema import JOURNAL_SCHEMA, find_start_seq, open_journal, require_journal
from agent.journal.segments import Segment
from agent.utils.arrays import FloatArray
from agent.utils.database import open_database, write_transaction


class StoredNarration(NamedTuple):
    segment: Segment
    embedding: FloatArray | None
    """Shape `(visual_dim,)`, with the length that it was published with. None if none is stored."""
    embedding_model: str | None


def find_span(db: sqlite3.Connection, span_id: str) -> Segment:
    """Return the narration or activity with this id, or raise NotFoundError."""
    # Open spans are read first, so that one that ends between the two queries is still found.
    segments = [segment for segment in read_open_segments(db) if segment.id == span_id]
    # An index on `id` would cost more space than this scan costs time.
    segments += read_segments(db, (seq for (seq,) in db.execute("SELECT seq FROM spans WHERE id = ?", [span_id])))
    if not segments:
        raise NotFoundError("The journal has no row with this id. It may have been erased.")
    return segments[-1]


def read_narration(state_dir: Path, narration_id: str) -> StoredNarration:
    with open_journal(state_dir) as db:
        segment = _find_narration(db, narration_id)
        seq = segment.seq or find_start_seq(db, segment.camera, segment.time, narration_id)
        if seq and (embedding := read_embedding(db, seq)):
            return StoredNarration(segment, embedding.dequantize(), embedding.model)
    return StoredNarration(segment, None, None)


def correct_narration(state_dir: Path, narration_id: str, text: str, scene: str) -> Segment:
    """Replace the text and scene of an ended narration in both of its events, and mark them as corrected."""
    with open_database(require_journal(state_dir), JOURNAL_SCHEMA) as db, write_transaction(db):
        segment = _find_narration(db, narration_id)
        if segment.seq is None:
            raise InvalidStateError("This narration has not ended. Teach the right one, or correct it afterwards.")
        db.execute(
            """UPDATE events
               SET text = ?1, body = json_set(body, '$.text', ?1, '$.scene', ?2, '$.corrected', json('true'))
               WHERE seq IN (?3, ?4)""",
            (text, scene, segment.seq, find_start_seq(db, segment.camera, segment.time, narration_id)),
        )
        return read_segments(db, [segment.seq])[0]


def _find_narration(db: sqlite3.Connection, narration_id: str) -> Segment:
    segment = find_span(db, narration_id)
    if segment.activity is not None:
        raise NotFoundError("This id is of an activity, not of a narration.")
    return segment
