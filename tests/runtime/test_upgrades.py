"""The coordinator's response to erasures, with a scripted model and upgrader."""

import threading
import time
from math import inf

import numpy as np
import pytest

from agent.config.loader import load_settings
from agent.erasure_record import ErasureRecord
from agent.model.calibration import NoveltyCalibration
from agent.upgrade.detection import NovelFrame, NoveltyWindow
from agent.upgrade.upgrader import UpgradeResult
from tests.support.fakes import FakeCamera, notify_erasure, run_pipeline, send_and_wait, wait_until_async


class FakeUpgrader:
    """Finds every clip novel. An upgrade blocks until it is cancelled or the test ends."""

    consecutive_failures = 0

    def __init__(self):
        self.start_times = []
        self.closed = threading.Event()

    def create_window(self):
        return NoveltyWindow(NoveltyCalibration())

    def reload_handled_scenes(self):
        pass

    def detect_novelty(self, vocabulary, image_embedding, frames):
        return NovelFrame(np.full((2, 4), 0.5, np.float32), b"", 1.0)

    def run_upgrade(self, vocabulary, frame, camera, is_cancelled, start_time):
        self.is_cancelled = is_cancelled
        self.start_times.append(start_time)
        while not is_cancelled() and not self.closed.wait(0.01):
            pass
        return UpgradeResult("shed", ("saw wood",))  # As if `forget` had erased it from the store since.


@pytest.fixture
def upgrader(fake_narrator, monkeypatch):
    fake = FakeUpgrader()
    monkeypatch.setattr("agent.upgrade.upgrader.VocabularyUpgrader", lambda *arguments, **keywords: fake)
    yield fake
    fake.closed.set()


async def send_clips(camera, control, texts):
    for text in texts:
        await send_and_wait(camera, control, text)


async def test_upgrade_is_cancelled_only_by_overlapping_erasure(upgrader, sink):
    camera = FakeCamera()
    unrelated_records = [ErasureRecord(0, time.time() - 3600), ErasureRecord(-inf, inf, "other")]
    async with run_pipeline(load_settings(upgrade={"enabled": True}), [camera], [sink]) as control:
        await send_clips(camera, control, "abcd")
        for record in unrelated_records:
            notify_erasure(control, record)
        await send_clips(camera, control, "e")
        await wait_until_async(lambda: upgrader.start_times)
        for record in unrelated_records:
            notify_erasure(control, record)
        assert not upgrader.is_cancelled()
        notify_erasure(control, ErasureRecord(time.time() - 60, time.time(), "cam"))
        assert upgrader.is_cancelled()
        await wait_until_async(lambda: control._services.upgrades._job is None)
    assert "vocabulary" not in {event.type for event in sink.events}


async def test_erasure_discards_novel_frames_of_its_range(upgrader):
    camera = FakeCamera()
    async with run_pipeline(load_settings(upgrade={"enabled": True}), [camera]) as control:
        await send_clips(camera, control, "abcd")
        erasure_time = time.time()
        notify_erasure(control, ErasureRecord(-inf, erasure_time))
        await send_clips(camera, control, "e")
        first_clip_time = time.time()
        await send_clips(camera, control, "fghi")
        (start_time,) = await wait_until_async(lambda: upgrader.start_times)
    assert erasure_time <= start_time <= first_clip_time
