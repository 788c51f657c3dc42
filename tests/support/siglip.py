"""A tiny SigLIP with random weights, saved in the Hugging Face layout."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from agent.utils.hub import ModelReference

TOKENS = "<pad> <eos> <unk> a person drink coffee pet cat ride motorcycle juggle torches".split()  # noqa: SIM905


def write_siglip(directory):
    options = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.SiglipConfig(
        text_config=options | {"vocab_size": len(TOKENS), "bos_token_id": 1, "eos_token_id": 1},
        vision_config=options | {"image_size": 32, "patch_size": 16},
    )
    torch.manual_seed(0)
    transformers.SiglipModel(config).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({token: index for index, token in enumerate(TOKENS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(directory / "tokenizer.json"))
    return ModelReference(str(directory), "local")
