import pytest

from agent.config.loader import load_settings
from agent.events import ActivityStartEvent, StartEvent, format_timestamp
from agent.journal.writer import JournalWriter
from agent.model.provisioning import load_or_build_bundle
from agent.search.searcher import JournalSearcher
from tests.support.journal_data import NARRATIONS, get_time, write_narrations


@pytest.fixture
def searcher(state_dir):
    write_narrations(state_dir, NARRATIONS)
    return JournalSearcher(load_settings(), load_or_build_bundle(load_settings()))


@pytest.fixture
def write_span(state_dir, searcher):
    """Return a function that journals one narration or activity of the camera "kitchen"."""

    def write(start, end, embedding=None, confidence=0.7, **fields):
        writer = JournalWriter(state_dir, load_settings().journal, broker=None)
        writer.embedding_model = "@".join(searcher.bundle.manifest.siglip)
        event_class, fields = (
            (ActivityStartEvent, fields) if "activity" in fields else (StartEvent, {"scene": ""} | fields)
        )
        start_time, end_time = (format_timestamp(get_time(second)) for second in (start, end))
        event = event_class(camera="kitchen", time=start_time, confidence=confidence, start=start, **fields)
        writer.write([event, writer.create_pending(event.to_end_event(end, end_time), embedding)])
        writer.close()

    return write
