"""Rounding to PTX's floating-point types, in all four directions, by way of float64.

A float64 holds every product of two float32 values. A sum may not fit, so it is rounded to odd:
the last bit then remembers that something was lost, and a second rounding gives the right result.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from hwbed.emu.ptx.opcodes import Lanes, Unsupported


def _ties_away(x: Lanes) -> Lanes:
    return np.asarray(np.trunc(x + np.copysign(0.5, x)))


MODES: dict[str, Any] = {"rn": np.rint, "rz": np.trunc, "rm": np.floor, "rp": np.ceil, "rna": _ties_away}


class FloatType(NamedTuple):
    dtype: np.dtype[Any]
    nan: int
    """The bits of every NaN result. E2M1 has no NaN, and gives its largest value."""
    mantissa_bits: int
    least_exponent: int
    largest: float

    def values(self, bits: Lanes, *, flush: bool = False) -> Lanes:
        values = bits.view(self.dtype).astype(np.float64)
        return self.flushed(values) if flush else values

    def flushed(self, values: Lanes) -> Lanes:
        return np.where(np.abs(values) < 2.0**self.least_exponent, np.copysign(0, values), values)

    def rounded(self, x: Lanes, mode: str = "rn") -> Lanes:
        if mode == "rn" and self.mantissa_bits in (23, 52):
            return x.astype(self.dtype).astype(np.float64)
        step = np.maximum(np.frexp(x)[1] - 1, self.least_exponent) - self.mantissa_bits
        near = np.ldexp(MODES[mode](np.ldexp(x, -step)), step)
        inward = {"rz": np.True_, "rm": x > 0, "rp": x < 0}.get(mode, np.False_) & np.isfinite(x)
        return np.where(
            np.abs(near) > self.largest, np.copysign(np.where(inward, self.largest, np.inf), x), near
        )

    def bits(self, values: Lanes) -> Lanes:
        """Return the bits of values that this type holds exactly."""
        bits = values.astype(self.dtype).view(f"u{self.dtype.itemsize}")
        bits[np.isnan(values)] = self.nan
        return bits


def _float_type(scalar: Any, nan: int) -> FloatType:
    info = ml_dtypes.finfo(scalar)
    return FloatType(np.dtype(scalar), nan, info.nmant, info.minexp, float(info.max))


_TYPES = {
    "f64": _float_type(np.float64, 0xFFF8 << 48),
    "f32": _float_type(np.float32, 0x7FFFFFFF),
    "tf32": FloatType(np.dtype(np.float32), 0x7FFFE000, 10, -126, (2 - 2.0**-10) * 2.0**127),
    "f16": _float_type(np.float16, 0x7FFF),
    "bf16": _float_type(ml_dtypes.bfloat16, 0x7FFF),
    "e4m3": _float_type(ml_dtypes.float8_e4m3fn, 0x7F),
    "e5m2": _float_type(ml_dtypes.float8_e5m2, 0x7F),
    "e2m1": _float_type(ml_dtypes.float4_e2m1fn, 0x7),
    "ue8m0": _float_type(ml_dtypes.float8_e8m0fnu, 0xFF),
}


def is_float(type: str) -> bool:
    return type.removesuffix("x2") in _TYPES


def float_type(type: str) -> FloatType:
    """Return a PTX type, or that of each half of a pair."""
    if not is_float(type):
        raise Unsupported
    return _TYPES[type.removesuffix("x2")]


def sum_to_odd(a: Lanes, b: Lanes, mode: str = "rn") -> Lanes:
    total = -(-a - b) if mode == "rm" else a + b  # Rounding down, x − x is −0.
    from_b = total - a
    lost = (a - (total - from_b)) + (b - from_b)
    moves = (np.abs(lost) > 0) & (total.view(np.uint64) & 1 == 0)
    return np.where(moves, np.nextafter(total, np.copysign(np.inf, lost)), total) if moves.any() else total
