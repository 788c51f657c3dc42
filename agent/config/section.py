"""The base class of the settings sections."""

import json
import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict


def expand_home(path: Path) -> Path:
    """Expand a leading `~` or `~user`. As in a shell, a name such as "~draft.vtt" that is no user's is unchanged."""
    try:
        return path.expanduser()
    except RuntimeError:
        return path


def _coerce_to_list(value: object) -> object:
    """Wrap a single item in a list, and parse a JSON array, which is how the environment provides several."""
    if isinstance(value, str) and value.startswith("["):
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            if re.match(r"""\[\s*["']""", value):  # Anything else is a file name, such as "[2026] trip.mp4".
                raise ValueError('write one item as it is, or several as a JSON array such as ["a", "b"]') from None
    return [value] if isinstance(value, str | int | Path) else value


UserPath = Annotated[Path, AfterValidator(expand_home)]
type ItemList[T] = Annotated[tuple[T, ...], BeforeValidator(_coerce_to_list)]


class SettingsSection(BaseModel):
    """One table of the settings file."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)
