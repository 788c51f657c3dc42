"""Building a bundle from pretrained models: the graphs for CPU inference first, and the others on demand."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from agent.model.bundle import BACKGROUND_FILE, FP16_IMAGE_GRAPH, TEXT_GRAPH, Bundle, Manifest
from agent.model.embedding_cache import embed_texts, write_bundle_embeddings
from agent.model.packaged_embeddings import PackagedEmbeddings
from agent.model.presets import CAPTION_TEMPLATE, PRESETS, SENTENCE_MODEL, PresetModels
from agent.model.scene_scores import NO_ACTIVITY_CAPTIONS
from agent.model.text_encoder import TextEncoder
from agent.utils.hub import ModelReference
from agent.utils.progress import report_progress
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.entries import get_unique_texts
from exporters.bundle.staging import extend_bundle, staging_directory, write_manifest
from exporters.head.model import Head, get_packaged_weights_path
from exporters.onnx_export import graphs
from exporters.pretrained import load_pretrained_config

_SAMPLE_NARRATION_COUNT = 16
# With 8-bit activations in its first blocks, SigLIP 2 large falls to cosine 0.95 on frames of real video.
_RERANKER_FP32_BLOCK_COUNT = 2


def build_bundle(models: PresetModels, directory: Path, cache_dir: Path) -> None:
    """Create a bundle without the `ON_DEMAND_GRAPHS`. A preset without packaged embeddings gets its text graph too."""
    manifest = _create_manifest(models, load_pretrained_config(SENTENCE_MODEL).hidden_size)
    entries = load_default_entries()
    narrations = get_unique_texts(entries)
    packaged = PackagedEmbeddings.load(manifest)
    with staging_directory(directory) as staging:
        with report_progress("Exporting the image encoder"):
            manifest.cosines |= graphs.export_int8_image_encoder(models.siglip, staging)
        with report_progress("Exporting the sentence encoder"):
            manifest.cosines |= graphs.export_sentence_encoder(SENTENCE_MODEL, _sample_narrations(), staging)
        if packaged is None:
            manifest.cosines |= _export_on_demand_graph(TEXT_GRAPH, manifest, staging)
        write_manifest(staging, manifest)

        bundle = Bundle.open(staging)
        encoder = TextEncoder(bundle)
        embeddings = embed_texts(narrations, bundle, cache_dir, encoder)
        write_bundle_embeddings(staging, narrations, embeddings)
        scenes = list(dict.fromkeys(entry.scene for entry in entries))
        scene_embeddings = embed_texts(scenes, bundle, cache_dir, encoder)[:, : manifest.visual_dim]
        no_activity = packaged.no_activity_embeddings if packaged else encoder.encode_captions(NO_ACTIVITY_CAPTIONS)
        np.save(staging / BACKGROUND_FILE, np.concatenate([no_activity, scene_embeddings]))
        del encoder

        with report_progress("Exporting the head"):
            head = Head(models.backbone, manifest.sentence_dim, manifest.calibration.retrieval.logit_scale)
            if (weights_path := get_packaged_weights_path(models.backbone)).exists():
                head.load_weights(weights_path)
            sample_rows = torch.from_numpy(embeddings[:8]).float()
            manifest.cosines |= graphs.export_head(head, sample_rows, manifest.visual_dim, staging)
        write_manifest(staging, manifest)


def build_reranker_bundle(siglip: ModelReference, directory: Path) -> None:
    """Create a reranker's bundle, without the `ON_DEMAND_GRAPHS`."""
    manifest = _create_manifest(PRESETS["base"]._replace(siglip=siglip), sentence_dim=0)
    with staging_directory(directory) as staging, report_progress("Exporting the reranker's image encoder"):
        manifest.cosines |= graphs.export_int8_image_encoder(siglip, staging, _RERANKER_FP32_BLOCK_COUNT)
        write_manifest(staging, manifest)


def add_graphs(bundle: Bundle, graph_names: Sequence[str]) -> None:
    """Add `ON_DEMAND_GRAPHS` to a bundle that may be in use."""
    with extend_bundle(bundle) as (staging, manifest):
        for name in graph_names:
            manifest.cosines |= _export_on_demand_graph(name, manifest, staging)


def _create_manifest(models: PresetModels, sentence_dim: int) -> Manifest:
    vision_config = load_pretrained_config(models.siglip).vision_config
    return Manifest(
        siglip=models.siglip,
        backbone=models.backbone,
        sentence_model=SENTENCE_MODEL,
        template=CAPTION_TEMPLATE,
        image_size=vision_config.image_size,
        visual_dim=vision_config.hidden_size,
        sentence_dim=sentence_dim,
        calibration=models.calibration,
    )


def _export_on_demand_graph(name: str, manifest: Manifest, directory: Path) -> dict[str, float]:
    if name == FP16_IMAGE_GRAPH:
        with report_progress("Exporting the fp16 image encoder"):
            return graphs.export_fp16_image_encoder(manifest.siglip, directory)
    with report_progress("Exporting the text encoder"):
        return graphs.export_text_encoder(manifest.siglip, _sample_narrations(), directory)


def _sample_narrations() -> list[str]:
    narrations = get_unique_texts(load_default_entries())
    return narrations[:: len(narrations) // _SAMPLE_NARRATION_COUNT]
