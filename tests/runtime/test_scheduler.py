import pytest

from agent import metrics, pipeline
from agent.config.loader import load_settings
from agent.errors import NarratorError
from tests.support.fakes import FakeCamera, FakeFile, run_pipeline, wait_until_async

pytestmark = pytest.mark.usefixtures("fake_narrator")


async def test_scheduler_batches_newest_clip_of_each_camera(fake_narrator):
    left, right = FakeCamera("left"), FakeCamera("right")
    dropped = metrics.DROPPED_CLIPS.labels("left")._value
    initial_count = dropped.get()
    async with run_pipeline(load_settings(), [left, right]):
        fake_narrator.encode_allowed.clear()
        await left.send_clip("first")
        await wait_until_async(lambda: fake_narrator.batches)
        for camera, text in [(left, "stale"), (left, "fresh"), (right, "other")]:
            await camera.send_clip(text)
        fake_narrator.encode_allowed.set()
        await wait_until_async(lambda: len(fake_narrator.batches) == 2)
    assert fake_narrator.batches == [["first"], ["other", "fresh"]]
    assert dropped.get() == initial_count + 1


async def test_scheduler_serves_cameras_round_robin(fake_narrator, monkeypatch):
    monkeypatch.setattr("agent.runtime.scheduler.MAX_BATCH_SIZE", 8)
    names = "abcdefghijkl"
    await pipeline.run(load_settings(), [FakeFile(name * 10, name) for name in names])
    assert max(map(len, fake_narrator.batches)) == 8
    first_half = [text for batch in fake_narrator.batches for text in batch][:60]
    assert {first_half.count(name) for name in names} <= {4, 5, 6}


async def test_scheduler_finishes_other_files_after_source_error(sink):
    sources = [FakeFile(["a", NarratorError("It is cut short.")], "bad"), FakeFile("bbbbb", "good")]
    with pytest.raises(NarratorError, match="bad"):
        await pipeline.run(load_settings(), sources, sinks=[sink])
    assert {event.camera: event.end for event in sink.events if event.type == "end"} == {"bad": 1, "good": 5}
