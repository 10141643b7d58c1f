"""Follows a plan within a budget. The baselines are this alone, and the gate also learns its plan."""

import bisect
import itertools
import math
import operator
from collections.abc import Mapping, Sequence

import numpy as np

from hwbed.core.errors import InputError
from hwbed.methods.admission.saddle import Column, Plan

_TIE = 1e-3
"""A reward this near its cost, as a share, is a tie. Prices from a solver are no more exact."""


def _cost(prices: Sequence[float], consumption: Sequence[float]) -> float:
    return float(sum(map(operator.mul, prices, consumption)))


class Policy:
    def __init__(
        self,
        configurations: Sequence[str],
        budget: Sequence[float],
        horizon: int,
        plan: Plan,
        rng: np.random.Generator,
        dwell: int = 1,
    ) -> None:
        self._names, self._horizon, self._rng, self._dwell = tuple(configurations), horizon, rng, dwell
        self._remaining, self._period = tuple(map(float, budget)), 0
        self._offers = [0] * len(self._names)
        self._column: Column | None = None
        self._held, self._hold_for = 0, 0
        self._reserved = [0.0] * len(self._remaining)
        self._follow(plan)

    @property
    def period(self) -> int:
        """How many periods have passed."""
        return self._period

    @property
    def remaining(self) -> tuple[float, ...]:
        """What is left of each resource's budget."""
        return self._remaining

    @property
    def prices(self) -> tuple[float, ...]:
        """The current price of a unit of each resource."""
        return self._plan.prices

    @property
    def mixture(self) -> dict[str, float]:
        """The current chance of choosing each configuration."""
        return dict(zip(self._names, self._plan.mixture(len(self._names)).tolist(), strict=True))

    def choose(self) -> str:
        """Return the configuration for the next request. It stays the same until `offer`."""
        if self._column is None:
            self._require_time()
            self._column = self._next_column()
        return self._names[self._column.configuration]

    def offer(
        self, reward: float, consumption: Sequence[float], *, at_most: Sequence[float] | None = None
    ) -> bool:
        """Observe a request under the chosen configuration, and return whether to accept it.

        If its consumption is only an estimate, `at_most` is what it could reach. That much must fit and
        is charged, and `refund` returns what proves unused.
        """
        if (column := self._column) is None:
            raise InputError("call choose() before each offer().")
        self._require_time()
        used = self._amounts(consumption, "consumption")
        charged = used if at_most is None else self._amounts(at_most, "at_most")
        if at_most is not None and any(map(operator.gt, used, charged)):
            raise InputError(f"{charged} is less than the consumption, {used}.", where="at_most")
        if not isinstance(reward, int | float | np.number) or not math.isfinite(reward):
            raise InputError(f"must be a finite number; got {reward!r}.", where="reward")
        margin = reward - _cost(self._plan.prices, used)
        if abs(margin) <= _TIE * reward:
            margin = -1 if column.threshold is None else reward - _cost(column.threshold, used)
        accepted = margin > 0 and self._is_open() and all(map(operator.le, charged, self._remaining))
        if accepted:
            self._remaining = tuple(map(operator.sub, self._remaining, charged))
            if at_most is not None:
                self._reserved = list(map(operator.add, self._reserved, charged))
        self._observe(column.configuration, float(reward), used)
        self._offers[column.configuration] += 1
        self._period, self._column = self._period + 1, None
        return bool(accepted)

    def refund(self, unused: Sequence[float]) -> None:
        """Return part of what `at_most` charged, once a request has ended."""
        amounts = self._amounts(unused, "unused")
        if any(amount > held * (1 + 1e-9) for amount, held in zip(amounts, self._reserved, strict=True)):
            raise InputError("this is more than `at_most` has charged.", where="unused")
        self._reserved = [max(held - amount, 0) for held, amount in zip(self._reserved, amounts, strict=True)]
        self._remaining = tuple(map(operator.add, self._remaining, amounts))

    def skip(self) -> None:
        """Let a period pass unseen, as when a request arrives during a switch."""
        self._require_time()
        self._period += 1

    def _require_time(self) -> None:
        if self._period >= self._horizon:
            raise InputError(
                f"the horizon of {self._horizon:,} periods is over. Start a new gate, with a new budget."
            )

    def _amounts(self, values: Sequence[float], name: str) -> list[float]:
        try:
            amounts = [] if isinstance(values, str | Mapping) else list(map(float, values))
        except (TypeError, ValueError):
            amounts = []
        if len(amounts) != len(self._remaining) or not (min(amounts) >= 0 and math.isfinite(sum(amounts))):
            rule = f"expected a list of {len(self._remaining)}, each finite and not negative"
            raise InputError(f"{rule}; got {values!r}.", where=name)
        return amounts

    def _follow(self, plan: Plan) -> None:
        self._plan = plan
        self._bounds = list(itertools.accumulate(column.weight for column in plan.columns))

    def _next_column(self) -> Column:
        columns, bounds = self._plan.columns, self._bounds
        if self._dwell > 1:
            # Random draws are too few to even out, so the configuration most behind its share goes next.
            if not self._hold_for:
                shares = self._plan.mixture(len(self._names))
                behind = shares * (sum(self._offers) + self._dwell) - self._offers
                self._held, self._hold_for = int(np.where(shares > 0, behind, -np.inf).argmax()), self._dwell
            self._hold_for -= 1
            own = tuple(column for column in columns if column.configuration == self._held)
            columns = own or (Column(self._held, self._plan.prices, 1),)
            bounds = list(itertools.accumulate(column.weight for column in columns))
        return columns[bisect.bisect(bounds, self._rng.random() * bounds[-1], hi=len(bounds) - 1)]

    def _is_open(self) -> bool:
        return True

    def _observe(self, configuration: int, reward: float, consumption: list[float]) -> None:
        """A fixed plan learns nothing."""
