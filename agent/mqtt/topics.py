"""The agent's MQTT topics, and the payloads of the retained ones."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from agent.config.mqtt import MqttSettings
from agent.control import CameraState
from agent.vocabulary.activities import load_builtin_activities

MAX_SUBSCRIPTIONS = 50
"""The quota of AWS IoT for one connection."""


@dataclass(frozen=True, slots=True)
class Topics:
    agent_name: str

    @property
    def prefix(self) -> str:
        return f"narrator/{self.agent_name}/"

    @property
    def available(self) -> str:
        return f"{self.prefix}available"

    def format_topic(self, camera: str, suffix: str) -> str:
        return f"{self.prefix}{camera}/{suffix}"

    def build_filters(self, cameras: Collection[str], mqtt: MqttSettings, *, is_live: bool) -> list[str]:
        """Return the filters for the commands of `cameras` and, for a live agent, the status topics that it follows.

        Filters are exact where the quota allows, because an access control list may reject wildcards. Those for
        `enabled/set` always are, because AWS IoT sends no retained message to a wildcard subscription.
        """
        other_filters = [self.available] if is_live else []
        if is_live and mqtt.discovery:
            other_filters.append(f"{mqtt.discovery_prefix}/status")
        request_cameras = cameras if 3 * len(cameras) + len(other_filters) <= MAX_SUBSCRIPTIONS else ["+"]
        return [
            *(self.format_topic(camera, "enabled/set") for camera in cameras),
            *(self.format_topic(camera, suffix) for camera in request_cameras for suffix in ("ask", "teach")),
            *other_filters,
        ]

    def list_history_topics(self, camera: str, activity_ids: Collection[str]) -> list[str]:
        """Return the retained topics that reveal what the wearer does or did."""
        suffixes = [f"{kind}/{key}" for key in activity_ids for kind in ("activities", "last_seen", "seconds_today")]
        return [self.format_topic(camera, suffix) for suffix in ("narration", "scene", "activity", *suffixes)]

    def build_state_messages(self, cameras: Mapping[str, CameraState], activity_ids: Collection[str]) -> dict[str, str]:
        """Return the payload of each retained state topic. An empty payload deletes the retained message."""
        return {
            self.format_topic(name, suffix): payload
            for name, state in cameras.items()
            for suffix, payload in _build_payloads(state, activity_ids).items()
        }


def _build_payloads(state: CameraState, activity_ids: Collection[str]) -> dict[str, str]:
    open_ids = [event.activity for event in state.activities]
    return {
        "narration": state.narration.text if state.narration else "",
        "scene": state.narration.scene if state.narration else "",
        # Two ids can qualify if the user has redefined a built-in activity.
        "activity": next((key for key in reversed(open_ids) if key in load_builtin_activities()), ""),
        **{f"activities/{key}": "ON" if key in open_ids else "OFF" for key in activity_ids},
        "status": state.status,
        "enabled/state": "OFF" if state.status == "paused" else "ON",
    }
