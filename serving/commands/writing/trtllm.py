"""`trtllm-serve`. What has no flag goes in a file of options. Its tensor size is that of all ranks together.

The options agree with NVIDIA aiconfigurator's templates where those have them. The rest are recalled.
"""

from typing import Any

from hwbed.serving.commands.writing.replica import Replica
from hwbed.serving.commands.writing.shell import Code, command, required, word
from hwbed.sim.server.sizing import GIB

_NAMES = {
    "pipeline_parallel_size": "pp_size",
    "max_num_seqs": "max_batch_size",
    "max_num_batched_tokens": "max_num_tokens",
    "max_model_len": "max_seq_len",
}
_CACHE = {
    "gpu_memory_utilization": "free_gpu_memory_fraction",
    "block_size": "tokens_per_block",
    "enable_prefix_caching": "enable_block_reuse",
}
_DRAFTERS = {"mtp": "MTP", "eagle3": "Eagle", "draft_model": "DraftTarget", "ngram": "NGram"}
PD_NOTE = "The router takes each URL as host:port, without http://."


def _cache(replica: Replica) -> dict[str, Any]:
    settings, server, cache = replica.settings, replica.server, replica.take(_CACHE)
    if settings.pop("kv_cache_dtype", "auto") != "auto":
        cache["dtype"] = "fp8" if server.placement.kv_bytes == 1 else "auto"
    if replica.take({"kv_cache_tokens": "tokens", "kv_cache_memory_bytes": "bytes"}):
        cache["max_tokens"] = server.kv_cache_tokens
    if gib := settings.pop("kv_offloading_size", None):
        cache["host_cache_size"] = int(gib * GIB / server.placement.tensor)
    return cache


def _options(replica: Replica) -> dict[str, Any]:
    settings = replica.settings
    options = {"kv_cache_config": _cache(replica)}
    options |= replica.take({name: name for name in ("enable_chunked_prefill", "stream_interval", "dtype")})
    more: dict[str, Any] = {"enable_attention_dp": True} if replica.server.placement.data > 1 else {}
    if "async_scheduling" in settings:
        more["disable_overlap_scheduler"] = not settings.pop("async_scheduling")
    if settings.pop("enforce_eager", False):
        more["cuda_graph_config"] = None
    if config := settings.pop("speculative_config", None):
        length = "num_nextn_predict_layers" if config.method == "mtp" else "max_draft_len"
        more["speculative_config"] = {
            "decoding_type": _DRAFTERS[config.method],
            length: config.num_speculative_tokens,
        }
        if drafter := replica.drafter(config):
            more["speculative_config"]["speculative_model_dir"] = drafter
    if replica.role != "alone":
        more["cache_transceiver_config"] = {"backend": "DEFAULT"}
    return options | more


def lines(replica: Replica) -> list[str]:
    settings, placement, start = replica.settings, replica.server.placement, "trtllm-serve"
    for name in ("tensor_parallel_size", "data_parallel_size"):
        settings.pop(name, None)
    flags = {"backend": "pytorch", "tp_size": placement.stage_gpus, **replica.take(_NAMES)}
    if settings.pop("enable_expert_parallel", False):
        flags["ep_size"] = placement.stage_gpus
    if replica.hosts > 1:
        each = -(-placement.gpus // replica.hosts)
        replica.notes.append(
            f"A replica of {placement.gpus} GPUs spans {replica.hosts} hosts. Run this on the first, with "
            f"HOSTS set for mpirun, as in first:{each},second:{each}."
        )
        start = f"mpirun -n {placement.gpus} --host {required('HOSTS')} trtllm-llmapi-launch {start}"
        flags["gpus_per_node"] = each
    if replica.port:
        flags |= {"host": "0.0.0.0", "port": replica.port}
    flags["extra_llm_api_options"] = Code('"$options"')
    return [
        "options=$(mktemp)",
        f'echo {word(_options(replica))} > "$options"',
        command(f"{start} {word(replica.model)}", flags, dashes=False),
    ]


def router(name: str) -> list[str]:
    policy = {"round-robin": "round_robin", "least-loaded": "load_balancing"}.get(name, "kv_cache_aware")
    return [
        "pool() {",
        "  printf '%s:\\n  num_instances: %d\\n' \"$1\" $(($# - 1))",
        f"  printf '  router: {{type: {policy}}}\\n  urls:\\n'",
        "  printf '  - %s\\n' \"${@:2}\"",
        "}",
        "config=$(mktemp)",
        'printf \'hostname: 0.0.0.0\\nport: %d\\nbackend: pytorch\\n\' "${PORT:-8000}" > "$config"',
        'pool context_servers ${PREFILL_URLS:?} >> "$config"',
        'pool generation_servers ${DECODE_URLS:?} >> "$config"',
        'trtllm-serve disaggregated -c "$config"',
    ]
