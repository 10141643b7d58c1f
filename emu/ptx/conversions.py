"""`cvt`: between integers and floats of every size, and to and from pairs of 8-bit and 4-bit floats."""

import numpy as np

from hwbed.emu.ptx.floats import finished
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Operation, Unsupported, operation, storage
from hwbed.emu.ptx.rounding import MODES, float_type, is_float, sum_to_odd

_TO_WHOLE = ("rni", "rzi", "rmi", "rpi")


def _half_width(pair: str) -> int:
    return 4 * storage(pair).itemsize


def _exact_values(op: Opcode, given: Lanes) -> Lanes:
    to, source = op.types
    if is_float(source):
        values = float_type(source).values(given, flush="ftz" in op.flags and source == "f32")
        whole = op.choice(_TO_WHOLE, "")
        return MODES[whole[:-1]](values) if whole else values
    if given.itemsize < 8 or to == "f64":
        return given.astype(np.float64)
    return sum_to_odd((given >> 32) * 2.0**32, (given & 0xFFFFFFFF).astype(np.float64))


def _to_float(op: Opcode, given: Lanes) -> Lanes:
    kind, values = float_type(op.types[0]), _exact_values(op, given)
    if op.types[0] == "ue8m0x2":  # It has neither a sign nor zero, and Inf becomes NaN.
        values = np.maximum(np.abs(values), 2.0**-127)
    flush = "ftz" in op.flags and op.types[0] == "f32"
    return finished(values, op, kind, op.choice(MODES, "rn"), flush=flush)


def _to_integer(op: Opcode, given: Lanes) -> Lanes:
    dtype = storage(op.types[0])
    limits = np.iinfo(dtype)
    if not is_float(op.types[1]):
        own = np.iinfo(given.dtype)
        clamped = np.clip(given, max(limits.min, own.min), min(limits.max, own.max)) if op.flags else given
        return np.asarray(clamped.astype(dtype))
    values = _exact_values(op, given)
    result = np.where(
        values >= limits.max, dtype.type(limits.max), np.maximum(values, limits.min).astype(dtype)
    )
    top_bit = (limits.min or limits.max // 2 + 1) * (8 in (dtype.itemsize, given.itemsize))
    return np.where(np.isnan(values), dtype.type(top_bit), result)


def decode(op: Opcode) -> Operation:
    op.allow(*MODES, *_TO_WHOLE, "ftz", "sat", "satfinite", "relu")
    if len(op.types) != 2:
        raise Unsupported
    to, source = op.types
    if not is_float(to):
        if to[0] not in "su":
            raise Unsupported
        return operation(lambda given: _to_integer(op, given), source)
    if (to, source[1:]) == ("f64", "64") and source != "f64" and "rn" not in op.flags:
        raise Unsupported
    if not to.endswith("x2"):
        return operation(lambda given: _to_float(op, given), source)

    def pair(*given: Lanes) -> Lanes:  # The first of two operands goes to the upper half.
        if source.endswith("x2"):
            width, half = _half_width(source), f"u{float_type(source).dtype.itemsize}"
            given = (given[0] >> width).astype(half), (given[0] & (1 << width) - 1).astype(half)
        upper, lower = (_to_float(op, each).astype(storage(to)) for each in given)
        return np.asarray(upper << _half_width(to) | lower)

    return operation(pair, source)
