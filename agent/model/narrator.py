"""The model's facade. One Narrator serves every camera, and each camera has a StreamState."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from agent.config.model import ModelSettings
from agent.config.settings import Settings
from agent.media.clips import Clip
from agent.media.frames import Frame
from agent.media.motion import IdleDetector
from agent.media.quality import compute_thumbnail, is_blank
from agent.metrics import STAGE_SECONDS
from agent.model.bundle import Bundle
from agent.model.clip_encoder import EncodedClip, EncoderState, encode_clips
from agent.model.direction import MIN_MOTION_FRAMES, MotionModel, estimate_motion
from agent.model.few_shot import FewShotTracker
from agent.model.gpu import CUDA_PROVIDERS
from agent.model.head import RetrievalHead
from agent.model.image_encoder import ImageEncoder, pool_embeddings
from agent.model.provisioning import load_or_build_bundle
from agent.model.reranker import Reranker, load_reranker
from agent.model.sessions import CPU_PROVIDER
from agent.model.stills import EncodedFrames, decode_frames
from agent.model.stream_decoder import StreamDecoder, decode_clips
from agent.model.types import ClipResult, Prediction, Query
from agent.model.vocabulary_entries import load_base_entries
from agent.model.vocabulary_loader import VocabularyLoader
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray
from agent.vocabulary.store import VocabularyStore

__all__ = ["EncodedClip", "Narrator", "StreamState"]

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class StreamState:
    """One camera's state. `encode_clips` may run ahead of `predict_clip`, so the two share nothing."""

    encoder_state: EncoderState
    decoder: StreamDecoder

    @property
    def few_shot(self) -> FewShotTracker:
        return self.decoder.few_shot


class Narrator:
    """Every method blocks, and must be called from one thread. `vocabulary` may be replaced from any thread."""

    def __init__(
        self,
        bundle: Bundle,
        encoder: ImageEncoder,
        head: RetrievalHead,
        loader: VocabularyLoader,
        settings: ModelSettings,
        reranker: Reranker | None = None,
    ) -> None:
        self.bundle = bundle
        self.encoder = encoder
        self.head = head
        self.reranker = reranker
        self.vocabulary_loader = loader
        self.provider = encoder.provider
        self._settings = settings
        self._vocabulary = loader.load()
        self.motion_model = MotionModel.load(bundle, loader.cache_dir)
        if reranker:
            reranker.load_texts(self._vocabulary.texts)

    @classmethod
    def load(cls, settings: Settings) -> Narrator:
        """Load the configured bundle and vocabulary, building the bundle on first use."""
        base_entries = load_base_entries(settings)  # First, so that an error in it does not wait for a build.
        bundle = load_or_build_bundle(settings)
        encoder = ImageEncoder(bundle, settings.model, settings.cache_dir)
        providers = () if encoder.provider == CPU_PROVIDER else CUDA_PROVIDERS
        narrator = cls(
            bundle,
            encoder,
            RetrievalHead(bundle, settings.model.threads, providers),
            VocabularyLoader(base_entries, VocabularyStore(settings.state_dir), bundle, settings.cache_dir, providers),
            settings.model,
            load_reranker(settings, encoder.provider),
        )
        log.info("Narrating on %s with %s narrations.", narrator.provider, f"{len(narrator.vocabulary.texts):,}")
        return narrator

    @property
    def vocabulary(self) -> VocabularyMatrix:
        return self._vocabulary

    @vocabulary.setter
    def vocabulary(self, vocabulary: VocabularyMatrix) -> None:
        """New narrations are in use at once. With a reranker, this then blocks until it has embedded them."""
        self._vocabulary = vocabulary
        if self.reranker:
            self.reranker.load_texts(vocabulary.texts, background=True)

    def describe(self, frames: Sequence[Frame], query: Query = "current") -> Prediction:
        """Answer `query` for a still or a short video, with no history."""
        return self.predict(self.encode_frames(frames, query), query)

    def describe_alternatives(self, frames: Sequence[Frame], top_k: int) -> tuple[Prediction, list[Prediction]]:
        """Return the answer of `describe`, and the `top_k` most probable narrations."""
        return self._decode_frames(self.encode_frames(frames), "current", top_k)

    def encode_frames(self, frames: Sequence[Frame], query: Query = "current") -> EncodedFrames:
        """Return the evidence that `predict` needs to answer `query`."""
        encoder = self.encoder
        embeddings = encoder.encode_each_frame(frames)
        return EncodedFrames(
            pool_embeddings(embeddings),
            motion=estimate_motion(embeddings[::-1]) if len(frames) >= MIN_MOTION_FRAMES else None,
            reranker_embedding=self.reranker.encode_frames(frames) if self.reranker and query == "current" else None,
            is_blank=all(is_blank(compute_thumbnail(encoder.resize_frame(frame))) for frame in frames),
        )

    def predict(self, encoded: EncodedFrames | FloatArray, query: Query = "current") -> Prediction:
        """Answer `query` with no history. An array is an image embedding of shape `(2, visual_dim)`."""
        return self._decode_frames(encoded if isinstance(encoded, EncodedFrames) else EncodedFrames(encoded), query)[0]

    def create_stream_state(self) -> StreamState:
        calibration, min_confidence = self.bundle.manifest.calibration, self._settings.min_confidence
        if min_confidence is None:
            min_confidence = calibration.statement.min_confidence
        return StreamState(
            EncoderState(IdleDetector(self._settings.idle_seconds)),
            StreamDecoder(self.head, self.reranker, calibration, self.motion_model, min_confidence),
        )

    def encode_clips(self, clips: Sequence[tuple[StreamState, Clip]]) -> list[EncodedClip]:
        """Encode one clip from each of several streams as a batch."""
        with STAGE_SECONDS.labels("encode").time():
            encoder_inputs = [(state.encoder_state, clip) for state, clip in clips]
            encoded_clips = encode_clips(self.encoder, self.bundle.manifest.calibration, encoder_inputs)
            if not (self.reranker and self.reranker.is_on_gpu):
                return encoded_clips
            embeddings = iter(self.reranker.encode_clips([encoded.clip for encoded in encoded_clips if encoded.clip]))
            return [
                replace(encoded, reranker_embedding=next(embeddings)) if encoded.clip else encoded
                for encoded in encoded_clips
            ]

    def predict_clip(self, state: StreamState, encoded: EncodedClip, *, with_next: bool = False) -> ClipResult:
        """Advance the stream by one clip. `with_next` also predicts the next action."""
        return self.predict_clips([(state, encoded)], with_next=with_next)[0]

    def predict_clips(
        self, clips: Sequence[tuple[StreamState, EncodedClip]], *, with_next: bool = False
    ) -> list[ClipResult]:
        """Apply `predict_clip` to one clip from each of several streams, as a batch."""
        decoder_inputs = [(state.decoder, encoded) for state, encoded in clips]
        return decode_clips(self.head, self.vocabulary, decoder_inputs, with_next=with_next)

    def query_stream(self, state: StreamState, query: Query) -> Prediction:
        """Answer `query` for the stream's latest clip."""
        return state.decoder.query(query)

    def _decode_frames(
        self, encoded: EncodedFrames, query: Query, top_k: int = 0
    ) -> tuple[Prediction, list[Prediction]]:
        output = self.head.run_head(self.vocabulary, encoded.image_embedding)
        return decode_frames(encoded, output, query, self.motion_model, self.reranker, top_k)
