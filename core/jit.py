"""Compiles a plain Python function, and the functions that it calls, with numba.

Policies, the step cost and the formats' formulas carry no decorators, so they run and import without
numba. Numba's disk cache notices edits only to the compiled function's own file; here the cache is
named after a hash of everything that the function reaches, so no edit can leave stale code.
"""

import contextlib
import functools
import getpass
import hashlib
import inspect
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
import numba.experimental.function_type  # It lets one compiled function be passed to another.
from filelock import FileLock
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import register_jitable

from hwbed.core import jit_helpers


def _instructions(code: CodeType) -> tuple[Any, ...]:
    """Return what a function does. That is far quicker to get than its source, and ignores comments."""
    constants = [_instructions(each) if isinstance(each, CodeType) else each for each in code.co_consts]
    constants = [sorted(map(repr, each)) if isinstance(each, frozenset) else each for each in constants]
    names = code.co_names, code.co_varnames, code.co_freevars
    return code.co_code, code.co_exceptiontable, code.co_argcount, constants, names


def _reach(function: FunctionType, found: dict[Any, str]) -> None:
    """Collect the functions and constants that `function` uses, each with its code or value."""
    found[function] = repr((function.__qualname__, function.__defaults__, _instructions(function.__code__)))
    used = {name: function.__globals__.get(name) for name in function.__code__.co_names}
    for name, value in (used | dict(inspect.getclosurevars(function).nonlocals)).items():
        if isinstance(value, FunctionType):
            if value not in found:
                _reach(value, found)
        elif isinstance(value, int | float | tuple):
            found[function, name] = repr(value)
        elif hasattr(value, "_fields"):
            found[function, name] = repr((value, getattr(value, "_fields", None)))


def _classes(kind: Any) -> Iterator[str]:
    """Name the classes in a signature, with their modules: a cache that names an old one cannot load."""
    if hasattr(kind, "instance_class"):
        yield repr(kind.instance_class)
    inner = [*getattr(kind, "args", ()), *getattr(kind, "types", ()), *(kind if type(kind) is tuple else ())]
    inner += [getattr(kind, name) for name in ("signature", "return_type") if hasattr(kind, name)]
    for each in inner:
        yield from _classes(each)


class _QuickCache(FunctionCache):  # type: ignore[misc]  # numba is untyped
    """Numba prepares to compile before it looks in its cache, which imports SciPy and takes half a second."""

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        rtsys.initialize(target_context)
        with self._guard_against_spurious_io_errors():
            return self._load_overload(sig, target_context)


def _quickly_cached(function: FunctionType, signature: Any, *, allocates: bool) -> Any:
    dispatcher = numba.njit(nogil=True, _nrt=allocates)(function)
    if dispatcher is not function:  # NUMBA_DISABLE_JIT leaves it as it is.
        dispatcher._cache = _QuickCache(function)
        with jit_helpers.without_loop_vectorizer():
            dispatcher.compile(signature)
        dispatcher.disable_compile()
    return dispatcher


@functools.cache
def _register(helper: FunctionType, at_once: bool) -> None:
    pipeline = {"pipeline_class": jit_helpers.HelperCompiler, "error_model": "numpy"} if at_once else {}
    register_jitable(forceinline=True, no_cfunc_wrapper=True, **pipeline)(helper)


@functools.cache
def compiled(
    function: Callable[..., Any],
    signature: Any,
    *,
    allocates: bool,
    extension: ModuleType | None = None,
    at_once: bool = False,
) -> Any:
    """Return `function` compiled for `signature`.

    Code that makes no arrays should say `allocates=False`, which drops the reference counting
    that would otherwise surround each use of an array. `extension` is a module of numba types or
    intrinsics that the code uses. `at_once` optimises the helpers only as part of the whole, which is far
    quicker for a large tree of them. They then do not check for division by zero, and a computed index must
    not be negative. The result is loaded without numba's libraries, so keep such code to numbers and arrays.
    """
    assert isinstance(function, FunctionType)
    found: dict[Any, str] = {}
    _reach(function, found)
    for helper in found:
        if isinstance(helper, FunctionType) and helper is not function:
            _register(helper, at_once)
    modules = [jit_helpers, extension] if extension else [jit_helpers]
    sources = [Path(__file__).read_text(), *map(inspect.getsource, modules), *found.values()]
    digest = hashlib.sha256("\n".join([*sources, *_classes(signature)]).encode()).hexdigest()[:16]
    renamed = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
    renamed.__qualname__ = f"{function.__name__}_{digest}"
    with contextlib.ExitStack() as stack:
        # One worker of a pool compiles, and the others load its work. The lock only saves time.
        with contextlib.suppress(OSError, KeyError):
            stack.enter_context(
                FileLock(Path(tempfile.gettempdir(), f"hwbed-{getpass.getuser()}-{digest}.lock"))
            )
        with contextlib.suppress(
            OSError, RuntimeError
        ):  # No folder for the cache is writable, or it is full.
            if at_once:
                return _quickly_cached(renamed, signature, allocates=allocates)
            return numba.njit(signature, cache=True, nogil=True, _nrt=allocates)(renamed)
    return numba.njit(signature, nogil=True, _nrt=allocates)(renamed)


def checked(function: Callable[..., Any], made: dict[Any, Any] | None = None) -> Any:
    """Return a user's function and those that it calls, to be compiled with bounds checks and no cache."""
    made = {} if made is None else made
    if function not in made:
        scope = dict(function.__globals__)
        copy = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
        made[function] = numba.njit(boundscheck=True)(copy)
        for name, value in function.__globals__.items():
            if isinstance(value, FunctionType) and name in function.__code__.co_names:
                scope[name] = checked(value, made)
    return made[function]
