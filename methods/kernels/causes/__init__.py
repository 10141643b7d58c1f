"""Guesses why a kernel's results are wrong.

A cause is named only if it accounts for the wrong results of all cases together, since one block fits many
causes by chance. Otherwise the guess says that none was found.
"""

from collections.abc import Sequence

import numpy as np

from hwbed.emu.cuda.device import POISON
from hwbed.methods.kernels.causes import of_bytes, of_sizes, of_values
from hwbed.methods.kernels.judging import Trial
from hwbed.methods.kernels.task import Task

_PADDING = "the padding is {}, and a GEMM that reads whole tiles would take it for scales"


@np.errstate(all="ignore")
def likely_cause(task: Task, trials: Sequence[Trial]) -> str:
    """Give a task with `match: exact` only if all the results are right within rounding."""
    failed = [each for each in trials if each.wrong.any()]
    if not failed:
        if any((each.got["scales"] == POISON).any() for each in trials):
            return f"{_PADDING.format('never written')}. If the caller clears it, set `zeroed`"
        return _PADDING.format("written, but not with zeros")
    quantizes = task.operation == "quantize"
    if task.match == "exact":
        return (of_bytes.of_last_bits if quantizes else of_values.of_last_bits)(task, failed)
    of_faults = of_bytes.of_faults if quantizes else of_values.of_faults
    if found := of_faults(task, failed) or of_sizes.of_failures(trials):
        return found
    if task.is_product:
        return "none that we know. A wrong index of an operand, a scale or a fragment can look like this"
    return "none that we know"
