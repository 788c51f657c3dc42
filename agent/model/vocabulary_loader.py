"""Embedding the active vocabulary as a VocabularyMatrix."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from agent.model.bundle import Bundle
from agent.model.embedding_cache import embed_texts
from agent.model.sessions import Provider
from agent.model.vocabulary_entries import apply_changes
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray
from agent.vocabulary.entries import Entry
from agent.vocabulary.store import VocabularyStore


@dataclass(frozen=True, slots=True)
class VocabularyLoader:
    base_entries: Sequence[Entry]
    store: VocabularyStore
    bundle: Bundle
    cache_dir: Path
    providers: Sequence[Provider] = ()
    """Those of the GPU that searches the matrix, if any."""

    def load(self) -> VocabularyMatrix:
        """Return the base vocabulary with the store's current changes. Blocks while new narrations are embedded."""
        changes = self.store.read_changes()
        entries = apply_changes(self.base_entries, changes)
        examples = self.store.read_examples(self.bundle.manifest.siglip)
        return build_vocabulary_matrix(entries, self.bundle, self.cache_dir, examples, self.providers, changes.removed)


def build_vocabulary_matrix(
    entries: Sequence[Entry],
    bundle: Bundle,
    cache_dir: Path,
    examples: Mapping[str, FloatArray] | None = None,
    providers: Sequence[Provider] = (),
    removed_texts: Collection[str] = (),
) -> VocabularyMatrix:
    """Embed `entries` with the bundle's text encoders."""
    embed = partial(embed_texts, bundle=bundle, cache_dir=cache_dir)
    return VocabularyMatrix(
        entries, embed, bundle.manifest.visual_dim, examples, bundle.manifest.calibration, providers, removed_texts
    )
