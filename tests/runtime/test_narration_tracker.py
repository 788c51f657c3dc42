from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.events import VocabularyEvent, parse_event
from agent.media.clips import ClipOrigin
from agent.model.types import Prediction
from agent.runtime.narration_tracker import NarrationTracker
from agent.utils.clock import ClockReading, read_clock
from tests.support.fakes import make_clip


def track_narrations(timed_texts):
    tracker, events = NarrationTracker("cam"), []
    for second, text in timed_texts:
        events += tracker.update(make_clip(second, text), Prediction(text, 0.5, True, "kitchen") if text else None)
    return events + tracker.close()


def test_tracker_merges_equal_texts_into_one_narration():
    start, end = track_narrations(enumerate(["mop the floor"] * 60))
    assert (start.id, start.start, end.end) == (end.id, 0, 60)


def test_end_event_has_the_mean_confidence_of_its_own_clips():
    tracker, events = NarrationTracker("cam"), []
    for second, (text, confidence) in enumerate([("a", 0.9), ("a", 0.6), ("a", 0.0), ("b", 0.2), ("b", 0.4)]):
        events += tracker.update(make_clip(second, text), Prediction(text, 0.8, True, "kitchen"), confidence)
    end_events = (events + tracker.close())[1::2]
    assert [(event.confidence, event.mean_confidence) for event in end_events] == [(0.8, 0.5), (0.8, 0.3)]


def test_tracker_ends_narration_at_its_last_clip():
    assert [(event.start, event.end) for event in track_narrations([(0, "a"), (9, "b")])[1::2]] == [(0, 1), (9, 10)]


@given(st.lists(st.sampled_from(["", "a", "b"]), max_size=30))
def test_tracker_events_pair_up_and_decode_to_input(texts):
    events = track_narrations(enumerate(texts))
    replayed = [""] * len(texts)
    for start, end in zip(events[::2], events[1::2], strict=True):
        assert (start.type, end.type, start.id, start.start) == ("start", "end", end.id, end.start)
        replayed[int(end.start) : int(end.end)] = [end.text] * int(end.end - end.start)
    assert replayed == texts
    assert len({event.id for event in events}) == len(events) // 2


def test_events_round_trip_through_json():
    events = [*track_narrations([(0, 'say "é"')]), VocabularyEvent(camera="cam", scene="shed", added=("saw wood",))]
    assert [parse_event(event.to_json()) for event in events] == events


def get_unix_time(event):
    return datetime.fromisoformat(event.time).timestamp()


@pytest.fixture
def clock(monkeypatch):
    """Offsets, in seconds, of the two clocks that the tracker reads."""
    offsets = SimpleNamespace(uptime=0, system=0)

    def read_shifted_clock():
        reading = read_clock()
        return ClockReading(reading.time + offsets.system, reading.uptime + offsets.uptime)

    monkeypatch.setattr("agent.runtime.clock.read_clock", read_shifted_clock)
    return offsets


@pytest.mark.parametrize("step_seconds", [0, 10**8])
def test_tracker_dates_late_end_event_at_last_clip(clock, step_seconds):
    tracker = NarrationTracker("cam")
    (start,) = tracker.update(make_clip(0, "a"), Prediction("a", 0.5, True, "kitchen"))
    clock.uptime, clock.system = 3000, 3000 + step_seconds
    tracker.redate_open_narration()
    redated_start = tracker.open_narration
    (end,) = tracker.close()
    for event in (redated_start, end):
        assert get_unix_time(event) - get_unix_time(start) == pytest.approx(step_seconds, abs=60)


def test_events_carry_the_origin_of_their_first_clip():
    tracker, events = NarrationTracker("cam"), []
    for second in (600, 601):
        clip = replace(make_clip(second, "a"), origin=ClipOrigin("/videos/b.mp4", second - 590, second))
        events += tracker.update(clip, Prediction("a", 0.5, True, "kitchen"))
    assert [(event.file, event.file_offset, event.recorded_at) for event in events + tracker.close()] == [
        ("/videos/b.mp4", 10, "1970-01-01T00:10:00.000Z"),
        ("/videos/b.mp4", 10, "1970-01-01T00:10:02.000Z"),
    ]


@pytest.mark.parametrize("is_open", [True, False])
@pytest.mark.parametrize("text", ["b", None])
def test_revision_changes_the_previous_prediction_but_no_event(is_open, text):
    tracker = NarrationTracker("cam")
    (start,) = tracker.update(make_clip(0, "a"), Prediction("a", 0.5, True, "kitchen"))
    events = [] if is_open else tracker.close()
    tracker.revise_narration(start.id, text)
    assert [event.text for event in events + tracker.close()] == ["a"]
    assert getattr(tracker.previous_prediction, "text", None) == text
