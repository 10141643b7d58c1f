"""Memory as named regions that lie far apart, so that a stray address names the one that it left."""

import functools
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.cuda.device import POISON, KernelFault
from hwbed.emu.ptx import races, traffic
from hwbed.emu.ptx.opcodes import Lanes
from hwbed.emu.ptx.syntax import Instruction
from hwbed.emu.ptx.threads import Threads

GENERIC = 1 << 36
"""What `cvta` adds to an address in any space but the global one."""
MOST_WATCHED_BYTES = 2**23
"""Races are not looked for in a larger buffer, since the records take up to 48 times its size."""
_REMEMBERED_READS = 64
"""Of a buffer that nothing has written yet. Most buffers never are, and recording their reads is slow."""
_GLOBAL_SHIFT, _NEAR_SHIFT = 40, 22
_VERBS = ("reads", "writes", "updates", "copies to", "reads", "copies to", "copies from")
_REACHABLE = {("", "global"), ("", "shared"), ("", "local"), ("", "const"), ("", "param"), ("param", "local")}
"""The spaces that an instruction may reach besides its own."""


class Region:
    """A buffer or variable. Shared memory has a copy for each block, and local memory for each thread."""

    def __init__(self, name: str, space: str, size: int, copies: int = 1) -> None:
        self.name, self.space, self.size = name, space, size
        self.stride = size + -size % 32
        self.data = np.full(copies * self.stride, POISON, np.uint8)
        self.written = np.zeros(len(self.data), np.bool)
        self.is_filled = False
        self.base = 0

    def fill(self, content: np.typing.NDArray[Any]) -> None:
        self.data[: self.size] = np.frombuffer(content.tobytes().ljust(self.size, b"\0"), np.uint8)
        self.written[:] = self.is_filled = True


class Part(NamedTuple):
    """The lanes of an access that fall in one region."""

    region: Region
    chosen: slice | Lanes
    threads: Lanes
    offsets: Lanes
    """Into `region.data`."""


class Access(NamedTuple):
    space: str
    """Empty for a generic address."""
    kind: int
    is_flag: bool = False
    """It is volatile, or has a memory order. In global memory it may then meet others like it."""
    is_bulk: bool = False
    """A thread has many addresses, which are served 32 at a time."""


_CELLS = {size: np.dtype(f"V{size}" if size > 8 else f"u{size}") for size in (1, 2, 4, 8, 16, 32)}


def _rows(array: Lanes, offsets: Lanes, size: int) -> Lanes:
    cells = array.view(_CELLS[size]).take(offsets >> size.bit_length() - 1)
    return np.asarray(cells.view(array.dtype).reshape(-1, size))


def _locate(offsets: Any, addresses: Any, threads: Any, copy_of: Any, layout: Any) -> Any:
    """Fill in the offsets, and return whether all the addresses are aligned and inside the region."""
    base, last, size, stride = layout
    wrong = 0
    for i in range(len(addresses)):
        offset = addresses[i] - base
        wrong |= (offset | last - offset) >> 63 | offset & size - 1
        offsets[i] = offset + copy_of[np.uint64(threads[i])] * stride
    return wrong == 0


@functools.cache
def _locator() -> Any:
    return compiled(_locate, (*(types.int64[::1],) * 4, types.UniTuple(types.int64, 4)), allocates=False)


class Memory:
    """That of one launch."""

    def __init__(self, instructions: list[Instruction], clock: races.Clock, counts: traffic.Traffic) -> None:
        self._instructions, self._clock, self._counts = instructions, clock, counts
        self.shadows: dict[Region, races.Shadow] = {}

    def start(self, threads: Threads) -> None:
        """Begin a batch of blocks, which has shared and local memory of its own."""
        self._threads = threads
        self._slots: dict[int, Region] = {}
        self._reads: dict[Region, deque[tuple[Lanes, Lanes, int, int, int]]] = {}
        self.shadows = {region: each for region, each in self.shadows.items() if region.space == "global"}

    def place(self, region: Region, slot: int) -> int:
        """Give a region its address, which is in its own space. Slots count from 1."""
        self._slots[slot] = region
        region.base = slot << (_GLOBAL_SHIFT if region.space == "global" else _NEAR_SHIFT)
        if region.space == "shared":
            self.shadows[region] = races.Shadow(region.data, region.written, self._clock, is_global=False)
        return region.base

    def spaces(self, addresses: Lanes) -> Lanes:
        """Return the space of each generic address."""
        slots, positions = np.unique(self._slots_of("", addresses), return_inverse=True)
        return np.array([self._slots[slot].space if slot in self._slots else "" for slot in slots])[positions]

    def load(
        self, access: Access, threads: Lanes, addresses: Lanes, size: int, wanted: Lanes | None = None
    ) -> Lanes:
        """Return [lanes, size] bytes. Those beyond a lane's `wanted` are not read, and are zero."""
        parts = self.parts(access, threads, addresses, size, wanted)
        skipped = None if wanted is None else np.arange(size) >= wanted[:, None]
        loaded = np.empty((len(threads), size), np.uint8)
        for part in parts:
            self._watch(part, access, size)
            self._require_written(part, size, None if skipped is None else skipped[part.chosen])
            if len(parts) == 1:
                loaded = _rows(part.region.data, part.offsets, size)
            else:
                loaded[part.chosen] = _rows(part.region.data, part.offsets, size)
        if skipped is not None:
            loaded[skipped] = 0
        return loaded

    def store(self, access: Access, threads: Lanes, addresses: Lanes, values: Lanes) -> list[Part]:
        """Write [lanes, size] bytes."""
        size = values.shape[1]
        parts = self.parts(access, threads, addresses, size)
        for part in parts:
            own, cell = np.ascontiguousarray(values[part.chosen]), _CELLS[size]
            if not self._watch(part, access, size, own):
                part.region.data.view(cell)[part.offsets // size] = own.view(cell)[:, 0]
                part.region.written.view(cell)[part.offsets // size] = np.ones(size, np.bool).view(cell)
        return parts

    def update(
        self, access: Access, threads: Lanes, addresses: Lanes, function: Any, given: list[Lanes]
    ) -> Lanes:
        """Apply an atomic operation, lane after lane, and return the values that each lane found."""
        found, size = np.empty_like(given[0]), given[0].itemsize
        for part in self.visit(access, threads, addresses, size):
            cells, order = part.region.data.view(found.dtype), np.argsort(part.offsets, kind="stable")
            turns = np.arange(len(order)) - np.searchsorted(part.offsets[order], part.offsets[order])
            lanes = np.arange(len(threads))[part.chosen]
            for turn in np.split(order[np.argsort(turns)], np.cumsum(np.bincount(turns))[:-1]):
                now, index = lanes[turn], part.offsets[turn] // size
                found[now] = cells[index]
                cells[index] = function(found[now], *(each[now] for each in given)).view(found.dtype)
        return found

    def visit(self, access: Access, threads: Lanes, addresses: Lanes, size: int) -> list[Part]:
        """Check and record an access to written memory, and move nothing."""
        parts = self.parts(access, threads, addresses, size)
        for part in parts:
            self._watch(part, access, size)
            self._require_written(part, size, None)
        return parts

    def parts(
        self, access: Access, threads: Lanes, addresses: Lanes, size: int, wanted: Lanes | None = None
    ) -> list[Part]:
        """Check an access, and count it."""
        if not len(threads):
            return []
        part = self._inside_one_region(access.space, threads, addresses, size)
        parts = [part] if part else self._in_each_region(access, threads, addresses, size, wanted)
        for region, chosen, own, offsets in parts:
            served = np.arange(len(own)) if access.is_bulk else own
            if region.space == "global":
                self._counts.bytes[region.name] += (
                    size * len(own) if wanted is None else int(wanted[chosen].sum())
                )
                self._counts.sectors[region.name] += traffic.sectors(served, offsets)
            elif region.space == "shared":
                ideal, actual = traffic.shared_passes(served, offsets, size)
                self._counts.shared_passes += ideal
                self._counts.bank_conflicts += actual - ideal
        return parts

    def _slots_of(self, space: str, addresses: Any) -> Any:
        shift = _GLOBAL_SHIFT if space in ("global", "") else _NEAR_SHIFT
        slots = addresses + (1 << shift - 1) >> shift
        if not space:
            slots += (addresses >> 32 == GENERIC >> 32) * (
                addresses - GENERIC + (1 << _NEAR_SHIFT - 1) >> _NEAR_SHIFT
            )
        return slots

    def _region(self, space: str, slot: int) -> Region | None:
        region = self._slots.get(slot)
        return region if region and (region.space == space or (space, region.space) in _REACHABLE) else None

    def _layout(self, space: str, region: Region) -> tuple[int, Lanes, int]:
        """Return a region's address in `space`, the copy that each thread sees, and the copies' stride."""
        base = region.base + (GENERIC if not space and region.space != "global" else 0)
        if region.space == "shared":
            return base, self._clock.block_of, region.stride
        return base, self._threads.all, region.stride if region.space == "local" else 0

    def _inside_one_region(self, space: str, threads: Lanes, addresses: Lanes, size: int) -> Part | None:
        """The usual case, quickly."""
        if (region := self._region(space, self._slots_of(space, int(addresses[0])))) is None:
            return None
        (base, copy_of, stride), offsets = self._layout(space, region), np.empty(len(threads), np.int64)
        inside = _locator()(offsets, addresses, threads, copy_of, (base, region.size - size, size, stride))
        return Part(region, slice(None), threads, offsets) if inside else None

    def _in_each_region(
        self, access: Access, threads: Lanes, addresses: Lanes, size: int, wanted: Lanes | None
    ) -> list[Part]:
        space, slots, parts = access.space, self._slots_of(access.space, addresses), []
        for slot in np.unique(slots):
            chosen = slots == slot
            region, own = self._region(space, slot), threads[chosen]
            if region is None:
                address = int(addresses[chosen][0]) % 2**64
                where = f"{space or 'generic'} address {address:#x}, which is in no buffer"
                raise KernelFault("out-of-bounds access", f"{_VERBS[access.kind]} {where}", own[0])
            base, copy_of, stride = self._layout(space, region)
            part = Part(region, chosen, own, addresses[chosen] - base)
            _require_inside(part, size, size if wanted is None else wanted[chosen], access.kind)
            parts.append(part._replace(offsets=part.offsets + copy_of[own] * stride))
        return parts

    def _require_written(self, part: Part, size: int, skipped: Lanes | None) -> None:
        if part.region.is_filled:
            return
        written = _rows(part.region.written, part.offsets, size)
        if not (fine := written if skipped is None else written | skipped).all():
            position, problem = int(fine.all(axis=1).argmin()), ", which nothing wrote"
            raise _fault("read of unwritten memory", part, position, size, races.READ, problem)

    def _watch(self, part: Part, access: Access, size: int, values: Lanes | None = None) -> bool:
        """Look for a race, and return whether any values were stored on the way."""
        region, kind = part.region, access.kind
        if region.space == "global":
            reads = kind in (races.READ, races.PEEK)
            if region.size > MOST_WATCHED_BYTES or (reads and access.is_flag):
                return False
            if region not in self.shadows and reads:
                earlier = self._reads.setdefault(region, deque(maxlen=_REMEMBERED_READS))
                earlier.append((part.threads, part.offsets, size, kind, self._clock.now))
                return False
            if region not in self.shadows:
                self.shadows[region] = races.Shadow(region.data, region.written, self._clock, is_global=True)
                for read in self._reads.pop(region, ()):
                    self.shadows[region].recall(*read)
            kind = races.ATOMIC if access.is_flag else kind
        elif region.space != "shared":
            return False
        if race := self.shadows[region].touch(part.threads, part.offsets, size, kind, values):
            raise self._race(part, access.kind, size, race)
        return True

    def _race(self, part: Part, kind: int, size: int, race: races.Race) -> KernelFault:
        threads, space = self._threads, part.region.space
        other = threads.name(
            race.thread - threads.blocks.start * threads.per_block, part.threads[race.position]
        )
        remedy = "no barrier lies between" if space == "shared" else "no barrier or fence lies between"
        if race.kind >= races.COPY:
            remedy = "no cp.async wait or mbarrier has finished that copy"
        place = self._instructions[race.instruction].place
        problem = f", which {other} {_VERBS[race.kind]}{f' at {place}' if place else ''}, and {remedy}"
        return _fault(f"{space}-memory race", part, race.position, size, kind, problem)


def _require_inside(part: Part, size: int, lengths: Any, kind: int) -> None:
    region, offsets = part.region, part.offsets
    outside = (offsets < 0) | (offsets + lengths > region.size)
    if outside.any():
        problem = f", which has {region.size:,}"
        raise _fault("out-of-bounds access", part, int(outside.argmax()), size, kind, problem, offsets)
    if (misaligned := offsets & size - 1).any():
        problem = f". The offset must be a multiple of {size}"
        raise _fault("misaligned access", part, int(misaligned.argmax()), size, kind, problem, offsets)


def _fault(
    kind: str, part: Part, position: int, size: int, verb: int, problem: str, offsets: Lanes | None = None
) -> KernelFault:
    offset = part.offsets[position] % part.region.stride if offsets is None else offsets[position]
    access = f"{_VERBS[verb]} {size} byte{'s' if size > 1 else ''} at offset {offset:,}"
    return KernelFault(kind, f"{access} of `{part.region.name}`{problem}", part.threads[position])
