"""Fits the bound's constants to runs, checks them on each K left out, and chooses learning rates.

Runs are a table with `k`, `steps`, `seed`, `rate`, and `gradient`, `loss` or both. A run that
diverged has infinite values.
"""

import math
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.claims import FEWEST_FOR_MEAN, Evidence, mean_of
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.moe.bound import Bound, require_top_k

QUANTITIES = ("gradient", "loss")
RATES = ("shared", "tuned")
FEWEST_KS = 3
_FEWEST_KS_FOR_ROUTING = 4
_A, _B, _FLOOR, _ROUTING = range(4)
"""The columns of the terms that are fitted."""
_RESAMPLES = 200
_Interval = tuple[float, float] | None
_TELLING = 0.8
"""K clearly explains the runs if a fit's error is under this share of the error of ignoring K."""


@dataclass(frozen=True)
class Fit:
    """The bound's constants as fitted to runs, and how well they predict. Made by `fit_bound`."""

    bound: Bound
    quantity: str
    floor: float
    """The loss that no number of steps removes. 0 for the gradient."""
    points: pd.DataFrame
    """By `k` and `steps`: the `observed` mean, the `fitted` one, and that predicted with its K `held_out`."""
    held_out_error: float
    """The mean error of those predictions, relative to what lies above the floor."""
    blind_error: float
    """The same when K is ignored. A fit that does not beat this has learnt nothing about K."""
    ratio_interval: _Interval
    """The 95% interval of (b + r)/a, by resampling seeds. None with fewer than three."""
    ratio_spread: tuple[float, float]
    """Its least and greatest value when one K is left out."""
    advantage: Evidence
    """`blind_error` less `held_out_error`, by the jackknife over seeds."""
    misfit: str
    """How another form fits these runs far better, if one does. Then K* does not follow from them."""

    @property
    def advantage_interval(self) -> _Interval:
        """The 95% interval of `advantage`, or None with too few seeds."""
        return None if math.isnan(self.advantage.low) else (self.advantage.low, self.advantage.high)

    @property
    def knows_k(self) -> bool:
        """Whether the fit predicts a held-out K better than one that ignores K."""
        return self.bound.scale > 0 and self.held_out_error < self.blind_error

    @property
    def is_telling(self) -> bool:
        """Whether it does so clearly: with under 80% of the error."""
        return self.knows_k and self.held_out_error < _TELLING * self.blind_error

    @property
    def failure(self) -> str:
        """Why no K* follows from these constants. It is empty if they pass their checks."""
        if not self.is_telling:
            errors = f"{self.held_out_error:.1%} off, against {self.blind_error:.1%}"
            return f"the bound predicts a held-out K little or no better than ignoring K does ({errors})"
        return self.misfit and f"the runs do not have the bound's form, since {self.misfit}"


def noise_ratio(bound: Bound) -> float:
    """Return (b + r)/a, which is all that matters while K is far below M."""
    return bound.scale / bound.experts


def choose_rates(runs: pd.DataFrame, rates: str) -> pd.DataFrame:
    """Keep one learning rate for all runs (shared), or one for each K and length (tuned).

    The best has the lowest mean log loss, and never diverged where it is used. Runs have the same
    length if they have the same `budget`, or without that column the same `steps`.
    """
    require_choice("choice of rates", rates, RATES)
    length = runs["budget"] if "budget" in runs else runs["steps"]
    # Logs of unequal length are compared where every rate has a value.
    scores = np.log(runs["loss" if "loss" in runs else "gradient"])
    table: Any = pd.Series(scores).groupby([runs["k"], length, runs["rate"]]).mean().unstack("rate")
    if rates == "tuned":
        best = table.idxmin(axis=1)[np.isfinite(table.min(axis=1))]
        wanted = best.reindex(pd.MultiIndex.from_arrays([runs["k"], length])).to_numpy()
    else:
        usable = table.loc[:, table.groupby("k").count().all() & ~np.isinf(table).any()].dropna()
        if usable.empty:
            problem = "no learning rate was run as long at every K without diverging, so none can be shared."
            raise InputError(f"{problem} Add a lower rate, or set fit_rates to tuned.")
        wanted = usable.mean().idxmin()
    return runs[runs["rate"].eq(wanted)]


def _solve(terms: Floats, values: Floats) -> Floats:
    """Return the coefficients, none negative, with the least squared relative error."""
    from scipy.optimize import nnls

    weighted = terms / values[:, None]
    norms = np.linalg.norm(weighted, axis=0)
    norms[norms == 0] = 1
    return np.asarray(nnls(weighted / norms, np.ones(len(values)))[0] / norms)


def _ratio(solution: Floats) -> float:
    return float((solution[_B] + solution[_ROUTING]) / solution[_A]) if solution[_A] else math.inf


def _held_out(terms: Floats, values: Floats, ks: Floats) -> Floats:
    predicted = np.empty(len(values))
    for out in (ks == k for k in np.unique(ks)):
        predicted[out] = terms[out] @ _solve(terms[~out], values[~out])
    return predicted


def _errors(terms: Floats, values: Floats, ks: Floats) -> tuple[float, float]:
    """Return the mean relative error on held-out K, with b and without."""
    solution = _solve(terms, values)
    falling = np.maximum(terms @ solution - solution[_FLOOR] if terms[0, _FLOOR] else values, 1e-300)
    own, blind = (
        np.abs((_held_out(t, values, ks) - values) / falling).mean() for t in (terms, terms * [1, 0, 1, 0])
    )
    return float(own), float(blind)


def _misfit(terms: Floats, values: Floats, ks: Floats, steps: Floats) -> str:
    """A held-out K can be predicted well by a form whose trend in T is wrong, and K* rests on that trend."""

    def residual(tried: Floats) -> float:
        return float(np.linalg.norm(tried @ _solve(tried, values) / values - 1))

    def with_power(power: float) -> Floats:
        return np.where(np.arange(4) == _FLOOR, terms, terms * steps[:, None] ** (0.5 - power))

    power = min(np.arange(31) / 20, key=lambda power: residual(with_power(power)))
    rivals = {f"they fall as T^-{power:g}, not as the bound's T^-0.5": residual(with_power(power))}
    if terms[0, _FLOOR]:
        rivals["their floor depends on K"] = residual(np.column_stack([terms, 1 / ks]))
    best = min(rivals, key=rivals.__getitem__)
    return best if len(values) > 5 and residual(terms) > max(2 * rivals[best], 1e-6) else ""


def fit_bound(runs: pd.DataFrame, experts: int, quantity: str | None = None, seed: int = 0) -> Fit:
    """Fit the bound to the mean squared gradient, or that plus a floor to the loss.

    The theory bounds the gradient alone, so that is the default, unless K explains little of it and clearly
    explains the loss. The routing term is kept only if it clearly helps on a held-out K. Give one learning
    rate for each K and step count, and read `Fit.failure` before you use the bound.
    """
    if quantity is not None:
        return _fit(runs, experts, quantity, seed)
    if "gradient" not in runs and "loss" in runs:
        return _fit(runs, experts, "loss", seed)
    gradient = _fit(runs, experts, "gradient", seed)
    if gradient.failure:
        with suppress(InputError):  # The runs allow no fit to the loss.
            loss = _fit(runs, experts, "loss", seed)
            if not loss.failure or (loss.is_telling and not gradient.is_telling):
                return loss
    return gradient


def _terms(ks: Floats, steps: Floats, values: Floats, experts: int, *, floor: bool) -> Floats:
    """The routing term is nearly b's while K is far below M, so few runs can tell the two apart."""
    sparsity, fall = experts / ks, steps**-0.5
    full = np.column_stack([fall, sparsity * fall, np.full(len(ks), floor), (sparsity - 1 / sparsity) * fall])
    plain: Floats = full * (np.arange(4) != _ROUTING)
    if len(set(ks)) < _FEWEST_KS_FOR_ROUTING:
        return plain
    with_routing, without = (_errors(terms, values, ks)[0] for terms in (full, plain))
    return full if with_routing < _TELLING * without - 1e-9 else plain


def _fit(runs: pd.DataFrame, experts: int, quantity: str, seed: int) -> Fit:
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
    terms = _terms(ks, steps, values, experts, floor=quantity == "loss")
    a, b, floor, routing = solution = _solve(terms, values)
    if (terms @ solution - floor).max() < 1e-9 * floor:
        raise InputError("the loss does not fall with the steps, so it says nothing of the bound.")
    points = points.assign(fitted=terms @ solution, held_out=_held_out(terms, values, ks))
    # With r alone the bound would be 0 at K = M.
    bound = Bound(float(a), float(b if a + b else 1e-9 * routing), experts, float(routing))
    ratios = [_ratio(_solve(terms[ks != k], values[ks != k])) for k in np.unique(ks)]
    return Fit(
        bound,
        quantity,
        float(floor),
        points,
        *_errors(terms, values, ks),
        _ratio_interval(terms, by_seed.to_numpy(), ks, np.random.default_rng(seed)),
        (min(ratios), max(ratios)),
        _advantage(terms, by_seed.to_numpy(), ks),
        _misfit(terms, values, ks, steps),
    )


def _weighted(
    terms: Floats, by_seed: Floats, ks: Floats, weights: Floats
) -> tuple[Floats, Floats, Floats] | None:
    """Return the terms, means and K of the points that these seeds have, unless too few K are left."""
    runs = ~np.isnan(by_seed) @ weights
    kept = runs > 0
    if len(set(ks[kept])) < FEWEST_KS:
        return None
    return terms[kept], (np.nan_to_num(by_seed) @ weights)[kept] / runs[kept], ks[kept]


def _ratio_interval(terms: Floats, by_seed: Floats, ks: Floats, rng: np.random.Generator) -> _Interval:
    count, ratios = by_seed.shape[1], []
    if count < FEWEST_FOR_MEAN:
        return None
    for draws in rng.multinomial(count, np.full(count, 1 / count), _RESAMPLES):
        if points := _weighted(terms, by_seed, ks, draws):
            ratios.append(_ratio(_solve(*points[:2])))
    # Where every run has a seed of its own, most resamples lose a K, and the rest are no test.
    if len(ratios) < 0.9 * _RESAMPLES:
        return None
    low, high = np.quantile(ratios, [0.025, 0.975], method="nearest").tolist()
    return low, high


def _advantage(terms: Floats, by_seed: Floats, ks: Floats) -> Evidence:
    count, found = by_seed.shape[1], []
    for weights in (np.ones(count), *(1 - np.eye(count))):
        if points := _weighted(terms, by_seed, ks, weights):
            own, blind = _errors(*points)
            found.append(blind - own)
    whole, *without_one = found
    repeats = int((~np.isnan(by_seed)).sum(axis=1).min())
    if repeats < FEWEST_FOR_MEAN:
        return Evidence(whole, math.nan, math.nan, repeats)
    # The pseudo-values give the spread. Their mean is a poor centre for an error that has kinks.
    return mean_of(whole + (count - 1) * (np.mean(without_one) - np.array(without_one)))
