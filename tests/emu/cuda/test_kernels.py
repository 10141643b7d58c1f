"""The shipped kernels through `hwbed.emu`, on the interpreter, and what the assembler makes of them."""

import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from cuda_runs import FILES, compiled, run
from fp4 import BF16, E2M1, E4M3, assert_same_bits, each_backend, neighbours, spread

from hwbed import InputError, emu
from hwbed.emu.cuda import kernels
from hwbed.emu.cuda.backend import held, packed
from hwbed.emu.cuda.compiler import SOURCES
from hwbed.emu.cuda.kernels import Kernels, program
from hwbed.emu.ptx.interpreter import Interpreter
from hwbed.emu.reference import mma_forms

KERNEL_FORMATS = pytest.mark.parametrize("format", ["mixfp4", "nvfp4"])


@pytest.mark.parametrize(
    ("file", "architecture"),
    [(f, a) for f in FILES for a in ("sm_80", "sm_90", "sm_120") if f != "gemm_native" or a == "sm_120"],
)
def test_kernels_compile_with_no_spills_and_no_shortcuts(file, architecture):
    made = program(file, architecture)
    assert made.cubin.startswith(b"\x7fELF")
    assert set(made.resources) == set(made.module.entries) != set()
    for used in made.resources.values():
        assert used.registers > 0 and used.spilled_bytes == used.stack_bytes == 0
    assert not re.search(r"\.ftz|\.approx|\.full", made.ptx)


def test_two_blocks_of_the_decode_gemm_fit_an_sm_of_sm_120():
    """It has 100 KiB of shared memory, of which each block loses one. The launch asks for no more."""
    for used in program("gemm_w4a16", "sm_120").resources.values():
        assert 40_000 < used.shared_bytes <= 49 * 1024 and 2 * 256 * used.registers <= 65536


def test_blackwell_converts_to_e2m1_itself():
    assert [a for a in ("sm_90", "sm_120") if "e2m1x2" in program("quantize", a).ptx] == ["sm_120"]


def test_a_large_tensor_gives_each_warp_a_longer_share(monkeypatch):
    assert [kernels.blocks_per_warp(side**2 // 16) for side in (16, 4096, 6144, 8192)] == [128, 128, 288, 512]
    monkeypatch.setattr(kernels, "_ENOUGH_WARPS", 5)
    x = spread(0, (9, 4112)).astype(BF16)
    ours, right = (emu.quantize(x, backend=name, scale_layout="swizzled") for name in ("ptx", "numpy"))
    assert_same_bits(ours.payload, right.payload)
    assert_same_bits(ours.scales, right.scales)


def test_a_spill_would_be_reported():
    source = """__global__ void __launch_bounds__(1024, 2) k(volatile float* a) { float x[64];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) x[i] = a[i];
      _Pragma("unroll") for (int i = 0; i < 64; ++i) a[i] = x[63 - i]; }"""
    assert next(iter(compiled(source).resources.values())).spilled_bytes > 0


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("length", [2880, 8192])
def test_the_decode_gemm_reads_its_weights_once_and_writes_only_its_result(rows, length):
    device, x, w = (
        Interpreter(),
        spread(0, (rows, length)).astype(BF16),
        emu.quantize(spread(1, (64, length))),
    )
    Kernels(device).gemm_w4a16(held(x, device), packed(w, device))
    counts, least = device.traffic, w.payload.nbytes + w.scales.nbytes
    assert least <= counts.bytes["payload"] + counts.bytes["scales"] <= 1.1 * least
    if length % 512 == 0:
        assert 32 * (counts.sectors["payload"] + counts.sectors["scales"]) == least
    assert set(counts.bytes) == {"x", "payload", "scales", "out"} and counts.bytes["out"] == 4 * rows * 64
    assert counts.bank_conflicts <= counts.shared_passes / 10


@KERNEL_FORMATS
@pytest.mark.parametrize("architecture", ["sm_90", "sm_120"])
def test_every_midpoint_of_every_scale(format, architecture):
    """The fast path has no division, so each of its decisions is tried from both sides."""
    blocks = []
    for grid in (E2M1[:8], np.arange(8, dtype=np.float32)):
        midpoints = neighbours((grid[1:] + grid[:-1]) / 2 * E4M3[1:, None]).reshape(-1, 3, 7)
        exact = np.broadcast_to(np.append(grid, grid[-1]) * E4M3[1:, None, None], (126, 3, 9))
        blocks.append(np.concatenate([midpoints, exact], axis=-1).reshape(-1, 16))
        peaks = neighbours((E4M3[1:] + E4M3[:-1]) / 2 * grid[-1])
        blocks.append(peaks[:, None] * np.append(np.resize(grid, 15), grid[-1]) / grid[-1])
    x = np.concatenate(blocks).astype(np.float32)
    x[::2] *= -1
    kernels = Kernels(device := Interpreter(architecture))
    for scale in np.array([1, 1.9999999, 0.0123, 2**-60, 2**50, 1.3 * 2**110], np.float32):
        values, right = held(x * scale, device), emu.quantize(x * scale, format, tensor_scale=scale)
        made = kernels.quantize(values, format, device.hold(np.ones(1, np.float32), "peak"), scale)
        assert emu.Quantized(*map(device.to_host, made[:3]), format) == right


def test_two_part_quotients_of_16_bit_values_are_right_wherever_a_byte_could_change():
    """Only one divisor brings a value so near the rounding boundary beside a number of eight bits."""
    x, eight_bits = np.arange(1024, 2048, dtype=np.float32), np.arange(128, 256, dtype=np.float32)
    boundaries = [(np.nextafter(eight_bits, way) + eight_bits.astype(float)) / 2 for way in (0, 1e9)]
    g = (x[:, None] / np.ravel(boundaries)).astype(np.float32).ravel()
    quotients = x.repeat(256)
    right = quotients / g * np.float32(2**-33)
    source = f"""#include "{SOURCES / "encode.cuh"}"
      __global__ void k(float* x, const float* g) {{
        const int i = blockIdx.x * 256 + threadIdx.x; x[i] = TensorScale(g[i]).divide<Float16>(x[i]); }}"""
    run(source, quotients, g, grid=1024, block=256)
    assert_same_bits(quotients, right)


@KERNEL_FORMATS
@pytest.mark.parametrize("shape", [(48,), (2, 3, 32), (0, 16), (3, 0)])
def test_any_leading_axes_and_empty_tensors(format, shape):
    x, w = spread(0, shape), emu.quantize(spread(1, (5, shape[-1])), format)
    q = emu.quantize(x, format, backend="ptx")
    assert q == emu.quantize(x, format)
    assert_same_bits(emu.dequantize(q, backend="ptx"), emu.dequantize(q))
    for a in (q, x.astype(BF16)):
        assert_same_bits(emu.matmul(a, w, backend="ptx"), emu.matmul(a, w))
    tiled = emu.quantize(x, format, backend="ptx", scale_layout="swizzled")
    assert tiled == q and tiled.shape == shape and tiled.e1m2_share == q.e1m2_share
    assert tiled.scales.tobytes() == emu.quantize(x, format, scale_layout="swizzled").scales.tobytes()
    for contract in ("ordered", "native"):
        right = emu.matmul(q, w, accumulate=contract)
        for backend in ("ptx", "numba"):
            assert_same_bits(emu.matmul(tiled, w, accumulate=contract, backend=backend), right)


@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize("backend", ["ptx", "numba"])
def test_16_bit_results_are_the_float32_ones_rounded(dtype, backend):
    x, name = spread(0, (3, 48), 8), np.dtype(dtype).name
    q = emu.quantize(x)
    assert (
        emu.dequantize(q, backend=backend, dtype=name).tobytes() == emu.dequantize(q).astype(dtype).tobytes()
    )
    for a, columns in ((q, 5), (q, 6), (x.astype(BF16), 5)):
        w = emu.quantize(spread(1, (columns, 48), 8))
        product = emu.matmul(a, w, backend=backend, dtype=name)
        assert product.dtype == dtype and product.tobytes() == emu.matmul(a, w).astype(dtype).tobytes()


def any_bytes(seed, format, rows, length, scales):
    rng = np.random.default_rng(seed)
    codes = rng.choice(scales, (rows, length // 16)).astype(np.uint8)
    codes |= rng.choice(np.array([0, 0x80 if format == "mixfp4" else 0], np.uint8), codes.shape)
    return emu.Quantized(rng.integers(0, 256, (rows, length // 2), np.uint8), codes, 1, format)


@pytest.mark.parametrize(
    "formats", [("nvfp4", "nvfp4"), ("nvfp4", "mixfp4"), ("mixfp4", "nvfp4"), ("mixfp4",) * 2]
)
def test_native_products_are_exact_where_float32_holds_every_sum(formats):
    a, b = (any_bytes(seed, format, 9, 208, range(0x38, 0x48)) for seed, format in enumerate(formats))
    exact = emu.dequantize(a).astype(float) @ emu.dequantize(b).T
    for backend in ("ptx", "numpy"):
        assert np.array_equal(emu.matmul(a, b, accumulate="native", backend=backend), exact)


def test_the_twins_of_the_tensor_core_contracts_are_the_stated_chains():
    a, b = (any_bytes(seed, format, 7, 192, range(0x7F)) for seed, format in enumerate(("nvfp4", "mixfp4")))
    chained = emu.hopper_dot(emu.dequantize(a)[:, None], emu.dequantize(b), dtype="float16")
    assert_same_bits(emu.matmul(a, b, accumulate="chained"), chained)

    left, right = (np.stack([q.payload & 15, q.payload >> 4], -1).reshape(7, 3, 64) for q in (a, b))
    rests = np.array([0, 0.5, 1, 1.5, 2, 2, 2, 1]) * [[1], [-1]]
    a_scales, b_scales, total = a.scales.reshape(7, 3, 4), b.scales.reshape(7, 3, 4), 0
    for step in range(3):
        own = b_scales[:, step]
        for table, scales in ((E2M1, own & 0x7F), (rests.ravel(), np.where(own >= 0x80, own & 0x7F, 0))):
            operands = E2M1[left[:, step]], table[right[:, step]], E4M3[a_scales[:, step]], E4M3[scales]
            total = mma_forms.product(mma_forms.NVFP4, *operands, total)
    assert_same_bits(emu.matmul(a, b, accumulate="native"), total)
    assert (total != chained).any() and (chained != emu.matmul(a, b)).any()


def test_another_programs_padding_may_hold_anything():
    q = emu.quantize(spread(0, (5, 80)))
    padding = emu.swizzle_scales(np.ones_like(q.scales)) == 0
    scales = np.where(padding, 0xFF, emu.swizzle_scales(q.scales)).astype(np.uint8).reshape(128, 8)
    theirs = emu.Quantized(q.payload, scales, q.tensor_scale, "mixfp4", scale_layout="swizzled")
    assert theirs == q
    product = emu.matmul(theirs, theirs, accumulate="native", backend="ptx")
    assert_same_bits(product, emu.matmul(q, q, accumulate="native"))


def test_strided_torch_tensors_and_other_libraries_bytes():
    x = torch.from_numpy(spread(0, (32, 48))).bfloat16().T
    assert emu.quantize(x, backend="ptx") == emu.quantize(x)
    w = emu.quantize(x, "nvfp4-compressed-tensors")
    for a in (x[:3], emu.quantize(x, "4over6")):
        assert_same_bits(emu.matmul(a, w, backend="ptx"), emu.matmul(a, w))


def test_a_model_is_rounded_alike():
    layers = [torch.nn.Linear(32, 16) for _ in range(2)]
    layers[1].load_state_dict(layers[0].state_dict())
    for layer, backend in zip(layers, ("ptx", "numba"), strict=True):
        emu.quantize_model(torch.nn.Sequential(layer), backend=backend, activations=True)
    x = torch.from_numpy(spread(0, (2, 32)))
    assert torch.equal(layers[0](x), layers[1](x))


@each_backend
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_the_twin_is_the_stated_chain_of_hopper_instructions(backend, dtype):
    x, w = spread(0, (3, 1040), 8).astype(dtype), emu.quantize(spread(1, (5, 1040), 8))
    weights = emu.dequantize(emu.Quantized(w.payload, w.scales, 1, "mixfp4"))
    left, right = (np.pad(each.astype(np.float32), [(0, 0), (0, 496)]) for each in (x, weights))
    parts = []
    for part in range(4):
        starts = [s + 128 * part + 64 * g + 4 * j for s in (0, 512, 1024) for g in (0, 1) for j in range(4)]
        order = [start + 16 * block + i for start in starts for block in range(4) for i in range(4)]
        parts.append(emu.hopper_dot(left[:, None, order], right[:, order], dtype=np.dtype(dtype).name))
    product = emu.matmul(x, w, backend=backend)
    assert_same_bits(product, ((parts[0] + parts[1]) + (parts[2] + parts[3])) * w.tensor_scale)
    assert emu.qsnr(x.astype(float) @ emu.dequantize(w).T, product) > 110


@pytest.mark.parametrize("dtype", [np.float32, np.float16, BF16])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "-Inf")])
@pytest.mark.parametrize("column", [4, 5])
def test_the_max_kernel_finds_what_is_not_finite(dtype, value, word, column):
    x = np.ones((3, 32), dtype)
    x[2, column] = value
    with pytest.raises(InputError, match=rf"w\[2, {column}\]: the value is {word}"):
        emu.quantize(x, backend="ptx", name="w")


ONES = np.ones((2, 32), np.float16)
NAN_SCALE = emu.Quantized(np.zeros((1, 16), np.uint8), np.array([[0, 0x7F]], np.uint8), 1, "nvfp4")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b: emu.quantize(ONES, "mxfp4", backend=b), "the kernels take mixfp4 and nvfp4"),
        (lambda b: emu.quantize(ONES, emu.get_format("mixfp4", block_size=32), backend=b), "blocks of 16"),
        (lambda b: emu.quantize(ONES[:, :20], backend=b), "Pad it with zeros"),
        (lambda b: emu.dequantize(NAN_SCALE, backend=b), "0x7F is NaN"),
        (lambda b: emu.matmul(ONES, NAN_SCALE, backend=b), "0x7F is NaN"),
        (lambda b: emu.matmul(*[emu.quantize(ONES, "if4")] * 2, backend=b), "takes E2M1 or E1M2"),
        (
            lambda b: emu.matmul(ONES.astype(float), emu.quantize(ONES), backend=b),
            "bfloat16 values; got float64",
        ),
        (lambda b: emu.matmul(ONES[:, :16], emu.quantize(ONES), backend=b), "got [2, 16] and [2, 32]"),
        (lambda b: emu.matmul(ONES, emu.quantize(ONES), accumulate="exact", backend=b), "both operands"),
        (
            lambda b: emu.matmul(ONES * np.inf, emu.quantize(ONES), backend=b),
            "A[0, 0] (and 63 more): the value is Inf",
        ),
        (lambda b: emu.matmul(np.full(32, 3e38, BF16), emu.quantize(ONES), backend=b), "overflows float32"),
        (
            lambda b: emu.matmul(ONES, emu.quantize(ONES * 6e4), backend=b, dtype="float16"),
            "overflows float16",
        ),
        (lambda b: emu.dequantize(emu.quantize(np.full(16, 1e5)), backend=b, dtype="float16"), "tensor[0] ("),
        (lambda b: emu.dequantize(emu.quantize(ONES), backend=b, dtype="half"), "unknown dtype 'half'"),
        (lambda b: emu.quantize(ONES, backend=b, scale_layout="tiled"), "unknown scale layout 'tiled'"),
        (lambda _: replace(emu.quantize(ONES), scale_layout="swizzled"), "do not fit"),
        (lambda _: emu.matmul(NAN_SCALE, NAN_SCALE, accumulate="native"), "0x7F is NaN"),
        (
            lambda _: emu.matmul(*[emu.quantize(ONES, "mxfp4")] * 2, accumulate="native"),
            "the native contract takes E2M1 or E1M2",
        ),
        (lambda b: emu.matmul(ONES, emu.quantize(ONES), backend=b + "x"), "Did you mean 'ptx'?"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call("ptx")
