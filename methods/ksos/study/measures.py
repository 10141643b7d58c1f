"""Calibrates an arm's intervals on part of the held-out rows, and measures them on the rest."""

import math

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arrays import Floats, Mask
from hwbed.methods.ksos import conformal

MEASURES = ("coverage", "width", "worst_group_coverage", "interval_score")
_BINS = 5
_SMALLEST_GROUP = 0.1
_Orders = NDArray[np.intp]


def calibration_rows(held_out: int, alpha: float) -> int:
    """Return up to half: the count N at which ⌈(N + 1)(1 − α)⌉/(N + 1) last comes nearest to 1 − α."""
    misses = conformal.allowed_misses(held_out // 2, alpha) + 1
    return math.ceil(misses / alpha - 1e-9) - 1


def groups_of(columns: Floats) -> Floats:
    """Return [rows, groups] of 0 and 1: each column's fifths, or its values if it has five or fewer."""
    members = [np.ones(len(columns), bool)]
    for column in columns.T:
        edges = np.unique(column)
        if len(edges) > _BINS:
            edges = np.quantile(column, np.arange(1, _BINS) / _BINS)
        bins = np.searchsorted(edges, column)
        members += [bins == each for each in np.unique(bins) if (bins == each).mean() >= _SMALLEST_GROUP]
    return np.column_stack(members).astype(float)


def worst_group_coverage(covered: Mask, groups: Floats) -> float:
    """Find the worst group in one half of the rows, and return its coverage in the other; then swap.

    The least of many noisy coverages lies below nominal even for perfect intervals. This estimate does not.
    """
    halves = [(covered[start::2] @ groups[start::2], groups[start::2].sum(0)) for start in (0, 1)]
    seen = (halves[0][1] > 0) & (halves[1][1] > 0)
    first, second = (hits[seen] / sizes[seen] for hits, sizes in halves)
    return float(second[first.argmin()] + first[second.argmin()]) / 2


def measured(
    raw: Floats, y: Floats, groups: Floats, orders: _Orders, alpha: float, centre: Floats | None = None
) -> dict[str, float]:
    """Average over `orders`, permutations of the rows whose first part calibrates."""
    count, outside, rows = calibration_rows(len(y), alpha), conformal.scores(raw, y, centre), []
    for order in orders:
        test = order[count:]
        margin = conformal.margin(outside[order[:count]], alpha)
        intervals = conformal.widened(raw[test], margin, None if centre is None else centre[test])
        covered = conformal.scores(intervals, y[test]) <= 0
        score = conformal.interval_scores(intervals, y[test], alpha).mean()
        worst = worst_group_coverage(covered, groups[test])
        rows.append((covered.mean(), np.diff(intervals).mean(), worst, score))
    return dict(zip(MEASURES, np.mean(rows, axis=0).tolist(), strict=True))
