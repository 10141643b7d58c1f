"""Compiles the default engine and its policy, and runs them."""

import functools
import re
import textwrap
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np

from hwbed.core.errors import InputError
from hwbed.core.jit import checked, compiled
from hwbed.sim.cost.kernels import AttentionCost
from hwbed.sim.cost.memory import Limits
from hwbed.sim.cost.step import ExpertCost, Layers, StepCost
from hwbed.sim.engine.compiled.replica import FAILED
from hwbed.sim.engine.compiled.router import advance, blank_fleet
from hwbed.sim.engine.fleet import Job
from hwbed.sim.engine.policy import Decide, History, Plan, Policy, Server, State, as_plan
from hwbed.sim.engine.records import Requests, blank_records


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
    fleet = numba.typeof(blank_fleet(job))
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
    fleet, policy = blank_fleet(job), _compiled_policy(job.policy.decide)
    run_steps = compiled(advance, _types()[1], allocates=False)
    while job.records.totals["completed"].sum() < len(job.requests.input_tokens):
        run_steps(fleet, job.cost, policy, 2_000_000)  # Python sees Ctrl-C only between calls.
        yield
