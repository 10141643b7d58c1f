"""Trace files, recognised by their columns."""

import functools
import itertools
import re
import zoneinfo
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import AfterValidator, SerializerFunctionWrapHandler, model_serializer, model_validator

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, suggest
from hwbed.core.io.documents import Document
from hwbed.core.io.tables import timestamps
from hwbed.core.io.tables.number_column import DECIMAL_MARKS
from hwbed.core.io.tables.reader import (
    DecimalMark,
    Layout,
    Table,
    UnknownColumns,
    is_numeric,
    plain_name,
    read_table,
    value_text,
)
from hwbed.core.settings import FileSetting, Settings, Sources, one_of, validate
from hwbed.sim.traffic import clocks, time_columns
from hwbed.sim.traffic.conversations import recorded_conversations
from hwbed.sim.traffic.prefixes import Prefixes
from hwbed.sim.traffic.requests import LATEST_S, Traffic
from hwbed.sim.traffic.time_columns import UNITS_S

_IDS = "hash_ids"
_MISSING = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "nil", "-", "--", "?", ".", "...", "\\n"}
_NO_TIMES = "none"
_UNIX = "Unix time"
_AIPERF_LENGTHS = ("input_sequence_length.value", "output_sequence_length.value")


class _Format(NamedTuple):
    unit: str | None
    """What a bare number in its time column counts."""
    tokens_per_id: int = 512


def _layout(name: str, lengths: tuple[str, ...], time: str, *, has_ids: bool = False) -> Layout:
    ids = (_IDS,) if has_ids else ()
    return Layout(name, lengths, (time, *ids), ids, is_log=True)


# The first whose columns a file has is taken.
_FORMATS = {
    _layout("OpenAI Responses", ("usage.input_tokens", "usage.output_tokens"), "created_at"): _Format(_UNIX),
    _layout("hwbed", ("input_tokens", "output_tokens"), "arrival_s", has_ids=True): _Format("s"),
    _layout("Azure", ("ContextTokens", "GeneratedTokens"), "TIMESTAMP"): _Format(None),
    _layout("Mooncake", ("input_length", "output_length"), "timestamp", has_ids=True): _Format("ms"),
    _layout("BurstGPT", ("Request tokens", "Response tokens"), "Timestamp"): _Format("s"),
    _layout("Vidur", ("num_prefill_tokens", "num_decode_tokens"), "arrived_at"): _Format("s"),
    _layout("OpenAI", ("prompt_tokens", "completion_tokens"), "created"): _Format(_UNIX),
    _layout("AIPerf", _AIPERF_LENGTHS, "request_start_ns"): _Format("ns"),
}
_BAILIAN = _Format("s", tokens_per_id=16)
"""Alibaba's traces have Mooncake's columns, and are told by their `parent_chat_id`."""


def _known_zone(name: str) -> str:
    if name not in zoneinfo.available_timezones():
        raise InputError(f"unknown time zone '{name}'. Give a name such as Europe/Berlin, or UTC.")
    return name


class _Reading(Settings):
    """What a file may leave open. Reading it says when one of these is needed."""

    input_column: str | None = None
    """With `output_column`, the columns of token counts in a log of no known format."""
    output_column: str | None = None
    time_column: str | None = None
    """The column of arrival times, or `none` to use no times. By default, found by its name."""
    time_unit: Annotated[str, one_of("unit", *UNITS_S)] | None = None
    """What a bare number in that column counts: ns, us, ms, s, min, h or d."""
    date_order: Annotated[str, one_of("order", *timestamps.DATE_ORDERS)] | None = None
    """For dates such as 01/02/24: day-first, month-first or year-first."""
    decimal_mark: DecimalMark | None = None
    """For numbers such as 1.234: point or comma. The other is then the thousands mark."""
    time_zone: Annotated[str, AfterValidator(_known_zone)] | None = None
    """For local times that cross a change of the clocks, such as Europe/Berlin. UTC takes them as written."""
    conversation_column: str | None = None
    """A column of conversation or session ids, whose requests are then turns. It replaces `hash_ids`."""
    keep_bursts: bool = False
    """Send requests that share a time at one instant. By default they are spread over the clock's tick."""

    @model_validator(mode="after")
    def _has_both_columns(self) -> Self:
        if (self.input_column is None) != (self.output_column is None):
            missing = "input_column" if self.input_column is None else "output_column"
            raise InputError("give `input_column` and `output_column` together.", key=(missing,))
        if self.input_column and plain_name(self.input_column) == plain_name(self.output_column or ""):
            raise InputError("this is the `input_column` too.", key=("output_column",))
        return self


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


@dataclass(frozen=True)
class Recorded:
    """A trace's requests, at their times as written."""

    traffic: Traffic
    tick_s: float = 0.0
    """The step of a clock that is too coarse to replay as it is."""
    conversations: NDArray[np.int64] | None = None
    """A number for each request's conversation, or -1 if it has none."""

    def replayed(self, rng: np.random.Generator, count: int | None = None) -> Traffic:
        """Return the first `count` requests, spread within their ticks, and grouped by any conversations."""
        first = self._spread(rng, count)
        return (
            first if self.conversations is None else recorded_conversations(first, self.conversations[:count])
        )

    def _spread(self, rng: np.random.Generator, count: int | None) -> Traffic:
        first, times = self.traffic[:count], self.traffic.arrival_s
        if not self.tick_s or times is None:
            return first
        # The last tick is shared with the requests that are left out.
        times = times[: np.searchsorted(times, times[len(first) - 1], side="right")]
        note = (
            f"The trace's clock ticks every {round(self.tick_s, 2):,g} s, so requests that share a time are "
            "spread at random over that tick. If they really came at one instant, set the trace's "
            "`keep_bursts` to true."
        )
        return Traffic(
            first.input_tokens,
            first.output_tokens,
            arrival_s=clocks.spread(times, self.tick_s, rng)[: len(first)],
            prefixes=first.prefixes,
            notes=[note],
        )


def read_trace(
    path: str | Path,
    *,
    input_column: str | None = None,
    output_column: str | None = None,
    time_column: str | None = None,
    time_unit: str | None = None,
    date_order: str | None = None,
    decimal_mark: str | None = None,
    time_zone: str | None = None,
    conversation_column: str | None = None,
    keep_bursts: bool = False,
    seed: int = 0,
) -> Traffic:
    """Read a trace or a usage log, from a file or a folder of Parquet files.

    Requests come back in order of time, ties in file order, and the first arrives at 0. Those that share a
    coarse clock's tick are spread over it, by `seed`, and the traffic's `notes` say so. The other keywords
    settle what a file leaves open, and an `InputError` says when one is needed.
    """
    require_count("seed", seed, least=0)
    given = {
        "input_column": input_column,
        "output_column": output_column,
        "time_column": time_column,
        "time_unit": time_unit,
        "date_order": date_order,
        "decimal_mark": decimal_mark,
        "time_zone": time_zone,
        "conversation_column": conversation_column,
        "keep_bursts": keep_bursts,
    }
    recorded = _read(Path(path), validate(_Reading, Document(given)), timed=True)
    return recorded.replayed(np.random.default_rng(seed))


@functools.lru_cache(maxsize=4)
def recorded_trace(trace: Trace, *, timed: bool) -> Recorded:
    """Read a trace once for all the cells that replay it. Unless `timed`, its times only give the order."""
    return _read(trace.file.path, trace, timed=timed)


class _Times(NamedTuple):
    since_first_s: NDArray[np.float64]
    origin_s: float = 0.0
    """The clock's reading at the first."""


def _read(path: Path, reading: _Reading, *, timed: bool) -> Recorded:
    inputs, outputs, clock, prefixes, labels = _columns(path, reading, timed)  # This frees the file's text.
    times = None if clock is None else clock.since_first_s
    if times is not None and (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        inputs, outputs, times = inputs[order], outputs[order], times[order]
        prefixes = prefixes and prefixes[order]
        labels = None if labels is None else labels[order]
    traffic = Traffic(inputs, outputs, arrival_s=times if timed else None, prefixes=prefixes)
    if clock is None or traffic.arrival_s is None or reading.keep_bursts:
        return Recorded(traffic, conversations=labels)
    return Recorded(traffic, clocks.tick_of(traffic.arrival_s, clock.origin_s), labels)


def _formats(reading: _Reading) -> dict[Layout, _Format]:
    if reading.input_column is None or reading.output_column is None:
        return _FORMATS
    lengths = (reading.input_column, reading.output_column)
    return {_layout("as named", lengths, "arrival_s", has_ids=True): _Format(_UNIX)}


def _columns(
    path: Path, reading: _Reading, timed: bool
) -> tuple[NDArray[np.int32], NDArray[np.int32], _Times | None, Prefixes | None, NDArray[np.int64] | None]:
    chosen: list[str] = []
    labelled: list[str] = []
    names: set[str] = set()

    def other_columns(layout: Layout, first: Mapping[str, str]) -> list[str]:
        chosen[:] = _other_time_column(layout, first, reading.time_column, timed)
        names.update(map(plain_name, first))
        if reading.conversation_column is not None:
            labelled[:] = [_conversation_column(first, reading.conversation_column)]
        return [*chosen, *labelled]

    has_mark = reading.decimal_mark is not None
    formats = {replace(layout, is_all_text=has_mark): kind for layout, kind in _formats(reading).items()}
    try:
        table = read_table(path, list(formats), other_columns)
    except UnknownColumns as error:
        remedy = "Name any other two, as in `trace: {file: FILE, input_column: in, output_column: out}`."
        message = error.message if reading.input_column else f"{error.message} {remedy}"
        raise InputError(message, where=error.where) from None
    table = table.with_mark(reading.decimal_mark, _remedy("decimal_mark", *DECIMAL_MARKS))
    kind = _BAILIAN if table.layout.name == "Mooncake" and "parentchatid" in names else formats[table.layout]
    inputs, outputs = (table.counts(column) for column in table.layout.required)
    time, times = (*chosen, table.layout.optional[0])[0], None
    if time in table.columns and (chosen or plain_name(reading.time_column or "") != _NO_TIMES):
        is_usual = not chosen or kind.unit == _UNIX
        times = _times(table, time, kind.unit if is_usual else None, reading, timed)
    elif unused := [name for name in ("time_unit", "date_order", "time_zone") if getattr(reading, name)]:
        remedy = "Name one in `time_column`, or remove the setting."
        raise InputError(f"`{unused[0]}` is set, and there is no time column. {remedy}", where=str(path))
    if labelled:
        return inputs, outputs, times, None, _labels(table, labelled[0])
    if _IDS not in table.columns:
        return inputs, outputs, times, None, None
    prefixes = Prefixes(map(_ids, table.columns[_IDS]), tokens_per_id=kind.tokens_per_id)
    return inputs, outputs, times, prefixes, None


def _conversation_column(first: Mapping[str, str], named: str) -> str:
    """The name may be the end of a nested column's, as session_num is of metadata.session_num."""
    alike = [name for name in first if plain_name(name) == plain_name(named)]
    nested = [name for name in first if plain_name(name.rpartition(".")[2]) == plain_name(named)]
    found = [named] if named in first else alike or nested
    if not found:
        raise InputError(f"`conversation_column` is '{named}', and there is none. {suggest(named, first)}")
    if len(found) > 1:
        raise InputError(f"`conversation_column` could be {' or '.join(found)}. Give the whole name.")
    return found[0]


def _labels(table: Table, column: str) -> NDArray[np.int64]:
    """A mark for a missing value is -1. As an id, it would join unrelated requests."""
    if column not in table.columns:  # A JSON file's column of nulls is dropped.
        return np.full(len(table.lines), -1)
    texts = table.texts(column).str.strip()
    return np.asarray(pd.factorize(texts.mask(texts.str.lower().isin({"", *_MISSING})))[0], np.int64)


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
    if any(own in (plain_name(name), plain_name(name.rpartition(".")[2])) for name in first):
        return []
    if len(plain := list(filter(time_columns.names_arrivals, first))) == 1:
        return plain
    if timed and (
        maybe := plain or [n for n, text in first.items() if time_columns.may_be_arrivals(n, text)]
    ):
        remedy = _remedy("time_column", *maybe, _NO_TIMES)
        raise InputError(f"does {' or '.join(maybe)} hold the arrival times? {remedy}")
    return []


def _times(table: Table, column: str, usual_unit: str | None, reading: _Reading, timed: bool) -> _Times:
    stored = table.columns[column]
    kind = stored.dtype.kind if isinstance(stored, np.ndarray) else ""
    if kind in ("M", "m") and (missing := np.isnat(stored)).any():
        raise table.error(column, int(missing.argmax()), "is missing. Fill it in, or delete the row.")
    if kind == "m":
        times = _Times((stored - stored.min()) / np.timedelta64(1, "s"))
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


def _moments(table: Table, column: str, reading: _Reading) -> "pd.DatetimeIndex | None":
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
                error.problem += f" {_remedy('date_order', *error.orders)}"
                raise
    if reading.time_unit or not re.match(r"20\d{6}", first):
        return None
    return timestamps.compact_moments(table.texts(column))


def _since_first(
    table: Table, column: str, moments: "pd.DatetimeIndex", reading: _Reading, timed: bool
) -> _Times:
    stored = table.columns[column]
    if moments.tz is None and reading.time_zone:
        moments = clocks.localized(moments, reading.time_zone)
        if (skipped := moments.isna()).any():
            row = int(skipped.argmax())
            raise table.error(column, row, f"is '{stored[row]}', a time that {reading.time_zone} skips.")
    elif moments.tz is None and timed:
        for row, zone in clocks.zones_going_back(moments):
            problem = f"steps back to '{stored[row]}', in the hour that repeats when summer time ends."
            raise table.error(column, row, f"{problem} {_remedy('time_zone', zone, 'your own', 'UTC')}")
    first = moments.min()
    return _Times(np.asarray((moments - first) / pd.Timedelta(seconds=1)), first.timestamp())


def _counted(table: Table, column: str, usual_unit: str | None, reading: _Reading, timed: bool) -> _Times:
    """Read a column of bare numbers. `usual_unit` is what the format says that they count."""
    stored, times = table.columns[column], table.numbers(column)
    if not is_numeric(stored) and re.fullmatch(r"\d[.,]\d{1,5}E\+(09|1\d)", value_text(stored[0])):
        problem = f"is {stored[0]}: a spreadsheet has rounded it. Save the column with all its digits."
        raise table.error(column, 0, problem)
    if not timed:
        return _Times(times)
    row, named = int(times.argmin()), time_columns.unit_in(column)
    earliest = float(times[row])
    unit = reading.time_unit or named or usual_unit
    if unit == _UNIX:
        unit = time_columns.unix_unit(earliest)
    if not reading.time_unit and (doubt := time_columns.doubt_about(times, unit, is_named=bool(named))):
        raise table.error(column, row, f"is {stored[row]}, {doubt[0]}. {_remedy('time_unit', *doubt[1])}")
    unit_s = UNITS_S[unit or ""]
    times -= earliest
    times *= unit_s
    return _Times(clocks.unblurred(times) if unit == "d" else times, earliest * unit_s)


def _ids(cell: object) -> list[str]:
    """A mark for a missing value ends the list. As an id, it would make unlike prompts alike."""
    text = " ".join(map(str, cell)) if isinstance(cell, np.ndarray) else value_text(cell)
    text = re.sub(r"[\w.]+\(|\w+=[\w.':]+", " ", text)  # as in np.int64(7) and array([7], dtype=int32)
    ids = re.findall(r"[^\s,;|\[\](){}'\"]+", text)
    return list(itertools.takewhile(lambda each: each.lower() not in _MISSING, ids))
