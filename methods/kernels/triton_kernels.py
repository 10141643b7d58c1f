"""Compiles a Triton kernel for one launch, with no GPU, specialized as Triton itself would."""

import ast
import contextlib
import dataclasses
import inspect
import re
import tempfile
from collections.abc import Mapping
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from hwbed.core.errors import InputError, about, require_packages, suggest
from hwbed.emu.cuda.compiler import Program, Resources
from hwbed.emu.cuda.device import Call, Shape
from hwbed.methods.kernels import triton_source
from hwbed.methods.kernels.arguments import in_memory
from hwbed.methods.kernels.description import Description
from hwbed.methods.kernels.expressions import evaluate, is_number, plain
from hwbed.methods.kernels.operands import Operands

_TYPES = {
    **{f"int{bits}": f"i{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"u{bits}" for bits in (8, 16, 32, 64)},
    **{f"float{bits}": f"fp{bits}" for bits in (16, 32, 64)},
    **{"bfloat16": "bf16", "float8_e4m3fn": "fp8e4nv", "float8_e5m2": "fp8e5", "bool": "u1"},
}
_NUMPY_TYPES = {ours: name for name, ours in _TYPES.items()} | {"i1": "bool"}
_WORDS = {"true": True, "false": False, "null": None}


class _Pointer(NamedTuple):
    buffer: Any
    dtype: str


class _Argument(NamedTuple):
    type: str
    value: Any
    is_aligned: bool = False
    """Whether the compiler may assume a multiple of 16."""


class TritonKernel:
    def __init__(self, description: Description) -> None:
        require_packages("a .py source with a `grid` is a Triton kernel, and needs Triton", "triton")
        self._triton, self._description = import_module("triton"), description
        self._programs: dict[str, tuple[Program, Any]] = {}
        path, entry = description.source.path, description.entry
        with about("source"):
            found = triton_source.load(path, entry).get(entry)
        with about("entry"):
            if found is None:
                known = suggest(entry, triton_source.defined_in(path))
                raise InputError(f"{path.name} has no kernel '{entry}'. {known}")
            while not isinstance(found, self._triton.JITFunction):
                if not hasattr(found, "fn"):
                    raise InputError(f"{entry} is no @triton.jit kernel. A plain function takes no `grid`.")
                found = found.fn
        self._function = found

    def call(self, operands: Operands, architecture: str, grid: Shape) -> Call:
        own, values, options = self._description, dict[str, Any](), dict[str, Any]()
        parameters = {each.name: each for each in self._function.params}
        if len(texts := own.arguments or ()) > len(parameters):
            message = f"{own.entry} takes {len(parameters)}, and {len(texts)} are listed."
            raise InputError(message, key=("arguments",))
        for index, (name, text) in enumerate(zip(parameters, texts, strict=False)):
            with about("arguments", index):
                values[name] = self._value(text, operands)
        for name, text in own.keywords.items():
            with about("keywords", name):
                if name in values:
                    raise InputError("it is among the `arguments` too.")
                (values if name in parameters else options)[name] = self._value(text, operands)
        for name, each in parameters.items():
            if values.setdefault(name, each.default) is inspect.Parameter.empty:
                raise InputError(
                    f"{own.entry} also takes `{name}`. Give it in `keywords`.", key=("arguments",)
                )
        arguments = {name: _specialized(values[name], each) for name, each in parameters.items()}
        constants = {name: each.value for name, each in arguments.items() if each.type == "constexpr"}
        key = repr([architecture, constants, options, [(x.type, x.is_aligned) for x in arguments.values()]])
        if key not in self._programs:
            self._programs[key] = self._compile(arguments, constants, options, architecture)
        program, metadata = self._programs[key]
        passed = [each.value for each in arguments.values() if each.type != "constexpr"]
        # Triton adds pointers to scratch memory, which `_compile` has found to be empty.
        passed += [np.uint64(0)] * (len(program.module.kernel(program.symbol).parameters) - len(passed))
        return Call(program, program.symbol, grid, (32 * metadata.num_warps, 1, 1), metadata.shared, passed)

    def _value(self, text: str | Mapping[str, str], operands: Operands) -> Any:
        if not isinstance(text, str):
            raise InputError("a Triton kernel takes no struct.")
        if text in _WORDS:
            return _WORDS[text]
        if text in operands.names and not is_number(operands.names[text]):
            if operands.dtypes[text].name not in _TYPES:
                raise InputError(f"Triton has no type for `{text}`, which is {operands.dtypes[text]}.")
            return _Pointer(operands.names[text], operands.dtypes[text].name)
        if (buffer := in_memory(text, operands)) is not None:
            return _Pointer(buffer, "float32")
        if re.fullmatch(r"tl\.\w+", text) and hasattr(self._triton.language, text[3:]):
            return getattr(self._triton.language, text[3:])
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if isinstance(literal := ast.literal_eval(text), str | float | bool | None):
                return literal
        return plain(evaluate(text, operands.names))

    def _compile(
        self, arguments: dict[str, _Argument], constants: dict[str, Any], options: Any, architecture: str
    ) -> tuple[Program, Any]:
        triton, capability = self._triton, int(architecture[3:].rstrip("af"))
        target = import_module("triton.backends.compiler").GPUTarget("cuda", capability, 32)
        known = [
            each.name for each in dataclasses.fields(triton.compiler.make_backend(target).parse_options({}))
        ]
        for name in options.keys() - known:
            choices = suggest(name, [*arguments, *known])
            raise InputError(
                f"it is no parameter, and no option of Triton. {choices}", key=("keywords", name)
            )
        signature = {name: each.type for name, each in arguments.items()}
        aligned = {
            (at,): [["tt.divisibility", 16]] for at, x in enumerate(arguments.values()) if x.is_aligned
        }
        where = str(self._description.source.path)
        with tempfile.TemporaryDirectory(prefix="hwbed-") as folder, triton.knobs.cache.scope():
            triton.knobs.cache.dir = folder
            try:
                source = triton.compiler.ASTSource(self._function, signature, constants, aligned)
                made = triton.compile(source, target, options)
                ptx, cubin, metadata = made.asm["ptx"], made.asm["cubin"], made.metadata
            except Exception as error:
                cause = f"\n{error.__cause__}" if error.__cause__ else ""
                message = f"this does not compile for {architecture}.\n{error}{cause}"
                raise InputError(message, where=where) from error
        if metadata.global_scratch_size or metadata.num_ctas > 1:
            raise InputError("hwbed cannot launch tensor descriptors, or clusters of blocks.", where=where)
        # Triton bounds the registers by the block's size, and all its shared memory is dynamic.
        resources = {metadata.name: Resources(0, 0, 0, 0)}
        return Program(architecture, ptx, cubin, resources, metadata.name), metadata


def _specialized(value: Any, parameter: Any) -> _Argument:
    """Triton makes a constant of an integer that is 1, and notes which are multiples of 16."""
    varies = parameter.do_not_specialize
    may_align = not varies and not parameter.do_not_specialize_on_alignment
    if isinstance(value, _Pointer):
        if parameter.is_constexpr:
            raise InputError(f"`{parameter.name}` is a constexpr, and is given an array.", key=("arguments",))
        type = parameter.annotation_type or f"*{'k' if parameter.is_const else ''}{_TYPES[value.dtype]}"
        return _Argument(type, value.buffer, may_align)
    if parameter.is_constexpr or not isinstance(value, int | float):
        return _Argument("constexpr", value)
    is_integer = not isinstance(value, float | bool)
    if is_integer and value == 1 and not varies and not parameter.annotation_type:
        return _Argument("constexpr", value)
    inferred = "fp32" if isinstance(value, float) else "u1"
    if is_integer:
        inferred = "i32" if -(2**31) <= value < 2**31 else "i64"
    type = parameter.annotation_type or inferred
    try:
        typed = np.dtype(_NUMPY_TYPES[type]).type(value)
    except (KeyError, OverflowError):
        raise InputError(
            f"`{parameter.name}` is {type}, and cannot be {value}.", key=("arguments",)
        ) from None
    return _Argument(type, typed, is_integer and type[0] in "iu" and may_align and value % 16 == 0)
