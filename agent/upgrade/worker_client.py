"""The parent's side of the upgrade worker process."""

import logging
import subprocess
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
from pydantic import SecretStr

from agent.config.settings import Settings
from agent.errors import SubprocessError
from agent.media.frames import Frame, encode_jpeg
from agent.model.bundle import Bundle
from agent.model.types import Prediction
from agent.upgrade.candidates import Candidates
from agent.upgrade.detail import MIN_DETAIL_CONFIDENCE
from agent.upgrade.messages import (
    REPLY_ADAPTER,
    CandidatesReply,
    CandidatesRequest,
    DetailReply,
    DetailRequest,
    ErrorReply,
    InitRequest,
    ProgressReply,
    Reply,
    Request,
)
from agent.utils.arrays import FloatArray
from agent.utils.processes import start_subprocess

log = logging.getLogger(__name__)

_CANCELLATION_POLL_SECONDS = 0.1


class RequestCancelledError(Exception):
    """The frame may no longer be used, because its camera was paused or its time was erased."""


def never_cancelled() -> bool:
    return False


class WorkerClient:
    """Starts the worker on demand, and kills it when it is idle, times out or fails.

    Requests from several threads run one at a time. Each blocks, and raises RequestCancelledError once its
    `is_cancelled` returns True, or SubprocessError if the worker fails. With `live`, the worker yields the CPU to other
    sessions.
    """

    def __init__(self, settings: Settings, bundle: Bundle, *, live: bool = False) -> None:
        self._settings = settings.upgrade
        self._cache_dir = settings.cache_dir
        self._bundle = bundle
        self._live = live
        self._request_lock = threading.Lock()
        self._is_cancelled: Callable[[], bool] = never_cancelled
        self._process: subprocess.Popen[str] | None = None
        self._timer: threading.Timer | None = None
        self._timed_out = False
        self.is_closed = False

    def request_candidates(self, jpeg: bytes, is_cancelled: Callable[[], bool]) -> tuple[Candidates, FloatArray]:
        """Return the candidates and their embeddings, of shape (texts, visual_dim + sentence_dim)."""
        reply = self._send_request(CandidatesRequest(jpeg=jpeg), is_cancelled)
        assert isinstance(reply, CandidatesReply)
        dim = self._bundle.manifest.visual_dim + self._bundle.manifest.sentence_dim
        return reply.candidates, np.frombuffer(reply.embeddings, "<f2").reshape(-1, dim).astype(np.float32)

    def request_detail(
        self, prediction: Prediction, frame: Frame, is_cancelled: Callable[[], bool] = never_cancelled
    ) -> Prediction:
        """Return `prediction`, with its text followed by any detail that `frame` shows."""
        if not prediction.text or prediction.confidence < MIN_DETAIL_CONFIDENCE:
            return prediction
        reply = self._send_request(DetailRequest(jpeg=encode_jpeg(frame), narration=prediction.text), is_cancelled)
        assert isinstance(reply, DetailReply)
        return replace(prediction, text=reply.text)

    def stop_unless_needed(self) -> None:
        """Kill the worker from any thread if its request is cancelled, or if it is idle and so holds an old frame."""
        if self._request_lock.acquire(blocking=False):
            try:
                if self._process:
                    self._schedule_kill(0)
            finally:
                self._request_lock.release()
        elif (process := self._process) and self._is_cancelled():
            process.kill()

    def close(self) -> None:
        """Kill the worker from any thread. Pending and later requests fail."""
        self.is_closed = True
        if process := self._process:
            process.kill()
            process.wait()

    @contextmanager
    def _hold_request_lock(self, is_cancelled: Callable[[], bool]) -> Iterator[None]:
        """A cancelled request must not keep its frame for the minutes that another's download can take."""
        while not is_cancelled():
            if self._request_lock.acquire(timeout=_CANCELLATION_POLL_SECONDS):
                try:
                    yield
                finally:
                    self._request_lock.release()
                return
        raise RequestCancelledError

    def _send_request(self, request: Request, is_cancelled: Callable[[], bool]) -> Reply:
        with self._hold_request_lock(is_cancelled):
            self._cancel_timer()
            if self._process and (self._timed_out or self._process.poll() is not None):
                self._reap_process()
            self._is_cancelled = is_cancelled
            try:
                reply = self._exchange_messages(request, is_cancelled)
            except BaseException:
                self._reap_process()
                raise
            finally:
                self._is_cancelled = never_cancelled
            self._schedule_kill(self._settings.idle_seconds)
            return reply

    def _exchange_messages(self, request: Request, is_cancelled: Callable[[], bool]) -> Reply:
        messages = [request] if self._process else [self._start_process(), request]
        process = self._process
        assert process and process.stdin and process.stdout
        timeout_seconds = self._settings.timeout_seconds
        self._schedule_kill(0 if self.is_closed else timeout_seconds)
        if is_cancelled():  # Checked after the start, because an earlier interrupt may have found no process.
            raise RequestCancelledError
        with suppress(BrokenPipeError):
            for message in messages:
                message.send(process.stdin)
        while (line := process.stdout.readline()).endswith("\n") and not is_cancelled():
            reply = REPLY_ADAPTER.validate_json(line)
            if isinstance(reply, ErrorReply):
                raise SubprocessError(reply.message)
            if not isinstance(reply, ProgressReply):
                return reply
            if reply.message:
                log.info("%s", reply.message)
            self._schedule_kill(timeout_seconds)
        if is_cancelled():
            raise RequestCancelledError
        if self._timed_out:
            raise SubprocessError(
                f"The worker timed out after {timeout_seconds:g} s. On a slow device, raise upgrade.timeout_seconds."
            )
        raise SubprocessError(f"The worker exited with status {process.wait()}. Check the free memory.")

    def _start_process(self) -> InitRequest:
        """Start the worker and return the first message to send to it."""
        try:
            self._process = start_subprocess("agent.upgrade.worker", "live" if self._live else "file")
        except OSError as error:
            raise SubprocessError(f"The worker cannot start: {error.strerror}. Check the free memory.") from None
        self._timed_out = False
        settings = {
            name: value.get_secret_value() if isinstance(value, SecretStr) else value for name, value in self._settings
        }
        return InitRequest(bundle_directory=self._bundle.directory, cache_dir=self._cache_dir, settings=settings)

    def _schedule_kill(self, delay_seconds: float) -> None:
        def kill_process(process: subprocess.Popen[str]) -> None:
            self._timed_out = True
            process.kill()
            process.wait()

        self._cancel_timer()
        self._timer = timer = threading.Timer(delay_seconds, kill_process, [self._process])
        timer.daemon = True
        timer.start()

    def _cancel_timer(self) -> None:
        if timer := self._timer:
            timer.cancel()
            timer.join()

    def _reap_process(self) -> None:
        self._cancel_timer()
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()
