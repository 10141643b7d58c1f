"""An opcode's parts, and what a decoded arithmetic instruction is."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.emu.ptx.syntax import type_bytes

Lanes = NDArray[Any]
"""A value for each running thread. A constant has one, which broadcasts."""

_TYPE = re.compile(r"pred|[bsuf]\d+(x2)?|bf16(x2)?|tf32|u?e\dm\d(x\d)?")
_NARROW = {"e4m3x2": "u2", "e5m2x2": "u2", "ue8m0x2": "u2", "e2m1x2": "u1", "pred": "?"}


class Unsupported(Exception):
    """The interpreter lacks this instruction, or this form of it. The machine names it."""


class Opcode(NamedTuple):
    name: str
    types: tuple[str, ...]
    flags: tuple[str, ...]

    @classmethod
    def of(cls, text: str) -> "Opcode":
        name, *parts = text.split(".")
        types = tuple(part for part in parts if _TYPE.fullmatch(part))
        return cls(name, types, tuple(part for part in parts if part not in types))

    def allow(self, *flags: str) -> None:
        """Refuse any other flag, since ignoring it could give wrong results."""
        if not set(self.flags) <= set(flags):
            raise Unsupported

    def choice(self, options: Any, default: str | None = None) -> str:
        chosen = next((flag for flag in self.flags if flag in options), default)
        if chosen is None:
            raise Unsupported
        return chosen


def storage(type: str) -> np.dtype[Any]:
    """Return how a PTX type is held. Packed types and floats below 32 bits are held as their bits."""
    size = type_bytes(type)
    if type not in _NARROW and (size not in (1, 2, 4, 8) or type[0] == "e" or type[:2] == "ue"):
        raise Unsupported
    kind = "f" if type in ("f32", "f64") else "i" if re.fullmatch(r"s\d+", type) else "u"
    return np.dtype(_NARROW.get(type, f"{kind}{size}"))


class Operation(NamedTuple):
    """An instruction whose result depends on its operands alone."""

    function: Callable[..., Lanes]
    operands: tuple[np.dtype[Any], ...]
    """The last type is also that of any further operands."""
    approximate: bool = False
    """A GPU gives a nearby value, by a rule that NVIDIA does not publish."""


def operation(function: Callable[..., Any], *types: str, approximate: bool = False) -> Operation:
    return Operation(function, tuple(map(storage, types)), approximate)


def on_halves(function: Callable[..., Lanes], half: np.dtype[Any]) -> Callable[..., Lanes]:
    """Apply a function of 16-bit values to both halves of 32-bit words."""

    def packed(*words: Lanes) -> Lanes:
        halves = (np.ascontiguousarray(each).view(half) for each in np.broadcast_arrays(*words))
        return function(*halves).view(np.uint32)

    return packed
