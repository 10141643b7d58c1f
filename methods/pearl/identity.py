"""The name by which a document is hashed to its shard.

No name may change when another document comes or goes. So a name never depends on a position, on a number
that could be one, or on the type of a container's index, which pandas changes when a row is dropped.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.errors import InputError
from hwbed.methods.shared.language.records import Record

Documents = Mapping[Any, str | Record] | Iterable[str | Record]


def _is_missing(label: Any) -> bool:
    return pd.isna(label) is True or (isinstance(label, str) and not label.strip())


def _is_name(label: Any) -> bool:
    """Tell whether a label can be trusted not to be a position."""
    if isinstance(label, tuple):
        return all(map(_is_name, label))
    if isinstance(label, Number | np.bool_) or _is_missing(label):
        return False
    return re.fullmatch(r"(line|row) \d+", str(label)) is None


def _text(key: Any, item: Any) -> str:
    text = item.text if isinstance(item, Record) else item
    if not isinstance(text, str) or not text.strip():
        fault = "is empty" if isinstance(text, str) else f"is a {type(text).__name__}, not text"
        raise InputError(f"document {item.id if isinstance(item, Record) else key!r} {fault}.")
    return text.strip()  # A file's last line may lack the newline that it has when another follows.


def _require_one_text(texts: dict[Any, str], label: Any, text: str, remedy: str) -> None:
    """Refuse texts that seem to belong together, by a label that cannot put them in one shard."""
    if texts.setdefault(label, text) != text:
        raise InputError(f"{label!r} is the id of several texts, but {remedy}")


_NUMBERED = (
    "a number may be a position, and is never used as an id. To protect them as one, give the ids as "
    "strings, as `series.rename(str)` does. If they are separate documents, give a list of the texts."
)
_ASKED = (
    "an id beside a question is taken for the question's. To protect them as one, give the documents "
    "without their questions."
)


def identified(documents: Documents) -> Iterator[tuple[str, str]]:
    """Yield each document's name and text.

    A name is a Series' label or a record's id, or else the text. Equal texts then count once, unless their
    owner keeps them apart, in a mapping or under a named index. There the copies are numbered, so that
    whichever one is removed, only the last number goes.
    """
    if isinstance(documents, str | bytes) or not np.iterable(documents):
        raise InputError("documents must be a list of texts or records, or a mapping from ids to texts.")
    if hasattr(documents, "columns"):  # Iterating over a table would give its header.
        raise InputError("documents is a table. Give its column of texts, or a mapping from ids to texts.")
    given: Any = documents
    labelled = isinstance(given, pd.Series)
    keyed = hasattr(given, "items")
    apart = any(name is not None for name in given.index.names) if labelled else keyed
    copies: Counter[str] = Counter()
    numbered: dict[Any, str] = {}
    asked: dict[Any, str] = {}
    for key, item in given.items() if keyed else enumerate(given):
        text = _text(key, item)
        own = item.id if isinstance(item, Record) else None
        if labelled and _is_name(key):
            yield str(key), text
            continue
        if labelled and not _is_missing(key):
            if numbered.get(key) == text:
                continue
            _require_one_text(numbered, key, text, _NUMBERED)
        if _is_name(own):
            if not item.question:
                yield str(own).removesuffix(".0"), text  # One missing id makes pandas write 7 as 7.0.
                continue
            _require_one_text(asked, own, text, _ASKED)
        elif isinstance(own, Number) and not _is_missing(own):
            _require_one_text(asked, own, text, _NUMBERED)
        yield (f"{copies[text]} {text}" if copies[text] else text), text
        if apart:
            copies[text] += 1
