"""Loads a Triton kernel from its file, also when the framework around it is not installed."""

import __future__

import ast
import contextlib
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from typing import Any

from hwbed.core.errors import InputError
from hwbed.core.io.files import read_text
from hwbed.core.io.user_code import beside, failure_in, run_file

# Frameworks import Triton through modules of their own, under these names.
_TRITON = {
    "triton": "triton",
    "tl": "triton.language",
    **dict.fromkeys(("tldevice", "libdevice"), "triton.language.extra.libdevice"),
}
_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag
_Module = dict[str, Any]


def load(path: Path, entry: str) -> _Module:
    """Run the file. If that gives no such kernel, run only the statements that `entry` needs."""
    try:
        whole = run_file(path, "hwbed_kernel")
    except InputError:
        whole = {}
    if hasattr(whole.get(entry), "fn"):  # With no GPU, some frameworks make `triton.jit` do nothing.
        return whole
    try:
        with beside(path):
            return _needed_part(path, {entry}, ())
    except (Exception, SystemExit) as error:
        raise InputError(f"{path.name} fails to load: {failure_in(path, error)}") from error


def defined_in(path: Path) -> list[str]:
    return [each.name for each in _statements(path) if isinstance(each, ast.FunctionDef)]


def _statements(path: Path) -> list[ast.stmt]:
    return ast.parse(read_text(path), str(path)).body


def files_of(path: Path, names: set[str], importers: tuple[Path, ...] = ()) -> Iterator[Path]:
    """Yield the other files of its package that these names need."""
    with contextlib.suppress(SyntaxError, ValueError):  # Loading the file reports these.
        for each in _needed(path, names):
            if isinstance(each, ast.ImportFrom) and (source := _source(each, path, importers)):
                yield source
                wanted = {alias.name for alias in each.names} - _TRITON.keys()
                yield from files_of(source, wanted, (*importers, source))


def _needed(path: Path, names: set[str]) -> list[ast.stmt]:
    statements, needed = _statements(path), set[ast.stmt]()
    for node in (inner for each in statements for inner in ast.walk(each)):
        if isinstance(node, ast.FunctionDef) and (jit := [d for d in node.decorator_list if _is_jit(d)]):
            node.decorator_list = jit  # Tuners ask the GPU, and the description makes their choices.
    while more := [each for each in statements if each not in needed and names & set(_changed_by(each))]:
        needed.update(more)
        names = names | {node.id for each in more for node in ast.walk(each) if isinstance(node, ast.Name)}
    for each in needed:
        if isinstance(each, ast.Import | ast.ImportFrom):
            each.names = [alias for alias in each.names if _bound(alias) in names]
    return [each for each in statements if each in needed]


def _needed_part(path: Path, names: set[str], importers: tuple[Path, ...]) -> _Module:
    module: _Module = {"__name__": path.stem, "__file__": str(path)}
    for each in _needed(path, names):
        if not (isinstance(each, ast.ImportFrom) and _imported(each, path, importers, module)):
            exec(compile(ast.Module([each], []), str(path), "exec", flags=_LAZY_ANNOTATIONS), module)
    return module


def _imported(statement: ast.ImportFrom, path: Path, importers: tuple[Path, ...], module: _Module) -> bool:
    """Take names from another file of the same package, without running the package. Say if that is all."""
    if (statement.module or "").partition(".")[0] == "triton":
        return False
    for alias in [alias for alias in statement.names if alias.name in _TRITON]:
        module[_bound(alias)] = import_module(_TRITON[alias.name])
        statement.names.remove(alias)
    if statement.names and (source := _source(statement, path, importers)):
        found = _needed_part(source, {alias.name for alias in statement.names}, (*importers, source))
        module.update({_bound(alias): found[alias.name] for alias in statement.names if alias.name in found})
        statement.names = [alias for alias in statement.names if alias.name not in found]
    return not statement.names


def _source(statement: ast.ImportFrom, path: Path, importers: tuple[Path, ...]) -> Path | None:
    """Return the file that is imported, if it is in a package that `path` is in."""
    parts, folders = (statement.module or "").split("."), path.resolve().parents
    if statement.level:
        roots = list(folders[statement.level - 1 : statement.level])
    else:
        roots = [folder for folder in folders if folder / parts[0] in folders]
    endings = ("/__init__.py", ".py") if statement.module else ("/__init__.py",)
    files = [Path(f"{root.joinpath(*parts)}{ending}") for root in roots for ending in endings]
    return next((file for file in files if file.is_file() and file not in importers), None)


def _is_jit(decorator: ast.expr) -> bool:
    return ast.unparse(decorator).partition("(")[0].endswith("jit")


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _changed_by(node: ast.AST) -> Iterator[str]:
    """Yield the module's names that a statement binds, or whose objects it may change."""
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield _bound(node)
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _changed_by(child)
