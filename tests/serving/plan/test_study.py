"""A plan's answer, the files that it writes, and what it refuses."""

import json
import shlex
from pathlib import Path

import pytest
from checkout import ROOT
from small_plans import H200, L40S, ONE, plan

import hwbed
from hwbed import InputError
from hwbed.core.models.catalog import shipped_config

PATIENT = f"{ROOT}/examples/policies/patient.py:decide"


def test_the_card_has_the_costs_in_the_users_currency(tmp_path):
    results = plan(currency="EUR", out=tmp_path)
    best, again = results.summary.iloc[0], hwbed.run(tmp_path / "winner.yaml").summary.iloc[0]
    hour = {"l40s": 1, "h200-sxm": 3.5}[best["gpu"]] * best["gpus_in_all"]
    tokens = again["total_input_tokens"] + again["total_output_tokens"]
    amounts = [results.card[name].split() for name in ("An hour", "A month", "A million tokens")]
    assert [float(number.replace(",", "")) for number, _ in amounts] == pytest.approx(
        [hour, 730 * hour, hour * again["duration"] / 3600 / tokens * 1e6], rel=0.005
    )
    assert {currency for _, currency in amounts} == {"EUR"}
    assert results.card["GPUs in all"] == str(best["gpus_in_all"])
    assert results.card["Chance of meeting the targets"] in results.headline


def test_every_finalist_has_a_scenario_that_gives_its_figures_and_a_script(tmp_path):
    details = plan(out=tmp_path).tables["finalist_details"]
    assert len(details) > 1
    for place, row in enumerate(details.to_dict("records"), start=1):
        again = hwbed.run(tmp_path / (f"finalists/{place}.yaml" if place > 1 else "winner.yaml")).summary
        assert again["p99_ttft_ms"][0] == pytest.approx(row["p99_ttft_ms"], rel=0.02)
        assert row["gpu"] in (tmp_path / row["script"]).read_text()


def test_the_winner_runs_from_anywhere_with_the_users_own_files(tmp_path, monkeypatch, drawn):
    monkeypatch.chdir(tmp_path)
    rows = [f"{600 + n % 7 * 90},{20 + n % 50},{n / 20},{n % 3}" for n in range(300)]
    Path("trace.csv").write_text(
        "\n".join(["input_tokens,output_tokens,arrival_s,hash_ids", *rows, "5,0,16,0"])
    )
    Path("my model").mkdir()
    Path("my model/config.json").write_text(json.dumps(shipped_config("qwen3-8b")))
    planned = plan(
        workload={"trace": "trace.csv", "speedup": 2},
        model="my model",
        gpus=[{"gpu": {"base": "l40s", "memory_bandwidth_gb_s": 1500}, "price_per_hour": 2}],
        search=ONE | {"scheduler": [PATIENT], "quantization": ["mixfp4"]},
        out="out",
    )
    assert {chart.name for chart in planned.charts} == {"frontier", "finalists"}
    assert "not in stock vLLM" in planned.conclusion and "example" not in planned.card["An hour"]
    assert planned.conclusion.startswith("1 of 301 requests fail on any deployment")
    monkeypatch.chdir("out")
    best, again = planned.summary.iloc[0], hwbed.run("winner.yaml").summary.iloc[0]
    for name in ("p99_ttft_ms", "p99_tpot_ms", "request_goodput"):
        assert best[name] == again[name]
    assert again["meets_targets"] and again["prefix_hit_rate"] > 0.5 and again["failed"] == 1
    script = Path("vllm-serve.sh").read_text()
    assert "MixFP4 is not in stock vLLM" in script and "patient.py:decide is not in stock vLLM" in script
    words = shlex.split(script.replace("\\\n", ""), comments=True)
    assert words[:3] == ["vllm", "serve", str(tmp_path.resolve() / "my model")]
    assert "--enable-prefix-caching" in words and "--quantization" not in words


def test_a_winner_with_conversations_and_a_draft_model_runs_again():
    speculation = {"method": "draft_model", "model": "qwen3-0.6b", "num_speculative_tokens": 2}
    workload = {"requests": 60, "input_tokens": 900, "output_tokens": 20, "rate": 2}
    workload["conversation"] = {"turns": 3, "think_s": {"exponential": 0.5}}
    results = plan(engine={"speculative_config": speculation}, workload=workload, gpus=[H200])
    assert results.claims.query("statement.str.startswith('winner.yaml')")["verdict"].tolist() == ["holds"]
    assert results.summary["offered_rate"][0] == pytest.approx(2 * 3, rel=0.15)
    assert '"model": "Qwen/Qwen3-0.6B"' in results.files["vllm-serve.sh"].decode()


def test_with_no_winner_it_names_the_target_that_binds(drawn):
    results = plan(targets={"p99_ttft_ms": 5000, "p99_tpot_ms": 3})
    closest = results.tables["candidates"]["p99_tpot_ms"].min()
    assert results.headline == "No deployment of up to 64 GPUs is likely to meet your targets."
    assert "No candidate reaches the p99 TPOT." in results.conclusion and not results.files
    assert f"{closest:.3g} ms against 3: {closest / 3 - 1:.0%} over" in results.conclusion


def test_a_server_that_refuses_long_requests_does_not_win():
    small = {"gpu": {"base": "l40s", "memory_gb": 18.5, "name": "small"}, "price_per_hour": 0.1}
    tiny = {"gpu": {"base": "l40s", "memory_gb": 8, "name": "tiny"}, "price_per_hour": 0.1}
    changes = {"workload.input_tokens": {"uniform": [10, 9000]}, "workload.rate": 1, "workload.requests": 50}
    changes |= {"targets": {"p99_ttft_ms": 1e6}, "search.max_num_seqs": [16]}
    results = plan(changes, gpus=[tiny, small, L40S])
    assert results.summary["gpu"][0] == "l40s"
    assert "tiny is left out: qwen3-8b does not fit" in results.warnings[0]
    assert set(results.tables["candidates"].query("gpu == 'small'")["binding"]) == {"refused requests"}
    assert "None has the KV memory" in plan(changes, gpus=[small]).conclusion


def test_a_fleet_that_cannot_keep_up_does_not_win_on_tpot_alone():
    changes = {"targets": {"p99_tpot_ms": 500}, "search.max_num_seqs": [16], "gpus": [H200]}
    lone, best = plan(changes | {"search.max_gpus": 1}), plan(changes).summary.iloc[0]
    assert lone.summary["p99_tpot_ms"][0] < 500 and not lone.summary["meets_targets"][0]
    assert "pass only because the traffic ends" in lone.conclusion
    assert best["replicas"] > 1 and best["sustainable_rate"] >= best["offered_rate"]


def test_a_sweep_plans_each_point():
    plans = plan({"sweep.workload.rate": [2, 60]}).overview["plans"]
    assert plans["cost/h"].is_monotonic_increasing and plans["deployment"].nunique() == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"targets": {"p99_ttft": 5}}, "unknown target"),
        ({"targets": {}}, "at least 1"),
        ({"targets.p99_ttft_ms": -1}, "greater than 0"),
        ({"workload.rate": None}, "needs arrival times"),
        ({"workload.rate": None, "workload.concurrency": 4}, "needs arrival times"),
        ({"workload.input_tokens": 10**6}, "over the model's limit"),
        ({"engine.max_num_seqs": 8}, "search.max_num_seqs is given too"),
        ({"gpus": [{"gpu": "l40s"}]}, "price_per_hour"),
        ({"gpus": [L40S] * 2}, "listed twice"),
        ({"model": "llama-3.1-70b", "gpus": [L40S]}, "nothing can be deployed.*does not fit"),
        ({"router": "prefix-aware", "engine.enable_prefix_caching": False}, "enable_prefix_caching is off"),
        ({"search.scheduler": [{"name": "pd", "prefill": {"gpu": "l40s"}}]}, "both pools the same"),
        ({"confidence": 90}, "confidence"),
        ({"hourly_load": [1, 2]}, "at least 24"),
        ({"hourly_load": [0] * 24}, "every hour is 0"),
        ({"startup_minutes": 5}, "give `hourly_load`"),
    ],
)
def test_bad_input(changes, message):
    with pytest.raises(InputError, match=f"(?i){message}"):
        plan(changes)
