"""The record of one `narrator forget`, which every component that holds history observes."""

from dataclasses import dataclass
from math import inf


@dataclass(frozen=True, slots=True)
class ErasureRecord:
    """An erased half-open interval `[since, until)` of Unix time. Either bound may be infinite."""

    since: float
    until: float
    camera: str | None = None
    """None means every camera."""

    def overlaps(self, camera: str, start_time: float, end_time: float) -> bool:
        """Return whether data of `camera` between these Unix times intersects the erased interval."""
        return self.camera in (None, camera) and start_time < self.until and end_time >= self.since

    def overlaps_narration(self, camera: str, start_time: float, end_time: float) -> bool:
        """Return whether a narration between these Unix times is erased.

        A narration ends when the next one starts, and times are displayed truncated to the second. So one that began
        before `since` is kept if it ends at `since` or, when `since` is a whole second, within that second.
        """
        if start_time < self.since:
            has_ended = end_time < self.since + 1 if self.since % 1 == 0 else end_time <= self.since
            return not has_ended and self.overlaps(camera, start_time, end_time)
        # If a clock step has put the end before the start, either of them can lie in the interval.
        return self.overlaps(camera, start_time, start_time) or self.overlaps(camera, end_time, end_time)


EVERYTHING = ErasureRecord(-inf, inf)
