"""Options and output that several commands share. An option defaults to None, which leaves its setting unchanged."""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import Option

from agent.config import model
from agent.events import format_json
from agent.utils.timeparse import TIME_HELP

ConfigOption = Annotated[Path | None, Option("--config", "-c", metavar="FILE", help="A TOML settings file.")]
StateDirOption = Annotated[
    Path | None, Option("--state-dir", metavar="DIR", help="Directory of the journal, vocabulary and pause state.")
]
VocabularyOption = Annotated[
    Path | None, Option("--vocabulary", metavar="FILE", help="A vocabulary file that replaces the default one.")
]
BundleOption = Annotated[Path | None, Option("--bundle", metavar="DIR", help="A bundle made by `narrator export`.")]
DeviceOption = Annotated[model.Device | None, Option("--device", help="The device that runs the models.")]
RerankerOption = Annotated[
    model.RerankerChoice | None,
    Option("--reranker", help="Rescore narrations with a larger model. auto: on a GPU, if the bundle has it."),
]
SinceOption = Annotated[str | None, Option("--since", "--from", metavar="TIME", help=f"{TIME_HELP}.")]
UntilOption = Annotated[
    str | None, Option("--until", "--to", metavar="TIME", help="As --since. A date alone includes that day.")
]
CameraOption = Annotated[str | None, Option("--camera", metavar="NAME", help="Only this camera's events.")]
BackboneOption = Annotated[
    str | None, Option("--backbone", metavar="NAME", help="A Hugging Face causal language model to replace GPT-2.")
]


def print_result(fields: Mapping[str, object], text: str) -> None:
    """Print `text`, which the caller has sanitized, if stdout is a terminal, and otherwise `fields` as a JSON line."""
    print(text if sys.stdout.isatty() else format_json(fields), flush=True)
