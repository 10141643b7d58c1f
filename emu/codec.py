"""From values to packed bytes, and back."""

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.emu.arrays import FLOAT_TYPES, Tensor, first_fault, floats_for, on_gpu, require_finite
from hwbed.emu.backends import load_backend, runs_kernels
from hwbed.emu.cuda import backend as kernels
from hwbed.emu.formats import hadamard
from hwbed.emu.formats.block_formats import Format, TensorScale, get_format
from hwbed.emu.formats.minifloat import Floats
from hwbed.emu.formats.swizzle import swizzle_scales
from hwbed.emu.quantized import SCALE_LAYOUTS, Quantized, checked_tensor_scale, require_valid_scales, values
from hwbed.emu.reference.quantize import Decoder


def quantize(
    x: Tensor,
    format: str | Format = "mixfp4",
    *,
    backend: str = "numba",
    tensor_scale: float | np.float32 | None = None,
    name: str = "tensor",
    scale_layout: str = "rows",
    wait: bool = True,
) -> Quantized:
    """Quantize along the last axis, whose length must be a multiple of the block size.

    `x` is a numpy array or torch tensor of float32, float16 or bfloat16, laid out in any way; other
    real types are rounded to float32 first. `tensor_scale` replaces the one that its largest
    magnitude gives. Errors call the tensor `name`. With `backend="cuda"`, a CuPy array or torch
    tensor that is on a GPU is read in place, and its bytes stay there.

    `scale_layout="swizzled"` gives the scales in Blackwell's tiles. With `wait=False`, or while a CUDA
    graph is being captured, the call does not wait for the GPU. The tensor scale then stays there too,
    and a NaN or Inf in `x` makes it NaN, and every result after it.
    """
    require_choice("scale layout", scale_layout, SCALE_LAYOUTS)
    format, x = get_format(format), floats_for(backend, x, name)
    if problem := ragged(tuple(x.shape), format):
        raise InputError(f"{problem}. Pad it with zeros.", where=name)
    given = None if tensor_scale is None else _given_scale(tensor_scale, format, name)
    if runs_kernels(backend):
        return kernels.quantize(x, format, backend, given, name, scale_layout, wait=wait)
    prepared = Prepared(x, format, backend, name)
    q = prepared.quantized(given or format.scale_for(prepared.peak))
    if scale_layout == "rows":
        return q
    matrix = q.scales.reshape(math.prod(q.shape[:-1]), q.scales.shape[-1])
    return replace(q, scales=swizzle_scales(matrix), scale_layout=scale_layout)


def _given_scale(tensor_scale: float | np.float32, format: Format, name: str) -> TensorScale:
    scale = format.scale_from(checked_tensor_scale(tensor_scale, format, name))
    if scale.multiplier < (smallest := format.order.smallest_multiplier):
        raise InputError(
            f"this format overflows with a multiplier below {smallest:.3g}; got {scale.multiplier}.",
            where=f"{name}.tensor_scale",
        )
    return scale


def ragged(shape: tuple[int, ...], format: Format) -> str:
    """Say why a shape cannot be cut into blocks, if it cannot."""
    if not shape:
        return "a single number has no axis to cut into blocks"
    if shape[-1] % format.block_size:
        return f"the last axis of {list(shape)} is no multiple of the block size, {format.block_size}"
    return ""


class Prepared:
    """A tensor that is checked, cut into blocks and rotated: all that comes before the tensor scale."""

    def __init__(self, array: NDArray[Any], format: Format, backend: str, name: str) -> None:
        self.format, self._backend, self._name = format, load_backend(backend), name
        self._shape = array.shape
        self._blocks: NDArray[Any] = array.reshape(-1, format.block_size)
        self.peak: float = self._backend.peak(array)
        if not math.isfinite(self.peak):
            require_finite(array, name)
        if format.hadamard_seed is not None:
            self._blocks = hadamard.rotate(self._blocks, format.hadamard_seed, self._backend)
            self.peak = self._backend.peak(self._blocks)

    def quantized(self, scale: TensorScale) -> Quantized:
        *rows, length = self._shape
        payload, scales = self._backend.quantize(self._blocks, self.format, scale)
        return Quantized(
            payload.reshape(*rows, length // 2),
            scales.reshape(*rows, length // self.format.block_size),
            self.format.stored(scale),
            self.format,
            self._name,
        )


def decoded_blocks(q: Quantized, decoder: Decoder, backend: str) -> Floats:
    """Return [blocks, block_size] values."""
    q = q.to_host()
    require_valid_scales(q)
    payload = q.payload.reshape(-1, q.format.block_size // 2)
    blocks: Floats = load_backend(backend).decode(payload, q.row_scales.reshape(-1), decoder)
    return blocks


def require_quantized(q: object) -> None:
    if not isinstance(q, Quantized):
        raise InputError(f"expected what `quantize` returns; got {type(q).__name__}.")


def as_result(result: Tensor, dtype: str, name: str) -> Tensor:
    """Return a result in `dtype`. One that is on the host must be finite there."""
    if on_gpu(result):
        return result
    with np.errstate(over="ignore"):
        rounded = result.astype(FLOAT_TYPES[dtype], copy=False)
    if not (finite := np.isfinite(rounded)).all():
        remedy = "Scale an operand down." if dtype == "float32" else 'Use dtype="float32".'
        raise InputError(f"this overflows {dtype}. {remedy}", where=first_fault(~finite, name)[1])
    return rounded


def dequantize(q: Quantized, *, backend: str = "numba", dtype: str = "float32") -> Tensor:
    """Return float32 values, with any Hadamard transform undone. They saturate, and are never Inf.

    They are a numpy array, unless `backend="cuda"` finds the bytes on a GPU. A `dtype` of float16 or
    bfloat16 rounds them. If one then overflows, that is an error on the host and Inf on a GPU.
    """
    require_quantized(q)
    require_choice("dtype", dtype, FLOAT_TYPES)
    result = (
        kernels.dequantize(q, backend, dtype) if runs_kernels(backend) else _decoded(q.to_host(), backend)
    )
    return result if dtype == "float32" else as_result(result, dtype, q.name)


def _decoded(q: Quantized, backend: str) -> Floats:
    decoder = functools.partial(values, format=q.format, tensor=q.format.scale_from(q.tensor_scale))
    blocks = decoded_blocks(q, decoder, backend)
    if q.format.hadamard_seed is not None:
        blocks = hadamard.rotate(blocks, q.format.hadamard_seed, load_backend(backend), back=True)
    return blocks.reshape(q.shape)
