"""Locating the generator's graphs: in the bundle, or else in the cache, where they are built on first need."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from agent.errors import NarratorError
from agent.model.bundle import Bundle, Manifest
from agent.utils.hub import ModelReference
from agent.utils.processes import run_in_subprocess
from agent.utils.system import get_available_memory, require_torch

GENERATOR_MODEL = ModelReference(
    "HuggingFaceTB/SmolVLM2-500M-Video-Instruct", "4cde9d208e19519c36917aa170fffc7e381aa0ad"
)
DECODER_GRAPH = "generator-decoder.onnx"
VISION_GRAPH = "generator-vision.onnx"
TOKENIZER_FILE = "generator-tokenizer.json"

_BUILD_WORKER = "exporters.upgrade_models.build_worker"
_BUILD_VERSION = 1
"""Increment it when the model or its graphs change."""
_BUILD_MEMORY_BYTES = 2e9
_REMEDY = (
    "Run `narrator export --upgrade-models --out DIR` on another machine with the full install and pass a copy of DIR "
    "to --bundle, or set upgrade.endpoint."
)


class CreateGenerator(BaseModel):
    directory: Path
    model: ModelReference
    manifest: Manifest
    """The template of the new directory's manifest, of which only `files` and `cosines` are ever read."""


def has_generator(bundle: Bundle) -> bool:
    return DECODER_GRAPH in bundle.manifest.files


def load_or_build_generator(bundle: Bundle, cache_dir: Path, *, background: bool = False) -> Bundle:
    """Return `bundle` if it has the generator, and otherwise the cached bundle that has nothing else. Blocks.

    With `background`, a build runs at low priority, so that it does not delay live cameras.
    """
    if has_generator(bundle):
        return bundle
    directory = cache_dir / "bundles" / f"generator-{_BUILD_VERSION}"
    with suppress(NarratorError):
        return Bundle.open(directory)
    require_torch("The bundle has no upgrade model, and building it", _REMEDY)
    if (available_bytes := get_available_memory()) < _BUILD_MEMORY_BYTES:
        raise NarratorError(
            f"Building the upgrade model needs {_BUILD_MEMORY_BYTES / 1e9:g} GB of memory once, and "
            f"{available_bytes / 1e9:.1f} GB is available. {_REMEDY}"
        )
    request = CreateGenerator(directory=directory, model=GENERATOR_MODEL, manifest=bundle.manifest)
    run_in_subprocess(_BUILD_WORKER, request, description="Building the upgrade model", background=background)
    return Bundle.open(directory)
