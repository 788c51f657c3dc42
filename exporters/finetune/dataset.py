"""Training examples: labels with their image embeddings, and the vocabulary derived from them."""

import hashlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from agent.config.settings import Settings
from agent.model.bundle import Bundle
from agent.model.embedding_cache import open_cache
from agent.model.image_encoder import GLOBAL_VIEW, pool_embeddings
from agent.model.narrator import Narrator
from agent.model.retrieval import compute_posterior
from agent.model.vocabulary_loader import build_vocabulary_matrix
from agent.utils.arrays import FloatArray
from agent.utils.progress import track_progress
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.entries import Entry, merge_entries
from exporters.evaluation.labels import Label
from exporters.finetune.splits import group_by_recording

log = logging.getLogger(__name__)

# Increment when frames or crops are selected differently.
_CACHE_FORMAT_VERSION = 1
# The prior weight of an occurrence as `next` or `previous`, relative to one as `current`.
_ADJACENT_LABEL_WEIGHT = 0.3
# The total prior weight of the labels' narrations, relative to that of the default vocabulary.
_CUSTOM_VOCABULARY_WEIGHT = 0.1


@dataclass(frozen=True)
class Example:
    label: Label
    frame_embeddings: FloatArray
    """Shape (images, 2, visual_dim). Full frames have even indices, and hand crops have odd indices."""

    @cached_property
    def embedding(self) -> FloatArray:
        return pool_embeddings(list(self.frame_embeddings))

    @property
    def augmented_embeddings(self) -> list[FloatArray]:
        """The pooled embedding, then each full frame's: a stream often encodes only one full frame."""
        return [self.embedding, *self.frame_embeddings[::2]]


def encode_examples(labels: Sequence[Label], narrator: Narrator, settings: Settings) -> list[Example]:
    """Encode `train.frames` frames of each label. Each result is cached at once, so an interruption loses none."""
    manifest, encoder = narrator.bundle.manifest, narrator.encoder
    keys = [_compute_cache_key(label, settings.train.frames, manifest.siglip) for label in labels]
    with open_cache(settings.cache_dir / "training" / "looks.sqlite") as cache:
        blobs = [(cache.execute("SELECT row FROM rows WHERE key = ?", (key,)).fetchone() or [b""])[0] for key in keys]
        if missing_indices := [index for index, blob in enumerate(blobs) if not blob]:
            log.info("Encoding %d of %d examples. The embeddings are cached.", len(missing_indices), len(labels))
        for index in track_progress(missing_indices, "Encoding"):
            frames = labels[index].read_frames(settings.train.frames)
            blobs[index] = np.stack(encoder.encode_each_frame(frames)).tobytes()
            cache.execute("REPLACE INTO rows VALUES (?, ?)", (keys[index], blobs[index]))
    embeddings = [np.frombuffer(blob, np.float32).reshape(-1, 2, manifest.visual_dim) for blob in blobs]
    return list(map(Example, labels, embeddings, strict=True))


def _compute_cache_key(label: Label, *encoder_options: object) -> bytes:
    stat = label.file.stat()
    source = (_CACHE_FORMAT_VERSION, str(label.file.resolve()), stat.st_size, stat.st_mtime_ns, label.start, label.end)
    return hashlib.sha256(repr((source, encoder_options)).encode()).digest()[:16]


def fill_missing_scenes(examples: Sequence[Example], bundle: Bundle, cache_dir: Path) -> list[Example]:
    """Forward-fill scenes within each recording.

    Before the first one, use the built-in scene that best fits the recording's mean embedding and the label's actions.
    """
    default_vocabulary = build_vocabulary_matrix(load_default_entries(), bundle, cache_dir)
    entries = merge_entries(Entry(text) for example in examples for text in _get_narrations(example.label))
    vocabulary = build_vocabulary_matrix(entries, bundle, cache_dir)
    image_scale = bundle.manifest.calibration.retrieval.logit_scale
    text_scale = bundle.manifest.calibration.training.scene_naming_logit_scale
    filled_examples = list(examples)
    for indices in group_by_recording([example.label for example in examples]):
        image_vector = image_scale * np.mean([examples[index].embedding[GLOBAL_VIEW] for index in indices], 0)
        last_scene = ""
        for index in indices:
            label = examples[index].label
            scene = last_scene = label.answers.get("scene", last_scene)
            if not scene:
                rows = [vocabulary.row_by_text[text] for text in (label.answers["current"], *_get_narrations(label))]
                text_vector = text_scale * vocabulary.get_sentence_embeddings(np.array(rows)).mean(0)
                vector = np.concatenate([image_vector, text_vector], dtype=np.float32)
                scene = default_vocabulary.get_scene_name(compute_posterior(default_vocabulary, vector, vector).scene)
            label = replace(label, answers={**label.answers, "scene": scene})
            filled_examples[index] = replace(examples[index], label=label)
    return filled_examples


def _get_narrations(label: Label) -> list[str]:
    return [text for query, text in label.answers.items() if query != "scene"]


def build_entries(examples: Sequence[Example], *, add_default: bool) -> list[Entry]:
    """Weight each narration by its frequency, with add-one smoothing so that sampling noise makes none too rare."""
    entries = merge_entries(
        Entry(text, example.label.answers["scene"], 1.0 if query == "current" else _ADJACENT_LABEL_WEIGHT)
        for example in examples
        for query, text in example.label.answers.items()
        if query != "scene"
    )
    counts = {entry.text: entry.weight for entry in merge_entries(entry._replace(scene="") for entry in entries)}
    entries = [entry._replace(weight=entry.weight * (1 + 1 / counts[entry.text])) for entry in entries]
    if not add_default:
        return entries
    defaults = load_default_entries()
    target_weight = _CUSTOM_VOCABULARY_WEIGHT * sum(entry.weight for entry in defaults)
    scale = target_weight / sum(entry.weight for entry in entries)
    return merge_entries([*(entry._replace(weight=scale * entry.weight) for entry in entries), *defaults])
