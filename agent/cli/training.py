"""`narrator train`, `eval`, `calibrate` and `import-checkpoint`."""

import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from agent.cli.options import (
    BackboneOption,
    BundleOption,
    ConfigOption,
    DeviceOption,
    RerankerOption,
    StateDirOption,
    VocabularyOption,
    print_result,
)
from agent.config.loader import load_settings
from agent.errors import NarratorError
from agent.model.types import Query
from agent.utils.system import require_torch

if TYPE_CHECKING:
    from exporters.evaluation.labels import Label

log = logging.getLogger(__name__)

LabelsArgument = Annotated[
    list[Path], Argument(metavar="LABELS...", help="CSV tables, or videos with a WebVTT or SRT file beside each.")
]
OutputOption = Annotated[Path, Option("--out", metavar="DIR", help="A new directory for the bundle.")]
_TRAINING_METRICS_FORMAT = (
    "{rows:<10}{query:<10}agreement {agreement_before:5.1f} -> {agreement_after:5.1f}   "
    "R@1 {r_at_1_before:5.1f} -> {r_at_1_after:5.1f}   ({examples:,} examples)"
)


def train(
    label_paths: LabelsArgument,
    output_directory: OutputOption,
    add_default: Annotated[
        bool, Option("--add-default", help="Keep the default vocabulary too, so that other scenes are still narrated.")
    ] = False,
    backbone: BackboneOption = None,
    config: ConfigOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
    device: DeviceOption = None,
) -> None:
    """Fine-tune a bundle on labelled stills or video. Run it again to resume."""
    from exporters.finetune.splits import validate_splits

    overrides = {"add_default": add_default or None, "backbone": backbone}
    settings = load_settings(config, state_dir=state_dir, model={"bundle": bundle, "device": device}, train=overrides)
    _validate_output_directory(output_directory)
    labels = _read_label_files(label_paths)
    validate_splits(labels)
    require_torch("Training")
    from exporters.finetune.workflow import train_bundle

    for metrics in train_bundle(labels, settings, output_directory):
        print_result(metrics, _TRAINING_METRICS_FORMAT.format(**metrics))
    log.info("Done. Use it with --bundle %s", output_directory)


def evaluate(
    label_path: Annotated[Path, Argument(metavar="LABELS.csv", help="Columns: file, narration, and any of train's.")],
    query: Annotated[Query, Option(help="Scored against the column of the same name.")] = "current",
    split: Annotated[str | None, Option(metavar="NAME", help="Only rows with this in their split column.")] = None,
    ablations: Annotated[bool, Option(help="Also score with each component removed.")] = True,
    timeline: Annotated[
        bool, Option("--timeline", help="Narrate each video as `run` does, and score every labelled second.")
    ] = False,
    general_texts: Annotated[
        list[str] | None,
        Option("--general", metavar="TEXT", help="With --timeline: true of all the recordings as a whole. Repeatable."),
    ] = None,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
    device: DeviceOption = None,
    reranker: RerankerOption = None,
) -> None:
    """Measure agreement, recall and time on labelled stills or clips, or the timeline of whole recordings."""
    from agent.model.narrator import Narrator
    from exporters.evaluation.labels import read_labels, require_timed_labels

    if general_texts and not timeline:
        raise NarratorError("--general applies only to --timeline. Add --timeline.")
    if timeline and query != "current":
        raise NarratorError("--timeline scores only the current narration. Remove --query.")
    model = {"bundle": bundle, "device": device, "reranker": reranker}
    settings = load_settings(config, vocabulary=vocabulary, state_dir=state_dir, model=model)
    labels = [label for label in read_labels(label_path) if not split or label.split == split.casefold()]
    labels = [label for label in labels if query in label.answers]
    if not labels:
        scope = f" in the split {split}" if split else ""
        raise NarratorError(f"No row of {label_path} answers --query {query}{scope}. Check its columns.")
    if timeline:
        require_timed_labels(labels)
    require_torch("Scoring")
    from exporters.evaluation.report import evaluate_labels
    from exporters.evaluation.timeline import evaluate_timeline

    narrator = Narrator.load(settings)
    if timeline:
        results = iter([evaluate_timeline(narrator, labels, settings.capture, general_texts or [])])
    else:
        results = evaluate_labels(narrator, labels, query, ablate=ablations)
    for metrics in results:
        values = "  ".join(f"{name} {value}" for name, value in metrics.items() if name != "variant")
        print_result(metrics, f"{metrics['variant']:<32}{values}")


def calibrate(
    label_paths: LabelsArgument,
    output_directory: OutputOption,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
    device: DeviceOption = None,
) -> None:
    """Refit the confidence model on labelled stills or clips, and write a copy of the bundle that uses it."""
    from agent.model.narrator import Narrator
    from agent.model.provisioning import has_reranker, load_or_build_reranker_bundle
    from exporters.bundle.copy import copy_reranker

    model = {"bundle": bundle, "device": device}
    settings = load_settings(config, vocabulary=vocabulary, state_dir=state_dir, model=model)
    _validate_output_directory(output_directory)
    labels = _read_label_files(label_paths)
    require_torch("Calibration")
    from exporters.finetune.confidence import calibrate_bundle, validate_label_count

    validate_label_count(labels)
    narrator = Narrator.load(settings)
    for metrics in calibrate_bundle(narrator, labels, output_directory, settings.train.seed):
        name = metrics.get("coefficient") or "{metric} ({rows}, {examples} examples)".format(**metrics)
        print_result(metrics, f"{name:<56}{metrics['before']:8.3f} -> {metrics['after']:8.3f}")
    if settings.model.bundle and has_reranker(settings):
        entries = narrator.vocabulary_loader.base_entries
        copy_reranker(load_or_build_reranker_bundle(settings), output_directory, entries, settings.cache_dir)
    log.info("Done. Use it with --bundle %s", output_directory)


def import_checkpoint(
    directory: Annotated[Path, Argument(help="It holds args.json, vlog.pth.tar and vocab_egoclip.pt.")],
    output_directory: OutputOption,
    config: ConfigOption = None,
    bundle: BundleOption = None,
) -> None:
    """Convert the checkpoint and vocabulary that VLog's authors released into a bundle."""
    settings = load_settings(config, model={"preset": "paper", "bundle": bundle})
    _validate_output_directory(output_directory)
    require_torch("Importing")
    from exporters.vlog_checkpoint.convert import convert_checkpoint

    convert_checkpoint(directory, output_directory, settings)
    print(output_directory)


def _read_label_files(paths: list[Path]) -> list[Label]:
    """Labels are deduplicated, because `paths` may include both a video and its subtitle file."""
    from exporters.evaluation.labels import read_labels

    return list({label.location: label for path in paths for label in read_labels(path)}.values())


def _validate_output_directory(directory: Path) -> None:
    """Fail before the slow work if `directory` is not empty or cannot be created."""
    from exporters.bundle.staging import require_empty_directory

    require_empty_directory(directory)
    ancestor = next(parent for parent in directory.resolve().parents if parent.exists())
    if not (ancestor.is_dir() and os.access(ancestor, os.W_OK)):
        raise NarratorError(f"Cannot write in {ancestor}. Give --out another directory.")
