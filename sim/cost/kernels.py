"""The time of matrix products and of the small kernels between them.

The engines call the functions of `sim/cost` with numbers, the fast one after compiling them. Calibration
calls the same functions with an array of measurements in place of each number.
"""

from typing import Any, NamedTuple

import numpy as np

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Arithmetic, Precision
from hwbed.sim.cost.constants import Constants

Real = Any
"""A number, or an array of them."""


def combined_seconds(a_s: Real, b_s: Real, overlap: float) -> Real:
    """Return the time of two kinds of work. At overlap 0 their times add, and at 1 their squares do."""
    return np.sqrt(a_s * a_s + b_s * b_s + 2 * (1 - overlap) * a_s * b_s)


def weight_bytes_per_s(gpu: Gpu, constants: Constants) -> float:
    return gpu.memory_bandwidth_gb_s * 1e9 * constants.weight_bandwidth_efficiency


def _peak_tflops(gpu: Gpu, arithmetic: Arithmetic) -> float | None:
    if arithmetic == "int8":
        return gpu.tflops.bf16 * gpu.arch.int8_over_bf16 or None
    peak: float | None = getattr(gpu.tflops, arithmetic)
    return peak


def matmul_rates(gpu: Gpu, constants: Constants, arithmetic: Arithmetic) -> tuple[float, float]:
    """Return the FLOP/s and the fixed seconds of a matrix product."""
    launch_s, peak = constants.matmul_launch_us * 1e-6, _peak_tflops(gpu, arithmetic)
    if arithmetic == "bf16" or peak is None:  # A GPU that lacks the format unpacks the weights to BF16.
        return gpu.tflops.bf16 * 1e12 * constants.matmul_efficiency, launch_s
    efficiency = constants.fp4_efficiency if arithmetic == "fp4" else constants.fp8_efficiency
    return peak * 1e12 * efficiency, launch_s + constants.quantize_launch_us * 1e-6


class Kernel(NamedTuple):
    """The kind of kernel that multiplies a precision on a GPU."""

    format: str
    """One of `KERNEL_FORMATS`."""
    arithmetic: Arithmetic
    products: int = 1
    """How many tensor-core products it takes for each of the model's."""


def kernel_of(gpu: Gpu, precision: Precision) -> Kernel:
    arithmetic = precision.arithmetic
    if precision.bits >= 16:
        return Kernel("bf16", "bf16")
    if precision.name == "mxfp4" and arithmetic == "bf16":
        # Data-centre GPUs with FP4 hardware round the activations to 8 bits, and multiply those.
        return Kernel("mxfp4", "fp8" if gpu.tflops.fp4 and gpu.arch.hbm else "bf16")
    if arithmetic == "bf16" or _peak_tflops(gpu, arithmetic) is None:
        return Kernel("unpacked", "bf16")
    if precision.name == "mixfp4":  # as in hwbed's own kernels, whose FP4 instruction only sm_120 has
        return Kernel("fp4", "fp4", 2) if gpu.arch.name == "blackwell-rtx" else Kernel("unpacked", "bf16")
    if arithmetic == "fp4":
        return Kernel("fp4", arithmetic)
    return Kernel("fp8-block" if precision.block[1] > 1 else "fp8", arithmetic)


class Rates(NamedTuple):
    bytes_per_s: float
    flops_per_s: float
    launch_s: float


def _slowed(gpu: Gpu, constants: Constants, family: str, kernel: Kernel, plain: Rates) -> Rates:
    """No factor takes a kernel past the GPU's peak rates."""
    read, rate, launch = constants.slowdowns_of(f"{family}.{kernel.format}")
    peak = (_peak_tflops(gpu, kernel.arithmetic) or gpu.tflops.bf16) * 1e12
    return Rates(
        plain.bytes_per_s / max(read, constants.weight_bandwidth_efficiency),
        plain.flops_per_s / max(rate, plain.flops_per_s / peak) / kernel.products,
        plain.launch_s * launch,
    )


def dense_rates(gpu: Gpu, constants: Constants, kernel: Kernel) -> Rates:
    plain = Rates(weight_bytes_per_s(gpu, constants), *matmul_rates(gpu, constants, kernel.arithmetic))
    return _slowed(gpu, constants, "dense", kernel, plain)


def expert_rates(gpu: Gpu, constants: Constants, kernel: Kernel) -> Rates:
    flops_per_s = matmul_rates(gpu, constants, kernel.arithmetic)[0] * constants.expert_efficiency
    plain = Rates(weight_bytes_per_s(gpu, constants), flops_per_s, constants.expert_launch_us * 1e-6)
    return _slowed(gpu, constants, "experts", kernel, plain)


def routing_seconds(gpu: Gpu, constants: Constants, hidden: Real, width: Real, own_share: Real) -> Real:
    """Return one GPU's time for each visit of a token to an expert. `width` is its share of the expert's.

    Under expert parallelism only `own_share` of the visits are to its experts. Some kernels clear and sum a
    row for the others too.
    """
    own = routing_bytes(hidden * own_share, width) * constants.slowdown("routing.bytes")
    foreign = routing_bytes(hidden * (1 - own_share), 0) * constants.slowdown("routing.foreign")
    return (own + foreign) / weight_bytes_per_s(gpu, constants)


def small_kernel_bytes(hidden: Real, ffn_width: Real, norms: int = 2) -> Real:
    """Return what a layer's norms and its activation move for one token, at 16 bits."""
    return 2 * (2 * norms * hidden + 3 * ffn_width)


def routing_bytes(hidden: Real, expert_width: Real) -> Real:
    """Return what a token moves for each expert that it visits: written out, cleared and summed."""
    return 2 * 3 * (hidden + expert_width)


def expert_layer_seconds(
    gpu: Gpu,
    constants: Constants,
    visits: Real,
    touched: Real,
    *,
    hidden: Real,
    width: Real,
    gpus: Real = 1,
    arithmetic: Arithmetic = "bf16",
    weight_bytes: float = 2,
) -> Real:
    """Time one layer of gated experts alone. Visits and touched experts are counted over all `gpus`."""
    weights, bytes_per_s = 3 * hidden * width / gpus, weight_bytes_per_s(gpu, constants)
    flops_per_s = matmul_rates(gpu, constants, arithmetic)[0] * constants.expert_efficiency
    read_s, compute_s = touched * weights * weight_bytes / bytes_per_s, 2 * visits * weights / flops_per_s
    routing_s = visits * routing_bytes(hidden, width / gpus) / bytes_per_s
    products_s = combined_seconds(read_s, compute_s, constants.matmul_overlap)
    return constants.expert_launch_us * 1e-6 + routing_s + products_s
