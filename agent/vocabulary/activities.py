"""The built-in activities, and the one that each narration belongs to. The data is in activities.toml."""

import fnmatch
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path


@dataclass(frozen=True, slots=True)
class Activity:
    id: str
    label: str
    narration: str
    """The most general narration of the activity, such as "prepare food"."""


@dataclass(frozen=True, slots=True)
class _Taxonomy:
    by_id: dict[str, Activity]
    by_text: dict[str, Activity | None]
    """None for a neutral narration."""
    by_scene: dict[str, Activity]
    patterns: list[tuple[re.Pattern[str], Activity]]


def load_builtin_activities() -> Mapping[str, Activity]:
    """Return the built-in activities by id."""
    return _load_taxonomy().by_id


def get_activity(text: str, scene: str) -> Activity | None:
    """Return the activity of the narration `text` in `scene`, or None if `text` is neutral or both are unknown."""
    taxonomy = _load_taxonomy()
    if text in taxonomy.by_text:
        return taxonomy.by_text[text]
    matches = (activity for pattern, activity in taxonomy.patterns if pattern.match(text))
    return next(matches, taxonomy.by_scene.get(scene))


def is_neutral(text: str) -> bool:
    """Return whether the narration `text` occurs in many activities and is evidence for none, as "sit down" is."""
    by_text = _load_taxonomy().by_text
    return text in by_text and by_text[text] is None


@cache
def _load_taxonomy() -> _Taxonomy:
    data = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    taxonomy = _Taxonomy({}, dict.fromkeys(data["neutral"]), {}, [])
    for activity_id, table in data["activities"].items():
        activity = taxonomy.by_id[activity_id] = Activity(activity_id, table["label"], table["narration"])
        taxonomy.by_scene.update(dict.fromkeys(table["scenes"], activity))
        for text in (activity.narration, *table["narrations"]):
            if "*" in text:
                taxonomy.patterns.append((re.compile(fnmatch.translate(text)), activity))
            else:
                taxonomy.by_text[text] = activity
    return taxonomy
