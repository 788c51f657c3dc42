"""When each user-defined activity was last seen, and for how long today.

Both are read from the journal, so they survive a restart and obey `forget`.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from typing import NamedTuple

from agent.control import CameraState
from agent.events import format_unix_time, parse_timestamp
from agent.sinks.publisher import Publisher

REFRESH_INTERVAL_SECONDS = 60
OPEN_REFRESH_INTERVAL_SECONDS = 10
"""Applies while an activity is open."""
HISTORY_SECONDS = 30 * 86_400
"""How far back the journal is searched for a last occurrence, at startup and after an erasure."""
_RECENT_SECONDS = 2 * 86_400


class ActivityTotal(NamedTuple):
    last_seen: str = ""
    """A timestamp, or empty."""
    seconds_today: int = 0


def compute_total(intervals: Iterable[tuple[float, float]], now: float, last_seen: str = "") -> ActivityTotal:
    """Summarize occurrences, as Unix times of start and end. Today starts at local midnight."""
    midnight = datetime.fromtimestamp(now).replace(hour=0, minute=0, second=0, microsecond=0).timestamp()
    ends, seconds = [], 0.0
    for start, end in intervals:
        ends.append(end)
        seconds += max(0.0, end - max(start, midnight))
    return ActivityTotal(format_unix_time(max(ends)) if ends else last_seen, round(seconds))


class ActivityTotals:
    def __init__(
        self,
        cameras: Collection[str],
        activity_ids: Collection[str],
        get_states: Callable[[], Mapping[str, CameraState]],
        publisher: Publisher,
    ) -> None:
        self.totals: dict[tuple[str, str], ActivityTotal] = {}
        """By camera and activity id."""
        self._cameras = cameras if activity_ids else ()
        self._activity_ids = activity_ids
        self._get_states = get_states
        self._publisher = publisher
        self._is_stale = True
        publisher.on_erase(lambda _: self._invalidate())
        publisher.on_clock_step(lambda _: self._invalidate())

    async def refresh_forever(self) -> None:
        """Refresh when an activity starts or ends, and at each multiple of the interval, which includes midnight."""
        while self._cameras:
            await self._refresh_and_wait()

    async def _refresh_and_wait(self) -> None:
        notifier, open_ids = self._publisher.notifier, self._get_open_event_ids()
        previous = {} if self._is_stale else self.totals
        lookback_seconds = HISTORY_SECONDS if self._is_stale else _RECENT_SECONDS
        self._is_stale = False
        totals = {}
        for camera in self._cameras:
            now = time.time()
            for activity_id, intervals in (await self._read_intervals(camera, now, lookback_seconds)).items():
                last_seen = previous.get((camera, activity_id), ActivityTotal()).last_seen
                totals[camera, activity_id] = compute_total(intervals, now, last_seen)
        self.totals = totals
        notifier.notify_all()
        interval_seconds = OPEN_REFRESH_INTERVAL_SECONDS if open_ids else REFRESH_INTERVAL_SECONDS
        with suppress(TimeoutError):
            async with asyncio.timeout(interval_seconds - time.time() % interval_seconds):
                await notifier.wait_until(lambda: self._is_stale or open_ids != self._get_open_event_ids())

    async def _read_intervals(
        self, camera: str, now: float, lookback_seconds: float
    ) -> dict[str, list[tuple[float, float]]]:
        spans = {
            event.id: (event.activity, parse_timestamp(event.time), now)
            for event in self._get_states()[camera].activities
        }
        # An activity that ends during the read replaces its open span.
        for segment in await self._publisher.read_activities(camera, max(0.0, now - lookback_seconds)):
            end = parse_timestamp(segment.end_time)
            spans[segment.id or ""] = (segment.activity or "", end - segment.duration, end)
        return {
            activity_id: [(start, end) for span_id, start, end in spans.values() if span_id == activity_id]
            for activity_id in self._activity_ids
        }

    def _get_open_event_ids(self) -> set[str]:
        states = self._get_states()
        events = (event for camera in self._cameras for event in states[camera].activities)
        return {event.id for event in events if event.activity in self._activity_ids}

    def _invalidate(self) -> None:
        self._is_stale = True
        self._publisher.notifier.notify_all()
