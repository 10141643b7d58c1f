"""What a log's clock did to its times: rounding them to a tick, and going back an hour in autumn."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Seconds = NDArray[np.float64]

_USUAL_TICKS_S = (86_400, 3600, 60, 1, 0.1, 0.01)
_FEWEST_ON_A_GRID = 5
_ZONES = (
    *("Europe/Berlin", "America/New_York", "Europe/London", "Europe/Helsinki", "Australia/Sydney"),
    *("Pacific/Auckland", "America/Santiago", "America/Sao_Paulo", "America/Mexico_City", "America/Havana"),
    *("Asia/Jerusalem", "Asia/Beirut", "Asia/Tehran", "Africa/Cairo", "Africa/Casablanca"),
)
"""One for each rule by which clocks go back."""


def tick_of(times: Seconds, origin_s: float) -> float:
    """Return the step of a clock so coarse that requests share a reading, or 0.

    `times` are in order, and count from the reading `origin_s`.
    """
    gaps = np.diff(times)
    if gaps.all():
        return 0.0
    gaps = gaps[gaps > 0]
    if not len(gaps):  # A column of zeros is no clock, and means "all at once".
        return next((tick for tick in _USUAL_TICKS_S[2:] if origin_s and _on_grid(origin_s, tick)), 0.0)
    least = float(gaps.min())
    if least < 0.999 * _USUAL_TICKS_S[-1]:
        return 0.0
    # A log may be sampled at any period, with a little jitter: Mooncake's times are 3 s apart.
    is_regular = len(gaps) >= _FEWEST_ON_A_GRID and np.median(gaps) < 1.02 * least
    if is_regular and _on_grid(gaps, np.median(gaps), 0.02):
        return least
    usual = (tick for tick in _USUAL_TICKS_S if tick < 1.001 * least and _on_grid(gaps, tick))
    return min(next(usual, 0.0), least)


def _on_grid(times: Seconds | float, tick: float, tolerance: float = 1e-3) -> bool:
    steps = np.asarray(times) / tick
    return bool((np.abs(steps - np.rint(steps)) < tolerance).all())


def unblurred(times: Seconds) -> Seconds:
    """A spreadsheet writes a date as days with five or six decimals, which blurs whole minutes or seconds."""
    for tick, tolerance in ((60, 0.02), (1, 0.1)):
        if times.max() > tick and _on_grid(times, tick, tolerance):
            return np.asarray(np.rint(times / tick) * tick)
    return times


def spread(times: Seconds, tick_s: float, rng: np.random.Generator) -> Seconds:
    """Move each time to a random place in its tick. The order holds, and the first is still 0."""
    moved = np.sort(times + tick_s * rng.random(len(times)))
    return np.asarray(moved - moved[0])


def _in_file_order(moments: "pd.DatetimeIndex") -> tuple[NDArray[np.int64], Seconds]:
    """Return the rows from the oldest entry on, which is the last of some logs, and each step in seconds."""
    rows = np.arange(len(moments))
    steps = np.diff(moments.to_numpy()) / np.timedelta64(1, "s")
    return (rows[::-1], -steps[::-1]) if (steps < 0).sum() > (steps > 0).sum() else (rows, steps)


def zones_going_back(moments: "pd.DatetimeIndex") -> Iterator[tuple[int, str]]:
    """Yield a row at which local times step back inside an hour that some zone repeats, with that zone."""
    if moments.is_monotonic_increasing:
        return
    rows, steps = _in_file_order(moments)
    back = np.flatnonzero(
        (steps < -60) & (steps >= -3600)
    )  # Logs written as requests end step back a little.
    before, after = moments[rows[back]], moments[rows[back + 1]]
    night = (before.hour <= 3) | (before.hour == 23)
    for zone in _ZONES if night.any() else ():
        repeated = _is_repeated(before[night], zone) & _is_repeated(after[night], zone)
        if repeated.any():
            yield int(rows[back[night][repeated][0] + 1]), zone


def _is_repeated(moments: "pd.DatetimeIndex", zone: str) -> NDArray[np.bool]:
    return np.asarray(moments.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna())


def localized(moments: "pd.DatetimeIndex", zone: str) -> "pd.DatetimeIndex":
    """Put local times in their zone. A repeated hour starts again where the file steps back furthest.

    A time that the zone skips is NaT.
    """
    rows, _ = _in_file_order(moments)
    repeated = rows[_is_repeated(moments, zone)[rows]]
    is_first_pass = np.ones(len(moments), bool)
    years = moments[repeated].year
    for year in set(years):
        own = repeated[years == year]
        steps = np.diff(moments[own].to_numpy()) / np.timedelta64(1, "s")
        if len(steps) and steps.min() < 0:
            is_first_pass[own[steps.argmin() + 1 :]] = False
    return moments.tz_localize(zone, ambiguous=is_first_pass, nonexistent="NaT")
