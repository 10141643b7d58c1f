"""How far a decoded value or a product may be from the exact one.

A product's sums are in float32 and in any order. Each addition, and each of a few multiplications by a
scale, may lose a whole last bit, since tensor cores truncate. Adding a zero loses nothing. So with N terms
that are not zero, the error is at most (N + 4)·2⁻²³·Σ|a·b|. If every partial sum fits float32, the
additions lose nothing at all. Each may also lose 2⁻¹²⁶, since atomics flush. The output must lie between
the roundings of the interval's two ends.

Weights that are rounded to 16 bits do not widen the interval, which would hide faults in a long sum.
They are rounded here as the kernel rounds them, so they move it.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.arrays import FLOAT_TYPES
from hwbed.emu.quantized import block_scales, elements, nibbles_of
from hwbed.methods.kernels.intervals import TOLERANCE, Mask, Reals
from hwbed.methods.kernels.task import Narrowing, Task

_VALUES_AT_ONCE = 1 << 20
_UNDERFLOW = 2.0**-140
"""What a subnormal intermediate loses, times the largest block scale."""


@np.errstate(all="ignore")
def exact_values(operand: Any, narrowing: Narrowing | None = None, push: float = 1.0) -> Reals:
    """Return an operand's values, with its tensor scale times `push`."""
    if not isinstance(operand, emu.Quantized):
        return np.asarray(operand, np.float64)

    def step(name: str, values: Any) -> Any:
        if narrowing is None or name not in narrowing.steps:
            return values
        return np.asarray(values).astype(FLOAT_TYPES[narrowing.dtype]).astype(float)

    codes, scales = np.arange(16, dtype=np.uint8)[None], np.arange(256, dtype=np.uint8)[:, None]
    multiplier = step("tensor scale", float(operand.multiplier) * push)
    factors = step("block scales", block_scales(scales, operand.format).astype(float) * multiplier)
    table = step("weights", elements(codes, scales, operand.format) * factors)
    nibbles = nibbles_of(operand.payload).reshape(*operand.scales.shape, -1)
    return np.asarray(table[operand.scales[..., None], nibbles].reshape(operand.shape))


def _radius(operand: Any, values: Reals, task: Task) -> Reals:
    """Return how far from `values` another order of operations can take the decoded operand."""
    low, high = (exact_values(operand, task.narrowing, 1 + way * TOLERANCE) for way in (-1, 1))
    return np.asarray(np.maximum(np.abs(low - values), np.abs(high - values)))


def _last_bits(rows: Reals) -> Reals:
    """Return the largest power of two that divides all of each row."""
    fraction, exponent = np.frexp(rows)
    whole = np.ldexp(fraction, 53).astype(np.int64)
    return np.asarray(np.ldexp(whole & -whole, exponent - 53).min(axis=1, initial=2.0**200, where=rows != 0))


def _as_aligned(operand: Any, values: Reals) -> Reals:
    """A tensor core aligns by stored exponents, so a subnormal counts as the least normal number."""
    least = 0.0 if isinstance(operand, emu.Quantized) else ml_dtypes.finfo(operand.dtype).smallest_normal
    return np.where(values == 0, 0, np.maximum(np.abs(values), float(least)))


def _product(operands: tuple[Any, ...], task: Task) -> tuple[Reals, Reals]:
    a, b = values = [exact_values(each, task.narrowing) for each in operands]
    size_a, size_b = map(_as_aligned, operands, values)
    total = size_a @ size_b.T
    terms = np.maximum((a != 0).astype(np.float32) @ (b != 0).astype(np.float32).T, 16)
    # FP8 tensor cores keep 13 bits of each term, and twice more for each sixteen cut the sum to that.
    bits, cuts = (13, 1.25) if task.short_sums else (23, 1)
    fits = total < 2.0**bits * np.outer(_last_bits(a), _last_bits(b))
    share = np.where(fits, 0, terms * cuts * 2.0**-bits) + 4 * 2.0**-23
    allowed = share * total + (a.shape[1] + 4) * 2.0**-126
    if task.match == "rounding":
        radius_a, radius_b = (_radius(*pair, task) for pair in zip(operands, values, strict=True))
        allowed += radius_a @ (size_b + radius_b).T + size_a @ radius_b.T
    return a @ b.T, allowed


def _in_parts(q: emu.Quantized) -> Iterator[emu.Quantized]:
    step = max(_VALUES_AT_ONCE // q.shape[1], 256)
    for start in range(0, q.shape[0], step):
        yield replace(q, payload=q.payload[start : start + step], scales=q.scales[start : start + step])


class ErrorBound:
    """The interval of each float32 result, before it is rounded to the output's type."""

    @np.errstate(all="ignore")
    def __init__(self, operands: tuple[Any, ...], task: Task) -> None:
        self._dtype = FLOAT_TYPES[task.output_dtype]
        if task.is_product:
            parts = [_product((operands[0], rows), task) for rows in _in_parts(operands[1])]
            self.exact, self.allowed = map(np.hstack, zip(*parts, strict=True))
            self._low, self._high = self.exact - self.allowed, self.exact + self.allowed
            return
        self.exact = exact_values(operands[0], task.narrowing)
        ends = [exact_values(operands[0], task.narrowing, 1 + way * TOLERANCE) for way in (-1, 1)]
        slack = _UNDERFLOW * (self.exact != 0)
        self._low, self._high = np.minimum(*ends) - slack, np.maximum(*ends) + slack
        self.allowed = (self._high - self._low) / 2

    @np.errstate(all="ignore")
    def exceeded_by(self, result: NDArray[Any]) -> Mask:
        low, high = (each.astype(self._dtype).astype(float) for each in (self._low, self._high))
        found = result.astype(float)
        # A scale that overflows float16 makes NaN of a zero, here as in the kernel.
        return np.asarray(~((low <= found) & (found <= high) | np.isnan(found) & np.isnan(low)))
