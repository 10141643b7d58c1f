"""Compiles the default engine, and runs its replicas behind a router.

Before a request is routed, every replica runs the steps that start before it arrives. A lone replica has
nothing to route, and runs straight through.
"""

import functools
import re
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError
from hwbed.core.jit import checked, compiled
from hwbed.sim.cost import ExpertCost, Layers, StepCost
from hwbed.sim.fast import FAILED, EngineState, blank_engines, run_steps
from hwbed.sim.fast_cache import Cache, blank_cache, evict_to, leading
from hwbed.sim.fleet import PREFIX_AWARE, ROUND_ROBIN, Job, may_take
from hwbed.sim.kernels import AttentionCost
from hwbed.sim.memory import Limits
from hwbed.sim.policy import Decide, History, Plan, Policy, Server, State, as_plan
from hwbed.sim.prefixes import Pieces, pieces
from hwbed.sim.records import Requests, blank_records, of_replica

_NEVER = 2**63 - 1


class _Fleet(NamedTuple):
    engines: EngineState
    """Its working arrays have a row for each replica."""
    states: State
    router: int
    routed: NDArray[np.int64]
    """One count: the requests routed so far."""
    next_step_ns: NDArray[np.int64]
    loads: NDArray[np.int64]


def _cache(f: _Fleet, number: int) -> Cache:
    cache = f.engines.cache
    return Cache(cache.tree, cache.nodes, number * len(cache.tree.end), cache.own)


def _replica(f: _Fleet, number: int) -> EngineState:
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


def _choose_replica(f: _Fleet, request: int, now_ns: int) -> int:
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


def _route(f: _Fleet, request: int, now_ns: int) -> None:
    number = f.engines.records.replica[request] = _choose_replica(f, request, now_ns)
    s = f.engines.counters[number, 0]
    if s["arrived"] == s["started"]:
        s["next_new"] = request
    else:
        f.engines.following[s["last_new"]] = request
    s["last_new"] = request
    s["arrived"] += 1
    s["now_ns"] = f.next_step_ns[number] = max(s["now_ns"], now_ns)


def _advance(f: _Fleet, cost: StepCost, decide: Decide, steps: int) -> None:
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


def _blank_fleet(job: Job) -> _Fleet:
    replicas, none = len(job.records.totals), np.empty(0, np.int64)
    tree = Pieces(none, none, none)
    if job.prefixes is not None:
        tree = pieces(job.prefixes, job.requests.input_tokens, job.limits.block_size)
    states = np.tile(np.array(job.policy.initial_state, float), (replicas, 1))
    counts = (np.zeros(size, np.int64) for size in (1, replicas, replicas))
    return _Fleet(blank_engines(job, blank_cache(tree, replicas)), states, job.router, *counts)


@functools.cache
def _types() -> tuple[Any, Any]:
    """Return the signatures of a policy and of the engine, which takes any policy as an argument."""
    counts, layers, limits = np.ones(1, np.int32), Layers(0, 0, 0), Limits(1, 1, 1, 1, False)
    requests = Requests(counts, counts, np.ones(1, np.int64), counts)
    parts = [layers, *(part._make([0.0] * len(part._fields)) for part in (AttentionCost, ExpertCost))]
    cost = StepCost._make([*parts, *[0.0] * (len(StepCost._fields) - len(parts))])
    view, plan = Server(0, 0, 0, 0, 0, False), Plan(False, False, 0, 0.0)
    job = Job(requests, limits, cost, Policy(lambda *_: plan), blank_records(requests, 2), 0, None, False)
    given = map(numba.typeof, (view, limits, cost))
    contract = numba.typeof(plan)(*given, numba.int64[:, ::1], numba.float64[::1])
    fleet = numba.typeof(_blank_fleet(job))
    return contract, numba.void(fleet, numba.typeof(cost), numba.types.FunctionType(contract), numba.int64)


def _own_policy(decide: Decide, contract: Any) -> Any:
    inner, typed = checked(decide), checked(as_plan)

    def guarded(server: Server, limits: Limits, cost: StepCost, history: History, state: State) -> Any:
        try:
            return typed(inner(server, limits, cost, history, state))
        except Exception:
            return Plan(False, False, FAILED, 0.0)

    try:
        inner.compile(contract.args)
    except numba.NumbaError as error:
        cause = textwrap.shorten(re.sub(r"Failed in nopython.*|During: .*|\x1b\[\d*m", "", str(error)), 500)
        message = (
            f"numba cannot compile {decide.__name__}: {cause} The simpy backend runs any Python, slowly."
        )
        raise InputError(message, key=("scheduler",)) from error
    if getattr(inner.nopython_signatures[0].return_type, "instance_class", None) is not Plan:
        raise InputError(f"{decide.__name__} must always return a hwbed.sim.Plan.", key=("scheduler",))
    return numba.njit(contract)(guarded)


@functools.lru_cache(maxsize=64)
def _compiled_policy(decide: Decide) -> Any:
    contract, shipped = _types()[0], decide.__module__.startswith("hwbed.")
    policy = compiled(decide, contract, allocates=True) if shipped else _own_policy(decide, contract)
    return numba.types.CompileResultWAP(policy.get_compile_result(contract))


def serve(job: Job) -> Iterator[None]:
    """Fill the job's records, pausing now and then."""
    fleet, policy = _blank_fleet(job), _compiled_policy(job.policy.decide)
    advance = compiled(_advance, _types()[1], allocates=False)
    while job.records.totals["completed"].sum() < len(job.requests.input_tokens):
        advance(fleet, job.cost, policy, 2_000_000)  # Python sees Ctrl-C only between calls.
        yield
