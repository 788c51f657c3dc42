"""The HTTP API of the journal: cameras, narrations, activities, reports, corrections and deletion."""

import asyncio
import sqlite3
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, StrictBool

from agent.control import Control
from agent.errors import NarratorError
from agent.journal.reader import JournalFilter, JournalReader
from agent.journal.report import build_report
from agent.journal.report_formats import MEDIA_TYPES, Grouping, ReportFormat, format_report
from agent.journal.schema import get_camera_names, open_journal
from agent.utils.concurrency import DaemonThreadExecutor, RequestLimiter
from agent.utils.timeparse import parse_time_range, parse_time_zone
from agent.web.api import WRITE_TIMEOUT_SECONDS
from agent.web.validation import parse_body, parse_query

MAX_PAGE_SIZE = 1000
MAX_ACTIVITY_RANGE_DAYS = 32
MAX_PENDING_READS = 128
MAX_PENDING_REPORTS = 4
REPORT_BUFFER_BYTES = 1 << 20


class RangeQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")  # A misspelt bound must not select the whole journal.

    since: str | None = None
    until: str | None = None
    camera: str | None = None
    time_zone: str | None = None

    def to_filter(self, now: datetime) -> JournalFilter:
        time_range = parse_time_range(self.since, self.until, now, parse_time_zone(self.time_zone), key_prefix="")
        return JournalFilter(*time_range, self.camera)


class PageQuery(RangeQuery):
    order: Literal["newest", "oldest"] = "newest"
    limit: int = Field(default=100, ge=1, le=MAX_PAGE_SIZE)
    cursor: str | None = None


class ReportQuery(RangeQuery):
    by: Grouping = "activity"
    format: ReportFormat = "json"


class CorrectionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    text: str
    teach: StrictBool = True


class JournalHandlers:
    """Reports have a thread of their own, so that a long one does not delay the page."""

    def __init__(self, control: Control, state_dir: Path) -> None:
        self._control = control
        self._state_dir = state_dir
        self._read_thread = DaemonThreadExecutor("journal reads")
        self._read_limiter = RequestLimiter(MAX_PENDING_READS, "journal reads")
        self._report_thread = DaemonThreadExecutor("reports")
        self._report_limiter = RequestLimiter(MAX_PENDING_REPORTS, "reports")

    def create_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/journal/cameras", self.list_cameras),
            web.get("/api/narrations", self.list_narrations),
            web.patch("/api/narrations/{id}", self.correct_narration),
            web.delete("/api/narrations/{id}", self.delete_span),
            web.get("/api/activities", self.list_activities),
            web.delete("/api/activities/{id}", self.delete_span),
            web.get("/api/report", self.stream_report, allow_head=False),
        ]

    async def run_threads(self, app: web.Application) -> AsyncIterator[None]:
        with self._read_thread, self._report_thread:
            yield

    async def list_cameras(self, request: web.Request) -> web.Response:
        def read_cameras(db: sqlite3.Connection) -> object:
            ranges = JournalReader(db, JournalFilter()).get_camera_ranges()
            names = get_camera_names(db) & ranges.keys()  # A camera's coverage can outlast its events.
            cameras = [{"name": name, "first": ranges[name][0], "last": ranges[name][1]} for name in sorted(names)]
            return sorted(cameras, key=lambda camera: camera["last"], reverse=True)

        return await self._respond_with_json(read_cameras)

    async def list_narrations(self, request: web.Request) -> web.Response:
        query = parse_query(request, PageQuery)
        journal_filter = query.to_filter(datetime.now(UTC))
        if query.order == "oldest" and query.cursor:
            raise NarratorError("cursor: only order=newest has a cursor.")

        def read_page(db: sqlite3.Connection) -> object:
            reader = JournalReader(db, journal_filter)
            if query.order == "oldest":
                segments, cursor = reader.find_adjacent(query.limit, forwards=True), None
            else:
                segments, cursor = reader.read_page(query.limit, query.cursor)
            return {"narrations": [segment.to_dict() for segment in segments], "cursor": cursor}

        return await self._respond_with_json(read_page)

    async def list_activities(self, request: web.Request) -> web.Response:
        now = datetime.now(UTC)
        journal_filter = parse_query(request, RangeQuery).to_filter(now)
        since, until = journal_filter.since, journal_filter.until or now
        if since is None or (until - since).days >= MAX_ACTIVITY_RANGE_DAYS:
            raise NarratorError(f"since: give a range of under {MAX_ACTIVITY_RANGE_DAYS} days, or use /api/report.")

        def read_activities(db: sqlite3.Connection) -> object:
            activities = JournalReader(db, journal_filter).read_activities()
            totals = build_report(db, journal_filter, "activity", now).iter_dicts()
            return {"activities": [activity.to_dict() for activity in activities], "totals": list(totals)}

        return await self._respond_with_json(read_activities)

    async def stream_report(self, request: web.Request) -> web.StreamResponse:
        now = datetime.now(UTC)
        query = parse_query(request, ReportQuery)
        journal_filter, zone = query.to_filter(now), parse_time_zone(query.time_zone)

        def write_report(db: sqlite3.Connection) -> None:
            for text in format_report(build_report(db, journal_filter, query.by, now), query.format, zone):
                file.write(text.encode())
            file.seek(0)

        # Spooled, so that a slow client occupies no thread, and a failure gets an error status.
        with self._report_limiter, SpooledTemporaryFile(REPORT_BUFFER_BYTES, dir=str(self._state_dir)) as file:
            await self._read_journal(self._report_thread, write_report)
            response = web.StreamResponse()
            response.content_type, response.charset = MEDIA_TYPES[query.format], "utf-8"
            await response.prepare(request)
            while chunk := await asyncio.to_thread(file.read, REPORT_BUFFER_BYTES):
                async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
                    await response.write(chunk)
        return response

    async def correct_narration(self, request: web.Request) -> web.Response:
        body = await parse_body(request, CorrectionRequest)
        result = await self._control.correct_narration(request.match_info["id"], body.text, teach=body.teach)
        return web.json_response(asdict(result))

    async def delete_span(self, request: web.Request) -> web.Response:
        await self._control.delete_span(request.match_info["id"])
        return web.Response(status=204)

    async def _respond_with_json(self, read: Callable[[sqlite3.Connection], object]) -> web.Response:
        with self._read_limiter:
            return web.json_response(await self._read_journal(self._read_thread, read))

    async def _read_journal[T](self, thread: DaemonThreadExecutor, read: Callable[[sqlite3.Connection], T]) -> T:
        def run_read() -> T:
            with open_journal(self._state_dir) as db:
                return read(db)

        await self._control.flush_journal()
        return await thread.submit(run_read)
