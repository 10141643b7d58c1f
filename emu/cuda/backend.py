"""The `ptx` and `cuda` back ends: callers' tensors to the kernels, and back."""

import math

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_array, dtype_name, on_gpu, require_finite
from hwbed.emu.cuda.device import DEFAULT_ARCHITECTURE, Device
from hwbed.emu.cuda.gpu import Gpu
from hwbed.emu.cuda.kernels import NATIVE_ARCHITECTURE, Kernels, Packed, Values, has_native_products
from hwbed.emu.formats.block_formats import FORMATS, Format, TensorScale
from hwbed.emu.quantized import Quantized, require_valid_scales, trusted

KERNEL_FORMATS = ("mixfp4", "nvfp4")
_MOST_SWIZZLED_VALUES = 2**35


def _kernels(backend: str, *tensors: Tensor, interpreted: str = DEFAULT_ARCHITECTURE) -> Kernels:
    if backend == "cuda":
        return Kernels(Gpu(*tensors))
    from hwbed.emu.ptx.interpreter import Interpreter

    return Kernels(Interpreter(interpreted))


def _require_kernel_format(format: Format, name: str) -> None:
    if format.name not in KERNEL_FORMATS or format != FORMATS[format.name]:
        raise InputError(
            f"the kernels take mixfp4 and nvfp4, in blocks of 16 and unrotated; got {format!r}. "
            'Use backend="numba".',
            where=name,
        )


def held(x: Tensor, device: Device) -> Values:
    return Values(device.hold(x, "x"), tuple(x.shape), dtype_name(x))


def packed(q: Quantized, device: Device, prefix: str = "") -> Packed:
    require_valid_scales(q)
    payload, scales = device.hold(q.payload, f"{prefix}payload"), device.hold(q.scales, f"{prefix}scales")
    is_held = on_gpu(q.tensor_scale) and isinstance(device, Gpu)
    multiplier = q.tensor_scale if is_held else q.multiplier
    return Packed(payload, scales, multiplier, q.shape, q.scale_layout == "swizzled", q.format.has_integers)


def quantize(
    x: Tensor, format: Format, backend: str, given: TensorScale | None, name: str, layout: str, *, wait: bool
) -> Quantized:
    """Reading the tensor scale is the one wait for the device. Capturing a graph allows none."""
    _require_kernel_format(format, name)
    if layout == "swizzled" and math.prod(x.shape) > _MOST_SWIZZLED_VALUES:
        raise InputError(f"the kernels swizzle at most {_MOST_SWIZZLED_VALUES:,} values.", where=name)
    kernels = _kernels(backend, x)
    device, values = kernels.device, held(x, kernels.device)
    multiplier = given.multiplier if given else None
    made = kernels.quantize(
        values, format.name, kernels.max(values), multiplier, swizzled=layout == "swizzled"
    )
    payload, scales = map(device.to_caller, made[:2])
    if isinstance(device, Gpu) and on_gpu(x) and (not wait or device.is_capturing):
        q = Quantized(payload, scales, 1, format, name, scale_layout=layout)
        vars(q)["tensor_scale"] = made.multiplier
        return trusted(q)
    (tensor_scale,) = device.to_host(made.multiplier)
    if np.isnan(tensor_scale):
        require_finite(as_array(x, name), name)
    return trusted(Quantized(payload, scales, tensor_scale, format, name, scale_layout=layout))


def dequantize(q: Quantized, backend: str, dtype: str) -> Tensor:
    _require_kernel_format(q.format, q.name)
    kernels = _kernels(backend, q.payload, q.scales)
    return kernels.device.to_caller(kernels.dequantize(packed(q, kernels.device), dtype))


def gemm_w4a4(a: Quantized, b: Quantized, accumulate: str, backend: str, dtype: str) -> Tensor:
    is_native = accumulate == "native"
    interpreted = NATIVE_ARCHITECTURE if is_native else DEFAULT_ARCHITECTURE
    kernels = _kernels(backend, a.payload, a.scales, b.payload, b.scales, interpreted=interpreted)
    device = kernels.device
    if is_native and not has_native_products(device.architecture):
        raise InputError(
            f"the native contract needs sm_120's tensor cores, and this GPU is {device.architecture}. "
            'Use accumulate="chained", or emulate it with backend="numpy".'
        )
    left, right = packed(a, device, "a_"), packed(b, device, "b_")
    return device.to_caller(kernels.gemm_w4a4(left, right, accumulate, dtype))


def gemm_w4a16(x: Tensor, b: Quantized, backend: str, dtype: str) -> Tensor:
    kernels = _kernels(backend, x, b.payload, b.scales)
    device = kernels.device
    return device.to_caller(kernels.gemm_w4a16(held(x, device), packed(b, device, "b_"), dtype))
