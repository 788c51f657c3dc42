from types import SimpleNamespace

import numpy as np
import pytest

from agent.model.direction import VERB_WEIGHTS_FILE, MotionModel
from exporters.finetune import motion

DIM = 16


@pytest.mark.parametrize(("signal", "is_learned"), [(0.5, True), (0.0, False)])
def test_verb_weights_separate_opposite_motions_and_ignore_noise(tmp_path, monkeypatch, signal, is_learned):
    rng, direction = np.random.default_rng(0), np.eye(DIM, dtype=np.float32)[1]
    examples = [
        SimpleNamespace(
            label=SimpleNamespace(answers={"current": text}),
            frame_embeddings=rng.normal(0, 0.1, (4, 2, DIM))
            + sign * signal * np.linspace(1, 0, 4)[:, None, None] * direction,
        )
        for text, sign in [("pick up plate", 1), ("put down plate", -1)] * 30
    ]
    monkeypatch.setattr(motion, "assign_folds", lambda labels, seed: [index // 20 for index in range(len(labels))])
    opening_axis = np.eye(DIM, dtype=np.float32)[0]
    motion.write_verb_weights(tmp_path, examples, MotionModel(opening_axis, 100, {}), seed=0)

    archive = np.load(tmp_path / VERB_WEIGHTS_FILE)
    model = MotionModel(opening_axis, 100, dict(zip(archive["verbs"], archive["weights"], strict=True)))
    texts = ["pick up cup", "put down cup"]
    taking, putting = model.compute_logits(0.5 * direction, texts, in_domain_weight=1)
    assert (taking - putting > 1) == is_learned
    assert not model.compute_logits(0.5 * direction, texts, in_domain_weight=0).any()
