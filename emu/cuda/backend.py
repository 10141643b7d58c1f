"""The `ptx` and `cuda` back ends: callers' tensors to the kernels, and back."""

import math

import numpy as np

from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_array, dtype_name, require_finite
from hwbed.emu.cuda.device import Device
from hwbed.emu.cuda.kernels import Kernels, Packed
from hwbed.emu.formats.block_formats import FORMATS, Format, TensorScale
from hwbed.emu.quantized import Quantized, require_valid_scales, trusted

KERNEL_FORMATS = ("mixfp4", "nvfp4")


def _kernels(backend: str, *tensors: Tensor) -> Kernels:
    if backend == "cuda":
        from hwbed.emu.cuda.gpu import Gpu

        return Kernels(Gpu(*tensors))
    from hwbed.emu.ptx.interpreter import Interpreter

    return Kernels(Interpreter())


def _require_kernel_format(format: Format, name: str) -> None:
    if format.name not in KERNEL_FORMATS or format != FORMATS[format.name]:
        raise InputError(
            f"the kernels take mixfp4 and nvfp4, in blocks of 16 and unrotated; got {format!r}. "
            'Use backend="numba".',
            where=name,
        )


def packed(q: Quantized, device: Device, prefix: str = "") -> Packed:
    require_valid_scales(q)
    payload, scales = device.hold(q.payload, f"{prefix}payload"), device.hold(q.scales, f"{prefix}scales")
    return Packed(payload, scales, q.shape)


class OnDevice:
    """A tensor on the device, and its largest magnitude. Reading that is the one wait for the device."""

    def __init__(self, x: Tensor, format: Format, backend: str, name: str) -> None:
        _require_kernel_format(format, name)
        self.format, self._name, self._kernels = format, name, _kernels(backend, x)
        self._x = self._kernels.device.hold(x, "x"), tuple(x.shape), dtype_name(x)
        self.peak = float(self._kernels.device.to_host(self._kernels.max(*self._x))[0])
        if not math.isfinite(self.peak):
            require_finite(as_array(x, name), name)

    def quantized(self, scale: TensorScale) -> Quantized:
        made = self._kernels.quantize(*self._x, self.format.name, scale.multiplier)
        payload, scales = map(self._kernels.device.to_caller, made[:2])
        return trusted(Quantized(payload, scales, scale.multiplier, self.format, self._name))


def dequantize(q: Quantized, backend: str) -> Tensor:
    _require_kernel_format(q.format, q.name)
    kernels = _kernels(backend, q.payload, q.scales)
    return kernels.device.to_caller(kernels.dequantize(packed(q, kernels.device), q.tensor_scale))


def gemm_w4a4(a: Quantized, b: Quantized, alpha: np.float32, accumulate: str, backend: str) -> Tensor:
    kernels = _kernels(backend, a.payload, a.scales, b.payload, b.scales)
    left, right = packed(a, kernels.device, "a_"), packed(b, kernels.device, "b_")
    return kernels.device.to_caller(kernels.gemm_w4a4(left, right, alpha, accumulate))


def gemm_w4a16(x: Tensor, b: Quantized, backend: str) -> Tensor:
    kernels = _kernels(backend, x, b.payload, b.scales)
    held = kernels.device.hold(x, "x"), tuple(x.shape), dtype_name(x)
    return kernels.device.to_caller(kernels.gemm_w4a16(*held, packed(b, kernels.device, "b_"), b.multiplier))
