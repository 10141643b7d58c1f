import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import tiny_models
import torch
import transformers

import hwbed
from hwbed import emu, sim
from hwbed.core.models.precision import quantized
from hwbed.methods import batching
from hwbed.methods.mixfp4.study import distributions
from hwbed.methods.mixfp4.study.perplexity import paired_change, text_windows, window_losses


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
    assert results.ok and not results.warnings

    model = tiny_models.llama()
    windows = text_windows(tiny_models.tokenizer(), scenario["text"].read_text(), 32)
    baseline = window_losses(model, windows)
    emu.quantize_model(model, "nvfp4", activations=True)
    losses, table = (
        window_losses(model, windows),
        results.overview["perplexity"].set_index(["scheme", "format"]),
    )
    assert len(table) == 7 and "on 6 windows of 32 tokens" in results.conclusion
    assert table.loc[("W4A4", "nvfp4"), "change (95% interval)"] == str(paired_change(losses, baseline))
    perplexities = results.summary.query("part == 'perplexity'")["perplexity"]
    assert perplexities.nunique() == 7 and np.isclose(perplexities, np.exp(losses.mean()), rtol=1e-9).any()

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

    unchecked = [line for line in results.assumptions if "so the error may be larger" in line]
    assert [line.partition(":")[0] for line in unchecked] == ["tiny"]
    report = (tmp_path / "report.html").read_text()
    for words in (
        "No shipping tensor core decodes E1M2",
        "3.1%",
        "Serving gain <small>(simulated)",
        "Perplexity (emulated)",
    ):
        assert words in report
    assert "transformers" in json.loads((tmp_path / "run.json").read_text())["versions"]


def test_a_sweep_with_repeats_on_a_model_that_the_simulator_lacks(scenario):
    keys = {
        "model": scenario["model"].with_name("bloom"),
        "parts": ["perplexity", "serving"],
        "schemes": ["w4a4"],
    }
    results = hwbed.run(scenario | keys | {"repeats": 2, "windows": 4, "sweep": {"block_size": [16, 32]}})
    assert results.ok and any("No serving gain is shown for bloom" in warning for warning in results.warnings)
    assert f"on {results.tables['windows']['window'].nunique()} windows" in results.conclusion
    assert results.overview["perplexity"]["block_size"].tolist() == [16] * 3 + [32] * 3


def test_w4a4_gets_no_verdict_where_inputs_were_not_rounded(scenario, tmp_path):
    tiny_models.mixtral().save_pretrained(
        tmp_path
    )  # Its experts are stacked, so their inputs are out of reach.
    tiny_models.tokenizer().save_pretrained(tmp_path)
    results = hwbed.run(scenario | {"model": tmp_path, "parts": ["perplexity"], "schemes": ["w4a4"]})
    [judged] = results.claims.query("kind == 'claim'").itertuples()
    assert judged.verdict == "inconclusive" and "inputs of 2 layers were not rounded" in judged.measured
    assert "At partial W4A4 it changes" in results.conclusion
    assert set(results.overview["perplexity"]["scheme"]) == {"", "partial W4A4"}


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
        "experts.down_proj, so all keep them",
        "experts.gate_up_proj, cannot be reached",
        "every layer",
    ):
        assert sum(words in warning for warning in results.warnings) == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"window_tokens": 128}, "window_tokens: tiny reads at most 64 tokens"),
        ({"text": "short.txt"}, "text: the text has 2 tokens"),
        ({"model": "qwen3-8b"}, "not a folder with a model's weights"),
        ({"model": "bert"}, "not a causal language model"),
        ({"model": "deeper"}, "lacks 9 of its weights"),
        ({"model": "cut"}, "model: cannot load cut"),
        ({"model": "untokenized"}, "model: "),
        ({"keep": ["mpl"]}, "keep: no layer to keep matches 'mpl'"),
        ({"block_size": 128}, "no layer can be quantized"),
        ({"block_size": 12}, "block_size: the block size must be one of"),
        ({"formats": ["nvfp4", "NVFP4"]}, "nvfp4 is listed twice"),
        ({"formats": ["fp4"]}, "unknown format"),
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
    Path("cut/model.safetensors").write_bytes(Path("cut/model.safetensors").read_bytes()[:-9])
    with pytest.raises(hwbed.InputError) as refusal:
        hwbed.run(scenario | {"parts": ["perplexity"]} | keys, progress=lambda *_: pytest.fail("a cell ran"))
    assert message in str(refusal.value)
