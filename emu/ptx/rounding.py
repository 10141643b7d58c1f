"""Rounding to PTX's floating-point types, in every direction, by way of float64.

A float64 holds every product of two float32 values. A sum may not fit, so it is rounded to odd:
the last bit then remembers that something was lost, and a second rounding gives the right result.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.ptx.opcodes import Lanes, Unsupported

MODES = ("rn", "rz", "rm", "rp", "rna")
_NEAREST, _TO_ZERO, _DOWN, _UP, _TIES_AWAY = range(5)


class FloatType(NamedTuple):
    dtype: np.dtype[Any]
    nan: int
    """The bits of every NaN result. A type that has no NaN gives its largest value."""
    mantissa_bits: int
    least_exponent: int
    largest: int
    """The bits of the largest finite value. Infinity's follow."""
    sign: int

    def values(self, bits: Lanes, *, flush: bool = False) -> Lanes:
        if self.dtype.itemsize <= 2:
            return _table(self, flush).take(bits)
        values = bits.view(self.dtype).astype(np.float64)
        return _flushed(values, self) if flush else values

    def stochastically(self, x: Lanes, fraction: Lanes) -> Lanes:
        """Add a fraction of the last place to each magnitude, and truncate."""
        step = np.maximum(np.frexp(x)[1] - 1, self.least_exponent) - self.mantissa_bits
        return np.asarray(np.copysign(np.ldexp(np.floor(np.ldexp(np.abs(x), -step) + fraction), step), x))


def _flushed(values: Lanes, kind: FloatType) -> Lanes:
    return np.where(np.abs(values) < 2.0**kind.least_exponent, np.copysign(0, values), values)


@functools.cache
def _table(kind: FloatType, flush: bool) -> Lanes:
    size = kind.dtype.itemsize
    codes = np.arange(256**size) & (2 * kind.sign or 256) - 1  # Six-bit types ignore the top of their byte.
    with np.errstate(invalid="ignore"):
        values = codes.astype(f"u{size}").view(kind.dtype).astype(np.float64)
    return _flushed(values, kind) if flush else values


def _float_type(scalar: Any, nan: int) -> FloatType:
    info, dtype = ml_dtypes.finfo(scalar), np.dtype(scalar)
    largest = int(np.array(info.max, dtype).view(f"u{dtype.itemsize}"))
    return FloatType(dtype, nan, info.nmant, info.minexp, largest, 1 << info.bits - 1)


_TYPES = {
    "f64": _float_type(np.float64, 0xFFF8 << 48),
    "f32": _float_type(np.float32, 0x7FFFFFFF),
    "tf32": FloatType(np.dtype(np.float32), 0x3FFFF, 10, -126, 0x3FBFF, 1 << 18),  # in the top 19 bits
    "f16": _float_type(np.float16, 0x7FFF),
    "bf16": _float_type(ml_dtypes.bfloat16, 0x7FFF),
    "e4m3": _float_type(ml_dtypes.float8_e4m3fn, 0x7F),
    "e5m2": _float_type(ml_dtypes.float8_e5m2, 0x7F),
    "e3m2": _float_type(ml_dtypes.float6_e3m2fn, 0x1F),
    "e2m3": _float_type(ml_dtypes.float6_e2m3fn, 0x1F),
    "e2m1": _float_type(ml_dtypes.float4_e2m1fn, 0x7),
    "ue8m0": _float_type(ml_dtypes.float8_e8m0fnu, 0xFF)._replace(sign=0),
}


def is_float(type: str) -> bool:
    return type.partition("x")[0] in _TYPES


@functools.cache
def float_type(type: str) -> FloatType:
    """Return a PTX type, or that of each element of a packed one."""
    if not is_float(type):
        raise Unsupported
    return _TYPES[type.partition("x")[0]]


def _encode(x: Any, codes: Any, kind: Any, mode: Any, least_kept: Any, saturates: Any) -> None:
    nan, mantissa_bits, least_exponent, largest, sign = kind
    for i in range(len(x)):
        negative = np.float64(x[i]).view(np.int64) < 0
        size = min(abs(x[i]), 2.0**130) if sign else min(max(abs(x[i]), 2.0**-127), 2.0**130)
        exponent = max((np.float64(size).view(np.int64) >> 52) - 1023, least_exponent)
        places = size * np.int64(1023 + mantissa_bits - exponent << 52).view(np.float64)
        outward = mode == (_DOWN if negative and sign else _UP)
        inward = mode != _NEAREST and mode != _TIES_AWAY and not outward
        whole = np.rint(places) if mode == _NEAREST else np.floor(places + 0.5 * (mode == _TIES_AWAY))
        whole += outward and whole < places
        code = (exponent - least_exponent << mantissa_bits) + np.int64(whole) - (sign == 0)
        code = min(code, largest if saturates or (inward and abs(x[i]) < np.inf) else largest + 1)
        code = (code if code >= least_kept else 0) | (sign if negative else 0)
        codes[i] = code if x[i] == x[i] else nan


@functools.cache
def encoder(type: str, mode: str = "rn", flags: tuple[str, ...] = ()) -> Callable[[Lanes], Lanes]:
    """Return a function from float64 to a type's bits, which flushes and clamps as the flags say."""
    kind, whole = float_type(type), types.int64
    signature = types.float64[::1], types.uint32[::1], types.UniTuple(whole, 5), whole, whole, types.boolean
    settings = kind[1:], MODES.index(mode), ("ftz" in flags) << kind.mantissa_bits, "satfinite" in flags
    kernel, unsigned = compiled(_encode, signature, allocates=False), np.dtype(f"u{kind.dtype.itemsize}")

    def encode(x: Lanes) -> Lanes:
        if "relu" in flags:
            x = np.where(x <= 0, 0, x)
        if "sat" in flags:
            x = np.where(x > 0, np.minimum(x, 1), 0)
        if type == "f64":
            x = _flushed(x, kind) if "ftz" in flags else x
            return np.where(np.isnan(x), np.uint64(kind.nan), x.view(np.uint64))
        codes = np.empty(len(x), np.uint32)
        kernel(x, codes, *settings)
        return codes << 13 if type == "tf32" else codes.astype(unsigned, copy=False)

    return encode


def _add_to_odd(a: Any, b: Any, sums: Any) -> None:
    for i in range(len(a)):
        total = a[i] + b[i]
        from_b = total - a[i]
        lost = (a[i] - (total - from_b)) + (b[i] - from_b)
        bits = np.float64(total).view(np.int64)
        sums[i] = (bits - ((lost < 0) != (total < 0))) | 1 if abs(lost) > 0 else bits


@functools.cache
def _adder() -> Any:
    return compiled(_add_to_odd, (types.float64[::1], types.float64[::1], types.int64[::1]), allocates=False)


def sum_to_odd(a: Lanes, b: Lanes, mode: str = "rn") -> Lanes:
    if mode == "rm":  # Rounding down, x − x is −0.
        return -sum_to_odd(-a, -b)
    sums = np.empty(len(a), np.int64)
    _adder()(a, b, sums)
    return sums.view(np.float64)
