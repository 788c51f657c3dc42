"""Erasure of a time range, or of one span, from every local store."""

from collections.abc import Sequence
from typing import NamedTuple

from agent.config.settings import Settings
from agent.erasure_record import EVERYTHING, ErasureRecord
from agent.errors import NarratorError, NotFoundError
from agent.journal.editing import find_span
from agent.journal.erasure import JournalEraser, SpanEraser
from agent.journal.reserve import use_reserve
from agent.journal.schema import get_camera_names, get_journal_path, open_journal, require_journal
from agent.model.embedding_cache import erase_cached_embeddings
from agent.runtime.pause_store import CAMERA_LOCK_PREFIX
from agent.vocabulary.store import ErasureCounts, VocabularyStore


class ErasureSummary(NamedTuple):
    events: int
    learned_narrations: int
    taught_examples: int
    failures: list[str]
    """One error message for each store that was not fully erased, with the remaining data and the cause."""


def erase_history(settings: Settings, record: ErasureRecord) -> ErasureSummary:
    """Erase the record's range from the journal, the vocabulary store and the embedding cache.

    A failure in one store does not stop the others. NarratorError is raised only before anything is erased.
    """
    state_dir = settings.state_dir
    store = VocabularyStore(state_dir)
    if not store.path.exists():  # `narrator describe` creates a vocabulary store without a journal.
        require_journal(state_dir)
    if record.camera is not None:
        _validate_camera(settings, store, record.camera)
    return _erase_stores(settings, JournalEraser(state_dir, record), [record])


def erase_span(settings: Settings, span_id: str) -> ErasureSummary:
    """Erase one narration, with what was learned or taught during it, or one activity. Raises NotFoundError."""
    with open_journal(settings.state_dir) as db:
        segment = find_span(db, span_id)
    eraser = SpanEraser(settings.state_dir, segment)
    if segment.activity:
        return _erase_stores(settings, eraser, [])
    return _erase_stores(settings, eraser, [eraser.record], segment.correction_key)


def _erase_stores(
    settings: Settings, eraser: JournalEraser, records: Sequence[ErasureRecord], correction_key: str | None = None
) -> ErasureSummary:
    """`records` are the ranges to erase from the vocabulary store, which knows only the time of narration."""
    failures: list[str] = []
    with use_reserve(settings.state_dir):
        try:
            if get_journal_path(settings.state_dir).exists():
                eraser.erase_events()  # First, because it frees disk space for the other stores.
        except NarratorError as error:
            failures.append(str(error))
        counts = _erase_vocabulary(settings, [*records, *eraser.narration_ranges], correction_key, failures)
    return ErasureSummary(eraser.event_count, *counts, failures)


def _erase_vocabulary(
    settings: Settings, records: Sequence[ErasureRecord], correction_key: str | None, failures: list[str]
) -> ErasureCounts:
    store = VocabularyStore(settings.state_dir)
    try:
        previous_texts = store.read_changes().texts
        counts = ErasureCounts(*map(sum, zip((0, 0), *map(store.erase, records), strict=True)))
        if correction_key:
            store.delete_correction(correction_key)
        remaining_texts = store.read_changes().texts
    except NarratorError as error:
        failures.append(f"Learned narrations and taught examples of the range may remain. {error}")
        return ErasureCounts(0, 0)
    try:
        if EVERYTHING in records:  # Includes the embeddings of narrations evicted or removed earlier.
            erase_cached_embeddings(remaining_texts, settings.cache_dir, invert=True)
        elif erased_texts := previous_texts - remaining_texts:
            erase_cached_embeddings(erased_texts, settings.cache_dir)
    except NarratorError as error:
        failures.append(f"Embeddings of the erased narrations remain. {error}")
    return counts


def _validate_camera(settings: Settings, store: VocabularyStore, camera: str) -> None:
    known_names = store.get_camera_names()
    if get_journal_path(settings.state_dir).exists():
        with open_journal(settings.state_dir) as db:
            known_names |= get_camera_names(db)
    # A camera that has run has a lock file. Its data may be only in an agent's queue, or at a broker.
    has_run = (settings.state_dir / "locks" / f"{CAMERA_LOCK_PREFIX}{camera}").exists()
    if known_names and camera not in known_names and not has_run:
        names = ", ".join(sorted(known_names)[:20])
        raise NotFoundError(f"Nothing is stored from a camera named {camera!r}. Give --camera one of: {names}.")
