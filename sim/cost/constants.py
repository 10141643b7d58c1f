"""The constants of the step cost: a profile's own, then those typical of its kin."""

import functools
import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from hwbed.core.hardware.calibration import (
    FLASH_2,
    FLASH_3,
    HOST_CONSTANTS,
    LINK_CONSTANTS,
    MIXED_CONSTANTS,
    SLOWDOWNS,
)
from hwbed.core.hardware.gpu import Gpu, measured_gpus
from hwbed.sim.cost.factors import Effect, Kin, factors_of
from hwbed.sim.cost.version_1 import implied_constants
from hwbed.sim.stacks.stack import Stack, load_stack

_SLOWEST_FABRIC_GB_S = 100
MEASURED_UNDER = "vllm-2025-12"
"""The stack whose attention kernels the shipped profiles' mixed constants belong to."""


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
    step_overhead_ms: float = 1.5
    request_overhead_us: float = 6.0
    eager_layer_us: float = 280.0
    compiled_layer_us: float = 250.0
    front_request_ms: float = 1.5
    front_token_us: float = 2.0
    front_latency_ms: float = 8.0
    slowdowns: Mapping[str, float] = field(default_factory=dict)
    """One that is left out is 1."""
    asynchronous: bool = False
    """The host times are those of a stack that plans each step while the last one runs."""

    def slowdown(self, name: str) -> float:
        return self.slowdowns.get(name, 1.0)

    def slowdowns_of(self, kernel: str) -> tuple[float, float, float]:
        """Return the factors on a kernel's reading, its arithmetic and its launch."""
        return (
            self.slowdown(f"{kernel}.read"),
            self.slowdown(f"{kernel}.rate"),
            self.slowdown(f"{kernel}.launch"),
        )

    @property
    def expert_skew(self) -> float:
        return 0.5 * self.slowdown("routing.skew")

    @property
    def async_host_share(self) -> float:
        """The share of the host's time that the GPU still waits for under asynchronous scheduling."""
        return min(max(0.3 * self.slowdown("host.async"), 1e-3), 1.0)

    @property
    def streaming_share(self) -> float:
        """The share of the host's time for a request that goes to streaming its token."""
        return min(0.4 * self.slowdown("host.streaming"), 1.0)

    @property
    def template_s(self) -> float:
        """The API server's time to parse a chat template."""
        return 0.01 * self.slowdown("host.template")

    def value(self, name: str) -> float:
        return self.slowdown(name) if name in SLOWDOWNS else float(getattr(self, name))

    def changed(self, values: Mapping[str, Any]) -> Self:
        """Return these constants with some replaced. The names may be those of slowdowns."""
        slowdowns = {name: value for name, value in values.items() if name in SLOWDOWNS}
        plain = {name: value for name, value in values.items() if name not in slowdowns}
        return replace(self, **plain, slowdowns={**self.slowdowns, **slowdowns})

    def as_calibration(self, stack: Stack) -> dict[str, Any]:
        """Return the fields of a `Calibration` that gives exactly these constants."""
        plain = {name: value for name, value in vars(self).items() if name != "asynchronous"}
        slowdowns = {name: self.slowdown(name) for name in SLOWDOWNS}
        return plain | {"stack": stack.name, "slowdowns": {stack.name: slowdowns}}


def sustained(constants: Constants) -> Constants:
    """Return the constants at the clock that a GPU holds under a long load, and never past its peak."""
    rates = ("matmul_efficiency", "fp8_efficiency", "fp4_efficiency", "attention_efficiency")
    held: dict[str, Any] = {
        name: min(getattr(constants, name) * constants.sustained_clock, 1.0) for name in rates
    }
    return replace(constants, **held)


def attention_kernel(gpu: Gpu, stack: Stack, *, fp8_kv: bool = False, sinks: bool = False) -> str:
    return gpu.calibration.attention_kernel or stack.attention_kernel(gpu, fp8_kv=fp8_kv, sinks=sinks)


def l2_cache_bytes(gpu: Gpu) -> float:
    return (gpu.l2_cache_mb or gpu.arch.l2_cache_mb) * 2**20


def same_release(name: str, stack: Stack) -> bool:
    """A version and its month are two names of one release."""
    other = load_stack(name)
    return other.engine == stack.engine and (other.month == stack.month or other.version == stack.version)


def given_constants(gpu: Gpu, stack: Stack) -> dict[str, Any]:
    """Return the constants and slowdowns that are written in the profile for this stack."""
    given, own = gpu.calibration, dict[str, Any]()
    for name, values in (*(given.slowdowns or {}).items(), *(given.host_times or {}).items()):
        own |= values if same_release(name, stack) else {}
    foreign = () if given.stack is None or same_release(given.stack, stack) else HOST_CONSTANTS
    left_out = {*foreign, "stack", "slowdowns", "host_times"}
    return own | {
        name: value for name, value in vars(given).items() if value is not None and name not in left_out
    }


def own_constants(gpu: Gpu, stack: Stack) -> dict[str, Any]:
    """Return those, and what a version 1 calibration for this stack took for granted."""
    for coverage in gpu.coverage:
        if coverage.cost_version == 1 and same_release(coverage.stack, stack):
            return implied_constants(gpu, coverage) | given_constants(gpu, stack)
    return given_constants(gpu, stack)


def has_fabric(gpu: Gpu) -> bool:
    """Whether the GPUs have links of their own, such as NVLink, rather than PCIe."""
    return gpu.link is not None and gpu.link.bandwidth_gb_s >= _SLOWEST_FABRIC_GB_S


def kin_of(gpu: Gpu, stack: Stack) -> Kin:
    return Kin(
        gpu.arch.vendor, gpu.arch.name, "fabric" if has_fabric(gpu) else "pcie", stack.engine, stack.month
    )


def _generation(gpu: Gpu) -> str:
    """Ampere, Ada and RTX Blackwell run the same matrix and attention kernels."""
    return "mma" if gpu.arch.name in ("ampere", "ampere-rtx", "ada", "blackwell-rtx") else gpu.arch.name


def _matching_traits(name: str) -> tuple[Callable[[Gpu], object], ...]:
    """Return what two GPUs must have in common for one's constant to serve the other, best match first."""
    if name in LINK_CONSTANTS:
        return (has_fabric,)
    if name.endswith("bandwidth_efficiency"):
        return (lambda gpu: (_generation(gpu), gpu.arch.hbm)), _generation, lambda gpu: None
    return _generation, lambda gpu: None


@functools.cache
def shipped_peers() -> tuple[Gpu, ...]:
    """Return the shipped GPUs that have measurements of their own."""
    return tuple(measured_gpus())


def _typical(gpu: Gpu, name: str, kernel: str, peers: Sequence[Gpu]) -> float | None:
    known = [peer for peer in peers if getattr(peer.calibration, name) is not None]
    if name in MIXED_CONSTANTS:
        groups = [[peer for peer in known if attention_kernel(peer, load_stack(MEASURED_UNDER)) == kernel]]
    else:
        groups = [[peer for peer in known if trait(peer) == trait(gpu)] for trait in _matching_traits(name)]
    alike = next(filter(None, groups), None)
    return statistics.median(getattr(peer.calibration, name) for peer in alike) if alike else None


_OF_THE_GPU = {each.name for each in fields(Constants)} - {
    *HOST_CONSTANTS,
    *("attention_kernel", "slowdowns", "asynchronous"),
}


def plain_constants(gpu: Gpu, kernel: str, peers: Sequence[Gpu] | None = None) -> Constants:
    """Return the constants of kernels timed alone: the profile's, or the median over comparable `peers`."""
    values: dict[str, Any] = {
        "attention_kernel": kernel,
        "mixed_tile_rows": 128.0 if kernel == FLASH_3 else 64.0,
    }
    for name in _OF_THE_GPU:
        value = getattr(gpu.calibration, name)
        if value is None:
            value = _typical(gpu, name, kernel, shipped_peers() if peers is None else peers)
        if value is not None:
            values[name] = value
    return Constants(**values)


def with_factors(plain: Constants, factors: Mapping[str, float], stack: Stack) -> Constants:
    """Return a GPU's constants inside an engine. The factors on host times are for synchronous scheduling."""
    values = {name: plain.value(name) * factor for name, factor in factors.items()}
    found = plain.changed(values | {"asynchronous": stack.async_scheduling})
    share = found.async_host_share if stack.async_scheduling else 1
    return found.changed(
        {name: share * found.value(name) for name in ("step_overhead_ms", "request_overhead_us")}
    )


def constants(
    gpu: Gpu,
    stack: Stack,
    peers: Sequence[Gpu] | None = None,
    *,
    kernel: str | None = None,
    effects: tuple[Effect, ...] | None = None,
) -> Constants:
    """Fill in what the profile leaves out, from comparable `peers` and from the fitted `effects`."""
    plain = plain_constants(gpu, kernel or attention_kernel(gpu, stack), peers)
    return with_factors(plain, factors_of(kin_of(gpu, stack), effects), stack).changed(
        own_constants(gpu, stack)
    )
