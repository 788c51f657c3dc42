import csv
import io
import json
import random
from collections import Counter
from itertools import pairwise

import pytest

from agent.cli.main import main
from agent.events import format_unix_time
from tests.support.journal import NOW, run_forget
from tests.support.recordings import FILMED, read_report, read_totals, write_import, write_run


def run_report(capsys, *arguments, status=0):
    with pytest.raises(SystemExit) as exit_info:
        main(["report", *arguments])
    assert exit_info.value.code == status
    return capsys.readouterr()


def count_expected_seconds(runs, seconds):
    """Return the totals by narration and by activity, by looking at each of `seconds` in turn."""
    narrations, activities = Counter(), Counter()
    for second in seconds:
        clips = [
            (texts[second - offset], second - offset, spans)
            for offset, texts, spans in runs
            if 0 <= second - offset < len(texts)
        ]
        if not clips:
            narrations["(not recorded)"] += 1
            activities["(not recorded)"] += 1
        for text, index, spans in clips:
            narrations[text or "(silence)"] += 1
            names = [name for name, first, end in spans if first <= index < end]
            activities.update(names or ["(no activity)" if text else "(silence)"])
    return narrations, activities


@pytest.mark.parametrize("seed", range(8))
def test_reports_match_a_count_of_each_second(state_dir, writer, clock, seed):
    rng = random.Random(seed)
    runs = []
    for index, (camera, offset) in enumerate(
        [("left", 0), ("right", rng.randrange(40)), ("left", rng.randrange(60, 90))]
    ):
        texts = [text for text in rng.choices(["", "cut", "stir"], k=8) for _ in range(rng.randint(1, 6))]
        spans = [(name, *sorted(rng.sample(range(len(texts) + 1), 2))) for name in ("cooking", "stove")]
        is_finished = index < 2 or seed % 2
        write_run(
            writer,
            clock,
            texts,
            spans,
            camera=camera,
            file=f"/{index}.mp4",
            filmed=FILMED + offset,
            is_finished=is_finished,
        )
        runs.append((offset, texts, spans))
    for _ in range(5):
        first, end = sorted(rng.sample(range(-10, 140), 2))
        bounds = {"since": FILMED + first, "until": FILMED + end}
        narrations, activities = count_expected_seconds(runs, range(first, end))
        for by, timeline, expected in (("narration", "segment", narrations), ("activity", "episode", activities)):
            assert read_totals(state_dir, by, **bounds) == expected
            rows = read_report(state_dir, timeline, **bounds)
            assert Counter(row["name"] for row in rows for _ in range(int(row["seconds"]))) == expected
            assert [row["start"] for row in rows] == sorted(row["start"] for row in rows)
        assert sum(read_totals(state_dir, "scene", **bounds).values()) == narrations.total()
        rows = read_report(state_dir, "segment", camera="left", **bounds)
        assert (rows[0]["start"], rows[-1]["end"]) == tuple(map(format_unix_time, bounds.values()))
        assert all(earlier["end"] == later["start"] for earlier, later in pairwise(rows))


def test_totals_have_counts_and_times_within_the_range(state_dir, writer, clock):
    write_import(writer, clock, ["cut"] * 4 + [""] * 2 + ["cut"] * 4)
    assert [tuple(row.values()) for row in read_report(state_dir, "narration", FILMED + 1, FILMED + 8)] == [
        ("cut", 5, 2, "2026-05-01T09:00:01.000Z", "2026-05-01T09:00:08.000Z"),
        ("(silence)", 2, 1, "2026-05-01T09:00:04.000Z", "2026-05-01T09:00:06.000Z"),
    ]
    first_row = read_report(state_dir, "segment", FILMED + 1, FILMED + 8)[0]
    assert (first_row["file"], first_row["file_offset"]) == ("/videos/a.mp4", 1)


def test_paused_live_camera_is_not_silent(state_dir, writer, clock):
    write_run(writer, clock, ["cut"] * 20 + [""] * 30 + ["stir"] * 10)
    clock.advance(40)
    write_run(writer, clock, [""] * 20)
    expected = {"cut": 20, "stir": 10, "(silence)": 50}
    assert read_totals(state_dir) == expected
    totals = read_totals(state_dir, since=NOW, until=NOW + 120)
    assert totals == pytest.approx(expected | {"(not recorded)": 40}, abs=1)


@pytest.mark.parametrize("speed", [2, 20])
def test_source_without_filming_time_is_counted_in_source_time(state_dir, writer, clock, monkeypatch, speed):
    rng, advance = random.Random(0), clock.advance
    monkeypatch.setattr(clock, "advance", lambda seconds: advance(rng.uniform(0.2, 1) / speed))
    write_run(writer, clock, (["cut"] * 5 + [""] * 4 + ["stir"] * 3) * 5, [("cooking", 0, 17)])
    assert read_totals(state_dir) == {"cut": 25, "(silence)": 20, "stir": 15}
    assert sum(read_totals(state_dir, "activity").values()) == pytest.approx(60, abs=0.01)


def test_open_range_starts_at_the_first_recording_and_ends_now(state_dir, writer, clock):
    assert read_totals(state_dir) == read_totals(state_dir, until=FILMED) == {}
    write_import(writer, clock, ["cut"] * 4)
    assert read_totals(state_dir, until=FILMED + 10) == {"cut": 4, "(not recorded)": 6}
    assert read_report(state_dir, "segment", since=FILMED)[-1]["end"] == "2030-01-01T00:00:00.000Z"


def test_erased_time_is_not_recorded(state_dir, writer, clock):
    write_import(writer, clock, ["cut"] * 10 + ["stir"] * 10 + [""] * 10)
    assert run_forget("--since", "2026-05-01T09:00:10Z", "--until", "2026-05-01T09:00:24Z") == 0
    assert read_totals(state_dir, since=FILMED, until=FILMED + 30) == {"cut": 10, "(not recorded)": 14, "(silence)": 6}


def test_clock_step_redates_coverage_with_its_narrations(state_dir, writer, clock):
    write_run(writer, clock, ["cut"] * 5 + [""] * 10 + ["stir"] * 5)
    clock.step(5000)
    writer.write([])
    totals = read_totals(state_dir, since=NOW + 5000, until=NOW + 5020)
    assert totals == pytest.approx({"cut": 5, "(silence)": 10, "stir": 5}, abs=1)


def test_report_command_prints_each_format(writer, clock, capsys):
    write_import(writer, clock, ['=HYPERLINK("x")'] * 61 + ["say \x1b[2Jhello, {0}"], file="/caf\udce9.mp4")
    totals = list(csv.reader(io.StringIO(run_report(capsys, "--by", "narration", "--format", "csv").out)))
    assert totals[:2] == [
        ["name", "seconds", "count", "first", "last"],
        ['\'=HYPERLINK("x")', "61.0", "1", "2026-05-01T09:00:00.000Z", "2026-05-01T09:01:01.000Z"],
    ]
    rows = json.loads(run_report(capsys, "--by", "segment", "--format", "json").out)
    assert [(row["name"][:4], row["file"]) for row in rows] == [("=HYP", "/caf\udce9.mp4"), ("say ", "/caf\udce9.mp4")]
    table = run_report(capsys, "--by", "segment").out
    assert "0:01:01" in table and "say  [2Jhello, {0}" in table
    assert json.loads(run_report(capsys, "--until", "2020-01-01", "--format", "json").out) == []


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--since", "soon"], "--since"),
        (["--until", "2026-13-01"], "--until"),
        (["--since", "1h", "--until", "2h"], "--since"),
        (["--camera", "desk"], "no camera 'desk'"),
    ],
)
def test_bad_filter_gives_one_line(writer, clock, capsys, arguments, expected):
    write_run(writer, clock, ["cut"])
    output = run_report(capsys, *arguments, status=1)
    (line,) = output.err.splitlines()
    assert expected in line and not output.out
