"""Joins the two halves of the study: the bound's constants, and each cluster's step times."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.study import Outcome
from hwbed.methods.moe.bound import Bound
from hwbed.methods.moe.step.job import Job
from hwbed.methods.moe.study.constants import IN_USE, Constants, Runs, constants_for
from hwbed.methods.moe.study.settings import Cluster, MoeTopK
from hwbed.methods.shared.experiment.outcomes import of_part, stacked

NEAR = 0.05
"""A K whose time is within this share of the best is as good."""


@dataclass(frozen=True)
class Offer:
    """A cluster that fits, with what it takes at each K to bring the bound down to the target."""

    cluster: Cluster
    job: Job
    constants: Constants
    by_k: pd.DataFrame
    """The step's columns, `hours`, and `dollars`, which is NaN without a price."""
    ks: Sequence[int]
    """Those to choose from. `by_k` also has the model's own, if it fits."""
    grid: "pd.Series[float]"
    """A step's seconds, by link bandwidth, tokens in a step, and K."""

    def k_for(self, bound: Bound) -> int:
        return bound.best_k(self.ks, self.by_k["step_s"].loc[list(self.ks)])

    @property
    def k(self) -> int:
        """K*, or without constants the model's own K."""
        return self.k_for(bound) if (bound := self.constants.bound) else self.job.model.experts_per_token

    @property
    def best(self) -> dict[Any, Any]:
        """The row at `k`. It is empty only if there are no constants and the model's own K does not fit."""
        return self.by_k.loc[self.k].to_dict() if self.k in self.by_k.index else {}

    @cached_property
    def regrets(self) -> pd.DataFrame:
        """The share by which each K takes longer than the best of `ks`, for each reading of the constants."""
        times = pd.DataFrame(
            {
                name: bound.at_steps(self.by_k.index, 1) ** 2 * self.by_k["step_s"]
                for name, bound in self.constants.readings.items()
            }
        )
        return times / times.loc[list(self.ks)].min() - 1

    def worst_regret(self, k: int) -> float:
        return float(self.regrets.max(axis=1).loc[k])

    @property
    def k_range(self) -> tuple[int, int]:
        found = [self.k_for(bound) for bound in self.constants.readings.values()]
        return min(found), max(found)

    @property
    def safest_k(self) -> int:
        """The K that loses least under the reading that is worst for it."""
        return min(self.ks, key=self.worst_regret)

    @property
    def near(self) -> tuple[int, int]:
        """The ends of the unbroken range around K* that is as good."""
        far = self.regrets[IN_USE].loc[list(self.ks)] > NEAR
        close = far.index[~far & (far.cumsum() == far.loc[: self.k].sum())]
        return int(close.min()), int(close.max())

    def crossover(self, bound: Bound) -> pd.DataFrame:
        """Return K* by time, with a row for each batch and a column for each link."""
        times = self.grid.unstack("k")
        best = times.apply(lambda row: bound.best_k(row.dropna().index, row.dropna()), axis=1)
        return best.unstack("link_gb_s")


class Choice:
    """The outcomes of one point of a sweep."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.outcomes = outcomes
        self.settings: MoeTopK = outcomes[0].settings
        self.kernel_errors = stacked(outcomes, "errors")
        self.evidence = Runs(outcomes)
        self.constants = constants_for(self.evidence)
        self.steps = {each.cell.labels["cluster"]: each for each in of_part(outcomes, "step")}
        self.refusals = {
            name: each.result.details["refusal"] for name, each in self.steps.items() if each.result.details
        }

    @property
    def job(self) -> Job:
        """Any cluster's, for what they all share."""
        job: Job = next(iter(self.steps.values())).cell.work.job
        return job

    def flops_k(self, bound: Bound) -> int:
        fixed_cost, ks = self.job.fixed_cost, self.settings.ks
        return bound.best_k(ks, fixed_cost + np.array(ks)) if ks else bound.integer_k(fixed_cost)

    def _offer(self, cluster: Cluster, outcome: Outcome) -> Offer:
        job, tables, own = outcome.cell.work.job, outcome.result.tables, self.settings.model.experts_per_token
        by_k, bound = tables["steps"].set_index("k"), self.constants.bound
        steps = bound.steps_to_match(by_k.index, own) if bound else np.where(by_k.index == own, 1, np.nan)
        by_k["hours"] = steps * self.settings.budget_tokens / job.step_tokens * by_k["step_s"] / 3600
        by_k["dollars"] = by_k["hours"] * job.gpus * (cluster.price or np.nan)
        ks = [k for k in self.settings.candidates if k in by_k.index]
        grid = tables["crossover_steps"].set_index(["link_gb_s", "step_tokens", "k"])["step_s"]
        return Offer(cluster, job, self.constants, by_k, ks, grid)

    @cached_property
    def offers(self) -> list[Offer]:
        fitting = (each for each in self.settings.clusters if each.name in self.steps.keys() - self.refusals)
        return [self._offer(cluster, self.steps[cluster.name]) for cluster in fitting]

    @property
    def fastest(self) -> Offer | None:
        timed = (offer for offer in self.offers if offer.best)
        return min(timed, key=lambda offer: offer.best["hours"], default=None)

    @property
    def cheapest(self) -> Offer | None:
        priced = (offer for offer in self.offers if offer.best and offer.cluster.price)
        return min(priced, key=lambda offer: offer.best["dollars"], default=None)
