"""Joins many small tables into one, under their keys."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

_NUMERIC_TYPES = set(map(np.dtype, ("bool", "int8", "uint8", "int32", "int64", "float32", "float64")))


def joined_tables(parts: Iterable[tuple[str, Mapping[str, Any], pd.DataFrame]]) -> dict[str, pd.DataFrame]:
    """Take names, keys and tables. Join the tables of each name, with their keys as the first columns."""
    found: dict[str, list[tuple[Mapping[str, Any], pd.DataFrame]]] = {}
    for name, keys, table in parts:
        found.setdefault(name, []).append((keys, table))
    return {name: pd.concat(_keyed(tables), ignore_index=True) for name, tables in found.items()}


def _keyed(parts: Iterable[tuple[Mapping[str, Any], pd.DataFrame]]) -> Iterator[pd.DataFrame]:
    """Neighbours with the same columns get their keys together, which a large sweep needs for speed."""
    for _, alike in itertools.groupby(parts, lambda part: (list(part[0]), part[1].columns.tolist())):
        keys, tables = zip(*alike, strict=True)
        owners = np.repeat(range(len(tables)), [len(table) for table in tables])
        front = pd.DataFrame(list(keys), index=range(len(keys))).take(owners).reset_index(drop=True)
        yield pd.concat([front, _stacked(tables)], axis=1)


def _stacked(tables: Sequence[pd.DataFrame]) -> pd.DataFrame:
    """Join tables with the same columns. numpy is much the faster, where each column has one numeric type."""
    columns = list(zip(*map(column_arrays, tables), strict=True))
    types = [{part.dtype for part in parts} for parts in columns]
    if not types or not all(len(each) == 1 and each <= _NUMERIC_TYPES for each in types):
        return pd.concat(tables, ignore_index=True)
    stacked = pd.DataFrame(dict(enumerate(map(np.concatenate, columns))), copy=False)
    return stacked.set_axis(tables[0].columns, axis=1)


def column_arrays(table: pd.DataFrame) -> Iterator[Any]:
    quick = getattr(pd.DataFrame, "_iter_column_arrays", None)  # It makes no Series: ten times faster.
    return iter(quick(table) if quick else (column.values for _, column in table.items()))
