"""Other programs' checkpoints, against compressed-tensors' and transformers' own decoders."""

import json
from pathlib import Path

import numpy as np
import pytest
import tiny_models
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    apply_quantization_config,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from fp4 import spread
from fused_families import outputs, tiny
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from hwbed import InputError, emu
from hwbed.emu.models.rounded import InputRounding

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working folder

FP8 = torch.float8_e4m3fn


def written(tensors, stated=None, *, config=None, modelopt=None):
    Path("in").mkdir()
    save_file(
        {name: torch.as_tensor(t).contiguous().clone() for name, t in tensors.items()}, "in/model.safetensors"
    )
    Path("in/config.json").write_text(json.dumps((config or {}) | {"quantization_config": stated}))
    if modelopt:
        Path("in/hf_quant_config.json").write_text(json.dumps({"quantization": modelopt}))
    return "in"


def observe(layer):
    """Set a layer's scales from its ranges, as llm-compressor does, and return its rounded weight."""
    weight, arguments, divisor = layer.weight.data, layer.quantization_scheme.weights, None
    rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    if hasattr(layer, "weight_global_scale"):
        layer.weight_global_scale.data = divisor = generate_gparam(weight.min(), weight.max())
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments, divisor)
    layer.weight_scale.data = scale.reshape(layer.weight_scale.shape)
    layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
    for name, value in (("input_global_scale", 672.0), ("input_scale", 0.5)):
        if hasattr(layer, name):
            getattr(layer, name).data.fill_(value)
    return fake_quantize(weight, layer.weight_scale, layer.weight_zero_point, arguments, global_scale=divisor)


def test_we_read_a_mixed_checkpoint_that_compressed_tensors_wrote():
    nvfp4 = emu.FORMATS["nvfp4-vllm"]
    presets = {
        "0.self_attn.q_proj": ("NVFP4", "nvfp4-compressed-tensors", InputRounding(nvfp4, 4.0)),
        "0.self_attn.k_proj": ("NVFP4A16", "nvfp4-compressed-tensors", None),
        "0.self_attn.v_proj": ("MXFP4", "mxfp4", InputRounding(emu.FORMATS["mxfp4-even"])),
        "0.self_attn.o_proj": ("FP8", "fp8", InputRounding("fp8", 224.0)),
        "0.mlp.gate_proj": ("FP8_DYNAMIC", "fp8", InputRounding("fp8")),
        "0.mlp.up_proj": ("FP8_BLOCK", "fp8", InputRounding("fp8", group=128)),
        "0.mlp.down_proj": ("W4A16", "int4", None),
        "1.mlp.down_proj": ("W4A16_ASYM", "int4", None),
        "1.mlp.up_proj": ("W8A8", "int8", InputRounding("int8")),
        "1.mlp.gate_proj": ("W8A16", "int8", None),
    }
    presets = {f"model.layers.{name}": each for name, each in presets.items()}
    model = tiny_models.llama(hidden_size=128, intermediate_size=256)
    groups = {preset: preset_name_to_scheme(preset, [name]) for name, (preset, *_) in presets.items()}
    apply_quantization_config(model, QuantizationConfig(config_groups=groups))
    expected = {name: observe(model.get_submodule(name)).detach() for name in presets}
    packed = emu.quantize(model.model.layers[0].self_attn.k_proj.weight, "nvfp4-compressed-tensors")
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained("theirs")
    compressor.update_config("theirs")

    checkpoint, loaded = emu.Checkpoint("theirs"), emu.load_checkpoint("theirs")
    assert set(checkpoint) == set(tiny_models.llama().state_dict())
    assert checkpoint.packed("model.layers.0.self_attn.k_proj.weight") == packed
    for name, (_, format, inputs) in presets.items():
        torch.testing.assert_close(
            loaded.model.get_submodule(name).weight.data, expected[name], rtol=1e-6, atol=0
        )
        assert (loaded.formats[name], loaded.inputs.get(name)) == (format, inputs)


def test_modelopts_fp8_layers_are_scaled_beside_its_nvfp4():
    q = emu.quantize(spread(0, (4, 32)), "nvfp4-modelopt")
    fp4 = {
        "weight": q.payload,
        "weight_scale": torch.from_numpy(q.scales).view(FP8),
        "weight_scale_2": q.tensor_scale,
    }
    fp8 = {"weight": torch.full((4, 32), 448.0).to(FP8), "weight_scale": 0.082 / 448}
    layers = {"a": (fp4, "NVFP4"), "b": (fp8, "FP8"), "c": (fp4, "W4A16_NVFP4")}
    tensors = {
        f"{layer}.{name}": t
        for layer, (parts, _) in layers.items()
        for name, t in (parts | {"input_scale": 0.5}).items()
    }
    listed = {layer: {"quant_algo": algorithm} for layer, (_, algorithm) in layers.items()}
    loaded = emu.Checkpoint(
        written(tensors, modelopt={"quant_algo": "MIXED_PRECISION", "quantized_layers": listed})
    )
    assert sorted(loaded) == ["a.weight", "b.weight", "c.weight"] and loaded.packed("a.weight") == q
    assert {name: each.peak for name, each in loaded.inputs.items()} == {"a.weight": 1344, "b.weight": 224}
    assert loaded["b.weight"] == pytest.approx(0.082) and loaded.packed("b.weight") is None
    loose = emu.Checkpoint(Path("in/model.safetensors").rename("loose.safetensors"))
    assert loose["b.weight"] == pytest.approx(0.082) and loose.packed("a.weight") == q


@pytest.mark.parametrize(
    ("suffix", "dtype"), [("weight_scale_inv", torch.float32), ("scale", torch.float8_e8m0fnu)]
)
def test_fp8_blocks_may_be_cut_short(suffix, dtype):
    tensors = {
        "a.weight": torch.ones(192, 256).to(FP8),
        f"a.{suffix}": torch.tensor([[1.0, 2], [4, 8]]).to(dtype),
    }
    loaded = emu.Checkpoint(written(tensors, {"quant_method": "fp8", "weight_block_size": [128, 128]}))
    assert (loaded["a.weight"] == np.kron([[1, 2], [4, 8]], np.ones((128, 128)))[:192]).all()
    assert loaded.inputs == {"a.weight": InputRounding("fp8", group=128)}


INT4 = {
    "quant_method": "compressed-tensors",
    "config_groups": {"g": {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int"}}},
}
EIGHT_CODES = {
    "a.weight_packed": torch.tensor([[0x76543210]], dtype=torch.int32),
    "a.weight_shape": torch.tensor([1, 8]),
    "a.weight_scale": torch.tensor([[1.0, 10]]),
}


def test_int4_groups_follow_the_stored_order_of_inputs():
    order = {"a.weight_g_idx": torch.tensor([0, 1, 1, 0, 0, 1, 0, 1], dtype=torch.int32)}
    assert emu.Checkpoint(written(EIGHT_CODES | order, INT4))["a.weight"].tolist() == [
        [-8, -70, -60, -5, -4, -30, -2, -10]
    ]


def test_gpt_oss_loads_as_transformers_decodes_it():
    model = tiny("gpt_oss")
    model.save_pretrained("plain")
    tensors = load_file("plain/model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(
            256, (experts, rows, inputs // 32, 16), dtype=torch.uint8
        )
        scales = tensors[f"{name}_scales"] = torch.randint(118, 123, blocks.shape[:-1], dtype=torch.uint8)
        model.get_parameter(name).data.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    config = json.loads(Path("plain/config.json").read_text())
    loaded = emu.load_checkpoint(written(tensors, {"quant_method": "mxfp4"}, config=config))
    assert torch.equal(outputs(loaded.model), outputs(model))
    assert set(loaded.formats.values()) == {"mxfp4"} and len(loaded.formats) == 4 and not loaded.inputs


CODES = {"a.weight": torch.ones(4, 16).to(FP8)}
ROTATION = {"config_groups": {"u": {"apply": [{"targets": ["Linear"], "location": "input"}]}}}


@pytest.mark.parametrize(
    ("tensors", "stated", "message"),
    [
        (CODES, {"quant_method": "fp8"}, "a.weight is part of a quantized weight"),
        (CODES | {"a.weight_scale": torch.ones(3, 1)}, None, r"shape \[3, 1\], for a weight of \[4, 16\]"),
        (CODES | {"a.weight_scale": torch.inf}, None, r"a.weight\[0, 0\].* Inf"),
        (
            CODES | {"a.weight_scale": 1.0, "a.pre_quant_scale": torch.ones(16)},
            None,
            "a.pre_quant_scale is part",
        ),
        ({"a.weight": torch.ones(4, 16), "a.weight_scale": 1.0}, INT4, "a.weight_scale is part"),
        ({"a.weight": torch.ones(4, 16)}, None, "no quantized weights"),
        ({"a.qweight": torch.ones(4, 16, dtype=torch.int32)}, {"quant_method": "awq"}, "cannot read 'awq'"),
        (EIGHT_CODES | {"a.weight_shape": torch.tensor([1, 16])}, INT4, r"does not hold \[1, 16\] integers"),
        (EIGHT_CODES | {"a.weight_g_idx": torch.arange(8)}, INT4, "does not name a group"),
        (EIGHT_CODES, INT4 | {"transform_config": ROTATION}, "a transform at run time"),
        (EIGHT_CODES, INT4 | {"format": "mixfp4-pack-quantized"}, "hwbed.json"),
        (EIGHT_CODES, INT4 | {"config_groups": []}, "expected a mapping"),
    ],
)
def test_codes_are_never_returned_as_values(tensors, stated, message):
    with pytest.raises(InputError, match=message):
        dict(emu.Checkpoint(written(tensors, stated)))
