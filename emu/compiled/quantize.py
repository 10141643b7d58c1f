"""The quantizer in SIMD lanes, compiled for each format and block size.

Lanes run across sixteen blocks, so maxima and error sums need no work between lanes, and each lane
does the reference's operations in the reference's order. The stages are separate short loops,
because a CPU overlaps those better than one long chain.

To round to a grid, we add a power of two so large that its last bit is the grid's step. The CPU
rounds that sum to nearest even. We call the sum *lifted*: its low bits count the steps, and its
exponent tells the binade, so both the value and the code can be read from it.
"""

import functools
from dataclasses import replace
from typing import Any

import numpy as np
from numba import types

from hwbed.core.jit import compiled
from hwbed.emu.compiled import simd
from hwbed.emu.compiled.simd import WIDTH, full, load, load_columns, prefetch, store, store_transposed, where
from hwbed.emu.formats.block_formats import Candidate, Format
from hwbed.emu.formats.minifloat import E4M3, Minifloat
from hwbed.emu.formats.scale_recipes import Real

_SIGN, _EXPONENT = 0x80000000, 0x7F800000
_VALUES_IN_A_TILE = 1024


def _bits(x: Real) -> Real:
    return x.getfield(np.uint32)


def _floats(bits: Real) -> Real:
    return bits.getfield(np.float32)


def _magnitude(x: Real) -> Real:
    return _floats(_bits(x) & ~_SIGN)


def _at_least(x: Real, bound: Real) -> Real:
    return where(x > bound, x, bound)


def _lifted(magnitude: Real, grid: Minifloat) -> Real:
    clamped = where(magnitude < grid.largest, magnitude, grid.largest)
    if grid.largest < 2 * grid.smallest_normal:  # The steps are all equal.
        return clamped + grid.smallest_normal * (1 << 23 - grid.mantissa_bits)
    binade = _bits(_at_least(clamped, grid.smallest_normal)) & _EXPONENT
    return clamped + _floats(binade + (23 - grid.mantissa_bits << 23))


def _value(lifted: Real) -> Real:
    return lifted - _floats(_bits(lifted) & (_SIGN | _EXPONENT))


def _code(lifted: Real, lifted_zero: Real, mantissa_bits: int) -> Real:
    """Return the code in the low byte. The higher bits mean nothing."""
    shift = 23 - mantissa_bits
    return _bits(lifted) + (_bits(lifted) >> shift) - (_bits(lifted_zero) >> shift)


def _from_bfloat16(bits: Real) -> Real:
    return _floats(bits.astype(np.uint32) << 16)


def _from_float16(bits: Real) -> Real:
    wide = bits.astype(np.uint32)
    return _floats(_bits(_floats((wide & 0x7FFF) << 13) * 2.0**112) | wide << 16 & _SIGN)


@functools.cache
def kernel(format: Format, dtype: np.dtype[Any]) -> Any:
    """Return a function that quantizes a multiple of `WIDTH` blocks, from and into flat arrays.

    It takes the values as unsigned bits, since numba has no 16-bit floats.
    """
    # The values are rotated by now, and the carry is an argument, so that MXFP4's rules share one kernel.
    if format.hadamard_seed is not None or format.exponent_carry:
        return kernel(replace(format, hadamard_seed=None, exponent_carry=0), dtype)
    widened = {"float32": _floats, "bfloat16": _from_bfloat16, "float16": _from_float16}[dtype.name]
    # numba takes each of these as a constant, so a format pays only for its own branches.
    size, first, last = format.block_size, format.candidates[0], format.candidates[-1]
    chooses, last_wins_ties = len(format.candidates) > 1, format.last_wins_ties
    power_of_two, order = format.power_of_two_scales, format.order
    block_scale, element, smallest_scale = order.block_scale, order.element, order.smallest_scale
    divides_first, keeps_negative_zero = order.divides_first, order.keeps_negative_zero
    unrounded_zero, rounded_zero = order.unrounded_zero_becomes, order.rounded_zero_becomes
    clears_unscaled = order.clears_unscaled_blocks
    group, span = size * WIDTH, max(_VALUES_IN_A_TILE // size, WIDTH)  # values of 16 blocks; blocks of a tile
    words = size // 8

    def transpose(x: Any, start: int, g: Real, tile: Any, at: int) -> Real:
        """Copy sixteen blocks to the tile, and return their largest magnitudes."""
        peak = full(0, np.float32)
        for i in range(0, size, 4):
            columns = load_columns(x, start + i, size)
            for j in range(4):
                column = widened(columns[j]) / g if divides_first else widened(columns[j])
                store(tile, at + (i + j) * WIDTH, column)
                peak = _at_least(peak, _magnitude(column))
        return peak

    def scale_of(peak: Real, candidate: Candidate, g: Real, inverse: Real, carry: int) -> tuple[Real, Real]:
        """Return the blocks' scales, and their bytes."""
        if power_of_two:
            binade = (_bits(_at_least(peak, 2.0**-125)) + carry) & _EXPONENT  # This may be Inf's.
            return _floats(binade - (1 << 23)) * 0.5, (binade >> 23) - 2
        scale = block_scale(peak, np.float32(candidate.target), g, inverse) * candidate.stretch
        scale = _at_least(where(scale > 0, scale, unrounded_zero), smallest_scale)
        lifted = _lifted(where(scale > 2.0**-10, scale, rounded_zero), E4M3)  # The rest round to zero.
        code = _code(lifted, _lifted(full(0, np.float32), E4M3), E4M3.mantissa_bits)
        return _value(lifted), code | candidate.type_bit

    def rounded(x: Real, scale: Real, candidate: Candidate, g: Real, inverse: Real) -> Real:
        """Return the elements, lifted and signed."""
        divisor = where(scale > 0, scale, 1) if clears_unscaled else scale
        unrounded = element(_magnitude(x), divisor, g, inverse)
        sign = _bits(x) & _SIGN if keeps_negative_zero else where(unrounded > 0, _bits(x) & _SIGN, 0)
        gain = 7 / 6 if candidate.in_sevenths else 1
        return _floats(_bits(_lifted(unrounded * gain, candidate.grid)) | sign)

    def error(x: Real, lifted: Real, scale: Real, candidate: Candidate, g: Real) -> Real:
        step = 6 / 7 if candidate.in_sevenths else 1
        miss = (x if divides_first else x / g) - _value(lifted) * step * scale
        return miss * miss

    def block_error(x: Any, lifted: Any, scale: Real, candidate: Candidate, g: Real, sums: Any) -> Real:
        for i in range(0, group, 2 * WIDTH):
            left = error(load(x, i), load(lifted, i), scale, candidate, g)
            store(
                sums, i // 2, left + error(load(x, i + WIDTH), load(lifted, i + WIDTH), scale, candidate, g)
            )
        for i in range(0, group - 2 * WIDTH, 2 * WIDTH):  # Appending each pair's sum builds the tree.
            total = load(sums, i) + load(sums, i + WIDTH)
            store(sums, (group + i) // 2, total)
        return total

    def eight_nibbles(lifted: Any, other_lifted: Any, start: int, switch: Real) -> Real:
        word = full(0, np.uint32)
        zero = where(switch, _lifted(_floats(word), last.grid), _lifted(_floats(word), first.grid))
        for i in range(start, start + 8 * WIDTH, WIDTH):
            chosen = where(switch, load(other_lifted, i), load(lifted, i))
            code, sign = _code(chosen, zero, 1) << 28, _bits(chosen) & _SIGN  # E1M2 has but one binade.
            nibble = where(switch & (sign > 0), 0 - code, code | sign) if last.in_sevenths else code | sign
            word = word >> 4 | nibble
        return word

    def quantize(x: Any, g: Real, inverse: Real, carry: int, payload: Any, scale_bytes: Any) -> None:
        tile, peaks = np.empty(span * size, np.float32), np.empty(span, np.float32)  # [group, element, block]
        scales, codes = np.empty(2 * span, np.float32), np.empty(2 * span, np.uint32)  # [candidate, block]
        lifted, other_lifted, sums = np.empty((3, group), np.float32)
        packed = np.empty(words * WIDTH, np.uint32)
        for start in range(0, len(scale_bytes), span):
            groups = range(0, min(span, len(scale_bytes) - start), WIDTH)
            for at in groups:
                store(peaks, at, transpose(x, (start + at) * size, g, tile, at * size))
            for at in groups:
                scale, code = scale_of(load(peaks, at), first, g, inverse, carry)
                store(scales, at, scale)
                store(codes, at, code)
                scale, code = scale_of(load(peaks, at), last, g, inverse, carry)
                store(scales, span + at, scale)
                store(codes, span + at, code)
            for at in groups:
                values, scale, other_scale = tile[at * size :], load(scales, at), load(scales, span + at)
                for i in range(0, group, WIDTH):
                    prefetch(x, (start + span + at) * size + i)
                    value = load(values, i)
                    store(lifted, i, rounded(value, scale, first, g, inverse))
                    if chooses:
                        store(other_lifted, i, rounded(value, other_scale, last, g, inverse))
                switch = full(False, np.bool)
                if chooses:
                    ours = block_error(values, lifted, scale, first, g, sums)
                    other = block_error(values, other_lifted, other_scale, last, g, sums)
                    switch = other <= ours if last_wins_ties else other < ours
                kept = where(switch, other_scale, scale) > 0 if clears_unscaled else full(True, np.bool)
                code = where(switch, load(codes, span + at), load(codes, at))
                store(scale_bytes, start + at, where(kept, code, 0).astype(np.uint8))
                for word in range(words):
                    nibbles = eight_nibbles(lifted, other_lifted, 8 * word * WIDTH, switch)
                    store(packed, word * WIDTH, where(kept, nibbles, 0))
                store_transposed(payload, (start + at) * words, packed, words)

    given = types.Array(types.uint32 if dtype.itemsize == 4 else types.uint16, 1, "C", readonly=True)
    signature = types.none(
        given, types.float32, types.float32, types.uint32, types.uint32[::1], types.uint8[::1]
    )
    return compiled(quantize, signature, allocates=True, extension=simd)
