"""Novelty detection: deciding that the vocabulary does not cover a scene."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from agent.media.frames import Frame, encode_jpeg
from agent.media.quality import compute_sharpness, compute_thumbnail, has_changed
from agent.model.bundle import Bundle
from agent.model.calibration import NoveltyCalibration
from agent.model.image_encoder import GLOBAL_VIEW
from agent.model.scene_scores import SceneScorer, average_views
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.utils.arrays import FloatArray, l2_normalize, softmax

WINDOW_CLIPS = 8
MIN_SCENE_EVIDENCE = 5
"""The total evidence of a new scene's clips: 5 uncovered clips, or 7 ambiguous ones."""
UNCOVERED_EVIDENCE = 1.0
AMBIGUOUS_EVIDENCE = 0.75
_MAX_REQUIRED_Z_SCORE = 2.5
_POSTERIOR_ROW_COUNT = 384
_MOTION_IMAGE_SIDE = 224
_MIN_SHARPNESS = 0.085


@dataclass(frozen=True, slots=True)
class NovelFrame:
    """A sharp frame of a clip that the vocabulary does not cover."""

    image_embedding: FloatArray
    """Shape (2, visual_dim)."""
    jpeg: bytes
    sharpness: float
    evidence: float = UNCOVERED_EVIDENCE


class NoveltyDetector:
    """Classifies single clips, by comparing the vocabulary's best cosine with those of the bundle's scenes."""

    def __init__(self, bundle: Bundle) -> None:
        self._calibration = bundle.manifest.calibration.novelty
        self._logit_scale = bundle.manifest.calibration.retrieval.logit_scale
        self.scorer = SceneScorer(bundle)
        self.handled_scenes: FloatArray = np.empty((0, bundle.manifest.visual_dim), np.float32)
        """The global-view embeddings of the scenes that have had an upgrade."""

    def detect_novelty(
        self, vocabulary: VocabularyMatrix, image_embedding: FloatArray | None, frames: Sequence[Frame]
    ) -> NovelFrame | None:
        """Return the clip's sharpest frame if the clip is out of vocabulary and not blurred."""
        if image_embedding is None or not (evidence := self.compute_evidence(vocabulary, image_embedding)):
            return None
        if evidence == AMBIGUOUS_EVIDENCE and not _has_motion(frames):  # A room without activity is ambiguous too.
            return None
        sharpness, frame = max(((compute_sharpness(frame), frame) for frame in frames), key=lambda pair: pair[0])
        if sharpness < _MIN_SHARPNESS:
            return None
        return NovelFrame(image_embedding, encode_jpeg(frame), sharpness, evidence)

    def compute_evidence(self, vocabulary: VocabularyMatrix, image_embedding: FloatArray) -> float:
        """Return `UNCOVERED_EVIDENCE`, `AMBIGUOUS_EVIDENCE`, or 0 for an image that needs no upgrade."""
        calibration = self._calibration
        if (np.vecdot(self.handled_scenes, image_embedding[GLOBAL_VIEW]) >= calibration.handled_scene_cosine).any():
            return 0
        if self.scorer.compute_in_domain_weight(image_embedding) > 0.5:  # The bundle was trained on similar video.
            return 0
        rows, logits = vocabulary.index.search(self._logit_scale * average_views(image_embedding), _POSTERIOR_ROW_COUNT)
        best_cosine = float(logits.max()) / self._logit_scale
        no_activity, scenes = self.scorer.compute_background_cosines(image_embedding)
        if no_activity.max() > max(best_cosine, float(scenes.max())) + calibration.no_activity_margin:
            return 0
        margin = best_cosine - scenes.max()
        # The best of n narrations reaches a z-score that grows as sqrt(log n) by chance.
        required_z_score = min(np.sqrt(np.log(len(vocabulary.texts))), _MAX_REQUIRED_Z_SCORE)
        if margin < calibration.min_vocabulary_margin or best_cosine - scenes.mean() < required_z_score * scenes.std():
            return UNCOVERED_EVIDENCE
        if best_cosine >= calibration.min_ambiguous_cosine and margin >= calibration.min_ambiguous_margin:
            return 0
        # A large vocabulary matches any image by chance, but chance matches are unrelated to each other. The mean
        # resultant length of their sentence embeddings measures that.
        posterior = softmax(logits + vocabulary.log_prior[rows])
        coherence = np.linalg.norm(np.einsum("n,nd->d", posterior, vocabulary.get_sentence_embeddings(rows)))
        return AMBIGUOUS_EVIDENCE if coherence < calibration.min_coherence else 0


def _has_motion(frames: Sequence[Frame]) -> bool:
    images = (frame.to_rgb(_MOTION_IMAGE_SIDE, _MOTION_IMAGE_SIDE) for frame in (frames[0], frames[-1]))
    return has_changed(*map(compute_thumbnail, images))


class NoveltyWindow:
    """A sliding window over one camera's clips, so that a brief glance does not count as a new scene."""

    def __init__(self, calibration: NoveltyCalibration) -> None:
        self._min_cosine = calibration.same_scene_cosine
        self._clips: deque[NovelFrame | None] = deque(maxlen=WINDOW_CLIPS)

    @property
    def pending_clip_count(self) -> int:
        """The number of latest clips that may still turn out to belong to a new scene."""
        return next((len(self._clips) - index for index, clip in enumerate(self._clips) if clip), 0)

    def add(self, novel_frame: NovelFrame | None) -> None:
        """Append a clip. None means that it is not novel."""
        self._clips.append(novel_frame)

    def detect_new_scene(self) -> NovelFrame | None:
        """If enough novel clips form a cluster, return its mean embedding with the sharpest of its central frames."""
        clips = [clip for clip in self._clips if clip]
        if len(clips) < MIN_SCENE_EVIDENCE or self._clips[-1] is None:
            return None
        embeddings = np.stack([clip.image_embedding for clip in clips])
        global_views = embeddings[:, GLOBAL_VIEW]
        is_similar = np.vecdot(global_views[:, None], global_views) >= self._min_cosine
        members = np.flatnonzero(is_similar[is_similar.sum(1).argmax()])
        if sum(clips[index].evidence for index in members) < MIN_SCENE_EVIDENCE:
            return None
        centrality = np.vecdot(global_views[members], global_views[members].sum(0))
        central_members = members[np.argsort(-centrality, kind="stable")[:3]]
        sharpest: NovelFrame = max((clips[index] for index in central_members), key=lambda clip: clip.sharpness)
        return replace(sharpest, image_embedding=l2_normalize(embeddings[members].sum(0)))

    def clear(self) -> None:
        self._clips.clear()
