"""Vectorized set operations on half-open intervals. A set is an integer array of shape `(n, 2)`: starts and ends."""

import numpy as np
from numpy.typing import NDArray

type Intervals = NDArray[np.int64]

_INFINITY = np.iinfo(np.int64).max


def build_intervals(bounds: object = ()) -> Intervals:
    """Convert a sequence of (start, end) pairs."""
    return np.array(bounds, np.int64).reshape(-1, 2)


def complement_intervals(*interval_sets: Intervals) -> Intervals:
    """Return the sorted, disjoint intervals that none of the sets covers. The inputs may overlap and be unsorted."""
    intervals = np.concatenate([build_intervals(), *interval_sets])
    starts, ends = np.sort(intervals[intervals[:, 0] < intervals[:, 1]], axis=0).T
    # With both columns sorted, exactly as many intervals have ended as have started between ends[i] and starts[i + 1].
    gaps = np.column_stack([np.append(-_INFINITY, ends), np.append(starts, _INFINITY)])
    return gaps[gaps[:, 0] < gaps[:, 1]]


def clip_intervals(intervals: Intervals, start: int, end: int) -> Intervals:
    """Intersect sorted, disjoint `intervals` with `[start, end)`."""
    if start >= end:
        return build_intervals()
    first, last = np.searchsorted(intervals[:, 1], start, "right"), np.searchsorted(intervals[:, 0], end)
    return intervals[first:last].clip(start, end)


def sum_lengths(intervals: Intervals) -> int:
    return int(np.diff(intervals).sum())
