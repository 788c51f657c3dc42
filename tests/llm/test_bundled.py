"""Export, provisioning and generation, with a tiny SmolVLM that has random weights."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from agent.config.upgrade import UpgradeSettings
from agent.errors import NarratorError
from agent.llm.base import create_generator
from agent.llm.bundled import CONTEXT_LENGTH, DecoderSession
from agent.llm.provisioning import DECODER_GRAPH, VISION_GRAPH, load_or_build_generator
from agent.llm.smolvlm import END_TOKEN, format_prompt
from agent.model.bundle import Bundle, Manifest
from agent.utils.hub import ModelReference
from exporters.bundle.staging import write_manifest
from exporters.upgrade_models.copy import add_generator
from tests.support.media import encode_test_jpeg, load_photograph

SPECIAL_TOKENS = ["<image>", END_TOKEN, "<|im_start|>", "<fake_token_around_image>", "<global-img>"]
TOKENS = [*SPECIAL_TOKENS, "unknown", *(f"w{index}" for index in range(122))]


def write_tiny_model(directory):
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.SmolVLMConfig(
        vision_config=sizes | {"image_size": 64, "patch_size": 16},
        text_config=sizes | {"model_type": "llama", "num_key_value_heads": 2, "vocab_size": len(TOKENS)},
        image_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.SmolVLMForConditionalGeneration(config)
    for parameter in model.model.text_model.layers.parameters():
        if parameter.ndim == 2:  # Large enough for attention, and therefore positions, to affect the logits.
            torch.nn.init.normal_(parameter, std=0.15)
    model.save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(directory / "tokenizer.json"))


def write_empty_bundle(directory):
    models = dict.fromkeys(["siglip", "backbone", "sentence_model"], ModelReference("model", "main"))
    write_manifest(directory, Manifest(**models, template="{}", image_size=8, visual_dim=8, sentence_dim=8))
    return Bundle.open(directory)


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return write_empty_bundle(tmp_path_factory.mktemp("bundle"))


@pytest.fixture(scope="module")
def cache_dir(bundle, tmp_path_factory):
    model_directory, cache_dir = tmp_path_factory.mktemp("model"), tmp_path_factory.mktemp("cache")
    write_tiny_model(model_directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("agent.llm.provisioning.GENERATOR_MODEL", ModelReference(str(model_directory), "main"))
        load_or_build_generator(bundle, cache_dir)
    return cache_dir


@pytest.fixture(scope="module")
def cached(bundle, cache_dir):
    return load_or_build_generator(bundle, cache_dir)


@pytest.fixture
def without_torch(monkeypatch):
    monkeypatch.setattr("agent.utils.system.is_torch_installed", lambda: False)


def test_graphs_match_pytorch(cached):
    assert cached.manifest.cosines.keys() == {DECODER_GRAPH, VISION_GRAPH}
    assert min(cached.manifest.cosines.values()) > 0.99


@settings(max_examples=20)
@given(st.lists(st.lists(st.integers(5, len(TOKENS) - 1), min_size=1, max_size=5), min_size=2, max_size=4))
def test_logits_do_not_depend_on_how_tokens_are_split_into_steps(cached, steps):
    session = DecoderSession(cached.directory / DECODER_GRAPH)
    expected, _ = session.run_step([token for step in steps for token in step], session.empty_cache)
    cache = session.empty_cache
    for step in steps:
        actual, cache = session.run_step(step, cache)
    assert np.linalg.norm(actual - expected) < 0.1 * np.linalg.norm(expected)


def test_exported_bundle_generates_without_torch_or_cache(bundle, cache_dir, cached, tmp_path, without_torch):
    (directory := tmp_path / "bundle").mkdir()
    write_empty_bundle(directory)
    add_generator(cached, directory)
    exported = Bundle.open(directory)
    exported.verify()
    generator = create_generator(UpgradeSettings(), exported, tmp_path / "absent")
    jpegs = [encode_test_jpeg(load_photograph(name)) for name in ("coffee.png", "motorcycle_left.png")]
    replies = [generator.describe(jpeg, "w1", 6, "w2 ") for jpeg in jpegs]
    assert replies[0] != replies[1] and all(reply.startswith("w2 ") and len(reply.split()) <= 7 for reply in replies)
    assert replies[0] == create_generator(UpgradeSettings(), bundle, cache_dir).describe(jpegs[0], "w1", 6, "w2 ")


def test_prompt_beyond_the_context_is_refused(bundle, cache_dir):
    with pytest.raises(NarratorError, match=f"limit of {CONTEXT_LENGTH} tokens"):
        create_generator(UpgradeSettings(), bundle, cache_dir).complete("w1 " * CONTEXT_LENGTH, 1)


@pytest.mark.parametrize("token", SPECIAL_TOKENS)
def test_user_text_adds_no_special_token(token):
    assert format_prompt(token, token, 4).count(token) == format_prompt("", "", 4).count(token)


def test_damaged_cache_without_torch_names_the_export_command(bundle, cache_dir, cached, tmp_path, without_torch):
    copy = shutil.copytree(cache_dir, tmp_path / "cache")
    (copy / cached.directory.relative_to(cache_dir) / VISION_GRAPH).write_bytes(b"")
    with pytest.raises(NarratorError, match="narrator export --upgrade-models"):
        create_generator(UpgradeSettings(), bundle, copy).prepare_models()


def test_build_without_enough_memory_is_refused_before_the_download(bundle, tmp_path, monkeypatch):
    monkeypatch.setattr("agent.llm.provisioning.get_available_memory", lambda: 1.2e9)
    monkeypatch.delattr("agent.llm.provisioning.run_in_subprocess")
    with pytest.raises(NarratorError, match=r"1\.2 GB is available\. Run `narrator export --upgrade-models"):
        load_or_build_generator(bundle, tmp_path)


def test_named_model_without_torch_is_refused(bundle, tmp_path, without_torch):
    with pytest.raises(NarratorError, match="Unset both"):
        create_generator(UpgradeSettings(language_model="other/model"), bundle, tmp_path)
