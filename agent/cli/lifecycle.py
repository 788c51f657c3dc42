"""The pipeline as a process: standard output, signals and a shutdown timeout."""

import asyncio
import atexit
import logging
import os
import signal
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

from agent import pipeline
from agent.application import create_sources
from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.sinks.console import ConsoleSink
from agent.sinks.publisher import Publisher
from agent.sources.base import Source

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT_SECONDS = 1.8
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def run_until_stopped(settings: Settings) -> None:
    """Run the pipeline until its sources end. After a stop signal, this exits the process."""
    asyncio.run(_run_pipeline(settings, create_sources(settings)))


async def _run_pipeline(settings: Settings, sources: Sequence[Source]) -> None:
    loop = asyncio.get_running_loop()
    status: int | None = None
    publishers: list[Publisher] = []

    def exit_after_timeout(exit_status: int) -> None:
        if publishers and (message := publishers[0].format_loss_message()):
            _exit_with_error(message)
        os._exit(exit_status)

    def request_stop(exit_status: int) -> None:
        nonlocal status
        if status is None:
            status = exit_status
            threading.Timer(SHUTDOWN_TIMEOUT_SECONDS, exit_after_timeout, [status]).start()
            task.cancel()

    def on_stdout_closed() -> None:
        if not (settings.outputs or settings.mqtt.url or settings.web.listen):
            loop.call_soon_threadsafe(request_stop, 0)

    live_cameras = {source.name for source in sources if source.live}
    console = ConsoleSink([source.name for source in sources], live_cameras, on_stdout_closed)
    task = asyncio.create_task(pipeline.run(settings, sources, sinks=[console], on_publisher=publishers.append))
    # A signal is the normal end of a live run. It leaves a file unfinished, which gives status 128 + signal.
    for signal_number in _STOP_SIGNALS:
        if signal_number != signal.SIGHUP or signal.getsignal(signal_number) != signal.SIG_IGN:  # nohup ignores it.
            add_signal_handler(signal_number, partial(request_stop, 0 if live_cameras else 128 + signal_number))
    await asyncio.wait([task])
    if status is None:
        return task.result()
    if not task.cancelled() and isinstance(error := task.exception(), NarratorError):
        _exit_with_error(str(error))
    # A thread may be stuck in the model, a read or a connect, and a normal exit would wait for it or crash in it.
    atexit._run_exitfuncs()
    os._exit(status)


def add_signal_handler(signal_number: int, callback: Callable[[], None]) -> None:
    """Run `callback` on the running loop, once or twice for each signal.

    asyncio passes signals through the loop's wake-up socket, and loses them while an overloaded loop leaves it full.
    """
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal_number, callback)
    signal.signal(signal_number, lambda *_: loop.call_soon_threadsafe(callback))
    signal.siginterrupt(signal_number, False)


def _exit_with_error(message: str) -> NoReturn:
    log.error("%s", message)
    logging.shutdown()
    os._exit(1)
