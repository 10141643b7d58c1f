"""An opcode's parts, and what a decoded arithmetic instruction is."""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.emu.ptx.syntax import type_bytes

Lanes = NDArray[Any]
"""A value for each running thread."""

_TYPE = re.compile(r"pred|[bsuf]\d+(x[24])?|bf16(x2)?|tf32|u?e\dm\d(x\d)?")
_WHOLE_TYPE = re.compile(r"[bsu](8|16|32|64)|[su]16x2|b?f16(x2)?|f32(x2)?|f64|tf32")
_NARROW = {
    **{f"{type}x{count}": f"u{count}" for type in ("e4m3", "e5m2", "e3m2", "e2m3") for count in (2, 4)},
    **{"ue8m0x2": "u2", "e2m1x2": "u1", "e2m1x4": "u2", "pred": "?"},
}


class Unsupported(Exception):
    """The interpreter lacks this instruction, or this form of it. The machine names it."""


class Opcode(NamedTuple):
    name: str
    types: tuple[str, ...]
    flags: tuple[str, ...]
    text: str

    def allow(self, *flags: str) -> None:
        """Refuse any other flag, since ignoring it could give wrong results."""
        if not set(self.flags) <= set(flags):
            raise Unsupported

    def choice(self, options: Any, default: str | None = None) -> str:
        chosen = next((flag for flag in self.flags if flag in options), default)
        if chosen is None:
            raise Unsupported
        return chosen


@functools.cache
def opcode_of(text: str) -> Opcode:
    name, *parts = text.split(".")
    types = tuple(part for part in parts if _TYPE.fullmatch(part))
    return Opcode(name, types, tuple(part for part in parts if part not in types), text)


@functools.cache
def storage(type: str) -> np.dtype[Any]:
    """Return how a PTX type is held. Packed types and floats below 32 bits are held as their bits."""
    if type not in _NARROW and not _WHOLE_TYPE.fullmatch(type):
        raise Unsupported
    kind = "f" if type in ("f32", "f64") else "i" if re.fullmatch(r"s\d+", type) else "u"
    return np.dtype(_NARROW.get(type, f"{kind}{type_bytes(type)}"))


WORD, PREDICATE = storage("u32"), storage("pred")


class Operation(NamedTuple):
    """An instruction whose results depend on its operands alone. Vector operands are given piece by piece."""

    function: Callable[..., Any]
    """It returns an array, or a list of them for several results."""
    operands: tuple[np.dtype[Any], ...]
    """The last type is also that of any further operands."""
    caveat: str = ""
    """Why a GPU may give other bits."""


def operation(function: Callable[..., Any], *types: str, caveat: str = "") -> Operation:
    return Operation(function, tuple(map(storage, types)), caveat)


def on_halves(function: Callable[..., Lanes], half: np.dtype[Any]) -> Callable[..., Lanes]:
    """Apply a function to both halves of packed values."""
    whole = np.dtype(f"u{2 * half.itemsize}")
    return lambda *pairs: function(*[each.view(half) for each in pairs]).view(whole)
