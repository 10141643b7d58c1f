"""Finds the factors that best explain the runs, once their slopes are known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from hwbed.core.arrays import Floats
from hwbed.serving.accuracy.priors import Prior
from hwbed.serving.accuracy.sensitivity import Linearised
from hwbed.sim.cost.factors import FITTED, Effect, Kin, matching

_NOISE = np.array([0.07, 0.07, 0.2])
"""What the model is expected to miss a run by, in each fitted metric, beyond its family's own offset."""
_FAMILY_OFFSETS = np.array([0.08, 0.08, 0.2])
"""What a family's host and flags add to all its runs. The fit allows for these, and keeps none."""
_REWEIGHTINGS = 6
_SMALLEST = 0.005


class Problem(NamedTuple):
    """A row for each measured metric of each run."""

    design: Floats
    """[rows, priors]: the slope against each prior's logarithm, times its doubt."""
    targets: Floats
    families: NDArray[np.int64]
    metrics: NDArray[np.int64]


def problem_of(
    runs: Sequence[Linearised],
    kins: Sequence[Kin],
    families: Sequence[int],
    priors: Sequence[Prior],
    at: Floats,
) -> Problem:
    """`at` has the logarithms of the factors that the runs were replayed with."""
    covers = np.array([[name in matching(effect.constants) for effect, _ in priors] for name in FITTED])
    powers = {kin: np.array([effect.power(kin) for effect, _ in priors]) for kin in set(kins)}
    design = np.concatenate([run.slopes @ covers * powers[kin] for run, kin in zip(runs, kins, strict=True)])
    targets = design @ at - np.concatenate([run.misses for run in runs])
    known, doubts = np.isfinite(targets), np.array([doubt for _, doubt in priors])
    metrics = np.tile(np.arange(len(_NOISE)), len(runs))
    return Problem(
        (design * doubts)[known], targets[known], np.repeat(families, len(_NOISE))[known], metrics[known]
    )


def solve(problem: Problem, priors: Sequence[Prior], kept: NDArray[np.bool]) -> Floats:
    """Return each prior's logarithm, by ridge regression with Student's weights, so that outliers pull little."""
    design, targets, families, metrics = (column[kept] for column in problem)
    # Throughput and TPOT share one offset, and TTFT has another.
    groups = np.unique(2 * families + (metrics == 2), return_inverse=True)[1]
    offsets = np.eye(groups.max() + 1)[groups] * _FAMILY_OFFSETS[metrics, None]
    used = np.flatnonzero(design.any(0))
    design, noise = np.hstack([design[:, used], offsets]), _NOISE[metrics]
    weights = 1 / noise
    for _ in range(_REWEIGHTINGS):
        scaled = design * weights[:, None]
        normal = scaled.T @ scaled + np.eye(design.shape[1])
        found = cho_solve(cho_factor(normal), scaled.T @ (targets * weights))
        weights = np.sqrt(4 / (3 + ((targets - design @ found) / noise) ** 2)) / noise
    logarithms = np.zeros(len(priors))
    logarithms[used] = found[: len(used)]
    return logarithms * [doubt for _, doubt in priors]


def effects_of(priors: Sequence[Prior], logarithms: Floats) -> tuple[Effect, ...]:
    """Leave out the factors that barely differ from 1."""
    pairs = zip(priors, logarithms, strict=True)
    return tuple(
        it._replace(factor=round(float(np.exp(log)), 3)) for (it, _), log in pairs if abs(log) >= _SMALLEST
    )
