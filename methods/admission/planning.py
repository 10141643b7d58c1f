"""Turns what a gate knows into its next plan, a few steps at a time. Counting the switches is ours."""

import math
from array import array
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from hwbed.methods.admission.saddle import Plan, Problem, Reals, Samples, Steps, finished, solving

_TOLERANCE = 1e-4
_MARGIN = 0.01
"""A switch must gain this share of what is left to earn. Samples cannot show less."""
_LEAST_SHARE = 1e-3


def confidence(budget: Reals, horizon: int, configurations: int, most_reward: float) -> float:
    """Return Λ, for a budget a period in units of the most that a request can consume, and δ = 1/T²."""
    resources, most_price = len(budget), most_reward / budget.min() + 1
    cover = resources * math.log(max(2, resources * most_price * horizon / most_reward))
    return cover + math.log(2 * configurations) + 3 * math.log(horizon)


def bonus(observations: Reals, alpha: float, most_reward: float, confidence: float) -> Reals:
    return np.asarray(most_reward * np.minimum(10, alpha * np.sqrt(confidence / observations)))


class Course(NamedTuple):
    plan: Plan
    turns: tuple[tuple[int, int], ...] = ()
    """Where a switch takes time: each configuration in order, and the period in which it gives way."""


class Switching(NamedTuple):
    delay: float
    """Periods lost in a switch."""
    live: int | None
    """None before the first request, when any configuration can start at no cost."""
    start: int
    """The first period that is served."""
    periods: float
    """Those left from then on."""


class _Option(NamedTuple):
    reward: float
    plan: Plan
    periods: float


def _heaviest_first(plan: Plan, count: int) -> list[int]:
    shares = plan.mixture(count)
    return [int(index) for index in np.argsort(-shares, kind="stable") if shares[index] > _LEAST_SHARE]


def _in_turn(problem: Problem, switching: Switching, known: Sequence[int], near: Plan) -> Steps[Course]:
    """Budgets do not care about order, so each configuration needs one turn. Which of them are worth one?

    It starts from the mixture that free switching would have, and drops the least used each time.
    """
    delay, live, start, periods = switching
    count, staying = len(problem.samples), [] if live is None else [live]
    free = (yield from solving(problem, _TOLERANCE, near, known)).plan
    others = [index for index in _heaviest_first(free, count) if index != live]
    choices = [staying + others[:kept] for kept in range(len(others), -len(staying), -1)]
    if live is None:
        choices += [[index] for index in known if [index] not in choices]
    near, best = free._replace(columns=free.columns + near.columns), _Option(-math.inf, free, periods)
    for among in choices:
        switches = len(among) - 1
        if (served := periods - switches * delay) >= 1:
            own = problem._replace(budget=problem.budget * periods / served)
            plan, value = yield from solving(own, _TOLERANCE, near, among)
            if (reward := value * served / (1 + _MARGIN) ** switches) >= best.reward:
                best = _Option(reward, plan, served)
    order = sorted(_heaviest_first(best.plan, count), key=lambda index: index != live)
    turns, shares, period = list[tuple[int, int]](), best.plan.mixture(count), float(start)
    for index in order:
        is_switch = bool(turns) or live not in (None, index)
        period += delay * is_switch + shares[index] * best.periods
        turns.append((index, round(period)))
    return Course(best.plan, tuple(turns))


def planning(
    observed: Sequence["array[float]"], problem: Problem, near: Plan, switching: Switching | None
) -> Steps[Course]:
    """`observed` gives the problem its samples. A configuration that has none is left out."""
    samples = []
    for values in observed:
        rows = np.frombuffer(values).reshape(-1, 1 + len(problem.budget))
        samples.append(Samples(rows[:, 0].copy(), rows[:, 1:].copy("F")))
        yield
    problem, known = problem._replace(samples=samples), [k for k, values in enumerate(observed) if values]
    if switching:
        return (yield from _in_turn(problem, switching, known, near))
    return Course((yield from solving(problem, _TOLERANCE, near, known)).plan)


def waiting(course: Course, steps: int) -> Steps[Course]:
    """Stands for a solve that was under way when its gate was saved."""
    for _ in range(steps):
        yield
    return course


class Solve:
    """A solve that is under way. Its input is fixed, so it can be run again from the start."""

    def __init__(self, start: Callable[[], Steps[Course]]) -> None:
        self.start, self.taken, self._steps = start, 0, start()

    def advance(self, steps: int) -> Course | None:
        try:
            for _ in range(steps):
                next(self._steps)
                self.taken += 1
        except StopIteration as end:
            course: Course = end.value
            return course
        return None


def outcome(start: Callable[[], Steps[Course]], taken: int) -> tuple[Course, int]:
    """Return what a solve will give, and in how many more steps."""
    course, steps = finished(start())
    return course, steps - taken
