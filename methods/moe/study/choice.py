"""Joins the two halves of the study: the bound's constants, and each cluster's step times."""

import contextlib
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.study import Outcome
from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.fit import QUANTITIES, RATES, Fit, choose_rates, fit_bound, noise_ratio
from hwbed.methods.moe.job import Job
from hwbed.methods.moe.study.settings import Cluster, MoeTopK
from hwbed.methods.shared.experiment.outcomes import stacked

NEAR = 0.05
"""A K whose time is within this share of the best is as good."""


def fit_as_set(runs: pd.DataFrame, settings: MoeTopK) -> Fit:
    return fit_bound(choose_rates(runs, settings.fit_rates), settings.fitted_experts, settings.fit_to)


@dataclass(frozen=True)
class Offer:
    """A cluster, with what it takes at each K to bring the bound down to the target."""

    cluster: Cluster
    job: Job
    by_k: pd.DataFrame
    """The step's columns, `hours`, and `dollars`, which is NaN without a price."""
    grid: "pd.Series[float]"
    """A step's seconds, by link bandwidth, tokens in a step, and K."""

    @property
    def k(self) -> int:
        return int(self.by_k.index[int(self.by_k["hours"].argmin())])

    @property
    def best(self) -> dict[str, float]:
        return {name: float(self.by_k[name].loc[self.k]) for name in ("step_s", "hours", "dollars")}

    @property
    def near(self) -> tuple[int, int]:
        """The ends of the unbroken range around K* that is as good."""
        far = self.by_k["hours"] > (1 + NEAR) * self.best["hours"]
        close = self.by_k.index[~far & (far.cumsum() == far.loc[: self.k].sum())]
        return int(close.min()), int(close.max())

    def k_for(self, bound: Bound) -> int:
        return bound.best_k(self.by_k.index, self.by_k["step_s"])

    def crossover(self, bound: Bound) -> pd.DataFrame:
        """Return K* by time, with a row for each batch and a column for each link."""
        times = self.grid.unstack("k")
        return times.apply(lambda row: bound.best_k(times.columns, row), axis=1).unstack("link_gb_s")


class Choice:
    """The outcomes of one point of a sweep."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes = outcomes
        self.settings: MoeTopK = outcomes[0].settings
        self.kernel_errors = stacked((each for each in outcomes if not each.repeat), "errors")

    def tables(self, name: str) -> list[tuple[Outcome, pd.DataFrame]]:
        return [(each, each.result.tables[name]) for each in self.outcomes if name in each.result.tables]

    @cached_property
    def runs(self) -> pd.DataFrame:
        if self.settings.logs:
            return self.tables("logged_runs")[0][1]
        if not (trained := self.tables("runs")):
            raise InputError("no training run finished, so there are no constants.")
        seeds = self.settings.training.seeds
        tables = [
            table.assign(seed=each.repeat * seeds + each.cell.work.seed, rate=each.cell.work.rate)
            for each, table in trained
        ]
        return pd.concat(tables, ignore_index=True)

    @cached_property
    def fit(self) -> Fit | None:
        return None if self.settings.constants else fit_as_set(self.runs, self.settings)

    @cached_property
    def chosen_runs(self) -> dict[str, pd.DataFrame]:
        """The runs under each way to choose the learning rate that they allow."""
        chosen = {}
        for rates in RATES if self.runs["rate"].nunique() > 1 else (self.settings.fit_rates,):
            with contextlib.suppress(InputError):
                chosen[rates] = choose_rates(self.runs, rates)
        return chosen

    @cached_property
    def fits(self) -> dict[tuple[str, str], Fit]:
        """Every fit that the runs allow, by its rates and its quantity. The answer rests on one of them."""
        alone = {f"{rate:g} alone": runs for rate, runs in self.runs.groupby("rate")}
        for rate in self.chosen_runs.get("shared", self.runs[:0])["rate"].unique():
            del alone[f"{rate:g} alone"]
        found = {}
        for (rates, runs), quantity in itertools.product((self.chosen_runs | alone).items(), QUANTITIES):
            with contextlib.suppress(InputError):
                found[rates, quantity] = fit_bound(runs, self.settings.fitted_experts, quantity)
        return found

    def carried(self, fit: Fit) -> Bound:
        """Return a fit's constants at the target model's M. In theory they do not depend on M."""
        return replace(fit.bound, experts=self.settings.model.expert_count)

    @cached_property
    def bound(self) -> Bound:
        if given := self.settings.constants:
            return Bound(given.a, given.b, self.settings.model.expert_count)
        assert self.fit
        return self.carried(self.fit)

    @property
    def ratios(self) -> list[float]:
        """Every b/a that the runs support: that of each fit, and the ends of the chosen one's interval."""
        assert self.fit
        found = [noise_ratio(fit.bound.a, fit.bound.b) for fit in self.fits.values()]
        return [*found, *(self.fit.ratio_interval or ())]

    def flops_k(self, bound: Bound) -> int:
        fixed_cost, ks = self.offers[0].job.fixed_cost, self.settings.ks
        return bound.best_k(ks, fixed_cost + np.array(ks)) if ks else bound.integer_k(fixed_cost)

    @cached_property
    def offers(self) -> list[Offer]:
        settings, offers = self.settings, []
        for cluster in settings.clusters:
            if not (own := [each for each in self.outcomes if each.cell.labels["cluster"] == cluster.name]):
                continue
            job = own[0].cell.work.job
            by_k = stacked(own, "steps").groupby("k").mean()
            grid = stacked(own, "crossover_steps")
            steps = self.bound.steps_to_match(by_k.index, settings.model.experts_per_token)
            by_k["hours"] = steps * settings.budget_tokens / job.step_tokens * by_k["step_s"] / 3600
            by_k["dollars"] = by_k["hours"] * job.gpus * (cluster.price or np.nan)
            times = grid.groupby(["link_gb_s", "step_tokens", "k"])["step_s"].mean()
            offers.append(Offer(cluster, job, by_k, times))
        return offers

    @property
    def fastest(self) -> Offer:
        return min(self.offers, key=lambda offer: offer.best["hours"])

    @property
    def cheapest(self) -> Offer | None:
        priced = (offer for offer in self.offers if offer.cluster.price)
        return min(priced, key=lambda offer: offer.best["dollars"], default=None)
