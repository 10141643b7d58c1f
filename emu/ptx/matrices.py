"""`ldmatrix` and `mma.sync`, for whole warps.

With g = lane // 4 and u = lane % 4, a register holds the u-th word of row g of an 8-row tile that
is four words wide. A's registers go down and then across, B's (transposed) across, and C's two to
a row and then down.
"""

from typing import Any

import numpy as np

from hwbed.emu.compiled import mma
from hwbed.emu.ptx.memory import Memory
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Unsupported, storage
from hwbed.emu.ptx.rounding import float_type
from hwbed.emu.ptx.syntax import Operand
from hwbed.emu.ptx.threads import Threads, as_list
from hwbed.emu.ptx.transfers import Transfers, space_of
from hwbed.emu.ptx.warps import WORD
from hwbed.emu.reference.tensor_core import TensorCore

_SHAPES = {"f32": ("m16n8k8", "m16n8k16"), "s32": ("m16n8k16", "m16n8k32")}
_INPUTS = {"f32": {"f16", "bf16"}, "s32": {"s8", "u8"}}


def load(
    threads: Threads, memory: Memory, transfers: Transfers, op: Opcode, operands: list[Operand], lanes: Lanes
) -> None:
    space = space_of(op, "sync", "aligned", "m8n8", "x1", "x2", "x4", "trans")
    count = len(as_list(operands[0]))
    naming = lanes[lanes % 32 < 8 * count]
    rows = memory.load(space, naming, transfers.addresses(operands[1], space, naming), 16)
    tiles = rows.view(np.uint16).reshape(-1, count, 8, 8)
    words = np.ascontiguousarray(tiles.swapaxes(2, 3) if "trans" in op.flags else tiles).view(WORD)
    threads.write_columns(operands[0], words.reshape(-1, count, 32).swapaxes(1, 2).reshape(-1, count), lanes)


def _matrix(words: Lanes, down: int, dtype: np.dtype[Any]) -> Lanes:
    """Turn [lanes, registers] into [warps, 8 * down, k]."""
    tiles = words.reshape(-1, 8, 4, words.shape[1] // down, down).transpose(0, 4, 1, 3, 2)
    return np.ascontiguousarray(tiles).reshape(len(tiles), 8 * down, -1).view(dtype)


def multiply(threads: Threads, core: TensorCore, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    total, *inputs, added = op.types[:4]
    if added != total or not set(inputs) <= _INPUTS.get(total, set()):
        raise Unsupported
    op.allow("sync", "aligned", "row", "col", "satfinite", *_SHAPES[total])
    left, right = (float_type(each).dtype if total == "f32" else storage(each) for each in inputs)
    a = _matrix(threads.read_columns(operands[1], WORD, lanes), 2, left)
    b = _matrix(threads.read_columns(operands[2], WORD, lanes), 1, right)
    c = threads.read_columns(operands[3], storage(total), lanes)
    c = c.reshape(-1, 8, 4, 2, 2).transpose(0, 3, 1, 2, 4).reshape(-1, 16, 8)  # from [warp, g, u, half, pair]
    if total == "f32":
        d = float_type(total).bits(mma.multiply_add(a, b, c, left, core))
    else:
        exact = a.astype(np.int64) @ b.swapaxes(1, 2) + c
        d = (np.clip(exact, -(2**31), 2**31 - 1) if "satfinite" in op.flags else exact).astype(np.int32)
    registers = d.reshape(-1, 2, 8, 4, 2).transpose(0, 2, 3, 1, 4).reshape(-1, 4)
    threads.write_columns(operands[0], registers, lanes)
