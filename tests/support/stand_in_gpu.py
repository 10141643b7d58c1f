"""Stands in for CuPy and torch's CUDA tensors where there is no GPU: host memory, and the interpreter.

It shows that the adapter's own logic is right. Only a GPU shows that CuPy takes these calls.
"""

import contextlib
import ctypes
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from hwbed.emu.cuda import gpu
from hwbed.emu.cuda.device import Call, KernelFault
from hwbed.emu.ptx.interpreter import Interpreter

SIZES, PROGRAMS, STREAMS = {}, {}, [0]


def noted(address, size):
    SIZES[address] = size
    return address


class Array(np.ndarray):
    device = SimpleNamespace(id=0)

    @property
    def data(self):
        return SimpleNamespace(ptr=noted(self.ctypes.data, self.nbytes))

    def get(self):
        return np.array(self)


class Tensor(torch.Tensor):
    is_cuda, device = True, SimpleNamespace(index=0)

    def data_ptr(self):
        return noted(super().data_ptr(), self.nbytes)

    def cpu(self):
        return torch.Tensor._make_subclass(torch.Tensor, self.clone())


class Stream:
    def __init__(self, ptr):
        self.ptr = ptr

    @classmethod
    def from_external(cls, other):
        return cls(other.__cuda_stream__()[1])

    def __enter__(self):
        STREAMS.append(self.ptr)

    def __exit__(self, *_):
        STREAMS.pop()


class Device(contextlib.nullcontext):
    id, compute_capability = 0, "90"


class Function:
    def __init__(self, cupy, program, symbol):
        self.cupy, self.program, self.symbol = cupy, program, symbol
        self.max_dynamic_shared_size_bytes = 49152 - program.resources[symbol].shared_bytes

    def __call__(self, grid, block, values, shared_mem):
        assert shared_mem <= self.max_dynamic_shared_size_bytes
        assert all(isinstance(value, np.generic) for value in values)
        self.cupy.launches.append(SimpleNamespace(stream=STREAMS[-1], values=values))
        pointers = [value for value in values if value.dtype == np.uint64 and value in SIZES]
        assert all(pointer % 16 == 0 for pointer in pointers)
        device = Interpreter()
        memory = {
            p: np.ctypeslib.as_array((ctypes.c_uint8 * SIZES[p]).from_address(int(p))) for p in pointers
        }
        held = {pointer: device.hold(array, "buffer") for pointer, array in memory.items()}
        try:
            device.launch(
                Call(self.program, self.symbol, grid, block, shared_mem, [held.get(v, v) for v in values])
            )
        except KernelFault:
            raise RuntimeError("cudaErrorIllegalAddress") from None
        for pointer, array in memory.items():
            array[:] = device.to_host(held[pointer])


def install(monkeypatch):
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
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: SimpleNamespace(cuda_stream=77))
    return cupy
