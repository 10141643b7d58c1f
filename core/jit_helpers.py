"""Lets numba optimise a tree of functions once, as a whole.

Numba optimises each function together with all that it calls, and makes machine code of it, although only
the outermost one is ever run. For the serving engine that was five sixths of the time to compile.
"""

import contextlib
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from numba.core import config, ir, types
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.typed_passes import NopythonTypeInference
from numba.core.types.containers import BaseTuple


class _UnbuiltLibrary(JITCodeLibrary):  # type: ignore[misc]  # numba is untyped
    """Holds a function's LLVM code for its callers to link."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    def get_pointer_to_function(self, name: str) -> int:
        self._ensure_finalized()
        return 0

    @property
    def codegen(self) -> Any:
        """With no machine code, there is no variable in it to point at the function's Python environment."""
        return SimpleNamespace(set_env=lambda name, environment: None)


def _unsigned(index: Any) -> Any:
    if isinstance(index, BaseTuple):
        return BaseTuple.from_types([_unsigned(each) for each in index])
    return types.uintp if isinstance(index, types.Integer) else index


@register_pass(mutates_CFG=False, analysis_only=False)
class _UnsignedIndices(FunctionPass):  # type: ignore[misc]  # numba is untyped
    """Drops the test of each index for a count from the end, which took an eighth of the engine's time."""

    _name = "unsigned_indices"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for call, signature in list(state.calltypes.items()):
            is_index = isinstance(call, ir.SetItem) or getattr(call, "op", "") == "getitem"
            if is_index and isinstance(signature.args[0], types.Array):
                array, index, *value = signature.args
                del state.calltypes[call]
                state.calltypes[call] = signature.replace(args=(array, _unsigned(index), *value))
        return True


class HelperCompiler(Compiler):  # type: ignore[misc]  # numba is untyped
    def __init__(self, typing_context: Any, target: Any, library: Any, *others: Any) -> None:
        super().__init__(typing_context, target, _UnbuiltLibrary(target.codegen(), "helper"), *others)

    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_UnsignedIndices, NopythonTypeInference)
        passes.finalize()
        return [passes]


@contextlib.contextmanager
def without_loop_vectorizer() -> Iterator[None]:
    """The engine's loops mostly turn once or twice. Vectorizing them doubles its code and compile time."""
    before, config.LOOP_VECTORIZE = config.LOOP_VECTORIZE, 0
    try:
        yield
    finally:
        config.LOOP_VECTORIZE = before
