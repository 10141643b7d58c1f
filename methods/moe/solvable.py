"""A top-K training run that can be solved exactly, to see where the bound's best K comes from.

Each step draws K of M experts evenly, and moves each one's error x by −η(M/K)(x + ξ), for noise ξ.
"""

import numpy as np

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.moe.bound import require_top_k


def solvable_errors(k: int, experts: int, rate: float, steps: int, noise: float = 1) -> Floats:
    """Return an expert's mean squared error e₀ … e_T, from e₀ = 1, where `noise` is E‖ξ‖².

    e ← (1 − 2η + η²M/K)e + η²(M/K)·noise, which is stable for η below 2K/M.
    """
    require_top_k(k, experts)
    if not 0 < rate < 2 * k / experts:
        raise InputError(f"the rate must be above 0 and below 2K/M = {2 * k / experts:g}; got {rate:g}.")
    if not (steps >= 0 and noise >= 0):
        raise InputError(f"steps and noise cannot be negative; got {steps} and {noise:g}.")
    spread = rate**2 * experts / k
    settled = spread * noise / (2 * rate - spread)
    return np.asarray(settled + (1 - settled) * (1 - 2 * rate + spread) ** np.arange(steps + 1))
