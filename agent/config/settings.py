"""The root settings model."""

import re
import socket
import unicodedata
from typing import Annotated

import platformdirs
from pydantic import Field, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from agent.config.activities import MAX_ACTIVITIES, ActivityId, ActivitySettings
from agent.config.capture import CaptureSettings
from agent.config.journal import JournalSettings
from agent.config.log import LogSettings
from agent.config.model import ModelSettings
from agent.config.mqtt import MqttSettings
from agent.config.section import ItemList, UserPath
from agent.config.train import TrainSettings
from agent.config.upgrade import UpgradeSettings
from agent.config.web import WebSettings

APP_NAME = "vlog-narrator"
ENV_PREFIX = "NARRATOR_"


def _get_default_name() -> str:
    return re.sub(r"[^\w.-]", "-", socket.gethostname())[:64] or "agent"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        extra="forbid",
        frozen=True,
        hide_input_in_errors=True,
        coerce_numbers_to_str=True,
        env_prefix=ENV_PREFIX,
        env_nested_delimiter="__",
        env_ignore_empty=True,
    )

    sources: Annotated[ItemList[str], NoDecode] = Field(default=(), repr=False)
    """The files, cameras and streams to narrate; if empty, the page's camera with `web.listen`, else the demo."""
    name: str = Field(default_factory=_get_default_name)
    """The agent's name in MQTT topics, of up to 64 letters, digits, `.`, `-` and `_`; by default the host name."""
    outputs: Annotated[ItemList[UserPath], NoDecode] = ()
    """The `.jsonl`, `.vtt` and `.srt` files to write events to."""
    overwrite: bool = False
    """Whether output files that exist are replaced, and recordings that were imported are narrated again."""
    per_clip: bool = False
    """Whether to publish the result of every clip, in addition to start and end events."""
    vocabulary: UserPath | None = None
    """A vocabulary file that replaces the built-in vocabulary."""
    state_dir: UserPath = Field(default_factory=lambda: platformdirs.user_state_path(APP_NAME))
    """The directory of user data: the journal, the vocabulary store, pause state and web credentials."""
    cache_dir: UserPath = Field(default_factory=lambda: platformdirs.user_cache_path(APP_NAME))
    """The directory of data that can be rebuilt: model bundles and text embeddings."""
    activities: dict[ActivityId, ActivitySettings] = Field(default={}, max_length=MAX_ACTIVITIES)
    """Your own activities, each in a table `[activities.ID]`."""
    capture: CaptureSettings = CaptureSettings()
    model: ModelSettings = ModelSettings()
    train: TrainSettings = TrainSettings()
    upgrade: UpgradeSettings = UpgradeSettings()
    mqtt: MqttSettings = MqttSettings()
    journal: JournalSettings = JournalSettings()
    web: WebSettings = WebSettings()
    log: LogSettings = LogSettings()

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)  # The pattern does not match combining accents.
        if not re.fullmatch(r"[\w.-]{1,64}", name):
            raise ValueError("use up to 64 letters, digits, dots, hyphens and underscores")
        return name
