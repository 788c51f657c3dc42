"""`narrator run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from agent.cli.options import BundleOption, ConfigOption, DeviceOption, RerankerOption, StateDirOption, VocabularyOption
from agent.config.log import LogFormat
from agent.utils.logs import configure_logging


def run(
    sources: Annotated[
        list[str] | None,
        Argument(
            metavar="SOURCE...", help="A video, a directory, a camera's number or a URL, optionally as NAME=SOURCE."
        ),
    ] = None,
    config: ConfigOption = None,
    mqtt: Annotated[str | None, Option("--mqtt", metavar="URL", help="The broker, as mqtt://HOST or mqtts://.")] = None,
    name: Annotated[str | None, Option("--name", metavar="AGENT", help="This agent's name in MQTT topics.")] = None,
    output: Annotated[
        list[Path] | None,
        Option("--output", "-o", metavar="FILE", help="Also write a .jsonl, .vtt or .srt file. May be repeated."),
    ] = None,
    overwrite: Annotated[
        bool, Option("--overwrite", help="Replace output files that exist, and import finished recordings again.")
    ] = False,
    per_clip: Annotated[bool, Option("--per-clip", help="Also publish every clip's result.")] = False,
    web: Annotated[
        str | None, Option("--web", metavar="[HOST:]PORT", help="Serve the live page, health checks and metrics.")
    ] = None,
    vocabulary: VocabularyOption = None,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
    no_upgrade: Annotated[bool, Option("--no-upgrade", help="Learn no narrations for new scenes.")] = False,
    device: DeviceOption = None,
    reranker: RerankerOption = None,
    log_format: Annotated[LogFormat | None, Option("--log-format", help="How logs are written.")] = None,
) -> None:
    """Narrate videos, cameras and streams. With no source, narrate a built-in demo."""
    from agent.config.loader import load_settings

    settings = load_settings(
        config,
        sources=sources or None,
        name=name,
        outputs=output or None,
        overwrite=overwrite or None,
        per_clip=per_clip or None,
        vocabulary=vocabulary,
        state_dir=state_dir,
        model={"bundle": bundle, "device": device, "reranker": reranker},
        upgrade={"enabled": False if no_upgrade else None},
        mqtt={"url": mqtt},
        web={"listen": web},
        log={"format": log_format},
    )
    configure_logging(settings.log.format, settings.log.level, non_blocking=True)

    from agent.cli.lifecycle import run_until_stopped

    run_until_stopped(settings)
