"""Instructions that move data: `mov`, `cvta`, loads, stores, atomics and `cp.async`."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.ptx import arithmetic, races
from hwbed.emu.ptx.memory import GENERIC, Memory, Part
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Unsupported, storage
from hwbed.emu.ptx.syntax import Address, Instruction, Operand, Register, Variable, type_bytes
from hwbed.emu.ptx.threads import UNSIGNED, Threads

_SPACES = ("global", "shared", "local", "const", "param")
# Caching, scope and ordering cannot change a result here, where every access takes effect at once.
_HINT = re.compile(
    r"nc|c[agsv]|lu|w[bt]|L[12]::\w+|weak|volatile|relaxed|acquire|release|acq_rel|cta|gpu|sys|v[248]|noftz"
)
_INT64 = np.dtype(np.int64)
_ATOMICS: dict[str, Callable[..., Any]] = {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_COMPUTED_ATOMICS = ("add", "min", "max", "and", "or", "xor")


def space_of(op: Opcode, *others: str) -> str:
    """Return the first space that an opcode names. It may have no flags but hints and `others`."""
    flags = [re.sub("::(cta|entry|func)$", "", flag) for flag in op.flags if not _HINT.fullmatch(flag)]
    if not set(flags) <= {*_SPACES, *others}:
        raise Unsupported
    return next((flag for flag in flags if flag in _SPACES), "")


def narrowest_shared_store(instructions: list[Instruction]) -> int:
    sizes = [16]
    for opcode, operands, _, _ in instructions:
        if opcode.startswith(("st.", "atom.", "red.")) and not re.search(r"\.(global|local|param)", opcode):
            vector = re.search(r"\.v(\d)", opcode)
            sizes.append(type_bytes(opcode.split(".")[-1]) * int(vector[1] if vector else 1))
        elif opcode.startswith(("cp.async.ca", "cp.async.cg")):
            sizes.append(operands[2])
    return min(sizes)


class _Copy(NamedTuple):
    part: Part
    size: int
    groups: Lanes


class Transfers:
    def __init__(self, threads: Threads, memory: Memory) -> None:
        self._threads, self._memory = threads, memory
        self._in_flight: list[_Copy] = []
        self._committed = np.zeros(threads.count, np.int64)

    def addresses(self, operand: Operand, space: str, lanes: Lanes) -> Lanes:
        if not isinstance(operand, Address):
            raise Unsupported
        base, offset = operand
        if not space and isinstance(base, Variable) and base.space != "global":
            offset += GENERIC
        addresses = self._threads.read_each(base, _INT64, lanes) + offset
        return addresses if space in ("", "global") else addresses & 0xFFFFFFFF

    def move(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        (to, source), dtype, threads = operands, storage(op.types[0]), self._threads
        if isinstance(source, list):
            pieces = threads.read_columns(source, UNSIGNED[dtype.itemsize // len(source)], lanes)
            threads.write(to, pieces.view(dtype)[:, 0], lanes)
        elif isinstance(to, list):
            whole = threads.read_each(source, dtype, lanes)[:, None]
            threads.write_columns(to, whole.view(UNSIGNED[dtype.itemsize // len(to)]), lanes)
        else:
            threads.write(to, threads.read(source, dtype, lanes), lanes)

    def convert_address(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        window = GENERIC * (space_of(op, "to") != "global") * (-1 if "to" in op.flags else 1)
        self._threads.write(operands[0], self._threads.read(operands[1], _INT64, lanes) + window, lanes)

    def load(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        space, dtype, to = space_of(op), storage(op.types[0]), operands[0]
        size = dtype.itemsize * (len(to) if isinstance(to, list) else 1)
        loaded = self._memory.load(space, lanes, self.addresses(operands[1], space, lanes), size)
        self._threads.write_columns(to, loaded.view(dtype), lanes)

    def store(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        space, values = space_of(op), self._threads.read_columns(operands[1], storage(op.types[0]), lanes)
        self._memory.store(space, lanes, self.addresses(operands[0], space, lanes), values.view(np.uint8))

    def atomic(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        name, type = op.choice((*_ATOMICS, *_COMPUTED_ATOMICS)), op.types[0]
        space = space_of(op, name)
        flush = ".ftz" if type == "f32" and space != "shared" else ""
        function = _ATOMICS.get(name) or arithmetic.decode(f"{name}{flush}.{type}").function
        to, address, *given = operands if op.name == "atom" else [None, *operands]
        given = given[: 2 if name == "cas" else 1]
        values = [self._threads.read_each(each, storage(type), lanes) for each in given]
        found = self._memory.update(space, lanes, self.addresses(address, space, lanes), function, values)
        self._threads.write(to, found, lanes)

    def copy(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        """The data moves at once, but any access to it is a fault until its thread has waited for it."""
        space_of(op, "async", "commit_group", "wait_group", "wait_all")
        if "commit_group" in op.flags or "wait_all" in op.flags:
            self._committed[lanes] += 1
        if "wait_group" in op.flags or "wait_all" in op.flags:
            self._wait(operands[0] if operands else 0, lanes)
        elif operands:
            self._start(*operands[: len(operands) - ("L2::cache_hint" in op.flags)], lanes=lanes)

    def _start(self, to: Operand, source: Operand, size: int, limit: Operand = None, *, lanes: Lanes) -> None:
        if isinstance(limit, Register) and limit.bytes == 1:  # A predicate says to read nothing.
            wanted = size * ~self._threads.read_each(limit, storage("pred"), lanes)
        else:
            wanted = self._threads.read_each(size if limit is None else limit, storage("u32"), lanes)
        if wanted.max() > size:
            detail = f"asks cp.async for {wanted.max():,} of {size} bytes"
            raise KernelFault("out-of-bounds access", detail, lanes[wanted.argmax()])
        values, some = np.zeros((len(lanes), size), np.uint8), wanted > 0
        sources = self.addresses(source, "global", lanes)[some]
        values[some] = self._memory.load("global", lanes[some], sources, size, wanted[some])
        targets = self.addresses(to, "shared", lanes)
        for part in self._memory.store("shared", lanes, targets, values, races.COPY):
            self._in_flight.append(_Copy(part, size, self._committed[part.threads]))

    def _wait(self, pending: int, lanes: Lanes) -> None:
        finished = np.zeros_like(self._committed)
        finished[lanes] = self._committed[lanes] - pending
        copies, self._in_flight = self._in_flight, []
        for part, size, groups in copies:
            left = groups >= finished[part.threads]
            assert part.region.shadow is not None
            part.region.shadow.land(part.offsets[~left], size)
            if left.any():
                rest = part._replace(threads=part.threads[left], offsets=part.offsets[left])
                self._in_flight.append(_Copy(rest, size, groups[left]))
