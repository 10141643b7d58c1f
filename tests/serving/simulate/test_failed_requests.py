"""A request that fails misses its target, and the headline counts it."""

import numpy as np
import pandas as pd
import pytest

import hwbed

SERVER = {"model": "qwen3-8b", "engine": {"max_model_len": 2048}}
LOOSE = {"p99_ttft_ms": 10_000}


def workload(tmp_path, failing, inputs=None):
    inputs = np.full(1000, 100) if inputs is None else inputs
    inputs[np.linspace(0, 999, failing).astype(int)] = 5000
    frame = pd.DataFrame({"arrival_s": np.arange(1000) * 0.5, "input_tokens": inputs, "output_tokens": 4})
    frame.to_csv(tmp_path / "trace.csv", index=False)
    return {"trace": tmp_path / "trace.csv"}


def serve(workload, targets, **keys):
    return hwbed.run(
        {"study": "serving", "gpu": "h100-sxm", **SERVER, "workload": workload, "targets": targets} | keys
    )


@pytest.mark.parametrize(
    ("failing", "target", "meets"),
    [
        (891, "p99_ttft_ms", False),
        (891, "median_tpot_ms", False),
        (11, "p99_itl_ms", False),
        (10, "p99_ttft_ms", True),
        (400, "median_e2el_ms", True),
        (1, "mean_ttft_ms", False),
    ],
)
def test_failures_count_against_each_target(failing, target, meets, tmp_path):
    results = serve(workload(tmp_path, failing), {target: 10_000})
    assert results.summary["meets_targets"].tolist() == [meets]
    assert results.conclusion.startswith(f"{failing} of 1,000 requests failed")
    assert ("It meets the targets" in results.conclusion) == meets


def test_failures_and_late_requests_share_one_allowance(tmp_path):
    inputs = np.where(np.arange(1000) % 14 == 1, 2000, 50)  # 7% are slow to start.
    served = serve(workload(tmp_path, 50, inputs), LOOSE).summary.iloc[0]
    limit = (served["median_ttft_ms"] + served["p99_ttft_ms"]) / 2
    row = serve(workload(tmp_path, 50, inputs), {"p90_ttft_ms": limit}).summary.iloc[0]
    assert row["p90_ttft_ms"] < limit and not row["meets_targets"]


def test_a_sweeps_headline_gives_the_worst(tmp_path):
    results = serve(workload(tmp_path, 30), LOOSE, sweep={"engine.max_model_len": [2048, 8192]})
    assert results.conclusion.startswith("In 1 of 2 runs, up to 30 of 1,000 requests failed")
    assert "met in 1 of 2 cells" in results.conclusion


@pytest.mark.parametrize(("failing", "has_winner"), [(891, False), (5, True)])
def test_a_plan_counts_them_too(failing, has_winner, tmp_path):
    plan = {"study": "plan", **SERVER, "workload": workload(tmp_path, failing), "targets": LOOSE}
    results = hwbed.run(
        plan | {"gpus": [{"gpu": "h100-sxm", "price_per_hour": 3}], "search": {"max_gpus": 2}}
    )
    assert results.ok and results.conclusion.startswith(f"{failing} of 1,000 requests fail")
    assert ("winner.yaml" in results.files, results.summary["meets_targets"][0]) == (has_winner, has_winner)
    assert ("engine.max_model_len" in results.conclusion) != has_winner
