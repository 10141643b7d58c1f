"""The reader for users' tables: delimited text, JSON lines and Parquet, as people really save them."""

import itertools
import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
from numpy.typing import NDArray

from hwbed.core import fields, headers
from hwbed.core.columns import BATCH_ROWS, Texts
from hwbed.core.errors import InputError, missing_extra
from hwbed.core.files import open_text
from hwbed.core.json_text import is_json, json_records
from hwbed.core.rows import delimited_rows
from hwbed.core.settings import one_of

MOST_ROWS = 100_000_000
_TITLE_LINES = 50
_SET_THE_MARK = "Set `decimal_mark` to point or comma, as in `{file: FILE, decimal_mark: point}`."

DecimalMark = Annotated[str, one_of("mark", *fields.DECIMAL_MARKS)]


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

Extras = Callable[[Layout, Mapping[str, str]], Iterable[str]]
"""From the layout and a first value of each of the file's columns, chooses more of those to keep."""


@dataclass(frozen=True)
class Table:
    """The columns of a layout as text (from Parquet, as arrays), and the line that each row came from."""

    path: Path
    layout: Layout
    columns: Mapping[str, Any]
    lines: Any
    comma_separated: bool = True
    line_word: str = "line"
    decimal_mark: str | None = None
    """By default, the one that the numbers show."""
    mark_remedy: str = "Save the file without thousands marks, and with two or four decimals."

    def place(self, line: int | None) -> str:
        return str(self.path) if line is None else f"{self.path}, {self.line_word} {line}"

    def with_mark(self, setting: str | None, remedy: str = _SET_THE_MARK) -> Self:
        """Return the table under a `decimal_mark` setting, which a doubtful number's message then names."""
        return replace(self, decimal_mark=fields.DECIMAL_MARKS.get(setting or ""), mark_remedy=remedy)

    def where(self, chosen: NDArray[np.bool]) -> Self:
        columns = {
            name: values[chosen]
            if isinstance(values, np.ndarray)
            else Texts.of(itertools.compress(values, chosen))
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
        except fields.FieldError as error:
            remedy = f" {self.mark_remedy}" * isinstance(error, fields.DoubtfulMark)
            raise self.error(column, error.row, error.problem + remedy) from None

    def texts(self, column: str) -> Texts:
        values = self.columns[column]
        return values if isinstance(values, Texts) else Texts.of(map(value_text, values))

    def numbers(self, column: str, *, whole: bool = False) -> NDArray[np.float64]:
        """Return finite numbers. `whole` says that 1.234 can only be a thousand and more."""
        values = self.columns[column]
        if is_numeric(values) and np.isfinite(values).all():
            return np.array(values, float)
        texts = self.texts(column)
        others = (
            each
            for name, each in self.columns.items()
            if isinstance(each, Texts) and name not in self.layout.lists
        )
        with self.blamed(column):
            mark = self.decimal_mark or fields.decimal_mark(
                texts, others, point_is_usual=self.comma_separated, whole=whole
            )
            return fields.numbers(texts, mark)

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
    if is_parquet(path):
        table = _read_parquet(path, layouts, extras)
    else:
        with open_text(path, most_lines=MOST_ROWS + _TITLE_LINES) as stream:
            head = list(itertools.islice(stream, _TITLE_LINES))
            if is_json("".join(line[:1000] for line in head)):
                pieces = iter(lambda: stream.read(1 << 20) + stream.readline(), "")
                table = _read_json(path, itertools.chain(head, pieces), layouts, extras)
            else:
                table = _read_delimited(path, head, stream, layouts, extras)
    if not len(table.lines):
        raise InputError("there are no rows under the header.", where=str(path))
    return table


def is_parquet(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(4) == b"PAR1"
    except OSError:
        return False


def _read_parquet(path: Path, layouts: Sequence[Layout], extras: Extras) -> Table:
    try:
        from pyarrow import ArrowException, parquet
    except ImportError:
        raise missing_extra(f"{path} is a Parquet file, which needs", "pyarrow") from None
    try:
        with parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            if not (match := _match(header, layouts, str(path))):
                raise _unrecognised(str(path), ", ".join(header), layouts)
            _require_few(file.metadata.num_rows, path)
            first = [[str(each[0]) for each in b.columns] for b in itertools.islice(file.iter_batches(1), 1)]
            positions = match[1] | _chosen(extras, match[0], header, first, str(path))
            stored = file.read([header[at] for at in set(positions.values())])
        columns = {name: _array(stored[header[at]].to_pandas()) for name, at in positions.items()}
    except (ArrowException, OSError) as error:
        raise InputError(f"not a valid Parquet file: {error}", where=str(path)) from error
    return Table(path, match[0], columns, range(1, len(stored) + 1), line_word="row")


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
    names = [plain_name(name) for name in header]
    for layout in layouts:
        if all(plain_name(name) in names for name in layout.required):
            found = [name for name in (*layout.required, *layout.optional) if plain_name(name) in names]
            for name in found:
                if names.count(plain_name(name)) > 1:
                    raise InputError(f"there are two columns named {name}. Keep one.", where=where)
            return layout, {name: names.index(plain_name(name)) for name in found}
    return None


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


def _read_delimited(
    path: Path, head: list[str], rest: Iterable[str], layouts: Sequence[Layout], extras: Extras
) -> Table:
    if not any(map(str.strip, head)):
        blank = f"the first {_TITLE_LINES} lines are empty. Delete them."
        raise InputError(blank if any(map(str.strip, rest)) else "the file is empty.", where=str(path))
    start, delimiters = headers.find_header(head) if ANY_COLUMNS in layouts else (1, ",;\t|")
    for (number, line), delimiter in itertools.product(enumerate(head[start - 1 :], start), delimiters):
        header, where = headers.split(line, delimiter), f"{path}, line {number}"
        if match := _match(header, layouts, where):
            batches = delimited_rows(path, itertools.chain(head[number:], rest), delimiter, header, number)
            first = next(batches, ((), []))
            positions = match[1] | _chosen(extras, match[0], header, first[1], where)
            columns, lines = {name: Texts() for name in positions}, array("i")
            for numbers, rows in itertools.chain([first], batches):
                lines.extend(numbers)
                for name, at in positions.items():
                    columns[name].extend([row[at].strip() for row in rows])
            return Table(path, match[0], columns, lines, comma_separated=delimiter == ",")
    number, line = next((number, line) for number, line in enumerate(head, start=1) if line.strip())
    raise _unrecognised(f"{path}, line {number}", line.strip(), layouts)


def value_text(value: object) -> str:
    """Return a stored value as text. A null is empty, and pandas writes some as NaN."""
    return "" if value is None or value != value else str(value).strip()


def _read_json(path: Path, pieces: Iterable[str], layouts: Sequence[Layout], extras: Extras) -> Table:
    records = json_records(path, pieces)
    batch = list(itertools.islice(records, BATCH_ROWS))
    header = list(dict.fromkeys(key for _, record in batch for key in record))
    where = f"{path}, line {batch[0][0]}"
    if not (match := _match(header, layouts, where)):
        raise _unrecognised(where, ", ".join(header), layouts)
    layout, first = match[0], [[value_text(batch[0][1].get(key)) for key in header]]
    chosen = _chosen(extras, layout, header, first, where)
    keys = {name: name for name in layout.optional} | {n: header[at] for n, at in (match[1] | chosen).items()}
    columns, lines = {name: Texts() for name in keys}, array("i")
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
            columns[name].extend(list(map(value_text, values)))
        batch = list(itertools.islice(records, BATCH_ROWS))
    present = {name: texts for name, texts in columns.items() if name in layout.required or any(texts)}
    return Table(path, layout, present, lines)
