"""Shell text in which every value stays a value."""

import json
import shlex
from collections.abc import Iterable, Mapping
from typing import Any

SHEBANG = "#!/usr/bin/env bash"


class Code(str):
    """Our own text, for the shell to expand. Any other value is quoted."""


def required(variable: str) -> Code:
    """The script stops here, and names the variable, if it is not set."""
    return Code(f'"${{{variable}:?}}"')


def word(value: Any) -> str:
    if isinstance(value, Code):
        return value
    if not isinstance(value, dict):
        return shlex.quote(str(value))
    text = shlex.quote(json.dumps(value))
    for code in _codes(value):  # The quotes close around each, so that it expands within the JSON.
        text = text.replace(json.dumps(code), f"\"'{code}'\"")
    return text


def _codes(mapping: Mapping[str, Any]) -> Iterable[Code]:
    for value in mapping.values():
        if isinstance(value, Code):
            yield value
        elif isinstance(value, dict):
            yield from _codes(value)


def command(start: str, flags: Mapping[str, Any], *more: str, dashes: bool = True) -> str:
    """Put each flag on a line. True is a switch, False its --no- form, and None is left out."""
    lines = [start]
    for key, value in flags.items():
        flag = key.replace("_", "-") if dashes else key
        if isinstance(value, bool):
            lines.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            lines.append(f"--{flag} {word(value)}")
    return " \\\n  ".join([*lines, *more])


def script_text(notes: Iterable[str], lines: Iterable[str]) -> str:
    comments = (f"# {' '.join(note.split())}" for note in dict.fromkeys(notes))
    return "\n".join([SHEBANG, *comments, *lines, ""])
