"""What a plan searches, and that its search finds what enumeration does."""

import json

import pytest
from small_plans import H200, L40S, ONE, PLAN, SILENT, plan

from hwbed.core.models.catalog import shipped_config
from hwbed.serving.plan.settings import Plan
from hwbed.serving.plan.space import space_of

H100 = {"gpu": "h100-sxm", "price_per_hour": 2.8}
SMALL = ONE | {
    "tensor_parallel_size": [1, 2],
    "scheduler": ["default", "eb", "pd"],
    "max_num_batched_tokens": [512, 4096],
    "max_gpus": 6,
}
ANSWER = ["deployment", "max_num_batched_tokens", "cost_per_hour", "chance"]


def layouts(**keys):
    keys = {name: value for name, value in (PLAN | keys).items() if name != "study"}
    return [layout.serving for layout in space_of(Plan.model_validate(keys)).layouts]


@pytest.mark.parametrize(
    ("targets", "stops_early"),
    [({"p99_ttft_ms": 900, "p99_tpot_ms": 60}, True), ({"mean_e2el_ms": 3000, "p99_itl_ms": 60}, False)],
)
def test_the_search_agrees_with_enumeration(targets, stops_early):
    workload = {"workload.requests": 1300, "workload.rate": 15}
    searched, listed = (
        plan(workload | {"search.exhaustive": each}, targets=targets, search=SMALL) for each in (False, True)
    )
    tried, everything = searched.tables["candidates"], listed.tables["candidates"]
    assert len(everything) == 2 * 2 * (6 + 6 + 5 + 3 + 3 + 2) and len(tried) < 0.5 * len(everything)
    assert searched.summary["candidates_stopped_early"][0] > 0 or not stops_early
    found, known = (each.tables["finalist_details"].set_index("role") for each in (searched, listed))
    chosen = known.index.intersection(["recommended", "might work"])
    assert found.loc[chosen, ANSWER].equals(known.loc[chosen, ANSWER]) and "recommended" in chosen
    others = [each[each.index == "best on its GPU"]["cost_per_hour"].tolist() for each in (found, known)]
    assert others[0] == others[1]


def test_a_model_too_large_for_a_host_gets_two():
    workload = {"requests": 60, "input_tokens": 500, "output_tokens": 30, "rate": 0.5}
    search = SILENT | {"max_gpus": 16, "max_num_batched_tokens": [2048], "max_num_seqs": [32]}
    results = plan(model="deepseek-v3", gpus=[H100], workload=workload, search=search)
    best = results.summary.iloc[0]
    assert (best["gpus_in_all"], best["hosts_a_replica"], best["cost_per_hour"]) == (16, 2, 44.8)
    assert results.headline.startswith("Rent 16 × h100-sxm") and "on 2 hosts" in results.card["Rent"]


def test_no_split_that_cuts_the_experts_fp8_blocks_is_offered(tmp_path):
    """Its experts are 768 wide, which is six blocks."""
    quantized = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = shipped_config("qwen3-30b-a3b") | {"quantization_config": quantized}
    (tmp_path / "config.json").write_text(json.dumps(config))
    engines = [each.engine for each in layouts(model=str(tmp_path), gpus=[H100], search={})]
    gpus = [each.tensor_parallel_size * each.data_parallel_size for each in engines]
    assert {size for size, each in zip(gpus, engines, strict=True) if not each.enable_expert_parallel} == {
        1,
        2,
    }
    assert {4, 8} <= set(gpus)


def test_a_large_moe_is_offered_every_kind_of_split_and_its_drafter():
    engines = [each.engine for each in layouts(model="deepseek-v3", gpus=[H200], search={})]
    for name in ("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"):
        assert any(getattr(engine, name) > 1 for engine in engines)
    assert {engine.enable_expert_parallel for engine in engines} == {False, True}
    assert {each.speculative_config and each.speculative_config.method for each in engines} == {None, "mtp"}
    assert {(engine.quantization, engine.kv_cache_dtype) for engine in engines} == {(None, "auto")}


@pytest.mark.parametrize(
    ("model", "asked", "tried"),
    [
        ("gpt-oss-20b", ["none", "fp8", "mxfp4"], [None]),
        ("gpt-oss-20b", ["fp8"], [None]),
        ("qwen3-8b", ["fp4", "nvfp4", "none"], [None, "fp4"]),
    ],
)
def test_each_format_is_offered_once_and_none_on_top_of_another(model, asked, tried):
    offered = layouts(model=model, gpus=[H200], search=ONE | {"quantization": asked, "max_gpus": 1})
    assert [each.engine.quantization for each in offered] == tried


def test_the_checkpoint_stays_as_it_is_and_a_changes_saving_is_real():
    search = {name: values for name, values in ONE.items() if name != "quantization"}
    results = plan(gpus=[L40S], search=search, confidence=0.5)
    best, changes = results.summary.iloc[0], results.tables["changes"].set_index("change")
    assert best["quantization"] == "none" and "--quantization" not in results.files["vllm-serve.sh"].decode()
    fp8, chosen = (
        changes.loc["FP8 weights"],
        plan(gpus=[L40S], search=search | {"quantization": ["fp8"]}, confidence=0.5),
    )
    assert (
        fp8["search"] == "quantization: [fp8]" and fp8["cost_per_hour"] == chosen.summary["cost_per_hour"][0]
    )
    assert 0 < fp8["saving"] == pytest.approx(1 - fp8["cost_per_hour"] / best["cost_per_hour"])
    assert any("does not judge the model's answers" in each for each in chosen.warnings)


def test_engines_compete_when_asked():
    results = plan(
        gpus=[H200], search=ONE | {"stack": ["sglang", "trtllm"], "exhaustive": True, "max_gpus": 2}
    )
    assert results.tables["candidates"]["stack"].str.split("-").str[0].nunique() == 2
    assert {"sglang-serve.sh", "trtllm-serve.sh"} & results.files.keys()


def test_shared_prefixes_turn_the_cache_and_its_router_on():
    shared = plan({"workload.shared_prefix": {"tokens": 700, "count": 4}}, gpus=[L40S])
    assert "--enable-prefix-caching" in shared.files["vllm-serve.sh"].decode()
    assert "router: prefix-aware" in shared.files["winner.yaml"].decode()


def test_every_gpu_that_is_rented_is_paid_for():
    search = {name: values for name, values in ONE.items() if name != "pipeline_parallel_size"}
    keys = {"engine": {"pipeline_parallel_size": 2}, "search": search, "gpus": [H200 | {"rented_in": 8}]}
    best = plan({"workload.rate": 1}, **keys).summary.iloc[0]
    assert (best["gpus_in_all"], best["gpus_rented"], best["cost_per_hour"]) == (2 * best["replicas"], 8, 28)


def test_a_budget_under_the_prompts_needs_chunks_on_an_engine_that_has_them_off():
    search = ONE | {"stack": ["trtllm"], "max_num_batched_tokens": [512]}
    assert "enable_chunked_prefill" in plan(gpus=[H200], search=search).files["trtllm-serve.sh"].decode()
    unchunked = plan(gpus=[H200], search=search, engine={"enable_chunked_prefill": False})
    assert "the token budget" in unchunked.conclusion
