"""The JSON and server-sent-events API of the page."""

import asyncio
import contextlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from pydantic import BaseModel, Field, StrictBool

from agent.control import Control, QueryRequest, TeachRequest
from agent.errors import NotFoundError
from agent.events import Event
from agent.journal.reader import JournalFilter
from agent.media.frames import encode_jpeg
from agent.utils.timeparse import parse_time_range, parse_time_zone
from agent.web.validation import parse_body

MAX_EVENT_STREAMS = 32
MAX_HISTORY_EVENTS = 200
MAX_LEARNED_NARRATIONS = 30
DEFAULT_SEARCH_RESULTS = 20
MAX_SEARCH_RESULTS = 1000
MAX_FRAME_SIDE_PIXELS = 960
HEARTBEAT_INTERVAL_SECONDS = 2.0
WRITE_TIMEOUT_SECONDS = 30.0


class EnabledRequest(BaseModel):
    enabled: StrictBool


class SearchRequest(BaseModel):
    text: str
    since: str | None = None
    until: str | None = None
    camera: str | None = None
    limit: int = Field(default=DEFAULT_SEARCH_RESULTS, ge=1, le=MAX_SEARCH_RESULTS)
    offset: int = Field(default=0, ge=0)
    time_zone: str | None = None


class ApiHandlers:
    """Handlers of `/api`. `whip_endpoints` maps each camera that publishes to this server to its WHIP path."""

    def __init__(self, control: Control, whip_endpoints: Mapping[str, str], file_cameras: Collection[str]) -> None:
        self._control = control
        self._whip_endpoints = whip_endpoints
        self._file_cameras = file_cameras
        self._stream_tasks: set[asyncio.Task[None]] = set()
        self._jpeg_lock = asyncio.Lock()  # Limits JPEG encoding to one core, however many clients poll.

    def create_routes(self) -> list[web.RouteDef]:
        return [
            web.get("/api/state", self.get_state),
            web.get("/api/events", self.stream_events, allow_head=False),
            web.get("/api/cameras/{camera}/picture", self.get_frame),
            web.put("/api/cameras/{camera}/enabled", self.set_enabled),
            web.post("/api/cameras/{camera}/ask", self.query_camera),
            web.post("/api/cameras/{camera}/teach", self.teach_narration),
            web.delete("/api/taught", self.unteach_narration),
            web.post("/api/search", self.search_journal),  # Not GET, because proxies log URLs.
        ]

    async def get_state(self, request: web.Request) -> web.Response:
        return web.json_response(self._build_state())

    async def stream_events(self, request: web.Request) -> web.StreamResponse:
        """Send `history` first and after an erasure, each new `event`, and `state` on change and as a heartbeat."""
        if len(self._stream_tasks) >= MAX_EVENT_STREAMS:
            raise web.HTTPServiceUnavailable(text=f"{MAX_EVENT_STREAMS} pages are already open. Close one.\n")
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream", "X-Accel-Buffering": "no"})
        task = asyncio.create_task(self._write_events(request, response))
        self._stream_tasks.add(task)
        task.add_done_callback(self._stream_tasks.discard)
        with contextlib.suppress(ConnectionError, TimeoutError):  # The client disconnected, or stopped reading.
            await task
        return response

    async def close_event_streams(self, app: web.Application) -> None:
        for task in self._stream_tasks:
            task.cancel()
        await asyncio.gather(*self._stream_tasks, return_exceptions=True)

    async def get_frame(self, request: web.Request) -> web.Response:
        async with self._jpeg_lock:
            frame = self._control.get_latest_frame(self._get_camera_name(request))
            if frame is None:
                return web.Response(status=204)
            jpeg = await asyncio.to_thread(encode_jpeg, frame, max_side=MAX_FRAME_SIDE_PIXELS, quality=80)
        return web.Response(body=jpeg, content_type="image/jpeg")

    async def set_enabled(self, request: web.Request) -> web.Response:
        body = await parse_body(request, EnabledRequest)
        await self._control.set_enabled(self._get_camera_name(request), body.enabled)
        return web.Response(status=204)

    async def query_camera(self, request: web.Request) -> web.Response:
        body = await parse_body(request, QueryRequest)
        prediction = await self._control.query_camera(self._get_camera_name(request), body.query)
        return web.json_response(asdict(prediction))

    async def teach_narration(self, request: web.Request) -> web.Response:
        camera = self._get_camera_name(request)
        body = await parse_body(request, TeachRequest)
        text = await (self._control.unteach(body.text) if body.remove else self._control.teach(camera, body.text))
        return web.json_response({"text": text, "examples": self._control.get_example_counts().get(text, 0)})

    async def unteach_narration(self, request: web.Request) -> web.Response:
        body = await parse_body(request, TeachRequest)
        await self._control.unteach(body.text)
        return web.Response(status=204)

    async def search_journal(self, request: web.Request) -> web.Response:
        body = await parse_body(request, SearchRequest)
        zone = parse_time_zone(body.time_zone)
        since, until = parse_time_range(body.since, body.until, datetime.now(UTC), zone, key_prefix="")
        journal_filter = JournalFilter(since, until, body.camera)
        moments = await self._control.search(body.text, journal_filter, body.limit, body.offset, zone)
        return web.json_response([moment.to_dict() for moment in moments])

    async def _write_events(self, request: web.Request, response: web.StreamResponse) -> None:
        # Subscribe before reading the journal, so that no event is missed between the two.
        async with self._control.subscribe() as changes:
            await response.prepare(request)
            # A task, because a timeout around `anext` would close the iterator.
            next_change = asyncio.ensure_future(anext(changes))
            try:
                await self._write_history(response)
                while True:
                    await _write_message(response, "state", json.dumps(self._build_state()))
                    await asyncio.wait([next_change], timeout=HEARTBEAT_INTERVAL_SECONDS)
                    if not next_change.done():
                        continue
                    change = next_change.result()
                    if isinstance(change, Event):
                        await _write_message(response, "event", change.to_json())
                    elif change is not None:  # An erasure or a clock step has changed past events.
                        await self._write_history(response)
                    next_change = asyncio.ensure_future(anext(changes))
            except StopAsyncIteration:
                return
            finally:
                next_change.cancel()
                await asyncio.gather(next_change, return_exceptions=True)

    async def _write_history(self, response: web.StreamResponse) -> None:
        events = await self._control.get_recent_events(MAX_HISTORY_EVENTS)
        await _write_message(response, "history", f"[{','.join(event.to_json() for event in events)}]")

    def _build_state(self) -> dict[str, Any]:
        cameras = [
            {
                "name": name,
                **asdict(state),
                "whip": self._whip_endpoints.get(name),
                "live": name not in self._file_cameras,
            }
            for name, state in self._control.get_camera_states().items()
        ]
        taught = [{"text": text, "examples": count} for text, count in self._control.get_example_counts().items()]
        learned_entries = self._control.get_learned_entries()[-MAX_LEARNED_NARRATIONS:]
        learned = [{"text": entry.text, "scene": entry.scene} for entry in learned_entries]
        return {"ready": self._control.is_ready, "cameras": cameras, "taught": taught, "learned": learned}

    def _get_camera_name(self, request: web.Request) -> str:
        camera_names = self._control.get_camera_states().keys()
        if request.match_info["camera"] not in camera_names:
            raise NotFoundError(f"Unknown camera. The cameras are: {', '.join(camera_names) or 'none'}.")
        return request.match_info["camera"]


async def _write_message(response: web.StreamResponse, name: str, data: str) -> None:
    async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
        await response.write(f"event: {name}\ndata: {data}\n\n".encode())
