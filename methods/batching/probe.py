"""Finds the closed forms' α and β by timing a few steps of the step cost. This part is ours.

The closed forms know one server whose every step gives each request a token. Other servers are put in
those terms. Speculation divides a decode's costs by the tokens that it gives. In a pipeline, a token for
everyone takes a batch for each stage, at the pace of the slowest stage, and no batch can pass a slower one.
Ranks are all taken to be as full.
"""

import math

from hwbed.core.errors import InputError
from hwbed.methods.batching.theory import LinearCost
from hwbed.sim.cost.attention import Shape
from hwbed.sim.cost.probe import typical_load
from hwbed.sim.cost.step import Load, StepCost, step_parts
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.fleet import stage_seconds
from hwbed.sim.engine.limits import Limits

# The paper calibrates on prefills of these sizes.
_SMALL_PREFILL, _LARGE_PREFILL = 256.0, 4096.0
_LEAST_ALPHA_S = 1e-9
_CONTEXT_VARIANCE = 0.05  # over the mean squared. A batch's contexts differ, which slows a mixed step.
_LENGTH_SCALES = (0.625, 0.875, 1.125, 1.375)  # Prompts differ too, so only some fit a CUDA graph.
_NEARLY_NORMAL = 30.0  # A Poisson distribution's mean


def tokens_per_decode(limits: Limits) -> float:
    tokens = 1.0
    for position in range(limits.speculation.drafts):
        tokens += limits.speculation.rates[position]
    return tokens


def batch_seconds(
    limits: Limits,
    cost: StepCost,
    decodes: float,
    context: float,
    prefill_tokens: float,
    prompt: float,
    mean_prefill_tokens: float,
) -> float:
    """Return how long a batch keeps the server from another.

    Each rank has these decodes. The busiest has `prefill_tokens`, from prompts of one length.
    """
    whole, tokens = float(int(decodes + 0.5)), float(int(prefill_tokens + 0.5))
    length = float(max(int(min(prompt, tokens)), 1))
    chunks = max(float(int(tokens / length + 0.5)), 1.0) if tokens else 0.0
    shape = Shape(whole, whole * (1 + limits.speculation.drafts), chunks, tokens, min(length, tokens))
    one = typical_load(cost, shape, float(int(context)), _CONTEXT_VARIANCE, 0.0, length, tokens > 0)
    all_tokens = limits.ranks * (one.tokens - prefill_tokens + mean_prefill_tokens)
    load = Load(
        one.tokens,
        all_tokens,
        one.rows,
        one.requests,
        limits.ranks * one.requests,
        one.attention_s,
        one.draft_attention_s,
        one.recurrent_s,
    )
    parts, slowest_s = step_parts(cost, load, tokens > 0), 0.0
    for stage in range(limits.stages):
        slowest_s = max(slowest_s, stage_seconds(limits, cost, parts, stage))
    return float(slowest_s)


def busiest_starts(starts: float, ranks: int) -> float:
    """Return the mean of the largest of so many Poisson counts, whose own mean is `starts`."""
    if ranks == 1:
        return starts
    if starts > _NEARLY_NORMAL:
        return starts + 0.85 * math.pow(math.log(ranks), 0.8) * math.sqrt(starts)
    largest, chance, at_most = 0.0, math.exp(-starts), 0.0
    for count in range(3 * int(_NEARLY_NORMAL)):
        at_most += chance
        largest += 1 - min(at_most, 1.0) ** ranks
        chance *= starts / (count + 1)
    return largest


def _mixed_share(starts: float, merged: float) -> float:
    """Return the share of MB's steps that wait for a prefill, where a mean step starts so many requests.

    Counting every step would overstate interference at low concurrency several times over. A mixed step is
    long, so it also gathers the arrivals of `merged` later steps, which then have none.
    """
    alone = -math.expm1(-starts)
    return alone / (math.exp(-starts * (1 + merged)) + alone * (1 + merged))


def _mixed_seconds(
    limits: Limits, cost: StepCost, decodes: float, context: float, starts: float, prompt: float, share: float
) -> float:
    """Return the mean time of a step with prompts. It waits for the busiest rank of the busiest batch."""
    most = busiest_starts(starts, limits.ranks * limits.stages) / share
    mean = busiest_starts(starts * limits.ranks, limits.stages) / limits.ranks / share
    total_s = 0.0
    for scale in _LENGTH_SCALES:
        length = scale * prompt
        total_s += batch_seconds(limits, cost, decodes, context, most * length, length, mean * length)
    return total_s / len(_LENGTH_SCALES)


def probe_cost(
    limits: Limits, cost: StepCost, mean_input: float, mean_output: float, slots: float, context: float
) -> LinearCost:
    small = batch_seconds(limits, cost, 0.0, 0.0, _SMALL_PREFILL, mean_input, _SMALL_PREFILL)
    large = batch_seconds(limits, cost, 0.0, 0.0, _LARGE_PREFILL, mean_input, _LARGE_PREFILL)
    beta_prefill = (large - small) / (_LARGE_PREFILL - _SMALL_PREFILL)
    alpha_prefill = max(small - beta_prefill * _SMALL_PREFILL, _LEAST_ALPHA_S)

    in_batch, tokens = slots / limits.stages, tokens_per_decode(limits)
    batch = float(max(int(in_batch + 0.5), 2))
    half = float(int(batch / 2))
    decode_s = batch_seconds(limits, cost, batch, context, 0.0, 0.0, 0.0)
    request_s = (decode_s - batch_seconds(limits, cost, half, context, 0.0, 0.0, 0.0)) / (batch - half)
    step_s = max(decode_s - request_s * batch, _LEAST_ALPHA_S)
    alpha_decode, beta_decode = limits.stages * step_s / tokens, request_s / tokens

    starts = in_batch * min(tokens / mean_output, 1.0)
    # While no request waits for a slot, each that starts has just come through the front end.
    front = cost.front
    delay_s = front.latency_s + front.request_s + mean_input * front.token_s
    has_queue = slots >= limits.max_num_seqs
    delay_s = 0.0 if has_queue or limits.stages > 1 else delay_s
    merged = added_s = prompts = 0.0
    for _ in range(3 if delay_s > 0 else 1):  # A mixed step's time and its prompts depend on each other.
        mixed_share = _mixed_share(starts * limits.ranks * limits.stages, merged)
        prompts = starts / mixed_share  # on the mean rank, in a step that has any
        others = max(in_batch - prompts, 0.0)
        mixed_s = _mixed_seconds(limits, cost, others, context, starts, mean_input, mixed_share)
        added_s = mixed_s - (step_s + request_s * others)
        merged = min(delay_s, max(added_s, 0.0)) / (mixed_s - (1 - mixed_share) * added_s)
    each_s = added_s / prompts + beta_decode * mean_output
    if limits.stages > 1 and not (limits.async_scheduling or has_queue):
        # The largest batch draws the arrivals, until the stages take turns as if they were one.
        in_turn_s = limits.stages * (beta_prefill * mean_input + beta_decode * mean_output)
        each_s = max(each_s, in_turn_s - alpha_decode * (1 + mean_output) / slots)
    beta_mixed = each_s / (mean_input + mean_output)
    return LinearCost(alpha_prefill, beta_prefill, alpha_decode, beta_decode, alpha_decode, beta_mixed)


def linear_cost(
    deployment: Deployment,
    mean_input: float,
    mean_output: float,
    slots: float,
    *,
    context: float | None = None,
) -> LinearCost:
    """Linearise a deployment's step cost around a batch of `slots` requests.

    `context` is the mean context of a decode, by default `mean_input + mean_output / 2`. A decode's costs are
    for each output token, also under speculation. With data-parallel ranks, `slots` and the throughputs that
    follow are those of one rank.
    """
    if not all(1 <= value < math.inf for value in (mean_input, mean_output, slots)):
        raise InputError("mean_input, mean_output and slots must each be at least 1.")
    context = mean_input + mean_output / 2 if context is None else context
    return probe_cost(deployment.limits, deployment.cost, mean_input, mean_output, slots, context)
