"""The `[model]` settings."""

from typing import Literal

from pydantic import Field

from agent.config.section import SettingsSection, UserPath

Device = Literal["auto", "cpu", "cuda", "tensorrt"]
Preset = Literal["base", "paper"]
RerankerChoice = Literal["auto", "large", "none"]


class ModelSettings(SettingsSection):
    preset: Preset = "base"
    """The models that the cached bundle is built from."""
    bundle: UserPath | None = None
    """A directory from `narrator export` or `narrator train`, used instead of the cached bundle."""
    device: Device = "auto"
    """Where the image encoder runs; `auto` tries TensorRT, then CUDA, then the CPU."""
    reranker: RerankerChoice = "auto"
    """`large` rescores the best narrations with SigLIP 2 large; `auto` does so on a GPU, if the bundle has it."""
    threads: int | None = Field(default=None, ge=1, le=256)
    """The number of CPU inference threads; by default the available cores, up to four."""
    idle_seconds: float = Field(default=20, ge=0, le=86_400)
    """The open narration ends after this many seconds without motion; 0 disables that."""
    min_confidence: float | None = Field(default=None, ge=0, le=1)
    """The finest narration with at least this confidence is published, or none; by default the bundle's, 0.5."""
