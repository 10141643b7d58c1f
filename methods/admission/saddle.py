"""The saddle point of p·b + Σ w·(g(p) + bonus), where g(p) = E[(r − p·a)₊] is a configuration's surplus.

It is found by column generation. A column is one configuration under one price threshold, and a
small linear programme mixes columns within the budget. Its duals are the next prices to try.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Reals = NDArray[np.float64]
_MOST_ROUNDS = 2000
_TIGHT: Any = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class Samples(NamedTuple):
    """A configuration's requests, each as likely as any other."""

    rewards: Reals
    consumption: Reals
    """[requests, resources]."""

    def surplus(self, prices: Reals) -> float:
        return float(np.maximum(self.rewards - self.consumption @ prices, 0).mean())

    def admitted(self, threshold: Sequence[float] | Reals | None) -> tuple[float, Reals]:
        """Return the mean reward and consumption, counting only requests that pay more than they cost."""
        if threshold is None:
            return 0.0, np.zeros(self.consumption.shape[1])
        shares = (self.rewards > self.consumption @ threshold) / len(self.rewards)
        return float(shares @ self.rewards), shares @ self.consumption


class Column(NamedTuple):
    configuration: int
    threshold: tuple[float, ...] | None
    """None admits nothing."""
    weight: float


class Plan(NamedTuple):
    """The columns in use agree with the prices on every request but those that tie, and so settle ties."""

    prices: tuple[float, ...]
    columns: tuple[Column, ...]

    def mixture(self, configurations: int) -> Reals:
        indices, _, weights = zip(*self.columns, strict=True)
        return np.bincount(indices, weights, configurations).astype(float)


def _mix(gains: Reals, loads: Reals) -> tuple[Reals, float, Reals]:
    """Return the best weights of columns, their value, and the value of a whole budget of each resource.

    HiGHS wants numbers near 1. So a column that would overrun a budget is shrunk until it does not, and
    gains count in units of the best that is then left.
    """
    from scipy.optimize import linprog

    shrink = 1 / np.maximum(loads.max(axis=1), 1)
    unit = (gains * shrink).max() or 1.0
    within = loads.T * shrink, np.ones(loads.shape[1])
    found = linprog(-gains * shrink / unit, *within, [shrink], [1], method="highs-ds", options=_TIGHT)
    assert found.x is not None and found.fun is not None, found.message  # Admitting nothing is feasible.
    weights = np.where(found.x > 1e-12, found.x * shrink, 0)
    return weights, -found.fun * unit, np.maximum(-found.ineqlin.marginals, 0) * unit


def solve(
    samples: Sequence[Samples],
    budget: Reals,
    *,
    bonus: Reals | None = None,
    tolerance: float = 1e-9,
    near: Plan | None = None,
) -> Plan:
    """Stop when the bounds on the value differ by `tolerance` of it. `budget` is for one period."""
    bonus = np.zeros(len(samples)) if bonus is None else bonus - bonus.min()
    tried: list[tuple[int, tuple[float, ...] | None]] = []
    gains: list[float] = []
    loads: list[Reals] = []

    def add(index: int, threshold: tuple[float, ...] | None) -> float:
        """Return the column's surplus at its own threshold."""
        reward, used = samples[index].admitted(threshold)
        tried.append((index, threshold))
        gains.append(reward + bonus[index])
        loads.append(used / budget)
        return float(reward + bonus[index] - (used @ threshold if threshold else 0))

    for index in range(len(samples)):
        add(index, None)
    for index, threshold, _ in near.columns if near else ():
        add(index, threshold)
    prices = near.prices if near else (0.0,) * len(budget)
    upper, lower, best, seen = np.inf, -np.inf, prices, set[tuple[float, ...]]()
    while prices not in seen and len(seen) < _MOST_ROUNDS:
        seen.add(prices)
        count = len(tried)
        bound = float(budget @ prices) + max(add(index, prices) for index in range(len(samples)))
        if bound < upper:
            upper, best = bound, prices
        if upper - lower <= tolerance * upper:
            del tried[count:]
            break
        weights, lower, duals = _mix(np.array(gains), np.array(loads))
        prices = tuple((duals / budget).tolist())
    mixed = zip(tried, weights.tolist(), strict=True)
    return Plan(best, tuple(Column(*column, weight) for column, weight in mixed if weight))
