"""Instructions in which a warp's lanes exchange values: shuffles, votes and reductions."""

from typing import Any

import numpy as np

from hwbed.emu.ptx.opcodes import Lanes, Opcode, Unsupported, storage
from hwbed.emu.ptx.syntax import Operand
from hwbed.emu.ptx.threads import Threads, as_list

WORD, PREDICATE = storage("u32"), storage("pred")
_LANE_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)
_REDUCTIONS: dict[str, Any] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def masks(threads: Threads, chosen: Lanes) -> Lanes:
    """Return a word for each warp, with a bit for each chosen thread."""
    flags = np.zeros(threads.count, np.bool)
    flags[chosen] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def as_flags(words: Lanes) -> Lanes:
    """Return [words, 32]."""
    return np.asarray(words[:, None] & _LANE_BITS != 0)


def _members(threads: Threads, operands: list[Operand], lanes: Lanes) -> Lanes:
    return np.asarray(threads.read(operands[-1], WORD, lanes) & masks(threads, lanes)[lanes // 32])


def _by_thread(threads: Threads, operand: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
    values = np.zeros(threads.count, dtype)
    values[lanes] = threads.read(operand, dtype, lanes)
    return values


def shuffle(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> str:
    """A lane that takes no part has an undefined value, which comes back as all ones, with a caveat."""
    mode, lane = op.choice(("up", "down", "bfly", "idx")), lanes % 32
    by, control = (threads.read(each, storage("s32"), lanes) for each in operands[2:4])
    by, segment = by & 31, control >> 8 & 31
    last = lane & segment | control & 31 & ~segment
    sources = {"up": lane - by, "down": lane + by, "bfly": lane ^ by, "idx": lane & segment | by & ~segment}
    source = sources[mode]
    valid = source >= last if mode == "up" else source <= last
    source = np.where(valid, source, lane)
    values = _by_thread(threads, operands[1], WORD, lanes)[lanes - lane + source]
    undefined = _members(threads, operands, lanes) >> source & 1 == 0
    values[undefined] = 0xFFFFFFFF
    for register, result in zip(as_list(operands[0]), (values, valid), strict=False):
        threads.write(register, result, lanes)
    if undefined.any():
        return "a shuffle reads a lane that has exited or is not in its mask, which is undefined"
    return ""


def vote(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    members = _members(threads, operands, lanes)
    yes = members & masks(threads, lanes[threads.read_each(operands[1], PREDICATE, lanes)])[lanes // 32]
    results = {"ballot": yes, "any": yes != 0, "all": yes == members, "uni": (yes == 0) | (yes == members)}
    threads.write(operands[0], results[op.choice(results)], lanes)


def reduce(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    op.allow("sync", *_REDUCTIONS)
    name, dtype = op.choice(_REDUCTIONS), storage(op.types[0])
    if dtype.kind == "f":
        raise Unsupported
    values = _by_thread(threads, operands[1], dtype, lanes).reshape(-1, 32)[lanes // 32]
    start = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": ~dtype.type(0)}.get(name, 0)
    members = as_flags(_members(threads, operands, lanes))
    reduced = _REDUCTIONS[name].reduce(values, 1, dtype, where=members, initial=start)
    threads.write(operands[0], reduced, lanes)


def active_mask(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    threads.write(operands[0], masks(threads, lanes)[lanes // 32], lanes)
