"""Estimates the time of recorded torch operations, run one by one from Python."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError
from hwbed.core.hardware.calibration import SEPARATE
from hwbed.core.hardware.gpu import Gpu, load_gpu
from hwbed.sim.cost.constants import plain_constants, sustained
from hwbed.sim.cost.kernels import Real, combined_seconds, matmul_rates, weight_bytes_per_s
from hwbed.sim.torch_step.factorisations import FACTORISATIONS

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
        """The time of the whole step."""
        return self.compute_s + self.memory_s + self.launches_s

    @property
    def bound_by(self) -> Literal["compute", "memory", "launches"]:
        """Which of the three parts is the largest."""
        if self.launches_s >= max(self.compute_s, self.memory_s):
            return "launches"
        return "compute" if self.compute_s > self.memory_s else "memory"


def _arithmetic_seconds(operations: pd.DataFrame, gpu: Gpu, bf16_per_s: float, bf16: bool) -> Real:
    own, single, double = gpu.eager, gpu.arch.bf16_over_fp32, gpu.arch.bf16_over_fp64
    rates = {"float64": own.fp64_tflops * 1e12 if own.fp64_tflops else bf16_per_s / double}
    if not bf16:
        rates["float32"] = own.fp32_tflops * 1e12 if own.fp32_tflops else bf16_per_s / single
    flops = operations["flops"].fillna(0).to_numpy(float)
    return flops / [rates.get(dtype, bf16_per_s) for dtype in operations["dtype"]]


def _memory_seconds(operations: pd.DataFrame, gpu: Gpu, bytes_per_s: float, bf16: bool) -> Real:
    measured_gb_s = gpu.eager.product_gb_s, gpu.eager.elementwise_gb_s
    product, other = (gb_s * 1e9 if gb_s else bytes_per_s for gb_s in measured_gb_s)
    moved = (operations["bytes"] - bf16 * operations["float32_bytes"] / 2).to_numpy(float)
    return moved / np.where(operations["flops"] > 0, product, other)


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
    fitted = sustained(plain_constants(gpu, SEPARATE))  # No constant of mixed attention is used.
    flops_per_s, launch_s = matmul_rates(gpu, fitted, "bf16")
    arithmetic_s = _arithmetic_seconds(operations, gpu, flops_per_s, bf16)
    traffic_s = _memory_seconds(operations, gpu, weight_bytes_per_s(gpu, fitted), bf16)
    operation_s = (gpu.eager.operation_us or OPERATION_US) * 1e-6
    if gpu.arch.vendor == "cpu":  # Nothing overlaps or is launched: Python and the kernels take turns.
        kernels_s = work_s = combined_seconds(arithmetic_s, traffic_s, 0.0)
        seconds = kernels_s.sum() + len(operations) * operation_s
    else:
        work_s = combined_seconds(arithmetic_s, traffic_s, fitted.matmul_overlap)
        fixed_s = np.where(operations["flops"] > 0, launch_s, fitted.small_kernel_us * 1e-6)
        kernels_s = work_s + fixed_s * operations["kernel"].to_numpy(bool)
        seconds = _queued_seconds(kernels_s.tolist(), operations["waits"].tolist(), operation_s)
    uncounted = operations["flops"].isna() | operations["operation"].isin(list(FACTORISATIONS))
    return Estimate(
        compute_s=float(work_s[arithmetic_s > traffic_s].sum()),
        memory_s=float(work_s[arithmetic_s <= traffic_s].sum()),
        launches_s=float(seconds - work_s.sum()),
        device_s=float(kernels_s.sum()),
        uncounted=tuple(operations["operation"][uncounted].unique()),
    )
