"""Search hits, the confidence that they give together, and their merging into moments."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from heapq import nlargest
from typing import Literal

from agent.events import parse_timestamp
from agent.journal.segments import Segment

MAX_MERGE_GAP_SECONDS = 20
MIN_LIKELY_CONFIDENCE = 0.56
"""The threshold at which a narration is `confident`."""
MIN_POSSIBLE_CONFIDENCE = 0.2
_MAX_INCONCLUSIVE_CONFIDENCE = 0.45
_MAX_CONFIDENCE = 0.99
# Only the strongest hits count, so that many weak ones do not add up to a confirmation.
_POOLED_HIT_COUNT = 8

Source = Literal["words", "image"]


@dataclass(frozen=True, slots=True)
class Hit:
    """The evidence from one source that one narration or activity shows the subject."""

    segment: Segment
    source: Source
    odds: float
    conclusive_odds: float
    """The part of `odds` that can make the subject likely. Any amount of the rest makes it only possible."""
    relevance: float
    """The similarity of the segment's words to the query, at most 1."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Moment(Segment):
    """A search result: nearly contiguous hits, merged. `confidence` is that of showing the subject."""

    certainty: Literal["likely", "possibly"]
    matched_by: Source | Literal["both"]

    def format_line(self) -> str:
        by_image = ", by image" if self.matched_by == "image" else ""
        return f"{Segment.format_line(self)}  [{self.certainty}{by_image}]"


def pool_confidence(hits: Sequence[Hit]) -> float:
    """Return the probability that at least one of `hits` shows the subject."""
    conclusive = _pool_odds(hit.conclusive_odds for hit in hits)
    possible = min(_pool_odds(hit.odds for hit in hits), _MAX_INCONCLUSIVE_CONFIDENCE)
    return round(max(min(conclusive, _MAX_CONFIDENCE), possible), 2)


def group_hits(hits: Iterable[Hit]) -> list[list[Hit]]:
    """Group the hits that overlap or are up to MAX_MERGE_GAP_SECONDS apart. Each group is in order of time."""
    groups: list[list[Hit]] = []
    last = None
    for hit in sorted(hits, key=lambda hit: (hit.segment.camera, hit.segment.get_sort_key())):
        segment = hit.segment
        if last is None or not (_overlaps(last, segment) or last.is_contiguous_with(segment, MAX_MERGE_GAP_SECONDS)):
            groups.append([])
            last = segment
        groups[-1].append(hit)
        last = max(last, segment, key=lambda segment: segment.end)
    return groups


def merge_hits(group: Sequence[Hit]) -> Moment:
    """Return the moment that spans a result of `group_hits`, with the text of its best hit."""
    first, last = group[0].segment, max((hit.segment for hit in group), key=lambda segment: segment.end)
    best = max(group, key=lambda hit: (hit.source == "words", hit.segment.activity is None, hit.relevance, hit.odds))
    confidence = pool_confidence(group)
    segment = replace(
        best.segment,
        **{name: getattr(first, name) for name in ("time", "start", "file", "file_offset", "recorded_at")},
        ended=last.ended,
        end=last.end,
        score=round((best.relevance + _pool_odds(hit.odds for hit in group)) / 2, 3),
        confidence=confidence,
    )
    return Moment(
        **{field.name: getattr(segment, field.name) for field in fields(segment)},
        certainty="likely" if confidence >= MIN_LIKELY_CONFIDENCE else "possibly",
        matched_by="both" if len({hit.source for hit in group}) > 1 else best.source,
    )


def _overlaps(earlier: Segment, later: Segment) -> bool:
    """Check both clocks, since the source time restarts with each run."""
    in_wall_time = parse_timestamp(later.start_time) <= parse_timestamp(earlier.end_time)
    return earlier.camera == later.camera and in_wall_time and earlier.start <= later.start < earlier.end


def _pool_odds(odds: Iterable[float]) -> float:
    """Return the probability whose odds are the sum of the largest `odds`."""
    total = sum(nlargest(_POOLED_HIT_COUNT, odds))
    return total / (1 + total)
