"""The policies that see their servers: the gate with feedback, a capped fixed plan, and operators' rules."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from hwbed.methods.admission.gate import Gate
from hwbed.methods.admission.saddle import Plan, Problem, Samples, solve
from hwbed.methods.admission.study.episode import Gateway, Market, play
from hwbed.methods.admission.study.fleet import Estimates, Fleet
from hwbed.methods.admission.study.policies import Offering, Planned, Purse, gate_for
from hwbed.sim.live import LiveServer

GATE, CAP, BUCKET, SHEDDING = "gate", "concurrency cap", "token bucket", "queue shedding"
RULES = (CAP, BUCKET, SHEDDING)
LOGGED = 2048
"""With a switching delay, the gate first observes this many past requests under each configuration."""
_TUNING_REQUESTS = 4000
_ROOM = 1.5
"""Prices favour long outputs, so that more requests are in flight than at the same load in a load test."""
_REPORTS_S = 0.1
"""How often the gate hears which requests have finished."""
_BURST_S = 1.0
_IDLE_BUDGET = 0.1


class Listening(Offering):
    """Takes a ticket for each admitted request, and settles it when its server has answered."""

    def __init__(
        self, fleet: Fleet, servers: Sequence[LiveServer], gate: Gate, told: Estimates | None
    ) -> None:
        super().__init__(fleet.market, gate)
        self._fleet, self._servers, self._told = fleet, servers, told
        self._tickets, self._heard_s = dict[int, int](), -math.inf

    def choose(self, period: int) -> int:
        if (now_s := self._fleet.arrival_s.item(period)) >= self._heard_s + _REPORTS_S:
            self._heard_s = now_s
            self._settle(period)
        return super().choose(period)

    def _settle(self, period: int) -> None:
        market, outputs = self._market, self._fleet.traffic.output_tokens
        for index, server in enumerate(self._servers):
            for request, ttft_s, e2el_s in server.answers(period):
                on_time = self._fleet.settings.targets.met(ttft_s, e2el_s, outputs.item(request))
                self._gate.settle(
                    self._tickets.pop(request),
                    reward=market.rewards.item(index, request) if on_time else 0.0,
                    consumption=market.consumption[index, request].tolist(),
                    on_time=on_time,
                )

    def admit(self, period: int, configuration: int) -> bool:
        told, at = self._told or self._market, (configuration, period)
        most = self._told.at_most[at].tolist() if self._told else None
        if ticket := self._gate.admit(told.rewards.item(at), told.consumption[at].tolist(), at_most=most):
            self._tickets[period] = ticket
        return ticket is not None


def listening_gate(
    fleet: Fleet,
    servers: Sequence[LiveServer],
    rng: np.random.Generator,
    alpha: float,
    delay_s: float,
    *,
    blind: bool,
) -> Listening:
    """The gate as a gateway would set it up: paced, with each server's load test, and told of any delay."""
    market, told = fleet.market, fleet.estimates() if blind else None
    names, limits = list(market.population), fleet.capacity().tolist()
    caps = [round(_ROOM * test.concurrency) for test in fleet.load_tests]
    gate = gate_for(
        market,
        alpha=alpha,
        seed=rng,
        paced=True,
        switch_periods=delay_s / fleet.period_s,
        most_in_flight=dict(zip(names, caps, strict=True)),
        capacity={
            name: [limit if math.isfinite(limit) else None for limit in own]
            for name, own in zip(names, limits, strict=True)
        },
    )
    if delay_s:
        known = told or market
        for row in rng.integers(market.horizon, size=LOGGED).tolist():
            for index, name in enumerate(names):
                gate.observe(
                    known.rewards.item(index, row), known.consumption[index, row], configuration=name
                )
        gate.solve()
    return Listening(fleet, servers, gate, told)


class Capped(Planned):
    """Follows a plan for one configuration, under a cap on its server's requests in flight."""

    def __init__(
        self, market: Market, plan: Plan, rng: np.random.Generator, server: LiveServer, cap: float
    ) -> None:
        super().__init__(market, plan, rng)
        self._server, self._cap = server, cap

    def admit(self, period: int, configuration: int) -> bool:
        if self._server.in_flight >= self._cap:
            self._server.answers(period)
        return self._server.in_flight < self._cap and super().admit(period, configuration)


class Rule:
    """First come, first served, while a server has room and its budgets last.

    A request goes to the server with room whose budgets are least spent. `limits` has, for each
    configuration in use, its requests in flight, its tokens a second, or its waiting requests.
    """

    def __init__(
        self,
        name: str,
        fleet: Fleet,
        market: Market,
        servers: Sequence[LiveServer],
        limits: Mapping[int, float],
    ) -> None:
        self._name, self._fleet, self._market, self._servers, self._limits = (
            name,
            fleet,
            market,
            servers,
            limits,
        )
        self._purse, self._total = Purse(market), market.total_budget.tolist()
        self._resources: dict[int, list[int]] = {
            index: np.flatnonzero(fleet.mean_use(index)).tolist() for index in limits
        }
        self._sizes = fleet.traffic.input_tokens + fleet.traffic.output_tokens
        self._tokens = {index: _BURST_S * rate for index, rate in limits.items()}
        self._now_s, self._has_room = fleet.arrival_s.item(0), False
        self.prices = (0.0,) * len(market.budget)

    def _is_open(self, index: int, period: int, elapsed_s: float) -> bool:
        server, limit = self._servers[index], self._limits[index]
        if self._name == BUCKET:  # It may go into debt, so that a long prompt is not starved.
            self._tokens[index] = min(self._tokens[index] + limit * elapsed_s, _BURST_S * limit)
            return self._tokens[index] > 0
        server.answers(period)
        return (server.in_flight if self._name == CAP else server.waiting) < limit

    def _unspent(self, index: int) -> float:
        return float(min(self._purse.remaining[each] / self._total[each] for each in self._resources[index]))

    def choose(self, period: int) -> int:
        last_s, self._now_s = self._now_s, self._fleet.arrival_s.item(period)
        able = [index for index in self._limits if self._is_open(index, period, self._now_s - last_s)]
        able = [index for index in able if self._fleet.fits[index][period]]
        self._has_room = bool(able)
        return max(able or self._limits, key=self._unspent)

    def admit(self, period: int, configuration: int) -> bool:
        if not (
            self._has_room and self._purse.take(self._market.consumption[configuration, period].tolist())
        ):
            return False
        self._tokens[configuration] -= self._sizes.item(period)
        return True

    def skip(self) -> None:
        """No rule runs with a switching delay."""


def _in_use(fleet: Fleet) -> list[int]:
    """Take the configuration that earns the most on time within the budgets left, until those are used."""
    market, whole = fleet.market, np.array([*fleet.market.budget.values()]) / fleet.period_s
    left, unused, taken = whole, list(range(len(fleet.fits))), list[int]()

    def rate(index: int) -> float:
        use = fleet.mean_use(index)
        if (left[use > 0] < _IDLE_BUDGET * whole[use > 0]).any():
            return 0.0
        return float(min(fleet.load_tests[index].requests_per_s, *(left[use > 0] / use[use > 0])))

    def revenue(index: int) -> float:
        return float(
            rate(index) * fleet.load_tests[index].on_time * market.rewards[index, fleet.fits[index]].mean()
        )

    while unused and (revenue(best := max(unused, key=revenue)) or not taken):
        left = left - rate(best) * fleet.mean_use(best)
        unused.remove(best)
        taken.append(best)
    return taken


def _candidates(name: str, fleet: Fleet, index: int) -> list[float]:
    test, traffic = fleet.load_tests[index], fleet.traffic[fleet.fits[index]]
    if name == CAP:
        return [max(round(share * test.concurrency), 1) for share in (0.5, 0.7, 0.85, 1, 1.2)]
    if name == BUCKET:
        tokens_per_s = test.requests_per_s * float((traffic.input_tokens + traffic.output_tokens).mean())
        return [share * tokens_per_s for share in (0.6, 0.7, 0.8, 0.9, 1)]
    return [1, 2, 4, 8, 16, 64]


def _tuned(
    fleet: Fleet, limits: Sequence[float], make: Callable[[Market, list[LiveServer], float], Gateway]
) -> float:
    """Return the limit that earns the most on the traffic's first requests. Of equals, the first."""
    pilot = fleet.market.first(_TUNING_REQUESTS)

    def earned(limit: float) -> float:
        servers = fleet.servers()
        episode = play(make(pilot, servers, limit), pilot, servers=servers)
        return float(fleet.finish(episode, servers)[0].rewards.sum())

    return max(limits, key=earned)


def tuned_rule(name: str, fleet: Fleet, servers: Sequence[LiveServer]) -> Rule:
    """Each server's limit is tuned with that server alone."""

    def limit_of(index: int) -> float:
        limits = _candidates(name, fleet, index)
        return _tuned(fleet, limits, lambda pilot, own, limit: Rule(name, fleet, pilot, own, {index: limit}))

    return Rule(name, fleet, fleet.market, servers, {index: limit_of(index) for index in _in_use(fleet)})


def tuned_fixed(index: int, fleet: Fleet, servers: Sequence[LiveServer], rng: np.random.Generator) -> Capped:
    """One configuration, at the best prices for its budgets and its capacity, with the better of two caps."""
    market = fleet.market
    samples = [Samples(rewards, np.asfortranarray(used)) for rewards, used in market.population.values()]
    problem = Problem(samples, np.array([*market.budget.values()]), capacity=fleet.capacity())
    plan, caps = (
        solve(problem, 1e-6, [index]).plan,
        [share * fleet.load_tests[index].concurrency for share in (_ROOM, 1)],
    )
    cap = _tuned(fleet, caps, lambda pilot, own, limit: Capped(pilot, plan, rng, own[index], limit))
    return Capped(market, plan, rng, servers[index], cap)
