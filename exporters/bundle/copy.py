"""Copying a bundle with all its on-demand graphs. This module does not import torch."""

import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agent.model.bundle import RERANKER_DIRECTORY, VOCABULARY_FILE, Bundle, Manifest
from agent.model.embedding_cache import EmbeddingMatrix, embed_texts, write_bundle_embeddings
from agent.model.provisioning import ON_DEMAND_GRAPHS, ensure_graphs
from agent.vocabulary.entries import Entry, get_unique_texts
from agent.vocabulary.files import format_json
from exporters.bundle.staging import require_empty_directory, staging_directory, write_manifest


@contextmanager
def stage_bundle_copy(
    source: Bundle, output_directory: Path, excluded_prefixes: Collection[str] = (), **manifest_changes: Any
) -> Iterator[tuple[Path, Manifest]]:
    """Yield the staging directory and the manifest of a verified copy of `source`, for the caller to modify.

    The copy has every on-demand graph, and no file whose name starts with one of `excluded_prefixes`.
    """
    require_empty_directory(output_directory)
    complete = ensure_graphs(source, *ON_DEMAND_GRAPHS).manifest
    files = {name: record for name, record in complete.files.items() if not name.startswith(tuple(excluded_prefixes))}
    Bundle(source.directory, complete.model_copy(update={"files": files})).verify()
    manifest = complete.model_copy(update=manifest_changes, deep=True)
    with staging_directory(output_directory) as staging:
        shutil.copymode(source.directory, staging)  # A fine-tuned bundle has mode 700.
        for name in files:
            shutil.copyfile(source.directory / name, staging / name)
        yield staging, manifest
        write_manifest(staging, manifest)


def write_bundle_vocabulary(
    directory: Path, entries: Sequence[Entry], embeddings: EmbeddingMatrix, *, own_vocabulary: bool
) -> None:
    """Write the embeddings of `entries` and, with `own_vocabulary`, the entries themselves."""
    write_bundle_embeddings(directory, get_unique_texts(entries), embeddings)
    if own_vocabulary:
        (directory / VOCABULARY_FILE).write_text(format_json(entries), encoding="utf-8")


def copy_bundle(
    source: Bundle,
    output_directory: Path,
    entries: Sequence[Entry],
    embeddings: EmbeddingMatrix,
    *,
    own_vocabulary: bool,
) -> None:
    """Copy `source`, with `entries` as its vocabulary."""
    with stage_bundle_copy(source, output_directory, own_vocabulary=own_vocabulary) as (staging, _):
        write_bundle_vocabulary(staging, entries, embeddings, own_vocabulary=own_vocabulary)


def copy_reranker(reranker: Bundle, bundle_directory: Path, entries: Sequence[Entry], cache_dir: Path) -> None:
    """Nest a copy of `reranker`, with its embeddings of `entries`, in the bundle at `bundle_directory`."""
    embeddings = embed_texts(get_unique_texts(entries), reranker, cache_dir)
    copy_bundle(reranker, bundle_directory / RERANKER_DIRECTORY, entries, embeddings, own_vocabulary=False)
