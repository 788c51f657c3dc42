"""Keeps a running model's vocabulary consistent with the store, whichever process changes it."""

import asyncio
import logging
import math
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from agent.errors import NarratorError
from agent.runtime.clock import get_uptime, to_unix_time
from agent.utils.concurrency import DaemonThreadExecutor, run_background_tasks
from agent.utils.system import release_heap_memory
from agent.vocabulary.entries import Entry
from agent.vocabulary.store import VocabularyChanges, VocabularyStore

if TYPE_CHECKING:
    from agent.model.narrator import Narrator
    from agent.model.vocabulary_matrix import VocabularyMatrix

log = logging.getLogger(__name__)

POLL_INTERVAL_SECONDS = 1
RELOAD_RETRY_SECONDS = 30
USAGE_SAVE_INTERVAL_SECONDS = 300
FINAL_SAVE_TIMEOUT_SECONDS = 0.5


class VocabularyManager:
    def __init__(self, state_dir: Path, cameras: Sequence[str]) -> None:
        """Create it before the model loads, so that a change during the load is detected."""
        self._store = VocabularyStore(state_dir)
        self._thread = DaemonThreadExecutor("vocabulary")
        self._narrator: Narrator | None = None
        self._reload_callbacks: list[Callable[[], None]] = []
        self._file_signature = self._read_file_signature()
        self._set_changes(self._store.read_changes())
        self._usage_times: dict[tuple[str, str], float] = {}
        """The uptime of the latest prediction, by text and camera."""
        self._cameras = cameras
        self._row_marker = self._store.get_row_marker()
        self._start_time = get_uptime()
        self._pending_time_shifts: deque[tuple[float, float, float]] = deque()
        self._reload_retry_time = math.inf
        self._is_failing = False

    @asynccontextmanager
    async def track_store(self, narrator: Narrator) -> AsyncIterator[None]:
        """Within the block, swap the vocabulary of `narrator` whenever the store changes."""
        self._narrator = narrator
        with self._thread:
            try:
                async with run_background_tasks(self._poll_store(), self._save_usage_periodically()):
                    yield
            finally:
                saves = map(asyncio.create_task, [self._run_or_warn(self._shift_times), self.save_usage()])
                await asyncio.wait(saves, timeout=FINAL_SAVE_TIMEOUT_SECONDS)

    @property
    def matrix(self) -> VocabularyMatrix:
        """The vocabulary in use, within `track_store`."""
        assert self._narrator
        return self._narrator.vocabulary

    def on_reload(self, callback: Callable[[], None]) -> None:
        """Register a blocking callback, which runs on the manager's thread after each reload."""
        self._reload_callbacks.append(callback)

    def get_example_counts(self) -> dict[str, int]:
        return Counter(self._changes.examples.values())

    def get_learned_entries(self) -> Sequence[Entry]:
        """Return the narrations that upgrades have added and that are still in use, oldest first."""
        return self._learned_entries

    def find_scenes(self, text: str) -> list[str]:
        """Return the scenes in which the vocabulary lists `text`, within `track_store`."""
        assert self._narrator
        entries = (*self._narrator.vocabulary_loader.base_entries, *self._changes.added)
        return [entry.scene for entry in entries if entry.text == text and entry.scene]

    def is_learned(self, text: str) -> bool:
        return text in self._learned_texts

    async def reload(self) -> None:
        """Make the next clip use the store's current content, or raise NarratorError. Inference continues."""
        await self._thread.submit(self._reload)

    async def reload_or_warn(self) -> None:
        await self._run_or_warn(self._reload)

    def handle_clock_step(self, step_seconds: float) -> None:
        """Schedule the redating of what this run stored before the step."""
        since, until = to_unix_time(self._start_time) - step_seconds, time.time() - step_seconds
        self._pending_time_shifts.append((step_seconds, since, until))

    def record_usage(self, text: str, camera: str) -> None:
        """Record the time of a prediction, since learned narrations are evicted least recently used first."""
        if self.is_learned(text):
            self._usage_times[text, camera] = get_uptime()

    async def save_usage(self) -> None:
        """Save the recorded usage times. The store skips those in an erased range."""
        rows = [(text, camera, to_unix_time(used_at)) for (text, camera), used_at in self._usage_times.items()]
        self._usage_times.clear()
        if rows:
            await self._run_or_warn(lambda: self._store.record_usage(rows))

    async def _poll_store(self) -> None:
        while True:
            await asyncio.sleep(POLL_INTERVAL_SECONDS)
            if self._pending_time_shifts:
                await self._run_or_warn(self._shift_times)
            if self._read_file_signature() != self._file_signature or time.monotonic() > self._reload_retry_time:
                await self.reload_or_warn()

    async def _save_usage_periodically(self) -> None:
        while True:
            await asyncio.sleep(USAGE_SAVE_INTERVAL_SECONDS)
            await self.save_usage()

    async def _run_or_warn(self, function: Callable[[], None]) -> None:
        try:
            await self._thread.submit(function)
        except NarratorError as error:
            level = logging.DEBUG if self._is_failing else logging.WARNING
            log.log(level, "The vocabulary is unchanged. %s", error)
            self._is_failing = True
        else:
            self._is_failing = False

    def _reload(self) -> None:
        assert self._narrator
        self._reload_retry_time = time.monotonic() + RELOAD_RETRY_SECONDS
        self._file_signature = self._read_file_signature()
        while (changes := self._store.read_changes()) != self._changes:  # The store may change during a load.
            # The swap is atomic: one assignment of an immutable object, which each clip reads once.
            self._narrator.vocabulary = self._narrator.vocabulary_loader.load()
            self._set_changes(changes)
            release_heap_memory()
        for callback in self._reload_callbacks:
            callback()
        self._reload_retry_time = math.inf

    def _shift_times(self) -> None:
        while self._pending_time_shifts:
            step_seconds, since, until = self._pending_time_shifts[0]
            self._store.shift_times(step_seconds, self._cameras, since, until, self._row_marker)
            self._pending_time_shifts.popleft()

    def _set_changes(self, changes: VocabularyChanges) -> None:
        self._changes = changes
        self._learned_entries = [entry for entry, origin in changes.added.items() if origin == "learned"]
        self._learned_texts = {entry.text for entry in self._learned_entries}

    def _read_file_signature(self) -> tuple[int, int, int] | None:
        try:
            status = self._store.path.stat()
        except OSError:
            return None
        return status.st_ino, status.st_mtime_ns, status.st_size
