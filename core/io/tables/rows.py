"""The rows of delimited text under its header, each with its line.

Arrow parses the file. Where a line is not one whole row, the csv module reads it again, to find each row's
line and to tell a cell that spans lines from a stray quote.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.io.files import TextFile
from hwbed.core.io.tables.number_column import is_number
from hwbed.core.io.tables.quotes import Shape, has_stray_quotes, strict_reader
from hwbed.core.io.tables.text_column import BATCH_ROWS, joined_texts

MOST_CELL_CHARACTERS = 10_000_000
_REMARKS = ("# ", "```")
_TOTALS = r"(?:grand |sub)?totals?:?|sum:?"
_ODD_START = rf"^(?:$|[#`\x{{feff}}]|(?:{_TOTALS})$)"

Row = tuple[int, list[str]]
Batch = tuple[NDArray[np.int32], list[Any]]
"""The rows' lines, and an Arrow array for each of the file's columns."""


@dataclass(frozen=True)
class Delimited:
    file: TextFile
    delimiter: str
    header: list[str]
    header_line: int
    used: Collection[int]
    """The positions of the columns to keep. The others may hold any text."""
    numeric: Collection[int] = ()
    """Those of them that must hold numbers."""
    number_types: Mapping[int, Any] = field(default_factory=dict)
    """Those that come back as numbers, if every cell is a plain one of this Arrow type."""

    def read(self) -> tuple[dict[int, Any], NDArray[np.int32]]:
        """Return the used columns and each row's line, less empty rows, remarks and repeats of the header."""
        if self.file.encoding == "utf-8":
            for types in (self.number_types, {}) if self.number_types else ({},):
                with suppress(pa.ArrowInvalid):
                    return self._collected(self._arrow_batches(types), types)
        csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARACTERS))  # A cell may hold a prompt.
        rows = self._line_rows() if self.file.has_quotes and self._has_stray_quotes() else self._quoted_rows()
        return self._collected(self._batches(rows), {})

    def _error(self, line: int, problem: str) -> InputError:
        return InputError(problem, where=f"{self.file.path}, line {line}")

    def _arrow_batches(self, types: Mapping[int, Any]) -> Iterator[Batch]:
        names, line, rows = [str(at) for at in range(len(self.header))], self.header_line + 1, 0
        every_type = {name: types.get(at, pa.string()) for at, name in enumerate(names)}
        remarks: list[int] = []

        def skip_remark(row: Any) -> str:
            if row.actual_columns > 1 or not row.text.startswith(_REMARKS) or "\n" in row.text:
                return "error"
            remarks.append(row.number)
            return "skip"

        with self.file.arrow_stream() as raw:
            for batch in pyarrow.csv.open_csv(
                raw,
                pyarrow.csv.ReadOptions(use_threads=False, skip_rows=self.header_line, column_names=names),
                pyarrow.csv.ParseOptions(
                    delimiter=self.delimiter, ignore_empty_lines=False, invalid_row_handler=skip_remark
                ),
                pyarrow.csv.ConvertOptions(column_types=every_type, null_values=[""]),
                memory_pool=pa.system_memory_pool(),  # Arrow's own is slow to start.
            ):
                for at in set(self.used) - set(types) if self.file.has_quotes else ():
                    if pc.any(pc.starts_with(pc.ascii_ltrim(batch[at], " "), '"')).as_py():
                        raise pa.ArrowInvalid("Arrow takes a quote after a space for text.")
                lines = np.arange(line, line + len(batch) + len(remarks), dtype=np.int32)
                lines = np.setdiff1d(lines, remarks, assume_unique=True)[: len(batch)] if remarks else lines
                line, rows = int(lines.max(initial=line - 1)) + 1, rows + len(batch)
                yield _without_empty_rows(lines, batch)
        if self.header_line + rows + len(remarks) != self.file.lines:
            raise pa.ArrowInvalid("A row spans lines.")

    def _lines(self) -> Iterator[str]:
        with self.file.text() as text:
            yield from itertools.islice(text, self.header_line, None)

    def _quoted_rows(self) -> Iterator[Row]:
        reader, line = strict_reader(self._lines(), self.delimiter), self.header_line + 1
        try:
            for row in reader:
                yield line, row
                line = self.header_line + 1 + reader.line_num
        except csv.Error as error:
            raise self._error(line, f"not valid CSV: {error}. Check the quotes.") from error

    def _line_rows(self) -> Iterator[Row]:
        """Take each line as a row. Quotes count only where they leave it whole."""
        for line, text in enumerate(self._lines(), self.header_line + 1):
            row = text.removesuffix("\n").split(self.delimiter)
            with suppress(csv.Error):
                quoted = next(strict_reader([text], self.delimiter))
                if len(quoted) >= min(len(row), len(self.header)):
                    row = quoted
            yield line, row

    def _has_stray_quotes(self) -> bool:
        others = set(self.used) - set(self.numeric) if self.numeric else ()
        shape = Shape(self.delimiter, len(self.header), self.numeric, others)
        return has_stray_quotes(self._lines(), self.header_line + 1, shape, str(self.file.path))

    def _batches(self, rows: Iterator[Row]) -> Iterator[Batch]:
        while batch := list(itertools.islice(rows, BATCH_ROWS)):
            lines, cells = zip(*batch, strict=True)
            if set(map(len, cells)) != {len(self.header)}:
                cells = tuple(map(self._fitted, lines, cells))
            yield (
                np.array(lines, np.int32),
                [pa.array(each, pa.string()) for each in zip(*cells, strict=True)],
            )

    def _fitted(self, line: int, row: list[str]) -> list[str]:
        """Make a row as wide as the header. Extra delimiters may be in the text of an unused column."""
        width = len(self.header)
        if len(row) <= width or not any(map(str.strip, row[width:])):
            return (row + [""] * width)[:width]
        surplus, readings = len(row) - width, {}
        for at in set(range(width)) - set(self.used) if self.numeric else ():
            joined = [*row[:at], self.delimiter.join(row[at : at + surplus + 1]), *row[at + surplus + 1 :]]
            # A number at the text's edge could as well be its neighbour's, moved by a stray delimiter.
            edges = ([row[at]] if at else []) + ([row[at + surplus]] if at < width - 1 else [])
            has_numbers = all(is_number(joined[each].strip()) for each in self.numeric)
            if has_numbers and not any(re.fullmatch(r"[-+\d\s.:/TZ]+", edge) for edge in edges):
                readings[tuple(joined[each] for each in self.used)] = joined
        if len(readings) != 1:
            problem = f"{len(row)} values under {width} column names. Is there a stray '{self.delimiter}'?"
            raise self._error(line, problem)
        return readings.popitem()[1]

    def _collected(
        self, batches: Iterable[Batch], typed: Collection[int]
    ) -> tuple[dict[int, Any], NDArray[np.int32]]:
        kept: dict[int, list[Any]] = {at: [] for at in self.used}
        lines, labelled = [np.empty(0, np.int32)], dict[int, str]()
        for numbers, columns in batches:
            holds_values = np.ones(len(numbers), bool)
            for at, row in self._odd_rows(columns):
                holds_values[at] = self._holds_values(row)
                if label := re.fullmatch(_TOTALS, next(filter(None, row), ""), re.IGNORECASE):
                    labelled[int(numbers[at])] = label[0]
            lines.append(numbers[holds_values])
            for at, parts in kept.items():
                cells = columns[at] if holds_values.all() else columns[at].filter(holds_values)
                parts.append(cells.to_numpy() if at in typed else pc.utf8_trim_whitespace(cells))
        whole = {
            at: np.concatenate(parts) if at in typed else joined_texts(parts) for at, parts in kept.items()
        }
        all_lines = np.concatenate(lines)
        if labelled and _has_totals(whole.values(), all_lines, labelled):
            raise self._error(max(labelled), "this is a row of totals. Delete it.")
        return whole, all_lines

    def _odd_rows(self, columns: list[Any]) -> Iterator[tuple[int, list[str]]]:
        """Yield the rows that may be empty, a remark, a header or totals, going by their first cell."""
        if columns[0].type != pa.string():
            return
        ends = pc.min_max(columns[0]).as_py().values()
        if all(end and end[0] in "0123456789" for end in ends) and not self.header[0][:1].isdigit():
            return
        firsts = pc.utf8_trim_whitespace(columns[0])
        odd = pc.match_substring_regex(firsts, _ODD_START, ignore_case=True)
        found = pc.indices_nonzero(pc.or_(odd, pc.equal(firsts, self.header[0].strip())))
        rows = zip(*(column.take(found).to_pylist() for column in columns), strict=True)
        for at, row in zip(found.to_pylist(), rows, strict=True):
            yield at, [str(cell).strip() for cell in row]

    def _holds_values(self, row: list[str]) -> bool:
        filled = list(filter(None, row))
        is_remark = len(filled) == 1 < len(row) and filled[0].startswith(_REMARKS)
        is_header = [row[0].lstrip("\ufeff"), *row[1:]] == [name.strip() for name in self.header]
        return bool(filled) and not is_remark and not is_header


def _without_empty_rows(lines: NDArray[np.int32], batch: Any) -> Batch:
    """Only a column of numbers has nulls. One in a row that has other values is a fault, to find as text."""
    if any(column.null_count for column in batch.columns):
        empty = np.array(
            [pc.equal(each, "") if each.type == pa.string() else each.is_null() for each in batch.columns]
        )
        kept = ~empty.all(0)
        lines, batch = lines[kept], batch.filter(kept)
        if any(column.null_count for column in batch.columns):
            raise pa.ArrowInvalid("A number is missing.")
    return lines, batch.columns


def _has_totals(
    columns: Iterable[Any], lines: Sequence[int] | NDArray[np.int32], labels: dict[int, str]
) -> bool:
    """Tell a row of totals from one that is merely called so, as a task may be called `sum`.

    `labels` has the rows that start with such a word, by line.
    """
    rows = np.searchsorted(lines, list(labels))
    if len(rows) == 1 and rows[0] == len(lines) - 1 and "total" in labels[max(labels)].lower():
        return True
    others, adding_up = ~np.isin(np.arange(len(lines)), rows), []
    since = rows[-2] + 1 if len(rows) > 1 else 0
    for column in columns:
        texts = pd.Series(column).astype(str)
        values = pd.to_numeric(texts.str.replace(r"[, ']", "", regex=True), errors="coerce").to_numpy(float)
        if np.isfinite(values[rows[-1]]) and values[rows[-1]]:
            sums = (np.nansum(values[others]), np.nansum(values[since : rows[-1]]))
            adding_up.append(bool(np.isclose(values[rows[-1]], sums, rtol=1e-4).any()))
    return 2 * sum(adding_up) > len(adding_up)
