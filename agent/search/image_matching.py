"""Scoring the journal's image embeddings against a subject.

A raw image-text cosine is high for anything that resembles the subject. It is therefore compared with the default
vocabulary's cosines, and each keyword must also have probability mass in the image's posterior over that vocabulary.
The cosine mostly reflects the object, so a verb that is not the most probable one there is penalized more heavily.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from agent.journal.reader import JournalReader
from agent.model.bundle import MEAN_IMAGE_FILE, TEXT_GRAPH, Bundle
from agent.search.lemmas import lemmatize_word
from agent.search.moments import Hit
from agent.search.query_encoder import QueryEncoder
from agent.search.query_parser import PREPARATION_STEMS, Subject
from agent.search.text_embeddings import TextEmbeddings
from agent.search.words import GENERIC_VERBS, HANDLING_WORDS, extract_stems, stem_word
from agent.utils.arrays import FloatArray, l2_normalize, top_k_indices
from agent.vocabulary.default import load_default_entries
from agent.vocabulary.entries import get_unique_texts

SHORTLIST_SIZE = 256
_NEIGHBOR_COUNT = 64
_RIDGE_PENALTY = 0.1
# The number of narrations in the recordings on which the calibration was fitted.
_REFERENCE_NARRATION_COUNT = 100
_MAX_COUNTED_SECONDS = 20
_MAX_UNCHECKED_WORDS = 2
_MIN_RELATIVE_ODDS = 0.1
_MIN_ODDS_RANGE = (0.02, 0.3)
_MIN_RATIO = 1e-9


class ReferenceVocabulary:
    """The default vocabulary, whichever one narrates, so that scores keep their calibration."""

    def __init__(self, embeddings: TextEmbeddings, visual_dim: int) -> None:
        entries = load_default_entries()
        texts = get_unique_texts(entries)
        matrix, missing_indices = embeddings.load_rows(texts)
        self.is_complete = len(missing_indices) < len(texts) / 10
        self.row_by_text = {text: row for row, text in enumerate(texts)}
        self.visual = matrix[:, :visual_dim].astype(np.float32)
        self._sentences = matrix[:, visual_dim:]
        self._entry_rows = np.array([self.row_by_text[entry.text] for entry in entries])
        self._entry_weights = np.array([entry.weight for entry in entries])
        self._row_weights = np.bincount(self._entry_rows, self._entry_weights)
        self.log_prior = np.log(self._row_weights / self._row_weights.sum()).astype(np.float32)
        self._entries_by_stem: defaultdict[str, list[int]] = defaultdict(list)
        for index, entry in enumerate(entries):
            for stem in extract_stems(entry.text) | extract_stems(entry.scene):
                self._entries_by_stem[stem].append(index)
        row_verbs = [stem_word(text.partition(" ")[0]) for text in texts]
        verbs, self._row_verb_indices = np.unique(row_verbs, return_inverse=True)
        unspecific = extract_stems(" ".join(HANDLING_WORDS | GENERIC_VERBS))
        self.index_by_verb = {verb: index for index, verb in enumerate(verbs.tolist()) if verb not in unspecific}
        """The stems of the narrations' verbs, other than those that go with any action."""
        for index in missing_indices:
            del self.row_by_text[texts[index]]

    def get_stem_fractions(self, stems: Iterable[str]) -> FloatArray:
        """Return, for each row, the fraction of its prior whose text or scene has one of `stems`."""
        indices = list({index for stem in stems for index in self._entries_by_stem.get(stem, ())})
        weights = np.bincount(self._entry_rows[indices], self._entry_weights[indices], len(self._row_weights))
        return np.asarray(weights / self._row_weights, np.float32)

    def compute_verb_ratios(self, posteriors: FloatArray, verb_stem: str | None) -> FloatArray:
        """Return each posterior's mass on `verb_stem` over that on its most probable verb, or ones for None."""
        if verb_stem is None:
            return np.ones(len(posteriors), np.float32)
        masses = np.array([np.bincount(self._row_verb_indices, posterior) for posterior in posteriors])
        largest = masses[:, list(self.index_by_verb.values())].max(axis=1)
        return np.asarray(masses[:, self.index_by_verb[verb_stem]] / largest, np.float32)

    def approximate_visual(self, sentence: FloatArray) -> FloatArray:
        """Return the SigLIP embedding that a ridge regression on the nearest narrations predicts for `sentence`."""
        sentences = self._sentences.astype(np.float32)
        rows = top_k_indices(np.vecdot(sentences, sentence), _NEIGHBOR_COUNT)
        gram = sentences[rows] @ sentences[rows].T + _RIDGE_PENALTY * np.eye(len(rows))
        mean = self.visual.mean(axis=0)
        return l2_normalize(mean + np.linalg.solve(gram, sentences[rows] @ sentence) @ (self.visual[rows] - mean))


@dataclass(frozen=True, slots=True)
class ImageQuery:
    embedding: FloatArray
    keyword_fractions: list[FloatArray]
    """`ReferenceVocabulary.get_stem_fractions` of each keyword that the vocabulary has, other than `verb_stem`."""
    verb_stem: str | None
    """The subject's verb, if it is one of `ReferenceVocabulary.index_by_verb`."""
    is_conclusive: bool
    """False if an image cannot show all of the subject: a direction, or a word that cannot be checked."""


class ImageMatcher:
    """The vocabulary and the text graph load on first use."""

    def __init__(self, bundle: Bundle, embeddings: TextEmbeddings) -> None:
        self._bundle, self._embeddings = bundle, embeddings
        self._calibration = bundle.manifest.calibration.search
        self.model_name = "@".join(bundle.manifest.siglip)

    def create_query(self, subject: Subject) -> ImageQuery | None:
        """Return None if `subject` has a word that only the text graph could embed, and the bundle lacks that."""
        if not (reference := self._reference).is_complete:
            return None
        keywords = {word for word in subject.required_keywords if lemmatize_word(word) not in HANDLING_WORDS}
        fractions = {keyword: reference.get_stem_fractions(subject.get_stems(keyword)) for keyword in keywords}
        fractions = {keyword: values for keyword, values in fractions.items() if values.any()}
        unknown_words = keywords - fractions.keys()
        if subject.phrase in reference.row_by_text:
            embedding = reference.visual[reference.row_by_text[subject.phrase]]
        elif TEXT_GRAPH in self._bundle.manifest.files:
            embedding = self._encoder.encode_phrase(subject.phrase)
        elif not unknown_words:
            embedding = reference.approximate_visual(self._embeddings.encode_sentences([subject.phrase])[0])
        else:
            return None
        verb_stem = stem_word(subject.verb) if subject.verb in keywords else None
        # Preparing a dish consists of other actions, so "make" and "cook" are checked as ordinary keywords.
        is_verb_checked = verb_stem is None or verb_stem in reference.index_by_verb.keys() | PREPARATION_STEMS
        # Beside a known word, which accounts for most of the cosine, an unknown one would go unchecked.
        are_words_checked = not unknown_words or (not fractions and len(unknown_words) <= _MAX_UNCHECKED_WORDS)
        is_conclusive = is_verb_checked and are_words_checked and not subject.has_direction
        if subject.verb and verb_stem in reference.index_by_verb.keys() - PREPARATION_STEMS:
            fractions.pop(subject.verb, None)
        else:
            verb_stem = None
        return ImageQuery(embedding, list(fractions.values()), verb_stem, is_conclusive)

    def find_hits(self, query: ImageQuery, reader: JournalReader) -> list[Hit]:
        """Return the evidence of the SHORTLIST_SIZE most similar narrations."""
        calibration, model = self._calibration, self.model_name
        seqs, cosines = reader.project_embeddings(model, query.embedding[None])
        images = reader.get_embeddings(model, seqs[top_k_indices(cosines[:, 0], SHORTLIST_SIZE)])
        if not (segments := reader.get_segments(images)):
            return []
        scores = self._score_images(query, np.stack([images[segment.seq or 0] for segment in segments]))
        seconds = np.clip([segment.duration for segment in segments], 1, _MAX_COUNTED_SECONDS)
        odds = seconds * np.exp(calibration.image_slope * (scores - calibration.image_threshold))
        # The more narrations are compared, the higher the best of them scores by chance.
        discount = max(len(seqs) / _REFERENCE_NARRATION_COUNT, 1) ** calibration.comparison_exponent
        conclusive_odds = odds / discount * query.is_conclusive
        # A weaker hit would only lengthen a moment.
        min_odds = np.clip(_MIN_RELATIVE_ODDS * odds.max(), *_MIN_ODDS_RANGE)
        return [
            Hit(segments[index], "image", float(odds[index]), float(conclusive_odds[index]), relevance=0)
            for index in np.flatnonzero(odds >= min_odds)
            if not segments[index].corrected
        ]

    def _score_images(self, query: ImageQuery, images: FloatArray) -> FloatArray:
        """Return the logit of the query for each of `images`, shape `(n, visual_dim)`, less the penalties."""
        calibration, retrieval = self._calibration, self._bundle.manifest.calibration.retrieval
        mean_image = np.load(self._bundle.directory / MEAN_IMAGE_FILE)
        images = retrieval.logit_scale * (images - retrieval.centering_weight * mean_image)
        logits = images @ self._reference.visual.T + self._reference.log_prior
        max_logits = logits.max(axis=1)
        log_partition = max_logits + np.log(np.exp(logits - max_logits[:, None]).sum(axis=1))
        posteriors = np.exp(logits - log_partition[:, None])
        masses = [posteriors @ fractions / calibration.min_keyword_mass for fractions in query.keyword_fractions]
        keyword_ratio = np.min([np.ones(len(images)), *masses], axis=0)
        verb_ratio = self._reference.compute_verb_ratios(posteriors, query.verb_stem)
        scores = (
            images @ query.embedding
            - calibration.background_weight * log_partition
            + calibration.keyword_mass_weight * np.log(np.maximum(keyword_ratio, _MIN_RATIO))
            + calibration.verb_mass_weight * np.log(np.maximum(verb_ratio, _MIN_RATIO))
        )
        return np.asarray(scores, np.float32)

    @cached_property
    def _reference(self) -> ReferenceVocabulary:
        return ReferenceVocabulary(self._embeddings, self._bundle.manifest.visual_dim)

    @cached_property
    def _encoder(self) -> QueryEncoder:
        return QueryEncoder(self._bundle)
