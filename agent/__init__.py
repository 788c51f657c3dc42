"""Narrates, each second, what the wearer of a camera is doing."""

import importlib
import os
from typing import TYPE_CHECKING

from agent.errors import NarratorError
from agent.events import (
    ActivityEndEvent,
    ActivityStartEvent,
    ClipEvent,
    EndEvent,
    Event,
    StartEvent,
    VocabularyEvent,
)

if TYPE_CHECKING:
    from agent.api import Description, ImageNarrator, load_narrator, narrate
    from agent.model.types import Prediction
    from agent.sources.frames import FrameSource

__all__ = [
    "ActivityEndEvent",
    "ActivityStartEvent",
    "ClipEvent",
    "Description",
    "EndEvent",
    "Event",
    "FrameSource",
    "ImageNarrator",
    "NarratorError",
    "Prediction",
    "StartEvent",
    "VocabularyEvent",
    "load_narrator",
    "narrate",
]

# Both libraries send telemetry by default, and read these variables when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Import `agent.api` lazily, so that `narrator --help` does not load the pipeline."""
        if name not in __all__:
            raise AttributeError(f"module 'agent' has no attribute {name!r}")
        return getattr(importlib.import_module("agent.api"), name)
