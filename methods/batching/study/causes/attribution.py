"""Splits a difference between two GPUs among their parts, by swapping parts between them."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

from hwbed.core.hardware.calibration import MIXED_CONSTANTS, SLOWDOWNS
from hwbed.core.hardware.gpu import Gpu
from hwbed.sim.cost.constants import l2_cache_bytes
from hwbed.sim.deployment import Deployment, constants_of
from hwbed.sim.stacks.stack import load_stack

_MEMORY_SLOWDOWNS = tuple(
    name
    for name in SLOWDOWNS
    if name.endswith((".read", ".bytes")) and not name.startswith(("all-reduce", "exchange"))
)
_DATASHEET = (
    "memory_gb",
    "driver_memory_mib",
    "memory_bandwidth_gb_s",
    "tflops",
    "architecture",
    "compute_capability",
    "link",
)
_PARTS = {
    "bandwidth": (
        "memory_bandwidth_gb_s",
        "weight_bandwidth_efficiency",
        "kv_bandwidth_efficiency",
        *_MEMORY_SLOWDOWNS,
    ),
    "attention kernel": ("attention_kernel", "interference", "resident_tiles", *MIXED_CONSTANTS),
    "memory size": ("memory_gb", "driver_memory_mib"),
}
REST = "arithmetic and the rest"
FACTORS = (*_PARTS, REST)

Swap = tuple[str, ...]
SWAPS: tuple[Swap, ...] = tuple(
    swap for size in range(len(FACTORS) + 1) for swap in itertools.combinations(FACTORS, size)
)


def _figures(server: Deployment) -> dict[str, Any]:
    """Return all that the GPU gives this server, with each slowdown under its own name."""
    gpu, figures = server.gpu, constants_of(server).as_calibration(load_stack(server.stack))
    figures |= figures.pop("slowdowns")[server.stack]
    return (
        figures
        | {name: getattr(gpu, name) for name in _DATASHEET}
        | {"l2_cache_mb": l2_cache_bytes(gpu) / 2**20}
    )


def swapped(first: Deployment, second: Deployment, factors: Collection[str]) -> Gpu:
    """Return the first server's GPU with these parts of the second's. They differ in nothing else."""
    if len(factors) in (0, len(FACTORS)):
        return second.gpu if factors else first.gpu
    owner = {name: factor for factor, names in _PARTS.items() for name in names}
    ours, theirs = _figures(first), _figures(second)
    mixture = {name: (theirs if owner.get(name, REST) in factors else ours)[name] for name in ours}
    slowdowns = {name: mixture.pop(name) for name in SLOWDOWNS}
    known_least = min(first.gpu, second.gpu, key=lambda gpu: gpu.measured_on is not None)
    return known_least.changed(**mixture, slowdowns={first.stack: slowdowns})


def shapley(values: Mapping[Swap, float]) -> dict[str, float]:
    """Return each factor's effect, averaged over every order of swapping. They add up to the whole."""
    effects = dict.fromkeys(FACTORS, 0.0)
    for swap, value in values.items():
        for factor in swap:
            before = tuple(other for other in swap if other != factor)
            divisor = len(FACTORS) * math.comb(len(FACTORS) - 1, len(before))
            effects[factor] += (value - values[before]) / divisor
    return effects
