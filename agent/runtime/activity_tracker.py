"""Turns one camera's activity probabilities into activity_start and activity_end events.

Changes are found by Page's CUSUM test. They are detected some seconds late, and dated back to the change point.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean

from agent.config.activities import ActivitySettings
from agent.events import ActivityStartEvent, Event, SpanEndEvent
from agent.media.clips import Clip
from agent.runtime.spans import ClipTiming, OpenSpan, format_uptime, round_value
from agent.vocabulary.activities import load_builtin_activities

_BLANK_CLIPS_TO_END = 2


@dataclass(frozen=True, slots=True)
class DetectorOptions:
    enter_probability: float
    """A clip counts toward an activity by its probability's lead over this, and over the open activity's."""
    enter_threshold: float
    """The cumulative lead, in clips, that starts an activity."""
    exit_probability: float
    """A clip counts against the open activity by its probability's deficit to this."""
    max_gap_clips: float
    """The activity ends once the cumulative deficit equals that of this many clips with probability 0."""
    min_seconds: float


BUILTIN_OPTIONS = DetectorOptions(
    enter_probability=0.3, enter_threshold=2.0, exit_probability=0.2, max_gap_clips=15, min_seconds=0
)


def build_custom_options(settings: ActivitySettings) -> DetectorOptions:
    threshold = settings.min_confidence
    return DetectorOptions(
        enter_probability=threshold,
        enter_threshold=0.6 * (1 - threshold),
        exit_probability=0.7 * threshold,
        max_gap_clips=8,
        min_seconds=settings.min_seconds,
    )


@dataclass(slots=True)
class _Cusum:
    value: float = 0.0
    clips: list[tuple[ClipTiming, float]] = field(default_factory=list)
    """Each clip since the value was last 0, with the activity's probability in it."""

    def add(self, increment: float, timing: ClipTiming, probability: float) -> None:
        self.value += increment
        self.clips.append((timing, probability))


class ActivityDetector:
    """Follows mutually exclusive activities, of which at most one is open."""

    def __init__(self, camera: str, labels: Mapping[str, str], options: DetectorOptions) -> None:
        """`labels` maps each activity's id to its label."""
        self._camera = camera
        self._labels = labels
        self._options = options
        self._candidates: dict[str, _Cusum] = {}
        self._deficit = _Cusum()
        self._span: OpenSpan[ActivityStartEvent] | None = None
        self._is_published = False

    @property
    def published_span(self) -> OpenSpan[ActivityStartEvent] | None:
        """The open activity, once it has lasted `min_seconds`."""
        return self._span if self._is_published else None

    def update(self, timing: ClipTiming, probabilities: Mapping[str, float]) -> list[Event]:
        options, events = self._options, list[Event]()
        open_probability = probabilities.get(self._span.start_event.activity, 0.0) if self._span else 0.0
        self._update_candidates(timing, probabilities, max(open_probability, options.enter_probability))
        best_id = max(self._candidates, key=lambda activity_id: self._candidates[activity_id].value, default=None)
        if best_id and self._candidates[best_id].value >= options.enter_threshold:
            events += self._switch_activity(best_id)
        elif self._span:
            self._span.truncate(timing)
            self._deficit.add(options.exit_probability - open_probability, timing, open_probability)
            if self._deficit.value <= 0:
                for clip in self._deficit.clips:
                    self._span.extend(*clip)
                self._deficit = _Cusum()
            elif self._deficit.value >= options.max_gap_clips * options.exit_probability - 1e-9:
                events += self.close()
        if self._span and not self._is_published and self._span.duration >= options.min_seconds:
            self._is_published = True
            events.append(self._span.start_event)
        return events

    def close(self) -> list[Event]:
        """End the open activity at its last evidence, and discard the evidence for the others."""
        span = self.published_span
        self._candidates, self._deficit, self._span, self._is_published = {}, _Cusum(), None, False
        return [span.build_end_event()] if span else []

    def discard_unpublished(self) -> None:
        self._candidates = {}
        if not self._is_published:
            self.close()

    def redate(self) -> None:
        if self._span:
            self._span.redate()

    def _update_candidates(self, timing: ClipTiming, probabilities: Mapping[str, float], baseline: float) -> None:
        for activity_id in self._labels:
            probability = probabilities.get(activity_id, 0.0)
            if probability > baseline or activity_id in self._candidates:
                candidate = self._candidates.setdefault(activity_id, _Cusum())
                candidate.add(probability - baseline, timing, probability)
                if candidate.value <= 0:
                    del self._candidates[activity_id]

    def _switch_activity(self, activity_id: str) -> list[Event]:
        clips = self._candidates[activity_id].clips
        onset, _ = clips[0]
        if self._span:
            self._span.truncate(onset)
        events = self.close()
        start_event = ActivityStartEvent(
            camera=self._camera,
            time=format_uptime(onset.completion_uptime),
            activity=activity_id,
            label=self._labels[activity_id],
            confidence=round_value(fmean(probability for _, probability in clips)),
            **onset.get_position_fields(),
        )
        self._span = OpenSpan(start_event, onset.completion_uptime)
        for clip in clips:
            self._span.extend(*clip)
        return events


class ActivityTracker:
    """At most one built-in activity is open. Each user-defined one is independent of all others."""

    def __init__(self, camera: str, activities: Mapping[str, ActivitySettings]) -> None:
        self._camera = camera
        self._activities = activities
        self._detectors: list[ActivityDetector] = []
        """Created by the first clip, as most cameras of a large import are waiting."""
        self._blank_clip_count = 0

    def get_open_activities(self) -> tuple[ActivityStartEvent, ...]:
        """Return their start events, oldest first."""
        events = [span.start_event for detector in self._detectors if (span := detector.published_span)]
        return tuple(sorted(events, key=lambda event: event.start))

    def update(self, clip: Clip, probabilities: Mapping[str, float] | None) -> list[Event]:
        """Return the events that this clip causes. `probabilities` is None for a blank or idle clip."""
        self._blank_clip_count = self._blank_clip_count + 1 if probabilities is None else 0
        if self._blank_clip_count >= _BLANK_CLIPS_TO_END:
            return self.close()
        self._detectors = self._detectors or self._create_detectors()
        timing = ClipTiming.from_clip(clip)
        return [event for detector in self._detectors for event in detector.update(timing, probabilities or {})]

    def build_end_events(self) -> list[SpanEndEvent]:
        """Return the events that would end the open activities at their last evidence."""
        return [span.build_end_event() for detector in self._detectors if (span := detector.published_span)]

    def close(self) -> list[Event]:
        detectors, self._detectors = self._detectors, []
        return [event for detector in detectors for event in detector.close()]

    def close_activity(self, start_event: ActivityStartEvent) -> list[Event]:
        """End one open activity. If it continues, it starts again under a new event id."""
        for detector in self._detectors:
            if (span := detector.published_span) and span.start_event.id == start_event.id:
                return detector.close()
        return []

    def discard_unpublished(self) -> None:
        """Call it after an erasure, so that no later activity is dated back into the erased interval."""
        for detector in self._detectors:
            detector.discard_unpublished()

    def redate_open_activities(self) -> None:
        """Call it after a step of the system clock."""
        for detector in self._detectors:
            detector.redate()

    def _create_detectors(self) -> list[ActivityDetector]:
        builtin = load_builtin_activities().values()
        labels = {activity.id: activity.label for activity in builtin if activity.id not in self._activities}
        return [
            ActivityDetector(self._camera, labels, BUILTIN_OPTIONS),
            *(
                ActivityDetector(self._camera, {key: settings.label or key}, build_custom_options(settings))
                for key, settings in self._activities.items()
            ),
        ]
