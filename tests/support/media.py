"""Generated test videos, and publishers that send them in real time."""

import io
import random
import socket
import threading
import time
from contextlib import contextmanager, suppress
from fractions import Fraction
from itertools import cycle

import av
import numpy as np
import pillow_heif
from PIL import Image

from agent.sources.demo import get_photograph_directory

SIZE = (160, 96)
_BIT_COUNT = 16
# Below the ephemeral range, so that no connection takes a port while its server is down.
_PORTS = cycle(random.sample(range(15_000, 32_000, 2), 8_500))
_ENCODER_OPTIONS = {
    "libx264": {"preset": "veryfast"},
    "libx265": {"preset": "ultrafast", "x265-params": "log-level=none"},
}
BASELINE = {"profile": "baseline", "tune": "zerolatency", "g": "10"}
"""H.264 options for live streams: WebRTC can carry it, with a keyframe every 10 frames."""


def find_free_port(kind=socket.SOCK_STREAM):
    """Return a free even port whose successor, which RTCP needs, is also free."""
    while True:
        port = next(_PORTS)
        with suppress(OSError), socket.socket(type=kind) as probe, socket.socket(type=kind) as rtcp_probe:
            probe.bind(("127.0.0.1", port))
            rtcp_probe.bind(("127.0.0.1", port + 1))
            return port


def load_photograph(name, size=(320, 240)):
    """Load one of scikit-image's photographs, such as coffee.png, chelsea.png (a cat) or motorcycle_left.png."""
    with Image.open(get_photograph_directory() / name) as image:
        return np.asarray(image.convert("RGB").resize(size))


def make_numbered_image(number, size=SIZE):
    """Encode `number` as binary stripes, which are robust to lossy compression, above a red bottom half."""
    bits = np.array([number >> bit & 1 for bit in range(_BIT_COUNT)], np.uint8) * 255
    pixels = np.full((size[1], size[0], 3), (200, 30, 30), np.uint8)
    pixels[: size[1] // 2] = bits[np.arange(size[0]) * _BIT_COUNT // size[0], None]
    return pixels


def decode_frame_number(frame):
    return sum(int(level > 127) << bit for bit, level in enumerate(frame.to_rgb(_BIT_COUNT * 8, 32)[4, 4::8, 1]))


def encode_test_jpeg(pixels):
    encoded = io.BytesIO()
    Image.fromarray(pixels).save(encoded, "JPEG")
    return encoded.getvalue()


def write_heic(path, pixels, *, orientation=1):
    """Write a grid of 512-pixel HEVC tiles with an EXIF `orientation`, as an iPhone does."""
    exif = Image.Exif()
    exif[0x0112] = orientation
    heif_file = pillow_heif.from_pillow(Image.fromarray(pixels))
    heif_file.save(path, exif=exif.tobytes(), tile_size=512, enc_params={"preset": "ultrafast"})
    return path


def write_video(
    path,
    images=None,
    *,
    seconds=3,
    fps=10,
    times=None,
    codec="libx264",
    pix_fmt="yuv420p",
    options=None,
    rotation=0,
    mirrored=False,
    audio_seconds=0,
    container_options=None,
    metadata=(),
):
    """Write RGB `images`, or numbered ones, at `fps` or at the given `times`. The suffix selects the container."""
    if images is None:
        images = map(make_numbered_image, range(round(seconds * fps) if times is None else len(times)))
    time_base = Fraction(1, fps if times is None else 1000)
    with av.open(f"file:{path}", "w", container_options=container_options) as container:
        container.metadata.update(metadata)
        stream = container.add_stream(codec, fps, options={**_ENCODER_OPTIONS.get(codec, {}), **(options or {})})
        stream.codec_context.pix_fmt, stream.codec_context.time_base = pix_fmt, time_base
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        audio = container.add_stream("aac", 8000, layout="mono") if audio_seconds else None
        for index, pixels in enumerate(images):
            if index == 0:
                stream.codec_context.height, stream.codec_context.width = pixels.shape[:2]
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = index if times is None else round(times[index] * 1000), time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if audio:
            container.mux([*audio.encode(_create_silence(audio_seconds)), *audio.encode()])
    return path


def write_photographs(path, names=("coffee.png",), seconds_each=3, **options):
    """Write a video that pans slowly over each photograph in turn. Live servers can loop it."""
    steps = seconds_each * 10
    panoramas = [load_photograph(name, (320 + steps, 240)) for name in names]
    images = (pixels[:, step : step + 320] for pixels in panoramas for step in range(steps))
    return write_video(path, images, **{"options": BASELINE, **options})


def write_audio(path, seconds=1):
    with av.open(f"file:{path}", "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        container.mux([*audio.encode(_create_silence(seconds)), *audio.encode()])
    return path


def _create_silence(seconds, start=0.0):
    frame = av.AudioFrame.from_ndarray(np.zeros((1, round(8000 * seconds)), np.float32), format="fltp", layout="mono")
    frame.sample_rate, frame.pts = 8000, round(8000 * start)
    return frame


class StreamPublisher(threading.Thread):
    """Sends numbered H.264 frames, and silence, to a URL in real time. Retries until the other end listens."""

    def __init__(self, url, format, *, fps=10, declared_fps=None, first_number=0):
        super().__init__(daemon=True)
        self._url, self._format, self._fps, self._declared_fps = url, format, fps, declared_fps or fps
        self._stop_event = threading.Event()
        self.number = first_number
        self.sends_video = self.sends_audio = True

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *error):
        self._stop_event.set()
        self.join(10)

    def run(self):
        while not self._stop_event.wait(0.1):
            with suppress(av.FFmpegError):
                self._send_stream()

    def _send_stream(self):
        options = {"flush_packets": "1", "max_interleave_delta": "500000", "rw_timeout": "5000000"}
        with av.open(self._url, "w", format=self._format, container_options=options) as container:
            video = container.add_stream("libx264", self._declared_fps, options={**BASELINE, "g": "5"})
            video.codec_context.width, video.codec_context.height = SIZE
            audio = container.add_stream("aac", 8000, layout="mono")
            start_time, index = time.monotonic(), 0
            while not self._stop_event.wait(start_time + index / self._fps - time.monotonic()):
                if self.sends_video:
                    frame = av.VideoFrame.from_ndarray(make_numbered_image(self.number), format="rgb24")
                    frame.pts = index
                    container.mux(video.encode(frame))
                if self.sends_audio:
                    container.mux(audio.encode(_create_silence(1 / self._declared_fps, index / self._declared_fps)))
                self.number, index = self.number + 1, index + 1


@contextmanager
def run_silent_server():
    """Yield the port of a server that accepts connections and never responds, as a camera at its client limit does."""
    with socket.create_server(("127.0.0.1", 0), backlog=64) as server:
        yield server.getsockname()[1]
