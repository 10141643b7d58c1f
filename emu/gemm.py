"""The product of two quantized matrices, under four accumulation contracts.

Twice an element is a small integer, so a block's dot product P is exact, and so is its term
t = P·sa·sb/4. With α = fl(ga·gb), from the two tensor scales:

- ordered: acc = fl(acc + t), from +0 in ascending block order; the result is fl(acc·α);
- exact: S = Σt with no rounding, in int64; the result is fl(fl(S)·α).

With E4M3 scales and E2M1 or E1M2 elements, t fits float32. In MXFP4 and IF4 it may not, and the
ordered contract adds fl(t). IF4 counts in fourteenths, and its tensor scale enters as fl(g/7).

The chained and native contracts leave the sums to the tensor cores. `reference/w4a4.py` states them.
"""

import math

import numpy as np

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import (
    FLOAT_TYPES,
    SIXTEEN_BITS,
    Tensor,
    as_floats,
    dtype_name,
    floats_for,
    on_gpu,
    require_finite,
)
from hwbed.emu.backends import load_backend, runs_kernels
from hwbed.emu.codec import as_result, decoded_blocks, require_quantized
from hwbed.emu.cuda import backend as kernels
from hwbed.emu.formats.minifloat import Floats
from hwbed.emu.quantized import Quantized, block_scales, elements
from hwbed.emu.reference import w4a4, w4a16
from hwbed.emu.reference.quantize import Operand

CONTRACTS = ("ordered", "exact", *w4a4.CONTRACTS)
_TOO_LARGE = (
    "these block scales are too far apart, or the rows too long, for the exact contract's 64-bit sums. "
    'Use accumulate="ordered".'
)


def matmul(
    a: Quantized | Tensor,
    b: Quantized,
    *,
    accumulate: str = "ordered",
    backend: str = "numba",
    dtype: str = "float32",
) -> Tensor:
    """Return A[..., K] times B[N, K] transposed, as [..., N]. The formats may differ.

    `accumulate` is ordered, exact, chained (on 16-bit tensor cores) or native (on sm_120's FP4 ones).
    A may also be float16 or bfloat16 values, which are summed in the order of the fused decode kernel.
    The float32 result is rounded to `dtype`. It is a numpy array, unless `backend="cuda"` finds an
    operand on a GPU. It then stays there, and is not searched for Inf or NaN.
    """
    require_choice("accumulation", accumulate, CONTRACTS)
    require_choice("dtype", dtype, FLOAT_TYPES)
    require_quantized(b)
    with np.errstate(over="ignore", invalid="ignore"):
        product = (_w4a4 if isinstance(a, Quantized) else _w4a16)(a, b, accumulate, backend, dtype)
    if not isinstance(a, Quantized) and not on_gpu(product) and not np.isfinite(product).all():
        require_finite(as_floats(a, "A"), "A")
    return as_result(product, dtype, "product")


def _require_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    if len(b) != 2 or a[-1:] != b[-1:]:
        raise InputError(f"expected A[..., K] and B[N, K]; got {list(a)} and {list(b)}.")


def _require_kernel_layout(q: Quantized, user: str) -> None:
    if not q.format.fits_kernels:
        message = f"{user} takes E2M1 or E1M2 under an E4M3 scale for each 16; got {q.format!r}."
        raise InputError(message, where=q.name)


def _w4a16(a: Tensor, b: Quantized, accumulate: str, backend: str, dtype: str) -> Tensor:
    x = floats_for(backend, a, "A")
    if dtype_name(x) not in SIXTEEN_BITS:
        found = getattr(a, "dtype", type(a).__name__)
        raise InputError(
            f"expected what `quantize` returns, or float16 or bfloat16 values; got {found}.", where="A"
        )
    _require_shapes(tuple(x.shape), b.shape)
    _require_kernel_layout(b, "a product with 16-bit values")
    if accumulate != "ordered" or b.format.hadamard_seed is not None:
        raise InputError("the other contracts, and Hadamard transforms, need both operands quantized.")
    return kernels.gemm_w4a16(x, b, backend, dtype) if runs_kernels(backend) else w4a16.product(x, b, backend)


def _w4a4(a: Quantized, b: Quantized, accumulate: str, backend: str, dtype: str) -> Tensor:
    _require_shapes(a.shape, b.shape)
    for setting in ("block_size", "hadamard_seed"):
        if (ours := getattr(a.format, setting)) != (theirs := getattr(b.format, setting)):
            raise InputError(f"A and B need the same {setting}; got {ours} and {theirs}.")
    in_tensor_cores = accumulate in w4a4.CONTRACTS
    if not in_tensor_cores and not runs_kernels(backend):
        return _emulated(a.to_host(), b.to_host(), accumulate, backend)
    for q in (a, b):
        _require_kernel_layout(
            q, f"the {accumulate} contract" if in_tensor_cores else f"the {backend} back end"
        )
    if not runs_kernels(backend):
        return w4a4.product(a.to_host(), b.to_host(), accumulate, backend)
    if accumulate == "exact" and b.shape[1] > 2**19:
        raise InputError(_TOO_LARGE)
    return kernels.gemm_w4a4(a, b, accumulate, backend, dtype)


def _emulated(a: Quantized, b: Quantized, accumulate: str, backend: str) -> Floats:
    (left, left_multiplier), (right, right_multiplier) = _operand(a, backend), _operand(b, backend)
    sum_blocks = load_backend(backend).sum_blocks
    if accumulate == "ordered":
        sums = sum_blocks(left, right, np.float32)
    else:
        (left, left_power), (right, right_power) = _in_whole_units(left, a), _in_whole_units(right, b)
        if _longest_row(left) * _longest_row(right) >= 2.0**63:  # Cauchy–Schwarz bounds every sum.
            raise InputError(_TOO_LARGE)
        sums = np.ldexp(sum_blocks(left, right, np.int64).astype(np.float32), left_power + right_power)
    return np.asarray(sums * (left_multiplier * right_multiplier)).reshape(*a.shape[:-1], b.shape[0])


def _operand(q: Quantized, backend: str) -> tuple[Operand, np.float32]:
    parts = 7 if q.format.in_sevenths else 1
    shape = (math.prod(q.shape[:-1]), q.shape[-1] // q.format.block_size)
    whole = decoded_blocks(
        q, lambda codes, scales: np.rint(elements(codes, scales, q.format) * 2 * parts), backend
    )
    scales = block_scales(q.row_scales, q.format).astype(np.float64) / 2
    multiplier = q.multiplier / np.float32(parts)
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
