"""Every code and every rounding boundary, against ml_dtypes."""

import ml_dtypes
import numpy as np
import pytest
from fp4 import BF16, E2M1, E4M3, assert_same_bits, each_backend, neighbours, nibbles

from hwbed import emu
from hwbed.emu.formats import minifloat

INTEGERS = np.concatenate([np.arange(8), -np.arange(8.0)]).astype(np.float32)
EVERY_NIBBLE = np.array([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], np.uint8)
TYPES = [(minifloat.E2M1, ml_dtypes.float4_e2m1fn), (minifloat.E4M3, ml_dtypes.float8_e4m3fn)]


def midpoints(values):
    return (values[1:] + values[:-1]) / 2


def their_nibbles(ratio, format):
    if format == "nvint4":
        codes = np.rint(np.minimum(np.abs(ratio), 7)).astype(ml_dtypes.int4).view(np.uint8)
        return codes | np.signbit(ratio) * np.uint8(8)
    return ratio.astype(ml_dtypes.float4_e2m1fn).view(np.uint8)


@pytest.mark.parametrize(("ours", "theirs"), TYPES)
def test_a_type_has_their_values_and_rounds_as_they_do(ours, theirs):
    values = ours.magnitudes()
    assert_same_bits(values, np.arange(len(values), dtype=np.uint8).view(theirs).astype(np.float32))
    assert values[-1] == ml_dtypes.finfo(theirs).max
    every_bf16 = np.arange(0x7F80, dtype=np.uint16).view(BF16).astype(np.float32)
    x = np.concatenate([neighbours(values), neighbours(midpoints(values)), every_bf16])
    assert_same_bits(ours.encode(x), np.minimum(x, values[-1]).astype(theirs).view(np.uint8))


def test_both_element_types_decode_through_e2m2():
    every = np.arange(16, dtype=np.uint8)
    floats, integers = (minifloat.to_e2m2(every, np.array(kind)) for kind in (False, True))
    assert floats[:8].tolist() == [0, 2, 4, 6, 8, 10, 12, 14]
    assert integers[:8].tolist() == [0, 4, 8, 10, 12, 13, 14, 15]
    assert_same_bits(minifloat.from_e2m2(floats), E2M1)
    assert_same_bits(minifloat.from_e2m2(integers), INTEGERS)


@each_backend
def test_every_nibble_under_every_scale_byte_decodes(backend):
    g, scales = np.float32(0.0137), np.r_[0:0x7F, 0x80:0xFF].astype(np.uint8)[:, None]
    payload = np.tile(EVERY_NIBBLE, (254, 1))
    mixed = emu.dequantize(emu.Quantized(payload, scales, g, "mixfp4"), backend=backend)
    assert_same_bits(mixed, np.vstack([E2M1 * E4M3[:, None] * g, INTEGERS * E4M3[:, None] * g]))

    twos = np.arange(16, dtype=np.uint8).view(ml_dtypes.int4).astype(np.float32) * np.float32(0.8571428571)
    if4 = emu.dequantize(emu.Quantized(payload, scales, g, "if4"), backend=backend)
    assert_same_bits(if4, np.vstack([mixed[:127], twos * E4M3[:, None] * g]))

    powers = np.arange(255, dtype=np.uint8)[:, None]
    mx = emu.dequantize(emu.Quantized(np.tile(EVERY_NIBBLE, (255, 2)), powers, 1, "mxfp4"), backend=backend)
    exact = np.tile(E2M1, 2) * powers.view(ml_dtypes.float8_e8m0fnu).astype(float)
    assert_same_bits(mx, exact.clip(*np.finfo(np.float32).max * np.array([-1, 1])).astype(np.float32))


@each_backend
@pytest.mark.parametrize(("format", "grid"), [("nvfp4", E2M1[:8]), ("nvint4", INTEGERS[:8])])
def test_every_element_boundary_under_every_scale(format, grid, backend):
    scales = E4M3[1:, None]
    probes = neighbours(np.concatenate([grid, midpoints(grid)]) * scales)
    x = np.zeros((len(scales), probes.shape[1], 16), np.float32)
    x[..., 0], x[..., 5], x[..., 10] = grid[-1] * scales, probes, -probes
    q = emu.quantize(x, format, backend=backend, tensor_scale=1)
    assert (q.scales & 0x7F == np.arange(1, 127)[:, None, None]).all()
    assert_same_bits(nibbles(q), their_nibbles(x / scales[..., None], format))


@each_backend
@pytest.mark.parametrize(("format", "target"), [("nvfp4", 6), ("nvint4", 7)])
def test_every_scale_boundary(format, target, backend):
    edges = np.concatenate([E4M3, midpoints(E4M3), [464, 480, 1e30]]) * target
    x = np.outer(neighbours(neighbours(edges)), np.linspace(-1, 1, 16)).astype(np.float32)
    q = emu.quantize(x, format, backend=backend, tensor_scale=1)
    scales = np.minimum(x[:, -1:] / np.float32(target), 448).astype(ml_dtypes.float8_e4m3fn)
    assert_same_bits(q.scales & 0x7F, scales.view(np.uint8))
    live = scales.view(np.uint8).ravel() > 0
    assert_same_bits(nibbles(q)[live], their_nibbles(x[live] / scales[live].astype(np.float32), format))
    assert not q.payload[~live].any() and not q.scales[~live].any()


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_16_bit_input_is_read_as_its_float32(dtype):
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    finite = every[np.isfinite(every.astype(np.float32))]
    x = np.zeros((len(finite), 32), dtype)
    x[np.arange(len(x)), np.arange(len(x)) % 32] = finite
    # MXFP4 has a scale for every binade, so no value is lost beside a larger one.
    assert emu.quantize(x, "mxfp4") == emu.quantize(x.astype(np.float32), "mxfp4", backend="numpy")
