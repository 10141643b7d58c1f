"""`cp.async` and `cp.async.bulk`. The data moves at once, but using it is a fault until it is waited for."""

import functools
from typing import NamedTuple

import numpy as np

from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.ptx import races
from hwbed.emu.ptx.mbarriers import Mbarriers
from hwbed.emu.ptx.memory import Access, Memory, Part, Region
from hwbed.emu.ptx.opcodes import PREDICATE, WORD, Lanes, Opcode, Unsupported
from hwbed.emu.ptx.syntax import Operand, Register
from hwbed.emu.ptx.threads import Threads
from hwbed.emu.ptx.transfers import addresses, spaces_of

_FLAGS = ("async", "commit_group", "wait_group", "wait_all", "mbarrier", "arrive", "noinc", "bulk", "read")
_BULK_FLAGS = ("bulk_group", "mbarrier::complete_tx::bytes", "prefetch", "L2")
_PIECE = 16
"""Bytes, of a bulk copy."""


class _Copy(NamedTuple):
    """The side of some copies that is in shared memory."""

    region: Region
    threads: Lanes
    offsets: Lanes
    size: int
    kind: int
    instruction: int

    def of(self, chosen: Lanes) -> "_Copy":
        return self._replace(threads=self.threads[chosen], offsets=self.offsets[chosen])


class Copies:
    def __init__(self, threads: Threads, memory: Memory, clock: races.Clock, mbarriers: Mbarriers) -> None:
        self._threads, self._memory, self._clock, self._mbarriers = threads, memory, clock, mbarriers
        # Plain and bulk copies have groups of their own, in that order.
        self._committed = np.zeros((2, threads.count), np.int64)
        self._in_flight: list[list[tuple[_Copy, Lanes]]] = [[], []]

    def run(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        spaces, bulk = spaces_of(op, *_FLAGS, *_BULK_FLAGS), int("bulk" in op.flags)
        if "commit_group" in op.flags or "wait_all" in op.flags:
            self._committed[bulk, lanes] += 1
        if "wait_group" in op.flags or "wait_all" in op.flags:
            for copy in self._taken(bulk, lanes, operands[0] if operands else 0):
                self._land(copy)
        elif "arrive" in op.flags:
            self._report(operands[0], spaces[0], lanes, counts="noinc" in op.flags)
        elif operands and "prefetch" not in op.flags:
            given = operands[: len(operands) - ("L2::cache_hint" in op.flags)]
            if bulk:
                self._start_bulk(spaces, given, lanes)
            else:
                self._start(*given, lanes=lanes)

    def _start(self, to: Operand, source: Operand, size: int, limit: Operand = None, *, lanes: Lanes) -> None:
        threads, reads = self._threads, Access("global", races.READ)
        if isinstance(limit, Register) and limit.bytes == 1:  # A predicate says to read nothing.
            wanted = size * ~threads.read(limit, PREDICATE, lanes)
        else:
            wanted = threads.read(size if limit is None else limit, WORD, lanes)
        sources = addresses(threads, source, "global", lanes)
        if (wanted == size).all():
            values = self._memory.load(reads, lanes, sources, size)
        elif wanted.max() > size:
            detail = f"asks cp.async for {wanted.max():,} of {size} bytes"
            raise KernelFault("out-of-bounds access", detail, lanes[wanted.argmax()])
        else:
            values, some = np.zeros((len(lanes), size), np.uint8), np.flatnonzero(wanted)
            partly = None if (wanted[some] == size).all() else wanted[some]
            values[some] = self._memory.load(reads, lanes[some], sources[some], size, partly)
        targets = addresses(threads, to, "shared", lanes)
        self._fly(
            0, self._memory.store(Access("shared", races.COPY), lanes, targets, values), size, races.COPY
        )

    def _start_bulk(self, spaces: list[str], operands: list[Operand], lanes: Lanes) -> None:
        sizes = self._threads.read(operands[2], WORD, lanes).astype(np.int64)
        if (wrong := (sizes % _PIECE != 0) | (sizes > 2**18)).any():
            detail = f"copies {sizes[wrong][0]:,} bytes, not a multiple of {_PIECE} that fits shared memory"
            raise KernelFault("misaligned access", detail, lanes[wrong][0])
        if spaces[:2] not in (["shared", "global"], ["global", "shared"]) or len(operands) != 3 + (
            spaces[0] == "shared"
        ):
            raise Unsupported
        owners = np.arange(len(lanes)).repeat(sizes // _PIECE)
        steps = _PIECE * (np.arange(len(owners)) - np.searchsorted(owners, owners))
        to, source = (addresses(self._threads, operands[i], spaces[i], lanes)[owners] + steps for i in (0, 1))
        threads = lanes[owners]
        values = self._memory.load(Access(spaces[1], races.READ, is_bulk=True), threads, source, _PIECE)
        if spaces[0] == "global":
            self._memory.store(Access("global", races.WRITE, is_bulk=True), threads, to, values)
            parts = self._memory.visit(
                Access("shared", races.COPY_FROM, is_bulk=True), threads, source, _PIECE
            )
            self._fly(1, parts, _PIECE, races.COPY_FROM)
            return
        parts = self._memory.store(Access("shared", races.COPY, is_bulk=True), threads, to, values)
        for barrier, positions in self._mbarriers.each(operands[3], "shared", lanes):
            for part in parts:
                copy = self._copy(part, _PIECE, races.COPY).of(np.isin(owners[part.chosen], positions))
                barrier.copies.append((barrier.phase, functools.partial(self._land, copy)))
            barrier.bytes -= int(sizes[positions].sum())
            barrier.settle()

    def _copy(self, part: Part, size: int, kind: int) -> _Copy:
        return _Copy(part.region, part.threads, part.offsets, size, kind, self._clock.instructions[-1])

    def _fly(self, bulk: int, parts: list[Part], size: int, kind: int) -> None:
        self._in_flight[bulk] += [
            (self._copy(each, size, kind), self._committed[bulk, each.threads]) for each in parts
        ]

    def _taken(self, bulk: int, lanes: Lanes, pending: int) -> list[_Copy]:
        """Remove and return these threads' copies, but for those of their latest `pending` groups."""
        finished = np.zeros(self._threads.count, np.int64)
        finished[lanes] = self._committed[bulk, lanes] - pending
        copies, taken, self._in_flight[bulk] = self._in_flight[bulk], [], []
        for copy, groups in copies:
            left = groups >= finished[copy.threads]
            if left.all():
                self._in_flight[bulk].append((copy, groups))
            elif left.any():
                taken.append(copy.of(~left))
                self._in_flight[bulk].append((copy.of(left), groups[left]))
            else:
                taken.append(copy)
        return taken

    def _report(self, address: Operand, space: str, lanes: Lanes, *, counts: bool) -> None:
        """Let an mbarrier finish all the plain copies that these threads have started."""
        for barrier, positions in self._mbarriers.each(address, space, lanes):
            for copy in self._taken(0, lanes[positions], -1):
                barrier.copies.append((barrier.phase, functools.partial(self._land, copy)))
            if counts:
                self._mbarriers.arrive(barrier, lanes[positions], np.ones(len(positions), np.int64))

    def _land(self, copy: _Copy) -> Lanes:
        self._clock.tick(copy.instruction)
        self._memory.shadows[copy.region].land(copy.threads, copy.offsets, copy.size, copy.kind)
        return copy.threads
