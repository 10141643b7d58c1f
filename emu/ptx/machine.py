"""Runs a kernel: some thousands of threads at a time, one instruction after another."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.cuda.device import Call, KernelFault
from hwbed.emu.ptx import arithmetic, matrices, races, syntax, warps
from hwbed.emu.ptx.literals import number
from hwbed.emu.ptx.memory import GENERIC, Memory, Region
from hwbed.emu.ptx.opcodes import Lanes, Opcode, Unsupported, storage
from hwbed.emu.ptx.schedule import Schedule
from hwbed.emu.ptx.syntax import ON_A_GPU, Instruction, Kernel, Operand, Variable
from hwbed.emu.ptx.threads import Threads
from hwbed.emu.ptx.traffic import Traffic
from hwbed.emu.ptx.transfers import Transfers, narrowest_shared_store
from hwbed.emu.ptx.warps import PREDICATE, WORD
from hwbed.emu.reference.tensor_core import core_of

MOST_LOOPS = 100_000
MOST_STEPS = 1_000_000
"""Of a launch. A step is one instruction, for all the threads of a batch that have reached it."""
MOST_THREAD_STEPS = 2_000_000_000
"""Steps of a launch, counted for each thread. A step of many threads takes longer."""
MOST_THREADS = 2**26
MOST_VARIABLE_BYTES = 2**30
"""Of a variable's copies in one batch."""
_THREADS_AT_ONCE = 8192
_NO_EFFECT = ("membar", "fence", "nanosleep", "prefetch", "prefetchu", "createpolicy", "griddepcontrol")
_POLLING = frozenset(("volatile", "acquire", "relaxed", "cv", "cg"))
_MAY_VARY = ("mul", "add", "sub", "atom", "red")
_opcode = functools.cache(Opcode.of)


@dataclass
class Launch:
    call: Call
    kernel: Kernel
    traffic: Traffic
    caveats: dict[str, str]
    """Why a GPU's bits may differ from these, each with the first place where that arose."""
    allows_unwritten_shared: bool
    variables: dict[Variable, Region] = field(default_factory=dict)
    """Those that all blocks share."""
    slots: dict[Any, int] = field(default_factory=dict)
    """By variable or buffer, so that an address means the same to every block."""
    steps: int = 0
    thread_steps: int = 0

    def run(self) -> None:
        blocks, per_block = math.prod(self.call.grid), max(math.prod(self.call.block), 32)
        if blocks * per_block > MOST_THREADS:
            raise InputError(
                f"the launch has {blocks * per_block:,} threads, and the interpreter's limit is "
                f"{MOST_THREADS:,}. If the grid is meant to be that large, run it on a GPU."
            )
        step = _THREADS_AT_ONCE // per_block
        with np.errstate(all="ignore"):
            for start in range(0, blocks, step):
                _Machine(self, range(start, min(start + step, blocks))).run()


class _Machine:
    def __init__(self, launch: Launch, blocks: range) -> None:
        self._launch, self._code = launch, launch.kernel.instructions
        call = launch.call
        self._threads = threads = Threads(call.grid, call.block, blocks, call.shared_bytes)
        threads.address_of = self._address_of
        self._memory = Memory(threads, self._code, launch.traffic)
        self._schedule, self._clock = Schedule(threads, self._code), races.Clock(threads.count)
        self._addresses: dict[Any, int] = {}
        self._loops, self._polled = 0, False
        self._fusable_products: set[Operand] = set()
        for parameter, argument in zip(launch.kernel.parameters, call.arguments, strict=True):
            value = np.uint64(self._address_of(argument)) if isinstance(argument, Region) else argument
            if value.itemsize != parameter.bytes:
                raise InputError(f"{parameter.symbol} takes {parameter.bytes} bytes; got {value.itemsize}.")
            launch.variables[parameter] = Region(parameter.symbol, "param", value.itemsize)
            launch.variables[parameter].fill(np.array(value))
        for variable in launch.variables:
            self._address_of(variable)
        transfers = Transfers(threads, self._memory)
        self._accesses: dict[str, Callable[..., None]] = {
            **dict.fromkeys(("ld", "ldu"), transfers.load),
            **dict.fromkeys(("atom", "red"), transfers.atomic),
            "st": transfers.store,
            "cp": transfers.copy,
            "ldmatrix": functools.partial(matrices.load, threads, self._memory, transfers),
        }
        self._actions: dict[str, Callable[..., str | None]] = self._accesses | {
            **dict.fromkeys(("bar", "barrier"), self._barrier),
            **dict.fromkeys(_NO_EFFECT, lambda *_: None),
            "mov": transfers.move,
            "cvta": transfers.convert_address,
            "shfl": functools.partial(warps.shuffle, threads),
            "vote": functools.partial(warps.vote, threads),
            "redux": functools.partial(warps.reduce, threads),
            "activemask": functools.partial(warps.active_mask, threads),
            "mma": functools.partial(matrices.multiply, threads, core_of(call.program.architecture)),
            "call": self._call,
            "trap": self._call,
        }

    def run(self) -> None:
        instruction = self._code[0]
        try:
            while taken := self._schedule.take():
                index, lanes = taken
                instruction = self._code[index]
                self._count_step(instruction, len(lanes))
                self._clock.now += 1
                self._clock.instruction = index
                self._step(instruction, index, lanes)
        except KernelFault as fault:
            fault.place = fault.place or instruction.place
            fault.detail = f"{self._threads.name(fault.thread)} {fault.detail}."
            raise
        except Unsupported as lack:
            name = lack.args[0] if lack.args else instruction.opcode
            raise InputError(
                f"the PTX interpreter lacks `{name}`. {ON_A_GPU}", where=instruction.place
            ) from None

    def _count_step(self, instruction: Instruction, threads: int) -> None:
        launch = self._launch
        launch.steps += 1
        launch.thread_steps += threads
        if launch.steps > MOST_STEPS or launch.thread_steps > MOST_THREAD_STEPS:
            most = f"{MOST_STEPS:,}" if launch.steps > MOST_STEPS else f"{MOST_THREAD_STEPS:,} threads'"
            raise InputError(
                f"the kernel is still here after {most} steps, the interpreter's limit for a launch. "
                "If it does end, give it smaller tensors, or run it on a GPU.",
                where=instruction.place,
            )

    def _step(self, instruction: Instruction, index: int, lanes: Lanes) -> None:
        op, operands, schedule = _opcode(instruction.opcode), instruction.operands, self._schedule
        if instruction.guard is not None:
            chosen = self._threads.read(instruction.guard, PREDICATE, lanes)
            if not chosen.all():
                schedule.send(lanes[~chosen], index + 1)
                lanes = lanes[chosen]
        if op.name in ("bar", "barrier") and "warp" not in op.flags:
            lanes = schedule.meet_in_blocks(lanes, index)
            numbers = self._threads.read(operands["red" in op.flags], WORD, lanes)
            if len(numbers) > 1 and (np.diff(numbers)[np.diff(lanes // self._threads.per_block) == 0]).any():
                raise KernelFault(
                    "divergent barrier", "and others wait on barriers of different numbers", lanes[0]
                )
        elif "sync" in op.flags and op.name in self._actions:
            members = None if "aligned" in op.flags else self._threads.read(operands[-1], WORD, lanes)
            lanes = schedule.meet_in_warps(lanes, members, index)
        if not len(lanes):
            return
        if op.name == "exit":
            schedule.exit(lanes)
        elif op.name == "bra":
            self._jump(lanes, index, operands[0])
        elif op.name == "brx":
            choices = self._threads.read_each(operands[0], WORD, lanes)
            for choice in np.unique(choices):
                self._jump(lanes[choices == choice], index, operands[1].targets[choice])
        else:
            action = self._actions.get(op.name)
            caveat = action(op, operands, lanes) if action else self._compute(instruction, lanes)
            if op.name in self._accesses and "param" not in op.flags:
                schedule.last_access[lanes] = index
                self._polled |= op.name == "atom" or not _POLLING.isdisjoint(op.flags)
            if not caveat and op.name in _MAY_VARY:
                caveat = self._unspecified_result(op, operands)
            if caveat:
                self._launch.caveats.setdefault(caveat, instruction.place)
            schedule.send(lanes, index + 1)

    def _jump(self, lanes: Lanes, index: int, label: syntax.Label) -> None:
        self._loops += label.index <= index
        if self._loops > MOST_LOOPS:
            raise KernelFault("endless loop", f"is still here after {MOST_LOOPS:,} jumps back", lanes[0])
        # A loop that polls memory may be waiting for threads that have not had their turn.
        self._schedule.send(lanes, label.index, last=label.index <= index and self._polled)
        self._polled &= label.index > index

    def _compute(self, instruction: Instruction, lanes: Lanes) -> str:
        function, types, approximate = arithmetic.decode(instruction.opcode)
        (to, *given), read, last = instruction.operands, self._threads.read, len(types) - 1
        values = [read(x, types[min(i, last)], lanes) for i, x in enumerate(given)]
        self._threads.write(to, function(*values), lanes)
        if approximate:
            return f"`{instruction.opcode}` is approximate on a GPU, and correctly rounded here"
        return ""

    def _unspecified_result(self, op: Opcode, operands: list[Operand]) -> str:
        """Say how PTX leaves the result of floating-point arithmetic open, if it does."""
        if "f" not in op.types[0] or {"rn", "rz", "rm", "rp", "exch", "min", "max"} & set(op.flags):
            return ""
        if op.name in ("atom", "red"):
            return "a GPU adds atomically in no fixed order"
        if op.name == "mul":
            self._fusable_products.add(operands[0])
        elif self._fusable_products.intersection(operands[1:]):
            return "the assembler may fuse a product into this sum, unless compiled with --fmad=false"
        return ""

    def _barrier(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        op.allow("sync", "aligned", "cta", "warp", "red", "popc", "and", "or")
        threads, clock = self._threads, self._clock
        if "warp" in op.flags:
            members = warps.as_flags(threads.read_each(operands[0], WORD, lanes))
            clock.met_lane[lanes] = np.where(members, clock.now, clock.met_lane[lanes])
            return
        if len(operands) != (3 if "red" in op.flags else 1):
            raise Unsupported(f"{op.name} with a count of threads")
        clock.met_block[lanes] = clock.now
        if "red" in op.flags:
            blocks = lanes // threads.per_block
            true_votes = np.bincount(blocks, threads.read_each(operands[2], PREDICATE, lanes)).astype(WORD)
            results = {"popc": true_votes, "or": true_votes > 0, "and": true_votes == np.bincount(blocks)}
            threads.write(operands[0], results[op.choice(results)][blocks], lanes)

    def _call(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        """The kernel's own functions are inlined, unless they recurse. What `printf` prints is dropped."""
        name = next((each for each in operands if isinstance(each, str)), "a pointer")
        if op.name == "trap" or name == "__assertfail":
            raise KernelFault("failed assertion", "stops the kernel", lanes[0])
        if name != "vprintf":
            raise Unsupported(f"call {name}")
        self._accesses["st"](_opcode("st.param.b32"), [syntax.Address(operands[0][0], 0), 0], lanes)

    def _address_of(self, named: Variable | Region) -> int:
        key = "dynamic" if isinstance(named, Variable) and named.bytes is None else named  # All such are one.
        if key not in self._addresses:
            region, slots = named if isinstance(named, Region) else self._region(named), self._launch.slots
            self._addresses[key] = self._memory.place(region, slots.setdefault(key, len(slots) + 1))
        return self._addresses[key]

    def _region(self, variable: Variable) -> Region:
        launch, threads = self._launch, self._threads
        size = threads.shared_bytes if variable.bytes is None else variable.bytes
        copies = {"local": threads.count, "shared": len(threads.blocks)}.get(variable.space, 1)
        if size * copies > MOST_VARIABLE_BYTES:
            raise InputError(
                f"`{variable.name}` needs {size * copies:,} bytes, and the interpreter's limit for a "
                f"variable is {MOST_VARIABLE_BYTES:,}. {ON_A_GPU}"
            )
        if variable.space == "local":
            return Region(variable.name, "local", size, copies)
        if variable.space == "shared":
            region = Region(variable.name, "shared", size, copies)
            region.shadow = races.Shadow(region.data, narrowest_shared_store(self._code), self._clock)
            region.written[:] = launch.allows_unwritten_shared
            return region
        if variable not in launch.variables:
            launch.variables[variable] = Region(variable.name, variable.space, size)
            values = [self._initial_value(text) for text in variable.initial]
            launch.variables[variable].fill(
                self._threads.read_columns(values or 0, storage(variable.type), np.arange(1))
            )
        return launch.variables[variable]

    def _initial_value(self, text: str) -> Operand:
        if not (pointer := re.fullmatch(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(\+\d+)?", text)):
            return number(text)
        if (variable := self._launch.call.program.module.variables.get(pointer[1])) is None:
            raise Unsupported(f"a pointer to {pointer[1]}")
        return self._address_of(variable) + int(pointer[2] or 0) + GENERIC * (variable.space != "global")
