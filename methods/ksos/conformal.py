"""Split conformal calibration of any intervals, given as [rows, 2] arrays of their lower and upper ends.

Intervals that cover too little are widened by one margin. Those that cover too much are narrowed by one, or,
if they are given a `centre` inside each, shrunk towards it by one factor, which cannot empty a thin one.
Either way a larger margin gives a larger interval, which is all that the guarantee needs.
"""

import math

import numpy as np

from hwbed.core.arrays import Floats


def allowed_misses(count: int, alpha: float) -> int:
    """Return ⌊(N + 1)α⌋ − 1: how many of N scores may lie above the margin. Below 0, it is infinite."""
    return math.floor((count + 1) * alpha + 1e-9) - 1


def fewest_points(alpha: float) -> int:
    """Return the fewest calibration points that give a finite margin."""
    return math.ceil((1 - 1e-9) / alpha) - 1


def around_zero(reach: Floats) -> Floats:
    """Turn distances below and above zero, or one distance for both, into intervals."""
    return np.asarray(reach * np.array([-1.0, 1.0]))


def scores(intervals: Floats, y: Floats, centre: Floats | None = None) -> Floats:
    """Return how far outside its interval each y is. Inside it is negative, and −1 at a `centre`."""
    outside: Floats = np.maximum(intervals[:, 0] - y, y - intervals[:, 1])
    if centre is None:
        return outside
    reach = np.where(y < centre, intervals[:, 0], intervals[:, 1]) - centre
    share = np.divide(y - centre, reach, out=np.zeros(len(y)), where=reach != 0)
    return np.where(outside > 0, outside, share - 1)


def margin(found: Floats, alpha: float) -> float:
    """Return the ⌈(N + 1)(1 − α)⌉-th smallest of N scores, or infinity if there is none."""
    place = max(len(found) - 1 - allowed_misses(len(found), alpha), 0)
    return float(np.partition(found, place)[place]) if place < len(found) else math.inf


def widened(intervals: Floats, by: float, centre: Floats | None = None) -> Floats:
    """Move both ends outwards. An interval that a negative margin would empty becomes its midpoint."""
    if centre is not None and by < 0:
        shrunk = centre[:, None] + max(1 + by, 0) * (intervals - centre[:, None])
        return widened(shrunk, 0) if by > -1 else shrunk
    lower, upper = intervals.T
    middle = (lower + upper) / 2
    # With repeated rows, many scores equal the margin, and rounding must not push them all outside.
    reach = by + 1e-9 * (np.abs(upper - lower) + abs(by)) + 1e-15 * np.abs(middle)
    return np.column_stack([np.minimum(lower - reach, middle), np.maximum(upper + reach, middle)])


def fitted_to(intervals: Floats, y: Floats, alpha: float, centre: Floats | None = None) -> Floats:
    """Calibrate out-of-fold intervals on their own y, to compare candidates. This promises no coverage."""
    found = scores(intervals, y, centre)
    return widened(intervals, min(margin(found, alpha), found.max()), centre)


def interval_scores(intervals: Floats, y: Floats, alpha: float) -> Floats:
    """Return each width, plus 2/α times any miss (Gneiting and Raftery, 2007). Lower is better."""
    return intervals[:, 1] - intervals[:, 0] + 2 / alpha * np.maximum(scores(intervals, y), 0)
