"""The subprocess that serves `agent.llm.provisioning`. torch is imported only once there is something to build."""

import logging
import shutil
from contextlib import suppress

from agent.errors import NarratorError
from agent.llm.provisioning import CreateGenerator
from agent.model.bundle import Bundle
from agent.utils.hub import download_model
from agent.utils.processes import serve_request
from agent.utils.progress import report_progress
from exporters.bundle.staging import lock_directory, staging_directory, write_manifest

log = logging.getLogger("exporters.upgrade_models.build_worker")


def _create_generator(request: CreateGenerator) -> None:
    with lock_directory(request.directory):
        with suppress(NarratorError):
            Bundle.open(request.directory)
            return  # Another process built it meanwhile.
        log.info(
            "Building the upgrade model in %s. This takes a minute after a 2 GB download, once.", request.directory
        )
        download_model(request.model)
        with report_progress("Exporting the upgrade model"):
            from exporters.upgrade_models.export import export_generator

            shutil.rmtree(request.directory, ignore_errors=True)
            with staging_directory(request.directory) as staging:
                cosines = export_generator(request.model, staging)
                write_manifest(staging, request.manifest.model_copy(update={"cosines": cosines}))


if __name__ == "__main__":
    serve_request(CreateGenerator, _create_generator)
