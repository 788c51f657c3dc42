"""The public Python API."""

import asyncio
import numbers
import os
import threading
from collections.abc import AsyncGenerator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from agent import pipeline
from agent.application import create_sources
from agent.config.loader import load_settings
from agent.config.section import expand_home
from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.events import Event
from agent.media.frames import Frame, Pixels
from agent.media.images import convert_array, convert_image, validate_array
from agent.media.sampling import DEFAULT_FRAME_COUNT, read_frames
from agent.model.types import Prediction
from agent.runtime import inference
from agent.sinks.base import MAX_QUEUED_EVENTS
from agent.sources.base import Source
from agent.sources.frames import FrameSource
from agent.sources.names import check_unique_names
from agent.utils.concurrency import DropOldestQueue

if TYPE_CHECKING:
    from agent.model.narrator import Narrator

MAX_TOP_K = 100

type StrPath = str | os.PathLike[str]


async def narrate(
    *sources: StrPath | int | FrameSource, config: StrPath | None = None, **settings: Any
) -> AsyncGenerator[Event]:
    """Run the pipeline of `narrator run` and yield its events.

    `sources` are paths, camera numbers, URLs or FrameSource objects, and `config` is the path of a TOML file.
    Other keywords are settings, with a dict for each table: `per_clip=True, model={"device": "cpu"}`.
    A slow consumer applies backpressure to files, not to live sources. Closing the generator stops the agent.
    An invalid source or setting raises NarratorError, as does stopping before all events are journaled.
    """
    with ExitStack() as stack:
        frame_sources = [source for source in sources if isinstance(source, FrameSource)]
        for source in frame_sources:
            source.attach()
            stack.callback(source.close)
        if sources:
            settings["sources"] = [_to_spec(source) for source in sources if not isinstance(source, FrameSource)]
        resolved_settings = _load_settings(config, settings)
        opened_sources: list[Source] = [*frame_sources]
        if resolved_settings.sources or not frame_sources:
            opened_sources += await asyncio.to_thread(create_sources, resolved_settings)
        check_unique_names(source.name for source in opened_sources)
        events: DropOldestQueue[Event] = DropOldestQueue(MAX_QUEUED_EVENTS)
        task = asyncio.create_task(pipeline.run(resolved_settings, opened_sources, reader=events))
        task.add_done_callback(lambda _: events.close())
        try:
            async for event in events:
                yield event
        finally:
            task.cancel()
            await asyncio.wait([task])
            if not task.cancelled():
                task.result()


@dataclass(frozen=True, slots=True)
class Description(Prediction):
    """What the wearer is doing in one image."""

    alternatives: tuple[Prediction, ...]
    """The `top_k` most probable narrations, most confident first."""


class ImageNarrator:
    """A loaded model. Threads may share it, and their calls run one at a time."""

    def __init__(self, narrator: Narrator) -> None:
        self._narrator = narrator
        self._lock = threading.Lock()

    def describe(self, image: Pixels | Image.Image | StrPath, top_k: int = 5) -> Description:
        """Describe a uint8 RGB array of shape `(height, width, 3)`, a PIL image, or an image or video file. Blocks."""
        if isinstance(top_k, bool) or not isinstance(top_k, numbers.Integral) or not 1 <= top_k <= MAX_TOP_K:
            raise NarratorError(f"top_k must be an integer from 1 to {MAX_TOP_K}, not {top_k!r:.40}.")
        frames = _to_frames(image)
        with self._lock:
            best, alternatives = self._narrator.describe_alternatives(frames, int(top_k))
        return Description(best.text, best.confidence, best.confident, best.scene, tuple(alternatives))


def load_narrator(config: StrPath | None = None, **settings: Any) -> ImageNarrator:
    """Load the model and the vocabulary. The arguments are those of `narrate`. Blocks."""
    return ImageNarrator(inference.load_narrator(_load_settings(config, settings)))


def _load_settings(config: StrPath | None, settings: dict[str, Any]) -> Settings:
    path = None if config is None else _to_path_text(config, "config must be the path of a TOML file")
    return load_settings(Path(path) if path else None, **settings)


def _to_spec(source: object) -> str:
    if isinstance(source, int) and not isinstance(source, bool):
        return str(source)
    return _to_path_text(source, "Each source must be a path, a camera's number, a URL or a FrameSource")


def _to_path_text(value: object, requirement: str) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise NarratorError(f"{requirement}, not {type(value).__name__}.")
    if "\0" in text:
        raise NarratorError(f"{requirement}, with no null character.")
    return text


def _to_frames(image: object) -> list[Frame]:
    if isinstance(image, Image.Image):
        return [convert_image(image)]
    if hasattr(image, "shape"):
        return [convert_array(validate_array(image, "image"))]
    path = _to_path_text(image, "image must be an RGB array, a PIL image or a path")
    return read_frames(expand_home(Path(path)), DEFAULT_FRAME_COUNT)
