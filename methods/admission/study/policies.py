"""The paper's policy and its baselines. None of them looks at a queue."""

import operator
from typing import Any

import numpy as np

from hwbed.methods.admission.gate import Gate
from hwbed.methods.admission.oracle import Oracle
from hwbed.methods.admission.saddle import Column, Plan
from hwbed.methods.admission.state import HISTORY
from hwbed.methods.admission.study.episode import Gateway, Market

LEARNER, GREEDY, RANDOM, ORACLE, FIXED = "SP-UCB–OLP", "greedy", "random", "oracle", "only "


class Purse:
    """A baseline's budgets."""

    def __init__(self, market: Market) -> None:
        self.remaining: list[float] = market.total_budget.tolist()

    def take(self, used: list[float]) -> bool:
        """Charge this, if it fits."""
        fits = all(map(operator.le, used, self.remaining))
        if fits:
            self.remaining = list(map(operator.sub, self.remaining, used))
        return fits


class Planned:
    """Follows a plan that it is given, and so has nothing to learn."""

    def __init__(self, market: Market, plan: Plan, rng: np.random.Generator) -> None:
        self._market, self._plan, self._rng, self._purse = market, plan, rng, Purse(market)
        self.prices = plan.prices

    def choose(self, period: int) -> int:
        return self._plan.draw(self._rng).configuration

    def admit(self, period: int, configuration: int) -> bool:
        reward = self._market.rewards.item(configuration, period)
        used = self._market.consumption[configuration, period].tolist()
        return self._plan.is_worth(configuration, reward, used, self._rng) and self._purse.take(used)

    def skip(self) -> None:
        """A plan has no clock."""


class Offering:
    """Offers each request to a gate, and tells it nothing more."""

    def __init__(self, market: Market, gate: Gate) -> None:
        self._market, self._gate, self.skip = market, gate, gate.skip
        self._index = {name: index for index, name in enumerate(market.population)}

    @property
    def prices(self) -> tuple[float, ...]:
        return self._gate.prices

    def choose(self, period: int) -> int:
        return self._index[self._gate.choose()]

    def admit(self, period: int, configuration: int) -> bool:
        used = self._market.consumption[configuration, period].tolist()
        return self._gate.offer(self._market.rewards.item(configuration, period), used)


def gate_for(market: Market, **options: Any) -> Gate:
    seen = market.population.values()
    most_used = np.max([each.consumption.max(axis=0) for each in seen], axis=0)
    return Gate(
        list(market.population),
        market.total_budget.tolist(),
        market.horizon,
        most_reward=max(each.rewards.max() for each in seen),
        most_consumption=np.where(most_used > 0, most_used, 1).tolist(),
        **options,
    )


def policy_names(configurations: list[str]) -> list[str]:
    return [LEARNER, GREEDY, ORACLE, RANDOM, *(FIXED + name for name in configurations)]


def make_policy(
    name: str, market: Market, oracle: Oracle, rng: np.random.Generator, alpha: float, dwell: int = 1
) -> Gateway:
    """The paper's policy keeps every request. A fixed configuration is given its own oracle's prices."""
    names = list(market.population)
    if name in (LEARNER, GREEDY):
        options = {"alpha": alpha if name == LEARNER else 0.0, "history": max(market.horizon, HISTORY)}
        return Offering(market, gate_for(market, dwell=dwell, seed=rng, **options))
    if name == RANDOM:
        free = (0.0,) * len(market.budget)
        plan = Plan(free, tuple(Column(index, free, 1 / len(names)) for index in range(len(names))))
    elif name == ORACLE:
        plan = oracle.plan
    else:
        only = name.removeprefix(FIXED)
        plan = oracle.alone(only).plan
        columns = tuple(column._replace(configuration=names.index(only)) for column in plan.columns)
        plan = plan._replace(columns=columns)
    return Planned(market, plan, rng)
