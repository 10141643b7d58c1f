"""SP-UCB–OLP, as an object that a gateway calls for each request, from any thread."""

import copy
import functools
import json
import operator
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import numpy as np

from hwbed.core.errors import InputError, require_choice
from hwbed.core.io.documents import Document
from hwbed.core.io.staging import replace_text
from hwbed.core.settings import validate
from hwbed.methods.admission.budget import Window
from hwbed.methods.admission.inputs import amounts, finite, positive
from hwbed.methods.admission.learner import Learner
from hwbed.methods.admission.planning import Solve, outcome, waiting
from hwbed.methods.admission.queues import Open
from hwbed.methods.admission.state import HISTORY, PATIENCE, Saved, State, Terms, read_saved


class Gate:
    """Call `choose`, estimate the request under that configuration, and call `offer` or `admit`.

    Requests may overlap, in any threads. Memory is bounded, and a call takes only a few steps of a solve.

    `budget` is the total of each resource for `horizon` requests. With `renew_s` it is for each window of
    that many seconds of `clock`, and `horizon` is a first guess at a window's requests. `most_reward` and
    `most_consumption` are the largest that a request can have, roughly: they only size the bonus. The
    paper's theorem needs `alpha` of at least 1, its headline result has 0.01, and 0 is its greedy baseline.

    The rest is ours. `switch_periods` is how many requests a switch loses: one configuration is then live at
    a time, and the gate switches only where that pays. `dwell` instead keeps each for that many requests.
    A `paced` gate plans with what is left of the budget, as one with `renew_s` or `switch_periods` always
    does; the paper's plans with an even share, shrunk by √(ln T / T). By configuration, `most_in_flight`
    limits the open tickets, and `capacity` is the most of each resource that it can serve in a period.
    `history` is how many requests of each configuration are kept. A ticket that is still open after
    `patience` periods is given up, and keeps its charge.
    """

    def __init__(
        self,
        configurations: Sequence[str],
        budget: Sequence[float],
        horizon: int,
        *,
        most_reward: float,
        most_consumption: Sequence[float] | float,
        alpha: float = 0.01,
        dwell: int = 1,
        seed: int | np.random.Generator = 0,
        renew_s: float | None = None,
        switch_periods: float = 0,
        paced: bool | None = None,
        most_in_flight: Mapping[str, int] | None = None,
        capacity: Mapping[str, Sequence[float | None]] | None = None,
        history: int = HISTORY,
        patience: int = PATIENCE,
        clock: Callable[[], float] = time.time,
    ) -> None:
        total = positive(budget, "budget")
        most = positive(np.atleast_1d(most_consumption), "most_consumption", len(total))
        given = {"configurations": configurations, "budget": total, "horizon": horizon}
        given |= {"most_reward": most_reward, "most_consumption": most, "alpha": alpha, "dwell": dwell}
        given |= {"renew_s": renew_s, "switch_periods": switch_periods, "history": history}
        given |= {"most_in_flight": most_in_flight, "capacity": capacity, "patience": patience}
        given["paced"] = bool(renew_s or switch_periods) if paced is None else paced
        terms = validate(Terms, Document(given))
        try:
            rng = np.random.default_rng(np.random.default_rng(seed).integers(2**63))
        except (TypeError, ValueError):
            problem = f"expected a whole number from 0, or a generator; got {seed!r}."
            raise InputError(problem, where="seed") from None
        window = Window.at(finite(clock(), "clock") / terms.renew_s, terms.horizon) if terms.renew_s else None
        saved = Saved.model_construct(
            terms=terms,
            state=State.new(terms, window),
            random=rng.bit_generator.state,
            observed=[()] * len(terms.configurations),
        )
        self.__setstate__((saved, clock))

    @property
    def period(self) -> int:
        """How many periods have passed: one for each request that was offered or skipped."""
        return self._state.period

    @property
    def remaining(self) -> tuple[float, ...]:
        """What is left of each resource's budget."""
        with self._lock:
            self._read_clock()
            return tuple(self._state.budget.remaining)

    @property
    def prices(self) -> tuple[float, ...]:
        """The current price of a unit of each resource."""
        return self._state.plan.prices

    @property
    def mixture(self) -> dict[str, float]:
        """The share of the coming requests that each configuration is to get."""
        return dict(zip(self._index, self._state.plan.mixture(len(self._index)).tolist(), strict=True))

    @property
    def in_flight(self) -> dict[str, int]:
        """Each configuration's open tickets."""
        with self._lock:
            return {name: self._state.queues[index].in_flight for name, index in self._index.items()}

    def choose(self) -> str:
        """Return the configuration for a new request. After `skip`, it is the skipped request's."""
        state = self._state
        with self._lock:
            self._require_time()
            self._learner.work()
            index, state.again = state.again, None
            if index is None:
                index = self._learner.next_configuration()
                state.chosen[index] += 1
        self._callers_choice.set(index)
        return self._terms.configurations[index]

    def offer(
        self,
        reward: float,
        consumption: Sequence[float],
        *,
        at_most: Sequence[float] | None = None,
        configuration: str | None = None,
    ) -> bool:
        """Observe a request, and return whether to accept it.

        `configuration` is by default the last that this thread or task chose. If the consumption is only an
        estimate, `at_most` is what it could reach. That much must fit and is charged, and `refund` returns
        what proves unused.
        """
        reward, used, charged = self._request(reward, consumption, at_most)
        with self._lock:
            accepted = self._decide(self._configuration(configuration), reward, used, charged)
            if accepted and at_most is not None:
                budget = self._state.budget
                budget.reserved = list(map(operator.add, budget.reserved, charged))
            return accepted

    def admit(
        self,
        reward: float,
        consumption: Sequence[float],
        *,
        at_most: Sequence[float] | None = None,
        configuration: str | None = None,
    ) -> int | None:
        """As `offer`, but return a ticket, or None for a rejected request. It is in flight until `settle`."""
        reward, used, charged = self._request(reward, consumption, at_most)
        state = self._state
        with self._lock:
            index, period = self._configuration(configuration), state.period
            if not self._decide(index, reward, used, charged):
                return None
            state.tickets += 1
            self._open[state.tickets] = ticket = Open(index, period, self._window(), reward, used, charged)
            self._hold(ticket, 1)
            state.queues[index].enter()
            return state.tickets

    def settle(
        self,
        ticket: int,
        *,
        reward: float | None = None,
        consumption: Sequence[float] | None = None,
        on_time: bool = True,
    ) -> None:
        """Say what an admitted request really earned and used, at any later time, and in any order.

        Each is by default its estimate, but a request that missed its latency targets earns nothing. What
        was charged and not used goes back, unless the budget has renewed since.
        """
        state, terms = self._state, self._terms
        earned = None if reward is None else finite(reward, "reward")
        used = None if consumption is None else amounts(consumption, "consumption", len(terms.budget))
        with self._lock:
            is_ticket = isinstance(ticket, int | np.integer) and not isinstance(ticket, bool)
            if is_ticket and 0 < ticket <= state.expired:
                return
            if not is_ticket or ticket not in self._open:
                problem = f"{ticket!r:.80} is not open. Settle each ticket from admit() once."
                raise InputError(problem, where="ticket")
            self._read_clock()
            opened = self._open.pop(ticket)
            index, used = opened.configuration, used or opened.consumption
            if earned is None:
                earned = opened.reward if on_time else 0.0
            unused = list(map(operator.sub, opened.charged, used))
            if opened.window != self._window():
                unused = [min(amount, 0) for amount in unused]
            state.budget.remaining = list(map(operator.add, state.budget.remaining, unused))
            self._hold(opened, -1)
            state.errors[index].add([opened.reward, *opened.consumption], [earned, *used])
            most = terms.most_in_flight.get(terms.configurations[index])
            state.queues[index].leave(opened.period, state.period, on_time=on_time, most=most)

    def refund(self, unused: Sequence[float]) -> None:
        """Return part of what `offer` charged for `at_most`, once a request has ended."""
        if self._terms.renew_s:
            raise InputError(
                "a refund could belong to an earlier budget. With renew_s, use admit and settle."
            )
        returned, budget = amounts(unused, "unused", len(self._terms.budget)), self._state.budget
        with self._lock:
            pairs = list(zip(returned, budget.reserved, strict=True))
            if any(amount > held * (1 + 1e-9) for amount, held in pairs):
                raise InputError("this is more than `at_most` has charged.", where="unused")
            budget.reserved = [max(held - amount, 0) for amount, held in pairs]
            budget.remaining = list(map(operator.add, budget.remaining, returned))

    def skip(self) -> None:
        """Let a period pass unseen, as when a request arrives during a switch."""
        with self._lock:
            self._require_time()
            if any(self._state.chosen):
                self._state.again = self._configuration(None)
            self._end_period()

    def observe(self, reward: float, consumption: Sequence[float], *, configuration: str) -> None:
        """Learn from a request without serving it: one from a log, or an estimate for another configuration.

        No period passes. A gate need not switch to a configuration that it knows in this way.
        """
        reward, used, _ = self._request(reward, consumption, None)
        with self._lock:
            self._learner.observe(self._configuration(configuration), reward, used)

    def solve(self) -> None:
        """Plan now, as after `observe`, and return when that is done. Other threads' requests go on."""
        with self._lock:
            for name, index in self._index.items():
                if not self._learner.rings[index]:
                    raise InputError(f"no request of {name} has been seen. Give some to observe() first.")
            self._read_clock()
            self._learner.start()
            own = self._learner.solve
        while self._learner.solve is own:
            with self._lock:
                self._learner.work()
            time.sleep(0)  # A lock is not fair, so let a waiting request have it.

    def save(self, path: str | Path) -> None:
        """Write the whole state as JSON. A failure leaves any earlier file as it was."""
        saved, _ = self.__getstate__()
        plain = {"terms": dict(saved.terms), "state": asdict(saved.state)}
        replace_text(Path(path), json.dumps(dict(saved) | plain))

    @classmethod
    def load(cls, path: str | Path, *, clock: Callable[[], float] = time.time) -> Self:
        """Return a gate that goes on exactly as the saved one would have. Its tickets are still open."""
        gate = cls.__new__(cls)
        gate.__setstate__((read_saved(Path(path)), clock))
        return gate

    def __getstate__(self) -> tuple[Saved, Callable[[], float]]:
        with self._lock:  # Requests wait only for these copies.
            state, random, tickets = (
                copy.deepcopy(self._state),
                self._rng.bit_generator.state,
                self._open.copy(),
            )
            observed, solve = [ring.oldest_first() for ring in self._learner.rings], self._learner.solve
            under_way = solve and (solve.start, solve.taken)
        saved = Saved.model_construct(
            format_version=2,
            terms=self._terms,
            state=state,
            random=random,
            observed=[each.tolist() for each in observed],
            tickets=list(tickets.items()),
            solving=outcome(*under_way) if under_way else None,
        )
        return saved, self._clock

    def __setstate__(self, parts: tuple[Saved, Callable[[], float]]) -> None:
        saved, self._clock = parts
        self._terms, self._state, self._open = saved.terms, saved.state, OrderedDict(saved.tickets)
        self._index = {name: index for index, name in enumerate(saved.terms.configurations)}
        self._lock, self._callers_choice = threading.Lock(), ContextVar[int]("choice")
        self._rng = np.random.default_rng(0)
        self._rng.bit_generator.state = saved.random
        self._learner = Learner(saved.terms, saved.state, saved.observed, self._rng)
        if saved.solving:
            self._learner.solve = Solve(functools.partial(waiting, *saved.solving))

    def _request(self, reward: Any, consumption: Any, at_most: Any) -> tuple[float, list[float], list[float]]:
        count = len(self._terms.budget)
        used = amounts(consumption, "consumption", count)
        charged = used if at_most is None else amounts(at_most, "at_most", count)
        if at_most is not None and any(map(operator.gt, used, charged)):
            raise InputError(f"{charged} is less than the consumption, {used}.", where="at_most")
        return finite(reward, "reward"), used, charged

    def _configuration(self, name: str | None) -> int:
        if name is not None:
            if not isinstance(name, str) or name not in self._index:
                require_choice(
                    "configuration", repr(name) if not isinstance(name, str) else name, self._index
                )
            return self._index[name]
        chosen, own = self._state.chosen, self._callers_choice.get(None)
        if own is not None and chosen[own]:
            return own
        pending = [index for index, count in enumerate(chosen) if count]
        if not pending:
            raise InputError("call choose() before each offer(), or give its `configuration`.")
        if len(pending) > 1:
            raise InputError("several requests are waiting for an offer. Give this one's `configuration`.")
        return pending[0]

    def _decide(self, index: int, reward: float, used: list[float], charged: list[float]) -> bool:
        state = self._state
        self._require_time()
        self._learner.work()
        accepted = (
            state.is_open
            and not state.queues[index].is_full
            and state.plan.is_worth(index, reward, used, self._rng)
            and state.budget.take(charged)
        )
        self._learner.observe(index, reward, used)
        state.chosen[index], state.again = max(state.chosen[index] - 1, 0), None
        self._end_period()
        return accepted

    def _end_period(self) -> None:
        state = self._state
        state.period += 1
        if state.window:
            state.window.seen[state.window.slot] += 1
        if self._open:  # At most one ticket was opened in any period, so at most one is now too old.
            number, oldest = next(iter(self._open.items()))
            if state.period - oldest.period > self._terms.patience:
                state.expired = number
                state.queues[oldest.configuration].in_flight -= 1
                self._hold(self._open.pop(number), -1)

    def _hold(self, ticket: Open, sign: int) -> None:
        if ticket.charged != ticket.consumption and ticket.window == self._window():
            budget, above = self._state.budget, map(operator.sub, ticket.charged, ticket.consumption)
            budget.held = [held + sign * amount for held, amount in zip(budget.held, above, strict=True)]

    def _window(self) -> int:
        return self._state.window.number if self._state.window else 0

    def _require_time(self) -> None:
        if self._state.window:
            self._read_clock()
        elif self._state.period >= self._terms.horizon:
            remedy = "Start a new gate, or give it renew_s, for a budget that renews."
            raise InputError(f"the horizon of {self._terms.horizon:,} periods is over. {remedy}")

    def _read_clock(self) -> None:
        state, renew_s = self._state, self._terms.renew_s
        if not (state.window and renew_s) or state.window.move_in_slot(windows := self._clock() / renew_s):
            return
        slot = state.window.slot
        if state.window.move_to(finite(windows, "clock")):
            budget, total = state.budget, self._terms.budget
            budget.remaining, budget.held = list(total), [0.0] * len(total)
            budget.reserved = [0.0] * len(total)
            state.offers = [count / 2 for count in state.offers]
            self._learner.start_afresh()
        elif state.window.slot != slot:
            state.next_solve = state.period
