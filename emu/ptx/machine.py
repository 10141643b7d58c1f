"""Runs a kernel: some thousands of threads at a time, one instruction after another."""

import functools
import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.cuda.device import Call, KernelFault, Struct
from hwbed.emu.ptx import products, races, syntax, warps
from hwbed.emu.ptx.barriers import Barriers
from hwbed.emu.ptx.copies import Copies
from hwbed.emu.ptx.fragments import Fragments
from hwbed.emu.ptx.literals import number
from hwbed.emu.ptx.mbarriers import Mbarriers
from hwbed.emu.ptx.memory import GENERIC, Memory, Region
from hwbed.emu.ptx.opcodes import PREDICATE, WORD, Lanes, Opcode, Unsupported, opcode_of, storage
from hwbed.emu.ptx.plan import Computation, plan_of
from hwbed.emu.ptx.schedule import Schedule
from hwbed.emu.ptx.syntax import ON_A_GPU, Kernel, Operand, Variable
from hwbed.emu.ptx.threads import RESERVED, Threads, constant
from hwbed.emu.ptx.traffic import Traffic
from hwbed.emu.ptx.transfers import Transfers

MOST_LOOPS = 200_000
MOST_STEPS = 5_000_000
"""Of a launch. A step is one instruction, for all the threads of a batch that have reached it."""
MOST_THREAD_STEPS = 10_000_000_000
"""Steps of a launch, counted for each thread of the batch. A step of many threads takes longer."""
MOST_THREADS = 2**26
MOST_VARIABLE_BYTES = 2**30
"""Of a variable's copies in one batch."""
_THREADS_AT_ONCE = 8192
_NO_EFFECT = (
    "nanosleep",
    "prefetch",
    "prefetchu",
    "applypriority",
    "createpolicy",
    "griddepcontrol",
    "setmaxnreg",
    "pmevent",
)
_CONTROL = frozenset(("bra", "brx", "exit", "bar", "barrier"))
_POLLING = frozenset(("volatile", "acquire", "relaxed", "cv", "cg", "test_wait", "try_wait"))
_ACCESSES = frozenset(("ld", "ldu", "st", "atom", "red", "cp", "ldmatrix", "stmatrix", "mbarrier"))
_TRITON_SCRATCH = "global_smem"
"""Triton's shared memory. Its compiler drops the stores of masked values, and keeps their loads."""
_UNFORESEEN = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)
"""What operands of a kind or number that no code here expects can raise."""


@dataclass
class Launch:
    call: Call
    kernel: Kernel
    traffic: Traffic
    caveats: dict[str, str]
    """Why a GPU's bits may differ from these, each with the first place where that arose."""
    allows_unwritten_shared: bool
    ran: set[int]
    """The indices of the instructions that some thread ran."""
    variables: dict[Variable, Region] = field(default_factory=dict)
    """Those that all blocks share."""
    slots: dict[Any, int] = field(default_factory=dict)
    """By variable or buffer, so that an address means the same to every block."""
    steps: int = 0
    thread_steps: int = 0

    def run(self) -> None:
        blocks, per_block = math.prod(self.call.grid), -(-math.prod(self.call.block) // 32) * 32
        if blocks * per_block > MOST_THREADS:
            raise InputError(
                f"the launch has {blocks * per_block:,} threads, and the interpreter's limit is "
                f"{MOST_THREADS:,}. If the grid is meant to be that large, run it on a GPU."
            )
        step, clock, code = _THREADS_AT_ONCE // per_block, races.Clock(blocks), self.kernel.instructions
        memory = Memory(code, clock, self.traffic)
        with np.errstate(all="ignore"):
            for start in range(0, blocks, step):
                _Machine(self, range(start, min(start + step, blocks)), clock, memory).run()
        for index, caveat in sorted(plan_of(self.kernel).caveats.items()):
            if index in self.ran:
                self.caveats.setdefault(caveat, code[index].place)


class _Machine:
    def __init__(self, launch: Launch, blocks: range, clock: races.Clock, memory: Memory) -> None:
        self._launch, self._clock, self._memory = launch, clock, memory
        call, self._plan = launch.call, plan_of(launch.kernel)
        self._threads = threads = Threads(call.grid, call.block, blocks, call.shared_bytes)
        threads.address_of = self._address_of
        clock.start(blocks, threads.per_block, threads.per_block if self._plan.has_partial_barriers else 32)
        memory.start(threads)
        self._schedule = Schedule(threads, self._plan.code)
        self._barriers = Barriers(threads, self._schedule, clock)
        self._addresses: dict[Any, int] = {}
        self._index, self._loops, self._polled = 0, 0, False
        for parameter, argument in zip(launch.kernel.parameters, call.arguments, strict=True):
            content = self._packed(argument)
            if len(content) != parameter.bytes:
                raise InputError(f"{parameter.symbol} takes {parameter.bytes} bytes; got {len(content)}.")
            launch.variables[parameter] = Region(parameter.symbol, "param", len(content))
            launch.variables[parameter].fill(np.frombuffer(content, np.uint8))
        for variable in launch.variables:
            self._address_of(variable)
        self._actions = self._all_actions()

    def _all_actions(self) -> dict[str, Callable[..., str | None]]:
        """Return what runs each instruction that neither computes nor steers. It may return a caveat."""
        threads, memory, clock = self._threads, self._memory, self._clock
        transfers, fragments = Transfers(threads, memory, clock, self._plan), Fragments(threads, memory)
        mbarriers = Mbarriers(threads, memory, clock)
        multiply = products.Products(threads, self._launch.call.program.architecture).multiply
        return {
            **dict.fromkeys(("ld", "ldu"), transfers.load),
            **dict.fromkeys(("atom", "red"), transfers.atomic),
            **dict.fromkeys(("fence", "membar"), transfers.fence),
            **dict.fromkeys(("call", "trap"), self._call),
            **dict.fromkeys(_NO_EFFECT, lambda *_: None),
            "st": transfers.store,
            "cvta": transfers.convert_address,
            "isspacep": transfers.is_in_space,
            "cp": Copies(threads, memory, clock, mbarriers).run,
            "mbarrier": mbarriers.run,
            "ldmatrix": fragments.load_tiles,
            "stmatrix": fragments.store_tiles,
            "movmatrix": fragments.transpose,
            "mma": multiply,
            "wmma": lambda op, *rest: (
                multiply(op, *rest) if "mma" in op.flags else fragments.move_matrix(op, *rest)
            ),
            "shfl": functools.partial(warps.shuffle, threads),
            "vote": functools.partial(warps.vote, threads),
            "redux": functools.partial(warps.reduce, threads),
            "match": functools.partial(warps.match, threads),
            "elect": functools.partial(warps.elect, threads),
            "activemask": functools.partial(warps.active_mask, threads),
        }

    def _packed(self, argument: Any) -> bytes:
        if isinstance(argument, Struct):
            return argument.packed(self._address_of)
        value = np.uint64(self._address_of(argument)) if isinstance(argument, Region) else argument
        return value if isinstance(value, bytes) else bytes(value.tobytes())

    def run(self) -> None:
        try:
            while taken := self._schedule.take():
                self._run_on(*taken)
                self._count_steps(self._index + 1 - taken[0])
        except KernelFault as fault:
            fault.place = fault.place or self._plan.code[self._index].place
            fault.detail = f"{self._threads.name(fault.thread)} {fault.detail}."
            raise
        except InputError:
            raise
        except (Unsupported, *_UNFORESEEN) as lack:
            instruction = self._plan.code[self._index]
            name = lack.args[0] if isinstance(lack, Unsupported) and lack.args else instruction.opcode
            raise InputError(
                f"the PTX interpreter lacks `{name}`. {ON_A_GPU}", where=instruction.place
            ) from lack

    def _count_steps(self, steps: int) -> None:
        launch = self._launch
        launch.steps += steps
        launch.thread_steps += steps * self._threads.count
        if launch.steps > MOST_STEPS or launch.thread_steps > MOST_THREAD_STEPS:
            most = f"{MOST_STEPS:,}" if launch.steps > MOST_STEPS else f"{MOST_THREAD_STEPS:,} threads'"
            raise InputError(
                f"the kernel is still here after {most} steps, the interpreter's limit for a launch. "
                "If it does end, give it smaller tensors, or run it on a GPU.",
                where=self._plan.code[self._index].place,
            )

    def _run_on(self, index: int, lanes: Lanes) -> None:
        """Run some threads until they jump, wait, or catch up with others."""
        schedule, threads, plan = self._schedule, self._threads, self._plan
        code, computations, ran = plan.code, plan.computations, self._launch.ran
        # Arithmetic is done for all lanes. Those that have exited may as well keep the results.
        keeping = threads.all if schedule.are_all(lanes) else lanes
        while True:
            self._index = index
            computation = computations[index]
            if computation is not None and code[index].guard is None:
                self._compute(computation, keeping)
                ran.add(index)
            elif not self._step(index, lanes):
                return
            index += 1
            if index in schedule.ready or index in schedule.waiting:
                schedule.send(lanes, index)
                return

    def _compute(self, computation: Computation, lanes: Lanes) -> None:
        function, sources, operands, results = computation
        threads = self._threads
        held = threads.values
        try:
            given = [held[key].view(dtype) for key, dtype in sources]
        except KeyError:
            given = [
                threads.read(x, dtype, threads.all) for x, (_, dtype) in zip(operands, sources, strict=True)
            ]
        found = function(*given)
        if type(found) is list:
            for register, values in zip(results, found, strict=True):
                threads.write(register, values, lanes)
        elif lanes is threads.all and (to := results[0]) is not None and found.itemsize == to.bytes:
            held[to.name] = found
        else:
            threads.write(results[0], found, lanes)

    def _step(self, index: int, lanes: Lanes) -> bool:
        """Run any instruction. Return whether all the threads go on to the next, or else schedule them."""
        (_, operands, guard, _), op, schedule = (
            self._plan.code[index],
            self._plan.opcodes[index],
            self._schedule,
        )
        chosen, skipping = lanes, lanes[:0]
        if guard is not None:
            flags = self._threads.read(guard, PREDICATE, lanes)
            if not (count := np.count_nonzero(flags)):
                return True
            if count < len(lanes):
                chosen, skipping = lanes[flags], lanes[~flags]
        self._launch.ran.add(index)
        if op.name in self._actions:
            passing = self._act(op, operands, chosen, index)
        elif op.name in _CONTROL:
            passing = self._steer(op, operands, chosen, index)
        else:
            self._compute(self._plan.computations[index] or self._plan.prepare(index), chosen)
            return True
        if len(passing) == len(chosen):
            return True
        schedule.send(skipping, index + 1)
        schedule.send(passing, index + 1)
        return False

    def _act(self, op: Opcode, operands: list[Operand], lanes: Lanes, index: int) -> Lanes:
        if "sync" in op.flags:
            members = None if "aligned" in op.flags else self._threads.read(operands[-1], WORD, lanes)
            if not len(lanes := self._schedule.meet_in_warps(lanes, members, index)):
                return lanes
        self._clock.tick(index)
        if caveat := self._actions[op.name](op, operands, lanes):
            self._launch.caveats.setdefault(caveat, self._plan.code[index].place)
        if op.name in _ACCESSES and "param" not in op.flags:
            self._schedule.last_access[lanes if len(lanes) < self._threads.count else ...] = index
            self._polled |= op.name == "atom" or not _POLLING.isdisjoint(op.flags)
        return lanes

    def _steer(self, op: Opcode, operands: list[Operand], lanes: Lanes, index: int) -> Lanes:
        """Return the threads that go on to the next instruction."""
        if op.name == "exit":
            self._schedule.exit(lanes)
        elif op.name == "bra":
            self._jump(lanes, index, operands[0])
        elif op.name == "brx":
            choices = self._threads.read(operands[0], WORD, lanes)
            for choice in np.unique(choices):
                self._jump(lanes[choices == choice], index, operands[1].targets[choice])
        else:
            self._clock.tick(index)
            return self._barriers.run(op, operands, lanes, index)
        return lanes[:0]

    def _jump(self, lanes: Lanes, index: int, label: syntax.Label) -> None:
        self._loops += label.index <= index
        if self._loops > MOST_LOOPS:
            raise KernelFault("endless loop", f"is still here after {MOST_LOOPS:,} jumps back", lanes[0])
        # A loop that polls memory may be waiting for threads that have not had their turn.
        self._schedule.send(lanes, label.index, last=label.index <= index and self._polled)
        self._polled &= label.index > index

    def _call(self, op: Opcode, operands: list[Operand], lanes: Lanes) -> None:
        """The kernel's own functions are inlined, unless they recurse. What `printf` prints is dropped."""
        name = next((each for each in operands if isinstance(each, str)), "a pointer")
        if op.name == "trap" or name == "__assertfail":
            raise KernelFault("failed assertion", "stops the kernel", lanes[0])
        if name != "vprintf":
            raise Unsupported(f"call {name}")
        self._actions["st"](opcode_of("st.param.b32"), [syntax.Address(operands[0][0], 0), 0], lanes)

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
            region.is_filled = launch.allows_unwritten_shared or variable.symbol == _TRITON_SCRATCH
            if variable is RESERVED:
                region.data[:], region.is_filled = 0, True
            return region
        if variable not in launch.variables:
            launch.variables[variable] = Region(variable.name, variable.space, size)
            values = [self._initial_value(text) for text in variable.initial]
            launch.variables[variable].fill(np.array([constant(x, storage(variable.type)) for x in values]))
        return launch.variables[variable]

    def _initial_value(self, text: str) -> Operand:
        if not (pointer := re.fullmatch(r"(?:generic\()?([A-Za-z_$][\w$]*)\)?(\+\d+)?", text)):
            return number(text)
        if (variable := self._launch.call.program.module.variables.get(pointer[1])) is None:
            raise Unsupported(f"a pointer to {pointer[1]}")
        return self._address_of(variable) + int(pointer[2] or 0) + GENERIC * (variable.space != "global")
