"""The arithmetic in a kernel's YAML, such as `ceil(blocks / 128)`."""

import ast
import math
import operator
import re
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import numpy as np

from hwbed.core.errors import InputError, suggest

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "ceil": math.ceil,
    "floor": math.floor,
    "min": min,
    "max": max,
    "next_power_of_2": lambda x: 1 << (max(math.ceil(x), 1) - 1).bit_length(),
}
_GRAMMAR = "Use numbers, names, + - * / // %, ceil, floor, min, max and next_power_of_2."


def is_number(value: Any) -> bool:
    return isinstance(value, int | np.float32)


def plain(number: Any) -> int | float:
    return float(number) if isinstance(number, np.float32) or number % 1 else int(number)


def with_sizes(text: str, names: Mapping[str, Any]) -> str:
    """Work out what stands in braces and uses a size, as in `gemm<{n}, {k / 2}>`."""
    sized = r"\{([^{}]*\b[mnk]\b[^{}]*)\}"
    return re.sub(sized, lambda found: str(whole(found[1], names, 0, 2**63 - 1)), text)


def evaluate(text: str, names: Mapping[str, Any]) -> Fraction | np.float32:
    """Whole numbers and their quotients are exact. Once a float takes part, each step rounds to float32."""

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=int(number) | float(number)):
                return number if isinstance(number, int) else np.float32(number)
            case ast.Name(id=name):
                if name not in names:
                    raise InputError(f"unknown name '{name}'. {suggest(name, names)}")
                if not is_number(names[name]):
                    raise InputError(f"{name} is an array, and can only be passed whole.")
                return names[name]
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], left, right)
            case ast.UnaryOp(op=op, operand=operand) if type(op) in _OPERATORS:
                return apply(_OPERATORS[type(op)], operand)
            case ast.Call(func=ast.Name(id=name), args=given, keywords=[]) if name in _FUNCTIONS:
                return apply(_FUNCTIONS[name], *given)
        raise SyntaxError

    def apply(function: Callable[..., Any], *nodes: ast.AST) -> Any:
        given = [value(node) for node in nodes]
        kind = np.float32 if any(isinstance(each, np.float32) for each in given) else Fraction
        return function(*map(kind, given))

    try:
        with np.errstate(all="ignore"):
            result = value(ast.parse(text.strip(), mode="eval").body)
    except InputError:
        raise
    except (SyntaxError, TypeError, ValueError, RecursionError):
        raise InputError(f"cannot read `{text}`. {_GRAMMAR}") from None
    except ArithmeticError:
        raise InputError(f"`{text}` divides by zero, or overflows.") from None
    return result if isinstance(result, np.float32) else Fraction(result)


def whole(text: str, names: Mapping[str, Any], least: int, most: int) -> int:
    result = evaluate(text, names)
    if not least <= result <= most or result % 1:
        sizes = ", ".join(f"{name} = {names[name]}" for name in "mnk" if name in names)
        remedy = " Use ceil(...) or //, or set `multiples`." if result % 1 else ""
        rule = f"must be a whole number from {least:,} to {most:,}"
        raise InputError(f"`{text}` is {float(result):.10g} when {sizes}, and {rule}.{remedy}")
    return int(result)
