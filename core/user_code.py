"""Loads a user's Python file, and names the line of any fault in it."""

import contextlib
import runpy
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError


@contextlib.contextmanager
def beside(path: Path) -> Iterator[None]:
    """Let the file import its neighbours."""
    sys.path.insert(0, str(path.parent))
    try:
        yield
    finally:
        sys.path.remove(str(path.parent))


def failure_in(path: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (f" ({path.name}, line {lines[-1]})" if lines else "")


def run_file(path: Path) -> dict[str, Any]:
    """Return the names that the file defines."""
    with beside(path):
        try:
            return runpy.run_path(str(path))
        except (Exception, SystemExit) as error:
            raise InputError(f"{path.name} fails to load: {failure_in(path, error)}") from error
