"""The time of attention: which keys a step reads, and what the kernels take for them.

A key is one token's KV in one layer, and a pair is one query token meeting one key.
"""

from typing import NamedTuple

import numpy as np

from hwbed.core.hardware.calibration import FLASH_2, SEPARATE
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.layers import Attention
from hwbed.sim.cost.constants import Constants, l2_cache_bytes
from hwbed.sim.cost.kernels import Real, combined_seconds

NO_LIMIT = 1e15
_LEAST_SPARSE_HEADS = 64  # The sparse kernels pad a GPU's heads to this many.
_UNEVEN_VARIANCE = 0.05  # The contexts count as fully uneven from this squared coefficient of variation.
_LONE_READ_SPEEDUP = (
    3  # Our estimate of what one multiprocessor reads alone, over its share of the bandwidth.
)


class AttentionCost(NamedTuple):
    """The layers that attend alike: what a query reads, and their seconds per unit of work on one GPU."""

    span: Real
    """A query reads at most this many tokens."""
    chunked: bool
    """It reads back only to the last multiple of `span`."""
    gathered: bool
    """Each query reads keys of its own choice, so a chunk of queries reads more than `span`."""
    draft_passes: int
    """0 in the model itself. In a drafter, the passes that it makes in a step."""
    launch_s: Real
    key_read_s: Real
    unevenness: Real
    decode_pair_s: Real
    decode_setup_s: Real
    unsplit_decodes: Real
    """From this many decodes on, the kernel no longer splits a long context. 0 if it always does."""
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
    """One key's share of the L2 cache, for one KV head."""


class Shape(NamedTuple):
    """The size of one rank's step."""

    decodes: Real
    decode_tokens: Real
    """More than `decodes` where drafted tokens are checked."""
    chunks: Real
    tokens: Real
    """Of the prefill chunks."""
    longest: Real


class Reads(NamedTuple):
    """What a step reads in one layer, in tokens."""

    keys: Real
    """Summed over the decodes."""
    squares: Real
    """The sum of each decode's keys squared, which shows how uneven they are."""
    prefill_keys: Real
    pairs: Real
    most_keys: Real
    """Of any one chunk."""


def keys_read(cost: AttentionCost, tokens: Real) -> Real:
    """Return what the last token of a sequence attends to."""
    return (tokens - 1) % cost.span + 1 if cost.chunked else np.minimum(tokens, cost.span)


def _pairs_up_to(cost: AttentionCost, tokens: Real) -> Real:
    if cost.chunked:
        inside = tokens % cost.span
        return (tokens - inside) * (cost.span + 1) / 2 + inside * (inside + 1) / 2
    inside = np.minimum(tokens, cost.span)
    return inside * (inside + 1) / 2 + (tokens - inside) * inside


def chunk_reads(cost: AttentionCost, start: Real, tokens: Real) -> tuple[Real, Real]:
    """Return the keys and the pairs of a chunk of `tokens` that follows `start` tokens already computed."""
    keys = start + tokens if cost.gathered else keys_read(cost, start + 1) + tokens - 1
    return keys, _pairs_up_to(cost, start + tokens) - _pairs_up_to(cost, start)


def slowdown_kind(attention: Attention) -> str:
    return "sparse" if attention.top_keys or attention.kind == "indexer" else attention.kind


def attention_cost(
    gpu: Gpu, constants: Constants, attention: Attention, *, layers: int, gpus: int = 1, kv_bytes: int = 2
) -> AttentionCost:
    read, rate, launch = constants.slowdowns_of(f"attention.{slowdown_kind(attention)}")
    if kv_bytes == 1:
        read, rate = read * constants.slowdown("fp8-kv.read"), rate * constants.slowdown("fp8-kv.rate")
    split: Real = 1 if attention.kind == "indexer" else gpus
    if attention.top_keys and attention.kind == "latent":
        split = attention.query_heads / max(attention.query_heads / gpus, _LEAST_SPARSE_HEADS)
    query_heads, kv_heads = attention.query_heads / split, np.ceil(attention.kv_heads / gpus)
    key_bytes, keys = attention.key_bytes(gpus, kv_bytes), layers / attention.stride
    flops_per_s = split * gpu.tflops.bf16 * 1e12 * constants.attention_efficiency / rate
    bytes_per_s = gpu.memory_bandwidth_gb_s * 1e9 * constants.kv_bandwidth_efficiency / read
    # Sparse kernels attend to the latent vector directly, in a prefill too.
    flops = attention.decode_flops_per_pair if attention.top_keys else attention.prefill_flops_per_pair
    prefill_pair_s = keys * flops / flops_per_s
    # FlashAttention 3 packs the query heads of a KV head into one tile. FlashAttention 2 does so only
    # when a batch is all decodes. The back ends for latent and sparse attention run the two phases apart.
    apart = slowdown_kind(attention) != "grouped" or constants.attention_kernel == SEPARATE
    unpacked = not apart and constants.attention_kernel == FLASH_2
    tiles = query_heads if unpacked else kv_heads
    one_tile_s = constants.mixed_tile_rows * prefill_pair_s / query_heads
    return AttentionCost(
        span=float(attention.window or attention.top_keys * attention.stride or NO_LIMIT),
        chunked=attention.chunked,
        gathered=attention.top_keys > 0,
        draft_passes=0,
        launch_s=layers * constants.attention_launch_us * 1e-6 * launch,
        key_read_s=keys * key_bytes / bytes_per_s,
        unevenness=constants.uneven_context_cost,
        decode_pair_s=keys * attention.decode_flops_per_pair / flops_per_s,
        decode_setup_s=layers * kv_heads * constants.decode_setup_ns * 1e-9,
        unsplit_decodes=unpacked * constants.resident_tiles / kv_heads,
        prefill_pair_s=prefill_pair_s,
        prefill_setup_s=constants.prefill_setup_keys * prefill_pair_s,
        interference=0.0 if apart else constants.interference,
        tile_key_s=tiles * one_tile_s,
        tile_setup_s=constants.mixed_setup_keys * tiles * one_tile_s,
        padding_s=layers * query_heads * constants.mixed_padding_ns * 1e-9,
        lone_tile_key_s=unpacked * constants.resident_tiles * one_tile_s,
        reading_heads=tiles / kv_heads,
        resident_share=1 / constants.resident_tiles,
        cache_share=key_bytes / kv_heads / l2_cache_bytes(gpu),
    )


def _long_context(reads: Reads) -> Real:
    """Return the context of the average key. With one long context among short ones, it is nearly that."""
    return reads.squares / np.maximum(reads.keys, 1.0)


def decode_seconds(cost: AttentionCost, decodes: Real, queries: Real, reads: Reads) -> Real:
    """Return the time of decodes alone, without the launch. Each reads its keys once for all its queries."""
    streaming_s = reads.keys * np.maximum(cost.key_read_s, queries * cost.decode_pair_s)
    if cost.unsplit_decodes > 0:
        lone_s = _long_context(reads) * cost.key_read_s * np.minimum(decodes, cost.unsplit_decodes)
        streaming_s = np.maximum(streaming_s, lone_s / _LONE_READ_SPEEDUP)
    return combined_seconds(streaming_s, decodes * cost.decode_setup_s, 0.5)


def mixed_seconds(cost: AttentionCost, shape: Shape, queries: Real, reads: Reads) -> Real:
    """Return the time of a batch that has a prefill and any number of decodes, without the launch."""
    decodes, keys = shape.decodes, reads.keys
    compute_s = reads.pairs * cost.prefill_pair_s + shape.tokens * cost.prefill_setup_s
    prefill_s = combined_seconds(reads.prefill_keys * cost.key_read_s, compute_s, 1.0)
    lone_prefill_s = reads.most_keys * cost.lone_tile_key_s
    apart_s = np.maximum(prefill_s, lone_prefill_s) + decode_seconds(cost, decodes, queries, reads)

    # The query heads of a KV head each read it again, unless they run at the same time (few decodes)
    # or it is still in L2 (few keys).
    passes = np.maximum(cost.reading_heads * np.minimum(decodes * cost.resident_share, 1.0), 1.0)
    fill = keys * cost.cache_share
    overflow = fill * fill * fill * fill
    read_s = keys * cost.key_read_s * (1 + (passes - 1) * overflow / (1 + overflow))
    long_context = _long_context(reads)
    variance = np.maximum(long_context * decodes / np.maximum(keys, 1.0) - 1, 0.0)
    uneven = 1 + cost.unevenness * np.minimum(variance / _UNEVEN_VARIANCE, 1.0)
    # The kernel also launches an empty tile wherever a decode is shorter than the longest chunk.
    tiles_s = keys * cost.tile_key_s * uneven + decodes * shape.longest * cost.padding_s
    together_s = prefill_s + np.maximum(read_s, tiles_s) + decodes * cost.tile_setup_s
    together_s = np.maximum(np.maximum(together_s, long_context * cost.lone_tile_key_s), apart_s)
    return apart_s + cost.interference * (together_s - apart_s)


def attention_seconds(cost: AttentionCost, shape: Shape, reads: Reads, has_prefill: bool) -> Real:
    """Time steps that all have a prefill, or all lack one. A drafter's later passes are all decodes."""
    queries = shape.decode_tokens / np.maximum(shape.decodes, 1.0)
    if has_prefill:
        seconds = cost.launch_s + mixed_seconds(cost, shape, queries, reads)
    else:
        seconds = cost.launch_s + decode_seconds(cost, shape.decodes, queries, reads)
    if cost.draft_passes > 1:
        seconds += (cost.draft_passes - 1) * (cost.launch_s + decode_seconds(cost, shape.decodes, 1.0, reads))
    return seconds
