"""What is worked out once for a kernel, however often it runs."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from hwbed.emu.ptx import arithmetic
from hwbed.emu.ptx.integers import CARRYING
from hwbed.emu.ptx.opcodes import Opcode, Unsupported, opcode_of
from hwbed.emu.ptx.syntax import Address, Instruction, Kernel, Label, Negated, Operand, Register
from hwbed.emu.ptx.threads import as_list, key_of

_CARRY = Register("carry", 1)
_EXACT = {"rn", "rz", "rm", "rp", "exch", "min", "max"}


class Computation(NamedTuple):
    """An arithmetic instruction, ready to run."""

    function: Callable[..., Any]
    sources: list[tuple[Any, np.dtype[Any]]]
    """Each operand's key among the values that `Threads` holds, and its type."""
    operands: list[Operand]
    results: list[Register | None]


def _registers(operands: list[Operand]) -> Iterator[Register]:
    for each in operands:
        if isinstance(each, Register):
            yield each
        elif isinstance(each, list | Address | Negated):
            yield from _registers(list(each))


def _is_open(instruction: Instruction, names: tuple[str, ...]) -> bool:
    """Whether it is floating-point arithmetic that names no rounding."""
    op = opcode_of(instruction.opcode)
    return op.name in names and any("f" in type for type in op.types) and _EXACT.isdisjoint(op.flags)


class Plan:
    def __init__(self, code: list[Instruction]) -> None:
        self.code, self.opcodes = code, [opcode_of(each.opcode) for each in code]
        self.computations: list[Computation | None] = [None] * len(code)
        """Filled in as threads get there, so that an instruction which none reaches is never refused."""
        self.caveats: dict[int, str] = {}
        products = {x for each in code if _is_open(each, ("mul",)) for x in _registers(each.operands[:1])}
        for index, each in enumerate(code):
            if _is_open(each, ("atom", "red")):
                self.caveats[index] = "a GPU adds atomically in no fixed order"
            elif _is_open(each, ("add", "sub")) and not products.isdisjoint(_registers(each.operands[1:])):
                self.caveats[index] = (
                    "the assembler may fuse a product into this sum, unless compiled with --fmad=false"
                )
        atomics = [index for index, op in enumerate(self.opcodes) if op.name in ("atom", "red")]
        self.peeks = _peeks(code, atomics)
        self.used = {x for each in code for x in _registers(each.operands[1:])} if atomics else set()
        """The registers that something reads, if the kernel has atomics."""
        self.volatile_data = _volatile_data(code, self.opcodes)
        self.has_partial_barriers = any(map(_is_partial_barrier, code))

    def prepare(self, index: int) -> Computation:
        opcode, (to, *given), _, _ = self.code[index]
        op, results = self.opcodes[index], as_list(to)
        operands = [each for group in given for each in as_list(group)]
        function, types, caveat = arithmetic.decode(opcode, len(results), len(operands))
        results = results + [_CARRY] * ("cc" in op.flags)
        operands = operands + [_CARRY] * (op.name in CARRYING)
        if not all(each is None or type(each) is Register for each in results):
            raise Unsupported
        dtypes = [types[min(position, len(types) - 1)] for position in range(len(operands))]
        sources = [(key_of(each, dtype), dtype) for each, dtype in zip(operands, dtypes, strict=True)]
        if caveat:
            self.caveats[index] = caveat
        computation = self.computations[index] = Computation(function, sources, operands, results)
        return computation


def _peeks(code: list[Instruction], atomics: list[int]) -> set[int]:
    """Return the loads that are meant to meet atomics: those that poll, and those that an atomic follows."""
    jumps = [(x.index, i) for i, each in enumerate(code) for x in each.operands if isinstance(x, Label)]
    last = {
        space: max((i for i in atomics if other not in code[i].opcode), default=-1)
        for space, other in (("shared", "global"), ("global", "shared"))
    }

    def is_peek(index: int, opcode: str) -> bool:
        if ".volatile" in opcode and any(start <= index <= end for start, end in jumps):
            return True
        spaces = [space for space in last if space in opcode] or last
        return ".acquire" in opcode or ".relaxed" in opcode or any(index < last[space] for space in spaces)

    return {i for i, each in enumerate(code) if each.opcode.startswith("ld.") and is_peek(i, each.opcode)}


def _volatile_data(code: list[Instruction], opcodes: list[Opcode]) -> set[int]:
    """Return the volatile accesses that carry floats, such as partial sums, and so are not flags.

    A load whose value decides a branch, before any sum or maximum takes it in, may still be polling.
    """
    volatile = [index for index, op in enumerate(opcodes) if "volatile" in op.flags]
    if not volatile:
        return set()
    floats, sources = set[Register](), defaultdict[Register, list[Register]](list)
    for each, op in zip(code, opcodes, strict=True):
        computes = op.name not in ("ld", "st", "mov") and any("f" in type for type in op.types)
        if computes:
            floats.update(_registers(each.operands))
        if not (computes and op.name in ("add", "fma", "max", "min")):
            for result in _registers(each.operands[:1]):
                sources[result] += _registers(each.operands[1:])
    deciding, waiting = set[Register](), list(_registers([each.guard for each in code]))
    while waiting:
        if (register := waiting.pop()) not in deciding:
            deciding.add(register)
            waiting += sources[register]

    def is_data(index: int) -> bool:
        is_store = opcodes[index].name == "st"
        values = set(_registers([code[index].operands[is_store]]))
        return bool(values & floats) and (is_store or not values & deciding)

    return set(filter(is_data, volatile))


def _is_partial_barrier(instruction: Instruction) -> bool:
    op = opcode_of(instruction.opcode)
    counted = op.name in ("bar", "barrier") and len(instruction.operands) > (3 if "red" in op.flags else 1)
    return counted or op.name == "mbarrier"


_PLANS: weakref.WeakKeyDictionary[Kernel, Plan] = weakref.WeakKeyDictionary()


def plan_of(kernel: Kernel) -> Plan:
    if kernel not in _PLANS:
        _PLANS[kernel] = Plan(kernel.instructions)
    return _PLANS[kernel]
