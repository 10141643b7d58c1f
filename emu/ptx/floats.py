"""Floating-point arithmetic, on float64, float32, float16 and bfloat16, and on pairs of the last two."""

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from hwbed.emu.ptx.opcodes import Lanes, Opcode, Operation, Unsupported, on_halves, operation
from hwbed.emu.ptx.rounding import FloatType, float_type, sum_to_odd

_DIRECTIONS = ("rn", "rz", "rm", "rp")
# A float64 quotient or root of float32 values is never so near a boundary that it rounds wrongly again.
_ONE_STEP: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
}
_APPROXIMATE: dict[str, Callable[..., Any]] = {
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def _fused_float64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or not (a and b):
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    return float(exact) if abs(exact) < 2**1024 - 2**970 else math.inf if exact > 0 else -math.inf


def _extreme(op: Opcode, *values: Lanes) -> Lanes:
    larger = op.name == "max"
    plain = (np.maximum if larger else np.minimum) if "NaN" in op.flags else np.fmax if larger else np.fmin

    def choose(a: Lanes, b: Lanes) -> Lanes:
        return np.where(a == b, np.where(np.signbit(a) == larger, b, a), plain(a, b))  # −0 is below +0.

    chosen = functools.reduce(choose, map(np.abs, values) if "abs" in op.flags else values)
    return np.copysign(chosen, values[0] * np.copysign(1, values[1])) if "xorsign" in op.flags else chosen


def _unrounded(op: Opcode, mode: str) -> Callable[..., Any]:
    wide = op.types[0] == "f64"
    if wide and mode != "rn":
        raise Unsupported
    if op.name in ("fma", "mad"):
        fused = np.vectorize(_fused_float64, [float])
        return fused if wide else lambda a, b, c: sum_to_odd(a * b, c, mode)
    if op.name in ("add", "sub") and not wide:
        return lambda a, b: sum_to_odd(a, b if op.name == "add" else -b, mode)
    if op.name == "div" and "approx" in op.flags:  # It multiplies by a reciprocal, which it flushes.
        return lambda a, b: a / np.where(np.abs(b) > 2.0**126, np.copysign(np.inf, b), b)
    if op.name in ("min", "max"):
        return functools.partial(_extreme, op)
    if op.name not in (known := _ONE_STEP | _APPROXIMATE):
        raise Unsupported
    return known[op.name]


def finished(x: Lanes, op: Opcode, kind: FloatType, mode: str, *, flush: bool) -> Lanes:
    """Return the bits of a result: rounded, then flushed and clamped as the flags say."""
    x = kind.rounded(x, mode)
    if flush:
        x = kind.flushed(x)
    if "satfinite" in op.flags:
        x = np.clip(x, -kind.largest, kind.largest)
    if "relu" in op.flags:
        x = np.where(x <= 0, 0, x)
    if "sat" in op.flags:
        x = np.where(x > 0, np.minimum(x, 1), 0)
    return kind.bits(x)


def _on_sign(op: Opcode, kind: FloatType) -> Callable[..., Lanes]:
    unsigned = np.dtype(f"u{kind.dtype.itemsize}")
    sign = unsigned.type(1 << 8 * unsigned.itemsize - 1)

    def function(*given: Lanes) -> Lanes:
        bits = (
            kind.bits(kind.values(given[-1], flush=True)) if "ftz" in op.flags else given[-1].view(unsigned)
        )
        if op.name == "copysign":
            return np.asarray(given[0].view(unsigned) & sign | bits & ~sign)
        return np.asarray(bits ^ sign if op.name == "neg" else bits & ~sign)

    return function


def decode(op: Opcode) -> Operation:
    op.allow(*_DIRECTIONS, "ftz", "sat", "relu", "approx", "full", "NaN", "xorsign", "abs")
    if len(op.types) != 1:
        raise Unsupported
    kind, mode, flush = float_type(op.types[0]), op.choice(_DIRECTIONS, "rn"), "ftz" in op.flags
    if op.name in ("neg", "abs", "copysign"):
        function = _on_sign(op, kind)
    elif op.name in _ONE_STEP and op.types[0] == "f32" and op.flags in ((), ("rn",)):

        def function(*given: Lanes) -> Lanes:  # The commonest case, which numpy rounds itself.
            return kind.bits(_ONE_STEP[op.name](*given))
    else:
        exact = _unrounded(op, mode)

        def function(*given: Lanes) -> Lanes:
            return finished(exact(*(kind.values(x, flush=flush) for x in given)), op, kind, mode, flush=flush)

    if op.types[0].endswith("x2"):
        function = on_halves(function, np.dtype(np.uint16))
    return operation(function, op.types[0], approximate=bool({"approx", "full"} & set(op.flags)))
