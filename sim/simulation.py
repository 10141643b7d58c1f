"""Runs traffic through a deployment, on either engine."""

import bisect
from collections.abc import Callable
from importlib import import_module
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.core.settings import one_of
from hwbed.core.study import unwatched
from hwbed.sim.cost.memory import pages_held
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.fleet import ROUTERS, Fleet, Job
from hwbed.sim.engine.kv_transfer import hand_over
from hwbed.sim.engine.policy import Policy
from hwbed.sim.engine.records import Records, Requests, blank_records, chunks
from hwbed.sim.results.run import Run
from hwbed.sim.traffic.prefixes import Prefixes, require_fitting, unshared
from hwbed.sim.traffic.requests import Traffic

_NO_COUNTS, _NO_TIMES = np.empty(0, np.int32), np.empty(0, np.int64)
_ENGINES = {"numba": "hwbed.sim.engine.compiled.compilation", "simpy": "hwbed.sim.engine.reference.router"}
Backend = Annotated[str, one_of("backend", *_ENGINES)]


def simulate(
    deployment: Deployment,
    traffic: Traffic,
    policy: Policy,
    *,
    fleet: Fleet | None = None,
    backend: str = "numba",
    timeline_rows: int = 1024,
    progress: Callable[[float], None] = unwatched,
) -> Run:
    """Serve every request that can be served, and count the others as failed.

    With a `fleet`, every replica is this deployment under this policy. The two backends give identical
    results. A replica's timeline holds every step if `timeline_rows` is enough, and otherwise at most that
    many steps, spread over the run. `progress` is told, now and then, what share of the work is done.
    """
    require_choice("backend", backend, _ENGINES)
    if timeline_rows < 2:
        raise InputError(f"timeline_rows must be at least 2; got {timeline_rows}.")
    fleet = Fleet() if fleet is None else fleet
    require_possible(deployment, fleet, closed_loop=traffic.concurrency is not None)
    served, failures = servable(deployment, traffic)
    requests, prefixes = Requests(_NO_COUNTS, _NO_COUNTS, _NO_TIMES, _NO_COUNTS), None
    if served.any():
        kept = traffic[served] if failures else traffic
        requests = _requests(kept)
        if deployment.prefix_caching:
            prefixes = kept.prefixes or unshared(len(kept))
            require_fitting(prefixes, kept.input_tokens)
    count, router = len(requests.input_tokens), ROUTERS.index(fleet.router)

    def stage(given: Requests, replicas: int, prefixes: Prefixes | None, receives: bool = False) -> Records:
        records = blank_records(given, timeline_rows, replicas, caches=prefixes is not None)
        job = Job(given, deployment.limits, deployment.cost, policy, records, router, prefixes, receives)
        try:
            for _ in import_module(_ENGINES[backend]).serve(job) if count else ():
                done = int(records.totals["completed"].sum()) / count
                progress((receives + done) / 2 if fleet.prefill_replicas else done)
        except OverflowError as error:
            raise InputError(f"{error}. Check the units of the GPU's figures.", key=("gpu",)) from error
        return records

    if not fleet.prefill_replicas:
        return Run(deployment, traffic, served, failures, stage(requests, fleet.replicas, prefixes), fleet)
    prompts = requests._replace(output_tokens=np.ones(count, np.int32))
    prefills = stage(prompts, fleet.prefill_replicas, prefixes)
    handover = hand_over(deployment, fleet, requests, prefills)
    decodes = stage(handover.arriving(requests), fleet.replicas - fleet.prefill_replicas, None, receives=True)
    return Run(deployment, traffic, served, failures, handover.as_sent(decodes), fleet, handover)


def require_possible(deployment: Deployment, fleet: Fleet, *, closed_loop: bool) -> None:
    if not isinstance(fleet, Fleet):
        raise InputError(f"fleet must be a Fleet, as Fleet(4) is; got {fleet!r}.")
    if closed_loop and fleet.replicas > 1:
        message = "several replicas need arrival times. Give a rate, or one replica its share of the clients."
        raise InputError(message, key=("replicas",))
    if fleet.prefill_replicas and not (fleet.transfer_gb_s or deployment.gpu.link):
        message = f"{deployment.gpu.name} has no link to send KV over. Add one, or set transfer_gb_s."
        raise InputError(message, key=("scheduler",))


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
    layers, block_size = deployment.cost.layers, deployment.limits.block_size
    pages = deployment.limits.pages // deployment.placement.data  # A request lives on one rank.
    lengths = range(1, deployment.max_model_len + 1)
    fitting = bisect.bisect_right(lengths, pages, key=lambda tokens: pages_held(layers, block_size, tokens))
    return fitting + 1  # The last output token takes no KV.


def _requests(traffic: Traffic) -> Requests:
    if traffic.concurrency is not None:
        return Requests(traffic.input_tokens, traffic.output_tokens, _NO_TIMES, traffic.concurrency)
    arrival_ns = np.zeros(len(traffic), np.int64)
    if traffic.arrival_s is not None:
        for part in chunks(len(traffic)):
            arrival_ns[part] = traffic.arrival_s[part] * 1e9 + 0.5
    return Requests(traffic.input_tokens, traffic.output_tokens, arrival_ns, _NO_COUNTS)
