"""SP-UCB–OLP, as an object that a gateway calls once for each request.

It samples each configuration once and admits nothing. From then on it follows the saddle point of
the sample surpluses plus a bonus for uncertainty, under a budget shrunk by √(ln T / T).
"""

import json
import math
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from hwbed.core.errors import InputError
from hwbed.core.io.documents import Document, read_json
from hwbed.core.io.staging import replace_text
from hwbed.core.settings import (
    Count,
    Distinct,
    FormatVersion,
    NonNegative,
    Positive,
    Settings,
    Whole,
    validate,
)
from hwbed.methods.admission.inputs import positive
from hwbed.methods.admission.policy import Policy
from hwbed.methods.admission.saddle import Column, Plan, Reals, Samples, solve

_GROWTH, _LEAST_GAP = 0.15, 5
"""Solves come this share of the time so far apart, so that their total cost is linear in the horizon."""
_FIRST_LOOK = 32
"""A gate that dwells pays for each switch, so it first samples each configuration dwell / 32 times."""


def confidence(budget: Reals, horizon: int, configurations: int, most_reward: float) -> float:
    """Return Λ, for a budget a period in units of the most that a request can consume, and δ = 1/T²."""
    resources, most_price = len(budget), most_reward / budget.min() + 1
    cover = resources * math.log(max(2, resources * most_price * horizon / most_reward))
    return cover + math.log(2 * configurations) + 3 * math.log(horizon)


def bonus(observations: Reals, alpha: float, most_reward: float, confidence: float) -> Reals:
    return np.asarray(most_reward * np.minimum(10, alpha * np.sqrt(confidence / observations)))


class _Terms(Settings):
    configurations: Distinct[str]
    budget: tuple[float, ...]
    horizon: Count
    most_reward: Positive
    most_consumption: tuple[float, ...]
    alpha: NonNegative
    dwell: Count


class _Saved(Settings):
    format_version: FormatVersion
    terms: _Terms
    period: Whole
    next_solve: Whole
    remaining: tuple[NonNegative, ...]
    reserved: tuple[NonNegative, ...]
    plan: Plan
    column: Column | None = None
    held: Whole
    hold_for: Whole
    random: dict[str, Any]
    observed: tuple[tuple[float, ...], ...]
    """For each configuration, every request's reward and then its consumption."""


class Gate(Policy):
    """Call `choose`, run the request under that configuration, and call `offer`.

    `budget` is the total of each resource for `horizon` requests. `most_reward` and `most_consumption`
    are the largest that a request can have, roughly: they only size the bonus. The paper's theorem needs
    `alpha` of at least 1, its headline result has 0.01, and 0 is its greedy baseline. `dwell`, which is
    ours, keeps a configuration for that many requests. A gate keeps every request, and is not thread-safe.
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
    ) -> None:
        total = positive(budget, "budget")
        most = positive(np.atleast_1d(most_consumption), "most_consumption", len(total))
        given = {"configurations": configurations, "budget": total, "horizon": horizon}
        given |= {"most_reward": most_reward, "most_consumption": most, "alpha": alpha, "dwell": dwell}
        terms = validate(_Terms, Document(given))
        count, horizon = len(terms.configurations), terms.horizon
        closed = Plan((0.0,) * len(total), tuple(Column(index, None, 1 / count) for index in range(count)))
        try:
            rng = np.random.default_rng(np.random.default_rng(seed).integers(2**63))
        except (TypeError, ValueError):
            problem = f"expected a whole number from 0, or a generator; got {seed!r}."
            raise InputError(problem, where="seed") from None
        super().__init__(terms.configurations, total.tolist(), horizon, closed, rng, terms.dwell)
        self._terms, self._next_solve = terms, 0
        self._safe_budget = (1 - math.sqrt(math.log(horizon) / horizon)) * total / horizon
        self._confidence = confidence(total / horizon / most, horizon, count, terms.most_reward)
        self._observed = [array("d") for _ in range(count)]

    def _is_open(self) -> bool:
        return self._next_solve > 0

    def _observe(self, configuration: int, reward: float, consumption: list[float]) -> None:
        self._observed[configuration].extend((reward, *consumption))

    def _next_column(self) -> Column:
        for index, offers in enumerate(() if self._next_solve else self._offers):
            if offers < max(self._dwell // _FIRST_LOOK, 1):
                return Column(index, None, 1)
        if self._period >= self._next_solve:
            rows = [np.array(each).reshape(-1, 1 + len(self._remaining)) for each in self._observed]
            terms = self._terms
            bonuses = bonus(np.array(self._offers), terms.alpha, terms.most_reward, self._confidence)
            samples = [Samples(each[:, 0].copy(), each[:, 1:].copy("F")) for each in rows]
            self._follow(solve(samples, self._safe_budget, bonus=bonuses, tolerance=1e-4, near=self._plan))
            self._next_solve = self._period + max(_LEAST_GAP, int(_GROWTH * self._period))
        return super()._next_column()

    def save(self, path: str | Path) -> None:
        """Write the whole state as JSON. A failure leaves any earlier file as it was."""
        saved = _Saved.model_construct(
            format_version=1,
            terms=self._terms,
            period=self._period,
            next_solve=self._next_solve,
            remaining=self._remaining,
            reserved=self._reserved,
            plan=self._plan,
            column=self._column,
            held=self._held,
            hold_for=self._hold_for,
            random=self._rng.bit_generator.state,
            observed=[each.tolist() for each in self._observed],
        )
        replace_text(Path(path), json.dumps(dict(saved) | {"terms": dict(self._terms)}))

    @classmethod
    def load(cls, path: str | Path) -> Self:
        """Return a gate that goes on exactly as the saved one would have."""
        saved = validate(_Saved, read_json(Path(path), lines=False))
        gate = cls(**dict(saved.terms))
        count, width = len(gate._names), len(gate._remaining)
        columns = [*saved.plan.columns, *filter(None, [saved.column])]
        thresholds = [column.threshold for column in columns if column.threshold]
        vectors = [saved.remaining, saved.reserved, saved.plan.prices, *thresholds]
        try:
            gate._rng.bit_generator.state = saved.random
            fits = len(saved.observed) == count
            fits &= not any(len(each) % (1 + width) for each in saved.observed)
            fits &= {len(each) for each in vectors} == {width} and bool(saved.plan.columns)
            fits &= {saved.held, *(column.configuration for column in columns)} <= set(range(count))
            fits &= bool((np.array(saved.remaining) <= np.multiply(saved.terms.budget, 1 + 1e-9)).all())
        except (KeyError, TypeError, ValueError):
            fits = False
        if not fits:
            raise InputError("this saved gate is damaged: its parts do not fit together.", where=str(path))
        gate._period, gate._next_solve, gate._column = saved.period, saved.next_solve, saved.column
        gate._remaining, gate._reserved = saved.remaining, list(saved.reserved)
        gate._held, gate._hold_for = saved.held, saved.hold_for
        gate._observed = [array("d", each) for each in saved.observed]
        gate._offers = [len(each) // (1 + width) for each in saved.observed]
        gate._follow(saved.plan)
        return gate
