"""Listing and removing narrations across the base vocabulary and the store."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from agent.errors import InvalidStateError, NotFoundError
from agent.vocabulary.activities import load_builtin_activities
from agent.vocabulary.entries import Entry
from agent.vocabulary.hierarchy import NarrationHierarchy
from agent.vocabulary.store import VocabularyChanges, VocabularyStore


def list_entries(base_entries: Iterable[Entry], changes: VocabularyChanges) -> list[tuple[Entry, str]]:
    """Return each entry in use with its origin: "base", "user", "learned" or "taught"."""
    taught_texts = set(changes.examples.values())
    rows = [(entry, "base") for entry in base_entries if entry.text not in changes.removed]
    return rows + [
        (entry, "taught" if entry.text in taught_texts else origin) for entry, origin in changes.added.items()
    ]


def remove_narrations(store: VocabularyStore, base_entries: Sequence[Entry], texts: Sequence[str]) -> None:
    """Remove `texts`, after checking that each can be published and that some narration remains."""
    changes = store.read_changes()
    base_texts = {entry.text for entry in base_entries}
    known_texts = base_texts | changes.texts
    removable_texts = known_texts | _list_generalizations([*base_entries, *changes.added])
    for text in texts:
        if text not in removable_texts:
            matches = get_close_matches(text, removable_texts, 1)
            hint = f"Did you mean {matches[0]!r}?" if matches else "See `vocab list`."
            raise NotFoundError(f"{text!r} is not in the vocabulary. {hint}")
    if known_texts <= changes.removed.union(texts):
        raise InvalidStateError("That would remove every narration. Add another first.")
    store.remove_entries(texts, base_texts)


def _list_generalizations(entries: Sequence[Entry]) -> set[str]:
    """Return a set that includes every statement that the vocabulary publishes without listing it."""
    hierarchy = NarrationHierarchy({entry.text for entry in entries})
    if hierarchy.is_closed:
        return set()
    statements = {text for entry in entries for text in hierarchy.list_statements(entry.text, entry.scene)}
    return statements | {activity.narration for activity in load_builtin_activities().values()}
