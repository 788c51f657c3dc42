"""Chooses which frames of each stream's clips to encode: none while nothing changes, and few during one action."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from agent.media.clips import Clip
from agent.media.motion import IdleDetector
from agent.media.quality import compute_thumbnail, has_changed, is_blank, is_too_dark
from agent.model.calibration import Calibration, StreamCalibration
from agent.model.image_encoder import HAND_VIEW, ImageEncoder, pool_embeddings
from agent.utils.arrays import FloatArray

# The mean difference in grey levels between thumbnails above which the camera has turned to something else.
_MAX_SKIPPED_CHANGE_LEVELS = 45


@dataclass(frozen=True, slots=True)
class EncodedClip:
    image_embedding: FloatArray | None
    """Shape `(2, visual_dim)`, or None for a blank or idle clip. A clip that was not encoded repeats the last one."""
    is_too_dark: bool = False
    """Whether the clip is blank for lack of light."""
    clip: Clip | None = None
    """Set if its frames were encoded, for a reranker to encode too."""
    reranker_embedding: FloatArray | None = None
    """Set by a reranker on a GPU."""


@dataclass(eq=False, slots=True)
class EncoderState:
    idle_detector: IdleDetector
    thumbnail: FloatArray | None = None
    """Of the last frame that was encoded."""
    image_embedding: FloatArray | None = None
    may_skip: bool = False
    """Whether the next clip may reuse `image_embedding` although the camera moves."""

    def select_frame(self, thumbnail: FloatArray, stream_time: float) -> bool:
        """Return whether the frame with this `thumbnail` must be encoded."""
        if self.idle_detector.update(thumbnail, stream_time) or is_blank(thumbnail):
            self.thumbnail = self.image_embedding = None
            return False
        if self.thumbnail is not None:
            if not has_changed(self.thumbnail, thumbnail):
                return False
            is_similar = np.abs(thumbnail - self.thumbnail).mean() < _MAX_SKIPPED_CHANGE_LEVELS
            if is_similar and self.may_skip:
                self.may_skip = False
                return False
        self.thumbnail = thumbnail
        return True

    def update_steadiness(self, embedding: FloatArray, parameters: StreamCalibration) -> None:
        """Allow one clip to be skipped if a new `embedding` resembles the last one."""
        previous = self.image_embedding
        cosine = 0.0 if previous is None else float(np.dot(previous[HAND_VIEW], embedding[HAND_VIEW]))
        self.may_skip = cosine >= parameters.skip_cosine


def encode_clips(
    encoder: ImageEncoder, calibration: Calibration, clips: Sequence[tuple[EncoderState, Clip]]
) -> list[EncodedClip]:
    """Encode one clip from each of several streams, in two batches: the newest frames, then any earlier ones."""
    images = encoder.resize_frames([clip.frames[-1] for _, clip in clips])
    thumbnails = [compute_thumbnail(image) for image in images]
    indices = [index for index, (state, clip) in enumerate(clips) if state.select_frame(thumbnails[index], clip.end)]
    newest_embeddings = dict(zip(indices, encoder.encode_images([images[index] for index in indices]), strict=True))

    earlier_frames = {}
    for index, embedding in newest_embeddings.items():
        state, clip = clips[index]
        state.update_steadiness(embedding, calibration.stream)
        # The moving average gains nothing from a second frame, but a user who configures more gets them all.
        if len(clip.frames) > 2:
            earlier_frames[index] = clip.frames
        else:
            state.image_embedding = pool_embeddings([embedding])
    image_groups = encoder.map_in_threads(encoder.prepare_additional_images, list(earlier_frames.values()))
    earlier_embeddings = iter(encoder.encode_images([image for group in image_groups for image in group]))
    for index, group in zip(earlier_frames, image_groups, strict=True):
        embeddings = [newest_embeddings[index], *(next(earlier_embeddings) for _ in group)]
        clips[index][0].image_embedding = pool_embeddings(embeddings)

    return [
        EncodedClip(
            state.image_embedding,
            is_too_dark=state.image_embedding is None and is_too_dark(thumbnails[index]),
            clip=clip if index in newest_embeddings else None,
        )
        for index, (state, clip) in enumerate(clips)
    ]
