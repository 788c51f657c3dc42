import asyncio
import contextlib
import signal
import sys

import aiohttp
import pytest

from agent.cli.main import main
from tests.support.media import find_free_port
from tests.support.review import TOKEN, write_recording


def test_review_without_journal_names_state_directory(state_dir, capsys):
    with pytest.raises(SystemExit, match="1"):
        main(["review"])
    assert f"no journal in {state_dir}" in capsys.readouterr().err


async def test_review_serves_journal_and_ignores_sources_and_outputs(narrator, state_dir, tmp_path, broker, subscriber):
    write_recording(state_dir, "2026-03-01T12:00:00Z", [("drill hole", 0, 10)])
    port, config, output = find_free_port(), tmp_path / "narrator.toml", tmp_path / "events.jsonl"
    config.write_text(f'sources = ["demo"]\noutputs = ["{output}"]\nmqtt.url = "{broker.url}"\nweb.token = "{TOKEN}"')
    command = [sys.executable, "-m", "agent", "review", "--web", str(port), "--config", config]
    process = await asyncio.create_subprocess_exec(*command)
    try:
        headers = {"Authorization": f"Bearer {TOKEN}"}
        async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", headers=headers) as client, asyncio.timeout(180):
            while process.returncode is None:
                with contextlib.suppress(aiohttp.ClientError):
                    if (await client.get("/readyz")).ok:
                        break
                await asyncio.sleep(0.2)
            assert (await (await client.get("/api/state")).json())["cameras"] == []
            results = await (await client.post("/api/search", json={"text": "drill"})).json()
            assert [result["file"] for result in results] == ["/videos/GX010042.MP4"]
            process.send_signal(signal.SIGINT)
            assert await process.wait() == 0
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    assert not output.exists() and subscriber.get_last_payload("available") is None
