"""Time the page in headless Chromium, on a generated month of two cameras: `python -m benchmarks.page`."""

import asyncio
import os
import statistics
import time
from datetime import UTC, datetime, timedelta
from importlib import import_module
from pathlib import Path
from typing import Any

import typer

from agent.journal.schema import get_journal_path
from benchmarks.harness import fakes, report_result, temporary_state_directory
from benchmarks.journal import CAMERAS, build_month

browser, review = (import_module(f"tests.support.{name}") for name in ("browser", "review"))

DAY_COUNT = 7
# Resolves to the page's clock, in seconds, at the first frame that shows both the rows and the activities.
_WAIT_FOR_DAY = """(async () => {
    const isRendered = () => document.querySelector("#timeline li") && document.querySelector("#lanes li");
    do await new Promise(requestAnimationFrame); while (!isRendered());
    return performance.now() / 1000;
})()"""
_CLEAR_DAY = "timeline.replaceChildren(), lanes.replaceChildren(), performance.now() / 1000"


async def read_cpu_seconds(page: Any) -> dict[str, float]:
    metrics = {item["name"]: item["value"] for item in (await page.send_command("Performance.getMetrics"))["metrics"]}
    return {"agent_cpu_seconds": time.process_time(), "renderer_cpu_seconds": metrics["ProcessTime"]}


async def measure_page(profile_directory: Path) -> None:
    days = [str(datetime.now(UTC).date() - timedelta(days=4 * index + 1)) for index in range(DAY_COUNT)]
    async with (
        review.serve_agent([fakes.FakeCamera()]) as (_, client, link),
        browser.launch_chromium(profile_directory) as page,
    ):
        await page.resize(1280, 800)
        start_cpu_time = time.process_time()
        await page.open(f"{link}#camera={CAMERAS[0]}&day={days[0]}")
        seconds = await page.evaluate(_WAIT_FOR_DAY)
        await page.send_command("Performance.enable")
        durations, start_cpu_times = [], await read_cpu_seconds(page)
        report_result(
            "first load",
            seconds=seconds,
            agent_cpu_seconds=start_cpu_times["agent_cpu_seconds"] - start_cpu_time,
            renderer_cpu_seconds=start_cpu_times["renderer_cpu_seconds"],
        )
        for day in days[1:]:
            start_time = await page.evaluate(_CLEAR_DAY)
            await page.set_value("#day", day)
            durations.append(await page.evaluate(_WAIT_FOR_DAY) - start_time)
        cpu_times = await read_cpu_seconds(page)
        cpu_seconds = {name: (cpu_times[name] - start_cpu_times[name]) / len(durations) for name in cpu_times}
        report_result("another day", seconds=statistics.median(durations), max_seconds=max(durations), **cpu_seconds)

        (row,) = (await (await client.get("/api/narrations?limit=1")).json())["narrations"]
        for name, method, path in [
            ("the month's report", "GET", "/api/report"),
            ("deleting a row", "DELETE", f"/api/narrations/{row['id']}"),
        ]:
            start_time, start_cpu_time = time.perf_counter(), time.process_time()
            await (await client.request(method, path, raise_for_status=True)).read()
            agent_seconds = time.process_time() - start_cpu_time
            report_result(name, seconds=time.perf_counter() - start_time, agent_cpu_seconds=agent_seconds)


def main(state_dir: Path | None = None) -> None:
    """With --state-dir, keep the journal there, or use the one that an earlier run kept. One row is deleted."""
    with temporary_state_directory() as directory:
        state_dir = state_dir or directory / "state"
        if not get_journal_path(state_dir).exists():
            build_month(state_dir)
        os.environ.update(NARRATOR_STATE_DIR=str(state_dir), NARRATOR_UPGRADE__ENABLED="false")
        asyncio.run(measure_page(directory / "profile"))


if __name__ == "__main__":
    typer.run(main)
