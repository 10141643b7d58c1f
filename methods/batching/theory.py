"""Closed forms for mixed batching (MB) and exclusive batching (EB).

From Zhang, Nie, Pang, Ma and Wu, "Threshold-Based Exclusive Batching for LLM Inference", ICML 2026,
by way of the authors' code. They assume a saturated queue, geometric output lengths, no token
budget, and step times linear in tokens.

`slots` is the batch size N. EB refills when the share `theta` of them is free. A request ends at
output token t with probability `p0 + eta * t`, so geometric outputs have p0 = 1 / mean.
"""

import math
from typing import NamedTuple


class LinearCost(NamedTuple):
    """A step takes alpha + beta × tokens seconds."""

    alpha_prefill: float
    beta_prefill: float
    alpha_decode: float
    beta_decode: float
    alpha_mixed: float
    beta_mixed: float
    """At the workload's decode share."""


def _zeta(theta: float) -> float:
    if not 0 < theta < 1:
        raise ValueError("theta must lie between 0 and 1")
    return -math.log1p(-theta)


def _check_workload(mean_input: float, mean_output: float, slots: float) -> None:
    if not (mean_input > 0 and mean_output > 0 and slots > 0):
        raise ValueError("mean lengths and slots must be positive")


def optimal_threshold(cost: LinearCost, p0: float) -> float:
    """Return θ₀, the root of θ/(1 − θ) + ln(1 − θ) = p₀·α_prefill/α_decode."""
    if not (p0 > 0 and cost.alpha_prefill > 0 and cost.alpha_decode > 0):
        raise ValueError("p0, alpha_prefill and alpha_decode must be positive")
    target = p0 * cost.alpha_prefill / cost.alpha_decode
    low, high = 0.0, 1.0
    for _ in range(48):  # The left side increases.
        middle = (low + high) / 2
        if middle / (1 - middle) + math.log1p(-middle) < target:
            low = middle
        else:
            high = middle
    return (low + high) / 2


def threshold_correction(cost: LinearCost, p0: float, eta: float, slots: float) -> float:
    """Return Δθ, the rise in the best threshold under a rising hazard, to first order in `eta`."""
    theta = optimal_threshold(cost, p0)
    zeta = _zeta(theta)
    bracket = zeta * (theta / (1 - theta) - zeta / 2)
    bracket += cost.beta_decode * slots / cost.alpha_decode * (zeta - theta)
    return eta * (1 - theta) * (1 - theta) / (p0 * p0 * theta) * bracket


def eb_token_cost(cost: LinearCost, mean_input: float, mean_output: float) -> float:
    """Return β_EB, the marginal seconds per token with the phases kept apart."""
    return (cost.beta_prefill * mean_input + cost.beta_decode * mean_output) / (mean_input + mean_output)


def eb_throughput(
    cost: LinearCost, mean_input: float, mean_output: float, slots: float, theta: float
) -> float:
    """Return EB's requests per second."""
    _check_workload(mean_input, mean_output, slots)
    fixed_s = (cost.alpha_prefill + cost.alpha_decode * _zeta(theta) * mean_output) / (theta * slots)
    return 1 / (fixed_s + eb_token_cost(cost, mean_input, mean_output) * (mean_input + mean_output))


def mb_throughput(cost: LinearCost, mean_input: float, mean_output: float, slots: float) -> float:
    """Return MB's requests per second."""
    _check_workload(mean_input, mean_output, slots)
    return 1 / (cost.alpha_mixed * (1 + mean_output) / slots + cost.beta_mixed * (mean_input + mean_output))


def eb_advantage(
    cost: LinearCost, mean_input: float, mean_output: float, slots: float, theta: float
) -> float:
    """Return S, the seconds per token that EB saves over MB. EB wins exactly when it is positive."""
    mb_s = 1 / mb_throughput(cost, mean_input, mean_output, slots)
    eb_s = 1 / eb_throughput(cost, mean_input, mean_output, slots, theta)
    return (mb_s - eb_s) / (mean_input + mean_output)


def crossover_batch_size(cost: LinearCost, mean_input: float, mean_output: float, theta: float) -> float:
    """Return the N above which EB wins: 0 if it wins at every large N, infinity if at none."""
    _check_workload(mean_input, mean_output, 1.0)
    saving = cost.beta_mixed - eb_token_cost(cost, mean_input, mean_output)
    overhead = saving - eb_advantage(cost, mean_input, mean_output, 1.0, theta)  # S = saving − overhead / N
    return max(overhead / saving, 0.0) if saving > 0 else math.inf


def _tokens_per_slot(mean_input: float, p0: float, theta: float, tolerance: float) -> float:
    if not (mean_input > 0 and p0 > 0 and 0 < tolerance < 1):
        raise ValueError("mean_input and p0 must be positive, and tolerance between 0 and 1")
    return mean_input + (1 - theta) * _zeta(theta) / (theta * p0)


def safe_batch_size(
    kv_tokens: float, mean_input: float, p0: float, theta: float, tolerance: float = 0.01
) -> int:
    """Return the largest N that overflows the KV memory with probability at most `tolerance`.

    This is the bound in the authors' code, N·d + σ·√(N·ln(1/ε)) ≤ C, which the controller uses.
    """
    per_slot, zeta = _tokens_per_slot(mean_input, p0, theta, tolerance), _zeta(theta)
    spread = p0 * mean_input + zeta / theta
    margin = math.sqrt(2 * zeta * (1 + spread * spread) * -math.log(tolerance)) / p0
    root = (math.sqrt(margin * margin + 4 * per_slot * kv_tokens) - margin) / (2 * per_slot)
    return int(root * root)


def paper_safe_batch_size(
    kv_tokens: float, mean_input: float, p0: float, theta: float, tolerance: float = 0.01
) -> int:
    """Return the paper's form of `safe_batch_size`, whose margin does not grow with N."""
    per_slot = _tokens_per_slot(mean_input, p0, theta, tolerance)
    return max(int((kv_tokens + math.log(tolerance) / (p0 * p0 * mean_input)) / per_slot), 0)
