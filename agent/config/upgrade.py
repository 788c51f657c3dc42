"""The `[upgrade]` settings."""

from contextlib import suppress
from typing import Self

from pydantic import Field, SecretStr, field_validator, model_validator

from agent.config.section import SettingsSection, UserPath
from agent.errors import NarratorError
from agent.utils.urls import parse_url


class UpgradeSettings(SettingsSection):
    enabled: bool = True
    """Whether `run` learns narrations for new scenes; narrations learned earlier are used either way."""
    endpoint: SecretStr | None = None
    """The base URL of an OpenAI-compatible API; if unset, the models run locally and no frame leaves the device."""
    api_key: SecretStr | None = None
    """The bearer token that is sent to the endpoint."""
    ca_file: UserPath | None = None
    """A PEM file of the certificate authorities to trust for an HTTPS endpoint, in place of the system's."""
    vision_model: str | None = Field(default=None, min_length=1)
    """The vision model, as a Hugging Face name, a directory or an endpoint's model name; if unset, SmolVLM2-500M."""
    language_model: str | None = Field(default=None, min_length=1)
    """The language model, named in the same way; if unset, the vision model, or SmolLM2-360M beside a local one."""
    max_per_hour: float = Field(default=20, gt=0, le=3600)
    """The maximum number of upgrades per hour for all cameras together, in bursts of up to 5."""
    max_learned: int = Field(default=2000, ge=10, le=20_000)
    """The maximum number of learned narrations, beyond which the least recently used are evicted."""
    timeout_seconds: float = Field(default=180, gt=0, le=86_400)
    """The timeout of one upgrade or `detail` query in seconds, excluding model downloads and builds."""
    idle_seconds: float = Field(default=60, ge=0, le=86_400)
    """The number of seconds for which the worker process keeps its models loaded after a request."""

    @property
    def names_local_model(self) -> bool:
        """Whether models run with transformers, instead of the bundle's model or an endpoint's."""
        return not self.endpoint and bool(self.vision_model or self.language_model)

    @field_validator("endpoint")
    @classmethod
    def _validate_endpoint(cls, endpoint: SecretStr | None) -> SecretStr | None:
        if endpoint is None:
            return None
        with suppress(NarratorError):
            url = parse_url(endpoint.get_secret_value())
            if url.host and url.scheme in ("http", "https"):
                return endpoint
        raise ValueError("write it as http://HOST:PORT/v1 or https://HOST/v1")

    @field_validator("api_key")
    @classmethod
    def _validate_api_key(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key else ""
        if not (text.isascii() and text.isprintable()):
            raise ValueError("it contains a line break or a non-ASCII character; copy it again")
        return SecretStr(text) if text else None

    @model_validator(mode="after")
    def _require_endpoint_model(self) -> Self:
        if self.endpoint and not (self.vision_model or self.language_model):
            raise ValueError("with an endpoint, set vision_model to the name of one of its models")
        return self
