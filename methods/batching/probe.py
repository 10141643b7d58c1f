"""Finds the closed forms' α and β by timing a few steps of the step cost. This part is ours."""

import math

from hwbed.core.errors import InputError
from hwbed.methods.batching.theory import LinearCost
from hwbed.sim.cost.probe import probe_step
from hwbed.sim.cost.step import StepCost
from hwbed.sim.deployment import Deployment

# The paper calibrates on prefills of these sizes.
_SMALL_PREFILL, _LARGE_PREFILL = 256.0, 4096.0
_LEAST_ALPHA_S = 1e-9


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
