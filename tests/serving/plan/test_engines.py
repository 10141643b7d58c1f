"""What a plan offers each model and engine, and the scripts that start its winner."""

import json
import shlex

import pytest

import hwbed
from hwbed.serving.plan import figures
from hwbed.serving.plan.launch import launch_script
from hwbed.serving.plan.settings import Plan
from hwbed.serving.simulate.settings import Serving
from hwbed.sim import deploy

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
LARGE = {
    "tensor_parallel_size": 2,
    "data_parallel_size": 4,
    "enable_expert_parallel": True,
    "max_num_seqs": 32,
    "max_num_batched_tokens": 1024,
    "kv_cache_dtype": "fp8",
    "speculative_config": {"method": "mtp", "num_speculative_tokens": 2, "acceptance_length": 2},
}


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr(figures, "charts", lambda *_: [])


def plan(**changes):
    results = hwbed.run({"study": "plan"} | PLAN | changes)
    assert results.ok, results.failures
    return results


def words(stack, model, engine, gpu="h200-sxm"):
    keys = {"gpu": gpu, "model": model, "stack": stack, "engine": engine, "workload": WORKLOAD}
    script = launch_script(Serving.model_validate(keys), 920)
    found = shlex.split(script.replace("\\\n", ""), comments=True)
    return dict(zip(found, [*found[1:], ""], strict=True))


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
    assert "DRAFTER is the folder or Hugging Face id of qwen3-0.6b" in results.files["vllm-serve.sh"].decode()


def test_the_script_gives_a_length_that_fits():
    length = int(words("vllm", "llama-3.1-8b", {}, "l4")["--max-model-len"])
    assert 920 < length < deploy("l4", "llama-3.1-8b").max_model_len < 131_072
    assert words("vllm", "llama-3.1-8b", {})["--max-model-len"] == "131072"
    assert words("vllm", "llama-3.1-8b", {"max_model_len": "4K"})["--max-model-len"] == "4096"


def test_vllm_gets_its_own_speculative_keys_only():
    flags = words("vllm", "deepseek-v3", LARGE)
    assert json.loads(flags["--speculative-config"]) == {"method": "mtp", "num_speculative_tokens": 2}
    assert (flags["--tensor-parallel-size"], flags["--max-num-seqs"]) == ("2", "32")


def test_sglang_counts_all_ranks_together():
    new, old = (words(stack, "deepseek-v3", LARGE) for stack in ("sglang", "sglang-0.5"))
    names = ("tp-size", "ep-size", "attn-dp-size", "max-running-requests", "chunked-prefill-size")
    assert [new[f"--{name}"] for name in names] == ["8", "8", "4", "128", "4096"]
    assert (new["--speculative-num-steps"], new["--speculative-num-draft-tokens"]) == ("2", "3")
    assert new["-m"] == "sglang.launch_server" and "--enable-dp-attention" not in new
    assert old["--dp-size"] == "4" and "--enable-dp-attention" in old


def test_trtllm_gets_a_file_for_what_has_no_flag():
    flags = words("trtllm", "deepseek-v3", LARGE)
    options = json.loads(flags["echo"])
    assert (flags["trtllm-serve"], flags["--tp_size"], flags["--max_batch_size"]) == ("MODEL", "8", "32")
    assert options["enable_attention_dp"] and options["kv_cache_config"]["dtype"] == "fp8"
    assert options["speculative_config"] == {"decoding_type": "MTP", "num_nextn_predict_layers": 2}
