"""A GPU's memory as a sum of named parts, and what an engine leaves of it for the KV cache.

The figures for activations and buffers are fitted to vLLM's start-up logs. `docs/engines.md` has the errors.
"""

from typing import NamedTuple

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model
from hwbed.sim.cost.placement import Drafter, Placement, stage_layers
from hwbed.sim.server.resident import LATENT_EXPANSION, dense_bytes, expert_bytes, keeps_workspace
from hwbed.sim.stacks.stack import Stack

GIB = 2**30
# vLLM's trial run samples for every slot.
_SORTING_BYTES_PER_LOGIT, _SAMPLING_BYTES_PER_LOGIT = 37.7, 14.4
_LIBRARY_BYTES = 0.33 * GIB
_LATENT_WORKSPACE_TOKENS = 65_536
# With several GPUs: the older all-reduce buffers, the newer ones, and NCCL's own.
_OLD_LINK_BYTES, _LINK_BYTES, _NCCL_BYTES = 0.5 * GIB, 1.85 * GIB, 1.5 * GIB
# No log here has these two, so they are our estimates.
_GRAPH_BYTES_PER_LAYER, _CONTEXT_BYTES = 18 * 2**20, 0.5 * GIB


class Weights(NamedTuple):
    """Bytes on one GPU."""

    matrices: float
    experts: float
    embeddings: float
    """The input tables, the head, the rotary tables and any towers."""
    drafter: float


class GpuMemory(NamedTuple):
    """The bytes of one GPU, which add up to what its driver reports. In a pipeline, of the tightest stage."""

    matrices: float
    experts: float
    embeddings: float
    """The input tables, the head, the rotary tables and any towers."""
    drafter: float
    activations: float
    runtime: float
    """Libraries, CUDA graphs and the links' buffers."""
    kv_cache: float
    unused: float

    @property
    def weights(self) -> float:
        """What vLLM logs as the model's size."""
        return self.matrices + self.experts + self.embeddings + self.drafter


MEMORY_TITLES = (
    *("Dense matrices", "Experts", "Embeddings and towers", "Drafter"),
    *("Activations", "Runtime", "KV cache", "Unused"),
)


def weights_of(
    gpu: Gpu, stack: Stack, model: Model, drafter: Drafter | None, placement: Placement, stage: int = 0
) -> Weights:
    counts = [stage_layers(model.layers, placement.stages, each) for each in range(stage + 1)]
    own, gpus = range(sum(counts[:-1]), sum(counts)), placement.tensor
    matrices = experts = 0.0
    for group in model.groups:
        count = sum(index in own for index in group.indices) if placement.stages > 1 else group.count
        matrices += count * dense_bytes(group.layer, gpus)
        experts += (
            count * expert_bytes(gpu, stack, group.layer.experts, placement) if group.layer.experts else 0
        )
    is_first, is_last = stage == 0, stage == placement.stages - 1
    tables = 2 * (model.table_parameters + model.tower_parameters) if is_first else 0
    head = model.head.bytes if is_last and not (model.tied_head and is_first) else 0
    drafting = 0.0
    if drafter and is_last:
        drafting = drafter.copies * sum(
            weights_of(gpu, stack, drafter.model, None, placement._replace(stages=1))
        )
    return Weights(matrices, experts, (tables + head) / gpus + model.rope_bytes, drafting)


def activation_bytes(
    gpu: Gpu, model: Model, placement: Placement, stack: Stack, rows: int, budget: int
) -> float:
    """Return the peak of a trial step with the whole token budget, which then samples for `rows` tokens."""
    per_logit = _SORTING_BYTES_PER_LOGIT if stack.sampler_sorts else _SAMPLING_BYTES_PER_LOGIT
    width = max(group.layer.mlp_width for group in model.groups) / placement.tensor
    forward = 2 * budget * (4 * model.hidden_size + 3 * width)
    # Latent attention expands a long context into every head's keys and values, a workspace at a time.
    expanded = (matrix.outputs for matrix in model.matrices() if matrix.name.endswith(LATENT_EXPANSION))
    forward += 2 * _LATENT_WORKSPACE_TOKENS * max(expanded, default=0) / placement.tensor
    if placement.data > 1:  # The experts take the tokens of every rank.
        forward += 2 * budget * placement.data * model.hidden_size
    workspace = 0.0
    for _, experts in model.routed():
        own = experts.width / (1 if placement.expert_parallel else placement.stage_gpus)
        visits = budget * placement.data * experts.chosen
        routed = 2 * visits * (max(2 * own, experts.token_width) + own)
        if keeps_workspace(gpu, experts):
            workspace = max(workspace, routed)
        else:
            forward = max(forward, routed)
    return max(per_logit * model.vocab_size * rows, forward) + workspace


def runtime_bytes(model: Model, placement: Placement, stack: Stack, *, eager: bool) -> float:
    held = _LIBRARY_BYTES + (_CONTEXT_BYTES if stack.counts_context else 0)
    if placement.gpus > 1:
        held += _OLD_LINK_BYTES if stack.sampler_sorts else _LINK_BYTES
        held += _NCCL_BYTES if stack.counts_link_buffers else 0
    if stack.sizing != "estimated" and not eager:
        held += _GRAPH_BYTES_PER_LAYER * model.layers / placement.stages
    return held


def sized(
    gpu: Gpu, stack: Stack, share: float, weights: Weights, activations: float, runtime: float
) -> GpuMemory:
    """Apply the engine's rule, with `share` as its setting. The KV cache is negative if nothing is left."""
    total, resident = gpu.memory_bytes, sum(weights) + runtime
    if stack.sizing == "static-fraction":  # SGLang's share covers only the weights and the KV cache.
        kv = share * (total - _CONTEXT_BYTES) - sum(weights)
    elif stack.sizing == "free-fraction":  # TensorRT-LLM's is a share of what is left.
        kv = share * (total - _CONTEXT_BYTES - resident - activations)
    elif stack.sizing == "measured":
        margin = max(2 * GIB if gpu.arch.vendor == "amd" else GIB, 0.75 * activations)
        kv = min(share * total, total - _CONTEXT_BYTES - margin) - resident - activations
    else:
        kv = share * total - resident - activations
    return with_kv_cache(GpuMemory(*weights, activations, runtime, 0.0, total - resident - activations), kv)


def with_kv_cache(memory: GpuMemory, kv_bytes: float) -> GpuMemory:
    """Where the cache leaves less than our estimate of the activations, they are taken to be smaller."""
    left = memory.kv_cache + memory.unused - kv_bytes
    short = min(left, 0.0)
    activations = max(memory.activations + short, 0.0)
    runtime = memory.runtime + short + memory.activations - activations
    return memory._replace(activations=activations, runtime=runtime, kv_cache=kv_bytes, unused=max(left, 0.0))
