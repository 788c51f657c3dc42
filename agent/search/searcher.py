"""Hybrid search: evidence from the narrations' words and from their image embeddings, pooled into moments."""

import logging
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from datetime import UTC, datetime, tzinfo

from agent.config.settings import Settings
from agent.errors import NarratorError
from agent.journal.reader import JournalFilter, JournalReader
from agent.journal.schema import open_journal
from agent.journal.segments import Segment
from agent.model.bundle import TEXT_GRAPH, Bundle
from agent.model.provisioning import ensure_graphs, load_or_build_bundle
from agent.search.image_matching import SHORTLIST_SIZE, ImageMatcher
from agent.search.moments import Hit, Moment, group_hits, merge_hits, pool_confidence
from agent.search.query_parser import Subject, apply_time_filter, parse_subject
from agent.search.text_embeddings import TextEmbeddings
from agent.search.word_matching import Coverage, Match, is_general, match_words
from agent.search.words import stem_word
from agent.vocabulary.activities import Activity, get_activity

log = logging.getLogger(__name__)

# A search reads this many narrations for each camera, whatever page it returns, so that pages agree.
SEARCH_SEGMENT_BUDGET = 2000
_MAX_NARRATION_CONFIDENCE = 0.95
# An activity or a scene lasts for minutes, so a few seconds of one are weak evidence.
_FIELD_ODDS_FACTORS = {"text": 1, "activity": 0.15, "scene": 0.15}
_RELATED_ODDS_FACTOR = 0.01
_BRIEF_ACTIVITY_ODDS_FACTOR = 0.1
_SUSTAINED_ACTIVITY_SECONDS = 60
_BRIEF_ACTIVITY_MIN_CONFIDENCE = 0.75
_ACTIVITY_SAMPLE_SIZE = 12
_MIN_IMAGE_ONLY_CONFIDENCE = 0.12


@dataclass(frozen=True, slots=True)
class Findings:
    groups: list[list[Hit]]
    """The evidence for the subject, one list for each moment."""
    related: list[list[Hit]]
    """Narrations that only resemble the subject."""
    is_truncated: bool
    """Whether the journal has more evidence than was read."""


class JournalSearcher:
    """Blocking search. Each call reads the journal anew."""

    def __init__(self, settings: Settings, bundle: Bundle) -> None:
        self.bundle = bundle
        self._state_dir = settings.state_dir
        self._calibration = bundle.manifest.calibration.search
        self._embeddings = TextEmbeddings(bundle, settings.cache_dir)
        self._images = ImageMatcher(bundle, self._embeddings)

    @classmethod
    def open(cls, settings: Settings) -> JournalSearcher:
        """Build the bundle and its text graph if they are needed and missing, which takes minutes."""
        with open_journal(settings.state_dir) as connection:
            has_embeddings = JournalReader(connection, JournalFilter()).has_embeddings()
        bundle = load_or_build_bundle(settings)
        try:
            return cls(settings, ensure_graphs(bundle, TEXT_GRAPH) if has_embeddings else bundle)
        except NarratorError as error:
            log.warning("Searching images only for words of the default vocabulary. %s", error)
            return cls(settings, bundle)

    def search(
        self, text: str, filters: JournalFilter, limit: int, offset: int = 0, zone: tzinfo | None = None
    ) -> list[Moment]:
        """Return at most `limit` moments, best first, after the first `offset`. `zone` applies to times in `text`."""
        subject, filters = parse_search(text, filters, zone)
        with open_journal(self._state_dir) as connection:
            findings = self.find_evidence(JournalReader(connection, filters), subject, SEARCH_SEGMENT_BUDGET)
        moments = sorted(map(merge_hits, findings.groups + findings.related), key=Segment.get_sort_key, reverse=True)
        best_score = max((moment.score for moment in moments), default=0)
        # The sort is stable, so among moments with nearly equal scores the latest comes first.
        tie_gap = self._calibration.tie_score_gap
        moments.sort(key=lambda moment: (moment.certainty != "likely", (best_score - moment.score) // tie_gap))
        return moments[offset : offset + limit]

    def find_evidence(self, reader: JournalReader, subject: Subject, segment_budget: int) -> Findings:
        """Read each camera's latest `segment_budget` narrations that match in words, and the most similar images."""
        with ThreadPoolExecutor(1) as executor:
            future = executor.submit(self._images.create_query, subject) if reader.has_embeddings() else None
            words = match_words(subject, reader, self._embeddings, self._calibration)
        query = future and future.result()
        sustained_labels = _find_sustained_activities(reader)
        activity = get_activity(subject.phrase, subject.gerund_phrase) or get_activity(
            f"{subject.phrase} something", ""
        )
        limit, is_truncated = segment_budget // max(1, len(words.matches)), False
        word_hits: dict[Segment, Hit] = {}
        for match in reversed(words.matches):  # A segment keeps its best match.
            segments = reader.find_by_field(match.field, match.value, limit)
            implied_activity = get_activity("", match.value) or activity
            for segment in segments:
                hit = self._create_word_hit(segment, match)
                word_hits[segment] = _discount_hit(
                    hit, implied_activity, sustained_labels, is_narrated=match.field == "text"
                )
            is_truncated |= len(segments) >= limit
        image_hits = [
            replace(_discount_hit(hit, activity, sustained_labels), relevance=words.cosines.get(hit.segment.text, 0))
            for hit in (self._images.find_hits(query, reader) if query else [])
        ]
        is_related = bool(words.matches) and words.matches[0].coverage == Coverage.RELATED
        hits = [*([] if is_related else word_hits.values()), *image_hits]
        if subject.names_final_state:
            hits = [hit if _shows_final_state(hit, subject) else replace(hit, conclusive_odds=0) for hit in hits]
        groups = [
            group
            for group in group_hits(hits)
            if any(hit.source == "words" for hit in group) or pool_confidence(group) >= _MIN_IMAGE_ONLY_CONFIDENCE
        ]
        related = []
        if is_related:  # An image is better evidence for a paraphrase than related words are, where there is one.
            seqs = [segment.seq for segment in word_hits if query and segment.seq]
            embedded_seqs = reader.get_embeddings(self._images.model_name, seqs).keys()
            related = group_hits(hit for segment, hit in word_hits.items() if segment.seq not in embedded_seqs)
        return Findings(groups, related, is_truncated or len(image_hits) == SHORTLIST_SIZE)

    def _create_word_hit(self, segment: Segment, match: Match) -> Hit:
        """The odds of the narration's confidence, in proportion to its duration. A correction is all but certain."""
        confidence = min(1 if segment.corrected else segment.confidence or 0, _MAX_NARRATION_CONFIDENCE)
        weight = 1 if segment.corrected else max(segment.duration, 1) / self._calibration.narration_seconds
        weight *= _RELATED_ODDS_FACTOR if match.coverage == Coverage.RELATED else _FIELD_ODDS_FACTORS[match.field]
        odds = weight * confidence / (1 - confidence)
        is_conclusive = match.coverage == Coverage.FULL and not (match.field == "scene" and is_general(segment.text))
        return Hit(segment, "words", odds, odds if is_conclusive else 0, match.relevance)


def parse_search(text: str, filters: JournalFilter, zone: tzinfo | None = None) -> tuple[Subject, JournalFilter]:
    """Validate a query, and return its subject and `filters` with its time. This loads no model."""
    text, filters = apply_time_filter(text, filters, datetime.now(UTC), zone)
    if not (subject := parse_subject(text)):
        raise NarratorError('The query has no keywords. Name an action or an object: "wash up", "the drill".')
    return subject, filters


def _shows_final_state(hit: Hit, subject: Subject) -> bool:
    """The narrator measures no direction other than opening against closing."""
    is_closing = subject.verb is not None and stem_word(subject.verb) == "close"
    return not subject.is_state and (is_closing or bool(hit.segment.corrected))


def _find_sustained_activities(reader: JournalReader) -> set[str]:
    """Return the labels of the activities that lasted a minute or, in a short range, a quarter of the longest.

    One occurrence must last that long, because spurious ones add up to any total in a long range.
    """
    seconds = {
        label: max(
            (span.duration for span in reader.find_by_field("activity", label, _ACTIVITY_SAMPLE_SIZE)), default=0
        )
        for label in reader.get_distinct_values("activity")
    }
    min_seconds = min(_SUSTAINED_ACTIVITY_SECONDS, max(seconds.values(), default=0) / 4)
    return {label for label, longest in seconds.items() if longest > min_seconds}


def _discount_hit(
    hit: Hit, activity: Activity | None, sustained_labels: Collection[str], *, is_narrated: bool = False
) -> Hit:
    """Discount a hit that implies `activity`, if other activities were sustained and that one was not.

    Such an activity is often a misreading, on which words, scene and image agree because they share one embedding.
    A narration's own text (`is_narrated`) still makes it possible, and likely if that narration is confident.
    """
    if not activity or not sustained_labels or activity.label in sustained_labels or hit.segment.corrected:
        return hit
    if not is_narrated:
        return replace(hit, odds=_BRIEF_ACTIVITY_ODDS_FACTOR * hit.odds, conclusive_odds=0)
    return hit if (hit.segment.confidence or 0) >= _BRIEF_ACTIVITY_MIN_CONFIDENCE else replace(hit, conclusive_odds=0)
