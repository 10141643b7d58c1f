"""Every instruction that computes a value from its operands alone. Comparisons and selection are here."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.ptx import conversions, floats, integers
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Operation, Unsupported, on_halves, operation, storage
from hwbed.emu.ptx.rounding import float_type, is_float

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


def _compare(op: Opcode) -> Operation:
    op.allow(*_ORDERED, *_OPPOSITES, *_LOGIC, "ftz")
    type, relation, logic = op.types[-1], op.choice((*_ORDERED, *_OPPOSITES)), op.choice(_LOGIC, "")
    paired = type.endswith("x2")
    if paired and (logic or op.name == "setp"):
        raise Unsupported

    def holds(a: Lanes, b: Lanes, also: Any = None) -> Lanes:
        if is_float(type):
            a, b = (float_type(type).values(each, flush="ftz" in op.flags) for each in (a, b))
        found = _ORDERED[relation](a, b) if relation in _ORDERED else ~_ORDERED[_OPPOSITES[relation]](a, b)
        return np.asarray(_LOGIC[logic](found, also) if logic else found)

    def as_number(*given: Lanes) -> Lanes:
        found, to = holds(*given), op.types[0]
        if is_float(to):
            return float_type(to).bits(found.astype(np.float64))
        return np.negative(found.astype(np.uint16 if paired else storage(to)))

    function = holds if op.name == "setp" else as_number
    return operation(on_halves(function, np.dtype(np.uint16)) if paired else function, type, type, "pred")


@functools.cache
def decode(opcode: str) -> Operation:
    op = Opcode.of(opcode)
    if op.name == "cvt":
        return conversions.decode(op)
    if op.name in ("setp", "set"):
        return _compare(op)
    if op.name == "selp":
        return operation(lambda a, b, first: np.where(first, a, b), op.types[0], op.types[0], "pred")
    if op.name == "slct" and not op.flags:
        return operation(lambda a, b, sign: np.where(sign >= 0, a, b), op.types[0], *op.types)
    if op.name == "testp":
        return operation(_CLASSES[op.choice(_CLASSES)], op.types[0])
    return floats.decode(op) if op.types and is_float(op.types[-1]) else integers.decode(op)
