"""The paper's online controller: EB's threshold and batch size, from finished requests alone.

Its memory is the policy's state array, whose slots are named here.
"""

import numpy as np

from hwbed.methods.batching.hazard import Hazard, rising_hazard
from hwbed.methods.batching.kv_room import kv_room
from hwbed.methods.batching.probe import probe_cost
from hwbed.methods.batching.theory import (
    LinearCost,
    optimal_threshold,
    paper_safe_batch_size,
    safe_batch_size,
    threshold_correction,
)
from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.limits import Limits
from hwbed.sim.engine.policy import HISTORY, History, Server, State

ADAPTIVE = 0  # 1 if theta and the batch size are estimated
THETA_MIN = 1
DELTA = 2  # EB+'s switching margin, in seconds per token
THETA = 3
SAFE_BATCH = 4
MEAN_INPUT = 5
MEAN_OUTPUT = 6
SEEN = 7  # completions as of the last update
FILLING = 8  # 1 in a prefill phase
FILL_UNTIL = 9  # the count of admissions that ends the prefill phase
GATED = 10  # 1 if the memory gate applies to the prefill phase
REACHED = 11  # the batch at which memory ended the last fill
DEMAND = 12  # smoothed requests in flight
EXCLUSIVE = 13  # 1 while EB+ runs EB
COOLDOWN = 14  # evaluations that EB+ still skips after a switch
JOINED = 15  # 1 once this rank has filled in the ranks' current run of prefills
STATE_SIZE = 16

UNLIMITED = 1e18
_UPDATE_EVERY = 100
_WINDOW = 500
_THETA_MAX = 0.8
_OVERFLOW_CHANCE = 0.01
_FEWEST_TO_MEASURE = 8


def initial_state(*, theta: float | None, theta_min: float, delta: float) -> tuple[float, ...]:
    state = [0.0] * STATE_SIZE
    state[ADAPTIVE], state[THETA_MIN], state[DELTA] = float(theta is None), theta_min, delta
    state[THETA] = max(0.7, theta_min) if theta is None else theta
    state[MEAN_INPUT], state[MEAN_OUTPUT] = 512.0, 100.0  # the authors' starting values
    state[SAFE_BATCH] = state[REACHED] = UNLIMITED
    return tuple(state)


def usable_slots(limits: Limits) -> int:
    """Return the most requests that can decode at once. Their drafts count against the token budget."""
    each = 1 + limits.speculation.drafts + limits.speculation.budget_tokens
    return min(limits.max_num_seqs, limits.stages * max(limits.max_num_batched_tokens // each, 1))


def batch_limit(limits: Limits, state: State) -> int:
    return int(min(float(usable_slots(limits)), state[SAFE_BATCH]))


def cost_at(limits: Limits, cost: StepCost, state: State, slots: float) -> LinearCost:
    mean_input, mean_output = state[MEAN_INPUT], state[MEAN_OUTPUT]
    return probe_cost(limits, cost, mean_input, mean_output, slots, mean_input + mean_output / 2)


def best_threshold(linear: LinearCost, hazard: Hazard, slots: float, theta_min: float) -> float:
    """Return θ₀ + Δθ within its limits. The correction is first order, so it is capped at 5·θ₀."""
    theta = optimal_threshold(linear, hazard.p0)
    theta += min(threshold_correction(linear, hazard.p0, hazard.eta, slots), 5 * theta)
    return max(min(theta, _THETA_MAX), theta_min)


def largest_safe_batch(kv_tokens: float, mean_input: float, p0: float, theta: float) -> int:
    """Return the larger of the two bounds, since either alone can leave most of the memory idle.

    The bound in the authors' code is loose when memory is small, and the paper's when outputs are far
    longer than inputs.
    """
    paper = paper_safe_batch_size(kv_tokens, mean_input, p0, theta, _OVERFLOW_CHANCE)
    return max(paper, safe_batch_size(kv_tokens, mean_input, p0, theta, _OVERFLOW_CHANCE), 1)


def update_due(server: Server, state: State) -> bool:
    return bool(server.completed - state[SEEN] >= _UPDATE_EVERY)


def update(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> None:
    """Take in the requests that finished since the last update."""
    is_first = state[SEEN] == 0
    new = min(server.completed - int(state[SEEN]), _WINDOW)
    state[SEEN] = server.completed
    new_output = 0.0
    for index in range(server.completed - new, server.completed):
        state[MEAN_INPUT] += 0.05 * (history[index % HISTORY, 0] - state[MEAN_INPUT])
        new_output += history[index % HISTORY, 1]
    state[MEAN_OUTPUT] += (1.0 if is_first else 0.2) * (new_output / new - state[MEAN_OUTPUT])
    if not state[ADAPTIVE]:
        return

    hazard = rising_hazard(recent_outputs(history, server.completed))
    demand = server.waiting + server.decoding + server.prefilling
    slots = float(max(min(demand, batch_limit(limits, state)), 1))
    theta = best_threshold(cost_at(limits, cost, state, slots), hazard, slots, state[THETA_MIN])
    state[THETA] += (1.0 if is_first else 0.3) * (theta - state[THETA])
    capacity, start = kv_room(limits.memory, state[MEAN_INPUT], state[MEAN_OUTPUT])
    if server.decoding >= _FEWEST_TO_MEASURE:  # Requests that share a prefix take less than their inputs.
        start = min(start, capacity * server.used_pages / limits.memory.pages / server.decoding)
    state[SAFE_BATCH] = largest_safe_batch(capacity, max(start, 1.0), hazard.p0, state[THETA])


def recent_outputs(history: History, completed: int) -> History:
    window = np.empty(min(completed, _WINDOW), np.int64)
    for age in range(len(window)):
        window[age] = history[(completed - 1 - age) % HISTORY, 1]
    return window
