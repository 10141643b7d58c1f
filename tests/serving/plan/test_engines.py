"""What a plan offers each model and engine."""

import pytest

import hwbed
from hwbed.serving.plan import figures
from hwbed.serving.plan.settings import Plan

WORKLOAD = {"requests": 60, "input_tokens": 900, "output_tokens": 20, "rate": 2}
ONE = {
    "scheduler": ["default"],
    "max_num_batched_tokens": [512],
    "max_num_seqs": [64],
    "tensor_parallel_size": [1],
}
PLAN = {
    "model": "qwen3-8b",
    "workload": WORKLOAD,
    "targets": {"p99_ttft_ms": 5000},
    "gpus": [{"gpu": "h200-sxm", "price_per_hour": 3}],
    "search": ONE,
}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "charts", lambda *_: [])


def plan(**changes):
    results = hwbed.run({"study": "plan"} | PLAN | changes)
    assert results.ok, results.failures
    return results


def test_every_stage_is_paid_for():
    best = plan(engine={"pipeline_parallel_size": 2}).summary.iloc[0]
    assert (best["replicas"], best["gpus_in_all"], best["cost_per_hour"]) == (1, 2, 6)


@pytest.mark.parametrize(
    ("changes", "search", "tried"),
    [
        ({"model": "gpt-oss-20b"}, {"quantization": ["none", "fp8", "mxfp4"]}, [None]),
        ({"model": "gpt-oss-20b"}, {"quantization": ["fp8"]}, [None]),
        ({}, {"quantization": ["fp4", "nvfp4", "none"]}, ["fp4", None]),
        ({}, {"quantization": ["none"], "scheduler": ["eb", "eb"]}, [None]),
    ],
)
def test_each_server_is_offered_once(changes, search, tried):
    shapes, _ = Plan.model_validate(PLAN | changes | {"search": ONE | search}).shapes()
    assert [shape.serving.engine.quantization for shape in shapes] == tried


def test_a_budget_under_the_prompts_needs_chunks_on_an_engine_that_has_them_off():
    assert '"enable_chunked_prefill": true' in plan(stack="trtllm").files["trtllm-serve.sh"].decode()
    assert "the token budget" in plan(stack="trtllm", engine={"enable_chunked_prefill": False}).conclusion


def test_a_winner_with_conversations_and_a_draft_model_runs_again():
    speculation = {"method": "draft_model", "model": "qwen3-0.6b", "num_speculative_tokens": 2}
    workload = WORKLOAD | {"conversation": {"turns": 3, "think_s": {"exponential": 0.5}}}
    results = plan(
        engine={"speculative_config": speculation}, workload=workload, search=ONE | {"quantization": ["none"]}
    )
    assert results.claims.query("statement.str.startswith('winner.yaml')")["verdict"].tolist() == ["holds"]
    assert results.summary["offered_rate"][0] == pytest.approx(2 * 3, rel=0.15)
    assert '"model": "Qwen/Qwen3-0.6B"' in results.files["vllm-serve.sh"].decode()
