"""The interface of text-generating models: the bundled one, those that the settings name, or an endpoint's."""

from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from agent.config.upgrade import UpgradeSettings
from agent.utils.system import require_torch

if TYPE_CHECKING:
    from agent.model.bundle import Bundle


class TextGenerator(Protocol):
    """Methods block, and raise NarratorError on failure. The text that they return is untrusted."""

    def complete(self, prompt: str, max_tokens: int, prefill: str = "") -> str:
        """Return the language model's reply. A local model's reply starts with `prefill`, which fixes its format."""

    def describe(self, jpeg: bytes, prompt: str, max_tokens: int, prefill: str = "") -> str:
        """Return the vision model's reply about an image."""

    def prepare_models(self) -> None:
        """Download or build the models now instead of on first use."""

    def unload_models(self) -> bool:
        """Unload the models if they are too large to share memory with another model, and return whether they are."""


def create_generator(settings: UpgradeSettings, bundle: Bundle, cache_dir: Path) -> TextGenerator:
    """Models load on first use. Named local models import torch, so never call this in a narrating process."""
    if settings.endpoint:
        from agent.llm.openai_client import OpenAIClient

        return OpenAIClient(settings)
    if settings.names_local_model:
        require_torch(
            "A local upgrade.vision_model or upgrade.language_model",
            "Unset both to use the bundle's model, set upgrade.endpoint, or install torch and transformers.",
        )
        from agent.llm.local import LocalGenerator

        return LocalGenerator(settings)
    from agent.llm.bundled import BundledGenerator

    return BundledGenerator(bundle, cache_dir)
