import json
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import scipy.stats
import tiny_models
import torch
import transformers

import hwbed
from hwbed import emu, sim
from hwbed.core.models.precision import quantized
from hwbed.emu.models.rounded import InputRounding
from hwbed.methods import batching
from hwbed.methods.mixfp4.study import distributions, evaluated
from hwbed.methods.mixfp4.study.costs import precision_of, with_layers
from hwbed.methods.mixfp4.study.evaluated import Subject, shared
from hwbed.methods.mixfp4.study.perplexity import paired_change, text_windows, window_losses
from hwbed.methods.mixfp4.study.scoring import Base
from hwbed.methods.shared.language.model import LanguageModel


@pytest.fixture(scope="module")
def scenario(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    for name, model in (
        ("tiny", tiny_models.llama(max_position_embeddings=64)),
        ("bloom", tiny_models.bloom()),
    ):
        model.save_pretrained(folder / name)
        tiny_models.tokenizer().save_pretrained(folder / name)
    (folder / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(tiny_models.WORDS, 200)))
    return {
        "study": "mixfp4",
        "model": folder / "tiny",
        "text": folder / "text.txt",
        "window_tokens": 32,
        "formats": ["mixfp4", "nvfp4"],
    }


RTX = "rtx-pro-6000-server"
SERVING = {"concurrency": [1, 64], "workload": {"requests": 128, "input_tokens": 30, "output_tokens": 30}}


def test_the_gaussian_model_gives_the_papers_crossover():
    assert distributions.modelled_crossover() == pytest.approx(2.224277, abs=5e-7)


def test_the_crest_rule_is_a_worse_selector_than_the_error():
    results = hwbed.run({"study": "mixfp4", "parts": ["crest"], "values": 1 << 20})
    row = results.summary.iloc[0]
    assert results.ok and row["rule_agrees"] == pytest.approx(0.75, abs=0.01)
    assert row["rule_loses_db"] == pytest.approx(0.4, abs=0.05)
    assert "crest factor of 2.2" in results.conclusion


def test_losses_are_those_that_transformers_computes():
    model, windows = tiny_models.llama(), np.random.default_rng(0).integers(0, 64, (3, 20))
    theirs = [model(row[None], labels=row[None]).loss.item() for row in torch.from_numpy(windows)]
    assert window_losses(model, windows) == pytest.approx(theirs, rel=1e-6)


def test_the_interval_is_scipys_paired_one():
    baseline, noise = np.random.default_rng(0).normal(3, 1, (2, 12))
    interval = scipy.stats.ttest_rel(baseline + 0.01 * noise, baseline).confidence_interval()
    assert paired_change(baseline + 0.01 * noise, baseline)[1:] == pytest.approx(np.expm1(interval))


def test_windows_start_with_bos_only_if_the_tokenizer_adds_it():
    text = " ".join(tiny_models.WORDS[:7])
    assert text_windows(tiny_models.tokenizer(), text, 3).tolist() == [[2, 3, 4], [5, 6, 7]]
    assert text_windows(tiny_models.tokenizer(bos=True), text, 3).tolist() == [
        [1, 2, 3],
        [1, 4, 5],
        [1, 6, 7],
    ]


def test_the_whole_study(scenario, tmp_path, run_on_cuda):
    keys = {"values": 65536, "hadamard": True, "serving": SERVING | {"models": ["qwen3-8b"]}}
    results = run_on_cuda(scenario | keys, out=tmp_path)
    assert results.ok and all("CuPy is not installed" in each for each in results.warnings)

    model = tiny_models.llama()
    windows = text_windows(tiny_models.tokenizer(), scenario["text"].read_text(), 32)
    baseline = window_losses(model, windows)
    emu.quantize_model(model, "nvfp4", activations=True, separate_scales=False, calibration=windows)
    losses, table = (
        window_losses(model, windows),
        results.overview["perplexity"].set_index(["scheme", "format"]),
    )
    assert len(table) == 9 and "on 6 windows of 32 tokens" in results.conclusion
    assert table.loc[("W4A4", "nvfp4"), "change (95% interval)"] == str(paired_change(losses, baseline))
    perplexities = results.summary.query("part == 'perplexity'")["perplexity"]
    assert perplexities.nunique() == 9 and np.isclose(perplexities, np.exp(losses.mean()), rtol=1e-6).any()

    gains = (
        results.overview["serving_gain"]
        .query("`served model` == 'qwen3-8b'")
        .set_index(["gpu", "scheme", "clients"])
    )
    assert ("h200-sxm", "W4A4", 1) not in gains.index and ("rtx-pro-6000-server", "W4A4", 1) in gains.index
    assert ("h200-sxm", "W4A4-MIX", 1) not in gains.index
    one, two = (gains.loc[("rtx-pro-6000-server", name, 1), "gain, %"] for name in ("W4A4", "W4A4-MIX"))
    assert 0.9 * one < two <= one  # A lone client waits for the weights, which are the same size.
    full, traffic = hwbed.load_model("qwen3-8b"), sim.Traffic([30] * 128, [30] * 128, concurrency=1)
    narrow = quantized(full, "bf16", 4.5)
    slow, fast = (
        sim.simulate(sim.deploy("h200-sxm", each), traffic, batching.scheduler("mb")).metrics()[
            "output_throughput"
        ]
        for each in (full, narrow)
    )
    assert gains.loc[("h200-sxm", "W4A16", 1), "gain, %"] == round(100 * (fast / slow - 1), 1)
    assert 1.3 < fast / slow < full.weight_bytes / narrow.weight_bytes

    costs = results.tables["costs"].query("with_clients == 64 and not rotated")
    costs = costs.set_index(["on_gpu", "format", "scheme"])["gpu_s_per_million_tokens"]
    served = results.summary.query("part == 'serving' and served_model == 'tiny' and clients == 64")
    tokens = served.set_index(["gpu", "scheme"])["total_token_throughput"]
    for format, scheme in (("unquantized", "w16a16"), ("mixfp4", "w4a16"), ("nvfp4", "w4a4")):
        assert costs[RTX, format, scheme] == pytest.approx(1e6 / tokens[RTX, scheme])
    assert not {("h200-sxm", "nvfp4", "w4a4"), (RTX, "mixfp4", "w4a4")} & set(costs.index)
    assert {chart.name for chart in results.charts} >= {"quality_and_cost", "quality", "serving_gain"}
    roles = results.claims.set_index("role")["statement"]
    assert roles["headline"].startswith("At W4A4, MixFP4 is closer") and roles["control"].startswith("fp8")

    unchecked = [line for line in results.assumptions if "so the error may be larger" in line]
    assert [line.partition(":")[0] for line in unchecked] == ["tiny"]
    report = (tmp_path / "report.html").read_text()
    for words in (
        "No shipping tensor core decodes E1M2",
        "3.1%",
        "Serving gain <small>(simulated)",
        "Perplexity <small>(emulated)",
    ):
        assert words in report
    assert "transformers" in json.loads((tmp_path / "run.json").read_text())["versions"]


def test_a_sweep_with_repeats_on_a_model_that_the_simulator_lacks(scenario):
    keys = {
        "model": scenario["model"].with_name("bloom"),
        "parts": ["perplexity", "serving"],
        "schemes": ["w4a4"],
        "baselines": [],
    }
    results = hwbed.run(scenario | keys | {"repeats": 2, "windows": 4, "sweep": {"block_size": [16, 32]}})
    assert results.ok and any("No serving gain is shown for bloom" in warning for warning in results.warnings)
    assert f"on {results.tables['windows']['window'].nunique()} windows" in results.conclusion
    assert results.overview["perplexity"]["block_size"].tolist() == [16] * 3 + [32] * 3


@pytest.mark.parametrize("reached", [True, False])
def test_w4a4_gets_a_verdict_only_where_every_input_was_rounded(scenario, tmp_path, reached):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1, "time_step_rank": 16}
    # Mamba multiplies by dt_proj's weight without calling the layer.
    model = (
        tiny_models.mixtral() if reached else transformers.MambaForCausalLM(transformers.MambaConfig(**sizes))
    )
    model.save_pretrained(tmp_path)
    tiny_models.tokenizer().save_pretrained(tmp_path)
    keys = {"model": tmp_path, "parts": ["perplexity"], "schemes": ["w4a4"], "baselines": []}
    results = hwbed.run(scenario | keys)
    judged = results.claims.query("kind == 'claim' and role != 'control'")
    assert set(judged["measured"].str.contains("inputs of 1 layers were not rounded")) == {not reached}
    assert reached or set(judged["verdict"]) == {"inconclusive"}
    assert set(results.overview["quality"]["scheme"]) == {"W4A4" if reached else "partial W4A4"}


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_scores_are_scipys_kl_and_the_share_of_equal_top_tokens(family):
    base, other = (getattr(tiny_models, family)() for _ in range(2))
    emu.quantize_model(other, "nvfp4")
    windows = np.random.default_rng(0).integers(0, 64, (3, 40))
    p, q = (each(torch.tensor(windows)).logits[:, :-1].detach().softmax(-1).numpy() for each in (base, other))
    scores = Base(base, windows).score(other)
    assert scores["kl"].tolist() == pytest.approx(scipy.stats.entropy(p, q, axis=-1).mean(1), rel=5e-3)
    assert scores["agreement"].tolist() == pytest.approx((p.argmax(-1) == q.argmax(-1)).mean(1))
    assert scores["loss"].tolist() == pytest.approx(window_losses(other, windows))
    assert any(each.is_meta for each in base.parameters())


def test_a_checkpoint_scores_and_costs_what_its_recipe_does(scenario, tmp_path):
    other = tmp_path / "other.txt"
    other.write_text(" ".join(np.random.default_rng(1).choice(tiny_models.WORDS, 128)))
    options = {"calibration": other, "activations": True, "method": "gptq", "bits": 6, "sample_tokens": 32}
    emu.quantize_checkpoint(scenario["model"], "nvfp4", tmp_path / "mine", **options)
    keys = {
        "parts": ["perplexity", "serving"],
        "formats": [],
        "baselines": ["int4"],
        "schemes": ["w4a4"],
        "checkpoints": [tmp_path / "mine"],
        "calibration": other,
        "recipes": [
            {"format": "nvfp4", "method": "gptq", "bits": 6},
            {"format": "mixfp4", "scheme": "w4a4-mix"},
            {"format": "int4", "method": "gptq"},
        ],
        "serving": SERVING | {"gpus": [RTX], "concurrency": [64], "price_per_hour": {RTX: 1.8}},
    }
    results = hwbed.run(scenario | keys)
    assert results.ok and results.headline.startswith("The checkpoint, mine, picks the same next token")
    rows = results.summary.query("part == 'perplexity'").set_index("format")
    assert rows.loc["mine", "kl"] == pytest.approx(rows.loc["nvfp4", "kl"], rel=1e-4)
    assert rows.loc["mine", "bits_per_weight"] == pytest.approx(
        rows.loc["nvfp4", "bits_per_weight"], rel=0.03
    )
    assert 5 < rows.loc["nvfp4", "bits_per_weight"] <= 6 and set(rows.loc["int4", "bits_per_weight"]) == {4.5}
    assert set(results.tables["layers"].query("format == 'nvfp4'")["layer_format"]) >= {"nvfp4", "fp8"}
    assert "GPTQ brings int4 closer" in results.claims["statement"].iloc[-1]

    seconds = results.tables["costs"].groupby("format")["gpu_s_per_million_tokens"].first()
    assert seconds["mine"] == seconds["nvfp4"]
    shown = results.overview["cost_of_a_million_tokens"].set_index("format")["cost, 64 clients"]
    assert float(shown["mine"]) == pytest.approx(seconds["mine"] * 1.8 / 3600, rel=5e-3)
    assert shown.str.endswith("(pick)").tolist() == [True] + [False] * 5  # So small a model gains nothing.


def test_each_layer_is_priced_in_its_own_format():
    full, (nvfp4, mixfp4) = hwbed.load_model("qwen3-8b"), map(emu.get_format, ("nvfp4", "mixfp4"))
    matrices = full.groups[0].layer.matrices
    names = [f"model.layers.{index}.{each.name}" for index in range(36) for each in matrices]
    precisions = dict.fromkeys(names, precision_of(nvfp4, InputRounding(nvfp4)))
    assert with_layers(full, precisions, names).groups == quantized(full, "fp4").groups
    precisions["model.layers.3.mlp.down_proj"] = precision_of("fp8", InputRounding("fp8"))
    del precisions["model.layers.20.self_attn.o_proj"]
    extra = with_layers(full, precisions, names).weight_bytes - quantized(full, "fp4").weight_bytes
    assert extra == pytest.approx((4096 * 12288 * (8 - 4.5) + 4096 * 4096 * (16 - 4.5)) / 8)
    assert precision_of(mixfp4, InputRounding(nvfp4)).name == "mixfp4"
    assert precision_of(mixfp4, InputRounding(mixfp4)) is None


def test_calibration_never_takes_a_scored_window(scenario):
    windows = text_windows(tiny_models.tokenizer(), scenario["text"].read_text(), 32)
    subject = Subject(LanguageModel(str(scenario["model"])), windows, 2, 32, emu.FORMATS["nvfp4"], (), False)
    common = shared(subject, 0, 0, "cpu")
    assert sorted([*common.calibration.tolist(), *windows[common.scored].tolist()]) == sorted(
        windows.tolist()
    )


def test_on_a_gpu_the_kernels_round_the_formats_that_they_know(monkeypatch):
    on_gpu, warnings = SimpleNamespace(is_cuda=True), []
    monkeypatch.setattr(evaluated, "Gpu", lambda _: None)
    formats = emu.FORMATS["mixfp4"], emu.FORMATS["mxfp4"], emu.get_format("nvfp4", hadamard_seed=0), "fp8"
    assert [evaluated.backend_for(each, on_gpu, warnings) for each in formats] == ["cuda", *["numba"] * 3]
    assert evaluated.backend_for(formats[0], torch.ones(1), warnings) == "numba" and not warnings
    monkeypatch.setattr(evaluated, "Gpu", Mock(side_effect=hwbed.InputError("CuPy is not installed")))
    assert evaluated.backend_for(formats[0], on_gpu, warnings) == "numba" and "CuPy" in warnings[0]


def test_two_windows_give_a_change_no_interval():
    assert str(paired_change([1.1, 2.1001], [1, 2])) == "+10.5% (too few windows for an interval)"


def test_formats_are_compared_on_the_same_layers_and_gaps_are_told(scenario, tmp_path):
    tiny_models.mixtral().save_pretrained(tmp_path)  # Its experts are 48 wide, which MXFP4 cannot cut.
    tiny_models.tokenizer().save_pretrained(tmp_path)
    keys = {
        "model": tmp_path,
        "formats": ["nvfp4", "mxfp4"],
        "parts": ["perplexity", "serving"],
        "serving": SERVING,
    }
    results = hwbed.run(scenario | keys)
    assert results.ok and results.summary["share_quantized"].nunique() == 1
    for words in (
        "2 layers, such as model.layers.0.mlp.experts.gate_up_proj, so all keep them",
        "every layer",
    ):
        assert sum(words in warning for warning in results.warnings) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window_tokens": 128}, "window_tokens: tiny reads at most 64 tokens"),
        ({"text": "short.txt"}, "text: the text has 2 tokens"),
        ({"model": "qwen3-8b"}, "qwen3-8b has no weights"),
        ({"model": "bert"}, "not a causal language model"),
        ({"model": "deeper"}, "lacks 9 of its weights"),
        ({"model": "cut"}, "model: cannot load cut"),
        ({"model": "untokenized"}, "model: "),
        ({"keep": ["mpl"]}, "keep: no layer to keep matches 'mpl'"),
        ({"block_size": 128}, "no layer can be quantized"),
        ({"block_size": 12}, "block_size: the block size must be one of"),
        ({"formats": ["nvfp4", "NVFP4"]}, "nvfp4 is listed twice"),
        ({"formats": ["fp4"]}, "unknown format"),
        ({"formats": [], "baselines": []}, "there is nothing to score"),
        ({"method": "gptq"}, "calibration: GPTQ and a budget must not learn from the windows that score"),
        ({"calibration": "short.txt"}, "calibration: the calibration text has 2 tokens"),
        ({"recipes": [{"format": "nvfp4", "bits": 3}]}, "recipes.0.bits: bits must be from"),
        ({"recipes": [{"format": "fp8", "method": "gptq"}]}, "fp8 is always rounded to nearest"),
        ({"checkpoints": ["untokenized"]}, "untokenized"),
        ({"checkpoints": ["another"]}, "checkpoints.0: its num_hidden_layers is 3, and tiny's is 2"),
        ({"parts": ["serving"], "serving": {"price_per_hour": {"h200": 2}}}, "Did you mean 'h200-sxm'"),
        ({"parts": ["qsnr"]}, "`parts` has no perplexity"),
        ({"parts": ["perplexity", "serving"]}, "serving.workload: no request can be served"),
    ],
)
def test_bad_settings_are_refused_before_any_cell_runs(scenario, cli, keys, message):
    Path("short.txt").write_text("w1 w2")
    transformers.BertConfig(architectures=["BertForMaskedLM"]).save_pretrained("bert")
    for name in ("deeper", "cut", "untokenized"):
        shutil.copytree(
            scenario["model"], name, ignore=shutil.ignore_patterns("tok*" * (name == "untokenized"))
        )
    tiny_models.llama(num_hidden_layers=3).config.save_pretrained("deeper")
    if keys.get("checkpoints") == ["another"]:
        emu.quantize_checkpoint("deeper", "nvfp4", "another")
    Path("cut/model.safetensors").write_bytes(Path("cut/model.safetensors").read_bytes()[:-9])
    with pytest.raises(hwbed.InputError) as refusal:
        hwbed.run(scenario | {"parts": ["perplexity"]} | keys, progress=lambda *_: pytest.fail("a cell ran"))
    assert message in str(refusal.value)
