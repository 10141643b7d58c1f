"""Finds races in shared and global memory, whatever order the threads happen to run in.

Each cell remembers the lowest and highest thread among its writers, its readers and its atomics. Two
accesses by different threads race unless something orders them: a barrier, a `__syncwarp` or an mbarrier that
both took part in, or a signal through memory. Two reads do not race, nor two atomics, nor two stores of one
value.

A signal orders whole blocks. The earlier block must since have fenced, and the later one must since have
used an atomic or a volatile read. Which flag they used is not followed, so some races among blocks that
signal are missed.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from hwbed.core.jit import compiled
from hwbed.emu.ptx.opcodes import Lanes

READ, WRITE, ATOMIC, COPIED, PEEK, COPY, COPY_FROM = range(7)
"""PEEK is a read that may meet atomics, as in a compare-and-swap loop. The last two are in flight."""
FENCED, SIGNALLED, ACQUIRED = range(3)
_WRITERS, _READERS, _ATOMICS, _ROLES = 0, 2, 4, 6
_CHUNK = 16
"""Bytes. A chunk is one cell until a narrower access splits it."""


class Clock:
    """Counts accesses, and remembers what each thread knows to be over."""

    def __init__(self, blocks: int) -> None:
        self.now = 0
        self.instructions = [0]
        """By time."""
        self.signals = np.zeros((3, blocks), np.int32)
        """When each block last fenced, last wrote a flag, and last read one."""

    def start(self, blocks: range, per_block: int, width: int) -> None:
        """Begin a batch. Threads can meet in part within groups of `width`: a warp, or a whole block."""
        self.first_block, self.per_block = blocks.start, per_block
        self.block_of = np.arange(len(blocks)).repeat(per_block)
        self.met_block = np.zeros(len(self.block_of), np.int32)
        self.known = np.zeros((len(self.block_of), width), np.int32)
        """For each thread, the time up to which each one of its group is known to have got."""
        self.arrays = self.block_of, self.met_block, self.known, self.signals

    def tick(self, instruction: int) -> None:
        self.now += 1
        self.instructions.append(instruction)

    def signal(self, what: int, threads: Lanes) -> None:
        self.signals[what, self.first_block + self.block_of[threads]] = self.now

    def released(self, threads: Lanes) -> Lanes:
        """Return what some threads of one block can tell others."""
        times = self.known[threads].max(axis=0)
        times[threads % self.per_block] = self.now
        return np.asarray(times)

    def acquire(self, threads: Lanes, times: Lanes) -> None:
        self.known[threads] = np.maximum(self.known[threads], times)


class Race(NamedTuple):
    position: int
    """Among the lanes of the later access."""
    thread: int
    """Counted over the whole launch."""
    instruction: int
    kind: int


def _thread(record: Any) -> Any:
    """A record is a time, a thread and a kind, in 32, 29 and 3 bits."""
    return (record & 0xFFFFFFFF) >> 3


def _is_over(record: Any, who: Any, clock: Any) -> Any:
    """Return whether a recorded access is sure to come before one that a thread makes now."""
    (lane, thread, block, per_block, is_global), (_, met_block, known, signals) = who, clock
    other, time, kind = _thread(record), record >> 32, record & 7
    if record == 0 or (other == thread and kind < COPY):
        return True
    if kind >= COPY:
        return False
    in_block = other - block * per_block
    if 0 <= in_block < per_block:
        in_group = in_block if known.shape[1] == per_block else other - (thread & ~31)
        if time <= met_block[lane] or (0 <= in_group < known.shape[1] and time <= known[lane, in_group]):
            return True
    if signals[ACQUIRED, block] < time:
        return False
    needs_fence = kind == WRITE or not is_global
    return signals[FENCED if needs_fence else SIGNALLED, other // per_block] >= time


def _split(cells: Any, splits: Any, chunk: Any, size: Any) -> None:
    """Halve a chunk's cells until they are no wider than `size`. A cell's records are at its first byte."""
    while _CHUNK >> splits[chunk] > size:
        splits[chunk] += 1
        half = _CHUNK >> splits[chunk]
        for whole in range(0, _CHUNK, 2 * half):
            for role in range(_ROLES):
                cells[whole + half, chunk, role] = cells[whole, chunk, role]


def _rival(records: Any, own: Any, new: Any, repeats: Any, who: Any, clock: Any) -> Any:
    """Return the record of an access that races with a new one, or 0. `repeats` says it changes no byte."""
    kind = new & 7
    for pair in range(0, _ROLES, 2):
        low, high = records[pair], records[pair + 1]
        if low == 0 or (pair == own and own != _WRITERS):
            continue
        low_over = _is_over(low, who, clock)
        high_over = low_over if high == low else _is_over(high, who, clock)
        if low_over and high_over:
            continue
        record = high if low_over else low
        if repeats and (
            (kind == WRITE and record & 7 == WRITE) or (kind == COPY and record >> 32 == new >> 32)
        ):
            return 0
        has_seen_one = low_over or high_over or _thread(low) <= _thread(new) <= _thread(high)
        if record & 7 == WRITE and own != _WRITERS and has_seen_one:  # Several writers wrote one value.
            continue
        if (kind != PEEK or pair != _ATOMICS) and (kind != ATOMIC or record & 7 != PEEK):
            return record
    return 0


def _touch(shadow: Any, threads: Any, offsets: Any, values: Any, access: Any, clock: Any) -> Any:
    cells, splits, data, written = shadow
    size, kind, lands, now, first_block, per_block, is_global = access
    own = _READERS if kind in (READ, PEEK, COPY_FROM) else _ATOMICS if kind == ATOMIC else _WRITERS
    for i in range(len(threads)):
        lane, repeats = threads[i], values.shape[1] > 0
        thread = first_block * per_block + lane
        who = lane, thread, first_block + clock[0][lane], per_block, is_global
        new = now << 32 | thread << 3 | kind
        for byte in range(values.shape[1]):
            at = np.uint64(offsets[i] + byte)
            repeats &= data[at] == values[i, byte]
            data[at], written[at] = values[i, byte], True
        harmless = lands or (is_global and repeats)
        replaces = lands or kind >= COPY or (kind == WRITE and not repeats)
        start = offsets[i]
        while start < offsets[i] + size:
            chunk = np.uint64(start // _CHUNK)
            _split(cells, splits, chunk, size)
            records = cells[np.uint64(start % _CHUNK), chunk]
            start += _CHUNK >> splits[chunk]
            rival = 0 if harmless else _rival(records, own, new, repeats, who, clock)
            if rival:
                return i, rival
            for role in range(own, own + 2):
                record = records[role]
                further = thread <= _thread(record) if role == own else thread >= _thread(record)
                if replaces or (further and record & 7 < COPY) or _is_over(record, who, clock):
                    records[role] = new
    return -1, 0


@functools.cache
def _kernel() -> Any:
    lanes, times, data = types.int64[::1], types.int32, types.uint8
    shadow = types.Tuple((types.int64[:, :, ::1], data[::1], data[::1], types.boolean[::1]))
    clock = types.Tuple((lanes, times[::1], times[:, ::1], times[:, ::1]))
    signature = shadow, lanes, lanes, data[:, ::1], types.UniTuple(types.int64, 7), clock
    return compiled(_touch, signature, allocates=False)


_NOTHING = np.empty((0, 0), np.uint8)


class Shadow:
    """The records of one buffer or shared variable. Those of cells that are never split take no memory."""

    def __init__(
        self, data: NDArray[np.uint8], written: NDArray[np.bool], clock: Clock, *, is_global: bool
    ) -> None:
        chunks = len(data) // _CHUNK
        self._arrays = np.zeros((_CHUNK, chunks, _ROLES), np.int64), np.zeros(chunks, np.uint8), data, written
        self._clock, self._is_global = clock, int(is_global)

    def touch(
        self, threads: Lanes, offsets: Lanes, size: int, kind: int, values: Lanes | None
    ) -> Race | None:
        """Record an access, and store its [lanes, size] bytes if it has any."""
        position, record = self._run(
            threads, offsets, _NOTHING if values is None else values, (size, kind, 0, self._clock.now)
        )
        if position < 0:
            return None
        return Race(position, _thread(record), self._clock.instructions[record >> 32], record & 7)

    def land(self, threads: Lanes, offsets: Lanes, size: int, kind: int) -> None:
        """Finish asynchronous copies, as accesses made now. Other threads must still be told."""
        self._run(threads, offsets, _NOTHING, (size, COPIED if kind == COPY else READ, 1, self._clock.now))

    def recall(self, threads: Lanes, offsets: Lanes, size: int, kind: int, time: int) -> None:
        """Record earlier reads by this batch, of a buffer that nothing had written."""
        self._run(threads, offsets, _NOTHING, (size, kind, 0, time))

    def _run(self, threads: Lanes, offsets: Lanes, values: Lanes, what: tuple[int, int, int, int]) -> Any:
        clock = self._clock
        access = *what, clock.first_block, clock.per_block, self._is_global
        return _kernel()(self._arrays, threads, offsets, values, access, clock.arrays)
