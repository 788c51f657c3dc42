"""The model-written vocabulary of everyday life in data/."""

import tomllib
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

from agent.vocabulary.entries import Entry

# The fraction of a scene's seconds that its general narrations fill, unless the file sets `general_share`.
_DEFAULT_GENERAL_FRACTION = 0.55
# How the other frequency tiers divide the remainder.
_TIER_FRACTIONS = {"often": 0.52, "sometimes": 0.38, "rarely": 0.1}
# A scene's prior is proportional to this base to the power of its `commonness`.
_COMMONNESS_BASE = 2.5
# Brings the rarest entries near 1, so that exported weights read as counts.
_WEIGHT_SCALE = 100


def load_default_entries() -> list[Entry]:
    return list(_read_entries())


@cache
def load_default_texts() -> frozenset[str]:
    return frozenset(entry.text for entry in load_default_entries())


@cache
def _read_entries() -> tuple[Entry, ...]:
    paths = sorted((Path(__file__).parent / "data").glob("*.toml"))
    return tuple(entry for path in paths for entry in _iter_entries(tomllib.loads(path.read_text(encoding="utf-8"))))


def _iter_entries(domain: dict[str, Any]) -> Iterator[Entry]:
    general = domain.pop("general_share", _DEFAULT_GENERAL_FRACTION)
    fractions = {"general": general} | {tier: (1 - general) * fraction for tier, fraction in _TIER_FRACTIONS.items()}
    for name, scene in domain.items():
        for tier, fraction in fractions.items():
            tier_weight = _WEIGHT_SCALE * _COMMONNESS_BASE ** scene["commonness"] * fraction
            for text in scene[tier]:
                yield Entry(text, name, tier_weight / len(scene[tier]))
