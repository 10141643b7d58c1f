"""The saddle point of p·b + Σ w·(g(p) + bonus), where g(p) = E[(r − p·a)₊] is a configuration's surplus.

It is found by column generation. A column is one configuration under one price threshold, and a
small linear programme mixes columns within the budget. Its duals are the next prices to try.
The work comes in short steps, so that a gate can do a few with each request.
"""

import bisect
import itertools
import operator
from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hwbed.methods.admission.simplex import Mixer

T = TypeVar("T")
Reals = NDArray[np.float64]
Steps = Generator[None, None, T]
"""Work that pauses after each pass over a configuration's samples, and after each linear programme."""
_MOST_ROUNDS = 2000
_TIE = 1e-3
"""A reward this near its cost, as a share, is a tie. Prices from a solver are no more exact."""
_ALL_BUT = 1 - 1e-7
"""Keeps a row that is otherwise full from the start off its limit, where the simplex method could cycle."""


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
    own_prices: tuple[tuple[float, ...], ...] = ()
    """Each configuration's, where its capacity or its estimates' errors make them differ from `prices`."""

    def mixture(self, configurations: int) -> Reals:
        indices, _, weights = zip(*self.columns, strict=True)
        return np.bincount(indices, weights, configurations).astype(float)

    def prices_in(self, configuration: int) -> tuple[float, ...]:
        return self.own_prices[configuration] if self.own_prices else self.prices

    def draw(self, rng: np.random.Generator, configuration: int | None = None) -> Column:
        """Draw a column by its weight: from all, or from one configuration's."""
        columns = self.columns
        if configuration is not None:
            own = tuple(column for column in columns if column.configuration == configuration)
            columns = own or (Column(configuration, self.prices_in(configuration), 1),)
        bounds = list(itertools.accumulate([column.weight for column in columns]))
        return columns[bisect.bisect(bounds, rng.random() * bounds[-1], hi=len(bounds) - 1)]

    def is_worth(
        self, configuration: int, reward: float, consumption: Sequence[float], rng: np.random.Generator
    ) -> bool:
        """Return whether a request pays more than it costs. A tie is settled by a column, drawn at random."""
        margin = reward - sum(map(operator.mul, self.prices_in(configuration), consumption))
        if reward <= 0 or abs(margin) > _TIE * reward:
            return bool(margin > 0)
        threshold = self.draw(rng, configuration).threshold
        return threshold is not None and bool(reward > sum(map(operator.mul, threshold, consumption)))


class Problem(NamedTuple):
    samples: Sequence[Samples]
    budget: Reals
    """For one period."""
    bonus: Reals | None = None
    scales: Reals | None = None
    """[configurations, 1 + resources]: the true reward and consumption, as shares of the samples'."""
    capacity: Reals | None = None
    """[configurations, resources]: the most that each can serve in a period, or infinity."""
    in_turn: bool = False
    """One configuration is live at a time, so each has its capacity only in its own periods."""


class Solution(NamedTuple):
    plan: Plan
    value: float
    """For one period, with the bonus."""


def solving(
    problem: Problem, tolerance: float, near: Plan | None = None, among: Sequence[int] = ()
) -> Steps[Solution]:
    """Stop when the bounds on the value differ by `tolerance` of it. `among` limits the configurations."""
    samples, budget = problem.samples, problem.budget
    count, resources, among = len(samples), len(budget), among or range(len(samples))
    bonus = np.zeros(count) if problem.bonus is None else problem.bonus - problem.bonus.min()
    scales = np.ones((count, 1 + resources)) if problem.scales is None else problem.scales
    capacity = np.full((count, resources), np.inf) if problem.capacity is None else problem.capacity
    # The rows are the budgets, and then each limit on a capacity. A load is a share of its row.
    limited = [(owner, each) for owner in among for each in np.isfinite(capacity[owner]).nonzero()[0]]
    loads_of = np.zeros((count, resources + len(limited), resources))  # for each unit consumed
    idle_loads = np.zeros(loads_of.shape[:2])
    loads_of[:, :resources] = np.diag(1 / budget)
    for row, (owner, resource) in enumerate(limited, resources):
        loads_of[owner, row, resource] = 1 / capacity[owner, resource]
        if problem.in_turn:  # Another's period is one in which the owner's capacity goes unused.
            idle_loads[np.arange(count) != owner, row] = _ALL_BUT
    loads_of *= scales[:, None, 1:]
    mixer, tried = Mixer(loads_of.shape[1]), list[tuple[int, tuple[float, ...] | None]]()
    duals = np.zeros(loads_of.shape[1])
    duals[:resources] = near.prices * budget if near else 0

    def add(index: int, threshold: tuple[float, ...] | None) -> float:
        """Return the column's surplus at the present duals."""
        reward, used = samples[index].admitted(threshold)
        gain, loads = reward * scales[index, 0] + bonus[index], loads_of[index] @ used + idle_loads[index]
        tried.append((index, threshold))
        mixer.add(gain, loads)
        return float(gain - duals @ loads)

    def thresholds(at: Reals) -> tuple[tuple[float, ...], ...]:
        return tuple(map(tuple, (at @ loads_of / scales[:, :1]).tolist()))

    for index in among:
        add(index, None)
    for index, threshold, _ in near.columns if near else ():
        if index in among:
            yield
            add(index, threshold)
    upper, lower, best, seen = np.inf, -np.inf, duals, set[bytes]()
    while duals.tobytes() not in seen and len(seen) < _MOST_ROUNDS:
        seen.add(duals.tobytes())
        own, surplus = thresholds(duals), -np.inf
        for index in among:
            yield
            surplus = max(surplus, add(index, own[index]))
        if (bound := float(duals.sum()) + surplus) < upper:
            upper, best = bound, duals
        if upper - lower <= tolerance * upper:
            break
        yield
        lower, duals = mixer.optimise()
    columns = tuple(Column(*tried[place], weight) for place, weight in mixer.weights().items())
    own = thresholds(best) if limited or (scales != 1).any() else ()
    return Solution(Plan(tuple((best[:resources] / budget).tolist()), columns, own), lower)


def finished(steps: Steps[T]) -> tuple[T, int]:
    """Take every step, and return the result with their number."""
    taken = 0
    try:
        while True:
            next(steps)
            taken += 1
    except StopIteration as end:
        return end.value, taken


def solve(problem: Problem, tolerance: float = 1e-9, among: Sequence[int] = ()) -> Solution:
    return finished(solving(problem, tolerance, among=among))[0]
