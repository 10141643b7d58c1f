"""Solves the kSoS bands' dual, for a batch of problems at once.

A band is f(x) = φ(x)ᵀAφ(x), with A positive semidefinite and ‖φ‖ = 1. The primal minimises

    (b/n) Σᵢ (f_lo + f_up)(xᵢ) + Σ_A (λ₁ tr A + λ₂‖A‖²) + λ_p Σᵢ (f_lo − f_up)²(xᵢ)

subject to −f_lo(xᵢ) ≤ rᵢ ≤ f_up(xᵢ). Bands are nonnegative, so only the side that rᵢ is on can bind. The dual
thus has one multiplier gᵢ ≥ 0 a point, and a free aᵢ for the penalty. It maximises

    g·|r| − ‖a‖²/(4λ_p) − λ₂ Σ_A ‖A‖²,   A = [Σᵢ wᵢ φᵢφᵢᵀ − λ₁I]₊ / (2λ₂),   wᵢ = gᵢ[on this side] − b/n ∓ aᵢ.

We take primal-dual interior-point steps in g, with the semismooth derivative of [·]₊. The trace keeps the
rank of A at a few, so the Hessian is JJᵀ for a thin J, and a step is linear in n by Woodbury's identity.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_TO_BOUNDARY = 0.99
_LEAST_CENTRING = 0.1
_BACKTRACKS = 30


@dataclass(frozen=True)
class Weights:
    """The objective's b, λ₁ and λ₂."""

    width: float = 10.0
    trace: float = 1.0
    frobenius: float = 1.0


@dataclass(frozen=True)
class Solution:
    matrices: Tensor
    """[batch, sides, rank, rank]. They are feasible."""
    primal: Tensor
    """The objective at `matrices`."""
    dual: Tensor
    violation: Tensor
    """The dual's own bands missed a residual by this much, so `matrices` has this times I added."""
    iterations: int

    @property
    def gap(self) -> Tensor:
        return (self.primal - self.dual) / self.primal


@dataclass(frozen=True)
class Point:
    """A point of the dual, with the bands that it gives."""

    g: Tensor  # [batch, n]
    a: Tensor  # [batch, n]
    spectrum: Tensor  # [batch, sides, rank], rising: A's eigenvalues before the negative ones are zeroed
    basis: Tensor  # [batch, sides, rank, rank]
    rotated: Tensor  # [batch, sides, rank, n]: the features in that basis
    bands: Tensor  # [batch, sides, n]
    value: Tensor  # [batch]


class Dual:
    """Takes features [batch, n, rank], residuals [batch, n] and penalties [batch].

    Without penalties the bands are symmetric: one serves both sides, and is counted twice.
    """

    def __init__(
        self, features: Tensor, residuals: Tensor, penalties: Tensor | None, weights: Weights
    ) -> None:
        self.features, self.sizes, self.weights = features[:, None], residuals.abs(), weights
        self.n = residuals.shape[1]
        if penalties is None:
            self.on_side = torch.ones_like(residuals)[:, None]  # [batch, sides, n]
            self.signs = residuals.new_zeros(1, 1)
            self.coupling = residuals.new_zeros(len(residuals), 1)
        else:
            self.on_side = torch.stack([residuals < 0, residuals >= 0], 1).to(residuals)
            self.signs = residuals.new_tensor([[-1], [1]])
            self.coupling = 2 * penalties[:, None]
        self.sides = len(self.signs)
        self.inverse_coupling = torch.where(self.coupling > 0, 1 / self.coupling, 0)  # At 0, a stays 0.

    def _own(self, bands: Tensor) -> Tensor:
        return (self.on_side * bands).sum(1)

    def _asymmetry(self, bands: Tensor) -> Tensor:
        return bands[:, 0] - bands[:, -1]

    def _to_sides(self, g: Tensor, a: Tensor) -> Tensor:
        return self.on_side * g[:, None] + self.signs * a[:, None]

    def at(self, g: Tensor, a: Tensor) -> Point:
        w = self._to_sides(g, a) - self.weights.width / self.n
        spectrum, basis = torch.linalg.eigh(self.features.mT @ (w[..., None] * self.features))
        spectrum = (spectrum - self.weights.trace) / (2 * self.weights.frobenius)
        kept, rotated = spectrum.clamp(min=0), basis.mT @ self.features.mT
        value = (g * self.sizes - a * a * self.inverse_coupling / 2).sum(1)
        value -= self.weights.frobenius * kept.square().sum((1, 2))
        return Point(g, a, spectrum, basis, rotated, (kept[:, :, None] @ rotated.square())[:, :, 0], value)

    def start(self) -> Point:
        total = 2 * self.weights.width + 4 * self.weights.trace + 16 * self.weights.frobenius
        return self.at(torch.full_like(self.sizes, total / self.n), torch.zeros_like(self.sizes))

    def solution(self, point: Point, iterations: int) -> Solution:
        violation = (self.sizes - self._own(point.bands)).amax(1).clamp(min=0)
        lift = violation[:, None, None]
        spectrum, weights = point.spectrum.clamp(min=0) + lift, self.weights
        primal = (weights.trace * spectrum + weights.frobenius * spectrum.square()).sum((1, 2))
        primal += weights.width * (point.bands + lift).mean(2).sum(1)
        primal += (self.coupling / 2 * self._asymmetry(point.bands).square()).sum(1)
        matrices = (point.basis * spectrum[:, :, None]) @ point.basis.mT
        dual = point.value * 2 / self.sides
        return Solution(matrices, primal * 2 / self.sides, dual, violation, iterations)

    def _hessian_factor(self, point: Point, top: int) -> Tensor:
        """Return Jᵀ [batch, sides, pairs, n]. A change in w changes the bands by JJᵀ times it.

        A pair is two eigenvectors, one of them among the `top`. Between the others, [·]₊ has no slope.
        """
        rank, rotated = point.spectrum.shape[-1], point.rotated
        pairs = torch.tril_indices(rank, rank, device=rotated.device)
        first, second = pairs[:, (rank - top) * (rank - top + 1) // 2 :]
        one, other = point.spectrum[..., first], point.spectrum[..., second]
        slopes = (one.clamp(min=0) + other.clamp(min=0)) / (one.abs() + other.abs() + 1e-300)
        scales = (slopes / self.weights.frobenius / (1 + (first == second))).sqrt()
        return rotated.index_select(2, first).mul_(rotated.index_select(2, second)).mul_(scales[..., None])

    def direction(
        self, point: Point, slack: Tensor, barrier: Tensor, top: int
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return Newton's changes to g, a and the slack. No A may have a rank above `top`."""
        factor, ratio = self._hessian_factor(point, top), point.g / slack
        excess = self._own(point.bands) - self.sizes
        g_pull = barrier / slack - ratio * excess
        a_pull = self.coupling * self._asymmetry(point.bands) - point.a
        curvature = self.on_side * ratio[:, None] + self.coupling[..., None]
        blocks = (curvature[:, :, None] * factor) @ factor.mT
        system = blocks[:, 0]
        if self.sides == 2:
            across = -self.coupling[..., None] * (factor[:, 1] @ factor[:, 0].mT)
            system = torch.cat([torch.cat([system, across.mT], 2), torch.cat([across, blocks[:, 1]], 2)], 1)
        system.diagonal(dim1=1, dim2=2).add_(1)
        pull = (factor @ self._to_sides(g_pull, a_pull)[..., None]).reshape(len(factor), -1, 1)
        lower, failed = torch.linalg.cholesky_ex(system)
        half = torch.linalg.solve_triangular(lower, pull, upper=False)
        solved = torch.linalg.solve_triangular(lower.mT, half, upper=True)
        change = (solved.reshape(len(factor), self.sides, 1, -1) @ factor)[:, :, 0]
        own = self._own(change)
        moves = g_pull - ratio * own, a_pull + self.coupling * self._asymmetry(change), excess + own - slack
        dg, da, dslack = (torch.where(failed[:, None] == 0, move, 0) for move in moves)
        return dg, da, dslack

    def climb(self, point: Point, dg: Tensor, da: Tensor, barrier: Tensor) -> tuple[Point, Tensor]:
        """Backtrack until the dual with its barrier rises. Return the point and the step [batch, 1]."""

        def merit(at: Point) -> Tensor:
            return at.value[:, None] + barrier * at.g.log().sum(1, keepdim=True)

        g_slope = self.sizes - self._own(point.bands) + barrier / point.g
        a_slope = self._asymmetry(point.bands) - point.a * self.inverse_coupling
        slope = (dg * g_slope + da * a_slope).sum(1, keepdim=True)
        before, step = merit(point), _longest_step(point.g, dg)
        for _ in range(_BACKTRACKS):
            moved = self.at(point.g + step * dg, point.a + step * da)
            short = merit(moved) < before + 0.01 * step * slope - 1e-12 * before.abs()
            if not short.any():
                break
            step = torch.where(short, 0.4 * step, step)
        return moved, step


def _longest_step(values: Tensor, change: Tensor) -> Tensor:
    return _TO_BOUNDARY / (-change / values).amax(1, keepdim=True).clamp(min=_TO_BOUNDARY)


def solve(dual: Dual, *, tol: float, max_iter: int) -> Solution:
    """Stop once every relative gap is below `tol`, or after `max_iter` steps."""
    point = dual.start()
    slack, step = torch.ones_like(point.g), torch.full_like(point.g[:, :1], 0.5)
    for iteration in range(max_iter):
        found = dual.solution(point, iteration)
        unsolved = (found.gap >= tol)[:, None]
        left, rank = torch.stack([unsolved.sum(), (point.spectrum > 0).sum(2).max()]).tolist()
        if not left:
            return found
        barrier = (point.g * slack).mean(1, keepdim=True) * (1 - step).square().clamp(min=_LEAST_CENTRING)
        barrier = barrier.maximum(tol * point.value[:, None] / (20 * dual.n))  # Less only harms conditioning.
        dg, da, dslack = (move * unsolved for move in dual.direction(point, slack, barrier, max(rank, 1)))
        longest = _longest_step(point.g, dg)
        point, step = dual.climb(point, dg, da, barrier)
        slack_step = _longest_step(slack, dslack) * step / longest
        slack, step = slack + slack_step * dslack, step.minimum(slack_step)
    return dual.solution(point, max_iter)
