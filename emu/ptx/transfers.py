"""Loads, stores, atomics and fences, and the instructions that convert or test an address."""

import functools
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from hwbed.emu.ptx import arithmetic, races
from hwbed.emu.ptx.memory import GENERIC, Access, Memory
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Unsupported, storage
from hwbed.emu.ptx.plan import Plan
from hwbed.emu.ptx.syntax import Address, Operand, Variable
from hwbed.emu.ptx.threads import Threads, as_list

_SPACES = ("global", "shared", "local", "const", "param")
# Caching, scope and ordering cannot change a result here, where every access takes effect at once.
_HINT = re.compile(
    r"nc|c[agsv]|lu|w[bt]|L[12]::\w+|weak|volatile|relaxed|acquire|release|acq_rel|cta|cluster|gpu|sys|v[248]|noftz"
)
_FLAGGING = frozenset(("volatile", "relaxed", "acquire", "release", "acq_rel", "cv"))
_INT64, _UINT32 = np.dtype(np.int64), np.dtype(np.uint32)
_ATOMICS: dict[str, Callable[..., Any]] = {
    "exch": lambda old, new: new,
    "cas": lambda old, expected, new: np.where(old == expected, new, old),
    "inc": lambda old, limit: np.where(old >= limit, 0, old + 1),
    "dec": lambda old, limit: np.where((old == 0) | (old > limit), limit, old - 1),
}
_COMPUTED_ATOMICS = ("add", "min", "max", "and", "or", "xor")


@functools.cache
def spaces_of(op: Opcode, *others: str) -> list[str]:
    """Return the spaces that an opcode names, then an empty one. It may have no flags but hints and `others`.

    A launch here has no clusters, so a cluster's shared memory is the block's own.
    """
    flags = [
        re.sub("::(cta|cluster|entry|func)$", "", flag) for flag in op.flags if not _HINT.fullmatch(flag)
    ]
    if not set(flags) <= {*_SPACES, *others}:
        raise Unsupported
    return [*(flag for flag in flags if flag in _SPACES), ""]


@functools.cache
def _access(op: Opcode, kind: int, is_data: bool) -> Access:
    return Access(spaces_of(op)[0], kind, not is_data and not _FLAGGING.isdisjoint(op.flags))


def addresses(threads: Threads, operand: Operand, space: str, lanes: Lanes) -> Lanes:
    if not isinstance(operand, Address):
        raise Unsupported
    base, offset = operand
    if space not in ("", "global"):
        return (threads.read(base, _UINT32, lanes) + offset % 2**32).astype(np.int64)
    if not space and isinstance(base, Variable) and base.space != "global":
        offset += GENERIC
    return threads.read(base, _INT64, lanes) + offset


class Transfers:
    def __init__(self, threads: Threads, memory: Memory, clock: races.Clock, plan: Plan) -> None:
        self._threads, self._memory, self._clock, self._plan = threads, memory, clock, plan

    def convert_address(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        if storage(op.types[0]).itemsize != 8:
            raise Unsupported
        window = GENERIC * (spaces_of(op, "to")[0] != "global") * (-1 if "to" in op.flags else 1)
        self._threads.write(operands[0], self._threads.read(operands[1], _INT64, lanes) + window, lanes)

    def is_in_space(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        spaces = self._memory.spaces(self._threads.read(operands[1], _INT64, lanes))
        self._threads.write(operands[0], spaces == spaces_of(op)[0], lanes)

    def fence(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        if {"proxy", "mbarrier_init", "acquire"}.isdisjoint(op.flags):
            self._signal(lanes, fenced=True)

    def load(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        index = self._clock.instructions[-1]
        peeks = index in self._plan.peeks
        access = _access(op, races.PEEK if peeks else races.READ, index in self._plan.volatile_data)
        dtype = storage(op.types[0])
        to = operands[0]
        where = addresses(self._threads, operands[1], access.space, lanes)
        loaded = self._memory.load(access, lanes, where, dtype.itemsize * len(as_list(to)))
        self._threads.write_columns(to, loaded.view(dtype), lanes)
        if access.is_flag and (peeks or access.space != "shared"):
            self._clock.signal(races.ACQUIRED, lanes)

    def store(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        kind = races.ATOMIC if "release" in op.flags or "relaxed" in op.flags else races.WRITE
        access = _access(op, kind, self._clock.instructions[-1] in self._plan.volatile_data)
        values = self._threads.read_columns(operands[1], storage(op.types[0]), lanes)
        where = addresses(self._threads, operands[0], access.space, lanes)
        self._memory.store(access, lanes, where, values.view(np.uint8))
        if access.is_flag:
            self._signal(lanes, fenced="release" in op.flags)

    def atomic(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        name, type = op.choice((*_ATOMICS, *_COMPUTED_ATOMICS)), op.types[0]
        access, dtype = Access(spaces_of(op, name)[0], races.ATOMIC), storage(type)
        flush = ".ftz" if type == "f32" and access.space != "shared" and "noftz" not in op.flags else ""
        function = _ATOMICS.get(name) or arithmetic.decode(f"{name}{flush}.{type}").function
        to, address, *given = operands if op.name == "atom" else [None, *operands]
        where = addresses(self._threads, address, access.space, lanes)
        given = given[: 2 if name == "cas" else 1]
        elements = [
            [self._threads.read(x, dtype, lanes) for x in each]
            for each in zip(*map(as_list, given), strict=True)
        ]
        for index, values in enumerate(elements):
            found = self._memory.update(access, lanes, where + index * dtype.itemsize, function, values)
            self._threads.write(to and as_list(to)[index], found, lanes)
        self._signal(lanes, fenced="release" in op.flags or "acq_rel" in op.flags)
        if not self._plan.used.isdisjoint(as_list(to)):
            self._clock.signal(races.ACQUIRED, lanes)

    def _signal(self, lanes: Lanes, *, fenced: bool) -> None:
        self._clock.signal(races.SIGNALLED, lanes)
        if fenced:
            self._clock.signal(races.FENCED, lanes)
