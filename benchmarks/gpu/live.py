"""`narrator run` on many loopback cameras, measured through its Prometheus metrics."""

import asyncio
import math
import os
import secrets
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.gpu.video import start_camera_server

MAX_LATENCY_MS = 200
START_TIMEOUT_SECONDS = 120
WARM_UP_SECONDS = 5
_CLIPS = "narrator_clips_total"

type Samples = Counter[str | float]
"""Metric values by name, summed over labels, and the cumulative latency buckets by their bound in seconds."""


@dataclass(frozen=True, slots=True)
class LiveResult:
    cameras: int
    agents: int
    clips_per_second: float
    dropped: int
    p50_ms_at_most: float
    """The bound of a histogram bucket, for the time from a clip's end to its result."""
    p99_ms_at_most: float
    cores: float
    memory_mb: float
    gpu_memory_mb: float | None

    @property
    def is_held(self) -> bool:
        is_complete = not self.dropped and self.clips_per_second > 0.95 * self.cameras
        return is_complete and self.p99_ms_at_most <= MAX_LATENCY_MS


async def measure_live_run(
    chunks: Sequence[bytes], camera_count: int, agent_count: int, seconds: int, options: Sequence[str]
) -> LiveResult:
    """Divide the cameras among agents that have the command-line `options`, default settings and an empty state."""
    initial_gpu_memory_mb = await _query_gpu_memory_mb()
    server = await start_camera_server(chunks)
    sources = [f"camera{index}=tcp://127.0.0.1:{server.sockets[0].getsockname()[1]}" for index in range(camera_count)]
    async with AsyncExitStack() as stack:
        stack.callback(server.abort_clients)
        stack.callback(server.close)
        scrapers = [
            await stack.enter_async_context(_run_agent([*options, *sources[index::agent_count]]))
            for index in range(min(agent_count, camera_count))
        ]
        await asyncio.gather(*map(_wait_for_first_clip, scrapers))
        await asyncio.sleep(WARM_UP_SECONDS)
        timer = asyncio.create_task(asyncio.sleep(seconds))
        before = await _scrape_all(scrapers)
        await timer
        after = await _scrape_all(scrapers)
        gpu_memory_mb = await _query_gpu_memory_mb()
    increase = after - before
    return LiveResult(
        cameras=camera_count,
        agents=len(scrapers),
        clips_per_second=increase[_CLIPS] / seconds,
        dropped=round(increase["narrator_dropped_clips_total"]),
        p50_ms_at_most=_get_latency_bound_ms(increase, 0.5),
        p99_ms_at_most=_get_latency_bound_ms(increase, 0.99),
        cores=increase["process_cpu_seconds_total"] / seconds,
        memory_mb=after["process_resident_memory_bytes"] / 2**20,
        gpu_memory_mb=gpu_memory_mb and gpu_memory_mb - (initial_gpu_memory_mb or 0),
    )


type Scraper = Callable[[], Awaitable[Samples]]


@asynccontextmanager
async def _run_agent(arguments: Sequence[str]) -> AsyncIterator[Scraper]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token = secrets.token_urlsafe()

    async def scrape_metrics() -> Samples:
        if process.returncode is not None:
            raise SystemExit(f"The agent exited with status {process.returncode}.")
        url, headers = f"http://127.0.0.1:{port}/metrics", {"Authorization": f"Bearer {token}"}
        async with aiohttp.request("GET", url, headers=headers, raise_for_status=True) as response:
            # Parsing takes long enough to stall the cameras, which share this event loop.
            return await asyncio.to_thread(_parse_metrics, await response.text())

    with tempfile.TemporaryDirectory() as state_directory:
        command = [sys.executable, "-m", "agent", "run", "--web", str(port), "--state-dir", state_directory, *arguments]
        environment = os.environ | {"NARRATOR_WEB__TOKEN": token, "NARRATOR_LOG__LEVEL": "error"}
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.DEVNULL, env=environment)
        try:
            yield scrape_metrics
        finally:
            with suppress(ProcessLookupError):
                process.terminate()
            await process.wait()


async def _wait_for_first_clip(scrape_metrics: Scraper) -> None:
    """Also returns after `START_TIMEOUT_SECONDS`, since an overloaded agent may complete no clip."""
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        await asyncio.sleep(2)
        with suppress(aiohttp.ClientConnectionError):
            if (await scrape_metrics())[_CLIPS]:
                return


async def _scrape_all(scrapers: Sequence[Scraper]) -> Samples:
    return sum(await asyncio.gather(*(scrape_metrics() for scrape_metrics in scrapers)), Counter())


def _parse_metrics(text: str) -> Samples:
    samples: Samples = Counter()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            key = float(sample.labels["le"]) if sample.name == "narrator_latency_seconds_bucket" else sample.name
            samples.update({key: sample.value})
    return samples


def _get_latency_bound_ms(samples: Samples, quantile: float) -> float:
    bounds = (key for key, count in samples.items() if isinstance(key, float) and count >= quantile * samples[math.inf])
    return 1000 * min(bounds, default=math.inf)


async def _query_gpu_memory_mb() -> float | None:
    """Return the memory in use on the first GPU, or None if nvidia-smi does not report it, as on a Jetson."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        process = await asyncio.create_subprocess_exec(*command, stdout=asyncio.subprocess.PIPE)
        return float((await process.communicate())[0])
    except OSError, ValueError:
        return None
