"""One policy against one stream of requests."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.study import unwatched
from hwbed.methods.admission.oracle import Oracle, solved
from hwbed.methods.admission.saddle import Plan, Reals, Samples
from hwbed.sim.live import LiveServer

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

    def first(self, periods: int) -> "Market":
        return replace(self, rewards=self.rewards[:, :periods], consumption=self.consumption[:, :periods])

    def oracle(self) -> Oracle:
        """Many cells meet the same population, so a process solves each once."""
        budget, digest = np.array([*self.budget.values()]), hashlib.sha256()
        samples = {name: Samples(r, np.asfortranarray(a)) for name, (r, a) in self.population.items()}
        for array in (budget, *itertools.chain(*samples.values())):
            digest.update(b"%d %b" % (array.size, array.tobytes("F")))
        oracle = solved(samples, budget, _PLANS.get(digest.digest()))
        _PLANS[digest.digest()] = oracle.plan
        return oracle


class Gateway(Protocol):
    """A policy at work in a market. Configurations go by their index."""

    @property
    def prices(self) -> tuple[float, ...]: ...

    def choose(self, period: int) -> int: ...

    def admit(self, period: int, configuration: int) -> bool: ...

    def skip(self) -> None: ...


@dataclass(frozen=True)
class Episode:
    market: Market
    chosen: NDArray[np.int64]
    """Each period's configuration, or LOST."""
    accepted: NDArray[np.bool]
    paid: NDArray[np.bool]
    """Accepted, and served within the latency targets."""
    path: pd.DataFrame
    """Over time: the prices, and the mixture in the later half of the periods so far."""

    @property
    def rewards(self) -> Reals:
        """What each period earned."""
        return np.asarray(self.market.rewards[self.chosen, np.arange(len(self.chosen))] * self.paid)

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
    gateway: Gateway,
    market: Market,
    *,
    servers: Sequence[LiveServer] = (),
    ready_at: NDArray[np.int64] | None = None,
    progress: Callable[[float], None] = unwatched,
) -> Episode:
    """Each admitted request goes to its configuration's server, if there are `servers`.

    `ready_at` gives, for a switch that starts in each period, the first period that is served again.
    """
    horizon, names = market.horizon, list(market.population)
    chosen, accepted = np.full(horizon, LOST), np.zeros(horizon, np.bool)
    watched = set(np.geomspace(1, horizon, _SNAPSHOTS).round().astype(int).tolist())
    watched.update(np.linspace(1, horizon, _SNAPSHOTS, dtype=int).tolist())
    rows, running, ready = [], LOST, 0
    for period in range(horizon):
        index = gateway.choose(period)
        if ready_at is not None and running not in (LOST, index):
            ready = int(ready_at[period])
        running = index
        if period < ready:
            gateway.skip()
        else:
            chosen[period] = index
            if gateway.admit(period, index):
                accepted[period] = True
                if servers:
                    servers[index].send(period)
        if period + 1 in watched:
            recent = chosen[period // 2 : period + 1]
            shares = np.bincount(recent + 1, minlength=len(names) + 1)[1:] / len(recent)
            rows += [(period + 1, "mixture", *each) for each in zip(names, shares, strict=True)]
            rows += [(period + 1, "price", *each) for each in zip(market.budget, gateway.prices, strict=True)]
            progress((period + 1) / horizon)
    path = pd.DataFrame(rows, columns=["period", "what", "of", "value"])
    return Episode(market, chosen, accepted, accepted, path)
