"""What one launch is given: the case's operands as the user's hook repacks them, and further arrays."""

import inspect
import math
from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np

from hwbed.core.errors import InputError, about, suggest
from hwbed.core.io.user_code import beside, failure_in, run_file
from hwbed.emu.cuda.device import Buffer, Device, KernelFault
from hwbed.methods.kernels.description import Description, FurtherArray
from hwbed.methods.kernels.expressions import evaluate, is_number, whole
from hwbed.methods.kernels.task import Arrays, Case

_MOST_VALUES = 2**28


def numbers_of(case: Case, description: Description) -> dict[str, Any]:
    values = case.sizes["m"] * case.sizes["k"]
    blocks = values // description.task.format.block_size
    return {**case.sizes, "values": values, "blocks": blocks, **case.numbers}


class Hook:
    """The functions `pack` and `unpack` of a user's file. Each is given the names that it asks for."""

    def __init__(self, description: Description) -> None:
        self._path = description.repack.path if description.repack else None
        with about("repack"):
            found = run_file(self._path) if self._path else {}
            self.functions = {name: found[name] for name in ("pack", "unpack") if callable(found.get(name))}
            if self._path and not self.functions:
                raise InputError(f"{self._path.name} defines neither `pack` nor `unpack`.")

    def call(self, name: str, known: Mapping[str, Any]) -> dict[str, Any]:
        if not self._path or name not in self.functions:
            return {}
        given = {}
        with about("repack"):
            for each in inspect.signature(self.functions[name]).parameters.values():
                if each.name in known:
                    value = known[each.name]
                    given[each.name] = value.copy() if isinstance(value, np.ndarray) else value
                elif each.default is each.empty:
                    raise InputError(f"`{name}` asks for '{each.name}'. {suggest(each.name, known)}")
            try:
                with beside(self._path), np.errstate(all="ignore"):
                    returned = self.functions[name](**given)
            except (Exception, SystemExit) as error:
                raise InputError(f"`{name}` fails: {failure_in(self._path, error)}") from error
            if not isinstance(returned, dict):
                raise InputError(f"`{name}` must return a dict, from names to arrays.")
            return {key: _returned(value, key, name) for key, value in returned.items()}


def _returned(value: Any, key: str, function: str) -> Any:
    if isinstance(value, np.ndarray) and value.ndim and value.size and not value.dtype.hasobject:
        return np.ascontiguousarray(value)
    if isinstance(value, int | np.integer | float | np.floating):
        return int(value) if isinstance(value, int | np.integer) else np.float32(value)
    raise InputError(f"`{key}` from `{function}` must be a number, or a NumPy array that is not empty.")


class Operands:
    """`names` has the numbers and the device's buffers that the launch may name."""

    def __init__(self, description: Description, hook: Hook, case: Case, device: Device) -> None:
        self._hook, self._case, self._device = hook, case, device
        self._passed = description.passed
        self._known = numbers_of(case, description) | case.arrays
        self._known |= hook.call("pack", self._known)
        self._inputs = {name: value for name, value in self._known.items() if not is_number(value)}
        self._writable = {
            name: (like.shape, like.dtype) for name, like in case.expected.items() if name not in self._inputs
        }
        filled = {name: self._inputs.pop(name) for name in case.expected if name in self._inputs}
        self._writable |= {name: (array.shape, array.dtype) for name, array in filled.items()}
        for name, further in description.arrays.items():
            with about("arrays", name):
                filled |= self._add(name, further)
        self.dtypes = {name: array.dtype for name, array in self._inputs.items()}
        self.names = {name: value for name, value in self._known.items() if is_number(value)}
        self.names |= {name: device.hold(_plain(array), name) for name, array in self._inputs.items()}
        for name, (shape, dtype) in self._writable.items():
            self.dtypes[name] = dtype
            if name in filled:
                self.names[name] = device.hold(_plain(filled[name]), name)
            else:
                size = math.prod(shape) * dtype.itemsize
                self.names[name] = device.empty((size,), np.uint8, name, zeroed=description.zeroed)

    def _add(self, name: str, further: FurtherArray) -> Arrays:
        """Return the array's first contents, if it has any."""
        dtype = np.dtype(getattr(ml_dtypes, further.dtype, further.dtype))
        if further.shape is None:
            self._retype(name, dtype)
            return {}
        if name in self._known:
            raise InputError(f"there is already an input or a number `{name}`. Choose another name.")
        shape = tuple(whole(text, self._known, 1, _MOST_VALUES) for text in further.shape)
        if (size := math.prod(shape)) > _MOST_VALUES:
            raise InputError(f"it has {size:,} values, and may have {_MOST_VALUES:,}.")
        self._writable[name] = shape, dtype
        if further.fill is None:
            return {}
        if further.fill == "index":
            return {name: np.arange(size).reshape(shape).astype(dtype)}
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return {name: np.full(shape, whole(further.fill, self._known, limits.min, limits.max), dtype)}
        return {name: np.full(shape, float(evaluate(further.fill, self._known)), dtype)}

    def _retype(self, name: str, dtype: np.dtype[Any]) -> None:
        if name in self._inputs:
            size = self._inputs[name].nbytes
        elif name in self._writable:
            size = math.prod(self._writable[name][0]) * self._writable[name][1].itemsize
        else:
            raise InputError("a new array needs a `shape`.")
        if size % dtype.itemsize:
            raise InputError(f"its {size:,} bytes are no whole number of {dtype.name} values.")
        if name in self._inputs:
            self._inputs[name] = self._inputs[name].reshape(-1).view(dtype)
        else:
            self._writable[name] = (size // dtype.itemsize,), dtype

    def hold(self, value: np.float32, name: str) -> Buffer:
        return self._device.hold(np.array([value]), name)

    def outputs(self) -> Arrays:
        """Read the results after the launch, in the emulator's layout."""
        for name, array in self._inputs.items():
            if self._bytes(name).tobytes() != array.tobytes():
                raise KernelFault("overwritten input", f"the kernel changes `{name}`.")
        expected, written = self._case.expected, {}
        for name, (shape, dtype) in self._writable.items():
            like, content = expected.get(name), self._bytes(name)
            if like is not None and len(shape) == 1 and like.nbytes == content.nbytes:
                shape, dtype = like.shape, like.dtype
            written[name] = content.view(dtype).reshape(shape)
        written |= (unpacked := self._hook.call("unpack", self._known | written))
        for name, right in expected.items():
            if name not in unpacked and name not in self._passed:
                problem = f"the kernel is not given `{name}`, and `unpack` does not return `{name}`."
                raise InputError(problem, key=("repack",))
            got = np.asarray(written[name])
            if got.dtype != right.dtype or got.size != right.size:
                wanted, found = (f"{each.dtype}{list(each.shape)}" for each in (right, got))
                remedy = "Return it so from `unpack`, in the file that `repack` names."
                raise InputError(f"`{name}` should be {wanted}, and is {found}. {remedy}", key=("repack",))
        return {name: written[name].reshape(right.shape) for name, right in expected.items()}

    def _bytes(self, name: str) -> np.typing.NDArray[np.uint8]:
        return self._device.to_host(self.names[name]).reshape(-1).view(np.uint8)


def _plain(array: np.typing.NDArray[Any]) -> np.typing.NDArray[np.uint8]:
    """Not every device knows every type."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
