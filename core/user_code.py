"""Loads a user's Python file, and names the line of any fault in it."""

import ast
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


def with_neighbours(path: Path) -> list[Path]:
    """Return the file, and the modules and packages beside it that it imports, directly or not."""
    found = [path]
    for file in found:
        for name in _imported(file):
            near = [path.with_name(f"{name}.py"), *sorted(path.with_name(name).glob("**/*.py"))]
            found += [each for each in near if each.is_file() and each not in found]
    return found


def _imported(path: Path) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):  # Running the file reports these.
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]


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
