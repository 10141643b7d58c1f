"""Turns a table's column of text into numbers or times, refusing what could mean two things."""

import re
import warnings
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_SPACERS = re.compile(r"(?<=\d)[ '’\u00a0\u202f](?=\d{3}(?!\d))")
_MAYBE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_DAY_AND_MONTH = re.compile(r"(\d{1,2})[/.-](\d{1,2})[/.-]\d{2,4}\b")
_ISO_EXAMPLE = "2023-11-16 18:15:46.68"


class FieldError(Exception):
    """`problem` continues a sentence that starts with the column's name."""

    def __init__(self, row: int, problem: str) -> None:
        self.row = row
        self.problem = problem


def is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", text) is not None


def numbers(texts: Sequence[str], *, point_is_usual: bool) -> NDArray[np.float64]:
    """Parse finite numbers, with a decimal point or comma and with or without thousands marks."""
    try:
        values = np.array(texts, dtype=float)
        if not point_is_usual:
            _decimal_mark(texts, point_is_usual)
    except ValueError:
        texts = [str(text) for text in texts]
        mark = _decimal_mark(texts, point_is_usual)
        values = np.array([_number(text, mark) for text in texts])
    _refuse_first(~np.isfinite(values), texts, "a number")
    return values


def _refuse_first(wrong: NDArray[np.bool], texts: Sequence[str], expected: str) -> None:
    if wrong.any():
        row = int(wrong.argmax())
        missing = "is missing. Fill it in, or delete the row."
        raise FieldError(row, f"must be {expected}; got '{texts[row]}'." if texts[row] else missing)


def _decimal_mark(texts: Sequence[str], point_is_usual: bool) -> str:
    doubtful = None
    for row, text in enumerate(texts):
        last = max(text.rfind("."), text.rfind(","))
        if _MAYBE_THOUSANDS.fullmatch(text):
            doubtful = row if doubtful is None else doubtful
        elif last >= 0:
            return text[last] if text.count(text[last]) == 1 else ".,"[text[last] == "."]
    if doubtful is not None and not point_is_usual:
        problem = f"is '{texts[doubtful]}', which may have a decimal mark or a thousands mark."
        raise FieldError(doubtful, f"{problem} Save the file without thousands marks, or with two decimals.")
    return "."


def _number(text: str, mark: str) -> float:
    thousands = ".,"[mark == "."]
    whole, _, fraction = _SPACERS.sub(thousands, text.replace("−", "-")).partition(mark)
    if thousands in whole and not re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}(\{thousands}\d{{3}})+", whole):
        return np.nan
    try:
        return float(whole.replace(thousands, "") + (f".{fraction}" if mark in text else ""))
    except ValueError:
        return np.nan


def timestamps(texts: Sequence[str]) -> NDArray[np.float64]:
    """Parse dates with times, and return seconds since the earliest."""
    column = pd.Series(texts, dtype=object).str.replace(r"(:\d\d),(\d)", r"\1.\2", regex=True)
    _refuse_first(
        ~column.str.contains(r"\d:\d\d").to_numpy(bool), texts, f"a date and time, like {_ISO_EXAMPLE}"
    )
    times = pd.to_datetime(column, format="ISO8601", utc=True, errors="coerce")
    if times.isna().any():
        if not re.search(r"\d\D+\d+\D+\d+\D+\d+:\d|[A-Za-z]{3}", texts[0]):
            raise FieldError(0, f"is '{texts[0]}', which has no date. Write it like {_ISO_EXAMPLE}.")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about formats that pandas then parses one by one
            times = pd.to_datetime(
                column, format="mixed", dayfirst=_day_first(texts), utc=True, errors="coerce"
            )
    _refuse_first(times.isna().to_numpy(), texts, f"a date and time, like {_ISO_EXAMPLE}")
    return np.asarray((times - times.min()) / pd.Timedelta(seconds=1), dtype=float)


def _day_first(texts: Sequence[str]) -> bool:
    dates = {
        (int(m[1]), int(m[2])): row for row, text in enumerate(texts) if (m := _DAY_AND_MONTH.match(text))
    }
    day_first, month_first = (any(date[position] > 12 for date in dates) for position in (0, 1))
    if len(dates) > 1 and day_first == month_first:  # Within a single day, the order changes nothing.
        row = min(dates.values())
        raise FieldError(
            row, f"is '{texts[row]}': is the day or the month first? Write it like {_ISO_EXAMPLE}."
        )
    return day_first
