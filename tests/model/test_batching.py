"""Batches across streams, with the real models. A GPU's code runs on the CPU provider."""

from dataclasses import replace

import numpy as np
import pytest

from agent.config.model import ModelSettings
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.head import RetrievalHead
from agent.model.narrator import Narrator
from agent.model.sessions import CPU_PROVIDERS
from benchmarks.gpu import step, video
from tests.support.media import load_photograph


@pytest.fixture(scope="module")
def photographs():
    return [Frame.from_rgb(load_photograph(name)) for name in ("coffee.png", "chelsea.png", "motorcycle_left.png")]


def narrate_streams(narrator, streams):
    """Return each stream's results. A stream is a list of frames, one for each clip."""
    states, batches = [narrator.create_stream_state() for _ in streams], []
    for second, frames in enumerate(zip(*streams, strict=True)):
        clips = [Clip(second, second + 1, (frame, frame), 0) for frame in frames]
        encoded_clips = narrator.encode_clips(list(zip(states, clips, strict=True)))
        batches.append(narrator.predict_clips(list(zip(states, encoded_clips, strict=True)), with_next=True))
    return list(zip(*batches, strict=True))


def test_results_on_a_cpu_do_not_depend_on_the_batch(narrator, photographs):
    coffee, cat, motorbike = photographs
    black = Frame.from_rgb(np.zeros((64, 64, 3), np.uint8))
    streams = [[black, coffee, coffee], [cat, cat, black], [motorbike, black, black]]
    for stream, batched_results in zip(streams, narrate_streams(narrator, streams), strict=True):
        (single_results,) = narrate_streams(narrator, [stream])
        assert any(result.current.text and result.next for result in single_results)
        for batched, single in zip(batched_results, single_results, strict=True):
            assert replace(batched, evidence=None) == replace(single, evidence=None)
            if single.evidence:
                assert np.array_equal(batched.evidence.posterior.probabilities, single.evidence.posterior.probabilities)


def test_device_graphs_agree_with_numpy_in_the_gpu_benchmark(narrator, photographs):
    head = RetrievalHead(narrator.bundle, None, CPU_PROVIDERS)
    loader = replace(narrator.vocabulary_loader, providers=CPU_PROVIDERS)
    device_narrator = Narrator(narrator.bundle, narrator.encoder, head, loader, ModelSettings())
    agreement = step.measure_agreement(device_narrator, narrator, photographs, stream_count=2)
    assert agreement.is_passed
    assert (agreement.clips, agreement.same_text_fraction) == (4, 1)
    assert agreement.max_probability_difference < 1e-3


def test_benchmark_video_survives_encoding_and_looping(photographs, tmp_path):
    access_units = video.encode_frames(photographs[0].to_rgb(*video.FRAME_SIZE) for _ in range(video.FPS))
    path = tmp_path / "loop.flv"
    path.write_bytes(b"".join(video.mux_frames(access_units, seconds=3)))
    frames = list(video.read_video_frames([path]))
    expected = video.decode_frames(access_units)[-1].to_rgb(*video.FRAME_SIZE)
    assert len(frames) == 3 * video.FPS and np.array_equal(frames[-1], expected)
