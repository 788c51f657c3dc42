"""Each activity's probability in one clip, from the posterior over narrations."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from agent.config.activities import ActivitySettings
from agent.model.activity_membership import MembershipTable, NeighborClassifier, PhraseSet
from agent.model.bundle import Bundle
from agent.model.embedding_cache import load_cached_embeddings
from agent.model.embedding_worker import embed_texts_in_subprocess
from agent.model.image_encoder import HAND_VIEW
from agent.model.types import ClipEvidence, Prediction
from agent.utils.arrays import FloatArray
from agent.vocabulary.activities import load_builtin_activities
from agent.vocabulary.normalization import normalize_text

if TYPE_CHECKING:
    from agent.model.narrator import Narrator

type _Float64Array = NDArray[np.float64]

# The prior odds of a user-defined activity's phrases, as additional narrations, against the whole vocabulary.
_PHRASE_PRIOR_ODDS = 0.01
# The prior odds in the test that the phrases fit the image at all. "ride bicycle" fails it on a bicycle repair.
_PLAUSIBILITY_PRIOR_ODDS = 0.3
# The prior odds that the image shows a scene which the vocabulary lacks.
_BACKGROUND_PRIOR_ODDS = 0.1
# The posterior's best rows, from which the marginal likelihood is estimated.
_MARGINAL_ROW_COUNT = 96


class ActivityScorer:
    """One instance serves every camera. It blocks, and must be called from the thread of its Narrator."""

    def __init__(self, narrator: Narrator, activities: Mapping[str, ActivitySettings], cache_dir: Path) -> None:
        """Phrases that are not in the embedding cache are embedded now, in a subprocess."""
        bundle = narrator.bundle

        def load_sentence_embeddings(texts: Sequence[str]) -> FloatArray:
            embeddings, _ = load_cached_embeddings(texts, bundle, cache_dir)
            return embeddings[:, bundle.manifest.visual_dim :].astype(np.float32)

        self._head = narrator.head
        self._custom_ids = list(activities)
        self._phrase_sets = _embed_phrases(list(activities.values()), bundle, cache_dir)
        self._classifier = NeighborClassifier(load_sentence_embeddings)
        self._table = MembershipTable(narrator.vocabulary, self._phrase_sets, self._classifier)

    def score_clip(self, evidence: ClipEvidence, prediction: Prediction) -> dict[str, float]:
        """Return the probabilities by id. A user-defined activity replaces the built-in one that has its id."""
        vocabulary, posterior = evidence.vocabulary, evidence.posterior
        if vocabulary is not self._table.vocabulary:
            self._table = MembershipTable(vocabulary, self._phrase_sets, self._classifier)
        builtin, similar, identical = self._table.sum_mass(posterior.rows, posterior.probabilities)
        coverage, match_ratios, exclude_ratios = self._compute_likelihood_ratios(evidence)
        match_odds, exclude_odds = _PHRASE_PRIOR_ODDS * match_ratios, _PHRASE_PRIOR_ODDS * exclude_ratios
        plausibility = 1 - 1 / (1 + _PLAUSIBILITY_PRIOR_ODDS * match_ratios)
        custom = plausibility * (coverage * similar + match_odds) / (1 + match_odds + exclude_odds)

        # A fine-tuned head and taught examples recognize narrations whose text means nothing to SigLIP.
        in_domain_weight = self._head.scene_scorer.compute_in_domain_weight(evidence.image_embedding)
        builtin = builtin * max(coverage, in_domain_weight)
        custom = np.maximum(custom, in_domain_weight * identical)
        if prediction.text in vocabulary.examples:
            row, weight = vocabulary.row_by_text[prediction.text], prediction.confidence
            taught_builtin, _, taught_custom = self._table.sum_mass(np.array([row]), np.array([weight], np.float32))
            builtin = (1 - taught_builtin.sum()) * builtin + taught_builtin
            custom = np.maximum(custom, taught_custom)
        ids = [*load_builtin_activities(), *self._custom_ids]
        return dict(zip(ids, [*builtin.tolist(), *custom.tolist()], strict=True))

    def _compute_likelihood_ratios(self, evidence: ClipEvidence) -> tuple[float, _Float64Array, _Float64Array]:
        """Compare SigLIP's likelihoods with their marginal over the vocabulary and the background scenes.

        Returns the vocabulary's share of it, and each activity's mean ratio for its `match` and `exclude` phrases.
        """
        vocabulary, rows = evidence.vocabulary, evidence.posterior.rows[:_MARGINAL_ROW_COUNT]
        logit_scale = vocabulary.calibration.retrieval.logit_scale
        hand_view = self._head.center_embedding(evidence.image_embedding)[HAND_VIEW]

        def compute_likelihoods(embeddings: FloatArray) -> _Float64Array:
            cosines = np.vecdot(embeddings[:, : len(hand_view)], hand_view)
            return np.asarray(np.exp(logit_scale * cosines, dtype=np.float64))

        def compute_mean_likelihood(embeddings: FloatArray) -> float:
            return float(compute_likelihoods(embeddings).sum() / max(len(embeddings), 1))

        known = float(compute_likelihoods(vocabulary.get_visual_embeddings(rows)) @ np.exp(vocabulary.log_prior[rows]))
        marginal = known + _BACKGROUND_PRIOR_ODDS * compute_mean_likelihood(self._head.scene_scorer.background)
        match = [compute_mean_likelihood(phrases.match_embeddings) for phrases in self._phrase_sets]
        exclude = [compute_mean_likelihood(phrases.exclude_embeddings) for phrases in self._phrase_sets]
        return known / marginal, np.array(match) / marginal, np.array(exclude) / marginal


def _embed_phrases(activities: Sequence[ActivitySettings], bundle: Bundle, cache_dir: Path) -> list[PhraseSet]:
    def load_embeddings(phrases: Sequence[str]) -> FloatArray:
        return embeddings[[texts.index(normalize_text(phrase)) for phrase in phrases]].astype(np.float32)

    texts = sorted({normalize_text(phrase) for each in activities for phrase in (*each.match, *each.exclude)})
    embeddings, missing_indices = load_cached_embeddings(texts, bundle, cache_dir)
    if missing_indices:
        embed_texts_in_subprocess([texts[index] for index in missing_indices], bundle, cache_dir, background=False)
        embeddings, _ = load_cached_embeddings(texts, bundle, cache_dir)
    return [
        PhraseSet(
            frozenset(map(normalize_text, each.match)), load_embeddings(each.match), load_embeddings(each.exclude)
        )
        for each in activities
    ]
