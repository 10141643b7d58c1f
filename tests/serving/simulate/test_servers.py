"""The `serving` study on large servers: its breakdowns, pools, ranks and pipelines."""

import json

import pandas as pd
import pytest

import hwbed
from hwbed import InputError
from hwbed.serving.simulate import figures

SMALL = {"workload.requests": 200, "workload.input_tokens": 1000, "workload.output_tokens": 30}
CLOSED = {"workload.rate": None, "workload.concurrency": 16}


@pytest.fixture(autouse=True)
def no_latency_figures(monkeypatch):
    monkeypatch.setattr(figures, "charts", lambda *_: [])


def serving(changes):
    results = hwbed.run("serving", overrides=SMALL | changes)
    assert results.ok, results.failures
    return results


def saved(results, name):
    return json.loads(results.files[f"files/0/{name}.json"])


def test_the_parts_add_up_to_the_steps_and_to_the_gpu():
    results = serving({"save": ["timeline"]})
    steps = pd.DataFrame(saved(results, "timeline")["traceEvents"]).query("ph == 'X'")
    decode_s, prefill_s = steps.groupby(steps["name"] != "decode")["dur"].sum() / 1e6
    parts = results.tables["step_parts"]
    assert [parts["decode_s"].sum(), parts["prefill_s"].sum()] == pytest.approx(
        [decode_s, prefill_s], rel=1e-3
    )
    shown = results.overview["step_time_percent"].set_index("steps")
    assert shown.iloc[0, 0] == pytest.approx(100 * decode_s / (decode_s + prefill_s), rel=1e-3)
    assert shown.iloc[:, 1:].sum(axis=1).tolist() == pytest.approx([100, 100]) and "Experts" not in shown
    memory = results.overview["gpu_memory_gib"].set_index("server").loc["h200-sxm"] * 2**30
    assert memory.sum() == pytest.approx(hwbed.load_gpu("h200-sxm").memory_bytes)
    assert memory["KV cache"] == pytest.approx(results.summary["kv_cache_tokens"][0] * 36 * 2 * 8 * 128 * 2)
    assert not any("begin alike" in line for line in results.warnings)


def test_a_sweep_draws_each_different_server_once():
    results = serving({"sweep": {"workload.rate": [1, 2], "gpu": ["h100-sxm", "l40s"]}})
    axes = {chart.name: chart.figure.axes[0] for chart in results.charts}
    assert [text.get_text() for text in axes["memory"].get_yticklabels()] == ["gpu = h100-sxm", "gpu = l40s"]
    assert len(axes["step_parts"].get_yticklabels()) == 2 * (1 + 4)


def test_the_report_names_the_engine_and_what_was_assumed():
    speculation = {"method": "eagle3", "num_speculative_tokens": 2}
    changes = {"gpu": {"base": "l40s", "memory_gb": 32}, "model": "llama-3.1-8b", "stack": "sglang"}
    text = " ".join(serving(changes | {"engine.speculative_config": speculation}).assumptions)
    assert "SGLang 1.0" in text and "longest request that fits" in text and "2.18 tokens a step" in text


def test_a_closed_loop_is_queued_only_beyond_all_its_replicas_slots():
    results = serving(CLOSED | {"engine.max_num_seqs": 4, "sweep.replicas": [2, 4]})
    (queued,) = (line for line in results.warnings if "more clients" in line)
    assert queued.endswith("[replicas = 2]") and results.summary["gpus"].tolist() == [2, 4]


def test_the_prefill_pool_has_its_own_gpu_and_keeps_the_other_engine_keys():
    def split(prefill):
        scheduler = {"name": "pd", "transfer_gb_s": 50, "prefill": prefill}
        changes = {"replicas": 2, "scheduler": scheduler, "engine.quantization": "fp8"}
        return serving(changes | CLOSED | {"workload.concurrency": 1})

    same, other = split(None), split({"gpu": "l40s", "engine": {"tensor_parallel_size": 2}})
    assert other.summary["mean_ttft_ms"][0] > 1.2 * same.summary["mean_ttft_ms"][0]
    assert other.summary["mean_tpot_ms"][0] == pytest.approx(same.summary["mean_tpot_ms"][0])
    assert (
        other.summary["gpus"][0] == 3 and "2 × l40s for prefill and h200-sxm for decode" in other.conclusion
    )
    prefill, decode = other.overview["gpu_memory_gib"]["Dense matrices"]
    assert prefill == pytest.approx(decode / 2, rel=0.01)
    with pytest.raises(InputError, match=r"scheduler\.prefill: in the prefill pool, .*does not fit"):
        split({"gpu": {"base": "l40s", "memory_gb": 4}})
    with pytest.raises(InputError, match="has no experts"):
        split({"engine": {"enable_expert_parallel": True}})


def test_the_capacity_of_ranks_is_what_they_serve_when_overloaded():
    ranks = {"model": "qwen3-30b-a3b", "engine": {"data_parallel_size": 4, "max_num_seqs": 16}}
    row = serving(ranks | {"workload.rate": 2000, "workload.requests": 3000}).summary.iloc[0]
    assert row["overloaded"] and row["gpus"] == 4
    assert row["saturated_request_throughput"] == pytest.approx(row["request_throughput"], rel=0.05)


def test_a_pipelines_batches_overlap_but_never_on_one_track():
    results = serving(CLOSED | {"engine.pipeline_parallel_size": 2, "save": ["timeline"]})
    steps = pd.DataFrame(saved(results, "timeline")["traceEvents"]).query("ph == 'X'")

    def overlaps(own):
        return (own["ts"].to_numpy()[1:] < (own["ts"] + own["dur"]).to_numpy()[:-1]).any()

    assert overlaps(steps) and [overlaps(own) for _, own in steps.groupby("tid")] == [False, False]


def test_the_bench_file_counts_drafts_as_vllm_does():
    speculation = {"method": "ngram", "num_speculative_tokens": 4, "acceptance_rates": [1, 0, 0, 0]}
    changes = {"engine.speculative_config": speculation, "workload.output_tokens": 21, "save": ["bench"]}
    bench = saved(serving(changes), "bench")
    names = ("num_drafts", "draft_tokens", "accepted_tokens", "acceptance_rate", "acceptance_length")
    assert [bench[f"spec_decode_{name}"] for name in names] == [2000, 8000, 2000, 25, 2]
