"""Memory as named regions that lie far apart, so that a stray address names the one that it left."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hwbed.emu.cuda.device import POISON, KernelFault
from hwbed.emu.ptx import races, traffic
from hwbed.emu.ptx.opcodes import Lanes
from hwbed.emu.ptx.syntax import Instruction
from hwbed.emu.ptx.threads import Threads

GENERIC = 1 << 36
"""What `cvta` adds to an address in any space but the global one."""
_GLOBAL_SHIFT, _NEAR_SHIFT = 40, 22
_VERBS = ("reads", "writes", "updates", "copies to")


class Region:
    """A buffer or variable. Shared memory has a copy for each block, and local memory for each thread."""

    def __init__(self, name: str, space: str, size: int, copies: int = 1) -> None:
        self.name, self.space, self.size = name, space, size
        self.stride = size + -size % 32
        self.data = np.full(copies * self.stride, POISON, np.uint8)
        self.written = np.zeros(len(self.data), np.bool)
        self.base = 0
        self.shadow: races.Shadow | None = None

    def fill(self, content: np.typing.NDArray[Any]) -> None:
        self.data[: self.size] = np.frombuffer(content.tobytes().ljust(self.size, b"\0"), np.uint8)
        self.written[:] = True


class Part(NamedTuple):
    """The lanes of an access that fall in one region."""

    region: Region
    chosen: slice | Lanes
    threads: Lanes
    offsets: Lanes
    """Into `region.data`."""


def _rows(array: Lanes, offsets: Lanes, size: int) -> Lanes:
    return np.asarray(array.view(f"V{size}")[offsets // size]).view(array.dtype).reshape(-1, size)


class Memory:
    def __init__(self, threads: Threads, instructions: list[Instruction], counts: traffic.Traffic) -> None:
        self._threads, self._instructions, self._counts = threads, instructions, counts
        self._slots: dict[int, Region] = {}

    def place(self, region: Region, slot: int) -> int:
        """Give a region its address, which is in its own space. Slots count from 1."""
        self._slots[slot] = region
        region.base = slot << (_GLOBAL_SHIFT if region.space == "global" else _NEAR_SHIFT)
        return region.base

    def load(
        self, space: str, threads: Lanes, addresses: Lanes, size: int, wanted: Lanes | None = None
    ) -> Lanes:
        """Return [lanes, size] bytes. Those beyond a lane's `wanted` are not read, and are zero."""
        loaded = np.empty((len(threads), size), np.uint8)
        skipped = None if wanted is None else np.arange(size) >= wanted[:, None]
        for part in self.parts(space, threads, addresses, size, races.READ, wanted):
            self._watch(part, size, races.READ)
            self._require_written(part, size, None if skipped is None else skipped[part.chosen])
            loaded[part.chosen] = _rows(part.region.data, part.offsets, size)
        if skipped is not None:
            loaded[skipped] = 0
        return loaded

    def store(
        self, space: str, threads: Lanes, addresses: Lanes, values: Lanes, kind: int = races.WRITE
    ) -> list[Part]:
        """Write [lanes, size] bytes."""
        size = values.shape[1]
        parts = list(self.parts(space, threads, addresses, size, kind))
        for part in parts:
            own, cell = np.ascontiguousarray(values[part.chosen]), f"V{size}"
            self._watch(part, size, kind, own)
            part.region.data.view(cell)[part.offsets // size] = own.view(cell)[:, 0]
            part.region.written.view(cell)[part.offsets // size] = np.ones(size, np.bool).view(cell)
        return parts

    def update(
        self, space: str, threads: Lanes, addresses: Lanes, function: Any, given: list[Lanes]
    ) -> Lanes:
        """Apply an atomic operation, lane after lane, and return the values that each lane found."""
        found, size = np.empty_like(given[0]), given[0].itemsize
        for part in self.parts(space, threads, addresses, size, races.ATOMIC):
            self._watch(part, size, races.ATOMIC)
            self._require_written(part, size, None)
            cells, order = part.region.data.view(found.dtype), np.argsort(part.offsets, kind="stable")
            turns = np.arange(len(order)) - np.searchsorted(part.offsets[order], part.offsets[order])
            lanes = np.arange(len(threads))[part.chosen]
            for turn in np.split(order[np.argsort(turns)], np.cumsum(np.bincount(turns))[:-1]):
                now, index = lanes[turn], part.offsets[turn] // size
                found[now] = cells[index]
                cells[index] = function(found[now], *(each[now] for each in given)).view(found.dtype)
        return found

    def parts(
        self, space: str, threads: Lanes, addresses: Lanes, size: int, kind: int, wanted: Lanes | None = None
    ) -> Iterator[Part]:
        """Check an access, and count it. A generic address has no `space`."""
        shift = _GLOBAL_SHIFT if space in ("global", "") else _NEAR_SHIFT
        slots = addresses + (1 << shift - 1) >> shift
        if not space:
            near = addresses >> 32 == GENERIC >> 32
            addresses = np.where(near, addresses - GENERIC, addresses)
            slots = np.where(near, addresses + (1 << _NEAR_SHIFT - 1) >> _NEAR_SHIFT, slots)
        alone = (slots == slots[:1]).all()
        for slot in slots[:1] if alone else np.unique(slots):
            chosen: Any = slice(None) if alone else slots == slot
            region, own = self._slots.get(slot), threads[chosen]
            if region is None or (region.space != space and (space, region.space) not in _REACHABLE):
                address = int(addresses[chosen][0]) % 2**64
                where = f"{space or 'generic'} address {address:#x}, which is in no buffer"
                raise KernelFault("out-of-bounds access", f"{_VERBS[kind]} {where}", own[0])
            offsets = addresses[chosen] - region.base
            lengths = size if wanted is None else wanted[chosen]
            self._require_inside(Part(region, chosen, own, offsets), size, lengths, kind)
            if region.space == "global":
                self._counts.bytes[region.name] += int(np.broadcast_to(lengths, own.shape).sum())
                self._counts.sectors[region.name] += traffic.sectors(own, offsets)
            elif region.space == "shared":
                ideal, actual = traffic.shared_passes(own, offsets, size)
                self._counts.shared_passes += ideal
                self._counts.bank_conflicts += actual - ideal
                offsets += own // self._threads.per_block * region.stride
            elif region.space == "local":
                offsets += own * region.stride
            yield Part(region, chosen, own, offsets)

    def _require_inside(self, part: Part, size: int, lengths: Any, kind: int) -> None:
        region, offsets = part.region, part.offsets
        outside = (offsets < 0) | (offsets + lengths > region.size)
        if outside.any():
            problem = f", which has {region.size:,}"
            raise _fault("out-of-bounds access", part, int(outside.argmax()), size, kind, problem, offsets)
        if (misaligned := offsets & size - 1).any():
            problem = f". The offset must be a multiple of {size}"
            raise _fault("misaligned access", part, int(misaligned.argmax()), size, kind, problem, offsets)

    def _require_written(self, part: Part, size: int, skipped: Lanes | None) -> None:
        written = _rows(part.region.written, part.offsets, size)
        if not (fine := written if skipped is None else written | skipped).all():
            position, problem = int(fine.all(axis=1).argmin()), ", which nothing wrote"
            raise _fault("read of unwritten memory", part, position, size, races.READ, problem)

    def _watch(self, part: Part, size: int, kind: int, values: Lanes | None = None) -> None:
        shadow = part.region.shadow
        if shadow is None or (race := shadow.touch(part.threads, part.offsets, size, kind, values)) is None:
            return
        remedy = "no cp.async wait has finished that copy" if race.in_flight else "no barrier lies between"
        other = f"thread {self._threads.index_in_block(race.thread)} {_VERBS[race.kind]}"
        problem = f", which {other} at {self._instructions[race.instruction].place}, and {remedy}"
        raise _fault("shared-memory race", part, race.position, size, kind, problem)


_REACHABLE = {("", "global"), ("", "shared"), ("", "local"), ("", "const"), ("", "param"), ("param", "local")}
"""The spaces that an instruction may reach besides its own."""


def _fault(
    kind: str, part: Part, position: int, size: int, verb: int, problem: str, offsets: Lanes | None = None
) -> KernelFault:
    offset = part.offsets[position] % part.region.stride if offsets is None else offsets[position]
    access = f"{_VERBS[verb]} {size} byte{'s' if size > 1 else ''} at offset {offset:,}"
    return KernelFault(kind, f"{access} of `{part.region.name}`{problem}", part.threads[position])
