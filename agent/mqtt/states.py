"""Keeps the broker's retained topics equal to the agent's state."""

import asyncio
import logging
from collections.abc import AsyncIterator, Collection
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from pathlib import Path

from agent.config.settings import Settings
from agent.control import CameraState, Control
from agent.errors import NarratorError
from agent.mqtt.activity_totals import ActivityTotals
from agent.mqtt.broker import BrokerConfig
from agent.mqtt.connection import Connection
from agent.mqtt.errors import RefusedError
from agent.mqtt.homeassistant import build_discovery_message
from agent.mqtt.retained import clear_topics, create_record_file, delete_record_file, iter_orphans
from agent.mqtt.topics import Topics
from agent.sinks.publisher import Publisher
from agent.utils.concurrency import iter_backoff_delays

log = logging.getLogger(__name__)

THROTTLED_RETRY_SECONDS = 1
"""AWS IoT limits the rate of retained messages on each topic."""
MIN_REFUSED_RETRY_SECONDS = 30
MAX_REFUSED_RETRY_SECONDS = 3600
_CLEARED_PAYLOADS = ("", "OFF")


class StatePublisher:
    """Publishes availability, Home Assistant discovery and each camera's state, whenever they change."""

    def __init__(
        self,
        broker: BrokerConfig,
        settings: Settings,
        live_cameras: Collection[str],
        control: Control,
        publisher: Publisher,
    ) -> None:
        self.publishes_availability = False
        self._broker = broker
        self._settings = settings
        self._control = control
        self._publisher = publisher
        self._notifier = publisher.notifier
        self._topics = Topics(settings.name)
        self._discovery: dict[str, str] = {}
        if settings.mqtt.discovery:
            prefix = settings.mqtt.discovery_prefix
            self._discovery = dict(
                build_discovery_message(prefix, self._topics, name, settings.activities) for name in live_cameras
            )
        self._sent_payloads: dict[str, str] = {}
        """The last accepted payload of each topic on this connection."""
        self._refused_payloads: dict[str, str | None] = {}
        """The last payload of each refused topic, or None if a retry is due."""
        self._history_topics = {
            topic
            for camera in control.get_camera_states()
            for topic in self._topics.list_history_topics(camera, settings.activities)
        }
        self._uncleared_topics: set[str] = set()
        """The history topics on which the broker may retain something about the wearer."""
        self.activity_totals = ActivityTotals(live_cameras, settings.activities, self._get_states, publisher)
        self._publishes_totals = True
        publisher.on_erase(lambda _: self._notifier.notify_all())

    def republish(self) -> None:
        self._sent_payloads = {}
        self._notifier.notify_all()

    def clear_totals(self) -> None:
        """Call it at shutdown, so that the broker retains no history that a later `forget` would have to erase."""
        self._publishes_totals = False
        self._notifier.notify_all()

    async def wait_until_published(self) -> None:
        await self._notifier.wait_until(lambda: not self._get_pending_payloads())

    @asynccontextmanager
    async def record_retained_topics(self, connection: Connection) -> AsyncIterator[None]:
        """Hold the record of `agent.mqtt.retained` for one connection, and clear what earlier connections left."""
        self._sent_payloads = {}
        cameras = list(self._control.get_camera_states())
        try:
            file = await asyncio.to_thread(create_record_file, self._settings, self._broker, cameras)
        except (OSError, NarratorError) as error:
            log.warning("Cannot record the retained topics, so `forget` will miss them after a crash: %s", error)
            file = None
        if file is None:
            yield
            return
        with file:
            try:
                await self._clear_orphans(connection)
                yield
            finally:
                if not self._uncleared_topics:
                    delete_record_file(Path(file.name))

    async def publish_forever(self, connection: Connection) -> None:
        paused_cameras: set[str] = set()
        while True:
            # A retained OFF would otherwise pause a resumed camera again at the next connection.
            previously_paused, paused_cameras = paused_cameras, self._get_paused_cameras()
            topics = [self._topics.format_topic(name, "enabled/set") for name in previously_paused - paused_cameras]
            with suppress(RefusedError):  # An access control list may forbid the agent to write its command topics.
                await clear_topics(connection, topics)
            await self._publish_pending(connection)
            await self._wait_for_change(paused_cameras)

    async def _wait_for_change(self, paused_cameras: set[str]) -> None:
        await self._notifier.wait_until(
            lambda: self._get_pending_payloads() or paused_cameras != self._get_paused_cameras()
        )

    async def _publish_pending(self, connection: Connection) -> None:
        # `republish` replaces the dictionary, so that what is in flight now is sent again.
        sent_payloads, payloads = self._sent_payloads, self._get_pending_payloads()
        new_text_topics = {topic for topic, payload in payloads.items() if payload not in _CLEARED_PAYLOADS}
        new_text_topics = (new_text_topics & self._history_topics) - self._uncleared_topics
        self._uncleared_topics |= new_text_topics
        refusals = await connection.publish(list(payloads.items()), retain=True)
        for (topic, payload), refusal in zip(payloads.items(), refusals, strict=True):
            self._apply_result(topic, payload, refusal, was_empty=topic in new_text_topics)
            if refusal is None:
                sent_payloads[topic] = payload
        self._notifier.notify_all()
        if any(refusal and refusal.is_throttling for refusal in refusals):
            await asyncio.sleep(THROTTLED_RETRY_SECONDS)

    def defer_refused_topic(self, refusal: RefusedError) -> None:
        """Defer the message whose refusal closed the connection, so that it does not also close the next one."""
        payloads = self._get_pending_payloads()
        if refusal.topic in payloads and not refusal.is_throttling:
            self._refused_payloads[refusal.topic] = payloads[refusal.topic]
            self._notifier.notify_all()

    def _apply_result(self, topic: str, payload: str, refusal: RefusedError | None, *, was_empty: bool) -> None:
        is_empty = was_empty if refusal else payload in _CLEARED_PAYLOADS
        if is_empty:
            self._uncleared_topics.discard(topic)
        if refusal is None:
            self._refused_payloads.pop(topic, None)
        elif not refusal.is_throttling:
            if topic not in self._refused_payloads:
                log.warning("Broker %s: %s.", self._broker.address, refusal)
            self._refused_payloads[topic] = payload

    async def retry_refused_forever(self) -> None:
        """Run across connections: a broker may disconnect after each refusal, so retries must become rare."""
        await self._notifier.wait_until(lambda: self._refused_payloads)
        for delay_seconds in iter_backoff_delays(MIN_REFUSED_RETRY_SECONDS, MAX_REFUSED_RETRY_SECONDS):
            await asyncio.sleep(delay_seconds)
            self._refused_payloads = dict.fromkeys(self._refused_payloads)
            self._notifier.notify_all()

    async def _clear_orphans(self, connection: Connection) -> None:
        for path, orphan, owned_topics in iter_orphans(self._settings.state_dir):
            if orphan.address != self._broker.address:
                continue
            self._uncleared_topics |= orphan.get_topics() & self._history_topics
            cameras = [camera for camera in orphan.cameras if owned_topics.isdisjoint(orphan.get_topics(camera))]
            statuses = [(Topics(orphan.agent_name).format_topic(camera, "status"), "offline") for camera in cameras]
            try:
                await clear_topics(connection, orphan.get_topics() - owned_topics)
                await connection.publish(statuses, retain=True)
            except RefusedError as error:
                log.warning("Broker %s may retain the narration of an earlier run: %s.", self._broker.address, error)
            else:
                delete_record_file(path)

    def _get_paused_cameras(self) -> set[str]:
        return {name for name, state in self._control.get_camera_states().items() if state.status == "paused"}

    def _get_states(self) -> dict[str, CameraState]:
        """Return the cameras' states without what `forget` has erased."""
        is_erased = self._publisher.is_erased
        return {
            name: replace(
                state,
                narration=None if state.narration and is_erased(state.narration) else state.narration,
                activities=tuple(event for event in state.activities if not is_erased(event)),
            )
            for name, state in self._control.get_camera_states().items()
        }

    def _get_pending_payloads(self) -> dict[str, str]:
        payloads = self._discovery | self._topics.build_state_messages(self._get_states(), self._settings.activities)
        for (camera, activity_id), total in self.activity_totals.totals.items():
            for kind, value in total._asdict().items():
                topic = self._topics.format_topic(camera, f"{kind}/{activity_id}")
                payloads[topic] = str(value) if self._publishes_totals else ""
        if self.publishes_availability:
            payloads[self._topics.available] = "online"
        return {
            topic: payload
            for topic, payload in payloads.items()
            if payload not in (self._sent_payloads.get(topic), self._refused_payloads.get(topic))
        }
