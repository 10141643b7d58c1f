"""Callers' tensors as numpy arrays, and errors that say where in one a fault lies."""

import sys
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.emu.formats.minifloat import Bytes

Tensor = Any
"""A numpy array, a CuPy array, a torch tensor on any device, or nested lists."""

BFLOAT16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
FLOAT32_MAX = float(np.finfo(np.float32).max)
FLOAT_TYPES: dict[str, np.dtype[Any]] = {
    "float32": np.dtype(np.float32),
    "float16": np.dtype(np.float16),
    "bfloat16": BFLOAT16,
}
SIXTEEN_BITS = ("bfloat16", "float16")
_NATIVE = tuple(FLOAT_TYPES.values())


def on_gpu(tensor: Tensor) -> bool:
    return getattr(tensor, "is_cuda", False) or isinstance(
        tensor, getattr(sys.modules.get("cupy"), "ndarray", ())
    )


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def as_array(tensor: Tensor, name: str) -> NDArray[Any]:
    """Return a tensor's values, without a copy where that is possible. Masked values become zero."""
    if type(tensor) is np.ndarray:
        return tensor
    torch = sys.modules.get("torch")
    try:
        if torch is None or not isinstance(tensor, torch.Tensor):
            return np.asarray(tensor.get() if on_gpu(tensor) else np.ma.filled(tensor, 0))
        tensor = tensor.detach().cpu()
        if tensor.dtype == torch.bfloat16:
            return np.asarray(tensor.view(torch.uint16).numpy()).view(BFLOAT16)
        if tensor.dtype.is_floating_point and tensor.dtype.itemsize == 1:  # numpy has none of these
            return np.asarray(tensor.view(torch.uint8).numpy()).view("V1")
        return np.asarray(tensor.numpy())
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"this is not a dense array: {error}", where=name) from error


def as_floats(tensor: Tensor, name: str) -> NDArray[Any]:
    """Return a contiguous array of float32, float16 or bfloat16. Other real types become float32."""
    array = as_array(tensor, name)
    if array.dtype not in _NATIVE and array.dtype.kind not in "fiu":
        found = getattr(tensor, "dtype", type(tensor).__name__)
        raise InputError(f"expected float32, float16 or bfloat16 values; got {found}.", where=name)
    with np.errstate(over="ignore"):
        return np.require(array, array.dtype if array.dtype in _NATIVE else np.float32, ["C", "A"])


def floats_for(backend: str, tensor: Tensor, name: str) -> Tensor:
    """Return `as_floats`, but leave a tensor on its GPU for the back end that works there."""
    if backend != "cuda" or not on_gpu(tensor):
        return as_floats(tensor, name)
    if dtype_name(tensor) not in FLOAT_TYPES:
        raise InputError(f"expected float32, float16 or bfloat16 values; got {tensor.dtype}.", where=name)
    return tensor


def bytes_in_place(tensor: Tensor, name: str) -> Tensor:
    """Return `as_bytes`, but leave a tensor on its GPU."""
    if on_gpu(tensor) and tensor.dtype.itemsize == 1 and dtype_name(tensor) != "bool":
        return tensor.view(sys.modules["torch"].uint8 if hasattr(tensor, "is_cuda") else np.uint8)
    return as_bytes(tensor, name)


def as_bytes(tensor: Tensor, name: str) -> Bytes:
    """Return the bits of a one-byte type. A numeric cast would turn a scale's type bit into a sign."""
    array = as_array(tensor, name)
    if array.dtype.itemsize != 1 or array.dtype.kind == "b":
        raise InputError(f"expected bytes, as uint8 or a float8 type; got {array.dtype}.", where=name)
    return np.require(array.view(np.uint8), requirements="C")


def first_fault(faulty: NDArray[np.bool], name: str) -> tuple[tuple[int, ...], str]:
    """Return the index of the first true entry, and its place in words."""
    index = tuple(map(int, np.unravel_index(faulty.argmax(), faulty.shape)))
    others = np.count_nonzero(faulty) - 1
    return index, f"{name}{list(index)}" + (f" (and {others:,} more)" if others else "")


def require_finite(values: NDArray[Any], name: str) -> None:
    with np.errstate(invalid="ignore"):
        faulty = ~np.isfinite(values)
    if faulty.any():
        index, where = first_fault(faulty, name)
        value = float(values[index])
        found = "NaN" if np.isnan(value) else "Inf" if value > 0 else "-Inf"
        raise InputError(f"the value is {found} in float32, and must be finite.", where=where)
