"""`sglang.launch_server`. Its tensor size, slots and budget are those of all ranks together."""

import math
from typing import Any

from hwbed.serving.commands.writing.replica import HEAD_ADDRESS, NODE_RANK, Replica, router_lines
from hwbed.serving.commands.writing.shell import Code, command
from hwbed.sim.server.sizing import GIB

_NAMES = {
    "pipeline_parallel_size": "pp_size",
    "max_model_len": "context_length",
    "gpu_memory_utilization": "mem_fraction_static",
    "block_size": "page_size",
    "api_server_count": "tokenizer_worker_num",
    **{name: name for name in ("quantization", "dtype", "stream_interval", "revision")},
}
_SINCE = {"pipeline_parallel_size": "0.4.7", "block_size": "0.4.4", "api_server_count": "0.5.2"}
_DRAFTERS = {"mtp": "NEXTN", "draft_model": "STANDALONE"}
_MOST_PREFILL_TOKENS = 16_384
"""The default of a second limit on a step's prompts."""
PD_NOTE = (
    "This needs `pip install mooncake-transfer-engine sglang-router`. Prefill replicas that share a host "
    "also need a --disaggregation-bootstrap-port each, which the router takes after their URLs."
)


def _split(replica: Replica) -> dict[str, Any]:
    placement, settings = replica.server.placement, replica.settings
    for name in ("tensor_parallel_size", "data_parallel_size"):
        settings.pop(name, None)
    flags: dict[str, Any] = {"tp_size": placement.stage_gpus}
    if placement.data > 1 and replica.stack.reaches("0.5.22"):
        flags["attn_dp_size"] = placement.data
    elif placement.data > 1:
        flags |= {"dp_size": placement.data, "enable_dp_attention": True}
    if settings.pop("enable_expert_parallel", False):
        is_old = not replica.stack.reaches("0.5")
        flags |= {"enable_ep_moe": True} if is_old else {"ep_size": placement.stage_gpus}
    if replica.hosts > 1:
        replica.note_hosts()
        address = Code(f"{HEAD_ADDRESS}:20000")
        flags |= {"nnodes": replica.hosts, "node_rank": NODE_RANK, "dist_init_addr": address}
    return flags


def _batch(replica: Replica) -> dict[str, Any]:
    settings, server, flags = replica.settings, replica.server, dict[str, Any]()
    ranks, budget = server.placement.data, server.limits.max_num_batched_tokens
    slots_are_given = settings.pop("max_num_seqs", None)
    if slots_are_given or "speculative_config" in settings:  # Speculation would lower the default to 48.
        flags["max_running_requests"] = server.limits.max_num_seqs * ranks
        if not slots_are_given and replica.stack.graphs_cover_given_seqs and not server.execution.eager:
            flags["cuda_graph_max_bs_decode"] = server.execution.decode_graph_tokens
    budget_is_given = settings.pop("max_num_batched_tokens", None)
    if not settings.pop("enable_chunked_prefill", True):
        flags |= {"chunked_prefill_size": -1, "max_prefill_tokens": budget}
    elif budget_is_given or slots_are_given:
        flags["chunked_prefill_size"] = budget * ranks
        flags["max_prefill_tokens"] = budget if budget > _MOST_PREFILL_TOKENS else None
    return flags


def _cache(replica: Replica) -> dict[str, Any]:
    settings, server, flags = replica.settings, replica.server, dict[str, Any]()
    if (kind := settings.pop("kv_cache_dtype", "auto")) != "auto":
        fp8 = kind if kind == "fp8_e5m2" else "fp8_e4m3"
        plain = "bfloat16" if replica.stack.reaches("0.5.5") else "auto"
        flags["kv_cache_dtype"] = fp8 if server.placement.kv_bytes == 1 else plain
    if replica.take({"kv_cache_tokens": "tokens", "kv_cache_memory_bytes": "bytes"}):
        flags["max_total_tokens"] = server.kv_cache_tokens
    if replica.stack.reaches("0.4.6") and (gib := settings.pop("kv_offloading_size", None)):
        each_gb = math.ceil(gib * GIB / 1e9 / server.placement.tensor - 1e-3)
        flags |= {"enable_hierarchical_cache": True, "hicache_size": max(each_gb, 1)}
    return flags


def _switches(replica: Replica) -> dict[str, Any]:
    settings, stack = replica.settings, replica.stack
    graphs = ("decode_cuda_graph", "prefill_cuda_graph") if stack.reaches("0.5.14") else ("cuda_graph",)
    switches = {
        **dict.fromkeys((f"disable_{name}" for name in graphs), settings.pop("enforce_eager", False)),
        "disable_radix_cache": not settings.pop("enable_prefix_caching"),
        "disable_overlap_schedule": not settings.pop("async_scheduling", True),
        "language_model_only": stack.reaches("0.5.18") and settings.pop("language_model_only", False),
        "enable_mixed_chunk": replica.mixes_phases,
    }
    return {name: True for name, is_on in switches.items() if is_on}


def _speculation(replica: Replica) -> dict[str, Any]:
    if not (config := replica.settings.pop("speculative_config", None)):
        return {}
    flags = {
        "speculative_algorithm": _DRAFTERS.get(config.method, config.method.upper()),
        "speculative_draft_model_path": replica.drafter(config),
        "speculative_num_draft_tokens": config.num_speculative_tokens + 1,
    }
    if config.method != "ngram":
        flags |= {"speculative_num_steps": config.num_speculative_tokens, "speculative_eagle_topk": 1}
    return flags


def lines(replica: Replica) -> list[str]:
    if "api_server_count" in replica.settings:
        replica.settings["api_server_count"] *= replica.server.placement.data
    flags = {"model_path": replica.model} | _split(replica) | _batch(replica) | replica.take(_NAMES, _SINCE)
    flags |= _cache(replica) | _switches(replica) | _speculation(replica)
    if replica.role != "alone":
        flags["disaggregation_mode"] = replica.role
    if replica.port:
        flags |= {"host": "0.0.0.0", "port": replica.port}
    allows_long = replica.settings.pop("allow_long_max_model_len", False)
    start = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN=1 " if allows_long else ""
    return [command(f"{start}python3 -m sglang.launch_server", flags)]


def router(name: str) -> list[str]:
    return router_lines("python3 -m sglang_router.launch_router --pd-disaggregation", name)
