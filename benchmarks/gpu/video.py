"""The benchmark's video, and loopback cameras that stream it."""

import asyncio
import io
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from PIL import Image, ImageDraw

from agent.media.frames import Frame, Pixels
from agent.media.sampling import read_frames

FPS = 15
FRAME_SIZE = (1280, 720)
_BIT_RATE = 2_000_000
_SCENE_SECONDS = 3
_SCENE_COUNT = 4
_PAN_PIXELS_PER_FRAME = 8


def generate_frames() -> Iterator[Pixels]:
    """Yield pans over scenes of random shapes, with a cut every `_SCENE_SECONDS`. No frame is idle or unchanged."""
    generator = np.random.default_rng(0)
    width, height = FRAME_SIZE
    pan_width = _PAN_PIXELS_PER_FRAME * FPS * _SCENE_SECONDS
    noise = generator.integers(0, 16, (2 * height, width, 3), np.uint8)  # It raises the bit rate to a camera's.
    for scene in range(_SCENE_COUNT):
        image = Image.new("RGB", (width + pan_width, height), "gray")
        draw = ImageDraw.Draw(image)
        for _ in range(20 << scene):
            corner, extent = generator.integers(0, image.size), generator.integers(10, 400, 2)
            draw_shape = draw.ellipse if scene % 2 else draw.rectangle
            draw_shape([*corner - extent // 2, *corner + extent // 2], tuple(generator.integers(0, 256, 3).tolist()))
        panorama = np.asarray(image) // 8 * 7
        for left in range(0, pan_width, _PAN_PIXELS_PER_FRAME):
            yield panorama[:, left : left + width] + noise[generator.integers(height) :][:height]


def read_video_frames(paths: Sequence[Path]) -> Iterator[Pixels]:
    """Yield the first `_SCENE_SECONDS` of each video."""
    for path in paths:
        yield from (frame.to_rgb(*FRAME_SIZE) for frame in read_frames(path, _SCENE_SECONDS * FPS, 0, _SCENE_SECONDS))


def encode_frames(frames: Iterator[Pixels]) -> list[bytes]:
    """Return one H.264 access unit for each frame, with a keyframe every second."""
    codec = av.CodecContext.create("libx264", "w")
    codec.width, codec.height = FRAME_SIZE
    codec.pix_fmt, codec.framerate, codec.gop_size, codec.bit_rate = "yuv420p", FPS, FPS, _BIT_RATE
    codec.options = {"preset": "veryfast", "profile": "main", "bf": "0", "sc_threshold": "0"}
    packets = [packet for pixels in frames for packet in codec.encode(Frame.from_rgb(pixels).av_frame)]
    return [bytes(packet) for packet in packets + codec.encode()]


def decode_frames(access_units: Sequence[bytes]) -> list[Frame]:
    with av.open(io.BytesIO(b"".join(access_units)), "r", "h264") as container:
        return [Frame.from_decoded(frame) for frame in container.decode(video=0)]


def mux_frames(access_units: Sequence[bytes], seconds: int) -> list[bytes]:
    """Return the FLV bytes of each frame of `seconds` of looped video. The first item includes the header."""
    output, chunks = io.BytesIO(), []
    with av.open(
        output, "w", "flv", container_options={"flush_packets": "1", "flvflags": "no_duration_filesize"}
    ) as container:
        stream = container.add_mux_stream("h264", FPS, width=FRAME_SIZE[0], height=FRAME_SIZE[1])
        for index, data in enumerate(itertools.islice(itertools.cycle(access_units), seconds * FPS)):
            packet = av.Packet(data)
            packet.stream, packet.time_base, packet.is_keyframe = stream, Fraction(1, FPS), index % FPS == 0
            packet.pts = packet.dts = index
            container.mux(packet)
            chunks.append(output.getvalue())
            output.seek(0)
            output.truncate()
    return chunks


async def start_camera_server(chunks: Sequence[bytes]) -> asyncio.Server:
    """Send `chunks` in real time to each TCP client. Like independent cameras, each starts at a random phase."""

    async def stream_video(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        loop = asyncio.get_running_loop()
        start_time = loop.time() + random.uniform(0, _SCENE_SECONDS)
        with closing(writer), suppress(ConnectionError):
            for index, chunk in enumerate(chunks):
                await asyncio.sleep(start_time + index / FPS - loop.time())
                writer.write(chunk)
                await writer.drain()

    return await asyncio.start_server(stream_video, "127.0.0.1", backlog=1024)
