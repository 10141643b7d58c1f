import pytest

import hwbed

BASE = {
    "study": "serving",
    "gpu": "h200-sxm",
    "model": "qwen3-8b",
    "workload": {
        "requests": 3000,
        "input_tokens": {"uniform": [256, 768]},
        "output_tokens": {"geometric": 128},
    },
}


def run(**overrides):
    return hwbed.run(BASE, overrides={key.replace("__", "."): value for key, value in overrides.items()})


@pytest.mark.parametrize("scheduler", ["mb", "eb", {"name": "eb", "theta": 0.8}])
def test_overload_is_flagged_exactly_where_latency_depends_on_the_length(scheduler):
    sweep = {"workload.rate": [5, 35, 60], "workload.requests": [10_000, 40_000]}
    results = run(scheduler=scheduler, sweep=sweep)
    delays = results.summary.pivot(index="workload.rate", columns="workload.requests", values="p99_e2el_ms")
    assert (delays[40_000] > 1.5 * delays[10_000]).tolist() == [False, False, True]
    assert results.summary["overloaded"].tolist() == [False] * 4 + [True] * 2
    (overloaded,) = (text for text in results.warnings if "within the error band" not in text)
    assert "Overloaded: 60 requests arrive a second" in overloaded
    cells = results.summary[~results.summary["overloaded"]]
    is_near = cells["workload.rate"] * (1 + cells["throughput_band"]) >= cells["saturated_request_throughput"]
    assert len(results.warnings) == 1 + is_near.any()
    capacity, reached = results.summary.iloc[-1][["saturated_request_throughput", "request_throughput"]]
    assert capacity == pytest.approx(reached, rel=0.04)


def test_a_peak_that_the_mean_rate_hides_is_flagged():
    results = run(workload__phases=[{"rate": 100, "requests": 6000}, {"rate": 5}])
    assert "Overloaded at its peaks" in results.warnings[0]
    assert "is overloaded" in results.conclusion


def test_a_short_peak_in_a_long_quiet_run_is_flagged():
    phases = [{"rate": 1, "requests": 10_000}, {"rate": 100}, {"rate": 1}]
    assert run(workload__phases=phases).summary["overloaded"][0]


def test_thrashing_is_pointed_out_with_its_remedy():
    long = {"workload__input_tokens": 30_000, "workload__requests": 200, "workload__concurrency": 40}
    long |= {"stack": "vllm-2025-12", "engine__enable_prefix_caching": False}
    assert any("scheduler_reserve_full_isl: true" in warning for warning in run(**long).warnings)
    assert not any(
        "preemption" in line for line in run(**long, engine__scheduler_reserve_full_isl=True).warnings
    )


def test_traffic_with_no_pace_is_flagged():
    assert "every request arrives at once" in run().warnings[0]


def test_failed_requests_warn_and_do_not_fail_the_run():
    results = run(workload__rate=5, engine__max_model_len=700)
    row = results.summary.iloc[0]
    assert results.ok
    assert row["failed"] == 3000 - row["completed"] > 0
    assert f"{row['failed']:,} of 3,000 requests failed" in results.warnings[0]


@pytest.mark.parametrize(("outputs", "words"), [(0, "No request could be served"), (1, "p99 TTFT")])
def test_degenerate_workloads_still_get_a_report(tmp_path, outputs, words):
    changes = {"workload.output_tokens": outputs, "workload.requests": 3, "sweep.workload.rate": [1, 2]}
    results = hwbed.run(BASE, overrides=changes, out=tmp_path)
    assert results.ok
    assert words in results.conclusion
    assert "nan" not in results.conclusion


def test_both_backends_give_the_same_row():
    rows = run(
        workload__requests=200, workload__concurrency=20, scheduler="eb+", sweep__backend=["numba", "simpy"]
    ).summary
    assert rows.drop(columns="backend").duplicated().tolist() == [False, True]


def test_a_sweep_marks_where_the_winner_changes():
    results = hwbed.run("batching-clients")
    change = results.overview["winner_changes"].query("metric == 'total_token_throughput'").iloc[-1]
    assert (change["setting"], change["from"], change["to"]) == ("gpu = rtx-pro-6000-server", "mb", "eb")
    assert 32 < change["at"] < 512
    assert [chart.name for chart in results.charts] == [
        "sweep_workload_concurrency",
        "latency",
        "load",
        "step_parts",
        "memory",
    ]
    marks = [text for axes in results.charts[0].figure.axes for text in axes.texts]
    assert len(marks) == len(results.overview["winner_changes"])
    assert results.summary["total_output_tokens"].nunique() == 1  # Every cell saw the same requests.
