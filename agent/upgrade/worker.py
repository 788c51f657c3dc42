"""The upgrade worker process: turns a JPEG into candidate narrations and their embeddings, or into a detail.

It stores nothing, so it can be killed at any time.
"""

import logging
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from agent.errors import NarratorError
from agent.upgrade.candidates import generate_candidates
from agent.upgrade.detail import add_detail
from agent.upgrade.messages import (
    REQUEST_ADAPTER,
    CandidatesReply,
    DetailReply,
    DetailRequest,
    ErrorReply,
    InitRequest,
    ProgressReply,
    Reply,
)
from agent.utils.processes import lower_priority

_HEARTBEAT_INTERVAL_SECONDS = 1

type SendReply = Callable[[Reply], None]


def main() -> None:
    # A file run waits for the worker, so there it need not yield to other sessions.
    lower_priority(include_session="live" in sys.argv)
    send_reply = _redirect_stdio()
    request_lines: queue.Queue[str] = queue.Queue(2)
    threading.Thread(target=_read_requests, args=[request_lines], name="requests", daemon=True).start()
    try:
        _serve_requests(request_lines, send_reply)
    except NarratorError as error:
        send_reply(ErrorReply(message=str(error)))
    except Exception as error:  # Any exception from a model library becomes one warning.
        cause = f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:200]}"
        send_reply(ErrorReply(message=f"{cause}. Check the free memory and the [upgrade] settings."))
    os._exit(1)


def _serve_requests(request_lines: queue.Queue[str], send_reply: SendReply) -> None:
    # Imported after lower_priority, so that these libraries' threads inherit the priority.
    from agent.config.upgrade import UpgradeSettings
    from agent.llm.base import create_generator
    from agent.model.bundle import TEXT_GRAPH, Bundle
    from agent.model.provisioning import ensure_graphs
    from agent.model.text_encoder import TextEncoder

    init = InitRequest.model_validate_json(request_lines.get())
    bundle = Bundle.open(init.bundle_directory)
    generator = create_generator(UpgradeSettings(**init.settings), bundle, init.cache_dir)
    _forward_log_messages(send_reply)
    with _send_heartbeats(send_reply):
        generator.prepare_models()
    encoder = None
    while True:
        request = REQUEST_ADAPTER.validate_json(request_lines.get())
        if isinstance(request, DetailRequest):
            send_reply(DetailReply(text=add_detail(generator, request.jpeg, request.narration)))
            continue
        with _send_heartbeats(send_reply):
            bundle = ensure_graphs(bundle, TEXT_GRAPH, background=True)
        candidates = generate_candidates(generator, request.jpeg)
        low_memory = generator.unload_models()
        encoder = encoder or TextEncoder(bundle)
        embeddings = encoder.encode_narrations(candidates.texts).astype("<f2").tobytes() if candidates.texts else b""
        if low_memory:
            encoder = None
        send_reply(CandidatesReply(candidates=candidates, embeddings=embeddings))


def _redirect_stdio() -> SendReply:
    """Reserve stdout for replies and discard what libraries print. Return a thread-safe function to send a reply."""
    reply_stream = os.fdopen(os.dup(1), "w", encoding="utf-8")
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    lock = threading.Lock()

    def send_reply(reply: Reply) -> None:
        with lock:
            reply.send(reply_stream)

    return send_reply


def _read_requests(request_lines: queue.Queue[str]) -> None:
    """Run on a thread, so that the worker exits with its parent even during generation."""
    try:
        for line in sys.stdin:
            request_lines.put(line)
    finally:
        os._exit(0)


def _forward_log_messages(send_reply: SendReply) -> None:
    """Send the messages that announce downloads and builds to the parent's log."""

    class ForwardingHandler(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            message = record.getMessage()
            if record.name == "agent.utils.hub":
                message += " It is needed once, for upgrades (--no-upgrade disables them) and the detail query."
            send_reply(ProgressReply(message=message))

    for package_log in map(logging.getLogger, ("agent", "exporters")):
        package_log.addHandler(ForwardingHandler())
        package_log.setLevel(logging.INFO)


@contextmanager
def _send_heartbeats(send_reply: SendReply) -> Iterator[None]:
    """Keep restarting the request's timeout, which does not cover downloads and builds."""
    finished = threading.Event()

    def send_heartbeats() -> None:
        while not finished.wait(_HEARTBEAT_INTERVAL_SECONDS):
            send_reply(ProgressReply())

    thread = threading.Thread(target=send_heartbeats, name="heartbeat", daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


if __name__ == "__main__":
    main()
