"""The time of one engine step, from the model's FLOPs and bytes and the GPU's rates.

Both engines run these functions, the fast one after compiling them. A key is one token's KV in
one layer, and a pair is one query token meeting one key; both are summed over layers.
"""

import math
from typing import NamedTuple

from hwbed.core.gpu import Gpu
from hwbed.core.model import Model, Weights
from hwbed.sim.stacks import Constants


class Layers(NamedTuple):
    full: int
    sliding: int
    window: int


def keys_held(layers: Layers, tokens: int) -> int:
    """Return the keys of a sequence, which are also the keys that its last token attends to."""
    return layers.full * tokens + layers.sliding * min(tokens, layers.window)


def _pairs_up_to(layers: Layers, tokens: int) -> int:
    inside = min(tokens, layers.window)
    sliding = inside * (inside + 1) // 2 + (tokens - inside) * inside
    return layers.full * (tokens * (tokens + 1) // 2) + layers.sliding * sliding


class Prefill(NamedTuple):
    """The prefill chunks of one step, summed."""

    chunks: int
    tokens: int
    longest: int
    keys: int
    pairs: int


def no_prefill() -> Prefill:
    return Prefill(0, 0, 0, 0, 0)


def with_chunk(prefill: Prefill, layers: Layers, start: int, tokens: int) -> Prefill:
    """Add a chunk of `tokens` that follows `start` tokens already computed."""
    return Prefill(
        prefill.chunks + 1,
        prefill.tokens + tokens,
        max(prefill.longest, tokens),
        prefill.keys + keys_held(layers, start + tokens),
        prefill.pairs + _pairs_up_to(layers, start + tokens) - _pairs_up_to(layers, start),
    )


class StepCost(NamedTuple):
    """Seconds per unit of work, for one model on its GPUs."""

    layers: Layers
    exposed: float
    step_s: float
    dense_read_s: float
    dense_token_s: float
    experts_read_s: float
    experts_token_s: float
    expert_miss_log: float
    """The logarithm of the chance that a token passes over a given expert."""
    head_read_s: float
    head_row_s: float
    link_token_s: float
    decode_s: float
    key_read_s: float
    decode_pair_s: float
    prefill_pair_s: float
    mixed_key_s: float
    mixed_padding_s: float


def _matmul_seconds(cost: StepCost, memory_s: float, compute_s: float) -> float:
    """The roofline, plus the part of the lesser time that the greater fails to hide."""
    return max(memory_s, compute_s) + cost.exposed * min(memory_s, compute_s)


def step_seconds(cost: StepCost, decodes: int, decode_keys: int, prefill: Prefill) -> float:
    tokens = decodes + prefill.tokens
    seconds = cost.step_s + decodes * cost.decode_s + tokens * cost.link_token_s
    seconds += _matmul_seconds(cost, cost.dense_read_s, tokens * cost.dense_token_s)
    if cost.experts_read_s > 0:
        touched = 1 - math.exp(tokens * cost.expert_miss_log)  # under uniform routing
        seconds += _matmul_seconds(cost, touched * cost.experts_read_s, tokens * cost.experts_token_s)
    seconds += _matmul_seconds(cost, cost.head_read_s, (decodes + prefill.chunks) * cost.head_row_s)
    seconds += decode_keys * max(cost.key_read_s, cost.decode_pair_s)
    if prefill.tokens > 0:
        seconds += max(prefill.keys * cost.key_read_s, prefill.pairs * cost.prefill_pair_s)
        # Interference: what the attention kernel loses when one batch holds both kinds of work.
        seconds += decode_keys * cost.mixed_key_s + decodes * prefill.longest * cost.mixed_padding_s
    return seconds


def step_cost(gpu: Gpu, model: Model, constants: Constants, gpus: int) -> StepCost:
    """Cost `model` split evenly over `gpus` GPUs by tensor parallelism."""
    bytes_per_s = gpu.memory_bandwidth_gb_s * 1e9

    def read_s(weights: Weights) -> float:
        return weights.bytes / gpus / (bytes_per_s * constants.weight_bandwidth_efficiency)

    def token_s(weights: Weights) -> float:
        # A GPU that lacks the format unpacks the weights and multiplies in BF16.
        tflops: float = getattr(gpu.tflops, weights.arithmetic) or gpu.tflops.bf16
        return 2 * weights.parameters / gpus / (tflops * 1e12 * constants.matmul_efficiency)

    attention = model.attention
    attention_flops_per_s = gpus * gpu.tflops.bf16 * 1e12 * constants.attention_efficiency
    key_read_s = model.key_bytes(gpus) / (bytes_per_s * constants.kv_bandwidth_efficiency)
    head = Weights(model.vocab_size * model.hidden_size)
    chosen = model.experts_per_token / max(model.expert_count, 1)
    group = max(attention.query_heads // max(attention.kv_heads, gpus), 1)
    # vLLM's MLA back ends run prefill and decode as separate kernels, which cannot interfere.
    interferes = not attention.latent
    link_step_s = link_token_s = 0.0
    if gpus > 1 and gpu.link is not None:  # Each layer has two ring all-reduces of 16-bit activations.
        link_step_s = 2 * model.layers * gpu.link.latency_us * 1e-6
        sent_bytes = 2 * model.layers * 2 * model.hidden_size * 2 * (gpus - 1) / gpus
        link_token_s = sent_bytes / (gpu.link.bandwidth_gb_s * 1e9)
    return StepCost(
        layers=Layers(model.layers - model.sliding_layers, model.sliding_layers, model.window),
        exposed=1 - constants.matmul_overlap,
        step_s=constants.step_overhead_ms * 1e-3 + link_step_s,
        dense_read_s=read_s(model.dense),
        dense_token_s=token_s(model.dense),
        experts_read_s=read_s(model.experts),
        experts_token_s=token_s(model.experts) * chosen,
        expert_miss_log=math.log(max(1 - chosen, 1e-300)),
        head_read_s=read_s(head),
        head_row_s=token_s(head),
        link_token_s=link_token_s,
        decode_s=constants.decode_overhead_us * 1e-6,
        key_read_s=key_read_s,
        decode_pair_s=attention.decode_flops_per_pair / attention_flops_per_s,
        prefill_pair_s=attention.prefill_flops_per_pair / attention_flops_per_s,
        mixed_key_s=interferes * key_read_s * (group - 1) * constants.mixed_kv_reread,
        mixed_padding_s=interferes * model.layers / gpus * constants.mixed_padding_ns * 1e-9,
    )
