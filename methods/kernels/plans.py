"""Which cases an operation gets: families of values, over shapes.

Every family also gets a deep shape, which wraps a pipeline or a ring of buffers, and a tall one, which
crosses several tiles of 128 rows. A deep product is slow to interpret, so there the families share
one launch and take turns by row. Such a case is *mixed*.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from hwbed.core.errors import InputError
from hwbed.methods.kernels.task import MIXED, Task

_MOST_VALUES = 2**26
_Cases = list[tuple[str, tuple[int, ...]]]


class Plan(NamedTuple):
    family: str
    sizes: Mapping[str, int]
    stage: str
    """The stages run in the order of `STAGES`."""
    mixture: tuple[str, ...] = ()
    """The families of a mixed case."""


STAGES = ("small", "aligned", "large", "asked")
"""The aligned case is like a model's layer, and its traffic is reported. `shapes` gives the asked ones."""

PEAK_CASES = 161
"""`max` gets its largest value once in each 128 of 5 × 4,112 values: a thread block's share is no shorter."""

_ONE, _ODD, _DEEP, _TALL = (1, 16), (7, 80), (2, 8464), (389, 48)
_TILES = (261, 144)  # three tiles of swizzled scales each way
_PLAIN, _WIDE_RANGE = ("gaussian", "ties", "zeros"), ("spread", "subnormals", "extremes")
_OF_VALUES: _Cases = [
    *((family, shape) for family in _PLAIN for shape in (_ONE, _ODD)),
    *((family, _TILES) for family in ("ties", *_WIDE_RANGE)),
]
_LARGE_OF_VALUES: _Cases = [
    *((family, _DEEP) for family in (*_PLAIN, *_WIDE_RANGE)),
    ("gaussian", (1157, 80)),
    ("zeros", _TALL),
    ("gaussian", (3, 28688)),  # over 2¹⁶ values
]
_SMALL: dict[str, _Cases] = {
    "max": [*_OF_VALUES, *[("peaks", (5, 4112))] * PEAK_CASES],
    "quantize": [*_OF_VALUES, ("boundaries", (31, 528)), ("given-scale", _ODD)],
    "dequantize": [*_OF_VALUES, ("codes", (3, 48)), ("codes", _TILES)],
    "gemm-w4a4": [
        ("gaussian", (1, 1, 16)),
        ("gaussian", (5, 9, 48)),
        ("ties", (17, 24, 32)),
        ("zeros", (3, 66, 96)),
        ("codes", (130, 131, 80)),
        ("subnormals", (9, 7, 64)),
        ("spread", (33, 40, 336)),
    ],
    "gemm-w4a16": [
        ("gaussian", (1, 1, 16)),
        ("gaussian", (5, 9, 48)),
        ("ties", (8, 24, 96)),
        ("zeros", (9, 33, 528)),
        ("codes", (16, 70, 1040)),
        ("codes", (19, 40, 512)),
        ("codes", (2, 261, 80)),
        ("subnormals", (2, 7, 64)),
        ("spread", (3, 35, 2576)),
        ("spread", (13, 17, 2080)),
    ],
}
_ALIGNED = {"gemm-w4a4": (16, 128, 256), "gemm-w4a16": (1, 64, 4096)}
_LARGE: dict[str, _Cases] = {
    "max": [*_LARGE_OF_VALUES, *[("peaks", _DEEP), ("peaks", _TALL)] * 4],
    "quantize": [
        *_LARGE_OF_VALUES,
        *(
            (family, shape)
            for family in ("boundaries", "given-scale", "near-ties")
            for shape in (_DEEP, _TALL)
        ),
    ],
    "dequantize": [*_LARGE_OF_VALUES, ("codes", _DEEP)],
    "gemm-w4a4": [(MIXED, shape) for shape in ((517, 9, 80), (9, 517, 80), (9, 17, 8704))],
    "gemm-w4a16": [(MIXED, shape) for shape in ((389, 9, 80), (8, 517, 80), (1, 17, 8464), (17, 9, 8704))],
}
# An operand with few rows gets the first of these, which are the ones that show a wrong term in a long sum.
# There are nine turns, so that they keep in step with no tile.
_OF_PRODUCTS = (
    "exact-sums",
    "sparse",
    "codes",
    "gaussian",
    "spread",
    "ties",
    "zeros",
    "subnormals",
    "exact-sums",
)
_VARIED_BY_INDEX = ("peaks", "near-ties")
_UNDER_ONE_SCALE = ("gaussian", "zeros", "spread")


def fitted(task: Task, sizes: Mapping[str, int]) -> dict[str, int]:
    """Return the nearest sizes that the kernel takes."""
    found = {}
    for name, size in sizes.items():
        step = task.step(name)
        found[name] = min(size + -size % step, task.most.get(name, 2**31) // step * step)
    return found


def _wanted(task: Task) -> Iterator[tuple[str, str, Mapping[str, int]]]:
    operation, names = task.operation, task.signature.sizes
    aligned: _Cases = [("gaussian", _ALIGNED.get(operation, (8, 4096)))]
    for stage, cases in zip(STAGES, (_SMALL[operation], aligned, _LARGE[operation]), strict=False):
        for family, shape in cases:
            yield stage, family, fitted(task, dict(zip(names, shape, strict=True)))
    for sizes in task.shapes:
        yield "asked", MIXED, {name: sizes[name] for name in names}


def plans(task: Task) -> list[Plan]:
    """A skipped family's shapes go to another family."""
    kept = [family for family, _ in _SMALL[task.operation] if family not in task.skip]
    if not kept:
        raise InputError("this leaves no case to run.", key=("skip",))
    mixable = _OF_PRODUCTS if task.is_product else _UNDER_ONE_SCALE
    mixture = tuple(family for family in mixable if family not in task.skip)
    skipped = {*task.skip, MIXED}
    if skipped & {"given-scale", "ties"} or task.format.power_of_two_scales:
        skipped.add("near-ties")  # They are ties, under a tensor scale of our choice.
    found: list[Plan] = []
    for stage, family, sizes in _wanted(task):
        if family == MIXED and mixture:
            found.append(Plan(family, sizes, stage, mixture))
            continue
        plan = Plan(kept[0] if family in skipped else family, sizes, stage)
        if (plan.family == family and family in _VARIED_BY_INDEX) or plan not in found:
            found.append(plan)
    return found


def require_judgeable(task: Task) -> None:
    """Refuse keys about cases and matching that cannot be met."""
    plans(replace(task, shapes=()))
    if task.element_rounding != "even" and task.match == "exact":
        raise InputError("this needs `match: rounding`.", key=("element_rounding",))
    names = task.signature.sizes
    for index, sizes in enumerate(task.shapes):
        if set(sizes) != set(names):
            raise InputError(f"a shape of {task.operation} has {', '.join(names)}.", key=("shapes", index))
        for name, size in sizes.items():
            if size % task.step(name):
                problem = f"is no multiple of {task.step(name):,}, as the format and `multiples` require"
                raise InputError(f"{size:,} {problem}.", key=("shapes", index, name))
            if size > task.most.get(name, size):
                problem = f"{size:,} is beyond `most`, which is {task.most[name]:,}."
                raise InputError(problem, key=("shapes", index, name))
        if (values := math.prod(sorted(sizes.values())[-2:])) > _MOST_VALUES:
            problem = f"an array would have {values:,} values, and the limit is {_MOST_VALUES:,}."
            raise InputError(problem, key=("shapes", index))
