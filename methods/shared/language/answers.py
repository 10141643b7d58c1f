"""Reads the number that a worked answer ends with."""

import re
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?[0-9]+(?:,[0-9]{3}(?![0-9]))*(?:\.[0-9]+)?")


def final_number(text: str) -> Decimal | None:
    """Return the number after GSM8K's mark, ####, or else the last in the text. No digit is rounded away."""
    before, _, after = text.partition("####")
    found = _NUMBER.findall(after)[:1] or _NUMBER.findall(before)[-1:]
    return Decimal(found[0].replace(",", "")) if found else None
