"""Tables as CSV in which text stays text, even in a spreadsheet."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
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


def _fields(column: "pd.Series[Any]") -> Iterator[list[bytes]]:
    starts = range(0, len(column), _ROWS_AT_ONCE)
    is_key = column.dtype == np.int64 and 8 * column.iloc[:_ROWS_AT_ONCE].nunique() < _ROWS_AT_ONCE
    if column.dtype in (np.float64, np.int64) and not is_key:  # A key's few values are each written once.
        values = column.to_numpy()
        return (_numbers(values[start : start + _ROWS_AT_ONCE]) for start in starts)
    if column.dtype == object:  # As text, since 1, 1.0 and True are equal.
        column = column.map(str, na_action="ignore")
    codes, kinds = pd.factorize(column)  # A missing value has the code -1.
    texts = np.array([*(_field(str(kind)) for kind in kinds.array), b""], object)
    return (texts[codes[start : start + _ROWS_AT_ONCE]].tolist() for start in starts)


def csv_bytes(table: pd.DataFrame) -> bytes:
    """Return the table in UTF-8, without its index."""
    chunks = [b",".join(_field(str(name)) for name in table.columns)]
    for columns in zip(*(_fields(column) for _, column in table.items()), strict=True):
        if len(columns) == 1:  # An empty line would not count as a row.
            chunks.append(b"\n".join(field or b'""' for field in columns[0]))
        else:
            chunks.append(b"\n".join(map(b",".join, zip(*columns, strict=True))))
    return b"\n".join([*chunks, b""])
