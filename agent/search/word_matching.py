"""Matching a subject with the journal's distinct narrations, scenes and activities, by keywords and by meaning."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from heapq import nlargest
from itertools import compress
from typing import NamedTuple

import numpy as np

from agent.journal.reader import Field, JournalReader
from agent.model.calibration import SearchCalibration
from agent.search.query_parser import Subject
from agent.search.text_embeddings import TextEmbeddings
from agent.search.words import GENERIC_VERBS, extract_stems, stem_word, tokenize
from agent.vocabulary.activities import load_builtin_activities

# Among equally similar matches, a narration ranks first.
_FIELD_WEIGHTS: dict[Field, float] = {"text": 1, "activity": 0.85, "scene": 0.85}
_MAX_MATCHES = 24
_MAX_LABELS = 64
_SYNONYM_TEXT_COUNT = 32


class Coverage(IntEnum):
    """How much of a subject a text contains."""

    NONE = 0
    RELATED = 1
    """A related word for each required keyword: "feed dog" for "feed cat". This is no evidence for the subject."""
    PARTIAL = 2
    """The required keywords: "pick up keys" for "put down keys"."""
    FULL = 3


class Match(NamedTuple):
    coverage: Coverage
    relevance: float
    field: Field
    value: str


@dataclass(frozen=True, slots=True)
class WordMatches:
    matches: list[Match]
    """Those with narrations in the reader's filter, best first."""
    cosines: Mapping[str, float]
    """The sentence similarity of every narration text to the subject."""


@dataclass(frozen=True, slots=True)
class _KeywordStems:
    """For each keyword of `subject`, the stems of its synonyms and of its related words."""

    subject: Subject
    synonyms: Mapping[str, frozenset[str]]
    related: Mapping[str, frozenset[str]]

    def get_coverage(self, field: Field, value: str) -> Coverage:
        stems = extract_stems(value)
        if self.related[self.subject.required_keywords[0]].isdisjoint(stems):  # A shortcut for nearly every value.
            return Coverage.NONE
        missing = {keyword for keyword, synonyms in self.synonyms.items() if synonyms.isdisjoint(stems)}
        if missing.isdisjoint(self.subject.required_keywords):
            # "Reading or writing" confirms neither.
            has_alternatives = field != "text" and not {"and", "or"}.isdisjoint(tokenize(value))
            return Coverage.PARTIAL if missing or has_alternatives else Coverage.FULL
        # "laundry" is related to the verb "wash", but not to "wash dishes".
        verb, objects = map(extract_stems, value.partition(" ")[::2])
        is_related = all(
            not self.related[keyword].isdisjoint(verb if keyword == self.subject.verb else objects)
            for keyword in missing.intersection(self.subject.required_keywords)
        )
        return Coverage.RELATED if is_related and field == "text" else Coverage.NONE


def is_general(text: str) -> bool:
    """Return whether the narration `text` is like "prepare food" or "use fridge", whose scene is only a guess."""
    activities = load_builtin_activities().values()
    return text.partition(" ")[0] in GENERIC_VERBS or any(text == activity.narration for activity in activities)


def match_words(
    subject: Subject, reader: JournalReader, embeddings: TextEmbeddings, calibration: SearchCalibration
) -> WordMatches:
    (query,) = embeddings.encode_sentences([" ".join(subject.keywords)])
    texts = reader.get_distinct_values("text")
    cosines = dict(zip(texts, np.vecdot(embeddings.load_sentences(texts), query).tolist(), strict=True))
    stems = _expand_keywords(
        subject, nlargest(_SYNONYM_TEXT_COUNT, cosines, cosines.__getitem__), embeddings, calibration
    )

    def score_values(field: Field, values: Sequence[str]) -> Iterator[Match]:
        coverages = {value: coverage for value in values if (coverage := stems.get_coverage(field, value))}
        labels = [value for value in coverages if value not in cosines][:_MAX_LABELS]
        label_cosines = zip(labels, np.vecdot(embeddings.load_sentences(labels), query).tolist(), strict=True)
        for value, cosine in [*label_cosines, *((value, cosines[value]) for value in coverages if value in cosines)]:
            bonus = calibration.keyword_bonus * (1 - cosine) * (coverages[value] > Coverage.RELATED)
            yield Match(coverages[value], round(_FIELD_WEIGHTS[field] * (cosine + bonus), 3), field, value)

    candidates = [*score_values("text", texts)]
    for field in ("activity", "scene"):
        candidates += score_values(field, reader.get_distinct_values(field))
    matches: list[Match] = []
    for match in sorted(candidates, reverse=True):
        if len(matches) == _MAX_MATCHES:
            break
        if match.coverage == Coverage.RELATED and (
            match.relevance < calibration.min_score or (matches and matches[0].coverage > Coverage.RELATED)
        ):
            break
        if reader.find_by_field(match.field, match.value, 1):
            matches.append(match)
    return WordMatches(matches, cosines)


def _expand_keywords(
    subject: Subject, texts: Sequence[str], embeddings: TextEmbeddings, calibration: SearchCalibration
) -> _KeywordStems:
    """Look for synonyms and related words among the words of `texts`."""
    words = sorted({word for text in texts for word in tokenize(text)})
    keyword_vectors, word_vectors = np.split(
        embeddings.encode_sentences([*subject.keywords, *words]), [len(subject.keywords)]
    )

    def find_stems(min_cosine: float) -> dict[str, frozenset[str]]:
        return {
            keyword: subject.get_stems(keyword).union(
                map(stem_word, compress(words, np.vecdot(word_vectors, vector) >= min_cosine))
            )
            for keyword, vector in zip(subject.keywords, keyword_vectors, strict=True)
        }

    return _KeywordStems(subject, find_stems(calibration.synonym_cosine), find_stems(calibration.related_cosine))
