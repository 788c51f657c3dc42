"""NVDEC against the CPU's decoder: `python -m benchmarks.decoding [VIDEO...]`. With no video, it generates some."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import av
import numpy as np
from PIL import Image

from agent.media.clips import iter_sample_times, segment_video
from agent.media.frames import Pixels
from agent.media.video_file import VideoFileReader
from agent.sources.demo import get_photograph_directory

_FORMATS = (("libx264", 720, 4), ("libx264", 1080, 12), ("libx265", 1080, 10), ("libx265", 2160, 40))
"""Encoder, frame height and megabits a second."""
_FPS = 30
_LOOP_SECONDS = 2
_LOOP_COUNT = 15


def generate_videos(directory: Path) -> Iterator[Path]:
    """Yield looped pans over a photograph, with noise to reach a camera's bit rate, and a rotation to apply."""
    random = np.random.default_rng(0)
    for codec, height, megabits in _FORMATS:
        width, frame_count = height * 16 // 9, _FPS * _LOOP_SECONDS
        with Image.open(get_photograph_directory() / "coffee.png") as image:
            panorama = np.asarray(image.convert("RGB").resize((width + 4 * frame_count, height))) // 8 * 7
        noise = random.integers(0, 16, (height + frame_count, width, 3), np.uint8)
        path = directory / f"{codec}-{height}p.mp4"
        with av.open(str(path), "w") as container:
            options = {"preset": "ultrafast", "bf": "0"} | ({"x265-params": "log-level=none"} if "5" in codec else {})
            stream = container.add_stream(codec, _FPS, options, width=width, height=height, bit_rate=megabits * 10**6)
            assert isinstance(stream, av.VideoStream)
            stream.set_display_rotation(90)
            images = (panorama[:, 4 * index :][:, :width] + noise[index:][:height] for index in range(frame_count))
            frames = (av.VideoFrame.from_ndarray(pixels, format="rgb24") for pixels in images)
            encoded = [packet for frame in frames for packet in stream.encode(frame)] + stream.encode()
            for index, data in enumerate(encoded * _LOOP_COUNT):
                packet = av.Packet(bytes(data))
                packet.stream, packet.time_base, packet.is_keyframe = stream, data.time_base, data.is_keyframe
                packet.pts = packet.dts = index
                container.mux(packet)
        yield path


def decode_samples(path: Path, *, use_nvdec: bool) -> list[Pixels]:
    """Decode `path` as an import does, print the cost, and return the sampled frames at the model's input size."""
    start_time, start_cpu_time = time.perf_counter(), time.process_time()
    with closing(VideoFileReader(path, use_nvdec=use_nvdec)) as reader:
        open_seconds = time.perf_counter() - start_time
        timed_frames = reader.iter_frames(lambda start, end: next(iter_sample_times(2, start)) < end)
        images, clip_count, pixel_format = [], 0, ""
        for clip in segment_video(timed_frames, 2, time.monotonic):
            images += [frame.to_rgb(224, 224) for frame in clip.frames]
            clip_count, pixel_format = clip_count + 1, clip.frames[0].av_frame.format.name
        reader.raise_if_damaged()
    wall_ms = 1000 * (time.perf_counter() - start_time - open_seconds) / clip_count
    cpu_ms = 1000 * (time.process_time() - start_cpu_time) / clip_count
    print(f"{path.name}, {pixel_format}: open {open_seconds:.2f} s; a clip {wall_ms:.1f} ms, {cpu_ms:.1f} ms of CPU")
    return images


def main() -> None:
    with tempfile.TemporaryDirectory() as directory:
        for path in map(Path, sys.argv[1:]) if sys.argv[1:] else generate_videos(Path(directory)):
            expected, actual = decode_samples(path, use_nvdec=False), decode_samples(path, use_nvdec=True)
            difference = np.abs(np.subtract(expected, actual, dtype=np.int16))
            print(f"{path.name}: levels differ by {difference.mean():.3f} on average, at most {difference.max()}")


if __name__ == "__main__":
    main()
