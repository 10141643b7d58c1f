"""The step cost and the KV capacity for a typical batch, for formulas that need no simulation."""

import numpy as np

from hwbed.sim.cost.attention import Reads, Shape, chunk_reads, keys_read
from hwbed.sim.cost.kernels import Real
from hwbed.sim.cost.pages import Memory, pages_held
from hwbed.sim.cost.step import Load, StepCost, load_of, step_parts, step_seconds, with_attention


def typical_load(
    cost: StepCost, shape: Shape, context: Real, variance: Real, start: Real, length: Real, has_prefill: bool
) -> Load:
    """Return the load of a step that is known by its means.

    The decodes have the mean `context`, and `variance` is relative to its square. The prefill's tokens
    are like those of a chunk of `length` tokens that follows `start` others.
    """
    load = load_of(cost, shape, has_prefill)
    for kind in range(cost.attention_kinds):
        own = cost.attention[kind]
        each = keys_read(own, np.maximum(context, 1.0))
        keys, pairs = chunk_reads(own, start, length)
        chunks, squares = shape.tokens / length, shape.decodes * each * each * (1 + variance)
        reads = Reads(
            shape.decodes * each, squares, chunks * keys, chunks * pairs, shape.longest / length * keys
        )
        load = with_attention(load, own, shape, reads, has_prefill)
    return load


def probe_step(cost: StepCost, decodes: float, context: float, prefill_tokens: float, prompt: float) -> float:
    """Time a step of decodes at one context, beside prefill tokens from prompts of one length."""
    whole, tokens = np.floor(decodes + 0.5), np.floor(prefill_tokens + 0.5) * (prefill_tokens >= 1)
    length = max(np.floor(min(prompt, prefill_tokens)), 1.0)
    chunks = max(np.floor(tokens / length + 0.5), 1.0) * (tokens > 0)
    shape = Shape(whole, whole * (1 + cost.draft_passes), chunks, tokens, min(length, tokens))
    load = typical_load(cost, shape, np.floor(context), 0.0, 0.0, length, tokens > 0)
    return float(step_seconds(cost, step_parts(cost, load, tokens > 0)))


def kv_tokens(memory: Memory, length: float) -> float:
    """Return the KV capacity in tokens, for sequences of this length: sliding layers stretch it."""
    tokens = max(int(length), 1)
    whole_blocks = (tokens + memory.block_size - 1) // memory.block_size * memory.block_size
    return memory.pages * whole_blocks / pages_held(memory, tokens - 1, tokens)
