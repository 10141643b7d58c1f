"""Trace files, recognised by their columns."""

import functools
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic import SerializerFunctionWrapHandler, model_serializer

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError, suggest
from hwbed.core.io.documents import Document
from hwbed.core.io.tables.number_column import DECIMAL_MARKS
from hwbed.core.io.tables.reader import (
    Layout,
    Table,
    UnknownColumns,
    plain_name,
    read_table,
    value_text,
)
from hwbed.core.io.tables.text_column import texts_of
from hwbed.core.settings import FileSetting, Sources, validate
from hwbed.sim.traffic import clocks, time_columns
from hwbed.sim.traffic.chats import first_fields
from hwbed.sim.traffic.conversations import recorded_conversations
from hwbed.sim.traffic.prefixes import Prefixes
from hwbed.sim.traffic.reading import Reading, setting_remedy
from hwbed.sim.traffic.requests import Traffic
from hwbed.sim.traffic.text_traces import UNKNOWN, count_text
from hwbed.sim.traffic.tokenizer import Tokenizer
from hwbed.sim.traffic.trace_times import NO_TIMES, UNIX, Times, other_time_column, times_in

NAME_A_TOKENIZER = (
    "Name one that is the same or close, as in `trace: {file: FILE, tokenizer: NAME}`: a Hugging Face id, "
    "or a folder with a tokenizer.json."
)
_IDS = "hash_ids"
_MISSING = {"nan", "na", "n/a", "#n/a", "<na>", "null", "none", "nil", "-", "--", "?", ".", "...", "\\n"}
_AIPERF_LENGTHS = ("input_sequence_length.value", "output_sequence_length.value")
_AIPERF_PHASES = ("metadata.benchmark_phase", "metadata.phase_kind")


class _Format(NamedTuple):
    unit: str | None
    """What a bare number in its time column counts."""
    tokens_per_id: int = 512


def _layout(name: str, lengths: tuple[str, ...], time: str, *, has_ids: bool = False) -> Layout:
    ids = (_IDS,) if has_ids else ()
    return Layout(name, lengths, (time, *ids), ids, is_log=True)


# The first whose columns a file has is taken.
_FORMATS = {
    _layout("OpenAI Responses", ("usage.input_tokens", "usage.output_tokens"), "created_at"): _Format(UNIX),
    _layout("hwbed", ("input_tokens", "output_tokens"), "arrival_s", has_ids=True): _Format("s"),
    _layout("Azure", ("ContextTokens", "GeneratedTokens"), "TIMESTAMP"): _Format(None),
    _layout("Mooncake", ("input_length", "output_length"), "timestamp", has_ids=True): _Format("ms"),
    _layout("BurstGPT", ("Request tokens", "Response tokens"), "Timestamp"): _Format("s"),
    _layout("Vidur", ("num_prefill_tokens", "num_decode_tokens"), "arrived_at"): _Format("s"),
    _layout("OpenAI", ("prompt_tokens", "completion_tokens"), "created"): _Format(UNIX),
    _layout("AIPerf", _AIPERF_LENGTHS, "request_start_ns"): _Format("ns"),
}
_BAILIAN = _Format("s", tokens_per_id=16)
"""Alibaba's traces have Mooncake's columns, and are told by their `parent_chat_id`."""


class Trace(Reading):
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
    caps: NDArray[np.int32] | None = None
    """Each request's `max_tokens`, or 0. Only text in which some requests have no answer has these."""
    by_column: bool = True
    """The conversations are those of `conversation_column`, and not the records of a text."""

    def replayed(
        self, rng: np.random.Generator, count: int | None = None, outputs: NDArray[np.int32] | None = None
    ) -> Traffic:
        """Return the first `count` requests, spread within their ticks, and grouped by any conversations.

        `outputs` are lengths for those that have no answer.
        """
        first = self._answered(self._spread(rng, count), outputs)
        if self.conversations is None:
            return first
        return recorded_conversations(first, self.conversations[:count], by_column=self.by_column)

    def _answered(self, first: Traffic, drawn: NDArray[np.int32] | None) -> Traffic:
        if self.caps is None or not (is_open := first.output_tokens == UNKNOWN).any():
            return first
        caps, notes = self.caps[: len(first)], list(first.notes)
        if drawn is not None:
            lengths = np.where(caps > 0, np.minimum(drawn, caps), drawn)
        elif caps[is_open].all():
            lengths = caps
            notes.append(
                f"{is_open.sum():,} of the trace's requests have no answer, and are taken to reach their "
                "`max_tokens`. Most real answers are shorter: give workload.output_tokens."
            )
        else:
            raise InputError(
                f"{(caps[is_open] == 0).sum():,} of the trace's requests have neither an answer nor "
                "`max_tokens`. Give their length here.",
                key=("workload", "output_tokens"),
            )
        outputs = np.where(is_open, lengths, first.output_tokens)
        return Traffic(
            first.input_tokens, outputs, arrival_s=first.arrival_s, prefixes=first.prefixes, notes=notes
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
            notes=[*first.notes, note],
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
    tokenizer: str | Path | None = None,
    seed: int = 0,
) -> Traffic:
    """Read a trace or a usage log, from a file or a folder of Parquet files.

    Requests come back in order of time, ties in file order, and the first arrives at 0. Those that share a
    coarse clock's tick are spread over it, by `seed`, and the traffic's `notes` say so. The other keywords
    settle what a file leaves open, and an `InputError` says when one is needed. A trace that is text needs a
    `tokenizer`: a Hugging Face id, a shipped model's name, or a folder with a tokenizer.json.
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
        "tokenizer": tokenizer,
    }
    recorded = _read(Path(path), validate(Reading, Document(given)), timed=True)
    return recorded.replayed(np.random.default_rng(seed))


@functools.lru_cache(maxsize=4)
def recorded_trace(trace: Trace, *, timed: bool, most: int | None = None) -> Recorded:
    """Read a trace once for all the cells that replay it. Unless `timed`, its times only give the order.

    Counting text is slow, so that may stop after `most` requests.
    """
    return _read(trace.file.path, trace, timed=timed, most=most)


class _Rows(NamedTuple):
    """In the file's order."""

    inputs: NDArray[np.int32]
    outputs: NDArray[np.int32]
    clock: Times | None
    prefixes: Prefixes | None = None
    labels: NDArray[np.int64] | None = None
    caps: NDArray[np.int32] | None = None
    notes: tuple[str, ...] = ()


def _read(path: Path, reading: Reading, *, timed: bool, most: int | None = None) -> Recorded:
    first = _text_fields(path, reading)
    rows = _columns(path, reading, timed) if first is None else _texts(path, first, reading, timed, most)
    inputs, outputs, clock, prefixes, labels, caps, notes = rows  # The file's text is freed by now.
    times = None if clock is None else clock.since_first_s
    if times is not None and (times[1:] < times[:-1]).any():
        order = np.argsort(times, kind="stable")
        inputs, outputs, times = inputs[order], outputs[order], times[order]
        prefixes = prefixes and prefixes[order]
        labels = None if labels is None else labels[order]
        caps = None if caps is None else caps[order]
    traffic = Traffic(inputs, outputs, arrival_s=times if timed else None, prefixes=prefixes, notes=notes)
    by_column, tick_s = reading.conversation_column is not None, 0.0
    if clock and (times := traffic.arrival_s) is not None and not reading.keep_bursts:
        if labels is not None and not by_column:  # Turns share their record's time, and are no burst.
            times = times[np.diff(labels, prepend=-1) != 0]
        tick_s = clocks.tick_of(times, clock.origin_s)
    return Recorded(traffic, tick_s, labels, caps, by_column)


def _text_fields(path: Path, reading: Reading) -> dict[str, Any] | None:
    """Return a first record's values if its text must be counted. A log's own counts come first."""
    if reading.input_column or (first := first_fields(path)) is None:
        return None
    ends = {plain_name(name.split(".", depth)[-1]) for name in first for depth in range(name.count(".") + 1)}
    has_counts = any(ends >= set(map(plain_name, layout.required)) for layout in _FORMATS)
    return None if has_counts else first


@functools.lru_cache(maxsize=16)
def is_text(trace: Trace) -> bool:
    return _text_fields(trace.file.path, trace) is not None


def _texts(path: Path, first: Mapping[str, Any], reading: Reading, timed: bool, most: int | None) -> _Rows:
    if reading.tokenizer is None:
        raise InputError(f"this trace is text, and needs a tokenizer. {NAME_A_TOKENIZER}", where=str(path))
    texts = {name: value_text(value) for name, value in first.items()}
    created = [name for name in texts if name.rpartition(".")[2] in ("created", "created_at")]
    nested = [name for name in texts if time_columns.names_arrivals(name.rpartition(".")[2])]
    usual = (nested or created or ["created"])[0]  # A response is created after its request arrives.
    layout = _layout("text", (), usual)
    try:
        time = next(iter(other_time_column(layout, texts, reading.time_column, timed)), usual)
        labelled = [_conversation_column(texts, name) for name in [reading.conversation_column] if name]
    except InputError as error:
        raise InputError(error.message, where=str(path)) from None
    timing = [time] if time in texts and plain_name(reading.time_column or "") != NO_TIMES else []
    # With times, the first requests may be anywhere in the file.
    counted = count_text(path, Tokenizer(reading.tokenizer), [*timing, *labelled], None if timing else most)
    columns = {name: texts_of(map(value_text, values)) for name, values in counted.columns.items()}
    table = Table(path, layout, columns, counted.lines).with_mark(reading.decimal_mark)
    labels = _labels(table, labelled[0]) if labelled else np.array(counted.records)
    has_turns = labelled or len(set(counted.records)) < len(counted.records)
    return _Rows(
        np.array(counted.inputs, np.int32),
        np.array(counted.outputs, np.int32),
        times_in(table, time, UNIX, reading, timed) if timing else None,
        counted.prefixes(),
        labels if has_turns else None,
        np.array(counted.caps, np.int32) if UNKNOWN in counted.outputs else None,
        tuple(counted.notes),
    )


def _measured_only(table: Table) -> tuple[Table, tuple[str, ...]]:
    """AIPerf also logs its warm-up, and requests that failed, which have no lengths."""
    phases = [table.texts(name) == "warmup" for name in _AIPERF_PHASES if name in table.columns]
    lacking = [table.texts(name) == "" for name in _AIPERF_LENGTHS]
    is_left_out = np.any([*phases, *lacking], axis=0)
    if is_left_out.all():
        raise InputError("every request in it failed, or was part of the warm-up.", where=str(table.path))
    note = f"{is_left_out.sum():,} of AIPerf's requests are left out, as failed or as part of its warm-up."
    return table.where(~is_left_out), (note,) if is_left_out.any() else ()


def _formats(reading: Reading) -> dict[Layout, _Format]:
    if reading.input_column is None or reading.output_column is None:
        return _FORMATS
    lengths = (reading.input_column, reading.output_column)
    return {_layout("as named", lengths, "arrival_s", has_ids=True): _Format(UNIX)}


def _columns(path: Path, reading: Reading, timed: bool) -> _Rows:
    chosen: list[str] = []
    labelled: list[str] = []
    names: set[str] = set()

    def other_columns(layout: Layout, first: Mapping[str, str]) -> list[str]:
        chosen[:] = other_time_column(layout, first, reading.time_column, timed)
        names.update(map(plain_name, first))
        if reading.conversation_column is not None:
            labelled[:] = [_conversation_column(first, reading.conversation_column)]
        return [*chosen, *labelled, *(name for name in _AIPERF_PHASES if name in first)]

    has_mark = reading.decimal_mark is not None
    formats = {replace(layout, is_all_text=has_mark): kind for layout, kind in _formats(reading).items()}
    try:
        table = read_table(path, list(formats), other_columns)
    except UnknownColumns as error:
        remedy = "Name any other two, as in `trace: {file: FILE, input_column: in, output_column: out}`."
        message = error.message if reading.input_column else f"{error.message} {remedy}"
        raise InputError(message, where=error.where) from None
    table = table.with_mark(reading.decimal_mark, setting_remedy("decimal_mark", *DECIMAL_MARKS))
    kind = _BAILIAN if table.layout.name == "Mooncake" and "parentchatid" in names else formats[table.layout]
    table, notes = _measured_only(table) if table.layout.name == "AIPerf" else (table, ())
    inputs, outputs = (table.counts(column) for column in table.layout.required)
    time, times = (*chosen, table.layout.optional[0])[0], None
    if time in table.columns and (chosen or plain_name(reading.time_column or "") != NO_TIMES):
        is_usual = not chosen or kind.unit == UNIX
        times = times_in(table, time, kind.unit if is_usual else None, reading, timed)
    elif unused := [name for name in ("time_unit", "date_order", "time_zone") if getattr(reading, name)]:
        remedy = "Name one in `time_column`, or remove the setting."
        raise InputError(f"`{unused[0]}` is set, and there is no time column. {remedy}", where=str(path))
    if labelled:
        return _Rows(inputs, outputs, times, labels=_labels(table, labelled[0]), notes=notes)
    if _IDS not in table.columns:
        return _Rows(inputs, outputs, times, notes=notes)
    prefixes = Prefixes(map(_ids, table.columns[_IDS]), tokens_per_id=kind.tokens_per_id)
    return _Rows(inputs, outputs, times, prefixes)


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


def _ids(cell: object) -> list[str]:
    """A mark for a missing value ends the list. As an id, it would make unlike prompts alike."""
    text = " ".join(map(str, cell)) if isinstance(cell, np.ndarray) else value_text(cell)
    text = re.sub(r"[\w.]+\(|\w+=[\w.':]+", " ", text)  # as in np.int64(7) and array([7], dtype=int32)
    ids = re.findall(r"[^\s,;|\[\](){}'\"]+", text)
    return list(itertools.takewhile(lambda each: each.lower() not in _MISSING, ids))
