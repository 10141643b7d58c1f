"""Turns what the trace reader asks of a scenario into a question that the page can put with choices."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.tables.reader import ANY_COLUMNS, read_table

_REMEDY = re.compile(r"(.*)Set `(\w+)` to (.*), as in `trace: ", re.DOTALL)
_MOST_COLUMNS = 200


def question_in(message: str, path: Path) -> dict[str, Any] | None:
    """Return the settings that would answer a refusal, with their choices, if it is that kind."""
    if found := _REMEDY.match(message):
        choices = [each for each in re.split(", | or ", found[3]) if each != "your own"]
        return {"text": found[1].strip(), "settings": [found[2]], "choices": choices}
    if "input_column" in message or message.startswith("no known columns"):
        with suppress(InputError):
            columns = list(read_table(path, [ANY_COLUMNS]).columns)[:_MOST_COLUMNS]
            text = "Which columns hold the token counts?"
            return {"text": text, "settings": ["input_column", "output_column"], "choices": columns}
    return None
