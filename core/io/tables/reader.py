"""The reader for users' tables: delimited text, JSON, Parquet and Excel, as people really save them."""

import functools
import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.io.files import NOT_UTF8, OTHER_ENCODING, TextFile, parquet_files
from hwbed.core.io.json_text import is_json, json_records
from hwbed.core.io.tables import headers, number_column
from hwbed.core.io.tables.binary import flattened, is_parquet, is_workbook, opened_parquet, sheets_as_csv
from hwbed.core.io.tables.rows import Delimited
from hwbed.core.io.tables.text_column import BATCH_ROWS, Texts, arrow_texts, joined_texts, texts_of
from hwbed.core.settings import one_of

MOST_ROWS = 100_000_000
_TITLE_LINES = 50
_MOST_NESTING = 4
_SET_THE_MARK = "Set `decimal_mark` to point or comma, as in `{file: FILE, decimal_mark: point}`."

DecimalMark = Annotated[str, one_of("mark", *number_column.DECIMAL_MARKS)]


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
    is_log: bool = False
    """Its required columns hold numbers, and may be nested in others, as in usage.prompt_tokens."""
    is_all_text: bool = False
    """Even a log's plain numbers stay text, since the user has said what their marks mean."""


ANY_COLUMNS = Layout("any columns", ())
"""Takes every column, under the name that the file gives it."""

Extras = Callable[[Layout, Mapping[str, str]], Iterable[str]]
"""From the layout and a first value of each of the file's columns, chooses more of those to keep."""


@dataclass(frozen=True)
class Table:
    """The columns of a layout, as text or as typed arrays, and the line that each row came from."""

    path: Path
    layout: Layout
    columns: Mapping[str, Any]
    lines: Any
    comma_separated: bool = True
    line_word: str = "line"
    decimal_mark: str | None = None
    """By default, the one that the numbers show."""
    mark_remedy: str = "Save the file without thousands marks, and with two or four decimals."
    parts: tuple[tuple[int, Path], ...] = ()
    """Of a folder: each file, after the number of rows that come before it."""

    def place(self, line: int | None) -> str:
        if line is not None and self.parts:
            before, part = max(each for each in self.parts if each[0] < line)
            return f"{part}, row {line - before}"
        return str(self.path) if line is None else f"{self.path}, {self.line_word} {line}"

    def with_mark(self, setting: str | None, remedy: str = _SET_THE_MARK) -> Self:
        """Return the table under a `decimal_mark` setting, which a doubtful number's message then names."""
        return replace(self, decimal_mark=number_column.DECIMAL_MARKS.get(setting or ""), mark_remedy=remedy)

    def where(self, chosen: NDArray[np.bool]) -> Self:
        columns = {
            name: values[chosen].reset_index(drop=True) if isinstance(values, pd.Series) else values[chosen]
            for name, values in self.columns.items()
        }
        return replace(self, columns=columns, lines=np.asarray(self.lines)[chosen])

    def error(self, column: str, row: int, problem: str) -> InputError:
        return InputError(f"{column} {problem}", where=self.place(self.lines[row]))

    @contextmanager
    def blamed(self, column: str) -> Iterator[None]:
        """Give a fault in this column's values its place."""
        try:
            yield
        except number_column.FieldError as error:
            remedy = f" {self.mark_remedy}" if isinstance(error, number_column.DoubtfulMark) else ""
            raise self.error(column, error.row, error.problem + remedy) from None

    def texts(self, column: str) -> Texts:
        values = self.columns[column]
        return values if isinstance(values, pd.Series) else texts_of(map(value_text, values))

    def numbers(self, column: str, *, whole: bool = False) -> NDArray[np.float64]:
        """Return finite numbers. `whole` says that 1.234 can only be a thousand and more."""
        values = self.columns[column]
        if is_numeric(values) and np.isfinite(values).all():
            return np.array(values, float)
        texts = self.texts(column)
        if (integers := number_column.plain_integers(texts)) is not None:
            return integers
        others = (
            each
            for name, each in self.columns.items()
            if isinstance(each, pd.Series) and name not in self.layout.lists
        )
        with self.blamed(column):
            mark = self.decimal_mark or number_column.decimal_mark(
                texts, others, point_is_usual=self.comma_separated, whole=whole
            )
            return number_column.numbers(texts, mark)

    def counts(self, column: str) -> NDArray[np.int32]:
        values = self.numbers(column, whole=True)
        counts = values.clip(-1, 2e9, out=values).astype(np.int32)
        for wrong, problem in (
            (values < 0, "cannot be negative"),
            (values > 1e9, "cannot exceed 1,000,000,000"),
            (values != counts, "must be a whole number"),
        ):
            if wrong.any():
                row = int(wrong.argmax())
                raise self.error(column, row, f"{problem}; got {self.columns[column][row]}.")
        return counts

    def seconds(self, column: str) -> NDArray[np.float64]:
        """Return a clock's readings in seconds, refusing Unix times in a finer unit."""
        values = self.numbers(column)
        if values.min() > 1e11:
            problem = f"is {self.columns[column][0]}, too large for a time in seconds."
            raise self.error(column, 0, f"{problem} If it counts milliseconds, divide the column by 1,000.")
        return values


def is_numeric(values: Any) -> bool:
    return isinstance(values, np.ndarray) and values.dtype.kind in "biuf"


def read_table(path: Path, layouts: Sequence[Layout], extras: Extras = lambda *_: ()) -> Table:
    """Read a file as the first of `layouts` whose columns it has. Other columns are ignored."""
    if path.is_dir() and (parts := parquet_files(path)):
        table = _read_folder(path, parts, layouts, extras)
    elif is_parquet(path):
        table = _read_parquet(path, layouts, extras)
    elif is_workbook(path):
        table = _read_workbook(path, layouts, extras)
    else:
        table = _read_text(TextFile.at(path, most_lines=MOST_ROWS + _TITLE_LINES), layouts, extras)
    if not len(table.lines):
        raise InputError("there are no rows under the header.", where=str(path))
    return table


def _read_text(file: TextFile, layouts: Sequence[Layout], extras: Extras) -> Table:
    with file.text() as stream:
        head = list(itertools.islice(stream, 2 * _TITLE_LINES))
        head[:1] = [line.removeprefix("\ufeff") for line in head[:1]]
        if head and "\0" in head[0]:
            raise InputError(NOT_UTF8, where=str(file.path))
        if is_json("".join(line[:1000] for line in head)):
            pieces = iter(lambda: stream.read(1 << 20) + stream.readline(), "")
            table = _read_json(file.path, itertools.chain(head, pieces), layouts, extras)
        elif any(map(str.strip, head[:_TITLE_LINES])):
            table = _read_delimited(file, head, layouts, extras)
        else:
            has_more = any(map(str.strip, itertools.chain(head, stream)))
            blank = f"the first {_TITLE_LINES} lines are empty. Delete them."
            raise InputError(blank if has_more else "the file is empty.", where=str(file.path))
    if file.encoding == OTHER_ENCODING:  # Only the columns in use need be ASCII.
        for name, texts in table.columns.items():
            if (garbled := texts.str.contains(r"[^\x00-\x7f]")).any():
                problem = "has text in an encoding that hwbed does not read. Save the file as UTF-8."
                raise table.error(name, int(garbled.argmax()), problem)
    return table


def _read_workbook(path: Path, layouts: Sequence[Layout], extras: Extras) -> Table:
    """Read the one sheet that has the columns."""
    tables, refusals = {}, []
    for name, content in sheets_as_csv(path).items():
        try:
            sheet = TextFile(path, "utf-8", b'"' in content, content.count(b"\n"), content)
            tables[name] = _read_text(sheet, layouts, extras)
        except UnknownColumns as error:
            refusals.append(error)
    if len(tables) > 1:
        problem = f"the sheets {' and '.join(tables)} each hold such a table. Save the one to use by itself."
        raise InputError(problem, where=str(path))
    if not tables:
        raise refusals[0] if refusals else InputError("the workbook is empty.", where=str(path))
    return tables.popitem()[1]


def _read_parquet(path: Path, layouts: Sequence[Layout], extras: Extras) -> Table:
    with opened_parquet(path) as file:
        _require_few(file.metadata.num_rows, path)
        sample = file.schema_arrow.empty_table()
        for batch in itertools.islice(file.iter_batches(1), 1):
            sample = sample.from_batches([batch])
        is_log = any(layout.is_log for layout in layouts)
        sample = flattened(sample) if is_log else sample
        header = sample.column_names
        if not (match := _match(header, layouts, str(path))):
            raise _unrecognised(str(path), ", ".join(header), layouts)
        first = [[str(each[0]) for each in sample.columns]] if len(sample) else []
        positions = match[1] | _chosen(extras, match[0], header, first, str(path))
        stored = file.read([header[at] for at in set(positions.values())])
        stored = flattened(stored) if is_log else stored
        columns = {name: _array(stored[header[at]].to_pandas()) for name, at in positions.items()}
    return Table(path, match[0], columns, range(1, len(stored) + 1), line_word="row")


def _read_folder(folder: Path, files: Sequence[Path], layouts: Sequence[Layout], extras: Extras) -> Table:
    tables: list[Table] = []
    parts, rows = [], 0
    for file in files:
        table = _read_parquet(file, layouts, extras)
        if not len(table.lines):
            continue
        if tables and _kinds(table) != _kinds(tables[0]):
            raise InputError(f"its columns or their types differ from {tables[0].path}'s.", where=str(file))
        tables.append(table)
        parts.append((rows, file))
        rows += len(table.lines)
        _require_few(rows, folder)
    if not tables:
        return table
    columns = {name: np.concatenate([each.columns[name] for each in tables]) for name in tables[0].columns}
    return Table(folder, tables[0].layout, columns, range(1, rows + 1), line_word="row", parts=tuple(parts))


def _kinds(table: Table) -> dict[str, str]:
    return {name: "number" if is_numeric(each) else each.dtype.kind for name, each in table.columns.items()}


def _array(series: Any) -> NDArray[Any]:
    return np.asarray(series.dt.tz_convert(None) if hasattr(series.dtype, "tz") else series)


def _require_few(rows: int, path: Path) -> None:
    if rows > MOST_ROWS:
        raise InputError(f"the file has over {MOST_ROWS:,} rows. Split it.", where=str(path))


def plain_name(name: str) -> str:
    return re.sub(r"[\W_]+", "", name.casefold())


def _match(
    header: Sequence[str], layouts: Sequence[Layout], where: str
) -> tuple[Layout, dict[str, int]] | None:
    if ANY_COLUMNS in layouts:
        positions = headers.named_columns(header, where)
        return Layout(ANY_COLUMNS.name, tuple(positions)), positions
    for layout in layouts:
        places = {name: _places(name, header, layout.is_log) for name in (*layout.required, *layout.optional)}
        if all(places[name] for name in layout.required):
            for name, found in places.items():
                if len(found) > 1:
                    raise InputError(f"there are two columns named {name}. Keep one.", where=where)
            return layout, {name: found[0] for name, found in places.items() if found}
    return None


@functools.lru_cache(maxsize=256)
def _ends(header: tuple[str, ...], depth: int) -> list[str]:
    return [plain_name(each.split(".", depth)[-1]) for each in header]


def _places(name: str, header: Sequence[str], nested: bool) -> list[int]:
    """Return the columns of this name. If `nested`, the name may be the end of a dotted one."""
    wanted = plain_name(name)
    for depth in range(_MOST_NESTING if nested else 1):
        if found := [at for at, end in enumerate(_ends(tuple(header), depth)) if end == wanted]:
            return found
    return []


def _chosen(
    extras: Extras, layout: Layout, header: Sequence[str], rows: Sequence[Sequence[str]], where: str
) -> dict[str, int]:
    names = [name.strip() for name in header]
    first = {name: next((row[at].strip() for row in rows if row[at]), "") for at, name in enumerate(names)}
    try:
        chosen = {name: names.index(name) for name in extras(layout, first)}
    except InputError as error:
        raise InputError(error.message, where=where) from None
    if twice := [name for name in chosen if names.count(name) > 1]:
        raise InputError(f"there are two columns named {twice[0]}. Keep one.", where=where)
    return chosen


def _unrecognised(where: str, found: str, layouts: Sequence[Layout]) -> InputError:
    known = "; ".join(f"{', '.join(layout.required)} ({layout.name})" for layout in layouts)
    names = set(map(plain_name, re.split(r"[,;\t|]", found)))
    lacking = [[name for name in each.required if plain_name(name) not in names] for each in layouts]
    near = [
        (lack, each)
        for lack, each in zip(lacking, layouts, strict=True)
        if len(lack) == 1 < len(each.required)
    ]
    if len(near) == 1:
        known += f". It lacks only {near[0][0][0]}"
    return UnknownColumns(
        f"no known columns in '{found[:120]}'. The header must have one of: {known}.", where=where
    )


def _read_delimited(file: TextFile, head: list[str], layouts: Sequence[Layout], extras: Extras) -> Table:
    titles = head[:_TITLE_LINES]
    start, delimiters = headers.find_header(titles) if ANY_COLUMNS in layouts else (1, ",;\t|")
    for (number, line), delimiter in itertools.product(enumerate(titles[start - 1 :], start), delimiters):
        header, where = headers.split(line, delimiter), f"{file.path}, line {number}"
        if match := _match(header, layouts, where):
            layout, below = match[0], [headers.split(each, delimiter) for each in head[number:]]
            sample = [row for row in below if len(row) >= len(header) and row != header]
            positions = match[1] | _chosen(extras, layout, header, sample, where)
            numeric = [positions[name] for name in layout.required if layout.is_log]
            types = _number_types(layout, positions, sample)
            texts, lines = Delimited(
                file, delimiter, header, number, set(positions.values()), numeric, types
            ).read()
            columns = {name: texts[at] for name, at in positions.items()}
            return Table(file.path, layout, columns, lines, comma_separated=delimiter == ",")
    number, line = next((number, line) for number, line in enumerate(head, start=1) if line.strip())
    raise _unrecognised(f"{file.path}, line {number}", line.strip(), layouts)


def _number_types(
    layout: Layout, positions: Mapping[str, int], sample: Sequence[Sequence[str]]
) -> dict[int, Any]:
    """A log may be large, so Arrow parses its numbers, unless its counts need a decimal mark."""
    cells = {at: [row[at] for row in sample] for name, at in positions.items() if name not in layout.lists}
    types = {at: kind for at, own in cells.items() if (kind := number_column.plain_type(own))}
    has_counts = layout.is_log and all(
        "".join(cells[positions[name]]).isdecimal() for name in layout.required
    )
    return types if has_counts and not layout.is_all_text else {}


def value_text(value: object) -> str:
    """Return a stored value as text. A null is empty, and pandas writes some as NaN."""
    return "" if value is None or value != value else str(value).strip()


def _flat(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Give each value of a nested object a dotted key."""
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _flat(value, f"{prefix}{key}.")
        else:
            flat[prefix + key] = value
    return flat


def _read_json(path: Path, pieces: Iterable[str], layouts: Sequence[Layout], extras: Extras) -> Table:
    records = json_records(path, pieces)
    if any(layout.is_log for layout in layouts):
        records = ((line, _flat(record)) for line, record in records)
    batch = list(itertools.islice(records, BATCH_ROWS))
    header = list(dict.fromkeys(key for _, record in batch for key in record))
    where = f"{path}, line {batch[0][0]}"
    if not (match := _match(header, layouts, where)):
        raise _unrecognised(where, ", ".join(header), layouts)
    layout, first = match[0], [[value_text(batch[0][1].get(key)) for key in header]]
    chosen = _chosen(extras, layout, header, first, where)
    keys = {name: name for name in layout.optional} | {n: header[at] for n, at in (match[1] | chosen).items()}
    columns: dict[str, list[Any]] = {name: [] for name in keys}
    lines = array("i")
    while batch:
        lines.extend(line for line, _ in batch)
        _require_few(len(lines), path)
        for name, key in keys.items():
            values = [record.get(key) for _, record in batch]
            if name not in layout.lists and {list, dict} & set(map(type, values)):
                line = next(line for line, record in batch if isinstance(record.get(key), list | dict))
                raise InputError(
                    f"{name} must be text or a number, not nested.", where=f"{path}, line {line}"
                )
            columns[name].append(arrow_texts(map(value_text, values)))
        batch = list(itertools.islice(records, BATCH_ROWS))
    texts = {name: joined_texts(batches) for name, batches in columns.items()}
    present = {name: each for name, each in texts.items() if name in layout.required or (each != "").any()}
    return Table(path, layout, present, lines)
