"""Resident weights, the engines' sizing rules and vLLM's KV layouts, worked out from the models' configs."""

import math

import pytest

from hwbed import load_gpu, load_model, sim

GIB = 2**30


@pytest.mark.parametrize("stack", ["vllm", "vllm-0.9", "vllm-0.20", "sglang", "trtllm"])
def test_the_parts_add_up_to_the_gpu(stack):
    server = sim.deploy("h200-sxm", "qwen3-30b-a3b", stack=stack, tensor_parallel_size=2)
    assert min(server.memory) >= 0
    assert sum(server.memory) == pytest.approx(server.gpu.memory_bytes)
    assert server.memory.kv_cache == server.kv_cache_tokens * 48 * 2 * 2 * 128 * 2


@pytest.mark.parametrize(
    ("gpu", "stack", "gpus", "growth"),
    [
        ("a100-sxm", "vllm", 1, 3072 * 2944 / 2880**2),
        ("b200-sxm", "vllm", 4, 3072 * 768 / (2880 * 720)),
        ("mi300x", "vllm", 1, 3072 * 3072 / 2880**2),
        ("h100-sxm", "vllm", 1, 1),
        ("h100-sxm", "vllm", 2, 1472 / 1440),
        ("h100-sxm", "vllm-0.11", 1, 4.5 / 4.25),
    ],
)
def test_mxfp4_experts_grow_to_their_kernels_tiles(gpu, stack, gpus, growth):
    experts = sim.deploy(gpu, "gpt-oss-20b", stack=stack, tensor_parallel_size=gpus).memory.experts
    assert experts * gpus == pytest.approx(growth * 24 * 32 * 3 * 2880**2 * 4.25 / 8, rel=2e-3)


def test_quantized_latent_attention_keeps_its_expansion_at_16_bits():
    server = sim.deploy("b300-sxm", "deepseek-v3", data_parallel_size=8, enable_expert_parallel=True)
    stored = sum(group.count * group.layer.dense_bytes for group in server.model.groups)
    assert server.memory.matrices - stored == pytest.approx(61 * 512 * 128 * (128 + 128) * 2)


def test_keys_that_serve_as_values_are_held_twice(data):
    server = sim.deploy("h200-sxm", data / "model-folders/google--gemma-4-26B-A4B")
    stored = sum(group.count * group.layer.dense_bytes for group in server.model.groups)
    assert server.memory.matrices - stored == pytest.approx(5 * 2816 * 2 * 512 * 2)


def test_kimi_starts_on_four_ranks_with_its_attention_at_16_bits(data):
    engine = {"data_parallel_size": 4, "enable_expert_parallel": True, "gpu_memory_utilization": 0.92}
    server = sim.deploy("b200-sxm", data / "model-folders/nvidia--Kimi-K2.5-NVFP4", **engine)
    assert server.memory.weights / GIB == pytest.approx(152, rel=0.02)


def test_sparse_attention_adds_nothing_to_the_activations(data):
    engine = {"data_parallel_size": 8, "enable_expert_parallel": True}
    dense, sparse = (
        sim.deploy("h200-sxm", data / f"model-folders/deepseek-ai--DeepSeek-{name}", **engine)
        for name in ("V3", "V3.2")
    )
    assert sparse.memory.activations == dense.memory.activations
    assert sparse.max_model_len == 163_840


def test_early_vllm_counts_the_cuda_context():
    before, after = (sim.deploy("l40s", "qwen3-8b", stack=name).memory for name in ("vllm-0.9", "vllm-0.9.1"))
    assert after.kv_cache - before.kv_cache == pytest.approx(GIB / 2, rel=0.01)


@pytest.mark.parametrize(("gpu", "margin_gib"), [("h200-sxm", 1), ("mi300x", 2)])
def test_measured_sizing_leaves_a_margin_beside_the_context(gpu, margin_gib):
    memory = sim.deploy(gpu, "qwen3-8b", max_num_seqs=8, max_num_batched_tokens=512).memory
    assert memory.unused / GIB == pytest.approx(margin_gib + 0.5, abs=0.01)


def test_what_each_engines_share_is_a_share_of():
    def memory(stack, share):
        return sim.deploy("h100-sxm", "qwen3-8b", stack=stack, gpu_memory_utilization=share).memory

    total = load_gpu("h100-sxm").memory_bytes
    assert total - memory("vllm", 0.5).unused == pytest.approx(total / 2, rel=1e-3)
    assert memory("sglang", 0.5).weights + memory("sglang", 0.5).kv_cache == pytest.approx(
        total / 2, rel=0.01
    )
    assert memory("trtllm", 0.4).kv_cache == pytest.approx(memory("trtllm", 0.8).kv_cache / 2, rel=1e-3)


def blocks(tokens, size=64):
    return math.ceil(tokens / size)


# A group's layers, a layer's bytes for a block, and one request's blocks over all groups. With asynchronous
# scheduling two budgets of 8,192 tokens are in flight.
LAYOUTS = {
    "gemma-3-27b": (10, 64 * 8192, blocks(100_000) + 6 * (blocks(1023 + 16_384) + 1)),
    "gpt-oss-120b": (18, 64 * 2048, blocks(100_000) + blocks(127 + 16_384) + 1),
    "llama-4-scout": (12, 64 * 4096, blocks(100_000) + 3 * blocks(8192 + 16_384)),
    "qwen3.5-35b-a3b": (10, 1088 * 2048, blocks(100_000, 1088) + 3 * 2),
}


@pytest.mark.parametrize("model", LAYOUTS)
def test_the_logged_size_counts_requests_of_the_longest_length(model):
    layers, page_bytes, request_blocks = LAYOUTS[model]
    gpu = {"base": "h200-sxm", "memory_gb": 400}
    engine = {"max_model_len": 100_000, "max_num_batched_tokens": 8192, "kv_cache_memory_bytes": 50 * GIB}
    pool_blocks = 50 * GIB // (layers * page_bytes)
    assert sim.deploy(gpu, model, **engine).kv_cache_tokens == int(100_000 * pool_blocks / request_blocks)


def test_earlier_releases_count_one_batch_or_every_layer_as_full():
    engine = {"max_model_len": 100_000, "kv_cache_memory_bytes": 50 * GIB}
    pool_blocks = 50 * GIB // (10 * 16 * 8192)
    request_blocks = blocks(100_000, 16) + 6 * (blocks(1023 + 8192, 16) + 1)
    early, later = (sim.deploy("h200-sxm", "gemma-3-27b", stack=f"vllm-0.{n}", **engine) for n in (20, 25))
    assert early.kv_cache_tokens == pool_blocks // 7 * 16
    assert later.kv_cache_tokens == int(100_000 * pool_blocks / request_blocks)


@pytest.mark.parametrize("model", ["qwen3-8b", "gemma-3-27b", "qwen3.5-35b-a3b"])
@pytest.mark.parametrize("tokens", [32_000, 320_000])
def test_a_logged_size_that_is_given_comes_back(model, tokens):
    server = sim.deploy("h200-sxm", model, kv_cache_tokens=tokens)
    assert server.kv_cache_tokens == pytest.approx(tokens, rel=0.02)


@pytest.mark.parametrize(
    ("folder", "gpu", "stack", "kind", "key_bytes"),
    [
        ("deepseek-ai--DeepSeek-V3.2", "h200-sxm", "vllm", "auto", 1152),
        ("deepseek-ai--DeepSeek-V3.2", "h200-sxm", "vllm", "fp8", 656),
        ("deepseek-ai--DeepSeek-V3.2", "b200-sxm", "vllm", "auto", 1152),
        ("deepseek-ai--DeepSeek-V3.2", "b200-sxm", "sglang", "auto", 576),
        ("zai-org--GLM-5-FP8", "b200-sxm", "vllm", "auto", 576),
        ("zai-org--GLM-5-FP8", "b200-sxm", "vllm", "bfloat16", 1152),
        ("zai-org--GLM-5-FP8", "b200-sxm", "vllm-0.31", "auto", 1152),
    ],
)
def test_the_kv_format_of_sparse_attention(data, folder, gpu, stack, kind, key_bytes):
    model = load_model(data / "model-folders" / folder)
    server = sim.deploy(gpu, model, stack=stack, tensor_parallel_size=8, kv_cache_dtype=kind)
    assert server.memory.kv_cache == server.kv_cache_tokens * model.layers * (key_bytes + 132)


def test_kv_heads_are_copied_past_their_number():
    four, eight = (sim.deploy("h200-sxm", "qwen3-30b-a3b", tensor_parallel_size=n) for n in (4, 8))
    assert four.page_bytes == eight.page_bytes == 64 * 48 * 2 * 128 * 2


def test_an_fp8_cache_holds_twice_the_tokens():
    plain, small = (sim.deploy("h200-sxm", "qwen3-8b", kv_cache_dtype=kind) for kind in ("auto", "fp8"))
    assert small.kv_cache_tokens == pytest.approx(2 * plain.kv_cache_tokens, rel=1e-4)


def test_ranks_split_the_experts_and_copy_the_rest():
    one, two = (sim.deploy("h200-sxm", "qwen3-30b-a3b", data_parallel_size=n).memory for n in (1, 2))
    assert (one.experts, two.experts) == (48 * 128 * 3 * 2048 * 768 * 2, one.experts / 2)
    assert (two.matrices, two.embeddings) == (one.matrices, one.embeddings)


def test_the_tightest_stage_sets_a_pipelines_capacity():
    # 36 layers over 5 stages are 7, 7, 7, 8 and 7. The fourth has no table, but the most layers.
    server = sim.deploy("h200-sxm", "qwen3-8b", pipeline_parallel_size=5)
    assert server.memory.matrices == pytest.approx(
        sim.deploy("h200-sxm", "qwen3-8b").memory.matrices * 8 / 36
    )
    assert server.memory.kv_cache == pytest.approx(server.kv_cache_tokens * 8 * 4096)
