"""Handlers for the MQTT command topics `enabled/set`, `ask` and `teach`."""

import asyncio
import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

from paho.mqtt.client import MQTTMessage
from pydantic import ValidationError

from agent.control import Control, QueryRequest, Request, TeachRequest
from agent.errors import NarratorError
from agent.events import get_current_timestamp
from agent.mqtt.connection import Connection
from agent.mqtt.errors import BrokerError
from agent.mqtt.topics import Topics

log = logging.getLogger(__name__)

MAX_REQUEST_BYTES = 4096
MAX_REQUEST_TASKS = 32
BACKLOG_IDLE_SECONDS = 0.25
"""Longer than the interval at which AWS IoT delivers queued messages."""
MAX_BACKLOG_SECONDS = 5
ENABLED_BY_PAYLOAD = {"on": True, "true": True, "1": True, "off": False, "false": False, "0": False}


class CommandDispatcher:
    """Executes incoming commands.

    A stored command is one that the broker retained, or queued while the agent was disconnected. Its age is unknown,
    so it can pause a camera but cannot resume, query or teach one.
    """

    def __init__(self, control: Control, topics: Topics, republish_states: Callable[[], None]) -> None:
        self._control = control
        self._topics = topics
        self._republish_states = republish_states
        self._request_tasks: set[asyncio.Task[None]] = set()
        self._paused_by_backlog: set[str] = set()

    async def process_backlog(self, connection: Connection) -> None:
        """Handle the messages that a persistent session has queued. MQTT marks neither them nor their end."""
        self._paused_by_backlog.clear()
        clock = asyncio.get_running_loop().time
        deadline = clock() + MAX_BACKLOG_SECONDS
        idle_seconds = BACKLOG_IDLE_SECONDS if connection.is_session_present else 0
        while True:
            try:
                async with asyncio.timeout(min(idle_seconds, deadline - clock())):
                    message = await connection.receive()
            except TimeoutError:
                return
            await self._handle_message(connection, message, is_queued=connection.is_session_present)

    async def process_forever(self, connection: Connection) -> None:
        while True:
            await self._handle_message(connection, await connection.receive(), is_queued=False)

    def cancel_requests(self) -> None:
        for task in self._request_tasks:
            task.cancel()

    async def _handle_message(self, connection: Connection, message: MQTTMessage, *, is_queued: bool) -> None:
        topic, payload = message.topic, bytes(message.payload)
        camera, _, command = topic.removeprefix(self._topics.prefix).partition("/")
        if command not in ("enabled/set", "ask", "teach"):
            # Home Assistant has restarted, or the will of an earlier connection has arrived late.
            if not message.retain and payload == (b"offline" if topic == self._topics.available else b"online"):
                self._republish_states()
        elif camera not in self._control.get_camera_states() or (not payload and command != "ask"):
            pass  # It matched a wildcard or an old subscription, or it only deletes a retained message.
        elif command == "enabled/set":
            try:
                await self._handle_enabled_set(camera, message, is_queued=is_queued)
            except NarratorError as error:
                log.warning("%s: %s", topic, error)
        elif message.retain:
            log.warning("Ignoring the retained request on %s: it would be executed again at every start.", topic)
        elif is_queued:
            level = logging.WARNING if command == "teach" else logging.DEBUG
            log.log(level, "Ignoring the request on %s, which was sent while the agent was disconnected.", topic)
        elif command == "ask" and not _is_detail_query(payload):
            await self._send_reply(connection, camera, "answer", await handle_ask(self._control, camera, payload))
        elif len(self._request_tasks) < MAX_REQUEST_TASKS:
            # Teaching and the detail query take seconds, and must not delay a pause.
            task = asyncio.create_task(self._handle_slow_request(connection, camera, command, payload))
            self._request_tasks.add(task)
            task.add_done_callback(self._request_tasks.discard)
        # Acknowledged last, so that the broker repeats a pause if the agent crashes before saving it.
        connection.acknowledge(message)

    async def _handle_enabled_set(self, camera: str, message: MQTTMessage, *, is_queued: bool) -> None:
        enabled = ENABLED_BY_PAYLOAD.get(_decode_payload(bytes(message.payload)).lower())
        if enabled is None:
            raise NarratorError("enabled/set takes ON or OFF.")
        is_paused = self._control.get_camera_states()[camera].status == "paused"
        if is_queued and not enabled and not is_paused:
            self._paused_by_backlog.add(camera)
        # The queue is ordered, so a queued ON is known to be newer than a queued OFF, but not than any other pause.
        is_stale = message.retain or (is_queued and camera not in self._paused_by_backlog)
        if not (enabled and is_stale):
            await self._control.set_enabled(camera, enabled)
        elif is_paused:
            raise NarratorError("ON was stored by the broker and may predate the pause. Send it again to resume.")

    async def _handle_slow_request(self, connection: Connection, camera: str, command: str, payload: bytes) -> None:
        handler, suffix = (handle_ask, "answer") if command == "ask" else (handle_teach, "taught")
        reply = await handler(self._control, camera, payload)
        with suppress(BrokerError):  # An answer is stale after a reconnection, and teaching has queued its event.
            await self._send_reply(connection, camera, suffix, reply)

    async def _send_reply(self, connection: Connection, camera: str, suffix: str, reply: str) -> None:
        (refusal,) = await connection.publish([(self._topics.format_topic(camera, suffix), reply)])
        if refusal:
            log.warning("Cannot reply through the broker: %s.", refusal)


async def handle_ask(control: Control, camera: str, payload: bytes) -> str:
    """Return the JSON reply to a query, which is a prediction or an error."""
    reply = _create_reply(camera, payload)
    try:
        request = _parse_query_request(_decode_payload(payload))
        reply["query"] = request.query
        result = await control.query_camera(camera, request.query)
        reply |= asdict(result) | {"confidence": round(float(result.confidence), 3)}
    except NarratorError as error:
        reply["error"] = str(error)
    return json.dumps(reply, ensure_ascii=False)


async def handle_teach(control: Control, camera: str, payload: bytes) -> str:
    """Return the JSON reply to a teach request, which is the example count or an error."""
    reply = _create_reply(camera, payload)
    try:
        request = _parse_teach_request(_decode_payload(payload))
        text = await (control.unteach(request.text) if request.remove else control.teach(camera, request.text))
        reply |= {"text": text, "examples": control.get_example_counts().get(text, 0)}
    except NarratorError as error:
        log.warning("Could not teach from %s. %s", camera, error)
        reply["error"] = str(error)
    return json.dumps(reply, ensure_ascii=False)


def _create_reply(camera: str, payload: bytes) -> dict[str, object]:
    """Return the fields of every reply. The `id` is parsed separately, so that an invalid request also gets it back."""
    reply: dict[str, object] = {"camera": camera, "time": get_current_timestamp()}
    with suppress(ValidationError):
        text = payload[: 16 * MAX_REQUEST_BYTES].decode("utf-8-sig", errors="replace")
        reply |= Request.model_validate_json(text).model_dump(exclude_none=True)
    return reply


def _parse_teach_request(text: str) -> TeachRequest:
    if "\N{REPLACEMENT CHARACTER}" in text:
        raise NarratorError("The narration is not UTF-8 text. Send it as UTF-8.")
    try:
        return TeachRequest.model_validate_json(text) if text.startswith(("{", "[")) else TeachRequest(text=text)
    except ValidationError:
        raise NarratorError(
            'Send the narration as plain text, or as {"text": "feed the gecko", "remove": false}.'
        ) from None


def _is_detail_query(payload: bytes) -> bool:
    with suppress(NarratorError):
        return _parse_query_request(_decode_payload(payload)).query == "detail"
    return False


def _parse_query_request(text: str) -> QueryRequest:
    try:
        if text.startswith("{"):
            return QueryRequest.model_validate_json(text)
        return QueryRequest.model_validate({"query": text.lower()})
    except ValidationError:
        raise NarratorError(
            'Ask current, next, previous, scene or detail, as text or as {"query": "next", "id": "1"}.'
        ) from None


def _decode_payload(payload: bytes) -> str:
    if len(payload) > MAX_REQUEST_BYTES:
        raise NarratorError(f"The request is over the limit of {MAX_REQUEST_BYTES} bytes. Shorten it.")
    return payload.decode("utf-8-sig", errors="replace").strip().strip('"')
