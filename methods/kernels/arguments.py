"""Turns a description's `arguments` into what a CUDA or PTX kernel's parameters take."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from hwbed.core.errors import InputError, about
from hwbed.emu.cuda.device import Struct
from hwbed.emu.ptx.syntax import Variable
from hwbed.methods.kernels.expressions import evaluate, is_number, whole
from hwbed.methods.kernels.operands import Operands
from hwbed.methods.kernels.structs import Field

Layout = Callable[[int, int, tuple[str, ...]], list[Field]]
"""From a parameter's index, its size and any fields' names, to those fields."""
_WORDS = {"true": "1", "false": "0", "null": "0"}


def bound(
    given: Sequence[str | Mapping[str, str]],
    entry: str,
    parameters: list[Variable],
    layout: Layout,
    operands: Operands,
) -> list[Any]:
    """A struct takes one mapping of its fields, or else as many of the list's items as it has fields."""
    places, needed = [], 0
    for index, parameter in enumerate(parameters):
        fields, item = None, given[needed] if needed < len(given) else ""
        if parameter.type == "b8" and (parameter.bytes != 1 or not isinstance(item, str)):
            fields = layout(index, parameter.bytes or 0, () if isinstance(item, str) else tuple(item))
        places.append((needed, fields))
        needed += len(fields) if fields and isinstance(item, str) else 1
    if needed != len(given):
        counting = ", counting each field of a struct" if needed != len(parameters) else ""
        raise InputError(f"{entry} takes {needed}{counting}, and {len(given)} are listed.")

    def value(text: str | Mapping[str, str], type: str, *key: str | int) -> Any:
        with about(*key):
            if not isinstance(text, str):
                raise InputError("the kernel takes a number or a pointer here, and not a struct.")
            return _argument(text, type, operands)

    arguments = []
    for parameter, (at, fields) in zip(parameters, places, strict=True):
        item = given[at]
        if fields is None:
            arguments.append(value(item, parameter.type, at))
            continue
        if isinstance(item, str):
            values = [value(given[row], field.type, row) for row, field in enumerate(fields, at)]
        else:
            values = [
                value(item[name], field.type, at, name) for name, field in zip(item, fields, strict=True)
            ]
        offsets = [field.offset for field in fields]
        arguments.append(Struct(parameter.bytes or 0, list(zip(offsets, values, strict=True))))
    return arguments


def in_memory(text: str, operands: Operands) -> Any:
    """Return the buffer that `[tensor_scale]` stands for, or None for other text."""
    if found := re.fullmatch(r"\[(.+)\]", text):
        return operands.hold(np.float32(evaluate(found[1], operands.names)), found[1])
    return None


def _argument(text: str, type: str, operands: Operands) -> Any:
    """The kernel's own parameter decides the type. A float given to a pointer is put in memory."""
    kind, names, text = type.rstrip("0123456789"), operands.names, _WORDS.get(text, text)
    size, is_float = int(type.removeprefix(kind)) // 8, kind in ("f", "bf")
    value: Any = names[text] if text in names else in_memory(text, operands)
    is_array = value is not None and not is_number(value)
    value = value if is_array else evaluate(text, names)
    if not is_array and is_float:
        return (ml_dtypes.bfloat16 if kind == "bf" else np.dtype(f"f{size}").type)(float(value))
    if not is_array and not isinstance(value, np.float32):
        span = 2 ** (8 * size)
        most = 0 if kind == "pointer" else span - 1
        return np.dtype(f"u{size}").type(whole(text, names, -span // 2 if most else 0, most) % span)
    if not is_array and type == "b32":  # Newer compilers leave a float parameter's type open.
        return value
    if is_float or size != 8:
        given, taken = "an array" if is_array else "a float", "a float" if is_float else "an integer"
        raise InputError(f"`{text}` is {given}, and the kernel takes {taken} here. Check the order.")
    return value if is_array else operands.hold(value, text)
