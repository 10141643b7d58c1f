"""Finds the closed forms' α and β by timing a few steps of the step cost. This part is ours."""

import math

from hwbed.core.errors import InputError
from hwbed.methods.batching.theory import LinearCost
from hwbed.sim.cost import StepCost, keys_held, no_prefill, step_seconds, with_chunk
from hwbed.sim.deployment import Deployment
from hwbed.sim.kernels import Prefill
from hwbed.sim.memory import Limits

# The paper calibrates on prefills of these sizes.
_SMALL_PREFILL, _LARGE_PREFILL = 256.0, 4096.0
_LEAST_ALPHA_S = 1e-9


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


def probe_cost(
    cost: StepCost, mean_input: float, mean_output: float, slots: float, context: float
) -> LinearCost:
    small = probe_step(cost, 0.0, 0.0, _SMALL_PREFILL, mean_input)
    large = probe_step(cost, 0.0, 0.0, _LARGE_PREFILL, mean_input)
    beta_prefill = (large - small) / (_LARGE_PREFILL - _SMALL_PREFILL)
    alpha_prefill = max(small - beta_prefill * _SMALL_PREFILL, _LEAST_ALPHA_S)

    batch = float(max(int(slots + 0.5), 2))
    half = float(int(batch / 2))
    decode_s = probe_step(cost, batch, context, 0.0, 0.0)
    beta_decode = (decode_s - probe_step(cost, half, context, 0.0, 0.0)) / (batch - half)
    alpha_decode = max(decode_s - beta_decode * batch, _LEAST_ALPHA_S)

    # Under MB, a step carries a prefill only if a request ended in the step before. Counting every
    # step as mixed would overstate interference at low concurrency several times over.
    starts = slots / mean_output
    mixed_share = -math.expm1(-starts)
    prompts = starts / mixed_share  # in a step that has any
    others = max(slots - prompts, 0.0)
    mixed_s = probe_step(cost, others, context, prompts * mean_input, mean_input)
    added_s = mixed_s - (alpha_decode + beta_decode * others)
    beta_mixed = (added_s / prompts + beta_decode * mean_output) / (mean_input + mean_output)
    return LinearCost(alpha_prefill, beta_prefill, alpha_decode, beta_decode, alpha_decode, beta_mixed)


def kv_tokens(limits: Limits, cost: StepCost, length: float) -> float:
    """Return the KV capacity in tokens, for sequences of this length: sliding layers stretch it."""
    tokens = max(int(length), 1)
    return limits.pages * limits.block_size * tokens / keys_held(cost.layers, tokens)


def linear_cost(
    deployment: Deployment,
    mean_input: float,
    mean_output: float,
    slots: float,
    *,
    context: float | None = None,
) -> LinearCost:
    """Linearise a deployment's step cost around a batch of `slots` requests.

    `context` is the mean context of a decode, by default `mean_input + mean_output / 2`.
    """
    if not all(1 <= value < math.inf for value in (mean_input, mean_output, slots)):
        raise InputError("mean_input, mean_output and slots must each be at least 1.")
    context = mean_input + mean_output / 2 if context is None else context
    return probe_cost(deployment.cost, mean_input, mean_output, slots, context)
