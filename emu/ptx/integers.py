"""Integer arithmetic, logic and bit fields."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.ptx.opcodes import Lanes, Opcode, Operation, Unsupported, on_halves, operation, storage


def _bits(a: Lanes) -> Lanes:
    """Return [lanes, width], the lowest bit first."""
    return np.unpackbits(np.ascontiguousarray(a)[:, None].view(np.uint8), axis=1, bitorder="little")


def _length(a: Lanes) -> Lanes:
    return np.asarray((_bits(a) * np.arange(1, 8 * a.itemsize + 1, dtype=np.uint32)).max(axis=1))


# numpy's shifts by the width or more clamp, as PTX's do.
_PLAIN: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "rem": np.fmod,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
    "popc": lambda a: _bits(a).sum(axis=1, dtype=np.uint32),
    "clz": lambda a: 8 * a.itemsize - _length(a),
    "brev": lambda a: np.packbits(_bits(a)[:, ::-1], axis=1, bitorder="little").view(a.dtype)[:, 0],
    "sad": lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c,
}


def _plain(op: Opcode) -> Operation:
    op.allow(*{"min": ["relu"], "max": ["relu"], "add": ["sat"], "sub": ["sat"]}.get(op.name, []))
    type, plain = op.types[0], _PLAIN[op.name]

    def clamped(*given: Lanes) -> Lanes:
        limits = np.iinfo(given[0].dtype)
        exact = plain(*(each.astype(np.int64) for each in given))
        return np.asarray(np.clip(exact, 0 if "relu" in op.flags else limits.min, limits.max), limits.dtype)

    function = clamped if op.flags else plain
    return operation(on_halves(function, storage(type[:-2])) if type.endswith("x2") else function, type)


def _multiply(op: Opcode) -> Operation:
    op.allow("lo", "hi", "wide")
    type, part = op.types[0], op.choice(("lo", "hi", "wide"))
    narrow = storage(type)
    width = 8 * narrow.itemsize
    wide = np.dtype(object if width == 64 else f"{narrow.kind}{2 * narrow.itemsize}")

    def function(a: Lanes, b: Lanes, c: Any = 0) -> Lanes:
        if op.name.endswith("24"):
            product = (a << 8 >> 8).astype(wide) * (b << 8 >> 8) >> 16 * (part == "hi")
            return np.asarray(product.astype(narrow) + c)
        product = a * b if part == "lo" else a.astype(wide) * b.astype(wide)
        return np.asarray(((product >> width).astype(narrow) if part == "hi" else product) + c)

    return operation(function, type, type, f"{type[0]}{2 * width}" if part == "wide" else type)


def _shift(op: Opcode) -> Operation:
    op.allow()
    shift = operator.lshift if op.name == "shl" else operator.rshift
    return operation(lambda a, by: shift(a, np.minimum(by, 64).astype(a.dtype)), op.types[0], "u32")


def _joined(low: Lanes, high: Lanes) -> Lanes:
    return np.asarray(high.astype(np.uint64) << 32 | low)


def _funnel(op: Opcode) -> Operation:
    op.allow("l", "r", "wrap", "clamp")

    def function(low: Lanes, high: Lanes, by: Lanes) -> Lanes:
        by = by & 31 if "wrap" in op.flags else np.minimum(by, 32)
        return np.asarray(_joined(low, high) >> (32 - by if "l" in op.flags else by)).astype(np.uint32)

    return operation(function, "b32")


def _permute(op: Opcode) -> Operation:
    op.allow()

    def function(low: Lanes, high: Lanes, selector: Lanes) -> Lanes:
        eight = _joined(low, high)
        result: Lanes = np.zeros(1, np.uint32)
        for i in range(4):
            nibble = selector >> 4 * i
            byte = (eight >> (nibble & 7) * 8).astype(np.uint32) & 0xFF
            result = result | np.where(nibble & 8, (byte >> 7) * 0xFF, byte) << 8 * i
        return np.asarray(result)

    return operation(function, "b32")


def _truth_table(op: Opcode) -> Operation:
    op.allow()

    def function(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
        result = a & b & c & 0
        for row in range(8):
            if table[0] >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return np.asarray(result)

    return operation(function, "b32")


def _field(op: Opcode) -> Operation:
    op.allow()
    type = op.types[0]
    dtype = storage(type)
    width = 8 * dtype.itemsize

    def bounds(start: Lanes, length: Lanes) -> tuple[Lanes, Lanes]:
        return (start & 255).astype(dtype), np.minimum(length & 255, width).astype(dtype)

    def extract(a: Lanes, start: Lanes, length: Lanes) -> Lanes:
        start, length = bounds(start, length)
        return np.asarray(a >> start << width - length >> width - length)

    def insert(field: Lanes, into: Lanes, start: Lanes, length: Lanes) -> Lanes:
        start, length = bounds(start, length)
        mask = ~(~dtype.type(0) << length) << start
        return np.asarray(into & ~mask | field << start & mask)

    return operation(extract, type, "u32") if op.name == "bfe" else operation(insert, type, type, "u32")


def _find_bit(op: Opcode) -> Operation:
    op.allow("shiftamt")

    def function(a: Lanes) -> Lanes:
        length = _length(np.where(a < 0, ~a, a))
        found = 8 * a.itemsize - length if op.flags else length - 1
        return np.where(length == 0, np.uint32(0xFFFFFFFF), found)

    return operation(function, op.types[0])


def _dot(op: Opcode) -> Operation:
    op.allow()

    def function(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        def byte(word: Lanes, index: int) -> Lanes:
            return np.asarray(word << 24 - 8 * index >> 24).view(np.uint32)

        return np.asarray(sum(byte(a, i) * byte(b, i) for i in range(4)) + c)

    return operation(function, *op.types, "u32")


_FAMILIES = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("mul", "mad", "mul24", "mad24"), _multiply),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("bfe", "bfi"), _field),
    "shf": _funnel,
    "prmt": _permute,
    "lop3": _truth_table,
    "bfind": _find_bit,
    "dp4a": _dot,
}


def decode(op: Opcode) -> Operation:
    if op.name not in _FAMILIES or not op.types:
        raise Unsupported
    return _FAMILIES[op.name](op)
