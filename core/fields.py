"""Turns a table's column of text into numbers, refusing what could mean two things."""

import re
import unicodedata
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from hwbed.core.columns import END, Texts

DECIMAL_MARKS = {"point": ".", "comma": ","}
_SPACERS = re.compile(r"(?<=\d)[ '’\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_SIGN, _GROUP = "[-+−]?", r"[1-9]\d{0,2}"
_DOUBTFUL = rf"{_SIGN}{_GROUP}[.,]\d{{3}}"
_TELLING = (
    rf"(?!{_DOUBTFUL}{END}){_SIGN}"
    rf"(?:[\d '’\u00a0\u2009\u202f]*[.,]\d+(?:[eE][-+]?\d+)?"
    rf"|{_GROUP}(?:,\d{{3}})+(?:\.\d+)?|{_GROUP}(?:\.\d{{3}})+(?:,\d+)?)"
)
_OTHER = {".": ",", ",": "."}


class FieldError(Exception):
    """`problem` continues a sentence that starts with the column's name."""

    def __init__(self, row: int, problem: str) -> None:
        self.row = row
        self.problem = problem


class DoubtfulMark(FieldError):
    """A number such as 1.234, in a table that does not show its decimal mark."""


def unexpected(row: int, text: str, expected: str) -> FieldError:
    missing = "is missing. Fill it in, or delete the row."
    return FieldError(row, f"must be {expected}; got '{text[:80]}'." if text else missing)


def is_number(text: str) -> bool:
    return re.fullmatch(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?", text) is not None


def _shown_mark(texts: Texts) -> str | None:
    if (row := texts.find(_TELLING, having=".,")) is None:
        return None
    last = max(".,", key=texts[row].rfind)
    return last if texts[row].count(last) == 1 else _OTHER[last]


def decimal_mark(texts: Texts, table: Iterable[Texts], *, point_is_usual: bool, whole: bool) -> str:
    """Return the mark that the column shows, or else the one that the rest of its table does."""
    if shown := _shown_mark(texts):
        return shown
    if (row := texts.find(_DOUBTFUL, having=".,")) is None:
        return "."
    mark, others = texts[row][-4], set(filter(None, map(_shown_mark, table)))
    if point_is_usual and mark == ".":
        if others != {","}:
            return "."
    elif whole and texts.find(rf"{_DOUBTFUL}(?<!000)", having=mark) is not None:
        return _OTHER[mark]  # A count has no fraction.
    elif others == {mark}:
        if not (whole and any(map(str.isdecimal, texts))):  # 1.000 among counts such as 374 stays in doubt.
            return mark
    elif others == {_OTHER[mark]} and (whole or point_is_usual):  # Else a version, 0.19, could mislead.
        return _OTHER[mark]
    elif whole and point_is_usual:
        return "."
    raise DoubtfulMark(row, f"is '{texts[row]}', which may have a decimal mark or a thousands mark.")


def numbers(texts: Texts, mark: str) -> NDArray[np.float64]:
    """Parse finite numbers that have this decimal mark, with or without thousands marks."""
    values = np.empty(len(texts))
    for rows, packed in texts.batches():
        values[rows] = _batch(packed[1:-1], mark)
        if not (finite := np.isfinite(values[rows])).all():
            row = rows.start + int(finite.argmin())
            raise unexpected(row, texts[row], "a number")
    return values


def _batch(joined: str, mark: str) -> list[float]:
    if _OTHER[mark] not in joined:
        try:
            return list(map(float, joined.replace(",", ".").split(END)))
        except ValueError:
            pass
    return [_number(text, mark) for text in joined.split(END)]


def _number(text: str, mark: str) -> float:
    thousands = _OTHER[mark]
    if "．" in text:  # typed in full-width characters
        text = unicodedata.normalize("NFKC", text)
    whole, _, fraction = _SPACERS.sub(thousands, text.replace("−", "-")).partition(mark)
    if thousands in whole and not re.fullmatch(rf"[+-]?{_GROUP}(\{thousands}\d{{3}})+", whole):
        return np.nan
    try:
        return float(whole.replace(thousands, "") + (f".{fraction}" if mark in text else ""))
    except ValueError:
        return np.nan
