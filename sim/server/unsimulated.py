"""Values that the engines accept and hwbed does not simulate, so that none is taken for a typo."""

from typing import Any

from pydantic import BeforeValidator

from hwbed.core.errors import InputError
from hwbed.core.io.documents import inline


def real_values(what: str, *beginnings: str) -> BeforeValidator:
    """Refuse a value that has one of these beginnings. List it last in `Annotated`, so that it runs first."""

    def check(value: Any) -> Any:
        if str(value).lower().startswith(beginnings):
            remedy = "Choose the nearest that `hwbed show serving` lists."
            raise InputError(f"'{inline(value)}' is a real {what}, which hwbed does not simulate. {remedy}")
        return value

    return BeforeValidator(check)
