"""`narrator doctor`."""

from dataclasses import asdict
from typing import Annotated

import typer

from agent.cli.options import (
    BundleOption,
    ConfigOption,
    DeviceOption,
    RerankerOption,
    StateDirOption,
    VocabularyOption,
    print_result,
)
from agent.utils.logs import configure_logging
from agent.utils.redaction import sanitize_text

STATUS_COLORS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


def doctor(
    sources: Annotated[list[str] | None, typer.Argument(metavar="SOURCE...", help="Sources to try.")] = None,
    config: ConfigOption = None,
    mqtt: Annotated[str | None, typer.Option("--mqtt", metavar="URL", help="A broker to try.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="AGENT", help="The name in MQTT topics.")] = None,
    web: Annotated[str | None, typer.Option("--web", metavar="[HOST:]PORT", help="An address to try.")] = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
    device: DeviceOption = None,
    reranker: RerankerOption = None,
) -> None:
    """Try the bundle, provider, sources, broker and page as `run` would use them. Exits with 1 if any fails."""
    from agent.cli.checks import run_checks
    from agent.config.loader import load_settings

    settings = load_settings(
        config,
        sources=sources or None,
        name=name,
        vocabulary=vocabulary,
        state_dir=state_dir,
        model={"bundle": bundle, "device": device, "reranker": reranker},
        mqtt={"url": mqtt},
        web={"listen": web},
    )
    configure_logging(settings.log.format, "debug" if settings.log.level == "debug" else "warning")
    failed = False
    for result in run_checks(settings):
        failed |= result.status == "failed"
        status = typer.style(f"{result.status:8}", fg=STATUS_COLORS[result.status])
        print_result(asdict(result), f"{status} {result.check:14} {sanitize_text(result.detail)}")
    if failed:
        raise typer.Exit(1)
