"""`cvt`: between integers and floats of every size, and to and from packed floats of 8, 6 and 4 bits."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.ptx.opcodes import Lanes, Opcode, Operation, Unsupported, operation, storage
from hwbed.emu.ptx.rounding import MODES, encoder, float_type, is_float, sum_to_odd

_TO_WHOLE: dict[str, Any] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_OPEN_RANDOM_BITS = "`cvt.rs` may share its random bits among four values otherwise on a GPU"


def _exact_values(op: Opcode) -> Callable[[Lanes], Lanes]:
    to, source = op.types
    if is_float(source):
        kind, flush = float_type(source), "ftz" in op.flags and source == "f32"
        whole = _TO_WHOLE.get(op.choice(_TO_WHOLE, ""), np.asarray)
        return lambda given: whole(kind.values(given, flush=flush))
    if storage(source).itemsize < 8 or to == "f64":
        return lambda given: given.astype(np.float64)
    return lambda given: sum_to_odd((given >> 32) * 2.0**32, (given & 0xFFFFFFFF).astype(np.float64))


def _encoder(op: Opcode) -> Callable[[Lanes], Lanes]:
    flags = tuple(flag for flag in op.flags if flag != "ftz" or op.types[0] == "f32")
    return encoder(op.types[0], op.choice(MODES, "rn"), flags)


def _to_integer(op: Opcode) -> Callable[[Lanes], Lanes]:
    dtype, source = storage(op.types[0]), storage(op.types[1])
    least, most = np.iinfo(dtype).min, np.iinfo(dtype).max
    if not is_float(op.types[1]):
        bounds = max(least, np.iinfo(source).min), min(most, np.iinfo(source).max)
        return lambda given: (np.clip(given, *bounds) if "sat" in op.flags else given).astype(dtype)
    exact, top_bit = _exact_values(op), (least or most // 2 + 1) * (8 in (dtype.itemsize, source.itemsize))

    def function(given: Lanes) -> Lanes:
        values = exact(given)
        result = np.where(values >= most, dtype.type(most), np.maximum(values, least).astype(dtype))
        return np.where(np.isnan(values), dtype.type(top_bit), result)

    return function


def _joined(pieces: list[Lanes], dtype: np.dtype[Any]) -> Lanes:
    """The first piece goes on top."""
    width, whole = 8 * dtype.itemsize // len(pieces), pieces[0].astype(dtype)
    for piece in pieces[1:]:
        whole = whole << width | piece
    return whole


def _to_pair(op: Opcode) -> Operation:
    (to, source), exact, encode = op.types, _exact_values(op), _encoder(op)
    dtype, given = storage(to), storage(source)
    if not source.endswith("x2"):
        return operation(lambda a, b: _joined([encode(exact(a)), encode(exact(b))], dtype), source)
    width, half = 4 * given.itemsize, np.dtype(f"u{float_type(source).dtype.itemsize}")

    def function(pair: Lanes) -> Lanes:
        halves = (pair >> width).astype(half), (pair & (1 << width) - 1).astype(half)
        return _joined([encode(exact(each)) for each in halves], dtype)

    if given.itemsize > 2:
        return operation(function, source)
    with np.errstate(all="ignore"):
        return operation(function(np.arange(256**given.itemsize).astype(given)).take, source)


def _stochastic(op: Opcode) -> Operation:
    to, source = op.types
    kind, exact, encode, count = float_type(to), _exact_values(op), _encoder(op), int(to[-1])
    if count == 2:
        width = 13 if to == "f16x2" else 16
        shifts = [16, 0]
    else:
        width, shifts = 8, [24, 8, 16, 0]

    def function(*given: Lanes) -> Lanes:
        fractions = [(given[count] >> shift & (1 << width) - 1) * 2.0**-width for shift in shifts]
        pieces = [encode(kind.stochastically(exact(x), f)) for x, f in zip(given, fractions, strict=False)]
        return _joined(pieces, storage(to))

    return operation(function, *[source] * count, "b32", caveat=_OPEN_RANDOM_BITS if count == 4 else "")


def _pack(op: Opcode) -> Operation:
    op.allow("pack", "sat")
    width = int(op.types[0][1:])
    least = -(1 << width - 1) if op.types[0][0] == "s" else 0

    def function(a: Lanes, b: Lanes, rest: Any = 0) -> Lanes:
        a, b = (
            np.clip(x, least, least + (1 << width) - 1).view(np.uint32) & (1 << width) - 1 for x in (a, b)
        )
        return np.asarray(rest << 2 * width | a << width | b)

    return operation(function, "s32", "s32", "b32")


def decode(op: Opcode) -> Operation:
    if "pack" in op.flags:
        return _pack(op)
    op.allow(*MODES, *_TO_WHOLE, "rs", "ftz", "sat", "satfinite", "relu")
    if len(op.types) != 2:
        raise Unsupported
    to, source = op.types
    if not is_float(to):
        if to[0] not in "su" or "x" in to + source:
            raise Unsupported
        return operation(_to_integer(op), source)
    if (to, source[1:]) == ("f64", "64") and source != "f64" and "rn" not in op.flags:
        raise Unsupported
    if "rs" in op.flags:
        return _stochastic(op)
    if to.endswith("x2"):
        return _to_pair(op)
    if "x" in to + source:
        raise Unsupported
    exact, encode = _exact_values(op), _encoder(op)
    if is_float(source) and storage(source).itemsize == 2:
        with np.errstate(all="ignore"):
            return operation(encode(exact(np.arange(2**16, dtype=np.uint16))).take, source)
    return operation(lambda given: encode(exact(given)), source)
