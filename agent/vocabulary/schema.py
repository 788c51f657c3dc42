"""The schema of vocabulary.sqlite. All times are Unix times, and all embeddings are little-endian fp16."""

from agent.utils.database import Schema

_VERSION_1 = (
    """CREATE TABLE added (
        text TEXT PRIMARY KEY,
        scene TEXT NOT NULL,
        weight REAL NOT NULL,  -- relative frequency; 1 is the base vocabulary's typical narration
        origin TEXT NOT NULL,  -- user, learned or taught
        added REAL NOT NULL,
        used REAL,             -- when a learned narration was last predicted
        lesson INTEGER         -- the upgrade that learned it
    )""",
    # One row for each upgrade, even if it added no narration.
    """CREATE TABLE lessons (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        camera TEXT NOT NULL,
        began REAL NOT NULL,   -- the first frame
        ended REAL NOT NULL,   -- when it was stored
        key TEXT NOT NULL,     -- digest of the image model and the base vocabulary
        look BLOB              -- the scene's embedding; NULL once the scene may be learned again
    )""",
    # The few-shot examples of taught narrations. No image is stored.
    """CREATE TABLE examples (
        id INTEGER PRIMARY KEY AUTOINCREMENT,
        text TEXT NOT NULL,
        camera TEXT NOT NULL,
        seen REAL NOT NULL,    -- the end of the clip
        model TEXT NOT NULL,   -- the image model that produced the embedding
        look BLOB NOT NULL     -- the clip's hand-view embedding
    )""",
    # `added` and `camera` are set if the text is known only from that camera, so that erasure also covers this row.
    "CREATE TABLE removed (text TEXT PRIMARY KEY, added REAL, camera TEXT)",
)

# Reading and erasing use only version 1's tables, so that they work on a disk too full to migrate.
_VERSION_2 = (
    # The latest erasures. Data from these ranges that a running agent still holds in memory must not be stored.
    """CREATE TABLE erasures (
        id INTEGER PRIMARY KEY,
        since REAL NOT NULL,
        until REAL NOT NULL,   -- never later than `erased`
        camera TEXT,           -- NULL means every camera
        erased REAL NOT NULL
    )""",
    # Version 1 changed the origin of a learned narration when it was taught. The time identifies its upgrade.
    """UPDATE added SET origin = 'learned', lesson = lessons.id
       FROM lessons WHERE origin = 'taught' AND lessons.ended = added.added""",
)

_VERSION_3 = (
    # The journal row from which a correction took an example, with one entry for each of the row's time ranges: when
    # it was narrated and, for a file, when it was filmed. Erasing any part of either range erases the example.
    """CREATE TABLE corrections (
        example INTEGER NOT NULL,
        narration TEXT NOT NULL,  -- the id of the row's events
        since REAL NOT NULL,
        until REAL NOT NULL
    )""",
    """CREATE TRIGGER delete_corrections AFTER DELETE ON examples
       BEGIN DELETE FROM corrections WHERE example = old.id; END""",
)

SCHEMA = Schema([_VERSION_1, _VERSION_2, _VERSION_3])
