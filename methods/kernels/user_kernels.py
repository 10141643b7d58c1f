"""Runs a user's CUDA kernel or Python function on a case, as its description says."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

import numpy as np

from hwbed import emu
from hwbed.core.errors import InputError, missing_extra, suggest
from hwbed.core.io.documents import Document
from hwbed.core.io.user_code import beside, failure_in, run_file
from hwbed.emu.arrays import as_array, as_bytes
from hwbed.emu.cuda.compiler import compile_source
from hwbed.emu.cuda.device import Call, Device, KernelFault, Shape
from hwbed.emu.cuda.gpu import load_cupy
from hwbed.emu.ptx.syntax import Variable
from hwbed.methods.kernels.description import Description
from hwbed.methods.kernels.expressions import evaluate, whole
from hwbed.methods.kernels.task import Arrays, Case, Subject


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

    def _numbers(self, case: Case) -> dict[str, Any]:
        values = case.sizes["m"] * case.sizes["k"]
        blocks = values // self._task.format.block_size
        return {**case.sizes, "values": values, "blocks": blocks, **case.numbers}


class _Cuda(_Described):
    def __init__(self, description: Description, document: Document) -> None:
        super().__init__(description, document)
        self._compile = functools.cache(compile_source)

    def __call__(self, case: Case, device: Device) -> Arrays:
        own = self._description
        with self._about("source"):
            program = self._compile(own.source.path, device.architecture, own.options, own.entry)
        outputs = {
            name: device.empty(x.shape, x.dtype, name, zeroed=own.zeroed) for name, x in case.expected.items()
        }
        inputs = {name: device.hold(x, name) for name, x in case.arrays.items()}
        names = self._numbers(case) | inputs | outputs
        parameters, texts = program.module.kernel(program.symbol).parameters, own.arguments or ()
        with self._about("arguments"):
            if any(each.type == "b8" and each.bytes != 1 for each in parameters):
                raise InputError(
                    f"{own.entry} takes a struct. Wrap it in a kernel that takes pointers and numbers."
                )
            if len(parameters) != len(texts):
                raise InputError(f"{own.entry} takes {len(parameters)}, and {len(texts)} are listed.")
        arguments = []
        for index, (text, parameter) in enumerate(zip(texts, parameters, strict=True)):
            with self._about("arguments", index):
                arguments.append(_argument(text, parameter, names, device))
        with self._about("arguments"):
            if missing := [name for name in outputs if name not in texts]:
                raise InputError(f"the output `{missing[0]}` is not among them.")
        with self._about("shared_bytes"):
            shared_bytes = whole(own.shared_bytes, names, 0, 2**31 - 1)
        grid, block = self._shape("grid", names), self._shape("block", names)
        device.launch(Call(program, program.symbol, grid, block, shared_bytes, arguments))
        for name, buffer in inputs.items():
            if device.to_host(buffer).tobytes() != case.arrays[name].tobytes():
                raise KernelFault("overwritten input", f"the kernel changes `{name}`.")
        return {name: device.to_host(buffer) for name, buffer in outputs.items()}

    def _shape(self, key: str, names: dict[str, Any]) -> Shape:
        with self._about(key):
            given = [whole(text, names, 1, 2**31 - 1) for text in getattr(self._description, key)]
        x, y, z = [*given, 1, 1][:3]
        return x, y, z


def _argument(text: str, parameter: Variable, names: dict[str, Any], device: Device) -> Any:
    """The kernel's own parameter decides the type. A float given to a pointer is put in memory."""
    size, is_float = parameter.bytes or 0, parameter.type[0] == "f"
    is_array = text in names and not isinstance(names[text], int | np.float32)
    value = names[text] if is_array else evaluate(text, names)
    if not is_array and is_float:
        return np.dtype(f"f{size}").type(value)
    if not is_array and not isinstance(value, np.float32):
        span = 2 ** (8 * size)
        return np.dtype(f"u{size}").type(whole(text, names, -span // 2, span - 1) % span)
    if is_float or size != 8:
        given, taken = "an array" if is_array else "a float", "a float" if is_float else "an integer"
        raise InputError(f"`{text}` is {given}, and the kernel takes {taken} here. Check the order.")
    return value if is_array else device.hold(np.array([value]), text)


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
        arguments, names = [], self._numbers(case) | case.arrays
        for index, text in enumerate(self._description.arguments or self._task.signature.inputs):
            with self._about("arguments", index):
                if text in case.arrays:
                    arguments.append(self._tensor(case.arrays[text].copy()))
                else:
                    arguments.append(_plain(evaluate(text, names)))
        try:
            with beside(self._description.source.path):
                returned = self._function(*arguments)
        except Exception as error:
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


def _plain(number: Any) -> int | float:
    return float(number) if isinstance(number, np.float32) or number % 1 else int(number)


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
    run = (_Python if given.is_python else _Cuda)(given, document)
    return Subject(name, given.task, run, given.architecture, given.is_python, given.allow_unwritten_shared)
