"""From labels to a bundle: encode, select the step count on a validation set, then refit on all examples."""

import logging
import math
from collections.abc import Iterator, Sequence
from itertools import compress, islice
from pathlib import Path

import numpy as np
import torch

from agent.config.settings import Settings
from agent.model.bundle import TRAINING_EMBEDDINGS_FILE, Bundle
from agent.model.embedding_cache import embed_texts
from agent.model.head import HeadOutput, RetrievalHead
from agent.model.narrator import Narrator
from agent.utils.hub import ModelReference
from exporters.bundle.derived import derive_bundle
from exporters.evaluation.agreement import Metrics, compute_agreement, compute_recall
from exporters.evaluation.labels import Label
from exporters.finetune import splits
from exporters.finetune.checkpoints import CheckpointStore
from exporters.finetune.dataset import Example, encode_examples, fill_missing_scenes
from exporters.finetune.model import FineTunedHead
from exporters.finetune.motion import write_verb_weights
from exporters.finetune.trainer import HeadTrainer
from exporters.head.backbones import get_configured_backbone, get_or_train_head_weights
from exporters.head.loop import Batch, autocast_bf16

log = logging.getLogger(__name__)

MAX_CHECKS_WITHOUT_IMPROVEMENT = 3
_TARGET_CHECK_COUNT, _MAX_CHECK_INTERVAL_STEPS, _MAX_EARLY_STOPPING_EXAMPLES = 10, 200, 384


def train_bundle(labels: Sequence[Label], settings: Settings, output_directory: Path) -> Iterator[Metrics]:
    """Write a fine-tuned bundle. Yields metrics before and after training, on the validation set, then the test set."""
    base = Narrator.load(settings)
    backbone = get_configured_backbone(settings, base.bundle)
    segments = [segment for label in splits.infer_adjacent_labels(labels) for segment in splits.split_label_span(label)]
    examples = fill_missing_scenes(encode_examples(segments, base, settings), base.bundle, settings.cache_dir)
    test_set = [example for example in examples if example.label.split == "test"]
    examples = [example for example in examples if example.label.split != "test"]
    checkpoints = CheckpointStore(examples, base.bundle.manifest, settings)

    mask = splits.build_validation_mask([example.label for example in examples], settings.train.seed)
    validation_set, training_set = list(compress(examples, mask)), list(compress(examples, np.logical_not(mask)))
    log.info("Training on %d examples, with %d held out.", len(training_set), len(validation_set))
    trainer = _create_trainer(backbone, training_set, base, settings)
    training_texts = {example.label.answers["current"] for example in training_set}
    best_step = 0
    if any(example.label.answers["current"] in training_texts for example in validation_set):
        subset = validation_set[:: math.ceil(len(validation_set) / _MAX_EARLY_STOPPING_EXAMPLES)]
        best_step = _train_with_early_stopping(trainer, trainer.build_validation_batch(subset), checkpoints)
        yield from _compare_with_base("held out", validation_set, base, _run_torch_head(trainer, validation_set))
    else:
        log.warning("No held-out narration occurs in the other rows, so there is no score. Label each action twice.")

    log.info("Training on all %d examples.", len(examples))
    del trainer  # Frees its backbone before the next one loads.
    trainer = _create_trainer(backbone, examples, base, settings)
    _train_until_step(trainer, best_step, checkpoints)
    log.info("Exporting the head.")
    head, sample_input = trainer.head, trainer.build_validation_batch(examples[:1]).image_embeddings[0]
    embeddings = embed_texts(trainer.vocabulary.texts, base.bundle, settings.cache_dir)
    with derive_bundle(
        base.bundle, output_directory, head, trainer.entries, embeddings, sample_input, backbone=backbone
    ) as staging_path:
        staging_path.chmod(0o700)  # The narrations and embeddings are personal data.
        np.save(staging_path / TRAINING_EMBEDDINGS_FILE, head.regressor.global_landmarks.half().numpy())
        write_verb_weights(staging_path, examples, base.motion_model, settings.train.seed)
    checkpoints.delete_all()

    if test_set:
        exported_head = RetrievalHead(Bundle.open(output_directory), settings.model.threads)
        outputs = [exported_head.run_head(trainer.vocabulary, example.embedding) for example in test_set]
        yield from _compare_with_base("test", test_set, base, outputs)


def _create_trainer(
    backbone: ModelReference, examples: Sequence[Example], base: Narrator, settings: Settings
) -> HeadTrainer:
    weights_path = get_or_train_head_weights(backbone, base.bundle, settings)
    torch.manual_seed(settings.train.seed)
    head = FineTunedHead(backbone, base.bundle.manifest)
    if weights_path:
        head.load_weights(weights_path)
    return HeadTrainer(head, examples, base, settings)


def _train_with_early_stopping(trainer: HeadTrainer, validation_batch: Batch, checkpoints: CheckpointStore) -> int:
    """Restore the parameters of the step with the lowest validation loss, and return that step."""
    if not trainer.has_enough_examples:
        return 0
    state = checkpoints.load("validation")
    steps = trainer.train_backbone(state)
    parameters = [parameter for parameter in trainer.head.parameters() if parameter.requires_grad]

    def record_best(step: int, loss: float) -> None:
        best_parameters = [parameter.detach().clone() for parameter in parameters]
        state.update(best_step=step, best_loss=loss, best_parameters=best_parameters, checks_since_best=0)

    if state:
        log.info("Resuming from step %d.", state["step"])
    else:
        record_best(0, trainer.compute_validation_loss(validation_batch))
    interval = _get_check_interval(trainer.settings.steps)
    while state["checks_since_best"] < MAX_CHECKS_WITHOUT_IMPROVEMENT and list(islice(steps, interval)):
        loss = trainer.compute_validation_loss(validation_batch)
        log.info("Step %d: validation loss %.3f, previous best %.3f.", state["step"], loss, state["best_loss"])
        state["checks_since_best"] += 1
        if loss < state["best_loss"]:
            record_best(state["step"], loss)
        checkpoints.save("validation", state)
    for parameter, best_value in zip(parameters, state["best_parameters"], strict=True):
        parameter.data.copy_(best_value)
    return int(state["best_step"])


def _train_until_step(trainer: HeadTrainer, final_step: int, checkpoints: CheckpointStore) -> None:
    if not (final_step and trainer.has_enough_examples):
        return
    state = checkpoints.load("refit")
    for _ in trainer.train_backbone(state):
        if state["step"] == final_step:
            return
        if state["step"] % _get_check_interval(trainer.settings.steps) == 0:
            checkpoints.save("refit", state)


def _get_check_interval(max_steps: int) -> int:
    return min(max(1, max_steps // _TARGET_CHECK_COUNT), _MAX_CHECK_INTERVAL_STEPS)


@torch.no_grad()
def _run_torch_head(trainer: HeadTrainer, examples: Sequence[Example]) -> list[HeadOutput]:
    """Run the head before its export. The outputs have no margins, so only their texts are meaningful."""
    embeddings, contexts, _ = trainer.build_validation_batch(examples)
    with autocast_bf16():
        vectors = torch.cat(list(map(trainer.head, embeddings.split(128), contexts.split(128), strict=True))).numpy()
    weights = trainer.head.regressor.compute_in_domain_weights(embeddings).tolist()
    pairs = zip(vectors, weights, strict=True)
    return [HeadOutput(trainer.vocabulary, vector, in_domain_weight=weight) for vector, weight in pairs]


def _compare_with_base(
    split_name: str, examples: Sequence[Example], base: Narrator, trained_outputs: list[HeadOutput]
) -> Iterator[Metrics]:
    base_outputs = [base.head.run_head(base.vocabulary, example.embedding) for example in examples]
    for query in ("current", "next", "previous"):
        is_labelled = [query in example.label.answers for example in examples]
        if not (references := [example.label.answers[query] for example in compress(examples, is_labelled)]):
            continue
        metrics: Metrics = {"rows": split_name, "query": query, "examples": len(references)}
        for stage, outputs in (("before", base_outputs), ("after", trained_outputs)):
            predictions = [output.predict(query).text for output in compress(outputs, is_labelled)]
            metrics[f"agreement_{stage}"] = round(float(compute_agreement(predictions, references).mean()), 1)
            metrics[f"r_at_1_{stage}"] = compute_recall([[text] for text in predictions], references)
        yield metrics
