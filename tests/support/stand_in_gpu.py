"""Stands in for CuPy and torch's CUDA tensors where there is no GPU: host memory, and the interpreter.

It shows that the adapter's own logic is right. Only a GPU shows that CuPy takes these calls.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch

from hwbed.emu.cuda import gpu
from hwbed.emu.cuda.device import Call, KernelFault, Struct
from hwbed.emu.ptx.interpreter import Interpreter

SIZES, PROGRAMS, STREAMS = {}, {}, [0]
TORCH_STREAM = 77
CAPTURED = {}
"""The work that each capturing stream has put off."""


def noted(address, size):
    SIZES[address] = size
    return address


class Array(np.ndarray):
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        return SimpleNamespace(ptr=noted(self.ctypes.data, self.nbytes))

    def get(self):
        assert not CAPTURED, "a capture allows no wait"
        return np.array(self)


class Tensor(torch.Tensor):
    is_cuda, device = True, SimpleNamespace(index=0)

    def data_ptr(self):
        return noted(super().data_ptr(), self.nbytes)

    def cpu(self):
        assert not CAPTURED, "a capture allows no wait"
        return torch.Tensor._make_subclass(torch.Tensor, self.clone())


class Stream:
    def __init__(self, ptr):
        self.ptr = ptr

    @classmethod
    def from_external(cls, other):
        return cls(other.__cuda_stream__()[1])

    def is_capturing(self):
        return self.ptr in CAPTURED

    def __enter__(self):
        STREAMS.append(self.ptr)

    def __exit__(self, *_):
        STREAMS.pop()


class Device(contextlib.nullcontext):
    id, compute_capability = 0, "90"


class CUDARuntimeError(RuntimeError):
    __module__ = "cupy_backends.cuda.api.runtime"


class Function:
    def __init__(self, cupy, program, symbol):
        self.cupy, self.program, self.symbol = cupy, program, symbol
        self.max_dynamic_shared_size_bytes = 49152 - program.resources[symbol].shared_bytes

    def __call__(self, grid, block, values, shared_mem):
        if STREAMS[-1] in CAPTURED:
            CAPTURED[STREAMS[-1]].append(lambda: self(grid, block, values, shared_mem))
            return
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert all(isinstance(value, np.generic) or value.shape == (1,) for value in values)
        self.cupy.launches.append(SimpleNamespace(stream=STREAMS[-1], values=values))
        words = [word for value in values for word in (value.view(np.uint64) if value.ndim else [value])]
        pointers = [word for word in words if word.dtype == np.uint64 and word and word in SIZES]
        assert all(pointer % 16 == 0 for pointer in pointers)
        device = Interpreter(self.program.architecture)
        memory = {
            p: np.ctypeslib.as_array((ctypes.c_uint8 * SIZES[p]).from_address(int(p))) for p in pointers
        }
        held = {pointer: device.hold(array, "buffer") for pointer, array in memory.items()}

        def argument(value):
            if not value.ndim:
                return held.get(value, value)
            return Struct(
                value.nbytes, [(8 * i, held.get(w, w)) for i, w in enumerate(value.view(np.uint64))]
            )

        try:
            device.launch(Call(self.program, self.symbol, grid, block, shared_mem, [*map(argument, values)]))
        except KernelFault:
            raise CUDARuntimeError("cudaErrorIllegalAddress") from None
        for pointer, array in memory.items():
            array[:] = device.to_host(held[pointer])


class Graph:
    """As torch's, it runs nothing while it captures, and owns the memory that was allocated meanwhile."""

    def __init__(self):
        self.work, self.memory = [], []

    @contextlib.contextmanager
    def capturing(self):
        def kept(*arguments, **options):
            self.memory.append(empty(*arguments, **options))
            return self.memory[-1]

        def filled(tensor, *arguments):
            self.work.append(lambda: torch.Tensor.__setitem__(tensor, *arguments))

        empty = torch.empty
        with (
            mock.patch.dict(CAPTURED, {TORCH_STREAM: self.work}),
            mock.patch.object(torch, "empty", kept),
            mock.patch.object(Tensor, "__setitem__", filled),
        ):
            yield

    def replay(self):
        for work in self.work:
            work()


def install(monkeypatch, compute_capability="90"):
    def module(path):
        program = PROGRAMS[Path(path).read_bytes()]
        return SimpleNamespace(get_function=lambda symbol: Function(cupy, program, symbol))

    def recorded(program, *rest):
        PROGRAMS[program.cubin] = program
        return load(program, *rest)

    def on_device(make):
        def made(*arguments, device=None, **options):
            tensor = make(*arguments, **options)
            return tensor.as_subclass(Tensor) if str(device).startswith("cuda") else tensor

        return made

    runtime = SimpleNamespace(getDeviceCount=lambda: 1, getDeviceProperties=lambda _: {"name": b"Stand-in"})
    cupy = SimpleNamespace(
        ndarray=Array,
        asarray=lambda x: np.array(x).view(Array),
        ascontiguousarray=lambda x: np.ascontiguousarray(x).view(Array),
        empty=lambda shape, dtype: np.zeros(shape, dtype).view(Array),
        RawModule=module,
        launches=[],
        cuda=SimpleNamespace(
            runtime=runtime, Device=Device, Stream=Stream, get_current_stream=lambda: Stream(STREAMS[-1])
        ),
    )
    load = gpu._function.__wrapped__
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    monkeypatch.setattr(gpu, "_function", recorded)
    for name in ("empty", "tensor"):
        monkeypatch.setattr(torch, name, on_device(getattr(torch, name)))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=TORCH_STREAM))
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", Graph.capturing)
    monkeypatch.setattr(Device, "compute_capability", compute_capability)
    return cupy
