"""The simulator against real vLLM runs, and on real traffic."""

import measured
import pytest

import hwbed


@pytest.fixture(scope="module")
def grid(data):
    return measured.replay_grid(data)


def test_throughput_on_the_grid(grid):
    errors = measured.error(grid, "request_throughput").abs()
    assert len(errors) == 160
    assert errors.groupby(grid["gpu"]).mean().max() < 0.025
    assert errors.max() < 0.06


def test_tpot_on_the_grid(grid):
    assert measured.error(grid, "mean_tpot_ms").abs().mean() < 0.05


def test_every_clear_winner_is_named(grid):
    clear = measured.eb_gains(grid).query("abs(measured) > 0.05")
    assert len(clear) >= 40
    assert (clear["measured"] * clear["simulated"] > 0).all()


def test_mb_preempts_as_often_as_vllm(grid):
    runs = grid.query("scheduler == 'MB' and preemptions > 100")
    assert len(runs) >= 20
    assert measured.error(runs, "preemptions").abs().mean() < 0.05


def test_the_measured_gain_vanishes_without_interference(data):
    bare = measured.replay_grid(data, mixed_kv_reread=0, mixed_padding_ns=0)
    gains = measured.eb_gains(bare).loc["RTXPRO6000"]
    assert gains["measured"].min() > 0.3
    assert gains["simulated"].max() < 0


def test_the_concurrency_runs(data):
    assert measured.error(measured.replay_concurrency(data), "total_token_throughput").abs().max() < 0.08


def test_the_llama_log(data):
    errors = measured.replay_llama_log(data).abs()
    assert errors["mean_tpot_ms"] < 0.05
    assert errors.max() < 0.10


def test_the_whole_azure_trace_is_accounted_for(data):
    results = hwbed.run(
        {
            "study": "serving",
            "model": "qwen3-8b",
            "workload": {"trace": data / "traces/AzureLLMInferenceTrace_conv.csv"},
            "sweep": {"gpu": ["h200-sxm", "rtx-pro-6000-server"], "scheduler": ["mb", "eb", "eb+"]},
        }
    )
    totals = results.summary[["completed", "failed", "total_input_tokens", "total_output_tokens"]]
    assert totals.to_numpy().tolist() == [[19_366, 0, 22_361_870, 4_088_665]] * 6
    assert results.ok
