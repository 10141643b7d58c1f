"""A deployment's chance of meeting its targets, and the choice that rests on it."""

import pandas as pd
import pytest
from checkout import ROOT
from small_plans import H200, L40S, ONE, plan

import hwbed
from hwbed.serving.plan.errors import worse_by

QUIET = {"workload": {"requests": 20, "rate": 0.001, "input_tokens": 500, "output_tokens": 50}}
QUIET |= {"gpus": [L40S], "search": ONE | {"max_gpus": 1}}


@pytest.mark.parametrize("metric", ["throughput", "mean_tpot", "mean_ttft", "p99_tpot", "p99_ttft"])
@pytest.mark.parametrize("level", [0.5, 0.7, 0.9])
def test_real_runs_are_within_a_levels_error_about_as_often_as_it_says(metric, level):
    """Under 100 families are independent, so a share has a standard error of about 0.04."""
    runs = pd.read_csv(ROOT / "serving/accuracy/held_out.csv").query("sampled").dropna(subset=metric)
    worse = runs[metric] if metric == "throughput" else 1 / runs[metric]
    allowed = runs[f"{metric}_band"].map(lambda band: worse_by(band, level, is_tail="p99" in metric))
    assert (worse <= allowed).mean() == pytest.approx(level, abs=0.08)


def test_a_band_leaves_a_twentieth_on_each_side():
    assert [worse_by(0.3, level) for level in (0.05, 0.5, 0.95)] == pytest.approx([1 / 1.3, 1, 1.3])


def test_the_chance_follows_the_band():
    """Alone on the server, a request's TPOT is in proportion to the step times, and every draw is alike."""
    first = plan(targets={"median_tpot_ms": 1000}, **QUIET).summary.iloc[0]
    tpot, band = first["median_tpot_ms"], max(first["throughput_band"], first["mean_tpot_band"])
    for level, verdict in ((0.95, "safe"), (0.9, "safe"), (0.7, "marginal"), (0.5, "marginal")):
        results = plan(targets={"median_tpot_ms": 1.0001 * tpot * worse_by(band, level)}, **QUIET)
        assert results.summary[["chance", "verdict"]].iloc[0].tolist() == [level, verdict]
        assert results.headline.startswith(
            "Rent 1 × l40s" if level >= 0.9 else "Nothing reaches a chance of 90%"
        )
        assert ("settle.sh" in results.files) == (level < 0.9)
    missed = plan(targets={"median_tpot_ms": 0.99 * tpot}, **QUIET)
    assert missed.summary["verdict"][0] == "failing" and missed.summary["chance"][0] < 0.5
    assert not missed.files and not missed.card


def test_a_target_that_one_lucky_draw_meets_is_not_likely():
    """The slowest of 30 prompts sets this percentile, and seed 1's is unusually short."""
    lengths = {"input_tokens": {"lognormal": {"mean": 2000, "sigma": 1}}, "requests": 30}
    keys = QUIET | {"workload": QUIET["workload"] | lengths, "seed": 1}
    serving = {
        "study": "serving",
        "seed": 1,
        "gpu": "l40s",
        "model": "qwen3-8b",
        "workload": keys["workload"],
    }
    slowest = hwbed.run(serving).summary["p99_ttft_ms"][0]
    row = plan(targets={"p99_ttft_ms": 1.02 * slowest}, **keys).summary.iloc[0]
    assert row["meets_targets"] and row["chance"] < 0.5 and row["role"] == "closest"


def test_more_confidence_costs_more_and_the_cheaper_fleet_is_shown():
    results = plan({"sweep.confidence": [0.5, 0.8, 0.95]}, gpus=[L40S])
    summary, details = results.summary, results.tables["finalist_details"]
    assert (summary["chance"] >= summary["confidence"]).all() and summary[
        "cost_per_hour"
    ].is_monotonic_increasing
    might = details.query("confidence == 0.95 and role == 'might work'").iloc[0]
    assert might["cost_per_hour"] == summary["cost_per_hour"][0] < summary["cost_per_hour"][2]
    assert might["verdict"] == "marginal" and 0.5 <= might["chance"] < 0.95


def test_at_one_price_the_safer_fleet_wins():
    slower = {
        "gpu": {"base": "h200-sxm", "name": "slower", "memory_bandwidth_gb_s": 3000},
        "price_per_hour": 3.5,
    }
    changes = {"workload.rate": 2, "targets": {"p99_tpot_ms": 14}, "confidence": 0.5}
    results = plan(changes, gpus=[slower, H200])
    best, other = results.tables["finalist_details"].to_dict("records")
    assert (best["gpu"], other["gpu"]) == ("h200-sxm", "slower")
    assert best["cost_per_hour"] == other["cost_per_hour"] and best["chance"] > other["chance"]


def test_the_headroom_is_the_edge(tmp_path):
    best = plan(gpus=[L40S], targets={"p99_tpot_ms": 50}, out=tmp_path).summary.iloc[0]
    rates = [30 * (1 + best["headroom"]) * share for share in (1, 1.1)]
    swept = hwbed.run(tmp_path / "winner.yaml", overrides={"sweep.workload.rate": rates})
    assert swept.summary["meets_targets"].tolist() == [True, False]
