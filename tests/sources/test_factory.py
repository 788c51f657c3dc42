import subprocess
import sys

import pytest

from agent.config.capture import CaptureSettings
from agent.errors import NarratorError
from agent.sources.factory import open_sources
from tests.support.media import write_video


def create_sources(*specs):
    return open_sources(specs, CaptureSettings())


@pytest.mark.parametrize(
    ("spec", "name", "live"),
    [
        ("0", "camera0", True),
        ("/dev/video12", "camera12", True),
        ("demo", "demo", False),
        ("glasses=rtsp://u:a=b@127.0.0.1/x?y=z", "glasses", True),
        (" rtsp://u:hunter2@127.0.0.1:8554/live?token=hunter2\r\n", "127-0-0-1-8554-live", True),
        ("rtsps://127.0.0.1/AnAccessToken123", "127-0-0-1", True),
        ("rtmp://127.0.0.1/live/key", "127-0-0-1", True),
        ("whep+http://localhost:8889/door/whep", "localhost-8889-door-whep", True),
        ("udp://[::1]:8554", "1-8554", True),
    ],
)
def test_open_sources_derives_names_without_secrets(spec, name, live, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (source,) = create_sources(spec)
    assert (source.name, source.live) == (name, live)


def test_open_sources_prefers_existing_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    video = write_video(tmp_path / "a.mp4", seconds=0.2).read_bytes()
    names = ["0", "demo", "x=y +#.mp4", "厨房.mp4", "客厅.mp4"]
    for name in names:
        (tmp_path / name).write_bytes(video)
    sources = create_sources(*names, "walk=~/a.mp4")
    assert [source.recordings[0].files[0].path.name for source in sources] == [*names, "a.mp4"]
    assert [source.name for source in sources[:3]] == ["0", "demo", "x-y"]


@pytest.mark.parametrize(
    ("specs", "cause"),
    [
        (["rtsp://"], "no host"),
        (["udp://@:8554"], "0.0.0.0"),
        (["rtsp://admin:hunter2@:554"], "no host"),
        (["rtsp://admin:hunter2@127.0.0.1:port/"], "malformed"),
        (["rtsp:/admin:hunter2@127.0.0.1/live"], "no file"),
        (["rtsp//admin:hunter2@127.0.0.1/live"], "no file"),
        (["admin:hunter2@127.0.0.1"], "no file"),
        (["127.0.0.1/video?pwd=hunter2"], "no file"),
        (["srt://admin:hunter2@127.0.0.1"], "not supported"),
        (["whip://127.0.0.1/whip"], "no port"),
        (["rtmp+listen://admin:hunter2@127.0.0.1:1935"], "no user name"),
        (["tcp://127.0.0.1"], "no port"),
        (["tcp://127.0.0.1:8000?listen=1"], "no options"),
        (["rtsp://admin:${UNSET_PASSWORD}@127.0.0.1"], "UNSET_PASSWORD"),
        ([f"rtsp://admin:{'hunter2' * 20}@127.0.0.1"], "shorter password"),
        (["rtmp://admin:hunter2#@127.0.0.1/live"], "cannot contain"),
        (["a+b=0"], "cannot name"),
        ([""], "no file"),
        (["x" * 5000], "no file"),
        (["/dev/zero"], "not a camera"),
        (["a=0", "a=1"], "both named a"),
        ([f"camera{number}=0" for number in range(1025)], "limit of 1024"),
    ],
)
def test_open_sources_rejects_invalid_spec_without_leaking_password(specs, cause):
    with pytest.raises(NarratorError, match=cause) as error:
        create_sources(*specs)
    assert "hunter2" not in str(error.value)
    assert "\n" not in str(error.value)


def test_open_sources_defers_heavy_imports():
    script = """
import sys
from agent.sources.factory import CaptureSettings, open_sources
source, _ = open_sources(["whip://127.0.0.1:8080/in", "demo"], CaptureSettings())
print(source.host, source.port, source.path, {"aiortc", "aiohttp", "skimage", "torch"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "127.0.0.1 8080 /in set()\n"


def test_open_sources_keeps_variable_values_out_of_names(monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    (source,) = create_sources("rtsp://127.0.0.1/${TOKEN}/live")
    assert source.name == "127-0-0-1-live"
