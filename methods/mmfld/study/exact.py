"""The minimisers of the shipped problems, found without running any dynamics.

Each F is (k/2)‖E x − q‖² + E V(x), so μ* ∝ exp(−(k(m − q)·x + V(x))/λ), where m is μ*'s own mean.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import logsumexp, softmax

from hwbed.core.arrays import Floats
from hwbed.methods.mmfld.names import NEAR

_NODES = 64
_ENTRIES = 4


def statistics(points: Floats, margins: Floats, entries: int | None = _ENTRIES) -> Floats:
    """Return [statistics, N]: the first few entries of each point, and its margin."""
    return np.vstack([points.reshape(len(points), -1).T[:entries], margins])


@dataclass(frozen=True)
class Law:
    mean: Floats
    value: float
    """F at the minimiser."""
    near_boundary: float
    levels: Floats
    """[statistics, levels]"""
    below: Floats
    """The probability that each statistic is under each of its levels."""

    def distance(self, points: Floats, margins: Floats) -> float:
        """Return the largest Kolmogorov-Smirnov distance among the statistics, at the levels."""
        ordered = np.sort(statistics(points, margins))
        counts = [np.searchsorted(row, levels) for row, levels in zip(ordered, self.levels, strict=True)]
        return float(np.abs(np.array(counts) / len(points) - self.below).max())


def _solve(
    points: Floats, log_weights: Floats, target: Floats, stiffness: float, temperature: float
) -> tuple[Floats, Floats]:
    """Return the tilt k(m − q)/λ and the points' probabilities, by minimising the convex dual."""
    offsets, softness = (points - target).reshape(len(points), -1), temperature / stiffness

    def dual(tilt: Floats) -> tuple[float, Floats]:
        logs = log_weights - offsets @ tilt
        return float(logsumexp(logs) + softness * tilt @ tilt / 2), softness * tilt - softmax(logs) @ offsets

    found = minimize(dual, np.zeros(offsets.shape[1]), jac=True, method="BFGS", options={"gtol": 1e-8})
    if np.abs(found.jac).max() > 1e-6:
        raise ArithmeticError(f"the exact solution was not found: {found.message}")
    return found.x, softmax(log_weights - offsets @ found.x)


def simplex_law(target: Floats, temperature: float, barrier: float) -> Law:
    """Solve F = ‖E x − q‖² − β E Σ log xᵢ on three coordinates, by Gauss-Legendre quadrature."""
    nodes, weights = np.polynomial.legendre.leggauss(_NODES)
    a, b = (each.ravel() for each in np.meshgrid((nodes + 1) / 2, (nodes + 1) / 2))
    triangle = np.column_stack([a, (1 - a) * b, (1 - a) * (1 - b)])
    log_areas = np.log(np.outer(weights, weights).ravel() * (1 - a))

    def rule(lower: Floats) -> tuple[Floats, Floats]:
        """Return nodes and log weights for x ≥ lower, which is a smaller triangle."""
        side = 1 - lower.sum()
        x = lower + side * triangle
        return x, log_areas + 2 * np.log(side) + np.log(x) @ np.full(3, barrier / temperature)

    def log_mass(lower: Floats) -> float:
        x, logs = rule(lower)
        return float(logsumexp(logs - x @ tilt))

    tilt, chances = _solve(*rule(np.zeros(3)), target, 2, temperature)
    whole, mean = log_mass(np.zeros(3)), chances @ triangle
    shares = np.concatenate([np.geomspace(1e-8, 0.005, 8), np.linspace(0.01, 0.99, 99)])
    corners = np.vstack([np.eye(3), np.full(3, 1 / 3)])
    value = float(((mean - target) ** 2).sum() - barrier * chances @ np.log(triangle).sum(1))
    near_boundary = float(-np.expm1(log_mass(np.full(3, NEAR)) - whole))
    below = -np.expm1([[log_mass(share * corner) - whole for share in shares] for corner in corners])
    return Law(mean, value, near_boundary, np.outer(corners.max(1), shares), below)


def weighted_law(
    uniform: Floats, margin: Callable[[Floats], Floats], target: Floats, temperature: float, ridge: float
) -> Law:
    """Solve F = ½‖E x − q‖² + (ridge/2) E‖x‖², by weighting uniform draws."""
    potential = ridge / 2 * (uniform.reshape(len(uniform), -1) ** 2).sum(1)
    _, chances = _solve(uniform, -potential / temperature, target, 1, temperature)
    mean, margins = np.tensordot(chances, uniform, 1), margin(uniform)
    shares, values = np.linspace(0.001, 0.999, 200), statistics(uniform, margins)
    levels = [np.interp(shares, chances[row.argsort()].cumsum(), np.sort(row)) for row in values]
    value = float(((mean - target) ** 2).sum() / 2 + chances @ potential)
    near_boundary = float(chances[margins < NEAR].sum())
    return Law(mean, value, near_boundary, np.array(levels), np.tile(shares, (len(values), 1)))
