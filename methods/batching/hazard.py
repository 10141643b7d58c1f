"""Estimates how likely a request is to end at each output token, from finished requests."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_FEWEST_SURVIVORS = 5


class Hazard(NamedTuple):
    """The fit p0 + eta·t over output tokens `first` to `last`."""

    p0: float
    eta: float
    first: int
    last: int


def fit_hazard(lengths: NDArray[np.int64]) -> Hazard:
    """Fit a line to #{O = t} / #{O ≥ t}, weighted by #{O ≥ t}, from the 5th to the 95th percentile.

    Where that leaves fewer than two points, as with constant lengths, the hazard is flat at 1 / mean.
    """
    count, longest, total = len(lengths), 0, 0
    for length in lengths:
        longest = max(longest, length)
        total += length
    ending = np.zeros(longest + 1, np.int64)
    for length in lengths:
        ending[length] += 1

    survivors, first, last = count, 0, 0
    weight = weight_t = weight_tt = ends = ends_t = 0.0
    for t in range(1, longest + 1):
        if count - survivors > 0.95 * count or survivors < _FEWEST_SURVIVORS:
            break
        if count - survivors + ending[t] > 0.05 * count:
            first, last = first if first else t, t
            offset = float(t - first)  # keeps the sums small
            weight += survivors
            weight_t += survivors * offset
            weight_tt += survivors * offset * offset
            ends += ending[t]
            ends_t += ending[t] * offset
        survivors -= ending[t]
    if first == last:
        return Hazard(count / total, 0.0, first, last)
    eta = (weight * ends_t - weight_t * ends) / (weight * weight_tt - weight_t * weight_t)
    return Hazard((ends - eta * weight_t) / weight - eta * first, eta, first, last)


def rising_hazard(lengths: NDArray[np.int64]) -> Hazard:
    """Return the fit as the threshold needs it: never falling, and starting at 1 / mean or more."""
    fit, total = fit_hazard(lengths), 0
    for length in lengths:
        total += length
    return Hazard(max(fit.p0, len(lengths) / total), max(fit.eta, 0.0), fit.first, fit.last)
