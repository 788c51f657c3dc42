"""`narrator export`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from agent.cli.options import BackboneOption, BundleOption, ConfigOption, RerankerOption, VocabularyOption
from agent.config.loader import load_settings
from agent.config.model import Preset
from agent.errors import NarratorError
from agent.utils.system import require_torch


def export(
    out: Annotated[Path | None, Option(metavar="DIR", help="Copy the bundle here, to take to another device.")] = None,
    preset: Annotated[Preset | None, Option(help="SigLIP 2 base with GPT-2, or the paper's larger models.")] = None,
    backbone: BackboneOption = None,
    upgrade_models: Annotated[
        bool, Option("--upgrade-models", help="Include the model that learns new scenes without torch, 550 MB.")
    ] = False,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    reranker: RerankerOption = None,
) -> None:
    """Build the complete model bundle ahead of its first use, and print its directory."""
    from agent.llm.base import create_generator
    from agent.llm.provisioning import load_or_build_generator
    from agent.model.bundle import RERANKER_DIRECTORY
    from agent.model.embedding_cache import embed_texts
    from agent.model.provisioning import (
        ON_DEMAND_GRAPHS,
        ensure_graphs,
        has_reranker,
        load_or_build_bundle,
        load_or_build_reranker_bundle,
    )
    from agent.model.vocabulary_entries import load_base_entries
    from agent.vocabulary.entries import get_unique_texts
    from exporters.bundle.copy import copy_bundle, copy_reranker
    from exporters.bundle.staging import require_empty_directory
    from exporters.upgrade_models.copy import add_generator

    model = {"preset": preset, "bundle": bundle, "reranker": reranker}
    settings = load_settings(config, vocabulary=vocabulary, model=model, train={"backbone": backbone})
    if out:
        require_empty_directory(out)
    elif backbone:
        raise NarratorError("--backbone creates a new bundle. Name its directory with --out.")
    entries = load_base_entries(settings)
    source = ensure_graphs(load_or_build_bundle(settings), *ON_DEMAND_GRAPHS)
    embeddings = embed_texts(get_unique_texts(entries), source, settings.cache_dir)
    reranker_bundle = None
    # The device that will use the bundle is unknown, so `auto` keeps the reranker of a given bundle.
    if settings.model.reranker == "large" or (
        settings.model.reranker == "auto" and settings.model.bundle and has_reranker(settings)
    ):
        reranker_bundle = ensure_graphs(load_or_build_reranker_bundle(settings), *ON_DEMAND_GRAPHS)
        embed_texts(get_unique_texts(entries), reranker_bundle, settings.cache_dir)
    generator = None
    if upgrade_models and settings.upgrade.names_local_model:
        create_generator(settings.upgrade, source, settings.cache_dir).prepare_models()
    elif upgrade_models:
        generator = load_or_build_generator(source, settings.cache_dir)
    if out and backbone:
        require_torch("Another backbone")
        from exporters.head.backbones import export_with_backbone

        export_with_backbone(source, out, entries, embeddings, settings)
    elif out:
        own_vocabulary = bool(settings.vocabulary) or source.manifest.own_vocabulary
        copy_bundle(source, out, entries, embeddings, own_vocabulary=own_vocabulary)
    destination = out or settings.model.bundle
    if reranker_bundle and destination and not (destination / RERANKER_DIRECTORY).exists():
        copy_reranker(reranker_bundle, destination, entries, settings.cache_dir)
    if generator:
        add_generator(generator, out or source.directory)
    print(out or source.directory)
