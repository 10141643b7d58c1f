"""Why a quantizer's bytes are wrong."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.cuda.device import POISON
from hwbed.emu.formats.block_formats import TYPE_BIT
from hwbed.emu.formats.minifloat import E2M1
from hwbed.emu.quantized import block_scales, elements, nibbles_of
from hwbed.methods.kernels.causes import words
from hwbed.methods.kernels.causes.words import nearly_all
from hwbed.methods.kernels.intervals import LEAST_SAFE, possible_blocks
from hwbed.methods.kernels.judging import Trial, by_block, impossible_blocks, made_by
from hwbed.methods.kernels.task import Task

_Repair = Callable[[Trial, emu.Quantized], emu.Quantized]
_OTHER_CANDIDATE = (
    "the other candidate wins: its errors are summed in another order, or a tie goes the other way"
)


class _Side:
    """The wrong blocks of all cases, as the kernel or the emulator has them. A row is a block."""

    def __init__(self, tensors: Sequence[emu.Quantized], failed: Sequence[Trial]) -> None:
        pairs, format = list(zip(tensors, failed, strict=True)), tensors[0].format
        self.bytes = np.concatenate([q.scales[trial.wrong] for q, trial in pairs])
        self.payload = np.concatenate([by_block(q.payload, q)[trial.wrong] for q, trial in pairs])
        self.codes = nibbles_of(self.payload)
        self.elements = elements(self.codes, self.bytes[:, None], format)
        self.scales = block_scales(self.bytes, format).astype(float)
        self.values = np.abs(self.elements) * self.scales[:, None]


class _Wrong:
    def __init__(self, task: Task, failed: Sequence[Trial]) -> None:
        rights = [each.case.operands[1] for each in failed]
        self.format = task.format
        self.made = _Side([made_by(task, each.case, each.got) for each in failed], failed)
        self.right = _Side(rights, failed)
        blocks = [by_block(t.case.operands[0], q)[t.wrong] for t, q in zip(failed, rights, strict=True)]
        self.sizes = np.abs(np.concatenate(blocks).astype(float))
        multipliers = np.repeat([float(q.multiplier) for q in rights], list(map(len, blocks)))
        self.unrounded = self.sizes / (multipliers * self.right.scales)[:, None]
        self._least_normal = float(ml_dtypes.finfo(blocks[0].dtype).smallest_normal)

    def loses_subnormals(self) -> NDArray[np.bool]:
        has_subnormals = ((self.sizes > 0) & (self.sizes < self._least_normal)).any(axis=1)
        is_tiny = has_subnormals | (self.sizes.max(axis=1) < LEAST_SAFE)
        return np.asarray(is_tiny & ((self.made.values == 0) & (self.right.values > 0)).any(axis=1))

    def takes_the_other_candidate(self) -> NDArray[np.bool]:
        if self.format.has_integers:
            return np.asarray((self.made.bytes ^ self.right.bytes) & TYPE_BIT > 0)
        apart = np.abs(np.log(self.made.scales / self.right.scales))
        return np.asarray((np.abs(apart - np.log(1.5)) < 0.15) & (len(self.format.candidates) > 1))


def of_last_bits(task: Task, failed: Sequence[Trial]) -> str:
    """Such differences often have several causes, so each that some blocks show is named."""
    wrong = _Wrong(task, failed)
    made, right = wrong.made, wrong.right
    is_at_an_end = np.concatenate([_are_beyond_rounding(task, each) for each in failed])
    is_lost = wrong.loses_subnormals()
    kinds = {
        words.SIGN_OF_ZERO: (made.bytes == right.bytes) & (made.elements == right.elements).all(axis=1),
        "a block that decodes to zeros is given other bytes": ~(made.values + right.values).any(axis=1),
        words.FLUSHED: is_at_an_end & is_lost,
        "an intermediate value is flushed or overflows, at an end of float32's range": is_at_an_end,
        _OTHER_CANDIDATE: wrong.takes_the_other_candidate(),
        "values at or next to a tie cross it, as by a reciprocal or another order of operations": np.True_,
    }
    found = np.select(list(kinds.values()), np.arange(len(kinds)))
    return "; and ".join(list(kinds)[index] for index in np.unique(found))


def _are_beyond_rounding(task: Task, trial: Trial) -> NDArray[np.bool]:
    made = made_by(task, trial.case, trial.got)
    return np.asarray(~possible_blocks(trial.case.operands[0], made)[trial.wrong])


def _repairs(task: Task) -> Iterator[tuple[str, _Repair]]:
    """Yield faults, each with what would undo it."""

    def with_type_bits(trial: Trial, q: emu.Quantized) -> emu.Quantized:
        return replace(q, scales=q.scales | trial.case.operands[1].scales & TYPE_BIT)

    def from_rows(trial: Trial, q: emu.Quantized) -> emu.Quantized:
        return replace(q, scales=np.resize(trial.got["scales"], q.scales.shape))

    yield words.SWAPPED, lambda _, q: replace(q, payload=words.swapped(q.payload))
    if task.format.has_integers:
        yield words.TYPE_BIT_LOST, with_type_bits
    if task.swizzled:
        yield words.UNSWIZZLED, from_rows


def _mends(task: Task, failed: Sequence[Trial], repair: _Repair) -> bool:
    """A repair must mend the wrong blocks, and leave the right ones right."""
    left = 0
    for trial in failed:
        repaired = repair(trial, made_by(task, trial.case, trial.got))
        left += int(impossible_blocks(task, trial.case.operands[0], repaired)[0].sum())
    return left <= sum(each.mismatches for each in failed) // 20


def _of_the_tensor_scale(task: Task, failed: Sequence[Trial]) -> str:
    plain = [each for each in failed if each.case.family == "gaussian"]

    def comes_from(trial: Trial, power: int) -> NDArray[np.bool]:
        made = made_by(task, trial.case, trial.got)
        return possible_blocks(trial.case.operands[0], replace(made, tensor_scale=made.tensor_scale**power))

    if not plain or any(each.case.numbers["tensor_scale"] == 1 for each in failed):
        return ""
    for power, cause in ((-1, words.INVERTED), (0, words.UNSCALED)):
        if nearly_all(np.concatenate([comes_from(each, power).ravel() for each in plain])):
            return cause
    return ""


def _are_elsewhere(task: Task, trial: Trial) -> list[bool]:
    """Say for each wrong block whether its codes are those of another block."""
    made, right = (
        by_block(q.payload, q) for q in (made_by(task, trial.case, trial.got), trial.case.operands[1])
    )
    known = {block.tobytes() for block in right.reshape(-1, right.shape[-1])}
    moved = made[trial.wrong & (made != right).any(axis=-1) & (made & 0x77 != 0).any(axis=-1)]
    return [block.tobytes() in known for block in moved]


def of_faults(task: Task, failed: Sequence[Trial]) -> str:
    wrong = _Wrong(task, failed)
    made, right = wrong.made, wrong.right
    rescaled = made.bytes != right.bytes
    if np.isnan(made.scales).all() and (right.scales == 448).all():
        return "the block scale overflows E4M3, and becomes NaN. Clamp it to 448 first"
    differing = np.concatenate([made.bytes[rescaled], made.payload[made.payload != right.payload]])
    if nearly_all(differing == POISON):
        return words.UNWRITTEN
    for cause, repair in _repairs(task):
        if _mends(task, failed, repair):
            return cause
    if cause := _of_the_tensor_scale(task, failed):
        return cause
    if wrong.loses_subnormals().all():
        return words.FLUSHED
    if not task.format.power_of_two_scales and ((right.scales <= 2.0**-6) & rescaled).all():
        return "a zero or subnormal block scale is flushed, raised or replaced, as some libraries' formats do"
    if not made.payload.any() and not made.bytes.any():
        return words.ZEROS
    has_right_codes = (made.elements == right.elements).all(axis=1)
    if nearly_all(rescaled) and has_right_codes.mean() > 0.8:
        pairs = np.unique([right.bytes, made.bytes], axis=1)
        is_recoded = len(np.unique(pairs[0])) == pairs.shape[1] < len(made.bytes) / 2 and made.bytes.any()
        part = "encoding" if is_recoded else "addresses, and `scale_layout`"
        return f"the codes are right, and the scale bytes that are stored are not. Check their {part}"
    moved = np.concatenate([_are_elsewhere(task, each) for each in failed])
    if len(moved) > len(made.bytes) / 2 and nearly_all(moved):
        return words.MISPLACED
    if nearly_all(rescaled):
        return _of_scales(wrong)
    return _of_codes(wrong) if nearly_all(~rescaled) else ""


def _of_scales(wrong: _Wrong) -> str:
    made, right = wrong.made, wrong.right
    if nearly_all(wrong.takes_the_other_candidate()):
        return "the candidate with the larger error is chosen"
    steps = made.bytes.astype(int) - right.bytes
    if wrong.format.power_of_two_scales:
        if nearly_all(steps == (usual := int(np.median(steps)))):
            return (
                f"the scale's exponent is {abs(usual)} too {'high' if usual > 0 else 'low'} in these blocks"
            )
    elif nearly_all(np.abs(steps) == 1):
        for sign, side, way in ((-1, "low", "down"), (1, "high", "up")):
            if nearly_all(steps == sign):
                return (
                    f"the block scale is a step too {side}, as when it is rounded {way} or a constant is off"
                )
        return "the block scale is a step off either way, as when it passes through a narrower type"
    # Scales that come from a part of each block are too low by amounts that differ widely.
    ratios = made.scales / right.scales
    usual_ratio = float(np.median(ratios))
    if nearly_all(ratios < 1) and np.ptp(np.nanquantile(ratios, [0.1, 0.9])) > 0.2:
        return "the block scales are too small, as when the largest magnitude misses some of the block"
    if (np.abs(ratios / usual_ratio - 1) < 0.13).mean() > 0.8:
        return f"the block scales are about {usual_ratio:.2g} times the right ones"
    return ""


def _of_codes(wrong: _Wrong) -> str:
    made, right = wrong.made, wrong.right
    differs = (made.elements != right.elements) & (made.bytes == right.bytes)[:, None]
    got, wanted, unrounded = np.abs(made.elements[differs]), np.abs(right.elements[differs]), wrong.unrounded
    if nearly_all(got == wanted):
        return words.SIGNS
    if nearly_all((np.sort(made.elements) == np.sort(right.elements)).all(axis=1)):
        return "each block has the right codes, in another order. Check how they are packed"
    by_the_peak = E2M1.encode(6 * wrong.sizes / wrong.sizes.max(axis=1, keepdims=True))
    if nearly_all((made.codes & 7 == by_the_peak)[differs]):
        return "the values are divided by the block scale before it is rounded"
    steps: Any = (made.codes[differs] & 7).astype(int) - (right.codes[differs] & 7)
    if nearly_all((wanted >= 6) & (unrounded[differs] > wanted)):
        return "values beyond the largest code do not saturate"
    if not nearly_all(np.abs(steps) == 1):
        return ""
    way = "away from zero" if nearly_all(steps > 0) else "toward zero" if nearly_all(steps < 0) else ""
    from_a_tie = np.abs(2 * unrounded[differs] / (got + wanted) - 1)
    if nearly_all(from_a_tie < 2.0**-20):
        meant = "If that is meant, set `match: rounding` and `element_rounding: nearest`"
        return f"a tie is rounded {way or 'another way'}. It should take the even code. {meant}"
    if nearly_all(from_a_tie < 2.0**-7):
        return "values near a tie cross it, by more than float32's rounding explains, as in a narrower type"
    between = (unrounded[differs] - got) * (unrounded[differs] - wanted) <= 0
    return (
        f"values are not rounded to the nearest code, but {way or 'to either side'}" if between.all() else ""
    )
