"""`narrator search` and `narrator ask`."""

import logging
from datetime import UTC, datetime
from typing import Annotated

from typer import Argument, Option

from agent.cli.options import (
    BundleOption,
    CameraOption,
    ConfigOption,
    SinceOption,
    StateDirOption,
    UntilOption,
    print_result,
)
from agent.utils.redaction import sanitize_text

log = logging.getLogger(__name__)


def search(
    text: Annotated[list[str], Argument(metavar="TEXT", help='The query: "where did I use the drill".')],
    since: SinceOption = None,
    until: UntilOption = None,
    camera: CameraOption = None,
    limit: Annotated[int, Option("--limit", "-n", min=1, max=1000, help="Maximum number of results.")] = 10,
    offset: Annotated[int, Option("--offset", min=0, help="Number of results to skip, for the next page.")] = 0,
    config: ConfigOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Search the journal by its narrations and by what the camera saw."""
    from agent.config.loader import load_settings
    from agent.journal.reader import JournalFilter
    from agent.search.searcher import JournalSearcher, parse_search

    query, filters = " ".join(text), JournalFilter.parse(since, until, camera, datetime.now(UTC))
    parse_search(query, filters)  # Report a bad query before the model loads.
    searcher = JournalSearcher.open(load_settings(config, state_dir=state_dir, model={"bundle": bundle}))
    moments = searcher.search(query, filters, limit + 1, offset)
    for moment in moments[:limit]:
        print_result(moment.to_dict(), moment.format_line())
    if len(moments) > limit:
        log.info("There are more results. See them with --offset %d.", offset + limit)
    elif not moments:
        log.info("There are no more results." if offset else "Nothing in the journal matches that.")


def ask(
    text: Annotated[list[str], Argument(metavar="TEXT", help='The question: "what was I mostly doing?".')],
    since: SinceOption = None,
    until: UntilOption = None,
    camera: CameraOption = None,
    config: ConfigOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Answer a question from the journal, with its confidence and the times that the answer relies on."""
    from agent.config.loader import load_settings
    from agent.journal.reader import JournalFilter
    from agent.search.answering import answer_question
    from agent.search.query_parser import apply_time_filter
    from agent.search.searcher import JournalSearcher

    question, filters = " ".join(text), JournalFilter.parse(since, until, camera, datetime.now(UTC))
    apply_time_filter(question, filters, datetime.now(UTC))  # Report a bad question before the model loads.
    settings = load_settings(config, state_dir=state_dir, model={"bundle": bundle})
    response = answer_question(question, filters, settings, JournalSearcher.open(settings))
    confidence = f" (Confidence {response.confidence:.0%})" if response.confidence else ""
    lines = [sanitize_text(response.answer) + confidence, *(segment.format_line() for segment in response.moments)]
    print_result(response.to_dict(), "\n  ".join(lines))
