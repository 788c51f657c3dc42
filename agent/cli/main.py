"""The `narrator` command."""

import atexit
import gc
import io
import logging
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from agent.cli.describe import describe
from agent.cli.doctor import doctor
from agent.cli.export import export
from agent.cli.forget import forget
from agent.cli.report import report
from agent.cli.review import review
from agent.cli.run import run
from agent.cli.search import ask, search
from agent.cli.training import calibrate, evaluate, import_checkpoint, train
from agent.cli.vocab import vocab
from agent.errors import NarratorError
from agent.utils.logs import configure_logging

log = logging.getLogger("agent")

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

# Registration order is the order of --help.
app.command()(run)
app.command()(describe)
app.command()(export)
app.command()(train)
app.command("eval")(evaluate)
app.command()(calibrate)
app.command()(import_checkpoint)
app.add_typer(vocab, name="vocab")
app.command()(search)
app.command()(ask)
app.command()(report)
app.command()(review)
app.command()(forget)
app.command()(doctor)


def _print_version(requested: bool) -> None:
    if requested:
        print(version("vlog-narrator"))
        raise typer.Exit


@app.callback()
def parse_global_options(
    _version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Narrate, each second, what the wearer of a camera is doing."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments` (default: `sys.argv`). Exits with 1 on a user error and 70 on an internal one."""
    configure_logging()
    atexit.register(gc.freeze)  # Collecting the imported modules at exit would take 0.1 s.
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A file name that is not UTF-8 holds lone surrogates, which are written as escapes that JSON accepts.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(arguments, prog_name="narrator")
    except NarratorError as error:
        log.error("%s", error)
        sys.exit(1)
    except PermissionError as error:
        log.error("No permission to use %s. Run this as its owner.", error.filename)
        sys.exit(1)
    except Exception:
        # The log formatter redacts passwords in library messages; the default exception hook would not.
        log.exception("Internal error in vlog-narrator.")
        sys.exit(70)
