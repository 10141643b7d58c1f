"""The step cost and the KV capacity for an average batch, for formulas that need no simulation."""

from hwbed.sim.cost.kernels import Prefill
from hwbed.sim.cost.memory import Limits
from hwbed.sim.cost.step import StepCost, keys_held, no_prefill, step_seconds, with_chunk


def probe_step(cost: StepCost, decodes: float, context: float, prefill_tokens: float, prompt: float) -> float:
    """Time a step of decodes at one context, beside prefill tokens from prompts of one length."""
    prefill = no_prefill()
    if prefill_tokens >= 1:
        one = with_chunk(prefill, cost.layers, 0, max(int(min(prompt, prefill_tokens)), 1))
        count = prefill_tokens / one.tokens
        tokens = int(prefill_tokens + 0.5)
        chunks, keys, pairs = max(int(count + 0.5), 1), int(count * one.keys), int(count * one.pairs)
        prefill = Prefill(chunks, tokens, one.tokens, keys, pairs, one.keys, one.pairs)
    whole = int(decodes + 0.5)
    return step_seconds(cost, whole, whole * keys_held(cost.layers, int(context)), prefill)


def kv_tokens(limits: Limits, cost: StepCost, length: float) -> float:
    """Return the KV capacity in tokens, for sequences of this length: sliding layers stretch it."""
    tokens = max(int(length), 1)
    return limits.pages * limits.block_size * tokens / keys_held(cost.layers, tokens)
