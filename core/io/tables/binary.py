"""Opens tables that are not text: Parquet files, folders of them, and Excel workbooks."""

import warnings
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from hwbed.core.errors import InputError
from hwbed.core.io.files import require_unpackable


def _start(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        return file.read(4)
    return b""


def is_parquet(path: Path) -> bool:
    return _start(path) == b"PAR1"


def is_workbook(path: Path) -> bool:
    if _start(path) == b"PK\x03\x04":
        with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
            return "xl/workbook.xml" in archive.namelist()
    return False


@contextmanager
def opened_parquet(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"not a valid Parquet file: {error}", where=str(path)) from error


def flattened(table: Any) -> Any:
    """Give each field of a struct a column of its own, such as usage.prompt_tokens."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def sheets_as_csv(path: Path) -> dict[str, bytes]:
    """Return each sheet that has any cell, by name. A line of the text is a row of the sheet."""
    with zipfile.ZipFile(path) as archive:
        require_unpackable(path, sum(member.file_size for member in archive.infolist()))
    try:
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that are not read
            sheets = pd.read_excel(path, None, header=None, dtype=str, na_filter=False, engine="openpyxl")
    except Exception as error:  # openpyxl raises errors of many kinds for a damaged file.
        raise InputError(f"not a valid Excel workbook: {error}", where=str(path)) from error
    return {
        str(name): sheet.to_csv(header=False, index=False, lineterminator="\n").encode()
        for name, sheet in sheets.items()
        if sheet.size
    }
