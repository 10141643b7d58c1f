import copy

import numpy as np
import pytest
import tiny_models
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp
from fp4 import round_trip
from torch import nn
from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale

from hwbed import InputError, emu
from hwbed.emu.models.inputs import round_inputs
from hwbed.emu.models.rounded import InputRounding

TOKENS = torch.arange(24)[None]


def rounded(x, format="mixfp4"):
    return torch.from_numpy(round_trip(x, format, "numpy"))


def kept(report):
    return dict(report[~report["quantized"]][["layer", "kept_because"]].to_numpy().tolist())


def test_a_w4a4_layer_is_torchaos_rounding_and_the_emulated_gemm():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 24, bias=False), torch.randn(5, 64)
    weight = layer.weight.detach().clone()
    emu.quantize_model(layer, "nvfp4-torchao", activations=True)
    theirs = [
        NVFP4Tensor.to_nvfp4(t, per_tensor_scale=per_tensor_amax_to_scale(t.abs().max())).dequantize(
            torch.float32
        )
        for t in (x, weight)
    ]
    assert torch.equal(layer(x), nn.functional.linear(*theirs))
    assert torch.equal(layer(input=x), layer(x))
    emulated = emu.matmul(*(emu.quantize(t, "nvfp4-torchao") for t in (x, weight)))
    np.testing.assert_allclose(layer(x).detach(), emulated, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_only_the_linear_layers_of_a_language_model_change(tied):
    model = tiny_models.llama(tie_word_embeddings=tied)
    before = copy.deepcopy(model.state_dict())
    report = emu.quantize_model(model, keep="layers.1.mlp").set_index("layer", drop=False)
    assert report["quantized"].sum() == 11
    assert kept(report)["lm_head"] == "it is the output head"
    for name, after in model.state_dict().items():
        changes = name.endswith("_proj.weight") and "layers.1.mlp" not in name
        assert torch.equal(after, rounded(before[name]) if changes else before[name]), name
        if changes:
            assert report.loc[name[:-7], "qsnr_db"] == emu.qsnr(before[name], after)


def test_conv1d_is_quantized_along_its_inputs():
    model = tiny_models.gpt2()
    layer, x = model.transformer.h[0].mlp.c_fc, torch.randn(3, 32)
    weight = layer.weight.detach().clone()
    assert emu.quantize_model(model, activations=True)["quantized"].sum() == 4
    assert torch.equal(layer.weight, rounded(weight.T).T)
    torch.testing.assert_close(layer(x), rounded(x) @ layer.weight + layer.bias)
    assert model.generate(TOKENS, max_new_tokens=2, pad_token_id=1).shape[1] > 24


def test_gradients_pass_straight_through():
    layer, x = nn.Linear(16, 4), torch.randn(2, 16, requires_grad=True)
    emu.quantize_model(layer, activations=True)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, layer.weight.sum(0).expand(2, -1))
    torch.testing.assert_close(layer.weight.grad, rounded(x).sum(0).expand(4, -1))


def test_a_second_call_replaces_the_first_in_a_copy_too():
    layer, x = nn.Linear(16, 4, bias=False), torch.randn(2, 16)
    emu.quantize_model(layer, "nvint4", activations=True)
    twin = copy.deepcopy(layer)
    emu.quantize_model(twin, "nvfp4")
    assert torch.equal(twin(x), x @ twin.weight.T)
    assert torch.equal(layer(x), rounded(x, "nvint4") @ layer.weight.T)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_keeps_its_type_and_stays_finite(dtype):
    layer = nn.Linear(16, 4).to(dtype)
    layer.weight.data[0] = (
        torch.finfo(dtype).max * torch.linspace(0.5, 1, 16) / (8 if dtype == torch.bfloat16 else 1)
    )
    emu.quantize_model(layer, emu.get_format("mixfp4", hadamard_seed=0), activations=True)
    assert layer.weight.isfinite().all()
    assert layer(torch.zeros(1, 16, dtype=dtype)).dtype == layer.weight.dtype == dtype


def test_what_cannot_be_quantized_is_listed():
    model = nn.ModuleDict(
        {
            "fine": nn.Linear(16, 16),
            "ragged": nn.Linear(20, 16),
            "table": nn.Embedding(16, 16),
            "tied": nn.Linear(16, 16),
            "attention": nn.MultiheadAttention(16, 2),
        }
    )
    model["tied"].weight = model["table"].weight
    reasons = kept(emu.quantize_model(model, activations=True))
    assert set(reasons) == {"ragged", "table", "tied", "attention.in_proj_weight", "attention.out_proj"}
    assert "no multiple" in reasons["ragged"] and reasons["tied"] == "it shares its weight with table"


def test_stacked_experts_are_quantized_and_their_router_is_not():
    model = tiny_models.mixtral()
    mlp = model.model.layers[0].mlp
    before, report = copy.deepcopy(mlp), emu.quantize_model(model)
    assert torch.equal(mlp.experts.down_proj, torch.stack([*map(rounded, before.experts.down_proj)]))
    assert torch.equal(mlp.gate.weight, before.gate.weight)
    assert report["values"].sum() == sum(p.numel() for p in model.parameters() if p.ndim > 1)


def test_experts_round_both_of_their_inputs():
    model, x = tiny_models.mixtral(), torch.randn(5, 32)
    emu.quantize_model(model, activations=True)
    experts = copy.deepcopy(model).model.layers[0].mlp.experts
    gate, up = (rounded(x) @ experts.gate_up_proj[1].T).chunk(2, -1)
    expected = rounded(nn.functional.silu(gate) * up) @ experts.down_proj[1].T
    torch.testing.assert_close(experts(x, torch.ones(5, 1, dtype=int), torch.full((5, 1), 0.5)), expected / 2)


def test_as_in_a_checkpoint_joined_layers_share_a_scale_and_are_kept_together():
    model = tiny_models.llama()
    mlp = model.model.layers[0].mlp
    joined = torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight])
    report = emu.quantize_model(model, keep="v_proj", separate_scales=False)
    assert torch.equal(torch.cat([mlp.gate_proj.weight, mlp.up_proj.weight]), rounded(joined))
    assert kept(report)["model.layers.1.self_attn.q_proj"].endswith(
        "format of model.layers.1.self_attn.v_proj"
    )


@pytest.mark.parametrize(
    ("rounding", "strategy"),
    [
        (InputRounding("fp8"), {"type": "float", "strategy": "token"}),
        (InputRounding("int8", group=0), {"type": "int", "strategy": "tensor"}),
        (InputRounding("fp8", group=16), {"type": "float", "strategy": "group", "group_size": 16}),
        (InputRounding("fp8", peak=1.5), {"type": "float", "strategy": "tensor"}),
    ],
)
def test_8_bit_inputs_are_rounded_as_compressed_tensors_rounds_them(rounding, strategy):
    model, x = (
        nn.Sequential(nn.Linear(32, 8)),
        torch.randn(1, 5, 32, generator=torch.Generator().manual_seed(0)),
    )
    args = QuantizationArgs(num_bits=8, dynamic=True, **strategy)
    scale, zero = compute_dynamic_scales_and_zp(x, args, model)
    if rounding.peak or rounding.format == "int8":  # vLLM's INT8 kernel divides by 127, and this by 127.5.
        scale = torch.full_like(scale, 1.5 / 448 if rounding.peak else x.abs().max() / 127)
    expected = model(fake_quantize(x, scale, zero, args))
    round_inputs(model, {"0": rounding})
    torch.testing.assert_close(model(x), expected)


def test_after_an_error_the_model_is_unchanged():
    model = tiny_models.llama()
    model.model.layers[1].mlp.down_proj.weight.data[3, 7] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=r"model.layers.1.mlp.down_proj.weight\[3, 7\]: the value is NaN"):
        emu.quantize_model(model, activations=True)
    with pytest.raises(InputError, match="Did you mean 'down_proj'"):
        emu.quantize_model(model, keep=["dwn_proj"])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)


def test_other_bad_input():
    with pytest.raises(InputError, match="no layer can be quantized"):
        emu.quantize_model(nn.Linear(20, 4))
    with pytest.raises(InputError, match="got dict"):
        emu.quantize_model({})
    model = nn.Sequential(nn.Linear(16, 4))
    emu.quantize_model(model, activations=True)
    with pytest.raises(InputError, match=r"the input of 0\[1, 0\]"):
        model(torch.tensor([[1.0], [torch.inf]]).expand(2, 16))
