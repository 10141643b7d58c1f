"""Launches the shipped kernels. Both back ends run this same code."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwbed.emu.cuda.compiler import SOURCES, Program, compile_source
from hwbed.emu.cuda.device import Buffer, Call, Device

_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true")


_compiled = functools.cache(compile_source)


def program(file: str, architecture: str, folder: Path = SOURCES) -> Program:
    return _compiled(folder / f"{file}.cu", architecture, _OPTIONS)


class Packed(NamedTuple):
    payload: Buffer
    scales: Buffer
    shape: tuple[int, ...]
    """Of the values."""


def _tiles(count: int, size: int) -> int:
    return -(-count // size)


class Kernels:
    """The tile sizes here are those of the sources. Nothing waits for the device, and nothing is checked."""

    def __init__(self, device: Device, folder: Path = SOURCES) -> None:
        self.device, self._folder = device, folder

    def _launch(
        self, file: str, variant: str, grid: tuple[int, int], threads: int, *given: Buffer, shared: int = 0
    ) -> None:
        """`shared` is the bytes of dynamic shared memory."""
        if all(grid):
            compiled = program(file, self.device.architecture, self._folder)
            self.device.launch(Call(compiled, file + variant, (*grid, 1), (threads, 1, 1), shared, given))

    def max(self, x: Buffer, shape: tuple[int, ...], dtype: str) -> Buffer:
        vectors = math.prod(shape) // (4 if dtype == "float32" else 8)
        peak = self.device.empty((1,), np.float32, "out", zeroed=True)
        self._launch("max", f"_{dtype}", (_tiles(vectors, 2048), 1), 256, x, np.int64(vectors), peak)
        return peak

    def quantize(
        self, x: Buffer, shape: tuple[int, ...], dtype: str, format: str, tensor_scale: np.float32
    ) -> Packed:
        (*rows, length), blocks = shape, math.prod(shape) // 16
        payload = self.device.empty((*rows, length // 2), np.uint8, "payload")
        scales = self.device.empty((*rows, length // 16), np.uint8, "scales")
        arguments = x, np.int64(blocks), tensor_scale, payload, scales
        self._launch("quantize", f"_{format}_{dtype}", (_tiles(blocks, 512), 1), 128, *arguments)
        return Packed(payload, scales, shape)

    def dequantize(self, q: Packed, tensor_scale: np.float32) -> Buffer:
        blocks, out = math.prod(q.shape) // 16, self.device.empty(q.shape, np.float32, "out")
        arguments = *q[:2], np.int64(blocks), tensor_scale, out
        self._launch("dequantize", "", (_tiles(blocks, 512), 1), 256, *arguments)
        return out

    def gemm_w4a4(self, a: Packed, b: Packed, alpha: np.float32, accumulate: str) -> Buffer:
        m, (n, k) = math.prod(a.shape[:-1]), b.shape
        out = self.device.empty((*a.shape[:-1], n), np.float32, "out")
        arguments = *a[:2], *b[:2], *np.array([m, n, k // 16], np.int32), alpha, out
        self._launch("gemm_w4a4", f"_{accumulate}", (_tiles(m, 128), _tiles(n, 128)), 256, *arguments)
        return out

    def gemm_w4a16(
        self, x: Buffer, shape: tuple[int, ...], dtype: str, b: Packed, tensor_scale: np.float32
    ) -> Buffer:
        m, (n, k) = math.prod(shape[:-1]), b.shape
        out = self.device.empty((*shape[:-1], n), np.float32, "out")
        rows, stages = (8, 4) if m <= 8 else (16, 3)
        stage_bytes = 32 * (288 + 48) + min(m, rows) * 1040
        arguments = x, *b[:2], *np.array([m, n, k // 16], np.int32), tensor_scale, out
        grid = _tiles(m, rows) * _tiles(n, 32), 1
        self._launch("gemm_w4a16", f"_{dtype}_{rows}", grid, 256, *arguments, shared=stages * stage_bytes)
        return out
