"""The settings that say how to read a trace."""

import zoneinfo
from typing import Annotated, Self

from pydantic import AfterValidator, model_validator

from hwbed.core.errors import InputError
from hwbed.core.io.tables import timestamps
from hwbed.core.io.tables.reader import DecimalMark, plain_name
from hwbed.core.settings import Settings, one_of
from hwbed.sim.traffic.time_columns import UNITS_S
from hwbed.sim.traffic.tokenizer import TokenizerSetting


def _known_zone(name: str) -> str:
    if name not in zoneinfo.available_timezones():
        raise InputError(f"unknown time zone '{name}'. Give a name such as Europe/Berlin, or UTC.")
    return name


class Reading(Settings):
    """What a file may leave open. Reading it says when one of these is needed."""

    input_column: str | None = None
    """With `output_column`, the columns of token counts in a log of no known format."""
    output_column: str | None = None
    time_column: str | None = None
    """The column of arrival times, or `none` to use no times. By default, found by its name."""
    time_unit: Annotated[str, one_of("unit", *UNITS_S)] | None = None
    """What a bare number in that column counts: ns, us, ms, s, min, h or d."""
    date_order: Annotated[str, one_of("order", *timestamps.DATE_ORDERS)] | None = None
    """For dates such as 01/02/24: day-first, month-first or year-first."""
    decimal_mark: DecimalMark | None = None
    """For numbers such as 1.234: point or comma. The other is then the thousands mark."""
    time_zone: Annotated[str, AfterValidator(_known_zone)] | None = None
    """For local times that cross a change of the clocks, such as Europe/Berlin. UTC takes them as written."""
    conversation_column: str | None = None
    """A column of conversation or session ids, whose requests are then turns. It replaces `hash_ids`."""
    keep_bursts: bool = False
    """Send requests that share a time at one instant. By default they are spread over the clock's tick."""
    tokenizer: TokenizerSetting | None = None
    """For a trace of text: a Hugging Face id, or a folder with tokenizer.json. By default the model's."""

    @model_validator(mode="after")
    def _has_both_columns(self) -> Self:
        if (self.input_column is None) != (self.output_column is None):
            missing = "input_column" if self.input_column is None else "output_column"
            raise InputError("give `input_column` and `output_column` together.", key=(missing,))
        if self.input_column and plain_name(self.input_column) == plain_name(self.output_column or ""):
            raise InputError("this is the `input_column` too.", key=("output_column",))
        return self


def setting_remedy(setting: str, *choices: str) -> str:
    listed = " or ".join(filter(None, (", ".join(choices[:-1]), choices[-1])))
    return f"Set `{setting}` to {listed}, as in `trace: {{file: FILE, {setting}: {choices[0]}}}`."
