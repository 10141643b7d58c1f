"""Tells a quoted cell that spans lines from a stray quote, which would swallow the rows up to the next.

Some logs are written with no escaping. A prompt that starts with a quote then looks like a quoted cell.
"""

import csv
import itertools
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from hwbed.core.errors import InputError
from hwbed.core.io.tables.number_column import is_number


def strict_reader(lines: Iterable[str], delimiter: str) -> Any:
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


class _Record(NamedTuple):
    """The lines that a strict reader takes for one row, or on which it fails."""

    line: int
    texts: list[str]
    is_valid: bool


@dataclass(frozen=True)
class Shape:
    """What a row of the table looks like."""

    delimiter: str
    width: int
    counts: Collection[int]
    """In a log, the positions of the columns that must hold numbers."""
    others: Collection[int]
    """In a log, those of the other columns in use, such as its times."""

    def cells(self, text: str) -> list[str]:
        return text.removesuffix("\n").split(self.delimiter)

    def is_row(self, text: str, model: str) -> bool:
        """Return whether a line fills the header, and has numbers where a row would, quotes aside."""
        cells, model_cells = self.cells(text), self.cells(model)
        if len(cells) < self.width or len(model_cells) < self.width:
            return False
        if self.counts:  # Delimiters in the text move the columns after it.
            surplus = len(cells) - self.width
            return all(
                is_number(cells[at].strip()) or is_number(cells[at + surplus].strip()) for at in self.counts
            )
        pairs = zip(cells[: self.width], model_cells, strict=False)
        kinds = [
            (is_number(cell.strip()), is_number(other.strip())) for cell, other in pairs if cell and other
        ]
        return all(a == b for a, b in kinds) and (self.delimiter == "\t" or (True, True) in kinds)

    def rise(self, texts: Iterable[str]) -> bool:
        """Return whether these lines' times rise, as a log's rows' would."""
        rows = [cells for cells in map(self.cells, texts) if len(cells) >= self.width]
        for at in self.others:
            is_after_text = {*range(at, self.width)} <= {*self.counts, *self.others}
            times = _times([row[at - self.width if is_after_text else at].strip() for row in rows])
            if times and all(earlier < later for earlier, later in itertools.pairwise(times)):
                return True
        return False


def _times(cells: list[str]) -> list[Any]:
    """Return values that sort as these numbers or ISO dates do, or nothing."""
    if all(map(is_number, cells)):
        return [float(cell.replace(",", ".")) for cell in cells]
    return cells if all(re.match(r"\d{4}-\d\d-\d\d", cell) for cell in cells) else []


def _records(lines: Iterable[str], first_line: int, delimiter: str) -> Iterator[_Record]:
    ours, theirs = itertools.tee(lines)
    reader, read = strict_reader(theirs, delimiter), 0
    while True:
        try:
            if next(reader, None) is None:
                return
            is_valid = True
        except csv.Error:
            is_valid = False
        texts = list(filter(str.strip, itertools.islice(ours, reader.line_num - read)))
        if texts:
            yield _Record(first_line + read, texts, is_valid)
        read = reader.line_num


def has_stray_quotes(lines: Iterable[str], first_line: int, shape: Shape, name: str) -> bool:
    """Return whether each line is a row, whatever its quotes. Raise if the file could be read both ways."""
    has_cells_of_lines = has_broken_quotes = False
    doubtful: list[tuple[int, bool, bool]] = []  # the line, whether times rise, and whether a row follows
    records = itertools.chain(_records(lines, first_line, shape.delimiter), [_Record(0, [], True)])
    for (line, texts, is_valid), following in itertools.pairwise(records):
        if is_valid and len(texts) == 1:
            continue
        first, *rest = (shape.is_row(text, texts[0]) for text in texts)
        are_rows = first and 2 * sum(rest) >= len(rest)
        if not is_valid:
            has_broken_quotes |= are_rows
        elif are_rows:
            doubtful.append((line, shape.rise([*texts, *following.texts[:1]]), bool(following.texts)))
        else:
            has_cells_of_lines = True
    if not doubtful:
        return has_broken_quotes and not has_cells_of_lines
    if has_cells_of_lines:
        if not has_broken_quotes and not any(rises for _, rises, _ in doubtful):
            return False
    elif (
        has_broken_quotes
        or shape.delimiter == "\t"
        or all(rises and goes_on for _, rises, goes_on in doubtful)
    ):
        return True
    raise InputError(
        "a quote here runs on over lines that look like rows. If they are rows, delete the quote. If they "
        "are one cell's text, delete its column, or save the table as JSON lines or Parquet.",
        where=f"{name}, line {doubtful[0][0]}",
    )
