"""GuideLLM's reports, before and after 0.4 moved their settings."""

import numpy as np
import pytest

from hwbed import InputError


def statistics(mean, count=40, **more):
    return {"successful": {"mean": mean, "min": mean, "max": mean, "count": count} | more}


def benchmark(strategy, metrics=(), old=False, **more):
    metrics = {
        "requests_per_second": statistics(2),
        "request_latency": statistics(1.04),
        "prompt_token_count": statistics(256),
        "output_token_count": statistics(101),
        "time_to_first_token_ms": statistics(40, percentiles={"p99": 70}),
        "time_per_output_token_ms": statistics(10.3),
        "inter_token_latency_ms": statistics(10),
    } | dict(metrics)
    if old:
        settings = {"args": {"strategy": strategy}, "worker": {"backend_model": "Qwen/Qwen3-8B"}}
    else:
        settings = {"config": {"strategy": strategy, "backend": {"model": "Qwen/Qwen3-8B"}}}
    return {"type_": "generative_benchmark", "metrics": metrics} | settings | more


def report(*benchmarks):
    return {"benchmarks": list(benchmarks)}


@pytest.mark.parametrize("old", [True, False])
def test_a_sweep_gives_a_run_for_each_load(read, old):
    strategies = [
        {"type_": "synchronous"},
        {"type_": "throughput", "max_concurrency": None},
        {"type_": "concurrent", "streams": 6},
        {"type_": "constant", "rate": 2},
        {"type_": "poisson", "rate": 2},
    ]
    results = read(report(*(benchmark(each, old=old) for each in strategies)))
    assert [each.traffic.concurrency[0] for each in results[:3]] == [1, 512, 6]
    assert np.diff(results[3].traffic.arrival_s) == pytest.approx(0.5, rel=0.01)
    assert np.diff(results[4].traffic.arrival_s).std() > 0.3
    assert (results[4].label, results[4].model_id) == ("result.json, benchmark 5", "Qwen/Qwen3-8B")
    assert results[0].measured == pytest.approx(
        {
            "request_throughput": 2,
            "mean_ttft_ms": 40,
            "p99_ttft_ms": 70,
            "mean_tpot_ms": 10,
            "mean_e2el_ms": 1040,
        }
    )


def test_an_initial_burst_goes_out_together(read):
    (result,) = read(report(benchmark({"type_": "constant", "rate": 4, "initial_burst": True}, old=True)))
    assert result.traffic.arrival_s[:6] == pytest.approx([0, 0, 0, 0, 0.25, 0.5], abs=0.01)


def request(start_s, tokens, gap_ms):
    times = {"request_start_time": start_s, "request_end_time": start_s + 1}
    return times | {"prompt_tokens": 50, "output_tokens": tokens, "inter_token_latency_ms": gap_ms}


def test_listed_requests_give_vllms_tpot_and_leave_out_the_warm_up(read):
    listed = {"successful": [request(104, 901, 10), request(101, 101, 20), request(90, 5, 99)]}
    metrics = {"inter_token_latency_ms": statistics(11), "request_totals": {"successful": 2, "errored": 1}}
    window = {"start_time": 100, "end_time": 110}
    (result,) = read(report(benchmark({"type_": "poisson", "rate": 2}, metrics, requests=listed, **window)))
    assert result.measured["mean_tpot_ms"] == 15
    assert (result.traffic.output_tokens.tolist(), result.traffic.arrival_s.tolist()) == ([101, 901], [0, 3])
    assert "only 2 of 3" in result.notes[0]


@pytest.mark.parametrize("listed", [True, False])
@pytest.mark.parametrize(("cut_off", "replayed"), [(1, 40), (20, 60)])
def test_requests_cut_off_by_the_end_count_if_they_did_much_of_the_work(read, listed, cut_off, replayed):
    partial = {"incomplete": statistics(50, cut_off)["successful"]}
    metrics = {
        "output_token_count": statistics(101) | partial,
        "request_totals": {"successful": 40, "incomplete": cut_off},
    }
    requests = {"successful": [request(0, 101, 10)] * 40, "incomplete": [request(9, 50, 10)] * cut_off}
    record = benchmark(
        {"type_": "concurrent", "streams": cut_off}, metrics, requests=requests if listed else {}
    )
    (result,) = read(report(record))
    assert result.traffic.output_tokens.tolist() == [101] * 40 + [50] * (replayed - 40)
    assert len(result.traffic) / result.measured["request_throughput"] == pytest.approx(20)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (benchmark({"type_": "Poisson"}), "Did you mean 'poisson'"),
        (benchmark(None), "needs config.strategy"),
        (benchmark({"type_": "constant", "rate": 2, "rampup_duration": 9}), "--sample-requests"),
        (benchmark({"type_": "synchronous"}, {"output_token_count": {}}), "metrics.output_token_count"),
        (benchmark({"type_": "synchronous"}, request_totals={"successful": 0}), "no request completed"),
    ],
)
def test_what_is_missing_is_named(read, record, message):
    with pytest.raises(InputError, match=message):
        read(report(record))
