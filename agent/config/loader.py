"""Settings from a TOML file, the environment and flags, validated once."""

import difflib
import os
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource, SettingsError

from agent.config.activities import ActivitySettings
from agent.config.section import expand_home
from agent.config.settings import ENV_PREFIX, Settings
from agent.errors import NarratorError
from agent.utils.redaction import sanitize_text

MAX_FILE_BYTES = 1_000_000


def load_settings(config: Path | None = None, **flags: Any) -> Settings:
    """Load settings. `flags` override the environment, which overrides the file `config`. None flags are ignored."""
    path = config or os.environ.get(f"{ENV_PREFIX}CONFIG")
    file_values = _read_file(expand_home(Path(path))) if path else {}
    try:
        return Settings(**_deep_merge(_deep_merge(file_values, _read_environment()), flags))
    except ValidationError as error:
        # A misspelt key is also reported as a missing one, which is the less helpful message.
        first = min(error.errors(include_input=False), key=lambda details: details["type"] == "missing")
        raise NarratorError(_format_error(first)) from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise NarratorError(
                f"{path} is over 1 MB, which is too large for a settings file. Check the path given to --config."
            )
        settings = tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise NarratorError(f"Cannot read {path}: {error.strerror}. Check the path given to --config.") from None
    except UnicodeDecodeError:
        raise NarratorError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        raise NarratorError(f'{path} is not valid TOML: {error}. Write each setting as key = "value".') from None
    for key in settings.keys() - Settings.model_fields.keys():
        raise NarratorError(_format_unknown_key(key))
    return settings


def _read_environment() -> dict[str, Any]:
    known_keys = {key.replace(".", "__").upper() for key in _iter_keys()} | {"CONFIG"}
    for variable in os.environ:
        key = variable.removeprefix(ENV_PREFIX)
        if key == variable or key in known_keys or key.startswith("ACTIVITIES__"):
            continue
        # Only likely typos are errors: Kubernetes sets variables such as NARRATOR_PORT for a service of that name.
        if matches := difflib.get_close_matches(key, known_keys, n=1, cutoff=0.75):
            raise NarratorError(f"{variable} is not a setting. Did you mean {ENV_PREFIX}{matches[0]}?")
    try:
        return EnvSettingsSource(Settings)()
    except SettingsError as error:
        raise NarratorError(
            f"Bad {ENV_PREFIX} variable: {error}. Name one setting, as in NARRATOR_MQTT__URL."
        ) from None


def _deep_merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        if isinstance(value, Mapping):
            base_value = merged.get(key, {})
            # A scalar in place of a table is kept, so that validation reports it.
            merged[key] = _deep_merge(base_value, value) if isinstance(base_value, Mapping) else base_value
        elif value is not None:
            merged[key] = value
    return merged


def _iter_keys(model: type[BaseModel] = Settings, prefix: str = "") -> Iterator[str]:
    for name, field in model.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _iter_keys(field.annotation, f"{prefix}{name}.")
        else:
            yield prefix + name


def _format_unknown_key(key: str) -> str:
    if key.startswith("activities."):
        return f"Unknown setting {key!r}. An activity has the keys {', '.join(ActivitySettings.model_fields)}."
    known_keys = [*_iter_keys(), *Settings.model_fields]
    # A key under the wrong table is the most common mistake in TOML.
    misplaced = [name for name in known_keys if name.rpartition(".")[2] == key.rpartition(".")[2]]
    nearest = difflib.get_close_matches(key, misplaced or known_keys, n=1, cutoff=0)[0]
    hint = " (above the first [table])" if "." in key and "." not in nearest else ""
    return f"Unknown setting {key!r}. Did you mean {nearest!r}{hint}?"


def _format_error(error: ErrorDetails) -> str:
    key = sanitize_text(".".join(part for part in error["loc"] if isinstance(part, str) and part != "[key]"))
    if error["type"] == "extra_forbidden":
        return _format_unknown_key(key)
    if error["type"] in ("model_type", "dict_type") and key.startswith("activities"):
        return f'Bad setting {key}: each activity is a table. Write [activities.ID] and, under it, match = ["..."].'
    if error["type"] == "model_type":
        table_keys = ", ".join(name.removeprefix(f"{key}.") for name in _iter_keys() if name.startswith(f"{key}."))
        return f"Bad setting {key}: it is a table. Write [{key}] and, under it, any of {table_keys}."
    if error["type"] == "missing":
        return f"Bad setting {key}: it is required."
    return f"Bad setting {key}: {error['msg'].removeprefix('Value error, ').rstrip('.')}."
