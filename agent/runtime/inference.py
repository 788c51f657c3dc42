"""Runs the model on the one thread that may call it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from agent.config.settings import Settings
from agent.media.clips import Clip
from agent.model.types import ClipResult, Prediction, Query
from agent.utils.concurrency import DaemonThreadExecutor
from agent.vocabulary.store import TaughtExample

if TYPE_CHECKING:
    from agent.model.activity_scores import ActivityScorer
    from agent.model.narrator import EncodedClip, Narrator, StreamState


@dataclass(eq=False)
class StreamContext:
    """One camera's uninterrupted video. An outage or a pause starts a new context."""

    state: StreamState | None = None
    """Created and used on the inference thread only."""
    has_result: bool = False


def load_narrator(settings: Settings) -> Narrator:
    from agent.model.narrator import Narrator

    return Narrator.load(settings)


def load_activity_scorer(settings: Settings, narrator: Narrator) -> ActivityScorer:
    from agent.model.activity_scores import ActivityScorer

    return ActivityScorer(narrator, settings.activities, settings.cache_dir)


class InferenceExecutor:
    def __init__(
        self, narrator: Narrator, activity_scorer: ActivityScorer, thread: DaemonThreadExecutor, *, predict_next: bool
    ) -> None:
        """With `predict_next`, each result includes the likely next action."""
        self._narrator = narrator
        self._activity_scorer = activity_scorer
        self._thread = thread
        self._predict_next = predict_next

    @property
    def uses_gpu(self) -> bool:
        from agent.model.sessions import CPU_PROVIDER

        return self._narrator.provider != CPU_PROVIDER

    async def encode_clips(self, clips: Sequence[tuple[StreamContext, Clip]]) -> Sequence[EncodedClip]:
        """Encode one clip from each of several cameras as a batch."""
        if not clips:
            return []
        return await self._thread.submit(
            lambda: self._narrator.encode_clips([(self._get_state(context), clip) for context, clip in clips])
        )

    async def predict_clips(self, clips: Sequence[tuple[StreamContext, EncodedClip]]) -> Sequence[ClipResult]:
        """Advance each of several cameras by one clip, as a batch."""
        return await self._thread.submit(self._predict_and_score, clips)

    async def query_stream(self, context: StreamContext, query: Query) -> Prediction:
        return await self._thread.submit(lambda: self._narrator.query_stream(self._get_state(context), query))

    async def get_recent_examples(self, context: StreamContext) -> list[TaughtExample]:
        """Return the embeddings of the latest clips that show the current action."""
        return await self._thread.submit(lambda: self._get_state(context).few_shot.get_recent_examples())

    def _predict_and_score(self, clips: Sequence[tuple[StreamContext, EncodedClip]]) -> list[ClipResult]:
        inputs = [(self._get_state(context), encoded_clip) for context, encoded_clip in clips]
        return list(map(self._add_activity_scores, self._narrator.predict_clips(inputs, with_next=self._predict_next)))

    def _add_activity_scores(self, result: ClipResult) -> ClipResult:
        if result.evidence is None:
            return result
        return replace(result, activity_scores=self._activity_scorer.score_clip(result.evidence, result.current))

    def _get_state(self, context: StreamContext) -> StreamState:
        if context.state is None:
            context.state = self._narrator.create_stream_state()
        return context.state
