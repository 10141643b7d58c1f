"""Runs a user's CUDA, PTX or Triton kernel, or Python function on a case, as its description says."""

import contextlib
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib import import_module
from typing import Any

import numpy as np

from hwbed import emu
from hwbed.core.errors import InputError, about, missing_extra, suggest
from hwbed.core.io.documents import Document
from hwbed.core.io.user_code import beside, failure_in, run_file
from hwbed.emu.arrays import as_array, as_bytes
from hwbed.emu.cuda.assembler import assemble
from hwbed.emu.cuda.compiler import Program, compile_source
from hwbed.emu.cuda.device import Call, Device, KernelFault, Shape
from hwbed.emu.cuda.gpu import load_cupy
from hwbed.methods.kernels.arguments import bound
from hwbed.methods.kernels.description import Description
from hwbed.methods.kernels.expressions import evaluate, plain, whole, with_sizes
from hwbed.methods.kernels.operands import Hook, Operands, numbers_of
from hwbed.methods.kernels.structs import Field, fields_of
from hwbed.methods.kernels.task import Arrays, Case, Subject
from hwbed.methods.kernels.triton_kernels import TritonKernel


class _Described:
    def __init__(self, description: Description, document: Document) -> None:
        self._description, self._document, self._task = description, document, description.task

    @contextlib.contextmanager
    def _about(self, *key: str | int) -> Iterator[None]:
        with self._document.blamed():
            try:
                yield
            except InputError as error:
                error.key = error.key or (() if error.where else key)
                raise


class _Launched(_Described):
    """A kernel that is given buffers, and launched on a grid."""

    def __init__(self, description: Description, document: Document) -> None:
        super().__init__(description, document)
        with self._about():
            self._hook = Hook(description)

    def __call__(self, case: Case, device: Device) -> Arrays:
        with self._about():
            operands = Operands(self._description, self._hook, case, device)
        call = self._call(operands, device.architecture)
        with self._about("arguments"):
            missing = [name for name in case.expected if name not in self._description.passed]
            if missing and "unpack" not in self._hook.functions:
                raise InputError(f"the output `{missing[0]}` is not among them.")
        device.launch(call)
        with self._about():
            return operands.outputs()

    def _call(self, operands: Operands, architecture: str) -> Call:
        raise NotImplementedError

    def _shape(self, key: str, names: dict[str, Any]) -> Shape:
        with self._about(key):
            given = [whole(text, names, 1, 2**31 - 1) for text in getattr(self._description, key)]
        x, y, z = [*given, 1, 1][:3]
        return x, y, z


class _Cuda(_Launched):
    """Its source is CUDA C++ or PTX."""

    def __init__(self, description: Description, document: Document) -> None:
        super().__init__(description, document)
        self._program, self._fields = cache(self._compile), cache(self._find_fields)

    def _call(self, operands: Operands, architecture: str) -> Call:
        own, names = self._description, operands.names
        with self._about("entry"):
            entry = with_sizes(own.entry, names)
        with self._about("options"):
            options = [with_sizes(each, names) if each.startswith("-D") else each for each in own.options]
        build = architecture, (*options, *(f"-I{folder}" for folder in own.include)), entry
        with self._about("source"):
            program = self._program(*build)
        parameters, layout = program.module.kernel(program.symbol).parameters, partial(self._fields, build)
        with self._about(), about("arguments"):
            arguments = bound(own.arguments or (), entry, parameters, layout, operands)
        with self._about("shared_bytes"):
            shared_bytes = whole(own.shared_bytes, names, 0, 2**31 - 1)
        grid, block = self._shape("grid", names), self._shape("block", names)
        return Call(program, program.symbol, grid, block, shared_bytes, arguments)

    def _compile(
        self, architecture: str, options: tuple[str, ...], entry: str, appended: str = ""
    ) -> Program:
        if self._description.language == "PTX":
            return assemble(self._description.source.path, architecture, entry)
        return compile_source(self._description.source.path, architecture, options, entry, appended)

    def _find_fields(
        self, build: tuple[str, tuple[str, ...], str], index: int, size: int, names: tuple[str, ...]
    ) -> list[Field]:
        if self._description.language == "PTX":
            raise InputError("the kernel takes a struct, and PTX does not say its fields. Give its .cu file.")
        return fields_of(partial(self._compile, *build), build[2], index, size, names)


class _Triton(_Launched):
    def __init__(self, description: Description, document: Document) -> None:
        super().__init__(description, document)
        with self._about():
            self._kernel = TritonKernel(description)

    def _call(self, operands: Operands, architecture: str) -> Call:
        grid = self._shape("grid", operands.names)
        with self._about():
            return self._kernel.call(operands, architecture, grid)


class _Python(_Described):
    def __init__(self, description: Description, document: Document) -> None:
        super().__init__(description, document)
        path = description.source.path
        with self._about("source"):
            found = run_file(path)
        with self._about("entry"):
            if not callable(found.get(description.entry)):
                functions = [name for name, value in found.items() if callable(value)]
                known = suggest(description.entry, functions) if functions else "It defines none."
                raise InputError(f"{path.name} has no function '{description.entry}'. {known}")
        self._function: Callable[..., Any] = found[description.entry]

    def __call__(self, case: Case, device: Device) -> Arrays:
        arguments, names = [], numbers_of(case, self._description) | case.arrays
        for index, text in enumerate(self._description.arguments or self._task.signature.inputs):
            with self._about("arguments", index):
                if not isinstance(text, str):
                    raise InputError("a Python function takes no struct.")
                if text in case.arrays:
                    arguments.append(self._tensor(case.arrays[text].copy()))
                else:
                    arguments.append(plain(evaluate(text, names)))
        try:
            with beside(self._description.source.path):
                returned = self._function(*arguments)
        except (Exception, SystemExit) as error:
            raise KernelFault("exception", failure_in(self._description.source.path, error)) from error
        return _outputs(returned, case.expected)

    def _tensor(self, array: np.typing.NDArray[Any]) -> Any:
        library = self._description.tensors
        if not library.startswith("torch"):
            return array if library == "numpy" else load_cupy().asarray(array)
        try:
            torch = import_module("torch")
        except ImportError as error:
            raise missing_extra("`tensors: torch` needs torch", "torch") from error
        if library == "torch-cuda" and not torch.cuda.is_available():
            raise InputError("torch finds no GPU.", key=("tensors",))
        tensor = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, array.dtype.name))
        return tensor.cuda() if library == "torch-cuda" else tensor


def _outputs(returned: Any, expected: Arrays) -> Arrays:
    if isinstance(returned, emu.Quantized):
        returned = returned.payload, returned.scales
    parts = list(returned) if isinstance(returned, tuple | list) else [returned]
    if len(parts) != len(expected):
        raise KernelFault("wrong result", f"expected {' and '.join(expected)}; got {len(parts)} values.")
    outputs = {}
    for part, (name, right) in zip(parts, expected.items(), strict=True):
        try:
            given = np.float32(part) if type(part) is float else part
            array = as_bytes(given, name) if right.dtype == np.uint8 else as_array(given, name)
        except InputError as error:
            raise KernelFault("wrong result", str(error)) from error
        misshapen = array.shape != right.shape if array.ndim == right.ndim else array.size != right.size
        if array.dtype != right.dtype or misshapen:
            wanted, found = (f"{each.dtype}{list(each.shape)}" for each in (right, array))
            raise KernelFault("wrong result", f"`{name}` should be {wanted}; got {found}.")
        outputs[name] = np.ascontiguousarray(array).reshape(right.shape)
    return outputs


def described(given: Description, document: Document) -> Subject:
    name = f"{given.entry} in {given.source.path.name}"
    kinds: dict[str, type[_Python | _Launched]] = {"Python": _Python, "Triton": _Triton}
    run = kinds.get(given.language, _Cuda)(given, document)
    return Subject(
        name, given.task, run, given.wanted_architecture, given.is_python, given.allow_unwritten_shared
    )
