"""What a column's name and values say about arrival times and their unit."""

import re

from hwbed.core.timestamps import is_timestamp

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


def doubt_about(earliest: float, unit: str | None) -> tuple[str, list[str]] | None:
    """Say why bare times may not count `unit`, and return the units to choose from, the likeliest first."""
    unix = [each for each in ("s", "ms", "us", "ns") if _UNIX_S[0] <= earliest * UNITS_S[each] < _UNIX_S[1]]
    if unit is None:
        hint = f"; as a Unix time, it counts {unix[0]}" if unix else ""
        return f"a bare number whose unit is unknown{hint}", list(dict.fromkeys([*unix, *UNITS_S]))
    if unix and unix != [unit]:
        return f"which looks like a Unix time in {unix[0]}, though the column counts {unit}", [*unix, unit]
    return None
