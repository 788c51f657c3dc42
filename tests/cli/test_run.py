"""The real model, RTSP server and broker: frames in, events out."""

import json
import os
import re
import resource
import signal
import subprocess
import sys
from contextlib import aclosing
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from agent import NarratorError, narrate
from tests.support.fakes import read_journal_events
from tests.support.media import run_silent_server, write_audio, write_photographs
from tests.support.mediamtx import MediaMtx
from tests.support.mosquitto import wait_until
from tests.support.process import AgentProcess

# The fixture builds the bundle once, so that no agent has to.
pytestmark = pytest.mark.usefixtures("narrator")

COFFEE_WORDS = ("coffee", "cup", "espresso", "tea")


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    return write_photographs(tmp_path_factory.mktemp("media") / "video.mp4", ("coffee.png", "chelsea.png"), 4)


@pytest.fixture
def camera(tmp_path):
    with MediaMtx(tmp_path) as server:
        yield server


def get_start_events(events):
    return [event for event in events if event["type"] == "start"]


def has_open_narration(events):
    types = [event["type"] for event in events]
    return types.count("start") > types.count("end")


def test_run_writes_same_events_to_every_sink(video_path, tmp_path, broker, subscriber, state_dir):
    jsonl, vtt = tmp_path / "out.jsonl", tmp_path / "out.vtt"
    script = Path(__file__).parents[2] / "run_agent.py"
    arguments = [
        video_path,
        "--per-clip",
        "--mqtt",
        broker.url,
        "--output",
        jsonl,
        "--output",
        vtt,
        "--log-format",
        "json",
    ]
    result = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True, check=True)
    events = [json.loads(line) for line in result.stdout.splitlines()]
    assert (
        any(word in get_start_events(events)[0]["text"] for word in COFFEE_WORDS)
        and "cat" in get_start_events(events)[-1]["text"]
    )
    assert [event["start"] for event in events if event["type"] == "clip"] == list(range(8))
    assert jsonl.read_text() == result.stdout and read_journal_events(state_dir) == events
    assert vtt.read_text().count("-->") == len(get_start_events(events))
    wait_until(lambda: subscriber.get_events() == events)
    assert {json.loads(line)["level"] for line in result.stderr.splitlines()} == {"info"}


def test_run_without_source_narrates_demo_without_journaling(tmp_path, state_dir):
    with AgentProcess(tmp_path) as agent:
        assert agent.wait() == 0
    assert len(get_start_events(agent.read_events())) >= 2 and read_journal_events(state_dir) == []


def test_run_loses_no_event_after_camera_broker_and_agent_failures(tmp_path, camera, broker, subscriber, state_dir):
    def wait_for_status(status):
        agent.wait_until(lambda: subscriber.get_last_payload("cam/status") == status)

    (tmp_path / "quick.toml").write_text("[capture]\nstall_seconds = 2")
    arguments = [f"cam={camera.rtsp_url}", "--mqtt", broker.url, "--per-clip", "--config", tmp_path / "quick.toml"]
    with AgentProcess(tmp_path, *arguments) as agent:
        agent.wait_until(lambda: get_start_events(subscriber.get_events()))
        for inject_fault, recover in [(camera.kill, camera.start), (camera.suspend, camera.resume)]:
            inject_fault()
            wait_for_status("offline")
            agent.wait_until(lambda: not has_open_narration(subscriber.get_events()))
            recover()
            wait_for_status("online")
            agent.wait_until(lambda: has_open_narration(subscriber.get_events()))
        for inject_fault, recover in [(broker.suspend, broker.resume), (broker.kill, lambda: None)]:
            inject_fault()
            expected_count = len(agent.read_events()) + 2
            agent.wait_until(lambda n=expected_count: len(agent.read_events()) >= n)
            recover()
        agent.wait_until(lambda: has_open_narration(read_journal_events(state_dir)))
        agent.stop(signal.SIGKILL)
    clips = [event for event in agent.read_events() if event["type"] == "clip"]
    assert all(earlier["end"] <= later["start"] for earlier, later in pairwise(clips))
    broker.start()
    with AgentProcess(tmp_path, *arguments) as agent:
        agent.wait_until(
            lambda: (
                get_start_events(agent.read_events())
                and get_start_events(agent.read_events())[0] in subscriber.get_events()
            )
        )
        assert agent.stop() == 0
    journal = read_journal_events(state_dir)
    assert agent.read_events()[0]["type"] in ("end", "activity_end") and not has_open_narration(journal)
    assert any(word in get_start_events(journal)[0]["text"] for word in COFFEE_WORDS)
    wait_until(lambda: subscriber.get_events() == journal and subscriber.get_last_payload("available") == "offline")


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_run_continues_with_full_disk_and_blocked_stdout(tmp_path, camera, broker, subscriber, state_dir):
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    os.write(writer, bytes(1 << 20))
    os.set_blocking(writer, True)
    arguments = [camera.rtmp_url, "--mqtt", broker.url, "--per-clip"]
    with os.fdopen(reader), os.fdopen(writer, "w"), AgentProcess(tmp_path, *arguments, stdout=writer) as agent:
        agent.wait_until(subscriber.get_events)
        process = psutil.Process(agent.process.pid)
        process.rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        agent.wait_until(lambda: "Cannot write to the journal" in agent.read_log())
        agent.wait_until(lambda: len(subscriber.get_events()) > len(read_journal_events(state_dir)) + 1)
        process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
        agent.wait_until(lambda: "Writing to the journal again" in agent.read_log())
        assert agent.stop(signal.SIGINT) == 0
    assert not has_open_narration(read_journal_events(state_dir))
    wait_until(lambda: subscriber.get_events() == read_journal_events(state_dir))


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_sigterm_with_unwritable_journal_reports_lost_events(tmp_path, camera):
    with AgentProcess(tmp_path, camera.rtsp_url, "--per-clip") as agent:
        agent.wait_until(agent.read_events)
        psutil.Process(agent.process.pid).rlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        agent.wait_until(lambda: "Cannot write to the journal" in agent.read_log())
        assert agent.stop() == 1
    assert re.search(r"error: [1-9]\d* events? w\w+ not written to the journal", agent.read_log())


def test_run_exits_cleanly_when_stdout_closes(tmp_path, camera, state_dir):
    with AgentProcess(tmp_path, camera.rtsp_url, "--per-clip", stdout=subprocess.PIPE) as agent:
        with agent.process.stdout as stdout:
            assert json.loads(stdout.readline())
        assert agent.wait() == 0
    assert "Error" not in agent.read_log() and not has_open_narration(read_journal_events(state_dir))


def test_run_logs_unresponsive_servers_without_passwords_and_exits(tmp_path):
    with run_silent_server() as port:
        address = f"me:p@ss#w0rd!@127.0.0.1:{port}"
        with AgentProcess(tmp_path, f"cam=rtsp://{address}/live", "--mqtt", f"mqtt://{address}") as agent:
            agent.wait_until(lambda: "warning: Broker" in agent.read_log() and "warning: cam" in agent.read_log())
            assert agent.stop() == 0
    assert "w0rd" not in agent.read_log() and "Traceback" not in agent.read_log()


@pytest.mark.parametrize("error_kind", ["missing", "sound", "truncated", "url", "broker", "setting"])
def test_run_reports_invalid_input_in_one_line(tmp_path, video_path, error_kind):
    (tmp_path / "cut.mp4").write_bytes(video_path.read_bytes()[:5000])
    arguments = {
        "missing": [tmp_path / "none.mp4"],
        "sound": [write_audio(tmp_path / "sound.m4a")],
        "truncated": [tmp_path / "cut.mp4"],
        "url": ["rtsp://me:hunter2@127.0.0.1:port/"],
        "broker": [video_path, "--mqtt", "http://me:hunter2@127.0.0.1"],
        "setting": [video_path, "--name", "a/#"],
    }
    with AgentProcess(tmp_path, *arguments[error_kind]) as agent:
        assert agent.wait() == 1
    assert len(agent.read_log().splitlines()) == 1 and "hunter2" not in agent.read_log() and agent.read_events() == []


async def test_narrate_yields_events_and_stops_on_close(video_path, state_dir):
    with pytest.raises(NarratorError, match="per_clip"):
        await anext(narrate(video_path, perclip=True))
    async with aclosing(narrate(video_path)) as events:
        first = await anext(events)
    assert first.type == "start" and any(word in first.text for word in COFFEE_WORDS)
    assert not has_open_narration(read_journal_events(state_dir))
    assert [event.type async for event in narrate(video_path, per_clip=True)].count("clip") == 8
