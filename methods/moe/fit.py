"""Fits the bound's constants to runs, checks them on each K left out, and chooses learning rates.

Runs are a table with `k`, `steps`, `seed`, `rate`, and `gradient`, `loss` or both. A run that
diverged has infinite values.
"""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError, require_choice
from hwbed.methods.moe.bound import Bound, Floats, require_top_k

QUANTITIES = ("gradient", "loss")
RATES = ("shared", "tuned")
FEWEST_KS = 3
_RESAMPLES = 400


@dataclass(frozen=True)
class Fit:
    bound: Bound
    quantity: str
    floor: float
    """The loss that no number of steps removes. 0 for the gradient."""
    points: pd.DataFrame
    """By `k` and `steps`: the `observed` mean, what is `fitted`, and what is predicted with that K `held_out`."""
    held_out_error: float
    """The mean relative error of those predictions."""
    blind_error: float
    """The same with b = 0, when K has no effect. A fit that does not beat this has learnt nothing about K."""
    ratio_interval: tuple[float, float] | None
    """The 95% interval of b/a, by resampling seeds. None with fewer than three."""

    @property
    def knows_k(self) -> bool:
        return self.bound.b > 0 and self.held_out_error < self.blind_error


def noise_ratio(a: float, b: float) -> float:
    return b / a if a else math.inf


def choose_rates(runs: pd.DataFrame, rates: str) -> pd.DataFrame:
    """Keep one learning rate for all runs (shared), or one for each K and length (tuned).

    The best has the lowest mean log loss. It must have been tried, and not diverged, wherever it is used.
    """
    require_choice("choice of rates", rates, RATES)
    length = runs["budget"] if "budget" in runs else runs["steps"]
    # Logs of unequal length are compared where every rate has a value.
    scores = np.log(runs["loss" if "loss" in runs else "gradient"])
    table = pd.Series(scores).groupby([runs["k"], length, runs["rate"]]).mean().unstack("rate")
    if rates == "tuned":
        best = table.idxmin(axis=1)[np.isfinite(table.min(axis=1))]
        return runs[best.reindex(pd.MultiIndex.from_arrays([runs["k"], length])).to_numpy() == runs["rate"]]
    usable = table.loc[:, table.groupby("k").count().all() & ~np.isinf(table).any()]
    if usable.dropna().empty:
        problem = "no learning rate was run at every K without diverging, so none can be shared."
        raise InputError(f"{problem} Add a lower rate, or set fit_rates to tuned.")
    return runs[runs["rate"] == usable.dropna().mean().idxmin()]


def _solve(terms: Floats, values: Floats) -> Floats:
    """Return the coefficients, none negative, with the least squared relative error."""
    from scipy.optimize import nnls

    weighted = terms / values[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    norms[norms == 0] = 1
    return np.asarray(nnls(weighted / norms, np.ones(len(values)))[0] / norms)


def _held_out(terms: Floats, values: Floats, ks: Floats) -> Floats:
    predicted = np.empty(len(values))
    for out in (ks == k for k in np.unique(ks)):
        predicted[out] = terms[out] @ _solve(terms[~out], values[~out])
    return predicted


def fit_bound(runs: pd.DataFrame, experts: int, quantity: str = "gradient", seed: int = 0) -> Fit:
    """Fit (a + bM/K)/√T to the mean squared gradient, or that plus a floor to the loss.

    The theory bounds the gradient alone. Give one learning rate for each K and step count.
    """
    require_choice("quantity", quantity, QUANTITIES)
    if missing := [name for name in ("k", "steps", quantity) if name not in runs]:
        raise InputError(f"the runs have no {missing[0]} column.")
    given = runs[["k", "steps", quantity]].to_numpy(float)
    if not (np.isfinite(given) & (given > 0)).all():
        raise InputError(f"every k, steps and {quantity} must be finite and above 0.")
    if runs["k"].nunique() < FEWEST_KS:
        problem = f"a fit needs runs at {FEWEST_KS} values of K or more, so that one can be held out"
        raise InputError(f"{problem}; got {runs['k'].nunique()}.")
    for extreme in (runs["k"].min(), runs["k"].max()):
        require_top_k(extreme, experts)
    if quantity == "loss" and runs["steps"].nunique() < 2:
        raise InputError("a fit to the loss needs two step counts or more, to tell its floor from a.")
    seeds = runs.get("seed", 0 * runs["k"])
    by_seed = runs[quantity].groupby([runs["k"], runs["steps"], seeds]).mean().unstack()
    points = by_seed.mean(axis=1).rename("observed").reset_index()
    ks, steps, values = points.to_numpy(float).T
    terms = np.column_stack([steps**-0.5, experts / ks * steps**-0.5, np.full(len(ks), quantity == "loss")])
    a, b, floor = solution = _solve(terms, values)
    if (terms[:, :2] @ solution[:2]).max() < 1e-9 * floor:
        raise InputError("the loss does not fall with the steps, so it says nothing of the bound.")
    points = points.assign(fitted=terms @ solution, held_out=_held_out(terms, values, ks))
    blind = _held_out(terms * [1, 0, 1], values, ks)
    errors = [float(np.abs(each / values - 1).mean()) for each in (points["held_out"].to_numpy(), blind)]
    interval = _ratio_interval(terms, by_seed.to_numpy(), np.random.default_rng(seed))
    return Fit(Bound(float(a), float(b), experts), quantity, float(floor), points, *errors[:2], interval)


def _ratio_interval(terms: Floats, by_seed: Floats, rng: np.random.Generator) -> tuple[float, float] | None:
    if (count := by_seed.shape[1]) < 3:
        return None
    ratios = []
    for draws in rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES):
        runs = ~np.isnan(by_seed) @ draws
        means = (np.nan_to_num(by_seed) @ draws)[runs > 0] / runs[runs > 0]
        ratios.append(noise_ratio(*_solve(terms[runs > 0], means)[:2]))
    low, high = np.quantile(ratios, [0.025, 0.975], method="nearest")
    return float(low), float(high)
