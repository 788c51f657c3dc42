"""One vocabulary upgrade: generate candidates, filter them and store the result."""

import hashlib
import json
import logging
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.media.frames import Frame
from agent.metrics import UPGRADES
from agent.model.bundle import Bundle
from agent.model.embedding_cache import cache_embeddings, erase_cached_embeddings
from agent.model.image_encoder import GLOBAL_VIEW
from agent.model.vocabulary_matrix import VocabularyMatrix
from agent.upgrade.detection import NovelFrame, NoveltyDetector, NoveltyWindow
from agent.upgrade.filtering import filter_candidates
from agent.upgrade.worker_client import RequestCancelledError, WorkerClient, never_cancelled
from agent.utils.arrays import FloatArray
from agent.utils.clock import read_clock
from agent.vocabulary.entries import Entry
from agent.vocabulary.store import ErasedRangeError, UpgradeRecord, VocabularyStore

log = logging.getLogger(__name__)

_MAX_CONSECUTIVE_FAILURES = 3


@dataclass(frozen=True, slots=True)
class UpgradeResult:
    scene: str
    added: tuple[str, ...]


class VocabularyUpgrader:
    """Learns narrations for novel scenes. Methods block."""

    def __init__(self, settings: Settings, bundle: Bundle, base_entries: Iterable[Entry], worker: WorkerClient) -> None:
        self._settings = settings
        self._bundle = bundle
        self._store = VocabularyStore(settings.state_dir)
        self._scene_key = _compute_scene_key(bundle, base_entries)
        self._worker = worker
        self._detector = NoveltyDetector(bundle)
        self.consecutive_failures = 0
        with suppress(NarratorError):  # An unusable store is reported when it is written to.
            self.reload_handled_scenes()

    @property
    def failure_limit_reached(self) -> bool:
        """Whether file runs, which wait for each attempt, should stop making attempts."""
        return self.consecutive_failures >= _MAX_CONSECUTIVE_FAILURES

    def reload_handled_scenes(self) -> None:
        dim = self._bundle.manifest.visual_dim
        self._detector.handled_scenes = self._store.read_handled_scenes(self._scene_key, dim)

    def create_window(self) -> NoveltyWindow:
        return NoveltyWindow(self._bundle.manifest.calibration.novelty)

    def detect_novelty(
        self, vocabulary: VocabularyMatrix, image_embedding: FloatArray | None, frames: Sequence[Frame]
    ) -> NovelFrame | None:
        return self._detector.detect_novelty(vocabulary, image_embedding, frames)

    def run_upgrade(
        self,
        vocabulary: VocabularyMatrix,
        frame: NovelFrame,
        camera: str,
        is_cancelled: Callable[[], bool],
        start_time: float | None = None,
    ) -> UpgradeResult | None:
        """Learn and store narrations for `frame`. Return None after a failure, or once `is_cancelled` returns True.

        `start_time` is the Unix time of the scene's first clip, by default now. If any time since then is erased before
        the upgrade ends, nothing is stored. Only the first of consecutive failures logs a warning.
        """
        is_retry = self.consecutive_failures > 0
        log.log(logging.DEBUG if is_retry else logging.INFO, "Learning a scene that the vocabulary lacks.")
        try:
            result = self._learn_scene(vocabulary, frame, camera, is_cancelled, start_time or time.time())
        except RequestCancelledError:
            log.info("Cancelled the upgrade, and stored nothing.")
            return None
        except NarratorError as error:
            level = logging.DEBUG if is_retry or self._worker.is_closed else logging.WARNING
            log.log(level, "The upgrade failed; narration continues. %s", error)
            self.consecutive_failures += 1
            UPGRADES.labels("failed").inc()
            return None
        self.consecutive_failures = 0
        UPGRADES.labels("applied" if result.added else "nothing_new").inc()
        log.info("Learned %d narration%s.", len(result.added), "" if len(result.added) == 1 else "s")
        return result

    def upgrade_from_frames(
        self, vocabulary: VocabularyMatrix, image_embedding: FloatArray, frames: Sequence[Frame]
    ) -> UpgradeResult | None:
        """Run an upgrade if this image or short video is novel. The caller reloads the vocabulary."""
        if self.failure_limit_reached or not (frame := self.detect_novelty(vocabulary, image_embedding, frames)):
            return None
        return self.run_upgrade(vocabulary, frame, "", never_cancelled)

    def _learn_scene(
        self,
        vocabulary: VocabularyMatrix,
        frame: NovelFrame,
        camera: str,
        is_cancelled: Callable[[], bool],
        start_time: float,
    ) -> UpgradeResult:
        start_uptime = start_time - read_clock().offset  # The wall clock may step while the worker runs.
        candidates, embeddings = self._worker.request_candidates(frame.jpeg, is_cancelled)
        if not candidates.texts:  # The scene is not marked as handled, so it is tried again after the backoff.
            raise NarratorError(
                "The vision model described no action. If this recurs, try another upgrade.vision_model."
            )
        scene_cosines = self._detector.scorer.compute_background_cosines(frame.image_embedding).scenes
        entries = filter_candidates(candidates, embeddings, frame.image_embedding, scene_cosines, vocabulary)
        # Cache the embeddings before storing the texts, so that no agent loads the text encoder when it reloads.
        texts = [entry.text for entry in entries]
        accepted_embeddings = embeddings[[candidates.texts.index(text) for text in texts]]
        cache_embeddings(texts, accepted_embeddings, self._bundle, self._settings.cache_dir)
        start_time = start_uptime + read_clock().offset
        record = UpgradeRecord(camera, start_time, self._scene_key, frame.image_embedding[GLOBAL_VIEW], entries)
        try:
            added_texts = self._store.save_upgrade(record, self._settings.upgrade.max_learned)
        except ErasedRangeError:
            erase_cached_embeddings(texts, self._settings.cache_dir)
            raise RequestCancelledError from None
        self.reload_handled_scenes()
        return UpgradeResult(candidates.scene, tuple(added_texts))


def _compute_scene_key(bundle: Bundle, base_entries: Iterable[Entry]) -> str:
    """A scene counts as handled only for one image model and one base vocabulary, so hash both."""
    digest = hashlib.sha256(json.dumps(bundle.manifest.siglip).encode())
    for text in sorted({entry.text for entry in base_entries}):
        digest.update(f"{text}\n".encode())
    return digest.hexdigest()[:16]
