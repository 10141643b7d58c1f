"""The product of two quantized matrices, under two accumulation contracts.

Twice an element is a small integer, so a block's dot product P is exact, and so is its term
t = P·sa·sb/4. With α = fl(ga·gb), from the two tensor scales:

- ordered: acc = fl(acc + t), from +0 in ascending block order; the result is fl(acc·α);
- exact: S = Σt with no rounding, in int64; the result is fl(fl(S)·α).

With E4M3 scales and E2M1 or E1M2 elements, t fits float32. In MXFP4 and IF4 it may not, and the
ordered contract adds fl(t). IF4 counts in fourteenths, and its tensor scale enters as fl(g/7).
"""

import math

import numpy as np

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import first_fault
from hwbed.emu.backends import load_backend
from hwbed.emu.codec import decoded_blocks, require_quantized
from hwbed.emu.minifloat import Floats
from hwbed.emu.quantized import Quantized, block_scales, elements
from hwbed.emu.reference import Operand

_CONTRACTS = ("ordered", "exact")


def matmul(a: Quantized, b: Quantized, *, accumulate: str = "ordered", backend: str = "numba") -> Floats:
    """Return A[..., K] times B[N, K] transposed, as float32 [..., N]. The formats may differ."""
    require_choice("accumulation", accumulate, _CONTRACTS)
    _require_compatible(a, b)
    (left, left_multiplier), (right, right_multiplier) = _operand(a, backend), _operand(b, backend)
    sum_blocks = load_backend(backend).sum_blocks
    with np.errstate(over="ignore", invalid="ignore"):
        if accumulate == "ordered":
            sums = sum_blocks(left, right, np.float32)
        else:
            (left, left_power), (right, right_power) = _in_whole_units(left, a), _in_whole_units(right, b)
            if _longest_row(left) * _longest_row(right) >= 2.0**63:  # Cauchy–Schwarz bounds every sum.
                raise InputError(
                    "these block scales are too far apart, or the rows too long, for the exact contract's "
                    '64-bit sums. Use accumulate="ordered".'
                )
            sums = np.ldexp(sum_blocks(left, right, np.int64).astype(np.float32), left_power + right_power)
        product: Floats = (sums * (left_multiplier * right_multiplier)).reshape(*a.shape[:-1], b.shape[0])
    if not np.isfinite(product).all():
        _, where = first_fault(~np.isfinite(product), "product")
        raise InputError("this overflows float32. Scale an operand down.", where=where)
    return product


def _require_compatible(a: Quantized, b: Quantized) -> None:
    require_quantized(a)
    require_quantized(b)
    if len(b.shape) != 2 or a.shape[-1] != b.shape[-1]:
        raise InputError(f"expected A[..., K] and B[N, K]; got {list(a.shape)} and {list(b.shape)}.")
    for setting in ("block_size", "hadamard_seed"):
        if (left := getattr(a.format, setting)) != (right := getattr(b.format, setting)):
            raise InputError(f"A and B need the same {setting}; got {left} and {right}.")


def _operand(q: Quantized, backend: str) -> tuple[Operand, np.float32]:
    parts = 7 if q.format.in_sevenths else 1
    shape = (math.prod(q.shape[:-1]), q.scales.shape[-1])
    whole = decoded_blocks(
        q, lambda codes, scales: np.rint(elements(codes, scales, q.format) * 2 * parts), backend
    )
    scales = block_scales(q.scales, q.format).astype(np.float64) / 2
    multiplier = q.format.scale_from(q.tensor_scale).multiplier / np.float32(parts)
    return Operand(whole.reshape(*shape, q.format.block_size), scales.reshape(shape)), multiplier


def _in_whole_units(operand: Operand, q: Quantized) -> tuple[Operand, int]:
    """Return the operand with integer scales, and the power of two that they are short of."""
    scales, power = operand.scales, -10  # half of E4M3's smallest step
    if q.format.power_of_two_scales:
        scales = scales * operand.whole.any(axis=-1)  # An empty block has the smallest scale of all.
        power = int(np.log2(scales.min(initial=2.0**127, where=scales > 0)))
    return Operand(operand.whole, np.ldexp(scales, -power)), power


def _longest_row(operand: Operand) -> float:
    squares = np.einsum("rbi,rbi->rb", operand.whole, operand.whole) * operand.scales**2
    return math.sqrt(squares.sum(axis=1).max(initial=0))
