"""How a tensor core adds 16-bit products to a float32.

The model is that of MMA-Sim (arXiv 2511.10909) and of Khattak and Mikaitis's MATLAB-tensor-core.
Products are exact, and not renormalised. Every term of a group is truncated to a fixed number of bits
below the largest exponent, the terms are added exactly, and the sum is truncated to float32.
"""

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import FLOAT_TYPES, SIXTEEN_BITS, Tensor, as_floats, first_fault, require_finite
from hwbed.emu.formats.minifloat import Floats


class TensorCore(NamedTuple):
    products: int
    """How many are added at once."""
    kept_bits: int
    least_exponent: int


HOPPER = TensorCore(16, 25, -133)
"""Blackwell's too."""
AMPERE = TensorCore(8, 24, -132)
"""Ada's too."""


def core_of(architecture: str) -> TensorCore:
    return AMPERE if architecture.startswith("sm_8") else HOPPER


def hopper_dot(a: Tensor, b: Tensor, c: Tensor = 0.0, *, dtype: str = "bfloat16") -> Floats:
    """Return a·b + c over the last axis, to the bit, as chained `mma.sync.m16n8k16` gives it.

    The other axes broadcast, so `hopper_dot(a[:, None], b)` is A times B transposed. Every value of
    `a` and `b` must fit `dtype`, bfloat16 or float16, exactly. A sum that overflows is Inf.
    """
    require_choice("dtype", dtype, SIXTEEN_BITS)
    narrow = FLOAT_TYPES[dtype]
    left, right, total = _exact(a, narrow, "a"), _exact(b, narrow, "b"), _exact(c, np.dtype(np.float32), "c")
    shapes = f"got {list(left.shape)}, {list(right.shape)} and {list(total.shape)}"
    if not left.ndim or left.shape[-1:] != right.shape[-1:] or left.shape[-1] % HOPPER.products:
        raise InputError(f"a and b need the same last axis, a multiple of {HOPPER.products}; {shapes}.")
    try:
        total = np.broadcast_to(total, np.broadcast_shapes(left.shape[:-1], right.shape[:-1], total.shape))
    except ValueError:
        raise InputError(f"a, b and c do not broadcast; {shapes}.") from None
    return chain(left, right, total, narrow, HOPPER)


def chain(
    a: NDArray[Any], b: NDArray[Any], c: NDArray[Any], dtype: np.dtype[Any], core: TensorCore
) -> Floats:
    """Return a·b + c over the last axis, group by group. `a` and `b` hold values of `dtype`."""
    total, least = c.astype(np.float64), ml_dtypes.finfo(dtype).minexp
    for start in range(0, a.shape[-1], core.products):
        x, y = (each[..., start : start + core.products].astype(np.float64) for each in (a, b))
        total = _accumulate(x * y, _exponent(x, least) + _exponent(y, least), total, core)
    return total.astype(np.float32)


def _exact(tensor: Tensor, dtype: np.dtype[Any], name: str) -> Floats:
    values = as_floats(tensor, name).astype(np.float32)
    require_finite(values, name)
    with np.errstate(over="ignore"):
        inexact = values.astype(dtype).astype(np.float32) != values
    if inexact.any():
        index, where = first_fault(inexact, name)
        raise InputError(f"{values[index]} is not a {dtype.name} value. Round it first.", where=where)
    return values


def _exponent(values: NDArray[np.float64], least: int) -> NDArray[Any]:
    """Return the stored exponent: `least` for subnormals, and one that never counts for zero."""
    return np.where(values == 0, -1000, np.maximum(np.frexp(values)[1] - 1, least))


def _truncated(values: NDArray[np.float64], exponent: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.ldexp(np.trunc(np.ldexp(values, -exponent)), exponent))


def _accumulate(
    products: NDArray[np.float64], exponents: NDArray[Any], c: NDArray[np.float64], core: TensorCore
) -> NDArray[np.float64]:
    largest = np.maximum(exponents.max(axis=-1, initial=core.least_exponent), _exponent(c, -126))
    last_bit = largest - core.kept_bits
    total = _truncated(products, last_bit[..., None]).sum(axis=-1) + _truncated(c, last_bit)
    total = _truncated(total, _exponent(total, -126) - 23) + 0.0
    return np.where(np.abs(total) < 2.0**128, total, np.copysign(np.inf, total))
