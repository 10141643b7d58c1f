"""Chooses the length scale and the symmetry penalty from bands fitted without each fold."""

import math
from collections.abc import Sequence
from itertools import product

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


def _by_interval_score(table: pd.DataFrame, losses: Floats) -> int:
    """Ours: the best candidate, unless the best of the most symmetric is within a standard error of it."""
    best = int(table["interval_score"].argmin())
    symmetric = int(table["interval_score"].where(table["penalty"] == table["penalty"].max()).argmin())
    excess = losses[symmetric] - losses[best]
    return best if excess.mean() > excess.std(ddof=1) / math.sqrt(len(excess)) else symmetric


def _by_hsic(table: pd.DataFrame, pairs: Sequence[tuple[Floats, Floats]], rng: np.random.Generator) -> int:
    """The paper's, reconstructed: the highest HSIC if the bootstraps differ, else the most symmetric."""
    leaders = table.groupby("penalty")["hsic"].idxmax().tolist()
    samples, n = [pairs[int(row)] for row in leaders], len(pairs[0][0])
    draws = rng.multinomial(n, np.full(n, 1 / n), (len(leaders), _BOOTSTRAPS)) / n
    replicates = np.array([hsic(u, v, shares) for (u, v), shares in zip(samples, draws, strict=True)])
    return int(table["hsic"].argmax() if kruskal_wallis_p(replicates, rng) < _LEVEL else leaders[-1])


def tune(
    x: Tensor,
    residuals: Tensor,
    *,
    length_scales: Sequence[float],
    penalties: Sequence[float],
    rank: int,
    weights: Weights,
    folds: int,
    alpha: float,
    seed: int,
    shrink: bool,
) -> pd.DataFrame:
    """Return a row for each candidate: its out-of-fold figures, and whether each criterion chooses it."""
    rng, errors = np.random.default_rng(seed), residuals.cpu().numpy()
    order = rng.permutation(len(errors))
    parts, sample = torch.as_tensor(order, device=x.device).tensor_split(folds), order[:_HSIC_ROWS]
    evenly = np.full((1, len(sample)), 1 / len(sample))
    rows, losses, pairs = [], [], []
    for length_scale in length_scales:
        features = FeatureMap.of(x, length_scale, rank, np.random.default_rng(seed))(x)
        found = out_of_fold(features, residuals, penalties, parts, weights).cpu().numpy()
        for penalty, raw in zip(penalties, conformal.around_zero(found), strict=True):
            intervals = conformal.fitted_to(raw, errors, alpha, np.zeros(len(errors)) if shrink else None)
            widths = intervals[:, 1] - intervals[:, 0]
            losses.append(conformal.interval_scores(intervals, errors, alpha))
            pairs.append((widths[sample], np.abs(errors - intervals.mean(1))[sample]))
            dependence = hsic(*pairs[-1], evenly)[0]
            rows.append((length_scale, penalty, widths.mean(), losses[-1].mean(), dependence))
    table = pd.DataFrame(rows, columns=["length_scale", "penalty", "width", "interval_score", "hsic"])
    table["chosen_by_interval_score"] = table.index == _by_interval_score(table, np.array(losses))
    table["chosen_by_hsic"] = table.index == _by_hsic(table, pairs, rng)
    return table
