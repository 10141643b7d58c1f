"""Which source lines have instructions, and which of them ran, over any number of launches."""

from collections.abc import Iterable
from typing import NamedTuple

from hwbed.emu.ptx.syntax import Instruction, Kernel


class Line(NamedTuple):
    file: str
    number: int


def _lines(instructions: Iterable[Instruction]) -> set[Line]:
    """An inlined instruction counts for its own line and for those of the calls that lead to it."""
    places = {each.place for each in instructions if each.place}
    steps = [step.rpartition(", line ") for place in places for step in place.split(", called from ")]
    return {Line(file, int(number)) for file, _, number in steps}


class Coverage:
    def __init__(self) -> None:
        self._ran: dict[Kernel, set[int]] = {}

    def of(self, kernel: Kernel) -> set[int]:
        """Return the indices of the instructions that have run, for a launch to add to."""
        return self._ran.setdefault(kernel, set())

    @property
    def compiled(self) -> set[Line]:
        """The lines with instructions, in the kernels that were launched. CUDA's own headers are left out."""
        return _lines(each for kernel in self._ran for each in kernel.instructions if _counts(each))

    @property
    def reached(self) -> set[Line]:
        """The lines of which some thread ran an instruction, with its predicate true."""
        ran = (kernel.instructions[index] for kernel, indices in self._ran.items() for index in indices)
        return _lines(ran) & self.compiled

    @property
    def unreached(self) -> list[Line]:
        return sorted(self.compiled - self.reached)


def _counts(instruction: Instruction) -> bool:
    """A jump alone does not make a line: the compiler gives some to closing braces."""
    return instruction.opcode.split(".")[0] not in ("bra", "exit")
