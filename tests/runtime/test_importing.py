"""Real video files through the pipeline and the journal, with a scripted model."""

import asyncio
import json
import logging
import os
import re
import shutil
from contextlib import aclosing
from dataclasses import replace

import pytest

from agent import NarratorError, narrate, pipeline
from agent.cli.forget import forget
from agent.config.capture import CaptureSettings
from agent.config.loader import load_settings
from agent.journal.editing import correct_narration, read_narration
from agent.journal.imports import read_imports
from agent.journal.schema import open_journal
from agent.journal.tombstones import build_tombstone, save_tombstones
from agent.runtime.erasure import erase_span
from agent.sources.factory import open_sources
from tests.support.fakes import read_journal_events, wait_until_async
from tests.support.journal import read_journal_bytes, run_forget, write_events
from tests.support.media import make_numbered_image, write_video
from tests.support.recordings import read_report, read_totals

pytestmark = pytest.mark.usefixtures("fake_narrator")


def write_recording(path, hour=None, *, seconds=1.0, **options):
    """Write a video whose frames depend on `hour`, and which was filmed at that hour of 2026-07-05."""
    path.parent.mkdir(parents=True, exist_ok=True)
    images = [make_numbered_image(100 * (hour or 0) + index) for index in range(round(10 * seconds))]
    metadata = {"creation_time": f"2026-07-05T{hour:02}:00:00Z"} if hour else {}
    return write_video(path, images, metadata=metadata, **options)


@pytest.fixture
def card(tmp_path):
    for name, hour in [("b.mp4", 9), ("DCIM/100/c.MOV", 10), ("a.mkv", 11)]:
        write_recording(tmp_path / "card" / name, hour)
    return tmp_path / "card"


async def import_files(*sources, **settings):
    """Return the names of the files that were narrated, in order."""
    return get_file_names([json.loads(event.to_json()) async for event in narrate(*sources, **settings)])


def get_file_names(events):
    return [event["file"].rpartition("/")[2] for event in events if event["type"] == "start"]


def read_journal_files(state_dir):
    return sorted(get_file_names(read_journal_events(state_dir)))


async def test_directory_is_one_camera_in_filming_order_without_sidecars(card):
    for name in ("GL010042.LRV", "GX010042.THM", "._a.mp4", ".Trashes/a.mp4", "$RECYCLE.BIN/a.mp4", "photo.JPG"):
        (card / name).parent.mkdir(exist_ok=True)
        (card / name).write_text("not a video")
    shutil.copy(card / "b.mp4", card / "b (1).mp4")
    events = [event async for event in narrate(card) if event.type in ("start", "end")]
    assert [(event.camera, event.file, event.recorded_at[11:19]) for event in events] == [
        ("card", str(card / name), f"{hour:02}:00:0{second}")
        for name, hour in [("b.mp4", 9), ("DCIM/100/c.MOV", 10), ("a.mkv", 11)]
        for second in (0, 1)
    ]


async def test_individual_files_keep_their_names_and_run_in_filming_order(card):
    events = [event async for event in narrate(card / "a.mkv", card / "b.mp4") if event.type in ("start", "end")]
    assert [event.camera for event in events] == ["b", "b", "a", "a"]


async def test_chapters_share_timeline_and_link_to_their_own_file(tmp_path):
    paths = [write_recording(tmp_path / f"GX0{number}0042.MP4", 9, seconds=1.5) for number in (2, 1)]
    clips = [event async for event in narrate(*paths, per_clip=True) if event.type == "clip"]
    assert [(clip.camera, clip.start, clip.file, clip.file_offset, clip.recorded_at[17:19]) for clip in clips] == [
        ("GX010042", 0, str(paths[1]), 0, "00"),
        ("GX010042", 1, str(paths[1]), 1, "01"),
        ("GX010042", 2, str(paths[0]), 0.5, "02"),
    ]


async def test_damaged_chapter_keeps_its_duration(tmp_path):
    first = write_recording(tmp_path / "GX010042.MP4", 9, seconds=6, container_options={"movflags": "faststart"})
    os.truncate(first, first.stat().st_size - 600)
    second = write_recording(tmp_path / "GX020042.MP4", 9)
    clips = []
    with pytest.raises(NarratorError, match=r"GX010042\.MP4 is truncated"):
        async for event in narrate(first, second, per_clip=True):
            clips += [event] if event.type == "clip" else []
    assert (clips[-1].start, clips[-1].file, clips[-1].file_offset) == (6, str(second), 0)


@pytest.mark.parametrize("as_directory", [True, False])
async def test_unreadable_file_does_not_stop_others(card, state_dir, caplog, as_directory):
    (card / "broken.mp4").write_bytes(b"\0" * 100)
    with pytest.raises(NarratorError, match="Could not narrate all"):
        await import_files(*([card] if as_directory else sorted(card.glob("**/*.*"))))
    assert read_journal_files(state_dir) == ["a.mkv", "b.mp4", "c.MOV"]
    assert "broken.mp4" in caplog.text


async def test_directory_without_video_is_refused(tmp_path):
    with pytest.raises(NarratorError, match="no video"):
        await import_files(tmp_path)


async def test_missing_filming_time_is_assumed_and_logged(tmp_path, caplog):
    caplog.set_level(logging.INFO, "agent")
    path = write_recording(tmp_path / os.fsdecode(b"caf\xe9.mp4"))
    os.utime(path, (1_800_000_001, 1_800_000_001))
    start, *_ = [event async for event in narrate(path)]
    assert (start.file, start.recorded_at) == (f"{tmp_path}/caf\\xe9.mp4", "2027-01-15T08:00:00.000Z")
    assert "modification time" in caplog.text


async def test_directory_import_is_incremental(card, state_dir):
    await import_files(card)
    assert await import_files(card) == []
    write_recording(card / "d.mp4", 8)
    assert await import_files(card) == ["d.mp4"]
    assert len(await import_files(card, overwrite=True)) == 4
    assert len(await import_files(card, per_clip=True)) == 4
    assert read_journal_files(state_dir) == ["a.mkv", "b.mp4", "c.MOV", "d.mp4"]


@pytest.mark.parametrize("as_directory", [True, False])
async def test_interrupted_import_resumes(card, state_dir, as_directory):
    write_recording(card / "a.mkv", 11, seconds=200)
    sources = [card] if as_directory else sorted(card.glob("**/*.*"))
    async with aclosing(narrate(*sources)) as events:
        async for event in events:
            if event.file.endswith("a.mkv"):
                break
    assert await import_files(*sources) == ["a.mkv"] * 200
    assert read_journal_files(state_dir) == ["a.mkv"] * 200 + ["b.mp4", "c.MOV"]


async def test_finished_command_with_individual_files_can_be_repeated(card, state_dir):
    for _ in range(2):
        assert await import_files(card / "a.mkv", card / "b.mp4") == ["b.mp4", "a.mkv"]
    assert read_journal_files(state_dir) == ["a.mkv", "b.mp4"]


async def test_import_replaces_moved_or_retimed_file(tmp_path, state_dir):
    path = write_recording(tmp_path / "a.mp4")
    await import_files(path)
    os.utime(path, (1_700_000_000, 1_700_000_000))
    await import_files(path)
    assert read_journal_files(state_dir) == ["a.mp4"]
    shutil.copy(path, tmp_path / "renamed.mp4")
    path.unlink()
    await import_files(tmp_path / "renamed.mp4")
    assert read_journal_files(state_dir) == ["renamed.mp4"]


async def test_import_keeps_earlier_events_if_card_is_removed(card, state_dir):
    await import_files(card)
    sources = open_sources([str(card)], CaptureSettings())
    shutil.rmtree(card)
    with pytest.raises(NarratorError):
        await pipeline.run(load_settings(overwrite=True), sources)
    assert read_journal_files(state_dir) == ["a.mkv", "b.mp4", "c.MOV"]


async def test_import_keeps_events_of_other_video_at_same_path(tmp_path, state_dir):
    for hour in (9, 10):
        await import_files(write_recording(tmp_path / "card/GOPR0001.MP4", hour).parent)
    assert read_journal_files(state_dir) == ["GOPR0001.MP4"] * 2


async def test_directory_gets_one_subtitle_file_for_each_recording(card, tmp_path):
    write_recording(card / "DCIM/B.mp4", 12)
    await import_files(card)
    await import_files(card, outputs=tmp_path / "out.srt")
    subtitles = {path.name: path.read_text() for path in tmp_path.glob("out*")}
    cue = "1\n00:00:00,000 --> 00:00:01,000\nsecond 0\n\n"
    assert subtitles == dict.fromkeys(["out.b.srt", "out.c.srt", "out.a.srt", "out.B-2.srt"], cue)


@pytest.mark.parametrize(
    ("height", "uses_gpu", "expected"), [(722, True, True), (722, False, False), (720, True, False)]
)
async def test_nvdec_is_requested_for_large_video_on_gpu(
    tmp_path, monkeypatch, fake_narrator, height, uses_gpu, expected
):
    requests = []
    monkeypatch.setattr("agent.media.video_file.create_hwaccel", lambda: requests.append(True))
    fake_narrator.provider = "CUDAExecutionProvider" if uses_gpu else "CPUExecutionProvider"
    await import_files(write_video(tmp_path / "a.mp4", [make_numbered_image(0, (1280, height))] * 10, fps=1))
    assert bool(requests) == expected


def read_timeline(state_dir):
    return [(row["name"], row["start"][11:19], row["seconds"]) for row in read_report(state_dir, "segment")]


def find_event_id(state_dir, **fields):
    return next(event["id"] for event in read_journal_events(state_dir) if fields.items() <= event.items())


async def test_second_import_keeps_corrections_deletions_and_forgotten_ranges(tmp_path, state_dir):
    for number in (1, 2):
        write_recording(tmp_path / f"card/GX0{number}0042.MP4", 8 + number, seconds=4)
    await import_files(tmp_path / "card")
    correction = correct_narration(state_dir, find_event_id(state_dir, text="second 5"), "feed the gecko", "pets")
    erase_span(load_settings(), find_event_id(state_dir, text="second 6"))
    assert run_forget("--since", "2026-07-05T09:00:01Z", "--until", "2026-07-05T09:00:03Z") == 0
    expected = read_timeline(state_dir)
    assert [name for name, _, _ in expected] == [
        *("second 0", "second 3", "second 4", "feed the gecko", "(silence)", "second 7")
    ]
    for _ in range(2):
        assert len(await import_files(tmp_path / "card", overwrite=True, per_clip=True)) == 5
        assert read_timeline(state_dir) == expected
        narration = read_narration(state_dir, find_event_id(state_dir, corrected=True, scene="pets"))
        assert narration.segment.correction_key == correction.correction_key
    assert not re.search(b"second [126]", read_journal_bytes(state_dir))


async def test_second_import_keeps_a_deleted_activity_deleted(tmp_path, state_dir, fake_narrator, monkeypatch):
    predict_clip, scores = fake_narrator.predict_clip, {"cooking": 1.0, "stove": 1.0}
    monkeypatch.setattr(
        fake_narrator, "predict_clip", lambda *arguments: replace(predict_clip(*arguments), activity_scores=scores)
    )
    path, activities = write_recording(tmp_path / "a.mp4", seconds=6), {"stove": {"match": "fry egg"}}
    await import_files(path, activities=activities)
    erase_span(load_settings(), find_event_id(state_dir, activity="stove"))
    for modification_time in (1_700_000_000, 1_700_100_000):  # Each changes the filming time.
        os.utime(path, (modification_time, modification_time))
        await import_files(path, activities=activities)
        assert read_totals(state_dir, "activity") == {"cooking": 6}


async def test_forgotten_recording_is_restored_only_if_given_alone(card, state_dir):
    await import_files(card)
    assert run_forget("--until", "2026-07-05T09:30Z") == 0
    assert b"b.mp4" not in read_journal_bytes(state_dir)
    assert await import_files(card) == []
    assert await import_files(card, overwrite=True) == ["c.MOV", "a.mkv"]
    assert await import_files(card / "b.mp4") == ["b.mp4"]
    assert len(await import_files(card, overwrite=True)) == 3


@pytest.mark.parametrize(("arguments", "expected_count"), [(["--since", "1h"], 2), (["--all"], 3)])
async def test_undone_import_can_be_repeated(card, arguments, expected_count):
    await import_files(card)
    assert run_forget("--until", "2026-07-05T09:30Z") == run_forget(*arguments) == 0
    assert len(await import_files(card)) == expected_count


async def test_expired_recording_is_not_imported_again(card, state_dir):
    await import_files(card)
    write_events(state_dir, [], max_days=1e-9)
    assert read_journal_files(state_dir) == await import_files(card) == []


async def test_expired_chapter_does_not_erase_the_later_ones(tmp_path, state_dir):
    for number in (1, 2):
        write_recording(tmp_path / f"card/GX0{number}0042.MP4", 8 + number)
    await import_files(tmp_path / "card")
    with open_journal(state_dir) as db:
        first_chapter, _ = read_imports(db)
        save_tombstones(db, [build_tombstone(first_chapter.fingerprint, first_chapter.recorded_at, "range")])
    assert await import_files(tmp_path / "card", overwrite=True) == ["GX020042.MP4"]


async def test_recording_forgotten_during_a_second_import_is_not_restored(card, state_dir, fake_narrator):
    await import_files(card)
    fake_narrator.batches.clear()
    fake_narrator.encode_allowed.clear()
    task = asyncio.create_task(import_files(card, overwrite=True))
    await wait_until_async(lambda: any(fake_narrator.batches))
    await asyncio.to_thread(forget, since="2026-07-05T10:30Z", until="2026-07-05T12:00Z")
    fake_narrator.encode_allowed.set()
    assert await task == ["b.mp4", "c.MOV"]
    assert b"a.mkv" not in read_journal_bytes(state_dir)
