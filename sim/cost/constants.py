"""The constants of the step cost: a profile's own, then those typical of its generation."""

import functools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from hwbed.core.hardware.calibration import (
    FLASH_2,
    FLASH_3,
    HOST_CONSTANTS,
    LINK_CONSTANTS,
    MIXED_CONSTANTS,
    SEPARATE,
)
from hwbed.core.hardware.gpu import Gpu, load_gpu, shipped_gpus

_SLOWEST_NVLINK_GB_S = 100


@dataclass(frozen=True)
class Constants:
    """The fields of `Calibration`, each with a value.

    The defaults are round figures, used only where no comparable GPU has a measured one.
    """

    weight_bandwidth_efficiency: float = 0.85
    matmul_efficiency: float = 0.8
    fp8_efficiency: float = 0.7
    fp4_efficiency: float = 0.6
    matmul_overlap: float = 1.0
    matmul_launch_us: float = 4.0
    quantize_launch_us: float = 3.0
    small_kernel_us: float = 2.5
    expert_efficiency: float = 0.8
    expert_launch_us: float = 20.0
    sustained_clock: float = 1.0
    kv_bandwidth_efficiency: float = 0.9
    attention_efficiency: float = 0.6
    attention_launch_us: float = 10.0
    prefill_setup_keys: float = 256.0
    decode_setup_ns: float = 25.0
    uneven_context_cost: float = 0.0
    attention_kernel: str = FLASH_2
    mixed_tile_rows: float = 64.0
    mixed_setup_keys: float = 128.0
    mixed_padding_ns: float = 0.0
    resident_tiles: float = 128.0
    interference: float = 1.0
    link_latency_us: float = 5.0
    link_hop_us: float = 0.0
    link_efficiency: float = 0.6
    link_contention: float = 0.0
    # vLLM 0.19 plans a step while the last one runs, so the GPU need not wait for the host.
    step_overhead_ms: float = 0.0
    request_overhead_us: float = 0.0
    eager_layer_us: float = 250.0


def sustained(constants: Constants) -> Constants:
    """Return the constants at the clock that a GPU holds under a long load, and never past its peak."""
    rates = ("matmul_efficiency", "fp8_efficiency", "fp4_efficiency", "attention_efficiency")
    held: dict[str, Any] = {
        name: min(getattr(constants, name) * constants.sustained_clock, 1.0) for name in rates
    }
    return replace(constants, **held)


class Generation(NamedTuple):
    """GPUs that run the same matrix and attention kernels."""

    name: str
    attention_kernel: str


def generation(gpu: Gpu) -> Generation:
    if gpu.compute_capability == 0:
        return Generation("CPU", SEPARATE)
    if 9 <= gpu.compute_capability < 10:
        return Generation("Hopper", FLASH_3)
    if 10 <= gpu.compute_capability < 12:  # vLLM runs FlashInfer here, with a kernel for each phase.
        return Generation("data-centre Blackwell", SEPARATE)
    return Generation("Ampere, Ada and RTX Blackwell", FLASH_2)


def attention_kernel(gpu: Gpu) -> str:
    return gpu.calibration.attention_kernel or generation(gpu).attention_kernel


def l2_cache_bytes(gpu: Gpu) -> float:
    usual_mb = {8.0: 40, 8.6: 6, 8.9: 72, 9.0: 50, 12.0: 96}.get(gpu.compute_capability, 50)
    return (gpu.l2_cache_mb or usual_mb) * 2**20


@functools.cache
def shipped_peers() -> tuple[Gpu, ...]:
    """Return the shipped GPUs that have measurements of their own."""
    gpus = map(load_gpu, shipped_gpus())
    return tuple(gpu for gpu in gpus if gpu.measured_on == gpu.name)


def own_constants(gpu: Gpu, stack: str) -> dict[str, Any]:
    """Return the constants that the profile itself gives for this stack."""
    given = vars(gpu.calibration)
    foreign = HOST_CONSTANTS if given["stack"] not in (None, stack) else ()
    return {
        name: value for name, value in given.items() if value is not None and name not in (*foreign, "stack")
    }


def _has_nvlink(gpu: Gpu) -> bool:
    return gpu.link is not None and gpu.link.bandwidth_gb_s >= _SLOWEST_NVLINK_GB_S


def _has_hbm(gpu: Gpu) -> bool:
    return gpu.compute_capability in (7.0, 8.0) or 9 <= gpu.compute_capability < 11


def _matching_traits(name: str) -> tuple[Callable[[Gpu], object], ...]:
    """Return what two GPUs must have in common for one's constant to serve the other, best match first."""
    if name in LINK_CONSTANTS:
        return (_has_nvlink,)
    if name in MIXED_CONSTANTS:
        return (attention_kernel,)
    if name.endswith("bandwidth_efficiency"):
        return (lambda gpu: (generation(gpu), _has_hbm(gpu))), generation, lambda gpu: None
    return generation, lambda gpu: None


def constants(gpu: Gpu, stack: str, peers: Sequence[Gpu] | None = None) -> Constants:
    """Fill in what the profile leaves out, with the median over comparable `peers`."""
    kernel = attention_kernel(gpu)
    tile_rows = 128.0 if kernel == FLASH_3 else 64.0
    values: dict[str, Any] = {"attention_kernel": kernel, "mixed_tile_rows": tile_rows}
    own = own_constants(gpu, stack)
    measured = [(peer, own_constants(peer, stack)) for peer in (shipped_peers() if peers is None else peers)]
    for name in {field.name for field in fields(Constants)} - own.keys() - {"attention_kernel"}:
        for trait in _matching_traits(name):
            alike = [its[name] for peer, its in measured if name in its and trait(peer) == trait(gpu)]
            if alike:
                values[name] = statistics.median(alike)
                break
    return Constants(**values | own)
