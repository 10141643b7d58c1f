"""A cell's result as bytes that hold only data: a JSON header, then the arrays and files that it lists.

Unlike a pickle, they can run no code when they are read. Every value comes back with its type.
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd
from pydantic_core import to_json

from hwbed.core.display.join_tables import column_arrays
from hwbed.core.study import Result

_PLAIN = {type(None), bool, int, float, str}
_NUMERIC = "biufcmM"
_TEXT: Any = pd.StringDtype(na_value=np.nan)


def pack(result: Result) -> bytes:
    """Raises `TypeError` for a result that holds objects other than numbers, text, arrays and tables."""
    blobs: list[bytes] = []

    def packed(value: Any) -> Any:
        """Return a plain value as it is, and any other as a list that starts with its kind."""
        if type(value) in _PLAIN:
            return value
        if type(value) is np.ndarray and value.dtype.kind in _NUMERIC:
            blobs.append(value.tobytes())
            return ["array", value.dtype.str, value.shape]
        if isinstance(value, pd.DataFrame):
            arrays = map(packed, column_arrays(value))
            return ["table", packed_part(value.index), packed_part(value.columns), *arrays]
        if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
            return ["scalar", value.dtype.str, value.item()]
        if isinstance(value, str):
            return str(value)
        if isinstance(value, bytes):
            blobs.append(value)
            return ["bytes"]
        if type(value) in (list, tuple):
            return [type(value).__name__, *all_packed(value)]
        if isinstance(value, Mapping):
            return ["dict", *all_packed(value), *all_packed(value.values())]
        return packed_part(value)

    def all_packed(values: Iterable[Any]) -> list[Any]:
        return [value if type(value) in _PLAIN else packed(value) for value in values]

    def packed_part(value: Any) -> Any:
        if isinstance(value, pd.RangeIndex):
            return ["range", value.start, value.stop, value.step, packed(value.name)]
        if isinstance(value, pd.MultiIndex):
            return ["levels", *(packed(value.get_level_values(level)) for level in range(value.nlevels))]
        if (
            isinstance(value, pd.Index) and value.dtype == _TEXT and value.name is None
        ):  # as most columns' names
            return ["names", *value.tolist()]
        if isinstance(value, pd.Index):
            return ["index", packed(value.values), packed(value.name)]
        if isinstance(value, pd.Categorical):
            return ["categories", packed(value.codes), packed(value.categories), value.ordered]
        if isinstance(value, np.ndarray | pd.api.extensions.ExtensionArray) and value.ndim == 1:
            return ["column", str(value.dtype), *all_packed(np.asarray(value, object))]
        if value is pd.NA:
            return ["missing"]
        raise TypeError(f"a {type(value).__name__} cannot be saved")

    if type(result) is not Result:  # It would come back without its own fields.
        raise TypeError(f"a {type(result).__name__} cannot be saved")
    parts = packed([getattr(result, field.name) for field in fields(Result)])
    return b"".join(
        [to_json([parts, [len(blob) for blob in blobs]], inf_nan_mode="constants"), b"\n", *blobs]
    )


def unpack(content: bytes) -> Result:
    header, _, rest = content.partition(b"\n")
    parts, sizes = json.loads(header)
    blobs = (rest[end - size : end] for size, end in zip(sizes, np.cumsum(sizes).tolist(), strict=True))

    def unpacked(value: Any) -> Any:
        if not isinstance(value, list):
            return value
        if value[0] == "array":
            return np.frombuffer(next(blobs), value[1]).reshape(value[2]).copy()
        return next(blobs) if value[0] == "bytes" else _MAKERS[value[0]](*map(unpacked, value[1:]))

    return Result(*unpacked(parts))


def _column(dtype: Any, *values: Any) -> Any:
    return np.fromiter(values, object, len(values)) if dtype == "object" else pd.array(values, dtype)


def _table(index: "pd.Index[Any]", names: "pd.Index[Any]", *columns: Any) -> pd.DataFrame:
    # Left to itself, pandas would take a column of objects for one of text.
    kept = (pd.Series(each, index, object) if each.dtype == object else each for each in columns)
    table = pd.DataFrame(dict(enumerate(kept)), index)
    table.columns = names
    return table


_MAKERS: dict[str, Any] = {
    "scalar": lambda dtype, value: np.dtype(dtype).type(value),
    "list": lambda *items: list(items),
    "tuple": lambda *items: items,
    "dict": lambda *parts: dict(zip(parts[: len(parts) // 2], parts[len(parts) // 2 :], strict=True)),
    "table": _table,
    "range": lambda start, stop, step, name: pd.RangeIndex(start, stop, step, name=name),
    "levels": lambda *levels: pd.MultiIndex.from_arrays(levels),
    "index": lambda values, name: pd.Index(values, values.dtype, name=name, tupleize_cols=False),
    "names": lambda *names: pd.Index(names, _TEXT),
    "categories": pd.Categorical.from_codes,
    "column": _column,
    "missing": lambda: pd.NA,
}
