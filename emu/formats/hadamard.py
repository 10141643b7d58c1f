"""The random Hadamard transform: flip signs, then mix each block, so that outliers spread over it.

It is orthonormal, so two operands that share a seed keep their product.
"""

import hashlib
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.emu.formats.minifloat import Floats


def signs(seed: int, size: int) -> NDArray[np.float64]:
    """Checkpoints store only the seed, so this must never change, with numpy's generators or otherwise."""
    digest = hashlib.sha256(str(seed).encode()).digest()
    return np.where(np.unpackbits(np.frombuffer(digest, np.uint8))[:size], -1.0, 1.0)


def rotate(blocks: NDArray[Any], seed: int, backend: ModuleType, *, back: bool = False) -> Floats:
    """Transform [blocks, size] values in float64, and round once to float32, saturating."""
    size = blocks.shape[1]
    factors = signs(seed, size) / np.sqrt(size), np.ones(size)
    mixed: Floats = backend.mix(blocks, *(factors[::-1] if back else factors))
    return mixed
