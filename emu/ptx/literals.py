"""PTX's numbers and constant expressions."""

import ast
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

_INTEGERS = re.compile(r"(?:0[xX][0-9a-fA-F]++U?|0[bB][01]++U?|[0-9]++U?(?!\w)|[-+*~&|^<>() ])+")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.USub: operator.neg,
    ast.Invert: operator.invert,
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.LShift: lambda value, bits: value << min(bits, 64),  # No register is wider.
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.BitXor: operator.xor,
}


def number(text: str) -> Any:
    """Return an int or a numpy float. Any other text raises `ValueError`."""
    if found := re.fullmatch(r"(-?)0[fFdD]((?:[0-9a-fA-F]{8}){1,2})", text):
        size = len(found[2]) // 2
        value = np.array(int(found[2], 16), f"u{size}").view(f"f{size}")[()]
        return -value if found[1] else value
    if re.fullmatch(r"-?0\d+", text):
        return int(text, 8)
    if "." in text:
        return np.float64(text)
    if not _INTEGERS.fullmatch(text):
        raise ValueError(text)
    try:
        return _folded(ast.parse(text.replace("U", ""), mode="eval").body)
    except (SyntaxError, KeyError, RecursionError, MemoryError):  # The last two mean that it nests too deep.
        raise ValueError(text) from None


def _folded(node: ast.expr) -> int:
    """Evaluate a constant expression, such as lop3's (0xf0 & 0xcc) | 0xaa. These operators bind as C's do."""
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp():
            return int(_OPERATORS[type(node.op)](_folded(node.operand)))
        case ast.BinOp():
            return int(_OPERATORS[type(node.op)](_folded(node.left), _folded(node.right)))
    raise SyntaxError
