"""Finds the few fitting rows that would spoil the intervals of all the others, such as mistyped ones.

The bands enclose every residual that they are given, and a regressor follows a wild target. Coverage comes
from the calibration rows alone, so leaving fitting rows out cannot break it. None of this is in the paper.
"""

from collections.abc import Callable

import numpy as np
from sklearn.neighbors import NearestNeighbors

from hwbed.core.arrays import Floats, Mask

Refit = Callable[[Mask], Floats]
"""Gives every row's out-of-fold residual, when the marked rows are never fitted to."""

_FAR_SPANS = 2  # For Gaussian values, 8 standard deviations from the mean
_OF_ALL = 2.5  # Times the 90th percentile of the sizes: for Gaussian residuals, 4 standard deviations
_OF_NEIGHBOURS = 6  # Times the neighbours' median size: also 4 standard deviations
_NEIGHBOURS = 10
_ROUNDS = 5
MOST_FAR = 0.1  # A share of the rows. More are a long tail, and not mistakes.
_CLEAR_GAIN = 0.98


def far_values(values: Floats) -> Mask:
    """Mark the values far beyond the middle 90% of their column. A rare category's column has none."""
    low = np.quantile(values, 0.05, axis=0, method="higher")
    high = np.quantile(values, 0.95, axis=0, method="lower")
    reach = _FAR_SPANS * (high - low)
    return np.asarray((reach > 0) & ((values < low - reach) | (values > high + reach)))


def _wild_residuals(residuals: Floats, x: Floats) -> Mask:
    """A residual must be large beside its neighbours' too, so that a small noisy group keeps its rows."""
    sizes = np.abs(residuals)
    fence = _OF_ALL * np.quantile(sizes, 0.9, method="lower")
    wild: Mask = (sizes > fence) & (fence > 0)
    if wild.any():
        search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS + 1, len(x))).fit(x)
        neighbours = search.kneighbors(x[wild], return_distance=False)[:, 1:]
        wild[wild] = sizes[wild] > _OF_NEIGHBOURS * np.median(sizes[neighbours], axis=1)
    return wild


def _settled(residuals: Floats, x: Floats, refit: Refit, barred: Mask) -> tuple[Mask, Floats]:
    """Judge all rows anew after each refit: a wild row hides smaller ones, and makes sound ones look wild."""
    wild = barred
    for _ in range(_ROUNDS):
        found = barred | _wild_residuals(residuals, x)
        if np.array_equal(found, wild):
            break
        wild, residuals = found, refit(found)
    return wild, residuals


def screen(residuals: Floats, x: Floats, refit: Refit) -> tuple[Mask, Floats]:
    """Return the wild rows, and every row's residual from a regressor that was fitted without them.

    A row with a far input may be sound. Such rows are wild if the rest are predicted better without them.
    """
    far = np.asarray(far_values(x).any(1))
    wild, residuals = _settled(residuals, x, refit, np.zeros(len(x), bool))
    if not (far & ~wild).any() or far.mean() > MOST_FAR:
        return wild, residuals
    more, others = _settled(refit(far), x, refit, far)
    sound = ~(wild | more)
    if np.abs(others[sound]).mean() < _CLEAR_GAIN * np.abs(residuals[sound]).mean():
        return more, others
    return wild, residuals
