"""Builds the agent's components from its settings, and closes them in reverse order."""

import logging
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from agent import metrics
from agent.config.settings import Settings
from agent.events import Event
from agent.journal.writer import JournalWriter
from agent.mqtt.broker import BrokerConfig
from agent.mqtt.client import MqttClient
from agent.mqtt.session import get_destination_key
from agent.runtime import inference as inference_module
from agent.runtime.controller import Controller, ModelServices
from agent.runtime.deferred_clips import DeferredClipBuffer
from agent.runtime.inference import InferenceExecutor
from agent.runtime.pause_store import CAMERA_LOCK_PREFIX, PauseStore
from agent.runtime.scheduler import ClipScheduler
from agent.runtime.search_service import SearchService
from agent.runtime.teaching import TeachingService
from agent.runtime.upgrades import UpgradeCoordinator
from agent.runtime.vocabulary_manager import VocabularyManager
from agent.sinks.base import Sink
from agent.sinks.files import create_file_sinks
from agent.sinks.publisher import Publisher
from agent.sources.base import Source
from agent.sources.factory import open_sources
from agent.sources.file import list_directory_recordings
from agent.utils.concurrency import DaemonThreadExecutor, DropOldestQueue, run_background_tasks
from agent.utils.filesystem import hold_lock
from agent.utils.urls import format_host_port

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Application:
    scheduler: ClipScheduler
    inference: InferenceExecutor
    upgrades: UpgradeCoordinator
    vocabulary: VocabularyManager
    controller: Controller
    publisher: Publisher
    mqtt: MqttClient | None
    deferred_clips: DeferredClipBuffer = field(default_factory=DeferredClipBuffer)

    async def finish(self) -> None:
        """After every source has ended, deliver all events, then raise NarratorError for any failure."""
        try:
            await self.publisher.finish()
        finally:
            if self.mqtt:
                await self.mqtt.finish()
        self.scheduler.raise_source_errors()


def create_sources(settings: Settings) -> list[Source]:
    """Open `settings.sources`. The default is the page's camera if the page is served, and otherwise the demo."""
    specs = settings.sources
    if not specs and settings.web.address:
        specs = (f"phone=whip://{format_host_port(*settings.web.address)}/phone",)
    elif not specs:
        log.info("No source was given, so this is the demo. Give a video, a camera's number or a URL to see your own.")
        specs = ("demo",)
    return open_sources(specs, settings.capture)


@asynccontextmanager
async def create_application(
    settings: Settings,
    sources: Sequence[Source],
    sinks: Sequence[Sink],
    reader: DropOldestQueue[Event] | None,
    on_publisher: Callable[[Publisher], None],
) -> AsyncIterator[Application]:
    """Start every component. On exit the cameras stop before the outputs, so their end events reach every sink."""
    file_sinks = create_file_sinks(settings, [source.name for source in sources], list_directory_recordings(sources))
    metrics.initialize_series([source.name for source in sources])
    broker = BrokerConfig.from_settings(settings.mqtt)
    async with AsyncExitStack() as stack:
        _lock_live_sources(stack, settings, sources)
        journal = JournalWriter(
            settings.state_dir,
            settings.journal,
            broker=get_destination_key(broker, settings.name) if broker else None,
            transient_cameras={source.name for source in sources if not source.persist_events},
        )
        publisher = Publisher(journal, [*sinks, *file_sinks], reader)
        on_publisher(publisher)
        await stack.enter_async_context(publisher.open())
        vocabulary = VocabularyManager(settings.state_dir, [source.name for source in sources])
        publisher.on_clock_step(vocabulary.handle_clock_step)
        scheduler = ClipScheduler(settings, sources, publisher)
        pause_store = PauseStore(settings.state_dir, _get_default_names(settings, sources))
        controller = Controller(scheduler.cameras, pause_store, vocabulary, publisher)
        await stack.enter_async_context(run_background_tasks(controller.retry_pause_saves()))
        mqtt = MqttClient(broker, settings, sources, controller, publisher) if broker else None
        if mqtt:
            await stack.enter_async_context(mqtt.connect())
        if settings.web.listen or any(source.requires_web_server for source in sources):
            from agent.web.server import serve_web

            await stack.enter_async_context(serve_web(settings.web, controller, sources, settings.state_dir))
        await stack.enter_async_context(scheduler.read_sources())

        # The model loads last, so that an error in a sink, the broker, the page or a camera shows without delay.
        inference_thread = stack.enter_context(DaemonThreadExecutor("inference"))
        narrator = await inference_thread.submit(inference_module.load_narrator, settings)
        publisher.set_embedding_model("@".join(narrator.bundle.manifest.siglip))
        activity_scorer = await inference_thread.submit(inference_module.load_activity_scorer, settings, narrator)
        inference = InferenceExecutor(narrator, activity_scorer, inference_thread, predict_next=settings.per_clip)
        await stack.enter_async_context(vocabulary.track_store(narrator))
        upgrades = UpgradeCoordinator(settings, sources, vocabulary, publisher)
        await stack.enter_async_context(upgrades.start(narrator.bundle, narrator.vocabulary_loader.base_entries))
        teaching_thread = stack.enter_context(DaemonThreadExecutor("teaching"))
        teaching = TeachingService(settings, narrator.bundle, inference, vocabulary, publisher, teaching_thread)
        search = SearchService(settings, narrator.bundle, stack.enter_context(DaemonThreadExecutor("search")))
        controller.set_model_services(ModelServices(inference, upgrades, teaching, search))
        yield Application(scheduler, inference, upgrades, vocabulary, controller, publisher, mqtt)


def _get_default_names(settings: Settings, sources: Sequence[Source]) -> dict[str, str]:
    """Map each live source's name to the name that it would have without `NAME=`, which identifies its address."""
    default_names = {source.name: source.name for source in sources if source.live}
    for spec in settings.sources:
        name, separator, target = spec.partition("=")
        if separator and name in default_names:
            default_names[name] = open_sources([target], settings.capture)[0].name
    return default_names


def _lock_live_sources(stack: AsyncExitStack, settings: Settings, sources: Sequence[Source]) -> None:
    """Two agents on one camera would journal everything twice, and only one would obey a pause."""
    for source in sources:
        if source.live:
            error_message = (
                f"Another agent is narrating {source.name} into {settings.state_dir}. "
                "Stop it, name this camera differently, or give another --state-dir."
            )
            stack.enter_context(hold_lock(settings.state_dir, CAMERA_LOCK_PREFIX + source.name, error_message))
