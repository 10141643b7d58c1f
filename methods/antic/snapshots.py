"""A user's snapshots as checked arrays, and statistics that neither overflow nor underflow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hwbed.core.arrays import Floats, Mask
from hwbed.core.errors import InputError

Channels = bool | Sequence[str] | None
Extents = tuple[tuple[float, float], ...]

_MOST_LIKELY_CHANNELS = 8


def as_time(time: Any) -> float:
    try:
        number = math.nan if isinstance(time, str | bool) else float(time)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"a time must be a finite number; got {time!r}.")
    return number


def checked_copy(snapshot: Any) -> Floats:
    """Return finite float64 values that share no memory with the caller's array or tensor."""
    if hasattr(snapshot, "detach"):
        snapshot = snapshot.detach().cpu()
        snapshot = snapshot.double() if snapshot.is_floating_point() else snapshot
    if np.ma.is_masked(snapshot):
        raise InputError("the snapshot has masked values. Fill them first.")
    try:
        given = np.asarray(snapshot)
    except ValueError as error:
        raise InputError("the snapshot's rows differ in length.") from error
    if given.dtype.kind not in "biuf":
        raise InputError(f"a snapshot must hold real numbers, not {given.dtype}. Make each part a channel.")
    with np.errstate(over="ignore"):
        values = np.array(given, dtype=np.float64, order="C")
    if (bad := ~np.isfinite(values)).any():
        first = tuple(int(i) for i in np.unravel_index(bad.argmax(), bad.shape))
        raise InputError(f"the snapshot has NaN or infinite values: {bad.sum():,}, the first at {first}.")
    return values


@dataclass(frozen=True)
class Grid:
    shape: tuple[int, ...]
    """Points along each of two or three axes."""
    channels: tuple[str, ...] | None
    """The names along a last axis, if snapshots have one."""
    extents: Extents | None

    @classmethod
    def of(cls, shape: tuple[int, ...], channels: Channels, extents: ArrayLike | None) -> Self:
        if channels is None and len(shape) == 3 and 0 < shape[-1] <= _MOST_LIKELY_CHANNELS:
            raise InputError(
                f"a snapshot of shape {shape} may be 2D with {shape[-1]} channels, or 3D. "
                "Set `channels` to true or false."
            )
        if channels is None and len(shape) in (3, 4) and 1 < shape[0] <= _MOST_LIKELY_CHANNELS < shape[-1]:
            raise InputError(
                f"a snapshot of shape {shape} may have its {shape[0]} channels first. If so, move them last "
                "and set `channels` to true. If not, set `channels` to say whether the last axis has them."
            )
        last_axis = len(shape) == 4 if channels is None else channels is not False
        space = shape[:-1] if last_axis else shape
        if len(space) not in (2, 3) or 0 in shape:
            form = "[y, x, channel] or [z, y, x, channel]" if last_axis else "[y, x] or [z, y, x]"
            raise InputError(f"a snapshot must be {form}, and not empty; got the shape {shape}.")
        names = tuple(map(str, range(shape[-1]))) if last_axis else None
        if not isinstance(channels, bool | None):
            if isinstance(channels, str) or np.shape(channels) != shape[-1:]:
                raise InputError(f"list a name for each of the {shape[-1]} channels; got {channels!r}.")
            names = tuple(map(str, channels))
        return cls(space, names, None if extents is None else _extents(extents, len(space)))

    @property
    def snapshot_shape(self) -> tuple[int, ...]:
        return (*self.shape, len(self.channels)) if self.channels else self.shape

    @property
    def outputs(self) -> int:
        return len(self.channels) if self.channels else 1

    @property
    def points(self) -> int:
        return math.prod(self.shape)


def _extents(given: ArrayLike, axes: int) -> Extents:
    try:
        ends = np.asarray(given, dtype=np.float64)
    except (TypeError, ValueError):
        ends = np.empty(0)
    if ends.shape != (axes, 2) or not np.isfinite(ends).all():
        raise InputError(f"extents must be {axes} finite (first, last) pairs, one an axis; got {given!r}.")
    return tuple((first, last) for first, last in ends.tolist())


def by_peak(values: Floats) -> tuple[Floats, Floats]:
    """Take [point, channel]. Return each channel's largest magnitude (1 for zeros), and values over it."""
    peak = np.abs(values).max(0)
    peak[peak == 0] = 1
    return peak, values / peak


def rms(values: Floats) -> Floats:
    """Take [point, channel], and return each channel's root mean square."""
    peak, unit = by_peak(values)
    result: Floats = peak * np.sqrt(np.square(unit).mean(0))
    return result


@dataclass(frozen=True)
class Scaling:
    """One frame's map between each channel and a network's output, which has mean 0 and variance 1.

    `centre` and `spread` are in units of the channel's largest magnitude.
    """

    low: Floats
    high: Floats
    centre: Floats
    spread: Floats

    @classmethod
    def of(cls, values: Floats) -> tuple[Self, Floats]:
        """Take [point, channel], and return the scaling with the scaled values."""
        unit = by_peak(values)[1]
        centre = unit.mean(0)
        unit -= centre
        spread = np.sqrt(np.square(unit).mean(0))
        unit /= np.where(spread > 0, spread, 1)
        return cls(values.min(0), values.max(0), centre, spread), unit

    @property
    def varies(self) -> Mask:
        return self.low < self.high

    @property
    def peak(self) -> Floats:
        result: Floats = np.maximum(np.abs(self.low), np.abs(self.high))
        return result

    @property
    def deviation(self) -> Floats:
        """Each channel's standard deviation."""
        result: Floats = self.peak * self.spread
        return result

    def standardized(self, values: Floats) -> Floats:
        units = values / np.where(self.peak > 0, self.peak, 1) - self.centre
        result: Floats = units / np.where(self.spread > 0, self.spread, 1)
        return result

    def restore(self, outputs: NDArray[Any]) -> Floats:
        with np.errstate(over="ignore"):  # The clip mends it.
            values: Floats = self.peak * (self.centre + self.spread * outputs)
        return values.clip(self.low, self.high, out=values)


def between(before: Floats, after: Floats, share: float) -> Floats:
    """Interpolate linearly. A value that did not change comes back exactly."""
    return np.where(before == after, before, (1 - share) * before + share * after)
