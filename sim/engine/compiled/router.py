"""The default engine's replicas behind a router.

Before a request is routed, every replica runs the steps that start before it arrives. A lone replica has
nothing to route, and runs straight through.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.compiled.prefix_cache import Cache, blank_cache, evict_to, leading
from hwbed.sim.engine.compiled.replica import EngineState, blank_engines, run_steps
from hwbed.sim.engine.fleet import PREFIX_AWARE, ROUND_ROBIN, Job, may_take
from hwbed.sim.engine.policy import Decide, State
from hwbed.sim.engine.records import of_replica
from hwbed.sim.traffic.prefixes import Pieces, pieces

_NEVER = 2**63 - 1


class FleetState(NamedTuple):
    engines: EngineState
    """Its working arrays have a row for each replica."""
    states: State
    router: int
    routed: NDArray[np.int64]
    """One count: the requests routed so far."""
    next_step_ns: NDArray[np.int64]
    loads: NDArray[np.int64]


def _cache(f: FleetState, number: int) -> Cache:
    cache = f.engines.cache
    return Cache(cache.tree, cache.nodes, number * len(cache.tree.end), cache.own)


def _replica(f: FleetState, number: int) -> EngineState:
    e = f.engines
    return EngineState(
        e.requests,
        e.limits,
        e.layers,
        e.receives,
        of_replica(e.records, number),
        _cache(f, number),
        e.following,
        e.counters[number],
        e.history[number],
        e.slots[number],
        e.free_slots[number],
        e.preempted[number],
        e.prefilling[number],
        e.fresh[number],
        e.due[number],
        e.outgrow[number],
        e.growth[number],
    )


def _choose_replica(f: FleetState, request: int, now_ns: int) -> int:
    e, chosen = f.engines, 0
    if f.router == ROUND_ROBIN:
        return request % len(f.loads)
    for number in range(len(f.loads)):
        s = e.counters[number, 0]
        # A step is settled as it starts, so one that is under way has finished nothing yet.
        finished = s["completed_before"] if s["now_ns"] > now_ns else e.records.totals[number]["completed"]
        f.loads[number] = s["arrived"] - finished
        if f.loads[number] < f.loads[chosen]:
            chosen = number
    if f.router == PREFIX_AWARE and len(e.cache.nodes):
        least, longest = f.loads[chosen], -1
        for number in range(len(f.loads)):
            if may_take(f.loads[number], least):
                evict_to(_cache(f, number), e.counters[number, 0]["free_pages"] // e.layers.full)
                blocks = leading(_cache(f, number), e.cache.tree.leaf[request])[0]
                if blocks > longest or (blocks == longest and f.loads[number] < f.loads[chosen]):
                    chosen, longest = number, blocks
    return chosen


def _route(f: FleetState, request: int, now_ns: int) -> None:
    number = f.engines.records.replica[request] = _choose_replica(f, request, now_ns)
    s = f.engines.counters[number, 0]
    if s["arrived"] == s["started"]:
        s["next_new"] = request
    else:
        f.engines.following[s["last_new"]] = request
    s["last_new"] = request
    s["arrived"] += 1
    s["now_ns"] = f.next_step_ns[number] = max(s["now_ns"], now_ns)


def advance(f: FleetState, cost: StepCost, decide: Decide, steps: int) -> None:
    e = f.engines
    while True:
        until_ns = e.requests.arrival_ns[f.routed[0]] if f.routed[0] < len(e.following) else _NEVER
        for number in range(len(f.loads)):
            if f.next_step_ns[number] < until_ns:
                steps -= run_steps(_replica(f, number), cost, decide, f.states[number], steps, until_ns)
                s = e.counters[number, 0]
                idle = len(e.following) > 0 and s["arrived"] == e.records.totals[number]["completed"]
                f.next_step_ns[number] = _NEVER if idle else s["now_ns"]
        if steps == 0 or until_ns == _NEVER:
            return
        _route(f, f.routed[0], until_ns)
        f.routed[0] += 1


def blank_fleet(job: Job) -> FleetState:
    replicas, none = len(job.records.totals), np.empty(0, np.int64)
    tree = Pieces(none, none, none)
    if job.prefixes is not None:
        tree = pieces(job.prefixes, job.requests.input_tokens, job.limits.block_size)
    states = np.tile(np.array(job.policy.initial_state, float), (replicas, 1))
    counts = (np.zeros(size, np.int64) for size in (1, replicas, replicas))
    return FleetState(blank_engines(job, blank_cache(tree, replicas)), states, job.router, *counts)
