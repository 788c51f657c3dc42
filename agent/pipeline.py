"""The data flow: sources -> clips -> encode -> defer -> predict -> publish."""

from collections.abc import Callable, Sequence
from itertools import zip_longest

from agent.application import Application, create_application
from agent.config.settings import Settings
from agent.events import Event
from agent.runtime.deferred_clips import EncodedItem
from agent.runtime.scheduler import Batch
from agent.sinks.base import Sink
from agent.sinks.publisher import Publisher
from agent.sources.base import Source
from agent.utils.concurrency import DropOldestQueue


async def run(
    settings: Settings,
    sources: Sequence[Source],
    *,
    sinks: Sequence[Sink] = (),
    reader: DropOldestQueue[Event] | None = None,
    on_publisher: Callable[[Publisher], None] = lambda publisher: None,
) -> None:
    """Narrate until every source has ended. Cancellation ends the open narrations and flushes the sinks.

    Events go to the journal, the outputs in `settings`, `sinks`, and `reader`, the Python API's queue.
    `on_publisher` receives the publisher before the first event. Raises StorageError if a journal write is lost.
    """
    async with create_application(settings, sources, sinks, reader, on_publisher) as app:
        async for batch in app.scheduler.iter_batches(uses_gpu=app.inference.uses_gpu):
            await _process_batch(app, batch)
        await app.finish()


async def _process_batch(app: Application, batch: Batch) -> None:
    for camera in batch.exhausted_cameras:
        await _predict_and_publish(app, [app.deferred_clips.pop(camera)])
        camera.close()
    encoded_clips = await app.inference.encode_clips([(item.context, item.clip) for item in batch.clips])
    queues = []
    for item, encoded_clip in zip(batch.clips, encoded_clips, strict=True):
        # A new scene starts a vocabulary upgrade. A file's clips are deferred while novelty detection is pending.
        defer_count = await app.upgrades.observe_clip(item, encoded_clip)
        app.deferred_clips.append(item, encoded_clip)
        queues.append(app.deferred_clips.pop(item.camera, keep_count=defer_count))
    await _predict_and_publish(app, queues)


async def _predict_and_publish(app: Application, queues: Sequence[Sequence[EncodedItem]]) -> None:
    """Each queue holds one camera's clips. A clip depends on the one before, so a batch takes one from each queue."""
    for column in zip_longest(*queues):
        items = [entry for entry in column if entry]
        results = await app.inference.predict_clips([(item.context, encoded_clip) for item, encoded_clip in items])
        for (item, encoded_clip), result in zip(items, results, strict=True):
            app.vocabulary.record_usage(result.current.text, item.camera.name)
            item.camera.publish_result(item.context, item.clip, result, is_too_dark=encoded_clip.is_too_dark)
