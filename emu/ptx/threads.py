"""The threads of some blocks of a launch, and their registers. Each thread is a lane of an array."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.cuda.device import Shape
from hwbed.emu.ptx.opcodes import Lanes, Unsupported
from hwbed.emu.ptx.syntax import Address, Negated, Operand, Register, Variable

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
RESERVED = Variable("reserved shared memory", "shared", "b8", 1024)
"""Cooperative groups keep their scratch space here, and count on its starting as zero."""


class Threads:
    """Thread t is in warp t // 32 and block t // `per_block`. Blocks are padded to whole warps."""

    def __init__(self, grid: Shape, block: Shape, blocks: range, shared_bytes: int) -> None:
        self.grid, self.block, self.blocks, self.shared_bytes = grid, block, blocks, shared_bytes
        self.per_block = -(-math.prod(block) // 32) * 32
        self.count = len(blocks) * self.per_block
        self.live = np.arange(self.count) % self.per_block < math.prod(block)
        self.address_of: Callable[[Variable], int]
        self.all = np.arange(self.count)
        self.values: dict[Any, Lanes] = {}
        """Of registers and constants, by `key_of`, for every thread. An array here is never changed."""

    def name(self, thread: int, beside: int | None = None) -> str:
        """Name a thread, counted from this batch's first. Its block is left out if `beside` is in it too."""
        name = f"thread {_coordinates(thread % self.per_block, self.block)}"
        if beside is not None and beside // self.per_block == thread // self.per_block:
            return name
        return f"{name} of block {_coordinates(self.blocks.start + thread // self.per_block, self.grid)}"

    def read(self, operand: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
        """Return an operand's values in these threads, which must not be changed."""
        key = operand.name if type(operand) is Register else key_of(operand, dtype)
        if (values := self.values.get(key)) is None:
            values = self._first_value(operand, dtype)
            if key is not None:
                self.values[key] = values
        if len(lanes) < self.count:
            values = values.take(lanes)
        if values.itemsize != dtype.itemsize:
            values = values.view(UNSIGNED[values.itemsize]).astype(UNSIGNED[dtype.itemsize])
        return values if values.dtype is dtype else values.view(dtype)

    def read_columns(self, operands: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
        """Return [lanes, registers], of a vector operand or a single one."""
        columns = np.empty((len(lanes), len(as_list(operands))), dtype)
        for index, each in enumerate(as_list(operands)):
            columns[:, index] = self.read(each, dtype, lanes)
        return columns

    def read_uniform(self, operand: Operand, lanes: Lanes) -> int:
        values = self.read(operand, UNSIGNED[4], lanes)
        if not isinstance(operand, int) and (values != values[0]).any():
            raise Unsupported
        return int(values[0])

    def write(self, register: Operand, values: Lanes, lanes: Lanes) -> None:
        """Set a register in some threads, from a value for each of those or for each of all."""
        if type(register) is not Register:
            if register is None:
                return
            raise Unsupported
        bits = UNSIGNED[register.bytes]
        if values.itemsize != register.bytes:  # A narrower value is extended by its own signedness.
            extendable = values if values.dtype.kind == "i" else values.view(UNSIGNED[values.itemsize])
            values = extendable.astype(bits)
        if len(lanes) == self.count:
            self.values[register.name] = np.ascontiguousarray(values)
        else:
            merged = self.read(register, bits, self.all).copy()
            merged[lanes] = (values.take(lanes) if len(values) == self.count else values).view(bits)
            self.values[register.name] = merged

    def write_columns(self, registers: Operand, columns: Lanes, lanes: Lanes) -> None:
        for register, values in zip(as_list(registers), columns.T, strict=True):
            self.write(register, values, lanes)

    def _first_value(self, operand: Operand, dtype: np.dtype[Any]) -> Lanes:
        if type(operand) is Register:  # Not zero, which would hide a variable that was never set.
            return np.full(
                self.count, 1 if operand.bytes == 1 else 256**operand.bytes - 1, UNSIGNED[operand.bytes]
            )
        if isinstance(operand, Negated):
            return ~self.read(operand.predicate, dtype, self.all)
        if operand == "%reserved_smem_offset_1":
            operand = RESERVED
        if isinstance(operand, str):
            return self._special(operand).astype(UNSIGNED[dtype.itemsize])
        if isinstance(operand, Address) and isinstance(operand.base, Variable):
            operand = self.address_of(operand.base) + operand.offset
        return constant(self.address_of(operand) if isinstance(operand, Variable) else operand, dtype).repeat(
            self.count
        )

    def _special(self, name: str) -> Lanes:
        thread = self.all
        in_block, lane = thread % self.per_block, thread % 32
        stem, _, axis = name.partition(".")
        shapes = {"%tid": self.block, "%ntid": self.block, "%ctaid": self.grid, "%nctaid": self.grid}
        others: dict[str, Any] = {
            "%laneid": lane,
            "%warpid": in_block // 32,
            "%lanemask_eq": 1 << lane,
            "%lanemask_lt": (1 << lane) - 1,
            "%lanemask_le": (2 << lane) - 1,
            "%lanemask_gt": -2 << lane,
            "%lanemask_ge": -1 << lane,
            "%dynamic_smem_size": self.shared_bytes,
            "%globaltimer": 0,  # libcu++ reads it while it waits. Here no wait times out.
        }
        if stem in shapes and axis in ("x", "y", "z"):
            shape, index = shapes[stem], "xyz".index(axis)
            flat = in_block if stem == "%tid" else self.blocks.start + thread // self.per_block
            value = shape[index] if stem.startswith("%n") else flat // math.prod(shape[:index]) % shape[index]
        elif name in others:
            value = others[name]
        else:
            raise Unsupported(name)
        return np.broadcast_to(value, self.count).astype(np.uint32)


def constant(value: Operand, dtype: np.dtype[Any]) -> Lanes:
    """Return a literal as an array of one."""
    if isinstance(value, np.floating):
        return np.array([value], f"f{dtype.itemsize}").view(dtype)
    if not isinstance(value, int):
        raise Unsupported
    if dtype.kind in "fb":
        return np.array([value], dtype)
    return np.array([value % (1 << 8 * dtype.itemsize)], UNSIGNED[dtype.itemsize]).view(dtype)


def key_of(operand: Operand, dtype: np.dtype[Any]) -> Any:
    """Return the key under which an operand is held at this type's width, or None if it is not."""
    if type(operand) is Register:
        return operand.name if operand.bytes == dtype.itemsize else None
    if isinstance(operand, int | np.floating):
        return f"{operand.tobytes() if isinstance(operand, np.floating) else operand!r} {dtype.char}"
    return (operand, dtype.itemsize) if isinstance(operand, str | Variable) else None


def as_list(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _coordinates(index: int, shape: Shape) -> str:
    if shape[1:] == (1, 1):
        return str(index)
    return str(tuple(map(int, np.unravel_index(index, shape, order="F"))))
