"""A table's column of text: a pandas Series that Arrow holds, in about a byte a character."""

import re
from collections.abc import Iterable
from typing import Any, TypeAlias

import pandas as pd
import pyarrow as pa
from numpy import nan

Texts: TypeAlias = "pd.Series[str]"
BATCH_ROWS = 4096


def arrow_texts(cells: Iterable[str]) -> Any:
    """JSON can hold half of a surrogate pair, which is no character. It becomes a question mark."""
    return pa.array([cell.encode(errors="replace") for cell in cells], pa.string())


def joined_texts(batches: Iterable[Any]) -> Texts:
    dtype = pd.StringDtype("pyarrow", na_value=nan)
    return pd.Series(pd.array(pa.chunked_array(list(batches), pa.string()), dtype=dtype))


def texts_of(cells: Iterable[str]) -> Texts:
    return joined_texts([arrow_texts(cells)])


def first_marked(texts: Texts, pattern: str) -> int | None:
    """Return the first row that has a point or a comma, and is all `pattern`."""
    whole = re.compile(pattern)
    for start in range(0, len(texts), 16 * BATCH_ROWS):  # The first rows usually settle it.
        part = texts.iloc[start : start + 16 * BATCH_ROWS]
        part = part[part.str.contains("[.,]")]
        for row, text in zip(part.index, part, strict=True):
            if whole.fullmatch(text):
                return int(row)
    return None
