"""Why a maximum, a decoded tensor or a product is wrong."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from hwbed import emu
from hwbed.emu.cuda.device import POISON
from hwbed.emu.quantized import nibbles_of
from hwbed.methods.kernels.bound import exact_values
from hwbed.methods.kernels.causes import words
from hwbed.methods.kernels.causes.words import nearly_all
from hwbed.methods.kernels.intervals import LEAST_SAFE, Reals
from hwbed.methods.kernels.judging import Trial
from hwbed.methods.kernels.task import Task

_Misreading = Callable[[emu.Quantized], emu.Quantized]
_NARROW = 2.0**-6
"""A few roundings to bfloat16."""


def _exact(operands: Sequence[Any]) -> Reals:
    first, *others = map(exact_values, operands)
    return first @ others[0].T if others else first


def _gathered(failed: Sequence[Trial], of: Callable[[Trial], Any]) -> Reals:
    """Return something's entries at the wrong results of all cases."""
    return np.concatenate([np.asarray(of(each), float)[each.wrong] for each in failed])


def _found_and_right(failed: Sequence[Trial]) -> tuple[Reals, Reals]:
    return _gathered(failed, lambda each: each.got["out"]), _gathered(
        failed, lambda t: t.case.expected["out"]
    )


def of_last_bits(task: Task, failed: Sequence[Trial]) -> str:
    found, right = _found_and_right(failed)
    if (found == right).all():
        return words.SIGN_OF_ZERO
    if (found == 0).all() and (np.abs(right) < LEAST_SAFE).all():
        return words.FLUSHED
    if not np.isfinite(found).any():
        return "an intermediate value overflows, at the top of float32's range"
    if task.arithmetic:
        return f"it computes {task.arithmetic}"
    return "the sum is in another order" if task.is_product else "the scales are multiplied in another order"


def _with_scales(q: emu.Quantized, scales: Any) -> emu.Quantized:
    return replace(q, scales=np.asarray(scales, np.uint8))


def _misreadings(task: Task) -> Iterator[tuple[str, _Misreading]]:
    yield words.SWAPPED, lambda q: replace(q, payload=words.swapped(q.payload))
    if task.format.has_integers:
        yield words.TYPE_BIT_LOST, lambda q: _with_scales(q, q.scales & 0x7F)
    if not task.format.power_of_two_scales:
        cause = "subnormal block scales are read as zero"
        yield cause, lambda q: _with_scales(q, q.scales * (q.scales & 0x7F >= 8))
    if task.swizzled:
        yield (
            words.UNSWIZZLED,
            lambda q: _with_scales(q, np.resize(emu.swizzle_scales(q.scales), q.scales.shape)),
        )


def _misread(misreading: _Misreading, sides: tuple[int, ...], trial: Trial) -> Reals:
    return _exact(
        [
            misreading(each) if side in sides and isinstance(each, emu.Quantized) else each
            for side, each in enumerate(trial.case.operands)
        ]
    )


def _of_a_factor(failed: Sequence[Trial]) -> str:
    """Look for one factor between all the right results of a case and the kernel's."""
    factors, multipliers = [], []
    for trial in (each for each in failed if each.case.family == "gaussian" and each.wrong.size >= 16):
        found, right = trial.got["out"].astype(float), _exact(trial.case.operands)
        factor = np.vdot(found, right) / np.vdot(right, right)
        left = np.linalg.norm(found - factor * right)
        if not left < min(np.linalg.norm(found - right) / 3, _NARROW * np.linalg.norm(found)):
            return ""
        factors.append(factor)
        multipliers.append(np.prod([float(getattr(each, "multiplier", 1)) for each in trial.case.operands]))
    if not factors:
        return ""
    for power, cause in (
        (-2, words.INVERTED),
        (-1, words.UNSCALED),
        (1, "the tensor scale is applied twice"),
    ):
        if multipliers[0] != 1 and np.allclose(factors, np.power(multipliers, power), _NARROW, 0):
            return cause
    if np.allclose(factors, factors[0], _NARROW, 0):
        return f"every result is {factors[-1]:.4g} times the right one"
    return "all the results of a case are off by one factor. Check the tensor scale"


def _typical_size(trial: Trial) -> Reals:
    """A sum may cancel, and the errors of its terms do not."""
    operands = trial.case.operands
    if len(operands) == 1:
        return np.asarray(np.abs(trial.case.expected["out"].astype(float)).clip(min=LEAST_SAFE))
    return np.asarray(
        np.sqrt(_exact([exact_values(each) ** 2 for each in operands])) + np.abs(_exact(operands))
    )


def _is_rearranged(trial: Trial) -> bool:
    found, right = (
        np.sort(each["out"].astype(float), axis=None) for each in (trial.got, trial.case.expected)
    )
    step = np.abs(right).max() * max(float(ml_dtypes.finfo(trial.got["out"].dtype).eps), 2.0**-16)
    missed = np.abs(trial.got["out"].astype(float) - trial.case.expected["out"].astype(float)).max()
    return bool(np.abs(found - right).max() <= min(step, missed / 16))


def of_faults(task: Task, failed: Sequence[Trial]) -> str:
    found, right = _found_and_right(failed)
    if all((each.got["out"][each.wrong].view(np.uint8) == POISON).all() for each in failed):
        hint = "" if task.operation == "dequantize" else ". A sum that is added to its output needs `zeroed`"
        return words.UNWRITTEN + hint
    missed = np.abs(found - right)
    is_slight = nearly_all(missed <= _NARROW * _gathered(failed, _typical_size))
    if task.operation == "max":
        if is_slight:
            return "the values are rounded to a narrower type"
        return "values are left out, or their signs count" if (found < right).all() else ""
    for cause, misreading in _misreadings(task):
        for sides in ((0, 1), (0,), (1,)) if task.is_product else ((0,),):
            guess = _gathered(failed, functools.partial(_misread, misreading, sides))
            if nearly_all(np.abs(found - guess) <= missed / 4):
                return cause
    if cause := _of_a_factor(failed):
        return cause
    if (found == 0).all():
        return words.FLUSHED if all(each.case.family == "subnormals" for each in failed) else words.ZEROS
    if (~np.isfinite(found)).mean() > 0.05:
        return "results are Inf or NaN. Something overflows, or reads a wrong scale byte or unwritten memory"
    if (found == -right).all():
        return words.SIGNS
    if task.operation == "dequantize" and len(found) > 16:
        codes = np.unique(_gathered(failed, lambda each: nibbles_of(each.case.operands[0].payload))).astype(
            int
        )
        if len(np.unique(codes & 7)) == 1:
            return f"only code {' and '.join(f'{code:X}' for code in codes)} is decoded wrongly"
    if is_slight:
        if task.output_dtype != "float32" and nearly_all(np.abs(found) <= np.abs(right)):
            return "the output is rounded toward zero, and should be rounded to nearest"
        return "the errors are slight, as when an intermediate value is rounded to a narrower type"
    if all(map(_is_rearranged, failed)):
        return words.MISPLACED + (", and the layout of the result's fragments" if task.is_product else "")
    return ""
