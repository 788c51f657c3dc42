import json
import re
from collections import Counter

from agent.config.activities import ActivitySettings
from agent.mqtt.homeassistant import build_discovery_message
from agent.mqtt.topics import Topics


def test_discovery_message_follows_home_assistant_schema():
    """The rules are those of homeassistant/components/mqtt/schemas.py and discovery.py."""
    topic, payload = build_discovery_message(
        "homeassistant", Topics("küche.local"), "cam", {"stove": ActivitySettings(match="fry egg")}
    )
    config = json.loads(payload)
    assert re.fullmatch(r"homeassistant/device/[a-zA-Z0-9_-]+/config", topic)
    assert config.keys() == {"device", "origin", "components", "availability", "availability_mode", "qos"}
    assert config["device"]["identifiers"] and config["origin"]["name"]
    components = config["components"].values()
    assert Counter(component["platform"] for component in components) == {"sensor": 6, "switch": 1, "binary_sensor": 1}
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]+", key) for key in config["components"])
    assert len({component["unique_id"] for component in components}) == 8
    assert (
        build_discovery_message("h", Topics("a_b"), "c", {})[0]
        != build_discovery_message("h", Topics("a"), "b_c", {})[0]
    )
