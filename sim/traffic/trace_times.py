"""Finds a trace's column of arrival times, and reads it as seconds."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.errors import InputError, suggest
from hwbed.core.io.tables import timestamps
from hwbed.core.io.tables.reader import Layout, Table, is_numeric, plain_name, value_text
from hwbed.sim.traffic import clocks, time_columns
from hwbed.sim.traffic.reading import Reading, setting_remedy
from hwbed.sim.traffic.requests import LATEST_S
from hwbed.sim.traffic.time_columns import UNITS_S

NO_TIMES = "none"
UNIX = "Unix time"


class Times(NamedTuple):
    since_first_s: NDArray[np.float64]
    origin_s: float = 0.0
    """The clock's reading at the first."""


def other_time_column(layout: Layout, first: Mapping[str, str], named: str | None, timed: bool) -> list[str]:
    """Return the time column, if it is not the layout's own. One that may be it is never passed over."""
    own = plain_name(layout.optional[0])
    if named is not None:
        found = [named] if named in first else [n for n in first if plain_name(n) == plain_name(named)]
        if not found and plain_name(named) != NO_TIMES:
            raise InputError(f"`time_column` is '{named}', and there is none. {suggest(named, first)}")
        return [name for name in found[:1] if plain_name(name) != own]
    if any(own in (plain_name(name), plain_name(name.rpartition(".")[2])) for name in first):
        return []
    if len(plain := list(filter(time_columns.names_arrivals, first))) == 1:
        return plain
    if timed and (
        maybe := plain or [n for n, text in first.items() if time_columns.may_be_arrivals(n, text)]
    ):
        remedy = setting_remedy("time_column", *maybe, NO_TIMES)
        raise InputError(f"does {' or '.join(maybe)} hold the arrival times? {remedy}")
    return []


def times_in(table: Table, column: str, usual_unit: str | None, reading: Reading, timed: bool) -> Times:
    stored = table.columns[column]
    kind = stored.dtype.kind if isinstance(stored, np.ndarray) else ""
    if kind in ("M", "m") and (missing := np.isnat(stored)).any():
        raise table.error(column, int(missing.argmax()), "is missing. Fill it in, or delete the row.")
    if kind == "m":
        times = Times((stored - stored.min()) / np.timedelta64(1, "s"))
    elif (moments := _moments(table, column, reading)) is not None:
        times = _since_first(table, column, moments, reading, timed)
    elif reading.time_zone:
        raise table.error(column, 0, f"is {stored[0]}, which is no local time. Remove `time_zone`.")
    else:
        times = _counted(table, column, usual_unit, reading, timed)
    if timed and times.since_first_s.max() > LATEST_S:
        problem = "is over 30 years after the first. Check it, and the trace's `time_unit`."
        raise table.error(column, int(times.since_first_s.argmax()), problem)
    return times


def _moments(table: Table, column: str, reading: Reading) -> "pd.DatetimeIndex | None":
    """Return the column's dates and times, or None if it holds bare numbers."""
    stored = table.columns[column]
    if isinstance(stored, np.ndarray) and stored.dtype.kind == "M":
        return pd.DatetimeIndex(stored)
    first = value_text(stored[0])
    if not is_numeric(stored) and re.search(r"\d:\d|\d[/-]\w+[/-]\d", first):
        with table.blamed(column):
            try:
                return timestamps.moments(table.texts(column), reading.date_order)
            except timestamps.DoubtfulOrder as error:
                error.problem += f" {setting_remedy('date_order', *error.orders)}"
                raise
    if reading.time_unit or not re.match(r"20\d{6}", first):
        return None
    return timestamps.compact_moments(table.texts(column))


def _since_first(
    table: Table, column: str, moments: "pd.DatetimeIndex", reading: Reading, timed: bool
) -> Times:
    stored = table.columns[column]
    if moments.tz is None and reading.time_zone:
        moments = clocks.localized(moments, reading.time_zone)
        if (skipped := moments.isna()).any():
            row = int(skipped.argmax())
            raise table.error(column, row, f"is '{stored[row]}', a time that {reading.time_zone} skips.")
    elif moments.tz is None and timed:
        for row, zone in clocks.zones_going_back(moments):
            problem = f"steps back to '{stored[row]}', in the hour that repeats when summer time ends."
            raise table.error(
                column, row, f"{problem} {setting_remedy('time_zone', zone, 'your own', 'UTC')}"
            )
    first = moments.min()
    return Times(np.asarray((moments - first) / pd.Timedelta(seconds=1)), first.timestamp())


def _counted(table: Table, column: str, usual_unit: str | None, reading: Reading, timed: bool) -> Times:
    """Read a column of bare numbers. `usual_unit` is what the format says that they count."""
    stored, times = table.columns[column], table.numbers(column)
    if not is_numeric(stored) and re.fullmatch(r"\d[.,]\d{1,5}E\+(09|1\d)", value_text(stored[0])):
        problem = f"is {stored[0]}: a spreadsheet has rounded it. Save the column with all its digits."
        raise table.error(column, 0, problem)
    if not timed:
        return Times(times)
    row, named = int(times.argmin()), time_columns.unit_in(column)
    earliest = float(times[row])
    unit = reading.time_unit or named or usual_unit
    if unit == UNIX:
        unit = time_columns.unix_unit(earliest)
    if not reading.time_unit and (doubt := time_columns.doubt_about(times, unit, is_named=bool(named))):
        raise table.error(
            column, row, f"is {stored[row]}, {doubt[0]}. {setting_remedy('time_unit', *doubt[1])}"
        )
    unit_s = UNITS_S[unit or ""]
    times -= earliest
    times *= unit_s
    return Times(clocks.unblurred(times) if unit == "d" else times, earliest * unit_s)
