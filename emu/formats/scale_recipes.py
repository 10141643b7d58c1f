"""Operation orders: how each implementation gets from values to scales and elements.

They agree in real arithmetic and differ in float32, so each formula is written as its library
evaluates it. Both back ends call these functions, numpy with arrays and numba with SIMD lanes.

In the formulas, `g` is the tensor's multiplier and `inverse` its divisor. `peak` is the largest
magnitude of a tensor or block, and `target` the value that it should map to.
"""

from typing import Any

import numpy as np

Real = Any
"""float32: a number, an array or lanes."""


class Order:
    """Algorithm 1 of the MixFP4 paper. Where it is silent, the choices are ours."""

    divides_first = True
    """Whether the values are divided by `g` before the other formulas see them."""
    stores_divisor = False
    smallest_multiplier = 2.0**-126
    """Below this the formulas overflow or divide by zero, so `g` is raised to it."""
    smallest_scale = 0.0
    unrounded_zero_becomes = 0.0
    rounded_zero_becomes = 0.0
    keeps_negative_zero = True
    clears_unscaled_blocks = True
    """Whether a block whose scale is zero gets zero bytes. If not, `element` is given that scale."""

    @staticmethod
    def tensor_scales(peak: Real, target: Real) -> tuple[Real, Real]:
        return peak / target, 1 / (peak / target)

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return peak / target

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return x / scale

    @staticmethod
    def value(element: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return element * scale * g


class _Library(Order):
    divides_first = False


class Torchao(_Library):
    """torchao 0.18."""

    smallest_multiplier = 2.0**-121
    smallest_scale = 2.0**-6

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return peak / target / g

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return x * (inverse / scale)

    @staticmethod
    def value(element: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return element * (g * scale)


class ModelOpt(_Library):
    """NVIDIA ModelOpt 0.49."""

    smallest_scale = 2.0**-9
    unrounded_zero_becomes = 1.0
    keeps_negative_zero = False

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return peak / (target * g)

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return x / (scale * g)

    value = staticmethod(Torchao.value)


class CompressedTensors(_Library):
    """compressed-tensors 0.21, given float32."""

    stores_divisor = True
    rounded_zero_becomes = 0.125
    keeps_negative_zero = False

    @staticmethod
    def tensor_scales(peak: Real, target: Real) -> tuple[Real, Real]:
        inverse = 1 / peak * target
        return 1 / inverse, inverse

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return inverse * (peak / target)

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return x / (scale / inverse)

    @staticmethod
    def value(element: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return element * (scale / inverse)


def _to_bf16(x: Real) -> Real:
    bits = x.getfield(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).getfield(np.float32)


class CompressedTensorsBf16(CompressedTensors):
    """The same, given bfloat16: it then computes part of each scale in that type."""

    @staticmethod
    def tensor_scales(peak: Real, target: Real) -> tuple[Real, Real]:
        inverse = _to_bf16(_to_bf16(1 / peak) * target)
        return 1 / inverse, inverse

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return inverse * _to_bf16(peak / target)


class FourOverSix(_Library):
    """fouroversix 1.0.5. It leaves the order of its error sums to torch; we keep MixFP4's."""

    smallest_multiplier = 2.0**-118
    keeps_negative_zero = False

    @staticmethod
    def tensor_scales(peak: Real, target: Real) -> tuple[Real, Real]:
        return 1 / (target / peak), target / peak

    block_scale = staticmethod(CompressedTensors.block_scale)

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return x * (1 / (g * scale))


_SIXTH = np.float32(1 / 6)
_EXPONENT = 0x7F800000


def _is_infinite(bits: Real) -> Real:
    """Return 1 or 0, for the bits of a magnitude. Arrays and lanes have no `where` in common."""
    return (bits + 0x800000) >> 31


def _flushed(x: Real) -> Real:
    bits = x.getfield(np.uint32)
    is_normal = ((bits & _EXPONENT) + _EXPONENT) >> 31
    return (bits * is_normal).getfield(np.float32)


def _reciprocal_or_zero(x: Real) -> Real:
    bits = (1 / x).getfield(np.uint32)
    return (bits * (1 - _is_infinite(bits))).getfield(np.float32)


class Vllm(_Library):
    """vLLM 0.36's CUDA quantizer. Its reciprocals are approximate on a GPU, and correctly rounded here."""

    stores_divisor = True
    smallest_multiplier = 2.0**-117
    clears_unscaled_blocks = False
    tensor_scales = staticmethod(FourOverSix.tensor_scales)
    value = staticmethod(CompressedTensors.value)

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return inverse * (peak * _SIXTH)

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return x * _reciprocal_or_zero(scale * g)


class FlashInfer(Vllm):
    """FlashInfer 0.7.8: vLLM's order, built with fast math, which flushes subnormals."""

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return inverse * _flushed(peak * _SIXTH)

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        return _flushed(x) * _reciprocal_or_zero(scale * g)


class FlashInferKv(FlashInfer):
    """Its quantizer and decoder of the KV cache, which take a multiplier."""

    stores_divisor = False
    tensor_scales = staticmethod(Order.tensor_scales)
    value = staticmethod(Order.value)


class TransformerEngine(Vllm):
    """TransformerEngine 2.20, and FlashInfer without fast math. Both cap a reciprocal at float32's end."""

    smallest_multiplier = 2.0**-128

    @staticmethod
    def tensor_scales(peak: Real, target: Real) -> tuple[Real, Real]:
        inverse = min(target / peak, np.finfo(np.float32).max)
        return 1 / inverse, inverse

    @staticmethod
    def block_scale(peak: Real, target: Real, g: Real, inverse: Real) -> Real:
        return peak * (inverse * _SIXTH)

    @staticmethod
    def element(x: Real, scale: Real, g: Real, inverse: Real) -> Real:
        bits = (1 / (scale * g)).getfield(np.uint32)
        return x * (bits - _is_infinite(bits)).getfield(np.float32)

    @staticmethod
    def value(element: Real, scale: Real, g: Real, inverse: Real) -> Real:
        """Its decoder starts from the tensor's peak. The shift changes no bit, but prevents overflow."""
        shift = np.float32(4096 if inverse < 1 else 1)
        peak = np.float32(2688) / shift / inverse
        return element * (scale * peak * (np.float32(1 / 2688) * shift))
