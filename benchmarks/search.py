"""Time search and `ask` on a generated month of two cameras: `python -m benchmarks.search`."""

import asyncio
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path

import typer

from agent.config.loader import load_settings
from agent.config.settings import Settings
from agent.journal.reader import JournalFilter
from agent.journal.schema import get_journal_path
from agent.model.provisioning import load_or_build_bundle
from agent.runtime.search_service import SearchService
from agent.search.answering import answer_question
from agent.search.searcher import JournalSearcher
from agent.utils.concurrency import DaemonThreadExecutor
from benchmarks.harness import NARRATOR, report_result, run_timed, temporary_state_directory
from benchmarks.journal import CAMERAS, build_month, measure_call


def measure_search(settings: Settings) -> None:
    """Search through the service behind the page, then ask, then run the command."""
    searcher, now = JournalSearcher.open(settings), datetime.now(UTC)
    day = JournalFilter(now - timedelta(days=15), now - timedelta(days=14), CAMERAS[0])
    with DaemonThreadExecutor("search") as thread, asyncio.Runner() as runner:
        service = SearchService(settings, searcher.bundle, thread)

        def run_search(text: str, filters: JournalFilter) -> None:
            runner.run(service.search(text, filters, 20))

        for name, text, filters in [
            ("the first search", "where did I use the drill", JournalFilter()),
            ("a rare action", "where did I use the drill", JournalFilter()),
            ("a common action", "washing", JournalFilter()),
            ("one day of one camera", "washing", day),
            ("no match", "the capital of Peru", JournalFilter()),
        ]:
            measure_call(name, partial(run_search, text, filters))
    for question in ("Did I feed the dog?", "How long did I wash dishes?", "What was I mostly doing?"):
        measure_call(question, partial(answer_question, question, JournalFilter(), settings, searcher))
    usage = run_timed(*NARRATOR, "search", "the drill", "--state-dir", settings.state_dir)
    report_result("narrator search", seconds=usage.seconds, cpu_seconds=usage.cpu_seconds, peak_mb=usage.peak_mb)


def main(state_dir: Path | None = None) -> None:
    """With --state-dir, keep the journal there, or use the one that an earlier run kept."""
    with temporary_state_directory() as directory:
        settings = load_settings(state_dir=state_dir or directory / "state")
        if not get_journal_path(settings.state_dir).exists():
            build_month(settings.state_dir, model="@".join(load_or_build_bundle(settings).manifest.siglip))
        measure_search(settings)


if __name__ == "__main__":
    typer.run(main)
