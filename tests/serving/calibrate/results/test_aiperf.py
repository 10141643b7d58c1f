"""AIPerf's and GenAI-Perf's summaries, in the layouts of several releases."""

import json

import numpy as np
import pytest

import hwbed
from hwbed import InputError

NAME = "profile_export_aiperf.json"
METRICS = {
    "request_throughput": {"unit": "requests/sec", "avg": 4.0},
    "request_count": {"unit": "requests", "avg": 200.0},
    "request_latency": {"unit": "sec", "avg": 1.1},
    "time_to_first_token": {"unit": "ms", "avg": 110.0, "p50": 90.0, "p99": 300.0},
    "inter_token_latency": {"unit": "ms", "avg": 10.0},
    "input_sequence_length": {"unit": "tokens", "avg": 550.0, "min": 300, "p50": 500, "max": 1000},
    "output_sequence_length": {"unit": "tokens", "avg": 100.0, "min": 100, "max": 100},
}
MEASURED = {
    "request_throughput": 4,
    "mean_e2el_ms": 1100,
    "mean_ttft_ms": 110,
    "p99_ttft_ms": 300,
    "mean_tpot_ms": 10,
}
MODEL = "Qwen/Qwen3-8B"
WARM_UP = {"name": "warmup", "type": "concurrency", "concurrency": 1}


def loadgen(**keys):
    return METRICS | {"input_config": {"endpoint": {"model_names": [MODEL]}, "loadgen": keys}}


def phases(*each):
    return METRICS | {"input_config": {"models": {"items": [{"name": MODEL}]}, "phases": [WARM_UP, *each]}}


def genai_perf(endpoint, **stimulus):
    config = {"model_names": [MODEL], "endpoint": endpoint, "perf_analyzer": {"stimulus": stimulus}}
    return METRICS | {"input_config": config}


def first_release():
    records = {key.replace("time_to_first_token", "ttft"): value for key, value in METRICS.items()}
    return {"records": records, "input_config": loadgen(concurrency=5)["input_config"]}


@pytest.mark.parametrize(
    "record",
    [
        first_release(),
        loadgen(concurrency=5, warmup_concurrency=1),
        phases({"name": "profiling", "type": "concurrency", "concurrency": 5}),
        genai_perf({"type": "chat", "backend": "tensorrtllm"}, concurrency=5),
        METRICS
        | {
            "input_config": {
                "model": [MODEL],
                "service_kind": "openai",
                "endpoint": "v1/chat",
                "concurrency": 5,
            }
        },
    ],
)
def test_every_layout_gives_the_same_run(read, record):
    (result,) = read(record)
    assert result.measured == pytest.approx(MEASURED)
    assert (result.model_id, result.stack, set(result.traffic.concurrency)) == (MODEL, None, {5})
    inputs = result.traffic.input_tokens
    assert (len(inputs), inputs.mean(), inputs.min(), inputs.max()) == (200, 550, 300, 1000)


@pytest.mark.parametrize(
    ("record", "variation"),
    [
        (loadgen(request_rate=4), 1),
        (loadgen(request_rate=4, concurrency=100, request_rate_mode="constant"), 0),
        (loadgen(request_rate=4, arrival_pattern="gamma", arrival_smoothness=4), 0.5),
        (phases({"name": "main", "type": "gamma", "rate": 4, "smoothness": 4}), 0.5),
        (genai_perf({"type": "chat"}, request_rate=4), 0),
    ],
)
def test_a_rate_keeps_its_pattern(read, record, variation):
    gaps = np.diff(read(record)[0].traffic.arrival_s)
    assert gaps.mean() == pytest.approx(0.25, rel=0.03)
    assert gaps.std() / gaps.mean() == pytest.approx(variation, rel=0.25, abs=0.01)  # 200 gaps give about 10%


def test_only_triton_says_its_engine(read):
    assert read(genai_perf({"type": "kserve", "backend": "tensorrtllm"}, concurrency=1))[0].stack == "trtllm"


def test_speculation_is_read_without_its_method(read):
    counters = {
        "spec_decode_token_weighted_acceptance_length": 2.2,
        "total_spec_decode_steps": 100,
        "total_draft_tokens": 297,
    }
    (result,) = read(loadgen(concurrency=5) | {key: {"avg": value} for key, value in counters.items()})
    assert result.engine == {"speculative_config": {"acceptance_length": 2.2, "num_speculative_tokens": 3}}


def save_requests(folder, count):
    def line(start_s, tokens, phase="profiling", error=None):
        metadata = {"request_start_ns": (1_760_000_000 + start_s) * 10**9, "benchmark_phase": phase}
        metrics = {"input_sequence_length": {"value": tokens}, "output_sequence_length": {"value": 100}}
        return json.dumps({"metadata": metadata, "metrics": {} if error else metrics, "error": error})

    lines = [line(-5, 9, "warmup"), line(0, 9, error={"code": 500})]
    lines += [line(2 * n, 400 + n) for n in reversed(range(count))]
    (folder / "profile_export.jsonl").write_text("\n".join(lines))


def test_the_requests_beside_a_summary_are_replayed_if_they_are_its_own(read, tmp_path):
    save_requests(tmp_path, 200)
    traffic = read(phases({"name": "profiling", "type": "fixed_schedule"}), name=NAME)[0].traffic
    assert traffic.input_tokens.tolist() == list(range(400, 600))
    assert traffic.arrival_s == pytest.approx(2 * np.arange(200))
    save_requests(tmp_path, 4)
    (result,) = read(loadgen(concurrency=5), name=NAME)
    assert len(result.traffic) == 200
    assert "another run's" in result.notes[0]


def test_clients_that_pause_between_turns_are_no_closed_loop(read, tmp_path):
    assert "idle over half" in read(loadgen(concurrency=10), name=NAME)[0].notes[-1]
    save_requests(tmp_path, 200)
    assert read(loadgen(concurrency=10), name=NAME)[0].traffic.concurrency is None
    assert read(loadgen(concurrency=5), name=NAME)[0].traffic.concurrency[0] == 5


def test_a_folder_of_artifacts_is_one_run(read, tmp_path):
    read(loadgen(concurrency=5), name=NAME)
    save_requests(tmp_path, 200)
    (tmp_path / "inputs.json").write_text('{"data": [{"session_id": "a", "payloads": []}]}')
    (tmp_path / "server_metrics_export.json").write_text('{"aiperf_version": "0.5.0", "metrics": {}}')
    (tmp_path / "profile_export_aiperf.csv").write_text(
        "Metric,avg,min\nTTFT (ms),1,1\n\nMetric,Value\nCount,2\n"
    )
    results = hwbed.run("accuracy", overrides={"runs": [tmp_path], "gpu": "h100-sxm"})
    assert results.tables["runs"]["measured_mean_tpot"].tolist() == [10]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (loadgen(concurrency=5, concurrency_ramp_duration=30), "--export-level records"),
        (phases(*({"name": "step", "type": "poisson", "rate": rate} for rate in (1, 2))), "--export-level"),
        (loadgen(concurrency=5) | {"output_sequence_length": None}, "needs output_sequence_length"),
        (loadgen(concurrency=5) | {"request_latency": {"unit": "min", "avg": 1}}, "request_latency.unit"),
        (METRICS, "needs input_config"),
        ({"input_config": {}, "error_request_count": {"avg": 9}}, "no request completed"),
        ({"metadata": {"request_start_ns": 1}}, "read with its profile_export_aiperf.json"),
    ],
)
def test_what_is_missing_is_named(read, record, message):
    with pytest.raises(InputError, match=message):
        read(record)
