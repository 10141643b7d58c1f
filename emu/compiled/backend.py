"""The numba back end: the reference's functions with the reference's bytes, in SIMD lanes on threads."""

import functools
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from hwbed.core.jit import compiled
from hwbed.emu.arrays import FLOAT32_MAX
from hwbed.emu.compiled import simd
from hwbed.emu.compiled.matmul import sum_blocks
from hwbed.emu.compiled.mma import multiply_add
from hwbed.emu.compiled.quantize import kernel as quantizer
from hwbed.emu.compiled.simd import WIDTH, full, load, store, where
from hwbed.emu.compiled.threads import in_parts
from hwbed.emu.formats.block_formats import Format, TensorScale
from hwbed.emu.formats.minifloat import Bytes, Floats
from hwbed.emu.reference.quantize import Decoder

__all__ = ["decode", "mix", "multiply_add", "peak", "quantize", "sum_blocks"]

_VALUES_IN_A_PART = 1 << 18  # at least; less is not worth waking a thread for
_STREAMS = 4  # A core reads memory faster from several places at once.


def _flat_bits(values: NDArray[Any]) -> NDArray[Any]:
    return values.reshape(-1).view(f"u{values.itemsize}")


def _largest_bits(bits: Any) -> Any:
    """Return the largest of the numbers without their top bits."""
    length = len(bits) // (_STREAMS * WIDTH) * WIDTH
    largest = full(0, bits.dtype)
    for i in range(0, length, WIDTH):
        for stream in range(_STREAMS):
            shifted = load(bits, stream * length + i) << 1
            largest = where(shifted > largest, shifted, largest)
    rest = np.empty(WIDTH, bits.dtype)
    store(rest, 0, largest)
    for value in bits[_STREAMS * length :]:
        rest[0] = max(rest[0], bits.dtype.type(value << 1))
    return rest.max() >> 1


@functools.cache
def _peak_kernel(itemsize: int) -> Any:
    given = types.Array(types.uint32 if itemsize == 4 else types.uint16, 1, "C", readonly=True)
    return compiled(_largest_bits, (given,), allocates=True, extension=simd)


def peak(values: NDArray[Any]) -> float:
    """Magnitudes order as their bits do, and Inf and NaN come last."""
    bits = _flat_bits(values)
    kernel = _peak_kernel(bits.itemsize)
    largest = max(in_parts(len(bits), 4 * _VALUES_IN_A_PART, lambda part: kernel(bits[part])), default=0)
    return float(np.array(largest, bits.dtype).view(values.dtype))


def quantize(blocks: NDArray[Any], format: Format, tensor: TensorScale) -> tuple[Bytes, Bytes]:
    kernel, (count, size) = quantizer(format, blocks.dtype), blocks.shape
    padded = count + -count % WIDTH
    payload, scales = np.empty((padded, size // 8), np.uint32), np.empty(padded, np.uint8)

    def work(values: NDArray[Any], part: slice) -> None:
        kernel(_flat_bits(values), *tensor, format.exponent_carry, payload[part].reshape(-1), scales[part])

    whole = count - count % WIDTH
    in_parts(whole, _VALUES_IN_A_PART // size, lambda part: work(blocks[part], part))
    if whole < count:
        tail = np.zeros((WIDTH, size), blocks.dtype)
        tail[: count - whole] = blocks[whole:]
        work(tail, slice(whole, None))
    return payload[:count].view(np.uint8), scales[:count]


def _look_up(payload: Any, scales: Any, table: Any, out: Any) -> None:
    for block in range(len(payload)):
        values = table[scales[block]]
        for i in range(payload.shape[1]):
            out[block, 2 * i] = values[payload[block, i] & 15]
            out[block, 2 * i + 1] = values[payload[block, i] >> 4]


def decode(payload: Bytes, scales: Bytes, decoder: Decoder) -> Floats:
    """A tensor has only 256 × 16 different values, so they are decoded once and looked up."""
    table = decoder(np.arange(16, dtype=np.uint8)[None], np.arange(256, dtype=np.uint8)[:, None])
    given = [types.Array(types.uint8, axes, "C", readonly=True) for axes in (2, 1)]
    kernel = compiled(_look_up, (*given, types.float32[:, ::1], types.float32[:, ::1]), allocates=False)
    out = np.empty((len(payload), 2 * payload.shape[1]), np.float32)
    step = _VALUES_IN_A_PART // out.shape[1]
    in_parts(len(out), step, lambda part: kernel(payload[part], scales[part], table, out[part]))
    return out


def _butterflies(blocks: Any, before: Any, after: Any, out: Any) -> None:
    size = len(before)
    rows, mixed = np.zeros((size, WIDTH)), np.empty((size, WIDTH))  # [element, block]
    for start in range(0, len(blocks), WIDTH):
        count = min(WIDTH, len(blocks) - start)
        for block in range(count):
            for i in range(size):
                rows[i, block] = blocks[start + block, i] * before[i]
        for _ in range(int(np.log2(size))):
            for i in range(size // 2):
                left, right = load(rows, 2 * i * WIDTH), load(rows, (2 * i + 1) * WIDTH)
                store(mixed, i * WIDTH, left + right)
                store(mixed, (size // 2 + i) * WIDTH, left - right)
            rows, mixed = mixed, rows
        for block in range(count):
            for i in range(size):
                out[start + block, i] = min(max(rows[i, block] * after[i], -FLOAT32_MAX), FLOAT32_MAX)


def mix(blocks: NDArray[Any], before: NDArray[np.float64], after: NDArray[np.float64]) -> Floats:
    given, factors = types.Array(types.float32, 2, "C", readonly=True), types.float64[::1]
    signature = (given, factors, factors, types.float32[:, ::1])
    kernel = compiled(_butterflies, signature, allocates=True, extension=simd)
    out = np.empty(blocks.shape, np.float32)

    def work(part: slice) -> None:
        kernel(blocks[part].astype(np.float32, copy=False), before, after, out[part])

    in_parts(len(out), _VALUES_IN_A_PART // len(before), work, equal=True)
    return out
