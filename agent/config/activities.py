"""The `[activities.ID]` settings."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, Field, StringConstraints, field_validator, model_validator
from pydantic_settings import NoDecode

from agent.config.section import ItemList, SettingsSection

MAX_ACTIVITIES = 64
MAX_PHRASES = 64
MAX_PHRASE_CHARACTERS = 200


def _validate_id(activity_id: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", activity_id):
        raise ValueError("an id has up to 64 ASCII letters, digits, hyphens and underscores. Put other text in label")
    return activity_id


ActivityId = Annotated[str, AfterValidator(_validate_id)]


class ActivitySettings(SettingsSection):
    label: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)] | None = None
    """The name that people see, in any language; by default the id."""
    match: Annotated[ItemList[str], NoDecode]
    """Short English phrases for what the wearer does during the activity, such as "stir pot on stove"."""
    exclude: Annotated[ItemList[str], NoDecode] = ()
    """Phrases for similar actions that are not the activity."""
    min_seconds: float = Field(default=2, ge=0, le=3600)
    """A shorter occurrence is not published."""
    min_confidence: float = Field(default=0.25, gt=0, lt=1)
    """The probability above which a clip is evidence for the activity."""

    @field_validator("match", "exclude")
    @classmethod
    def _validate_phrases(cls, phrases: tuple[str, ...]) -> tuple[str, ...]:
        if len(phrases) > MAX_PHRASES:
            raise ValueError(f"it has {len(phrases)} phrases, and the limit is {MAX_PHRASES}")
        for number, phrase in enumerate(phrases, 1):
            if len(phrase) > MAX_PHRASE_CHARACTERS or not any(char.isalpha() for char in phrase):
                raise ValueError(f"phrase {number} must have words, and at most {MAX_PHRASE_CHARACTERS} characters")
        return tuple(" ".join(phrase.lower().split()) for phrase in phrases)

    @field_validator("match")
    @classmethod
    def _validate_match(cls, phrases: tuple[str, ...]) -> tuple[str, ...]:
        if not phrases:
            raise ValueError('it needs at least one phrase, such as ["stir pot on stove"]')
        return phrases

    @model_validator(mode="after")
    def _validate_disjoint(self) -> Self:
        for phrase in sorted(set(self.match) & set(self.exclude)):
            raise ValueError(f"{phrase!r} is in both match and exclude")
        return self
