"""Applies further evidence to a posterior: the reranker's scores, and the motion."""

import numpy as np

from agent.model.direction import MotionModel
from agent.model.head import HeadOutput
from agent.model.reranker import SHORTLIST_SIZE, Reranker
from agent.model.retrieval import Posterior, reweight_posterior
from agent.utils.arrays import FloatArray


def rerank_posterior(
    reranker: Reranker, embedding: FloatArray, output: HeadOutput, posterior: Posterior, log_prior: FloatArray
) -> Posterior:
    """Rescore the shortlist with the reranker's image `embedding`, except on video that the head was trained for.

    `log_prior` has a value for each of the posterior's rows.
    """
    vocabulary, rows = output.vocabulary, posterior.rows[:SHORTLIST_SIZE]
    probabilities = posterior.probabilities.copy()
    shortlist = probabilities[:SHORTLIST_SIZE]
    rescored = reranker.rescore(
        embedding, [vocabulary.texts[row] for row in rows], shortlist, log_prior[:SHORTLIST_SIZE]
    )
    shortlist += (1 - output.in_domain_weight) * (rescored - shortlist)
    return reweight_posterior(vocabulary, posterior, probabilities)


def apply_motion(model: MotionModel, motion: FloatArray, output: HeadOutput, posterior: Posterior) -> Posterior:
    """Favour the narrations whose verb fits `motion`."""
    texts = [output.vocabulary.texts[row] for row in posterior.rows]
    likelihoods = np.exp(model.compute_logits(motion, texts, output.in_domain_weight))
    return reweight_posterior(output.vocabulary, posterior, posterior.probabilities * likelihoods)
