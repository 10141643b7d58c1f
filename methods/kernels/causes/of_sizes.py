"""Causes that show in which shapes and places fail, whatever their values."""

import math
from collections.abc import Sequence

import numpy as np

from hwbed.methods.kernels.judging import Trial
from hwbed.methods.kernels.task import MIXED

# Smaller cases pass with many faults of indexing, so their passing says nothing about tiles or pipelines.
_LEAST_TILE, _LEAST_DEPTH = 32, 128
_IF_MEANT = "or an index overflows. If it is not meant for such sizes, set `most`"


def of_failures(trials: Sequence[Trial]) -> str:
    failed = [each for each in trials if each.wrong.any()]
    passed = [each.case.sizes for each in trials if not each.wrong.any() and each.case.family != "zeros"]
    # Ordinary values must fail, and often. Otherwise a rare value may be the cause, and the size a chance.
    if not any(t.wrong.mean() > 0.02 for t in failed if t.case.family in ("gaussian", MIXED)):
        return ""
    least, reached = (
        min(each.case.sizes["k"] for each in failed),
        max((each["k"] for each in passed), default=0),
    )
    if least > reached >= _LEAST_DEPTH:
        return (
            f"every case with k up to {reached:,} passes, and it fails from k = {least:,} on. "
            f"Perhaps part of a long row is left out, a ring or a buffer does not wrap, {_IF_MEANT}"
        )
    firsts = np.min([np.argwhere(np.atleast_2d(each.wrong)).min(axis=0) for each in failed], axis=0)
    for line, first in zip(
        ("row", "column") if "n" in failed[0].case.sizes else ("row",), firsts, strict=False
    ):
        if first >= _LEAST_TILE:
            return (
                f"no result is wrong before {line} {first:,}. Perhaps later tiles are misplaced, {_IF_MEANT}"
            )
    tails = []
    for name in failed[0].case.sizes:
        tile = math.gcd(*(each[name] for each in passed))
        if len(passed) > 1 and tile > 1 and all(each.case.sizes[name] % tile for each in failed):
            tails.append(f"{name} is no multiple of {tile:,}")
    if tails:
        return f"it fails only where {' and '.join(tails)}. Check the last tile, or set `multiples`"
    return ""
