"""Evidence for a verb from how the image embedding changes over a few frames."""

from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np

from agent.model.bundle import Bundle
from agent.model.embedding_cache import embed_texts
from agent.utils.arrays import FloatArray, l2_normalize
from agent.vocabulary.hierarchy import get_opening_sign, parse_verb

VERB_WEIGHTS_FILE = "motion.npz"
"""A fine-tuned bundle's weight vector for each verb of its labels."""
MIN_MOTION_FRAMES = 3
"""Two frames are not enough, since they are encoded with different crops."""
_OPENABLE_OBJECTS = (
    "fridge", "door", "drawer", "cupboard", "oven", "microwave", "dishwasher", "jar", "box", "bottle", "bag", "window",
    "laptop", "book", "washing machine", "container",
)  # fmt: skip
STATE_DESCRIPTIONS = tuple(f"{state} {name}" for name in _OPENABLE_OBJECTS for state in ("an open", "a closed"))


def estimate_motion(image_embeddings: Sequence[FloatArray]) -> FloatArray:
    """Return the least-squares change from the first to the last of evenly spaced `(2, visual_dim)` embeddings.

    The result has shape `(visual_dim,)`, is averaged over the views, and is zero for one embedding.
    """
    weights = _compute_slope_weights(len(image_embeddings))
    return np.asarray(np.einsum("t,tvd->d", weights, image_embeddings) / 2, np.float32)


@cache
def _compute_slope_weights(count: int) -> FloatArray:
    times = np.linspace(-0.5, 0.5, count, dtype=np.float32)
    times -= times.mean()
    return times / max(float(times @ times), 1e-6)


class MotionModel:
    """A linear classifier of verbs on `estimate_motion`. Untrained, it knows only opening against closing."""

    def __init__(self, opening_axis: FloatArray, logit_scale: float, learned_weights: Mapping[str, FloatArray]) -> None:
        self.opening_axis = opening_axis
        """The unit mean of "an open X" minus "a closed X". It separates as well as an axis for each X does."""
        self._logit_scale = logit_scale
        self._learned_weights = learned_weights

    @classmethod
    def load(cls, bundle: Bundle, cache_dir: Path) -> MotionModel:
        manifest = bundle.manifest
        states = embed_texts(STATE_DESCRIPTIONS, bundle, cache_dir)[:, : manifest.visual_dim].astype(np.float32)
        learned_weights = {}
        if VERB_WEIGHTS_FILE in manifest.files:
            with np.load(bundle.directory / VERB_WEIGHTS_FILE) as archive:
                learned_weights = dict(zip(archive["verbs"].tolist(), archive["weights"], strict=True))
        opening_axis = l2_normalize((states[::2] - states[1::2]).sum(axis=0))
        return cls(opening_axis, manifest.calibration.statement.opening_logit_scale, learned_weights)

    def compute_logits(self, motion: FloatArray, texts: Sequence[str], in_domain_weight: float) -> FloatArray:
        """Return a logit for each narration. The learned part applies on video like the training data."""
        opening_logit = self._logit_scale * float(motion @ self.opening_axis) / 2
        logits = np.array([opening_logit * get_opening_sign(text) for text in texts], np.float32)
        if in_domain_weight and self._learned_weights:
            learned_logits = {verb: float(motion @ weights) for verb, weights in self._learned_weights.items()}
            logits += [in_domain_weight * learned_logits.get(parse_verb(text), 0) for text in texts]
        return logits
