"""The live page in a real browser."""

import asyncio
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from unittest.mock import AsyncMock
from zoneinfo import ZoneInfo

from aiohttp import web
from aiohttp.test_utils import TestServer

from agent.control import CameraState
from agent.errors import QueueFullError
from agent.events import EndEvent, StartEvent
from agent.vocabulary.entries import Entry
from agent.web import api
from tests.support.fake_control import FakeControl, read_token, serve_test_app
from tests.support.fakes import FakeCamera
from tests.support.media import find_free_port
from tests.support.review import serve_agent, write_recording

MARKUP = "<img src=x onerror=alert(1)>"
TOKEN = "sixteen-letters-or-more"


def publish_narration(control, text, camera="glasses", seconds=None):
    fields = {"camera": camera, "text": text, "scene": MARKUP, "confidence": 0.8, "start": 0}
    control.publish(start := StartEvent(**fields))
    if seconds:
        control.publish(EndEvent(id=start.id, end=seconds, **fields))


async def sign_in(page, origin, state_dir):
    await page.open(f"{origin}/?token={read_token(state_dir)}")
    await page.wait_until("document.querySelector('#status').dataset.status !== 'loading'")


async def submit_form(page, form_id, text):
    await page.evaluate(f"document.querySelector('#{form_id} input').value = {text!r}")
    await page.click(f"#{form_id} button")


async def test_page_renders_events_and_sends_commands_at_phone_width(page, state_dir):
    control, port = FakeControl("glasses", "hall"), find_free_port()
    publish_narration(control, "hang up a coat", "hall")
    await page.resize(320, 640)
    async with serve_test_app(control, state_dir, port=port, token=TOKEN, https=True, scheme="https") as (_, origin):
        await page.open(f"{origin}/?token={TOKEN}")
        await page.wait_until("document.querySelector('#frame').naturalWidth === 320")

        control.learned_entries = [Entry(MARKUP, MARKUP), Entry("froth the milk", "making coffee")]
        publish_narration(control, MARKUP + "w" * 200)
        for selector in ("#narration", "#narration-details", "#learned"):
            await page.wait_for_text(selector, MARKUP)
        assert await page.evaluate("document.querySelectorAll('main img').length") == 1
        assert await page.evaluate("document.documentElement.scrollWidth") == 320

        await page.click("[data-query=next]")
        await page.wait_for_text("#message", "the next thing")
        await page.click("[data-query=detail]")
        await page.wait_for_text("#message", "in detail: the detail thing")
        await page.click("#cameras button:last-child")
        await page.wait_for_text("#narration", "hang up a coat")
        await page.click("#pause")
        await page.wait_for_text("#status", "paused")
        assert [state.status for state in control.states.values()] == ["online", "paused"]
        assert await page.evaluate("document.querySelector('#frame').hidden")

    await page.wait_for_text("#status", "no connection")
    publish_narration(control, "open the door", "hall")
    async with serve_test_app(control, state_dir, port=port, token=TOKEN, https=True, scheme="https"):
        await page.wait_for_text("#narration", "open the door")
    assert page.errors == []


async def test_cross_origin_page_is_blocked(page, state_dir):
    async def get_other_page(request):
        return web.Response(text="<p>Another site", content_type="text/html")

    other_app = web.Application()
    other_app.router.add_get("/", get_other_page)
    control = FakeControl()
    async with serve_test_app(control, state_dir) as (client, origin), TestServer(other_app) as other_server:
        await sign_in(page, origin, state_dir)
        assert await page.evaluate("location.href") == f"{origin}/"
        await page.open(str(other_server.make_url("/")))
        outcomes = await page.evaluate(f"""Promise.allSettled([
            fetch("{origin}/api/state"),
            fetch("{origin}/api/cameras/glasses/enabled", {{method: "PUT", body: '{{"enabled": false}}'}}),
            Object.assign(new Image(), {{src: "{origin}/api/cameras/glasses/picture"}}).decode(),
        ]).then((results) => results.map((result) => result.status))""")
        assert await page.evaluate("localStorage.length") == 0
        # The server on the other port replays the cookie, which a browser may send to every port of a host.
        cookies = (await page.send_command("Network.getCookies", urls=[origin]))["cookies"]
        assert len(cookies) == 1
        headers = {"Cookie": f"{cookies[0]['name']}={cookies[0]['value']}", "Authorization": ""}
        assert (await client.get("/api/state", headers=headers)).status == 401
        assert (await client.post("/api/session", headers=headers)).status == 401
    assert outcomes == ["rejected"] * 3
    assert control.states["glasses"].status == "online"


async def test_page_teaches_searches_and_clears_erased_history(page, state_dir):
    control = FakeControl()
    publish_narration(control, f"drill {MARKUP}", seconds=12)
    await page.resize(320, 640)
    async with serve_test_app(control, state_dir) as (_, origin):
        await sign_in(page, origin, state_dir)
        await submit_form(page, "teach", MARKUP + "w" * 150)
        await page.wait_for_text("#taught", MARKUP)
        await submit_form(page, "search", "piano")
        await page.wait_for_text("#search-message", "nothing")
        await page.evaluate("search.elements.since.value = '24h'; search.elements.scope.value = 'selected'")
        await submit_form(page, "search", "drill")
        await page.wait_for_text("#search-results", MARKUP)
        assert control.search_filters[-1].camera == "glasses" and control.search_filters[-1].since
        assert await page.evaluate("document.querySelectorAll('main img').length") == 1
        assert await page.evaluate("document.documentElement.scrollWidth") == 320

        await page.evaluate("window.confirm = () => true")
        await page.click("#taught button")
        control.erase_all()
        await page.wait_until("!document.querySelector('#taught li, #search-results li')")
    assert not control.example_counts and page.errors == []


async def test_page_state_follows_selected_camera(page, state_dir):
    control = FakeControl("glasses", "hall", "film")
    control.states["film"] = CameraState("offline", None)
    publish_narration(control, "open the door", "hall", seconds=3)
    publish_narration(control, "open the tap", seconds=3)
    file_source = SimpleNamespace(name="film", live=False)
    async with serve_test_app(control, state_dir, sources=[file_source]) as (_, origin):
        await sign_in(page, origin, state_dir)
        await page.wait_for_text("#cameras [value=film]", "finished")
        await page.evaluate("search.elements.scope.value = 'selected'")
        await submit_form(page, "search", "open")
        await page.wait_for_text("#search-results", "open the tap")
        await page.click("[data-query=scene]")
        await page.wait_for_text("#message", "the scene thing")

        await page.click("#cameras [value=hall]")
        assert await page.evaluate("document.querySelector('#message').hidden")
        await page.wait_for_text("#search-results", "open the door")
        assert "tap" not in await page.evaluate("document.querySelector('#search-results').innerText")

        await page.click("#pause")
        await page.wait_for_text("#cameras [value=hall]", "paused")
        await page.reload()
        await page.wait_for_text("#cameras [aria-pressed=true]", "hall")
        await page.wait_for_text("#status", "paused")
    assert page.errors == []


async def test_page_clears_stale_state_and_shows_rejection_reason(page, state_dir, monkeypatch):
    control, port = FakeControl(), find_free_port()
    control.query_camera = AsyncMock(side_effect=QueueFullError("Too many requests."))
    publish_narration(control, "fill the kettle")
    async with serve_test_app(control, state_dir, port=port) as (_, origin):
        await sign_in(page, origin, state_dir)
        await page.wait_for_text("#narration", "kettle")
        await page.click("[data-query=next]")
        await page.wait_for_text("#error", "too many requests")
    await page.wait_for_text("#status", "no connection")
    assert await page.get_texts("#narration") == [""]

    monkeypatch.setattr(api, "MAX_EVENT_STREAMS", 0)
    async with serve_test_app(control, state_dir, port=port):
        await page.wait_for_text("#connection-error", "pages are already open")
        monkeypatch.setattr(api, "MAX_EVENT_STREAMS", 1)
        await page.wait_for_text("#status", "live")
        assert await page.evaluate("document.querySelector('#error').hidden")
    assert page.errors == []


async def test_page_shows_year_and_more_results(page, state_dir):
    control = FakeControl()
    year = datetime.now(UTC).year - 1
    fields = {"camera": "glasses", "text": "fill the kettle", "scene": "kitchen", "confidence": 0.8, "start": 0}
    for minute in range(25):
        control.publish(start := StartEvent(time=f"{year}-06-01T12:{minute:02}:05.900Z", **fields))
        control.publish(start.to_end_event(12, f"{year}-06-01T12:{minute:02}:17.900Z"))
    await page.send_command("Emulation.setTimezoneOverride", timezoneId="UTC")
    async with serve_test_app(control, state_dir) as (_, origin):
        await sign_in(page, origin, state_dir)
        await submit_form(page, "search", "kettle")
        await page.wait_until("document.querySelectorAll('#search-results li').length === 20")
        await page.wait_for_text("#search-results small", str(year))
        await page.click("#search-more")
        await page.wait_until("document.querySelectorAll('#search-results li').length === 25")
        assert await page.evaluate("document.querySelector('#search-more').hidden")


async def test_controls_keep_position_and_typed_text(page, state_dir):
    async def teach_slowly(camera, text):
        await reply_allowed.wait()
        return text

    control, reply_allowed = FakeControl(), asyncio.Event()
    control.teach = teach_slowly
    await page.resize(390, 844)
    async with serve_test_app(control, state_dir) as (_, origin):
        await sign_in(page, origin, state_dir)
        button_offsets = set()
        for text in ("stir", "pour the boiling water from the kettle into the teapot", "word " * 39 + "end"):
            publish_narration(control, text)
            await page.wait_for_text("#narration", text)
            button_offsets.add(await page.evaluate("document.querySelector('#pause').getBoundingClientRect().top"))
        assert len(button_offsets) == 1

        await submit_form(page, "teach", "feed the gecko")
        await page.evaluate("document.querySelector('#teach input').value = 'water the fern'")
        reply_allowed.set()
        await page.wait_for_text("#message", "taught: feed the gecko")
        assert await page.evaluate("document.querySelector('#teach input').value") == "water the fern"


async def test_search_uses_browser_time_zone_and_opens_result(page, narrator, state_dir, monkeypatch):
    monkeypatch.setattr("agent.runtime.inference.load_narrator", lambda settings: narrator)
    zone = ZoneInfo(f"Etc/GMT{datetime.now(UTC).hour - 12 or 1:+}")  # It is about noon there, and it is not UTC.
    midnight = datetime.now(zone).replace(hour=0, minute=0, second=0, microsecond=0)
    spans = [("drill hole", 0, 10), ("drill hole", 1200, 1210), ("feed dog", 1800, 1810)]
    write_recording(state_dir, (midnight - timedelta(minutes=10)).isoformat(), spans)
    await page.send_command("Emulation.setTimezoneOverride", timezoneId=zone.key)
    async with serve_agent([FakeCamera()]) as (_, _, link):
        await page.open(link)
        await submit_form(page, "search", "drill today")
        await page.wait_for_text("#search-results", "% confidence")
        (result,) = await page.get_texts("#search-results li")
        assert "00:10:00" in result and "GX010042.MP4" in result
        await page.click("#search-results button")
        await page.wait_for_text("#timeline .target", "00:10:00")
        assert await page.get_texts("#timeline .text") == ["drill hole"]
    assert page.errors == []
