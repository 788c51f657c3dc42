"""The day's review in a real browser, on a running agent with a real journal."""

import time

import numpy as np
import pytest

from agent.vocabulary.entries import Entry
from agent.vocabulary.store import UpgradeRecord, VocabularyStore
from tests.support.fakes import FakeCamera, read_journal_events, send_and_wait, wait_until_async
from tests.support.review import serve_agent, write_recording

pytestmark = pytest.mark.usefixtures("fake_narrator")

MARKUP = "<img src=x onerror=alert(1)>"
COOKING = ("cooking", "Cooking")
STEP_COUNT = 70


@pytest.fixture(autouse=True)
def _recordings(state_dir):
    """In Tokyo, 70 minutes from 08:00 on 2 March, and one narration on 10 February."""
    steps = [(f"step {index}", 60 * index, 60 * index + 60) for index in range(STEP_COUNT)]
    activities = [(COOKING, 0, 600), (("stove", MARKUP), 300, 420), (COOKING, 3000, 4200)]
    write_recording(state_dir, "2026-03-01T23:00:00Z", steps + activities)
    write_recording(state_dir, "2026-02-10T03:00:00Z", [(MARKUP + "w" * 150, 0, 5)], file=f"/videos/{MARKUP}.mp4")


async def open_recording(page, link):
    await page.send_command("Emulation.setTimezoneOverride", timezoneId="Asia/Tokyo")
    await page.open(link)
    await page.wait_until("document.querySelector('#recorded-cameras [value=gopro]') !== null")
    await page.set_value("#recorded-cameras", "gopro")
    await page.wait_for_text("#timeline li", "step 69")
    await page.wait_for_text("#lanes", "cooking")
    await page.evaluate("window.confirm = () => true")


async def click_and_wait_for_row(page, selector, expected_text):
    await page.click(selector)
    await page.wait_for_text("#timeline li", expected_text)


@pytest.mark.parametrize("width", [360, 1280])
async def test_review_of_imported_recording(page, state_dir, tmp_path, width):
    await page.resize(width, 800)
    async with serve_agent([FakeCamera()]) as (_, _, link):
        await open_recording(page, link)
        assert await page.evaluate("[day.value, document.querySelector('#live-view').hidden]") == ["2026-03-02", True]
        assert await page.get_texts("#lanes button") == ["Cooking30 min", f"{MARKUP}2 min"]
        assert await page.get_texts("#axis span") == ["08:00", "08:15", "08:30", "08:45", "09:00", "09:15"]
        await page.wait_for_text("#timeline li", "09:09:00\u201309:10:00")
        await page.wait_for_text("#timeline li", "GX010042.MP4\u00a0at\u00a01:09:00")

        texts = await page.get_texts("#timeline .text")
        for expected_text in ("step 39", "step 9", MARKUP):
            await click_and_wait_for_row(page, "#earlier", expected_text)
            texts += await page.get_texts("#timeline .text")
        assert texts[:-1] == [f"step {index}" for index in reversed(range(STEP_COUNT))]
        assert await page.evaluate("[day.value, earlier.ariaDisabled]") == ["2026-02-10", "true"]
        assert await page.evaluate("document.documentElement.scrollWidth") == width
        assert await page.evaluate("document.querySelectorAll('main img').length") == 1
        for expected_text in ("step 29", "step 59", "step 69"):
            await click_and_wait_for_row(page, "#later", expected_text)
        await click_and_wait_for_row(page, "#previous-day", MARKUP)
        await page.reload()
        await page.wait_for_text("#timeline li", MARKUP)
        await page.set_value("#day", "2026-02-20")
        await page.wait_until("!timeline.children.length")
        await click_and_wait_for_row(page, "#next-day", "step 69")

        await page.wait_for_text("#lanes", "cooking")
        await page.click_at("#lanes .track", 0.2)
        await page.wait_for_text("#occurrence", "08:00:00\u201308:10:00")
        await page.wait_for_text("#timeline .target", "step 9")
        await page.evaluate("window.confirm = () => true")
        await click_and_wait_for_row(page, "#timeline .delete", "step 8")
        await page.click("#delete-occurrence")
        await page.wait_for_text("#lanes button", "20 min")
        await page.click("#timeline .correct")
        await page.set_value("#correction [name=text]", "Feed the gecko")
        await page.click("#correction [name=save]")
        await page.wait_for_text("#timeline li", "feed the gecko")
        await page.wait_for_text("#review-message", "not taught")

        await page.send_command("Page.setDownloadBehavior", behavior="allow", downloadPath=str(tmp_path))
        await page.click("#export")
        await wait_until_async((tmp_path / "gopro-2026-03-02.csv").exists)
    assert "feed the gecko" in (tmp_path / "gopro-2026-03-02.csv").read_text()
    journal_texts = {event.get("text") for event in read_journal_events(state_dir)}
    assert journal_texts & {"step 7", "step 8", "step 9", "step 10"} == {"step 7", "step 10"}
    assert page.errors == []


async def test_review_by_keyboard(page):
    async def tab_to(selector):
        for _ in range(40):
            await page.press_key("Tab")
            if await page.evaluate(f"document.activeElement.matches({selector!r})"):
                return
        raise AssertionError(f"Tab does not reach {selector}")

    async with serve_agent([FakeCamera()]) as (_, _, link):
        await open_recording(page, link)
        await tab_to("button.lane")
        for expected_text in ("step 9", "step 69"):
            await page.press_key("Enter")
            await page.wait_for_text("#timeline .target", expected_text)
        await tab_to(".correct")
        await page.press_key("Enter")
        await page.send_command("Input.insertText", text="...")
        await page.press_key("Enter")
        await page.wait_for_text("#correction-error", "no words")
        await page.send_command("Input.insertText", text="stir soup")
        await page.press_key("Enter")
        await page.wait_for_text("#timeline li:focus-within", "stir soup")
        await tab_to(".delete")
        await page.press_key("Enter")
        await page.wait_for_text("#timeline li:focus-within", "step 68")
        nodes = (await page.send_command("Accessibility.getFullAXTree"))["nodes"]
    roles = {"button", "textbox", "searchbox", "combobox"}
    controls = [node for node in nodes if node.get("role", {}).get("value") in roles]
    assert controls and all(node["name"]["value"] for node in controls)


async def test_live_rows_appear_and_quiet_camera_keeps_history(page):
    busy, quiet = FakeCamera("busy"), FakeCamera("quiet")
    async with serve_agent([busy, quiet]) as (control, _, link):
        await page.open(link)
        await page.click("#cameras [value=quiet]")
        for text in ("open door", "sit down"):
            await send_and_wait(quiet, control, text)
            await page.wait_for_text("#timeline .open", text)
        for index in range(110):
            await send_and_wait(busy, control, f"step {index}")
        await page.reload()
        await page.wait_for_text("#timeline .open", "now")
        assert await page.get_texts("#timeline .text") == ["sit down", "open door"]
        assert "quiet" in {event.camera for event in await control.get_recent_events(200)}
    await page.wait_until("!document.querySelector('#timeline .open')")
    assert page.errors == []


async def test_removed_narration_leaves_newly_learned(page, state_dir):
    store = VocabularyStore(state_dir)
    entries = [Entry("froth milk", "making coffee"), Entry("tamp coffee", "making coffee")]
    store.save_upgrade(UpgradeRecord("cam", time.time(), "key", np.ones(4), entries), 10)
    async with serve_agent([FakeCamera()]) as (_, _, link):
        await page.open(link)
        await page.wait_for_text("#learned", "froth milk")
        store.remove_entries(["froth milk"])
        await page.wait_until("learned.textContent === 'tamp coffee'")


async def test_camera_that_is_not_journalled_shows_streamed_rows(page):
    camera = FakeCamera()
    camera.persist_events = False
    async with serve_agent([camera]) as (control, _, link):
        await page.open(link)
        await page.wait_for_text("#day-title", "Today")
        await page.wait_until("document.querySelector('#recorded-cameras [value=gopro]') !== null")
        for text in ("pet cat", "drink coffee"):
            await send_and_wait(camera, control, text)
        await page.wait_for_text("#timeline .open", "drink coffee")
        assert await page.get_texts("#timeline .text") == ["drink coffee", "pet cat"]
        assert await page.get_texts("#timeline button") == []
