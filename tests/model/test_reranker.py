import shutil
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cli.checks import run_checks
from agent.cli.export import export
from agent.config.loader import load_settings
from agent.errors import NarratorError
from agent.media.clips import Clip, LiveClipSegmenter, TimedFrame, segment_video
from agent.media.frames import Frame
from agent.model.bundle import IMAGE_GRAPH, MANIFEST_FILE, RERANKER_DIRECTORY, TEXT_GRAPH, Bundle
from agent.model.embedding_cache import load_cached_embeddings
from agent.model.provisioning import ON_DEMAND_GRAPHS, ensure_graphs
from agent.model.reranker import RerankBudget, load_reranker, rescore_shortlist
from agent.model.sessions import CPU_PROVIDER
from agent.utils.arrays import softmax
from tests.support.media import load_photograph
from tests.support.siglip import write_siglip

GPU_PROVIDER = "CUDAExecutionProvider"
TEXTS = ["drink coffee", "pet cat", "ride motorcycle"]
NEW_TEXT = "juggle torches"


def create_clip(end, *, is_live=False, frames=()):
    return Clip(end - 1, end, frames, completed_at=end, is_live=is_live)


def link_bundle(source, directory):
    directory.mkdir()
    shutil.copy(source.directory / MANIFEST_FILE, directory)
    for name in source.manifest.files:
        (directory / name).symlink_to(source.directory / name)
    return directory


@pytest.fixture(scope="module")
def bundle_directory(narrator, tmp_path_factory):
    """The real bundle, to which `narrator export` has added a tiny reranker with the embeddings of `TEXTS`."""
    root = tmp_path_factory.mktemp("reranker")
    directory = link_bundle(ensure_graphs(narrator.bundle, *ON_DEMAND_GRAPHS), root / "bundle")
    (root / "vocabulary.txt").write_text("\n".join(TEXTS))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NARRATOR_CACHE_DIR", str(root / "cache"))
        patch.setattr("agent.model.provisioning.RERANKER_MODEL", write_siglip(root / "siglip"))
        export(bundle=directory, vocabulary=root / "vocabulary.txt", reranker="large")
    return directory


@pytest.fixture
def settings(bundle_directory, tmp_path):
    return load_settings(cache_dir=tmp_path, model={"bundle": bundle_directory, "reranker": "large", "device": "cpu"})


@pytest.fixture
def reranker(settings):
    return load_reranker(settings, CPU_PROVIDER)


def rescore_uniform(reranker, texts):
    embedding = reranker.encode_frames([Frame.from_rgb(load_photograph("coffee.png"))])
    uniform = np.full(len(texts), 1 / len(texts), np.float32)
    return reranker.rescore(embedding, texts, uniform, np.log(uniform))


@given(st.integers(0, 1000), st.integers(1, 50), st.floats(0, 1))
def test_rescoring_preserves_the_total_and_every_unscored_probability(seed, count, unscored_fraction):
    generator = np.random.default_rng(seed)
    probabilities = softmax(generator.normal(0, 40, count))  # Some underflow to zero.
    cosines = generator.uniform(-1, 1, count).astype(np.float32)
    is_unscored = generator.random(count) < unscored_fraction
    cosines[is_unscored] = np.nan
    rescored = rescore_shortlist(probabilities, generator.uniform(-15, 0, count).astype(np.float32), cosines)
    assert rescored.sum() == pytest.approx(1, abs=1e-5)
    assert (rescored >= 0).all()
    assert np.array_equal(rescored[is_unscored], probabilities[is_unscored])


def test_a_higher_cosine_overturns_the_base_ranking_unless_the_prior_opposes_it():
    probabilities, cosines = np.float32([0.7, 0.3]), np.float32([0.10, 0.13])
    assert rescore_shortlist(probabilities, np.float32([-5, -5]), cosines).argmax() == 1
    assert rescore_shortlist(probabilities, np.float32([-5, -10]), cosines).argmax() == 0


@given(st.sets(st.integers(1, 60), min_size=1), st.integers(1, 4))
def test_live_cameras_together_stay_within_one_rate(seconds, source_count):
    budget = RerankBudget(2, source_count)
    granted = [end for end in sorted(seconds) if budget.try_acquire(create_clip(end, is_live=True), end)]
    assert granted[0] == min(seconds)
    for index, start in enumerate(granted):
        for count, end in enumerate(granted[index:], 1):
            assert count <= 2 + (end - start) / (2 * source_count)


def test_a_file_gets_the_full_rate_whatever_the_time_and_the_other_sources():
    budget = RerankBudget(2, source_count=4)
    assert [end for end in range(1, 10) if budget.try_acquire(create_clip(end), 1e9)] == [1, 2, 3, 5, 7, 9]


def test_only_the_live_segmenter_marks_its_clips_as_live():
    segmenter = LiveClipSegmenter(1)
    segmenter.add_frame("frame", now=0)
    assert segmenter.pop_clip(now=1).is_live
    assert [clip.is_live for clip in segment_video([TimedFrame("frame", 0, 1)], 1, lambda: 0)] == [False]


def test_a_late_live_clip_is_refused_only_on_a_cpu():
    clip = create_clip(1, is_live=True)
    assert not RerankBudget(2).try_acquire(clip, now=3)
    gpu_budget = RerankBudget(0, source_count=8)
    assert all(gpu_budget.try_acquire(replace(clip, end=end), now=30) for end in range(1, 10))


def test_export_nests_a_complete_reranker(bundle_directory):
    bundle = Bundle.open(bundle_directory / RERANKER_DIRECTORY)
    bundle.verify()
    assert set(bundle.manifest.cosines) == {IMAGE_GRAPH, *ON_DEMAND_GRAPHS}


@pytest.mark.parametrize(
    ("choice", "provider", "expected"),
    [("auto", CPU_PROVIDER, False), ("auto", GPU_PROVIDER, True), ("none", GPU_PROVIDER, False)],
)
def test_setting_selects_the_reranker(bundle_directory, choice, provider, expected):
    settings = load_settings(model={"bundle": bundle_directory, "reranker": choice, "device": "cpu"})
    assert (load_reranker(settings, provider) is not None) == expected


def test_bundle_without_a_reranker_builds_none_unasked_and_names_the_remedy(narrator, tmp_path, monkeypatch):
    monkeypatch.setenv("NARRATOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("agent.utils.system.is_torch_installed", lambda: False)
    model = {"bundle": narrator.bundle.directory}
    assert load_reranker(load_settings(model=model), GPU_PROVIDER) is None
    with pytest.raises(NarratorError, match="narrator export --reranker large --out"):
        load_reranker(load_settings(model=model | {"reranker": "large"}), CPU_PROVIDER)


def test_clips_are_encoded_from_their_newest_frame(reranker):
    coffee, cat = (Frame.from_rgb(load_photograph(name)) for name in ("coffee.png", "chelsea.png"))
    clips = [create_clip(1, frames=frames) for frames in [(cat, coffee), (coffee,), (coffee, cat)]]
    first, second, third = reranker.encode_clips(clips)
    assert np.array_equal(first, second)
    assert not np.allclose(first, third)


def test_new_narration_keeps_its_probability_until_it_is_embedded(reranker, settings):
    texts = [*TEXTS, NEW_TEXT]
    reranker.load_texts(TEXTS)
    before = rescore_uniform(reranker, texts)
    assert before[-1] == 0.25
    assert np.ptp(before[:-1]) > 1e-3
    reranker.load_texts(texts, background=True)
    assert rescore_uniform(reranker, texts)[-1] != pytest.approx(0.25)
    reranker.load_texts(TEXTS)
    assert load_cached_embeddings([NEW_TEXT], reranker.bundle, settings.cache_dir)[1] == [0]


def test_missing_text_graph_only_warns(reranker, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("agent.utils.system.is_torch_installed", lambda: False)
    manifest = reranker.bundle.manifest
    files = {name: record for name, record in manifest.files.items() if not name.startswith(TEXT_GRAPH)}
    directory = link_bundle(reranker.bundle, tmp_path / "incomplete")
    (directory / MANIFEST_FILE).write_text(manifest.model_copy(update={"files": files}).model_dump_json())
    reranker.bundle = Bundle.open(directory)
    reranker.load_texts([NEW_TEXT, *TEXTS])
    rescored = rescore_uniform(reranker, [NEW_TEXT, *TEXTS])
    assert rescored[0] == 0.25
    assert np.ptp(rescored) > 1e-3
    assert "will not be reranked" in caplog.text


def test_doctor_verifies_and_times_the_reranker(settings):
    result = next(result for result in run_checks(settings) if result.check == "reranker")
    assert result.status == "ok"
    assert "ms for a frame" in result.detail
