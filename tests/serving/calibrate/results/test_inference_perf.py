"""inference-perf's reports of stages, with the configuration beside them."""

import numpy as np
import pytest

from hwbed import InputError

SUMMARY = "summary_lifecycle_metrics.json"


def report(load, times=(), **successes):
    latency = {
        "request_latency": {"mean": 1.03},
        "time_to_first_token": {"mean": 0.03, "p99": 0.08},
        "time_per_output_token": {"mean": 0.01},
        "inter_token_latency": {"mean": 0.01},
        "normalized_time_per_output_token": {"mean": 0.0102},
    } | {key: {"mean": seconds} for key, seconds in dict(times).items()}
    done = {
        "count": 400,
        "latency": latency,
        "throughput": {"requests_per_sec": 7.8, "output_tokens_per_sec": 7.8 * 101},
        "prompt_len": {"mean": 700, "min": 10, "median": 600, "p90": 1400, "p99.9": 1990, "max": 2000},
        "output_len": {"mean": 101, "min": 101, "max": 101},
    }
    return {"load_summary": {"count": 400} | load, "successes": done | successes, "failures": {"count": 0}}


def configure(folder, load):
    (folder / "config.yaml").write_text(f"load: {load}\nserver: {{type: sglang, model_name: Qwen/Qwen3-8B}}")


def test_a_stage_at_a_constant_rate_has_exponential_gaps(read, tmp_path):
    configure(tmp_path, "{type: constant, stages: [{rate: 8}]}")
    (result,) = read(report({"requested_rate": 8}), name="stage_0_lifecycle_metrics.json")
    assert result.measured == pytest.approx(
        {
            "request_throughput": 7.8,
            "mean_ttft_ms": 30,
            "p99_ttft_ms": 80,
            "mean_tpot_ms": 10,
            "mean_e2el_ms": 1030,
        }
    )
    assert (result.model_id, result.stack, result.stack_is_presumed) == ("Qwen/Qwen3-8B", "sglang", True)
    gaps = np.diff(result.traffic.arrival_s)
    assert (gaps.mean(), gaps.std()) == pytest.approx((1 / 8, 1 / 8), rel=0.2)  # 400 gaps give about 7%
    assert np.percentile(result.traffic.input_tokens, [50, 90]) == pytest.approx([600, 1400], rel=0.02)


def test_a_concurrent_stage_ignores_its_made_up_rate(read, tmp_path):
    assert read(report({"requested_rate": 400, "concurrency": 8}))[0].traffic.concurrency[0] == 8
    configure(tmp_path, "{type: concurrent, stages: [{concurrency_level: 2}, {concurrency_level: 16}]}")
    (result,) = read(report({"requested_rate": 400}), name="stage_1_lifecycle_metrics.json")
    assert result.traffic.concurrency[0] == 16


def test_requests_that_waited_for_a_client_make_a_closed_loop(read):
    (result,) = read(report({"requested_rate": 50, "schedule_delay": {"mean": 20}}))
    assert result.traffic.concurrency[0] == 8


def test_a_summary_gives_way_to_its_stages(read):
    for number, rate in ((10, 4), (2, 8)):
        read(report({"requested_rate": rate}), name=f"stage_{number}_lifecycle_metrics.json")
    assert [each.traffic.arrival_s[-1] for each in read(report({}), name=SUMMARY)] == pytest.approx([50, 100])
    assert read(report({}), name=SUMMARY, in_folder=True) == []


def test_a_summary_alone_is_one_stage_unless_it_is_known_to_mix_several(read, tmp_path):
    (result,) = read(report({}), name=SUMMARY)
    assert result.traffic.arrival_s[-1] == pytest.approx(400 / 7.8)
    assert "no load_summary.requested_rate" in result.notes[-1]
    configure(tmp_path, "{stages: [{rate: 1}, {rate: 20}]}")
    with pytest.raises(InputError, match=r"2 stages.*per_stage: true"):
        read(report({}), name=SUMMARY)


@pytest.mark.parametrize(
    "record",
    [
        report({}, {"time_per_output_token": 0.025, "inter_token_latency": 0.025}),
        report({}, {"inter_token_latency": 0.025}),
        report(
            {},
            {"time_per_output_token": 0.008, "inter_token_latency": 0.008},
            output_len={"mean": 126},
            output_tokens={"mean": 101, "min": 101, "max": 101},
            throughput={"requests_per_sec": 1, "output_tokens_per_sec": 126},
        ),
    ],
    ids=["over chunks", "over tokens", "over the client's count"],
)
def test_tpot_is_over_the_servers_tokens(read, record):
    assert read(record)[0].measured["mean_tpot_ms"] == pytest.approx(10)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (report({}, prompt_len=None), "needs successes.prompt_len.mean"),
        ([{"start_time": 0, "end_time": 1, "info": {}, "error": None}], "Give stage_N"),
        (report({}, count=0), "no request completed"),
        ({"load_summary": {}, "successes": {"count": 9}}, "Prometheus"),
    ],
)
def test_what_is_missing_is_named(read, record, message):
    with pytest.raises(InputError, match=message):
        read(record)


def test_a_report_with_no_load_names_what_a_fit_needs(read):
    assert "successes.throughput.requests_per_sec" in read(report({}, throughput=None))[0].not_for_fits
