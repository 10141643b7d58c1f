"""Quantized corrections that bring every point of a guessed snapshot within a bound. The paper has none.

Values are [point, channel], in the data's own units. docs/methods/antic.md specifies the bytes.
"""

import bz2
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.antic.snapshots import Grid

_POINTWISE, _BY_LEVELS, _EXACT = range(3)
_WIDTHS = (1, 2, 4, 8)
_MOST_STEPS = 2.0**48
_FIGURES_A_CHANNEL = 3

Place = tuple[slice, ...]


def _halfway(known: Floats, count: int) -> Floats:
    """Interpolate after each of the first `count` planes: by a cubic, or at the ends by a line or a copy."""
    found = known[:count].copy()
    found[: len(known) - 1] = (known[:-1] + known[1:]) / 2
    found[1 : max(len(known) - 2, 1)] = (9 * (known[1:-2] + known[2:-1]) - (known[:-3] + known[3:])) / 16
    return found


def _levels(field: Floats) -> Iterator[tuple[Place, Floats]]:
    """Take [*shape, channel]. Yield ever finer places, each with its guess from those filled in before it."""
    axes = field.ndim - 1
    origin = (slice(1),) * axes
    yield origin, np.zeros_like(field[origin])
    for level in reversed(range((max(field.shape[:-1]) - 1).bit_length())):
        fine, coarse = slice(None, None, 2**level), slice(None, None, 2 ** (level + 1))
        for axis in range(axes):
            before, after = (fine,) * axis, (coarse,) * (axes - axis - 1)
            place = (*before, slice(2**level, None, coarse.step), *after)
            known = field[(*before, coarse, *after)].swapaxes(0, axis)
            yield place, _halfway(known, field[place].shape[axis]).swapaxes(0, axis)


def _filled(shape: tuple[int, ...], added: Callable[[Place, Floats], Floats]) -> Floats:
    field = np.zeros(shape)
    for place, guess in _levels(field):
        field[place] = guess + added(place, guess)
    return field


def _stream(method: int, figures: Floats, counts: Floats) -> bytes:
    largest = np.abs(counts).max()
    width = next(each for each in _WIDTHS if largest < 2 ** (8 * each - 1))
    numbers = bz2.compress(counts.astype(f"<i{width}").tobytes())
    return bytes([method, width]) + figures.astype("<f8").tobytes() + numbers


def _quantized(misses: Floats, figures: Floats) -> bytes:
    """Interpolation helps on the smooth misses of a poor fit, and not on a good fit's. Keep the shorter."""
    counts: list[Floats] = []

    def rounded(place: Place, guess: Floats) -> Floats:
        counts.append(np.rint(misses[place] - guess))
        return counts[-1]

    _filled(misses.shape, rounded)
    by_levels = _stream(_BY_LEVELS, figures, np.concatenate([each.ravel() for each in counts]))
    return min(_stream(_POINTWISE, figures, np.rint(misses)), by_levels, key=len)


def packed_corrections(values: Floats, guess: Floats, bound: Floats, grid: Grid) -> bytes:
    """Return what takes `guess` within each channel's `bound` of `values`: nothing, if it is there already.

    The result is decoded and checked. If float64 cannot meet the bound, the values are stored exactly.
    """
    low, high = values.min(0), values.max(0)
    with np.errstate(all="ignore"):  # An overflow fails the checks.
        if (np.abs(values - guess) <= bound).all():
            return b""
        rounding = 8 * np.spacing(np.maximum(np.abs(values).max(0), np.abs(guess).max(0)))
        step = np.where(low < high, 2 * (bound - rounding), 0)
        misses = np.where(low < high, (values - guess) / step, 0).reshape(*grid.shape, -1)
        if (step >= 0).all() and np.abs(misses).max() < _MOST_STEPS:
            packed = _quantized(misses, np.array([step, low, high]))
            if (np.abs(values - corrected(guess, packed, grid)) <= np.maximum(bound, 0)).all():
                return packed
    return bytes([_EXACT, 8]) + bz2.compress(values.astype("<f8").tobytes())


def _numbers(stream: bytes, dtype: str, count: int) -> NDArray[Any]:
    most = count * np.dtype(dtype).itemsize + 1
    return np.frombuffer(bz2.BZ2Decompressor().decompress(stream, most), dtype).reshape(count)


def _misses(method: int, counts: NDArray[Any], shape: tuple[int, ...]) -> Floats:
    if method == _POINTWISE:
        return counts
    if method != _BY_LEVELS:
        raise ValueError(f"unknown method {method}")

    def stored(place: Place, guess: Floats) -> Floats:
        nonlocal counts
        own, counts = np.split(counts, [guess.size])
        return own.reshape(guess.shape)

    return _filled(shape, stored)


def corrected(guess: Floats, packed: bytes, grid: Grid) -> Floats:
    if not packed:
        return guess
    try:
        method, width = packed[:2]
        if method == _EXACT:
            return _numbers(packed[2:], "<f8", guess.size).astype(np.float64).reshape(guess.shape)
        start = 2 + 8 * _FIGURES_A_CHANNEL * grid.outputs
        step, low, high = np.frombuffer(packed[2:start], "<f8").reshape(_FIGURES_A_CHANNEL, grid.outputs)
        counts = _numbers(packed[start:], f"<i{width}", guess.size)
        misses = _misses(method, counts, (*grid.shape, grid.outputs)).reshape(guess.shape)
    except (OSError, TypeError, ValueError) as error:
        raise InputError("a frame's corrections do not follow the format.") from error
    with np.errstate(over="ignore"):  # The clip mends it.
        values: Floats = (guess + step * misses).clip(low, high)
    return values
