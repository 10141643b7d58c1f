"""Makes a planned case: its operands, and the emulator's answer."""

from typing import Any

import numpy as np

from hwbed import emu
from hwbed.emu.arrays import FLOAT_TYPES
from hwbed.emu.reference import w4a4, w4a16
from hwbed.emu.reference.tensor_core import TensorCore
from hwbed.methods.kernels.bound import exact_values
from hwbed.methods.kernels.plans import PEAK_CASES, Plan
from hwbed.methods.kernels.task import Arrays, Case, Task
from hwbed.methods.kernels.values import Maker, backend_for

_GOLDEN = (5**0.5 - 1) / 2


def laid_out(q: emu.Quantized, task: Task, prefix: str = "") -> Arrays:
    scales = emu.swizzle_scales(q.scales) if task.swizzled else q.scales
    return {f"{prefix}payload": q.payload, f"{prefix}scales": scales}


def emulated(task: Task, operands: tuple[Any, ...], core: TensorCore) -> Any:
    """Return the reference result of an operation whose output is values."""
    first, last = operands[0], operands[-1]
    if task.operation == "max":
        result = np.abs(first.astype(np.float32)).max(keepdims=True)[0]
    elif task.operation == "dequantize":
        result = emu.dequantize(first, backend="numpy")
    elif task.is_bounded:
        result = exact_values(first) @ exact_values(last).T
    elif task.operation == "gemm-w4a4" and task.accumulate in w4a4.CONTRACTS:
        result = w4a4.product(first, last, task.accumulate, "numba", core)
    elif task.operation == "gemm-w4a4":
        result = emu.matmul(first, last, accumulate=task.accumulate, backend="numpy")
    else:
        result = w4a16.product(first, last, "numpy", core)
    with np.errstate(over="ignore"):
        return result.astype(FLOAT_TYPES[task.output_dtype])


def make_case(task: Task, plan: Plan, core: TensorCore, seed: int, index: int) -> Case:
    dtype, rng = FLOAT_TYPES[task.dtype], np.random.default_rng([seed, index])
    maker = Maker(task.format, dtype, rng)
    family, sizes, families = plan.family, dict(plan.sizes), plan.mixture or (plan.family,)
    m, k = sizes["m"], sizes["k"]
    operands: list[Any] = []
    arrays: Arrays = {}
    numbers = {}
    # In a product, subnormal values would leave nothing. Spread ones give subnormal block scales.
    weights = ["spread" if task.is_product and each == "subnormals" else each for each in families]
    if "x" in task.signature.inputs:
        operands.append(x := maker.values(families, m, k))
        arrays["x"] = x
    else:
        operands.append(Maker(task.a_format or task.format, dtype, rng).packed(weights, m, k))
    if task.is_product:
        plainer = {"ties": "gaussian", "sparse": "exact-sums"}
        operands.append(maker.packed([plainer.get(each, each) for each in weights], sizes["n"], k))
    if task.operation == "dequantize":
        numbers["peak"] = _peak_of(operands[0])
    for prefix, q in zip(("a_", "b_") if task.is_product else ("",), operands, strict=True):
        if isinstance(q, emu.Quantized):
            arrays |= laid_out(q, task, prefix)
            numbers[f"{prefix}tensor_scale"] = q.tensor_scale
    if task.operation == "gemm-w4a4":
        numbers["alpha"] = operands[0].multiplier * operands[1].multiplier
    if task.operation == "max":  # Only one value counts, so it goes to the ends, and then all over.
        places = [int(np.abs(x.astype(np.float32)).argmax()), -(index % 2)]
        if family == "peaks":
            places[1] = _place_of_peak(plan, x.size, index + seed)
        x.reshape(-1)[places] = x.reshape(-1)[places[::-1]]
    if task.operation != "quantize":
        expected = {"out": emulated(task, tuple(operands), core)}
        return Case(family, sizes, tuple(operands), arrays, numbers, expected, plan.mixture)
    peak = np.abs(x.astype(np.float32)).max()
    given = task.format.stored(task.format.scale_for(peak / 11)) if family == "given-scale" else None
    if family == "near-ties":
        given = np.float32(1 + (-1) ** index * 2.0**-18)
    given = given if task.tensor_scale is None else np.float32(task.tensor_scale)
    q = emu.quantize(x, task.format, backend=backend_for(x.size), tensor_scale=given)
    numbers = {"tensor_scale": q.tensor_scale, "peak": peak}
    return Case(family, sizes, (x, q), arrays, numbers, laid_out(q, task), plan.mixture)


def _place_of_peak(plan: Plan, size: int, turn: int) -> int:
    """Each small case takes the next stretch, and another place in it. The few large ones are spread out."""
    stretch = turn % PEAK_CASES if plan.stage == "small" else int(turn * _GOLDEN % 1 * PEAK_CASES)
    length = -(-size // PEAK_CASES)
    return (stretch * length + 37 * turn % length) % size


@np.errstate(over="ignore")
def _peak_of(q: emu.Quantized) -> np.float32:
    """Return the largest magnitude that a tensor scale stands for, from which some decoders start."""
    target = np.float32(q.format.tensor_target)
    return target / q.tensor_scale if q.format.order.stores_divisor else target * q.tensor_scale
