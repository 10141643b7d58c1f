"""Trace files, recognised by their columns."""

import functools
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import SerializerFunctionWrapHandler, model_serializer

from hwbed.core import timestamps
from hwbed.core.documents import Document
from hwbed.core.errors import InputError, suggest
from hwbed.core.fields import DECIMAL_MARKS
from hwbed.core.settings import FileSetting, Settings, Sources, one_of, validate
from hwbed.core.tables import DecimalMark, Layout, Table, is_numeric, plain_name, read_table, value_text
from hwbed.sim import time_columns
from hwbed.sim.prefixes import Prefixes
from hwbed.sim.time_columns import UNITS_S
from hwbed.sim.traffic import LATEST_S, Traffic

_IDS = "hash_ids"
_MISSING = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "nil", "-", "--", "?", ".", "\\n"}
_NO_TIMES = "none"
# Each layout names its input and output columns, then its time column. The value is the unit of
# a bare number in that column; Azure has dates alone.
_TIME_UNITS = {
    Layout("hwbed", ("input_tokens", "output_tokens"), ("arrival_s", _IDS), (_IDS,)): "s",
    Layout("Azure", ("ContextTokens", "GeneratedTokens"), ("TIMESTAMP",)): None,
    Layout("Mooncake", ("input_length", "output_length"), ("timestamp", _IDS), (_IDS,)): "ms",
    Layout("BurstGPT", ("Request tokens", "Response tokens"), ("Timestamp",)): "s",
    Layout("Vidur", ("num_prefill_tokens", "num_decode_tokens"), ("arrived_at",)): "s",
}


class _Reading(Settings):
    """What a file may leave open. Reading it says when one of these is needed."""

    time_column: str | None = None
    """The column of arrival times, or `none` to use no times. By default, found by its name."""
    time_unit: Annotated[str, one_of("unit", *UNITS_S)] | None = None
    """What a bare number in that column counts: ns, us, ms, s, min, h or d."""
    date_order: Annotated[str, one_of("order", *timestamps.DATE_ORDERS)] | None = None
    """For dates such as 01/02/24: day-first, month-first or year-first."""
    decimal_mark: DecimalMark | None = None
    """For numbers such as 1.234: point or comma. The other is then the thousands mark."""


class Trace(_Reading):
    """A path, or `file` and how to read it."""

    shorthand: ClassVar[str] = "file"

    file: FileSetting
    """The trace's path."""

    @classmethod
    def completed(cls, data: dict[str, Any], sources: Sources) -> dict[str, Any]:
        """An absent file is blamed on `trace`, since `file` is seldom written."""
        file = data.get("file")
        return data | {"file": sources.record(sources.path(file))} if isinstance(file, str | Path) else data

    @model_serializer(mode="wrap")
    def _as_written(self, whole: SerializerFunctionWrapHandler) -> Any:
        return whole(self) if self.model_fields_set - {"file"} else str(self.file.path)


def read_trace(
    path: str | Path,
    *,
    time_column: str | None = None,
    time_unit: str | None = None,
    date_order: str | None = None,
    decimal_mark: str | None = None,
) -> Traffic:
    """Read an Azure, Mooncake, BurstGPT, Vidur or hwbed trace.

    Requests come back in order of time, ties in file order, and the first arrives at 0. The
    keywords settle what a file leaves open, and an `InputError` says when one is needed.
    """
    given = dict(zip(_Reading.model_fields, (time_column, time_unit, date_order, decimal_mark), strict=True))
    return _read(Path(path), validate(_Reading, Document(given)), timed=True)


@functools.lru_cache(maxsize=4)
def recorded_trace(trace: Trace, *, timed: bool) -> Traffic:
    """Read a trace once for all the cells that replay it. Unless `timed`, its times only give the order."""
    return _read(trace.file.path, trace, timed=timed)


def _read(path: Path, reading: _Reading, *, timed: bool) -> Traffic:
    inputs, outputs, times, prefixes = _columns(path, reading, timed)  # The file's text is freed here.
    if times is not None and (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        inputs, outputs, times, prefixes = (
            inputs[order],
            outputs[order],
            times[order],
            prefixes and prefixes[order],
        )
    return Traffic(inputs, outputs, arrival_s=times if timed else None, prefixes=prefixes)


def _columns(
    path: Path, reading: _Reading, timed: bool
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.float64] | None, Prefixes | None]:
    chosen: list[str] = []

    def other_time_column(layout: Layout, first: Mapping[str, str]) -> list[str]:
        chosen.extend(_other_time_column(layout, first, reading.time_column, timed))
        return chosen

    table = read_table(path, list(_TIME_UNITS), other_time_column).with_mark(
        reading.decimal_mark, _remedy("decimal_mark", *DECIMAL_MARKS)
    )
    inputs, outputs = (table.counts(column) for column in table.layout.required)
    time, times = (*chosen, table.layout.optional[0])[0], None
    if time in table.columns and (chosen or plain_name(reading.time_column or "") != _NO_TIMES):
        unit = time_columns.unit_in(time) if chosen else _TIME_UNITS[table.layout]
        times = _times(table, time, unit, reading, timed)
    elif unused := [name for name in ("time_unit", "date_order") if getattr(reading, name)]:
        remedy = "Name one in `time_column`, or remove the setting."
        raise InputError(f"`{unused[0]}` is set, and there is no time column. {remedy}", where=str(path))
    prefixes = Prefixes(map(_ids, table.columns[_IDS])) if _IDS in table.columns else None
    return inputs, outputs, times, prefixes


def _remedy(setting: str, *choices: str) -> str:
    listed = " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
    return f"Set `{setting}` to {listed}, as in `trace: {{file: FILE, {setting}: {choices[0]}}}`."


def _other_time_column(layout: Layout, first: Mapping[str, str], named: str | None, timed: bool) -> list[str]:
    """Return the time column, if it is not the layout's own. One that may be it is never passed over."""
    own = plain_name(layout.optional[0])
    if named is not None:
        found = [named] if named in first else [n for n in first if plain_name(n) == plain_name(named)]
        if not found and plain_name(named) != _NO_TIMES:
            raise InputError(f"`time_column` is '{named}', and there is none. {suggest(named, first)}")
        return [name for name in found[:1] if plain_name(name) != own]
    if own in map(plain_name, first):
        return []
    if len(plain := list(filter(time_columns.names_arrivals, first))) == 1:
        return plain
    if timed and (
        maybe := plain or [n for n, text in first.items() if time_columns.may_be_arrivals(n, text)]
    ):
        remedy = _remedy("time_column", *maybe, _NO_TIMES)
        raise InputError(f"does {' or '.join(maybe)} hold the arrival times? {remedy}")
    return []


def _times(
    table: Table, column: str, unit: str | None, reading: _Reading, timed: bool
) -> NDArray[np.float64]:
    """Return seconds since the earliest. `unit` is what the format or the column's name says."""
    stored = table.columns[column]
    if (kind := stored.dtype.kind if isinstance(stored, np.ndarray) else "") in ("M", "m"):
        if (missing := np.isnat(stored)).any():
            raise table.error(column, int(missing.argmax()), "is missing. Fill it in, or delete the row.")
        times = np.asarray((stored - stored.min()) / np.timedelta64(1, "s"))
    elif not is_numeric(stored) and re.search(r"\d:\d|\d[/-]\w+[/-]\d", value_text(stored[0])):
        with table.blamed(column):
            try:
                times = timestamps.seconds(table.texts(column), reading.date_order)
            except timestamps.DoubtfulOrder as error:
                error.problem += f" {_remedy('date_order', *error.orders)}"
                raise
    else:
        times = table.numbers(column)
        if not kind and re.fullmatch(r"\d[.,]\d{1,5}E\+(09|1\d)", stored[0]):
            problem = f"is {stored[0]}: a spreadsheet has rounded it. Save the column with all its digits."
            raise table.error(column, 0, problem)
        if not timed:
            return times
        row = int(times.argmin())
        if not reading.time_unit and (doubt := time_columns.doubt_about(times[row], unit)):
            raise table.error(column, row, f"is {stored[row]}, {doubt[0]}. {_remedy('time_unit', *doubt[1])}")
        times -= times[row]
        times *= UNITS_S[reading.time_unit or unit or ""]
    if timed and times.max() > LATEST_S:
        problem = "is over 30 years after the first. Check it, and the trace's `time_unit`."
        raise table.error(column, int(times.argmax()), problem)
    return times


def _ids(cell: object) -> list[str]:
    """A mark for a missing value ends the list. As an id, it would make unlike prompts alike."""
    text = " ".join(map(str, cell)) if isinstance(cell, np.ndarray) else value_text(cell)
    ids = re.findall(r"[^\s,;|\[\](){}'\"]+", text)
    return list(itertools.takewhile(lambda each: each.lower() not in _MISSING, ids))
