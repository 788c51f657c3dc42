"""The `[journal]` settings."""

from pydantic import Field

from agent.config.section import SettingsSection


class JournalSettings(SettingsSection):
    max_megabytes: float = Field(default=1000, ge=1, allow_inf_nan=False)
    """Size limit of the journal in megabytes, above which the oldest events are deleted, clip events first."""
    max_days: float | None = Field(default=None, gt=0, le=36500)
    """Age in days after which events are deleted; if unset, only the size limit applies."""
    image_embeddings: bool = True
    """Whether each narration is stored with an image embedding, which search by image and corrections use."""
