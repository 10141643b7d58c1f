"""The convergence bound of top-K training, and the K that minimises it.

Zhu et al., "Rethinking Convergence in MoE Training: The Role of Routing Sparsity" (ICML 2026), bound the mean
squared gradient after T steps with K of M experts by ((Z₁ + Z₃(1 − K/M))(1 + M/K) + Z₂)/√T. Z₁ is from the
initial gap, Z₂ from gradient noise, and Z₃ from tokens that switch experts. We have that form from a third
party's reading of the paper. With a = Z₁ + Z₂, b = Z₁ and r = Z₃, it is (a + bM/K + r(M/K − K/M))/√T.
The closed forms are ours.
"""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, Key

PAPER_K, PAPER_EXPERTS = 2, 16


def require_top_k(k: float, experts: int, key: Key = ()) -> None:
    if not 1 <= k <= experts:
        raise InputError(f"K must be from 1 to the {experts} experts of a layer (M); got {k:g}.", key=key)


def _checked(name: str, values: ArrayLike, *, zero: bool = False) -> Floats:
    array = np.asarray(values, float)
    if (wrong := ~np.isfinite(array) | (array < 0 if zero else array <= 0)).any():
        rule = "0 or more" if zero else "above 0"
        raise InputError(f"{name} must be finite and {rule}; got {array[wrong][0]:g}.")
    return array


@dataclass(frozen=True)
class Bound:
    """(a + bM/K + r(M/K − K/M))/√T, for M `experts` and r = `routing`. Only their ratios decide the best K.

    A FLOP `budget` and the `fixed_cost` of a step are in units of one expert's FLOPs in a step.
    """

    a: float
    b: float
    experts: int
    routing: float = 0

    def __post_init__(self) -> None:
        _checked("each of a, b and routing", (self.a, self.b, self.routing), zero=True)
        if not self.a + self.b:
            raise InputError("a and b cannot both be 0.")
        if not isinstance(self.experts, Integral) or self.experts < 1:
            raise InputError(f"experts must be a whole number above 0; got {self.experts}.")

    @classmethod
    def from_paper(cls, experts: int) -> Self:
        """Return the bound whose b/a gives the paper's result on language: K* = 2 at M = 16."""
        return cls(PAPER_EXPERTS / PAPER_K, 1, experts)

    @property
    def scale(self) -> float:
        """s = (b + r)M/a. Without r and a fixed cost, it is the best K before clipping."""
        return (self.b + self.routing) * self.experts / self.a if self.a else math.inf

    @property
    def convex_up_to(self) -> float:
        """With no fixed cost, `at_flops` is convex in K up to here, and concave after. Without r it is 3s."""
        falling = (self.b + self.routing) * self.experts
        root = math.sqrt(self.a**2 + 36 * falling * self.routing / self.experts)
        return 6 * falling / (self.a + root) if root else math.inf

    def at_steps(self, k: ArrayLike, steps: ArrayLike) -> Floats:
        """Return the bound after `steps` at each `k`."""
        ks = np.asarray(k, float)
        for extreme in (ks.min(), ks.max()):
            require_top_k(extreme, self.experts)
        sparsity = self.experts / ks
        factor = self.a + self.b * sparsity + self.routing * (sparsity - 1 / sparsity)
        return np.asarray(factor / np.sqrt(_checked("steps", steps)))

    def at_flops(self, k: ArrayLike, budget: float, fixed_cost: float = 0) -> Floats:
        """Return the bound at each `k`, after as many steps as `budget` pays for."""
        step = _checked("the fixed cost", fixed_cost, zero=True) + _checked("K", k)
        return self.at_steps(k, _checked("the budget", budget) / step)

    def steps_to_match(self, k: ArrayLike, other_k: int) -> Floats:
        """Return how many steps at `k` lower the bound as far as one step at `other_k`."""
        return np.asarray((self.at_steps(k, 1) / self.at_steps(other_k, 1)) ** 2)

    def _candidates(self, fixed_cost: float) -> Floats:
        """Return 1, M, and where the bound at equal FLOPs is level. With r it can fall again towards M."""
        c = float(_checked("the fixed cost", fixed_cost, zero=True))
        falling, rising = (self.b + self.routing) * self.experts, self.routing / self.experts
        level = np.roots([-3 * rising, self.a - 2 * rising * c, -falling, -2 * c * falling]).real
        return np.asarray(np.clip([1, *level, self.experts], 1, self.experts))

    def continuous_k(self, fixed_cost: float = 0) -> float:
        """Return the real K in [1, M] that is best at equal FLOPs. Without r: (s + √(s² + 8sc))/2."""
        ks = self._candidates(fixed_cost)
        return float(ks[self.at_flops(ks, 1, fixed_cost).argmin()])

    def integer_k(self, fixed_cost: float = 0) -> int:
        """Return the best whole K at equal FLOPs."""
        real = self._candidates(fixed_cost)
        nearest = np.union1d(np.floor(real), np.ceil(real))
        return self.best_k(nearest, fixed_cost + nearest)

    def best_k(self, ks: ArrayLike, step_costs: ArrayLike) -> int:
        """Return which of `ks` is best, given a step's seconds or price at each. The first wins a tie."""
        if np.ndim(ks) != 1 or not np.size(ks) or np.shape(ks) != np.shape(step_costs):
            raise InputError("give a list of K, and a step's cost at each.")
        return int(np.asarray(ks)[self.at_steps(ks, 1 / _checked("a step's cost", step_costs)).argmin()])
