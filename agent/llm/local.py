"""The local vision and language models that the settings name, run with transformers."""

import gc
import io
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from safetensors import safe_open

from agent.config.upgrade import UpgradeSettings
from agent.errors import NarratorError
from agent.llm.provisioning import GENERATOR_MODEL
from agent.llm.smolvlm import decode_tile, format_prompt
from agent.utils.hub import ModelReference, download_model
from agent.utils.system import release_heap_memory, supports_bf16

VISION_MODEL = GENERATOR_MODEL.name
LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_PINNED_REVISIONS = {
    VISION_MODEL: GENERATOR_MODEL.revision,
    LANGUAGE_MODEL: "a10cc1512eabd3dde888204e902eca88bddb4951",
}


class LocalGenerator:
    """Uses greedy decoding, so that the output is deterministic."""

    def __init__(self, settings: UpgradeSettings) -> None:
        self._vision_model = settings.vision_model or VISION_MODEL
        self._language_model = settings.language_model or LANGUAGE_MODEL
        self._device, self._dtype = _select_device()
        self._loaded_models: dict[str, tuple[Any, Any]] = {}
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()

    def prepare_models(self) -> None:
        for name in (self._vision_model, self._language_model):
            _get_model_directory(name)

    def unload_models(self) -> bool:
        """In fp32 SmolVLM2-500M and SmolLM2-360M fit in 3 GB only one at a time."""
        if low_memory := self._dtype == torch.float32:
            self._loaded_models.clear()
            gc.collect()
            release_heap_memory()
        return low_memory

    def complete(self, prompt: str, max_tokens: int, prefill: str = "") -> str:
        model, tokenizer = self._load_model(self._language_model, transformers.MODEL_FOR_CAUSAL_LM_MAPPING)
        text = _apply_chat_template(tokenizer, prompt) + prefill
        return prefill + self._generate_text(model, tokenizer, _tokenize(tokenizer, text), max_tokens)

    def describe(self, jpeg: bytes, prompt: str, max_tokens: int, prefill: str = "") -> str:
        model, tokenizer = self._load_model(self._vision_model, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
        if model.config.model_type == "smolvlm":
            inputs = _build_smolvlm_inputs(model.config, tokenizer, jpeg, prompt, prefill)
        else:
            processor = transformers.AutoProcessor.from_pretrained(_get_model_directory(self._vision_model))
            text = _apply_chat_template(processor, [{"type": "image"}, {"type": "text", "text": prompt}]) + prefill
            inputs = processor(images=Image.open(io.BytesIO(jpeg)).convert("RGB"), text=text, return_tensors="pt")
        return prefill + self._generate_text(model, tokenizer, inputs, max_tokens)

    def _generate_text(self, model: Any, tokenizer: Any, inputs: Any, max_tokens: int) -> str:
        inputs = transformers.BatchFeature(dict(inputs)).to(device=self._device, dtype=self._dtype)
        with torch.inference_mode():
            tokens = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
        return str(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))

    def _load_model(self, name: str, model_classes: Any) -> tuple[Any, Any]:
        if name not in self._loaded_models:
            self.unload_models()
            directory = _get_model_directory(name)
            try:
                model = _read_model(directory, model_classes, self._dtype).to(self._device)
                self._loaded_models[name] = model, transformers.AutoTokenizer.from_pretrained(directory)
            except (OSError, ValueError, KeyError, ImportError) as error:
                cause = str(error).strip().partition("\n")[0][:200]
                raise NarratorError(f"Cannot load {name}: {cause}. Check that it is a model of that kind.") from None
        return self._loaded_models[name]


def _select_device() -> tuple[str, torch.dtype]:
    if torch.cuda.is_available():
        return "cuda", torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return "cpu", torch.bfloat16 if supports_bf16() else torch.float32


def _get_model_directory(name: str) -> Path:
    return download_model(ModelReference(str(Path(name).expanduser()), _PINNED_REVISIONS.get(name, "main")))


def _read_model(directory: Path, model_classes: Any, dtype: torch.dtype) -> Any:
    """Load tensor by tensor. Given a directory, transformers would hold the fp32 file and its bf16 copy in memory."""
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    with ExitStack() as stack:
        files: Sequence[Any] = [
            stack.enter_context(safe_open(path, "pt", backend="pread")) for path in directory.glob("model*.safetensors")
        ]
        weights = {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118
        if not weights:
            raise ValueError("it has no safetensors")
        model = model_classes[type(config)].from_pretrained(None, config=config, state_dict=weights, dtype=dtype)
    if (directory / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(directory)
    return model.eval()


def _apply_chat_template(processor: Any, content: object) -> str:
    messages = [{"role": "user", "content": content}]
    # A hybrid reasoning model would spend the few tokens that it is allowed on reasoning.
    return str(
        processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, enable_thinking=False)
    )


def _tokenize(tokenizer: Any, text: str) -> Any:
    return tokenizer(text, add_special_tokens=False, return_tensors="pt")


def _build_smolvlm_inputs(config: Any, tokenizer: Any, jpeg: bytes, prompt: str, prefill: str) -> Any:
    size = config.vision_config.image_size
    image_token_count = (size // config.vision_config.patch_size // config.scale_factor) ** 2
    return {
        **_tokenize(tokenizer, format_prompt(prompt, prefill, image_token_count)),
        "pixel_values": torch.tensor(decode_tile(jpeg, size)).permute(2, 0, 1)[None, None] / 127.5 - 1,
    }
