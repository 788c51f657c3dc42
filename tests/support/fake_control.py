"""An in-memory `Control`, and a web server that serves it."""

import contextlib
import math
from collections import Counter

import aiohttp

from agent.config.web import WebSettings
from agent.control import CameraState
from agent.erasure_record import ErasureRecord
from agent.errors import InvalidStateError
from agent.journal.schema import JOURNAL_SCHEMA, get_journal_path
from agent.journal.segments import Segment
from agent.media.frames import Frame
from agent.model.types import Prediction
from agent.utils.concurrency import DropOldestQueue
from agent.utils.database import connect_database
from agent.web.server import serve_web
from tests.support.media import find_free_port, load_photograph


class FakeControl:
    def __init__(self, *names):
        self.is_ready = True
        self.states = {name: CameraState("online", None) for name in names or ["glasses"]}
        self.frame = Frame.from_rgb(load_photograph("coffee.png"))
        self.journal = []
        self.example_counts = Counter()
        self.learned_entries = []
        self.search_filters = []
        self.subscribers = set()

    def publish(self, event):
        self.journal.append(event)
        if event.type != "vocabulary":
            self.states[event.camera] = CameraState("online", event if event.type == "start" else None)
        self.notify_subscribers(event)

    def erase_all(self):
        self.journal.clear()
        self.notify_subscribers(ErasureRecord(-math.inf, math.inf))

    def get_camera_states(self):
        return self.states

    def get_latest_frame(self, camera):
        return self.frame if self.states[camera].status == "online" else None

    async def set_enabled(self, camera, enabled):
        self.states[camera] = CameraState("online" if enabled else "paused", None)
        self.notify_subscribers(None)

    async def query_camera(self, camera, query):
        if self.states[camera].status == "paused":
            raise InvalidStateError(f"{camera} is paused.")
        return Prediction(f"the {query} thing", 0.5, True, "kitchen")

    async def teach(self, camera, text):
        self.example_counts[text] += 5
        self.notify_subscribers(None)
        return text

    async def unteach(self, text):
        del self.example_counts[text]
        self.notify_subscribers(None)
        return text

    def get_example_counts(self):
        return self.example_counts

    def get_learned_entries(self):
        return self.learned_entries

    async def flush_journal(self):
        pass

    async def search(self, text, journal_filter, limit, offset=0, zone=None):
        self.search_filters.append(journal_filter)
        ends = [event for event in self.journal if event.type == "end" and text in event.text]
        ends = [end for end in ends if journal_filter.camera in (None, end.camera)]
        return [Segment(end.camera, end.time, end.time, end.start, end.end, end.text, end.scene) for end in ends][
            offset : offset + limit
        ]

    async def get_recent_events(self, limit):
        return self.journal[-limit:]

    @contextlib.asynccontextmanager
    async def subscribe(self):
        queue = DropOldestQueue(256)
        self.subscribers.add(queue)
        try:
            yield queue
        finally:
            self.subscribers.remove(queue)

    def notify_subscribers(self, event):
        for queue in self.subscribers:
            queue.put(event)


def read_token(state_dir):
    return (state_dir / "web-token").read_text().strip()


@contextlib.asynccontextmanager
async def serve_test_app(control, state_dir, *, sources=(), port=None, scheme="http", authenticated=True, **settings):
    """Start a server with these `[web]` settings, and yield an HTTP client for it and its origin.

    The client sends the bearer token if `authenticated`.
    """
    connect_database(get_journal_path(state_dir), JOURNAL_SCHEMA).close()
    port = port or find_free_port()
    origin = f"{scheme}://127.0.0.1:{port}"
    async with (
        serve_web(WebSettings(listen=port, **settings), control, sources, state_dir),
        aiohttp.ClientSession(origin, cookie_jar=aiohttp.CookieJar(unsafe=True)) as client,
    ):
        if authenticated:
            client.headers["Authorization"] = f"Bearer {settings.get('token') or read_token(state_dir)}"
        yield client, origin
