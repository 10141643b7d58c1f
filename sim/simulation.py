"""Runs traffic through a deployment, on either engine."""

from collections.abc import Callable
from importlib import import_module
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.core.settings import one_of
from hwbed.core.study import unwatched
from hwbed.sim.deployment import Deployment
from hwbed.sim.memory import pages_held
from hwbed.sim.policy import Policy
from hwbed.sim.records import Requests, blank_records, chunks
from hwbed.sim.run import Run
from hwbed.sim.traffic import Traffic

_NO_REQUESTS = Requests(
    np.empty(0, np.int32), np.empty(0, np.int32), np.empty(0, np.int64), np.empty(0, np.int32)
)
_ENGINES = {"numba": "hwbed.sim.fast", "simpy": "hwbed.sim.reference"}
Backend = Annotated[str, one_of("backend", *_ENGINES)]


def simulate(
    deployment: Deployment,
    traffic: Traffic,
    policy: Policy,
    *,
    backend: str = "numba",
    timeline_rows: int = 1024,
    progress: Callable[[float], None] = unwatched,
) -> Run:
    """Serve every request that can be served, and count the others as failed.

    The two backends give identical results. The timeline holds every step if `timeline_rows` is
    enough, and otherwise at most that many steps, spread over the run. `progress` is told, now
    and then, what share of the requests has finished.
    """
    require_choice("backend", backend, _ENGINES)
    if timeline_rows < 2:
        raise InputError(f"timeline_rows must be at least 2; got {timeline_rows}.")
    served, failures = servable(deployment, traffic)
    requests = _requests(traffic[served] if failures else traffic) if served.any() else _NO_REQUESTS
    records = blank_records(requests, timeline_rows)
    if served.any():
        state = np.array(policy.initial_state, float)
        engine = import_module(_ENGINES[backend])
        try:
            for _ in engine.serve(
                requests, deployment.limits, deployment.cost, policy.decide, state, records
            ):
                progress(int(records.totals["completed"][0]) / len(records.sent_ns))
        except OverflowError as error:
            raise InputError(f"{error}. Check the units of the GPU's figures.", key=("gpu",)) from error
    return Run(deployment, traffic, served, failures, records)


def servable(deployment: Deployment, traffic: Traffic) -> tuple[NDArray[np.bool], dict[str, int]]:
    """Return which requests the server accepts, and how many it refuses for each reason."""
    limit, room = deployment.max_model_len, _longest_in_memory(deployment)
    served = np.ones(len(traffic), bool)
    inputs, outputs = traffic.input_tokens, traffic.output_tokens
    if inputs.min() and outputs.min() and inputs.max() + outputs.max() <= min(limit, room):
        return served, {}
    total, failures = inputs + outputs, {}
    for reason, refused in (
        ("no output tokens", outputs == 0),
        ("no input tokens", inputs == 0),
        (f"more tokens than the model's limit of {limit:,} (engine.max_model_len)", total > limit),
        (f"more tokens than the {room:,} that the KV memory can hold", total > room),
    ):
        if count := int(np.count_nonzero(refused & served)):
            failures[reason] = count
            served &= ~refused
    return served, failures


def _longest_in_memory(deployment: Deployment) -> int:
    limits, low, high = deployment.limits, 0, deployment.max_model_len
    pages = limits.pages // deployment.placement.data  # A request lives on one rank.
    while low < high:
        middle = (low + high + 1) // 2
        fits = pages_held(deployment.cost.layers, limits.block_size, middle) <= pages
        low, high = (middle, high) if fits else (low, middle - 1)
    return low + 1  # The last output token takes no KV.


def _requests(traffic: Traffic) -> Requests:
    if traffic.concurrency is not None:
        return Requests(
            traffic.input_tokens, traffic.output_tokens, np.empty(0, np.int64), traffic.concurrency
        )
    arrival_ns = np.zeros(len(traffic), np.int64)
    if traffic.arrival_s is not None:
        for part in chunks(len(traffic)):
            arrival_ns[part] = traffic.arrival_s[part] * 1e9 + 0.5
    return Requests(traffic.input_tokens, traffic.output_tokens, arrival_ns, np.empty(0, np.int32))
