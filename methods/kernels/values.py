"""Tensors that bring out faults in 4-bit kernels, by family.

Gaussian float32 values hide nearly every fault of rounding and order, so most families aim at one.
"""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.formats.block_formats import TYPE_BIT
from hwbed.emu.formats.minifloat import E1M2, E2M1, E4M3

Values = NDArray[Any]


class Maker:
    """Makes [blocks, block_size] values for a format."""

    def __init__(self, format: emu.Format, dtype: np.dtype[Any], rng: np.random.Generator) -> None:
        self._format, self._dtype, self._rng = format, dtype, rng
        self._limits = ml_dtypes.finfo(dtype)

    def values(self, family: str, rows: int, length: int) -> Values:
        blocks = getattr(self, f"_{family.replace('-', '_')}")(rows * length // self._format.block_size)
        return np.asarray(blocks).astype(self._dtype).reshape(rows, length)

    def packed(self, family: str, rows: int, length: int) -> emu.Quantized:
        """The codes family has any valid bytes, even those that no quantizer makes."""
        format, rng = self._format, self._rng
        if family != "codes":
            return emu.quantize(self.values(family, rows, length), format, backend="numpy")
        valid = np.arange(104, 128) if format.power_of_two_scales else np.arange(0x7F)
        valid = np.append(valid, valid | TYPE_BIT) if format.has_integers else valid
        scales = np.resize(rng.permutation(valid), (rows, length // format.block_size)).astype(np.uint8)
        payload = rng.integers(0, 256, (rows, length // 2), np.uint8)
        return emu.Quantized(payload, scales, format.stored(format.scale_for(1.7)), format)

    def _gaussian(self, count: int) -> Values:
        return self._rng.standard_normal((count, self._format.block_size))

    def _spread(self, count: int, octaves: int = 20) -> Values:
        return np.asarray(self._gaussian(count) * 2.0 ** -self._rng.integers(0, octaves + 1, (count, 1)))

    def _given_scale(self, count: int) -> Values:
        """Its tensor scale is given, and too small, so that block scales and elements saturate."""
        return self._spread(count, 4)

    def _zeros(self, count: int) -> Values:
        """Zeros of both signs, alone and in whole blocks. The smallest tensor has nothing else."""
        x = self._spread(count, 4)
        return np.asarray(x * (self._rng.random(x.shape) < 0.5) * (np.arange(count)[:, None] % 3 > 0))

    def _subnormals(self, count: int) -> Values:
        """Subnormal inputs. In float32 and bfloat16 the tensor scale is then at its floor."""
        return self._spread(count, 8) * float(self._limits.smallest_normal) * 4

    def _extremes(self, count: int) -> Values:
        return np.asarray(np.clip(self._spread(count) / 2, -1, 1) * float(self._limits.max))

    def _ties(self, count: int) -> Values:
        """Under a tensor scale of 1: elements halfway between two codes, and scales halfway between two."""
        rng, size, scales = self._rng, self._format.block_size, E4M3.magnitudes()
        x = np.empty((count, size))
        for block, grid in enumerate(np.resize(np.arange(2), count)):
            codes = (E2M1, E1M2)[grid].magnitudes()
            choices = np.concatenate([codes, *[(codes[1:] + codes[:-1]) / 2] * (1 + block % 3)])
            index = rng.integers(1, len(scales) - 32)
            x[block] = rng.choice(choices, size) * scales[index]
            x[block, rng.integers(size)] = codes[-1] * scales[index : index + 1 + (block % 5 == 4)].mean()
        x[-1, -1] = self._format.tensor_target
        return np.asarray(x * rng.choice([-1, 1], x.shape))

    def _boundaries(self, count: int) -> Values:
        """Pairs of blocks, a last bit apart in one value, for which the emulator's bytes differ.

        By turns that bit decides an element, the scale, or which candidate has the lower error.
        """
        rng, peak, tries = self._rng, 5.3, 8 * count
        tensor_scale = self._format.stored(self._format.scale_for(float(self._dtype.type(peak))))
        x = rng.uniform(-1, 1, (tries, self._format.block_size)) * rng.uniform(0.01, peak, (tries, 1))
        x, column = x.astype(self._dtype), rng.integers(self._format.block_size, size=tries)
        reach = np.abs(x.astype(float)).max(axis=1) * np.where(np.arange(tries) % 8 == 1, 1.2, 1)
        ends = np.minimum(np.sort(rng.random((2, tries)), axis=0) ** 0.5 * reach, peak)
        low, high = ends.astype(self._dtype).view(f"u{self._dtype.itemsize}")

        def with_value(bits: Values, chosen: Any) -> Values:
            blocks: Values = x[chosen].copy()
            blocks[np.arange(len(blocks)), column[chosen]] = bits.view(self._dtype)
            return blocks

        def outcome(bits: Values, chosen: Any) -> Values:
            q = emu.quantize(
                with_value(bits, chosen), self._format, backend="numpy", tensor_scale=tensor_scale
            )
            watched = np.arange(tries)[chosen, None] % 8 == 0  # The others watch the scale byte alone.
            return np.hstack([q.scales, q.payload * watched])

        start = outcome(low, slice(None))
        chosen = np.flatnonzero((start != outcome(high, slice(None))).any(axis=1))[: count // 2]
        low, high = low[chosen], high[chosen]
        while (high - low > 1).any():
            middle = low + (high - low) // 2
            same = (outcome(middle, chosen) == start[chosen]).all(axis=1)
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        blocks = np.vstack([with_value(low, chosen), with_value(high, chosen), x])[:count]
        blocks[-1, -1] = peak
        return blocks
