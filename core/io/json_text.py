"""JSON as users' files hold it: one value, or records, one to a line or in an array."""

import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError

MOST_DEPTH = 50
TOO_DEEP = f"values are nested more than {MOST_DEPTH} deep."
_REMARK = r"(?:```|//).*"
_BETWEEN = re.compile(rf"(?:[\s,\[\]\ufeff]+|{_REMARK})*+")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        twice = next(key for (key, _), kept in zip(pairs, [*found, None], strict=False) if key != kept)
        raise ValueError(f'found duplicate key "{twice}"; keep one')
    return found


_DECODER = json.JSONDecoder(object_pairs_hook=_unique)


def _problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {str(error).partition(': value has')[0]}."
    before, after = error.doc[: error.pos].rstrip()[-1:], error.doc[error.pos : error.pos + 2]
    if before == "," and after.startswith(("}", "]")):
        return f"not valid JSON: a comma comes before '{after[0]}'. Delete it."
    if after.startswith(("//", "/*", "#")):
        return "not valid JSON: it has no comments. Delete this one."
    return f"not valid JSON: {error.msg.removesuffix(' at')}."


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_DEPTH):
        inside = (each.values() if isinstance(each, dict) else each for each in level)
        if not (level := [item for items in inside for item in items if isinstance(item, dict | list)]):
            return False
    return True


def is_json(text: str) -> bool:
    return re.match(rf'(?:\s+|{_REMARK})*+(\[\s*)?\{{\s*"', text) is not None


def json_value(path: Path, text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        where = f"{path}, line {error.lineno}" if isinstance(error, json.JSONDecodeError) else str(path)
        raise InputError(_problem(error), where=where) from None
    if isinstance(value, dict | list) and _too_deep(value):
        raise InputError(TOO_DEEP, where=str(path))
    return value


def json_records(path: Path, text: str | Iterable[str]) -> Iterator[tuple[int, dict[str, object]]]:
    """Yield objects with their lines. The text may come in pieces, each of whole lines."""
    pieces = iter([text] if isinstance(text, str) else text)
    line, held, start, end = 1, "", 0, 0
    while True:
        gap = _BETWEEN.match(held, end)
        assert gap is not None
        line, start = line + held.count("\n", start, gap.end()), gap.end()
        try:
            record, end = _DECODER.raw_decode(held, start)
        except (ValueError, RecursionError) as error:
            cut_short = isinstance(error, json.JSONDecodeError) and error.pos == len(held)
            if cut_short and (more := _at_least(len(held) - start, pieces)):
                held, start, end = held[start:] + more, 0, 0
                continue
            if start == len(held):
                return
            if isinstance(error, json.JSONDecodeError) and not cut_short:
                # A record that is a line of its own may be found at fault only on the next.
                spans = re.compile(r"\{ *\n").match(held, start)
                line += held.count("\n", start, error.pos) if spans else 0
            raise InputError(_problem(error), where=f"{path}, line {line}") from None
        if not isinstance(record, dict):
            raise InputError("expected a JSON object.", where=f"{path}, line {line}")
        brackets = held.count("[", start, end) + held.count("{", start, end)
        if brackets > MOST_DEPTH and _too_deep(record):
            raise InputError(TOO_DEEP, where=f"{path}, line {line}")
        yield line, record


def _at_least(size: int, pieces: Iterator[str]) -> str:
    """Doubling what is held keeps the time for a long record linear."""
    taken = []
    for piece in pieces:
        taken.append(piece)
        if (size := size - len(piece)) < 0:
            break
    return "".join(taken)
