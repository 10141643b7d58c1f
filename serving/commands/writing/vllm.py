"""`vllm serve`."""

from typing import Any

from hwbed.serving.commands.writing.replica import HEAD_ADDRESS, NODE_RANK, Replica, router_lines
from hwbed.serving.commands.writing.shell import command, word

_SINCE = {
    **{"api_server_count": "0.10", "async_scheduling": "0.10", "kv_cache_memory_bytes": "0.10.2"},
    **{"stream_interval": "0.11.1", "kv_offloading_size": "0.11.1", "language_model_only": "0.17"},
    "scheduler_reserve_full_isl": "0.19",
}
_KV_ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}
_RAY = (
    f"if [ {NODE_RANK} != 0 ]; then exec ray start --block --address {HEAD_ADDRESS}:6379; fi",
    "ray start --head --port 6379",
)
_SIDE_CHANNEL = (
    'export VLLM_NIXL_SIDE_CHANNEL_HOST="${HOST_ADDRESS:?}"',
    'export VLLM_NIXL_SIDE_CHANNEL_PORT="${SIDE_PORT:-%d}"',
)
PD_NOTE = (
    "This needs `pip install nixl vllm-router`. Set HOST_ADDRESS to each host's own IP address. Replicas of "
    "one pool that share a host also need a SIDE_PORT each, at least 100 apart."
)


def _speculation(replica: Replica, flags: dict[str, Any]) -> dict[str, Any]:
    config = flags["speculative_config"]
    is_old_mtp = config.method == "mtp" and not replica.stack.reaches("0.11")
    own = {
        "method": "deepseek_mtp" if is_old_mtp else config.method,
        "num_speculative_tokens": config.num_speculative_tokens,
    }
    drafter = replica.drafter(config)
    return own | ({"model": drafter} if drafter else {})


def _across_hosts(replica: Replica, flags: dict[str, Any]) -> tuple[list[str], list[str]]:
    """Add the flags that join the hosts. Return the lines before the command, and its last words."""
    replica.note_hosts()
    has_ranks = replica.server.placement.data > 1
    if not replica.stack.reaches("0.11.1"):  # Until then, only Ray could.
        flags["distributed_executor_backend"] = "ray"
        flags["data_parallel_backend"] = "ray" if has_ranks else None
        return list(_RAY), []
    flags |= {"nnodes": replica.hosts, "node_rank": NODE_RANK, "master_addr": HEAD_ADDRESS}
    flags["data_parallel_address"] = HEAD_ADDRESS if has_ranks else None
    count = flags.pop("api_server_count", None)  # A headless host refuses it.
    front = f"front=(--api-server-count {count})" if count else "front=()"
    return [front, f"[ {NODE_RANK} = 0 ] || front=(--headless)"], ['"${front[@]}"']


def lines(replica: Replica) -> list[str]:
    settings, server, before, last = replica.settings, replica.server, list[str](), list[str]()
    allows_long = settings.pop("allow_long_max_model_len", False)
    if settings.pop("kv_cache_tokens", None):  # vLLM logs tokens, and takes only bytes.
        settings["kv_cache_memory_bytes"] = int(server.memory.kv_cache + 1)
    if "api_server_count" in settings:
        settings["api_server_count"] *= server.placement.data
    flags = replica.take({name: name for name in settings}, _SINCE)
    if "speculative_config" in flags:
        flags["speculative_config"] = _speculation(replica, flags)
    flags["port"] = replica.port
    if replica.hosts > 1:
        before, last = _across_hosts(replica, flags)
    if replica.role != "alone":
        flags["kv_transfer_config"] = {"kv_connector": "NixlConnector", "kv_role": _KV_ROLES[replica.role]}
        host, port = _SIDE_CHANNEL
        before = [host, port % (5600 if replica.role == "prefill" else 6600), *before]
    start = "VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 " if allows_long else ""
    return [*before, command(f"{start}vllm serve {word(replica.model)}", flags, *last)]


def router(name: str) -> list[str]:
    return router_lines("vllm-router --vllm-pd-disaggregation", name)
