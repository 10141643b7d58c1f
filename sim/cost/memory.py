"""Paged KV memory: how much a GPU has room for, and how much a sequence takes.

A page is one block of tokens in one layer, so that sliding layers can hold fewer than full ones.
"""

from typing import NamedTuple

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model
from hwbed.sim.cost.step import Layers, Placement

# A card sold as N GB has about N GiB, less the driver's share.
BYTES_PER_SOLD_GB = 0.99 * 2**30
# vLLM sizes its cache after a trial run that samples for every slot. Fitted to the 5.9 MB a slot
# that runs of Qwen3-8B show.
_SAMPLER_BYTES_PER_LOGIT = 39


class Limits(NamedTuple):
    """What the engine may hold and do at once."""

    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    pages: int
    reserve_full_prompt: bool


def pages_held(layers: Layers, block_size: int, tokens: int) -> int:
    pages = layers.full * ((tokens + block_size - 1) // block_size)
    if layers.sliding:
        pages += layers.sliding * ((min(tokens, layers.window) + block_size - 1) // block_size)
    return pages


def gpu_bytes(
    gpu: Gpu, model: Model, placement: Placement, utilization: float, slots: int, budget: int
) -> tuple[float, float, float]:
    """Return the bytes that one GPU may use, and those that the weights and the activations take."""
    sampler = _SAMPLER_BYTES_PER_LOGIT * model.vocab_size * slots
    forward = 2 * budget * (4 * model.hidden_size + 3 * model.ffn_width / placement.tensor)
    usable = gpu.memory_gb * BYTES_PER_SOLD_GB * utilization
    dense = model.weight_bytes - model.experts.bytes
    return usable, dense / placement.tensor + model.experts.bytes / placement.gpus, max(sampler, forward)
