"""The messages between WorkerClient and the worker process, each sent as one line of JSON."""

from pathlib import Path
from typing import IO, Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

from agent.upgrade.candidates import Candidates


class _Message(BaseModel, frozen=True, ser_json_bytes="base64", val_json_bytes="base64"):
    def send(self, stream: IO[str]) -> None:
        stream.write(self.model_dump_json() + "\n")
        stream.flush()


class InitRequest(_Message, frozen=True):
    """The first line of input. It carries the secrets, because any account can read a command line."""

    bundle_directory: Path
    cache_dir: Path
    settings: dict[str, Any]


class CandidatesRequest(_Message, frozen=True):
    kind: Literal["candidates"] = "candidates"
    jpeg: bytes


class DetailRequest(_Message, frozen=True):
    kind: Literal["detail"] = "detail"
    jpeg: bytes
    narration: str


class CandidatesReply(_Message, frozen=True):
    kind: Literal["candidates"] = "candidates"
    candidates: Candidates
    embeddings: bytes
    """Little-endian fp16, shape (len(candidates.texts), visual_dim + sentence_dim)."""


class DetailReply(_Message, frozen=True):
    kind: Literal["detail"] = "detail"
    text: str


class ProgressReply(_Message, frozen=True):
    """Restarts the timeout during a download. Without a message, it is only a heartbeat."""

    kind: Literal["progress"] = "progress"
    message: str = ""


class ErrorReply(_Message, frozen=True):
    kind: Literal["error"] = "error"
    message: str


type Request = Annotated[CandidatesRequest | DetailRequest, Field(discriminator="kind")]
REQUEST_ADAPTER: TypeAdapter[Request] = TypeAdapter(Request)
type Reply = Annotated[CandidatesReply | DetailReply | ProgressReply | ErrorReply, Field(discriminator="kind")]
REPLY_ADAPTER: TypeAdapter[Reply] = TypeAdapter(Reply)
