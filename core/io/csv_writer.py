"""Tables as CSV in which text stays text, even in a spreadsheet."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic_core import to_json

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?|-inf")
_NEEDS_QUOTES = re.compile(r'[,"\r\n]')
_ROWS_AT_ONCE = 4096


def _field(text: str) -> bytes:
    if _FORMULA.match(text) and not _NUMBER.fullmatch(text):
        text = f"'{text}"  # or a spreadsheet would run it
    return ('"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text).encode()


def _numbers(values: Any) -> list[bytes]:
    """Write the shortest digits that read back exactly. pydantic does that ten times faster than pandas."""
    text = to_json(values.tolist(), inf_nan_mode="constants")[1:-1]
    if not np.isfinite(values).all():
        text = text.replace(b"NaN", b"").replace(b"Infinity", b"inf")
    return text.split(b",")


class _Coded(NamedTuple):
    """Text that is written once for each distinct value."""

    codes: NDArray[np.intp]
    texts: list[bytes]

    @classmethod
    def of(cls, column: "pd.Series[Any]") -> Self:
        if column.dtype == object:  # As text, since 1, 1.0 and True are equal.
            column = column.map(str, na_action="ignore")
        codes, kinds = pd.factorize(column)  # A missing value has the code -1.
        return cls(codes + 1, [b"", *(_field(str(kind)) for kind in kinds.array)])

    def beside(self, right: Self) -> "_Coded":
        codes, kinds = pd.factorize(self.codes * len(right.texts) + right.codes)
        pairs = (divmod(kind, len(right.texts)) for kind in kinds.tolist())
        return _Coded(codes, [b"%b,%b" % (self.texts[own], right.texts[other]) for own, other in pairs])


def _parts(table: pd.DataFrame) -> list[_Coded | NDArray[Any]]:
    """Return the columns. Neighbours that repeat themselves, as a sweep's keys do, become one."""
    parts: list[_Coded | NDArray[Any]] = []
    for _, column in table.items():
        is_key = column.dtype == np.int64 and 8 * column.iloc[:_ROWS_AT_ONCE].nunique() < _ROWS_AT_ONCE
        if column.dtype in (np.float64, np.int64) and not is_key:
            parts.append(column.to_numpy())
        elif parts and isinstance(last := parts[-1], _Coded) and 8 * len(last.texts) < len(table):
            parts[-1] = last.beside(_Coded.of(column))
        else:
            parts.append(_Coded.of(column))
    return parts


def _fields(part: _Coded | NDArray[Any], rows: int) -> Iterator[list[bytes]]:
    starts = range(0, rows, _ROWS_AT_ONCE)
    if not isinstance(part, _Coded):
        return (_numbers(part[start : start + _ROWS_AT_ONCE]) for start in starts)
    texts = np.array(part.texts, object)
    return (texts[part.codes[start : start + _ROWS_AT_ONCE]].tolist() for start in starts)


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Return the table in UTF-8, without its index."""
    chunks = [b",".join(_field(str(name)) for name in table.columns)]
    for columns in zip(*(_fields(part, len(table)) for part in _parts(table)), strict=True):
        if len(columns) == 1:  # An empty line would not count as a row.
            chunks.append(b"\n".join(field or b'""' for field in columns[0]))
        else:
            chunks.append(b"\n".join(map(b",".join, zip(*columns, strict=True))))
    return b"\n".join([*chunks, b""])
