"""Few-shot teaching, and the edits of the journal that change what is taught.

A narration's examples come from a camera's latest clips, or from the image embedding of a corrected journal row.
"""

import logging
import time
from collections.abc import Callable

from agent.config.settings import Settings
from agent.control import CorrectionResult
from agent.errors import InvalidStateError, NarratorError, StorageError
from agent.events import VocabularyEvent, parse_timestamp
from agent.journal import editing
from agent.model.bundle import Bundle
from agent.runtime.clock import get_uptime, to_unix_time
from agent.runtime.erasure import erase_span
from agent.runtime.inference import InferenceExecutor, StreamContext
from agent.runtime.vocabulary_manager import VocabularyManager
from agent.sinks.publisher import Publisher
from agent.utils.concurrency import DaemonThreadExecutor, RequestLimiter
from agent.vocabulary.files import parse_narration
from agent.vocabulary.normalization import to_gerund_phrase
from agent.vocabulary.store import CorrectionRecord, VocabularyStore

log = logging.getLogger(__name__)

MAX_PENDING_REQUESTS = 8
MAX_EXAMPLE_AGE_SECONDS = 60


class TeachingService:
    def __init__(
        self,
        settings: Settings,
        bundle: Bundle,
        inference: InferenceExecutor,
        vocabulary: VocabularyManager,
        publisher: Publisher,
        thread: DaemonThreadExecutor,
    ) -> None:
        self._store = VocabularyStore(settings.state_dir)
        self._settings = settings
        self._bundle = bundle
        self._inference = inference
        self._vocabulary = vocabulary
        self._publisher = publisher
        self._thread = thread
        self._limiter = RequestLimiter(MAX_PENDING_REQUESTS, "teaching requests")

    async def teach(self, camera: str, context: StreamContext, text: str) -> str:
        text = parse_narration(text)
        # Read the examples first, because newer clips replace them while the text is embedded.
        examples = await self._inference.get_recent_examples(context)
        if not examples:
            raise InvalidStateError(f"{camera} has no recent clip with visible content. Aim it, and teach again.")
        capture_times = [_to_uptime(example.timestamp) for example in examples]

        def save_examples() -> None:
            self._embed_text(text)
            dated_examples = [
                example._replace(timestamp=to_unix_time(capture_time))
                for example, capture_time in zip(examples, capture_times, strict=True)
            ]
            self._store.save_examples(text, camera, self._bundle.manifest.siglip, dated_examples)

        await self._update_store(save_examples)
        if text not in self._vocabulary.get_example_counts():
            raise InvalidStateError("The examples were erased or removed while they were being taught. Teach again.")
        log.info("Taught a narration from %d clip%s of %s.", len(examples), "" if len(examples) == 1 else "s", camera)
        self._publisher.publish(VocabularyEvent(camera=camera, scene=to_gerund_phrase(text), added=(text,)))
        return text

    async def unteach(self, text: str) -> str:
        text = parse_narration(text)
        await self._update_store(lambda: self._store.delete_examples(text))
        return text

    async def correct_narration(self, narration_id: str, text: str, *, teach: bool) -> CorrectionResult:
        text = parse_narration(text)
        return await self._update_store(lambda: self._apply_correction(narration_id, text, teach=teach))

    async def delete_span(self, span_id: str) -> None:
        summary = await self._update_store(lambda: erase_span(self._settings, span_id))
        if summary.failures:
            raise StorageError(" ".join(summary.failures))

    def _apply_correction(self, narration_id: str, text: str, *, teach: bool) -> CorrectionResult:
        """The journal is corrected first, and even if teaching fails."""
        state_dir = self._settings.state_dir
        narration = editing.read_narration(state_dir, narration_id)
        scenes = self._vocabulary.find_scenes(text) or [to_gerund_phrase(text)]
        scene = narration.segment.scene if narration.segment.scene in scenes else scenes[0]
        editing.correct_narration(state_dir, narration_id, text, scene)
        self._store.delete_correction(narration.segment.correction_key)
        if not teach:
            return CorrectionResult(text, taught=False)
        try:
            self._save_correction(narration_id, narration, text)
        except NarratorError as error:
            return CorrectionResult(text, taught=False, warning=f"The narrator was not taught. {error}")
        return CorrectionResult(text, taught=True)

    def _save_correction(self, narration_id: str, narration: editing.StoredNarration, text: str) -> None:
        if narration.embedding is None:
            raise InvalidStateError("This row has no image embedding; see journal.image_embeddings.")
        segment, model = narration.segment, self._bundle.manifest.siglip
        if narration.embedding_model != "@".join(model):
            raise InvalidStateError("This row's image embedding is from another image model.")
        self._embed_text(text)
        timestamps = dict.fromkeys([(segment.time, segment.ended), (segment.start_time, segment.end_time)])
        time_ranges = [(parse_timestamp(start), parse_timestamp(end)) for start, end in timestamps]
        record = CorrectionRecord(segment.correction_key, segment.camera, time_ranges, narration.embedding)
        self._store.save_correction(text, model, record)
        try:  # `narrator forget` erases the journal before the store, so this detects any erasure that missed `record`.
            editing.read_narration(self._settings.state_dir, narration_id)
        except NarratorError:
            self._store.delete_correction(segment.correction_key)
            raise

    def _embed_text(self, text: str) -> None:
        """Call it before storing `text`, so that no agent that reloads has to load the text encoder."""
        from agent.model.embedding_worker import embed_in_subprocess

        embed_in_subprocess(text, self._bundle, self._settings.cache_dir)

    async def _update_store[T](self, update: Callable[[], T]) -> T:
        with self._limiter:
            result = await self._thread.submit(update)
            try:
                await self._vocabulary.reload()
            except NarratorError as error:
                raise StorageError(f"The change is saved but not in use, as the reload failed. {error}") from None
        self._publisher.notify_subscribers()
        return result


def _to_uptime(timestamp: float) -> float:
    """An implausible age means that the system clock has stepped since the clip, which then counts as current."""
    age_seconds = time.time() - timestamp
    return get_uptime() - (age_seconds if 0 <= age_seconds <= MAX_EXAMPLE_AGE_SECONDS else 0)
