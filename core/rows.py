"""The rows of delimited text under its header, in batches, each row with its line."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from hwbed.core.columns import BATCH_ROWS
from hwbed.core.errors import InputError

MOST_CELL_CHARACTERS = 10_000_000
_TOTALS = r"(?:grand |sub)?totals?:?|sum:?"
_ODD_START = re.compile(rf"\n(?:[\s#`\ufeff]|(?:{_TOTALS})\s)", re.IGNORECASE)

Batch = tuple[Sequence[int], list[list[str]]]


def delimited_rows(
    path: Path, lines: Iterable[str], delimiter: str, header: list[str], header_line: int
) -> Iterator[Batch]:
    """Every row is as wide as the header. Empty rows, remarks and repeats of the header are left out."""
    csv.field_size_limit(max(csv.field_size_limit(), MOST_CELL_CHARACTERS))  # A cell may hold a prompt.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        start, rows = header_line + reader.line_num + 1, list[list[str]]()
        try:
            rows.extend(itertools.islice(reader, BATCH_ROWS))
        except csv.Error as error:
            where = f"{path}, line {_starts(start, rows)[-1]}"
            raise InputError(f"not valid CSV: {error}. Check the quotes.", where=where) from error
        if not rows:
            return
        stop = header_line + reader.line_num + 1
        numbers = range(start, stop) if stop - start == len(rows) else _starts(start, rows)[:-1]
        if not _all_ordinary(rows, header):
            kept = [
                (line, (row + [""] * len(header))[: len(header)])
                for line, row in zip(numbers, rows, strict=True)
                if _holds_values(row, header, delimiter, path, line)
            ]
            numbers, rows = [line for line, _ in kept], [row for _, row in kept]
        if rows:
            yield numbers, rows


def _starts(line: int, rows: list[list[str]]) -> Sequence[int]:
    """Return the line of each row, and of the next. A quoted cell may span several."""
    return list(itertools.accumulate((1 + "".join(row).count("\n") for row in rows), initial=line))


def _all_ordinary(rows: list[list[str]], header: list[str]) -> bool:
    """A quick test that spares most batches `_holds_values`."""
    if set(map(len, rows)) != {len(header)}:
        return False
    firsts = [row[0] for row in rows]
    return header[0] not in firsts and not _ODD_START.search("\n{}\n".format("\n".join(firsts)))


def _holds_values(row: list[str], header: list[str], delimiter: str, path: Path, line: int) -> bool:
    if len(row) > len(header) and any(map(str.strip, row[len(header) :])):
        problem = f"{len(row)} values under {len(header)} column names."
        raise InputError(f"{problem} Is there a stray '{delimiter}'?", where=f"{path}, line {line}")
    if not (filled := [value for value in row if value.strip()]):
        return False
    if re.fullmatch(_TOTALS, filled[0].strip(), re.IGNORECASE):
        raise InputError("this is a row of totals. Delete it.", where=f"{path}, line {line}")
    is_remark = len(filled) == 1 < len(header) and filled[0].startswith(("# ", "```"))
    is_header = row[1:] == header[1:] and row[0].lstrip("\ufeff") == header[0]
    return not (is_remark or is_header)
