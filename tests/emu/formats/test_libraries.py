"""Our bytes against those of other libraries."""

import hashlib

import numpy as np
import pytest
import torch
from compressed_tensors.compressors import NVFP4PackedCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from compressed_tensors.quantization.utils.mxfp_utils import generate_mx_scales
from fp4 import assert_same_bits, each_backend, hexes, padded, spread
from torchao.prototype.mx_formats.mx_tensor import ScaleCalculationMode, to_dtype, to_mx
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
from torchao.prototype.mx_formats.utils import to_blocked

from hwbed import InputError, emu

# Ties between the orders need the tensor's largest value to be a simple number, so these have many.
SAMPLES = [spread(seed, (64, 256), (0, 6, 24)[seed % 3]) for seed in range(36)]
EVERY_PEAK = np.outer(np.ldexp(np.arange(128, 256), [[-90], [-7], [90]]), np.linspace(-1, 1, 32)).astype("f4")


@each_backend
def test_torchao_nvfp4(backend):
    for x in map(torch.from_numpy, SAMPLES):
        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=per_tensor_amax_to_scale(x.abs().max()))
        ours = emu.quantize(x, "nvfp4-torchao", backend=backend)
        assert ours == emu.Quantized(theirs.qdata, theirs.scale, theirs.per_tensor_scale, "nvfp4-torchao")
        assert_same_bits(emu.dequantize(ours, backend=backend), theirs.dequantize(torch.float32).numpy())


@each_backend
@pytest.mark.parametrize("rule", ["floor", "even", "rceil", "ceil"])
def test_torchao_mxfp4(rule, backend):
    for x in map(torch.from_numpy, [*SAMPLES[:6], EVERY_PEAK]):
        scales, payload = to_mx(x, torch.float4_e2m1fn_x2, 32, ScaleCalculationMode(rule))
        ours = emu.quantize(x, f"mxfp4-{rule}", backend=backend)
        assert ours == emu.Quantized(payload, scales, 1, f"mxfp4-{rule}")
        theirs = to_dtype(payload, scales, torch.float4_e2m1fn_x2, 32, torch.float32)
        assert_same_bits(emu.dequantize(ours, backend=backend), theirs.numpy())


def test_compressed_tensors_has_the_even_rule():
    theirs = generate_mx_scales(torch.from_numpy(EVERY_PEAK[:, -1].copy()))
    assert emu.quantize(EVERY_PEAK, "mxfp4-even").scales[:, 0].tolist() == theirs.tolist()


@pytest.mark.parametrize(
    ("format", "first_bytes"),
    [("nvfp4", "00 00"), ("nvfp4-vllm", "80 80"), ("nvfp4-transformer-engine", "F7 80")],
)
def test_what_each_order_leaves_in_a_block_with_no_scale(format, first_bytes):
    q = emu.quantize(padded(1e-6, -1e-6, 0, -0.0), format, tensor_scale=1)
    assert (hexes(q.payload[:2]), q.scales[0]) == (first_bytes, 0)


@each_backend
@pytest.mark.parametrize(
    ("dtype", "format"),
    [(torch.float32, "nvfp4-compressed-tensors"), (torch.bfloat16, "nvfp4-compressed-tensors-bf16")],
)
def test_compressed_tensors(dtype, format, backend):
    scheme = preset_name_to_scheme("NVFP4A16", ["Linear"])
    for x in (torch.from_numpy(sample).to(dtype) for sample in SAMPLES):
        divisor, blocks = generate_gparam(x.min(), x.max()), x.unflatten(1, (-1, 16))
        scales, zeros = calculate_qparams(blocks.amin(-1), blocks.amax(-1), scheme.weights, divisor)
        state = {
            "weight": x,
            "weight_scale": scales,
            "weight_global_scale": divisor,
            "weight_zero_point": zeros,
        }
        packed = NVFP4PackedCompressor.compress(state, scheme)
        ours = emu.quantize(x, format, backend=backend)
        theirs = emu.Quantized(packed["weight_packed"], packed["weight_scale"], divisor, format)
        assert ours.tensor_scale == theirs.tensor_scale
        assert_same_bits(ours.scales, theirs.scales)
        assert_same_bits(ours.payload, theirs.payload)
        values = fake_quantize(x.float(), scales, zeros, scheme.weights, global_scale=divisor)
        np.testing.assert_array_equal(emu.dequantize(ours, backend=backend), values.numpy())


@each_backend
@pytest.mark.parametrize(
    ("format", "digest"),
    [("nvfp4-modelopt", "527e00e5b7f2353a"), ("if4", "20ade8856f1305d6")],
)
def test_bytes_that_another_library_gave(format, digest, backend):
    """The digests are of what nvidia-modelopt 0.49.0 and fouroversix 1.0.5 returned for these samples.

    The latter's torch reference was given the clamp at 6 that it lacks.
    """
    found = hashlib.sha256()
    for q in (emu.quantize(x, format, backend=backend) for x in SAMPLES):
        found.update(q.payload.tobytes() + q.scales.tobytes())
    assert found.hexdigest()[:16] == digest


@each_backend
@pytest.mark.parametrize(
    ("format", "first_bytes", "negative_zero"),
    [
        ("nvfp4", "27 37 27", 8),
        ("nvfp4-torchao", "17 37 27", 8),
        ("nvfp4-modelopt", "27 47 17", 0),
        ("nvfp4-compressed-tensors", "27 47 27", 0),
    ],
)
def test_where_the_orders_differ(format, first_bytes, negative_zero, backend):
    pairs = [(3, 0.375), (3, 0.875), (7, 0.875), (1, -0.0)]
    *found, last = (emu.quantize(padded(*pair), format, backend=backend).payload[0] for pair in pairs)
    assert (hexes(np.array(found)), last >> 4) == (first_bytes, negative_zero)


def test_the_samples_tell_every_order_from_every_other():
    """Magnitudes alone, and in samples with no tiny scales, where only the order of operations differs."""
    names = [name for name in emu.FORMATS if name.startswith("nvfp4")]
    names.remove("nvfp4-flashinfer")  # It differs from vLLM's only in subnormals.
    found = {b"".join(emu.quantize(abs(x), name).payload.tobytes() for x in SAMPLES[::3]) for name in names}
    assert len(found) == len(names)


@pytest.mark.parametrize("shape", [(1, 1), (128, 4), (129, 5), (300, 13), (31, 64)])
def test_the_swizzle_is_torchaos(shape):
    scales = np.random.default_rng(0).integers(1, 127, shape, np.uint8)
    swizzled = emu.swizzle_scales(scales)
    assert_same_bits(swizzled, to_blocked(torch.from_numpy(scales)).numpy())
    r, c = np.indices(shape)
    places = 512 * (r // 128 * -(-shape[1] // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    assert_same_bits(swizzled[places], scales)
    assert_same_bits(emu.unswizzle_scales(swizzled, shape), scales)
    with pytest.raises(InputError, match="when swizzled"):
        emu.unswizzle_scales(swizzled[1:], shape)
