"""The runs that a study has, and the constants that its answer may rest on."""

import contextlib
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.study import Outcome
from hwbed.methods.moe.bound import PAPER_EXPERTS, Bound
from hwbed.methods.moe.fit import QUANTITIES, RATES, Fit, choose_rates, fit_bound, noise_ratio
from hwbed.methods.moe.study.settings import MoeTopK
from hwbed.methods.moe.study.training import MAIN

IN_USE, NOT_CARRIED = "b/a as used", "K* does not grow with M"
_LARGEST_RATIO = 1e9  # in place of an infinite one


def fit_as_set(runs: pd.DataFrame, settings: MoeTopK) -> Fit:
    return fit_bound(choose_rates(runs, settings.fit_rates), settings.fitted_experts, settings.fit_to)


class Runs:
    """The logs or the training of one point of a sweep. With given constants there are none."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.settings: MoeTopK = outcomes[0].settings
        seeds = self.settings.training.seeds
        trained = [
            each.result.tables["runs"].assign(
                seed=each.repeat * seeds + each.cell.work.seed, rate=each.cell.work.rate
            )
            for each in outcomes
            if "runs" in each.result.tables
        ]
        logged = [
            each.result.tables["logged_runs"] for each in outcomes if "logged_runs" in each.result.tables
        ]
        self.is_trained = bool(trained)
        self.runs = pd.concat(trained or logged[:1] or [pd.DataFrame()], ignore_index=True)
        self.main = self.runs[self.runs["arm"] == MAIN] if trained else self.runs

    @cached_property
    def _fitted(self) -> Fit | str:
        try:
            return fit_as_set(self.main, self.settings) if len(self.main) else "no run finished"
        except InputError as error:
            return error.message.removesuffix(".")

    @property
    def fit(self) -> Fit | None:
        return self._fitted if isinstance(self._fitted, Fit) else None

    @property
    def failure(self) -> str:
        """Why these runs give no constants, or nothing."""
        return self._fitted.failure if isinstance(self._fitted, Fit) else self._fitted

    @cached_property
    def chosen_runs(self) -> dict[str, pd.DataFrame]:
        """The runs under each way to choose the learning rate that they allow."""
        chosen = {}
        for rates in RATES if self.main["rate"].nunique() > 1 else (self.settings.fit_rates,):
            with contextlib.suppress(InputError):
                chosen[rates] = choose_rates(self.main, rates)
        return {rates: runs for rates, runs in chosen.items() if len(runs)}

    @cached_property
    def fits(self) -> dict[tuple[str, str], Fit]:
        """Every fit that the runs allow, by its rates and its quantity."""
        found = {}
        for (rates, runs), quantity in itertools.product(self.chosen_runs.items(), QUANTITIES):
            with contextlib.suppress(InputError):
                found[rates, quantity] = fit_bound(runs, self.settings.fitted_experts, quantity)
        return found


@dataclass(frozen=True)
class Constants:
    source: Literal["paper", "given", "logs", "language model", "none"]
    readings: Mapping[str, Bound]
    """The bound in use at the model's M, and the others that its source leaves possible."""
    experts: int
    """M where the constants were found."""

    @property
    def bound(self) -> Bound | None:
        return self.readings.get(IN_USE)


def _with_ratio(bound: Bound, ratio: float, experts: int) -> Bound:
    """Return the bound at another (b + r)/a and M. In theory the constants do not depend on M."""
    ratio, routed = min(ratio, _LARGEST_RATIO), bound.routing / (bound.b + bound.routing or 1)
    return Bound(1, ratio * (1 - routed), experts, ratio * routed)


def _readings(bound: Bound, low: float, high: float, experts: int) -> dict[str, Bound]:
    used = noise_ratio(bound)
    ratios = {IN_USE: used, "b/a at its low end": min(low, used), "b/a at its high end": max(high, used)}
    if bound.experts != experts:
        ratios[NOT_CARRIED] = used * bound.experts / experts
    return {name: _with_ratio(bound, ratio, experts) for name, ratio in ratios.items()}


def constants_for(runs: Runs) -> Constants:
    """Never return constants that fail their checks, or that come from the toy, which is no language model.

    The paper's stand in for those of a model trained here. They do not overrule a user's own logs.
    """
    settings, experts = runs.settings, runs.settings.model.expert_count
    if settings.constants and not settings.constants.source:
        bound = settings.constants.bound(experts)
        ratio = noise_ratio(bound)
        return Constants("given", _readings(bound, ratio / 2, ratio * 2, experts), experts)
    if settings.logs and runs.failure:
        return Constants("none", {}, settings.fitted_experts)
    if (settings.logs or settings.training.task == "language") and runs.fit and not runs.failure:
        ratios = [noise_ratio(each.bound) for each in runs.fits.values() if not each.failure]
        ratios += [*runs.fit.ratio_spread, *(runs.fit.ratio_interval or ())]
        readings = _readings(runs.fit.bound, min(ratios), max(ratios), experts)
        return Constants("logs" if settings.logs else "language model", readings, settings.fitted_experts)
    # K = 2 beats both 1 and 4 for any b/a within a factor of √2 of the one whose optimum it is.
    paper = Bound.from_paper(PAPER_EXPERTS)
    low, high = noise_ratio(paper) / math.sqrt(2), noise_ratio(paper) * math.sqrt(2)
    return Constants("paper", _readings(paper, low, high, experts), PAPER_EXPERTS)
