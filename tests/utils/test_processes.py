"""This module is also the subprocess under test."""

import atexit
import logging
import os
import signal
import sys
import time

import pytest
from pydantic import BaseModel

from agent.errors import NarratorError, SubprocessError
from agent.utils.processes import run_in_subprocess, serve_request


class Request(BaseModel):
    action: str


def handle_request(request):
    print("A library prints this.")
    match request.action:
        case "log":
            logging.getLogger("agent.example").info("niceness %d", os.nice(0))
        case "fail":
            raise NarratorError("The input is wrong.")
        case "raise":
            raise MemoryError("no\nmemory")
        case "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        case "register":
            atexit.register(print, "The exit handler ran.", file=sys.stderr)
            atexit.register(time.sleep, 0.2)
        case "hang":
            time.sleep(600)


def run_action(action, **options):
    run_in_subprocess("tests.utils.test_processes", Request(action=action), description="The job", **options)


@pytest.mark.parametrize(("background", "increment"), [(False, 0), (True, 10)])
def test_log_records_are_relayed_and_background_lowers_the_priority(caplog, background, increment):
    caplog.set_level(logging.INFO, "agent")
    run_action("log", background=background)
    assert caplog.record_tuples == [("agent.example", logging.INFO, f"niceness {min(os.nice(0) + increment, 19)}")]


@pytest.mark.parametrize(
    ("action", "message"),
    [("fail", "The input is wrong."), ("raise", "MemoryError: no memory"), ("kill", "The job stopped with status -9")],
)
def test_failure_raises_its_cause(action, message):
    with pytest.raises(SubprocessError, match=message):
        run_action(action)


def test_finished_subprocess_runs_its_exit_handlers(capfd):
    run_action("register")
    assert "The exit handler ran." in capfd.readouterr().err


def test_timeout_kills_the_subprocess():
    with pytest.raises(SubprocessError, match=r"The job did not finish in 0\.2 s"):
        run_action("hang", timeout_seconds=0.2)


if __name__ == "__main__":
    serve_request(Request, handle_request)
