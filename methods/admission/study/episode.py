"""One policy against one stream of requests."""

import hashlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.study import unwatched
from hwbed.methods.admission.gate import Gate
from hwbed.methods.admission.oracle import Oracle, solved
from hwbed.methods.admission.policy import Policy
from hwbed.methods.admission.saddle import Column, Plan, Reals, Samples

LEARNER, GREEDY, RANDOM, ORACLE, FIXED = "SP-UCB–OLP", "greedy", "random", "oracle", "only "
LOST = -1
_SNAPSHOTS = 100
_PLANS: dict[bytes, Plan] = {}


@dataclass(frozen=True)
class Market:
    """An environment's requests, as each configuration would see them. Every policy meets the same ones."""

    population: dict[str, Samples]
    """By configuration: what the oracle knows."""
    budget: dict[str, float]
    """By resource, for one period."""
    rewards: Reals
    """[configurations, periods]."""
    consumption: Reals
    """[configurations, periods, resources]."""

    @property
    def horizon(self) -> int:
        return int(self.rewards.shape[1])

    @property
    def total_budget(self) -> Reals:
        return np.multiply([*self.budget.values()], float(self.horizon))

    def oracle(self) -> Oracle:
        """Many cells meet the same population, so a process solves each once."""
        budget, digest = np.array([*self.budget.values()]), hashlib.sha256()
        samples = {name: Samples(r, np.asfortranarray(a)) for name, (r, a) in self.population.items()}
        for array in (budget, *itertools.chain(*samples.values())):
            digest.update(b"%d %b" % (array.size, array.tobytes("F")))
        oracle = solved(samples, budget, _PLANS.get(digest.digest()))
        _PLANS[digest.digest()] = oracle.plan
        return oracle


def policy_names(configurations: list[str]) -> list[str]:
    return [LEARNER, GREEDY, ORACLE, RANDOM, *(FIXED + name for name in configurations)]


def make_policy(
    name: str, market: Market, oracle: Oracle, rng: np.random.Generator, alpha: float, dwell: int = 1
) -> Policy:
    """A fixed configuration is given its own oracle's prices, so it has nothing to learn."""
    names, budget = list(market.population), market.total_budget.tolist()
    if name in (LEARNER, GREEDY):
        seen = market.population.values()
        most_reward = max(each.rewards.max() for each in seen)
        most_used = np.max([each.consumption.max(axis=0) for each in seen], axis=0)
        return Gate(
            names,
            budget,
            market.horizon,
            most_reward=most_reward,
            most_consumption=np.where(most_used > 0, most_used, 1).tolist(),
            alpha=alpha if name == LEARNER else 0.0,
            dwell=dwell,
            seed=rng,
        )
    if name == RANDOM:
        free = (0.0,) * len(budget)
        plan = Plan(free, tuple(Column(index, free, 1 / len(names)) for index in range(len(names))))
    elif name == ORACLE:
        plan = oracle.plan
    else:
        only = name.removeprefix(FIXED)
        prices, columns = oracle.alone(only).plan
        plan = Plan(prices, tuple(column._replace(configuration=names.index(only)) for column in columns))
    return Policy(names, budget, market.horizon, plan, rng)


class Estimates(NamedTuple):
    """What a policy is told in place of the truth, shaped as in `Market`."""

    rewards: Reals
    consumption: Reals
    at_most: Reals


@dataclass(frozen=True)
class Episode:
    market: Market
    chosen: NDArray[np.int64]
    """Each period's configuration, or LOST."""
    accepted: NDArray[np.bool]
    path: pd.DataFrame
    """Over time: the prices, and the mixture in the later half of the periods so far."""

    @property
    def rewards(self) -> Reals:
        """What each period earned."""
        return np.asarray(self.market.rewards[self.chosen, np.arange(len(self.chosen))] * self.accepted)

    @property
    def spent(self) -> Reals:
        """[periods, resources]: the share of each budget that is gone, by the market's own figures."""
        used = self.market.consumption[self.chosen, np.arange(len(self.chosen))] * self.accepted[:, None]
        return np.asarray(used.cumsum(axis=0) / self.market.total_budget)

    @property
    def switches(self) -> int:
        return int(np.count_nonzero(np.diff(self.chosen[self.chosen != LOST])))

    def regret(self, oracle: Oracle) -> float:
        """Return T·V − reward, less a term of mean zero: the sampling noise of the requests.

        The result is never negative. It is the budget unspent, the wrong admissions and the wrong
        configurations, at the oracle's prices. The requests must be independent, and none lost.
        """
        market, prices, periods = self.market, np.array(oracle.prices), np.arange(len(self.chosen))
        margins = market.rewards[self.chosen, periods] - market.consumption[self.chosen, periods] @ prices
        surpluses = np.array([each.surplus(prices) for each in market.population.values()])
        unspent = prices @ (market.total_budget * (1 - self.spent[-1]))
        misjudged = np.abs(margins)[(margins > 0) != self.accepted].sum()
        return float(unspent + misjudged + (surpluses.max() - surpluses[self.chosen]).sum())


def play(
    policy: Policy,
    market: Market,
    *,
    estimates: Estimates | None = None,
    ready_at: NDArray[np.int64] | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Episode:
    """`ready_at` gives, for a switch that starts in each period, the first period that is served again."""
    horizon, index_of = market.horizon, {name: index for index, name in enumerate(market.population)}
    chosen, accepted = np.full(horizon, LOST), np.zeros(horizon, np.bool)
    told = estimates or market
    watched = set(np.geomspace(1, horizon, _SNAPSHOTS).round().astype(int))
    watched.update(np.linspace(1, horizon, _SNAPSHOTS, dtype=int))
    rows, running, ready = [], LOST, 0
    for period in range(horizon):
        index = index_of[policy.choose()]
        if ready_at is not None and running not in (LOST, index):
            ready = ready_at[period]
        running, at = index, (index, period)
        if period < ready:
            policy.skip()
        else:
            most = estimates and estimates.at_most[at].tolist()
            chosen[period] = index
            reward, used = told.rewards[at].item(), told.consumption[at].tolist()
            accepted[period] = policy.offer(reward, used, at_most=most)
            if estimates and accepted[period]:
                policy.refund((estimates.at_most[at] - market.consumption[at]).tolist())
        if period + 1 in watched:
            recent = chosen[period // 2 : period + 1]
            shares = np.bincount(recent + 1, minlength=len(index_of) + 1)[1:] / len(recent)
            rows += [(period + 1, "mixture", *each) for each in zip(index_of, shares, strict=True)]
            rows += [(period + 1, "price", *each) for each in zip(market.budget, policy.prices, strict=True)]
            progress((period + 1) / horizon)
    return Episode(market, chosen, accepted, pd.DataFrame(rows, columns=["period", "what", "of", "value"]))
