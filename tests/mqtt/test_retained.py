import asyncio
import math
import shutil
import stat

import pytest

from agent.config.loader import load_settings
from agent.erasure_record import ErasureRecord
from agent.errors import NarratorError
from agent.mqtt.retained import clear_retained_narrations
from tests.support.fakes import FakeCamera, erase_and_wait, run_pipeline, send_and_wait, wait_until_async
from tests.support.mosquitto import Mosquitto, Subscriber, wait_until

pytestmark = pytest.mark.usefixtures("fake_narrator")

ERASE_ALL = ErasureRecord(-math.inf, math.inf)


def read_retained_narrations(broker):
    """Return the narration and scene messages that a new subscriber receives."""
    with Subscriber(broker) as subscriber:
        subscriber.publish("barrier", "end")
        wait_until(lambda: subscriber.get_payloads("barrier"))
    messages = [message for message in subscriber.messages if message.topic.endswith(("/narration", "/scene"))]
    return {message.topic.removeprefix("narrator/"): message.payload.decode() for message in messages}


async def simulate_crash(settings, subscriber, camera_names=("cam",)):
    """Leave the records and the retained messages as they are in the middle of a narration."""
    cameras = [FakeCamera(name) for name in camera_names]
    async with run_pipeline(settings, cameras) as control:
        for camera in cameras:
            await send_and_wait(camera, control, "secret")
        await wait_until_async(lambda: subscriber.get_payloads("/narration").count("secret") == len(cameras))
        snapshot = shutil.copytree(settings.state_dir / "mqtt", settings.state_dir.parent / "snapshot")
    await wait_until_async(lambda: subscriber.get_last_payload("available") == "offline")
    shutil.copytree(snapshot, settings.state_dir / "mqtt", dirs_exist_ok=True)
    for name in camera_names:
        for suffix, payload in {"narration": "secret", "scene": "kitchen", "status": "online"}.items():
            subscriber.publish(f"narrator/home/{name}/{suffix}", payload, retain=True)


async def clear_in_thread(record=ERASE_ALL, **mqtt):
    await asyncio.to_thread(clear_retained_narrations, load_settings(mqtt=mqtt), record)


async def test_forget_clears_erased_camera_without_broker_settings(settings, broker, subscriber, state_dir):
    await simulate_crash(settings, subscriber, ["cam", "door"])
    await clear_in_thread(ErasureRecord(-math.inf, math.inf, "cam"))
    assert read_retained_narrations(broker) == {"home/door/narration": "secret", "home/door/scene": "kitchen"}
    await clear_in_thread()
    assert read_retained_narrations(broker) == {}
    assert not list(state_dir.glob("mqtt/*.retained"))


async def test_forget_names_remaining_topics_until_broker_is_reachable(settings, broker, subscriber):
    await simulate_crash(settings, subscriber)
    broker.kill()
    with pytest.raises(NarratorError, match=r"may still retain .*/cam/narration, narrator/home/cam/scene"):
        await clear_in_thread()
    broker.start()
    await clear_in_thread()
    assert read_retained_narrations(broker) == {}


async def test_record_is_private_and_contains_no_password(tmp_path, state_dir):
    with Mosquitto(tmp_path, login=("me", "hunter2")) as broker, Subscriber(broker) as subscriber:
        url = f"mqtt://me:hunter2@127.0.0.1:{broker.port}"
        await simulate_crash(load_settings(name="home", mqtt={"url": url}), subscriber)
        for path in state_dir.glob("mqtt/*"):
            assert "hunter2" not in path.read_text() and stat.S_IMODE(path.stat().st_mode) == 0o600
        with pytest.raises(NarratorError, match="NARRATOR_MQTT__PASSWORD"):
            await clear_in_thread(url="mqtt://127.0.0.1:1", username="me", password="hunter2")
        await clear_in_thread(password="hunter2")
        assert read_retained_narrations(broker) == {}


@pytest.mark.parametrize(("agent_name", "camera_name"), [("home", "renamed"), ("renamed", "cam")])
async def test_restart_under_another_name_clears_topics(settings, broker, subscriber, agent_name, camera_name):
    await simulate_crash(settings, subscriber)
    await wait_until_async(lambda: subscriber.get_last_payload("home/cam/status") == "online")
    async with run_pipeline(load_settings(name=agent_name, mqtt={"url": broker.url}), [FakeCamera(camera_name)]):
        await wait_until_async(lambda: subscriber.get_last_payload("home/cam/status") == "offline")
    assert read_retained_narrations(broker) == {}


async def test_connected_agent_clears_its_own_topics_on_erasure(settings, broker, subscriber):
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        await send_and_wait(camera, control, "secret")
        await wait_until_async(lambda: subscriber.get_last_payload("/narration") == "secret")
        await clear_in_thread()
        assert read_retained_narrations(broker)["home/cam/narration"] == "secret"
        await erase_and_wait(control, everything=True)
        await wait_until_async(lambda: subscriber.get_last_payload("/scene") == "")
        assert read_retained_narrations(broker) == {}


async def test_forget_reports_topics_of_disconnected_agent(settings, broker, subscriber, caplog):
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        await send_and_wait(camera, control, "secret")
        await wait_until_async(lambda: subscriber.get_last_payload("/narration") == "secret")
        broker.kill()
        await wait_until_async(lambda: "Trying again" in caplog.text)
        with pytest.raises(NarratorError, match="may still retain"):
            await clear_in_thread()


async def test_clean_shutdown_leaves_no_record(settings, subscriber, state_dir, monkeypatch):
    monkeypatch.setattr("agent.mqtt.client.SHUTDOWN_TIMEOUT_SECONDS", 60)
    camera = FakeCamera()
    async with run_pipeline(settings, [camera]) as control:
        await send_and_wait(camera, control, "secret")
        await wait_until_async(lambda: subscriber.get_last_payload("/narration") == "secret")
    assert not list(state_dir.glob("mqtt/*.retained"))
