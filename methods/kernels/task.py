"""What a kernel claims to compute, and one case of it with the emulator's answer."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.cuda.device import Device

Arrays = dict[str, NDArray[Any]]


class Signature(NamedTuple):
    """The names of an operation's arguments."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    large: tuple[str, ...]
    """The operand whose traffic decides the time."""
    sizes: str = "mk"


_B = ("b_payload", "b_scales")
OPERATIONS = {
    "max": Signature(("x",), ("out",), ("x",)),
    "quantize": Signature(("x", "tensor_scale"), ("payload", "scales"), ("x",)),
    "dequantize": Signature(("payload", "scales", "tensor_scale"), ("out",), ("out",)),
    "gemm-w4a4": Signature(("a_payload", "a_scales", *_B, "alpha"), ("out",), _B, "mnk"),
    "gemm-w4a16": Signature(("x", *_B, "b_tensor_scale"), ("out",), _B, "mnk"),
}
FAMILIES = (
    "gaussian",
    "ties",
    "boundaries",
    "zeros",
    "subnormals",
    "spread",
    "extremes",
    "codes",
    "peaks",
    "given-scale",
    "near-ties",
    "exact-sums",
    "sparse",
)
MIXED = "mixed"
NARROWABLE = ("weights", "block scales", "tensor scale")
"""What a kernel may round to 16 bits as it decodes. The first two include the factors after them."""


class Narrowing(NamedTuple):
    dtype: str
    steps: tuple[str, ...]


@dataclass(frozen=True)
class Task:
    operation: str
    format: emu.Format
    dtype: str = "float32"
    """Of `x`."""
    accumulate: str = "ordered"
    """A contract of `emu.matmul`; or any, which is checked against an error bound."""
    output_dtype: str = "float32"
    swizzled: bool = False
    multiples: Mapping[str, int] = field(default_factory=dict)
    most: Mapping[str, int] = field(default_factory=dict)
    skip: tuple[str, ...] = ()
    a_format: emu.Format | None = field(default=None, kw_only=True)
    """Of a product's first operand, if it is not `format`."""
    match: str = field(default="exact", kw_only=True)
    """exact, or rounding."""
    element_rounding: str = field(default="even", kw_only=True)
    shapes: tuple[Mapping[str, int], ...] = field(default=(), kw_only=True)
    tensor_scale: float | None = field(default=None, kw_only=True)
    """Of a quantizer that takes none."""
    is_described: bool = field(default=False, kw_only=True)
    """Whether it comes from a YAML file, whose keys its author can change."""
    # Under `match: rounding`, validation tries these in turn.
    narrowing: Narrowing | None = field(default=None, kw_only=True)
    short_sums: bool = field(default=False, kw_only=True)

    @property
    def signature(self) -> Signature:
        return OPERATIONS[self.operation]

    @property
    def is_product(self) -> bool:
        return "n" in self.signature.sizes

    @property
    def is_bounded(self) -> bool:
        return self.is_product and (self.accumulate == "any" or self.match == "rounding")

    @property
    def arithmetic(self) -> str:
        """What is taken to be less precise than float32, as a phrase."""
        parts = ["FP8 tensor cores' 13-bit sums"] if self.short_sums else []
        if self.narrowing:
            parts.append(f"its {' and '.join(self.narrowing.steps)} rounded to {self.narrowing.dtype}")
        return f"with {' and '.join(parts)}" if parts else ""

    def step(self, size: str) -> int:
        """Return what m, n or k must be a multiple of."""
        return math.lcm(self.multiples.get(size, 1), self.format.block_size if size == "k" else 1)


@dataclass(frozen=True)
class Case:
    family: str
    sizes: dict[str, int]
    operands: tuple[Any, ...]
    """As the emulator takes them: arrays of values, or `Quantized`."""
    arrays: Arrays
    numbers: dict[str, np.float32]
    expected: Arrays
    mixture: tuple[str, ...] = ()
    """The families that take turns by row, in a mixed case."""

    @property
    def name(self) -> str:
        return f"{self.family}, {', '.join(f'{name} = {size}' for name, size in self.sizes.items())}"


@dataclass(frozen=True)
class Subject:
    """A kernel or function under test."""

    name: str
    task: Task
    run: Callable[[Case, Device], Arrays]
    architecture: str | None = None
    is_python: bool = False
    allows_unwritten_shared: bool = False
