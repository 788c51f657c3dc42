"""Teaching by example, with the real model and a real broker."""

import asyncio
import copy
import json
import time
from dataclasses import replace

import aiohttp
import numpy as np
import pytest

from agent import pipeline
from agent.application import create_sources
from agent.cli.main import main
from agent.config.loader import load_settings
from agent.errors import NarratorError
from agent.events import ClipEvent
from agent.media.frames import Frame
from agent.model.embedding_cache import load_cached_embeddings
from agent.model.embedding_worker import embed_in_subprocess
from agent.model.image_encoder import HAND_VIEW
from agent.model.narrator import EncodedClip
from agent.utils.hub import ModelReference
from agent.vocabulary.store import TaughtExample, VocabularyStore
from tests.support.fakes import FakeCamera, run_pipeline, wait_until_async
from tests.support.media import find_free_port, load_photograph, write_video
from tests.support.review import serve_agent

STEP = "do step four"
TOKEN = "0123456789abcdef"
COFFEE, CAT, BIKE = (
    Frame.from_rgb(load_photograph(name)) for name in ("coffee.png", "chelsea.png", "motorcycle_left.png")
)
COFFEE_AGAIN = Frame.from_rgb(np.ascontiguousarray(load_photograph("coffee.png")[15:, 25:]))
DARK = Frame.from_rgb(np.zeros((240, 320, 3), np.uint8))


@pytest.fixture
def teachable_narrator(narrator, state_dir, monkeypatch):
    """The session's models with this test's state directory, in the pipeline too."""
    teachable_narrator = copy.copy(narrator)
    teachable_narrator.vocabulary_loader = replace(narrator.vocabulary_loader, store=VocabularyStore(state_dir))
    monkeypatch.setattr("agent.runtime.inference.load_narrator", lambda settings: teachable_narrator)
    return teachable_narrator


@pytest.fixture(scope="module")
def embeddings(narrator):
    return {frame: narrator.encoder.encode_frames([frame]) for frame in (COFFEE, COFFEE_AGAIN, CAT, BIKE)}


def teach(teachable_narrator, text, embedding, *, timestamp=1000, camera="cam", model=None):
    embed_in_subprocess(text, teachable_narrator.bundle, teachable_narrator.vocabulary_loader.cache_dir)
    examples = [TaughtExample(timestamp, embedding[HAND_VIEW])]
    store = teachable_narrator.vocabulary_loader.store
    store.save_examples(text, camera, model or teachable_narrator.bundle.manifest.siglip, examples)
    teachable_narrator.vocabulary = teachable_narrator.vocabulary_loader.load()


def run_command(*arguments):
    with pytest.raises(SystemExit, match="0"):
        main(list(arguments))


async def send_frames(camera, control, *frames):
    """Send each frame as one clip, and wait for its clip event."""
    async with control.subscribe() as updates, asyncio.timeout(60):
        for frame in frames:
            await camera.send_frames([frame])
            while not isinstance(await anext(updates), ClipEvent):
                pass


def test_arbitrary_text_is_recognised_only_for_its_examples(teachable_narrator, embeddings):
    expected = [teachable_narrator.predict(embeddings[frame]).text for frame in (CAT, BIKE)]
    teach(teachable_narrator, STEP, embeddings[COFFEE])
    prediction = teachable_narrator.describe([COFFEE_AGAIN])
    assert (prediction.text, prediction.confident) == (STEP, True)
    assert [teachable_narrator.predict(embeddings[frame]).text for frame in (CAT, BIKE)] == expected
    assert teachable_narrator.predict(embeddings[COFFEE], "scene").text != STEP


def test_similar_texts_are_distinguished_and_outlier_clip_is_ignored(teachable_narrator, embeddings):
    teach(teachable_narrator, STEP, embeddings[COFFEE])
    teach(teachable_narrator, "do step five", embeddings[CAT])
    stream = teachable_narrator.create_stream_state()
    frames = [COFFEE, COFFEE, CAT, COFFEE, CAT, CAT, BIKE, BIKE]
    smoothed = [teachable_narrator.predict_clip(stream, EncodedClip(embeddings[frame])).smoothed for frame in frames]
    assert [prediction.text for prediction in smoothed[1:7]] == [STEP] * 4 + ["do step five"] * 2
    assert "step" not in getattr(smoothed[7], "text", "")
    assert len(stream.few_shot.get_recent_examples()) == 2  # Those of the cat show something else.


def test_taught_word_does_not_become_prefix(teachable_narrator, embeddings):
    expected = teachable_narrator.vocabulary.prefix_rows.tolist()
    teach(teachable_narrator, "cut", embeddings[CAT])
    assert teachable_narrator.vocabulary.prefix_rows.tolist()[: len(expected)] == expected


def test_other_model_keeps_text_and_ignores_examples(teachable_narrator, embeddings):
    teach(teachable_narrator, STEP, embeddings[COFFEE][:, :100], model=ModelReference("another", "1"))
    assert STEP in teachable_narrator.vocabulary.texts and teachable_narrator.predict(embeddings[COFFEE]).text != STEP


def test_forget_and_remove_erase_example_bytes(teachable_narrator, embeddings, state_dir, capsys):
    def is_stored(frame):
        return embeddings[frame][HAND_VIEW].astype("<f2").tobytes()[:64] in VocabularyStore(state_dir).path.read_bytes()

    teach(teachable_narrator, STEP, embeddings[COFFEE], timestamp=time.time())
    teach(teachable_narrator, STEP, embeddings[BIKE])
    teach(teachable_narrator, "do step five", embeddings[CAT], timestamp=time.time(), camera="hall")
    run_command("forget", "--since", "1h", "--camera", "cam")
    assert "1 taught example." in capsys.readouterr().out
    assert [is_stored(frame) for frame in (COFFEE, BIKE, CAT)] == [False, True, True]
    run_command("vocab", "remove", STEP)
    assert not is_stored(BIKE)
    run_command("forget", "--all")
    assert not is_stored(CAT) and b"step five" not in VocabularyStore(state_dir).path.read_bytes()


def test_unteach_keeps_base_narration(teachable_narrator, embeddings, state_dir):
    teach(teachable_narrator, "wash hands", embeddings[CAT])
    VocabularyStore(state_dir).delete_examples("wash hands")
    assert VocabularyStore(state_dir).read_changes() == ({}, set(), {})
    with pytest.raises(NarratorError, match="has not been taught"):
        VocabularyStore(state_dir).delete_examples("wash hands")


def test_store_limits_narrations_and_examples(state_dir, monkeypatch):
    monkeypatch.setattr("agent.vocabulary.store.MAX_TAUGHT_NARRATIONS", 1)
    store = VocabularyStore(state_dir)
    model, examples = ModelReference("any", "1"), [TaughtExample(n, np.full(4, n, np.float32)) for n in range(40)]
    store.save_examples(STEP, "cam", model, examples)
    with pytest.raises(NarratorError, match="the limit"):
        store.save_examples("another", "cam", model, examples)
    assert store.read_examples(model)[STEP][:, 0].tolist() == list(range(10, 40))


def test_embedding_failure_raises_narrator_error(narrator, tmp_path):
    with pytest.raises(NarratorError, match="is not a bundle"):
        manifest = narrator.bundle.manifest.model_copy(update={"files": {}})
        embed_in_subprocess(STEP, replace(narrator.bundle, directory=tmp_path, manifest=manifest), tmp_path)


async def test_teach_over_mqtt_and_http(teachable_narrator, broker, subscriber, tmp_path, monkeypatch):
    async def send_request(payload):
        reply_count = len(subscriber.get_payloads("/taught"))
        subscriber.publish("narrator/home/cam/teach", payload)
        return json.loads((await wait_until_async(lambda: subscriber.get_payloads("/taught")[reply_count:]))[0])

    def get_open_text():
        return getattr(control.get_camera_states()["cam"].narration, "text", None)

    port, camera = find_free_port(), FakeCamera()
    teachable_narrator.vocabulary_loader = replace(teachable_narrator.vocabulary_loader, cache_dir=tmp_path)
    settings = load_settings(
        name="home", per_clip=True, mqtt={"url": broker.url}, web={"listen": port, "token": TOKEN}, cache_dir=tmp_path
    )
    teachable_narrator.vocabulary = teachable_narrator.vocabulary_loader.load()
    # Only the subprocess may load the text encoder.
    monkeypatch.delattr("agent.model.text_encoder.TextEncoder.encode_captions")
    subscriber.publish("narrator/home/cam/teach", "a retained request", retain=True)
    async with (
        run_pipeline(settings, [camera]) as control,
        aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers={"Authorization": f"Bearer {TOKEN}"}) as http,
    ):
        await wait_until_async(lambda: subscriber.get_last_payload("available") == "online")
        assert "no picture" in (await send_request(STEP))["error"]
        await send_frames(camera, control, DARK)
        assert "no recent clip" in (await send_request(STEP))["error"]
        await send_frames(camera, control, BIKE, COFFEE, COFFEE)
        for invalid_payload in ("...", "{", b"\xff", "w" * 201, '{"text": "x", "delete": true}', "null" * 2000):
            assert (await send_request(invalid_payload))["error"]
        assert (await send_request("\ufeffDo step FOUR.\r\n")).items() >= {"text": STEP, "examples": 2}.items()
        assert load_cached_embeddings([STEP], teachable_narrator.bundle, tmp_path)[1] == []
        await send_frames(camera, control, COFFEE_AGAIN, COFFEE_AGAIN)
        assert get_open_text() == (await control.query_camera("cam", "current")).text == STEP
        segments = await (await http.post("/api/search", json={"text": "step four", "since": "1h"})).json()
        assert segments[0]["text"] == STEP
        assert await wait_until_async(
            lambda: [event["added"] for event in subscriber.get_events() if "added" in event]
        ) == [[STEP]]

        assert (await send_request(json.dumps({"text": STEP, "remove": True, "id": 7}))).items() >= {"id": 7}.items()
        await send_frames(camera, control, COFFEE_AGAIN)
        assert get_open_text() != STEP and control.get_example_counts() == {}

        assert (await http.post("/api/cameras/cam/teach", json={"text": STEP})).status == 200
        await control.set_enabled("cam", False)
        assert "paused" in await (await http.post("/api/cameras/cam/teach", json={"text": STEP})).text()
    assert list(teachable_narrator.vocabulary_loader.load().examples) == [STEP]  # As after a restart.


async def test_correction_teaches_from_imported_row(teachable_narrator, state_dir, tmp_path):
    async def correct_row(row, **body):
        return await (await client.patch(f"/api/narrations/{row['id']}", json=body, raise_for_status=True)).json()

    def describe_frames():
        return [teachable_narrator.describe([frame]).text for frame in (COFFEE_AGAIN, CAT)]

    photographs = [load_photograph(name) for name in ("coffee.png", "chelsea.png") for _ in range(4)]
    settings = load_settings(sources=[str(write_video(tmp_path / "film.mp4", photographs, fps=1))])
    await pipeline.run(settings, create_sources(settings))
    original_texts = describe_frames()
    async with serve_agent([FakeCamera()]) as (control, client, _):
        cat_row, *_, coffee_row = (await (await client.get("/api/narrations")).json())["narrations"]
        assert await correct_row(coffee_row, text="do step five") == {
            "text": "do step five",
            "taught": True,
            "warning": None,
        }
        assert describe_frames() == ["do step five", original_texts[1]]
        await correct_row(coffee_row, text=STEP)
        assert control.get_example_counts() == {STEP: 1}
        assert not (await correct_row(cat_row, text="wash hands", teach=False))["taught"]
        await client.delete(f"/api/narrations/{cat_row['id']}", raise_for_status=True)
        assert describe_frames() == [STEP, original_texts[1]]
        await client.delete(f"/api/narrations/{coffee_row['id']}", raise_for_status=True)
        assert describe_frames() == original_texts
    assert STEP.encode() not in VocabularyStore(state_dir).path.read_bytes()


async def test_previous_is_taught_narration_when_action_changes_at_once(teachable_narrator):
    camera = FakeCamera()
    async with run_pipeline(load_settings(per_clip=True), [camera]) as control:
        await send_frames(camera, control, COFFEE, COFFEE, COFFEE)
        await control.teach("cam", STEP)
        await send_frames(camera, control, CAT, CAT, CAT)
        assert (await control.query_camera("cam", "previous")).text == STEP
        await send_frames(camera, control, COFFEE, COFFEE, COFFEE, CAT, CAT, CAT)
        assert (await control.query_camera("cam", "previous")).text == STEP
