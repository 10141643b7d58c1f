"""The time of each kind of kernel.

The engines call these functions with numbers, the fast one after compiling them. Calibration calls
the same functions with an array of measurements in place of each number.

A key is one token's KV in one layer, and a pair is one query token meeting one key. Both are
summed over layers.
"""

from typing import Any, NamedTuple

import numpy as np

from hwbed.core.hardware.calibration import FLASH_2, SEPARATE
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Arithmetic, Attention
from hwbed.sim.cost.constants import Constants, l2_cache_bytes

Real = Any
"""A number, or an array of them."""


class Prefill(NamedTuple):
    """The prefill chunks of one step: their sums, and the most that any one has."""

    chunks: Real
    tokens: Real
    longest: Real
    keys: Real
    pairs: Real
    most_keys: Real
    most_pairs: Real


def combined_seconds(a_s: Real, b_s: Real, overlap: float) -> Real:
    """Return the time of two kinds of work. At overlap 0 their times add, and at 1 their squares do."""
    return np.sqrt(a_s * a_s + b_s * b_s + 2 * (1 - overlap) * a_s * b_s)


def weight_bytes_per_s(gpu: Gpu, constants: Constants) -> float:
    return gpu.memory_bandwidth_gb_s * 1e9 * constants.weight_bandwidth_efficiency


def matmul_rates(gpu: Gpu, constants: Constants, arithmetic: Arithmetic) -> tuple[float, float]:
    """Return the FLOP/s and the fixed seconds of a matrix product."""
    launch_s, peak = constants.matmul_launch_us * 1e-6, getattr(gpu.tflops, arithmetic)
    if arithmetic == "bf16" or peak is None:  # A GPU that lacks the format unpacks the weights to BF16.
        return gpu.tflops.bf16 * 1e12 * constants.matmul_efficiency, launch_s
    efficiency = getattr(constants, f"{arithmetic}_efficiency")
    return peak * 1e12 * efficiency, launch_s + constants.quantize_launch_us * 1e-6


def small_kernel_bytes(hidden: Real, ffn_width: Real) -> Real:
    """Return what a layer's two norms and its activation move for one token, at 16 bits."""
    return 2 * (4 * hidden + 3 * ffn_width)


def routing_bytes(hidden: Real, expert_width: Real) -> Real:
    """Return what a token moves for each expert that it visits: written out, cleared and summed."""
    return 2 * 3 * (hidden + expert_width)


def all_reduce_rates(gpu: Gpu, constants: Constants, gpus: Real) -> tuple[Real, Real]:
    """Return the fixed seconds of a ring all-reduce, and the seconds per byte of its message."""
    assert gpu.link is not None
    latency_s = (constants.link_latency_us + (gpus - 2) * constants.link_hop_us) * 1e-6
    bytes_per_s = gpu.link.bandwidth_gb_s * 1e9 * constants.link_efficiency
    return latency_s, 2 * (gpus - 1) / gpus / bytes_per_s * (gpus / 2) ** constants.link_contention


class AttentionCost(NamedTuple):
    """Seconds per unit of work on one GPU. Fixed times and setups cover all layers."""

    launch_s: Real
    key_read_s: Real
    unevenness: Real
    decode_pair_s: Real
    decode_setup_s: Real
    prefill_pair_s: Real
    prefill_setup_s: Real
    interference: Real
    tile_key_s: Real
    """A decode's tiles, all heads together, meeting one key."""
    tile_setup_s: Real
    padding_s: Real
    lone_tile_key_s: Real
    """One tile meeting one key, on a multiprocessor of its own. 0 if the kernel splits long contexts."""
    reading_heads: Real
    """The query heads that each read a KV head for themselves."""
    resident_share: Real
    """One tile's share of those that run at once."""
    cache_share: Real
    """One key's share of the L2 cache, for one KV head and averaged over layers."""


def attention_cost(
    gpu: Gpu, constants: Constants, attention: Attention, *, layers: int, gpus: int = 1, kv_bytes: int = 2
) -> AttentionCost:
    query_heads, kv_heads = attention.query_heads / gpus, np.ceil(attention.kv_heads / gpus)
    head_bytes = kv_bytes * attention.kv_elements_per_head
    flops_per_s = gpus * gpu.tflops.bf16 * 1e12 * constants.attention_efficiency
    bytes_per_s = gpu.memory_bandwidth_gb_s * 1e9 * constants.kv_bandwidth_efficiency
    prefill_pair_s = attention.prefill_flops_per_pair / flops_per_s
    # FlashAttention 3 packs the query heads of a KV head into one tile. FlashAttention 2 does so only
    # when a batch is all decodes. vLLM's MLA back ends run the two phases apart.
    apart = attention.latent or constants.attention_kernel == SEPARATE
    unpacked = not apart and constants.attention_kernel == FLASH_2
    tiles = query_heads if unpacked else kv_heads
    one_tile_s = constants.mixed_tile_rows * prefill_pair_s / query_heads
    return AttentionCost(
        launch_s=layers * constants.attention_launch_us * 1e-6,
        key_read_s=kv_heads * head_bytes / bytes_per_s,
        unevenness=1 + constants.uneven_context_cost,
        decode_pair_s=attention.decode_flops_per_pair / flops_per_s,
        decode_setup_s=layers * kv_heads * constants.decode_setup_ns * 1e-9,
        prefill_pair_s=prefill_pair_s,
        prefill_setup_s=layers * constants.prefill_setup_keys * prefill_pair_s,
        interference=0.0 if apart else constants.interference,
        tile_key_s=tiles * one_tile_s,
        tile_setup_s=layers * constants.mixed_setup_keys * tiles * one_tile_s,
        padding_s=layers * query_heads * constants.mixed_padding_ns * 1e-9,
        lone_tile_key_s=unpacked * constants.resident_tiles * one_tile_s,
        reading_heads=tiles / kv_heads,
        resident_share=1 / constants.resident_tiles,
        cache_share=head_bytes / layers / l2_cache_bytes(gpu),
    )


def decode_attention_seconds(cost: AttentionCost, decodes: Real, keys: Real) -> Real:
    """Return the time of a batch of decodes alone, without the launch."""
    streaming_s = keys * np.maximum(cost.key_read_s, cost.decode_pair_s)
    return combined_seconds(streaming_s, decodes * cost.decode_setup_s, 0.5)


def mixed_attention_seconds(cost: AttentionCost, decodes: Real, keys: Real, prefill: Prefill) -> Real:
    """Return the time of a batch that has a prefill and any number of decodes, without the launch."""
    compute_s = prefill.pairs * cost.prefill_pair_s + prefill.tokens * cost.prefill_setup_s
    prefill_s = combined_seconds(prefill.keys * cost.key_read_s, compute_s, 1.0)
    lone_prefill_s = prefill.most_keys * cost.lone_tile_key_s
    apart_s = np.maximum(prefill_s, lone_prefill_s) + decode_attention_seconds(cost, decodes, keys)

    # The query heads of a KV head each read it again, unless they run at the same time (few decodes)
    # or it is still in L2 (few keys).
    passes = np.maximum(cost.reading_heads * np.minimum(decodes * cost.resident_share, 1.0), 1.0)
    fill = keys * cost.cache_share
    overflow = fill * fill * fill * fill
    read_s = keys * cost.key_read_s * (1 + (passes - 1) * overflow / (1 + overflow))
    # The kernel also launches an empty tile wherever a decode is shorter than the longest chunk.
    tiles_s = keys * cost.tile_key_s * cost.unevenness + decodes * prefill.longest * cost.padding_s
    together_s = prefill_s + np.maximum(read_s, tiles_s) + decodes * cost.tile_setup_s
    lone_decode_s = keys / np.maximum(decodes, 1) * cost.lone_tile_key_s
    together_s = np.maximum(np.maximum(together_s, lone_decode_s), apart_s)
    return apart_s + cost.interference * (together_s - apart_s)
