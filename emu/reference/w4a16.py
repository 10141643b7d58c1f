"""Emulates the fused W4A16 kernel: 16-bit activations times packed weights, in the kernel's order.

K is padded with zeros to a multiple of 512. Each 512 is cut into four parts, and each part has its
own chain of tensor-core instructions, which runs on through K from +0. An instruction takes four
values from each of four blocks, since a lane decodes whole blocks. The weights enter as element
times block scale, which is exact. The result is ((p₀ + p₁) + (p₂ + p₃))·g in float32.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.emu.backends import load_backend
from hwbed.emu.codec import decoded_blocks
from hwbed.emu.formats.minifloat import Floats
from hwbed.emu.quantized import Quantized, block_scales, elements
from hwbed.emu.reference.tensor_core import HOPPER, TensorCore

_STAGE, _PARTS = 512, 4


def _in_order(rows: NDArray[Any]) -> NDArray[Any]:
    """Return [part, row, k], with each part's values in the order that its instructions take them."""
    stages = -(-rows.shape[1] // _STAGE)
    padded = np.zeros((len(rows), stages * _STAGE), rows.dtype)
    padded[:, : rows.shape[1]] = rows
    # row, stage, part, four blocks, block, four values, pair, value
    split = padded.reshape(len(rows), stages, _PARTS, 2, 4, 4, 2, 2)
    return split.transpose(2, 0, 1, 3, 5, 6, 4, 7).reshape(_PARTS, len(rows), stages * _STAGE // _PARTS)


def unscaled(q: Quantized, backend: str) -> Floats:
    """Return element times block scale."""
    decoded = decoded_blocks(
        q, lambda codes, scales: elements(codes, scales, q.format) * block_scales(scales, q.format), backend
    )
    return decoded.reshape(q.shape)


def product(x: NDArray[Any], b: Quantized, backend: str, core: TensorCore = HOPPER) -> Floats:
    rows, columns = math.prod(x.shape[:-1]), b.shape[0]
    left, right = _in_order(x.reshape(rows, x.shape[-1])), _in_order(unscaled(b, backend))
    with np.errstate(over="ignore", invalid="ignore"):
        p = load_backend(backend).multiply_add(
            left, right, np.zeros((_PARTS, rows, columns), np.float32), x.dtype, core
        )
        return np.asarray(((p[0] + p[1]) + (p[2] + p[3])) * b.multiplier).reshape(*x.shape[:-1], columns)
