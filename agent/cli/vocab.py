"""`narrator vocab`: making vocabulary files, and managing the one in use."""

import logging
from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from agent.cli.options import BundleOption, ConfigOption, StateDirOption, VocabularyOption, print_result
from agent.config.loader import load_settings
from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.vocabulary.editing import list_entries, remove_narrations
from agent.vocabulary.entries import Entry, get_pair_parts, get_unique_texts, merge_entries
from agent.vocabulary.files import (
    format_json,
    parse_narration,
    read_vocabularies,
    require_new_output,
    split_train_eval,
    validate_text,
    write_vocabulary,
)
from agent.vocabulary.store import VocabularyStore

log = logging.getLogger(__name__)

vocab = Typer(no_args_is_help=True, help="Make a vocabulary file, or manage the narrations in use.")

OutOption = Annotated[
    Path | None, Option("--out", "-o", metavar="FILE", help=".json, .csv or .txt. Else JSON is printed.")
]
OverwriteOption = Annotated[bool, Option("--overwrite", help="Replace a file that exists.")]


class Origin(StrEnum):
    base = "base"
    user = "user"
    learned = "learned"
    taught = "taught"


@vocab.command("build")
def build_vocabulary(
    files: Annotated[list[Path], Argument(metavar="FILE...", help="Narrations as text, CSV or JSON.")],
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    split: Annotated[bool, Option("--split", help="Also write NAME.train and NAME.eval, at 10 to 1.")] = False,
) -> None:
    """Normalize, count and pair-encode narrations, into a file for --vocabulary."""
    if split and not out:
        raise NarratorError("--split writes files. Give --out too.")
    entries = read_vocabularies(files)
    outputs = {out: entries}
    if out and split:
        for name, part in zip(("train", "eval"), split_train_eval(entries), strict=True):
            outputs[out.parent / f"{out.stem}.{name}{out.suffix}"] = part
    _write_outputs(outputs, inputs=files, overwrite=overwrite)
    prefixes, postfixes = get_pair_parts(entries)
    text_count = len(get_unique_texts(entries))
    log.info("%d narrations: %d prefixes and %d postfixes.", text_count, len(prefixes), len(postfixes))


@vocab.command("list")
def list_narrations(
    containing: Annotated[str, Argument(metavar="[TEXT]", help="Only narrations or scenes that hold this.")] = "",
    origin: Annotated[Origin | None, Option(help="Only those of this origin.")] = None,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Show the narrations in use."""
    from agent.model.vocabulary_entries import load_base_entries

    settings = _load_settings(config, vocabulary, bundle, state_dir)
    changes = VocabularyStore(settings.state_dir).read_changes()
    for (text, scene, _), entry_origin in list_entries(load_base_entries(settings), changes):
        if origin in (None, entry_origin) and containing.lower() in f"{text}\n{scene}":
            fields = {"text": text, "scene": scene, "origin": entry_origin}
            print_result(fields, f"{text:<44} {scene:<36} {entry_origin}")


@vocab.command("add")
def add_narrations(
    narrations: Annotated[list[str], Argument(metavar="NARRATION...", help='Each in quotes: "feed the gecko".')],
    scene: Annotated[str, Option(help="The overall activity that they belong to.")] = "",
    config: ConfigOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Add narrations of your own. A running agent loads them."""
    from agent.model.embedding_cache import embed_texts
    from agent.model.provisioning import get_bundle_directory, load_or_build_bundle

    settings = _load_settings(config, None, bundle, state_dir)
    entries = [Entry(text, validate_text(scene, "--scene")) for text in map(parse_narration, narrations)]
    # Embed them here, so that a running agent need not load the text encoder.
    if settings.model.bundle or get_bundle_directory(settings).exists():
        embed_texts(get_unique_texts(entries), load_or_build_bundle(settings), settings.cache_dir)
    VocabularyStore(settings.state_dir).add_entries(entries)
    log.info("Added: %s.", "; ".join(get_unique_texts(entries)))


@vocab.command("remove")
def exclude_narrations(
    narrations: Annotated[list[str] | None, Argument(metavar="[NARRATION]...")] = None,
    learned: Annotated[bool, Option("--learned", help="All that upgrades added. It may be learned anew.")] = False,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Exclude narrations from the vocabulary. `add` restores one."""
    from agent.model.vocabulary_entries import load_base_entries

    if not (narrations or learned):
        raise NarratorError("Name the narrations to remove, or give --learned.")
    settings = _load_settings(config, vocabulary, bundle, state_dir)
    store = VocabularyStore(settings.state_dir)
    texts = [parse_narration(text) for text in narrations or []]
    remove_narrations(store, load_base_entries(settings), texts)
    if texts:
        log.info("Removed: %s.", "; ".join(texts))
    if learned:
        log.info("Removed %d learned narrations.", store.delete_learned_entries())


@vocab.command("export")
def export_vocabulary(
    out: OutOption = None,
    overwrite: OverwriteOption = False,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Write the narrations in use to a file for --vocabulary."""
    from agent.model.vocabulary_entries import apply_changes, load_base_entries

    settings = _load_settings(config, vocabulary, bundle, state_dir)
    changes = VocabularyStore(settings.state_dir).read_changes()
    entries = merge_entries(apply_changes(load_base_entries(settings), changes))
    _write_outputs({out: entries}, inputs=[settings.vocabulary] if settings.vocabulary else [], overwrite=overwrite)


def _load_settings(
    config: Path | None, vocabulary: Path | None, bundle: Path | None, state_dir: Path | None
) -> Settings:
    return load_settings(config, vocabulary=vocabulary, state_dir=state_dir, model={"bundle": bundle})


def _write_outputs(outputs: dict[Path | None, list[Entry]], *, inputs: Sequence[Path], overwrite: bool) -> None:
    """Check every path before writing any. None means stdout."""
    for output_path in filter(None, outputs):
        require_new_output(output_path, inputs, overwrite=overwrite)
    for path, entries in outputs.items():
        if path:
            write_vocabulary(path, entries)
        else:
            print(format_json(entries), end="")
