"""The numpy back end: the definition of every result, written to be read.

Every operation on float32 rounds once, to nearest even, and keeps subnormals.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.emu.arrays import FLOAT32_MAX
from hwbed.emu.formats.block_formats import Candidate, Format, TensorScale
from hwbed.emu.formats.minifloat import E4M3, Bytes, Floats
from hwbed.emu.quantized import block_scales, nibbles_of
from hwbed.emu.reference.tensor_core import TensorCore, chain

Decoder = Callable[[Bytes, Bytes], Floats]
"""Takes nibbles and their blocks' scale bytes, which broadcast together."""


def peak(values: NDArray[Any]) -> float:
    """Return the largest magnitude, which is not finite if any value is not."""
    return float(np.abs(values.astype(np.float32)).max(initial=0))


class _Attempt(NamedTuple):
    nibbles: Bytes  # [blocks, block_size]
    scales: Bytes  # [blocks, 1]
    error: Floats  # [blocks, 1]


def quantize(blocks: NDArray[Any], format: Format, tensor: TensorScale) -> tuple[Bytes, Bytes]:
    """Return the payload and the scale bytes of [blocks, block_size] values."""
    with np.errstate(over="ignore", divide="ignore"):
        best, *others = (_attempt(blocks.astype(np.float32), c, format, tensor) for c in format.candidates)
    for other in others:
        wins = other.error <= best.error if format.last_wins_ties else other.error < best.error
        best = _Attempt(
            np.where(wins, other.nibbles, best.nibbles),
            np.where(wins, other.scales, best.scales),
            np.where(wins, other.error, best.error),
        )
    # A block with no scale is all zero bytes, so that zero padding equals quantized zeros.
    kept = (block_scales(best.scales, format) > 0) | (not format.order.clears_unscaled_blocks)
    nibbles = best.nibbles * kept
    return nibbles[:, 0::2] | nibbles[:, 1::2] << np.uint8(4), best.scales * kept


def _attempt(x: Floats, candidate: Candidate, format: Format, tensor: TensorScale) -> _Attempt:
    normalised = np.abs(x) / tensor.multiplier
    magnitude = normalised if format.order.divides_first else np.abs(x)
    scale_byte = scale_bytes(magnitude.max(axis=1, keepdims=True), candidate, format, tensor)
    scale = block_scales(scale_byte, format)
    # Where the scale is zero, the values are so small that dividing by 1 rounds them to zero too.
    divisor = np.where(scale > 0, scale, 1) if format.order.clears_unscaled_blocks else scale
    unrounded = format.order.element(magnitude, divisor, *tensor)
    gain, step = (7 / 6, 6 / 7) if candidate.in_sevenths else (1, 1)
    codes = candidate.grid.encode(unrounded * gain)
    error = np.square(normalised - candidate.grid.magnitudes()[codes] * step * scale)
    while error.shape[1] > 1:
        error = error[:, 0::2] + error[:, 1::2]
    negative = np.signbit(x) & ((unrounded > 0) | format.order.keeps_negative_zero)
    nibbles = np.where(negative, -codes & 15 if candidate.in_sevenths else codes | 8, codes)
    return _Attempt(nibbles, scale_byte | np.uint8(candidate.type_bit), error)


def scale_bytes(peak: Floats, candidate: Candidate, format: Format, tensor: TensorScale) -> Bytes:
    """Return blocks' scales, with no type bit. The peaks are normalised, if the order divides first."""
    if format.power_of_two_scales:  # A scale is stored as its exponent plus 127, as float32 stores it.
        exponent = (peak.view(np.uint32) + format.exponent_carry) >> 23
        return np.asarray(np.maximum(exponent, 2) - 2, np.uint8)
    order = format.order
    scale = order.block_scale(peak, np.float32(candidate.target), *tensor) * candidate.stretch
    scale = np.where(scale == 0, order.unrounded_zero_becomes, scale)
    code = E4M3.encode(np.maximum(scale, order.smallest_scale))
    return np.where(code == 0, E4M3.encode(np.array(order.rounded_zero_becomes)), code)


def decode(payload: Bytes, scales: Bytes, decoder: Decoder) -> Floats:
    """Return [blocks, block_size] values, from [blocks, block_size / 2] bytes and [blocks] scale bytes."""
    return decoder(nibbles_of(payload), scales[:, None])


def mix(blocks: NDArray[Any], before: NDArray[np.float64], after: NDArray[np.float64]) -> Floats:
    """Multiply blocks by Sylvester's Hadamard matrix, between two sets of factors."""
    rows = blocks.astype(np.float64) * before
    for _ in range(len(before).bit_length() - 1):
        rows = np.hstack([rows[:, 0::2] + rows[:, 1::2], rows[:, 0::2] - rows[:, 1::2]])
    return np.clip(rows * after, -FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)


def multiply_add(
    a: NDArray[Any], b: NDArray[Any], c: Floats, dtype: np.dtype[Any], core: TensorCore
) -> Floats:
    """Return A[batch, M, K] times B[batch, N, K] transposed, plus C, as a tensor core adds them."""
    return chain(a[:, :, None], b[:, None], c, dtype, core)


class Operand(NamedTuple):
    whole: Floats
    """[rows, blocks, block_size]: the elements as small integers, so that a block's dot product is exact."""
    scales: NDArray[np.float64]
    """[rows, blocks]: what one of those is worth."""


def sum_blocks(a: Operand, b: Operand, total: type[np.float32 | np.int64]) -> NDArray[Any]:
    """Return A times B transposed: each block's exact term, cast to `total` and added in turn."""
    sums = np.zeros((len(a.whole), len(b.whole)), total)
    with np.errstate(over="ignore", invalid="ignore"):
        for k in range(a.whole.shape[1]):
            dots = a.whole[:, k] @ b.whole[:, k].T
            sums += (dots * np.outer(a.scales[:, k], b.scales[:, k])).astype(total)
    return sums
