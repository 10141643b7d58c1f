"""Which snapshots to keep, decided in one pass. Every selector keeps the first.

A selector is a frozen record. `start` returns its rule for one run, which takes each snapshot as
[point, channel] with its activity, and says whether to keep the snapshot before it and whether to keep it.
"""

import statistics
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import count
from typing import Annotated, NamedTuple

import numpy as np
from pydantic import Field

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.settings import Count, NonNegative, Positive, Settings, Whole
from hwbed.methods.antic.snapshots import by_peak, rms

_EPSILON = Fraction(1, 10**8)


class Keep(NamedTuple):
    previous: bool
    current: bool


Rule = Callable[[Floats, float | None], Keep]


class Uniform(Settings):
    """Keeps snapshots at a fixed stride."""

    every: Count = 1
    """1 keeps them all."""

    def start(self) -> Rule:
        """Return the rule for one run."""
        seen = count()
        return lambda values, activity: Keep(False, next(seen) % self.every == 0)


class Enstrophy(Settings):
    """Keeps a frame once the mean square e, or the pattern, has moved too far from the last kept frame a.

    Frame t passes if |e(t) − e(a)| / (|e(a+1) − e(a)| + ε) ≤ √(largest flux / (mean flux since a + ε)),
    and it correlates with a. A flux is |e(t) − e(t−1)|. When t fails, t − 1 is kept and t is tried again.
    Our ε is 10⁻⁸ e(a), not 10⁻⁸, so that units do not matter.
    """

    window: Count = 5
    """The longest gap between kept frames."""
    correlation: Annotated[float, Field(ge=-1, le=1)] = 0.9
    """The least Pearson correlation that passes."""
    max_flux: NonNegative = 0.0
    """The paper uses the whole run's largest flux. One pass uses the largest so far, or this if larger."""
    channel: Whole | None = None
    """The channel to watch. By default each must pass."""

    def start(self) -> Rule:
        """Return the rule for one run."""
        return _EnstrophyRule(self)


class Surge(Settings):
    """Keeps every frame whose activity is well above its recent median, and few of the rest.

    Activity is the number given with a snapshot, or else each channel's root mean square.
    """

    history: Count = 60
    """How many recent activities the median covers. This many frames are kept at the start, to fill it."""
    factor: Positive = 1.55
    """A surge is activity above this times the median."""
    window: Count = 5
    """The gap between quiet kept frames, which enter the history."""
    patience: Count = 25
    """During a surge, the activity of one frame in this many enters the history."""
    channel: Whole | None = None
    """The channel to watch. By default a surge in any counts."""

    def start(self) -> Rule:
        """Return the rule for one run."""
        return _SurgeRule(self)


Selector = Enstrophy | Surge | Uniform


def require_channel(selector: Selector, channels: int) -> None:
    if not isinstance(selector, Uniform) and (selector.channel or 0) >= channels:
        raise InputError(f"the selector watches channel {selector.channel}, but the last is {channels - 1}.")


def _watched(values: Floats, channel: int | None) -> Floats:
    return values if channel is None else values[:, [channel]]


@dataclass(frozen=True)
class _Seen:
    """One channel of one frame. Its enstrophy is a fraction, since a float's square can overflow."""

    enstrophy: Fraction
    pattern: Floats | None
    """With mean 0 and length 1. A constant field has none."""


def _seen(values: Floats) -> list[_Seen]:
    peaks, units = by_peak(values)
    channels = []
    for peak, unit in zip(peaks, units.T, strict=True):
        centred = unit - unit.mean()
        pattern = centred / np.linalg.norm(centred) if np.ptp(unit) else None
        channels.append(_Seen(Fraction(peak) ** 2 * Fraction(np.square(unit).mean()), pattern))
    return channels


def _correlation(first: _Seen, second: _Seen) -> float:
    """Pearson's is undefined for constant fields. Two are alike here, and one is unlike any other."""
    if first.pattern is None or second.pattern is None:
        return float(first.pattern is second.pattern)
    return float(first.pattern @ second.pattern)


class _EnstrophyRule:
    def __init__(self, plan: Enstrophy) -> None:
        self.plan = plan
        self.anchor: list[_Seen] = []
        self.previous: list[_Seen] = []
        self.fluxes: list[list[Fraction]] = []  # [frame since the anchor][channel]
        self.largest: list[Fraction] = []

    def __call__(self, values: Floats, activity: float | None) -> Keep:
        previous, current = self.previous, _seen(_watched(values, self.plan.channel))
        self.previous = current
        if not previous:
            self.anchor, self.largest = current, [Fraction(self.plan.max_flux)] * len(current)
            return Keep(False, True)
        flux = [abs(now.enstrophy - then.enstrophy) for now, then in zip(current, previous, strict=True)]
        self.largest = list(map(max, self.largest, flux))
        self.fluxes.append(flux)
        passes = self._passes(current)
        if keep_previous := not passes and len(self.fluxes) > 1:
            self.anchor, self.fluxes = previous, [flux]
            passes = self._passes(current)
        if keep_current := not passes or len(self.fluxes) == self.plan.window:
            self.anchor, self.fluxes = current, []
        return Keep(keep_previous, keep_current)

    def _passes(self, current: list[_Seen]) -> bool:
        by_channel = zip(*self.fluxes, strict=True)
        for now, anchor, fluxes, largest in zip(current, self.anchor, by_channel, self.largest, strict=True):
            epsilon, drift = _EPSILON * anchor.enstrophy, now.enstrophy - anchor.enstrophy
            # The test is squared and multiplied out, so an anchor of zeros divides nothing.
            if drift**2 * (statistics.mean(fluxes) + epsilon) > largest * (fluxes[0] + epsilon) ** 2:
                return False
            if _correlation(now, anchor) < self.plan.correlation:
                return False
        return True


class _SurgeRule:
    def __init__(self, plan: Surge) -> None:
        self.plan = plan
        self.history: deque[Floats] = deque(maxlen=plan.history)
        self.gap = self.surging = 0

    def __call__(self, values: Floats, activity: float | None) -> Keep:
        plan = self.plan
        level = rms(_watched(values, plan.channel)) if activity is None else np.array([activity])
        level /= 2  # A median adds two values.
        self.gap += 1
        if len(self.history) < plan.history:
            keep = remember = True
        elif (level / plan.factor > np.median(self.history, axis=0)).any():
            self.surging += 1
            keep, remember = True, self.surging % plan.patience == 0
        else:
            self.surging = 0
            keep = remember = self.gap >= plan.window
        if remember:
            self.history.append(level)
        if keep:
            self.gap = 0
        return Keep(False, keep)
