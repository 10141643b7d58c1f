"""Checks the numbers that callers give to the oracle and the gate."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hwbed.core.errors import InputError
from hwbed.methods.admission.saddle import Reals

_NUMBERS = (float, int, np.number)
_HUGE = 1e100
"""Counts as infinite. One such number among a gate's samples could overflow every later solve."""


def reals(values: Any, name: str, *, signed: bool = False) -> Reals:
    try:
        array = np.array(values, float, order="F")  # Products then run along the requests.
    except (TypeError, ValueError):
        raise InputError(f"expected numbers; got {values!r:.80}.", where=name) from None
    wrong = ~np.isfinite(array) if signed else ~np.isfinite(array) | (array < 0)
    if wrong.any():
        index = tuple(map(int, np.unravel_index(wrong.argmax(), array.shape)))
        rule = "must be finite" if signed else "must be finite, and not negative"
        raise InputError(f"{rule}; got {array[index]}.", where=f"{name}{list(index)}" if index else name)
    return array


def positive(values: Sequence[float] | Reals, name: str, count: int | None = None) -> Reals:
    """Return one number above zero for each resource."""
    if isinstance(values, Mapping):
        raise InputError("expected a list, with a number for each resource.", where=name)
    array = np.atleast_1d(reals(values, name, signed=True))
    if array.ndim != 1 or not array.size or (count and array.size not in (1, count)):
        raise InputError(f"expected a number for each resource; got shape {list(array.shape)}.", where=name)
    if array.min() <= 0:
        raise InputError(f"must be above zero; got {array.min():g}.", where=f"{name}[{array.argmin()}]")
    return np.resize(array, count or array.size)


def amounts(values: Sequence[float], name: str, count: int) -> list[float]:
    """Return a request's amount of each resource. It runs for every request, so it does without NumPy."""
    try:
        is_list = isinstance(values, list) or not isinstance(values, str | Mapping)
        found = list(map(float, values)) if is_list else []
    except (TypeError, ValueError, OverflowError):
        found = []
    if len(found) != count or not (min(found) >= 0 and sum(found) < _HUGE):
        rule = f"expected a list of {count}, each finite and not negative"
        raise InputError(f"{rule}; got {values!r:.80}.", where=name)
    return found


def finite(value: float, name: str) -> float:
    if not isinstance(value, _NUMBERS) or not abs(float(value)) < _HUGE:
        raise InputError(f"must be a finite number; got {value!r:.80}.", where=name)
    return float(value)
