"""The threads of some blocks of a launch, and their registers. Each thread is a lane of an array."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.cuda.device import Shape
from hwbed.emu.ptx.opcodes import Lanes, Unsupported
from hwbed.emu.ptx.syntax import Negated, Operand, Register, Variable

UNSIGNED = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}


class Threads:
    """Thread t is in warp t // 32 and block t // `per_block`. Blocks are padded to whole warps."""

    def __init__(self, grid: Shape, block: Shape, blocks: range, shared_bytes: int) -> None:
        self.grid, self.block, self.blocks, self.shared_bytes = grid, block, blocks, shared_bytes
        self.per_block = -(-math.prod(block) // 32) * 32
        self.count = len(blocks) * self.per_block
        self.live = np.arange(self.count) % self.per_block < math.prod(block)
        self.address_of: Callable[[Variable], int]
        self._registers: dict[str, Lanes] = {}

    def index_in_block(self, thread: int) -> str:
        return _coordinates(thread % self.per_block, self.block)

    def name(self, thread: int) -> str:
        block = _coordinates(self.blocks[thread // self.per_block], self.grid)
        return f"thread {self.index_in_block(thread)} of block {block}"

    def read(self, operand: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
        """Return an operand's values in these threads, which must not be changed. A constant has one."""
        if type(operand) is Register:
            values = self._held(operand)
        elif isinstance(operand, int):
            if dtype.kind in "fb":
                return np.array([operand], dtype)
            return np.array([operand % (1 << 8 * dtype.itemsize)], UNSIGNED[dtype.itemsize]).view(dtype)
        elif isinstance(operand, np.floating):
            return np.array([operand], f"f{dtype.itemsize}").view(dtype)
        elif isinstance(operand, Negated):
            return ~self.read(operand.predicate, dtype, lanes)
        elif isinstance(operand, Variable):
            return self.read(self.address_of(operand), dtype, lanes)
        elif isinstance(operand, str):
            values = self._special(operand)
        else:
            raise Unsupported
        if len(lanes) < self.count:
            values = values[lanes]
        if values.itemsize != dtype.itemsize:
            values = values.view(UNSIGNED[values.itemsize]).astype(UNSIGNED[dtype.itemsize])
        return values.view(dtype)

    def read_each(self, operand: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
        """Return a value for each thread, even of a constant."""
        values = self.read(operand, dtype, lanes)
        return values if len(values) == len(lanes) else np.repeat(values, len(lanes))

    def read_columns(self, operands: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
        """Return [lanes, registers], of a vector operand or a single one."""
        return np.stack([self.read_each(each, dtype, lanes) for each in as_list(operands)], axis=1)

    def write(self, register: Operand, values: Lanes, lanes: Lanes) -> None:
        """Set a register. A narrower value is extended by its own signedness."""
        if type(register) is not Register:
            if register is None:
                return
            raise Unsupported
        bits = UNSIGNED[register.bytes]
        if values.itemsize != register.bytes:
            extendable = values if values.dtype.kind == "i" else values.view(UNSIGNED[values.itemsize])
            values = extendable.astype(bits)
        if len(values) == self.count:
            self._registers[register.name] = np.ascontiguousarray(values)
        else:
            merged = self._held(register).view(bits).copy()
            merged[lanes if len(lanes) < self.count else slice(None)] = values.view(bits)
            self._registers[register.name] = merged

    def write_columns(self, registers: Operand, columns: Lanes, lanes: Lanes) -> None:
        for register, values in zip(as_list(registers), columns.T, strict=True):
            self.write(register, values, lanes)

    def _held(self, register: Register) -> Lanes:
        held = self._registers.get(register.name)
        if held is None:  # Not zero, which would hide a variable that was never set.
            return np.full(self.count, 1 if register.bytes == 1 else -1).astype(UNSIGNED[register.bytes])
        return held

    def _special(self, name: str) -> Lanes:
        thread = np.arange(self.count)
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


def as_list(operand: Operand) -> list[Operand]:
    return operand if isinstance(operand, list) else [operand]


def _coordinates(index: int, shape: Shape) -> str:
    if shape[1:] == (1, 1):
        return str(index)
    return str(tuple(map(int, np.unravel_index(index, shape, order="F"))))
