"""Quantized corrections that bring every point of a network's output within a tolerance. The paper has none.

Values are [point, channel], in standard deviations. docs/methods/antic.md specifies the bytes.
"""

import bz2
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.methods.antic.snapshots import Grid

LEAST_TOLERANCE = 1e-4
"""Machines differ in the network's float32 rounding, which must stay far below the tolerance."""
_WIDTHS = (1, 2, 4, 8)


def _encoded(steps: NDArray[np.int64], differenced: int) -> bytes:
    largest = np.abs(steps).max()
    width = next(each for each in _WIDTHS if largest < 2 ** (8 * each - 1))
    return bytes([differenced, width]) + bz2.compress(steps.astype(f"<i{width}").tobytes())


def packed_corrections(misses: Floats, grid: Grid, tolerance: float) -> bytes:
    """Differencing helps on the smooth misses of a poor fit, and not on a good fit's. Keep the shortest."""
    steps = np.rint(misses / (2 * tolerance)).astype(np.int64).T.reshape(grid.outputs, *grid.shape)
    tried = [_encoded(steps, 0)]
    for differenced in range(1, len(grid.shape) + 1):
        steps = np.diff(steps, axis=-differenced, prepend=0)
        tried.append(_encoded(steps, differenced))
    return min(tried, key=len)


def corrected(outputs: NDArray[Any], packed: bytes, grid: Grid, tolerance: float) -> Floats:
    try:
        differenced, width = packed[:2]
        stored = bz2.BZ2Decompressor().decompress(packed[2:], outputs.size * width + 1)
        steps = np.frombuffer(stored, f"<i{width}").astype(np.int64).reshape(grid.outputs, *grid.shape)
        for axis in range(1, differenced + 1):
            steps = steps.cumsum(-axis)
    except (OSError, TypeError, ValueError) as error:
        raise InputError("a frame's corrections do not follow the format.") from error
    result: Floats = outputs + 2 * tolerance * steps.reshape(grid.outputs, -1).T
    return result
