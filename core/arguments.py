"""Checks on the plain numbers that a library's caller gives."""

import math
from numbers import Integral, Real

from hwbed.core.errors import InputError


def require_count(name: str, value: object, *, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number, at least {least}; got {value!r}.")


def require_number(name: str, value: object, *, zero: bool = False) -> None:
    number = float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not 0 <= number < math.inf or not (zero or number):
        raise InputError(
            f"{name} must be a finite number, {'0 or more' if zero else 'above 0'}; got {value!r}."
        )
