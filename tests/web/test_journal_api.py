"""The journal's HTTP API, on a running agent."""

import csv
import io

import pytest

from agent.cli.main import main
from tests.support.fakes import FakeCamera, read_journal_events, send_and_wait
from tests.support.review import serve_agent, write_recording

DAY = {"camera": "gopro", "since": "2026-03-01", "until": "2026-03-01", "time_zone": "UTC"}
ROUTES = [
    *(("GET", f"/api/{name}") for name in ("journal/cameras", "narrations", "activities", "report")),
    *((method, "/api/narrations/1") for method in ("PATCH", "DELETE")),
    ("DELETE", "/api/activities/1"),
]


@pytest.fixture
def camera():
    return FakeCamera()


@pytest.fixture
async def agent(fake_narrator, state_dir, camera):
    spans = [(("cooking", "Cooking"), 0, 50), *((f"=step {index}", 10 * index, 10 * index + 10) for index in range(5))]
    write_recording(state_dir, "2026-03-01T23:00:00Z", spans)
    async with serve_agent([camera]) as (control, client, _):
        yield control, client


async def get_json(client, path, **parameters):
    response = await client.get(path, params=parameters)
    assert response.status == 200, await response.text()
    return await response.json()


async def test_pages_cover_every_narration_once(agent):
    _, client = agent
    assert await get_json(client, "/api/journal/cameras") == [
        {"name": "gopro", "first": "2026-03-01T23:00:00.000Z", "last": "2026-03-01T23:00:50.000Z"}
    ]
    pages = [await get_json(client, "/api/narrations", **DAY, limit=2)]
    while cursor := pages[-1]["cursor"]:
        pages.append(await get_json(client, "/api/narrations", **DAY, limit=2, cursor=cursor))
    assert [[row["file_offset"] for row in page["narrations"]] for page in pages] == [[40, 30], [20, 10], [0]]
    oldest = await get_json(client, "/api/narrations", order="oldest", limit=2)
    assert [row["file_offset"] for row in oldest["narrations"]] == [0, 10]


async def test_day_is_in_the_requested_time_zone(agent):
    _, client = agent
    for day, expected_count in [("2026-03-01", 0), ("2026-03-02", 1), ("1970-01-01", 0), ("2999-01-01", 0)]:
        body = await get_json(client, "/api/activities", since=day, until=day, time_zone="Asia/Tokyo")
        assert len(body["activities"]) == expected_count


@pytest.mark.parametrize("output_format", ["table", "csv", "json"])
async def test_report_equals_command_output(agent, output_format, capsys):
    _, client = agent
    response = await client.get("/api/report", params={"by": "segment", "format": output_format})
    with pytest.raises(SystemExit, match="0"):
        main(["report", "--by", "segment", "--format", output_format])
    assert await response.text() == capsys.readouterr().out
    assert response.content_type == {"table": "text/plain", "csv": "text/csv"}.get(output_format, "application/json")
    if output_format == "csv":
        assert next(csv.DictReader(io.StringIO(await response.text())))["name"] == "'=step 0"


async def test_invalid_query_returns_one_line_that_names_the_key(agent):
    _, client = agent
    for path, expected_status, expected_word in [
        ("report?by=colour", 400, "by"),
        ("report?format=xml", 400, "format"),
        ("report?since=soon", 400, "since"),
        ("report?sinse=1h", 400, "sinse"),
        ("report?time_zone=Mars", 400, "zone"),
        ("report?camera=hat", 404, "camera"),
        ("narrations?limit=1001", 400, "limit"),
        ("narrations?cursor=x", 400, "cursor"),
        ("narrations?cursor=1_1&order=oldest", 400, "cursor"),
        ("activities", 400, "since"),
        ("activities?since=90d", 400, "since"),
    ]:
        response = await client.get(f"/api/{path}")
        (line,) = (await response.text()).splitlines()
        assert response.status == expected_status and expected_word in line, path


async def test_routes_require_token_and_same_origin(client):
    for method, path in ROUTES:
        assert (await client.request(method, path, headers={"Authorization": ""})).status == 401
        assert (await client.request(method, path, headers={"Sec-Fetch-Site": "same-site"})).status == 403


async def test_correction_without_embedding_changes_journal_and_previous_answer(agent, camera, state_dir):
    control, client = agent
    await send_and_wait(camera, control, "a")
    await send_and_wait(camera, control, "b")
    rows = (await get_json(client, "/api/narrations", camera="cam"))["narrations"]
    open_path, ended_path = (f"/api/narrations/{row['id']}" for row in rows)
    for path, text, expected_status in [(open_path, "c", 409), (ended_path, "...", 400), (ended_path + "0", "c", 404)]:
        assert (await client.patch(path, json={"text": text})).status == expected_status

    result = await (await client.patch(ended_path, json={"text": "Check pump #3 and #valve."})).json()
    assert (result["text"], result["taught"]) == ("check pump #3 and #valve", False)
    assert "no image embedding" in result["warning"]
    assert [event["text"] for event in read_journal_events(state_dir) if event.get("corrected")] == [result["text"]] * 2
    assert (await control.query_camera("cam", "previous")).text == result["text"]


async def test_delete_removes_only_that_row(agent):
    _, client = agent
    rows = (await get_json(client, "/api/narrations"))["narrations"]
    for expected_status in (204, 404):
        assert (await client.delete(f"/api/narrations/{rows[2]['id']}")).status == expected_status
    assert (await get_json(client, "/api/narrations"))["narrations"] == rows[:2] + rows[3:]
