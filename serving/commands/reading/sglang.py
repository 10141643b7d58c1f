"""The flags of `sglang.launch_server`. Its sizes are those of all ranks together."""

import re
from typing import Any

from hwbed.serving.commands.reading.options import Options
from hwbed.serving.commands.reading.server import (
    Server,
    divided,
    is_later_host,
    opposite,
    role_of,
    tensor_size,
    whole_experts,
)
from hwbed.sim.server.sizing import GIB

_METHODS = {"nextn": "mtp", "frozen_kv_mtp": "mtp", "standalone": "draft_model"}
_SLOTS_WITH_SPECULATION = 48


def _speculation(options: Options, notes: list[str]) -> dict[str, Any] | None:
    name = (options.text("speculative_algorithm", "speculative_algo") or "").lower()
    _, model = options.raw("speculative_draft_model_path", "speculative_draft_model", "speculative_draft")
    steps, verified = options.count("speculative_num_steps"), options.count("speculative_num_draft_tokens")
    branches = options.count("speculative_eagle_topk") or 1
    if not name:
        return None
    method = _METHODS.get(name, name)
    if method == "eagle" and (not model or re.search(r"(?i)nextn|mtp", str(model))):  # the model's own layers
        method = "mtp"
    if method == "ngram" or not steps:
        tokens = verified - 1 if verified else {"ngram": 11}.get(method, 3)
    else:
        tokens = steps
        if branches > 1:
            notes.append(f"The tree of drafts is simulated as one chain of {steps} tokens.")
    return {"method": method, "model": model, "num_speculative_tokens": tokens}


def _batch(options: Options, ranks: int, *, speculates: bool) -> dict[str, Any]:
    slots = options.count("max_running_requests")
    if slots is None and speculates:
        slots = _SLOTS_WITH_SPECULATION
    found = {"max_num_seqs": divided(slots, ranks)}
    chunk = options.count("chunked_prefill_size")
    if chunk is None:
        return found
    most = options.count("max_prefill_tokens") or 16_384
    if chunk <= 0:
        return found | {"max_num_batched_tokens": most, "enable_chunked_prefill": False}
    return found | {"max_num_batched_tokens": min(max(chunk // ranks, 1), most)}


def _cpu_tier(options: Options, tensor: int) -> float | None:
    """Without a size it follows from the KV cache's, and stays among the flags that are not simulated."""
    if "enable_hierarchical_cache" not in options.values or not (each_gb := options.number("hicache_size")):
        return None
    return round(each_gb * 1e9 * tensor / GIB, 3) if options.switch("enable_hierarchical_cache") else None


def read(options: Options) -> Server:
    notes: list[str] = []
    gpus = options.count("tp_size", "tp", "tensor_parallel_size")
    replicas = options.count("dp_size", "dp", "data_parallel_size") or 1
    ranks = options.count("attn_dp_size", "attention_data_parallel_size") or 1
    if options.switch("enable_dp_attention"):
        replicas, ranks = 1, max(replicas, ranks)
    has_whole_experts = [
        whole_experts(options.count("ep_size", "ep", "expert_parallel_size"), gpus, notes),
        options.switch("enable_ep_moe", "enable_deepep_moe"),
        options.values.get("moe_a2a_backend", "none") != "none",
    ]
    tensor, speculation = tensor_size(gpus, ranks), _speculation(options, notes)
    is_eager = options.switch("disable_cuda_graph", "disable_decode_cuda_graph")
    if is_eager:
        options.raw("disable_prefill_cuda_graph", "disable_piecewise_cuda_graph")
    engine = {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": options.count("pp_size", "pp", "pipeline_parallel_size"),
        "data_parallel_size": ranks,
        "enable_expert_parallel": any(has_whole_experts),
        **_batch(options, ranks, speculates=speculation is not None),
        "max_model_len": options.count("context_length", "context_len"),
        "gpu_memory_utilization": options.number("mem_fraction_static", "mem_fraction", "mem_frac"),
        "kv_cache_tokens": options.count("max_total_tokens"),
        "block_size": options.count("page_size"),
        "quantization": options.text("quantization", "quant"),
        **{name: options.text(name) for name in ("dtype", "kv_cache_dtype")},
        "enforce_eager": is_eager,
        "enable_prefix_caching": opposite(options.switch("disable_radix_cache", "disable_radix")),
        "kv_offloading_size": _cpu_tier(options, tensor or 1),
        "async_scheduling": opposite(options.switch("disable_overlap_schedule", "disable_overlap")),
        "stream_interval": options.count("stream_interval"),
        "api_server_count": divided(options.count("tokenizer_worker_num"), ranks),
        "language_model_only": options.switch("language_model_only"),
        "speculative_config": speculation,
    }
    options.raw("nnodes", "disaggregation_bootstrap_port", "disaggregation_ib_device")
    mixes_phases, is_follower = (
        bool(options.switch("enable_mixed_chunk")),
        is_later_host(options, "node_rank"),
    )
    return Server(engine, replicas, mixes_phases, role_of(options), is_follower, notes)
