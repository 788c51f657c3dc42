"""Home Assistant's MQTT discovery: one device for each camera."""

import json
import re
import zlib
from collections.abc import Mapping
from importlib.metadata import version
from typing import get_args

from agent.config.activities import ActivitySettings
from agent.control import CameraStatus
from agent.mqtt.topics import Topics
from agent.vocabulary.activities import load_builtin_activities

# Home Assistant refuses a state of over 255 characters, and shows "None" as unknown.
TEXT_VALUE_TEMPLATE = "{{ value[:255] if value else 'None' }}"


def build_discovery_message(
    prefix: str, topics: Topics, camera: str, activities: Mapping[str, ActivitySettings]
) -> tuple[str, str]:
    """Return the topic under `prefix` and the JSON payload that announce `camera` to Home Assistant."""
    # The checksum distinguishes names that differ only in characters that an id cannot contain.
    slug = re.sub(r"[^A-Za-z0-9_-]", "_", f"narrator_{topics.agent_name}_{camera}")
    device_id = f"{slug}_{zlib.crc32(topics.format_topic(camera, '').encode()):08x}"
    agent_availability = {"topic": topics.available}
    camera_availability = {
        "topic": topics.format_topic(camera, "status"),
        "value_template": "{{ 'online' if value == 'online' else 'offline' }}",
    }
    availability = [agent_availability, camera_availability]
    text_sensor = {"platform": "sensor", "value_template": TEXT_VALUE_TEMPLATE, "availability": availability}
    components: dict[str, dict[str, object]] = {
        "narration": {**text_sensor, "name": "Narration", "icon": "mdi:text-short"},
        "scene": {**text_sensor, "name": "Scene", "icon": "mdi:map-marker"},
        "activity": {
            **text_sensor,
            "name": "Activity",
            "icon": "mdi:run",
            "device_class": "enum",
            "options": list(load_builtin_activities()),
        },
        "status": {
            "platform": "sensor",
            "name": "Camera status",
            "device_class": "enum",
            "options": get_args(CameraStatus),
            "entity_category": "diagnostic",
        },
        "enabled": {
            "platform": "switch",
            "name": "Narrating",
            "icon": "mdi:eye",
            "state_topic": topics.format_topic(camera, "enabled/state"),
            "command_topic": topics.format_topic(camera, "enabled/set"),
        },
    }
    for activity_id, settings in activities.items():
        label = settings.label or activity_id
        # The totals stay available while the camera is off.
        total_sensor = {"platform": "sensor", "value_template": TEXT_VALUE_TEMPLATE}
        by_topic: dict[str, dict[str, object]] = {
            "activities": {"platform": "binary_sensor", "name": label, "availability": availability},
            "last_seen": {**total_sensor, "name": f"{label} last seen", "device_class": "timestamp"},
            "seconds_today": {
                **total_sensor,
                "name": f"{label} time today",
                "device_class": "duration",
                "unit_of_measurement": "s",
                "state_class": "measurement",
                "suggested_display_precision": 0,
            },
        }
        for kind, component in by_topic.items():
            # The entity id follows the activity's id, so that changing a label breaks no automation.
            suffix = "" if kind == "activities" else f"_{kind}"
            components[f"{kind}_{activity_id}"] = {
                **component,
                "state_topic": topics.format_topic(camera, f"{kind}/{activity_id}"),
                "default_entity_id": f"{component['platform']}.{camera}_on_{topics.agent_name}_{activity_id}{suffix}",
            }
    sw_version = version("vlog-narrator")
    payload = {
        "device": {
            "identifiers": [device_id],
            "name": f"{camera} on {topics.agent_name}",
            "model": "vlog-narrator",
            "sw_version": sw_version,
        },
        "origin": {"name": "vlog-narrator", "sw_version": sw_version},
        "availability": [agent_availability],
        "availability_mode": "all",
        "qos": 1,
        "components": {
            key: {"unique_id": f"{device_id}_{key}", "state_topic": topics.format_topic(camera, key), **component}
            for key, component in components.items()
        },
    }
    return f"{prefix}/device/{device_id}/config", json.dumps(payload)
