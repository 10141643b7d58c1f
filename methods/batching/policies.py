"""The scheduling policies. Each is written once, and runs in both engines.

A pool that only decodes has no phases to keep apart, so there they are all MB.
"""

from hwbed.methods.batching.controller import (
    ADAPTIVE,
    COOLDOWN,
    DELTA,
    DEMAND,
    EXCLUSIVE,
    FILL_UNTIL,
    FILLING,
    GATED,
    JOINED,
    MEAN_INPUT,
    MEAN_OUTPUT,
    REACHED,
    THETA,
    UNLIMITED,
    batch_limit,
    cost_at,
    update,
    update_due,
)
from hwbed.methods.batching.kv_room import kv_room
from hwbed.methods.batching.theory import eb_advantage
from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.limits import Limits
from hwbed.sim.engine.policy import NO_GATE, History, Plan, Server, State

_FEWEST_TO_SWITCH = 16
_EVALUATIONS_SKIPPED = 3
_CLOSED = 1.0  # a gate that no new request passes


def mixed(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> Plan:
    """MB, vLLM V1's own policy: decode everything, and fill the rest of the budget with prompts."""
    return Plan(True, True, server.waiting, NO_GATE)


def stacks_own(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> Plan:
    """MB on vLLM and TensorRT-LLM. SGLang runs a prefill alone whenever it can form one."""
    return Plan(limits.only_decodes or not limits.prefill_first, True, server.waiting, NO_GATE)


def prefill_first(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> Plan:
    """EB with k = 1, as in vLLM V0: prefill whenever a prompt fits above a 1% watermark."""
    if limits.only_decodes:
        return Plan(True, True, server.waiting, NO_GATE)
    return Plan(False, True, server.waiting, 0.01)


def exclusive(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> Plan:
    """EB: decode until the share theta of the batch can be replaced, then prefill it all at once."""
    if update_due(server, state):
        update(server, limits, cost, history, state)
    return _exclusive_plan(server, limits, state)


def hybrid(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> Plan:
    """EB+: start in MB, and switch whenever the closed form favours the other by a margin."""
    demand = server.waiting + server.decoding + server.prefilling
    surge = demand > 2 * state[DEMAND]
    state[DEMAND] += (0.3 if demand > state[DEMAND] else 0.03) * (demand - state[DEMAND])
    due = update_due(server, state)
    if due:
        update(server, limits, cost, history, state)
    if due or surge:
        _choose_mode(limits, cost, state)
    if state[EXCLUSIVE]:
        return _exclusive_plan(server, limits, state)
    return Plan(True, True, server.waiting, NO_GATE)


def _choose_mode(limits: Limits, cost: StepCost, state: State) -> None:
    if state[COOLDOWN]:
        state[COOLDOWN] -= 1
        return
    if state[DEMAND] * limits.ranks < _FEWEST_TO_SWITCH:
        return
    slots = min(state[DEMAND], float(batch_limit(limits, state)))
    linear = cost_at(limits, cost, state, slots)
    advantage = eb_advantage(linear, state[MEAN_INPUT], state[MEAN_OUTPUT], slots, state[THETA])
    advantage *= limits.stages  # The margin is in one stage's seconds, and a token passes through them all.
    if advantage < -3 * state[DELTA] if state[EXCLUSIVE] else advantage > state[DELTA]:
        state[EXCLUSIVE] = 1 - state[EXCLUSIVE]
        state[COOLDOWN], state[FILLING], state[REACHED] = _EVALUATIONS_SKIPPED, 0.0, UNLIMITED


def _exclusive_plan(server: Server, limits: Limits, state: State) -> Plan:
    if limits.only_decodes:
        return Plan(True, True, server.waiting, NO_GATE)
    held = server.decoding + server.prefilling + server.loading
    if state[FILLING] and (server.blocked or server.waiting == 0 or server.admitted >= state[FILL_UNTIL]):
        state[FILLING] = 0.0
        state[REACHED] = held if server.blocked else UNLIMITED
    if not server.after_prefill:
        state[JOINED] = 0.0
    if not state[FILLING] and server.loading:
        # The fill gave these their memory, so each starts as its KV arrives. The engine decodes in between.
        return Plan(False, True, server.loading, _CLOSED)
    if not state[FILLING] and not server.prefilling:
        _start_fill_if_due(server, limits, state)
    if not state[FILLING]:
        return Plan(not server.prefilling, server.prefilling > 0, 0, NO_GATE)
    gate, admit = 0.0, int(state[FILL_UNTIL]) - server.admitted
    if state[GATED]:  # Leave room for the batch to grow while it decodes.
        capacity = kv_room(limits.memory, state[MEAN_INPUT], state[MEAN_OUTPUT]).capacity
        gate = min(max(0.5 * held * state[MEAN_OUTPUT] / capacity, 0.05), 0.6)
    if limits.ranks > 1 and not server.after_prefill:
        admit = 1  # A short first step tells the other ranks to join.
    state[JOINED] = 1.0
    return Plan(False, True, admit, gate)


def _start_fill_if_due(server: Server, limits: Limits, state: State) -> None:
    limit = batch_limit(limits, state)
    if server.decoding == 0:
        state[FILLING], state[FILL_UNTIL], state[GATED] = 1.0, server.admitted + limit, state[ADAPTIVE]
        return
    # When memory ended the last fill, theta is a share of the batch that it reached.
    slots = int(min(float(limit), state[REACHED]))
    threshold = max(int(state[THETA] * slots), 1)
    ready = min(server.waiting, slots - server.decoding)
    # Every rank waits for any rank's prefill, so they all fill when one does.
    joins = limits.ranks > 1 and server.after_prefill and not state[JOINED]
    if ready > 0 and (joins or ready * (slots - threshold) >= server.decoding * threshold):
        state[FILLING], state[GATED] = 1.0, 1.0
        state[FILL_UNTIL] = server.admitted + min(server.waiting, limit - server.decoding)
