"""Finds the header of a table whose column names are not known beforehand."""

import csv
import re
from collections import Counter
from collections.abc import Sequence

from hwbed.core.errors import InputError
from hwbed.core.io.tables.number_column import is_number

_INDEX_NAMES = ("", "Unnamed: 0", "__index_level_0__")


def split(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True), [])


def _heads(line: str, below: Sequence[str]) -> bool:
    """A header has no number in it, and none of its names comes again as a value."""
    first, *rest = (set(filter(None, map(str.strip, re.split(r"[\t;|,]", each)))) for each in (line, *below))
    return not any(map(is_number, first)) and not any(first & each for each in rest)


def find_header(lines: Sequence[str]) -> tuple[int, str]:
    """Return the header's line number and the delimiter: the one that gives most lines the same width."""
    numbered = [(number, line) for number, line in enumerate(lines, start=1) if line.strip()]
    remarks = next((at for at, (_, line) in enumerate(numbered) if not line.startswith("# ")), 0)
    if remarks and not _heads(numbered[remarks][1], [line for _, line in numbered[remarks + 1 :]]):
        remarks -= 1  # The last is the header, as numpy writes it, or as in "# of rooms".
    numbered = numbered[remarks:]
    most, found = 0, (numbered[0][0] if numbered else 1, ",")
    for delimiter in "\t;|,":  # A comma comes last, since it may be the decimal mark.
        rows = [(number, split(line, delimiter)) for number, line in numbered]
        widths = Counter(len(row) for _, row in rows if len(row) > 1)
        for width, count in widths.most_common(1):
            # A spreadsheet pads a title to the table's width, and rows may omit their last empty values.
            full = [at for at, row in rows if len(row) >= width - 1 and any(row[1:])]
            if count > most and 2 * widths.total() >= len(rows) and full:
                most, found = count, (full[0], delimiter)
    return found


def named_columns(header: Sequence[str], where: str) -> dict[str, int]:
    """Return each column's position, leaving out the index that pandas or R wrote."""
    names = [name.strip() for name in header]
    names[:1] = [re.sub(r"^# (?!of )", "", name) for name in names[:1]]
    while names and not names[-1]:
        names.pop()
    positions = {name: at for at, name in enumerate(names) if name not in _INDEX_NAMES}
    if "" in names[1:]:
        raise InputError(f"column {names.index('', 1) + 1} has no name.", where=where)
    counted = list(positions) == [str(at) for at in range(len(positions))]  # pandas' default names
    if not positions or (2 * sum(map(is_number, names)) >= len(names) and not counted):
        raise InputError("the first row must name the columns, in words. Add or edit it.", where=where)
    if twice := [name for name in positions if names.count(name) > 1]:
        raise InputError(f"there are two columns named {twice[0]}. Keep one.", where=where)
    return positions
