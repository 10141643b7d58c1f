"""Which bytes a quantizer can give under `match: rounding`: in any order, and with approximate divisions.

With u = 2⁻²⁴, a product errs by u, an approximate reciprocal by 3u and an approximate division by 5u.
`TOLERANCE` is 16u, which holds three such divisions and a product. Rounding is monotonic, so a scale or
a code is possible if it lies between the roundings of the interval's two ends. A code is judged under
the scale that the kernel wrote. Where both scales are powers of two, nothing is inexact, so the
interval is a point and a tie must take the even code.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hwbed import emu
from hwbed.emu.arrays import FLOAT32_MAX
from hwbed.emu.formats.block_formats import TYPE_BIT, Candidate
from hwbed.emu.formats.minifloat import Bytes
from hwbed.emu.quantized import block_scales, elements, nibbles_of
from hwbed.emu.reference.quantize import scale_bytes

Mask = NDArray[np.bool]
Reals = NDArray[np.float64]

TOLERANCE = 2.0**-20
_OF_A_LOGARITHM = 2.0**-16
"""A float32 logarithm near 128 resolves its argument no better."""
LEAST_SAFE = 2.0**-121
"""A block whose peak is lower has a scale, or elements that matter, which flushing to zero may lose."""


def at_an_end(peaks: NDArray[Any], format: emu.Format) -> Mask:
    """Say for which blocks some order of operations leaves the normal range of float32."""
    growth = 2 if format.power_of_two_scales else format.tensor_target
    return np.asarray((peaks > 0) & (peaks < LEAST_SAFE) | (peaks > FLOAT32_MAX / growth))


def is_valid(scales: Bytes, format: emu.Format) -> Mask:
    has_stray_bit = (scales >= TYPE_BIT) & (not format.has_integers and not format.power_of_two_scales)
    return np.asarray(~np.isnan(block_scales(scales, format)) & ~has_stray_bit)


def _is_power_of_two(x: Any) -> Mask:
    return np.asarray(np.frexp(x)[0] == 0.5)


class _Blocks:
    """Arrays are [blocks, block_size], or [blocks, 1]."""

    def __init__(self, x: NDArray[Any], made: emu.Quantized, element_rounding: str) -> None:
        self._format, self._element_rounding = made.format, element_rounding
        self._tensor = made.format.scale_from(made.tensor_scale)
        self._x = x.astype(np.float32).reshape(-1, made.format.block_size)
        self._normalised = np.abs(self._x).astype(float) / self._tensor.multiplier
        self._bytes = made.scales.reshape(-1, 1)
        self._scales = block_scales(self._bytes, made.format)
        self._elements = elements(nibbles_of(made.payload).reshape(self._x.shape), self._bytes, made.format)

    def possible(self) -> Mask:
        candidates = self._format.candidates
        ends = [self._scale_ends(candidate) for candidate in candidates]
        is_empty = (self._elements * self._scales == 0).all(axis=1, keepdims=True)
        found = np.zeros(self._bytes.shape, np.bool)
        for index, (candidate, (low, high)) in enumerate(zip(candidates, ends, strict=True)):
            fits = ((self._bytes == low) | (self._bytes == high)) & self._codes_fit(candidate)
            if len(candidates) > 1:
                fits &= self._may_win(candidate, candidates[1 - index], ends[1 - index])
            # Libraries fill a block that decodes to zeros in many ways.
            found |= fits | is_empty & ~self._nearest(candidate, low).any(axis=1, keepdims=True)
        return found & is_valid(self._bytes, self._format)

    def _scale_ends(self, candidate: Candidate) -> tuple[Bytes, Bytes]:
        peak, tolerance = np.abs(self._x).max(axis=1, keepdims=True), np.array(TOLERANCE)
        if self._format.power_of_two_scales:  # On a rule's threshold, which has three bits, it must hold.
            tolerance = np.where(peak.view(np.uint32) & 0x1FFFFF, _OF_A_LOGARITHM, 0)
        unit = self._tensor.multiplier if self._format.order.divides_first else 1
        pushed = (np.minimum(peak * (1 + way * tolerance) / unit, FLOAT32_MAX) for way in (-1, 1))
        low, high = (
            scale_bytes(each.astype(np.float32), candidate, self._format, self._tensor) for each in pushed
        )
        return low | np.uint8(candidate.type_bit), high | np.uint8(candidate.type_bit)

    def _unrounded(self, candidate: Candidate, scales: NDArray[Any]) -> Reals:
        gain = 7 / 6 if candidate.in_sevenths else 1
        return np.asarray(self._normalised * gain / np.where(scales > 0, scales, np.inf))

    def _nearest(self, candidate: Candidate, scale_byte: Bytes) -> Reals:
        scales = block_scales(scale_byte, self._format)
        codes = candidate.grid.encode(self._unrounded(candidate, scales))
        return np.asarray(_grid(candidate)[codes] * scales.astype(float))

    def _codes_fit(self, candidate: Candidate) -> Mask:
        is_exact = _is_power_of_two(self._scales) & _is_power_of_two(self._tensor.multiplier)
        is_exact &= self._element_rounding != "nearest" and not candidate.in_sevenths
        unrounded, tolerance = self._unrounded(candidate, self._scales), np.where(is_exact, 0, TOLERANCE)
        least, most = unrounded * (1 - tolerance), unrounded * (1 + tolerance)
        if self._element_rounding == "stochastic":
            steps = candidate.grid.magnitudes()
            low = np.searchsorted(steps, least, "right") - 1
            high = np.minimum(np.searchsorted(steps, most), len(steps) - 1)
            ends = _grid(candidate)[low], _grid(candidate)[high]
        else:
            ends = (
                _grid(candidate)[candidate.grid.encode(least)],
                _grid(candidate)[candidate.grid.encode(most)],
            )
        size = np.abs(self._elements)
        is_signed = (size == 0) | (np.signbit(self._elements) == np.signbit(self._x))
        return np.asarray(((ends[0] <= size) & (size <= ends[1]) & is_signed).all(axis=1, keepdims=True))

    def _may_win(self, candidate: Candidate, rival: Candidate, rivals_scales: tuple[Bytes, Bytes]) -> Mask:
        """Each computed miss is off by a share of its value, which moves the misses' length by as much."""

        def length(vectors: Reals) -> Reals:
            return np.asarray(np.linalg.norm(vectors, axis=1, keepdims=True))

        own = length(self._normalised - self._nearest(candidate, self._bytes))
        low, high = (length(self._normalised - self._nearest(rival, each)) for each in rivals_scales)
        return np.asarray(own <= np.maximum(low, high) + 2 * TOLERANCE * length(self._normalised))


def _grid(candidate: Candidate) -> NDArray[np.float32]:
    return candidate.grid.magnitudes() * np.float32(6 / 7 if candidate.in_sevenths else 1)


@np.errstate(all="ignore")
def possible_blocks(x: NDArray[Any], made: emu.Quantized, element_rounding: str = "even") -> Mask:
    """Say for each block whether rounding can give these bytes for `x`."""
    return _Blocks(x, made, element_rounding).possible().reshape(made.scales.shape)
