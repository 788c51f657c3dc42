"""The implementation of `agent.control.Control`."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from datetime import tzinfo
from typing import NamedTuple

from agent.control import CameraQuery, CameraState, CorrectionResult
from agent.errors import InvalidStateError, NotFoundError, NotReadyError, StorageError
from agent.events import Event
from agent.journal.reader import JournalFilter
from agent.media.frames import Frame
from agent.model.types import Prediction
from agent.runtime.camera import CameraSession
from agent.runtime.inference import InferenceExecutor, StreamContext
from agent.runtime.pause_store import PauseStore
from agent.runtime.search_service import SearchService
from agent.runtime.teaching import TeachingService
from agent.runtime.upgrades import UpgradeCoordinator
from agent.runtime.vocabulary_manager import VocabularyManager
from agent.search.moments import Moment
from agent.sinks.publisher import Notification, Publisher
from agent.vocabulary.entries import Entry

log = logging.getLogger(__name__)

SAVE_RETRY_SECONDS = 2


class ModelServices(NamedTuple):
    """The components that exist only once the model is loaded."""

    inference: InferenceExecutor
    upgrades: UpgradeCoordinator
    teaching: TeachingService
    search: SearchService


class Controller:
    def __init__(
        self, cameras: Sequence[CameraSession], store: PauseStore, vocabulary: VocabularyManager, publisher: Publisher
    ) -> None:
        """Restores the pause states in `store`, so create it before the sources are read."""
        self._cameras = {camera.name: camera for camera in cameras}
        self._pause_store = store
        self._vocabulary = vocabulary
        self._publisher = publisher
        self._services: ModelServices | None = None
        self._save_lock = asyncio.Lock()
        self._unsaved_cameras = set(store.load())
        for name in self._unsaved_cameras:
            self._cameras[name].set_enabled(False)

    async def retry_pause_saves(self) -> None:
        """Run until cancelled, so that a pause which could not be saved is saved once the disk recovers."""
        while True:
            for camera in list(self._unsaved_cameras):
                with suppress(StorageError):
                    await self._save_pause_state(camera)
            await asyncio.sleep(SAVE_RETRY_SECONDS)

    def set_model_services(self, services: ModelServices) -> None:
        self._services = services

    @property
    def is_ready(self) -> bool:
        return self._services is not None

    def get_camera_states(self) -> Mapping[str, CameraState]:
        return {name: camera.get_camera_state() for name, camera in self._cameras.items()}

    def get_latest_frame(self, camera: str) -> Frame | None:
        return self._get_camera(camera).latest_frame

    async def set_enabled(self, camera: str, enabled: bool) -> None:
        session = self._get_camera(camera)
        if not session.live:
            raise InvalidStateError(
                f"{camera} is a file, and only a live camera can be paused. Stop the agent instead."
            )
        if enabled != session.enabled:
            log.info("%s is %s.", camera, "resumed" if enabled else "paused")
        session.set_enabled(enabled)
        if not enabled and self._services:
            self._services.upgrades.cancel_upgrade(camera)
        self._unsaved_cameras.add(camera)
        await self._save_pause_state(camera)

    async def query_camera(self, camera: str, query: CameraQuery) -> Prediction:
        context = self._get_active_context(camera, "ask")
        if query == "detail":
            prediction = await self._get_services().inference.query_stream(context, "current")
            return await self._get_services().upgrades.add_detail(self._cameras[camera], prediction)
        if query == "previous" and (previous := self._cameras[camera].get_previous_prediction()):
            return previous
        return await self._get_services().inference.query_stream(context, query)

    async def teach(self, camera: str, text: str) -> str:
        if not self._get_camera(camera).live:
            raise InvalidStateError(
                f"{camera} is a file, and only a live camera can be taught. Correct its rows instead."
            )
        context = self._get_active_context(camera, "teach")
        overridden = self._cameras[camera].get_camera_state().narration
        text = await self._get_services().teaching.teach(camera, context, text)
        if overridden:  # The action may end before the taught narration opens.
            self._cameras[camera].revise_narration(overridden.id, text)
        return text

    async def unteach(self, text: str) -> str:
        return await self._get_services().teaching.unteach(text)

    def get_example_counts(self) -> Mapping[str, int]:
        return self._vocabulary.get_example_counts()

    def get_learned_entries(self) -> Sequence[Entry]:
        return self._vocabulary.get_learned_entries()

    async def correct_narration(self, narration_id: str, text: str, *, teach: bool) -> CorrectionResult:
        await self.flush_journal()
        result = await self._get_services().teaching.correct_narration(narration_id, text, teach=teach)
        for camera in self._cameras.values():
            camera.revise_narration(narration_id, result.text)
        return result

    async def delete_span(self, span_id: str) -> None:
        await self.flush_journal()
        await self._get_services().teaching.delete_span(span_id)

    async def flush_journal(self) -> None:
        await self._publisher.flush_journal()

    async def search(
        self, text: str, filters: JournalFilter, limit: int, offset: int = 0, zone: tzinfo | None = None
    ) -> list[Moment]:
        await self._publisher.flush_journal()
        return await self._get_services().search.search(text, filters, limit, offset, zone)

    async def get_recent_events(self, limit: int) -> list[Event]:
        return await self._publisher.get_recent_events(limit, list(self._cameras))

    def subscribe(self) -> AbstractAsyncContextManager[AsyncIterator[Notification]]:
        return self._publisher.subscribe()

    async def _save_pause_state(self, camera: str) -> None:
        async with self._save_lock:
            enabled = self._cameras[camera].enabled
            await asyncio.to_thread(self._pause_store.save, camera, paused=not enabled)
            if enabled == self._cameras[camera].enabled:
                self._unsaved_cameras.discard(camera)

    def _get_services(self) -> ModelServices:
        if self._services is None:
            raise NotReadyError("The model is still loading. Try again in a moment.")
        return self._services

    def _get_camera(self, name: str) -> CameraSession:
        if name not in self._cameras:
            raise NotFoundError(f"There is no camera named {name!r}. Choose from {', '.join(self._cameras)}.")
        return self._cameras[name]

    def _get_active_context(self, name: str, verb: str) -> StreamContext:
        session = self._get_camera(name)
        if not session.enabled:
            raise InvalidStateError(f"{name} is paused. Resume it, then {verb} again.")
        if not session.context.has_result:
            raise InvalidStateError(f"There is no picture from {name} yet. {verb.title()} again once it is narrated.")
        return session.context
