"""Exporting SmolVLM as the generator's graphs, each checked against PyTorch fp32."""

import gc
import shutil
from pathlib import Path
from typing import Any

import skimage.data
import torch
import transformers
from torch import Tensor
from torch.export import Dim

from agent.llm.bundled import CONTEXT_LENGTH, DecoderSession
from agent.llm.provisioning import DECODER_GRAPH, TOKENIZER_FILE, VISION_GRAPH
from agent.model.sessions import create_session
from agent.utils.hub import ModelReference, download_model
from agent.utils.system import release_heap_memory
from exporters.onnx_export.graphs import check_cosine, export_graph, resize_photographs
from exporters.pretrained import load_pretrained_model
from exporters.upgrade_models.modules import Decoder, VisionEncoder

_TEST_TEXT_TOKENS = [100, 101, 102, 103]


@torch.no_grad()
def export_generator(reference: ModelReference, directory: Path) -> dict[str, float]:
    """Write the vision graph, the decoder graph and the tokenizer. Return each graph's lowest cosine to PyTorch.

    Each step loads its own memory-mapped copy of the model and then frees it, which bounds the peak memory.
    """
    shutil.copyfile(download_model(reference) / "tokenizer.json", directory / TOKENIZER_FILE)
    image, image_features = _export_vision_encoder(reference, directory / VISION_GRAPH)
    _release_memory()
    (actual,) = create_session(directory / VISION_GRAPH).run(None, {"pixels": image.numpy()})
    image_embeddings = image_features.pooler_output[0]
    cosines = check_cosine(VISION_GRAPH, actual, image_embeddings)

    tokens, expected = _export_decoder(reference, image_features, directory / DECODER_GRAPH)
    _release_memory()
    session = DecoderSession(directory / DECODER_GRAPH)
    _, cache = session.run_step(tokens[:-1], session.empty_cache, image_embeddings.numpy())
    actual, _ = session.run_step(tokens[-1:], cache)
    return cosines | check_cosine(DECODER_GRAPH, actual, expected)


def _release_memory() -> None:
    gc.collect()
    release_heap_memory()


def _export_vision_encoder(reference: ModelReference, path: Path) -> tuple[Tensor, Any]:
    """Return a test image, and the original model's features of it."""
    model = load_pretrained_model(reference, transformers.SmolVLMForConditionalGeneration)
    photographs = [skimage.data.coffee(), skimage.data.astronaut(), skimage.data.rocket()]
    images = resize_photographs(photographs, model.config.vision_config.image_size)
    test_image, calibration_images = images[:1], images[1:]
    image_features = model.model.get_image_features(test_image.permute(0, 3, 1, 2)[None] / 127.5 - 1)
    encoder = VisionEncoder(model)
    encoder.quantize(calibration_images)
    _release_memory()
    export_graph(encoder, {"pixels": test_image}, ["image"], path)
    return test_image, image_features


def _export_decoder(reference: ModelReference, image_features: Any, path: Path) -> tuple[list[int], Tensor]:
    """Return test tokens that include the image, and the original model's logits of the next token."""
    model = load_pretrained_model(reference, transformers.SmolVLMForConditionalGeneration)
    config, image_embeddings = model.config.text_config, image_features.pooler_output[0]
    first_token, *later_tokens = _TEST_TEXT_TOKENS
    tokens = [first_token, *[model.config.image_token_id] * len(image_embeddings), *later_tokens]
    expected = model(input_ids=torch.tensor([tokens]), mm_encoder_outputs={"image": image_features}).logits[0, -1]
    decoder = Decoder(model, CONTEXT_LENGTH)
    _release_memory()

    cached_count = 2  # torch.export treats sizes 0 and 1 as constants.
    cache_names = [f"{kind}_{layer}" for layer in range(config.num_hidden_layers) for kind in ("keys", "values")]
    inputs = {
        "tokens": torch.tensor(tokens),
        "image": image_embeddings,
        "length": torch.tensor([cached_count + len(tokens)], dtype=torch.int32),
        **{name: torch.zeros(1, config.num_key_value_heads, cached_count, config.head_dim) for name in cache_names},
    }
    output_names = ["logits", *(f"extended_{name}" for name in cache_names)]
    dynamic_shapes: list[Any] = [{0: Dim.DYNAMIC}, None, None, ({2: Dim.DYNAMIC},) * len(cache_names)]
    export_graph(decoder, inputs, output_names, path, dynamic_shapes)
    return tokens, expected
