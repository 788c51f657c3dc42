-- Dump of a database that commit d611626 wrote, with invented data. Do not edit.
PRAGMA journal_mode = wal;
PRAGMA user_version = 2;
BEGIN TRANSACTION;
CREATE TABLE clock_gaps (since REAL NOT NULL, until REAL NOT NULL);
CREATE TABLE epoch (
        boot_id TEXT NOT NULL,
        clock_offset REAL NOT NULL,
        first_seq INTEGER NOT NULL,
        start_uptime REAL NOT NULL,
        last_step_uptime REAL NOT NULL
    );
INSERT INTO "epoch" VALUES('invented',1799409847.8182168,1,12175.309088002001,12175.372285083);
CREATE TABLE erasures (
        generation INTEGER PRIMARY KEY AUTOINCREMENT,
        since REAL NOT NULL,   -- Unix times, which may be infinite
        until REAL NOT NULL,
        camera TEXT,           -- NULL for every camera
        created REAL NOT NULL,
        clock_offset REAL NOT NULL,
        event_count INTEGER    -- NULL while rows are being deleted
    );
CREATE TABLE events (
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
    );
INSERT INTO "events" VALUES(1,'start','00000000000000000000000000000001','glasses','2026-12-20T09:00:00.250Z','2026-12-20T09:00:00.250Z','fill kettle','{"type": "start", "id": "00000000000000000000000000000001", "camera": "glasses", "time": "2026-12-20T09:00:00.250Z", "text": "fill kettle", "scene": "making tea", "confidence": 0.5, "start": 0.0}',NULL,NULL);
INSERT INTO "events" VALUES(2,'end','00000000000000000000000000000001','glasses','2026-12-20T09:00:10.250Z','2026-12-20T09:00:00.250Z','fill kettle','{"type": "end", "id": "00000000000000000000000000000001", "camera": "glasses", "time": "2026-12-20T09:00:10.250Z", "text": "fill kettle", "scene": "making tea", "confidence": 0.5, "start": 0.0, "end": 10.0, "mean_confidence": 0.5}',NULL,NULL);
INSERT INTO "events" VALUES(3,'start','00000000000000000000000000000002','glasses','2026-12-20T09:00:30.250Z','2026-12-20T09:00:30.250Z','pour water','{"type": "start", "id": "00000000000000000000000000000002", "camera": "glasses", "time": "2026-12-20T09:00:30.250Z", "text": "pour water", "scene": "making tea", "confidence": 0.5, "start": 30.0}','broker.example:1883 as home',0);
INSERT INTO "events" VALUES(4,'end','00000000000000000000000000000002','glasses','2026-12-20T09:00:40.250Z','2026-12-20T09:00:30.250Z','pour water','{"type": "end", "id": "00000000000000000000000000000002", "camera": "glasses", "time": "2026-12-20T09:00:40.250Z", "text": "pour water", "scene": "making tea", "confidence": 0.5, "start": 30.0, "end": 40.0, "mean_confidence": 0.5}','broker.example:1883 as home',0);
INSERT INTO "events" VALUES(5,'start','00000000000000000000000000000003','video','2026-12-20T09:01:40.250Z','2026-12-20T09:01:40.250Z','stir tea','{"type": "start", "id": "00000000000000000000000000000003", "camera": "video", "time": "2026-12-20T09:01:40.250Z", "text": "stir tea", "scene": "making tea", "confidence": 0.5, "start": 0.0}','broker.example:1883 as home',0);
INSERT INTO "events" VALUES(6,'end','00000000000000000000000000000003','video','2026-12-20T09:01:42.250Z','2026-12-20T09:01:40.250Z','stir tea','{"type": "end", "id": "00000000000000000000000000000003", "camera": "video", "time": "2026-12-20T09:01:42.250Z", "text": "stir tea", "scene": "making tea", "confidence": 0.5, "start": 0.0, "end": 20.0, "mean_confidence": 0.5}','broker.example:1883 as home',0);
INSERT INTO "events" VALUES(7,'start','00000000000000000000000000000004','glasses','2026-12-20T10:00:00.250Z','2026-12-20T10:00:00.250Z','drink tea','{"type": "start", "id": "00000000000000000000000000000004", "camera": "glasses", "time": "2026-12-20T10:00:00.250Z", "text": "drink tea", "scene": "making tea", "confidence": 0.5, "start": 0.0}','broker.example:1883 as home',0);
CREATE TABLE limits (name TEXT PRIMARY KEY, value REAL NOT NULL);
INSERT INTO "limits" VALUES('megabytes',300.0);
INSERT INTO "limits" VALUES('last_time',1799422023.1923978);
CREATE TABLE open (
        id TEXT PRIMARY KEY,
        camera TEXT NOT NULL,
        began TEXT NOT NULL,
        ending TEXT NOT NULL,  -- the end event to publish if the agent crashes
        broker TEXT,
        slot INTEGER NOT NULL
    );
INSERT INTO "open" VALUES('00000000000000000000000000000004','glasses','2026-12-20T10:00:00.250Z','{"type": "end", "id": "00000000000000000000000000000004", "camera": "glasses", "time": "2026-12-20T10:00:05.250Z", "text": "drink tea", "scene": "making tea", "confidence": 0.5, "start": 0.0, "end": 5.0, "mean_confidence": 0.5}','broker.example:1883 as home',0);
CREATE INDEX by_text ON events (type, text, camera, time);
CREATE INDEX by_scene ON events (json_extract(body, '$.scene'), camera, time) WHERE type = 'end';
CREATE INDEX by_time ON events (type, time);
CREATE INDEX by_camera ON events (camera, time);
CREATE INDEX unsent ON events (slot, broker, seq) WHERE broker IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('events',7);
COMMIT;
