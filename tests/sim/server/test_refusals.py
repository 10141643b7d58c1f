"""What the engines refuse to start, what they accept, and the spellings of their settings."""

import json

import pytest

from hwbed import InputError, sim

FP8_MOE = "Qwen--Qwen3-235B-A22B-FP8"


def test_a_length_past_the_models_is_refused_unless_allowed():
    with pytest.raises(InputError, match="more than qwen3-8b's 40,960"):
        sim.deploy("h200-sxm", "qwen3-8b", max_model_len=40_961)
    server = sim.deploy("h200-sxm", "qwen3-8b", max_model_len="64K", allow_long_max_model_len=True)
    assert server.max_model_len == 65_536


def test_a_length_that_does_not_fit():
    small = {"kv_cache_tokens": 6400}
    assert sim.deploy("l40s", "qwen3-8b", max_model_len=6400, **small).notes == ()
    with pytest.raises(InputError, match="would not start: one request of 6,401"):
        sim.deploy("l40s", "qwen3-8b", max_model_len=6401, **small)
    for stack, length in [("vllm", None), ("vllm", -1), ("sglang", 9000), ("trtllm", 9000)]:
        server = sim.deploy("l40s", "qwen3-8b", stack=stack, max_model_len=length, **small)
        assert server.max_model_len == 6400
        assert "the longest request that fits" in server.notes[0]


@pytest.mark.parametrize(
    ("folder", "own", "other"),
    [
        ("Qwen--Qwen3-32B-FP8", ["fp8"], "awq"),
        ("nvidia--Llama-3.1-70B-Instruct-FP8", ["modelopt", "modelopt_fp8", "fp8"], "fp4"),
        ("nvidia--Qwen3-32B-NVFP4", ["modelopt", "modelopt_fp4", "nvfp4"], "fp8"),
        ("openai--gpt-oss-20b", ["mxfp4", "gpt_oss_mxfp4"], "fp8"),
        ("../startup_logs/configs/QwQ-32B-AWQ", ["awq", "awq_marlin", "auto_awq", "marlin"], "gptq"),
    ],
)
def test_a_checkpoints_method_may_be_repeated_but_not_changed(data, folder, own, other):
    path = data / "model-folders" / folder
    plain = sim.deploy("b200-sxm", path)
    assert all(sim.deploy("b200-sxm", path, quantization=name) == plain for name in own)
    with pytest.raises(InputError, match="already quantized"):
        sim.deploy("b200-sxm", path, quantization=other)


@pytest.mark.parametrize("stack", ["vllm-0.11", "vllm-0.28", "sglang-0.5"])
def test_older_releases_refuse_to_cut_the_experts_fp8_blocks(data, stack):
    path = data / "model-folders" / FP8_MOE
    with pytest.raises(InputError, match="leaves 192 of its 1,536 to each, and its FP8 blocks are 128"):
        sim.deploy("h200-sxm", path, stack=stack, tensor_parallel_size=8)
    assert (
        sim.deploy("h200-sxm", path, stack=stack, tensor_parallel_size=8, enable_expert_parallel=True).gpus
        == 8
    )


def test_newer_releases_refine_those_blocks_down_to_32(data):
    path = data / "model-folders" / FP8_MOE
    assert sim.deploy("gb200", path, tensor_parallel_size=16).gpus == 16  # 96 wide
    with pytest.raises(InputError, match="leaves 48 of its 1,536"):
        sim.deploy("gb200", path, tensor_parallel_size=32)


def test_no_release_cuts_a_dense_matrixs_blocks(data):
    with pytest.raises(InputError, match="leaves 1600 of its 25,600 to each, and its FP8 blocks"):
        sim.deploy("gb200", data / "model-folders/Qwen--Qwen3-32B-FP8", tensor_parallel_size=16)


def test_keys_that_are_fused_with_queries_may_end_within_a_block(data):
    server = sim.deploy("h200-sxm", data / "model-folders/XiaomiMiMo--MiMo-V2-Flash", tensor_parallel_size=4)
    assert server.gpus == 4  # Its keys are 192 wide.


def test_a_split_may_cut_the_experts_integer_groups_but_no_others():
    assert sim.deploy("h200-sxm", "qwen3-30b-a3b", quantization="awq", tensor_parallel_size=8).gpus == 8
    with pytest.raises(InputError, match="down_proj leaves 1216 of its 9,728 to each, and its INT4 groups"):
        sim.deploy("h200-sxm", "qwen3-4b", quantization="awq", tensor_parallel_size=8)


@pytest.mark.parametrize(
    ("model", "engine", "message"),
    [
        ("qwen3-8b", {"tensor_parallel_size": 3}, "32 attention heads and 8 KV heads do not split"),
        ("qwen3-8b", {"pipeline_parallel_size": 37}, "only 36 layers"),
        ("qwen3-8b", {"data_parallel_size": 2}, "separate servers"),
        ("mixtral-8x7b", {"tensor_parallel_size": 16, "enable_expert_parallel": True}, "too few for 16"),
        ("deepseek-v3", {"tensor_parallel_size": 4}, "does not fit on 4"),
        ("qwen3-8b", {"quantization": "int4"}, "unknown quantization"),
        ("qwen3-8b", {"quantization": "compressed-tensors"}, "not quantized"),
        ("qwen3-8b", {"max_num_seqs": 64, "max_num_batched_tokens": 32}, "less than max_num_seqs"),
        ("qwen3-8b", {"dtype": "float32"}, "only 16 bits"),
        ("qwen3-8b", {"block_size": 48}, "power of two"),
        ("qwen3-8b", {"kv_cache_tokens": 10**9}, "must be from"),
        ("qwen3-8b", {"kv_cache_memory_bytes": 10**400}, "less than or equal"),
        ("qwen3-8b", {"max_num_seqs": 10**6}, r"has 139.8 GiB to use. You could lower engine.max_num_seqs"),
        ("qwen3-8b", {"gpu_memory_utilization": 0.1}, "raise engine.gpu_memory_utilization"),
        ("qwen3-8b", {"kv_cache_dtype": "nvfp4"}, "a real KV type"),
        ("qwen3-8b", {"quantization": "gguf"}, "a real quantization"),
        ("qwen3-8b", {"speculative_config": "[" * 100_000}, "expected a mapping"),
        ("qwen3-8b", {"speculative_config": {"method": "medusa"}}, "a real method"),
        ("qwen3-8b", {"speculative_config": {"draft_tensor_parallel_size": 1}}, "a real key"),
        ("qwen3-8b", {"speculative_config": {"model": "llama-3.1-8b"}}, "vocabulary of 128,256"),
        ("qwen3-8b", {"enable_lora": True}, "enable.lora"),
        ("qwen3-8b", {"speculative_config": {"method": "mtp"}}, "no MTP layer"),
        ("qwen3-8b", {"speculative_config": {"method": "ngram", "acceptance_length": 3}}, "at most 2 tokens"),
    ],
)
def test_settings_that_cannot_work(model, engine, message):
    with pytest.raises(InputError, match=message):
        sim.deploy("h200-sxm", model, **engine)


@pytest.mark.parametrize(
    ("spelled", "plain"),
    [
        ({"max_model_len": "32k"}, {"max_model_len": 32_000}),
        ({"max_num_batched_tokens": "4K"}, {"max_num_batched_tokens": 4096}),
        ({"max_model_len": "auto", "dtype": "half"}, {}),
        ({"kv_cache_dtype": "fp8_e4m3"}, {"kv_cache_dtype": "fp8"}),
        (
            {"speculative_config": json.dumps({"model": "yuhuili/EAGLE3-x", "num_speculative_tokens": 2})},
            {"speculative_config": {"method": "eagle3", "num_speculative_tokens": 2}},
        ),
    ],
)
def test_values_as_the_engines_spell_them(spelled, plain):
    assert sim.deploy("h200-sxm", "qwen3-8b", **spelled) == sim.deploy("h200-sxm", "qwen3-8b", **plain)
