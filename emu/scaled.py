"""FP8 and integer weights, under scales that are ordinary floats.

The rounding is that of compressed-tensors' presets `FP8_DYNAMIC` and `W4A16`. Scales are stored in the
model's type, so they are rounded to it before they are used.
"""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.emu.arrays import Tensor, as_floats, require_finite
from hwbed.emu.formats.minifloat import Floats

FP8, INT4 = "fp8", "int4"
FP8_TYPE: np.dtype[Any] = np.dtype(ml_dtypes.float8_e4m3fn)
FP8_MAX = 448.0
INT4_GROUP = 128


@dataclass(frozen=True, eq=False)
class Scaled:
    """A matrix whose values are (code - zero point) × scale."""

    codes: NDArray[Any]
    """[..., outputs, inputs], as a float8 type or int8."""
    scales: NDArray[Any]
    """One for each block. The last blocks of a row or a column may be cut short."""
    block: tuple[int, int]
    """The outputs and inputs under one scale."""
    bits: int = 8
    zero_points: NDArray[Any] | None = None
    groups: NDArray[Any] | None = None
    """Each input's block, where a block's inputs are not neighbours."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def kind(self) -> str:
        """Such as fp8 or int4."""
        return f"{'int' if self.codes.dtype == np.int8 else 'fp'}{self.bits}"

    def values(self) -> Floats:
        values = self.codes.astype(np.float32)
        if self.zero_points is not None:
            values -= self._spread(self.zero_points)
        values *= self._spread(self.scales)
        return values

    def _spread(self, by_block: NDArray[Any]) -> Floats:
        spread = by_block.astype(np.float32)
        for axis, size in zip((-2, -1), self.block, strict=True):
            if axis == -1 and self.groups is not None:
                spread = spread.take(self.groups, axis)
            elif spread.shape[axis] > 1:
                spread = spread.take(np.arange(self.shape[axis]) // size, axis)
        return spread


def _scales(blocks: NDArray[Any], target: float, dtype: Any) -> NDArray[Any]:
    scales: NDArray[Any] = (np.abs(blocks).max(axis=-1) / np.float32(target)).astype(dtype)
    scales[scales == 0] = ml_dtypes.finfo(dtype).eps
    return scales


def quantize_fp8(weight: Tensor, name: str = "tensor") -> Scaled:
    """Round a matrix to E4M3, under a scale for each output."""
    stored = as_floats(weight, name)
    values = stored.astype(np.float32)
    require_finite(values, name)
    scales = _scales(values[:, None], FP8_MAX, stored.dtype)
    values /= scales.astype(np.float32)
    return Scaled(values.clip(-FP8_MAX, FP8_MAX, out=values).astype(FP8_TYPE), scales, (1, values.shape[1]))


def quantize_int4(weight: Tensor, group: int = INT4_GROUP, name: str = "tensor") -> Scaled:
    """Round a matrix to the integers -8 to 7, under a scale for each `group` inputs."""
    stored = as_floats(weight, name)
    if stored.shape[1] % group:
        raise InputError(f"its {stored.shape[1]:,} inputs are no multiple of the group, {group}.", where=name)
    values = stored.astype(np.float32)
    require_finite(values, name)
    blocks = values.reshape(len(values), -1, group)
    scales = _scales(blocks, 7.5, stored.dtype)
    codes = np.rint(blocks / scales.astype(np.float32)[..., None]).clip(-8, 7)
    return Scaled(codes.astype(np.int8).reshape(values.shape), scales, (1, group), bits=4)
