"""Emulates the W4A4 kernels that keep their sums in the tensor cores. Both sum from +0 in ascending K.

- chained: a 16-bit instruction for each block, whose operands are element times block scale;
- native: sm_120's FP4 instruction for each 64, which reads every nibble as E2M1. What an integer's code then
  falls short by is its *rest*, which is E2M1 too. So each 64 takes up to four instructions, in the order
  A·B, A·rest(B), rest(A)·B, rest(A)·rest(B). An instruction with no integers to serve changes no bit.
"""

import itertools
import math

import numpy as np

from hwbed.emu.backends import load_backend
from hwbed.emu.formats.minifloat import Floats
from hwbed.emu.quantized import Quantized, block_scales, elements, nibbles_of, require_valid_scales
from hwbed.emu.reference import mma_forms
from hwbed.emu.reference.tensor_core import HOPPER, TensorCore
from hwbed.emu.reference.w4a16 import unscaled

CONTRACTS = ("chained", "native")
_BLOCK = 16
_BLOCKS_AT_ONCE = mma_forms.NVFP4.products // _BLOCK


def product(a: Quantized, b: Quantized, accumulate: str, backend: str, core: TensorCore = HOPPER) -> Floats:
    """`core` is the rule of the 16-bit instructions."""
    sums = _native(a, b) if accumulate == "native" else _chained(a, b, backend, core)
    return np.asarray(sums * (a.multiplier * b.multiplier)).reshape(*a.shape[:-1], b.shape[0])


def _chained(a: Quantized, b: Quantized, backend: str, core: TensorCore) -> Floats:
    left, right = (unscaled(q, backend).reshape(1, math.prod(q.shape[:-1]), q.shape[-1]) for q in (a, b))
    zeros = np.zeros((1, left.shape[1], right.shape[1]), np.float32)
    sums: Floats = load_backend(backend).multiply_add(left, right, zeros, np.dtype(np.float16), core)
    return sums


def _parts(q: Quantized) -> list[Floats]:
    """Return what the hardware reads and any rests, as [row, instruction, block, 16 elements and a scale]."""
    require_valid_scales(q)
    shape = math.prod(q.shape[:-1]), q.shape[-1] // _BLOCK
    nibbles, scales = nibbles_of(q.payload).reshape(*shape, _BLOCK), q.row_scales.reshape(*shape, 1)
    read = elements(nibbles, np.zeros_like(scales), q.format)
    parts = [read, elements(nibbles, scales, q.format) - read] if q.format.has_integers else [read]
    padding = -shape[1] % _BLOCKS_AT_ONCE
    padded_shape = shape[0], (shape[1] + padding) // _BLOCKS_AT_ONCE, _BLOCKS_AT_ONCE, _BLOCK + 1
    scaled = (np.concatenate([part, block_scales(scales, q.format)], axis=-1) for part in parts)
    return [np.pad(part, [(0, 0), (0, padding), (0, 0)]).reshape(padded_shape) for part in scaled]


def _in_turn(parts: tuple[Floats, ...]) -> tuple[Floats, Floats]:
    """Return the elements and the scales of one long product, in which the parts take turns."""
    turns = np.stack(parts, axis=2)
    rows, blocks = len(turns), math.prod(turns.shape[1:4])
    return turns[..., :_BLOCK].reshape(rows, blocks * _BLOCK), turns[..., _BLOCK].reshape(rows, blocks)


def _native(a: Quantized, b: Quantized) -> Floats:
    if not a.shape[-1]:
        return np.zeros((math.prod(a.shape[:-1]), b.shape[0]), np.float32)
    pairs = itertools.product(_parts(a), _parts(b))
    (left, left_scales), (right, right_scales) = map(_in_turn, zip(*pairs, strict=True))
    return mma_forms.product(mma_forms.NVFP4, left, right, left_scales, right_scales)
