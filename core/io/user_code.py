"""Loads a user's Python file, and names the line of any fault in it."""

import ast
import contextlib
import functools
import hashlib
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.files import InputFile


class _Neighbours:
    """The modules that users' files have imported from beside them.

    Python keeps a module by its name alone, so it would give one folder's `helper` to another's file.
    """

    def __init__(self) -> None:
        self._folder, self._names, self._files = Path(), set[str](), list[InputFile]()

    def forget_unless_current(self, folder: Path) -> None:
        if folder != self._folder or any(file.has_changed() for file in self._files):
            for name in [name for name in sys.modules if name.partition(".")[0] in self._names]:
                del sys.modules[name]
            self._folder, self._names, self._files = folder, set(), []

    def note(self, imported: Iterable[str]) -> None:
        for name in sorted(imported):  # A package comes before its modules.
            spec = getattr(sys.modules[name], "__spec__", None)
            places = spec and (spec.submodule_search_locations or [spec.origin or ""])
            if "." not in name and any(Path(place).parent == self._folder for place in places or ()):
                self._names.add(name)
            if spec and spec.has_location and name.partition(".")[0] in self._names:
                self._files.append(InputFile.at(Path(spec.origin)))


_neighbours = _Neighbours()


@contextlib.contextmanager
def beside(path: Path) -> Iterator[None]:
    """Let the file import its neighbours, as they are now."""
    _neighbours.forget_unless_current(folder := path.parent.resolve())
    before, wrote_none = set(sys.modules), sys.dont_write_bytecode
    sys.path.insert(0, str(folder))
    if len(with_neighbours(path)) > 1:  # Cached bytecode would hide an edit made within a second.
        sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = wrote_none
        _neighbours.note(set(sys.modules) - before)
        sys.path.remove(str(folder))


def digest_of(path: Path) -> str:
    """Hash the file with its neighbours."""
    return hashlib.sha256(b"\0".join(map(Path.read_bytes, with_neighbours(path)))).hexdigest()


def with_neighbours(path: Path) -> list[Path]:
    """Return the file, and the modules and packages beside it that it imports, directly or not."""
    found = [path]
    for file in found:
        for name in _imported(file):
            near = [path.with_name(f"{name}.py"), *sorted(path.with_name(name).glob("**/*.py"))]
            found += [each for each in near if each.is_file() and each not in found]
    return found


def _imported(path: Path) -> tuple[str, ...]:
    try:
        return _imports_in(path.read_bytes())
    except (OSError, SyntaxError, ValueError):  # Running the file reports these.
        return ()


@functools.lru_cache(maxsize=256)  # Every simulation asks again about its scheduler's files.
def _imports_in(source: bytes) -> tuple[str, ...]:
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            names.append(node.module)
    return tuple(name.partition(".")[0] for name in names)


def failure_in(path: Path, error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if frame.filename == str(path)]
    return f"{type(error).__name__}: {error}" + (f" ({path.name}, line {lines[-1]})" if lines else "")


def run_file(path: Path, module_name: str | None = None) -> dict[str, Any]:
    """Return the names that the file defines."""
    with beside(path):
        try:
            return runpy.run_path(str(path), run_name=module_name)
        except (Exception, SystemExit) as error:
            raise InputError(f"{path.name} fails to load: {failure_in(path, error)}") from error
