"""The retrieval head: a causal language model that maps an image embedding and recent narrations to query vectors."""

import warnings
from pathlib import Path
from typing import Any, cast

import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from torch import Tensor, nn

from agent.errors import NarratorError
from agent.model.calibration import RetrievalCalibration
from agent.model.head import QUERIES
from agent.model.image_encoder import GLOBAL_VIEW, HAND_VIEW
from agent.utils.hub import ModelReference, download_model
from exporters.pretrained import load_pretrained_model

WEIGHTS_FORMAT_VERSION = 2
_QUERY_PROMPTS = {"current": " now", "next": " next", "previous": " before", "scene": " overall"}
# Each query's weight on the zero-shot logits. Adjacent actions mostly involve the objects that are visible now.
_ZERO_SHOT_WEIGHTS = {"current": 1.0, "next": 0.6, "previous": 0.6, "scene": 1.0}
_LORA_RANK = 8


class Head(nn.Module):
    """A LoRA-adapted backbone that reads `[recent narrations] [expected embedding] [query tokens]` in one pass.

    A retrieval vector concatenates the scaled image embedding, which is fixed, and a zero-initialized residual in the
    sentence embedding space. No weight depends on a narration, so the head works with any vocabulary.
    In shapes, B is the batch size, Q the query count, V visual_dim, S sentence_dim and H the backbone's hidden size.
    """

    def __init__(
        self, backbone: ModelReference, sentence_dim: int, logit_scale: float = RetrievalCalibration().logit_scale
    ) -> None:
        super().__init__()
        model = load_pretrained_model(backbone, attn_implementation="eager")
        token_embeddings = model.get_input_embeddings().weight.detach()
        tokenizer = Tokenizer.from_file(str(download_model(backbone) / "tokenizer.json"))
        prompt_ids = [tokenizer.encode(_QUERY_PROMPTS[query], add_special_tokens=False).ids for query in QUERIES]
        hidden_dim = token_embeddings.shape[1]
        self.token_embedding_std = float(token_embeddings.std())
        self.query_embeddings = nn.Parameter(torch.stack([token_embeddings[ids].mean(0) for ids in prompt_ids]))
        self.input_projection = nn.Linear(sentence_dim, hidden_dim)
        nn.init.normal_(self.input_projection.weight)
        lora_config = peft.LoraConfig(r=_LORA_RANK, lora_alpha=2 * _LORA_RANK, target_modules="all-linear")
        with warnings.catch_warnings(action="ignore"):  # peft warns about GPT-2's transposed weights, and handles them.
            self.backbone: Any = peft.get_peft_model(model, lora_config)
        # A few outlier channels dominate the hidden states; standardization lets the other channels contribute.
        self.norm = nn.BatchNorm1d(len(QUERIES) * hidden_dim, affine=False)
        self.output_projection = nn.Linear(hidden_dim, sentence_dim)
        nn.init.zeros_(self.output_projection.weight)
        nn.init.zeros_(self.output_projection.bias)
        self.logit_scale = nn.Buffer(torch.tensor([[logit_scale * _ZERO_SHOT_WEIGHTS[query]] for query in QUERIES]))
        self.residual_scale = nn.Buffer(torch.ones(len(QUERIES), 1))
        frozen_keys = {key for key, parameter in self.named_parameters() if not parameter.requires_grad}
        self._weight_keys = self.state_dict().keys() - frozen_keys

    def forward(self, image_embeddings: Tensor, context: Tensor) -> Tensor:
        """Map `image_embeddings` (B, 2, V) and `context` (B, HISTORY_LENGTH + 1, S) to vectors (B, Q, V + S)."""
        return self.build_retrieval_vectors(image_embeddings, self.run_backbone(self.embed_inputs(context)))

    def embed_inputs(self, context: Tensor) -> Tensor:
        context_tokens = self.token_embedding_std * self.input_projection(context)
        return torch.cat([context_tokens, self.query_embeddings.expand(context.shape[0], -1, -1)], 1)

    def run_backbone(self, input_embeddings: Tensor) -> Tensor:
        """Return the last hidden state at each query token, shape (B, Q, H)."""
        return compute_hidden_states(self.backbone, input_embeddings)[:, -len(QUERIES) :]

    def build_retrieval_vectors(self, image_embeddings: Tensor, hidden_states: Tensor) -> Tensor:
        views = [image_embeddings[:, GLOBAL_VIEW if query == "scene" else HAND_VIEW] for query in QUERIES]
        residual = self.output_projection(self.norm(hidden_states.flatten(1).float()).view(hidden_states.shape))
        return torch.cat([self.logit_scale * torch.stack(views, 1), self.residual_scale * residual], -1)

    def save_weights(self, path: Path) -> None:
        """Save the trainable parameters and the buffers, with matrices in fp16."""
        state = {name: tensor for name, tensor in self.state_dict().items() if name in self._weight_keys}
        state |= {name: tensor.half() for name, tensor in state.items() if tensor.ndim > 1}
        save_file(state, path, {"format": str(WEIGHTS_FORMAT_VERSION)})

    def load_weights(self, path: Path) -> None:
        """Load a file from `save_weights`. Raises NarratorError unless it has exactly this head's tensors."""
        remedy = "Delete it if it is in the cache directory, and otherwise reinstall vlog-narrator."
        try:
            with safe_open(path, "pt") as file:
                version = (file.metadata() or {}).get("format")
            state = load_file(path)
        except (OSError, SafetensorError) as error:
            raise NarratorError(f"Cannot read the head weights {path}: {error}. {remedy}") from None
        if version != str(WEIGHTS_FORMAT_VERSION):
            raise NarratorError(f"{path} has format {version}, not {WEIGHTS_FORMAT_VERSION}. {remedy}")
        if missing_keys := self._weight_keys - state.keys():
            raise NarratorError(f"{path} lacks the tensor {min(missing_keys)}. {remedy}")
        expected_state = self.state_dict()
        for key, tensor in state.items():
            if key not in self._weight_keys or tensor.shape != expected_state[key].shape:
                raise NarratorError(f"{path} belongs to another head: the tensor {key} does not fit. {remedy}")
            if not tensor.isfinite().all():
                raise NarratorError(f"{path} has non-finite values in the tensor {key}. {remedy}")
        del state["logit_scale"]  # It depends on the image encoder, so the constructor's value is kept.
        self.load_state_dict(state, strict=False)


def compute_hidden_states(backbone: Any, input_embeddings: Tensor) -> Tensor:
    """Run a causal language model on `input_embeddings` (B, T, H), and return its last hidden states (B, T, H)."""
    # An explicit mask exports as a constant. The model's own depends on B, through operators that run only on a CPU.
    token_count = input_embeddings.shape[1]
    mask = torch.full((1, 1, token_count, token_count), -1e9, device=input_embeddings.device).triu(1)
    output = backbone(inputs_embeds=input_embeddings, attention_mask=mask, use_cache=False)
    return cast(Tensor, output.last_hidden_state)


def get_packaged_weights_path(backbone: ModelReference) -> Path:
    return Path(__file__).parents[1] / "heads" / f"{backbone.name.rpartition('/')[2]}.safetensors"
