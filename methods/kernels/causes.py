"""Guesses why a kernel's result differs, by trying the known faults of 4-bit kernels in turn."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed import emu
from hwbed.emu.cuda.device import POISON
from hwbed.emu.formats.block_formats import TYPE_BIT
from hwbed.emu.formats.minifloat import E1M2, E2M1
from hwbed.emu.quantized import block_scales, nibbles_of
from hwbed.emu.reference.tensor_core import TensorCore
from hwbed.methods.kernels.bound import ErrorBound
from hwbed.methods.kernels.cases import emulated
from hwbed.methods.kernels.task import Case, Task

PADDING = "the padding is never written, and a GEMM that reads whole tiles would meet stale scales"
_UNWRITTEN = "this output was never written. Check the launch shape, and the guard on the tail"
_SWAPPED = "the nibbles of each byte are swapped. Element 2i is the low one"
_TYPE_BIT = "the type bit, bit 7 of the scale byte, is dropped"
_FLUSHED = "subnormals are flushed to zero, as -ftz=true does. CuPy's own compiler always sets that"
_INVERTED = "the tensor scale is inverted: a multiplier is used as a divisor, or the reverse"
_MISPLACED = "right results are in the wrong places. Check the indices"
_UNKNOWN = "none that we know. Check the indices and the scales"


def _swapped(payload: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(payload << 4 | payload >> 4)


def _flushed(x: NDArray[Any]) -> NDArray[Any]:
    return np.where(np.abs(x) < ml_dtypes.finfo(x.dtype).smallest_normal, x * x.dtype.type(0), x)


def _another_order(format: emu.Format, fits: Callable[[emu.Format], bool]) -> str:
    relatives = [each for name, each in emu.FORMATS.items() if name[:5] == format.name[:5] == "nvfp4"]
    names = " or ".join(each.name for each in relatives if fits(each))
    return names and f"the order of its operations is that of {names}. If that is meant, set `format` to it"


def of_bytes(case: Case, made: emu.Quantized, first: tuple[int, int]) -> str:
    x, right = case.operands
    format, size = right.format, right.format.block_size

    def comes_from(values: NDArray[Any], other: emu.Format, tensor_scale: np.float32 | None) -> bool:
        if tensor_scale is not None and not 2.0**-100 < tensor_scale < 2.0**100:
            return False
        guess = emu.quantize(values, other, backend="numpy", tensor_scale=tensor_scale)
        return np.array_equal(guess.payload, made.payload) and np.array_equal(guess.scales, made.scales)

    codes, right_codes = (nibbles_of(q.payload).reshape(*q.scales.shape, size) for q in (made, right))
    if made.scales[first] == POISON or (made.payload.reshape(*made.scales.shape, -1)[first] == POISON).all():
        return _UNWRITTEN
    if np.array_equal(made.scales, right.scales) and np.array_equal(made.payload, _swapped(right.payload)):
        return _SWAPPED
    if np.array_equal(made.payload, right.payload) and np.array_equal(made.scales, right.scales & 0x7F):
        return _TYPE_BIT
    if not format.power_of_two_scales and comes_from(x, format, 1 / right.tensor_scale):
        return _INVERTED
    block = x.reshape(codes.shape)[first]
    lost = (codes[first] & 7 == 0) & (right_codes[first] & 7 != 0)
    if (lost & (_flushed(block) != block)).any():
        return _FLUSHED
    if made.scales.size > 1 and (cause := _another_order(format, lambda other: comes_from(x, other, None))):
        return cause
    if made.scales[first] != right.scales[first]:
        elsewhere = (right.scales == made.scales[first]) & (right_codes == codes[first]).all(axis=-1)
        elsewhere &= (x.reshape(codes.shape) != block).sum(
            axis=-1
        ) > 1  # not its pair in the boundaries family
        return _MISPLACED if (codes[first] & 7).any() and elsewhere.any() else _of_scale(made, right, first)
    return _of_codes(block, right, first, codes[first], right_codes[first])


def _of_scale(made: emu.Quantized, right: emu.Quantized, first: tuple[int, int]) -> str:
    got, wanted = int(made.scales[first]), int(right.scales[first])
    if right.format.power_of_two_scales:
        return "the exponent follows another rule. Ours is floor(log2(max)) - 2"
    if got | TYPE_BIT == 0xFF:
        return "the block scale overflows E4M3, and becomes NaN. Clamp it to 448 first"
    if not got or not wanted or (wanted & 0x7F < 8 and not (got ^ wanted) & TYPE_BIT):
        return "a zero or subnormal block scale is flushed, raised or replaced, as some libraries' formats do"
    if len(right.format.candidates) > 1 and ((got ^ wanted) & TYPE_BIT or not right.format.has_integers):
        return "the other candidate wins. Its errors are summed in another order, or a tie goes the other way"
    if abs(got - wanted) == 1:
        return (
            "the block scale is rounded another way, or comes from a reciprocal or another order of divisions"
        )
    return "the block's largest magnitude or the tensor scale is wrong"


def _of_codes(
    block: NDArray[Any], right: emu.Quantized, first: tuple[int, int], got: Any, wanted: Any
) -> str:
    byte, wrong = right.scales[first], got != wanted
    steps = (got[wrong] & 7).astype(int) - (wanted[wrong] & 7)
    if not steps.any():
        return "the sign of a zero differs" if not (got[wrong] & 7).any() else "signs are wrong"
    if np.array_equal(np.sort(got), np.sort(wanted)):
        return _MISPLACED
    grid = (E1M2 if right.format.has_integers and byte & TYPE_BIT else E2M1).magnitudes()
    scaled = np.abs(block[wrong].astype(float)) / right.multiplier / block_scales(byte, right.format)
    distance = np.abs(2 * scaled / (grid[got[wrong] & 7] + grid[wanted[wrong] & 7]) - 1)
    if (np.abs(steps) != 1).any() or (distance > 2.0**-6).any():
        return _UNKNOWN
    if (distance > 0).any():
        return "a value next to a tie crosses it, through a reciprocal, a narrower type or another order"
    way = "away from zero" if (steps > 0).all() else "toward zero" if (steps < 0).all() else "another way"
    return f"a tie is rounded {way}, or a reciprocal pushes it there. It should take the even code"


def _masked(quantized: emu.Quantized, mask: ArrayLike) -> emu.Quantized:
    scales: Any = quantized.scales & np.asarray(mask, np.uint8)
    return replace(quantized, scales=scales)


_MISREADINGS: dict[str, Callable[[emu.Quantized], emu.Quantized]] = {
    _SWAPPED: lambda q: replace(q, payload=_swapped(q.payload)),
    _TYPE_BIT: lambda q: _masked(q, 0x7F),
    "subnormal block scales are read as zero": lambda q: _masked(q, np.where(q.scales & 0x7F >= 8, 0xFF, 0)),
}


def of_values(task: Task, case: Case, got: NDArray[Any], wrong: NDArray[np.bool], core: TensorCore) -> str:
    expected, operands = case.expected["out"], case.operands
    found, right = got.astype(float), expected.astype(float)

    def near(guess: NDArray[Any]) -> bool:
        return bool(np.abs(found - guess).max() <= np.abs(right - guess).max() / 100)

    if (got[wrong].view(np.uint8) == POISON).all():
        hint = "" if task.operation == "dequantize" else ". A sum that is added to its output needs `zeroed`"
        return _UNWRITTEN + hint
    if (found[wrong] == right[wrong]).all():
        return "the sign of a zero differs"
    if (found[wrong] == 0).all() and ((_flushed(expected) == 0)[wrong].all() or case.family == "subnormals"):
        return _FLUSHED
    if task.operation == "max":
        return (
            "values are left out, or their signs count" if found < right else "what is read is not all of `x`"
        )
    if task.is_product and not ErrorBound(operands, task).exceeded_by(got).any():
        return "the sum is in another order, within the error bound. If that is meant, set `accumulate: any`"
    for cause, misread in _MISREADINGS.items():
        for sides in ((0, 1), (0,), (1,)):
            read = [
                misread(q) if i in sides and isinstance(q, emu.Quantized) else q
                for i, q in enumerate(operands)
            ]
            if near(emulated(task, tuple(read), core).astype(float)):
                return cause

    def fits(other: emu.Format) -> bool:
        return np.array_equal(emulated(task, (replace(operands[0], format=other),), core), got)

    order = "" if task.is_product else _another_order(task.format, fits)
    return order or _of_pattern(task, case, found, right)


def _of_pattern(task: Task, case: Case, found: NDArray[np.float64], right: NDArray[np.float64]) -> str:
    if not np.isfinite(found).all():
        return "something overflows before the tensor scale is applied, or a scale byte is read as NaN"
    largest = np.abs(right).max()
    if np.abs(found - right).max() <= largest * 2.0**-6:
        return "an intermediate value is rounded to a narrower type, or computed in another order"
    factor = np.vdot(found, right) / np.vdot(right, right)
    if found.size > 1 and np.abs(found - factor * right).max() <= abs(factor) * largest * 2.0**-6:
        return f"every result is {factor:.6g} times the right one. Check the tensor scale"
    if np.abs(np.sort(found, axis=None) - np.sort(right, axis=None)).max() <= largest * 2.0**-12:
        return f"{_MISPLACED}, and the layout of the result's fragments" if task.is_product else _MISPLACED
    if task.is_product:
        return "the wrong elements are multiplied. Check the fragment indices, and the scale of each block"
    return _UNKNOWN
