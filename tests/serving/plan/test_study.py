"""The capacity plan: its search against enumeration, its verdicts, and the files that it writes."""

import json
import shlex
from dataclasses import replace
from pathlib import Path

import pandas as pd
import pytest
from checkout import ROOT

import hwbed
from hwbed import InputError
from hwbed.core.models.catalog import shipped_config
from hwbed.core.study import Context
from hwbed.serving.plan import figures
from hwbed.serving.plan.search import Bracket
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.trials import Trials
from hwbed.serving.simulate.targets import reached

PATIENT = f"{ROOT}/examples/policies/patient.py:decide"
SHAPE = ["gpu", "tensor_parallel_size", "quantization", "scheduler", "max_num_batched_tokens"]
SMALL = {
    "workload.requests": 600,
    "workload.rate": 30,
    "gpus": [{"gpu": "l40s", "price_per_hour": 1}, {"gpu": "h200-sxm", "price_per_hour": 3.5}],
    "search": {
        "tensor_parallel_size": [1, 2],
        "quantization": ["none"],
        "scheduler": ["mb", "eb", "pd"],
        "max_num_batched_tokens": [512, 4096],
        "max_num_seqs": [256],
        "max_gpus": 8,
        "finalists": 2,
    },
}
ONE = {
    f"search.{key}": [value] for key, value in (("tensor_parallel_size", 1), ("max_num_batched_tokens", 4096))
}
ONE |= {"search.scheduler": ["mb"]}


def plan(changes=None, **options):
    results = hwbed.run("capacity-plan", overrides=SMALL | (changes or {}), **options)
    assert results.ok, results.failures
    return results


@pytest.fixture
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "charts", lambda *_: [])


@pytest.mark.parametrize(
    ("targets", "stops_early"),
    [
        ({"p99_ttft_ms": 1500, "p99_tpot_ms": 80}, True),
        # ITL stops no candidate, and p90 would need four in five of the first eighth to be late already.
        ({"p90_e2el_ms": 3000, "p99_itl_ms": 30}, False),
    ],
)
def test_the_search_agrees_with_enumeration(targets, stops_early, no_figures):
    searched, listed = (
        plan({"targets": targets, "workload.requests": 2400, "search.exhaustive": each})
        for each in (False, True)
    )
    tried, everything = searched.tables["candidates"], listed.tables["candidates"]
    assert len(everything) == 2 * 2 * (8 + 8 + 7 + 4 + 4 + 3) and len(tried) < 0.75 * len(everything)
    assert (searched.summary["candidates_stopped_early"][0] > 0) == stops_early
    assert listed.summary["candidates_stopped_early"][0] == 0
    meeting = everything.query("meets_targets")
    best = searched.summary.iloc[0]
    assert best["cost_per_hour"] == meeting["cost_per_hour"].min()
    assert best[[*SHAPE, "replicas", "strain"]].equals(listed.summary.iloc[0][[*SHAPE, "replicas", "strain"]])
    fewest = [
        table[table["meets_targets"] & (table["cost_per_hour"] <= 1.5 * best["cost_per_hour"])]
        .groupby(SHAPE)["replicas"]
        .min()
        for table in (tried, everything)
    ]
    assert fewest[0].equals(fewest[1]) and len(fewest[0]) > 2


def test_no_candidate_is_stopped_early_that_would_have_met_its_targets():
    keys = {
        "model": "qwen3-8b",
        "gpus": SMALL["gpus"],
        "search": SMALL["search"],
        "targets": {"p99_ttft_ms": 1},
    }
    workload = {
        "input_tokens": 900,
        "output_tokens": 40,
        "phases": [{"requests": 30, "rate": 40}, {"requests": 270, "rate": 2}],
    }
    settings = Plan.model_validate(keys | {"workload": workload})
    trials = Trials(*[settings.workload.traffic(Context())] * 2)
    for shape in settings.shapes()[0][::3]:
        for name in ("p99_ttft_ms", "p95_tpot_ms", "p97.5_e2el_ms"):
            value = reached(shape.at(2).serve(trials.traffic), {name: 1})[name]
            aimed = [
                replace(shape, serving=shape.serving.model_copy(update={"targets": {name: value * share}}))
                for share in (1, 0.8)
            ]
            assert not trials.fails_early(aimed[0], 2)
            trials.fails_early(aimed[1], 2)
    assert len(trials.stopped) > 12  # of 24, at a fifth less


def test_a_bracket_finds_every_threshold_in_few_tries():
    for needed in range(1, 40):
        bracket, tries = Bracket(0, 33), 0
        while replicas := bracket.next():
            bracket.tell(replicas, replicas >= needed)
            tries += 1
        assert bracket.enough == (needed if needed <= 33 else None) and tries <= 10


def test_the_winner_runs_from_anywhere_with_the_users_own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [f"{600 + n % 7 * 90},{20 + n % 50},{n / 20},{n % 3}" for n in range(300)]
    Path("trace.csv").write_text(
        "\n".join(["input_tokens,output_tokens,arrival_s,hash_ids", *rows, "5,0,16,0"])
    )
    Path("my model").mkdir()
    Path("my model/config.json").write_text(json.dumps(shipped_config("qwen3-8b")))
    changes = {
        "workload": {"trace": "trace.csv", "speedup": 2},
        "model": "my model",
        "gpus": [{"gpu": {"base": "l40s", "memory_bandwidth_gb_s": 1500}, "price_per_hour": 2}],
        "search.scheduler": [PATIENT],
        "search.quantization": ["mixfp4"],
    }
    overrides = {key: value for key, value in SMALL.items() if not key.startswith("workload")} | ONE | changes
    planned = hwbed.run("capacity-plan", overrides=overrides, out="out")
    assert planned.ok and {chart.name for chart in planned.charts} == {"frontier", "finalists"}
    assert "not in stock vLLM" in planned.conclusion and "example" not in planned.conclusion
    assert planned.conclusion.startswith("1 of 301 requests fail on any deployment")
    monkeypatch.chdir("out")
    best, again = planned.summary.iloc[0], hwbed.run("winner.yaml").summary.iloc[0]
    for name in ("p99_ttft_ms", "p99_tpot_ms", "request_goodput"):
        assert best[name] == again[name]
    assert again["meets_targets"] and again["prefix_hit_rate"] > 0.5 and again["failed"] == 1
    tokens = again["total_input_tokens"] + again["total_output_tokens"]
    assert best["cost_per_million_tokens"] == pytest.approx(
        2 * best["replicas"] * again["duration"] / 3600 / tokens * 1e6
    )
    script = Path("vllm-serve.sh").read_text()
    assert "MixFP4 is not in stock vLLM" in script and "patient.py:decide is not in stock vLLM" in script
    words = shlex.split(script.replace("\\\n", ""), comments=True)
    assert words[:3] == ["vllm", "serve", str(tmp_path.resolve() / "my model")]
    assert "--enable-prefix-caching" in words and "--quantization" not in words


def test_verdicts_follow_the_band(no_figures):
    """Alone on the server, a request's latency is in proportion to the step times."""
    quiet = ONE | {
        "workload.rate": 0.001,
        "workload.requests": 20,
        "search.max_gpus": 1,
        "gpus": SMALL["gpus"][:1],
    }
    first = plan(quiet | {"targets": {"median_tpot_ms": 1000}}).summary.iloc[0]
    tpot, stretch = first["median_tpot_ms"], 1 + first["throughput_band"]
    assert first["strain_if_slow"] / first["strain"] == pytest.approx(stretch, rel=1e-4)
    cases = {
        "safe": [1.01 * stretch],
        "marginal": [0.99 * stretch, 1.01 / stretch],
        "failing": [0.99 / stretch],
    }
    for verdict, shares in cases.items():
        for share in shares:
            results = plan(quiet | {"targets": {"median_tpot_ms": share * tpot}})
            assert results.summary["verdict"][0] == verdict
            assert ("winner.yaml" in results.files) == (share > 1)


def test_the_sustainable_rate_and_the_safe_size_are_the_edges(no_figures, tmp_path):
    changes = {"gpus": SMALL["gpus"][:1], "search.max_gpus": 32, "targets": {"p99_tpot_ms": 50}}
    results = plan(ONE | changes, out=tmp_path)
    best = results.summary.iloc[0]
    rates = [30 * best["sustainable_rate"] / best["offered_rate"] * share for share in (1, 1.1)]
    swept = hwbed.run(tmp_path / "winner.yaml", overrides={"sweep.workload.rate": rates})
    assert swept.summary["meets_targets"].tolist() == [True, False]
    assert best["verdict"] == "marginal" and best["safe_cost_per_hour"] > best["cost_per_hour"]
    safest = results.tables["finalist_details"].sort_values("safe_cost_per_hour").iloc[0]
    assert safest["safe_deployment"] in results.conclusion


def test_with_no_winner_it_names_the_target_that_binds():
    results = plan(ONE | {"targets": {"p99_ttft_ms": 5000, "p99_tpot_ms": 3}})
    closest = results.tables["candidates"]["p99_tpot_ms"].min()
    assert "No candidate reaches the p99 TPOT." in results.conclusion and not results.files
    assert f"{closest:.3g} ms against 3: {closest / 3 - 1:.0%} over" in results.conclusion


def test_a_server_that_refuses_long_requests_does_not_win(no_figures):
    small = {"gpu": {"base": "l40s", "memory_gb": 18.5, "name": "small"}, "price_per_hour": 0.1}
    changes = {"workload.input_tokens": {"uniform": [10, 9000]}, "workload.rate": 1, "workload.requests": 50}
    changes |= {"targets": {"p99_ttft_ms": 1e6}, "search.max_num_seqs": [16]}
    tiny = {"gpu": {"base": "l40s", "memory_gb": 8, "name": "tiny"}, "price_per_hour": 0.1}
    results = plan(ONE | changes | {"gpus": [tiny, small, SMALL["gpus"][0]]})
    assert (
        results.summary["gpu"][0] == "l40s"
        and "tiny is left out: qwen3-8b does not fit" in results.warnings[0]
    )
    assert results.tables["candidates"].query("gpu == 'small'")["binding"].tolist() == ["refused requests"]
    assert "None has the KV memory" in plan(ONE | changes | {"gpus": [small]}).conclusion


def test_a_fleet_that_cannot_keep_up_does_not_win_on_tpot_alone(no_figures):
    changes = ONE | {"targets": {"p99_tpot_ms": 500}, "search.max_num_seqs": [32], "gpus": SMALL["gpus"][1:]}
    results = plan(changes)
    best, lone = results.summary.iloc[0], results.tables["candidates"].iloc[0]
    assert lone["replicas"] == 1 and lone["p99_tpot_ms"] < 500 and lone["binding"] == "overload"
    assert best["replicas"] > 1 and best["sustainable_rate"] >= best["offered_rate"]
    assert "pass only because the traffic ends" in plan(changes | {"search.max_gpus": 1}).conclusion


def test_a_sweep_plans_each_point(no_figures):
    plans = plan(ONE | {"sweep.workload.rate": [2, 60]}).overview["plans"]
    assert pd.Series(plans["cost/h"]).is_monotonic_increasing and plans["deployment"].nunique() == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": {"p99_ttft": 5}}, "unknown target"),
        ({"targets": {}}, "at least 1"),
        ({"targets.p99_ttft_ms": -1}, "greater than 0"),
        ({"workload.rate": None}, "needs arrival times"),
        ({"workload.rate": None, "workload.concurrency": 4}, "needs arrival times"),
        ({"workload.input_tokens": 10**6}, "over the model's limit"),
        ({"engine.max_num_seqs": 8}, "Set search.max_num_seqs"),
        ({"gpus": [{"gpu": "l40s"}]}, "price_per_hour"),
        ({"gpus": SMALL["gpus"][:1] * 2}, "listed twice"),
        ({"model": "llama-3.1-70b", "gpus": SMALL["gpus"][:1]}, "nothing can be deployed.*does not fit"),
        ({"router": "prefix-aware", "engine.enable_prefix_caching": False}, "enable_prefix_caching is off"),
        ({"search.scheduler": [{"name": "pd", "prefill": {"gpu": "l40s"}}]}, "both pools the same"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=message):
        plan(changes)
