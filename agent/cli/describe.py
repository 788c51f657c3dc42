"""`narrator describe`."""

import logging
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

from agent.cli.options import (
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
from agent.model.types import Prediction, Query
from agent.utils.redaction import sanitize_text

log = logging.getLogger(__name__)


def describe(
    files: Annotated[list[str], Argument(metavar="FILE...", help="Images or short videos.")],
    query: Annotated[
        Literal[Query, "detail"],
        Option(help="The action now, the next, the one before, the overall activity, or the action with a detail."),
    ] = "current",
    upgrade: Annotated[
        bool, Option("--upgrade", help="Learn narrations for a file that the vocabulary does not cover, and keep them.")
    ] = False,
    config: ConfigOption = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
    device: DeviceOption = None,
    reranker: RerankerOption = None,
) -> None:
    """Say what the wearer is doing in each file, on its own."""
    from agent.media.quality import compute_sharpness
    from agent.media.sampling import DEFAULT_FRAME_COUNT, read_frames
    from agent.model.narrator import Narrator
    from agent.upgrade.upgrader import VocabularyUpgrader
    from agent.upgrade.worker_client import WorkerClient

    model = {"bundle": bundle, "device": device, "reranker": reranker}
    settings = load_settings(config, vocabulary=vocabulary, state_dir=state_dir, model=model)
    narrator = upgrader = None
    failed = False
    with ExitStack() as stack:
        for file in files:
            try:
                frames = read_frames(Path(file), DEFAULT_FRAME_COUNT)
            except NarratorError as error:
                # One unreadable file must not abort the batch.
                log.error("%s", error)
                failed = True
                continue
            if narrator is None:
                narrator = Narrator.load(settings)
                worker = stack.enter_context(closing(WorkerClient(settings, narrator.bundle)))
                base_entries = narrator.vocabulary_loader.base_entries
                upgrader = VocabularyUpgrader(settings, narrator.bundle, base_entries, worker) if upgrade else None
            if upgrader:
                image_embedding = narrator.encoder.encode_frames(frames)
                result = upgrader.upgrade_from_frames(narrator.vocabulary, image_embedding, frames)
                if result and result.added:
                    narrator.vocabulary = narrator.vocabulary_loader.load()
            prediction = narrator.describe(frames, "current" if query == "detail" else query)
            if query == "detail":
                prediction = worker.request_detail(prediction, max(frames, key=compute_sharpness))
            _print_prediction(file, prediction)
    if failed:
        raise Exit(1)


def _print_prediction(file: str, prediction: Prediction) -> None:
    marker = "" if prediction.confident else "?"
    line = f"{file}: {prediction.text}{marker}  ({prediction.scene}, {prediction.confidence:.0%})"
    print_result({"file": file, **asdict(prediction)}, sanitize_text(line))
