"""Estimates the time of recorded torch operations, run one by one from Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.calibration import DEFAULT_STACK
from hwbed.core.errors import InputError
from hwbed.core.gpu import Gpu, load_gpu
from hwbed.sim.constants import constants, generation, sustained
from hwbed.sim.factorisations import FACTORISATIONS
from hwbed.sim.kernels import combined_seconds, matmul_rates, weight_bytes_per_s

COLUMNS = {
    "operation": "str",
    "kernel": "bool",
    "waits": "bool",
    "dtype": "str",
    "flops": "float64",
    "bytes": "int64",
    "float32_bytes": "int64",
}
OPERATION_US = 10.0
"""The host's time for one operation where a profile has none. It is a round figure, and not a measurement."""


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """A step's estimated seconds. The three parts add up to `seconds`."""

    compute_s: float
    memory_s: float
    launches_s: float
    """The kernels' fixed times, and the time that the device waits for Python."""
    device_s: float
    """What is left with Python out of the way, as in a CUDA graph."""
    uncounted: tuple[str, ...]
    """Operations that may take longer. Factorisations are counted at a product's rate, and the rest of these
    by their bytes alone."""

    @property
    def seconds(self) -> float:
        return self.compute_s + self.memory_s + self.launches_s

    @property
    def bound_by(self) -> Literal["compute", "memory", "launches"]:
        if self.launches_s >= max(self.compute_s, self.memory_s):
            return "launches"
        return "compute" if self.compute_s > self.memory_s else "memory"


class _Rates(NamedTuple):
    flops_per_s: dict[int, float]
    """By the bits of the operands."""
    product_bytes_per_s: float
    other_bytes_per_s: float
    overlap: float
    product_launch_s: float
    other_launch_s: float
    operation_s: float


def _slowdowns(gpu: Gpu) -> tuple[float, float]:
    """Return BF16's peak over float32's and float64's, as usual in the GPU's class, without TF32."""
    if gpu.compute_capability == 0:
        return 1, 2
    if 10 <= gpu.compute_capability < 12:
        return 30, 60
    return (16, 16) if gpu.compute_capability in (8.0, 9.0) else (4, 256)


def _rates(gpu: Gpu) -> _Rates:
    fitted, own = sustained(constants(gpu, DEFAULT_STACK)), gpu.eager
    flops_per_s, launch_s = matmul_rates(gpu, fitted, "bf16")
    bytes_per_s, (single, double) = weight_bytes_per_s(gpu, fitted), _slowdowns(gpu)
    cpu = generation(gpu).name == "CPU"
    return _Rates(
        flops_per_s={
            16: flops_per_s,
            32: own.fp32_tflops * 1e12 if own.fp32_tflops else flops_per_s / single,
            64: own.fp64_tflops * 1e12 if own.fp64_tflops else flops_per_s / double,
        },
        product_bytes_per_s=own.product_gb_s * 1e9 if own.product_gb_s else bytes_per_s,
        other_bytes_per_s=own.elementwise_gb_s * 1e9 if own.elementwise_gb_s else bytes_per_s,
        overlap=0.0 if cpu else fitted.matmul_overlap,
        product_launch_s=0.0 if cpu else launch_s,
        other_launch_s=0.0 if cpu else fitted.small_kernel_us * 1e-6,
        operation_s=(own.operation_us or OPERATION_US) * 1e-6,
    )


def _queued_seconds(kernels_s: list[float], waits: list[bool], operation_s: float) -> float:
    """Python queues kernels and runs ahead of the GPU, until it needs a result."""
    host_s = device_s = 0.0
    for kernel_s, wait in zip(kernels_s, waits, strict=True):
        host_s += operation_s
        device_s = max(device_s, host_s) + kernel_s
        if wait:
            host_s = device_s
    return device_s


def estimate_step(operations: pd.DataFrame, gpu: str | Path | Gpu, *, bf16: bool = False) -> Estimate:
    """Estimate the time of `record_operations`' table on a GPU, or on a CPU from `hwbed measure`.

    With `bf16`, every float32 tensor is taken to be bfloat16.
    """
    if not isinstance(operations, pd.DataFrame) or not COLUMNS.keys() <= set(operations):
        raise InputError(f"expected a table from record_operations, with the columns {', '.join(COLUMNS)}.")
    gpu = gpu if isinstance(gpu, Gpu) else load_gpu(gpu)
    rates, flops = _rates(gpu), operations["flops"].fillna(0).to_numpy(float)
    moved = (operations["bytes"] - bf16 * operations["float32_bytes"] / 2).to_numpy(float)
    bits = {"float64": 64, "float32": 16 if bf16 else 32}
    arithmetic_s = flops / [rates.flops_per_s[bits.get(dtype, 16)] for dtype in operations["dtype"]]
    traffic_s = moved / np.where(flops > 0, rates.product_bytes_per_s, rates.other_bytes_per_s)
    work_s = combined_seconds(arithmetic_s, traffic_s, rates.overlap)
    fixed_s = np.where(flops > 0, rates.product_launch_s, rates.other_launch_s)
    kernels_s = work_s + fixed_s * operations["kernel"].to_numpy(bool)
    if generation(gpu).name == "CPU":  # Python and the kernels take turns.
        seconds = kernels_s.sum() + len(operations) * rates.operation_s
    else:
        seconds = _queued_seconds(kernels_s.tolist(), operations["waits"].tolist(), rates.operation_s)
    uncounted = operations["flops"].isna() | operations["operation"].isin(list(FACTORISATIONS))
    return Estimate(
        compute_s=float(work_s[arithmetic_s > traffic_s].sum()),
        memory_s=float(work_s[arithmetic_s <= traffic_s].sum()),
        launches_s=float(seconds - work_s.sum()),
        device_s=float(kernels_s.sum()),
        uncounted=tuple(operations["operation"][uncounted].unique()),
    )
