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
