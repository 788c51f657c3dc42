"""The bundle's SmolVLM2 in 8 bits, run with ONNX Runtime. Its decoder also serves as the language model."""

from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer

from agent.errors import NarratorError
from agent.llm.provisioning import DECODER_GRAPH, TOKENIZER_FILE, VISION_GRAPH, load_or_build_generator
from agent.llm.smolvlm import END_TOKEN, decode_tile, format_prompt
from agent.model.bundle import Bundle
from agent.model.sessions import create_session
from agent.utils.arrays import FloatArray

CONTEXT_LENGTH = 2048


class DecoderSession:
    """The graph of `exporters.upgrade_models.modules.Decoder`."""

    def __init__(self, path: Path) -> None:
        self._session = create_session(path)
        inputs = self._session.get_inputs()
        self._input_names = [node.name for node in inputs]
        _, image, _, *cache = (node.shape for node in inputs)
        self._no_image = np.zeros(image, np.float32)
        self.empty_cache = [np.zeros((1, head_count, 0, dim), np.float32) for _, head_count, _, dim in cache]

    def run_step(
        self, tokens: list[int], cache: list[FloatArray], image: FloatArray | None = None
    ) -> tuple[FloatArray, list[FloatArray]]:
        """Return the logits of the token after `tokens`, and the key-value `cache` extended by `tokens`."""
        length = np.array([cache[0].shape[2] + len(tokens)], np.int32)
        inputs = [np.array(tokens, np.int64), self._no_image if image is None else image, length, *cache]
        logits, *cache = self._session.run(None, dict(zip(self._input_names, inputs, strict=True)))
        return logits, cache


class BundledGenerator:
    """Uses greedy decoding, so that the output is deterministic. Each graph loads on first use."""

    def __init__(self, bundle: Bundle, cache_dir: Path) -> None:
        self._bundle = bundle
        self._cache_dir = cache_dir
        self._image_cache: dict[bytes, FloatArray] = {}

    def prepare_models(self) -> None:
        load_or_build_generator(self._bundle, self._cache_dir, background=True)

    def unload_models(self) -> bool:
        return False

    def complete(self, prompt: str, max_tokens: int, prefill: str = "") -> str:
        return prefill + self._generate_text(format_prompt(prompt, prefill), max_tokens)

    def describe(self, jpeg: bytes, prompt: str, max_tokens: int, prefill: str = "") -> str:
        image = self._encode_image(jpeg)
        return prefill + self._generate_text(format_prompt(prompt, prefill, len(image)), max_tokens, image)

    def _encode_image(self, jpeg: bytes) -> FloatArray:
        """The last result is cached, because the `detail` query describes one image twice."""
        if jpeg not in self._image_cache:
            size = self._vision_session.get_inputs()[0].shape[1]
            self._image_cache = {jpeg: self._vision_session.run(None, {"pixels": decode_tile(jpeg, size)[None]})[0]}
        return self._image_cache[jpeg]

    def _generate_text(self, text: str, max_tokens: int, image: FloatArray | None = None) -> str:
        tokens = self._tokenizer.encode(text, add_special_tokens=False).ids
        if len(tokens) + max_tokens > CONTEXT_LENGTH:
            raise NarratorError(f"The prompt is over the language model's limit of {CONTEXT_LENGTH} tokens.")
        end_token, cache = self._tokenizer.token_to_id(END_TOKEN), self._decoder.empty_cache
        reply: list[int] = []
        while len(reply) < max_tokens and reply[-1:] != [end_token]:
            logits, cache = self._decoder.run_step(reply[-1:] or tokens, cache, image)
            reply.append(int(logits.argmax()))
        return str(self._tokenizer.decode(reply))

    @cached_property
    def _directory(self) -> Path:
        return load_or_build_generator(self._bundle, self._cache_dir).directory

    @cached_property
    def _tokenizer(self) -> Any:
        return Tokenizer.from_file(str(self._directory / TOKENIZER_FILE))

    @cached_property
    def _vision_session(self) -> Any:
        return create_session(self._directory / VISION_GRAPH)

    @cached_property
    def _decoder(self) -> DecoderSession:
        return DecoderSession(self._directory / DECODER_GRAPH)
