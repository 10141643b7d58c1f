"""The cases of each operation: families of values over ragged shapes, with the emulator's answers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from hwbed import emu
from hwbed.emu.arrays import FLOAT_TYPES
from hwbed.emu.reference import w4a16
from hwbed.emu.reference.tensor_core import TensorCore
from hwbed.methods.kernels.bound import ErrorBound
from hwbed.methods.kernels.task import Arrays, Case, Task
from hwbed.methods.kernels.values import Maker

_SMALL, _ODD, _LARGE = (1, 16), (7, 80), (261, 144)  # The last spans three tiles of swizzled scales.
_GOLDEN = (5**0.5 - 1) / 2
_OF_VALUES = [
    *((family, shape) for family in ("gaussian", "ties", "zeros") for shape in (_SMALL, _ODD)),
    *((family, _LARGE) for family in ("ties", "spread", "subnormals", "extremes")),
]
# The last case of each is aligned, as a model's layers are, and its memory traffic is reported.
_PLANS: dict[str, list[tuple[str, tuple[int, ...]]]] = {
    "max": [*_OF_VALUES, *[("peaks", (5, 4112))] * 48, ("gaussian", (8, 4096))],
    "quantize": [*_OF_VALUES, ("boundaries", (31, 528)), ("given-scale", _ODD), ("gaussian", (8, 4096))],
    "dequantize": [*_OF_VALUES, ("codes", (3, 48)), ("codes", _LARGE), ("gaussian", (8, 4096))],
    "gemm-w4a4": [
        ("gaussian", (1, 1, 16)),
        ("gaussian", (5, 9, 48)),
        ("ties", (17, 24, 32)),
        ("zeros", (3, 66, 96)),
        ("codes", (130, 131, 80)),
        ("subnormals", (9, 7, 64)),
        ("spread", (33, 40, 336)),
        ("gaussian", (16, 128, 256)),
    ],
    "gemm-w4a16": [
        ("gaussian", (1, 1, 16)),
        ("gaussian", (5, 9, 48)),
        ("ties", (8, 24, 96)),
        ("zeros", (9, 33, 528)),
        ("codes", (16, 70, 1040)),
        ("codes", (19, 40, 512)),
        ("codes", (2, 261, 80)),
        ("subnormals", (2, 7, 64)),
        ("spread", (3, 35, 2576)),
        ("spread", (13, 17, 2080)),
        ("gaussian", (1, 64, 4096)),
    ],
}


def _sizes(task: Task, shape: tuple[int, ...]) -> dict[str, int]:
    sizes = {}
    for name, size in zip(task.signature.sizes, shape, strict=True):
        step = task.step(name)
        sizes[name] = min(size + -size % step, task.most.get(name, 2**31) // step * step)
    return sizes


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
        result = ErrorBound(operands, task).exact
    elif task.operation == "gemm-w4a4":
        result = emu.matmul(first, last, accumulate=task.accumulate, backend="numpy")
    else:
        result = w4a16.product(first, last, "numpy", core)
    with np.errstate(over="ignore"):
        return result.astype(FLOAT_TYPES[task.output_dtype])


def cases(task: Task, core: TensorCore, seed: int) -> Iterator[Case]:
    for index, (family, shape) in enumerate(_PLANS[task.operation]):
        if family not in task.skip:
            maker = Maker(task.format, FLOAT_TYPES[task.dtype], np.random.default_rng([seed, index]))
            yield _case(task, family, _sizes(task, shape), maker, core, index)


def _case(task: Task, family: str, sizes: dict[str, int], maker: Maker, core: TensorCore, index: int) -> Case:
    m, k = sizes["m"], sizes["k"]
    operands: list[Any] = []
    arrays: Arrays = {}
    numbers = {}
    # In a product, subnormal values would leave nothing. Spread ones give subnormal block scales.
    weights = "spread" if task.is_product and family == "subnormals" else family
    if "x" in task.signature.inputs:
        operands.append(x := maker.values("gaussian" if family in ("codes", "peaks") else family, m, k))
        arrays["x"] = x
    else:
        operands.append(maker.packed(weights, m, k))
    if task.is_product:
        operands.append(maker.packed("gaussian" if weights == "ties" else weights, sizes["n"], k))
    for prefix, q in zip(("a_", "b_") if task.is_product else ("",), operands, strict=True):
        if isinstance(q, emu.Quantized):
            arrays |= laid_out(q, task, prefix)
            numbers[f"{prefix}tensor_scale"] = q.tensor_scale
    if task.operation == "gemm-w4a4":
        numbers["alpha"] = operands[0].multiplier * operands[1].multiplier
    if task.operation == "max":  # Only one value counts, so it goes to the ends, and then all over.
        places = [int(np.abs(x.astype(np.float32)).argmax()), -(index % 2)]
        if family == "peaks":
            places[1] = int(index * _GOLDEN % 1 * (x.size // 16)) * 16 + index % 16
        x.reshape(-1)[places] = x.reshape(-1)[places[::-1]]
    if task.operation != "quantize":
        expected = {"out": emulated(task, tuple(operands), core)}
        return Case(family, sizes, tuple(operands), arrays, numbers, expected)
    peak = np.abs(x.astype(np.float32)).max()
    given = task.format.stored(task.format.scale_for(peak / 11)) if family == "given-scale" else None
    q = emu.quantize(x, task.format, backend="numpy", tensor_scale=given)
    return Case(
        family, sizes, (x, q), arrays, {"tensor_scale": q.tensor_scale, "peak": peak}, laid_out(q, task)
    )
