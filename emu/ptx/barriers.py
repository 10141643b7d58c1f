"""`bar` and `barrier`: for a warp, for a block, and for a stated count of threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.ptx import races, warps
from hwbed.emu.ptx.opcodes import PREDICATE, WORD, Lanes, Opcode, Unsupported
from hwbed.emu.ptx.schedule import Schedule
from hwbed.emu.ptx.syntax import Operand
from hwbed.emu.ptx.threads import Threads


def grouped(keys: Lanes) -> Iterator[tuple[int, Lanes]]:
    """Yield each distinct key, with the positions that have it."""
    order = np.argsort(keys, kind="stable")
    for positions in np.split(order, np.flatnonzero(np.diff(keys[order])) + 1):
        yield int(keys[positions[0]]), positions


@dataclass
class _Gathering:
    """The warps that have come to a counted barrier since it last opened."""

    warps: int
    times: Any
    waiting: list[Lanes]


class Barriers:
    def __init__(self, threads: Threads, schedule: Schedule, clock: races.Clock) -> None:
        self._threads, self._schedule, self._clock = threads, schedule, clock
        self._gatherings: dict[int, _Gathering] = {}
        self._arrived, self._free = np.zeros((2, threads.count), np.bool)

    def run(self, op: Opcode, operands: list[Operand], lanes: Lanes, index: int) -> Lanes:
        """Return the threads that pass."""
        op.allow("sync", "arrive", "aligned", "cta", "warp", "red", "popc", "and", "or")
        if "warp" in op.flags:
            return self._of_warps(operands[0], lanes, index)
        if len(operands) == (3 if "red" in op.flags else 1):
            return self._of_blocks(op, operands, lanes, index)
        if "red" in op.flags:
            raise Unsupported(f"{op.name}.red with a count of threads")
        return self._counted(op, operands, lanes, index)

    def _of_warps(self, mask: Operand, lanes: Lanes, index: int) -> Lanes:
        threads, known = self._threads, self._clock.known
        lanes = self._schedule.meet_in_warps(lanes, threads.read(mask, WORD, lanes), index)
        members = threads.read(mask, WORD, lanes)
        if known.shape[1] > 32 and len(lanes):  # What one lane learnt at an mbarrier, its warp now knows.
            starts = np.flatnonzero(np.diff(lanes >> 5, prepend=-1))
            known[lanes] = np.maximum.reduceat(known[lanes], starts).repeat(
                np.diff(starts, append=len(lanes)), 0
            )
        by_warp = known.reshape(len(known), -1, 32)
        own = lanes, (lanes >> 5) % by_warp.shape[1]
        whole = (members == 0xFFFFFFFF).all()
        by_warp[own] = (
            self._clock.now if whole else np.where(warps.as_flags(members), self._clock.now, by_warp[own])
        )
        return lanes

    def _of_blocks(self, op: Opcode, operands: list[Operand], lanes: Lanes, index: int) -> Lanes:
        threads, number = self._threads, operands["red" in op.flags]
        lanes = self._schedule.meet_in_blocks(lanes, index)
        blocks = self._clock.block_of[lanes]
        if (
            not isinstance(number, int)
            and np.diff(threads.read(number, WORD, lanes))[np.diff(blocks) == 0].any()
        ):
            raise KernelFault(
                "divergent barrier", "and others wait on barriers of different numbers", lanes[0]
            )
        self._clock.met_block[lanes] = self._clock.now
        if "red" in op.flags and len(lanes):
            true_votes = np.bincount(blocks, threads.read(operands[2], PREDICATE, lanes)).astype(WORD)
            results = {"popc": true_votes, "or": true_votes > 0, "and": true_votes == np.bincount(blocks)}
            threads.write(operands[0], results[op.choice(results)][blocks], lanes)
        return lanes

    def _counted(self, op: Opcode, operands: list[Operand], lanes: Lanes, index: int) -> Lanes:
        """A warp counts as 32 threads once all that it has left have come."""
        threads, new = self._threads, lanes[~self._arrived[lanes]]
        new = new[(warps.masks(threads, new) == warps.masks(threads, threads.live))[new >> 5]]
        numbers, counts = (threads.read(each, WORD, new) for each in operands)
        for _, positions in grouped(new >> 5) if len(new) else ():
            warp, number, count = new[positions], int(numbers[positions[0]]), int(counts[positions[0]])
            if count % 32 or not count or number > 15:
                raise KernelFault("divergent barrier", f"asks barrier {number} for {count} threads", warp[0])
            self._arrive(warp, 16 * (warp[0] // threads.per_block) + number, count, waits="sync" in op.flags)
        passing = self._schedule.hold_back(lanes, self._free[lanes], index)
        self._arrived[passing] = self._free[passing] = False
        return passing

    def _arrive(self, warp: Lanes, key: int, count: int, *, waits: bool) -> None:
        gathering = self._gatherings.setdefault(key, _Gathering(0, 0, []))
        gathering.warps += 1
        gathering.times = np.maximum(gathering.times, self._clock.released(warp))
        self._arrived[warp], self._free[warp] = True, not waits
        if waits:
            gathering.waiting.append(warp)
        if 32 * gathering.warps >= count:
            for each in self._gatherings.pop(key).waiting:
                self._clock.acquire(each, gathering.times)
                self._free[each] = True
            self._schedule.wake()
