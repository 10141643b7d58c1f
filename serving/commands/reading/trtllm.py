"""The flags of `trtllm-serve`, and the keys of its file of options."""

from typing import Any

from hwbed.serving.commands.reading.options import Options
from hwbed.serving.commands.reading.server import Server, opposite, role_of, tensor_size, whole_experts
from hwbed.sim.server.sizing import GIB

_METHODS = {"eagle": "eagle3", "drafttarget": "draft_model"}
_FRACTION = "free_gpu_memory_fraction"


def _speculation(options: Options) -> dict[str, Any] | None:
    config = options.within("speculative_config")
    name = (config.text("decoding_type") or "").lower()
    found = {
        "method": _METHODS.get(name, name),
        "model": config.raw("speculative_model_dir", "speculative_model")[1],
        "num_speculative_tokens": config.count("num_nextn_predict_layers", "max_draft_len"),
    }
    options.values |= {f"speculative_config.{key}": value for key, value in config.values.items()}
    return found if name else None


def read(options: Options) -> Server:
    notes: list[str] = []
    gpus = options.count("tp_size", "tensor_parallel_size")
    ranks = max(gpus or 1, 1) if options.switch("enable_attention_dp") else 1
    tensor, experts = tensor_size(gpus, ranks), options.count("ep_size", "moe_expert_parallel_size")
    host_bytes = options.count("kv_cache_config.host_cache_size")
    has_no_graphs = options.values.get("cuda_graph_config", True) is None
    if has_no_graphs:
        options.raw("cuda_graph_config")
    engine = {
        "tensor_parallel_size": tensor,
        "pipeline_parallel_size": options.count("pp_size", "pipeline_parallel_size"),
        "data_parallel_size": ranks,
        "enable_expert_parallel": whole_experts(experts, gpus, notes),
        "max_num_seqs": options.count("max_batch_size"),
        "max_num_batched_tokens": options.count("max_num_tokens"),
        "max_model_len": options.count("max_seq_len"),
        "gpu_memory_utilization": options.number(
            f"kv_cache_{_FRACTION}", _FRACTION, f"kv_cache_config.{_FRACTION}"
        ),
        "kv_cache_tokens": options.count("kv_cache_config.max_tokens"),
        "block_size": options.count("kv_cache_config.tokens_per_block"),
        "dtype": options.text("dtype"),
        "kv_cache_dtype": options.text("kv_cache_dtype", "kv_cache_config.dtype"),
        "enforce_eager": has_no_graphs or opposite(options.switch("use_cuda_graph")),
        "enable_prefix_caching": options.switch("kv_cache_config.enable_block_reuse"),
        "kv_offloading_size": round(host_bytes * (tensor or 1) / GIB, 3) if host_bytes else None,
        "enable_chunked_prefill": options.switch("enable_chunked_prefill"),
        "async_scheduling": opposite(options.switch("disable_overlap_scheduler")),
        "stream_interval": options.count("stream_interval"),
        "speculative_config": _speculation(options),
    }
    if options.values.get("backend") == "pytorch":
        options.raw("backend")
    options.raw("gpus_per_node", "moe_tensor_parallel_size")
    options.within("cache_transceiver_config")
    return Server(engine, role=role_of(options), notes=notes)
