"""Finds races in shared memory, whatever order the threads happen to run in.

Each cell remembers its last writer, and the lowest and highest thread among its readers and among
its atomics. Two accesses by different threads race unless a barrier, or a `__syncwarp` that both
took part in, lies between them. Two reads do not race, nor two atomics, nor two stores of one value.
"""

import functools
from typing import Any, NamedTuple

import numpy as np
from numba import types
from numpy.typing import NDArray

from hwbed.core.jit import compiled
from hwbed.emu.ptx.opcodes import Lanes

READ, WRITE, ATOMIC, COPY = range(4)
_WRITER, _READERS, _ATOMICS, _ROLES = 0, 1, 3, 5
_THREAD, _TIME, _INSTRUCTION, _KIND = range(4)
_IN_FLIGHT = 2**31 - 1


class Clock:
    """Counts executed instructions, and remembers when threads last met."""

    def __init__(self, threads: int) -> None:
        self.now = 0
        self.instruction = 0
        self.met_block = np.zeros(threads, np.int32)
        self.met_lane = np.zeros((threads, 32), np.int32)


class Race(NamedTuple):
    position: int
    """Among the lanes of the later access."""
    thread: int
    instruction: int
    kind: int
    in_flight: bool


def _is_over(record: Any, thread: Any, met_block: Any, met_lane: Any) -> Any:
    other, time = record[_THREAD], record[_TIME]
    if time <= met_block[thread] or (other // 32 == thread // 32 and time <= met_lane[thread, other % 32]):
        return True
    return other == thread and time != _IN_FLIGHT


def _note(record: Any, thread: Any, time: Any, instruction: Any, kind: Any) -> None:
    record[_THREAD], record[_TIME], record[_INSTRUCTION], record[_KIND] = thread, time, instruction, kind


def _touch(
    cells: Any, data: Any, threads: Any, offsets: Any, values: Any, access: Any, met_block: Any, met_lane: Any
) -> Any:
    size, cell_bytes, kind, now, instruction = access
    for i in range(len(threads)):
        thread, changes = threads[i], kind != WRITE
        for byte in range(values.shape[1]):
            changes |= data[offsets[i] + byte] != values[i, byte]
            data[offsets[i] + byte] = values[i, byte]
        for cell in range(offsets[i] // cell_bytes, (offsets[i] + size - 1) // cell_bytes + 1):
            own = _READERS if kind == READ else _ATOMICS if kind == ATOMIC else -2
            for role in range(_ROLES):
                record = cells[cell, role]
                harmless = own <= role <= own + 1 or (record[_KIND] == WRITE and not changes)
                if not harmless and not _is_over(record, thread, met_block, met_lane):
                    return i, cell, role
            if own < 0:
                _note(cells[cell, _WRITER], thread, _IN_FLIGHT if kind == COPY else now, instruction, kind)
                continue
            for role in (own, own + 1):
                record = cells[cell, role]
                further = thread < record[_THREAD] if role == own else thread > record[_THREAD]
                if further or _is_over(record, thread, met_block, met_lane):
                    _note(record, thread, now, instruction, kind)
    return -1, 0, 0


@functools.cache
def _kernel() -> Any:
    lanes, times, data = types.int64[::1], types.int32, types.uint8
    access = types.UniTuple(types.int64, 5)
    signature = (times[:, :, ::1], data[::1], lanes, lanes, data[:, ::1], access, times[::1], times[:, ::1])
    return compiled(_touch, signature, allocates=False)


class Shadow:
    """The records of one shared variable. No store may be narrower than `cell_bytes`."""

    def __init__(self, data: NDArray[np.uint8], cell_bytes: int, clock: Clock) -> None:
        self._data, self._cell_bytes, self._clock = data, cell_bytes, clock
        self._cells = np.zeros((len(data) // cell_bytes, _ROLES, 4), np.int32)

    def touch(
        self, threads: Lanes, offsets: Lanes, size: int, kind: int, values: Lanes | None
    ) -> Race | None:
        """Record an access, and store its [lanes, size] bytes if it has any."""
        clock, stored = self._clock, np.empty((len(threads), 0), np.uint8) if values is None else values
        access = size, self._cell_bytes, kind, clock.now, clock.instruction
        position, cell, role = _kernel()(
            self._cells, self._data, threads, offsets, stored, access, clock.met_block, clock.met_lane
        )
        if position < 0:
            return None
        thread, time, instruction, kind = self._cells[cell, role].tolist()
        return Race(position, thread, instruction, kind, time == _IN_FLIGHT)

    def land(self, offsets: Lanes, size: int) -> None:
        """Finish asynchronous copies. Other threads still need a barrier before they may read them."""
        cells = offsets[:, None] // self._cell_bytes + np.arange(size // self._cell_bytes)
        self._cells[cells, _WRITER, _TIME] = self._clock.now
