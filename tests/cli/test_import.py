"""A directory import by the real command, with the real model."""

import signal
from collections import Counter
from pathlib import Path

import pytest

from tests.support.fakes import read_journal_events
from tests.support.media import write_photographs
from tests.support.process import AgentProcess


@pytest.mark.usefixtures("narrator")
def test_directory_import_resumes_after_sigkill(tmp_path, state_dir):
    (card := tmp_path / "card").mkdir()
    for hour, seconds in [(10, 1), (11, 12)]:
        metadata = {"creation_time": f"2026-07-05T{hour}:00:00Z"}
        write_photographs(card / f"{hour}.mp4", seconds_each=seconds, metadata=metadata)

    def count_journaled_clips():
        return Counter(Path(event["file"]).stem for event in read_journal_events(state_dir) if event["type"] == "clip")

    with AgentProcess(tmp_path, card, "--per-clip") as agent:
        agent.wait_until(lambda: agent.read_events() and count_journaled_clips()["11"])
        assert agent.stop(signal.SIGKILL) == -signal.SIGKILL
    with AgentProcess(tmp_path, card, "--per-clip") as agent:
        assert agent.wait() == 0
        assert {event["file"] for event in agent.read_events()} == {str(card / "11.mp4")}
        assert "Skipping 1 recording" in agent.read_log()
    assert count_journaled_clips() == {"10": 1, "11": 12}
