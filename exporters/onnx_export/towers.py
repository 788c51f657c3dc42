"""The frozen encoders. SigLIP's towers are reimplemented on the same weights, so that they export as compact graphs."""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from exporters.onnx_export.quantization import (
    Int8Attention,
    Int8Embedding,
    Int8Linear,
    collect_activation_maxima,
    replace_layers,
    smooth_outlier_channels,
)

# A Gaussian over the usual position (y, x) of a wearer's hands, in fractions of the image size.
_HAND_POSITION = (0.75, 0.5)
_HAND_POSITION_STD = 0.3


def create_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = nn.Parameter(weight.detach()), nn.Parameter(bias.detach())
    return layer


class Attention(nn.Module):
    """Self-attention, up to its output projection."""

    def __init__(self, attention: Any) -> None:
        super().__init__()
        parts = (attention.q_proj, attention.k_proj, attention.v_proj)
        self.head_count: int = attention.num_heads
        self.qkv = create_linear(torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts]))

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(x).split([x.shape[-1]] * 3, -1)
        query, key, value = (part.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for part in parts)
        return functional.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2)


class TransformerBlock(nn.Module):
    def __init__(self, layer: Any, *, last_token_only: bool = False) -> None:
        super().__init__()
        self.last_token_only = last_token_only
        self.attention_norm, self.mlp_norm = layer.layer_norm1, layer.layer_norm2
        self.attention: Any = Attention(layer.self_attn)
        self.gelu = nn.GELU("tanh")
        self.out, self.up, self.down = layer.self_attn.out_proj, layer.mlp.fc1, layer.mlp.fc2

    def forward(self, x: Tensor) -> Tensor:
        attended = self.attention(self.attention_norm(x))
        if self.last_token_only:
            x, attended = x[:, -1:], attended[:, -1:]
        x = x + self.out(attended)
        return x + self.down(self.gelu(self.up(self.mlp_norm(x))))  # type: ignore[no-any-return]

    def quantize(self, maxima: dict[nn.Module, Tensor]) -> None:
        qkv = self.attention.qkv
        for producer, consumer in ((self.attention_norm, qkv), (qkv, self.out), (self.mlp_norm, self.up)):
            smooth_outlier_channels(producer, consumer, maxima[consumer])
        self.attention = Int8Attention(qkv, self.attention.head_count)
        self.out, self.up, self.down = Int8Linear(self.out), Int8Linear(self.up), Int8Linear(self.down, per_token=True)
        # ONNX Runtime computes the exact form faster, and the two differ by far less than one 8-bit step.
        self.gelu = nn.GELU()


class DualViewPooling(nn.Module):
    """Attention pooling for two views: unchanged, and with an attention bias toward the hands.

    The query is a constant, so the key projection folds into it, and values are pooled before they are projected.
    """

    def __init__(self, head: Any, grid: int) -> None:
        super().__init__()
        attention = head.attention
        to_query, to_key, to_value = attention.in_proj_weight.detach().unflatten(0, (3, attention.num_heads, -1))
        query_bias, _, value_bias = attention.in_proj_bias.detach().unflatten(0, (3, attention.num_heads, -1))
        query = (to_query @ head.probe.detach().flatten() + query_bias) / attention.head_dim**0.5
        self.probes = nn.Buffer(torch.einsum("hd,hdw->wh", query, to_key).contiguous())
        self.to_value = nn.Buffer(to_value.transpose(1, 2).contiguous())
        self.value_bias = nn.Buffer(value_bias.flatten().clone())
        self.out, self.norm, self.mlp = attention.out_proj, head.layernorm, head.mlp
        coordinates = (torch.arange(grid) + 0.5) / grid
        distances = (torch.cartesian_prod(coordinates, coordinates) - torch.tensor(_HAND_POSITION)).square().sum(1)
        self.attention_bias = nn.Buffer(
            torch.stack([torch.zeros(grid * grid), -distances / (2 * _HAND_POSITION_STD**2)])
        )

    def forward(self, x: Tensor) -> Tensor:
        # Shape (batch, heads, views, tokens).
        weights = ((x @ self.probes).transpose(1, 2)[:, :, None] + self.attention_bias).softmax(-1)
        pooled = (weights.flatten(1, 2) @ x).unflatten(1, (-1, 2))
        x = self.out((pooled @ self.to_value).transpose(1, 2).flatten(2) + self.value_bias)
        return x + self.mlp(self.norm(x))  # type: ignore[no-any-return]


class ImageTower(nn.Module):
    """Maps uint8 images `(N, size, size, 3)` to the global and the hand view, `(N, 2, visual_dim)`."""

    def __init__(self, vision: Any) -> None:
        super().__init__()
        patches = vision.embeddings.patch_embedding
        self.patch_size: int = vision.config.patch_size
        self.grid_size: int = vision.config.image_size // self.patch_size
        self.patches = create_linear(patches.weight.permute(0, 2, 3, 1).flatten(1), patches.bias)
        self.positions = vision.embeddings.position_embedding.weight
        self.blocks = nn.Sequential(*(TransformerBlock(layer) for layer in vision.encoder.layers))
        self.norm, self.pooling = vision.post_layernorm, DualViewPooling(vision.head, self.grid_size)

    def forward(self, pixels: Tensor) -> Tensor:
        grid, patch = self.grid_size, self.patch_size
        rows = pixels[:, : grid * patch, : grid * patch].reshape(-1, grid, patch, grid, patch * 3)
        x = rows.transpose(2, 3).reshape(-1, grid * grid, patch * patch * 3).to(self.positions.dtype) / 127.5 - 1
        return self.pooling(self.norm(self.blocks(self.patches(x) + self.positions))).float()  # type: ignore[no-any-return]


class TextTower(nn.Module):
    """Maps padded token ids `(N, 64)` to embeddings `(N, visual_dim)`."""

    def __init__(self, text: Any) -> None:
        super().__init__()
        layers = text.encoder.layers
        self.tokens = text.embeddings.token_embedding
        self.positions = text.embeddings.position_embedding.weight
        self.blocks = nn.Sequential(*(TransformerBlock(layer, last_token_only=layer is layers[-1]) for layer in layers))
        self.norm, self.head = text.final_layer_norm, text.head

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.tokens(tokens) + self.positions)[:, -1]))  # type: ignore[no-any-return]


class SentenceEncoder(nn.Module):
    """Maps token ids and their mask, both `(N, length)`, to sum-pooled embeddings `(N, sentence_dim)`."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.encoder(input_ids=tokens, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1)


def quantize_tower(tower: ImageTower | TextTower, sample: Tensor, fp32_block_count: int = 0) -> None:
    """Quantize in place, calibrated on `sample`. This also modifies the weights of the tower's source model.

    The first `fp32_block_count` blocks stay in fp32.
    """
    maxima = collect_activation_maxima(tower, sample)
    for block in list(tower.blocks)[fp32_block_count:]:
        cast(TransformerBlock, block).quantize(maxima)
    replace_layers(tower, lambda layer: Int8Embedding(layer) if isinstance(layer, nn.Embedding) else None)
