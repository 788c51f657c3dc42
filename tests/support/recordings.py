"""Writes cameras' runs and imports to a journal as the pipeline does, and reads reports of it."""

import uuid
from datetime import UTC, datetime

import numpy as np

from agent.events import ActivityStartEvent, StartEvent, format_unix_time
from agent.journal.imports import ImportRecord
from agent.journal.reader import JournalFilter
from agent.journal.report import build_report
from agent.journal.schema import open_journal

FILMED = datetime(2026, 5, 1, 9, tzinfo=UTC).timestamp()
MODEL = "model@revision"


def build_embedding(text):
    return np.random.default_rng(list(text.encode())).standard_normal(768).astype(np.float32)


def write_run(writer, clock, texts, activities=(), *, camera="cam", file=None, filmed=FILMED, is_finished=True):
    """Narrate one clip for each of `texts`, in which "" is silence, and return the start events.

    `activities` holds (id, first second, end second). A `file` is narrated at ten times real time.
    """
    writer.embedding_model = MODEL
    open_spans, starts, step_seconds = {}, [], 0.1 if file else 1

    def build_ending(start, end):
        return start.to_end_event(end), build_embedding(start.text) if isinstance(start, StartEvent) else None

    for second, text in enumerate(texts):
        writer.record_clip(camera, second, second + 1, file, filmed + second if file else None)
        keys = [(StartEvent, text)] if text else []
        keys += [(ActivityStartEvent, name) for name, first, end in activities if first <= second < end]
        ended = [open_spans.pop(key) for key in list(open_spans) if key not in keys]
        batch = [writer.create_pending(*build_ending(start, second)) for start in ended]
        for event_class, name in (key for key in keys if key not in open_spans):
            fields = (
                {"text": name, "scene": "kitchen"}
                if event_class is StartEvent
                else {"activity": name, "label": name.title()}
            )
            if file:
                fields |= {"file": file, "file_offset": second, "recorded_at": format_unix_time(filmed + second)}
            starts.append(start := event_class(camera=camera, confidence=0.5, start=second, **fields))
            open_spans[event_class, name] = start
            batch.append(writer.create_pending(start))
        for start in open_spans.values():
            writer.set_recovery_end_event(*build_ending(start, second + 1))
        if batch:
            writer.write(batch)
        clock.advance(step_seconds)
    ended = open_spans.values() if is_finished else ()
    writer.write([writer.create_pending(*build_ending(start, len(texts))) for start in ended])
    writer.end_coverage(camera)
    return starts


def write_import(writer, clock, texts, activities=(), *, file="/videos/a.mp4", filmed=FILMED, is_finished=True):
    """Import `file`, in place of its earlier imports."""
    record = ImportRecord(uuid.uuid4().hex, file, "fingerprint", filmed)
    writer.imports.begin_import(record, "cam", [old.id for old in writer.read_imports() if old.file == file])
    starts = write_run(writer, clock, texts, activities, file=file, filmed=filmed, is_finished=is_finished)
    if is_finished:
        writer.imports.finish_import([record.id], "done")
        writer.write([])
    return starts


def build_filter(since=None, until=None, camera=None):
    return JournalFilter(*(time and datetime.fromtimestamp(time, UTC) for time in (since, until)), camera)


def read_report(state_dir, by, since=None, until=None, camera=None):
    with open_journal(state_dir) as db:
        now = datetime(2030, 1, 1, tzinfo=UTC)
        return list(build_report(db, build_filter(since, until, camera), by, now).iter_dicts())


def read_totals(state_dir, by="narration", **filters):
    return {row["name"]: row["seconds"] for row in read_report(state_dir, by, **filters)}
