"""Small floating-point types as records: their values, and rounding to them."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Bytes = NDArray[np.uint8]


class Minifloat(NamedTuple):
    """The magnitudes of a type with subnormals and no infinity. Codes count up from zero."""

    mantissa_bits: int
    smallest_normal: float
    largest: float

    def magnitudes(self) -> Floats:
        """Return each code's value."""
        steps = 2**self.mantissa_bits
        binades = range(math.floor(math.log2(self.largest / self.smallest_normal)) + 1)
        counts = np.array([*range(steps), *((steps + m) * 2**e for e in binades for m in range(steps))])
        values: Floats = (counts * self.smallest_normal / steps).astype(np.float32)
        return values[values <= self.largest]

    def encode(self, magnitude: NDArray[np.floating[Any]]) -> Bytes:
        """Return the nearest codes. A tie takes the even code, and large values saturate."""
        values = self.magnitudes()
        midpoints = (values[:-1] + values[1:]) / 2
        tie_down, tie_up = (np.searchsorted(midpoints, magnitude, side) for side in ("left", "right"))
        return np.where(tie_down % 2 == 0, tie_down, tie_up).astype(np.uint8)


E2M1 = Minifloat(1, 1.0, 6.0)
E1M2 = Minifloat(2, 4.0, 7.0)
"""Read doubled, as MixFP4 always does, so that its values are the integers 0 to 7."""
E2M2 = Minifloat(2, 1.0, 7.0)
E4M3 = Minifloat(3, 2.0**-6, 448.0)

_E1M2_AS_E2M2 = E2M2.encode(E1M2.magnitudes())
_E2M2_VALUES: Floats = np.concatenate([E2M2.magnitudes(), -E2M2.magnitudes()])


def to_e2m2(nibbles: Bytes, is_e1m2: NDArray[np.bool]) -> Bytes:
    """Widen both kinds of nibble to the 5-bit type that MixFP4's one multiplier takes. Bit 4 is the sign."""
    codes = nibbles & 7
    return np.asarray(np.where(is_e1m2, _E1M2_AS_E2M2[codes], codes << 1) | (nibbles & 8) << 1)


def from_e2m2(codes: Bytes) -> Floats:
    return _E2M2_VALUES[codes]
