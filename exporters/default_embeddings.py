"""Regenerates the packaged embeddings of the default vocabulary: `python -m exporters.default_embeddings`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from agent.config.loader import load_settings
from agent.config.settings import Settings
from agent.model.bundle import TEXT_GRAPH
from agent.model.direction import STATE_DESCRIPTIONS
from agent.model.embedding_cache import embed_texts
from agent.model.packaged_embeddings import DATA_DIRECTORY, PackagedEmbeddings, get_packaged_path
from agent.model.provisioning import ensure_graphs, load_or_build_bundle, load_or_build_reranker_bundle
from agent.model.scene_scores import NO_ACTIVITY_CAPTIONS
from agent.model.text_encoder import TextEncoder
from agent.utils.logs import configure_logging
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.entries import get_unique_texts


def get_default_texts() -> list[str]:
    """Return every narration and scene name of the default vocabulary, and the state descriptions."""
    entries = load_default_entries()
    return list(dict.fromkeys([*get_unique_texts(entries), *(entry.scene for entry in entries), *STATE_DESCRIPTIONS]))


def write_base_embeddings(settings: Settings) -> Path:
    """Write the file for the configured bundle's encoders, and return its path."""
    bundle = ensure_graphs(load_or_build_bundle(settings), TEXT_GRAPH)
    encoder = TextEncoder(bundle)
    # Delete the old file and unlist the bundle's copy of it, so that no embedding is quantized twice.
    get_packaged_path(bundle.manifest).unlink(missing_ok=True)
    bundle = replace(bundle, manifest=bundle.manifest.model_copy(update={"files": {}}))
    texts = get_default_texts()
    embeddings = embed_texts(texts, bundle, settings.cache_dir, encoder).astype(np.float32)
    packaged = PackagedEmbeddings.quantize(texts, embeddings, encoder.encode_captions(NO_ACTIVITY_CAPTIONS))
    return packaged.save(bundle.manifest)


def write_reranker_embeddings(settings: Settings) -> Path:
    """Write the reranker's file, and return its path. Its old rows are reused, since all take 35 core-minutes."""
    bundle = load_or_build_reranker_bundle(settings)
    texts = get_unique_texts(load_default_entries())
    embeddings = embed_texts(texts, bundle, settings.cache_dir).astype(np.float32)
    return PackagedEmbeddings.quantize(texts, embeddings, no_activity=embeddings[:0]).save(bundle.manifest)


def main() -> None:
    configure_logging()
    settings = load_settings()
    paths = [write_base_embeddings(settings), write_reranker_embeddings(settings)]
    for stale_path in set(DATA_DIRECTORY.glob("*.npz")).difference(paths):
        stale_path.unlink()
    print(*paths, sep="\n")


if __name__ == "__main__":
    main()
