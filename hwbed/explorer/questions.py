"""Turns what the trace reader asks of a scenario into a question that the page can put with choices."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.tables.reader import ANY_COLUMNS, read_table

_REMEDY = re.compile(r"(.*)Set `(\w+)` to (.*), as in `trace: ", re.DOTALL)
_MOST_COLUMNS = 200
_OUTPUT_LENGTHS = [50, 100, 200, 500, 1000, 2000]


def _question(text: str, settings: list[str], choices: list[Any]) -> dict[str, Any]:
    return {"text": text, "keys": [f"workload.{name}" for name in settings], "choices": choices}


def question_in(error: InputError, trace: Path) -> dict[str, Any] | None:
    """Return the keys that would answer a refusal of this trace, with their choices, if it is that kind."""
    if error.key == ("workload", "output_tokens") and "an answer" in error.message:
        text = "Some requests have no answer. How many tokens should one have, on average?"
        return _question(text, ["output_tokens.geometric"], _OUTPUT_LENGTHS)
    if str(trace) not in error.where:
        return None
    if found := _REMEDY.match(error.message):
        choices = [each for each in re.split(", | or ", found[3]) if each != "your own"]
        return _question(found[1].strip(), [f"trace.{found[2]}"], choices)
    if "input_column" in error.message or error.message.startswith("no known columns"):
        with suppress(InputError):
            columns = list(read_table(trace, [ANY_COLUMNS]).columns)[:_MOST_COLUMNS]
            settings = ["trace.input_column", "trace.output_column"]
            return _question("Which columns hold the token counts?", settings, columns)
    return None
