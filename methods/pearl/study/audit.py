"""Measures the privacy lost between two neighbouring corpora, exactly, along one sampled transcript.

One run is recorded. The neighbour's run is then handed the same outputs, so both reach every release
by the same history, and the two distributions there can be compared in closed form. It can expose a
leak, and cannot prove that there is none.
"""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.methods.pearl.noise import Noise

MOST_SHARE = 1 + 1e-9
"""A release can reach its bound exactly, and rounding can then pass it."""


@dataclass(frozen=True)
class Audit:
    worst_share: float
    """The most that any release lost, as a share of the ρ that it was charged. Above 1 is a leak."""
    rho: float
    """What all the releases lost."""
    releases: int


@dataclass(frozen=True)
class _Release:
    centre: Floats
    """A token's logits, or the means of a measurement."""
    sigma: float | None
    rho: float
    output: Any

    def parameters(self) -> tuple[float | None, float, int]:
        return self.sigma, self.rho, len(self.centre)

    def loss(self, other: "_Release") -> float:
        if not np.isfinite([self.centre, other.centre]).all():
            return math.inf
        moved = self.centre - other.centre
        return float(np.ptp(moved) ** 2 / 8 if self.sigma is None else moved @ moved / (2 * self.sigma**2))


class _DivergedError(Exception):
    """The same outputs so far led to different releases, so something else was read."""


class _Tape(Noise):
    def __init__(self, cap: float, seed: int, script: Iterator[_Release] | None = None) -> None:
        super().__init__(cap, random.Random(seed))
        self._script = script
        self.releases: list[_Release] = []

    def _sample(self, logits: Floats, rho: float) -> int:
        return int(self._noted(_Release(logits, None, rho, super()._sample(logits, rho))))

    def _perturb(self, values: Floats, sigma: float, rho: float) -> Floats:
        return np.array(self._noted(_Release(values, sigma, rho, super()._perturb(values, sigma, rho))))

    def _noted(self, release: _Release) -> Any:
        self.releases.append(release)
        if self._script is None:
            return release.output
        twin = next(self._script, None)
        if not twin or twin.parameters() != release.parameters():
            raise _DivergedError
        return twin.output


def audit(
    first: Callable[[Noise], object], second: Callable[[Noise], object], cap: float, seed: int
) -> Audit:
    """Compare one procedure on two corpora. What they return must be equal, given equal releases."""
    recorded = _Tape(cap, seed)
    expected = first(recorded)
    replayed = _Tape(cap, seed, iter(recorded.releases))
    count = len(recorded.releases)
    try:
        if second(replayed) != expected or len(replayed.releases) != count:
            raise _DivergedError
    except _DivergedError:
        return Audit(math.inf, math.inf, count)
    losses = [one.loss(other) for one, other in zip(recorded.releases, replayed.releases, strict=True)]
    shares = [loss / release.rho for loss, release in zip(losses, recorded.releases, strict=True)]
    return Audit(max(shares), sum(losses), count)
