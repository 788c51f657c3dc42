"""Time `narrator report` and the page's queries on a generated month of two cameras: `python -m benchmarks.journal`."""

import random
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime, timedelta
from itertools import accumulate, count
from pathlib import Path

import numpy as np
import typer

from agent.events import format_json, format_unix_time
from agent.journal.embeddings import StoredEmbedding
from agent.journal.reader import JournalFilter, JournalReader
from agent.journal.report import build_report
from agent.journal.schema import JOURNAL_SCHEMA, get_journal_path, open_journal, to_milliseconds
from agent.utils.arrays import l2_normalize
from agent.utils.database import connect_database, write_transaction
from agent.vocabulary.default import load_default_entries
from benchmarks.harness import NARRATOR, report_result, run_timed, temporary_state_directory

CAMERAS = ("glasses", "desk")
RUN_SECONDS = 16 * 3600
ACTIVITIES = ("cooking", "eating", "laundry", "walking", "driving", "washing_dishes")
VISUAL_DIM = 768
MODEL = "generated"


def build_month(state_dir: Path, days: int = 30, model: str = MODEL) -> None:
    """Write `days` days up to now, in each of which both cameras run for 16 hours.

    A narration lasts 7 s on average, and one in ten is followed by silence. Its embedding is random, and is labelled
    as made by `model`. An activity lasts 90 s on average.
    """
    generator = random.Random(0)
    entries = load_default_entries()
    weights = list(accumulate(entry.weight for entry in entries))
    embeddings = np.random.default_rng(0).standard_normal((1000, VISUAL_DIM), np.float32)
    vectors = [StoredEmbedding.quantize(model, embedding).vector for embedding in embeddings]
    seqs = count(1, 2)

    def iter_spans(max_seconds: int) -> Iterator[tuple[int, int]]:
        start = 0
        while (end := start + generator.randint(2, max_seconds)) <= RUN_SECONDS:
            yield start, end
            start = end + (generator.randint(2, 2 * max_seconds) if generator.random() < 0.1 else 0)

    def insert_span(camera: str, origin: int, start: int, end: int, prefix: str, **fields: str) -> int:
        seq, began, ended = next(seqs), format_unix_time(origin + start), format_unix_time(origin + end)
        body = {"id": f"{seq:032x}", "camera": camera, "time": began, **fields, "confidence": 0.6, "start": start}
        start_body = {"type": f"{prefix}start", **body}
        end_body = {"type": f"{prefix}end", **body, "time": ended, "end": end, "mean_confidence": 0.6}
        text = fields.get("text") or fields["activity"]
        db.executemany(
            "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, NULL, NULL)",
            [
                (row["type"], row["id"], camera, row["time"], began, text, format_json(row))
                for row in (start_body, end_body)
            ],
        )
        return seq + 1

    with closing(connect_database(get_journal_path(state_dir), JOURNAL_SCHEMA)) as db:
        db.executescript("PRAGMA cache_size = -200000; PRAGMA journal_mode = OFF; PRAGMA secure_delete = OFF")
        with write_transaction(db):
            db.execute("INSERT INTO models VALUES (1, ?)", [model])
            last_origin = int(time.time()) - RUN_SECONDS
            for origin in range(last_origin - (days - 1) * 86_400, last_origin + 1, 86_400):
                for camera in CAMERAS:
                    db.execute(
                        "INSERT INTO coverage (camera, began, time, seconds, first_seq) VALUES (?, ?, ?, ?, 0)",
                        (camera, to_milliseconds(origin), to_milliseconds(origin + RUN_SECONDS), RUN_SECONDS),
                    )
                    for start, end in iter_spans(12):
                        (entry,) = generator.choices(entries, cum_weights=weights)
                        seq = insert_span(camera, origin, start, end, "", text=entry.text, scene=entry.scene)
                        db.execute("INSERT INTO embeddings VALUES (?, 1, ?)", (seq, generator.choice(vectors)))
                    for start, end in iter_spans(178):
                        activity = generator.choice(ACTIVITIES)
                        insert_span(camera, origin, start, end, "activity_", activity=activity, label=activity.title())
        db.execute("PRAGMA journal_mode = WAL")


def measure_call(name: str, function: Callable[[], object]) -> None:
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    function()
    report_result(name, seconds=time.perf_counter() - start_time, cpu_seconds=time.process_time() - start_cpu_time)


def measure_journal(state_dir: Path) -> None:
    now = datetime.now(UTC)
    day = JournalFilter(now - timedelta(days=15), now - timedelta(days=14), CAMERAS[0])
    query = l2_normalize(np.ones((1, VISUAL_DIM), np.float32))
    with open_journal(state_dir) as db:
        counts = dict(db.execute("SELECT kind, count(*) FROM spans GROUP BY kind"))
        report_result("journal", megabytes=get_journal_path(state_dir).stat().st_size / 1e6, **counts)
        measure_call("a page of a day's narrations", lambda: JournalReader(db, day).read_page(200))
        measure_call("a day's activities", lambda: JournalReader(db, day).read_activities())
        measure_call("a day's totals", lambda: list(build_report(db, day, "activity", now).rows))
        measure_call("the month's totals", lambda: list(build_report(db, JournalFilter(), "activity", now).rows))
        measure_call("every embedding", lambda: JournalReader(db, JournalFilter()).project_embeddings(MODEL, query))
    for options in ("activity", "narration", "scene", "episode --since 1d", "segment --since 1d"):
        usage = run_timed(*NARRATOR, "report", "--state-dir", state_dir, "--by", *options.split())
        report_result(f"narrator report --by {options}", seconds=usage.seconds, cpu_seconds=usage.cpu_seconds)


def main(state_dir: Path | None = None) -> None:
    """With --state-dir, keep the journal there, or use the one that an earlier run kept."""
    with temporary_state_directory() as directory:
        state_dir = state_dir or directory / "state"
        if not get_journal_path(state_dir).exists():
            build_month(state_dir)
        measure_journal(state_dir)


if __name__ == "__main__":
    typer.run(main)
