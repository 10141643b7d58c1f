"""`hwbed quantize` with a text: input scales, GPTQ and a budget of bits."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from fused_families import as_vllm_reads, outputs, stated, tiny
from safetensors.torch import load_file

from hwbed import InputError, emu
from hwbed.emu.calibrated import rounding
from hwbed.emu.calibrated.text import calibration_windows
from hwbed.emu.models.inputs import round_inputs
from hwbed.methods.shared.language.records import calibration_texts

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working folder

LINES = [" ".join(np.random.default_rng(seed).choice(tiny_models.WORDS, 32)) for seed in range(4)]
TEXT = "\n\n".join(LINES)
SAMPLING = {"calibration": LINES, "sample_tokens": 32}


def save(model):
    model.save_pretrained("in")
    tiny_models.tokenizer().save_pretrained("in")
    return model


def windows():
    return calibration_windows(transformers.AutoTokenizer.from_pretrained("in"), TEXT, length=32)


def served(folder):
    loaded = emu.load_checkpoint(folder)
    round_inputs(loaded.model, loaded.inputs)
    return loaded.model


def test_w4a4_stores_each_inputs_divisor_and_transformers_applies_it(cli):
    model, peaks = save(tiny_models.llama(num_hidden_layers=1)), {}
    Path("text.txt").write_text(TEXT)
    options = "--format nvfp4 --out out --calibration text.txt --activations --sample-tokens 32"
    assert "Calibrated on 128 tokens" in cli("quantize", "in", *options.split()).out
    for name, module in model.named_modules():
        if name.endswith("_proj"):
            module.register_forward_pre_hook(
                lambda _, x, name=name: peaks.update({name: x[0].abs().max().item()})
            )
    model(torch.tensor(windows()))
    stored = load_file("out/model.safetensors")
    assert {name: 2688 / stored[f"{name}.input_global_scale"].item() for name in peaks} == pytest.approx(
        peaks, 1e-5
    )
    assert pd.read_csv("out/report.csv").set_index("layer")["input_peak"].dropna().to_dict() == pytest.approx(
        peaks, 1e-5
    )
    assert stated("out")["config_groups"]["group_0"]["input_activations"]["dynamic"] == "local"
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained(
        "out", output_loading_info=True, dtype="bfloat16"
    )
    assert not found["missing_keys"] and not found["unexpected_keys"]
    outputs(theirs)  # It unpacks its weights on the first call.
    layer = "model.layers.0.mlp.up_proj"
    x = torch.linspace(-4, 4, 64).bfloat16()[None] * peaks[layer]  # so that the stored scale clips it
    with torch.no_grad():
        ours = served("out").get_submodule(layer)(x.float())
        assert (
            emu.qsnr(ours, theirs.get_submodule(layer)(x))
            > 25
            > 5
            > emu.qsnr(model.get_submodule(layer)(x.float()), ours)
        )
    assert emu.qsnr(outputs(served("out")), outputs(served(as_vllm_reads("out", "vllm")))) > 60


@pytest.mark.parametrize(
    ("family", "format", "options"),
    [
        ("mixtral", "nvfp4", {"activations": True}),
        ("gpt_oss", "mixfp4", {}),
        ("llama", "nvfp4", {"activations": True, "bits": 7}),
    ],
)
def test_gptq_writes_what_the_emulator_runs(family, format, options):
    model = save(tiny(family))
    report = emu.quantize_checkpoint("in", format, "out", method="gptq", **SAMPLING, **options)
    emu.quantize_model(model, format, separate_scales=False, calibration=windows(), method="gptq", **options)
    assert torch.equal(outputs(model), outputs(served("out")))
    assert set(report[report["format"] == format]["method"]) == {"gptq"}


def test_a_budget_gives_a_mixed_checkpoint_that_transformers_runs():
    save(tiny_models.llama().bfloat16())
    report = emu.quantize_checkpoint("in", "nvfp4", "out", bits=6.5, **SAMPLING)
    config, loaded = stated("out"), emu.load_checkpoint("out")
    assert config["format"] == "mixed-precision" and 5.5 < loaded.bits_per_weight <= 6.5
    assert set(report["format"].dropna()) == set(loaded.formats.values()) == {"nvfp4", "fp8"}
    theirs, found = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert emu.qsnr(outputs(loaded.model), outputs(theirs)) > 28  # It computes in bfloat16.


def test_a_layer_that_the_text_does_not_reach_is_kept_under_w4a4():
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**sizes, vocab_size=64),
        vision_config=transformers.CLIPVisionConfig(**sizes, image_size=32),
    )
    save(transformers.LlavaForConditionalGeneration(config).bfloat16())
    report = emu.quantize_checkpoint("in", "nvfp4", "out", activations=True, keep="o_proj", **SAMPLING)
    assert report["quantized"].sum() == 6 and report["kept_because"].str.contains("not reach").sum() == 8
    _, found = transformers.LlavaForConditionalGeneration.from_pretrained("out", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]


def test_every_form_of_a_text_is_read_alike():
    save(tiny_models.llama(num_hidden_layers=1))
    Path("wiki.raw").write_text(TEXT)
    Path("windows.txt").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    Path("rows.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in LINES))
    pd.DataFrame({"text": ["", *LINES[:2], " \n", *LINES[2:]]}).to_parquet("rows.parquet")
    for name in ("wiki.raw", "windows.txt", "rows.jsonl", "rows.parquet"):
        assert "\n\n".join(calibration_texts(Path(name))) == TEXT
    for text, message in (
        ("rows.jsonl", "Give its texts as a list"),
        (TEXT, "put it in a list"),
        (["w1"], "too few"),
    ):
        with pytest.raises(InputError, match=message):
            emu.quantize_checkpoint("in", "nvfp4", "new", activations=True, calibration=text)
    assert not Path("new").exists()


def test_stacked_experts_are_calibrated_from_files_that_are_then_removed(monkeypatch):
    """transformers would hold them in memory. Every other matrix is mapped from the checkpoint itself."""
    save(tiny_models.mixtral())
    seen = {}

    def watched(model, *others, **options):
        seen["held"] = [
            each for each in model.parameters() if each.ndim > 1 and each.untyped_storage().resizable()
        ]
        seen["moved"] = sum(path.stat().st_size for path in Path("out").rglob("weight-*"))
        seen["experts"] = sum(each.nbytes for each in model.parameters() if each.ndim == 3)
        return input_peaks(model, *others, **options)

    input_peaks = rounding.input_peaks
    monkeypatch.setattr(rounding, "input_peaks", watched)
    emu.quantize_checkpoint("in", "nvfp4", "out", activations=True, **SAMPLING)
    assert not seen["held"] and seen["moved"] == seen["experts"] > 0
    assert not list(Path("out").rglob("*partial*"))
