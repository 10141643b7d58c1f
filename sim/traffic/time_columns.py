"""What a column's name and values say about arrival times and their unit."""

import re

import numpy as np
from numpy.typing import NDArray

from hwbed.core.display.number_text import plain_number
from hwbed.core.io.tables.timestamps import is_timestamp

UNITS_S = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
_UNIT_WORDS = {
    "s": "s|secs?|seconds?",
    "ms": "ms|msecs?|millis|milliseconds?",
    "us": "us|μs|usecs?|micros|microseconds?",
    "ns": "ns|nanos|nanoseconds?",
    "min": "mins?|minutes",
    "h": "h|hours",
}
_UNIT = "|".join(_UNIT_WORDS.values())
_ARRIVALS = re.compile(
    rf"(arrivals?( ?time(stamp)?)?|arrived at|time ?stamp|date ?time|ts)(( in)? ({_UNIT})| utc)?|time( utc)?"
)
_MOMENT = re.compile(
    r"arriv|stamp|time\b|\b(t|ts|at|date|when|sent|start(ed)?|created|received|submitted|epoch|offset)\b"
    rf"|^({_UNIT})$"
)
_DURATION = re.compile(
    r"\b(latency|duration|response|ttft|first token|e2e|total|queue|wait|service|processing|exec\w*"
    r"|run ?time|prefill|decode|generation|inference|end|finish\w*|complet\w*|updated|modified)\b"
)
_UNIX_S = (1e9, 4e9)  # from 2001 to 2096
_EXCEL_DAYS = (40_179, 54_789)  # from 2010 to 2050
_MOST_DAYS = 400
_FEWEST_TO_JUDGE = 20

Doubt = tuple[str, list[str]]


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold()))


def names_arrivals(name: str) -> bool:
    return _ARRIVALS.fullmatch(_words(name)) is not None


def may_be_arrivals(name: str, value: str) -> bool:
    """Durations and times of ending are no arrivals, and nor is a date without a time of day."""
    if _DURATION.search(words := _words(name)):
        return False
    if is_timestamp(value):
        return True
    is_time = re.fullmatch(r"[-+]?[\d.,:' ]+([eE][-+]?\d+)?", value) is not None
    return is_time and bool(_MOMENT.search(words) or re.fullmatch(r"1[4-9]\d{8}(\d{3})?([.,]\d+)?", value))


def unit_in(name: str) -> str | None:
    last = _words(name).rpartition(" ")[2]
    return next((unit for unit, words in _UNIT_WORDS.items() if re.fullmatch(words, last)), None)


def unix_unit(earliest: float) -> str | None:
    """Return the unit in which this is a Unix time, if any."""
    units = (unit for unit in ("s", "ms", "us", "ns") if _UNIX_S[0] <= earliest * UNITS_S[unit] < _UNIX_S[1])
    return next(units, None)


def _are_multiples(times: NDArray[np.float64], step: int) -> bool:
    return not any((part % step).any() for part in (times[:1000], times))  # The first usually settle it.


def doubt_about(times: NDArray[np.float64], unit: str | None, *, is_named: bool) -> Doubt | None:
    """Say why bare times may not count `unit`, and return the units to choose from, the likeliest first.

    `is_named` says that the unit is in the column's name. That weighs more than a format's habit.
    """
    earliest, span = float(times.min()), float(np.ptp(times))
    unix, is_whole = unix_unit(earliest), _are_multiples(times, 1)
    is_serial = _EXCEL_DAYS[0] <= earliest < _EXCEL_DAYS[1] - span and span < _MOST_DAYS and not is_whole
    if unit is None:
        likely = unix or ("d" if is_serial else None)
        hint = f"; as a {'Unix time' if unix else 'spreadsheet date'}, it counts {likely}" if likely else ""
        return f"a bare number whose unit is unknown{hint}", list(dict.fromkeys([likely or "s", *UNITS_S]))
    if unix:
        problem = f"which looks like a Unix time in {unix}, though the column counts {unit}"
        return None if unix == unit else (problem, [unix, unit])
    if is_serial and unit != "d" and (not is_named or span < 10):
        return f"which looks like a spreadsheet's date, though the column counts {unit}", ["d", unit]
    if not span or _are_multiples(times, 10):  # Round numbers were typed, by someone who knew the unit.
        return None
    span_s = span * UNITS_S[unit]
    gap_s, is_long = span_s / (len(times) - 1), len(times) >= _FEWEST_TO_JUDGE
    pace = f"but as {unit} the {len(times):,} requests would come in {plain_number(span_s)} s"
    if UNITS_S[unit] < 1:
        is_hasty = span_s < 1 or gap_s < 0.002 or (gap_s < 0.02 and span_s < 60)
        if is_named and is_long and span_s < 1:
            return pace, ["s", unit]
        if not is_named and not is_whole:
            return f"and the times have fractions, where this format counts whole {unit}", ["s", unit]
        if not is_named and is_hasty:
            return pace, ["s", unit]
    elif unit == "s" and is_whole and gap_s > 100 and (is_long or not is_named):
        return pace, ["ms", "s", "us"]
    return None
