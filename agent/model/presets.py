"""The pretrained models that bundles are built from, at pinned revisions."""

from typing import NamedTuple

from agent.config.model import Preset
from agent.model.calibration import Calibration
from agent.utils.hub import ModelReference

BUILD_VERSION = 2
"""Increment it when the graphs, a packaged head or the captions change.

It invalidates cached bundles and embeddings.
"""

CAPTION_TEMPLATE = "a person {}."

SENTENCE_MODEL = ModelReference("sentence-transformers/all-MiniLM-L6-v2", "1110a243fdf4706b3f48f1d95db1a4f5529b4d41")

RERANKER_MODEL = ModelReference("google/siglip2-large-patch16-256", "787800c8990e6f058423089178e718139608408c")


class PresetModels(NamedTuple):
    siglip: ModelReference
    backbone: ModelReference
    calibration: Calibration


PRESETS: dict[Preset, PresetModels] = {
    "base": PresetModels(
        ModelReference("google/siglip2-base-patch16-224", "75de2d55ec2d0b4efc50b3e9ad70dba96a7b2fa2"),
        ModelReference("openai-community/gpt2", "607a30d783dfa663caf39e06633721c8d4cfcd7e"),
        Calibration(),
    ),
    "paper": PresetModels(
        ModelReference("google/siglip-so400m-patch14-384", "9fdffc58afc957d1a03a25b10dba0329ab15c2a3"),
        ModelReference("openai-community/gpt2-medium", "6dcaa7a952f72f9298047fd5137cd6e4f05f41da"),
        Calibration(),  # Not fitted to this encoder.
    ),
}
