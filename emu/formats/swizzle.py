"""The 128×4 tiling in which Blackwell's tensor cores read block scales.

Entry (r, c) of R×C scales goes to byte
512·(⌊r/128⌋·⌈C/4⌉ + ⌊c/4⌋) + 16·(r mod 32) + 4·⌊(r mod 128)/32⌋ + c mod 4.
"""

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_bytes
from hwbed.emu.formats.minifloat import Bytes


def _tiles(shape: tuple[int, ...]) -> tuple[int, int]:
    if len(shape) != 2 or min(shape) < 0:
        raise InputError(f"the swizzle is for a matrix of scales; got shape {list(shape)}.", where="scales")
    return -(-shape[0] // 128), -(-shape[1] // 4)


def swizzled_size(shape: tuple[int, ...]) -> int:
    """Return the bytes that a matrix of scales takes, with its padding."""
    down, across = _tiles(shape)
    return 512 * down * across


def swizzle_scales(scales: Tensor) -> Bytes:
    """Return a matrix of scale bytes as a flat buffer of whole tiles, whose padding is zero."""
    matrix = as_bytes(scales, "scales")
    down, across = _tiles(matrix.shape)
    padded = np.zeros((128 * down, 4 * across), np.uint8)
    padded[: matrix.shape[0], : matrix.shape[1]] = matrix
    return padded.reshape(down, 4, 32, across, 4).swapaxes(1, 3).ravel()


def unswizzle_scales(buffer: Tensor, shape: tuple[int, int]) -> Bytes:
    """Return the matrix of scale bytes with this shape. What the padding holds does not matter."""
    tiled = as_bytes(buffer, "scales")
    down, across = _tiles(shape)
    if tiled.size != swizzled_size(shape):
        raise InputError(
            f"{list(shape)} scales take {swizzled_size(shape):,} bytes when swizzled; got {tiled.size:,}.",
            where="scales",
        )
    padded = tiled.reshape(down, across, 32, 4, 4).swapaxes(1, 3).reshape(128 * down, 4 * across)
    return padded[: shape[0], : shape[1]].copy()
