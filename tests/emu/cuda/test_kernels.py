"""The shipped kernels through `hwbed.emu`, on the interpreter, and what the assembler makes of them."""

import re

import numpy as np
import pytest
import torch
from cuda_runs import FILES, compiled
from fp4 import BF16, E2M1, E4M3, assert_same_bits, each_backend, neighbours, spread

from hwbed import InputError, emu
from hwbed.emu.cuda.backend import packed
from hwbed.emu.cuda.kernels import Kernels, program
from hwbed.emu.ptx.interpreter import Interpreter

KERNEL_FORMATS = pytest.mark.parametrize("format", ["mixfp4", "nvfp4"])


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize("file", FILES)
def test_kernels_compile_with_no_spills_and_no_shortcuts(file, architecture):
    made = program(file, architecture)
    assert made.cubin.startswith(b"\x7fELF")
    assert set(made.resources) == set(made.module.entries) != set()
    for used in made.resources.values():
        assert used.registers > 0 and used.spilled_bytes == used.stack_bytes == 0
    assert not re.search(r"\.ftz|\.approx|\.full", made.ptx)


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
    Kernels(device).gemm_w4a16(device.hold(x, "x"), x.shape, "bfloat16", packed(w, device), w.tensor_scale)
    counts, least = device.traffic, w.payload.nbytes + w.scales.nbytes
    assert least <= counts.bytes["payload"] + counts.bytes["scales"] <= 1.1 * least
    if length % 512 == 0:
        assert 32 * (counts.sectors["payload"] + counts.sectors["scales"]) == least
    assert set(counts.bytes) == {"x", "payload", "scales", "out"} and counts.bytes["out"] == 4 * rows * 64
    assert counts.bank_conflicts <= counts.shared_passes / 10


@KERNEL_FORMATS
def test_every_midpoint_of_every_scale(format):
    """The fast path has no division, so each of its decisions is tried from both sides."""
    blocks = []
    for grid in (E2M1[:8], np.arange(8, dtype=np.float32)):
        midpoints = neighbours((grid[1:] + grid[:-1]) / 2 * E4M3[1:, None]).reshape(-1, 3, 7)
        exact = np.broadcast_to(np.append(grid, grid[-1]) * E4M3[1:, None, None], (126, 3, 9))
        blocks.append(np.concatenate([midpoints, exact], axis=-1).reshape(-1, 16))
        peaks = neighbours((E4M3[1:] + E4M3[:-1]) / 2 * grid[-1])
        blocks.append(peaks[:, None] * np.append(np.resize(grid, 15), grid[-1]) / grid[-1])
    x = np.concatenate(blocks).astype(np.float32)
    for scale in np.array([1, 1.9999999, 0.0123, 2**-24, 2**-25, 1.3 * 2**110], np.float32):
        ours, right = (
            emu.quantize(x * scale, format, backend=b, tensor_scale=scale) for b in ("ptx", "numpy")
        )
        assert ours == right


@KERNEL_FORMATS
@pytest.mark.parametrize("shape", [(48,), (2, 3, 32), (0, 16), (3, 0)])
def test_any_leading_axes_and_empty_tensors(format, shape):
    x, w = spread(0, shape), emu.quantize(spread(1, (5, shape[-1])), format)
    q = emu.quantize(x, format, backend="ptx")
    assert q == emu.quantize(x, format)
    assert_same_bits(emu.dequantize(q, backend="ptx"), emu.dequantize(q))
    for a in (q, x.astype(BF16)):
        assert_same_bits(emu.matmul(a, w, backend="ptx"), emu.matmul(a, w))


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
        (lambda b: emu.matmul(ONES, emu.quantize(ONES), backend=b + "x"), "Did you mean 'ptx'?"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call("ptx")
