"""User-defined activities against labelled footage, through `narrator run`.

    python -m benchmarks.activities DATA                   # the joined clips
    python -m benchmarks.activities DATA RECORDING.mp4...  # recordings that DATA/video/recordings.csv labels

An episode is a run of related labels less than 10 s apart. F1 is per second, pooled over the recordings.
"""

import argparse
import csv
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.harness import NARRATOR, join_clips, parse_events, report_result, run_timed, temporary_state_directory

Span = tuple[float, float]

MAX_EPISODE_GAP_SECONDS = 10
MAX_BOUNDARY_ERROR_SECONDS = 3
KITCHEN_PHRASES = {
    "fridge": ["open fridge", "close fridge", "take food from fridge", "put food in fridge"],
    "stove": ["fry food in pan", "stir pot on stove", "turn on stove"],
    "washing": ["wash hands", "wash dishes in sink", "turn on tap"],
    "cutting": ["cut vegetables", "slice food with knife on cutting board"],
    "recipe": ["read recipe", "read instructions on sheet of paper"],
}
LABEL_PATTERNS = {
    "fridge": "fridge",
    "stove": r"stove|^move \w+ (pan|pot|bacon|egg|patty|mushroom|sausage|oil)",
    "washing": "^wash|faucet",
    "cutting": "^cut (?!.*container)",
    "recipe": "recipe",
}
# By the stem of the clip that shows the activity.
CLIP_PHRASES = {
    "home_washing_cup": ["wash cup", "wash dishes"],
    "home_cutting_banana": ["cut banana", "slice fruit"],
    "home_arranging_shoes": ["arrange shoes", "put shoes on rack"],
    "home_washing_clothes": ["wash clothes by hand", "scrub laundry"],
    "home_mopping": ["mop floor", "clean floor with mop"],
    "home_milk_from_fridge": ["open fridge", "take food from fridge"],
    "scene_bike": ["repair bicycle", "fix bike wheel"],
    "scene_basketball": ["play basketball", "dribble basketball"],
    "scene_bouldering": ["climb wall", "go bouldering"],
    "scene_football": ["play football", "kick soccer ball"],
    "scene_dough": ["shape dough", "knead dough"],
    "scene_cards": ["play cards", "deal playing cards"],
}
ABSENT_PHRASES = {
    "car": ["drive car", "hold steering wheel"],
    "guitar": ["play guitar"],
    "teeth": ["brush teeth"],
    "ironing": ["iron clothes", "iron shirt"],
    "pills": ["take pill", "take medicine", "open pill bottle"],
    "riding": ["ride bicycle"],
    "tennis": ["play tennis"],
    "vacuum": ["vacuum floor"],
}


def detect_activities(video: Path, phrases: Mapping[str, Sequence[str]]) -> defaultdict[str, list[Span]]:
    """Return the spans by activity id, those of the built-in activities included."""
    with temporary_state_directory() as directory:
        config = directory / "narrator.toml"
        config.write_text("".join(f"activities.{key}.match = {json.dumps(match)}\n" for key, match in phrases.items()))
        output = run_timed(*NARRATOR, "run", video, "--config", config, "--no-upgrade").output
    spans = defaultdict(list)
    for event in parse_events(output, "activity_end"):
        spans[event["activity"]].append((event["start"], event["end"]))
    return spans


def merge_episodes(spans: Iterable[Span]) -> list[Span]:
    episodes: list[Span] = []
    for start, end in sorted(spans):
        if episodes and start - episodes[-1][1] < MAX_EPISODE_GAP_SECONDS:
            episodes[-1] = (episodes[-1][0], max(episodes[-1][1], end))
        else:
            episodes.append((start, end))
    return episodes


def get_covered_seconds(spans: Iterable[Span]) -> set[int]:
    """Return the seconds whose midpoint lies in a span."""
    return {second for start, end in spans for second in range(int(start), int(end) + 1) if start <= second + 0.5 < end}


def count_matches(detected: Sequence[Span], episodes: Sequence[Span]) -> Counter[str]:
    detected_seconds, true_seconds = get_covered_seconds(detected), get_covered_seconds(episodes)
    return Counter(
        events=len(detected),
        episodes=len(episodes),
        episodes_found=sum(any(start < last and first < end for start, end in detected) for first, last in episodes),
        detected_seconds=len(detected_seconds),
        true_seconds=len(true_seconds),
        correct_seconds=len(detected_seconds & true_seconds),
    )


def measure_recordings(data: Path, recordings: Sequence[Path]) -> None:
    with (data / "video" / "recordings.csv").open(newline="") as file:
        labels = list(csv.DictReader(file))
    counts = {key: Counter[str]() for key in KITCHEN_PHRASES}
    for video in recordings:
        spans = detect_activities(video, KITCHEN_PHRASES)
        for key, pattern in LABEL_PATTERNS.items():
            rows = [row for row in labels if row["file"] == video.name and re.search(pattern, row["narration"])]
            episodes = merge_episodes((float(row["start"]), float(row["end"])) for row in rows)
            counts[key].update(count_matches(spans.pop(key, []), episodes))
        builtin_seconds = {key: len(get_covered_seconds(each)) for key, each in spans.items()}
        report_result("built-in", recording=video.stem, events=sum(map(len, spans.values())), seconds=builtin_seconds)
    f1_scores = []
    for key, count in counts.items():
        f1_scores.append(2 * count["correct_seconds"] / max(count["detected_seconds"] + count["true_seconds"], 1))
        report_result(key, f1=f1_scores[-1], **count)
    total = sum(counts.values(), Counter[str]())
    report_result("mean", f1=fmean(f1_scores), events_per_episode=total["events"] / max(total["episodes"], 1))


def measure_joined_clips(data: Path) -> None:
    with temporary_state_directory() as directory:
        stems = [label.file.stem for label in join_clips(data, directory / "joined.mp4")]
        spans = detect_activities(directory / "joined.mp4", CLIP_PHRASES | ABSENT_PHRASES)
    for stem in CLIP_PHRASES:
        start, detected = stems.index(stem), spans.pop(stem, [])
        end = start + stems.count(stem)
        errors = [max(abs(first - start), abs(last - end)) for first, last in detected]
        is_correct = len(errors) == 1 and errors[0] <= MAX_BOUNDARY_ERROR_SECONDS
        report_result(stem, is_correct=is_correct, expected=(start, end), spans=detected)
    report_result("absent", **{key: spans.pop(key, []) for key in ABSENT_PHRASES})
    report_result("built-in", **spans)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("recordings", type=Path, nargs="*")
    arguments = parser.parse_args()
    if arguments.recordings:
        measure_recordings(arguments.data, arguments.recordings)
    else:
        measure_joined_clips(arguments.data)


if __name__ == "__main__":
    main()
