"""`mbarrier`: a barrier in shared memory, whose phase ends when enough threads and bytes have arrived."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.ptx import races
from hwbed.emu.ptx.barriers import grouped
from hwbed.emu.ptx.memory import Access, Memory, Region
from hwbed.emu.ptx.opcodes import WORD, Lanes, Opcode, storage
from hwbed.emu.ptx.syntax import Operand
from hwbed.emu.ptx.threads import Threads
from hwbed.emu.ptx.transfers import addresses, spaces_of

_ACTIONS = ("init", "inval", "arrive", "arrive_drop", "expect_tx", "complete_tx", "test_wait", "try_wait")
_MOST_COUNT = 2**20 - 1
_MOST_VAIN_WAITS = 1000
"""In a row. Waiting threads run only when no others can, so by then nothing else is going to happen."""
_FAULT = "misused mbarrier"
Landing = Callable[[], Lanes]
"""Finishes a copy, and returns the threads that started it."""


@dataclass
class Mbarrier:
    expected: int
    pending: int
    bytes: int = 0
    phase: int = 0
    arrived: Any = 0
    """What the threads that have arrived knew, as `Clock.released` gives it."""
    ended: Any = 0
    """The same, when the latest phase ended."""
    copies: list[tuple[int, Landing]] = field(default_factory=list)
    """Each with its phase. They finish when a thread sees that it has ended."""

    def settle(self) -> None:
        if not self.pending and not self.bytes:
            self.phase, self.pending, self.ended = self.phase + 1, self.expected, self.arrived


class Mbarriers:
    def __init__(self, threads: Threads, memory: Memory, clock: races.Clock) -> None:
        self._threads, self._memory, self._clock = threads, memory, clock
        self._all: dict[tuple[Region, int], Mbarrier] = {}
        self._vain_waits = 0

    def each(self, address: Operand, space: str, lanes: Lanes) -> Iterator[tuple[Mbarrier, Lanes]]:
        """Yield the barriers that some threads name, each with the positions of those threads."""
        where = addresses(self._threads, address, space, lanes)
        for part in self._memory.visit(Access(space, races.ATOMIC), lanes, where, 8):
            for offset, positions in grouped(part.offsets):
                if (barrier := self._all.get((part.region, offset))) is None:
                    raise KernelFault(_FAULT, "uses one that is not initialised", part.threads[positions[0]])
                yield barrier, np.arange(len(lanes))[part.chosen][positions]

    def run(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        space, action = spaces_of(op, *_ACTIONS, "parity", "noComplete")[0], op.choice(_ACTIONS)
        if action.endswith("wait"):
            self._wait(op, operands, space, lanes)
        elif action.startswith("arrive"):
            self._arrive(op, operands, space, lanes)
        elif action == "init":
            self._initialise(operands, space, lanes)
        elif action == "inval":
            gone = [id(barrier) for barrier, _ in self.each(operands[0], space, lanes)]
            self._all = {key: barrier for key, barrier in self._all.items() if id(barrier) not in gone}
        else:
            counts = self._threads.read(operands[1], WORD, lanes)
            for barrier, positions in self.each(operands[0], space, lanes):
                barrier.bytes += int(counts[positions].sum()) * (1 if action == "expect_tx" else -1)
                barrier.settle()

    def arrive(self, barrier: Mbarrier, threads: Lanes, counts: Lanes) -> None:
        self._vain_waits = 0
        barrier.arrived = np.maximum(barrier.arrived, self._clock.released(threads))
        total = int(counts.sum())
        for count in [total] if total <= barrier.pending else counts.tolist():
            if count > barrier.pending:
                raise KernelFault(
                    _FAULT, f"arrives, beyond the {barrier.expected:,} that a phase takes", threads[-1]
                )
            barrier.pending -= count
            barrier.settle()

    def _initialise(self, operands: list[Operand], space: str, lanes: Lanes) -> None:
        counts = self._threads.read(operands[1], WORD, lanes)
        if (wrong := (counts == 0) | (counts > _MOST_COUNT)).any():
            raise KernelFault(_FAULT, f"gives it a count of {counts[wrong][0]:,}", lanes[wrong][0])
        where = addresses(self._threads, operands[0], space, lanes)
        content = counts.astype(np.uint64)[:, None]
        for part in self._memory.store(Access(space, races.WRITE), lanes, where, content.view(np.uint8)):
            for offset, count in zip(part.offsets.tolist(), counts[part.chosen].tolist(), strict=True):
                self._all[part.region, offset] = Mbarrier(count, count)

    def _arrive(self, op: Opcode, operands: list[Operand], space: str, lanes: Lanes) -> None:
        to, address, given = [*operands, 1][:3]
        numbers, phases = self._threads.read(given, WORD, lanes), np.zeros(len(lanes), np.uint64)
        counts = np.ones_like(numbers) if "expect_tx" in op.flags else numbers
        for barrier, positions in self.each(address, space, lanes):
            phases[positions] = barrier.phase
            if "expect_tx" in op.flags:
                barrier.bytes += int(numbers[positions].sum())
            if "arrive_drop" in op.flags:
                barrier.expected -= int(counts[positions].sum())
            self.arrive(barrier, lanes[positions], counts[positions])
        self._threads.write(to, phases, lanes)

    def _wait(self, op: Opcode, operands: list[Operand], space: str, lanes: Lanes) -> None:
        given = self._threads.read(operands[2], storage("u32" if "parity" in op.flags else "u64"), lanes)
        ended = np.zeros(len(lanes), np.bool)
        for barrier, positions in self.each(operands[1], space, lanes):
            ended[positions] = given[positions] & 1 != barrier.phase & 1
            if ended[positions].any():
                self._land(barrier)
                self._clock.acquire(lanes[positions][ended[positions]], barrier.ended)
            elif self._vain_waits > _MOST_VAIN_WAITS:
                lacks = f"{barrier.pending:,} of {barrier.expected:,} arrivals, and {barrier.bytes:,} bytes"
                raise KernelFault(
                    "endless wait", f"waits on an mbarrier that still lacks {lacks}", lanes[positions[0]]
                )
        self._vain_waits = 0 if ended.any() else self._vain_waits + 1
        self._threads.write(operands[0], ended, lanes)

    def _land(self, barrier: Mbarrier) -> None:
        for phase, land in barrier.copies:
            if phase < barrier.phase:
                starters, times = land(), np.zeros(self._threads.per_block, np.int32)
                times[starters % len(times)] = self._clock.now
                barrier.ended, barrier.arrived = (
                    np.maximum(barrier.ended, times),
                    np.maximum(barrier.arrived, times),
                )
        barrier.copies = [each for each in barrier.copies if each[0] >= barrier.phase]
