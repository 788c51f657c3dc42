"""The interface between a running agent and its remote controls: the web API and MQTT."""

from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from datetime import tzinfo
from typing import Annotated, Literal, Protocol

from pydantic import BaseModel, ConfigDict, Field

from agent.events import ActivityStartEvent, Event, StartEvent
from agent.journal.reader import JournalFilter
from agent.media.frames import Frame
from agent.model.types import Prediction, Query
from agent.search.moments import Moment
from agent.sinks.publisher import Notification
from agent.vocabulary.entries import Entry

CameraStatus = Literal["connecting", "online", "offline", "paused"]
CameraQuery = Literal[Query, "detail"]


@dataclass(frozen=True, slots=True)
class CameraState:
    status: CameraStatus
    narration: StartEvent | None
    """The open narration, if any."""
    activities: tuple[ActivityStartEvent, ...] = ()
    """The open activities, oldest first."""


@dataclass(frozen=True, slots=True)
class CorrectionResult:
    text: str
    """Normalized."""
    taught: bool
    warning: str | None = None
    """The cause, if teaching was requested and did not happen."""


class Request(BaseModel):
    id: Annotated[str, Field(max_length=256)] | int | None = None
    """The sender's correlation id, which an MQTT reply repeats."""


class QueryRequest(Request):
    query: CameraQuery


class TeachRequest(Request):
    model_config = ConfigDict(extra="forbid")  # A misspelt "remove" must not teach.

    text: str
    remove: bool = False


class Control(Protocol):
    """Call it from the event loop.

    Methods raise NotFoundError for an unknown camera or narration, InvalidStateError if the camera's state rules the
    request out, NotReadyError while the model loads, QueueFullError if too many requests are pending, StorageError or
    SubprocessError for a failure on the device, and NarratorError for invalid text.
    """

    @property
    def is_ready(self) -> bool:
        """Whether the model is loaded."""

    def get_camera_states(self) -> Mapping[str, CameraState]: ...

    def get_latest_frame(self, camera: str) -> Frame | None:
        """Return None while the camera is paused or offline."""

    async def set_enabled(self, camera: str, enabled: bool) -> None:
        """Pause or resume a live camera. The state persists across restarts."""

    async def query_camera(self, camera: str, query: CameraQuery) -> Prediction: ...

    async def teach(self, camera: str, text: str) -> str:
        """Store the camera's latest clips as examples of `text`. Return the normalized text, once it is in use."""

    async def unteach(self, text: str) -> str:
        """Delete the examples of `text`, and return the normalized text."""

    def get_example_counts(self) -> Mapping[str, int]:
        """Return the number of examples of each taught narration."""

    def get_learned_entries(self) -> Sequence[Entry]:
        """Return the narrations that upgrades have added and that are still in use, oldest first."""

    async def correct_narration(self, narration_id: str, text: str, *, teach: bool) -> CorrectionResult:
        """Replace an ended narration's text in the journal. With `teach`, its image embedding becomes an example."""

    async def delete_span(self, span_id: str) -> None:
        """Erase one narration, with what was learned or taught from it, or one activity."""

    async def flush_journal(self) -> None:
        """Wait for queued events, so that a following read of the journal includes them."""

    async def search(
        self, text: str, filters: JournalFilter, limit: int, offset: int = 0, zone: tzinfo | None = None
    ) -> list[Moment]: ...

    async def get_recent_events(self, limit: int) -> list[Event]:
        """Return the journal's latest start, end and vocabulary events, and each camera's, oldest first."""

    def subscribe(self) -> AbstractAsyncContextManager[AsyncIterator[Notification]]:
        """Yield later events, erasures and clock steps, and None for other changes. A slow reader loses events."""
