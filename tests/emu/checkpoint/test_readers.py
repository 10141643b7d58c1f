"""Each reader runs what we write as meant, or refuses it. benchmarks/checkpoints.py asks vLLM itself."""

import re
from pathlib import Path

import pydantic
import pytest
import tiny_models
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from fused_families import FAMILIES, JOINED, STACKED, as_vllm_reads, outputs, stated, tiny
from safetensors.torch import load_file, save_file

import hwbed
from hwbed import emu

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working folder


def vllm_parses(folder):
    """vLLM begins by validating the `weights` of every target. After that it never reads an FP4 `format`."""
    try:
        for group in stated(folder)["config_groups"].values():
            for _ in group["targets"]:
                QuantizationArgs.model_validate(group.get("weights"))
    except pydantic.ValidationError:
        return False
    return True


def is_ignored(folder, layer):
    entries = stated(folder)["ignore"]
    return layer in entries or any(re.match(each[3:], layer) for each in entries if each.startswith("re:"))


def in_transformers(kind, folder):
    """Return the model, or None if it is refused."""
    try:
        model, found = kind.from_pretrained(folder, output_loading_info=True, dtype=torch.bfloat16)
    except (pydantic.ValidationError, RuntimeError):
        return None
    assert not found["missing_keys"] and not found["unexpected_keys"]
    return model


@pytest.mark.parametrize(
    ("options", "by_vllm", "by_transformers"),
    [
        ("", False, False),
        ("--format if4", False, False),
        ("--format nvfp4 --hadamard-seed 1", False, False),
        ("--format nvfp4", True, True),
        ("--format nvfp4 --separate-scales", False, True),
        ("--format mxfp4", False, True),
        ("--format mxfp4 --activations", True, True),
    ],
)
def test_a_reader_that_would_misread_a_checkpoint_refuses_it(cli, options, by_vllm, by_transformers):
    tiny_models.llama(num_hidden_layers=1).save_pretrained("in")
    said = cli("quantize", "in", "--out", "out", *options.split()).out
    assert vllm_parses("out") == by_vllm != bool(re.search("vLLM.* will refuse", said))
    loads = in_transformers(transformers.LlamaForCausalLM, "out") is not None
    assert loads == by_transformers != ("transformers will refuse" in said)
    assert hwbed.load_model("out").weight_bytes < hwbed.load_model("in").weight_bytes / 2


@pytest.mark.parametrize("group", JOINED, ids="+".join)
def test_each_of_vllms_groups_has_one_divisor_and_is_kept_whole(group):
    sizes = {
        f"layers.{n}.attn.{name}": 10.0**n * 2**size for n in (0, 1, 2) for size, name in enumerate(group)
    }
    save_file({f"{name}.weight": torch.full((1, 16), size) for name, size in sizes.items()}, "in.safetensors")
    report = emu.quantize_checkpoint("in.safetensors", "nvfp4", "out", keep=f"2.attn.{group[-1]}")
    stored, served = load_file("out/model.safetensors"), emu.Checkpoint(as_vllm_reads("out", "served"))
    assert len({value.item() for name, value in stored.items() if "global" in name}) == 2
    for name, size in sizes.items():
        assert served[f"{name}.weight"] == pytest.approx(size, rel=1e-6)
        assert is_ignored("out", name) == name.startswith("layers.2") != (f"{name}.weight_packed" in stored)
    assert report["quantized"].sum() == 2 * len(group)


@pytest.mark.parametrize("family", FAMILIES | STACKED)
def test_a_family_loads_back_under_vllms_rule_to_the_emulators_outputs(family):
    model = tiny(family)
    model.save_pretrained("in")
    report = emu.quantize_checkpoint("in", "nvfp4", "out")
    emu.quantize_model(model, "nvfp4", separate_scales=False)
    expected, is_servable = outputs(model), family != "gpt_oss"
    folder = as_vllm_reads("out", "served") if is_servable else "out"
    if family == "qwen2_5_omni_vision_encoder":  # transformers does not export its class.
        served = tiny(family)
        served.load_state_dict(
            {name: torch.tensor(values) for name, values in emu.Checkpoint(folder).items()}
        )
    else:
        served = emu.load_checkpoint(folder).model
    assert emu.qsnr(expected, outputs(served)) > 90  # A divisor's reciprocal may be an ulp off.
    assert report[report["quantized"]]["values"].sum() > report["values"].sum() / 2
    assert vllm_parses("out") == is_servable


@pytest.mark.parametrize(
    ("family", "format", "keep", "loads"),
    [
        ("mixtral", "nvfp4", (), False),
        ("mixtral", "mxfp4", (), True),
        ("granitemoe", "mxfp4", (), False),
        ("granitemoe", "nvfp4", "experts", True),
        ("llama4_text", "nvfp4", (), True),
        ("bert", "nvfp4", "value", True),
    ],
)
def test_transformers_loads_experts_and_kept_layers_right_or_not_at_all(family, format, keep, loads):
    model = tiny(family)
    model.save_pretrained("in")
    report = emu.quantize_checkpoint("in", format, "out", keep=keep)
    theirs = in_transformers(type(model), "out")
    assert (theirs is not None) == loads != ("transformers" in report.attrs["refused_by"])
    if family == "mixtral" and not keep:  # The simulator is not misled by the mark.
        assert hwbed.load_model("out").weight_bytes < hwbed.load_model("in").weight_bytes / 2
    if loads:  # It computes in bfloat16.
        assert emu.qsnr(outputs(emu.load_checkpoint("out").model), outputs(theirs)) > 20


def test_a_kept_layer_is_found_under_the_name_that_a_reader_gives_it(monkeypatch):
    monkeypatch.setattr("hwbed.emu.checkpoint.packing.has_transformers", lambda: False)
    towers = ("language_model.model", "vision_tower.vision_model.encoder")
    names = [f"{tower}.layers.0.self_attn.o_proj" for tower in towers]
    save_file({f"{name}.weight": torch.ones(1, 16) for name in names}, "in.safetensors")
    emu.quantize_checkpoint("in.safetensors", "nvfp4", "out", keep="language_model")
    assert is_ignored("out", "model.language_model.layers.0.self_attn.o_proj")
    assert not is_ignored("out", "model.vision_tower.encoder.layers.0.self_attn.o_proj")


@pytest.mark.parametrize("transposed", [False, True])
def test_a_stack_is_packed_as_the_layers_that_vllm_reads(transposed):
    torch.manual_seed(0)
    sizes = torch.tensor([1.0, 100.0])[:, None, None]
    gate_up, down = torch.randn(2, 96, 32) * sizes, torch.randn(2, 32, 48) * sizes
    stacks = {"gate_up_proj": gate_up, "down_proj": down}
    stored = {
        f"layers.{n}.mlp.experts.{name}": (stack.mT if transposed else stack).contiguous().clone()
        for name, stack in stacks.items()
        for n in (0, 1)
    }
    Path("in").mkdir()
    save_file(stored, "in/model.safetensors")
    emu.quantize_checkpoint("in", "nvfp4", "out", keep="1.mlp.experts.down_proj")
    loaded = emu.Checkpoint("out")
    assert {name: loaded[name].shape for name in loaded} == {name: t.shape for name, t in stored.items()}
    for expert in (0, 1):
        whole = emu.quantize(gate_up[expert], "nvfp4")
        up = emu.Quantized(whole.payload[48:], whole.scales[48:], whole.tensor_scale, "nvfp4")
        assert loaded.packed(f"layers.0.mlp.experts.{expert}.up_proj.weight") == up
        assert loaded.packed(f"layers.0.mlp.experts.{expert}.down_proj.weight") == emu.quantize(
            down[expert], "nvfp4"
        )
    assert (
        loaded["layers.1.mlp.experts.gate_up_proj"] == stored["layers.1.mlp.experts.gate_up_proj"].numpy()
    ).all()
    assert is_ignored("out", "model.layers.1.mlp.experts.0.gate_proj")
    assert not is_ignored("out", "model.layers.0.mlp.experts.0.gate_proj")
