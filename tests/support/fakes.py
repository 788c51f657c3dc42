"""A scripted model, sources and sink, for tests of scheduling and delivery that need no real inference."""

import asyncio
import json
import threading
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace

from agent import pipeline
from agent.cli.forget import forget
from agent.journal.schema import open_journal
from agent.media.clips import Clip
from agent.model.types import ClipResult, Prediction
from agent.sources.base import Outage


class FakeFrame:
    """A frame that carries the text which FakeNarrator predicts for it."""

    def __init__(self, text):
        self.text = text


class FakeNarrator:
    bundle = SimpleNamespace(manifest=SimpleNamespace(siglip=("fake", "0")))
    vocabulary = None
    provider = "CPUExecutionProvider"

    def __init__(self):
        self.vocabulary_loader = SimpleNamespace(base_entries=(), load=lambda: None)
        self.batches = []
        """The texts of the clips in each call of `encode_clips`."""
        self.stream_count = 0
        self.encode_allowed = threading.Event()
        self.encode_allowed.set()

    def create_stream_state(self):
        self.stream_count += 1
        return SimpleNamespace(text="")

    def encode_clips(self, clips):
        self.batches.append([_get_clip_text(clip) for _, clip in clips])
        self.encode_allowed.wait()
        return [SimpleNamespace(text=text, image_embedding=None, is_too_dark=not text) for text in self.batches[-1]]

    def predict_clips(self, clips, with_next):
        return [self.predict_clip(stream, encoded_clip, with_next) for stream, encoded_clip in clips]

    def predict_clip(self, stream, encoded_clip, with_next):
        stream.text = encoded_clip.text
        prediction = Prediction(stream.text, 0.5, bool(stream.text), "kitchen")
        result = ClipResult(prediction, prediction if stream.text else None, "rest" if with_next else "")
        # A text that is an activity's id is certain evidence for that activity.
        return replace(result, activity_scores={stream.text: 1.0} if stream.text else None)

    def query_stream(self, stream, query):
        return Prediction(f"{query} to {stream.text}", 0.25, False, "kitchen")


def _get_clip_text(clip):
    frame = clip.frames[0]
    return frame.text if isinstance(frame, FakeFrame) else f"second {clip.start:.0f}"


def make_clip(start_seconds, text, duration_seconds=1.0):
    return Clip(start_seconds, start_seconds + duration_seconds, (FakeFrame(text),), time.monotonic())


class FakeFile:
    """A finite source with one clip for each of `texts`. An exception among them is raised."""

    live = False
    persist_events = True
    is_pushed = requires_web_server = False

    def __init__(self, texts, name="film"):
        self.name = name
        self._texts = texts

    async def iter_clips(self):
        for second, text in enumerate(self._texts):
            if isinstance(text, Exception):
                raise text
            yield make_clip(second, text)


class FakeCamera:
    """A live source. Each `send_` method returns once the pipeline has taken the item."""

    live = True
    persist_events = True
    is_pushed = requires_web_server = False

    def __init__(self, name="cam"):
        self.name = name
        self._queue = asyncio.Queue()
        self._clip_count = 0

    async def send_clip(self, text, duration_seconds=0.001):
        await self.send_frames([FakeFrame(text)], duration_seconds)

    async def send_frames(self, frames, duration_seconds=0.001):
        await asyncio.sleep(0.002)  # A clip that starts before a resume is discarded.
        self._clip_count += 1
        start = self._clip_count
        await self.send_item(Clip(start, start + duration_seconds, tuple(frames), time.monotonic()))

    async def send_outage(self):
        await self.send_item(Outage("unplugged"))

    async def send_item(self, item):
        self._queue.put_nowait(item)
        del item
        await self._queue.join()

    async def iter_clips(self):
        while True:
            yield await self._queue.get()
            self._queue.task_done()


class RecordingSink:
    name = "the recording sink"

    def __init__(self):
        self.events = []
        self.write_allowed = threading.Event()
        self.write_allowed.set()
        self.error = None

    def write(self, events):
        self.write_allowed.wait()
        if self.error:
            raise self.error
        self.events += events

    def close(self):
        pass

    def get_types_and_texts(self):
        return [(event.type, event.text) for event in self.events]


async def wait_until_async(condition, timeout_seconds=60):
    async with asyncio.timeout(timeout_seconds):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return result


@asynccontextmanager
async def run_pipeline(settings, sources, sinks=()):
    """Start a live pipeline and yield its Control once the model is loaded. On exit, cancel it as a signal would."""
    applications = []
    create_application = pipeline.create_application

    @asynccontextmanager
    async def capture_application(*arguments):
        pipeline.create_application = create_application
        async with create_application(*arguments) as application:
            applications.append(application)
            yield application

    pipeline.create_application = capture_application
    task = asyncio.create_task(pipeline.run(settings, sources, sinks=sinks))
    try:
        await wait_until_async(lambda: task.done() or applications)
        if task.done():
            task.result()
        yield applications[0].controller
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


async def send_and_wait(camera, control, text):
    """Send a clip, and wait until `text` is the camera's open narration."""
    await camera.send_clip(text)
    await wait_until_async(lambda: getattr(control.get_camera_states()[camera.name].narration, "text", None) == text)


def notify_erasure(control, record):
    """Deliver an erasure record to the runtime's observers without erasing anything on disk."""
    for callback in control._publisher._erase_callbacks:
        callback(record)


async def erase_and_wait(control, **options):
    """Run `narrator forget` with these keyword arguments, and wait until the agent has observed it."""
    observed = asyncio.Event()
    control._publisher.on_erase(lambda record: observed.set())
    await asyncio.to_thread(forget, **options)
    async with asyncio.timeout(60):
        await observed.wait()


def read_journal_events(state_dir):
    with open_journal(state_dir) as connection:
        return [json.loads(body) for (body,) in connection.execute("SELECT body FROM events ORDER BY seq")]
