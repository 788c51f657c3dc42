"""The `[capture]` settings."""

from typing import Annotated, Literal

from pydantic import Field

from agent.config.section import SettingsSection, UserPath

CameraClock = Literal["auto", "utc", "local"]


class CaptureSettings(SettingsSection):
    frames_per_clip: int = Field(default=2, ge=1, le=8)
    """The number of frames sampled from each one-second clip, from 1 to 8; of two, only the newer is encoded."""
    stall_seconds: float = Field(default=5, ge=1, le=600)
    """The time, in seconds, that a live source may send no video before it is reported offline and reconnected."""
    rtsp_transport: Literal["tcp", "udp"] = "tcp"
    """The RTP transport to request first from an RTSP camera, `tcp` or `udp`; the other is used if it is refused."""
    ca_file: UserPath | None = None
    """A PEM file of certificates to trust for `rtsps`, `rtmps` and `https` sources, in place of the system's."""
    verify_tls: bool = True
    """Whether to verify a source's TLS certificate; `false` accepts any certificate."""
    ice_servers: tuple[Annotated[str, Field(pattern=r"^(stun|turns?):\S+$")], ...] = Field(default=(), repr=False)
    """The ICE servers for WebRTC across a NAT, each as `stun:HOST[:PORT]` or `turn:USER:PASSWORD@HOST[:PORT]`."""
    fallback_fps: float | None = Field(default=None, gt=0, le=1000)
    """The frame rate, in frames per second, of a video file that stores no timing, such as raw H.264."""
    camera_clock: CameraClock = "auto"
    """Whether a file's creation time is `utc` or `local` time; `auto` infers it, and ignores an unset clock."""
    nvdec: bool = True
    """Whether large video files are decoded on the GPU when inference runs on it."""
    camera_size: str | None = Field(default=None, pattern=r"^[1-9][0-9]*x[1-9][0-9]*$")
    """The frame size to request from a local camera, as `WIDTHxHEIGHT` in pixels; unset keeps the camera's."""
    camera_fps: float | None = Field(default=None, gt=0)
    """The frame rate to request from a local camera, in frames per second; unset keeps the camera's."""
    camera_format: str | None = None
    """The pixel format or codec to request from a local camera, such as `mjpeg`; unset keeps the camera's."""
