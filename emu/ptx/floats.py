"""Floating-point arithmetic, on float64, float32, float16 and bfloat16, on pairs, and in mixed precision."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.ptx import fused
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Operation, Unsupported, on_halves, operation
from hwbed.emu.ptx.rounding import encoder, float_type, sum_to_odd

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
_FLAGS = {
    **dict.fromkeys(("add", "sub", "mul", "mad"), (*_DIRECTIONS, "sat")),
    **dict.fromkeys(("div", "rcp", "sqrt"), (*_DIRECTIONS, "approx", "full")),
    **dict.fromkeys(("min", "max"), ("NaN", "xorsign", "abs")),
    **dict.fromkeys(("neg", "abs", "copysign"), ()),
    **dict.fromkeys(_APPROXIMATE, ("approx",)),
    "fma": (*_DIRECTIONS, "sat", "relu"),
}
_COMMON = ("add", "sub", "mul", "fma", "min", "max")
_ADD, _SUB, _MUL, _FMA, _MIN, _MAX = range(6)


def _flushed(x: Any, least: Any) -> Any:
    return x * np.float32(0) if abs(x) < least else x


def _common(name: Any, least: Any, results: Any, a: Any, b: Any, c: Any) -> None:
    """Compute what kernels mostly do, in float32 and to the nearest. Sizes below `least` are flushed."""
    for i in range(len(a)):
        x, y, z = _flushed(a[i], least), _flushed(b[i], least), _flushed(c[i], least)
        if name >= _MIN:
            above = x > y or (x == y and np.float32(y).view(np.int32) < 0)  # −0 is below +0.
            result = x if y != y or (x == x and above == (name == _MAX)) else y
        else:
            result = x + y if name == _ADD else x - y if name == _SUB else x * y
            result = fused.fma(x, y, z) if name == _FMA else result
        results[i] = np.float32(_flushed(result, least)).view(np.uint32) if result == result else 0x7FFFFFFF


def _quickly(op: Opcode) -> Callable[..., Lanes]:
    given = types.float32[::1]
    signature = types.int64, types.float32, types.uint32[::1], given, given, given
    kernel = compiled(_common, signature, allocates=False, extension=fused)
    name, least = _COMMON.index(op.name), np.float32(2.0**-126 if "ftz" in op.flags else 0)

    def function(a: Lanes, b: Lanes, c: Lanes | None = None) -> Lanes:
        results = np.empty(len(a), np.uint32)
        kernel(name, least, results, a, b, b if c is None else c)
        if c is not None and name >= _MIN:
            return function(results.view(np.float32), c)
        return results

    return function


def _fuse(results: Any, a: Any, b: Any, c: Any) -> None:
    for i in range(len(a)):
        results[i] = fused.fma(a[i], b[i], c[i])


def _fused_float64(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
    results = np.empty_like(a)
    compiled(_fuse, (types.float64[::1],) * 4, allocates=False, extension=fused)(results, a, b, c)
    return results


def _extreme(op: Opcode, *values: Lanes) -> Lanes:
    larger = op.name == "max"
    plain = (np.maximum if larger else np.minimum) if "NaN" in op.flags else np.fmax if larger else np.fmin
    on_ties = np.bitwise_and if larger else np.bitwise_or  # −0 is below +0.

    def choose(a: Lanes, b: Lanes) -> Lanes:
        return np.where(a == b, on_ties(a.view(np.int64), b.view(np.int64)).view(np.float64), plain(a, b))

    chosen = functools.reduce(choose, map(np.abs, values) if "abs" in op.flags else values)
    if "xorsign" in op.flags:
        return np.where(np.signbit(values[0]) ^ np.signbit(values[1]), -chosen, chosen)
    return chosen


def _is_approximate(op: Opcode) -> bool:
    return "approx" in op.flags or "full" in op.flags


def _times_reciprocal(op: Opcode, a: Lanes, b: Lanes) -> Lanes:
    """Divide as the assembler's code does. `div.full` scales a huge divisor down, and both a tiny one up."""
    single = float_type("f32")
    scale = np.where(
        np.abs(b) < 2.0**-126, 2.0**24, np.where(np.abs(b) > 2.0**126, 0.25, 1) if "full" in op.flags else 1
    )
    reciprocal = single.values((1 / (b * scale)).astype(np.float32), flush=True)
    return np.asarray(single.values((a * scale).astype(np.float32), flush="ftz" in op.flags) * reciprocal)


def _unrounded(op: Opcode, mode: str) -> Callable[..., Any]:
    wide = op.types[0] == "f64"
    if wide and mode != "rn":
        raise Unsupported
    if op.name in ("fma", "mad"):
        return _fused_float64 if wide else lambda a, b, c: sum_to_odd(a * b, c, mode)
    if op.name in ("add", "sub") and not wide:
        return lambda a, b: sum_to_odd(a, b if op.name == "add" else -b, mode)
    if op.name == "div" and _is_approximate(op):
        return functools.partial(_times_reciprocal, op)
    if op.name in ("min", "max"):
        return functools.partial(_extreme, op)
    return (_ONE_STEP | _APPROXIMATE)[op.name]


def _on_sign(op: Opcode, type: str) -> Callable[..., Lanes]:
    kind, encode = float_type(type), encoder(type)
    unsigned = np.dtype(f"u{kind.dtype.itemsize}")
    sign = unsigned.type(kind.sign)

    def function(*given: Lanes) -> Lanes:
        bits = encode(kind.values(given[-1], flush=True)) if "ftz" in op.flags else given[-1].view(unsigned)
        if op.name == "copysign":
            return np.asarray(given[0].view(unsigned) & sign | bits & ~sign)
        return np.asarray(bits ^ sign if op.name == "neg" else bits & ~sign)

    return function


def _rounded(op: Opcode, sources: list[str]) -> Callable[..., Lanes]:
    mode, flush = op.choice(_DIRECTIONS, "rn"), "ftz" in op.flags
    exact, encode = _unrounded(op, mode), encoder(op.types[0].removesuffix("x2"), mode, op.flags)
    kinds = [float_type(each) for each in sources]

    def function(*given: Lanes) -> Lanes:
        return encode(exact(*[kind.values(x, flush=flush) for kind, x in zip(kinds, given, strict=False)]))

    if op.types[0] == "f64" and {"approx", "ftz"} <= set(
        op.flags
    ):  # These use and give the upper word alone.
        upper = np.uint64(0xFFFFFFFF << 32)
        return lambda a: function(a.view(np.uint64) & upper) & upper
    return function


def decode(op: Opcode) -> Operation:
    if op.name not in _FLAGS:
        raise Unsupported
    op.allow("ftz", *_FLAGS[op.name])
    type, *narrow = op.types
    single = type.removesuffix("x2")
    if single not in ("f64", "f32", "f16", "bf16") or (narrow and (type != "f32" or len(narrow) > 1)):
        raise Unsupported
    sources = [
        *narrow * (2 if op.name == "fma" else 1),
        type,
        type,
        type,
    ]  # In mixed precision, the last is wide.
    if op.name in ("neg", "abs", "copysign"):
        function = _on_sign(op, single)
    elif op.name in _COMMON and single == "f32" and not narrow and set(op.flags) <= {"rn", "ftz"}:
        function = _quickly(op)
    else:
        function = _rounded(op, sources)
    if type != single:
        function = on_halves(function, np.dtype(np.float32 if single == "f32" else np.uint16))
    here = "a product with the correctly rounded reciprocal" if op.name == "div" else "correctly rounded"
    caveat = f"`{op.text}` is approximate on a GPU, and {here} here"
    return operation(function, *sources, caveat=caveat if _is_approximate(op) else "")
