"""Says which of a kernel's outputs are wrong, to the bit or beyond rounding."""

import itertools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.arrays import SIXTEEN_BITS
from hwbed.emu.quantized import block_scales
from hwbed.methods.kernels.bound import ErrorBound
from hwbed.methods.kernels.intervals import LEAST_SAFE, Mask, at_an_end, is_valid, possible_blocks
from hwbed.methods.kernels.task import NARROWABLE, Arrays, Case, Narrowing, Task


@dataclass(frozen=True)
class Trial:
    """A case, what the kernel made of it, and the judgement."""

    case: Case
    got: Arrays
    wrong: Mask
    """By block for a quantizer, and by value otherwise."""
    excused: int = 0
    """Results that only a flush or an overflow explains, at an end of float32's range."""
    stale: int = 0
    """Bytes that pad swizzled scales, and are not zero."""

    @property
    def mismatches(self) -> int:
        return int(self.wrong.sum()) or self.stale


def made_by(task: Task, case: Case, got: Arrays) -> emu.Quantized:
    right = case.operands[1]
    scales = emu.unswizzle_scales(got["scales"], right.scales.shape) if task.swizzled else got["scales"]
    return emu.Quantized(got["payload"], scales, right.tensor_scale, task.format)


def by_block(values: NDArray[Any], q: emu.Quantized) -> NDArray[Any]:
    """Return a tensor's values, bytes or codes as [row, block, place]."""
    return values.reshape(*q.scales.shape, -1)


def unequal_blocks(made: emu.Quantized, right: emu.Quantized) -> Mask:
    return np.asarray(
        by_block(made.payload != right.payload, made).any(axis=-1) | (made.scales != right.scales)
    )


def impossible_blocks(task: Task, x: NDArray[Any], made: emu.Quantized) -> tuple[Mask, Mask]:
    """Return the blocks that rounding cannot give, and apart from them those that are excused."""
    outside = ~possible_blocks(x, made, task.element_rounding)
    peaks = np.abs(by_block(x, made).astype(np.float32)).max(axis=-1)
    excused = outside & at_an_end(peaks, made.format) & is_valid(made.scales, made.format)
    return outside & ~excused, excused


def _of_bytes(task: Task, case: Case, got: Arrays) -> Trial:
    made, (x, right) = made_by(task, case, got), case.operands
    wrong, excused = unequal_blocks(made, right), np.array(False)
    if task.match == "rounding" and wrong.any():
        outside, excused = impossible_blocks(task, x, made)
        wrong, excused = wrong & outside, wrong & excused
    stale = np.count_nonzero(got["scales"]) - np.count_nonzero(made.scales)
    return Trial(case, got, wrong, int(excused.sum()), int(stale))


def _flushed_or_overflowed(task: Task, case: Case, found: NDArray[np.float64]) -> Mask:
    if task.operation == "max":
        peaks = np.abs(case.expected["out"].astype(float))
    else:
        q = case.operands[0]
        scales = block_scales(q.scales, q.format).astype(float) * float(q.multiplier)
        peaks = 6 * scales.repeat(q.format.block_size, axis=-1)
    lost = np.where(peaks < LEAST_SAFE, found == 0, ~np.isfinite(found) & (task.operation != "max"))
    return np.asarray(at_an_end(peaks, task.format) & lost)


@np.errstate(all="ignore")
def judge(task: Task, case: Case, got: Arrays) -> Trial:
    if task.operation == "quantize":
        return _of_bytes(task, case, got)
    out, expected = got["out"], case.expected["out"]
    if task.is_bounded:
        return Trial(case, got, ErrorBound(case.operands, task).exceeded_by(out))
    wrong = np.asarray(out.view(f"u{out.itemsize}") != expected.view(f"u{out.itemsize}"))
    if task.match == "exact":
        return Trial(case, got, wrong)
    if task.operation == "dequantize":
        wrong &= ErrorBound(case.operands, task).exceeded_by(out)
    excused = wrong & _flushed_or_overflowed(task, case, out.astype(float))
    return Trial(case, got, wrong & ~excused, int(excused.sum()))


def readings(task: Task) -> list[Task]:
    """Return the arithmetics that `match` allows, the plainest first. One must explain every case."""
    own = {"gemm-w4a4": SIXTEEN_BITS, "gemm-w4a16": (task.dtype,), "dequantize": (task.output_dtype,)}
    types = [
        each for each in own.get(task.operation, ()) if each in SIXTEEN_BITS and task.match == "rounding"
    ]
    choices = [steps for count in (1, 2, 3) for steps in itertools.combinations(NARROWABLE, count)]
    return [task, *(replace(task, narrowing=Narrowing(dtype, steps)) for steps in choices for dtype in types)]
