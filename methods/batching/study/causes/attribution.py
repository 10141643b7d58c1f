"""Splits a difference between two GPUs among their parts, by swapping parts between them."""

import itertools
import math
from collections.abc import Collection, Mapping
from dataclasses import asdict

from hwbed.core.hardware.calibration import MIXED_CONSTANTS
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost.constants import constants, l2_cache_bytes

_PARTS = {
    "bandwidth": ("memory_bandwidth_gb_s", "weight_bandwidth_efficiency", "kv_bandwidth_efficiency"),
    "attention kernel": ("attention_kernel", "interference", "resident_tiles", *MIXED_CONSTANTS),
    "memory size": ("memory_gb",),
}
REST = "arithmetic and the rest"
FACTORS = (*_PARTS, REST)

Swap = tuple[str, ...]
SWAPS: tuple[Swap, ...] = tuple(
    swap for size in range(len(FACTORS) + 1) for swap in itertools.combinations(FACTORS, size)
)


def _figures(gpu: Gpu, stack: str) -> dict[str, object]:
    datasheet = ("memory_gb", "memory_bandwidth_gb_s", "tflops", "compute_capability", "link")
    cache = {"l2_cache_mb": l2_cache_bytes(gpu) / 2**20}
    return {name: getattr(gpu, name) for name in datasheet} | cache | asdict(constants(gpu, stack))


def swapped(first: Gpu, second: Gpu, factors: Collection[str], stack: str) -> Gpu:
    """Return the first GPU with these of the second's parts."""
    if len(factors) in (0, len(FACTORS)):
        return second if factors else first
    owner = {name: factor for factor, names in _PARTS.items() for name in names}
    ours, theirs = _figures(first, stack), _figures(second, stack)
    mixture = {name: (theirs if owner.get(name, REST) in factors else ours)[name] for name in ours}
    known_least = min(first, second, key=lambda gpu: gpu.measured_on is not None)
    return known_least.changed(**mixture, stack=stack)


def shapley(values: Mapping[Swap, float]) -> dict[str, float]:
    """Return each factor's effect, averaged over every order of swapping. They add up to the whole."""
    effects = dict.fromkeys(FACTORS, 0.0)
    for swap, value in values.items():
        for factor in swap:
            before = tuple(other for other in swap if other != factor)
            divisor = len(FACTORS) * math.comb(len(FACTORS) - 1, len(before))
            effects[factor] += (value - values[before]) / divisor
    return effects
