"""Chooses the length scale, the symmetry penalty and the width weight from bands fitted without each fold."""

import math
from collections.abc import Callable, Sequence
from functools import cache
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.stats import rankdata
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.methods.ksos import conformal
from hwbed.methods.ksos.bands import heights
from hwbed.methods.ksos.dual import Dual, Weights, solve
from hwbed.methods.ksos.kernel import FeatureMap

_TOL = 1e-2  # The objective is nearly flat by then, and folds differ by far more.
_MAX_ITER = 50
_FEATURES_AT_ONCE = {"cpu": 40_000}  # Larger batches overflow the CPU's cache.
FEATURES_ON_A_GPU = 4_000_000
_HSIC_ROWS = 1000
_BOOTSTRAPS = 20
_PERMUTATIONS = 999
_LEVEL = 0.05


def out_of_fold(
    features: Tensor,
    residuals: Tensor,
    penalties: Sequence[float],
    folds: Sequence[Tensor],
    weights: Weights,
    most_features: int | None = None,
) -> Tensor:
    """Return [penalties, n, 2]: each point's bands, fitted without its fold.

    Fits are batched up to `most_features`, by default what suits the device.
    """
    most_features = most_features or _FEATURES_AT_ONCE.get(features.device.type, FEATURES_ON_A_GPU)
    size = len(residuals) - max(map(len, folds))  # A batch needs equal sizes, which costs a point at most.
    kept = [torch.cat([*folds[:index], *folds[index + 1 :]])[:size] for index in range(len(folds))]
    at_once = max(most_features // features.numel(), 1)
    found = residuals.new_empty(len(penalties), len(residuals), 2)
    for symmetric in (False, True):
        alike = [index for index, penalty in enumerate(penalties) if (penalty == math.inf) == symmetric]
        jobs = list(product(alike, range(len(folds))))
        for batch in (jobs[start : start + at_once] for start in range(0, len(jobs), at_once)):
            rows = torch.stack([kept[fold] for _, fold in batch])
            own = None if symmetric else residuals.new_tensor([penalties[index] for index, _ in batch])
            dual = Dual(features[rows], residuals[rows], own, weights)
            solution = solve(dual, tol=_TOL, max_iter=_MAX_ITER)
            for (index, fold), matrices in zip(batch, solution.matrices, strict=True):
                found[index, folds[fold]] = heights(features[folds[fold]], matrices)
    return found


def hsic(u: Floats, v: Floats, shares: Floats) -> Floats:
    """Return tr(GHLH)/n² for the kernel |s| + |t| − |s − t|, with points weighted by each row of `shares`."""
    a, b = np.abs(u[:, None] - u), np.abs(v[:, None] - v)
    mean_a, mean_b = shares @ a, shares @ b
    joint = (shares * (shares @ (a * b) - 2 * mean_a * mean_b)).sum(1)
    return np.asarray(joint + (shares * mean_a).sum(1) * (shares * mean_b).sum(1))


def kruskal_wallis_p(groups: Floats, rng: np.random.Generator) -> float:
    """Return the permutation p-value for rows of equal length, where H rises with the squared rank sums."""
    ranks = rankdata(groups)
    orders = np.vstack([ranks, rng.permuted(np.tile(ranks, (_PERMUTATIONS, 1)), axis=1)])
    spread = np.square(orders.reshape(-1, *groups.shape).sum(2)).sum(1)
    return float((spread >= spread[0]).mean())


def _by_hsic(table: pd.DataFrame, pairs: Sequence[tuple[Floats, Floats]], rng: np.random.Generator) -> int:
    """The paper's, reconstructed: the highest HSIC if the bootstraps differ, else the most symmetric."""
    leaders = table.groupby("penalty")["hsic"].idxmax().tolist()
    samples, n = [pairs[int(row)] for row in leaders], len(pairs[0][0])
    draws = rng.multinomial(n, np.full(n, 1 / n), (len(leaders), _BOOTSTRAPS)) / n
    replicates = np.array([hsic(u, v, shares) for (u, v), shares in zip(samples, draws, strict=True)])
    return int(table["hsic"].argmax() if kruskal_wallis_p(replicates, rng) < _LEVEL else leaders[-1])


class _Candidate(NamedTuple):
    length_scale: float
    penalty: float
    width_weight: float
    width: float
    interval_score: float
    intervals: Floats


def _search(
    tried: Callable[[float, Sequence[float], Weights], list[_Candidate]],
    length_scales: Sequence[float],
    penalties: Sequence[float],
    weights: Sequence[Weights],
) -> list[_Candidate]:
    """Try each length scale at the least width weight. Each larger one gets the best so far, and the next.

    A larger weight makes the bands rougher, as a shorter scale does, so it seldom suits a shorter one.
    """
    found: list[_Candidate] = []
    scales = length_scales
    for weight in weights:
        for scale in scales:
            found += tried(scale, penalties, weight)
        best = length_scales.index(min(found, key=lambda each: each.interval_score).length_scale)
        scales = length_scales[best : best + 2]
    return found


def tune(
    x: Tensor,
    residuals: Tensor,
    *,
    length_scales: Sequence[float],
    penalties: Sequence[float],
    rank: int,
    weights: Sequence[Weights],
    folds: int,
    alpha: float,
    seed: int,
    shrink: bool,
) -> pd.DataFrame:
    """Return a row for each candidate: its out-of-fold figures, and whether each criterion chooses it.

    The length scales and the width weights must rise. Symmetric bands get a search of their own.
    """
    rng, errors = np.random.default_rng(seed), residuals.cpu().numpy()
    order = rng.permutation(len(errors))
    parts, sample = torch.as_tensor(order, device=x.device).tensor_split(folds), order[:_HSIC_ROWS]

    @cache
    def features(scale: float) -> Tensor:
        return FeatureMap.of(x, scale, rank, np.random.default_rng(seed))(x)

    def tried(scale: float, alike: Sequence[float], weight: Weights) -> list[_Candidate]:
        found, made = out_of_fold(features(scale), residuals, alike, parts, weight).cpu().numpy(), []
        for penalty, raw in zip(alike, conformal.around_zero(found), strict=True):
            intervals = conformal.fitted_to(raw, errors, alpha, np.zeros(len(errors)) if shrink else None)
            width, score = (
                np.diff(intervals).mean(),
                conformal.interval_scores(intervals, errors, alpha).mean(),
            )
            made.append(_Candidate(scale, penalty, weight.width, width, score, intervals[sample]))
        return made

    candidates = []
    for symmetric in (False, True):
        if alike := [penalty for penalty in penalties if (penalty == math.inf) == symmetric]:
            candidates += _search(tried, length_scales, alike, weights)
    pairs = [
        (np.diff(each.intervals)[:, 0], np.abs(errors[sample] - each.intervals.mean(1)))
        for each in candidates
    ]
    evenly = np.full((1, len(sample)), 1 / len(sample))
    table = pd.DataFrame(candidates).drop(columns="intervals")
    table["hsic"] = [hsic(*pair, evenly)[0] for pair in pairs]
    table["chosen_by_interval_score"] = table.index == table["interval_score"].argmin()
    table["chosen_by_hsic"] = table.index == _by_hsic(table, pairs, rng)
    return table
