"""Describing a still or a short video on its own, with no history."""

from dataclasses import dataclass, replace

from agent.model.direction import MotionModel
from agent.model.few_shot import classify_few_shot, compute_example_similarities
from agent.model.head import HeadOutput
from agent.model.reranker import Reranker
from agent.model.rescoring import apply_motion, rerank_posterior
from agent.model.types import Prediction, Query
from agent.utils.arrays import FloatArray


@dataclass(frozen=True, slots=True)
class EncodedFrames:
    image_embedding: FloatArray
    """Pooled over the frames, of shape `(2, visual_dim)`."""
    motion: FloatArray | None = None
    reranker_embedding: FloatArray | None = None
    is_blank: bool = False


def decode_frames(
    encoded: EncodedFrames,
    output: HeadOutput,
    query: Query,
    motion_model: MotionModel,
    reranker: Reranker | None,
    top_k: int,
) -> tuple[Prediction, list[Prediction]]:
    """Return the answer to `query`, and the `top_k` most probable narrations. Teaching overrides retrieval."""
    posterior = output.compute_posterior(query)
    if query == "current" and reranker and encoded.reranker_embedding is not None:
        posterior = rerank_posterior(
            reranker, encoded.reranker_embedding, output, posterior, output.vocabulary.log_prior[posterior.rows]
        )
    if query == "current" and encoded.motion is not None:
        posterior = apply_motion(motion_model, encoded.motion, output, posterior)
    prediction = output.predict(query, posterior)
    if query == "current":
        similarities = compute_example_similarities(output.vocabulary, encoded.image_embedding)
        prediction = classify_few_shot(similarities, prediction, output.vocabulary.calibration.few_shot) or prediction
    if encoded.is_blank:
        prediction = replace(prediction, confidence=0.0, confident=False)
    return prediction, output.list_alternatives(posterior, top_k)
