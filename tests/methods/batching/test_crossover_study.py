import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from checkout import ROOT

import hwbed
from hwbed.core.study import Context
from hwbed.methods.batching.study.crossover.settings import at_decode_share
from hwbed.methods.shared.closed_loop import RequestLengths
from hwbed.sim import Traffic

FIGURES = [
    "crossover_map",
    "throughput",
    "gain_by_bandwidth",
    "gain_by_model",
    "marginal_cost",
    "shifting_traffic",
]
SMALL = {
    "repeats": 1,
    "concurrency": [16, 512],
    "decode_shares": [0.2, 0.6],
    "memory_bandwidths_gb_s": [1000],
}


def test_a_users_policy_joins_the_figures_and_the_table():
    patient = f"{ROOT}/examples/policies/patient.py:decide"
    small = SMALL | {"gpus": ["l40s"], "models": [], "workload.requests": 800}
    results = hwbed.run("crossover", overrides=small | {"policies": [patient]})
    assert results.ok and "patient.py:decide" in results.overview["tokens_per_second"].to_csv()
    for chart in results.charts:
        labels = [line.get_label() for axes in chart.figure.axes for line in axes.lines]
        assert ("patient.py:decide" in " ".join(labels)) == (chart.name in ("throughput", "shifting_traffic"))


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo")
    return hwbed.run("crossover", out=folder), folder


def test_the_demo_opens_with_its_conclusion_and_has_every_figure(demo):
    results, folder = demo
    assert results.ok
    assert [warning[:24] for warning in results.warnings] == ["In the model-size figure"]
    assert re.search(
        r"beats mixed batching \(MB\) on rtx-pro-6000-server from about \d+ clients", results.conclusion
    )
    assert "at best ties with MB on h200-sxm" in results.conclusion
    assert results.claims.query("role != 'detail'")[["statement", "verdict"]].to_numpy().tolist() == [
        ["rtx-pro-6000-server: EB beats MB at 2,048 clients", "holds"],
        ["rtx-pro-6000-server: MB beats EB at 8 clients", "holds"],
    ]
    assert f"<h1>{results.headline}</h1>" in (folder / "report.html").read_text(encoding="utf-8")
    assert {path.name for path in folder.glob("figures/*")} == {
        f"{n}.{k}" for n in FIGURES for k in ("png", "svg")
    }


def test_the_closed_form_boundary_lies_on_the_simulated_one(demo):
    claims = demo[0].claims
    assert claims[claims["statement"].str.contains("closed form")]["verdict"].tolist() == ["holds"] * 2


def test_the_reference_results_are_current(demo):
    stored = pd.read_csv(ROOT / "results/reference/crossover/tokens_per_second.csv")
    fresh = demo[0].overview["tokens_per_second"]
    assert fresh[["mb", "eb", "eb+"]].to_numpy() == pytest.approx(
        stored[["mb", "eb", "eb+"]].to_numpy(), rel=0.01
    )


def test_the_conclusion_and_claims_follow_the_run():
    changes = {
        "gpus": ["rtx-pro-6000-server"],
        "gpus.0.calibration.interference": 0,
        "models": [],
        "repeats": 3,
    }
    results = hwbed.run("crossover", overrides=SMALL | changes)
    assert "at best ties with mixed batching" in results.conclusion
    assert results.claims.set_index("statement")["verdict"].filter(like="EB beats MB").tolist() == [
        "inconclusive"
    ]
    assert results.ok


def test_a_users_own_gpu_model_and_trace(cli):
    rng = np.random.default_rng(0)
    trace = pd.DataFrame(
        {"input_tokens": rng.integers(50, 900, 1000), "output_tokens": rng.geometric(0.01, 1000)}
    )
    trace.loc[0, "output_tokens"] = 0
    trace.to_csv("t.csv", index=False)
    Path("g.yaml").write_text(
        "{name: $mine$, memory_gb: 48, memory_bandwidth_gb_s: 900, tflops: {bf16: 300}, "
        "compute_capability: 8.9}"
    )
    sizes = {
        "num_hidden_layers": 16,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 32,
    }
    config = {
        "model_type": "mistral",
        "num_key_value_heads": 8,
        "vocab_size": 32000,
        "max_position_embeddings": 8192,
    }
    Path("own.json").write_text(json.dumps(config | sizes))
    changes = SMALL | {"gpus": ["g.yaml"], "model": "own.json", "workload.trace": "t.csv"}
    done = cli(
        "run",
        "crossover",
        "--jobs",
        1,
        *(f"--set={key}={json.dumps(value)}" for key, value in changes.items()),
    )
    assert done.status == 0
    words = " ".join(done.out.split())
    assert re.match(r"[^.]*some requests failed\.", words)
    assert re.search(r"1 of [\d,]+ requests failed, and the figures", words)
    assert f"For own with {trace['input_tokens'][1:].mean():.0f} input" in words
    assert "1 of 1,000 requests failed" in words
    assert "qwen3-32b is left out" in done.out


def test_long_prompts_do_not_make_a_gain_out_of_mbs_thrashing():
    long = {
        "workload": {"input_tokens": {"uniform": [10_000, 30_000]}, "requests": 800},
        "gpus": ["h200-sxm"],
    }
    assert "at best ties with" in hwbed.run("crossover", overrides=SMALL | long | {"models": []}).conclusion


def test_the_repeats_of_a_trace_differ(tmp_path):
    (tmp_path / "t.csv").write_text(
        "input_tokens,output_tokens\n" + "".join(f"{n},{n + 1}\n" for n in range(50))
    )
    first, second = (
        RequestLengths(trace=tmp_path / "t.csv").draw(Context(repeat=repeat)) for repeat in (0, 1)
    )
    assert first.input_tokens.tolist() != second.input_tokens.tolist()
    assert sorted(second.input_tokens) == list(range(50))
    assert (second.output_tokens == second.input_tokens + 1).all()


def test_a_swept_crossover_plots_the_sweep():
    results = hwbed.run(
        "crossover", overrides=SMALL | {"models": [], "sweep.model": ["qwen3-8b", "llama-3.1-8b"]}
    )
    assert results.ok
    assert "from somewhere between 16 and 512 clients" in results.conclusion
    assert "Over the sweep" in results.conclusion
    assert results.charts[0].name == "sweep_model"
    assert results.overview["tokens_per_second"]["model"].nunique() == 2


def test_scaling_to_a_decode_share_keeps_the_total():
    scaled = at_decode_share(Traffic([100, 500, 300], [50, 250, 0]), 0.75)
    assert (scaled.input_tokens.tolist(), scaled.output_tokens.tolist()) == ([33, 167, 100], [150, 750, 0])


def test_eb_meets_each_stacks_own_scheduler():
    results = hwbed.run("crossover-today", overrides=SMALL | {"gpus": ["l40s"], "workload.requests": 800})
    table = results.overview["tokens_per_second"].set_index(["stack", "clients"])
    assert results.ok and table["default"]["vllm"].isna().all()  # There it is MB.
    gain = round(100 * (table["eb"]["vllm", 512] / table["default"]["sglang", 512] - 1))
    assert re.search(
        rf"against sglang-[\d.]+ as it comes, \w+ on l40s \({re.escape(f'{gain:+d}')}%", results.conclusion
    )
    assert "own scheduler, which prefills first" in results.conclusion


def test_any_model_and_engine_can_be_mapped():
    engine = {
        "data_parallel_size": 2,
        "pipeline_parallel_size": 2,
        "speculative_config": {"method": "ngram", "num_speculative_tokens": 2},
    }
    changes = {"gpus": ["h200-sxm"], "model": "qwen3.5-35b-a3b", "models": ["qwen3-8b"], "stack": "vllm"}
    results = hwbed.run("crossover", overrides=SMALL | changes | {"engine": engine, "workload.requests": 800})
    assert results.ok and np.isfinite(results.tables["closed_form"]["eb_gain"]).all()
    assert any("qwen3-8b is left out" in warning for warning in results.warnings)
