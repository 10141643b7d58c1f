"""Seeded lengths for a result that gives only their statistics."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import Context

_UNKNOWN_SPREAD = 0.5


@dataclass(frozen=True)
class Spread:
    """What a result says of its input or output lengths."""

    mean: float
    percentiles: Mapping[float, float | None] = field(default_factory=dict)
    """0 is the shortest and 100 the longest. One that the file lacks is None."""

    @property
    def has_range(self) -> bool:
        return self.percentiles.get(0) is not None and self.percentiles.get(100) is not None


def redrawn(
    inputs: Spread, outputs: Spread, count: int, label: str, remedy: str, notes: list[str]
) -> tuple[Floats, Floats]:
    """Return input and output lengths, independent of each other, with the totals of the real ones."""
    if inputs.has_range and outputs.has_range:
        if any(each.percentiles[0] != each.percentiles[100] for each in (inputs, outputs)):
            notes.append(f"{label} has only statistics of its lengths, so they are drawn to match. {remedy}")
        return matching(inputs, count, "total_input_tokens"), matching(outputs, count, "total_output_tokens")
    # Whole means come from fixed lengths, the default of most tools' random data sets.
    width = _UNKNOWN_SPREAD if round(outputs.mean * count) % count else 0.0
    if width:
        notes.append(f"{label} has only totals, so lengths are drawn within 50% of their means. {remedy}")
    return (
        _around(inputs.mean, count, width, "total_input_tokens"),
        _around(outputs.mean, count, width, "total_output_tokens"),
    )


def matching(spread: Spread, count: int, purpose: str) -> Floats:
    lengths = np.maximum(ascending(spread, count), 1)
    return Context().rng(purpose).permutation(lengths)


def ascending(spread: Spread, count: int) -> Floats:
    """Return lengths that pass through the percentiles, and bend between them so as to have the mean."""
    known = sorted((percent, length) for percent, length in spread.percentiles.items() if length is not None)
    percents, knots = np.array(known, dtype=float).T
    if (np.diff(knots) < -1e-6).any() or not knots[0] - 1 <= spread.mean <= knots[-1] + 1:
        raise InputError("the mean, least, most and percentiles of the lengths contradict each other.")
    ranks = np.linspace(0, 100, count)
    below = np.minimum(np.searchsorted(percents, ranks, side="right"), len(percents) - 1) - 1
    along = (ranks - percents[below]) / np.diff(percents)[below]
    floors, rises = knots[below], np.diff(knots)[below]
    least, most = -8.0, 8.0  # the logarithm of the bend's exponent
    for _ in range(30):
        middle = (least + most) / 2
        lengths = floors + rises * along ** np.exp(middle)
        least, most = (middle, most) if lengths.mean() > spread.mean else (least, middle)
    return _summing_to(round(spread.mean * count), lengths)


def _around(mean: float, count: int, width: float, purpose: str) -> Floats:
    shares = Context().rng(purpose).uniform(1 - width, 1 + width, count)
    return np.maximum(_summing_to(round(mean * count), shares), 1)


def _summing_to(total: int, shares: Floats) -> Floats:
    ends = np.rint(np.cumsum(shares) * total / (shares.sum() or 1))
    return np.asarray(np.diff(ends, prepend=0))
