"""The schema of `journal.sqlite`, and how commands open it."""

import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from agent.errors import NarratorError
from agent.utils.database import Schema, connect_database, is_disk_full_error, translate_errors

START_TYPES = ("start", "activity_start")
END_TYPES = ("end", "activity_end")

_VERSION_1 = (
    """CREATE TABLE events (
        seq INTEGER PRIMARY KEY AUTOINCREMENT,
        type TEXT NOT NULL,    -- the event's type, or 'passing' if the row is deleted once the broker has it
        id TEXT NOT NULL,
        camera TEXT NOT NULL,
        time TEXT NOT NULL,
        began TEXT NOT NULL,   -- for an end event, the time of its start event; otherwise equal to time
        text TEXT NOT NULL,
        body TEXT NOT NULL,    -- the event's JSON
        broker TEXT,           -- the destination, until it acknowledges the event
        slot INTEGER           -- the running agent that is to send it
    )""",
    "CREATE INDEX by_text ON events (type, text, camera, time)",
    "CREATE INDEX by_scene ON events (json_extract(body, '$.scene'), camera, time) WHERE type = 'end'",
    "CREATE INDEX by_time ON events (type, time)",
    "CREATE INDEX by_camera ON events (camera, time)",
    "CREATE INDEX unsent ON events (slot, broker, seq) WHERE broker IS NOT NULL",
    """CREATE TABLE open (
        id TEXT PRIMARY KEY,
        camera TEXT NOT NULL,
        began TEXT NOT NULL,
        ending TEXT NOT NULL,  -- the end event to publish if the agent crashes
        broker TEXT,
        slot INTEGER NOT NULL
    )""",
    "CREATE TABLE limits (name TEXT PRIMARY KEY, value REAL NOT NULL)",
)
_VERSION_2 = (
    """CREATE TABLE erasures (
        generation INTEGER PRIMARY KEY AUTOINCREMENT,
        since REAL NOT NULL,   -- Unix times, which may be infinite
        until REAL NOT NULL,
        camera TEXT,           -- NULL for every camera
        created REAL NOT NULL,
        clock_offset REAL NOT NULL,
        event_count INTEGER    -- NULL while rows are being deleted
    )""",
    """CREATE TABLE epoch (
        boot_id TEXT NOT NULL,
        clock_offset REAL NOT NULL,
        first_seq INTEGER NOT NULL,
        start_uptime REAL NOT NULL,
        last_step_uptime REAL NOT NULL
    )""",
    "CREATE TABLE clock_gaps (since REAL NOT NULL, until REAL NOT NULL)",
)
_MILLISECONDS = "CAST(round((julianday({}) - 2440587.5) * 86400000) AS INTEGER)"
_RECORDED_AT = _MILLISECONDS.format("json_extract(body, '$.recorded_at')")
_SECONDS = "round(json_extract(body, '$.end') - json_extract(body, '$.start'), 3)"
USED_BYTES_QUERY = """SELECT (page_count - freelist_count) * page_size
                      FROM pragma_page_count, pragma_freelist_count, pragma_page_size"""
# This version only adds objects, so they can also be temporary. Its INTEGER times are Unix times in milliseconds.
_VERSION_3 = (
    """CREATE TABLE migration (  -- one row: the space that this migration added, which the size limit does not count
        last_seq INTEGER NOT NULL,
        bytes_before INTEGER NOT NULL,
        span_count INTEGER,       -- of the migrated spans that remain
        bytes_per_span REAL
    )""",
    f"INSERT INTO migration (last_seq, bytes_before) SELECT ifnull(max(seq), 0), ({USED_BYTES_QUERY}) FROM events",
    """CREATE TABLE spans (       -- a materialized view of span_source, without the rows of staged imports
        seq INTEGER PRIMARY KEY,  -- of the end event
        kind TEXT NOT NULL,       -- 'narration' or 'activity'
        id TEXT NOT NULL,
        camera TEXT NOT NULL,
        name TEXT NOT NULL,       -- the narration's text, or the activity's id
        scene TEXT NOT NULL,      -- the narration's scene, or the activity's label
        since INTEGER NOT NULL,   -- the filming time where there is one, and otherwise the time of narration
        until INTEGER NOT NULL,
        seconds REAL NOT NULL     -- in source time
    )""",
    f"""CREATE VIEW span_source AS
        SELECT seq, iif(type = 'end', 'narration', 'activity'), id, camera, text,
               coalesce(json_extract(body, '$.scene'), json_extract(body, '$.label'), ''),
               ifnull({_RECORDED_AT} - round({_SECONDS} * 1000), {_MILLISECONDS.format("began")}),
               ifnull({_RECORDED_AT}, {_MILLISECONDS.format("time")}),
               {_SECONDS}
        FROM events WHERE +type IN {END_TYPES}""",
    "INSERT OR IGNORE INTO spans SELECT * FROM span_source",
    "CREATE INDEX spans_by_time ON spans (kind, since, until, camera)",
    "CREATE INDEX spans_by_name ON spans (kind, name, camera, since, until, seconds)",
    "CREATE INDEX spans_by_scene ON spans (kind, scene, camera, since, until, seconds)",
    "CREATE TABLE models (id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE)",
    """CREATE TABLE embeddings (
        seq INTEGER PRIMARY KEY,  -- of a narration's end event or, while it is open, of its start event
        model_id INTEGER NOT NULL,
        vector BLOB NOT NULL
    )""",
    """CREATE TABLE imports (
        id TEXT PRIMARY KEY,
        file BLOB NOT NULL,
        fingerprint TEXT NOT NULL,
        recorded_at REAL NOT NULL,
        token TEXT,               -- NULL until the import is complete
        staging_slot INTEGER      -- the agent that is writing it, while it has yet to replace an earlier import
    )""",
    """CREATE TABLE file_events (
        seq INTEGER PRIMARY KEY,
        import_id TEXT,
        since INTEGER,            -- filming times, which differ only for an end event
        until INTEGER
    )""",
    "CREATE INDEX file_events_by_import ON file_events (import_id)",
    """CREATE TABLE tombstones (
        file_key TEXT,
        kind TEXT,
        start REAL,               -- seconds in the file
        "end" REAL,
        PRIMARY KEY (file_key, kind, start, "end")
    ) WITHOUT ROWID""",
    """CREATE TABLE coverage (
        stream_id TEXT UNIQUE,    -- lets the agent extend the interval
        camera TEXT NOT NULL,
        began INTEGER NOT NULL,   -- when its first and its last clip were narrated
        time INTEGER NOT NULL,
        recorded_at INTEGER,
        seconds REAL NOT NULL,    -- in source time
        import_id TEXT,
        first_seq INTEGER NOT NULL,
        since INTEGER AS (ifnull(recorded_at, began)),
        until INTEGER AS (ifnull(recorded_at + round(seconds * 1000), time))
    )""",
    # Earlier versions stored no coverage. It is inferred from runs of narrations up to 60 s apart (gaps and islands).
    """INSERT INTO coverage (camera, began, time, seconds, first_seq)
        WITH narrations AS (
            SELECT seq, spans.camera, since, until, seconds, json_extract(body, '$.start') AS start
            FROM spans JOIN events USING (seq)
        ), gaps AS (
            SELECT *, round(start - lag(start + seconds) OVER run, 2) AS gap, since - lag(until) OVER run AS time_gap
            FROM narrations WINDOW run AS (PARTITION BY camera ORDER BY seq)
        ), islands AS (
            SELECT *, sum((gap BETWEEN 0 AND 60 AND time_gap BETWEEN -5000 AND gap * 1000 + 5000) IS NOT TRUE)
                      OVER (PARTITION BY camera ORDER BY seq) AS island FROM gaps
        )
        SELECT camera, min(since), max(until), round(max(start + seconds) - min(start), 3), min(seq) - 1
        FROM islands GROUP BY camera, island""",
    f"""INSERT INTO coverage (camera, began, time, seconds, first_seq)
        SELECT camera, {_MILLISECONDS.format("began")}, {_MILLISECONDS.format("json_extract(body, '$.time')")},
               {_SECONDS}, (SELECT ifnull(max(seq), 0) FROM events)
        FROM (SELECT camera, began, ending AS body FROM open)""",
    f"""CREATE TRIGGER on_insert AFTER INSERT ON events WHEN new.type IN {END_TYPES} BEGIN
        INSERT OR IGNORE INTO spans SELECT * FROM span_source WHERE seq = new.seq;
    END""",
    """CREATE TRIGGER on_update AFTER UPDATE OF camera, time, began, text, body ON events
    WHEN EXISTS (SELECT 1 FROM spans WHERE seq = new.seq) BEGIN
        REPLACE INTO spans SELECT * FROM span_source WHERE seq = new.seq;
    END""",
    """CREATE TRIGGER on_delete AFTER DELETE ON events BEGIN
        DELETE FROM spans WHERE seq = old.seq;
        DELETE FROM embeddings WHERE seq = old.seq;
        DELETE FROM file_events WHERE seq = old.seq;
    END""",
    """CREATE TRIGGER on_delete_span AFTER DELETE ON spans BEGIN
        UPDATE migration SET span_count = span_count - 1 WHERE old.seq <= last_seq;
    END""",
    f"""UPDATE migration SET (span_count, bytes_per_span) = (
        SELECT count(*), 1.0 * (({USED_BYTES_QUERY}) - bytes_before) / max(count(*), 1) FROM spans)""",
)
JOURNAL_SCHEMA = Schema(
    migrations=(_VERSION_1, _VERSION_2, _VERSION_3),
    pragmas=("journal_mode = WAL", "synchronous = NORMAL", "journal_size_limit = 4194304"),
)


def to_milliseconds(seconds: float) -> int:
    return round(seconds * 1000)


def find_start_seq(db: sqlite3.Connection, camera: str, timestamp: str, event_id: str) -> int | None:
    """Return the sequence number of a span's start event, whose `time` is `timestamp`."""
    query = "SELECT max(seq) FROM events INDEXED BY by_camera WHERE camera = ? AND time = ? AND id = ?"
    seq: int | None = db.execute(f"{query} AND type IN {START_TYPES}", (camera, timestamp, event_id)).fetchone()[0]
    return seq


def get_camera_names(db: sqlite3.Connection) -> set[str]:
    """Return every camera in the journal. `events` is read by a loose index scan."""
    names = {camera for (camera,) in db.execute("SELECT camera FROM open UNION SELECT camera FROM coverage")}
    name = ""
    while name := db.execute("SELECT min(camera) FROM events WHERE camera > ?", [name]).fetchone()[0]:
        names.add(name)
    return names


def get_journal_path(state_dir: Path) -> Path:
    return state_dir / "journal.sqlite"


def require_journal(state_dir: Path) -> Path:
    """Return the journal's path. Raise NarratorError if it does not exist."""
    path = get_journal_path(state_dir)
    if not path.exists():
        raise NarratorError(f"There is no journal in {state_dir}. Give the --state-dir that the agent uses.")
    return path


@contextmanager
def open_journal(state_dir: Path) -> Iterator[sqlite3.Connection]:
    """Open an existing journal to read its events, also on a full disk. Any failure raises NarratorError."""
    path = require_journal(state_dir)
    with translate_errors(path), closing(_connect_for_reading(path)) as db:
        yield db


def connect_exclusively(path: Path) -> sqlite3.Connection:
    """Connect without allocating any disk space, and therefore without migrating."""
    return _connect_unmigrated(path, Schema(JOURNAL_SCHEMA.migrations), exclusive=True)


def _connect_for_reading(path: Path) -> sqlite3.Connection:
    with suppress(sqlite3.OperationalError):  # A migration needs write access and free space.
        return connect_database(path, JOURNAL_SCHEMA)
    try:
        return _connect_unmigrated(path, JOURNAL_SCHEMA, exclusive=False)
    except sqlite3.Error as error:
        if not is_disk_full_error(error):
            raise
        return connect_exclusively(path)  # No agent is connected, or the shared-memory file would exist.


def _connect_unmigrated(path: Path, schema: Schema, *, exclusive: bool) -> sqlite3.Connection:
    """If the file is older than version 3, create that version's objects in memory."""
    db = connect_database(path, schema, migrate=False, exclusive=exclusive)
    if db.execute("PRAGMA user_version").fetchone()[0] < 3:
        db.execute("PRAGMA temp_store = MEMORY")
        for statement in _VERSION_3:
            db.execute(re.sub(r"^CREATE (?!INDEX)", "CREATE TEMP ", statement))
    return db
