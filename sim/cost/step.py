"""The time of one engine step: the kernels of every layer, the links and the host.

Both engines run these functions, the fast one after compiling them. Like those of `kernels.py`,
they also take arrays.
"""

import math
from typing import NamedTuple

import numpy as np

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model, Weights
from hwbed.sim.cost.constants import Constants, sustained
from hwbed.sim.cost.kernels import (
    AttentionCost,
    Prefill,
    Real,
    all_reduce_rates,
    attention_cost,
    combined_seconds,
    decode_attention_seconds,
    matmul_rates,
    mixed_attention_seconds,
    routing_bytes,
    small_kernel_bytes,
    weight_bytes_per_s,
)

SMALL_KERNELS = 5  # in a layer: two norms, the rotary embedding, the KV write and the activation
_MATMULS = 4  # in a dense layer: QKV, output, gate and up, down
_SAMPLER_BYTES_PER_LOGIT = 10  # read at 16 bits, written at 32, and read again


class Layers(NamedTuple):
    full: int
    sliding: int
    window: int

    @classmethod
    def of(cls, model: Model) -> "Layers":
        return cls(model.layers - model.sliding_layers, model.sliding_layers, model.window)


def keys_held(layers: Layers, tokens: int) -> int:
    """Return the keys of a sequence, which are also the keys that its last token attends to."""
    return layers.full * tokens + layers.sliding * min(tokens, layers.window)


def _pairs_up_to(layers: Layers, tokens: int) -> int:
    inside = min(tokens, layers.window)
    sliding = inside * (inside + 1) // 2 + (tokens - inside) * inside
    return layers.full * (tokens * (tokens + 1) // 2) + layers.sliding * sliding


def no_prefill() -> Prefill:
    return Prefill(0, 0, 0, 0, 0, 0, 0)


def with_chunk(prefill: Prefill, layers: Layers, start: int, tokens: int) -> Prefill:
    """Add a chunk of `tokens` that follows `start` tokens already computed."""
    keys = keys_held(layers, start + tokens)
    pairs = _pairs_up_to(layers, start + tokens) - _pairs_up_to(layers, start)
    return Prefill(
        prefill.chunks + 1,
        prefill.tokens + tokens,
        max(prefill.longest, tokens),
        prefill.keys + keys,
        prefill.pairs + pairs,
        max(prefill.most_keys, keys),
        max(prefill.most_pairs, pairs),
    )


class Placement(NamedTuple):
    """How a model is laid over GPUs and run."""

    tensor: int = 1
    data: int = 1
    """Ranks that each hold the dense weights and serve their own requests, but share the experts."""
    expert_parallel: bool = False
    """Each GPU holds whole experts, not a slice of every one."""
    kv_bytes: int = 2
    eager: bool = False

    @property
    def gpus(self) -> int:
        return self.tensor * self.data


class ExpertCost(NamedTuple):
    read_s: float
    """Of all the experts on one GPU. 0 for a dense model."""
    token_s: float
    routing_s: float
    miss_log: float
    """The logarithm of the chance that a token passes over a given expert."""
    read_spread: float
    """Under expert parallelism a step waits for the busiest GPU. It reads `read_spread * sqrt(p * (1 - p))`
    more than the mean share p of its experts."""
    token_spread: float
    """The busiest GPU computes as if the step had `token_spread * sqrt(tokens)` more tokens."""


class StepCost(NamedTuple):
    """Seconds per unit of work, for one model on its GPUs."""

    layers: Layers
    attention: AttentionCost
    experts: ExpertCost
    ranks: float
    overlap: float
    fixed_s: float
    dense_read_s: float
    dense_token_s: float
    small_launch_s: float
    small_token_s: float
    head_read_s: float
    head_row_s: float
    request_s: float
    link_token_s: float
    least_s: float
    scale: float = 1.0
    """Stretches every step, to try the ends of an error band."""


def _expert_seconds(cost: ExpertCost, tokens: Real, overlap: float) -> Real:
    touched = 1 - np.exp(tokens * cost.miss_log)  # under uniform routing
    touched = np.minimum(touched + cost.read_spread * np.sqrt(touched * (1 - touched)), 1.0)
    load = tokens + cost.token_spread * np.sqrt(tokens)
    return combined_seconds(touched * cost.read_s, load * cost.token_s, overlap) + tokens * cost.routing_s


def batch_seconds(cost: StepCost, decodes: Real, keys: Real, prefill: Prefill, has_prefill: bool) -> Real:
    """Time steps that all have a prefill, or all lack one."""
    # Data-parallel ranks step together, at the pace of the busiest. Decodes spread evenly; a chunk cannot.
    own_decodes = np.ceil(decodes / cost.ranks)
    own_keys = keys * (own_decodes / np.maximum(decodes, 1))
    if has_prefill:
        own = Prefill(
            np.maximum(prefill.chunks / cost.ranks, 1.0),
            np.maximum(prefill.tokens / cost.ranks, prefill.longest),
            prefill.longest,
            np.maximum(prefill.keys / cost.ranks, prefill.most_keys),
            np.maximum(prefill.pairs / cost.ranks, prefill.most_pairs),
            prefill.most_keys,
            prefill.most_pairs,
        )
        seconds = mixed_attention_seconds(cost.attention, own_decodes, own_keys, own)
        requests, tokens = own_decodes + own.chunks, own_decodes + own.tokens
    else:
        seconds = decode_attention_seconds(cost.attention, own_decodes, own_keys)
        requests = tokens = own_decodes
    seconds += cost.fixed_s + requests * cost.request_s + tokens * cost.link_token_s
    seconds += combined_seconds(cost.dense_read_s, tokens * cost.dense_token_s, cost.overlap)
    seconds += combined_seconds(cost.small_launch_s, tokens * cost.small_token_s, 1.0)
    seconds += combined_seconds(cost.head_read_s, requests * cost.head_row_s, cost.overlap)
    if cost.experts.read_s > 0:
        seconds += _expert_seconds(cost.experts, decodes + prefill.tokens, cost.overlap)
    return cost.scale * np.maximum(seconds, cost.least_s)


def step_seconds(cost: StepCost, decodes: int, keys: int, prefill: Prefill) -> float:
    return float(batch_seconds(cost, decodes, keys, prefill, prefill.tokens > 0))


def _expert_cost(gpu: Gpu, model: Model, constants: Constants, placement: Placement) -> ExpertCost:
    if not model.expert_count:
        return ExpertCost(0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    gpus, count, chosen = placement.gpus, model.expert_count, model.experts_per_token
    bytes_per_s = weight_bytes_per_s(gpu, constants)
    flops_per_s = matmul_rates(gpu, constants, model.experts.arithmetic)[0] * constants.expert_efficiency
    # The largest of n normal draws is about this many deviations above their mean (0.56 for two).
    busiest = 0.85 * math.log(gpus) ** 0.8 if placement.expert_parallel else 0.0
    visit_bytes = routing_bytes(model.hidden_size, model.expert_width / gpus)
    return ExpertCost(
        read_s=model.experts.bytes / gpus / bytes_per_s,
        token_s=2 * model.active_expert_parameters / gpus / flops_per_s,
        routing_s=model.expert_layers * chosen * visit_bytes / bytes_per_s,
        miss_log=math.log(max(1 - chosen / count, 1e-300)),
        read_spread=busiest * math.sqrt(gpus / count),
        token_spread=busiest * math.sqrt(gpus / chosen),
    )


def _link_cost(gpu: Gpu, model: Model, constants: Constants, placement: Placement) -> tuple[float, float]:
    """Return the seconds per step and per token of the busiest rank. Activations travel at 16 bits."""
    step_s = token_s = 0.0
    if placement.tensor > 1:  # an all-reduce after attention, and one after the feed-forward block
        latency_s, byte_s = all_reduce_rates(gpu, constants, placement.tensor)
        step_s, token_s = 2 * model.layers * latency_s, 2 * model.layers * 2 * model.hidden_size * byte_s
    if placement.data > 1:
        # Each MoE layer does an all-gather and a reduce-scatter. Together they move one all-reduce's bytes.
        latency_s, byte_s = all_reduce_rates(gpu, constants, placement.data)
        step_s += 2 * model.expert_layers * latency_s
        # Every rank is taken to be padded to the busiest one's tokens.
        token_s += model.expert_layers * placement.data * 2 * model.hidden_size * byte_s
    return step_s, token_s


def step_cost(gpu: Gpu, model: Model, constants: Constants, placement: Placement) -> StepCost:
    constants = sustained(constants)
    gpus, layers, bytes_per_s = placement.tensor, model.layers, weight_bytes_per_s(gpu, constants)
    flops_per_s, launch_s = matmul_rates(gpu, constants, model.dense.arithmetic)
    head = Weights(model.vocab_size * model.hidden_size)
    attention = attention_cost(
        gpu, constants, model.attention, layers=layers, gpus=gpus, kv_bytes=placement.kv_bytes
    )
    link_step_s, link_token_s = _link_cost(gpu, model, constants, placement)
    # In a layer of experts, the router takes the place of the two feed-forward products.
    launches_s = (_MATMULS * layers - model.expert_layers) * launch_s + attention.launch_s
    launches_s += model.expert_layers * constants.expert_launch_us * 1e-6
    dense_width = model.ffn_width * (1 - model.expert_layers / layers) / gpus
    return StepCost(
        layers=Layers.of(model),
        attention=AttentionCost._make(map(float, attention)),
        experts=_expert_cost(gpu, model, constants, placement),
        ranks=float(placement.data),
        overlap=float(constants.matmul_overlap),
        fixed_s=constants.step_overhead_ms * 1e-3 + launches_s + link_step_s,
        dense_read_s=model.dense.bytes / gpus / bytes_per_s,
        dense_token_s=2 * model.dense.parameters / gpus / flops_per_s,
        small_launch_s=SMALL_KERNELS * layers * constants.small_kernel_us * 1e-6,
        small_token_s=layers * small_kernel_bytes(model.hidden_size, dense_width) / bytes_per_s,
        head_read_s=head.bytes / gpus / bytes_per_s,
        head_row_s=2 * head.parameters / gpus / matmul_rates(gpu, constants, "bf16")[0],
        request_s=constants.request_overhead_us * 1e-6
        + _SAMPLER_BYTES_PER_LOGIT * model.vocab_size / bytes_per_s,
        link_token_s=link_token_s,
        least_s=placement.eager * layers * constants.eager_layer_us * 1e-6,
    )
