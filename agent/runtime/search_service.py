"""Journal search for the web API of a running agent."""

import asyncio
from datetime import tzinfo
from typing import TYPE_CHECKING

from agent.config.settings import Settings
from agent.journal.reader import JournalFilter
from agent.model.bundle import Bundle
from agent.search.moments import Moment
from agent.utils.concurrency import DaemonThreadExecutor, RequestLimiter
from agent.utils.system import release_heap_memory

if TYPE_CHECKING:
    from agent.search.searcher import JournalSearcher

MAX_PENDING_SEARCHES = 4
IDLE_TIMEOUT_SECONDS = 600


class SearchService:
    """Searches run one at a time, on their own thread and connection, so they block neither inference nor writes.

    The text models stay loaded until no search has run for IDLE_TIMEOUT_SECONDS.
    """

    def __init__(self, settings: Settings, bundle: Bundle, thread: DaemonThreadExecutor) -> None:
        self._settings = settings
        self._bundle = bundle
        self._thread = thread
        self._limiter = RequestLimiter(MAX_PENDING_SEARCHES, "searches")
        self._searcher: JournalSearcher | None = None
        self._unload_timer: asyncio.TimerHandle | None = None

    async def search(
        self, text: str, filters: JournalFilter, limit: int, offset: int = 0, zone: tzinfo | None = None
    ) -> list[Moment]:
        with self._limiter:
            if self._unload_timer:
                self._unload_timer.cancel()
            self._unload_timer = asyncio.get_running_loop().call_later(IDLE_TIMEOUT_SECONDS, self._unload_searcher)
            return await self._thread.submit(lambda: self._load_searcher().search(text, filters, limit, offset, zone))

    def _load_searcher(self) -> JournalSearcher:
        from agent.search.searcher import JournalSearcher

        # The bundle is opened again because it may have gained the text graph.
        self._searcher = searcher = self._searcher or JournalSearcher(
            self._settings, Bundle.open(self._bundle.directory)
        )
        return searcher

    def _unload_searcher(self) -> None:
        def unload() -> None:
            self._searcher = None
            release_heap_memory()

        self._thread.submit(unload)
