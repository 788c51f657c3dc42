from hypothesis import given, settings
from hypothesis import strategies as st

from agent.events import format_timestamp
from agent.journal.segments import Segment
from agent.search.moments import MIN_LIKELY_CONFIDENCE, Hit, group_hits, merge_hits, pool_confidence
from tests.support.journal_data import get_time


def create_hit(start, end, camera="a", odds=1.0, is_conclusive=True, offset_seconds=0):
    times = (format_timestamp(get_time(offset_seconds + second)) for second in (start, end))
    return Hit(Segment(camera, *times, start, end, "sand", ""), "words", odds, odds * is_conclusive, 1.0)


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 300), st.integers(1, 90), st.sampled_from("ab")), max_size=12))
def test_moments_cover_each_hit_once(spans):
    hits = [create_hit(start, start + length, camera) for start, length, camera in spans]
    moments = [merge_hits(group) for group in group_hits(hits)]
    for segment in (hit.segment for hit in hits):
        overlapping = [
            moment
            for moment in moments
            if moment.camera == segment.camera and moment.start < segment.end and segment.start < moment.end
        ]
        assert [(moment.start <= segment.start, segment.end <= moment.end) for moment in overlapping] == [(True, True)]


def test_separate_runs_do_not_merge():
    assert len(group_hits([create_hit(0, 30), create_hit(0, 30, offset_seconds=35)])) == 2


def test_weak_or_inconclusive_hits_never_confirm():
    assert pool_confidence([create_hit(0, 1, odds=0.1)] * 1000) < MIN_LIKELY_CONFIDENCE
    assert pool_confidence([create_hit(0, 1, odds=1000, is_conclusive=False)]) < MIN_LIKELY_CONFIDENCE
    assert pool_confidence([create_hit(0, 1, odds=0.7)] * 2) > MIN_LIKELY_CONFIDENCE
