"""SmolVLM, reimplemented on the same weights so that it exports as two compact 8-bit graphs."""

from typing import Any

import torch
from torch import Tensor, nn

from agent.utils.system import release_heap_memory
from exporters.onnx_export.quantization import (
    BlockwiseInt8Linear,
    Int8Embedding,
    collect_activation_maxima,
    quantize_blockwise,
)
from exporters.onnx_export.towers import TransformerBlock


class VisionEncoder(nn.Module):
    """Maps a uint8 image `(1, size, size, 3)` to the embeddings of its image tokens, `(image_token_count, width)`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        vision = model.model.vision_model
        self.patches = vision.embeddings.patch_embedding
        self.positions = vision.embeddings.position_embedding.weight
        self.blocks: Any = nn.Sequential(*(TransformerBlock(layer) for layer in vision.encoder.layers))
        self.norm, self.connector = vision.post_layernorm, model.model.connector

    def forward(self, pixels: Tensor) -> Tensor:
        patches = self.patches(pixels.permute(0, 3, 1, 2) / 127.5 - 1).flatten(2).transpose(1, 2)
        return self.connector(self.norm(self.blocks(patches + self.positions)))[0]  # type: ignore[no-any-return]

    def quantize(self, calibration_images: Tensor) -> None:
        """Quantize in place. This also modifies the weights of the source model."""
        maxima = collect_activation_maxima(self, calibration_images)
        for block in self.blocks:
            block.quantize(maxima)
        quantize_blockwise(self.connector)


def _fuse_projections(*layers: nn.Linear) -> BlockwiseInt8Linear:
    return BlockwiseInt8Linear(torch.cat([layer.weight for layer in layers]), None)


class DecoderBlock(nn.Module):
    """A Llama layer. One operator applies the rotary embedding, extends the key-value cache and attends."""

    def __init__(self, layer: Any, config: Any) -> None:
        super().__init__()
        attention, mlp = layer.self_attn, layer.mlp
        self.attention_norm, self.mlp_norm = layer.input_layernorm, layer.post_attention_layernorm
        self.qkv = _fuse_projections(attention.q_proj, attention.k_proj, attention.v_proj)
        self.out, self.gate, self.up, self.down = (
            BlockwiseInt8Linear(linear.weight, None)
            for linear in (attention.o_proj, mlp.gate_proj, mlp.up_proj, mlp.down_proj)
        )
        self.attributes = {
            "num_heads": config.num_attention_heads,
            "kv_num_heads": config.num_key_value_heads,
            "do_rotary": 1,
        }

    def forward(self, x: Tensor, keys: Tensor, values: Tensor, *position_inputs: Tensor) -> tuple[Tensor, ...]:
        cache_shape = (*keys.shape[:2], keys.shape[2] + x.shape[1], keys.shape[3])
        attended, keys, values = torch.onnx.ops.symbolic_multi_out(
            "com.microsoft::GroupQueryAttention",
            (self.qkv(self.attention_norm(x)), None, None, keys, values, *position_inputs),
            self.attributes,
            dtypes=[x.dtype] * 3,
            shapes=(x.shape, cache_shape, cache_shape),
            version=1,
        )
        x = x + self.out(attended)
        normalized = self.mlp_norm(x)
        return x + self.down(nn.functional.silu(self.gate(normalized)) * self.up(normalized)), keys, values


class Decoder(nn.Module):
    """One step of generation, in 8 bits. It cannot run in PyTorch."""

    def __init__(self, model: Any, context_length: int) -> None:
        super().__init__()
        text = model.model.text_model
        self.image_token_id: int = model.config.image_token_id
        # The largest matrix is quantized first, while the least memory is in use.
        self.norm, self.head = text.norm, BlockwiseInt8Linear(model.lm_head.weight, None)
        self.embedding = Int8Embedding(text.embed_tokens)
        self.blocks = nn.ModuleList()
        for layer in text.layers:
            release_heap_memory()  # Quantization's temporary tensors fragment the heap.
            self.blocks.append(DecoderBlock(layer, text.config))
        angles = torch.outer(torch.arange(context_length), text.rotary_emb.inv_freq)
        self.cosines, self.sines = nn.Buffer(angles.cos()), nn.Buffer(angles.sin())

    def forward(self, tokens: Tensor, image: Tensor, length: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        """Return the next token's logits, `(vocabulary_size,)`, followed by the extended `cache`.

        Args:
            tokens: Shape `(new_token_count,)`.
            image: The output of `VisionEncoder`, whose rows replace the image tokens in order.
            length: The number of cached and new tokens, as int32 of shape `(1,)`.
            cache: Each layer's keys and values, of shape `(1, key_value_heads, cached_token_count, head_dim)`.
        """
        is_image = tokens == self.image_token_id
        image_rows = nn.functional.embedding((is_image.long().cumsum(0) - 1).clamp(min=0), image)
        x = torch.where(is_image[:, None], image_rows, self.embedding(tokens))[None]
        position_inputs = (length - 1, length, self.cosines, self.sines)
        extended_cache: list[Tensor] = []
        for block, keys, values in zip(self.blocks, cache[::2], cache[1::2], strict=True):
            x, *layer_cache = block(x, keys, values, *position_inputs)
            extended_cache += layer_cache
        return self.head(self.norm(x[:, -1]))[0], *extended_cache
