"""A policy that lets prompts gather, so that fewer steps are slowed by a prefill, but holds none for long.

hwbed run serving --set 'sweep.scheduler=[mb, eb, examples/policies/patient.py:decide]'
"""

from hwbed.sim import NO_GATE, Plan

GROUP = 4
PATIENCE_STEPS = 20


def decide(server, limits, cost, history, state):
    state[0] = state[0] + 1 if server.waiting else 0  # the steps for which the queue has waited
    if server.waiting < GROUP and state[0] <= PATIENCE_STEPS:
        return Plan(decode=True, prefill=True, admit=0, gate=NO_GATE)
    state[0] = 0
    return Plan(decode=True, prefill=True, admit=server.waiting, gate=NO_GATE)
