"""What a serving result rests on, in words for its report."""

from collections.abc import Iterable

from hwbed.sim.deployment import Deployment
from hwbed.sim.stacks import attention_kernel, constants

_MOST_LISTED = 12


def assumptions(deployments: Iterable[Deployment]) -> list[str]:
    servers: dict[str, None] = {}  # ordered sets
    notes: dict[str, None] = {}
    for deployment in deployments:
        servers[_describe(deployment)] = None
        notes.update(dict.fromkeys(deployment.model.notes))
        if deployment.model.expert_count:
            notes["Tokens choose their experts uniformly, so a step reads as many experts as it can."] = None
        if deployment.max_model_len > (limit := deployment.model.max_length):
            notes[f"{deployment.model.name} is taken to be extended past its own {limit:,} tokens."] = None
        if deployment.gpus > 1:
            notes[
                "Tensor parallelism splits work evenly, and its all-reduces reach the link's full bandwidth."
            ] = None
    more = (
        [f"run.json has the other {len(servers) - _MOST_LISTED:,} servers."]
        if len(servers) > _MOST_LISTED
        else []
    )
    return [
        "Step times come from FLOPs, bytes and a few constants. The constants rest on measurements of "
        "Qwen3-8B on H200 and RTX PRO 6000 Server; other GPUs and models are extrapolated. Read a gap of a "
        "few percent as a tie.",
        "The engine follows vLLM V1, without prefix caching, speculative decoding or network delay.",
        *notes,
        *list(servers)[:_MOST_LISTED],
        *more,
    ]


def _describe(deployment: Deployment) -> str:
    gpu, limits = deployment.gpu, deployment.limits
    reread = constants(gpu, deployment.stack).mixed_kv_reread
    return (
        f"{deployment.model.name} on {deployment.gpus} × {gpu.name} ({gpu.memory_bandwidth_gb_s:,.0f} GB/s, "
        f"{gpu.tflops.bf16:,.0f} BF16 TFLOP/s): {limits.max_num_seqs:,} slots, "
        f"{limits.max_num_batched_tokens:,} tokens a step, {deployment.kv_cache_tokens:,} tokens of KV "
        f"memory; {deployment.stack} with {attention_kernel(gpu)}, mixed_kv_reread {reread:g}."
    )
