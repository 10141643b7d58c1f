"""Finds the factors that best explain some measurements, once their slopes are known."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from hwbed.core.arrays import Floats
from hwbed.sim.cost.factors import FITTED, Effect, Kin, matching

_DEGREES = 1.5
"""Of Student's distribution, which the misses are taken to follow. Many runs have a flag that we lack."""
_REWEIGHTINGS = 8
_FIRST_NOISE = 0.1
_SMALLEST = 0.005


class Evidence(NamedTuple):
    """Measurements of one kin, as some factors predict them."""

    kin: Kin
    misses: Floats
    """The logarithms of the predicted times over the measured ones."""
    slopes: Floats
    """[misses, FITTED]: of those, against the logarithm of each constant."""
    noise: Floats


class Priors(NamedTuple):
    """The factors that may be found. Means and doubts are of their logarithms, before any measurement."""

    effects: tuple[Effect, ...]
    means: Floats
    doubts: Floats

    def with_factors(self, logarithms: Floats) -> tuple[Effect, ...]:
        """Leave out the factors that barely differ from 1."""
        kept = np.flatnonzero(np.abs(logarithms) >= _SMALLEST)
        return tuple(self.effects[at]._replace(factor=float(f"{np.exp(logarithms[at]):.4g}")) for at in kept)


class Problem(NamedTuple):
    design: Floats
    """[measurements, effects]"""
    targets: Floats
    """What the factors' distance from their means must explain."""
    noise: Floats


def problem_of(evidence: Sequence[Evidence], priors: Priors, at: Floats) -> Problem:
    """`at` has the logarithms of the factors that the evidence was predicted with."""
    covers = np.array(
        [[name in matching(effect.constants) for effect in priors.effects] for name in FITTED], float
    )
    powers = {
        kin: [effect.power(kin) for effect in priors.effects] for kin in {each.kin for each in evidence}
    }
    design = np.concatenate([each.slopes @ covers * powers[each.kin] for each in evidence])
    targets = design @ (at - priors.means) - np.concatenate([each.misses for each in evidence])
    return Problem(design, targets, np.concatenate([each.noise for each in evidence]))


def solve(problem: Problem, priors: Priors, kept: NDArray[np.bool] | slice = slice(None)) -> Floats:
    """Return each factor's logarithm, by ridge regression in which outliers pull little."""
    design, targets, noise = (column[kept] for column in problem)
    design = design * priors.doubts
    # There are fewer measurements than factors, so the system is solved for the measurements.
    covariance, variances = design @ design.T, np.maximum(noise, _FIRST_NOISE) ** 2
    for _ in range(_REWEIGHTINGS):
        pulls = cho_solve(cho_factor(covariance + np.diag(variances)), targets)
        variances = (_DEGREES * noise**2 + (variances * pulls) ** 2) / (_DEGREES + 1)
    return np.asarray(priors.means + priors.doubts * (design.T @ pulls))
