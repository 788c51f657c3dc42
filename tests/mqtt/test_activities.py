"""Activities through the pipeline and a real broker. FakeNarrator takes a clip's text for an activity's id."""

import asyncio
import math
import shutil
from datetime import datetime

import pytest

from agent.config.loader import load_settings
from agent.erasure_record import ErasureRecord
from agent.mqtt.activity_totals import compute_total
from agent.mqtt.retained import clear_retained_narrations
from tests.support.fakes import (
    FakeCamera,
    erase_and_wait,
    read_journal_events,
    run_pipeline,
    send_and_wait,
    wait_until_async,
)
from tests.support.mosquitto import Subscriber, wait_until

pytestmark = pytest.mark.usefixtures("fake_narrator")


@pytest.fixture
def settings(broker):
    return load_settings(name="home", mqtt={"url": broker.url}, activities={"stove": {"match": "fry egg"}})


async def perform_activity(camera, control, activity_id):
    """Send one-second clips until the activity is open, and return its start event."""
    async with asyncio.timeout(30):
        while True:
            await camera.send_clip(activity_id, duration_seconds=1)
            await asyncio.sleep(0.01)
            for event in control.get_camera_states()["cam"].activities:
                if event.activity == activity_id:
                    return event


async def wait_for_payloads(subscriber, expected):
    await wait_until_async(lambda: {key: subscriber.get_last_payload(f"cam/{key}") for key in expected} == expected)


def read_retained_activities(broker):
    with Subscriber(broker) as subscriber:
        subscriber.publish("barrier", "end")
        wait_until(lambda: subscriber.get_payloads("barrier"))
    retained = {message.topic.removeprefix("narrator/home/cam/"): message.payload for message in subscriber.messages}
    return {key: value for key, value in retained.items() if key == "activity" or key.endswith("/stove")}


@pytest.mark.parametrize("interruption", ["pause", "outage"])
async def test_topics_and_journal_follow_activities(settings, subscriber, state_dir, interruption):
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        await wait_for_payloads(subscriber, {"activity": "", "activities/stove": "OFF", "seconds_today/stove": "0"})
        await perform_activity(camera, control, "cooking")
        await perform_activity(camera, control, "stove")
        await wait_for_payloads(subscriber, {"activity": "cooking", "activities/stove": "ON"})
        await (control.set_enabled("cam", False) if interruption == "pause" else camera.send_outage())
        await wait_for_payloads(subscriber, {"activity": "", "activities/stove": "OFF"})
    await wait_until_async(lambda: subscriber.get_events() == read_journal_events(state_dir))
    events = [(event["type"], event["activity"]) for event in subscriber.get_events() if "activity" in event]
    assert events == [(f"activity_{kind}", key) for kind in ("start", "end") for key in ("cooking", "stove")]


async def test_totals_leave_the_broker_at_exit_and_return_from_the_journal(settings, broker, subscriber, state_dir):
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        await perform_activity(camera, control, "stove")
        await wait_until_async(lambda: subscriber.get_last_payload("last_seen/stove"))
    assert read_retained_activities(broker) == {"activities/stove": b"OFF"}
    assert not list(state_dir.glob("mqtt/*.retained"))
    (end,) = [event for event in read_journal_events(state_dir) if event["type"] == "activity_end"]
    async with run_pipeline(settings, [FakeCamera()]) as control:
        seconds = str(round(end["end"] - end["start"]))
        await wait_for_payloads(subscriber, {"last_seen/stove": end["time"], "seconds_today/stove": seconds})
        await erase_and_wait(control, everything=True)
        await wait_for_payloads(subscriber, {"last_seen/stove": "", "seconds_today/stove": "0"})


async def test_erased_activity_restarts_under_a_new_id(settings, subscriber, state_dir):
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        first = await perform_activity(camera, control, "stove")
        await wait_until_async(lambda: first.id in str(read_journal_events(state_dir)))
        await erase_and_wait(control, everything=True)
        await wait_for_payloads(subscriber, {"activities/stove": "OFF"})
        await send_and_wait(camera, control, "other")
        second = await perform_activity(camera, control, "stove")
    assert second.id != first.id
    assert [event["id"] for event in read_journal_events(state_dir) if "activity" in event] == [second.id] * 2


async def test_forget_clears_the_activity_topics_of_a_crashed_run(settings, broker, subscriber, state_dir):
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        await perform_activity(camera, control, "stove")
        await wait_for_payloads(subscriber, {"activities/stove": "ON"})
        snapshot = shutil.copytree(state_dir / "mqtt", state_dir.parent / "snapshot")
    await wait_until_async(lambda: subscriber.get_last_payload("available") == "offline")
    shutil.copytree(snapshot, state_dir / "mqtt", dirs_exist_ok=True)
    for suffix in ("activity", "activities/stove", "last_seen/stove", "seconds_today/stove"):
        subscriber.publish(f"narrator/home/cam/{suffix}", "secret", retain=True)
    await asyncio.to_thread(clear_retained_narrations, load_settings(), ErasureRecord(-math.inf, math.inf))
    assert read_retained_activities(broker) == {}


def test_time_today_starts_at_local_midnight():
    midnight = datetime(2027, 1, 8).timestamp()
    intervals = [(midnight - 900, midnight - 800), (midnight - 30, midnight + 20), (midnight + 60, midnight + 65)]
    assert compute_total(intervals, midnight + 100).seconds_today == 25
    assert compute_total([], midnight, "2027-01-01T00:00:00.000Z") == ("2027-01-01T00:00:00.000Z", 0)
