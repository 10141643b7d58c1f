"""Every instruction that computes from its operands alone. Moves, comparisons and selection are here."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.ptx import conversions, floats, integers
from hwbed.emu.ptx.opcodes import (
    Lanes,
    Opcode,
    Operation,
    Unsupported,
    opcode_of,
    operation,
    storage,
)
from hwbed.emu.ptx.rounding import encoder, float_type, is_float

_ORDERED: dict[str, Callable[..., Any]] = {
    "eq": operator.eq,
    "ne": lambda a, b: (a < b) | (a > b),
    "num": lambda a, b: (a == a) & (b == b),
    **dict.fromkeys(("lt", "lo"), operator.lt),
    **dict.fromkeys(("le", "ls"), operator.le),
    **dict.fromkeys(("gt", "hi"), operator.gt),
    **dict.fromkeys(("ge", "hs"), operator.ge),
}
_OPPOSITES = {"equ": "ne", "neu": "eq", "ltu": "ge", "leu": "gt", "gtu": "le", "geu": "lt", "nan": "num"}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}
_CLASSES: dict[str, Callable[..., Any]] = {
    "finite": np.isfinite,
    "infinite": np.isinf,
    "number": lambda x: x == x,
    "notanumber": np.isnan,
    "normal": lambda x: (x == 0) | np.isfinite(x) & (np.abs(x) >= np.finfo(x.dtype).smallest_normal),
    "subnormal": lambda x: (x != 0) & (np.abs(x) < np.finfo(x.dtype).smallest_normal),
}


def _relation(op: Opcode) -> Callable[..., Any]:
    type, name, flush = op.types[-1], op.choice((*_ORDERED, *_OPPOSITES)), "ftz" in op.flags
    holds: Callable[..., Any] = (
        _ORDERED[name] if name in _ORDERED else lambda a, b: ~_ORDERED[_OPPOSITES[name]](a, b)
    )
    if not is_float(type) or (type in ("f32", "f64") and not flush):
        return holds
    kind = float_type(type)
    return lambda a, b: holds(kind.values(a, flush=flush), kind.values(b, flush=flush))


def _compare(op: Opcode, results: int) -> Operation:
    op.allow(*_ORDERED, *_OPPOSITES, *_LOGIC, "ftz")
    to, type, holds = op.types[0], op.types[-1], _relation(op)
    logic, paired = _LOGIC.get(op.choice(_LOGIC, "")), type.endswith("x2")

    def predicates(a: Lanes, b: Lanes, also: Any = None) -> list[Lanes]:
        if paired:
            found = list(holds(a.view(np.uint16), b.view(np.uint16)).reshape(-1, 2).T.copy())
        else:
            found = [holds(a, b)]
            found += [~found[0]] if results > 1 else []
        return [logic(each, also) for each in found] if logic else found

    def as_number(*given: Lanes) -> Lanes:
        found = np.stack(predicates(*given), axis=1).ravel()
        if is_float(to):
            return encoder(to)(found.astype(np.float64)).view(storage(to))
        return np.negative(found.astype(np.uint16 if paired else storage(to))).view(storage(to))

    if op.name == "set":
        return operation(as_number, type, type, "pred")
    if results == 1 and not logic and not paired:
        return operation(holds, type)
    return operation(lambda *given: predicates(*given)[:results], type, type, "pred")


def _move(op: Opcode, results: int, sources: int) -> Operation:
    op.allow()
    whole = storage(op.types[0])
    piece = np.dtype(f"u{whole.itemsize // max(results, sources)}")

    def join(*pieces: Lanes) -> Lanes:
        joined = np.empty((len(pieces[0]), sources), piece)
        for index, each in enumerate(pieces):
            joined[:, index] = each
        return joined.view(whole).ravel()

    if results > 1:
        return Operation(lambda a: list(a.view(piece).reshape(-1, results).T.copy()), (whole,))
    return Operation(join, (piece,)) if sources > 1 else Operation(lambda a: a, (whole,))


def _select_by_sign(op: Opcode) -> Operation:
    op.allow("ftz")
    least = -float(np.nextafter(np.float32(2.0**-126), 0)) if op.flags else 0
    return operation(lambda a, b, sign: np.where(sign >= least, a, b), op.types[0], *op.types)


@functools.cache
def decode(opcode: str, results: int = 1, sources: int = 1) -> Operation:
    """`results` and `sources` count registers, each piece of a vector too."""
    op = opcode_of(opcode)
    if not op.types or (op.name == "mov" and min(results, sources) > 1):
        raise Unsupported
    if op.name == "mov":
        return _move(op, results, sources)
    if op.name in ("setp", "set"):
        return _compare(op, results)
    if op.name == "cvt":
        return conversions.decode(op)
    if op.name == "selp":
        op.allow()
        return operation(lambda a, b, first: np.where(first, a, b), op.types[0], op.types[0], "pred")
    if op.name == "slct":
        return _select_by_sign(op)
    if op.name == "testp":
        return operation(_CLASSES[op.choice(_CLASSES)], op.types[0])
    return floats.decode(op) if is_float(op.types[-1]) else integers.decode(op)
