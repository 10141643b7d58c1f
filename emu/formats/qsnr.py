"""How much a format loses: the quantization signal-to-noise ratio."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_floats, require_finite

_VALUES_IN_CACHE = 1 << 16


class Energy(NamedTuple):
    """Sums of squares, which add over tensors."""

    signal: float
    noise: float

    @property
    def qsnr_db(self) -> float:
        if not self.noise or not self.signal:
            return -math.inf if self.noise else math.inf
        return 10 * math.log10(self.signal / self.noise)


def pooled(energies: Iterable[Energy]) -> Energy:
    return Energy(*np.reshape(list(energies), (-1, 2)).sum(axis=0).tolist())


def energy(original: Tensor, restored: Tensor) -> Energy:
    x, y = as_floats(original, "original"), as_floats(restored, "restored")
    if x.shape != y.shape:
        raise InputError(f"the shapes differ: {list(x.shape)} and {list(y.shape)}.")
    parts = []
    with np.errstate(invalid="ignore"):
        for start in range(0, x.size, _VALUES_IN_CACHE):
            signal, copy = (each.ravel()[start : start + _VALUES_IN_CACHE].astype(float) for each in (x, y))
            parts.append(Energy(np.square(signal).sum(), np.square(signal - copy).sum()))
    total = pooled(parts)
    if not math.isfinite(total.noise):
        require_finite(x, "original")
        require_finite(y, "restored")
    return total


def qsnr(original: Tensor, restored: Tensor) -> float:
    """Return 10·log₁₀(‖x‖² / ‖x − x̂‖²) in dB, which is Inf for an exact copy."""
    return energy(original, restored).qsnr_db
