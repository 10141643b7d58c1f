"""Runs one kernel over its cases."""

from collections.abc import Callable
from dataclasses import dataclass

from hwbed.core.errors import InputError
from hwbed.emu.cuda.device import SECTOR_BYTES, KernelFault
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.ptx.interpreter import Interpreter
from hwbed.emu.ptx.traffic import Traffic
from hwbed.emu.reference.tensor_core import core_of
from hwbed.methods.kernels.cases import cases
from hwbed.methods.kernels.mismatches import compare
from hwbed.methods.kernels.targets import Target
from hwbed.methods.kernels.task import Arrays, Case, Subject


@dataclass
class Verdict:
    kernel: str
    backend: str
    architecture: str | None
    about: str
    check: str
    cases: int = 0
    compared: int = 0
    """A quantizer's blocks, or another kernel's values."""
    mismatches: int = 0
    result: str = "ok"
    finding: str = ""
    caveats: str = ""
    # The interpreter's counts in the last case. Bytes and sectors are the large operand's.
    sizes: str | None = None
    operand: str | None = None
    bytes: int | None = None
    sectors: int | None = None
    moved_over_least: float | None = None
    bank_conflicts: int | None = None


def _on_gpu(subject: Subject, case: Case, architecture: str) -> Arrays:
    gpu = Gpu(poisoned=True)
    gpu.architecture = architecture
    try:
        return subject.run(case, gpu)
    except RuntimeError as error:  # CuPy's
        remedy = "Later kernels may fail for the same reason. --backend ptx names the source line."
        raise KernelFault("error on the GPU", f"{error}. {remedy}") from error


def check(subject: Subject, target: Target, seed: int = 0) -> Verdict:
    """A fault stops the checking. A mismatch does not."""
    task, core = subject.task, core_of(target.architecture)
    kind = "error bound" if task.is_bounded else "bit-exact"
    verdict = Verdict(subject.name, target.backend, target.architecture or None, target.about, kind)
    interpreter = Interpreter(target.architecture, allows_unwritten_shared=subject.allows_unwritten_shared)
    wrong, fault = dict[str, Callable[[], str]](), ""
    for case in cases(task, core, seed):
        verdict.cases += 1
        interpreter.traffic = Traffic()
        try:
            if target.backend == "cuda":
                got = _on_gpu(subject, case, target.architecture)
            else:
                got = subject.run(case, interpreter)
        except KernelFault as error:
            fault = f"Case {case.name}: {error}"
            break
        compared, mismatches, explain = compare(task, case, got, core)
        verdict.compared += compared
        verdict.mismatches += mismatches
        if mismatches:
            wrong.setdefault(case.family, explain)
    if not verdict.cases:
        raise InputError(f"`skip` leaves {subject.name} no case to run.")
    lines = []
    if wrong:
        lines = [f"It has mismatches in: {', '.join(wrong)}. The first:", next(iter(wrong.values()))()]
    verdict.finding = "\n".join(filter(None, [*lines, fault]))
    verdict.result = "FAULT" if fault else "WRONG" if wrong else "ok"
    verdict.caveats = "; ".join(f"{caveat} ({place})" for caveat, place in interpreter.caveats.items())
    if fault or target.backend != "ptx":
        return verdict
    counts, large = interpreter.traffic, task.signature.large
    least = sum((case.arrays | case.expected)[name].nbytes for name in large)
    verdict.sizes = " × ".join(map(str, case.sizes.values()))
    verdict.operand = " and ".join(large)
    verdict.bytes = sum(counts.bytes[name] for name in large)
    verdict.sectors = sum(counts.sectors[name] for name in large)
    verdict.moved_over_least = verdict.sectors * SECTOR_BYTES / least
    verdict.bank_conflicts = counts.bank_conflicts
    return verdict
