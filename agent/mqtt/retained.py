"""Clears the narration, scene and activities that a broker retains after a crash or a lost connection.

A will covers only one topic, so each connection first writes a record of its cameras to the state directory, and
holds a lock on that file. It deletes the record once their topics are empty. An unlocked record is therefore an
orphan, whose topics the next connection to that broker, or `narrator forget`, clears.
"""

import asyncio
import fcntl
import os
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from pydantic import BaseModel, ValidationError

from agent.config.mqtt import MqttSettings
from agent.config.settings import Settings
from agent.erasure_record import ErasureRecord
from agent.errors import NarratorError, StorageError
from agent.mqtt.broker import BrokerConfig
from agent.mqtt.connection import Connection, Connector
from agent.mqtt.session import SessionStore
from agent.mqtt.topics import Topics
from agent.utils.filesystem import create_private_directory


class RetainedRecord(BaseModel):
    """The cameras whose narration a broker may retain, and how to reach that broker. It contains no password."""

    address: str
    agent_name: str
    cameras: list[str]
    connection_settings: dict[str, str]
    activity_ids: list[str] = []

    def get_topics(self, camera: str | None = None) -> set[str]:
        """Return the narration, scene and activity topics of `camera`, or of every camera."""
        topics = Topics(self.agent_name)
        cameras = [name for name in self.cameras if camera in (None, name)]
        return {topic for name in cameras for topic in topics.list_history_topics(name, self.activity_ids)}


def create_record_file(settings: Settings, broker: BrokerConfig, cameras: Collection[str]) -> BinaryIO:
    """Write a record durably, and return its file, which is locked until it is closed. Blocks."""
    mqtt = settings.mqtt
    paths = {"ca_file": mqtt.ca_file, "cert_file": mqtt.cert_file, "key_file": mqtt.key_file}
    values = {"url": broker.public_url, "username": broker.username, "client_id": mqtt.client_id}
    values |= {key: str(path.absolute()) for key, path in paths.items() if path}
    record = RetainedRecord(
        address=broker.address,
        agent_name=settings.name,
        cameras=list(cameras),
        connection_settings={key: value for key, value in values.items() if value},
        activity_ids=list(settings.activities),
    )
    path = create_private_directory(settings.state_dir / "mqtt") / f"{uuid.uuid4().hex}.retained"
    path.touch(mode=0o600)
    file = path.open("wb", buffering=0)
    try:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(record.model_dump_json().encode())
        os.fsync(file.fileno())
    except OSError:
        file.close()
        path.unlink()
        raise
    return file


def delete_record_file(path: Path) -> None:
    with suppress(OSError):  # A record that remains only causes its topics to be cleared again.
        path.unlink()


def iter_orphans(state_dir: Path) -> Iterator[tuple[Path, RetainedRecord, set[str]]]:
    """Yield the path and content of each unlocked record, and the topics at its broker that a connection owns."""
    orphans, active_records = [], []
    for path in sorted((state_dir / "mqtt").glob("*.retained")):
        try:
            with path.open("rb") as file:
                record = RetainedRecord.model_validate_json(file.read())
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            orphans.append((path, record))
        except BlockingIOError:
            active_records.append(record)
        except FileNotFoundError, ValidationError:
            continue  # It is being deleted or created, and covers no retained message.
        except OSError as error:
            raise StorageError(f"Cannot read {path}: {error.strerror}. Check its owner.") from None
    for path, record in orphans:
        owners = [active for active in active_records if active.address == record.address]
        yield path, record, {topic for owner in owners for topic in owner.get_topics()}


async def clear_topics(connection: Connection, topics: Collection[str]) -> None:
    """Delete the retained messages of `topics`. Raise RefusedError if the broker keeps one."""
    for refusal in await connection.publish([(topic, "") for topic in sorted(topics)], retain=True):
        if refusal:
            raise refusal


def clear_retained_narrations(settings: Settings, record: ErasureRecord) -> None:
    """Clear the orphaned narration, scene and activity topics of the erased camera, or of every camera. Blocks.

    They are cleared whatever the erased interval: no narration is open without its agent. A connected agent clears
    its own topics. Only a broker that may retain one is contacted.

    Raises:
        NarratorError: A broker cannot be reached or refuses. The message names the topics that are left.
    """
    failures = []
    for path, orphan, owned_topics in iter_orphans(settings.state_dir):
        erased_topics = orphan.get_topics(record.camera)
        topics = erased_topics - owned_topics
        try:
            if topics:
                asyncio.run(_connect_and_clear(settings, orphan, topics))
        except NarratorError as error:
            failures.append(
                f"The broker at {orphan.address} may still retain {', '.join(sorted(topics))}: "
                f"{str(error).rstrip('.')}. Repeat this command when it is reachable, with any password in "
                f"NARRATOR_MQTT__PASSWORD; if it no longer exists, delete {path}."
            )
        else:
            if erased_topics == orphan.get_topics():
                delete_record_file(path)
    if failures:
        raise NarratorError(" ".join(failures))


async def _connect_and_clear(settings: Settings, orphan: RetainedRecord, topics: Collection[str]) -> None:
    mqtt = settings.mqtt
    broker = BrokerConfig.from_settings(mqtt)
    if broker is None or broker.address != orphan.address:
        # The run had its URL from a flag or other settings. The password of another broker is never sent.
        has_password = broker is None and "username" in orphan.connection_settings
        password = mqtt.password if has_password else None
        mqtt = MqttSettings.model_validate({**orphan.connection_settings, "password": password})
        broker = BrokerConfig.from_settings(mqtt)
        assert broker is not None
    store = SessionStore(settings.state_dir, broker, orphan.agent_name, mqtt.client_id)
    client_id, is_persistent = store.get_transient_identity()
    with await Connector(broker).connect(client_id, is_persistent=is_persistent) as connection:
        await clear_topics(connection, topics)
