"""Upgrades with the real narrator and a real worker process. Only the last test loads the generating model."""

import asyncio
import json
import logging
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from math import inf

import numpy as np
import psutil
import pytest
from PIL import Image, ImageFilter

from agent import pipeline
from agent.config.loader import load_settings
from agent.erasure_record import ErasureRecord
from agent.errors import InvalidStateError
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.narrator import Narrator
from agent.runtime.detail import MAX_PENDING_REQUESTS
from agent.sources.factory import open_sources
from agent.upgrade.detection import NoveltyDetector
from agent.upgrade.upgrader import VocabularyUpgrader
from agent.upgrade.worker_client import WorkerClient
from agent.vocabulary.entries import Entry
from agent.vocabulary.store import VocabularyStore
from tests.support.chat_server import ChatServer, make_completion
from tests.support.fakes import FakeCamera, RecordingSink, notify_erasure, run_pipeline, wait_until_async
from tests.support.media import encode_test_jpeg, load_photograph, write_photographs
from tests.support.mosquitto import wait_until

KITCHEN_TEXTS = ["drink coffee", "stir coffee", "cut onion", "wash plate", "open fridge"]
BIKE, COFFEE = "motorcycle_left.png", "coffee.png"
LEARNED_TEXT = "repair red motorcycle in garage"


@pytest.fixture(scope="module")
def kitchen(tmp_path_factory):
    path = tmp_path_factory.mktemp("vocabulary") / "kitchen.txt"
    path.write_text("\n".join(KITCHEN_TEXTS))
    return path


@pytest.fixture
def server():
    with ChatServer() as server:
        yield server


@pytest.fixture
def make_settings(kitchen, server):
    def create(state_dir=None, **upgrade):
        upgrade = {"enabled": True, "endpoint": server.url, "vision_model": "vision", **upgrade}
        model = {"idle_seconds": 0}  # The fake cameras repeat one still.
        return load_settings(vocabulary=kitchen, per_clip=True, state_dir=state_dir, upgrade=upgrade, model=model)

    return create


@pytest.fixture
def make_upgrader(make_settings):
    """Returns a function that creates an upgrader with a function that runs it on the motorcycle image."""
    with ExitStack() as stack:

        def create(**upgrade):
            settings = make_settings(**upgrade)
            narrator = Narrator.load(settings)
            worker = stack.enter_context(closing(WorkerClient(settings, narrator.bundle)))
            upgrader = VocabularyUpgrader(settings, narrator.bundle, narrator.vocabulary_loader.base_entries, worker)
            embedding = narrator.encoder.encode_frames(load_frames())
            return upgrader, lambda: upgrader.upgrade_from_frames(narrator.vocabulary, embedding, load_frames())

        yield create


def load_frames(name=BIKE):
    return [Frame.from_rgb(load_photograph(name))]


def find_workers():
    def is_worker(child):
        try:
            return "agent.upgrade.worker" in child.cmdline()
        except psutil.Error:
            return False

    return [child for child in psutil.Process().children(recursive=True) if is_worker(child)]


def get_warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def get_events(sink, event_type):
    return [event for event in sink.events if event.type == event_type]


async def narrate_clip(camera, sink, name=BIKE):
    """Send one clip and return its narration."""
    clip_count = len(get_events(sink, "clip"))
    await asyncio.sleep(0.05)
    await camera.send_item(Clip(clip_count, clip_count + 0.001, tuple(load_frames(name)), time.monotonic()))
    await wait_until_async(lambda: len(get_events(sink, "clip")) > clip_count)
    return get_events(sink, "clip")[-1].text


async def test_file_run_narrates_the_triggering_clips_with_the_upgrade(make_settings, server, tmp_path):
    video = write_photographs(tmp_path / "day.mp4", (COFFEE, BIKE), seconds_each=6)
    short = write_photographs(tmp_path / "short.mp4", (COFFEE, BIKE), seconds_each=2)

    async def narrate(state):
        sink, settings = RecordingSink(), make_settings(tmp_path / state)
        await pipeline.run(settings, open_sources([f"day={video}", f"short={short}"], settings.capture), sinks=[sink])
        clips = sorted((event.camera, event.start, event.text) for event in get_events(sink, "clip"))
        return clips, get_events(sink, "vocabulary")

    clips, (upgrade,) = await narrate("first")
    assert upgrade.camera == "day" and upgrade.scene == "repairing red motorcycle in garage"
    assert LEARNED_TEXT in upgrade.added and set(upgrade.added) <= {LEARNED_TEXT, "inspect motorcycle"}
    assert [text in upgrade.added for _, _, text in clips] == [False] * 6 + [True] * 6 + [False] * 4
    assert (await narrate("second"))[0] == clips
    requests = len(server.requests)
    assert (await narrate("first"))[1] == [] and len(server.requests) == requests
    assert not find_workers()


async def test_live_camera_is_narrated_during_an_upgrade(make_settings, server):
    camera, sink = FakeCamera(), RecordingSink()
    server.reply_allowed.clear()
    async with run_pipeline(make_settings(idle_seconds=0), [camera], [sink]):
        assert {await narrate_clip(camera, sink) for _ in range(5)} <= {*KITCHEN_TEXTS}
        await wait_until_async(lambda: server.requests)
        assert find_workers()[0].nice() > os.nice(0)
        assert {await narrate_clip(camera, sink) for _ in range(7)} <= {*KITCHEN_TEXTS}
        server.reply_allowed.set()
        (upgrade,) = await wait_until_async(lambda: get_events(sink, "vocabulary"))
        assert {await narrate_clip(camera, sink) for _ in range(9)} <= {*upgrade.added}
        await wait_until_async(lambda: not find_workers())
    assert len(server.requests) == 2


async def test_pause_cancels_a_running_upgrade(make_settings, server, caplog, state_dir):
    camera, sink = FakeCamera(), RecordingSink()
    server.reply_allowed.clear()
    async with run_pipeline(make_settings(), [camera], [sink]) as control:
        for _ in range(5):
            await narrate_clip(camera, sink)
        await wait_until_async(lambda: server.requests)
        await control.set_enabled(camera.name, False)
        await wait_until_async(lambda: not find_workers())
        server.reply_allowed.set()
        assert len(server.requests) == 1 and not VocabularyStore(state_dir).read_changes().added
        await control.set_enabled(camera.name, True)
        async with asyncio.timeout(60):
            while not get_events(sink, "vocabulary"):
                await narrate_clip(camera, sink)
    assert len(server.requests) == 3 and not get_warnings(caplog)


async def test_detail_query_delays_no_clip_or_command(make_settings, server, broker, subscriber, monkeypatch):
    monkeypatch.setenv("NARRATOR_NAME", "home")
    monkeypatch.setenv("NARRATOR_MQTT__URL", broker.url)
    camera, sink = FakeCamera(), RecordingSink()
    server.replies = [make_completion("The person is in a cafe with a red saucer."), make_completion("On a saucer.")]

    async def get_answer(request_id):
        def find_answers():
            answers = map(json.loads, subscriber.get_payloads("/answer"))
            return [answer for answer in answers if answer["id"] == request_id]

        return (await wait_until_async(find_answers))[0]

    def publish_query(query, request_id):
        subscriber.publish(f"narrator/home/{camera.name}/ask", json.dumps({"query": query, "id": request_id}))

    server.reply_allowed.clear()
    async with run_pipeline(make_settings(enabled=False), [camera], [sink]):
        await wait_until_async(lambda: subscriber.get_last_payload("available") == "online")
        narration = await narrate_clip(camera, sink, COFFEE)
        publish_query("detail", "first")
        await wait_until_async(lambda: server.requests)
        assert "coffee" in await narrate_clip(camera, sink, COFFEE)
        publish_query("scene", "scene")
        assert (await get_answer("scene"))["text"]
        server.reply_allowed.set()
        assert (await get_answer("first"))["text"] == f"{narration} on a saucer"

        server.reply_allowed.clear()
        for index in range(MAX_PENDING_REQUESTS + 1):
            publish_query("detail", index)
        assert "already pending" in (await get_answer(MAX_PENDING_REQUESTS))["error"]
        await wait_until_async(lambda: len(server.requests) == 3)
        subscriber.publish(f"narrator/home/{camera.name}/enabled/set", "OFF")
        assert all(["paused" in (await get_answer(index))["error"] for index in range(MAX_PENDING_REQUESTS)])
        assert len(server.requests) == 3 and not find_workers()


async def test_pause_or_erasure_leaves_no_frame_of_a_detail_query(make_settings, server):
    desk, door, sink = FakeCamera("desk"), FakeCamera("door"), RecordingSink()
    server.replies = [make_completion("The person is in a cafe.")] * 3
    async with run_pipeline(make_settings(enabled=False), [desk, door], [sink]) as control:
        for camera in (desk, door):
            await narrate_clip(camera, sink, COFFEE)
        assert (await control.query_camera("desk", "detail")).text.endswith("in a cafe")
        notify_erasure(control, ErasureRecord(-inf, time.time(), "desk"))
        await wait_until_async(lambda: not find_workers())

        server.reply_allowed.clear()
        running_query = asyncio.create_task(control.query_camera("desk", "detail"))
        await wait_until_async(lambda: len(server.requests) == 3)
        queued_query = asyncio.create_task(control.query_camera("door", "detail"))
        await wait_until_async(lambda: len(control._services.upgrades._detail._requests) == 2)
        await control.set_enabled("door", False)
        with pytest.raises(InvalidStateError, match="paused"):
            await asyncio.wait_for(queued_query, 30)
        notify_erasure(control, ErasureRecord(0, time.time() - 3600))
        assert find_workers() and not running_query.done()
        notify_erasure(control, ErasureRecord(time.time() - 60, time.time(), "desk"))
        with pytest.raises(InvalidStateError, match="erased"):
            await asyncio.wait_for(running_query, 30)
        assert not find_workers()


async def test_killed_worker_logs_one_warning(make_settings, server, caplog, state_dir):
    camera, sink = FakeCamera(), RecordingSink()
    server.reply_allowed.clear()
    async with run_pipeline(make_settings(), [camera], [sink]):
        for _ in range(5):
            await narrate_clip(camera, sink)
        await wait_until_async(lambda: server.requests)
        find_workers()[0].kill()
        await wait_until_async(lambda: get_warnings(caplog))
        assert {await narrate_clip(camera, sink) for _ in range(9)} <= {*KITCHEN_TEXTS}
    assert len(get_warnings(caplog)) == 1 and "status -9" in get_warnings(caplog)[0]
    assert not VocabularyStore(state_dir).read_changes().added


async def test_agent_reloads_the_store_with_upgrades_disabled(make_settings, state_dir):
    camera, sink = FakeCamera(), RecordingSink()
    async with run_pipeline(make_settings(enabled=False), [camera], [sink]), asyncio.timeout(60):
        assert await narrate_clip(camera, sink) in KITCHEN_TEXTS
        VocabularyStore(state_dir).add_entries([Entry("ride motorbike")])
        while await narrate_clip(camera, sink) != "ride motorbike":
            pass
        VocabularyStore(state_dir).remove_entries(["ride motorbike"])
        while await narrate_clip(camera, sink) not in KITCHEN_TEXTS:
            pass
    assert not find_workers()


async def test_demo_source_starts_no_upgrade(make_settings, server):
    settings = make_settings()
    await pipeline.run(settings, open_sources(["demo"], settings.capture))
    assert not server.requests


def test_detector_ignores_blurred_dark_noisy_and_covered_images(narrator, make_settings):
    image = Image.fromarray(load_photograph(BIKE))
    detector, kitchen_vocabulary = NoveltyDetector(narrator.bundle), Narrator.load(make_settings()).vocabulary

    def is_novel(pixels, vocabulary=kitchen_vocabulary):
        frames = [Frame.from_rgb(np.asarray(pixels))]
        return detector.detect_novelty(vocabulary, narrator.encoder.encode_frames(frames), frames) is not None

    assert is_novel(image)
    assert not is_novel(image, narrator.vocabulary)
    assert not is_novel(load_photograph(COFFEE))
    assert not is_novel(image.filter(ImageFilter.GaussianBlur(4)))
    assert not is_novel(image.filter(ImageFilter.BoxBlur((12, 0))))
    assert not is_novel(image.point(lambda level: level // 8))
    assert not is_novel(np.random.default_rng(0).integers(0, 255, (240, 320, 3), np.uint8))


def test_upgrade_rejects_unrelated_candidates_and_marks_the_scene_handled(make_upgrader, server):
    server.replies = [make_completion("The person is knitting a scarf."), make_completion("Hold needles, wind yarn.")]
    _, run_upgrade = make_upgrader()
    assert run_upgrade().added == ()
    _, run_upgrade = make_upgrader()
    assert run_upgrade() is None and len(server.requests) == 2


def test_upgrade_without_candidates_fails_and_leaves_the_scene_unhandled(make_upgrader, server, caplog):
    server.replies = [make_completion("I cannot tell.")]
    upgrader, run_upgrade = make_upgrader()
    assert run_upgrade() is None and upgrader.consecutive_failures == 1
    assert "described no action" in get_warnings(caplog)[0]
    assert LEARNED_TEXT in run_upgrade().added


def test_upgrade_that_ends_after_an_erasure_stores_no_text_or_embedding(make_upgrader, server, state_dir, monkeypatch):
    store, (upgrader, run_upgrade) = VocabularyStore(state_dir), make_upgrader()
    erased_texts = []
    monkeypatch.setattr("agent.upgrade.upgrader.erase_cached_embeddings", lambda texts, _: erased_texts.extend(texts))
    server.reply_allowed.clear()
    with ThreadPoolExecutor(1) as executor:
        result = executor.submit(run_upgrade)
        wait_until(lambda: server.requests)
        store.erase(ErasureRecord(-inf, inf))
        server.reply_allowed.set()
        assert result.result() is None
    assert not store.read_changes().added and upgrader.consecutive_failures == 0
    assert LEARNED_TEXT in erased_texts
    assert LEARNED_TEXT in run_upgrade().added


def test_suspended_worker_times_out(make_upgrader, caplog, monkeypatch):
    start = WorkerClient._start_process

    def start_suspended(self):
        init_request = start(self)
        self._process.send_signal(signal.SIGSTOP)
        return init_request

    monkeypatch.setattr(WorkerClient, "_start_process", start_suspended)
    upgrader, run_upgrade = make_upgrader(timeout_seconds=0.3)
    assert [run_upgrade() for _ in range(5)] == [None] * 5
    assert len(get_warnings(caplog)) == 1 and "timed out after 0.3 s" in get_warnings(caplog)[0]
    assert upgrader.consecutive_failures == 3 and not find_workers()


def test_failed_download_logs_one_warning(make_upgrader, caplog, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    _, run_upgrade = make_upgrader(endpoint=None, vision_model="absent/model")
    assert run_upgrade() is None
    assert len(get_warnings(caplog)) == 1 and "Cannot download absent/model" in get_warnings(caplog)[0]


def start_describe(directory, kitchen, *names, query="current"):
    for name in names:
        (directory / f"{name}.jpg").write_bytes(encode_test_jpeg(load_photograph(name)))
    program = "import sys\nfrom agent.cli.main import main\ntry: main()\nfinally: assert 'torch' not in sys.modules"
    arguments = ["describe", "--upgrade", "--query", query, "--vocabulary", kitchen]
    arguments += [directory / f"{name}.jpg" for name in names]
    return subprocess.Popen([sys.executable, "-c", program, *arguments], stdout=subprocess.PIPE)


def test_worker_exits_when_its_parent_is_killed(kitchen, server, tmp_path, monkeypatch):
    monkeypatch.setenv("NARRATOR_UPGRADE__ENDPOINT", server.url)
    monkeypatch.setenv("NARRATOR_UPGRADE__VISION_MODEL", "vision")
    server.reply_allowed.clear()
    with start_describe(tmp_path, kitchen, BIKE) as agent:
        wait_until(lambda: server.requests)
        (worker,) = find_workers()
        agent.kill()

    def has_exited():
        try:
            return worker.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(has_exited)


def test_default_model_learns_a_motorcycle_scene_and_adds_a_detail(kitchen, tmp_path, state_dir, monkeypatch):
    monkeypatch.setenv("NARRATOR_UPGRADE__TIMEOUT_SECONDS", "900")
    with start_describe(tmp_path, kitchen, BIKE, query="detail") as agent:
        text = json.load(agent.stdout)["text"]
    origins = {entry.text: origin for entry, origin in VocabularyStore(state_dir).read_changes().added.items()}
    assert agent.returncode == 0 and "motor" in text and ("garage" in text or "workshop" in text)
    assert any(text.startswith(f"{narration} ") and origin == "learned" for narration, origin in origins.items())
