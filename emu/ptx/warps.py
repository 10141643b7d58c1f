"""Instructions in which a warp's lanes exchange values: shuffles, votes, matches and reductions."""

from typing import Any

import numpy as np

from hwbed.emu.ptx.opcodes import PREDICATE, WORD, Lanes, Opcode, storage
from hwbed.emu.ptx.syntax import Operand
from hwbed.emu.ptx.threads import Threads, as_list

_LANE_BITS = np.uint32(1) << np.arange(32, dtype=np.uint32)
_SOURCES: dict[str, Any] = {
    "up": lambda lane, by, segment: lane - by,
    "down": lambda lane, by, segment: lane + by,
    "bfly": lambda lane, by, segment: lane ^ by,
    "idx": lambda lane, by, segment: lane & segment | by & ~segment,
}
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
    named = threads.read(operands[-1], WORD, lanes)
    return named if len(lanes) == threads.count else np.asarray(named & masks(threads, lanes)[lanes >> 5])


def _by_thread(threads: Threads, operand: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
    if len(lanes) == threads.count:
        return threads.read(operand, dtype, lanes)
    values = np.zeros(threads.count, dtype)
    values[lanes] = threads.read(operand, dtype, lanes)
    return values


def shuffle(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> str:
    """A lane that takes no part has an undefined value, which comes back as all ones, with a caveat."""
    op.allow("sync", *_SOURCES)
    mode, lane = op.choice(_SOURCES), lanes.astype(np.int32) & 31
    by, control = (threads.read(each, storage("s32"), lanes) for each in operands[2:4])
    by, segment = by & 31, control >> 8 & 31
    last = lane & segment | control & 31 & ~segment
    source = _SOURCES[mode](lane, by, segment)
    valid = source >= last if mode == "up" else source <= last
    source = np.where(valid, source, lane)
    values = _by_thread(threads, operands[1], WORD, lanes).take(lanes + (source - lane))
    undefined = _members(threads, operands, lanes) >> source.view(WORD) & 1 == 0
    values[undefined] = 0xFFFFFFFF
    for register, result in zip(as_list(operands[0]), (values, valid), strict=False):
        threads.write(register, result, lanes)
    if undefined.any():
        return "a shuffle reads a lane that has exited or is not in its mask, which is undefined"
    return ""


def vote(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    members = _members(threads, operands, lanes)
    yes = members & masks(threads, lanes[threads.read(operands[1], PREDICATE, lanes)])[lanes // 32]
    results = {"ballot": yes, "any": yes != 0, "all": yes == members, "uni": (yes == 0) | (yes == members)}
    threads.write(operands[0], results[op.choice(results)], lanes)


def _whole_warps(threads: Threads, operand: Operand, dtype: np.dtype[Any], lanes: Lanes) -> Lanes:
    """Return [lanes, 32], the values in each thread's warp."""
    return np.asarray(_by_thread(threads, operand, dtype, lanes).reshape(-1, 32)[lanes >> 5])


def _in_order(bits: Lanes) -> Lanes:
    """Map float32 bits to integers that sort as the floats do, with −0 below +0. It is its own inverse."""
    return np.asarray(bits ^ (bits >> 31 & 0x7FFFFFFF))


def reduce(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    op.allow("sync", "abs", "NaN", *_REDUCTIONS)
    name, is_float = op.choice(_REDUCTIONS), op.types[0] == "f32"
    dtype = storage("s32" if is_float else op.types[0])
    values = _whole_warps(threads, operands[1], dtype, lanes)
    members = as_flags(_members(threads, operands, lanes))
    if is_float:
        numbers = members & ~np.isnan(values.view(np.float32))
        is_nan = (numbers != members).any(axis=1) if "NaN" in op.flags else ~numbers.any(axis=1)
        values, members = values & 0x7FFFFFFF if "abs" in op.flags else _in_order(values), numbers
    start = {"min": np.iinfo(dtype).max, "max": np.iinfo(dtype).min, "and": ~dtype.type(0)}.get(name, 0)
    reduced = _REDUCTIONS[name].reduce(values, 1, dtype, where=members, initial=start)
    threads.write(
        operands[0], np.where(is_nan, 0x7FFFFFFF, _in_order(reduced)) if is_float else reduced, lanes
    )


def match(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    op.allow("sync", "any", "all")
    dtype, members = storage(op.types[0]), _members(threads, operands, lanes)
    equal = (
        _whole_warps(threads, operands[1], dtype, lanes) == threads.read(operands[1], dtype, lanes)[:, None]
    )
    same = np.packbits(equal, bitorder="little").view(WORD) & members
    results = [same] if "any" in op.flags else [same * (same == members), same == members]
    for register, result in zip(as_list(operands[0]), results, strict=False):
        threads.write(register, result, lanes)


def elect(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    """The lowest lane leads."""
    op.allow("sync")
    members = _members(threads, operands, lanes)
    leader = np.bitwise_count(~members & members - 1).astype(WORD)
    for register, result in zip(operands[0], (leader, leader == lanes & 31), strict=True):
        threads.write(register, result, lanes)


def active_mask(threads: Threads, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
    threads.write(operands[0], masks(threads, lanes)[lanes // 32], lanes)
