"""Learning each verb's motion by multinomial logistic regression, with the L2 penalty chosen by cross-validation."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from agent.model.direction import MIN_MOTION_FRAMES, VERB_WEIGHTS_FILE, MotionModel, estimate_motion
from agent.vocabulary.hierarchy import parse_verb
from exporters.finetune.dataset import Example
from exporters.finetune.splits import assign_folds

log = logging.getLogger(__name__)

MIN_EXAMPLES_PER_VERB = 8
# The first is so large that the weights stay zero, which is the result if motion does not generalize.
_PENALTIES = (1e3, 0.3, 0.1, 0.03, 0.01)


def write_verb_weights(directory: Path, examples: Sequence[Example], model: MotionModel, seed: int) -> None:
    """Fit weights that correct the untrained part of `model`, on the examples that are video, and write them."""
    examples = [example for example in examples if len(example.frame_embeddings) >= MIN_MOTION_FRAMES]
    counts = Counter(parse_verb(example.label.answers["current"]) for example in examples)
    verbs = [verb for verb, count in counts.items() if count >= MIN_EXAMPLES_PER_VERB]
    examples = [example for example in examples if parse_verb(example.label.answers["current"]) in verbs]
    weights = np.zeros((len(verbs), len(model.opening_axis)), np.float32)
    if len(verbs) > 1:
        motions = np.stack([estimate_motion(list(example.frame_embeddings[::-1])) for example in examples])
        offsets = np.stack([model.compute_logits(motion, verbs, in_domain_weight=0) for motion in motions])
        targets = [verbs.index(parse_verb(example.label.answers["current"])) for example in examples]
        folds = assign_folds([example.label for example in examples], seed)
        weights = fit_verb_weights(*map(torch.as_tensor, (motions, offsets, targets, folds))).numpy()
    np.savez(directory / VERB_WEIGHTS_FILE, verbs=np.array(verbs, str), weights=weights)


def fit_verb_weights(motions: Tensor, offsets: Tensor, targets: Tensor, folds: Tensor) -> Tensor:
    """Return weights (verbs, visual_dim) for `motions` (N, visual_dim), given fixed logits `offsets` (N, verbs)."""

    def compute_held_out_loss(penalty: float) -> float:
        loss = 0.0
        for fold in folds.unique():
            is_held_out = folds == fold
            weights, biases = _fit_softmax(motions[~is_held_out], offsets[~is_held_out], targets[~is_held_out], penalty)
            logits = motions[is_held_out] @ weights.T + biases + offsets[is_held_out]
            loss += float(torch.nn.functional.cross_entropy(logits, targets[is_held_out], reduction="sum"))
        return loss / len(targets)

    losses = {penalty: compute_held_out_loss(penalty) for penalty in _PENALTIES}
    best_penalty = min(losses, key=losses.__getitem__)
    log.info("Motion lowers the held-out loss on verbs from %.3f to %.3f.", losses[_PENALTIES[0]], losses[best_penalty])
    return _fit_softmax(motions, offsets, targets, best_penalty)[0]


def _fit_softmax(motions: Tensor, offsets: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """The biases absorb how common each verb is, which the vocabulary's prior already holds."""
    weights = torch.zeros(offsets.shape[1], motions.shape[1], requires_grad=True)
    biases = torch.zeros(offsets.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights, biases], max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        logits = motions @ weights.T + biases + offsets
        loss = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        loss = loss + penalty * weights.square().sum() / 2 + biases.square().sum() / 8
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    return weights.detach(), biases.detach()
