"""Tensors that bring out faults in 4-bit kernels, by family.

Gaussian float32 values hide nearly every fault of rounding and order, so most families aim at one.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.formats.block_formats import TYPE_BIT
from hwbed.emu.formats.minifloat import E1M2, E2M1, E4M3

Values = NDArray[Any]


_WORTH_COMPILING = 1 << 21


def backend_for(values: int) -> str:
    return "numba" if values >= _WORTH_COMPILING else "numpy"


class Maker:
    """Makes operands for a format. Where several families are given, they take turns by row."""

    def __init__(self, format: emu.Format, dtype: np.dtype[Any], rng: np.random.Generator) -> None:
        self._format, self._dtype, self._rng = format, dtype, rng
        self._limits = ml_dtypes.finfo(dtype)

    def values(self, families: Sequence[str], rows: int, length: int) -> Values:
        x = np.empty((rows, length), self._dtype)
        for turn, family in enumerate(families[:rows]):
            own = x[turn :: len(families)]
            plain = "gaussian" if family in ("codes", "peaks", "sparse") else family
            blocks = getattr(self, f"_{plain.replace('-', '_')}")(own.size // self._format.block_size)
            own[:] = np.asarray(blocks).astype(self._dtype).reshape(own.shape)
            if family == "sparse":
                own[~self._few_blocks(*own.shape).repeat(self._format.block_size, axis=1)] = 0
        return x

    def packed(self, families: Sequence[str], rows: int, length: int) -> emu.Quantized:
        if len(families) == 1:
            return self._packed(families[0], rows, length)
        format = self._format
        payload, scales = (np.empty((rows, length // each), np.uint8) for each in (2, format.block_size))
        for turn, family in enumerate(families[:rows]):
            own = slice(turn, None, len(families))
            part = self._packed(family, len(scales[own]), length)
            payload[own], scales[own] = part.payload, part.scales
        power_of_two = 1 if format.power_of_two_scales else 2.0**-9  # so that exact sums stay exact
        return emu.Quantized(
            payload, scales, 1 / power_of_two if format.order.stores_divisor else power_of_two, format
        )

    def _packed(self, family: str, rows: int, length: int) -> emu.Quantized:
        """The codes family has any valid bytes, even those that no quantizer makes."""
        format, rng = self._format, self._rng
        if family not in ("codes", "exact-sums"):
            x, rounding_down = self.values([family], rows, length), replace(format, exponent_carry=0)
            # A scale that is rounded up can decode to more than float32 holds.
            return replace(emu.quantize(x, rounding_down, backend=backend_for(x.size)), format=format)
        if family == "exact-sums":
            valid = np.array([124, 125, 126] if format.power_of_two_scales else [0x68, 0x70, 0x78])
        else:
            valid = np.arange(104, 128) if format.power_of_two_scales else np.arange(0x7F)
        valid = np.append(valid, valid | TYPE_BIT) if format.has_integers else valid
        shape = rows, length // format.block_size
        scales = rng.permutation(np.resize(rng.permutation(valid), shape).ravel()).reshape(shape)
        payload = rng.integers(0, 256, (rows, length // 2), np.uint8)
        return emu.Quantized(payload, scales.astype(np.uint8), format.stored(format.scale_for(1.7)), format)

    def _few_blocks(self, rows: int, length: int) -> Values:
        """Choose two blocks of each row: one anywhere, and one near the end."""
        across = length // self._format.block_size
        chosen = np.zeros((rows, across), np.bool)
        for first in (0, across - 1 - across // 32):
            chosen[np.arange(rows), self._rng.integers(first, across, rows)] = True
        return chosen

    def _exact_sums(self, count: int) -> Values:
        """Few bits, so that float32 holds every partial sum, and no wrong term hides in the error bound."""
        return self._rng.integers(-8, 9, (count, self._format.block_size)) / 4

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
        block = np.arange(count)[:, None]
        grids = np.array([E2M1.magnitudes(), E1M2.magnitudes()], float)
        codes = rng.integers(8, size=(count, size))
        above = np.minimum(codes + (rng.random(codes.shape) < 0.5 + block % 3 / 8), 7)
        index = rng.integers(1, len(scales) - 32, (count, 1))
        index[::7] = index[::7] // 8 * 8 + 8  # Under a power of two, no reciprocal moves a tie.
        x = (grids[block % 2, codes] + grids[block % 2, above]) / 2 * scales[index]
        # Some are just beyond the reach of rounding, on either side.
        x *= 1 + (block % 11 == 10) * rng.choice([-1, 1], x.shape) * 2.0**-18
        between = (scales[index] + scales[index + (block % 5 == 4)]) / 2
        np.put_along_axis(x, rng.integers(size, size=(count, 1)), grids[block % 2, 7] * between, axis=1)
        x[-1, -1] = self._format.tensor_target
        return np.asarray(x * rng.choice([-1, 1], x.shape))

    def _near_ties(self, count: int) -> Values:
        """Its tensor scale is given, and just off 1. That brings even 16-bit values very near to a tie."""
        return self._ties(count)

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
