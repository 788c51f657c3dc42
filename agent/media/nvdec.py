"""Decoding on an NVIDIA GPU."""

from av.codec.hwaccel import HWAccel

MAX_CONCURRENT_DECODERS = 4
"""Each decoder has a CUDA context of its own, which occupies GPU memory and takes time to create."""
_CODECS = ("h264", "hevc", "vp9")
_MIN_FRAME_PIXELS = 1280 * 720 + 1
_MIN_SECONDS = 10.0


def benefits_from_nvdec(codec: str, pixel_count: int, duration: float) -> bool:
    """Whether a video with frames of `pixel_count` pixels, lasting `duration` seconds, repays a CUDA context."""
    return codec in _CODECS and pixel_count >= _MIN_FRAME_PIXELS and duration >= _MIN_SECONDS


def create_hwaccel() -> HWAccel:
    """Frames stay on the GPU until they are converted, so only sampled ones are copied.

    FFmpeg refuses to share the primary CUDA context once ONNX Runtime has created it with other flags.
    """
    return HWAccel("cuda", is_hw_owned=True, options={"primary_ctx": "0"})
