from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.config.activities import ActivitySettings
from agent.events import parse_event, parse_timestamp
from agent.runtime.activity_tracker import ActivityTracker
from tests.support.fakes import make_clip
from tests.support.journal import FakeClock


def create_tracker(activity_id="stove", **options):
    return ActivityTracker("cam", {activity_id: ActivitySettings(match="fry egg", **options)})


def feed_clips(tracker, clip_probabilities, first_second=0):
    clips = enumerate(clip_probabilities, first_second)
    return [event for second, probabilities in clips for event in tracker.update(make_clip(second, ""), probabilities)]


def detect_spans(clip_probabilities, **options):
    tracker = create_tracker(**options)
    events = feed_clips(tracker, clip_probabilities) + tracker.close()
    return [(event.activity, event.start, event.end) for event in events if event.type == "activity_end"]


def repeat(activity_id, probability, clip_count):
    return [{activity_id: probability}] * clip_count


@pytest.mark.parametrize(("gap_seconds", "expected"), [(6, [(3, 29)]), (9, [(3, 13), (22, 32)])])
def test_only_a_long_gap_splits_an_occurrence(gap_seconds, expected):
    occurrence = repeat("stove", 0.8, 10)
    clips = repeat("stove", 0, 3) + occurrence + repeat("stove", 0, gap_seconds) + occurrence + repeat("stove", 0, 20)
    assert detect_spans(clips) == [("stove", *span) for span in expected]


def test_probability_between_the_thresholds_continues_but_never_starts():
    assert detect_spans(repeat("stove", 0.2, 60)) == []
    assert detect_spans(repeat("stove", 0.9, 3) + repeat("stove", 0.2, 60)) == [("stove", 0, 63)]


def test_weak_evidence_is_dated_back_to_its_onset():
    tracker = create_tracker(label="Herd")
    assert feed_clips(tracker, repeat("stove", 0, 5) + repeat("stove", 0.35, 4)) == []
    (start,) = feed_clips(tracker, repeat("stove", 0.35, 1), first_second=9)
    assert (start.activity, start.label, start.start, start.confidence) == ("stove", "Herd", 5, 0.35)


@pytest.mark.parametrize(
    ("options", "span_count"),
    [({"min_seconds": 10}, 1), ({"min_seconds": 11}, 0), ({"min_confidence": 0.5}, 1), ({"min_confidence": 0.7}, 0)],
)
def test_minimums_suppress_an_occurrence(options, span_count):
    assert len(detect_spans(repeat("stove", 0.7, 10) + repeat("stove", 0, 30), **options)) == span_count


def test_two_blank_clips_end_every_activity():
    tracker, clips = create_tracker(), [{"stove": 0.9, "cooking": 0.9}] * 10
    assert [event.type for event in feed_clips(tracker, [*clips, None, *clips, None])] == ["activity_start"] * 2
    assert [event.end for event in feed_clips(tracker, [None], first_second=22)] == [21, 21]


def test_builtin_activity_ignores_an_outlier_and_hands_over_at_the_change_point():
    cooking, overlap = repeat("cooking", 0.9, 10), [{"cooking": 0.3, "eating": 0.7}] * 10
    clips = cooking + repeat("eating", 1, 1) + cooking + overlap
    assert detect_spans(clips) == [("cooking", 0, 21), ("eating", 21, 31)]


@pytest.mark.parametrize("successor", ["eating", "nothing"])
def test_timestamps_of_a_live_activity_span_its_duration(monkeypatch, successor):
    clock, tracker, events = FakeClock(monkeypatch), create_tracker(), []
    for second, probabilities in enumerate(repeat("cooking", 1, 10) + repeat(successor, 1, 20)):
        events += feed_clips(tracker, [probabilities], first_second=second)
        clock.advance(1)
    start, end = (parse_timestamp(event.time) for event in events[:2])
    assert end - start == pytest.approx(10, abs=0.4)


def test_user_defined_activity_replaces_the_builtin_one_with_its_id():
    assert detect_spans(repeat("laundry", 0.9, 10), activity_id="laundry") == [("laundry", 0, 10)]


def test_activity_is_not_dated_back_across_an_erasure():
    tracker = create_tracker(min_seconds=5)
    feed_clips(tracker, repeat("stove", 0.9, 4))
    tracker.discard_unpublished()
    assert [event.start for event in feed_clips(tracker, repeat("stove", 0.9, 5), first_second=4)] == [4]


PROBABILITIES = st.none() | st.dictionaries(st.sampled_from(["stove", "cooking", "eating"]), st.floats(0, 1))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(PROBABILITIES, st.integers(1, 8)), max_size=12))
def test_events_pair_up_and_exclusive_spans_never_overlap(runs):
    tracker = create_tracker()
    events = feed_clips(tracker, [clip for clip, count in runs for _ in range(count)]) + tracker.close()
    assert [parse_event(event.to_json()) for event in events] == events
    for is_custom in (True, False):
        group = [event for event in events if (event.activity == "stove") == is_custom]
        for start, end in zip(group[::2], group[1::2], strict=True):
            assert (start.type, end.type, start.id) == ("activity_start", "activity_end", end.id)
            assert start.start == end.start < end.end
        assert all(earlier.end <= later.start for earlier, later in pairwise(group[1::2]))
