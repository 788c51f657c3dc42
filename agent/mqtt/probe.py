"""Tests the broker operations of a run, without changing any topic that a run publishes."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from agent.config.settings import Settings
from agent.mqtt.broker import BrokerConfig
from agent.mqtt.connection import Connection, Connector
from agent.mqtt.errors import BrokerError
from agent.mqtt.homeassistant import build_discovery_message
from agent.mqtt.retained import clear_topics
from agent.mqtt.session import SessionStore
from agent.mqtt.topics import Topics
from agent.sources.base import Source

ECHO_TIMEOUT_SECONDS = 3
MIN_CONNECT_INTERVAL_SECONDS = 1
"""AWS IoT accepts one connection a second for each client identifier."""


async def probe_broker(broker: BrokerConfig, settings: Settings, sources: Sequence[Source]) -> list[str]:
    """Connect with the will, subscribe, and publish an empty retained message to `<camera>/doctor`.

    Returns:
        A warning for each limitation that does not stop the delivery of events.

    Raises:
        BrokerError: A run would fail to deliver events or to receive commands.
    """
    topics = Topics(settings.name)
    store = SessionStore(settings.state_dir, broker, settings.name, settings.mqtt.client_id)
    is_agent_running = store.is_agent_running()
    client_id, is_persistent = store.get_transient_identity()
    connector = Connector(broker)
    try:
        # The will has its own connection: a broker that disconnects after a refused request would publish it.
        will = (topics.available, "offline")
        (await connector.connect(client_id, is_persistent=is_persistent, will=will)).close()
    except BrokerError as error:
        if is_agent_running and settings.mqtt.client_id:
            return [f"the running agent has mqtt.client_id, and with the identifier {client_id} {error}"]
        raise
    if settings.mqtt.client_id or broker.is_rate_limited:
        await asyncio.sleep(MIN_CONNECT_INTERVAL_SECONDS)
    with await connector.connect(client_id, is_persistent=is_persistent) as connection:
        warnings = await _probe_topics(connection, settings, sources)
    # An event cannot be published as a test, so an ACL rule for that topic alone is known only from a run.
    if cause := store.read_refusal():
        if is_agent_running:
            raise BrokerError(cause)
        warnings.append(f"in the last run {cause}")
    return warnings


async def _probe_topics(connection: Connection, settings: Settings, sources: Sequence[Source]) -> list[str]:
    topics = Topics(settings.name)
    cameras = [source.name for source in sources] or ["camera"]
    live_cameras = [source.name for source in sources if source.live]
    warnings: list[str] = []
    filters = topics.build_filters(cameras, settings.mqtt, is_live=bool(live_cameras))
    command_filters = topics.build_filters(cameras, settings.mqtt, is_live=False)
    if subscription_refusals := await connection.subscribe(command_filters):
        raise subscription_refusals[0]
    warnings += map(str, await connection.subscribe([topic for topic in filters if topic not in command_filters]))

    probe_topics = [topics.format_topic(camera, "doctor") for camera in cameras]
    is_subscribed = not await connection.subscribe(probe_topics[:1])
    try:
        await clear_topics(connection, probe_topics)
        is_echoed = is_subscribed and await _wait_for_echo(connection, probe_topics[0])
    finally:
        connection.unsubscribe(probe_topics[0])
    if not is_echoed:
        cause = f"it did not deliver a test message on {probe_topics[0]}; allow reading and writing {topics.prefix}#"
        # MQTT 3.1.1 acknowledges a message that it discards, so only the echo shows that publishing works.
        if not connection.supports_reason_codes:
            raise BrokerError(cause)
        warnings.append(cause)

    if live_cameras and settings.mqtt.discovery:
        config_topic, _ = build_discovery_message(settings.mqtt.discovery_prefix, topics, live_cameras[0], {})
        refusals = await connection.publish([(config_topic.removesuffix("config") + "doctor", "")], retain=True)
        warnings += [f"Home Assistant will not discover the cameras: {error}" for error in refusals if error]
    return warnings


async def _wait_for_echo(connection: Connection, topic: str) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(ECHO_TIMEOUT_SECONDS):
            while (await connection.receive()).topic != topic:
                pass
            return True
    return False
