import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, nullcontext

import numpy as np
import pytest
from PIL import Image

from agent import FrameSource, NarratorError, load_narrator, narrate
from agent.sources import frames
from agent.sources.base import Outage
from tests.support.fakes import wait_until_async
from tests.support.media import decode_frame_number, load_photograph, make_numbered_image, write_video

IMAGE = make_numbered_image(0)


@pytest.fixture(scope="module")
def image_narrator(_session_environment):
    with ThreadPoolExecutor() as executor:
        return executor.submit(load_narrator).result()


def test_describe_gives_same_result_for_every_input_type_and_thread(image_narrator, tmp_path):
    pixels = load_photograph("coffee.png")
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels)).save(path := tmp_path / "sideways.png", exif=exif)
    with Image.open(path) as opened, ThreadPoolExecutor(4) as executor:
        images = [pixels, np.asfortranarray(pixels), Image.fromarray(pixels).convert("RGBA"), opened, path, str(path)]
        (result,) = set(executor.map(lambda image: image_narrator.describe(image, top_k=3), images))
    assert len({alternative.text for alternative in result.alternatives}) == 3
    assert any(word in item.text for item in result.alternatives for word in ("coffee", "cup", "espresso", "tea"))
    assert result.text and result.scene and 0 < result.confidence <= 1


@pytest.mark.parametrize(
    ("image", "top_k", "cause"),
    [
        (IMAGE / 255, 5, "float64"),
        (IMAGE[..., 0], 5, r"shape \(96, 160\)"),
        (IMAGE.transpose(2, 0, 1), 5, "height, width, 3"),
        (IMAGE[:0], 5, "160x0"),
        (Image.new("RGB", (0, 0)), 5, "0x0"),
        (None, 5, "NoneType"),
        (b"\xff\xd8", 5, "bytes"),
        ("missing.jpg", 5, "missing.jpg"),
        ("a\0b", 5, "null"),
        *[(IMAGE, top_k, "top_k") for top_k in (0, -1, 2.5, "3", None, True, 101)],
    ],
)
def test_describe_rejects_invalid_argument(image_narrator, image, top_k, cause):
    with pytest.raises(NarratorError, match=cause):
        image_narrator.describe(image, top_k=top_k)


def test_describe_rejects_closed_image(image_narrator, tmp_path):
    Image.fromarray(IMAGE).save(tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as image:
        pass
    with pytest.raises(NarratorError, match="closed"):
        image_narrator.describe(image)


@pytest.mark.parametrize("arguments", [{"config": 3}, {"modle": {}}, {"model": "cpu"}, {"vocabulary": "missing.txt"}])
def test_load_narrator_rejects_invalid_setting(arguments):
    with pytest.raises(NarratorError):
        load_narrator(**arguments)


@pytest.mark.parametrize("sources", [[None], [1.5], [True], [["a.mp4"]], [IMAGE], [FrameSource("demo"), "demo"]])
async def test_narrate_rejects_invalid_source(sources):
    with pytest.raises(NarratorError):
        await anext(narrate(*sources))


async def test_frame_source_samples_by_timestamp_and_copies_frames():
    source, buffer = FrameSource("robot"), IMAGE.copy()
    for number in [*range(20), 50]:
        buffer[:] = make_numbered_image(number)
        source.push(buffer, 1.8e9 + number / 10)
    source.close()
    clips = [(clip.start, list(map(decode_frame_number, clip.frames))) async for clip in source.iter_clips()]
    assert clips == [(0, [3, 8]), (1, [13, 18]), (5, [50])]


@pytest.mark.parametrize("timestamp", [None, 4.9, float("nan"), float("inf"), "6", True])
def test_frame_source_rejects_invalid_timestamp_and_remains_usable(timestamp):
    source = FrameSource("robot")
    source.push(IMAGE, 5)
    with pytest.raises(NarratorError, match="timestamp"):
        source.push(IMAGE, timestamp)
    source.push(IMAGE, np.float32(5))


@pytest.mark.parametrize(("name", "options"), [("a/b", {}), ("", {}), (None, {}), ("a", {"frames_per_clip": 0})])
def test_frame_source_rejects_invalid_option(name, options):
    with pytest.raises(NarratorError):
        FrameSource(name, **options)


def test_frame_source_limits_memory_when_it_cannot_block(monkeypatch):
    monkeypatch.setattr(frames, "MAX_QUEUED_PIXELS", 100_000)
    source = FrameSource("robot")
    with pytest.raises(NarratorError, match="another thread"):
        for second in range(20):
            source.push(IMAGE, second)


async def test_narrate_applies_backpressure_to_pushing_thread(fake_narrator, tmp_path):
    source, pushed_seconds = FrameSource("robot"), []

    def push_frames():
        for second in range(50):
            source.push(IMAGE, second)
            pushed_seconds.append(second)
        source.close()

    async def collect_clips():
        events = narrate(source, write_video(tmp_path / "a.mp4", seconds=1), per_clip=True)
        return [event.start async for event in events if event.type == "clip" and event.camera == "robot"]

    fake_narrator.encode_allowed.clear()
    task = asyncio.create_task(collect_clips())
    await wait_until_async(lambda: fake_narrator.batches)
    threading.Thread(target=push_frames, daemon=True).start()
    await wait_until_async(lambda: len(pushed_seconds) > frames.BACKPRESSURE_CLIP_COUNT)
    await asyncio.sleep(0.2)
    assert len(pushed_seconds) < 15
    fake_narrator.encode_allowed.set()
    assert await task == list(range(50))


async def test_narrate_does_not_wait_for_frame_source_without_frames(fake_narrator, monkeypatch):
    monkeypatch.setattr("agent.runtime.upgrades.UpgradeCoordinator.start", lambda *arguments: nullcontext())
    active, idle = FrameSource("active"), FrameSource("idle")
    active.push(IMAGE)
    active.close()
    async with asyncio.timeout(60), aclosing(narrate(active, idle, upgrade={"enabled": True})) as events:
        assert (await anext(events)).camera == "active"


async def test_narrate_closes_frame_source_when_it_stops(fake_narrator):
    source = FrameSource("robot")
    for second in range(3):
        source.push(IMAGE, second)
    async with aclosing(narrate(source)) as events:
        assert (await anext(events)).camera == "robot"
    with pytest.raises(NarratorError, match="closed"):
        source.push(IMAGE, 3)
    with pytest.raises(NarratorError, match="already"):
        await anext(narrate(source))


async def test_live_frame_source_keeps_newest_clips_and_reports_stall():
    source = FrameSource("robot", live=True, stall_seconds=1)
    for second in range(20):
        source.push(IMAGE, second)
    starts = []
    async for item in source.iter_clips():
        if isinstance(item, Outage):
            source.close()
        else:
            starts.append(item.start)
    assert starts == [15, 16, 17, 18, 19]
