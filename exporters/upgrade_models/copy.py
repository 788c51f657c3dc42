"""Adding the generator to a bundle. This module does not import torch."""

import shutil
from pathlib import Path

from agent.llm.provisioning import has_generator
from agent.model.bundle import Bundle
from exporters.bundle.staging import extend_bundle, lock_directory


def add_generator(generator: Bundle, bundle_directory: Path) -> None:
    """Copy the files of the cached `generator` into the bundle at `bundle_directory`, unless that has a generator."""
    if has_generator(Bundle.open(bundle_directory)):
        return
    generator.verify()
    with lock_directory(bundle_directory), extend_bundle(Bundle.open(bundle_directory)) as (staging, manifest):
        for name in generator.manifest.files:
            shutil.copyfile(generator.directory / name, staging / name)
        manifest.cosines |= generator.manifest.cosines
