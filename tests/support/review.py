"""Imported recordings in a real journal, and a real agent that serves them."""

from contextlib import asynccontextmanager, closing

import aiohttp

from agent.config.loader import load_settings
from agent.events import ActivityStartEvent, StartEvent, format_unix_time, parse_timestamp
from agent.journal.writer import JournalWriter
from tests.support.fakes import run_pipeline
from tests.support.media import find_free_port

TOKEN = "sixteen-letters-or-more"


def write_recording(state_dir, filming_time, spans, camera="gopro", file="/videos/GX010042.MP4"):
    """Write `spans` of (text, start, end) in seconds. A text that is an (id, label) pair is an activity."""
    events = []
    for text, start, end in spans:
        recorded_at = format_unix_time(parse_timestamp(filming_time) + start)
        fields = {"camera": camera, "confidence": 0.8, "start": start}
        fields |= {"file": file, "file_offset": start, "recorded_at": recorded_at}
        if isinstance(text, str):
            event = StartEvent(text=text, scene="kitchen", **fields)
        else:
            event = ActivityStartEvent(activity=text[0], label=text[1], **fields)
        events += [event, event.to_end_event(end)]
    with closing(JournalWriter(state_dir, load_settings().journal, broker=None)) as writer:
        writer.write(events)


@asynccontextmanager
async def serve_agent(cameras):
    """Run the pipeline with the page. Yield its Control, an authenticated HTTP client and the sign-in link."""
    origin = f"http://127.0.0.1:{(port := find_free_port())}"
    async with (
        run_pipeline(load_settings(web={"listen": port, "token": TOKEN}), cameras) as control,
        aiohttp.ClientSession(origin, headers={"Authorization": f"Bearer {TOKEN}"}) as client,
    ):
        yield control, client, f"{origin}/?token={TOKEN}"
