"""The reader for users' tables: delimited text, JSON lines and Parquet, as people really save them."""

import csv
import io
import itertools
import json
import re
from array import array
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from hwbed.core import fields, headers
from hwbed.core.errors import InputError, missing_extra
from hwbed.core.files import read_text

_TITLE_LINES = 50


class UnknownColumns(InputError):
    """The file is none of the tables asked for."""


@dataclass(frozen=True)
class Layout:
    """A kind of table, recognised by the names in its header."""

    name: str
    required: tuple[str, ...]
    optional: tuple[str, ...] = ()
    lists: tuple[str, ...] = ()
    """Those of the columns whose values may be lists."""


ANY_COLUMNS = Layout("any columns", ())
"""Takes every column, under the name that the file gives it."""


@dataclass(frozen=True)
class Table:
    """The columns of a layout as text (from Parquet, as arrays), and the line that each row came from."""

    path: Path
    layout: Layout
    columns: Mapping[str, Any]
    lines: Any
    comma_separated: bool = True
    line_word: str = "line"

    def place(self, line: int | None) -> str:
        return str(self.path) if line is None else f"{self.path}, {self.line_word} {line}"

    def where(self, chosen: NDArray[np.bool]) -> Self:
        columns = {
            name: np.asarray(values, getattr(values, "dtype", object))[chosen]
            for name, values in self.columns.items()
        }
        return replace(self, columns=columns, lines=np.asarray(self.lines)[chosen])

    def error(self, column: str, row: int, problem: str) -> InputError:
        return InputError(f"{column} {problem}", where=self.place(self.lines[row]))

    def numbers(self, column: str) -> NDArray[np.float64]:
        try:
            return fields.numbers(self.columns[column], point_is_usual=self.comma_separated)
        except fields.FieldError as error:
            raise self.error(column, error.row, error.problem) from None

    def counts(self, column: str) -> NDArray[np.int32]:
        values = self.numbers(column)
        for wrong, problem in (
            (values < 0, "cannot be negative"),
            (values % 1 != 0, "must be a whole number"),
            (values > 1e9, "cannot exceed 1,000,000,000"),
        ):
            if wrong.any():
                row = int(wrong.argmax())
                raise self.error(column, row, f"{problem}; got {self.columns[column][row]}.")
        return values.astype(np.int32)

    def seconds(self, column: str, unit_s: float | None) -> NDArray[np.float64]:
        """Return times since the earliest. Bare numbers count `unit_s` each, and need it to be given."""
        texts = self.columns[column]
        texts = [str(value) for value in texts] if isinstance(texts, np.ndarray) else texts
        if fields.is_number(texts[0]) and unit_s is None:
            problem = f"is the bare number {texts[0]}, whose unit is unknown."
            raise self.error(column, 0, f"{problem} Write dates and times, such as 2023-11-16 18:15:46.68.")
        if unit_s is not None and not re.search(r"\d:\d", texts[0]):
            values = self.numbers(column)
            return np.asarray((values - values.min()) * unit_s)
        try:
            return fields.timestamps(texts)
        except fields.FieldError as error:
            raise self.error(column, error.row, error.problem) from None


def read_table(path: Path, layouts: Sequence[Layout]) -> Table:
    """Read a file as the first of `layouts` whose columns it has. Other columns are ignored."""
    if is_parquet(path):
        table = _read_parquet(path, layouts)
    elif (text := read_text(path)).strip():
        table = (_read_json if is_json(text) else _read_delimited)(path, text, layouts)
    else:
        raise InputError("the file is empty.", where=str(path))
    if not len(table.lines):
        raise InputError("there are no rows under the header.", where=str(path))
    return table


def is_json(text: str) -> bool:
    return re.match(r'\s*(\[\s*)?\{\s*"', text) is not None


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def _read_parquet(path: Path, layouts: Sequence[Layout]) -> Table:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise missing_extra(f"{path} is a Parquet file, which needs", "pyarrow") from None
    try:
        header = parquet.read_schema(path).names
        if not (match := _match(header, layouts, str(path))):
            raise _unrecognised(str(path), ", ".join(header), layouts)
        stored = parquet.read_table(path, columns=[header[at] for at in match[1].values()])
    except (ArrowException, OSError) as error:
        raise InputError(f"not a valid Parquet file: {error}", where=str(path)) from error
    columns = {name: np.asarray(stored[header[at]].to_pandas()) for name, at in match[1].items()}
    return Table(path, match[0], columns, np.arange(1, len(stored) + 1), line_word="row")


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _match(
    header: Sequence[str], layouts: Sequence[Layout], where: str
) -> tuple[Layout, dict[str, int]] | None:
    if ANY_COLUMNS in layouts:
        positions = headers.named_columns(header, where)
        return Layout(ANY_COLUMNS.name, tuple(positions)), positions
    names = [plain_name(name) for name in header]
    for layout in layouts:
        if all(plain_name(name) in names for name in layout.required):
            found = [name for name in (*layout.required, *layout.optional) if plain_name(name) in names]
            for name in found:
                if names.count(plain_name(name)) > 1:
                    raise InputError(f"there are two columns named {name}. Keep one.", where=where)
            return layout, {name: names.index(plain_name(name)) for name in found}
    return None


def _unrecognised(where: str, found: str, layouts: Sequence[Layout]) -> InputError:
    known = "; ".join(f"{', '.join(layout.required)} ({layout.name})" for layout in layouts)
    return UnknownColumns(
        f"no known columns in '{found[:120]}'. The header must have one of: {known}.", where=where
    )


def _read_delimited(path: Path, text: str, layouts: Sequence[Layout]) -> Table:
    stream = io.StringIO(text)
    start, delimiters = 1, ",;\t|"
    if ANY_COLUMNS in layouts:
        start, delimiters = headers.find_header(text.split("\n", _TITLE_LINES)[:_TITLE_LINES])
    for number, line in enumerate(itertools.islice(stream, start - 1, _TITLE_LINES), start=start):
        for delimiter in delimiters:
            header = headers.split(line, delimiter)
            if match := _match(header, layouts, f"{path}, line {number}"):
                layout, positions = match
                columns: dict[str, list[str]] = {name: [] for name in positions}
                lines = array("q")
                for at, row in _rows(path, stream, delimiter, header, number):
                    lines.append(at)
                    for name, position in positions.items():
                        columns[name].append(row[position].strip() if position < len(row) else "")
                return Table(path, layout, columns, lines, comma_separated=delimiter == ",")
    number, first = next((n, line) for n, line in enumerate(io.StringIO(text), start=1) if line.strip())
    raise _unrecognised(f"{path}, line {number}", first.strip(), layouts)


def _rows(
    path: Path, stream: io.StringIO, delimiter: str, header: list[str], header_line: int
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(stream, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line
    try:
        for row in reader:
            line = header_line + reader.line_num
            if len(row) > len(header) and any(map(str.strip, row[len(header) :])):
                problem = f"{len(row)} values under {len(header)} column names."
                raise InputError(f"{problem} Is there a stray '{delimiter}'?", where=f"{path}, line {line}")
            filled = [value for value in row if value.strip()]
            is_remark = len(filled) == 1 < len(header) and filled[0].startswith(("# ", "```"))
            if filled and filled[0].strip().casefold() in ("total", "sum"):
                raise InputError("this is a row of totals. Delete it.", where=f"{path}, line {line}")
            if filled and row != header and not is_remark:
                yield line, row
    except csv.Error as error:
        raise InputError(
            f"not valid CSV: {error}. Check the quotes.", where=f"{path}, line {line + 1}"
        ) from error


def json_records(path: Path, text: str) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield objects with their lines, whether they come one to a line or in an array."""
    decoder, between = json.JSONDecoder(), re.compile(r"[\s,\[\]]*")
    line, start, end = 1, 0, 0
    while (gap := between.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise InputError(f"not valid JSON: {error.msg}.", where=f"{path}, line {line}") from error
        if not isinstance(record, dict):
            raise InputError("expected a JSON object.", where=f"{path}, line {line}")
        yield line, record


def value_text(value: object) -> str:
    """Return a stored value as text. A null is empty, and pandas writes some as NaN."""
    return "" if value is None or value != value else str(value).strip()


def _read_json(path: Path, text: str, layouts: Sequence[Layout]) -> Table:
    records = json_records(path, text)
    line, first = next(records)
    if not (match := _match(list(first), layouts, f"{path}, line {line}")):
        raise _unrecognised(f"{path}, line {line}", ", ".join(first), layouts)
    layout = match[0]
    keys = {name: name for name in layout.optional} | {name: list(first)[at] for name, at in match[1].items()}
    columns: dict[str, list[str]] = {name: [] for name in keys}
    lines = array("q")
    for at, record in itertools.chain([(line, first)], records):
        lines.append(at)
        for name, key in keys.items():
            if isinstance(value := record.get(key), list | dict) and name not in layout.lists:
                raise InputError(f"{name} must be text or a number, not nested.", where=f"{path}, line {at}")
            columns[name].append(value_text(value))
    present = {name: texts for name, texts in columns.items() if name in layout.required or any(texts)}
    return Table(path, layout, present, lines)
