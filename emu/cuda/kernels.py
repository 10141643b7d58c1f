"""Launches the shipped kernels. Both back ends run this same code."""

import functools
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hwbed.emu.arrays import FLOAT_TYPES
from hwbed.emu.cuda.compiler import SOURCES, Program, compile_source
from hwbed.emu.cuda.device import Buffer, Call, Device
from hwbed.emu.formats.swizzle import swizzled_size

NATIVE_ARCHITECTURE = "sm_120"
_OPTIONS = ("--fmad=false", "--ftz=false", "--prec-div=true")
_OUTPUT_TYPES = {"float32": np.int32(0), "float16": np.int32(1), "bfloat16": np.int32(2)}
_ENOUGH_WARPS = 8192
_NULL = np.uint64(0)


_compiled = functools.cache(compile_source)


def program(file: str, architecture: str, folder: Path = SOURCES) -> Program:
    """From sm_100 on, the FP4 instructions are only in the targets whose names end in a letter."""
    is_plain_blackwell = architecture[3:].isdigit() and int(architecture[3:]) >= 100
    return _compiled(folder / f"{file}.cu", architecture + ("a" if is_plain_blackwell else ""), _OPTIONS)


def has_native_products(architecture: str) -> bool:
    """sm_100 has FP4 tensor cores too, but behind other instructions."""
    return architecture.startswith("sm_12")


class Values(NamedTuple):
    buffer: Buffer
    shape: tuple[int, ...]
    dtype: str


class Packed(NamedTuple):
    payload: Buffer
    scales: Buffer
    multiplier: np.float32 | Buffer
    shape: tuple[int, ...]
    """Of the values."""
    is_swizzled: bool
    has_integers: bool

    @property
    def arguments(self) -> tuple[Buffer | np.generic, ...]:
        """A kernel reads the multiplier from memory, or takes the number after a null pointer."""
        if isinstance(self.multiplier, np.float32):
            return self.payload, self.scales, _NULL, self.multiplier
        return self.payload, self.scales, self.multiplier, np.float32(0)


def _tiles(count: int, size: int) -> int:
    return -(-count // size)


def _rows_and_blocks(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1] // 16


def blocks_per_warp(blocks: int) -> int:
    """Return a quantizer's share for each warp: 4 to 16 blocks a thread.

    A long share spreads a thread's set-up, so it is as long as leaves enough warps to fill any GPU.
    """
    return 32 * min(max(blocks // (32 * _ENOUGH_WARPS), 4), 16)


class Kernels:
    """The tile sizes here are those of the sources. Nothing waits for the device, and nothing is checked."""

    def __init__(self, device: Device, folder: Path = SOURCES) -> None:
        self.device, self._folder = device, folder

    def _launch(self, file: str, variant: str, grid: tuple[int, int], threads: int, *given: Buffer) -> None:
        if all(grid):
            compiled = program(file, self.device.architecture, self._folder)
            self.device.launch(Call(compiled, file + variant, (*grid, 1), (threads, 1, 1), 0, given))

    def _output(self, shape: tuple[int, ...], dtype: str) -> tuple[Buffer, np.int32]:
        return self.device.empty(shape, FLOAT_TYPES[dtype], "out"), _OUTPUT_TYPES[dtype]

    def max(self, x: Values) -> Buffer:
        vectors = math.prod(x.shape) // (4 if x.dtype == "float32" else 8)
        peak = self.device.empty((1,), np.float32, "out", zeroed=True)
        self._launch("max", f"_{x.dtype}", (_tiles(vectors, 2048), 1), 256, x.buffer, np.int64(vectors), peak)
        return peak

    def quantize(
        self, x: Values, format: str, peak: Buffer, given: np.float32 | None = None, *, swizzled: bool = False
    ) -> Packed:
        """The multiplier is `given`, or else worked out from `peak`. It is NaN if the peak is not finite."""
        rows, columns = _rows_and_blocks(x.shape)
        shape = (swizzled_size((rows, columns)),) if swizzled else (*x.shape[:-1], columns)
        payload = self.device.empty((*x.shape[:-1], 8 * columns), np.uint8, "payload")
        scales = self.device.empty(shape, np.uint8, "scales", zeroed=math.prod(shape) > rows * columns)
        multiplier = self.device.empty((1,), np.float32, "tensor_scale")
        per_warp = blocks_per_warp(rows * columns)
        sizes = np.int64(rows * columns), np.uint32(max(columns, 1)), np.uint32(per_warp)
        arguments = x.buffer, *sizes, peak, np.float32(given or 0), payload, scales, multiplier
        variant = f"_{format}_{x.dtype}_swizzled" if swizzled else f"_{format}_{x.dtype}"
        self._launch("quantize", variant, (max(_tiles(rows * columns, 4 * per_warp), 1), 1), 128, *arguments)
        return Packed(payload, scales, multiplier, x.shape, swizzled, format == "mixfp4")

    def laid_out(self, q: Packed, *, swizzled: bool) -> Packed:
        if q.is_swizzled == swizzled:
            return q
        shape = _rows_and_blocks(q.shape)
        size = swizzled_size(shape)
        scales = self.device.empty((size,) if swizzled else shape, np.uint8, "moved scales")
        arguments = q.scales, *np.array(shape, np.int32), scales
        self._launch("swizzle", "" if swizzled else "_undone", (size // 512, 1), 128, *arguments)
        return q._replace(scales=scales, is_swizzled=swizzled)

    def dequantize(self, q: Packed, dtype: str = "float32") -> Buffer:
        blocks, out = math.prod(q.shape) // 16, self._output(q.shape, dtype)
        arguments = *self.laid_out(q, swizzled=False).arguments, np.int64(blocks), *out
        self._launch("dequantize", "", (_tiles(blocks, 512), 1), 256, *arguments)
        return out[0]

    def gemm_w4a4(self, a: Packed, b: Packed, accumulate: str, dtype: str = "float32") -> Buffer:
        (m, blocks), n = _rows_and_blocks(a.shape), b.shape[0]
        out, is_native = self._output((*a.shape[:-1], n), dtype), accumulate == "native"
        a, b = (self.laid_out(q, swizzled=is_native) for q in (a, b))
        products = 4 if a.has_integers else 2 if b.has_integers else 1
        kernel = ("gemm_native", f"_{products}") if is_native else ("gemm_w4a4", f"_{accumulate}")
        arguments = *a.arguments, *b.arguments, *np.array([m, n, blocks], np.int32), *out
        self._launch(*kernel, (_tiles(m, 128), _tiles(n, 128)), 256, *arguments)
        return out[0]

    def gemm_w4a16(self, x: Values, b: Packed, dtype: str = "float32") -> Buffer:
        (m, blocks), n = _rows_and_blocks(x.shape), b.shape[0]
        out, rows = self._output((*x.shape[:-1], n), dtype), 8 if m <= 8 else 16
        weights = self.laid_out(b, swizzled=False).arguments
        arguments = x.buffer, *weights, *np.array([m, n, blocks], np.int32), *out
        self._launch(
            "gemm_w4a16", f"_{x.dtype}_{rows}", (_tiles(m, rows) * _tiles(n, 32), 1), 256, *arguments
        )
        return out[0]
