"""Faults that have shipped in public NVFP4 and MXFP4 code, each tried as a whole kind.

The checkpoint's own, a divisor taken for a multiplier and fused projections, are in test_checkpoints.py.
"""

import ml_dtypes
import numpy as np
import pytest
import torch
from fp4 import E2M1, E4M3, assert_same_bits, each_backend, hexes, nibbles, padded, round_trip, spread

from hwbed import InputError, emu

each_format = pytest.mark.parametrize("format", emu.FORMATS)
E2M1_FORMATS = [name for name in emu.FORMATS if name.startswith("nvfp4")] + ["mxfp4"]


def scale_values(q):
    if q.format.power_of_two_scales:
        return q.scales.view(ml_dtypes.float8_e8m0fnu)
    return (q.scales & 0x7F).view(ml_dtypes.float8_e4m3fn)


@each_backend
@each_format
def test_an_empty_block_never_gets_a_nan_scale(format, backend):
    for power in range(-149, 128, 4):
        x = padded(2.0**power, size=64)
        q = emu.quantize(x, format, backend=backend)
        assert np.isfinite(scale_values(q).astype(float)).all()
        assert not emu.dequantize(q, backend=backend)[1:].any()
    assert hexes(emu.quantize(padded(1, size=32), "nvfp4", backend=backend).scales) == "7E 00"


@each_backend
@pytest.mark.parametrize("format", [name for name in emu.FORMATS if not name.startswith("mxfp4")])
def test_a_scale_past_448_saturates(format, backend):
    q = emu.quantize(
        np.outer(2.0 ** np.arange(12, 128), np.ones(16)), format, backend=backend, tensor_scale=1
    )
    assert (q.scales & 0x7F == 0x7E).all()


@each_backend
@pytest.mark.parametrize("format", E2M1_FORMATS)
def test_midpoints_go_to_the_even_code(format, backend):
    x = padded(6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, size=32) * 2.0 ** np.arange(-6, 9)[:, None]
    for sign in (0, 8):
        q = emu.quantize(-x if sign else x, format, backend=backend, tensor_scale=1)
        assert (nibbles(q)[:, :8] == np.array([7, 0, 2, 2, 4, 4, 6, 6]) + sign).all()


@each_backend
def test_every_code_survives_decoding_and_encoding(backend):
    codes = np.tile(np.array([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], np.uint8), (126, 1))
    scales = np.arange(1, 127, dtype=np.uint8)[:, None]
    for format, type_bit in (("nvfp4", 0), ("mixfp4", 0), ("mixfp4", 0x80), ("nvint4", 0x80)):
        q = emu.Quantized(codes, scales | type_bit, 1, format)
        assert emu.quantize(emu.dequantize(q, backend=backend), format, backend=backend, tensor_scale=1) == q
    just_above = emu.quantize(padded(6, 0.25000006), "nvfp4", backend=backend, tensor_scale=1)
    assert nibbles(just_above)[:2].tolist() == [7, 1]


@each_backend
def test_the_mxfp4_exponent_comes_from_the_maximum_itself(backend):
    peaks = np.outer(2.0 ** np.arange(-125, 128), [1, 1.25, 1.375, 1.5, 1.75, 2 - 2.0**-23]).astype(
        np.float32
    )
    q = emu.quantize(peaks[..., None] * padded(1, size=32), "mxfp4", backend=backend)
    assert (q.scales[..., 0] == np.arange(253)[:, None]).all()
    assert (emu.dequantize(q, backend=backend)[..., 0] > 0.75 * peaks).all()
    assert round_trip(padded(5.5, size=32), "mxfp4", backend)[0] == 6


@pytest.mark.parametrize("rows", [1, 31, 127, 128, 129])
@pytest.mark.parametrize("columns", [1, 3, 4, 5])
def test_swizzle_padding_is_zero_and_is_never_read(rows, columns):
    scales = np.full((rows, columns), 0x38, np.uint8)
    np.full(emu.swizzle_scales(scales).shape, 0x7F, np.uint8)  # numpy hands this memory out again.
    buffer = emu.swizzle_scales(scales)
    assert np.count_nonzero(buffer) == scales.size
    buffer[buffer == 0] = 0x7F
    assert_same_bits(emu.unswizzle_scales(buffer, scales.shape), scales)


@each_backend
@pytest.mark.parametrize("poison", [np.nan, 1e30])
def test_rows_outside_a_view_or_under_a_mask_reach_no_real_row(poison, backend):
    for rows in range(1, 19):
        real, buffer = spread(rows, (rows, 16), 4), np.full((40, 16), poison, np.float32)
        buffer[3 : 3 + rows] = real
        alone = emu.quantize(real, backend=backend)
        assert emu.quantize(buffer[3 : 3 + rows], backend=backend) == alone
        masked = emu.quantize(np.ma.masked_where(~(buffer < 1e29), buffer), backend=backend)
        assert masked == emu.quantize(np.pad(real, ((3, 37 - rows), (0, 0))), backend=backend)
        assert_same_bits(masked.payload[3 : 3 + rows], alone.payload)
        assert_same_bits(masked.scales[3 : 3 + rows], alone.scales)


@each_backend
@pytest.mark.parametrize("contract", ["ordered", "exact"])
def test_no_scale_is_too_small_to_decode_or_multiply(contract, backend):
    q = emu.Quantized(
        np.full((126, 8), 0x77, np.uint8), np.arange(1, 127, dtype=np.uint8)[:, None], 1, "nvfp4"
    )
    values = E2M1[7] * E4M3[1:]
    assert values[0] == 0.01171875
    assert_same_bits(emu.dequantize(q, backend=backend)[:, 0].copy(), values)
    assert_same_bits(emu.matmul(q, q, accumulate=contract, backend=backend), 16 * np.outer(values, values))


@each_backend
@each_format
@pytest.mark.parametrize("contract", ["ordered", "exact"])
def test_sums_are_not_narrowed_before_the_tensor_scale(format, contract, backend):
    for length in (32, 4096):
        ones = emu.quantize(np.ones((1, length), np.float16), format, backend=backend)
        assert emu.matmul(ones, ones, accumulate=contract, backend=backend) == pytest.approx(length, rel=1e-5)


@each_backend
def test_a_divisor_is_not_taken_for_a_multiplier(backend):
    for power in range(-100, 100, 7):
        x = padded(2.0**power)
        q = emu.quantize(x, "nvfp4-compressed-tensors", backend=backend)
        assert q.tensor_scale == 2688 / x[0]
        assert emu.dequantize(q, backend=backend)[0] == pytest.approx(x[0], rel=1e-6, abs=0)
        assert emu.matmul(q, emu.quantize([padded(1)]), backend=backend) == pytest.approx(
            x[0], rel=1e-6, abs=0
        )


def test_the_type_bit_never_becomes_a_minus_sign():
    scales, payload = np.arange(0x81, 0xFF, dtype=np.uint8)[:, None], np.full((126, 8), 0x55, np.uint8)
    as_torch = torch.from_numpy(scales).view(torch.float8_e4m3fn)
    for form in (scales, scales.view(np.int8), scales.view(ml_dtypes.float8_e4m3fn), as_torch):
        assert (emu.dequantize(emu.Quantized(payload, form, 1, "mixfp4")) == 5 * E4M3[1:, None]).all()
    with pytest.raises(InputError, match="expected bytes"):
        emu.Quantized(payload, as_torch.float(), 1, "mixfp4")
    with pytest.raises(InputError, match="0x81 has bit 7 set, which nvfp4 never does"):
        emu.dequantize(emu.Quantized(payload, scales, 1, "nvfp4"))
