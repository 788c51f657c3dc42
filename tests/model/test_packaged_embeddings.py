import numpy as np

from agent.model.packaged_embeddings import PackagedEmbeddings
from agent.model.presets import RERANKER_MODEL
from agent.model.scene_scores import NO_ACTIVITY_CAPTIONS
from agent.model.text_encoder import TextEncoder
from agent.utils.arrays import l2_normalize
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.entries import get_unique_texts
from exporters.default_embeddings import get_default_texts


def test_package_covers_the_default_vocabulary(narrator):
    packaged = PackagedEmbeddings.load(narrator.bundle.manifest)
    assert packaged.texts == get_default_texts(), "Run `python -m exporters.default_embeddings`."


def test_package_has_the_rerankers_embeddings_of_the_default_narrations(narrator):
    manifest = narrator.bundle.manifest
    packaged = PackagedEmbeddings.load(manifest.model_copy(update={"siglip": RERANKER_MODEL}))
    assert packaged.texts == get_unique_texts(load_default_entries()), "Run `python -m exporters.default_embeddings`."
    embeddings = packaged.dequantize(list(range(len(packaged.texts))))
    assert np.allclose(np.linalg.norm(embeddings, axis=1), 1, atol=0.01)
    # The two models agree on which narrations are related, so the rows are in the order of their texts.
    rows = np.random.default_rng(0).choice(len(packaged.texts), 100, replace=False).tolist()
    base_embeddings = PackagedEmbeddings.load(manifest).dequantize(rows)[:, : manifest.visual_dim]
    similarities = [(sample @ sample.T)[np.triu_indices(100, 1)] for sample in (embeddings[rows], base_embeddings)]
    assert np.corrcoef(similarities)[0, 1] > 0.5


def test_sample_matches_the_text_encoder(narrator):
    manifest = narrator.bundle.manifest
    packaged, encoder = PackagedEmbeddings.load(manifest), TextEncoder(narrator.bundle)
    rows = np.random.default_rng(0).choice(len(packaged.texts), 16, replace=False).tolist()
    expected = encoder.encode_narrations([packaged.texts[row] for row in rows])
    actual = packaged.dequantize(rows)
    for columns in (slice(manifest.visual_dim), slice(manifest.visual_dim, None)):
        assert np.vecdot(l2_normalize(actual[:, columns]), expected[:, columns]).min() > 0.99
    assert np.vecdot(packaged.no_activity_embeddings, encoder.encode_captions(NO_ACTIVITY_CAPTIONS)).min() > 0.99


def test_other_encoders_find_no_packaged_embeddings(narrator):
    assert PackagedEmbeddings.load(narrator.bundle.manifest.model_copy(update={"template": "{}"})) is None


def test_quantization_error_is_within_half_a_step_of_each_column():
    embeddings = (np.random.default_rng(0).normal(size=(50, 4)) * [1, 0.01, 0, 5] + [0, 3, 1, -2]).astype(np.float32)
    packaged = PackagedEmbeddings.quantize([str(row) for row in range(50)], embeddings, embeddings[:1])
    errors = np.abs(packaged.dequantize(list(range(50))) - embeddings)
    assert (errors <= np.ptp(embeddings, axis=0) / 500 + 1e-6).all()
