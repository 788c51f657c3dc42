"""Erasing a time range, or one span, from the journal, concurrently with running agents."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import astuple, replace
from math import inf
from pathlib import Path

from agent.erasure_record import EVERYTHING, ErasureRecord
from agent.errors import StorageError
from agent.events import EndEvent, SpanEndEvent, format_unix_time, parse_event, parse_timestamp
from agent.journal import imports, redating, slots, tombstones
from agent.journal.coverage import erase_coverage
from agent.journal.pending import MAX_ACTIVE_ERASURES
from agent.journal.reader import get_segment_bounds
from agent.journal.reserve import is_disk_nearly_full, use_reserve
from agent.journal.schema import (
    END_TYPES,
    JOURNAL_SCHEMA,
    START_TYPES,
    connect_exclusively,
    find_start_seq,
    get_camera_names,
    get_journal_path,
    require_journal,
)
from agent.journal.scrubbing import scrub_database, truncate_wal
from agent.journal.segments import Segment
from agent.utils.clock import read_clock
from agent.utils.database import (
    connect_database,
    is_disk_full_error,
    open_database,
    translate_errors,
    write_transaction,
)

MAX_BATCH_ROWS = 2000
# Concurrent runs can share a camera name, so the first end event after a range may not be the only one to overlap it.
END_EVENT_LOOKAHEAD_SECONDS = 86_400
MIN_RANGE_SECONDS = 0.001
MAX_RANGE_GAP_SECONDS = 5

_SELECT_ROWS = "SELECT seq, type, id, time, began FROM events INDEXED BY by_camera WHERE camera = ?"


class JournalEraser:
    """Erases the events in a range and every span that overlaps it, by either time, in short transactions."""

    def __init__(self, state_dir: Path, record: ErasureRecord) -> None:
        self.event_count = 0
        """The number of events deleted so far, also after an error."""
        self.narration_ranges: list[ErasureRecord] = []
        """When the events were narrated that were erased only for their filming time."""
        self._state_dir = state_dir
        self._path = get_journal_path(state_dir)
        self._record = record
        self._batch_rows = MAX_BATCH_ROWS
        self._are_rows_deleted = False
        self._import_ids: set[str] = set()
        self._tombstones: list[tombstones.Tombstone] = []

    def erase_events(self) -> None:
        """Delete the rows, then every copy of them in the journal's files. A StorageError names the remaining data."""
        try:
            with self._path.open("r+b", buffering=0) as file:
                try:
                    with closing(connect_database(self._path, JOURNAL_SCHEMA)) as db:
                        self._erase_online(db)
                        scrub_database(db, self._path, file.fileno())
                except sqlite3.Error as error:
                    if not is_disk_full_error(error) or slots.find_held_slots(self._state_dir):
                        raise
                    self._erase_in_place(file.fileno())
        except (sqlite3.Error, OSError) as error:
            if self._are_rows_deleted:
                raise StorageError(f"The text of the erased events may remain in {self._path}: {error}.") from None
            raise StorageError(f"Events of the range remain in {self._path}: {error}.") from None

    def _erase_online(self, db: sqlite3.Connection) -> None:
        generation = None
        if is_disk_nearly_full(self._state_dir):
            truncate_wal(db)
        with write_transaction(db):
            clock = read_clock()
            redating.redate_unset_epoch(db, clock)
            held_slots = slots.find_held_slots(self._state_dir)
            if not held_slots or self._record == EVERYTHING:
                db.execute("DELETE FROM erasures")  # They name cameras, whose names may be those of files.
            if held_slots:
                # From this commit on, agents apply the record to the events in their queues.
                generation = db.execute(
                    "INSERT INTO erasures (since, until, camera, created, clock_offset) VALUES (?, ?, ?, ?, ?)",
                    (*astuple(self._record), clock.time, clock.offset),
                ).lastrowid
                db.execute("DELETE FROM erasures WHERE generation <= ? - ?", (generation, MAX_ACTIVE_ERASURES))
            open_count = self._delete_open_spans(db, held_slots)
            last_seq = _get_last_seq(db)
        self.event_count += open_count
        try:
            self._delete_history(db, last_seq)
        finally:
            with suppress(sqlite3.Error):
                db.execute("UPDATE erasures SET event_count = ? WHERE generation = ?", (self.event_count, generation))

    def _erase_in_place(self, descriptor: int) -> None:
        """The fallback for a full disk without a reserve file: keep the rollback journal in memory."""
        with closing(connect_exclusively(self._path)) as db:
            db.execute("PRAGMA journal_mode = MEMORY")
            try:
                with write_transaction(db):
                    open_count = self._delete_open_spans(db, set())
                self.event_count += open_count
                self._batch_rows = MAX_BATCH_ROWS
                self._delete_history(db, _get_last_seq(db))
                scrub_database(db, self._path, descriptor)
            finally:
                db.execute("PRAGMA journal_mode = WAL")

    def _delete_open_spans(self, db: sqlite3.Connection, held_slots: set[int]) -> int:
        self._import_ids = imports.find_imports_with_events(db)
        deleted_count = 0
        for start_timestamp, end_json, slot in db.execute("SELECT began, ending, slot FROM open").fetchall():
            end_event = parse_event(end_json)
            assert isinstance(end_event, SpanEndEvent)
            if self._covers_open_span(start_timestamp, end_event, is_running=slot in held_slots):
                db.execute("DELETE FROM open WHERE id = ?", [end_event.id])
                seq = find_start_seq(db, end_event.camera, start_timestamp, end_event.id)
                deleted_count += db.execute("DELETE FROM events WHERE seq = ?", [seq]).rowcount
        return deleted_count

    def _covers_open_span(self, start_timestamp: str, end_event: SpanEndEvent, *, is_running: bool) -> bool:
        camera, start_time, end_time = end_event.camera, *map(parse_timestamp, (start_timestamp, end_event.time))
        if self._record.overlaps_narration(camera, start_time, inf if is_running else end_time):
            return True
        if end_event.recorded_at:
            filming_end = parse_timestamp(end_event.recorded_at)
            if self._record.overlaps_narration(camera, filming_end - (end_event.end - end_event.start), filming_end):
                if isinstance(end_event, EndEvent):
                    self._add_narration_range(camera, start_time, end_time)
                return True
        return False

    def _delete_history(self, db: sqlite3.Connection, last_seq: int) -> None:
        self._delete_rows(db, last_seq)
        with write_transaction(db):  # After the rows, because tombstones need free space.
            if self._record == EVERYTHING:
                tombstones.delete_tombstones(db)
            tombstones.save_tombstones(db, self._tombstones)
            self._erase_coverage(db)
            imports.delete_imports(db, self._import_ids - imports.find_imports_with_events(db))
            imports.delete_empty_imports(db)
        self._are_rows_deleted = True

    def _erase_coverage(self, db: sqlite3.Connection) -> None:
        erase_coverage(db, self._record, "narration")
        erase_coverage(db, self._record, "filming")

    def _delete_rows(self, db: sqlite3.Connection, last_seq: int) -> None:
        if replace(self._record, camera=None) != EVERYTHING:
            self._tombstones += tombstones.build_range_tombstones(db, self._record)
        cameras = get_camera_names(db) if self._record.camera is None else [self._record.camera]
        for camera in cameras:
            for seqs in self._iter_row_batches(db, camera, last_seq):
                self._delete_batch(db, seqs)
        for seqs in self._iter_filmed_batches(db, last_seq):
            self._delete_batch(db, seqs)
        for record in self.narration_ranges:
            self._delete_batch(db, _find_vocabulary_rows(db, record))

    def _iter_filmed_batches(self, db: sqlite3.Connection, last_seq: int) -> Iterator[list[int]]:
        """Yield the sequence numbers of the rows that were filmed in the range, and of their start events."""
        query = f"""SELECT seq, type, id, camera, began, time, since, until
                    FROM file_events CROSS JOIN events USING (seq)
                    WHERE seq > ? AND seq <= ? AND until >= ? AND since < ? ORDER BY seq LIMIT {MAX_BATCH_ROWS}"""
        key, bounds = 0, (self._record.since * 1000, self._record.until * 1000)
        while rows := db.execute(query, (key, last_seq, *bounds)).fetchall():
            seqs = []
            for seq, row_type, event_id, camera, start_timestamp, timestamp, since, until in rows:
                if self._record.overlaps_narration(camera, since / 1000, until / 1000):
                    seqs += _find_start_row(db, camera, start_timestamp, event_id) if row_type in END_TYPES else []
                    seqs.append(seq)
                    if row_type != "activity_end":  # An activity may extend far beyond the range.
                        self._add_narration_range(camera, parse_timestamp(start_timestamp), parse_timestamp(timestamp))
            yield seqs
            key = rows[-1][0]

    def _add_narration_range(self, camera: str, start_time: float, end_time: float) -> None:
        since, until = start_time, max(start_time + MIN_RANGE_SECONDS, end_time)
        for record in self.narration_ranges.copy():
            if record.overlaps(camera, since - MAX_RANGE_GAP_SECONDS, until + MAX_RANGE_GAP_SECONDS):
                self.narration_ranges.remove(record)
                since, until = min(since, record.since), max(until, record.until)
        self.narration_ranges.append(ErasureRecord(since, until, camera))

    def _iter_row_batches(self, db: sqlite3.Connection, camera: str, last_seq: int) -> Iterator[list[int]]:
        """Yield the sequence numbers to delete. Rows after `last_seq` were written after the erasure began."""
        unmatched_starts: dict[str, int] = {}
        for rows in _iter_candidate_rows(db, camera, self._record):
            seqs = []
            for seq, row_type, event_id, timestamp, start_timestamp in rows:
                if row_type in END_TYPES:
                    start_time, end_time = parse_timestamp(start_timestamp), parse_timestamp(timestamp)
                    if seq > last_seq or not self._record.overlaps_narration(camera, start_time, end_time):
                        continue
                    if unmatched_starts.pop(event_id, None) is None:
                        seqs += _find_start_row(db, camera, start_timestamp, event_id)
                elif seq > last_seq:
                    continue
                elif row_type in START_TYPES:
                    unmatched_starts[event_id] = seq
                seqs.append(seq)
            yield seqs
        if unmatched_starts:  # After a clock step, an end event may be dated anywhere. It still follows its start.
            query = f"""SELECT seq FROM events
                       WHERE seq > ? AND +type IN {END_TYPES} AND id IN (SELECT value FROM json_each(?)) LIMIT ?"""
            parameters = (min(unmatched_starts.values()), json.dumps(list(unmatched_starts)), len(unmatched_starts))
            yield [seq for (seq,) in db.execute(query, parameters)]

    def _delete_batch(self, db: sqlite3.Connection, seqs: list[int]) -> None:
        statement = "DELETE FROM events WHERE seq IN (SELECT value FROM json_each(?))"
        is_wal_empty = False
        while seqs:
            try:
                self.event_count += db.execute(statement, [json.dumps(seqs[: self._batch_rows])]).rowcount
            except sqlite3.Error as error:
                # On a full disk, empty the WAL. If that is not enough, halve the batch.
                if not is_disk_full_error(error) or (is_wal_empty and self._batch_rows == 1):
                    raise
                if is_wal_empty:
                    self._batch_rows //= 2
                truncate_wal(db)
                is_wal_empty = True
            else:
                seqs = seqs[self._batch_rows :]
                is_wal_empty = False


class SpanEraser(JournalEraser):
    """Erases one activity or narration, the latter with its clip events and any activity that it makes up half of."""

    def __init__(self, state_dir: Path, segment: Segment) -> None:
        start_time = parse_timestamp(segment.time)
        end_time = read_clock().time if segment.seq is None else parse_timestamp(segment.ended)
        self.record = ErasureRecord(start_time, max(start_time + MIN_RANGE_SECONDS, end_time), segment.camera)
        """The span's time of narration."""
        super().__init__(state_dir, self.record)
        self._segment = segment

    def _covers_open_span(self, start_timestamp: str, end_event: SpanEndEvent, *, is_running: bool) -> bool:
        return end_event.id == self._segment.id

    def _erase_coverage(self, db: sqlite3.Connection) -> None:
        """The camera was running, so the span's time becomes silence."""

    def _delete_rows(self, db: sqlite3.Connection, last_seq: int) -> None:
        segment = self._segment
        since, until = get_segment_bounds(segment)
        # The span is looked up again, because it may have ended meanwhile.
        query = """SELECT seq, id, began FROM events WHERE seq IN (
                       SELECT seq FROM spans WHERE id = :id OR (:is_narration AND kind = 'activity' AND camera = :camera
                       AND 2 * (min(until, :until) - max(since, :since)) >= max(until - since, 1)))"""
        parameters = {"id": segment.id, "is_narration": segment.activity is None, "camera": segment.camera}
        seqs = []
        for seq, span_id, began in db.execute(query, parameters | {"since": since, "until": until}).fetchall():
            seqs += [seq, *_find_start_row(db, segment.camera, began, span_id)]
            self._tombstones += tombstones.build_span_tombstones(db, seq)
        if segment.activity is None:
            # Clips of adjacent narrations can share a millisecond with this one, but not a source time.
            query = """SELECT seq FROM events INDEXED BY by_camera WHERE camera = ? AND time BETWEEN ? AND ?
                       AND type = 'clip' AND json_extract(body, '$.end') > ? AND json_extract(body, '$.start') < ?"""
            times = segment.time, format_unix_time(self.record.until + MAX_RANGE_GAP_SECONDS)
            end = inf if segment.seq is None else segment.end
            seqs += [seq for (seq,) in db.execute(query, (segment.camera, *times, segment.start, end))]
            seqs += _find_vocabulary_rows(db, self.record)
        self._delete_batch(db, seqs)


def erase_embeddings(state_dir: Path) -> int:
    """Erase every image embedding, also from the files' bytes, and keep the events. Return their number."""
    path, erased_count = require_journal(state_dir), 0
    statement = f"DELETE FROM embeddings WHERE seq IN (SELECT seq FROM embeddings LIMIT {MAX_BATCH_ROWS})"
    with (
        translate_errors(path),
        use_reserve(state_dir),
        path.open("r+b", buffering=0) as file,
        open_database(path, JOURNAL_SCHEMA) as db,
    ):
        while row_count := db.execute(statement).rowcount:
            erased_count += row_count
        scrub_database(db, path, file.fileno())
    return erased_count


def _iter_candidate_rows(
    db: sqlite3.Connection, camera: str, record: ErasureRecord
) -> Iterator[list[tuple[int, str, str, str, str]]]:
    """Yield the rows dated in the range by keyset pagination, then the later end events that may overlap it."""
    until = format_unix_time(record.until)
    page_query = f"{_SELECT_ROWS} AND (time, seq) > (?, ?) AND time < ? ORDER BY time, seq LIMIT {MAX_BATCH_ROWS}"
    key = (format_unix_time(record.since), 0)
    while rows := db.execute(page_query, (camera, *key, until)).fetchall():
        yield rows
        key = (rows[-1][3], rows[-1][0])
    horizon = format_unix_time(record.until + END_EVENT_LOOKAHEAD_SECONDS)
    end_query = f"{_SELECT_ROWS} AND type IN {END_TYPES} AND time >= ?"
    yield db.execute(f"{end_query} AND time < ? AND began < ?", (camera, until, horizon, until)).fetchall()
    yield db.execute(f"{end_query} AND type = 'end' ORDER BY time LIMIT 1", (camera, horizon)).fetchall()
    # Activities overlap each other, so any number of them can reach beyond the horizon.
    activity_query = """SELECT seq, type, id, time, began FROM events INDEXED BY by_time
                        WHERE type = 'activity_end' AND camera = ? AND time >= ? AND began < ?"""
    yield db.execute(activity_query, (camera, horizon, until)).fetchall()


def _find_start_row(db: sqlite3.Connection, camera: str, timestamp: str, event_id: str) -> list[int]:
    return [seq] if (seq := find_start_seq(db, camera, timestamp, event_id)) else []


def _find_vocabulary_rows(db: sqlite3.Connection, record: ErasureRecord) -> list[int]:
    query = (
        "SELECT seq FROM events INDEXED BY by_time WHERE type = 'vocabulary' AND camera = ? AND time >= ? AND time < ?"
    )
    return [seq for (seq,) in db.execute(query, (record.camera, *map(format_unix_time, (record.since, record.until))))]


def _get_last_seq(db: sqlite3.Connection) -> int:
    return int(db.execute("SELECT ifnull(max(seq), 0) FROM events").fetchone()[0])
