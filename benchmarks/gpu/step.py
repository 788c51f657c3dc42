"""The model's whole step in this process, from decoded frames to results: its agreement with the CPU, and its speed."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray

from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.head import RetrievalHead
from agent.model.image_encoder import ImageEncoder
from agent.model.index import IvfIndex
from agent.model.narrator import EncodedClip, Narrator
from agent.model.types import ClipResult
from benchmarks.gpu.video import FPS

FRAMES_PER_CLIP = 2
_GRAPH_METHODS = ((ImageEncoder, "encode_images"), (IvfIndex, "search_batch"), (RetrievalHead, "run_graph"))


class Streams:
    """Streams that loop `frames`, each from another offset."""

    def __init__(self, narrator: Narrator, frames: Sequence[Frame], count: int) -> None:
        self._narrator = narrator
        self._frames = frames
        self._states = [narrator.create_stream_state() for _ in range(count)]
        self._second = 0

    def encode_next_clips(self) -> list[EncodedClip]:
        clips = [(state, self._create_clip(index)) for index, state in enumerate(self._states)]
        self._second += 1
        return self._narrator.encode_clips(clips)

    def predict_clips(self, encoded_clips: Sequence[EncodedClip], *, with_next: bool) -> list[ClipResult]:
        return self._narrator.predict_clips(list(zip(self._states, encoded_clips, strict=True)), with_next=with_next)

    def _create_clip(self, stream_index: int) -> Clip:
        first_index = self._second * FPS + stream_index * len(self._frames) // len(self._states)
        indices = (first_index + index * FPS // FRAMES_PER_CLIP for index in range(FRAMES_PER_CLIP))
        frames = tuple(self._frames[index % len(self._frames)] for index in indices)
        return Clip(self._second, self._second + 1, frames, time.monotonic())


@dataclass(frozen=True, slots=True)
class Agreement:
    clips: int
    min_embedding_cosine: float
    """Between the device's image encoders and the CPU's, on the same frames."""
    max_probability_difference: float
    """The total variation distance between the two posteriors, given the same embeddings."""
    same_text_fraction: float
    """Of the current and next narrations, given the same embeddings."""

    @property
    def is_passed(self) -> bool:
        return (
            self.min_embedding_cosine > 0.97
            and self.max_probability_difference < 0.05
            and self.same_text_fraction > 0.8
        )


def measure_agreement(narrator: Narrator, reference: Narrator, frames: Sequence[Frame], stream_count: int) -> Agreement:
    """Compare two clips of each of `stream_count` streams. Each stage gets the same inputs on both devices."""
    sampled_frames = frames[:: len(frames) // stream_count][:stream_count]
    cosines = [
        np.vecdot(*(encoder.encode_images(encoder.resize_frames(sampled_frames)) for encoder in encoders)).min()
        for encoders in zip(get_encoders(narrator), get_encoders(reference), strict=True)
    ]
    streams, reference_streams = Streams(narrator, frames, stream_count), Streams(reference, frames, stream_count)
    distances, matches = [], []
    for _ in range(2):
        encoded_clips = streams.encode_next_clips()
        results = [each.predict_clips(encoded_clips, with_next=True) for each in (streams, reference_streams)]
        for actual, expected in zip(*results, strict=True):
            distances.append(np.abs(_get_distribution(actual) - _get_distribution(expected)).sum() / 2)
            matches += [actual.current.text == expected.current.text, actual.next == expected.next]
    return Agreement(len(distances), float(min(cosines)), float(max(distances)), float(np.mean(matches)))


def get_encoders(narrator: Narrator) -> list[ImageEncoder]:
    return [narrator.encoder, *([narrator.reranker.encoder] if narrator.reranker else [])]


def _get_distribution(result: ClipResult) -> NDArray[Any]:
    if (evidence := result.evidence) is None:
        return np.zeros(1)
    return np.bincount(evidence.posterior.rows, evidence.posterior.probabilities, len(evidence.vocabulary.texts))


@dataclass(frozen=True, slots=True)
class Throughput:
    batch_size: int
    clips_per_second: float
    graph_clips_per_second: float
    """Counting only the encoders, the head and the vocabulary product, with their copies. This is the peer's scope."""
    images_per_clip: float
    """Of the bundle's own encoder."""
    cpu_ms_outside_graphs: float
    """For each clip, summed over threads: resizing, frame checks and decoding the narration."""
    serial_cpu_ms_outside_graphs: float
    """The part of it on the calling thread. A batch's frames are resized on others."""


@dataclass(slots=True)
class _GraphUsage:
    durations: NDArray[np.float64]
    """As differences of `_read_clocks`."""
    image_count: int = 0


def _read_clocks() -> NDArray[np.float64]:
    """Return the wall time, and the CPU time of the process and of this thread, in seconds."""
    return np.array([time.perf_counter(), time.process_time(), time.thread_time()])


@contextmanager
def _record_graph_usage(encoder: ImageEncoder) -> Iterator[_GraphUsage]:
    usage = _GraphUsage(np.zeros(3))

    def wrap_method(method: Callable[..., Any]) -> Callable[..., Any]:
        def run_timed(self: object, *arguments: Any) -> Any:
            start_times = _read_clocks()
            result = method(self, *arguments)
            usage.durations += _read_clocks() - start_times
            usage.image_count += len(result) if self is encoder else 0
            return result

        return run_timed

    with ExitStack() as stack:
        for owner, name in _GRAPH_METHODS:
            stack.enter_context(patch.object(owner, name, wrap_method(getattr(owner, name))))
        yield usage


def measure_throughput(narrator: Narrator, frames: Sequence[Frame], batch_size: int, run_count: int) -> Throughput:
    """Time `run_count` batches after one warm-up batch."""
    streams = Streams(narrator, frames, batch_size)
    streams.predict_clips(streams.encode_next_clips(), with_next=False)
    with _record_graph_usage(narrator.encoder) as usage:
        start_times = _read_clocks()
        for _ in range(run_count):
            streams.predict_clips(streams.encode_next_clips(), with_next=False)
        durations = _read_clocks() - start_times
    clip_count = batch_size * run_count
    _, cpu_ms, serial_cpu_ms = 1000 * (durations - usage.durations) / clip_count
    return Throughput(
        batch_size,
        clips_per_second=clip_count / durations[0],
        graph_clips_per_second=clip_count / usage.durations[0],
        images_per_clip=usage.image_count / clip_count,
        cpu_ms_outside_graphs=cpu_ms,
        serial_cpu_ms_outside_graphs=serial_cpu_ms,
    )
