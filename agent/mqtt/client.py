"""The MQTT client of a running agent: maintains the connection, and exchanges events, states and commands."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress

from agent.config.settings import Settings
from agent.control import Control
from agent.errors import NarratorError
from agent.mqtt.broker import BrokerConfig
from agent.mqtt.commands import CommandDispatcher
from agent.mqtt.connection import KEEPALIVE_SECONDS, Connection, Connector
from agent.mqtt.delivery import EventSender
from agent.mqtt.errors import BrokerError, RefusedError
from agent.mqtt.session import SessionStore
from agent.mqtt.states import StatePublisher
from agent.mqtt.topics import Topics
from agent.sinks.publisher import Publisher
from agent.sources.base import Source
from agent.utils.concurrency import iter_backoff_delays, run_background_tasks

log = logging.getLogger(__name__)

STARTUP_TIMEOUT_SECONDS = 2
DELIVERY_TIMEOUT_SECONDS = 10
SHUTDOWN_TIMEOUT_SECONDS = 1
OFFLINE_TIMEOUT_SECONDS = 0.2
MIN_STABLE_SECONDS = KEEPALIVE_SECONDS
"""The loss of a connection that lasted this long, as after a suspend, logs a warning only if reconnecting fails."""


class MqttClient:
    def __init__(
        self,
        broker: BrokerConfig,
        settings: Settings,
        sources: Sequence[Source],
        control: Control,
        publisher: Publisher,
    ) -> None:
        live_cameras = [source.name for source in sources if source.live]
        self._is_live = bool(live_cameras)
        self._address = broker.address
        self._outbox = publisher.outbox
        self._connector = Connector(broker)
        self._topics = Topics(settings.name)
        cameras = [source.name for source in sources]
        self._topic_filters = self._topics.build_filters(cameras, settings.mqtt, is_live=self._is_live)
        self._store = SessionStore(settings.state_dir, broker, settings.name, settings.mqtt.client_id)
        self._agent_client_id = self._store.get_agent_client_id()
        self._events = EventSender(self._outbox, self._topics, self._store, broker.address)
        self._states = StatePublisher(broker, settings, live_cameras, control, publisher)
        self._commands = CommandDispatcher(control, self._topics, self._states.republish)
        self._first_attempt_done = asyncio.Event()
        self._connected_at: float | None = None
        self._is_flapping = False
        self._last_error: str | None = None

    @asynccontextmanager
    async def connect(self) -> AsyncIterator[None]:
        """Maintain the connection while the block runs, then wait briefly for the last events to be delivered."""
        with self._store.hold_agent_lock() if self._is_live else nullcontext():
            self._outbox.register_backlog_metric()
            async with run_background_tasks(
                self._reconnect_forever(),
                self._states.retry_refused_forever(),
                self._states.activity_totals.refresh_forever(),
            ):
                if self._is_live:
                    # A pause that was sent while the agent was down must apply before the first frame.
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self._first_attempt_done.wait(), STARTUP_TIMEOUT_SECONDS)
                try:
                    yield
                finally:
                    self._commands.cancel_requests()
                    self._states.clear_totals()
                    if self._connected_at is not None:
                        with suppress(TimeoutError):
                            await asyncio.wait_for(self._wait_until_flushed(), SHUTDOWN_TIMEOUT_SECONDS)

    async def finish(self) -> None:
        """Wait until the broker has accepted all events.

        Raises:
            NarratorError: It refuses an event, or accepts none within `DELIVERY_TIMEOUT_SECONDS`.
        """
        while True:
            acknowledged_count = self._outbox.acknowledged_batch_count
            with suppress(TimeoutError):
                await asyncio.wait_for(self._wait_until_flushed(), DELIVERY_TIMEOUT_SECONDS)
            if not len(self._outbox):
                return
            if self._is_refused() or self._outbox.acknowledged_batch_count == acknowledged_count:
                cause = self._events.refusal or self._last_error or "no response"
                raise NarratorError(
                    f"{len(self._outbox)} events did not reach the broker at {self._address}: {cause}. "
                    "They stay in the journal; the next run with this broker sends them."
                )

    def _is_refused(self) -> bool:
        return self._events.refusal is not None and not self._events.refusal.is_throttling

    async def _wait_until_flushed(self) -> None:
        await self._outbox.notifier.wait_until(lambda: self._outbox.is_empty() or self._is_refused())
        if self._connected_at is not None or not self._is_refused():
            await self._states.wait_until_published()

    async def _reconnect_forever(self) -> None:
        delays = iter_backoff_delays()
        while True:
            try:
                await self._run_connection()
            except BrokerError as error:
                uptime_seconds = None if self._connected_at is None else time.monotonic() - self._connected_at
                self._is_flapping = uptime_seconds is not None and uptime_seconds < MIN_STABLE_SECONDS
                was_stable = uptime_seconds is not None and not self._is_flapping
                if was_stable:
                    delays, self._last_error = iter_backoff_delays(), None
                self._report_failure(error, was_stable=was_stable)
            self._connected_at = None
            self._first_attempt_done.set()
            await asyncio.sleep(next(delays))

    def _report_failure(self, error: BrokerError, *, was_stable: bool) -> None:
        if isinstance(error, RefusedError) and error.topic:
            if error.topic.endswith("/events"):
                self._events.set_refusal(error)
                return
            self._states.defer_refused_topic(error)
        elif was_stable:
            log.info("Broker %s: %s. Reconnecting.", self._address, error)
            return
        if str(error) != self._last_error:
            log.warning("Broker %s: %s. Trying again; events wait in the journal.", self._address, error)
            self._last_error = str(error)

    async def _run_connection(self) -> None:
        if self._is_live:
            client_id, is_persistent = self._agent_client_id, True
        else:
            client_id, is_persistent = self._store.get_transient_identity()
        self._states.publishes_availability = self._owns_availability()
        will = (self._topics.available, "offline") if self._states.publishes_availability else None
        with await self._connector.connect(client_id, is_persistent=is_persistent, will=will) as connection:
            self._connected_at = time.monotonic()
            if self._is_flapping:
                connection.disable_pipelining()
            else:
                version = "5" if connection.supports_reason_codes else "3.1.1"
                log.info("Publishing to %s under %s with MQTT %s.", self._address, self._topics.prefix, version)
            try:
                if self._is_live:
                    await self._store.update_session(connection, client_id, self._topic_filters)
                # A file run that resumes the live agent's session leaves its subscriptions and messages to it.
                await self._serve_connection(connection, handles_commands=self._is_live or not is_persistent)
            finally:
                # A clean disconnect discards the will.
                if will and self._owns_availability():
                    with suppress(BrokerError, TimeoutError):
                        await asyncio.wait_for(connection.publish([will], retain=True), OFFLINE_TIMEOUT_SECONDS)

    async def _serve_connection(self, connection: Connection, *, handles_commands: bool) -> None:
        if handles_commands:
            for refusal in await connection.subscribe(self._topic_filters):
                if not self._is_flapping:
                    log.warning("Broker %s: %s. No message on that topic will arrive.", self._address, refusal)
            await self._commands.process_backlog(connection)
        self._first_attempt_done.set()
        async with (
            self._states.record_retained_topics(connection),
            run_background_tasks(self._states.publish_forever(connection), self._events.send_forever(connection)),
        ):
            if handles_commands:
                await self._commands.process_forever(connection)
            while True:
                await connection.receive()

    def _owns_availability(self) -> bool:
        """Return False for a file run while a live agent of the same name publishes `available`."""
        return self._is_live or not self._store.is_agent_running()
