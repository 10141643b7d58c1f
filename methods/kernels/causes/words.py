"""Causes that quantizers and other kernels share, and how much evidence one needs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

UNWRITTEN = "these outputs were never written. Check the launch shape, and the guard on the tail"
ZEROS = "these outputs are zero, so they may never be written. Check the launch shape, and the guards"
SWAPPED = "the nibbles of each byte are swapped. Element 2i is the low one"
TYPE_BIT_LOST = "the type bit, bit 7 of the scale byte, is dropped"
FLUSHED = "subnormals are flushed to zero, as by fast math or -ftz=true, which CuPy's own compiler sets"
INVERTED = "the tensor scale is inverted: a multiplier is used as a divisor, or the reverse"
UNSCALED = "the tensor scale is left out"
UNSWIZZLED = "the scales are laid out in rows, and `scale_layout` says that they are swizzled"
MISPLACED = "right results are in the wrong places. Check the indices"
SIGNS = "signs are wrong"
SIGN_OF_ZERO = "the sign of a zero differs"


def nearly_all(holds: NDArray[Any]) -> bool:
    """A few results may also differ by rounding, or fit by chance."""
    return bool(holds.size and holds.mean() >= 0.95)


def swapped(payload: NDArray[np.uint8]) -> NDArray[np.uint8]:
    return np.asarray(payload << 4 | payload >> 4)
