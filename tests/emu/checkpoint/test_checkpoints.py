"""`hwbed quantize`, against the safetensors, compressed-tensors and transformers packages."""

import errno
import json
import signal
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny_models
import torch
import transformers
from fp4 import MAIN_FORMATS, assert_same_bits, round_trip, spread
from safetensors.torch import load_file, save_file

from hwbed import InputError, emu
from hwbed.emu.models.layers import overall

pytestmark = pytest.mark.usefixtures("cli")  # for its empty working folder


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    tiny_models.llama().bfloat16().save_pretrained(folder, max_shard_size="30KB")
    tiny_models.tokenizer().save_pretrained(folder)
    return folder


def tensors_in(folder):
    return {name: t for file in Path(folder).glob("*.safetensors") for name, t in load_file(file).items()}


def saved(tensors, path="in.safetensors"):
    save_file({name: torch.as_tensor(tensor) for name, tensor in tensors.items()}, path)
    return Path(path)


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in tensors_in(folder).items()}
    change(tensors)
    saved(tensors, f"{folder}/model.safetensors")


def one_layer(format="mixfp4"):
    emu.quantize_checkpoint(
        saved({"a.weight": spread(0, (4, 32), 2), "b.weight": torch.ones(4, 32)}), format, "out"
    )


@pytest.mark.parametrize(
    "format",
    [*MAIN_FORMATS, "nvfp4-compressed-tensors", emu.get_format("mixfp4", block_size=32, hadamard_seed=1)],
    ids=str,
)
def test_a_checkpoint_loads_back_to_the_emulators_values(llama, format):
    shares = []
    report = emu.quantize_checkpoint(llama, format, "out", separate_scales=True, progress=shares.append)
    original, loaded = tensors_in(llama), emu.Checkpoint("out")
    assert set(loaded) == set(original) and shares == sorted(shares) and shares[-1] == 1
    for name, tensor in original.items():
        if name.endswith("_proj.weight"):
            assert loaded.packed(name) == emu.quantize(tensor, format, backend="numpy")
            assert_same_bits(loaded[name], round_trip(tensor, format))
            row = report.set_index("layer").loc[name[:-7]]
            assert row["qsnr_db"] == pytest.approx(emu.qsnr(tensor, loaded[name]))
            assert row["e1m2_share"] == loaded.packed(name).e1m2_share
        else:
            assert loaded.packed(name) is None
            assert loaded[name].tobytes() == tensor.view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("format", ["nvfp4", "4over6", "mxfp4", "nvfp4-compressed-tensors"])
def test_transformers_runs_our_checkpoint_through_compressed_tensors(llama, format):
    emu.quantize_checkpoint(llama, format, "out", keep="layers.0.mlp.down_proj")
    model, found = transformers.AutoModelForCausalLM.from_pretrained("out", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    ours = {name: torch.tensor(values.astype(np.float32)) for name, values in emu.Checkpoint("out").items()}
    plain, tokens = tiny_models.llama(), torch.arange(24)[None]
    plain.load_state_dict(ours)
    with torch.no_grad():
        assert emu.qsnr(plain(tokens).logits, model(tokens).logits) > 28  # It computes in bfloat16.
    for name, values in ours.items():
        torch.testing.assert_close(model.state_dict()[name].float(), values, rtol=2**-7, atol=0)
    assert transformers.AutoTokenizer.from_pretrained("out")("w3")["input_ids"] == [5]


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("BioGptForCausalLM", lambda: transformers.BioGptConfig(**SIZES, vocab_size=64)),
        ("CTRLLMHeadModel", lambda: transformers.CTRLConfig(**SIZES, dff=48, vocab_size=64)),
        (
            "LlavaForConditionalGeneration",
            lambda: transformers.LlavaConfig(
                text_config=transformers.LlamaConfig(**SIZES, vocab_size=64),
                vision_config=transformers.CLIPVisionConfig(
                    **SIZES | {"intermediate_size": 72}, image_size=32
                ),
            ),
        ),
    ],
)
def test_tied_heads_and_renamed_layers_survive_transformers(kind, config):
    getattr(transformers, kind)(config()).bfloat16().save_pretrained("in")
    emu.quantize_checkpoint("in", "nvfp4", "out")
    model, found = getattr(transformers, kind).from_pretrained("out", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert model.get_output_embeddings().weight.shape == (64, 32)


@pytest.mark.parametrize("format", ["mixfp4", "4over6", "nvfp4-compressed-tensors"])
def test_a_server_that_fuses_projections_under_one_divisor_gets_the_right_values(format):
    group = ("q_proj", "k_proj", "v_proj")
    Path("in").mkdir()
    for size, name in enumerate(group, 1):  # each in a shard of its own
        saved(
            {f"{n}.{name}.weight": torch.full((1, 16), 10.0**n * 2**size) for n in (0, 1)},
            f"in/{size}.safetensors",
        )
    emu.quantize_checkpoint("in", format, "out")
    stored = tensors_in("out")
    for n in (0, 1):
        divisor = max(stored[f"{n}.{name}.weight_global_scale"] for name in group)
        for size, name in enumerate(group, 1):
            payload, scales = (stored[f"{n}.{name}.weight_{part}"] for part in ("packed", "scale"))
            values = emu.dequantize(emu.Quantized(payload, scales, 1, "mixfp4")) / divisor.item()
            np.testing.assert_allclose(values, 10.0**n * 2**size, rtol=1e-6)
    assert stored[f"0.{group[0]}.weight_global_scale"] > stored[f"1.{group[0]}.weight_global_scale"]


def test_conv1d_is_packed_along_its_inputs():
    model = tiny_models.gpt2()
    model.save_pretrained("in")
    Path("in/config.json").unlink()  # The shapes alone must tell.
    emu.quantize_checkpoint("in", "nvfp4", "out")
    emu.quantize_model(model, "nvfp4")
    for name, values in emu.Checkpoint("out").items():
        assert_same_bits(values, model.state_dict()[name].numpy())
    assert "hwbed-pack-quantized" in Path("out/config.json").read_text()


def test_the_command_lists_what_it_keeps(cli):
    others = {
        "ragged.weight": torch.ones(4, 20),
        "counts.weight": torch.ones(4, 16, dtype=torch.int8),
        "conv.weight": torch.ones(4, 4, 16),
        "empty.weight": torch.ones(0, 16),
        "layers.0.mlp.gate.weight": torch.ones(4, 16),
        "model.embed_tokens.weight": torch.ones(4, 16),
        "lm_head.weight": torch.ones(4, 16),
    }
    scalars = {"step": torch.tensor(3), "flags": torch.tensor([True, False, True])}
    done = cli("quantize", saved(others | scalars | {"zero.weight": torch.zeros(4, 16)}), "--out", "a/b")
    assert done.status == 0 and "Quantized 1 of 8 layers to mixfp4" in done.out
    assert all(f"Kept {name[:-7]}: " in done.out for name in others)
    assert pd.read_csv("a/b/report.csv")["kept_because"].nunique() == 7
    stored = tensors_in("a/b")
    assert all(torch.equal(stored[name], tensor) for name, tensor in (others | scalars).items())


def test_an_index_a_folder_and_loose_shards_give_the_same_files(llama):
    Path("loose").mkdir()
    for shard in llama.glob("*.safetensors"):
        Path("loose", shard.name).symlink_to(shard)
    sources = {"a": llama, "b": llama / "model.safetensors.index.json", "c": "loose"}
    found = []
    for out, source in sources.items():
        emu.quantize_checkpoint(source, "nvfp4", out)
        found.append({file.name: file.read_bytes() for file in Path(out).glob("model*")})
    assert found[0] == found[1] == found[2] and len(found[0]) > 3
    min(Path("loose").iterdir()).unlink()
    with pytest.raises(InputError, match=r"only \d+ of \d+ shards"):
        emu.quantize_checkpoint("loose", "nvfp4", "d")


def test_a_real_model_by_its_id():
    report = emu.quantize_checkpoint(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "mixfp4", "out", separate_scales=True
    )
    assert report["quantized"].sum() == 210
    assert overall(report)["qsnr_db"] == pytest.approx(22.01, abs=0.005)
    assert overall(report)["e1m2_share"] == pytest.approx(0.606, abs=0.0005)


def test_memory_follows_the_largest_tensor_not_the_checkpoint():
    one_layer()  # Compiling takes memory too.
    weight = torch.from_numpy(spread(0, (512, 1024)))
    source = saved({f"{n}.q_proj.weight": weight.clone() for n in range(32)} | {"1.k_proj.weight": weight})
    peaks = []
    for out in ("first", "second"):  # One-off growth in the interpreter's own tables can take megabytes.
        tracemalloc.start()
        emu.quantize_checkpoint(source, "mixfp4", out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert weight.nbytes < min(peaks) < 4 * weight.nbytes


def test_every_truncation_is_an_error_that_names_the_place():
    whole = saved({"a.weight": torch.ones(1, 16), "b.weight": torch.ones(1, 16)}).read_bytes()
    for size in range(len(whole)):
        Path("cut.safetensors").write_bytes(whole[:size])
        place = (
            "in its header"
            if size < len(whole) - 128
            else f"but {'ab'[size >= len(whole) - 64]}.weight takes"
        )
        with pytest.raises(
            InputError, match=f"cut.safetensors: .*truncated: it ends at byte {size}, {place}"
        ):
            emu.quantize_checkpoint("cut.safetensors", "mixfp4", "out")
    assert not Path("out").exists()


def test_no_damage_to_a_header_gives_a_traceback():
    whole, refused = saved({"a.weight": torch.ones(1, 16), "b.weight": torch.ones(1, 16)}).read_bytes(), 0
    for place in range(len(whole) - 128):
        for byte in b'\xff-9"[':
            Path("bad.safetensors").write_bytes(whole[:place] + bytes([byte]) + whole[place + 1 :])
            try:
                emu.quantize_checkpoint("bad.safetensors", "mixfp4", f"out/{place}-{byte}")
            except InputError:
                refused += 1
    assert refused > 500


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nan.safetensors"], "nan.safetensors, z.weight[2, 5]: the value is NaN"),
        (["table.safetensors"], "table.safetensors, wte.weight[2, 5]: the value is NaN"),
        (["m-1-of-2.safetensors"], "only 1 of 2 shards"),
        (["absent"], "'absent' is not a file, a folder or a Hugging Face id"),
        (["pickled"], ".bin files are pickles"),
        (["pointer.safetensors"], "git lfs pull"),
        (["pickled/model.bin"], "not a safetensors file"),
        (["out"], "quantized already"),
        (["in.safetensors", "--format", "nvfp8"], "Did you mean 'nvfp4'?"),
        (["in.safetensors", "--block-size", "64"], "no layer can be quantized: the last axis of [4, 32]"),
        (["in.safetensors", "--keep", "c"], "no layer to keep matches 'c'"),
        (["in.safetensors", "--out", "out"], "out exists and is not an empty folder"),
        (["in.safetensors", "--out", "in.safetensors/x"], "cannot write the checkpoint"),
        (["in.safetensors", "--method", "gtpq"], "Did you mean 'gptq'?"),
        (["in.safetensors", "--method", "gptq"], "--method gptq runs the model on a text"),
        (["in.safetensors", "--activations"], "--activations runs the model on a text"),
        (["in.safetensors", "--bits", "4"], "from mixfp4's own 4.5"),
        (["in.safetensors", "--activations", "--calibration", "absent.txt"], "absent.txt"),
        (
            ["in.safetensors", "--activations", "--calibration", "pointer.safetensors"],
            "config.json with a model_type",
        ),
        (["in.safetensors", "--activations", "--calibration", "blank.txt"], "there is no text in it"),
        (["index.json"], "must be in a file of this folder"),
        (["gone.json"], "cannot read gone.safetensors"),
    ],
)
def test_bad_input_changes_nothing(cli, arguments, message):
    one_layer()
    faulty = torch.ones(4, 16)
    faulty[2, 5] = torch.nan
    saved({"a.weight": torch.ones(4, 16), "z.weight": faulty}, "nan.safetensors")
    saved({"a.weight": torch.ones(4, 16), "wte.weight": faulty.bfloat16()}, "table.safetensors")
    saved({"a.weight": torch.ones(4, 16)}, "m-1-of-2.safetensors")
    Path("blank.txt").write_text("\n")
    Path("pickled").mkdir()
    torch.save({}, "pickled/model.bin")
    Path("pointer.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    for name, shard in (("index", "../in.safetensors"), ("gone", "gone.safetensors")):
        Path(f"{name}.json").write_text(json.dumps({"weight_map": {"a.weight": shard}}))
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    done = cli("quantize", "--out", "new", *arguments)
    assert done.status == 2 and message in done.err
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda t: t["a.weight_scale"].view(torch.uint8)[3, 1:].fill_(0xFF),
            r"a.weight.scales\[3, 1\]: .* is NaN",
        ),
        (lambda t: t["a.weight_global_scale"].mul_(2), "One was changed"),
        (lambda t: t["a.weight_global_scale"].fill_(torch.nan), "positive, normal"),
        (lambda t: t.pop("a.weight_scale"), "a.weight_scale is missing"),
        (lambda t: t.pop("b.weight_packed"), "b.weight_packed is missing"),
    ],
)
def test_a_damaged_checkpoint_does_not_load(change, message):
    one_layer()
    rewrite("out", change)
    with pytest.raises(InputError, match=message):
        dict(emu.Checkpoint("out"))


def test_format_version_1_stays_readable_and_a_later_one_is_refused():
    Path("v1").mkdir()
    scales = torch.tensor([[0xB8]], dtype=torch.uint8).view(torch.float8_e4m3fn)
    payload = torch.tensor([[0xE7, 0, 0, 0, 0, 0, 0, 0]], dtype=torch.uint8)
    saved(
        {"a.weight_packed": payload, "a.weight_scale": scales, "a.weight_global_scale": [2.0]},
        "v1/model.safetensors",
    )
    Path("v1/config.json").write_text('{"quantization_config": {"format": "hwbed-pack-quantized"}}')
    manifest = {
        "format": "mixfp4",
        "block_size": 16,
        "hadamard_seed": None,
        "tensor_scales": {"a": 0.5},
        "transposed": ["a"],
    }
    Path("v1/hwbed.json").write_text(json.dumps(manifest | {"format_version": 1}))
    assert emu.Checkpoint("v1")["a.weight"].tolist() == [[3.5], [-3]] + [[0]] * 14
    Path("v1/hwbed.json").write_text(json.dumps(manifest | {"format_version": 2, "new_key": 1}))
    with pytest.raises(InputError, match="Upgrade hwbed"):
        emu.Checkpoint("v1")


@pytest.mark.parametrize(
    ("fault", "seen"),
    [(KeyboardInterrupt(), KeyboardInterrupt), (OSError(errno.ENOSPC, "No space"), InputError)],
)
def test_an_interrupted_run_leaves_nothing(llama, fault, seen):
    def stop(done):
        if done > 0.7:
            raise fault

    with pytest.raises(seen):
        emu.quantize_checkpoint(llama, "mixfp4", "out", progress=stop)
    assert not list(Path().iterdir())


def test_a_killed_run_leaves_nothing_that_looks_complete_and_the_next_succeeds(llama):
    kill = "lambda done: done == 1 and os.kill(os.getpid(), 9)"
    call = f"emu.quantize_checkpoint({str(llama)!r}, 'mixfp4', 'out', progress={kill})"
    code = f"import os; from hwbed import emu; {call}"
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert {path.suffix for path in Path("out").rglob("*")} == {"", ".partial"}
    with pytest.raises(InputError, match=r"no \.safetensors file"):
        emu.Checkpoint("out")
    emu.quantize_checkpoint(llama, "mixfp4", "out")
    assert len(emu.Checkpoint("out")) == 21 and not list(Path("out").glob(".*"))


def test_two_runs_cannot_share_a_folder(llama):
    def intrude(done):
        with pytest.raises(InputError, match="another run"):
            emu.quantize_checkpoint(llama, "nvfp4", "out")

    emu.quantize_checkpoint(llama, "mixfp4", "out", progress=intrude)
    assert emu.Checkpoint("out").format.name == "mixfp4"
