"""`narrator review`."""

import asyncio
import signal
from typing import Annotated

from typer import Option

from agent.cli.options import BundleOption, ConfigOption, StateDirOption
from agent.utils.logs import configure_logging

DEFAULT_PORT = "8080"


def review(
    config: ConfigOption = None,
    web: Annotated[str, Option("--web", metavar="[HOST:]PORT", help="The address of the page.")] = DEFAULT_PORT,
    bundle: BundleOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Serve the page with no camera, to review, search and correct the journal."""
    from agent.application import create_application
    from agent.cli.lifecycle import add_signal_handler
    from agent.config.loader import load_settings
    from agent.config.mqtt import MqttSettings
    from agent.journal.schema import require_journal

    # A running agent may use the same settings, so its address, broker session and output files are not used here.
    settings = load_settings(
        config, state_dir=state_dir, model={"bundle": bundle}, web={"listen": web}, upgrade={"enabled": False}
    ).model_copy(update={"sources": (), "outputs": (), "mqtt": MqttSettings()})
    require_journal(settings.state_dir)
    configure_logging(settings.log.format, settings.log.level, non_blocking=True)

    async def serve_page() -> None:
        async with create_application(settings, [], [], None, lambda publisher: None):
            stop_requested = asyncio.Event()
            for signal_number in (signal.SIGINT, signal.SIGTERM):
                add_signal_handler(signal_number, stop_requested.set)
            await stop_requested.wait()

    asyncio.run(serve_page())
