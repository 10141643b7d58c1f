"""The convergence bound of top-K training, and the K that minimises it.

Zhu et al., "Rethinking Convergence in MoE Training: The Role of Routing Sparsity" (ICML 2026), give the
rate O((1 + M/K)/√T) for K of M experts and T steps. The constants, the fixed cost and the closed forms
are our reconstruction: SGD at a rate of η₀/√T, with unbiased gradients whose second moment is at most
G₀² + (M/K)G₁², has a mean squared gradient of at most (a + bM/K)/√T.
"""

import math
from dataclasses import dataclass
from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError, Key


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
    """(a + bM/K)/√T, for M `experts`. Only b/a decides which K is best.

    A FLOP `budget` and the `fixed_cost` of a step are in units of one expert's FLOPs in a step.
    """

    a: float
    b: float
    experts: int

    def __post_init__(self) -> None:
        _checked("each of a and b", (self.a, self.b), zero=True)
        if not self.a + self.b:
            raise InputError("a and b cannot both be 0.")
        if not isinstance(self.experts, Integral) or self.experts < 1:
            raise InputError(f"experts must be a whole number above 0; got {self.experts}.")

    @property
    def scale(self) -> float:
        """s = bM/a, the best K before clipping when a step has no fixed cost."""
        return self.b * self.experts / self.a if self.a else math.inf

    @property
    def convex_up_to(self) -> float:
        """With no fixed cost, `at_flops` is convex in K up to 3s and concave after. In log K it is convex."""
        return 3 * self.scale

    def at_steps(self, k: ArrayLike, steps: ArrayLike) -> Floats:
        """Return the bound after `steps` at each `k`."""
        ks = np.asarray(k, float)
        for extreme in (ks.min(), ks.max()):
            require_top_k(extreme, self.experts)
        return np.asarray((self.a + self.b * self.experts / ks) / np.sqrt(_checked("steps", steps)))

    def at_flops(self, k: ArrayLike, budget: float, fixed_cost: float = 0) -> Floats:
        """Return the bound at each `k`, after as many steps as `budget` pays for."""
        step = _checked("the fixed cost", fixed_cost, zero=True) + _checked("K", k)
        return self.at_steps(k, _checked("the budget", budget) / step)

    def steps_to_match(self, k: ArrayLike, other_k: int) -> Floats:
        """Return how many steps at `k` lower the bound as far as one step at `other_k`."""
        return np.asarray((self.at_steps(k, 1) / self.at_steps(other_k, 1)) ** 2)

    def continuous_k(self, fixed_cost: float = 0) -> float:
        """Return the real K in [1, M] that is best at equal FLOPs: (s + √(s² + 8sc))/2, clipped."""
        s, c = min(self.scale, self.experts), _checked("the fixed cost", fixed_cost, zero=True)
        return float(np.clip((s + math.sqrt(s * s + 8 * s * c)) / 2, 1, self.experts))

    def integer_k(self, fixed_cost: float = 0) -> int:
        """Return the best whole K at equal FLOPs. The bound is unimodal, so it is next to the real one."""
        real = self.continuous_k(fixed_cost)
        nearest = np.array([math.floor(real), math.ceil(real)])
        return self.best_k(nearest, fixed_cost + nearest)

    def best_k(self, ks: ArrayLike, step_costs: ArrayLike) -> int:
        """Return which of `ks` is best, given a step's seconds or price at each. The first wins a tie."""
        if np.ndim(ks) != 1 or not np.size(ks) or np.shape(ks) != np.shape(step_costs):
            raise InputError("give a list of K, and a step's cost at each.")
        return int(np.asarray(ks)[self.at_steps(ks, 1 / _checked("a step's cost", step_costs)).argmin()])
