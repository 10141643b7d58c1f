"""Where a matrix's elements lie in a warp's registers, and the instructions that put them there.

With g = lane // 4 and u = lane % 4, a register holds the u-th word of row g of an 8-row tile that is four
words wide. A's registers go down 16 rows and then across, and B's (transposed) go across. C is laid out as
an A of 16-bit elements would be. PTX leaves `wmma`'s layouts open, and they follow the same rules here.
"""

import functools
import re

import numpy as np

from hwbed.emu.ptx import races
from hwbed.emu.ptx.memory import Access, Memory
from hwbed.emu.ptx.opcodes import WORD, Lanes, Opcode, Unsupported
from hwbed.emu.ptx.syntax import Operand, type_bytes
from hwbed.emu.ptx.threads import UNSIGNED, Threads, as_list
from hwbed.emu.ptx.transfers import addresses, spaces_of

WMMA_SHAPES = ("m16n16k16", "m8n32k16", "m32n8k16", "m16n16k8")
WMMA_TYPES = ("f16", "bf16", "tf32", "s8", "u8", "f32", "s32")
_PIECE = 16
"""Bytes. Rows are read and written in such pieces."""


def shape_of(op: Opcode) -> tuple[int, int, int]:
    if not (found := re.search(r"\.m(\d+)n(\d+)k(\d+)\b", op.text)):
        raise Unsupported
    return int(found[1]), int(found[2]), int(found[3])


@functools.cache
def places(operand: str, rows: int, columns: int, per_word: int) -> tuple[Lanes, Lanes]:
    """Return the lane of each of [rows, columns] elements, and its position among that lane's."""
    row, column = np.indices((rows, columns))
    each, down = 2 if operand in "cd" else per_word, 1 if operand == "b" else min(rows // 8, 2)
    tile = (row // (8 * down) * (columns // (4 * each)) + column // (4 * each)) * down + row // 8 % down
    return row % 8 * 4 + column // each % 4, tile * each + column % each


def _transposed(op: Opcode, words: Lanes) -> Lanes:
    """Transpose square tiles whose rows have 16 bytes."""
    size = type_bytes(op.types[0])
    tiles = words.view(UNSIGNED[size]).reshape(-1, _PIECE // size, _PIECE // size)
    return np.ascontiguousarray(tiles.swapaxes(1, 2)).view(WORD)


class Fragments:
    def __init__(self, threads: Threads, memory: Memory) -> None:
        self._threads, self._memory = threads, memory

    def _rows(self, op: Opcode, address: Operand, count: int, lanes: Lanes) -> tuple[str, Lanes, Lanes]:
        """Lane 8i + r names row r of tile i. A tile of 16 × 16 bytes counts as two."""
        space = spaces_of(
            op, "sync", "aligned", "m8n8" if op.types == ("b16",) else "m16n16", "x1", "x2", "x4", "trans"
        )[0]
        naming = lanes if count == 4 else lanes.reshape(-1, 32)[:, : 8 * count].ravel()
        return space, naming, addresses(self._threads, address, space, naming)

    def load_tiles(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        registers = as_list(operands[0])
        space, naming, where = self._rows(op, operands[1], len(registers), lanes)
        words = self._memory.load(Access(space, races.READ), naming, where, _PIECE).view(WORD)
        tiles = (_transposed(op, words) if "trans" in op.flags else words).reshape(-1, len(registers), 32)
        for index, register in enumerate(registers):
            self._threads.write(register, tiles[:, index].ravel(), lanes)

    def store_tiles(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        registers = as_list(operands[1])
        space, naming, where = self._rows(op, operands[0], len(registers), lanes)
        words = np.stack(
            [self._threads.read(each, WORD, lanes).reshape(-1, 32) for each in registers], axis=1
        )
        rows = (_transposed(op, words) if "trans" in op.flags else words).view(np.uint8).reshape(-1, _PIECE)
        self._memory.store(Access(space, races.WRITE), naming, where, rows)

    def transpose(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        op.allow("sync", "aligned", "m8n8", "trans")
        self._threads.write(
            operands[0], _transposed(op, self._threads.read(operands[1], WORD, lanes)).ravel(), lanes
        )

    def move_matrix(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        """Run `wmma.load` or `wmma.store`."""
        space = spaces_of(op, "load", "store", "sync", "aligned", "row", "col", *"abcd", *WMMA_SHAPES)[0]
        (m, n, k), name, size = shape_of(op), op.choice(("a", "b", "c", "d")), type_bytes(op.types[0])
        if op.types[0] not in WMMA_TYPES:
            raise Unsupported
        lane, position = places(name, *{"a": (m, k), "b": (n, k)}.get(name, (m, n)), 4 // size)
        if ("col" in op.flags) != (name == "b"):
            lane, position = lane.T, position.T
        registers, address = operands[:2] if "load" in op.flags else operands[1::-1]
        stride = operands[2] if len(operands) > 2 else lane.shape[1]
        piece = min(_PIECE, lane.shape[1] * size)
        threads, where = self._pieces(address, space, stride, (*lane.shape, size, piece), lanes)
        if "store" in op.flags:
            held = self._threads.read_columns(registers, WORD, lanes).view(UNSIGNED[size])
            matrices = np.ascontiguousarray(held.reshape(len(lanes) // 32, 32, -1)[:, lane, position])
            self._memory.store(
                Access(space, races.WRITE, is_bulk=True),
                threads,
                where,
                matrices.view(np.uint8).reshape(-1, piece),
            )
            return
        matrices = self._memory.load(Access(space, races.READ, is_bulk=True), threads, where, piece)
        held = np.empty((len(lanes) // 32, 32, lane.size // 32), UNSIGNED[size])
        held[:, lane, position] = matrices.view(held.dtype).reshape(-1, *lane.shape)
        words = held.view(WORD).reshape(
            len(lanes), -1
        )  # A float16 fragment repeats, to fill eight registers.
        self._threads.write_columns(
            registers, np.tile(words, len(as_list(registers)) // words.shape[1]), lanes
        )

    def _pieces(
        self, address: Operand, space: str, stride: Operand, layout: tuple[int, ...], lanes: Lanes
    ) -> tuple[Lanes, Lanes]:
        """Return a thread and an address for each piece of each warp's matrix."""
        (rows, columns, size, piece), first = layout, lanes[::32]
        starts = addresses(self._threads, address, space, first)[:, None, None]
        strides = size * self._threads.read(stride, WORD, first).astype(np.int64)[:, None, None]
        where = starts + strides * np.arange(rows)[:, None] + np.arange(0, columns * size, piece)
        return (first[:, None] + np.arange(where[0].size) % 32).ravel(), where.ravel()
