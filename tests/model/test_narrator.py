"""The real models, on scikit-image's photographs."""

import numpy as np
import pytest

from agent.config.loader import load_settings
from agent.config.model import ModelSettings
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.narrator import Narrator
from agent.model.text_encoder import TextEncoder
from tests.support.media import load_photograph

COFFEE, CAT, MOTORBIKE = (load_photograph(name) for name in ("coffee.png", "chelsea.png", "motorcycle_left.png"))
rng = np.random.default_rng(0)


def predict_clips(narrator, images, stream=None):
    stream = stream or narrator.create_stream_state()
    clips = (Clip(second, second + 1, (Frame.from_rgb(pixels),) * 2, 0) for second, pixels in enumerate(images))
    return [narrator.predict_clip(stream, narrator.encode_clips([(stream, clip)])[0]) for clip in clips]


@pytest.mark.parametrize(("pixels", "word"), [(COFFEE, "coffee"), (CAT, "cat"), (MOTORBIKE, "motorbike")])
def test_describe_names_the_photographed_object(narrator, pixels, word):
    prediction = narrator.describe([Frame.from_rgb(pixels)])
    assert word in prediction.text.split()
    assert prediction.confident


def test_stream_yields_one_narration_for_each_scene(narrator):
    texts = [result.smoothed.text for result in predict_clips(narrator, [COFFEE] * 4 + [MOTORBIKE] * 3)]
    assert len(set(texts)) == 2
    assert "coffee" in texts[0]
    assert "motorbike" in texts[5]


def test_queries_refer_to_the_latest_clip(narrator):
    stream = narrator.create_stream_state()
    predict_clips(narrator, [COFFEE, MOTORBIKE, MOTORBIKE], stream)
    assert "motorbike" in narrator.query_stream(stream, "scene").text
    assert "coffee" not in narrator.query_stream(stream, "previous").text


@pytest.mark.parametrize(
    "pixels",
    [
        np.zeros((240, 320, 3)),
        rng.normal(12, 4, (240, 320, 3)).clip(0),
        np.linspace(20, 180, 240)[:, None, None] * np.ones((1, 320, 1)) * [1, 0.25, 0.2],
        rng.integers(0, 255, (60, 80, 3)),
    ],
    ids=["black", "dark", "finger", "static"],
)
def test_covered_lens_gives_no_narration(narrator, pixels):
    pixels = pixels.astype(np.uint8)
    assert [result.smoothed for result in predict_clips(narrator, [pixels] * 3)] == [None] * 3
    assert not narrator.describe([Frame.from_rgb(pixels)]).confident


def test_unchanged_frame_skips_the_encoder(narrator, monkeypatch):
    encoded, encode = [], narrator.encoder.encode_images
    monkeypatch.setattr(narrator.encoder, "encode_images", lambda images: encoded.extend(images) or encode(images))
    noisy = [(COFFEE + rng.normal(0, 3, COFFEE.shape)).clip(0, 255).astype(np.uint8) for _ in range(4)]
    predict_clips(narrator, noisy[:1])
    single_clip_count = len(encoded)
    predict_clips(narrator, noisy)
    assert len(encoded) == 2 * single_clip_count


def test_batched_streams_are_independent(narrator):
    clips = [Clip(0, 1, (Frame.from_rgb(pixels),), 0) for pixels in (COFFEE, CAT)]
    batched = narrator.encode_clips([(narrator.create_stream_state(), clip) for clip in clips])
    (single,) = narrator.encode_clips([(narrator.create_stream_state(), clips[1])])
    assert np.allclose(batched[1].image_embedding, single.image_embedding, atol=1e-3)


def test_head_generalizes_action_order_to_unseen_wording(tmp_path):
    steps = ["open the refrigerator", "grab some milk from the refrigerator", "close the refrigerator"]
    (tmp_path / "vocabulary.txt").write_text("\n".join([*steps, "ride a unicycle"]))
    narrator = Narrator.load(load_settings(vocabulary=tmp_path / "vocabulary.txt"))
    vocabulary = narrator.vocabulary
    image_embedding = np.stack([vocabulary.index.get_vectors(np.array([1]))[0, : vocabulary.visual_dim]] * 2)
    output = narrator.head.run_head(vocabulary, image_embedding)

    def compute_closing_odds(query):
        posterior = output.compute_posterior(query)
        probabilities = dict(zip(posterior.rows, posterior.probabilities, strict=True))
        return probabilities[2] / probabilities[0]

    # SigLIP's bias toward one of the two is the same in both queries, and cancels.
    assert compute_closing_odds("next") > 1.5 * compute_closing_odds("previous")


def test_each_narration_is_embedded_once(narrator, tmp_path, monkeypatch):
    embedded, encode_narrations = [], TextEncoder.encode_narrations
    monkeypatch.setattr(
        TextEncoder, "encode_narrations", lambda self, texts: embedded.extend(texts) or encode_narrations(self, texts)
    )
    vocabulary_path = tmp_path / "vocabulary.txt"
    settings = load_settings(
        vocabulary=vocabulary_path, cache_dir=tmp_path, model={"bundle": narrator.bundle.directory}
    )
    vocabulary_path.write_text("sip espresso\nmop floor\n")
    Narrator.load(settings)
    vocabulary_path.write_text("stroke a tabby kitten\nsip espresso\n")
    reloaded = Narrator.load(settings)
    assert embedded == ["sip espresso", "stroke a tabby kitten"]
    assert [reloaded.describe([Frame.from_rgb(pixels)]).text for pixels in (COFFEE, CAT)] == embedded


def test_idle_stream_is_silent_until_it_moves_again(narrator):
    noisy = [(COFFEE + rng.normal(0, 3, COFFEE.shape)).clip(0, 255).astype(np.uint8) for _ in range(24)]
    is_open = [result.smoothed is not None for result in predict_clips(narrator, [*noisy, MOTORBIKE])]
    assert is_open == [True] * 21 + [False] * 3 + [True]


def test_min_confidence_makes_narrations_more_general_and_then_suppresses_them(narrator):
    def narrate_coffee(min_confidence):
        settings = ModelSettings(min_confidence=min_confidence)
        configured = Narrator(narrator.bundle, narrator.encoder, narrator.head, narrator.vocabulary_loader, settings)
        return predict_clips(configured, [COFFEE])[0].smoothed

    finest = narrate_coffee(0)
    general = narrate_coffee(finest.confidence + 0.01)
    assert general.text != finest.text
    assert general.confidence > finest.confidence
    assert narrate_coffee(1) is None


def test_sustained_action_encodes_every_other_clip(narrator):
    stream = narrator.create_stream_state()
    images = [COFFEE[:, offset : offset + 500] for offset in range(0, 64, 8)] + [MOTORBIKE]
    clips = [Clip(second, second + 1, (Frame.from_rgb(pixels),), 0) for second, pixels in enumerate(images)]
    is_encoded = [narrator.encode_clips([(stream, clip)])[0].clip is not None for clip in clips]
    assert is_encoded == [True, True, False, True, False, True, False, True, True]
