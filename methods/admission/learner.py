"""The part of a gate that learns: when to solve again, and which configuration comes next.

It samples each configuration and admits nothing. From then on it follows the saddle point of the sample
surpluses plus a bonus for uncertainty. Nothing here is locked: the gate does that.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

from hwbed.methods.admission.history import Ring
from hwbed.methods.admission.planning import Solve, Switching, bonus, confidence, planning
from hwbed.methods.admission.saddle import Problem
from hwbed.methods.admission.state import State, Terms

_GROWTH, _LEAST_GAP = 0.15, 5
"""Solves come this share of the time so far apart, until the history or the pacing needs them sooner."""
_SOLVES_A_WINDOW = 32
_FORGIVING = 0.125
"""The half-life of the estimates' errors, as a share of the gate's age. A bad start is soon put behind it."""
_STEPS = ((256, 24), (100_000, 2), (math.inf, 1))
"""Up to each age, the solver's steps in one call. Early samples are few, and early plans soon go stale."""
_FIRST_LOOK = 32
"""A gate that dwells pays for each switch, so it first samples each configuration dwell / 32 times."""
_LOOK_A_SWITCH = 64
"""One that counts its switches takes this many samples of each."""
_MOST_TOURING = 0.25
"""It spends at most this share of its horizon in switching to configurations that it has never seen."""


class Learner:
    def __init__(
        self, terms: Terms, state: State, observed: Sequence[Sequence[float]], rng: np.random.Generator
    ) -> None:
        self._terms, self._state, self._rng = terms, state, rng
        total, horizon, names = np.array(terms.budget), terms.horizon, terms.configurations
        self.rings = [Ring(1 + len(total), terms.history, each) for each in observed]
        self.solve: Solve | None = None
        self._safe_budget = (1 - math.sqrt(math.log(horizon) / horizon)) * total / horizon
        shares = total / horizon / terms.most_consumption
        self._confidence = confidence(shares, horizon, len(names), terms.most_reward)
        limits = (terms.capacity.get(name, [None] * len(total)) for name in names)
        self._capacity = np.array([[limit or math.inf for limit in own] for own in limits])

    def observe(self, configuration: int, reward: float, consumption: list[float]) -> None:
        self.rings[configuration].add(reward, consumption)
        self._state.offers[configuration] += 1

    def work(self) -> None:
        """Take a few steps of the solve that is under way or due."""
        state = self._state
        if self.solve is None:
            if state.period < state.next_solve or (not state.is_open and self._unseen()):
                return
            self.start()
        assert self.solve is not None
        age = self._age()
        if course := self.solve.advance(next(steps for until, steps in _STEPS if age < until)):
            state.plan, state.turns, state.is_open, self.solve = *course, True, None

    def start_afresh(self) -> None:
        """Drop a solve whose premises no longer hold."""
        self.solve, self._state.next_solve = None, self._state.period

    def start(self) -> None:
        terms, state, switching = self._terms, self._state, None
        budget, gap = self._safe_budget, min(_GROWTH * self._age(), terms.history / 2)
        if terms.paced:
            left = state.window.requests_left() if state.window else terms.horizon - state.period
            start = max(state.ready_at, state.period)
            periods = max(left - (start - state.period), 1)
            budget = np.maximum(state.budget.expected(), np.multiply(terms.budget, 1e-12)) / periods
            whole = sum(state.window.seen) + left if state.window else terms.horizon
            gap = min(gap, left / 4, whole / _SOLVES_A_WINDOW)
            if terms.switch_periods:
                switching = Switching(terms.switch_periods, state.live, start, periods)
        for errors in state.errors:
            errors.fade(state.period, min(_FORGIVING * state.period + 1, terms.history))
        # A bonus would buy each further look at a configuration with a whole switch.
        alpha = 0.0 if switching else terms.alpha
        problem = Problem(
            (),
            budget,
            bonus(np.maximum(state.offers, 1), alpha, terms.most_reward, self._confidence),
            np.array([errors.scales() for errors in state.errors]),
            self._capacity,
            in_turn=bool(switching) or terms.dwell > 1,
        )
        observed = [ring.oldest_first() for ring in self.rings]
        self.solve = Solve(functools.partial(planning, observed, problem, state.plan, switching))
        state.next_solve = state.period + max(_LEAST_GAP, int(gap))

    def next_configuration(self) -> int:
        terms, state = self._terms, self._state
        if terms.switch_periods:
            return self._live_in_turn()
        if not state.is_open and (unseen := self._unseen()):
            # Requests may overlap, so one that is already on its way to a configuration counts.
            return min(unseen, key=state.chosen.__getitem__) if terms.dwell == 1 else unseen[0]
        if terms.dwell > 1:
            return self._dwelling()
        drawn = state.plan.draw(self._rng).configuration
        if not state.queues[drawn].is_full:
            return drawn
        others = (column.configuration for column in state.plan.columns)
        return next((other for other in others if not state.queues[other].is_full), drawn)

    def _age(self) -> float:
        return max(self._state.period, sum(self._state.offers))

    def _unseen(self) -> list[int]:
        """Return the configurations that are still to be sampled before the first solve."""
        terms, state = self._terms, self._state
        wanted = max(terms.dwell // _FIRST_LOOK, 1)
        if terms.switch_periods:
            wanted = min(_LOOK_A_SWITCH, math.ceil(terms.switch_periods))
        unseen = [index for index, ring in enumerate(self.rings) if len(ring) < min(wanted, terms.history)]
        can_tour = terms.renew_s or state.period + terms.switch_periods <= _MOST_TOURING * terms.horizon
        if can_tour or not terms.switch_periods or len(unseen) == len(self.rings):
            return unseen
        return [index for index in unseen if index == state.live]

    def _dwelling(self) -> int:
        """Random draws are too few to even out, so the configuration most behind its share goes next."""
        state, dwell = self._state, self._terms.dwell
        if not state.dwell_left or state.live is None:
            shares = state.plan.mixture(len(self.rings))
            behind = shares * (sum(state.offers) + dwell) - state.offers
            state.live, state.dwell_left = int(np.where(shares > 0, behind, -np.inf).argmax()), dwell
        state.dwell_left -= 1
        return state.live

    def _live_in_turn(self) -> int:
        state = self._state
        while len(state.turns) > 1 and state.period >= state.turns[0][1]:
            state.turns = state.turns[1:]
        if state.turns:
            wanted = state.turns[0][0]
        else:
            unseen = self._unseen()
            wanted = unseen[0] if unseen and state.live not in unseen else state.live or 0
        if state.live not in (None, wanted):
            state.ready_at = state.period + round(self._terms.switch_periods)
        if state.live != wanted:
            self.start_afresh()
        state.live = wanted
        return wanted
