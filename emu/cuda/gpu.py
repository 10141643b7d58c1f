"""The CuPy adapter: all the code that needs a GPU."""

import atexit
import functools
import hashlib
import shutil
import tempfile
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hwbed.core.errors import InputError, missing_extra
from hwbed.emu.arrays import Tensor, as_array, on_gpu
from hwbed.emu.cuda.compiler import Program
from hwbed.emu.cuda.device import POISON, Buffer, Call, Struct


def load_cupy() -> Any:
    try:
        cupy = import_module("cupy")
        cupy.cuda.runtime.getDeviceCount()
    except ImportError as error:
        raise missing_extra("CuPy is not installed", "cupy-cuda13x") from error
    except RuntimeError as error:
        raise InputError(f"CuPy finds no GPU: {error}. The ptx back end needs none.") from error
    return cupy


@functools.cache
def _folder() -> str:
    folder = tempfile.mkdtemp(prefix="hwbed-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.lru_cache(maxsize=128)
def _function(program: Program, symbol: str, device_index: int) -> Any:
    """CuPy loads a cubin from a file only, and remembers it by its path."""
    path = Path(_folder(), f"{hashlib.sha256(program.cubin).hexdigest()}.cubin")
    path.write_bytes(program.cubin)
    return load_cupy().RawModule(path=str(path)).get_function(symbol)


def _is_torch(tensor: Tensor) -> bool:
    return hasattr(tensor, "data_ptr")


def _pointer(tensor: Tensor) -> int:
    return int(tensor.data_ptr() if _is_torch(tensor) else tensor.data.ptr)


def _by_value(argument: Any) -> Any:
    if isinstance(argument, Struct):  # CuPy passes an array of one record as a struct.
        return np.frombuffer(argument.packed(_pointer), [("bytes", np.uint8, (argument.size,))]).copy()
    return argument if isinstance(argument, np.generic) else np.uint64(_pointer(argument))


class Gpu:
    """The GPU that holds these tensors, or the current one. It uses their library and its stream."""

    def __init__(self, *tensors: Tensor, poisoned: bool = False) -> None:
        self._cupy, self._poisoned = load_cupy(), poisoned
        homes = {
            (_is_torch(t), t.device.index if _is_torch(t) else t.device.id) for t in tensors if on_gpu(t)
        }
        if len(homes) > 1:
            raise InputError("the operands must be on one GPU, and all from torch or all from CuPy.")
        self._resident = bool(homes)
        from_torch, index = homes.pop() if homes else (False, None)
        self._torch = import_module("torch") if from_torch else None
        self._device = self._cupy.cuda.Device(index)
        self._place = f"cuda:{self._device.id}"
        self.architecture = f"sm_{self._device.compute_capability}"
        if int(self._device.compute_capability) < 80:
            raise InputError(f"{self.name} is {self.architecture}: the kernels need sm_80 or later.")

    @property
    def name(self) -> str:
        return str(self._cupy.cuda.runtime.getDeviceProperties(self._device.id)["name"].decode())

    @property
    def is_capturing(self) -> bool:
        """Whether the stream's work is being recorded as a CUDA graph."""
        with self._device:
            return bool(self._stream().is_capturing())

    def hold(self, tensor: Tensor, name: str) -> Buffer:
        with self._device:
            if not on_gpu(tensor):
                raw = np.ascontiguousarray(tensor).view(np.uint8)
                return self._torch.tensor(raw, device=self._place) if self._torch else self._cupy.asarray(raw)
            tensor = tensor.detach().contiguous() if self._torch else self._cupy.ascontiguousarray(tensor)
            return tensor if _pointer(tensor) % 16 == 0 else tensor.clone() if self._torch else tensor.copy()

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike, name: str, *, zeroed: bool = False) -> Buffer:
        dtype = np.dtype(dtype)
        with self._device:
            if self._torch:
                buffer = self._torch.empty(shape, dtype=getattr(self._torch, dtype.name), device=self._place)
            else:
                buffer = self._cupy.empty(shape, dtype)
            if zeroed or self._poisoned:
                buffer.reshape(-1).view((self._torch or np).uint8)[:] = 0 if zeroed else POISON
        return buffer

    def launch(self, call: Call) -> None:
        program, symbol, grid, block, shared_bytes, arguments = call
        values = tuple(map(_by_value, arguments))
        with self._device, self._stream():
            function = _function(program, symbol, self._device.id)
            if shared_bytes and shared_bytes > function.max_dynamic_shared_size_bytes:
                function.max_dynamic_shared_size_bytes = shared_bytes
            function(grid, block, values, shared_mem=shared_bytes)

    def _stream(self) -> Any:
        if self._torch is None:
            return self._cupy.cuda.get_current_stream()
        handle = self._torch.cuda.current_stream(self._device.id).cuda_stream
        return self._cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))

    def to_host(self, buffer: Buffer) -> NDArray[Any]:
        return as_array(buffer, "result")

    def to_caller(self, buffer: Buffer) -> Tensor:
        return buffer if self._resident else self.to_host(buffer)
