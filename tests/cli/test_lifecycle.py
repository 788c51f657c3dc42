import asyncio
import signal

import pytest

from agent.cli.lifecycle import add_signal_handler


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
async def test_signal_is_handled_while_the_wakeup_socket_is_full():
    loop, received = asyncio.get_running_loop(), asyncio.Event()
    add_signal_handler(signal.SIGUSR1, received.set)
    try:
        for _ in range(2000):
            loop.call_soon_threadsafe(int)
        signal.raise_signal(signal.SIGUSR1)
        await asyncio.wait_for(received.wait(), 10)
    finally:
        loop.remove_signal_handler(signal.SIGUSR1)
    assert received.is_set()
