"""Runs one HTTP server for each address in the settings and the WHIP sources."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from agent.config.web import WebSettings
from agent.control import Control
from agent.sources.base import Source
from agent.utils.concurrency import run_background_tasks
from agent.web import health, whip
from agent.web.api import ApiHandlers
from agent.web.authentication import Authenticator
from agent.web.journal_api import JournalHandlers
from agent.web.middleware import MAX_BODY_BYTES, install_middleware
from agent.web.pairing import log_site_address
from agent.web.sites import Site, create_sites

STATIC_DIRECTORY = Path(__file__).with_name("static")


def _is_server_error(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError | ConnectionError))


# aiohttp logs a malformed request with a traceback that quotes it, including any token. The client receives a 400.
_http_log = logging.getLogger("agent.web.http")
_http_log.addFilter(_is_server_error)


@asynccontextmanager
async def serve_web(
    settings: WebSettings, control: Control, sources: Sequence[Source], state_dir: Path
) -> AsyncIterator[None]:
    """Serve the page, health checks, metrics and WHIP until the context exits."""
    async with AsyncExitStack() as stack:
        sites = create_sites(settings, sources, state_dir)
        file_cameras = {source.name for source in sources if not source.live}
        for site in sites:
            runner = web.AppRunner(
                _create_app(site, control, file_cameras, state_dir),
                access_log=None,  # A URL can contain the token.
                logger=_http_log,
                auto_decompress=False,
                handler_cancellation=True,
                keepalive_timeout=75,
                shutdown_timeout=0.1,
            )
            await runner.setup()
            stack.push_async_callback(runner.cleanup)
            try:
                await web.TCPSite(runner, site.host, site.port, ssl_context=site.tls_context).start()
            except OSError as error:
                raise site.create_bind_error(error) from None
            log_site_address(site)
        certificates = {site.generated_certificate for site in sites if site.generated_certificate}
        async with run_background_tasks(*(certificate.run_renewal() for certificate in certificates)):
            yield


def _create_app(site: Site, control: Control, file_cameras: set[str], state_dir: Path) -> web.Application:
    async def get_page(request: web.Request) -> web.FileResponse:
        return web.FileResponse(STATIC_DIRECTORY / "index.html")

    app = web.Application(client_max_size=MAX_BODY_BYTES)
    authenticator = Authenticator(site)
    install_middleware(app, authenticator)
    app.router.add_post("/api/session", authenticator.create_session)
    app.add_routes([web.get("/", get_page), web.static("/static", STATIC_DIRECTORY)])
    app.add_routes(health.create_routes(control))
    api = ApiHandlers(control, {source.name: whip.get_endpoint_path(source) for source in site.sources}, file_cameras)
    app.add_routes(api.create_routes())
    app.on_shutdown.append(api.close_event_streams)
    journal_api = JournalHandlers(control, state_dir)
    app.add_routes(journal_api.create_routes())
    app.cleanup_ctx.append(journal_api.run_threads)
    app.on_response_prepare.append(whip.RejectedOfferLogger(site.sources).observe_response)
    for source in site.sources:
        app.add_routes(whip.create_routes(source))
    return app
