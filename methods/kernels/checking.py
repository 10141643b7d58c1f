"""Checks one kernel, and puts what was found into words."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from hwbed.emu.cuda.device import SECTOR_BYTES
from hwbed.emu.ptx.coverage import Line
from hwbed.methods.kernels.causes import likely_cause
from hwbed.methods.kernels.judging import Trial
from hwbed.methods.kernels.mismatches import first_mismatch
from hwbed.methods.kernels.remedies import Remedy, find_remedy
from hwbed.methods.kernels.runs import Runs
from hwbed.methods.kernels.targets import Target
from hwbed.methods.kernels.task import Subject, Task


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
    """ok; INEXACT, if it fails but is right within rounding; WRONG; or FAULT."""
    finding: str = ""
    caveats: str = ""
    gaps: str = ""
    """What a pass does not cover, a sentence on each line."""
    coverage: str = ""
    """Of a pass: the largest sizes, the arithmetic that the results fit, and the lines that no case ran."""
    # The interpreter's counts in the aligned case. Bytes and sectors are the large operand's.
    sizes: str | None = None
    operand: str | None = None
    bytes: int | None = None
    sectors: int | None = None
    moved_over_least: float | None = None
    bank_conflicts: int | None = None


def check(subject: Subject, target: Target, seed: int = 0) -> Verdict:
    """A fault stops the checking. After a mismatch, the small cases still run."""
    task, runs = subject.task, Runs(subject, target, seed)
    for index in runs:
        if runs.ends_small_cases(index) and not runs.fitting(task):
            break
    kind = "rounding" if task.match == "rounding" else "error bound" if task.is_bounded else "bit-exact"
    verdict = Verdict(subject.name, target.backend, target.architecture or None, target.about, kind)
    findings: list[str] = []
    if not runs.fitting(task):
        remedy = find_remedy(runs) if task.is_described and not runs.fault else None
        verdict.result = "INEXACT" if remedy and remedy.is_within_rounding else "WRONG"
        findings += _of_mismatches(runs, remedy)
    if runs.fault:
        verdict.result = "FAULT"
        findings += _of_the_fault(runs)
    reading, trials = runs.judged(task)
    verdict.finding = "\n".join(findings)
    verdict.cases = len(trials) + bool(runs.fault)
    verdict.compared = sum(each.wrong.size for each in trials)
    verdict.mismatches = sum(each.mismatches for each in trials)
    verdict.caveats = "; ".join(f"{caveat} ({place})" for caveat, place in runs.interpreter.caveats.items())
    if verdict.result == "ok":
        verdict.gaps, verdict.coverage = "\n".join(_gaps(runs, trials)), _coverage(runs, reading)
    if not runs.fault and target.backend == "ptx":
        _count_traffic(verdict, runs)
    return verdict


def _of_mismatches(runs: Runs, remedy: Remedy | None) -> Iterator[str]:
    """Differences that rounding explains would mislead, so they are shown only if there are no others."""
    task = runs.subject.task
    shown, trials = runs.judged(replace(task, match="rounding"))
    if not any(each.mismatches for each in trials):
        arithmetic, (shown, trials) = shown, runs.judged(task)
        cause = likely_cause(replace(arithmetic, match="exact"), trials)
    else:
        cause = likely_cause(shown, trials)
    families = dict.fromkeys(each.case.family for each in runs.judged(task)[1] if each.mismatches)
    beyond = " beyond rounding" if shown.match != task.match else ""
    yield f"It has mismatches in: {', '.join(families)}. The first{beyond}:"
    yield first_mismatch(shown, _first(trials))
    yield f"Likely cause: {remedy.cause if remedy and remedy.cause else cause}."
    if remedy:
        yield remedy.advice


def _first(trials: Sequence[Trial]) -> Trial:
    """Wrong results come before wrong padding."""
    return next(itertools.chain((t for t in trials if t.wrong.any()), (t for t in trials if t.stale)))


def _of_the_fault(runs: Runs) -> Iterator[str]:
    assert runs.fault
    case, fault = runs.fault
    yield f"Case {case.name}: {fault}"
    if runs.subject.task.is_described and runs.aligned and runs.aligned[0] is not case:
        for name, size in case.sizes.items():
            if size > (reached := max(each.sizes[name] for each, _ in runs.done)):
                yield f"It ran up to {name} = {reached:,}. If it is meant for no more, say so under `most`."


def _gaps(runs: Runs, trials: Sequence[Trial]) -> Iterator[str]:
    for name, why in runs.shrunk.items():
        yield f"its large cases have a smaller {name}, since {why.rstrip('.')}. State its limit under `most`."
    if excused := sum(each.excused for each in trials):
        what = "blocks" if runs.subject.task.operation == "quantize" else "values"
        families = " and ".join(dict.fromkeys(each.case.family for each in trials if each.excused))
        yield (
            f"{excused:,} {what} in {families} are beyond rounding, and were let pass. They lie at an end "
            "of float32's range, where an order of operations can flush or overflow."
        )


def _coverage(runs: Runs, reading: Task) -> str:
    sizes = [case.sizes for case, _ in runs.done]
    text = "up to " + ", ".join(f"{name} = {max(each[name] for each in sizes):,}" for name in sizes[0])
    if reading.arithmetic:
        text += f", {reading.arithmetic}"
    record = runs.interpreter.coverage
    if unreached := record.unreached:
        return f"{text}. No case reached these lines of {_ranges(unreached)}."
    return f"{text}. Every compiled line was reached." if record.compiled else f"{text}."


def _ranges(lines: Sequence[Line]) -> str:
    """Write sorted lines as `a.cu: 3-5, 9; b.cuh: 2`."""
    files = []
    for file, own in itertools.groupby(lines, lambda line: line.file):
        runs = itertools.groupby(enumerate(own), lambda pair: pair[1].number - pair[0])
        spans = [[line.number for _, line in run] for _, run in runs]
        texts = (f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)
        files.append(f"{file}: {', '.join(texts)}")
    return "; ".join(files)


def _count_traffic(verdict: Verdict, runs: Runs) -> None:
    assert runs.aligned
    (case, counts), large = runs.aligned, runs.subject.task.signature.large
    if not any(counts.sectors[name] for name in large):  # It was repacked under another name.
        return
    least = sum((case.arrays | case.expected)[name].nbytes for name in large)
    verdict.sizes = " × ".join(map(str, case.sizes.values()))
    verdict.operand = " and ".join(large)
    verdict.bytes = sum(counts.bytes[name] for name in large)
    verdict.sectors = sum(counts.sectors[name] for name in large)
    verdict.moved_over_least = verdict.sectors * SECTOR_BYTES / least
    verdict.bank_conflicts = counts.bank_conflicts
