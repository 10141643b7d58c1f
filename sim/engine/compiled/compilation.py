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
from hwbed.sim.cost.step import StepCost
from hwbed.sim.engine.compiled.rank import FAILED
from hwbed.sim.engine.compiled.replica import DONE, FULL, advance
from hwbed.sim.engine.compiled.state import NEVER, record_type
from hwbed.sim.engine.compiled.world import World, blank_world, with_more_requests
from hwbed.sim.engine.fleet import Job
from hwbed.sim.engine.limits import Limits
from hwbed.sim.engine.policy import Decide, History, Plan, Server, State, as_plan

_EVENTS = 200_000  # Python sees Ctrl-C only between calls.
_engine: list[Any] = []


@functools.cache
def _contract() -> Any:
    """Return the signature of a policy."""
    view, plan = Server(0, 0, 0, 0, 0, False), Plan(False, False, 0, 0.0)
    records = (numba.from_dtype(record_type(kind)) for kind in (Limits, StepCost))
    return numba.typeof(plan)(numba.typeof(view), *records, numba.int64[:, ::1], numba.float64[::1])


def _compiled_engine(world: World) -> Any:
    """Every run's world has the same type, and the engine takes any policy as an argument.

    This is its entry point itself: numba's check of the arguments' types takes as long as a short run.
    """
    if not _engine:
        signature = numba.int64(numba.typeof(world), numba.types.FunctionType(_contract()), numba.int64)
        _engine.append(compiled(advance, signature, allocates=False, at_once=True).get_overload(signature))
    return _engine[0]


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
    contract, shipped = _contract(), decide.__module__.startswith("hwbed.")
    policy = (
        compiled(decide, contract, allocates=True, at_once=True) if shipped else _own_policy(decide, contract)
    )
    return numba.types.CompileResultWAP(policy.get_compile_result(contract))


def _count_used_pages(job: Job, world: World) -> None:
    pages = np.array([pool.limits.memory.pages for pool in job.pools])[world.replicas["pool"]]
    owner = world.ranks["replica"]
    np.add.at(job.records.totals["used_pages"], owner, pages[owner] - world.ranks["free_pages"])


def serve(job: Job) -> Iterator[None]:
    """Fill the job's records, pausing now and then."""
    world, policy = blank_world(job), _compiled_policy(job.policy.decide)
    while (status := _compiled_engine(world)(world, policy, _EVENTS)) != DONE:
        if status == FULL:
            world = with_more_requests(world)
        yield
    _count_used_pages(job, world)
    yield


class Stepper:
    """Runs a job whose requests are sent one at a time. The reference engine has its twin."""

    def __init__(self, job: Job) -> None:
        job.requests.arrival_ns[:] = NEVER
        self._job, self._world, self._policy = job, blank_world(job), _compiled_policy(job.policy.decide)
        self._opener, self._until_ns = self._world.clients["opener"], self._world.clients["until_ns"]
        self._running = self._world.ranks["running"]

    def send(self, index: int, time_ns: int) -> None:
        self._job.requests.arrival_ns[index], self._opener[0] = time_ns, index
        self._advance(time_ns + 1)

    def run_until(self, time_ns: int) -> None:
        if self._world.wakes[1, 0] <= time_ns:
            self._advance(time_ns + 1)

    def running(self) -> int:
        return sum(self._running.tolist())

    def drain(self) -> None:
        self._advance(NEVER)
        _count_used_pages(self._job, self._world)

    def _advance(self, before_ns: int) -> None:
        self._until_ns[0] = before_ns
        while (status := _compiled_engine(self._world)(self._world, self._policy, _EVENTS)) != DONE:
            if status == FULL:
                self._world = with_more_requests(self._world)
