import asyncio
import os
import random
import threading
from contextlib import aclosing, closing

import av
import numpy as np
import pytest

from agent.config.capture import CaptureSettings
from agent.errors import NarratorError
from agent.media.video_file import VideoFileReader
from agent.sources.factory import open_sources
from tests.support.media import (
    decode_frame_number,
    encode_test_jpeg,
    load_photograph,
    make_numbered_image,
    write_audio,
    write_heic,
    write_video,
)

EXPECTED_NUMBERS = [[2, 7], [12, 17], [22, 27]]
"""The frames presented at 0.25 s and 0.75 s of each second, at 10 fps."""


def open_source(spec, **settings):
    return open_sources([str(spec)], CaptureSettings(**settings))[0]


async def read_clips(spec, **settings):
    return [clip async for clip in open_source(spec, **settings).iter_clips()]


def get_frame_numbers(clips):
    return [[decode_frame_number(frame) for frame in clip.frames] for clip in clips]


def get_spans(clips):
    return [(clip.start, clip.end) for clip in clips]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("plain.mp4", {}),
        ("long sound.mp4", {"audio_seconds": 6}),
        ("long sound.mkv", {"audio_seconds": 6}),
        ("fragments.mp4", {"container_options": {"movflags": "frag_keyframe+empty_moov"}, "options": {"g": "5"}}),
        ("open-gop.mp4", {"options": {"x264-params": "open-gop=1:keyint=8:b-adapt=0"}}),
        ("plain.ts", {}),
        ("plain.m2ts", {}),
        ("plain.flv", {}),
        ("plain.avi", {"codec": "mpeg4", "options": {"bf": "2"}}),
        ("jpeg.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("plain.webm", {"codec": "libvpx"}),
        ("ten-bit.mp4", {"codec": "libx265", "pix_fmt": "yuv420p10le"}),
        ("interlaced.mp4", {"options": {"x264-params": "tff=1"}}),
        ("odd-colour-tag.mp4", {"options": {"x264-params": "colormatrix=bt2020c"}}),
        ("bare.h264", {}),
        ("rtsp:100%d a=b #1 ü?.mp4", {}),
    ],
)
async def test_file_source_reads_container_and_codec(tmp_path, name, options):
    clips = await read_clips(write_video(tmp_path / name, **options))
    assert get_frame_numbers(clips) == EXPECTED_NUMBERS
    assert get_spans(clips) == [(0, 1), (1, 2), (2, 3)]
    assert np.abs(clips[0].frames[0].to_rgb(32, 32)[28, 16].astype(int) - (200, 30, 30)).max() < 12


@pytest.mark.parametrize("turns", [1, 2, 3])
async def test_file_source_applies_rotation(tmp_path, turns):
    rotated_images = (np.rot90(make_numbered_image(index), -turns) for index in range(30))
    clips = await read_clips(write_video(tmp_path / "phone.mp4", rotated_images, rotation=90 * turns))
    assert get_frame_numbers(clips) == EXPECTED_NUMBERS
    assert clips[0].frames[0].size == (160, 96)


@pytest.mark.parametrize("turns", [0, 1, 2, 3])
async def test_file_source_keeps_mirrored_video_upright(tmp_path, turns):
    rotated_images = (np.rot90(make_numbered_image(0), -turns) for _ in range(10))
    clips = await read_clips(write_video(tmp_path / "selfie.mp4", rotated_images, rotation=90 * turns, mirrored=True))
    assert clips[0].frames[0].to_rgb(32, 32)[28, :, 0].min() > 150


def encode_hdr_signal(pixels, transfer):
    """Encode `pixels` according to BT.2100, with white at 203 nits."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    linear = (pixels / 255) ** 2.2 @ to_bt2020.T
    if transfer == "smpte2084":
        power = (linear * 0.0203) ** 0.1593017578125
        signal = ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    else:
        scene = 0.265 * linear ** (1 / 1.2)
        logarithmic = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-6)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), logarithmic)
    return (signal * 255).round().astype(np.uint8)


@pytest.mark.parametrize("transfer", ["smpte2084", "arib-std-b67"])
async def test_file_source_tone_maps_hdr(tmp_path, transfer):
    image = load_photograph("coffee.png")
    options = {"color_trc": transfer, "color_primaries": "bt2020", "crf": "10"}
    signal = encode_hdr_signal(image, transfer)
    path = write_video(tmp_path / "a.mp4", [signal] * 6, codec="libx265", pix_fmt="yuv420p10le", options=options)
    (clip,) = await read_clips(path)
    assert np.abs(clip.frames[0].to_rgb(320, 240).astype(int) - image).mean() < 6
    assert np.abs(signal.astype(int) - image).mean() > 15


async def test_file_source_honours_edit_list(tmp_path):
    path = write_video(tmp_path / "a.mp4", seconds=4.5, container_options={"output_ts_offset": "-1.5"})
    assert get_frame_numbers(await read_clips(path)) == [[17, 22], [27, 32], [37, 42]]


async def test_file_source_covers_variable_frame_rate(tmp_path):
    times = [0, 0.1, 0.2, 0.3, 4.5, 4.6, 4.7, 5.0, 5.5, 5.9]
    for name in ("screen.mp4", "screen.mkv"):
        clips = await read_clips(write_video(tmp_path / name, times=times))
        assert get_frame_numbers(clips) == [[2, 3], [3], [3], [3], [3, 6], [7, 8]]
        assert [clip.start for clip in clips] == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("starts", [(0, 0), (0, 7200), (7200, 0), (95_442, 30)])
async def test_file_source_joins_concatenated_mpegts(tmp_path, starts):
    joined = tmp_path / "joined.ts"
    parts = [
        write_video(
            tmp_path / f"{part}.ts",
            (make_numbered_image(30 * part + index, (160 * (part + 1), 96)) for index in range(30)),
            container_options={"output_ts_offset": str(start)},
        )
        for part, start in enumerate(starts)
    ]
    joined.write_bytes(b"".join(part.read_bytes() for part in parts))
    clips = await read_clips(joined)
    assert get_frame_numbers(clips) == [[10 * second + 2, 10 * second + 7] for second in range(6)]
    assert get_spans(clips) == [(second, second + 1) for second in range(6)]


@pytest.mark.parametrize("second_part", [{"container_options": {"mpegts_start_pid": "900"}}, {"codec": "mpeg2video"}])
async def test_file_source_reads_or_rejects_mixed_mpegts(tmp_path, second_part):
    parts = [write_video(tmp_path / "a.ts"), write_video(tmp_path / "b.ts", **second_part)]
    (tmp_path / "joined.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    try:
        assert get_frame_numbers(await read_clips(tmp_path / "joined.ts")) == EXPECTED_NUMBERS * 2
    except NarratorError as error:
        assert "joined.ts" in str(error)


@pytest.mark.parametrize(
    ("seconds", "expected_span"), [(0.1, (0, 0.1)), (2.1, (1, 2)), (2.2, (2, 2.2)), (2.5, (2, 2.5))]
)
async def test_file_source_drops_only_very_short_final_clip(tmp_path, seconds, expected_span):
    assert get_spans(await read_clips(write_video(tmp_path / "a.mp4", seconds=seconds)))[-1] == expected_span


async def test_file_source_spaces_frames_evenly(tmp_path):
    clips = await read_clips(write_video(tmp_path / "a.mp4", seconds=1, fps=24), frames_per_clip=8)
    assert get_frame_numbers(clips) == [[1, 4, 7, 10, 13, 16, 19, 22]]


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
async def test_frame_skipping_is_bit_exact(tmp_path, codec):
    panorama = load_photograph("chelsea.png", (250, 96))
    path = write_video(tmp_path / "a.mp4", (panorama[:, step : step + 160] for step in range(90)), fps=30, codec=codec)
    with av.open(path) as container:
        all_frames = [frame.to_ndarray() for frame in container.decode()]
    sampled = [frame.av_frame.to_ndarray() for clip in await read_clips(path) for frame in clip.frames]
    assert np.array_equal(sampled, all_frames[7::15])
    with closing(VideoFileReader(path)) as reader:
        assert len(list(reader.iter_frames(lambda start, end: False))) < 70


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", {"container_options": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.flv", {}),
        ("a.avi", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("a.ts", {}),
    ],
)
async def test_file_source_yields_clips_before_truncation_error(tmp_path, name, options):
    original_data = write_video(tmp_path / name, seconds=20, **options).read_bytes()
    (tmp_path / name).write_bytes(original_data[: len(original_data) * 2 // 3 + 1])
    clips = []
    with pytest.raises(NarratorError, match="truncated"):
        async for clip in open_source(tmp_path / name).iter_clips():
            clips.append(clip)
    assert get_frame_numbers(clips[:3]) == EXPECTED_NUMBERS
    assert len(clips) < 19


def zero_packets(path, frames):
    with av.open(path) as container:
        byte_ranges = [(packet.pos, packet.size) for packet in container.demux()][frames]
    data = bytearray(path.read_bytes())
    for position, size in byte_ranges:
        data[position : position + size] = bytes(size)
    path.write_bytes(data)
    return path


async def test_file_source_skips_corrupt_frame_with_warning(tmp_path, caplog):
    path = zero_packets(write_video(tmp_path / "a.mov", codec="mjpeg", pix_fmt="yuvj420p"), slice(12, 13))
    assert [clip.start for clip in await read_clips(path)] == [0, 1, 2]
    assert "corrupt frame near 1.2 s" in caplog.text


async def test_file_source_omits_and_reports_damaged_interval(tmp_path):
    path = zero_packets(write_video(tmp_path / "a.mp4", seconds=9, options={"g": "10", "bf": "0"}), slice(30, 60))
    clips = []
    with pytest.raises(NarratorError, match=r"damaged from 3\.\d s to [56]\.\d s"):
        async for clip in open_source(path).iter_clips():
            clips.append(clip)
    assert [clip.start for clip in clips] == [0, 1, 2, 6, 7, 8]


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
async def test_file_source_raises_only_narrator_error_for_random_damage(tmp_path, name):
    original_data, rng = write_video(tmp_path / name).read_bytes(), random.Random(1)
    for _ in range(25):
        data = bytearray(original_data)
        for _ in range(12):
            data[rng.randrange(len(data))] = rng.randrange(256)
        (tmp_path / name).write_bytes(data)
        try:
            clips = await read_clips(tmp_path / name)
            assert all(clip.start < clip.end and clip.frames[0].to_rgb(8, 8).shape == (8, 8, 3) for clip in clips)
        except NarratorError as error:
            assert name in str(error)


def test_open_sources_rejects_file_without_video(tmp_path):
    (tmp_path / "notes.txt").write_text("a list of things to do\n" * 500)
    (tmp_path / "empty.mp4").touch()
    (tmp_path / "no-index.mp4").write_bytes(write_video(tmp_path / "a.mp4").read_bytes()[:1500])
    (tmp_path / "huge.y4m").write_text("YUV4MPEG2 W10000 H8000 F1:1 C420\nFRAME\n")
    write_audio(tmp_path / "sound.m4a")
    causes = {"notes.txt": "no video", "sound.m4a": "no video", "empty.mp4": "truncated", "no-index.mp4": "truncated"}
    for name, cause in {
        **causes,
        "huge.y4m": "limit of 40 megapixels",
        "absent.mp4": "no file",
    }.items():
        with pytest.raises(NarratorError, match=cause):
            open_source(tmp_path / name)


async def test_file_source_reads_named_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    data = write_video(tmp_path / "a.ts").read_bytes()
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()
    assert get_frame_numbers(await read_clips(tmp_path / "pipe")) == EXPECTED_NUMBERS


async def test_file_source_thread_blocks_until_closed(tmp_path):
    async with aclosing(open_source(write_video(tmp_path / "blocked.mp4", seconds=20)).iter_clips()) as clips:
        await anext(clips)
        (reader,) = (thread for thread in threading.enumerate() if thread.name == "decode-blocked")
        await asyncio.to_thread(reader.join, 0.3)
        assert reader.is_alive()
    await asyncio.to_thread(reader.join, 30)
    assert not reader.is_alive()


async def test_demo_source_pans_over_three_photographs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    clips = await read_clips("demo")
    assert get_spans(clips) == [(second, second + 1) for second in range(12)]
    assert len({clip.frames[0].size for clip in clips}) == 3
    assert not np.array_equal(*(frame.to_rgb(64, 64) for frame in clips[0].frames))


async def test_file_source_reads_whole_tiled_heic(tmp_path):
    (clip,) = await read_clips(write_heic(tmp_path / "a.heic", make_numbered_image(1234, (1280, 768))))
    assert (decode_frame_number(clip.frames[0]), clip.frames[0].size) == (1234, (1280, 768))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mjpeg", {"codec": "mjpeg", "pix_fmt": "yuvj420p"}),
        ("a.hevc", {"codec": "libx265", "options": {"x265-params": "log-level=none:vui-timing-info=0"}}),
    ],
)
async def test_file_source_without_timing_warns_or_uses_fallback_fps(tmp_path, caplog, name, options):
    path = write_video(tmp_path / name, **options)
    assert get_frame_numbers(await read_clips(path, fallback_fps=10)) == EXPECTED_NUMBERS
    assert get_spans(await read_clips(path, fallback_fps=7.5))[-1] == (3, 4)
    assert "frame rate" not in caplog.text
    assert get_spans(await read_clips(write_video(path, seconds=5, **options))) == [(0, 1), (1, 2)]
    assert caplog.text.count("no frame rate") == 1 and "capture.fallback_fps" in caplog.text


async def test_file_source_ignores_fallback_fps_when_rate_is_stored(tmp_path, caplog):
    for name in ("a.h264", "a.mp4"):
        assert get_frame_numbers(await read_clips(write_video(tmp_path / name), fallback_fps=3)) == EXPECTED_NUMBERS
    (tmp_path / "still.jpg").write_bytes(encode_test_jpeg(make_numbered_image(5)))
    assert get_frame_numbers(await read_clips(tmp_path / "still.jpg")) == [[5]]
    assert "frame rate" not in caplog.text
