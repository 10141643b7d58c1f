"""Turns a table's column of text into numbers, refusing what could mean two things."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from hwbed.core.io.tables.text_column import Texts, first_marked

DECIMAL_MARKS = {"point": ".", "comma": ","}
_SPACERS = re.compile(r"(?<=\d)[ '’\u00a0\u2009\u202f](?=\d{3}(?!\d))")
_SIGN, _GROUP = "[-+−]?", r"[1-9]\d{0,2}"
_DOUBTFUL = rf"{_SIGN}{_GROUP}[.,]\d{{3}}"
_TELLING = (
    rf"(?!{_DOUBTFUL}$){_SIGN}"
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


def plain_type(sample: Sequence[str]) -> Any:
    """Return the Arrow type of cells whose decimal mark is in no doubt, and which a number holds in full."""
    if sample and all(re.fullmatch(r"\d{1,12}(\.\d+)?|\d{13}", cell) for cell in sample):
        if all(map(str.isdecimal, sample)):
            return pa.int64()
        if any(re.fullmatch(_TELLING, cell) for cell in sample):
            return pa.float64()
    return None


def _shown_mark(texts: Texts) -> str | None:
    if (row := first_marked(texts, _TELLING)) is None:
        return None
    last = max(".,", key=texts[row].rfind)
    return last if texts[row].count(last) == 1 else _OTHER[last]


def decimal_mark(texts: Texts, table: Iterable[Texts], *, point_is_usual: bool, whole: bool) -> str:
    """Return the mark that the column shows, or else the one that the rest of its table does.

    `whole` says that the column holds counts, and `point_is_usual` that commas part the table's cells.
    """
    if shown := _shown_mark(texts):
        return shown
    if (row := first_marked(texts, _DOUBTFUL)) is None:
        return "."
    mark, others = texts[row][-4], set(filter(None, map(_shown_mark, table)))
    has_fractions = first_marked(texts, rf"{_DOUBTFUL}(?<!000)") is not None
    # Among counts, 1.000 is in doubt beside 374, and so is a column that never passes 9.000.
    is_mixed = whole and not has_fractions and texts.str.isdecimal().any()
    is_small = whole and not has_fractions and texts.str.len().max() <= len("9.000")
    if point_is_usual and mark == ".":
        if others != {","} and not is_mixed and not (is_small and not others):
            return "."
    elif whole and has_fractions:
        return _OTHER[mark]
    elif others == {mark}:
        if not is_mixed:
            return mark
    elif others == {_OTHER[mark]} and (whole or point_is_usual):  # Else a version, 0.19, could mislead.
        return _OTHER[mark]
    elif whole and point_is_usual:
        return "."
    raise DoubtfulMark(row, f"is '{texts[row]}', which may have a decimal mark or a thousands mark.")


def plain_integers(texts: Texts) -> NDArray[np.float64] | None:
    """Return the numbers of a column that has nothing but digits, and so no mark to find."""
    cells = pa.array(texts)
    if pc.all(pc.ascii_is_decimal(cells)).as_py():
        with suppress(pa.ArrowInvalid):  # too many digits
            return np.asarray(cells.cast(pa.int64()), float)
    return None


def numbers(texts: Texts, mark: str) -> NDArray[np.float64]:
    """Parse finite numbers that have this decimal mark, with or without thousands marks."""
    values: NDArray[np.float64] | None = None
    if mark == "." or not texts.str.contains(".", regex=False).any():
        plain = texts if mark == "." else texts.str.replace(",", ".", regex=False)
        with suppress(pa.ArrowInvalid):
            values = np.require(pa.array(plain).cast(pa.float64()), requirements="W")
    if values is None:
        codes, distinct = texts.factorize()
        values = np.array([_number(text, mark) for text in distinct])[codes]
    if not (finite := np.isfinite(values)).all():
        row = int(finite.argmin())
        raise unexpected(row, texts[row], "a number")
    return values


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
