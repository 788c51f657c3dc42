"""The subprocess that serves `agent.model.provisioning`. torch is imported only once there is something to build."""

import logging
import shutil
from contextlib import suppress

from agent.errors import NarratorError
from agent.model.bundle import Bundle
from agent.model.presets import PRESETS, SENTENCE_MODEL
from agent.model.provisioning import AddGraphs, CreateBundle, CreateReranker
from agent.utils.hub import download_model
from agent.utils.processes import serve_request
from agent.utils.progress import report_progress
from exporters.bundle.staging import lock_directory

log = logging.getLogger("exporters.bundle.build_worker")

_Request = CreateBundle | CreateReranker | AddGraphs


def _handle_request(request: _Request) -> None:
    with lock_directory(request.directory):
        if isinstance(request, AddGraphs):
            _add_graphs(request)
            return
        with suppress(NarratorError):
            Bundle.open(request.directory)
            return  # Another process built it meanwhile.
        if isinstance(request, CreateBundle):
            _create_bundle(request)
        else:
            _create_reranker(request)


def _create_bundle(request: CreateBundle) -> None:
    log.info("Building the model bundle in %s. This takes about a minute after the downloads, once.", request.directory)
    models = PRESETS[request.preset]
    for model in (models.siglip, models.backbone, SENTENCE_MODEL):
        download_model(model)
    with report_progress("Importing torch"):
        from exporters.bundle.build import build_bundle

    shutil.rmtree(request.directory, ignore_errors=True)
    build_bundle(models, request.directory, request.cache_dir)


def _create_reranker(request: CreateReranker) -> None:
    log.info("Building the reranker in %s. This takes about a minute after a 3.6 GB download, once.", request.directory)
    download_model(request.siglip)
    with report_progress("Importing torch"):
        from exporters.bundle.build import build_reranker_bundle

    shutil.rmtree(request.directory, ignore_errors=True)
    build_reranker_bundle(request.siglip, request.directory)


def _add_graphs(request: AddGraphs) -> None:
    bundle = Bundle.open(request.directory)
    missing_graphs = [name for name in request.graphs if name not in bundle.manifest.files]
    if not missing_graphs:
        return
    log.info("Adding %s to the model bundle. This is done once.", " and ".join(missing_graphs))
    download_model(bundle.manifest.siglip)
    with report_progress("Importing torch"):
        from exporters.bundle.build import add_graphs

    add_graphs(bundle, missing_graphs)


if __name__ == "__main__":
    serve_request(_Request, _handle_request)
