"""Integer arithmetic, logic and bit fields."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.ptx.opcodes import (
    Lanes,
    Opcode,
    Operation,
    Unsupported,
    on_halves,
    opcode_of,
    operation,
    storage,
)

CARRYING = ("addc", "subc", "madc")
_PERMUTATIONS = {
    "f4e": (0x3210, 0x4321, 0x5432, 0x6543),
    "b4e": (0x5670, 0x6701, 0x7012, 0x0123),
    "rc8": (0x0000, 0x1111, 0x2222, 0x3333),
    "ecl": (0x3210, 0x3211, 0x3222, 0x3333),
    "ecr": (0x0000, 0x1110, 0x2210, 0x3210),
    "rc16": (0x1010, 0x3232, 0x1010, 0x3232),
}
"""The selector that each mode of `prmt` makes of its last operand's two low bits."""


def _bits(a: Lanes) -> Lanes:
    """Return [lanes, width], the lowest bit first."""
    return np.unpackbits(np.ascontiguousarray(a)[:, None].view(np.uint8), axis=1, bitorder="little")


def _length(a: Lanes) -> Lanes:
    for doubling in range(6):  # Set every bit below the highest.
        a = a | a >> (1 << doubling)
    return np.asarray(np.bitwise_count(a), np.uint32)


# numpy's shifts by the width or more clamp, as PTX's do.
_PLAIN: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "abs": np.abs,
    "min": np.minimum,
    "max": np.maximum,
    "div": lambda a, b: np.where(b == 0, ~b, (a - np.fmod(a, b)) // b),  # By zero, as the assembler has it.
    "rem": lambda a, b: np.where(b == 0, ~b, np.fmod(a, b)),
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "not": operator.invert,
    "cnot": lambda a: (a == 0).astype(a.dtype),
    "popc": lambda a: np.bitwise_count(a).astype(np.uint32),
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


def _upper_product(a: Lanes, b: Lanes) -> Lanes:
    """Return the upper half of 64-bit products, by long multiplication in 32-bit digits."""
    x, y, low = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    middle = (x >> 32) * (y & low) + ((x & low) * (y & low) >> 32)
    upper = (x >> 32) * (y >> 32) + (middle >> 32) + ((x & low) * (y >> 32) + (middle & low) >> 32)
    return np.asarray(upper - y * (a < 0) - x * (b < 0)).view(a.dtype)


def _multiply(op: Opcode) -> Operation:
    op.allow("lo", "hi", "wide")
    type, part = op.types[0], op.choice(("lo", "hi", "wide"))
    narrow = storage(type)
    width = 8 * narrow.itemsize
    wide = np.dtype(f"{narrow.kind}{min(2 * narrow.itemsize, 8)}")

    def function(a: Lanes, b: Lanes, c: Any = 0) -> Lanes:
        if op.name.endswith("24"):
            product = (a << 8 >> 8).astype(wide) * (b << 8 >> 8) >> 16 * (part == "hi")
            return np.asarray(product.astype(narrow) + c)
        if width == 64:
            return np.asarray(_upper_product(a, b) + c)
        product = a.astype(wide) * b.astype(wide)
        return np.asarray(((product >> width).astype(narrow) if part == "hi" else product) + c)

    if part == "lo" and op.name in ("mul", "mad"):
        return operation(operator.mul if op.name == "mul" else lambda a, b, c: a * b + c, type)
    return operation(function, type, type, f"{type[0]}{2 * width}" if part == "wide" else type)


def _shift(op: Opcode) -> Operation:
    op.allow()
    shift = operator.lshift if op.name == "shl" else operator.rshift
    if op.types[0] in ("b32", "u32"):
        return operation(shift, "u32")
    return operation(lambda a, by: shift(a, np.minimum(by, 64).astype(a.dtype)), op.types[0], "u32")


def _funnel(op: Opcode) -> Operation:
    op.allow("l", "r", "wrap", "clamp")

    def function(low: Lanes, high: Lanes, by: Lanes) -> Lanes:
        by = by & 31 if "wrap" in op.flags else np.minimum(by, 32)
        down, up = (32 - by, by) if "l" in op.flags else (by, 32 - by)
        return np.asarray(low >> down | high << up)

    return operation(function, "b32")


def _pick_bytes(results: Any, low: Any, high: Any, selectors: Any) -> None:
    for i in range(len(results)):
        eight, result = np.int64(high[i]) << 32 | np.int64(low[i]), np.int64(0)
        for place in range(4):
            nibble = np.int64(selectors[i]) >> 4 * place
            byte = eight >> (nibble & 7) * 8 & 0xFF
            result |= ((byte >> 7) * 0xFF if nibble & 8 else byte) << 8 * place
        results[i] = result


def _permute(op: Opcode) -> Operation:
    op.allow(*_PERMUTATIONS)
    kernel = compiled(_pick_bytes, (types.uint32[::1],) * 4, allocates=False)
    mode = np.array(_PERMUTATIONS[op.flags[0]], np.uint32) if op.flags else None

    def function(low: Lanes, high: Lanes, selectors: Lanes) -> Lanes:
        results = np.empty_like(low)
        kernel(results, low, high, selectors if mode is None else mode[selectors & 3])
        return results

    return operation(function, "b32")


def _truth_table(op: Opcode) -> Operation:
    op.allow()

    def evaluate(table: int, given: tuple[Lanes, ...]) -> Any:
        """The upper half of a table is for the first operand's ones."""
        if not given:
            return np.uint32(0xFFFFFFFF * table)
        upper, lower = divmod(table, 1 << (1 << len(given) - 1))
        if upper == lower:
            return evaluate(lower, given[1:])
        changed = given[0] if len(given) == 1 else given[0] & evaluate(upper ^ lower, given[1:])
        return changed ^ evaluate(lower, given[1:]) if lower else changed

    def function(a: Lanes, b: Lanes, c: Lanes, table: Lanes) -> Lanes:
        result = evaluate(int(table[0]) & 0xFF, (a, b, c))
        return np.asarray(result if result.ndim else np.full_like(a, result))

    return operation(function, "b32")


def _field(op: Opcode) -> Operation:
    op.allow()
    type = op.types[0]
    dtype = storage(type)
    width = 8 * dtype.itemsize

    def bounds(start: Lanes, length: Lanes) -> tuple[Lanes, Lanes]:
        if width == 32:  # The 64-bit forms use all of each count.
            start, length = start & 255, length & 255
        return np.minimum(start, width).astype(dtype), np.minimum(length, width).astype(dtype)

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


def _find_nth_bit(op: Opcode) -> Operation:
    op.allow()

    def function(mask: Lanes, base: Lanes, offset: Lanes) -> Lanes:
        places = base[:, None] + np.sign(offset)[:, None] * np.arange(32, dtype=np.int32)
        counts = np.cumsum(mask[:, None] >> places.view(np.uint32) & 1, axis=1)
        hits = counts == np.maximum(np.abs(offset), 1)[:, None]
        return np.where(hits.any(axis=1), places[np.arange(len(mask)), hits.argmax(axis=1)], np.int32(-1))

    return operation(function, "b32", "s32")


def _dot(op: Opcode) -> Operation:
    op.allow("lo", "hi")
    count = int(op.name[2])
    first = 2 * ("hi" in op.flags)

    def piece(word: Lanes, index: int, width: int) -> Lanes:
        return np.asarray(word << 32 - width * (index + 1) >> 32 - width).view(np.uint32)

    def function(a: Lanes, b: Lanes, c: Lanes) -> Lanes:
        return np.asarray(sum(piece(a, i, 32 // count) * piece(b, first + i, 8) for i in range(count)) + c)

    return operation(function, *op.types, "u32")


def _masks(op: Opcode) -> Operation:
    op.allow("clamp", "wrap")

    def limited(count: Lanes) -> Lanes:
        return np.asarray(count & 31 if "wrap" in op.flags else np.minimum(count, 32))

    def extend(a: Lanes, width: Lanes) -> Lanes:
        spare = (32 - limited(width)).astype(a.dtype)
        return np.asarray(a << spare >> spare)

    def mask(start: Lanes, width: Lanes) -> Lanes:
        return np.asarray(~(np.uint32(0xFFFFFFFF) << limited(width)) << limited(start))

    return operation(mask if op.name == "bmsk" else extend, op.types[0], "u32")


def _with_carry(op: Opcode) -> Operation:
    """The carry is a last operand of `addc`, `subc` and `madc`, and a second result of `.cc`."""
    op.allow("cc", "lo", "hi")
    name, type = op.name[:3], op.types[0]
    unsigned = storage(f"u{type[1:]}")
    multiply = (
        _multiply(opcode_of(f"mul.{op.choice(('lo', 'hi'))}.{type}")).function if name == "mad" else None
    )

    def function(*given: Lanes) -> Lanes | list[Lanes]:
        carry = given[-1] if op.name != name else np.zeros(len(given[0]), np.bool)
        a, b = (x.view(unsigned) for x in ((multiply(*given[:2]), given[2]) if multiply else given[:2]))
        result = a - b - carry if name == "sub" else a + b + carry
        x, y = (a, b) if name == "sub" else (result, a)
        return [result, (x < y) | (x == y) & carry] if "cc" in op.flags else result

    return operation(function, *[type] * (3 if multiply else 2), "pred")


_FAMILIES = {
    **dict.fromkeys(_PLAIN, _plain),
    **dict.fromkeys(("mul", "mad", "mul24", "mad24"), _multiply),
    **dict.fromkeys(("shl", "shr"), _shift),
    **dict.fromkeys(("bfe", "bfi"), _field),
    "shf": _funnel,
    "prmt": _permute,
    "lop3": _truth_table,
    "bfind": _find_bit,
    "fns": _find_nth_bit,
    **dict.fromkeys(("dp4a", "dp2a"), _dot),
    **dict.fromkeys(("bmsk", "szext"), _masks),
    **dict.fromkeys(CARRYING, _with_carry),
}


def decode(op: Opcode) -> Operation:
    if op.name not in _FAMILIES:
        raise Unsupported
    return _with_carry(op) if "cc" in op.flags else _FAMILIES[op.name](op)
