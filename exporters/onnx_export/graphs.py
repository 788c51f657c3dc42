"""Exporting each model as an ONNX graph.

Every function checks its graph against PyTorch fp32, and returns `{file name: lowest cosine}` for the manifest.
"""

import logging
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import skimage.data
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.export import Dim

from agent.errors import NarratorError
from agent.media.frames import Frame
from agent.model import bundle
from agent.model.head import HISTORY_LENGTH
from agent.model.image_encoder import GLOBAL_VIEW
from agent.model.presets import CAPTION_TEMPLATE
from agent.model.sessions import create_session
from agent.utils.arrays import l2_normalize
from agent.utils.hub import ModelReference, download_model
from agent.vocabulary.normalization import format_caption
from exporters.onnx_export.quantization import quantize_blockwise
from exporters.onnx_export.towers import ImageTower, SentenceEncoder, TextTower, quantize_tower
from exporters.pretrained import load_pretrained_model

MIN_COSINE = 0.98
_SIGLIP_SEQUENCE_LENGTH = 64
_DYNAMIC_BATCH = {0: Dim.DYNAMIC}


@torch.no_grad()
def export_int8_image_encoder(siglip: ModelReference, directory: Path, fp32_block_count: int = 0) -> dict[str, float]:
    """Write the CPU graph, and the mean image embedding."""
    tower, test_images, expected = _load_image_tower(siglip)
    data = skimage.data
    photographs = [data.astronaut(), data.rocket(), data.camera(), data.grass(), data.brick()]
    calibration_images = resize_photographs(photographs, test_images.shape[1])
    global_views = tower(torch.cat([calibration_images, test_images]))[:, GLOBAL_VIEW].numpy()
    np.save(directory / bundle.MEAN_IMAGE_FILE, l2_normalize(global_views).mean(axis=0))
    quantize_tower(tower, calibration_images, fp32_block_count)
    export_graph(tower, {"pixels": test_images[:1]}, ["views"], directory / bundle.IMAGE_GRAPH)
    return _check_image_graph(directory / bundle.IMAGE_GRAPH, test_images, expected)


@torch.no_grad()
def export_fp16_image_encoder(siglip: ModelReference, directory: Path) -> dict[str, float]:
    """Write the GPU graph."""
    tower, test_images, expected = _load_image_tower(siglip)
    path = directory / bundle.FP16_IMAGE_GRAPH
    export_graph(tower.half(), {"pixels": test_images}, ["views"], path, [_DYNAMIC_BATCH])
    return _check_image_graph(path, test_images, expected)


@torch.no_grad()
def export_text_encoder(siglip: ModelReference, narrations: Sequence[str], directory: Path) -> dict[str, float]:
    """Write SigLIP's text graph and tokenizer. `narrations` is split into calibration and test halves."""
    tokenizer = Tokenizer.from_file(str(download_model(siglip) / "tokenizer.json"))
    # SigLIP 2 has a padding token, and SigLIP 1 pads with its end-of-sequence token.
    pad_token = "<pad>" if tokenizer.token_to_id("<eos>") is not None else "</s>"
    tokenizer.enable_padding(
        length=_SIGLIP_SEQUENCE_LENGTH, pad_id=tokenizer.token_to_id(pad_token), pad_token=pad_token
    )
    tokenizer.enable_truncation(_SIGLIP_SEQUENCE_LENGTH)
    tokenizer.save(str(directory / bundle.TEXT_TOKENIZER_FILE), pretty=False)
    encodings = tokenizer.encode_batch([format_caption(narration, CAPTION_TEMPLATE) for narration in narrations])
    calibration_tokens, test_tokens = torch.tensor([encoding.ids for encoding in encodings]).chunk(2)
    model = load_pretrained_model(siglip, transformers.SiglipTextModel)
    expected = model(input_ids=test_tokens).pooler_output
    tower = TextTower(model)
    quantize_tower(tower, calibration_tokens)
    return _export_and_check(tower, {"tokens": test_tokens}, expected, directory / bundle.TEXT_GRAPH, _DYNAMIC_BATCH)


@torch.no_grad()
def export_sentence_encoder(reference: ModelReference, narrations: Sequence[str], directory: Path) -> dict[str, float]:
    """Write the sentence encoder's graph and tokenizer."""
    tokenizer = Tokenizer.from_file(str(download_model(reference) / "tokenizer.json"))
    tokenizer.enable_padding()
    tokenizer.save(str(directory / bundle.SENTENCE_TOKENIZER_FILE), pretty=False)
    encodings = tokenizer.encode_batch(list(narrations))
    inputs = {
        "tokens": torch.tensor([encoding.ids for encoding in encodings]),
        "mask": torch.tensor([encoding.attention_mask for encoding in encodings]),
    }
    model = SentenceEncoder(load_pretrained_model(reference))
    expected = model(*inputs.values())
    quantize_blockwise(model)
    dynamic_axes = {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    return _export_and_check(model, inputs, expected, directory / bundle.SENTENCE_GRAPH, dynamic_axes)


@torch.no_grad()
def export_head(head: Any, sample_rows: Tensor, visual_dim: int, directory: Path) -> dict[str, float]:
    """Write the head's graph. `head` is quantized in place, and cannot run afterwards.

    `sample_rows`, of shape `(N > HISTORY_LENGTH, visual_dim + sentence_dim)`, supplies the inputs of the check.
    """
    # The batch has two items, because tracing treats a dimension of size 1 as static.
    batch = torch.stack([sample_rows, sample_rows.flip(0)])[:, : HISTORY_LENGTH + 1]
    inputs = {"look": batch[:, :2, :visual_dim], "context": batch[..., visual_dim:]}
    expected = head.eval()(*inputs.values())
    if hasattr(head.backbone, "merge_and_unload"):
        head.backbone = head.backbone.merge_and_unload()
    quantize_blockwise(head.backbone)
    return _export_and_check(head, inputs, expected, directory / bundle.HEAD_GRAPH, _DYNAMIC_BATCH)


def _load_image_tower(siglip: ModelReference) -> tuple[ImageTower, Tensor, Tensor]:
    """Return the tower, test images of shape `(3, size, size, 3)`, and the original model's embeddings of them."""
    model = load_pretrained_model(siglip, transformers.SiglipVisionModel)
    photographs = [skimage.data.coffee(), skimage.data.chelsea(), skimage.data.stereo_motorcycle()[0]]
    images = resize_photographs(photographs, model.config.image_size)
    expected = model(pixel_values=images.permute(0, 3, 1, 2) / 127.5 - 1).pooler_output
    return ImageTower(model), images, expected


def resize_photographs(photographs: Sequence[Any], size: int) -> Tensor:
    """Return RGB or grayscale `photographs` as uint8 images of shape `(N, size, size, 3)`."""
    rgb_images = [pixels if pixels.ndim == 3 else np.dstack([pixels] * 3) for pixels in photographs]
    return torch.from_numpy(np.stack([Frame.from_rgb(pixels).to_rgb(size, size) for pixels in rgb_images]))


def export_graph(
    model: nn.Module,
    inputs: dict[str, Tensor],
    output_names: Sequence[str],
    path: Path,
    dynamic_shapes: Sequence[dict[int, Any] | None] | None = None,
) -> None:
    """Write `model` to `path`. `dynamic_shapes` has the dynamic axes of each of `inputs`."""
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            model.eval(),
            tuple(tensor.contiguous() for tensor in inputs.values()),
            path,
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=list(dynamic_shapes) if dynamic_shapes else None,
            opset_version=20,
            verbose=False,
        )


def _export_and_check(
    model: nn.Module,
    inputs: dict[str, Tensor],
    expected: Tensor,
    path: Path,
    dynamic_axes: dict[int, Any] | None = None,
) -> dict[str, float]:
    export_graph(model, inputs, ["vectors"], path, [dynamic_axes] * len(inputs) if dynamic_axes else None)
    (actual,) = create_session(path).run(None, {name: tensor.contiguous().numpy() for name, tensor in inputs.items()})
    return check_cosine(path.name, actual, expected)


def _check_image_graph(path: Path, images: Tensor, expected: Tensor) -> dict[str, float]:
    session = create_session(path)
    actual = np.stack([session.run(None, {"pixels": image[None]})[0][0, GLOBAL_VIEW] for image in images.numpy()])
    return check_cosine(path.name, actual, expected)


def check_cosine(name: str, actual: Any, expected: Tensor) -> dict[str, float]:
    """Return `{name: lowest cosine}` along the last axis. Raises NarratorError below `MIN_COSINE`."""
    cosine = float(nn.functional.cosine_similarity(torch.from_numpy(actual), expected, dim=-1).min())
    if not cosine >= MIN_COSINE:  # Also true for NaN.
        raise NarratorError(
            f"{name} has cosine {cosine:.3f} to PyTorch, below the minimum of {MIN_COSINE}. Try another ONNX Runtime."
        )
    return {name: round(cosine, 4)}
