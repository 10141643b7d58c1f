"""Finds a setting under which a failing kernel passes. It is named only after every case has passed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hwbed import emu
from hwbed.methods.kernels.cases import emulated
from hwbed.methods.kernels.causes import words
from hwbed.methods.kernels.judging import Trial, impossible_blocks, made_by, unequal_blocks
from hwbed.methods.kernels.runs import Runs
from hwbed.methods.kernels.task import Task


class Remedy(NamedTuple):
    advice: str
    is_within_rounding: bool
    """Whether the kernel is right within rounding in the format that it names."""
    cause: str = ""


def _relatives(task: Task) -> Iterator[emu.Format]:
    """Yield the formats that have the same bytes, and arrive at them in another way."""
    own = task.format
    for other in emu.FORMATS.values() if task.operation in ("quantize", "dequantize") else ():
        if other != own and (other.candidates, other.block_size) == (own.candidates, own.block_size):
            yield other


def _inverts(task: Task, other: emu.Format) -> bool:
    return other.order.stores_divisor != task.format.order.stores_divisor


@np.errstate(all="ignore")
def _might_explain(task: Task, other: Task, trial: Trial, runs: Runs) -> bool:
    """A quick test on outputs that are at hand, so that few formats need a run of their own."""
    case, format = trial.case, other.format
    takes_scale = task.operation == "dequantize" or "given-scale" not in task.skip
    if takes_scale and _inverts(task, format) and case.numbers["tensor_scale"] != 1:
        return True  # The kernel would have been given another number.
    if task.operation == "dequantize":
        decoded = emulated(other, (replace(case.operands[0], format=format),), runs.core)
        return bool(decoded.tobytes() == trial.got["out"].tobytes())
    x, given = case.operands[0], case.numbers["tensor_scale"] if takes_scale else task.tensor_scale
    guess = emu.quantize(x, format, backend="numpy", tensor_scale=given)
    made = replace(made_by(task, case, trial.got), tensor_scale=guess.tensor_scale, format=format)
    wrong = unequal_blocks(made, guess) if other.match == "exact" else impossible_blocks(other, x, made)[0]
    return not wrong.any()


def _another_format(runs: Runs, match: str, trials: Sequence[Trial]) -> str:
    task = runs.subject.task
    # Each format has its own floor under the tensor scale, so it would be given another one in `subnormals`.
    telling = sorted((t for t in trials if t.case.family != "subnormals"), key=lambda t: not t.mismatches)
    for format in _relatives(task) if any(each.wrong.any() for each in trials) else ():
        other = replace(task, format=format, match=match)
        again = Runs(replace(runs.subject, task=other), runs.target, runs.seed)
        if all(_might_explain(task, other, each, runs) for each in telling) and again.passes(other):
            return format.name
    return ""


def _named_cause(task: Task, name: str, match: str) -> str:
    if "given-scale" not in task.skip and _inverts(task, emu.FORMATS[name]):
        return words.INVERTED
    is_rule = task.format.power_of_two_scales or match == "rounding"
    return (
        f"{'its rule for the block scales' if is_rule else 'the order of its operations'} is that of {name}"
    )


def find_remedy(runs: Runs) -> Remedy | None:
    task = runs.subject.task
    rounding = replace(task, match="rounding")
    if task.is_product and not task.is_bounded and runs.passes(replace(task, accumulate="any")):
        return Remedy(
            "Every result is within the error bound. If that is meant, set `accumulate: any`.", True
        )
    is_close = task.match == "exact" and runs.passes(rounding)
    advice = []
    if is_close:
        reading, trials = runs.judged(rounding)
        how = f", {reading.arithmetic}" if reading.arithmetic else ""
        if any(each.excused for each in trials):
            how += ", but for a flush or an overflow at the ends of float32's range"
        advice.append(f"Every result is right within rounding{how}. If that is meant, add `match: rounding`.")
    if runs.fault:
        return None
    if task.match == "exact" and (name := _another_format(runs, "exact", runs.judged(task)[1])):
        advice.append(f"With `format: {name}`, it matches to the bit in every case.")
        return Remedy(" ".join(advice), is_close, _named_cause(task, name, "exact"))
    if is_close:
        return Remedy(advice[0], True)
    if task.operation == "quantize" and (name := _another_format(runs, "rounding", runs.judged(rounding)[1])):
        keys = f"`format: {name}`" + (" and `match: rounding`" if task.match == "exact" else "")
        return Remedy(f"With {keys}, it passes every case.", False, _named_cause(task, name, "rounding"))
    return None
