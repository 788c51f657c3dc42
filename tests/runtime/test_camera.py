from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from prometheus_client import REGISTRY

from agent import pipeline
from agent.config.loader import load_settings
from agent.sinks.publisher import Publisher
from tests.support.fakes import (
    FakeCamera,
    FakeFile,
    erase_and_wait,
    read_journal_events,
    run_pipeline,
    send_and_wait,
    wait_until_async,
)

pytestmark = pytest.mark.usefixtures("fake_narrator")


async def test_camera_restarts_erased_open_narration(state_dir):
    camera = FakeCamera()
    async with run_pipeline(load_settings(), [camera]) as control:
        await send_and_wait(camera, control, "a")
        (first,) = await wait_until_async(lambda: read_journal_events(state_dir))
        await erase_and_wait(control, everything=True)
        await send_and_wait(camera, control, "a")
        (second,) = await wait_until_async(lambda: read_journal_events(state_dir))
        assert control.get_camera_states()[camera.name].narration.id == second["id"] != first["id"]
    assert [event["start"] for event in read_journal_events(state_dir)] == [second["start"]] * 2


async def test_camera_outage_ends_only_its_own_narration(sink, fake_narrator):
    left, right = FakeCamera("left"), FakeCamera("right")
    async with run_pipeline(load_settings(), [left, right], [sink]) as control:
        assert control.get_camera_states()["left"].status == "connecting"
        await send_and_wait(right, control, "b")
        await left.send_clip("a")
        await left.send_outage()
        assert [(state.status, bool(state.narration)) for state in control.get_camera_states().values()] == [
            ("offline", False),
            ("online", True),
        ]
        assert control.get_latest_frame("left") is None
        await send_and_wait(left, control, "a")
        assert fake_narrator.stream_count == 3
    assert [event.type for event in sink.events if event.camera == "left"] == ["start", "end"] * 2
    assert [event.type for event in sink.events if event.camera == "right"] == ["start", "end"]


async def test_erased_open_narration_never_becomes_previous(state_dir):
    camera = FakeCamera()
    async with run_pipeline(load_settings(), [camera]) as control:
        await send_and_wait(camera, control, "a")
        await wait_until_async(lambda: read_journal_events(state_dir))
        await erase_and_wait(control, everything=True)
        await send_and_wait(camera, control, "b")
        assert (await control.query_camera("cam", "previous")).text == "previous to b"


async def test_dropped_clips_log_one_warning(fake_narrator, caplog):
    camera = FakeCamera()
    async with run_pipeline(load_settings(), [camera]):
        fake_narrator.encode_allowed.clear()
        for text in "abcde":
            await camera.send_clip(text)
    assert caplog.text.count("cam: dropping clips") == 1


async def test_metrics_start_at_zero():
    async with run_pipeline(load_settings(), [FakeCamera("unused")]):
        for name in ("clips_total", "dropped_clips_total", "reconnects_total", "latency_seconds_count"):
            assert REGISTRY.get_sample_value(f"narrator_{name}", {"camera": "unused"}) == 0
        for outcome in ("applied", "nothing_new", "failed"):
            assert REGISTRY.get_sample_value("narrator_upgrades_total", {"outcome": outcome}) is not None


async def test_dark_video_logs_one_warning(caplog):
    await pipeline.run(load_settings(), [FakeFile([""] * 40, "dark"), FakeFile(["a", "", "a"], "lit")])
    assert [message.partition(":")[0] for message in caplog.messages if "too dark" in message] == ["dark"]


async def test_end_event_carries_the_mean_hand_view_of_its_own_clips(fake_narrator, monkeypatch):
    predict_clip, values, embeddings = fake_narrator.predict_clip, iter([1.0, 2.0, 6.0, 10.0]), []

    def predict_with_evidence(*arguments, **options):
        evidence = SimpleNamespace(image_embedding=np.array([[0.0], [next(values)]]))
        return replace(predict_clip(*arguments, **options), evidence=evidence)

    scorer = SimpleNamespace(score_clip=lambda evidence, prediction: {})
    monkeypatch.setattr(fake_narrator, "predict_clip", predict_with_evidence)
    monkeypatch.setattr("agent.runtime.inference.load_activity_scorer", lambda settings, narrator: scorer)
    monkeypatch.setattr(Publisher, "publish", lambda self, event, embedding=None: embeddings.append(embedding))
    await pipeline.run(load_settings(), [FakeFile("aaab")])
    assert embeddings == [None, [3], None, [10]]
