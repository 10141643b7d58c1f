"""The flags of `vllm serve`."""

from typing import Any

from hwbed.serving.commands.reading.options import Options
from hwbed.serving.commands.reading.server import Server, divided, is_later_host, role_of

_COUNTS = {
    "tensor_parallel_size": ("tp",),
    "pipeline_parallel_size": ("pp",),
    "data_parallel_size": ("dp",),
    "kv_cache_memory_bytes": ("kv_cache_memory",),
    **dict.fromkeys(("max_num_seqs", "max_num_batched_tokens", "block_size", "stream_interval"), ()),
}
_SWITCHES = (
    *("enforce_eager", "enable_prefix_caching", "enable_chunked_prefill", "async_scheduling"),
    *("scheduler_reserve_full_isl", "language_model_only"),
)
_PLACING = (
    *("nnodes", "n", "distributed_executor_backend", "data_parallel_backend", "dpb", "dpa", "dpp"),
    *("data_parallel_size_local", "dpl"),
)
"""They say how the processes find each other. The hosts follow from the GPU's profile."""
_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


def _speculation(options: Options) -> dict[str, Any] | None:
    config = options.within("speculative_config", "sc")
    model = config.raw("model")[1] or options.raw("spec_model", "speculative_model")[1]
    tokens = config.count("num_speculative_tokens") or options.count("spec_tokens", "num_speculative_tokens")
    found = {
        "method": config.text("method") or options.text("spec_method"),
        "model": model,
        "num_speculative_tokens": tokens,
        "acceptance_length": config.number("synthetic_acceptance_length"),
        "acceptance_rates": config.raw("synthetic_acceptance_rates")[1],
    }
    config.raw("prompt_lookup_min", "prompt_lookup_max", "rejection_sample_method", "revision")
    options.raw("ngram_prompt_lookup_min", "ngram_prompt_lookup_max")
    options.values |= {f"speculative_config.{key}": value for key, value in config.values.items()}
    return found if found["method"] or model else None


def read(options: Options) -> Server:
    engine: dict[str, Any] = {name: options.count(name, *short) for name, short in _COUNTS.items()}
    engine["enable_expert_parallel"] = options.switch("enable_expert_parallel", "ep")
    if str(options.values.get("max_model_len")).lower() in ("auto", "-1"):
        options.raw("max_model_len")
    engine["max_model_len"] = options.count("max_model_len")
    engine |= {name: options.number(name) for name in ("gpu_memory_utilization", "kv_offloading_size")}
    engine |= {name: options.text(name) for name in ("dtype", "kv_cache_dtype")}
    engine |= {name: options.switch(name) for name in _SWITCHES}
    engine["quantization"] = options.text("quantization", "q")
    ranks = max(engine["data_parallel_size"] or 1, 1)
    engine["api_server_count"] = divided(options.count("api_server_count", "asc"), ranks)
    engine["speculative_config"] = _speculation(options)
    engine["kv_offloading_size"] = engine["kv_offloading_size"] or None
    role = role_of(options) or _ROLES.get(str(options.values.get("kv_transfer_config.kv_role")), "")
    if role:
        options.within("kv_transfer_config")
    options.raw(*_PLACING)
    later = [
        is_later_host(options, "node_rank", "r"),
        is_later_host(options, "data_parallel_start_rank", "dpr"),
    ]
    return Server(engine, role=role, is_follower=options.switch("headless") or any(later))
