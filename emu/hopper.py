"""How a Hopper tensor core adds sixteen 16-bit products to a float32.

The model is that of MMA-Sim (arXiv 2511.10909) and of Khattak and Mikaitis's MATLAB-tensor-core.
Products are exact, and not renormalised. Every term is truncated to 25 bits below the largest
exponent, the terms are added exactly, and the sum is truncated to float32.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import BFLOAT16, Tensor, as_floats, first_fault, require_finite
from hwbed.emu.minifloat import Floats

_TYPES = {"bfloat16": (BFLOAT16, -126), "float16": (np.dtype(np.float16), -14)}  # with the least exponent
_PRODUCTS = 16
_KEPT_BITS = 25
_LEAST_EXPONENT = -133


def hopper_dot(a: Tensor, b: Tensor, c: Tensor = 0.0, *, dtype: str = "bfloat16") -> Floats:
    """Return a·b + c over the last axis, to the bit, as chained `mma.sync.m16n8k16` gives it.

    The other axes broadcast, so `hopper_dot(a[:, None], b)` is A times B transposed. Every value of
    `a` and `b` must fit `dtype`, bfloat16 or float16, exactly. A sum that overflows is Inf.
    """
    require_choice("dtype", dtype, _TYPES)
    narrow, least = _TYPES[dtype]
    left, right, total = _exact(a, narrow, "a"), _exact(b, narrow, "b"), _exact(c, np.dtype(np.float32), "c")
    shapes = f"got {list(left.shape)}, {list(right.shape)} and {list(total.shape)}"
    if not left.ndim or left.shape[-1:] != right.shape[-1:] or left.shape[-1] % _PRODUCTS:
        raise InputError(f"a and b need the same last axis, a multiple of {_PRODUCTS}; {shapes}.")
    try:
        total = np.broadcast_to(total, np.broadcast_shapes(left.shape[:-1], right.shape[:-1], total.shape))
    except ValueError:
        raise InputError(f"a, b and c do not broadcast; {shapes}.") from None
    for start in range(0, left.shape[-1], _PRODUCTS):
        x, y = left[..., start : start + _PRODUCTS], right[..., start : start + _PRODUCTS]
        total = _accumulate(x * y, _exponent(x, least) + _exponent(y, least), total)
    return total.astype(np.float32)


def _exact(tensor: Tensor, dtype: np.dtype[Any], name: str) -> NDArray[np.float64]:
    values = as_floats(tensor, name).astype(np.float32)
    require_finite(values, name)
    with np.errstate(over="ignore"):
        inexact = values.astype(dtype).astype(np.float32) != values
    if inexact.any():
        index, where = first_fault(inexact, name)
        raise InputError(f"{values[index]} is not a {dtype.name} value. Round it first.", where=where)
    return values.astype(np.float64)


def _exponent(values: NDArray[np.float64], least: int) -> NDArray[Any]:
    """Return the stored exponent: `least` for subnormals, and one that never counts for zero."""
    return np.where(values == 0, -1000, np.maximum(np.frexp(values)[1] - 1, least))


def _truncated(values: NDArray[np.float64], exponent: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.ldexp(np.trunc(np.ldexp(values, -exponent)), exponent))


def _accumulate(
    products: NDArray[np.float64], exponents: NDArray[Any], c: NDArray[np.float64]
) -> NDArray[np.float64]:
    last_bit = np.maximum(exponents.max(axis=-1, initial=_LEAST_EXPONENT), _exponent(c, -126)) - _KEPT_BITS
    total = _truncated(products, last_bit[..., None]).sum(axis=-1) + _truncated(c, last_bit) + 0.0
    total = _truncated(total, _exponent(total, -126) - 23)
    return np.where(np.abs(total) < 2.0**128, total, np.copysign(np.inf, total))
