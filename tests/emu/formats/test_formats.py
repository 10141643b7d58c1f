"""The formats against worked blocks and published figures, and the two back ends against each other."""

import multiprocessing
import pickle
import re
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.linalg
import torch
from fp4 import BF16, MAIN_FORMATS, assert_same_bits, each_backend, hexes, padded, round_trip, spread
from hypothesis import given, settings, strategies as st
from hypothesis.extra.numpy import arrays
from safetensors.torch import load_file

from hwbed import InputError, emu
from hwbed.core.models.hub import fetch_file
from hwbed.emu.formats import hadamard
from hwbed.emu.formats.block_formats import BLOCK_SIZES
from hwbed.emu.formats.qsnr import energy, pooled
from hwbed.emu.reference import quantize
from hwbed.methods.mixfp4.study.distributions import DISTRIBUTIONS

# fmt: off
WORKED = [
    ((np.arange(16) - 5) / 10, None, "BC 9A 09 11 32 44 65 76 FC", "CD AC 09 21 44 65 66 77 7E"),
    ([6, .25, .75, 1.25, 1.75, 2.5, -4, -3, -.5, -0., -.1, .5, 1.5, 4, 3, 3], 1,
     "07 22 44 DE 89 18 63 55 38", "07 22 44 DE 89 18 63 55 38"),
    ([7, -6, 5, -4, 3, -2, 1, 0, .5, 1.5, 2.5, 3.5, -4.5, 5.5, 6.5, -.25], 1,
     "E7 C5 A3 01 20 42 6C 86 B8", "F7 E6 C5 02 31 54 6E 87 39"),
    ([4.2, 0, 2.6, 2.6], 1, "07 44 00 00 00 00 00 00 B2", "07 66 00 00 00 00 00 00 33"),
    ([13 * 2.0**-11, -2.0**-9], 1, "A5 00 00 00 00 00 00 00 01", "A5 00 00 00 00 00 00 00 01"),
    ([-2.0**-8, 2.0**-9], 1, "00 00 00 00 00 00 00 00 00", "00 00 00 00 00 00 00 00 00"),
]
QSNR_DB = {  # in the order of MAIN_FORMATS, then MixFP4's share of E1M2 blocks
    "gaussian": (22.09, 20.44, 21.27, 18.79, 21.21, 22.10, 0.633),
    "laplace": (21.54, 20.66, 19.78, 17.93, 21.20, 21.55, 0.422),
    "uniform": (23.62, 19.86, 23.54, 16.83, 21.18, 23.66, 0.932),
    "student-t3": (21.45, 20.89, 18.87, 16.98, 21.25, 21.45, 0.381),
}
# fmt: on
LARGEST = float(np.finfo(np.float32).max)


def assert_twins(x, format, **options):
    slow, fast = (emu.quantize(x, format, backend=backend, **options) for backend in ("numpy", "numba"))
    assert_same_bits(fast.scales, slow.scales)
    assert_same_bits(fast.payload, slow.payload)
    assert fast == slow
    values = emu.dequantize(fast)
    assert_same_bits(values, emu.dequantize(slow, backend="numpy"))
    assert np.isfinite(values).all()
    return values


@each_backend
@pytest.mark.parametrize(("values", "tensor_scale", "mixfp4", "nvfp4"), WORKED)
def test_worked_blocks(values, tensor_scale, mixfp4, nvfp4, backend):
    for format, expected in (("mixfp4", mixfp4), ("nvfp4", nvfp4)):
        q = emu.quantize(padded(*values), format, backend=backend, tensor_scale=tensor_scale)
        assert f"{hexes(q.payload)} {hexes(q.scales)}" == expected
        assert q.tensor_scale.view(np.uint32) == (0x3F800000 if tensor_scale else 0x39C30C31)


@pytest.mark.parametrize("distribution", QSNR_DB)
def test_qsnr_table(distribution):
    x = DISTRIBUTIONS[distribution](np.random.default_rng(0), 1 << 22).astype(np.float32)
    # The table is from other draws, and a few huge values move the heavy-tailed row.
    tolerance = 0.15 if distribution == "student-t3" else 0.025
    *decibels, share = QSNR_DB[distribution]
    assert [emu.qsnr(x, round_trip(x, name)) for name in MAIN_FORMATS] == pytest.approx(
        decibels, abs=tolerance
    )
    assert emu.quantize(x).e1m2_share == pytest.approx(share, abs=0.004)


def test_qsnr_table_on_real_weights():
    stored = load_file(fetch_file("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors"))
    weights = [tensor.float() for name, tensor in stored.items() if name.endswith("_proj.weight")]
    found = [pooled(energy(w, round_trip(w, name)) for w in weights).qsnr_db for name in MAIN_FORMATS]
    assert found == pytest.approx([22.01, 20.47, 21.05, 18.59, 21.22, 22.02], abs=0.005)


@pytest.mark.parametrize("format", emu.FORMATS)
@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**31),
    rows=st.integers(1, 150),
    octaves=st.sampled_from([0, 8, 20, 120]),
    power=st.sampled_from([0, 0, -20, 30, -120, -135, 125]),
    tensor_scale=st.sampled_from([None, None, 1, 2.0**-9, 3e-30, 1e30]),
)
def test_twins_on_ties_and_spread_scales(format, seed, rows, octaves, power, tensor_scale):
    x = np.ldexp(spread(seed, (rows, 96), octaves), power)
    assert_twins(x, format, tensor_scale=None if format.startswith("mxfp4") else tensor_scale)


@pytest.mark.parametrize("format", emu.FORMATS)
@settings(max_examples=25)
@given(arrays(np.float32, (2, 32), elements=st.floats(width=32, allow_nan=False, allow_infinity=False)))
def test_twins_on_any_finite_values(format, x):
    assert_twins(x, format)


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_twins_at_every_block_size_with_and_without_rotation(size):
    x = spread(size, (301, 512), block=size)
    for seed in (None, 3):
        assert_twins(x, emu.get_format("mixfp4", block_size=size, hadamard_seed=seed))


@pytest.mark.parametrize("size", [16, 64])
def test_twins_add_the_errors_in_one_order(size):
    """Both types miss by the same amounts in different places, so only the order of sums tells them apart."""
    rng = np.random.default_rng(0)
    offsets = rng.uniform(0.01, 0.2, (4000, size // 2 - 1)).astype(np.float32)
    offsets = (offsets + np.float32(4)) - np.float32(4)  # so that adding them below is exact
    rest = rng.permuted(np.hstack([6 + offsets, 7 - offsets, np.zeros((4000, 1))]), axis=1)
    x = np.hstack([np.full((4000, 1), 42), rest]).astype(np.float32)  # E2M1's scale is 7, and E1M2's 6.
    assert 0.5 < emu.quantize(x, emu.get_format("mixfp4", block_size=size), tensor_scale=1).e1m2_share < 0.95
    assert_twins(x, emu.get_format("mixfp4", block_size=size), tensor_scale=1)


def test_twins_on_a_tensor_that_threads_share():
    x = spread(0, (4099, 528))
    x[-1, -1] = 99
    assert_twins(x, "mixfp4")
    with ThreadPoolExecutor(3) as callers:
        assert all(q == emu.quantize(x) for q in callers.map(emu.quantize, [x] * 3))


def test_numbas_own_pool_is_not_started():
    """Starting it would undo `torch.set_num_threads`."""
    code = "from hwbed.emu.compiled.threads import *; in_parts(9, 1, str); numba.threading_layer()"
    assert b"not initialized" in subprocess.run([sys.executable, "-c", code], capture_output=True).stderr


def _scale_of_a_large_tensor():
    return emu.quantize(np.ones(1 << 22, np.float32)).tensor_scale


def test_a_forked_child_can_quantize():
    expected = _scale_of_a_large_tensor()
    with warnings.catch_warnings(action="ignore"), multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(_scale_of_a_large_tensor).get(60) == expected


@each_backend
def test_the_largest_magnitude_is_found_anywhere(backend):
    for position in range(176):
        x = np.ones(176, np.float32)
        x[position] = -2688
        assert emu.quantize(x, backend=backend).tensor_scale == 1


@pytest.mark.parametrize("format", emu.FORMATS)
@pytest.mark.parametrize("peak", [0, 1e-45, 1e-39, 2.0**-126, 1e-35, 1e-30, 1e38, LARGEST])
def test_zero_subnormal_and_huge_tensors_stay_finite(format, peak):
    x = (np.linspace(-1, 1, 64) * peak).astype(np.float32)
    values = assert_twins(x, format)
    assert peak < 1e-31 or emu.qsnr(x, values) > 12
    assert peak or not values.any()
    assert_twins(x, emu.get_format(format, hadamard_seed=0))


@each_backend
def test_any_layout_type_and_library_gives_the_same_bytes(backend):
    x = spread(1, (48, 64), octaves=4).astype(np.float16).astype(BF16).astype(np.float32)
    tensor, wide, frozen = torch.from_numpy(x), np.repeat(x, 2, axis=1), x.copy()
    frozen.flags.writeable = False
    unaligned = np.frombuffer(b"0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    forms = [x.astype(dtype) for dtype in (np.float16, BF16, np.float64, ">f4")]
    forms += [np.asfortranarray(x), wide[:, ::2], x[::-1].copy()[::-1], frozen, unaligned, x.tolist()]
    forms += [tensor, tensor.half(), tensor.bfloat16().T.contiguous().T, torch.nn.Parameter(tensor)]
    expected = emu.quantize(x, backend="numpy")
    for form in forms:
        assert emu.quantize(form, backend=backend) == expected
    assert pickle.loads(pickle.dumps(expected)) == expected != emu.quantize(-x)


@each_backend
@pytest.mark.parametrize("shape", [(32,), (2, 3, 32), (0, 32), (4, 0), (0,)])
def test_shapes(shape, backend):
    for format in ("mixfp4", emu.get_format("mixfp4", hadamard_seed=1)):
        q = emu.quantize(np.ones(shape, np.float32), format, backend=backend)
        assert q.payload.shape == (*shape[:-1], shape[-1] // 2)
        assert q.scales.shape == (*shape[:-1], shape[-1] // 16)
        assert (q.payload.dtype, q.scales.dtype, q.tensor_scale.dtype) == (np.uint8, np.uint8, np.float32)
        assert emu.dequantize(q, backend=backend).shape == shape


def test_nvfp4_nvint4_and_4over6_bytes_are_mixfp4_bytes():
    x = spread(2, (64, 64))
    for name in ("nvfp4", "nvint4", "4over6"):
        q = emu.quantize(x, name)
        as_mixed = emu.Quantized(q.payload, q.scales, q.tensor_scale, "mixfp4")
        assert_same_bits(emu.dequantize(as_mixed), emu.dequantize(q))


@pytest.mark.parametrize("size", BLOCK_SIZES)
def test_the_rotation_is_scipys_hadamard_matrix_with_signs(size):
    x = spread(0, (9, size), 0, size)
    matrix = hadamard.signs(5, size)[:, None] * scipy.linalg.hadamard(size) / np.sqrt(size)
    rotated = hadamard.rotate(x, 5, quantize)
    np.testing.assert_allclose(rotated, x @ matrix, rtol=1e-7, atol=1e-12)
    np.testing.assert_allclose(hadamard.rotate(rotated, 5, quantize, back=True), x, atol=1e-6)


def test_a_seeds_signs_never_change():
    assert "".join("+" if sign > 0 else "-" for sign in hadamard.signs(0, 16)) == "+-+--------+--++"  # 0x5FEC


def test_a_rotation_helps_integers_with_outliers():
    x = np.random.default_rng(0).standard_t(3, (256, 256))
    assert (
        emu.qsnr(x, round_trip(x, emu.get_format("nvint4", hadamard_seed=0)))
        > emu.qsnr(x, round_trip(x, "nvint4")) + 2
    )


@each_backend
@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (np.inf, "Inf"), (-np.inf, "-Inf")])
def test_a_value_that_is_not_finite_is_named(value, word, dtype, backend):
    x = np.ones((64, 5), dtype).T
    x[3, 17] = x[4, 2] = value
    with pytest.raises(ValueError, match=re.escape(f"up.weight[3, 17] (and 1 more): the value is {word} ")):
        emu.quantize(x, backend=backend, name="up.weight")


@each_backend
@pytest.mark.parametrize(
    ("format", "byte"), [("mixfp4", 0x7F), ("mixfp4", 0xFF), ("nvfp4", 0x7F), ("mxfp4", 0xFF)]
)
def test_a_nan_scale_is_named(format, byte, backend):
    q = emu.quantize(np.ones((4, 64)), format, name="w")
    q.scales[2, 1] = byte
    for use in (lambda: emu.dequantize(q, backend=backend), lambda: emu.matmul(q, q, backend=backend)):
        with pytest.raises(ValueError, match=re.escape(f"w.scales[2, 1]: the scale byte 0x{byte:X} is NaN")):
            use()


ONES, BYTES = np.ones((2, 32), np.float32), np.zeros((2, 16), np.uint8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: emu.quantize(np.ones((3, 20)), name="w"),
            "w: the last axis of [3, 20] is no multiple of the block size, 16",
        ),
        (lambda: emu.quantize(np.ones(48), "mxfp4"), "block size, 32"),
        (lambda: emu.quantize(1.0), "a single number"),
        (
            lambda: emu.quantize(ONES * 1e30 * np.float64(1e30)),
            "tensor[0, 0] (and 63 more): the value is Inf in float32",
        ),
        (lambda: emu.quantize(ONES * 1j), "got complex64"),
        (lambda: emu.quantize(torch.ones(16).to(torch.float8_e4m3fn)), "got torch.float8_e4m3fn"),
        (lambda: emu.quantize(torch.ones(16, device="meta")), "not a dense array"),
        (lambda: emu.quantize([[1], [1, 2]]), "not a dense array"),
        (lambda: emu.quantize(ONES, "mixfp8"), "Did you mean 'mixfp4'?"),
        (lambda: emu.quantize(ONES, backend="numbo"), "Did you mean 'numba'?"),
        (lambda: emu.quantize(ONES, tensor_scale=0), "positive, normal"),
        (lambda: emu.quantize(ONES, tensor_scale=1e-40), "positive, normal"),
        (lambda: emu.quantize(ONES, tensor_scale=np.nan), "positive, normal"),
        (lambda: emu.quantize(ONES, "mxfp4", tensor_scale=2), "has no tensor scale"),
        (lambda: emu.quantize(ONES, "if4", tensor_scale=2e-38), "overflows with a multiplier below"),
        (lambda: emu.get_format("nvfp4", block_size=24), "must be one of"),
        (lambda: emu.get_format("nvfp4", hadamard_seed=True), "whole number"),
        (lambda: emu.dequantize(ONES), "got ndarray"),
        (lambda: emu.Quantized(BYTES[:, :15], BYTES[:, :2], 1, "nvfp4"), "do not fit"),
        (lambda: emu.Quantized(BYTES, ONES[:, :2], 1, "nvfp4"), "tensor.scales: expected bytes"),
        (lambda: emu.qsnr(ONES, ONES[0]), "shapes differ"),
        (lambda: emu.qsnr(ONES, ONES * np.nan), "restored[0, 0]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call()


def test_names_forgive_case_and_hyphens():
    assert emu.get_format("4-over-6") is emu.FORMATS["4over6"]
    assert emu.get_format("NVFP4_torchao") is emu.FORMATS["nvfp4-torchao"]
