"""Turns a column of dates and times into moments, refusing what could mean two things.

Unless they are in ISO 8601, each cell is cut into its hour, such as `16/11/2023 6 PM +01:00`, and the time
past it. A long trace has few hours, so only those go to pandas' general parser, which is slow.
"""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hwbed.core.io.tables.number_column import FieldError, unexpected
from hwbed.core.io.tables.text_column import Texts

DATE_ORDERS = {"day-first": "{2}-{1}-{0}", "month-first": "{2}-{0}-{1}", "year-first": "{0}-{1}-{2}"}
_EXAMPLE = "2023-11-16 18:15:46.68"
_EXPECTED = f"a date and time, like {_EXAMPLE}"
_CELL = (
    r"(?s)^(?P<head>[^:]{0,56}\d{4}:\d\d|[^:]{1,60}):(?P<minutes>[0-5]\d)"
    r"(?::(?P<rest>(?:[0-5]\d|60)(?:[.,]\d+)?))?(?P<tail>(?:[^\d:.,].{0,60})?)$"
)
_COMPACT = re.compile(r"20\d{6}(?:[T_ -]?\d{4}(?:\d\d(?:\d{3}|\d{6}|\.\d{1,9})?)?Z?)?")
_HOUR = re.compile(r"(.*?)[\s,T_:@-]*(?:at )?(?<!\d)(\d\d?)", re.DOTALL)
_NUMERIC_DATE = re.compile(r"(?<![\d/.:-])(\d\d?)[/. -] ?(\d\d?)[/. -] ?(\d{4}|\d\d)(?![\d:])")
_HAS_YEAR = re.compile(r"(?<![+\d])(?<!\s-)\d{4}|\d\W[A-Za-z]{3,}\W\d\d|[A-Za-z]{3} \d\d?, \d\d")
_OFFSET = re.compile(r"[+-]\d\d?(?::?\d\d)?(?!\d)")
_ZONE_NAME = re.compile(r"\(.*\)|\[.*\]|(?<![A-Za-z])(?![AP]M\b)(?:Z|[A-Z]{3,5})\b")


class DoubtfulOrder(FieldError):
    """Dates such as 01/02/2024, in a column that does not show their order."""

    def __init__(self, row: int, text: str, orders: Sequence[str]) -> None:
        parts = " or the ".join(order.removesuffix("-first") for order in orders)
        super().__init__(row, f"is '{text}': is the {parts} first?")
        self.orders = orders


def is_timestamp(text: str) -> bool:
    return re.search(r"\d[^:]*\D\d\d?:\d\d", text[:80]) is not None


def moments(texts: Texts, order: str | None = None) -> "pd.DatetimeIndex":
    """Return the times, in UTC if they have offsets. `order` is for dates that do not show theirs."""
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):  # ISO 8601, which most logs use
            if len(texts[0]) > len("2023-11-16 18"):
                pa.array(texts[:1]).cast(pa.timestamp("ns", zone))
                return pd.DatetimeIndex(pa.array(texts).cast(pa.timestamp("ns", zone)).to_pandas())
    cells = pc.extract_regex(pa.array(texts), _CELL)
    if cells.null_count:
        row = pc.index(cells.is_null(), True).as_py()
        if re.fullmatch(r"\d\d?:\d\d[.,]\d+", texts[row]):
            raise _dateless(row, texts)
        raise unexpected(row, texts[row], _EXPECTED)
    parts = (
        pa.table({"cell": cells}).flatten().rename_columns(["head", "minutes", "rest", "tail"]).to_pandas()
    )
    hour_of, hours = pd.MultiIndex.from_frame(parts[["head", "tail"]]).factorize()
    first_rows = np.unique(hour_of, return_index=True)[1]
    starts_s, has_offsets = _starts_s(list(hours), first_rows.tolist(), texts, order)
    if np.abs(starts_s).max() > 9e9:
        row = int(first_rows[np.abs(starts_s).argmax()])
        raise FieldError(row, f"is '{texts[row]}', centuries from now. Check the year.")
    past_s = 60 * parts["minutes"].astype(float) + ("0" + parts["rest"].str.replace(",", ".")).astype(float)
    past_ns = np.rint(1e9 * past_s.to_numpy()).astype(np.int64)
    times = pd.DatetimeIndex(past_ns + (starts_s.astype(np.int64) * 10**9)[hour_of])
    return times.tz_localize("UTC") if has_offsets else times


def compact_moments(texts: Texts) -> "pd.DatetimeIndex | None":
    """Return the times if every cell is a date of this century with no separators, as 20231116181546 is."""
    if not _COMPACT.fullmatch(texts[0]) or not texts.str.fullmatch(_COMPACT.pattern).all():
        return None
    digits = texts.str.replace(r"\D", "", regex=True).str.ljust(len("20231116181546") + 1, "0")
    times = pd.to_datetime(digits.str[:14] + "." + digits.str[14:], format="%Y%m%d%H%M%S.%f", errors="coerce")
    return None if times.isna().any() else pd.DatetimeIndex(times)


def _dateless(row: int, texts: Texts) -> FieldError:
    return FieldError(row, f"is '{texts[row]}', which has no date with a year. Write it like {_EXAMPLE}.")


def _starts_s(
    hours: Sequence[tuple[str, str]], rows: Sequence[int], texts: Texts, order: str | None
) -> tuple[NDArray[np.float64], bool]:
    """Return when each hour starts, in seconds since 1970, and whether they name their zone.

    `rows` are where the hours first appear.
    """
    written, zones = [], []
    for (head, tail), row in zip(hours, rows, strict=True):
        if not (parts := _HOUR.fullmatch(head)):
            raise unexpected(row, texts[row], _EXPECTED)
        if not (_NUMERIC_DATE.search(parts[1]) or _HAS_YEAR.search(f"{parts[1]} {tail}")):
            raise _dateless(row, texts)
        # A zone's name is dropped, which is right if there is an offset, or all have the same name.
        name = found[0] if (found := _ZONE_NAME.search(tail)) else ""
        zones.append("UTC" if _OFFSET.search(tail) or name in ("Z", "GMT") else name)
        if zones[-1] != zones[0]:
            problem = f"is '{texts[row]}', and '{texts[0]}' above: their time zones cannot be compared."
            raise FieldError(row, f"{problem} Give every time an offset, such as +01:00, or none.")
        written.append(f"{parts[1]} {int(parts[2]):02}:00:00 {_ZONE_NAME.sub('', tail)}".strip())

    dated = [at for at, text in enumerate(written) if _NUMERIC_DATE.search(text)]
    orders = [order] if order else list(DATE_ORDERS)[: 3 if dated else 1]
    readings = {each: _parsed([_in_order(text, each) for text in written]) for each in orders}
    valid = {each: times - times.min() for each, times in readings.items() if not np.isnan(times).any()}
    if not valid:
        row = rows[max(int(np.isnan(times).argmax()) for times in readings.values())]
        raise unexpected(row, texts[row], f"a {order} date and time" if order and dated else _EXPECTED)
    chosen = next(iter(valid.values()))
    # Most two-digit years could be days. That is worth a question only if it makes the trace shorter.
    rivals = [
        each
        for each, times in valid.items()
        if not np.array_equal(times, chosen) and (each != "year-first" or times.max() < chosen.max())
    ]
    if rivals:
        raise DoubtfulOrder(rows[dated[0]], texts[rows[dated[0]]], [next(iter(valid)), *rivals])
    return readings[next(iter(valid))], bool(zones[0])


def _in_order(text: str, order: str) -> str:
    if not (date := _NUMERIC_DATE.search(text)):
        return text
    year, month, day = DATE_ORDERS[order].format(*date.groups()).split("-")
    if int(month) > 12 or len(day) > 2:  # The parser would swap them.
        return ""
    century = "" if len(year) == 4 else "19" if int(year) >= 69 else "20"
    return f"{text[: date.start()]}{century}{year:0>2}-{month:0>2}-{day:0>2}{text[date.end() :]}"


def _parsed(texts: Sequence[str]) -> NDArray[np.float64]:
    """Return seconds since 1970, and NaN for what is no time."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about formats that pandas then parses one by one
        times = pd.to_datetime(pd.Series(texts, dtype=object), format="mixed", utc=True, errors="coerce")
    stamps = times.dt.tz_localize(None).to_numpy("datetime64[s]")
    swapped = [re.search(r"\d{4}[/.-](1[3-9]|[2-9]\d)[/.-]", text) is not None for text in texts]
    return np.where(np.isnat(stamps) | swapped, np.nan, stamps.astype(np.int64))
