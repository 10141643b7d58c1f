"""The error that every fault in a user's input becomes."""

import difflib
import re
import sys
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

Key = tuple[str | int, ...]
"""The way to a value in a document, such as `("workload", "phases", 0)`."""


class InputError(ValueError):
    """A file, setting or argument cannot be used. The message gives the cause and the remedy.

    Code that knows the file and line gives `where`. Code that knows only which setting is at
    fault gives `key`, and whoever read the settings turns that into a place.
    """

    def __init__(self, message: str, *, where: str = "", key: Key = ()) -> None:
        super().__init__(message)
        self.message = message
        self.where = where
        self.key = key

    def __str__(self) -> str:
        return ": ".join(part for part in (self.where, dotted(self.key), self.message) if part)


@contextmanager
def about(*key: str | int, dropping: Key = ()) -> Iterator[None]:
    """Blame the setting at `key` for errors that know no place. Their own key goes under it."""
    try:
        yield
    except InputError as error:
        if error.where:
            raise
        raise InputError(error.message, key=key if error.key == dropping else (*key, *error.key)) from error


def missing_extra(need: str, package: str) -> InputError:
    return InputError(f"{need}: {sys.executable} -m pip install {package}")


def require_packages(need: str, *modules: str) -> None:
    """Refuse to go on without these modules. None of them is imported."""
    if missing := [module for module in modules if find_spec(module) is None]:
        names = (name.replace("sklearn", "scikit-learn").replace("_", "-") for name in missing)
        raise missing_extra(need, " ".join(names))


def dotted(key: Key) -> str:
    return ".".join(str(part) for part in key)


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, or all of them when none is near."""
    choices = list(choices)
    folded = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(word).lower(), folded, n=1)
    if family := re.match(r"[a-z]+\d+(?=[ _-])", str(word).lower()):  # "H100 80GB" is no a100-40gb.
        own = [choice for choice in folded if choice.startswith(f"{family[0]}-")]
        if own and not set(nearest) & set(own):
            return f"Choose from: {', '.join(folded[choice] for choice in own)}."
    return f"Did you mean '{folded[nearest[0]]}'?" if nearest else f"Choose from: {', '.join(choices)}."


def require_choice(what: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InputError(f"unknown {what} '{value}'. {suggest(value, choices)}")
