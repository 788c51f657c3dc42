"""The checks of `narrator doctor`. Each uses the real component, and none publishes or journals an event."""

import asyncio
import errno
import os
import platform
import shutil
import statistics
import tempfile
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

import av
import numpy as np
import onnxruntime

from agent.application import create_sources
from agent.config.settings import APP_NAME, Settings
from agent.errors import NarratorError
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.model.bundle import Bundle
from agent.model.narrator import Narrator
from agent.model.provisioning import get_bundle_directory, get_reranker_directory, has_reranker
from agent.model.reranker import Reranker
from agent.mqtt.broker import BrokerConfig
from agent.mqtt.errors import BrokerError
from agent.mqtt.probe import probe_broker
from agent.runtime.pause_store import CAMERA_LOCK_PREFIX
from agent.sources.base import Outage, OutageKind, Source
from agent.utils.filesystem import create_private_directory, is_lock_held
from agent.web.pairing import print_pairing_code
from agent.web.sites import Site, create_sites

Status = Literal["ok", "warning", "failed", "skipped"]
CheckOutcome = tuple[Status, str]

MIN_FREE_DISK_BYTES = 500e6
MAX_RERANK_SECONDS = 1.5
SOURCE_TIMEOUT_SECONDS = 30
LISTENER_TIMEOUT_SECONDS = 2


@dataclass(frozen=True, slots=True)
class CheckResult:
    check: str
    status: Status
    detail: str


def run_checks(settings: Settings) -> Iterator[CheckResult]:
    """Yield the result of each check as it completes. A failure does not stop the later checks."""
    yield _run_check("software", _check_software)
    if os.geteuid() == 0 and settings.state_dir.exists() and (owner_id := settings.state_dir.stat().st_uid) != 0:
        # The lock files, token and certificate that root would create could not be opened by the agent.
        detail = f"{settings.state_dir} belongs to another user. Run this command with sudo -u '#{owner_id}'."
        yield CheckResult("state", "failed", detail)
        return
    yield _run_check("state", partial(_check_state_directory, settings.state_dir))
    yield (bundle := _run_check("bundle", partial(_check_bundle, settings)))
    if bundle.status == "ok":
        yield _run_check("provider", partial(_check_provider, settings))
    else:
        yield CheckResult("provider", "skipped", "It cannot be tried without the bundle.")
    if settings.model.reranker == "large" or (settings.model.reranker == "auto" and has_reranker(settings)):
        yield _run_check("reranker", partial(_check_reranker, settings))

    sources: list[Source] = []
    try:
        if settings.sources or settings.web.listen:
            sources = create_sources(settings)
        else:
            yield CheckResult("source", "skipped", "None was given.")
    except NarratorError as error:
        yield CheckResult("source", "failed", str(error))
    sources_in_use = [source for source in sources if source.live and _is_in_use(source, settings.state_dir)]
    for source in sources:
        if source in sources_in_use:  # Many cameras serve one reader only.
            yield CheckResult(f"source {source.name}", "skipped", "A running agent is reading it; see its log.")
        else:
            yield _run_check(f"source {source.name}", partial(_check_source, source))

    yield _run_check("broker", partial(_check_broker, settings, sources))
    yield from _check_web(settings, sources, agent_is_running=bool(sources_in_use))


def _run_check(name: str, check: Callable[[], CheckOutcome]) -> CheckResult:
    try:
        return CheckResult(name, *check())
    except NarratorError as error:
        return CheckResult(name, "failed", str(error))


def _check_software() -> CheckOutcome:
    torch = f"torch {version('torch')}" if find_spec("torch") else "no torch"
    return "ok", (
        f"{APP_NAME} {version(APP_NAME)}, Python {platform.python_version()} on {platform.machine()}, "
        f"ONNX Runtime {onnxruntime.__version__}, PyAV {av.__version__}, {torch}"
    )


def _check_state_directory(directory: Path) -> CheckOutcome:
    try:
        tempfile.TemporaryFile(dir=create_private_directory(directory)).close()
    except OSError as error:
        return "failed", f"Cannot write in {directory}: {error.strerror}. Run as its owner, or set --state-dir."
    free_bytes = shutil.disk_usage(directory).free
    detail = f"{directory} is writable, with {free_bytes / 1e9:.1f} GB free."
    return ("warning" if free_bytes < MIN_FREE_DISK_BYTES else "ok"), detail


def _check_bundle(settings: Settings) -> CheckOutcome:
    directory = get_bundle_directory(settings)
    if not settings.model.bundle and not directory.exists():
        if find_spec("torch") is None:
            return "failed", "There is none, and no torch to build it. Run `narrator export` elsewhere; give --bundle."
        return "warning", "It is not built yet. The first run builds it, and so does `narrator export`."
    Bundle.open(directory).verify()
    return "ok", f"{directory} matches its checksums."


def _check_provider(settings: Settings) -> CheckOutcome:
    model_settings = settings.model.model_copy(update={"reranker": "none"})
    narrator = Narrator.load(settings.model_copy(update={"model": model_settings}))
    frames = _create_noise_frames(settings.capture.frames_per_clip)
    seconds = _measure_median_seconds(lambda: narrator.describe(frames))
    detail = f"{narrator.provider} is in use, and takes {seconds * 1000:.0f} ms for a whole clip."
    if seconds > 1:
        return "warning", f"{detail} A live camera will lose clips. Use a GPU, or lower capture.frames_per_clip."
    return "ok", detail


def _check_reranker(settings: Settings) -> CheckOutcome:
    directory = get_reranker_directory(settings)
    if not directory.exists():
        if find_spec("torch") is None:
            return "failed", "There is none, and no torch to build it. Export a bundle with --reranker large elsewhere."
        return "warning", "It is not built yet. The first run builds it, and so does `narrator export`."
    bundle = Bundle.open(directory)
    bundle.verify()
    reranker = Reranker(bundle, settings)
    detail = f"{directory} matches its checksums"
    if settings.model.reranker == "auto" and not reranker.is_on_gpu:
        return "ok", f"{detail}. On a CPU, only --reranker large uses it."
    clip = Clip(0, 1, _create_noise_frames(1), completed_at=0)
    seconds = _measure_median_seconds(lambda: reranker.encode_clips([clip]))
    detail += f", and takes {seconds * 1000:.0f} ms for a frame."
    if seconds > MAX_RERANK_SECONDS:
        return "warning", f"{detail} A live camera may lose clips. Use a GPU, or --reranker none."
    return "ok", detail


def _create_noise_frames(count: int) -> tuple[Frame, ...]:
    return tuple(map(Frame.from_rgb, np.random.default_rng(0).integers(0, 256, (count, 240, 320, 3), np.uint8)))


def _measure_median_seconds(function: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(function, number=1, repeat=3))


def _is_in_use(source: Source, state_dir: Path) -> bool:
    with suppress(NarratorError):  # `_check_state_directory` reports this error.
        return is_lock_held(state_dir, CAMERA_LOCK_PREFIX + source.name)
    return False


def _check_source(source: Source) -> CheckOutcome:
    if source.requires_web_server:
        return "ok", "It waits for video to be pushed to the web server."
    timeout_seconds = LISTENER_TIMEOUT_SECONDS if source.is_pushed else SOURCE_TIMEOUT_SECONDS
    item = asyncio.run(_read_first_item(source, timeout_seconds))
    if isinstance(item, Clip):
        return "ok", "It delivers {}x{} video.".format(*item.frames[0].size)
    if item is None and source.is_pushed:
        return "ok", "It listens for video to be pushed."
    return "failed", item.cause if item else f"No video arrived within {SOURCE_TIMEOUT_SECONDS} s."


async def _read_first_item(source: Source, timeout_seconds: float) -> Clip | Outage | None:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout_seconds), aclosing(source.iter_clips()) as items:
            async for item in items:
                if isinstance(item, Clip) or item.kind not in (OutageKind.WAITING, OutageKind.SUSPENDED):
                    return item
    return None


def _check_broker(settings: Settings, sources: Sequence[Source]) -> CheckOutcome:
    broker = BrokerConfig.from_settings(settings.mqtt)
    if broker is None:
        return "skipped", "None was given."
    try:
        warnings = asyncio.run(probe_broker(broker, settings, sources))
    except BrokerError as error:
        return "failed", f"{broker.address}: {error}."
    if warnings:
        return "warning", f"{broker.address}: {'. Also, '.join(warnings)}."
    transport = " over TLS" if broker.tls else ""
    return "ok", f"{broker.address} accepts the login, the will, the subscriptions and a message{transport}."


def _check_web(settings: Settings, sources: Sequence[Source], *, agent_is_running: bool) -> Iterator[CheckResult]:
    try:
        sites = create_sites(settings.web, sources, settings.state_dir)
    except NarratorError as error:
        yield CheckResult("web", "failed", str(error))
        return
    for site in sites:
        yield _run_check("web", partial(_check_site, site, agent_is_running))
        print_pairing_code(site)  # A service has no terminal, so this is where its owner gets the code.


def _check_site(site: Site, agent_is_running: bool) -> CheckOutcome:
    async def listen() -> None:
        (await asyncio.get_running_loop().create_server(asyncio.Protocol, site.host, site.port)).close()

    page_detail = f"{site.origins[0]}/ and requires its token."
    try:
        asyncio.run(listen())
    except OSError as error:
        if agent_is_running and error.errno == errno.EADDRINUSE:
            return "ok", f"The running agent has the port open. The page is at {page_detail}"
        raise site.create_bind_error(error) from None
    return "ok", f"The port is free. The page will be at {page_detail}"
