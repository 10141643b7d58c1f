"""The most turns a second that servers sustain, when requests come as conversations."""

from dataclasses import replace

import numpy as np

from hwbed.sim import Deployment, Fleet, Traffic, simulate
from hwbed.sim.engine.policy import Policy

_GOLDEN = (5**0.5 - 1) / 2
_MOST_REPLICAS = 8
_FEWEST_TURNS, _MOST_TURNS = 2000, 200_000
_GENERATIONS, _WARMING = 5, 2
"""Each client holds so many conversations, one after another, of which the first are not measured."""
_LEAST_GAIN = 1.03
_MOST_DOUBLINGS = 40


def _closed_loop(traffic: Traffic, clients: int, count: int, think_scale: float) -> Traffic:
    """Return `count` of the conversations, as new ones. The first are cut short, to stagger clients."""
    assert traffic.conversation is not None
    order = np.argsort(traffic.conversation, kind="stable")
    _, starts, turns = np.unique(traffic.conversation[order], return_index=True, return_counts=True)
    chosen = (np.arange(count) * _GOLDEN % 1 * len(starts)).astype(int)
    sizes = turns[chosen]
    sizes[:clients] = np.ceil(sizes[:clients] * np.arange(1, clients + 1) / clients)
    conversation = np.repeat(np.arange(count), sizes)
    turn = np.arange(len(conversation)) - (np.cumsum(sizes) - sizes)[conversation]
    rows = order[starts[chosen][conversation] + turn]
    return Traffic(
        traffic.input_tokens[rows],
        traffic.output_tokens[rows],
        concurrency=clients,
        prefixes=traffic.prefixes and traffic.prefixes[rows],
        conversation=conversation,
        think_s=None if traffic.think_s is None else think_scale * traffic.think_s[rows],
    )


def conversation_capacity(
    deployment: Deployment, traffic: Traffic, policy: Policy, backend: str, fleet: Fleet
) -> float:
    """Return the highest throughput of a closed loop, over its number of clients.

    A full queue would not find it: too many open conversations push each other out of the prefix cache.
    """
    tried = fleet if fleet.prefill_replicas else replace(fleet, replicas=min(fleet.replicas, _MOST_REPLICAS))
    mean_turns = len(traffic) / np.count_nonzero(traffic.previous_turns() < 0)
    most_clients = max(int(_MOST_TURNS / _GENERATIONS / mean_turns), 1)

    def throughput(wanted: float) -> float:
        clients = min(
            max(round(wanted), 1), most_clients
        )  # Past that, shorter pauses stand for more clients.
        count = max(_GENERATIONS * clients, int(tried.replicas * _FEWEST_TURNS / mean_turns))
        loop = _closed_loop(traffic, clients, count, min(most_clients / wanted, 1))
        table = simulate(deployment, loop, policy, fleet=tried, backend=backend, timeline_rows=2).requests()
        opened_s = table["sent_s"].to_numpy()[loop.previous_turns() < 0]
        start_s, end_s = np.nanmax(opened_s[: _WARMING * clients]), np.nanmax(opened_s)
        if end_s == start_s:
            start_s, end_s = 0.0, table["finished_s"].max()
        return float(table["finished_s"].between(start_s, end_s, inclusive="right").sum() / (end_s - start_s))

    clients = 2.0 * tried.replicas * deployment.limits.ranks
    rates = {clients: throughput(clients)}
    for _ in range(_MOST_DOUBLINGS):
        clients *= 2
        rates[clients] = throughput(clients)
        if rates[clients] < _LEAST_GAIN * rates[clients / 2]:
            break
    for step in (2**0.5, 2**0.25):
        best = max(rates, key=rates.__getitem__)
        rates |= {each: throughput(each) for each in (best / step, best * step)}
    return max(rates.values()) * fleet.replicas / tried.replicas
