"""Runs traffic through a deployment, on either engine."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from hwbed.core.errors import InputError, require_choice
from hwbed.core.settings import one_of
from hwbed.core.study import unwatched
from hwbed.sim.deployment import Deployment
from hwbed.sim.engine.fleet import ROUTERS, Fleet, Job, Pool
from hwbed.sim.engine.policy import Policy
from hwbed.sim.engine.records import Requests, Times, blank_records, chunks
from hwbed.sim.results.run import Run
from hwbed.sim.server.kv_layout import longest_request
from hwbed.sim.traffic.prefixes import Tree, require_fitting, tree_of, unshared, with_turns
from hwbed.sim.traffic.requests import Traffic

_NO_COUNTS, _NO_TIMES = np.empty(0, np.int32), np.empty(0, np.int64)
_ENGINES = {"numba": "hwbed.sim.engine.compiled.compilation", "simpy": "hwbed.sim.engine.reference.clients"}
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
    engine = engine_of(backend)
    if timeline_rows < 2:
        raise InputError(f"timeline_rows must be at least 2; got {timeline_rows}.")
    fleet = Fleet() if fleet is None else fleet
    job, served, failures = job_of(deployment, traffic, policy, fleet, timeline_rows)
    count = len(job.requests.input_tokens)
    try:
        for _ in engine.serve(job) if count else ():
            progress(int(job.records.totals["completed"].sum()) / count / len(job.pools))
    except OverflowError as error:
        raise InputError(f"{error}. Check the units of the GPU's figures.", key=("gpu",)) from error
    return Run(deployment, traffic, served, failures, job.records, fleet)


def engine_of(backend: str) -> ModuleType:
    require_choice("backend", backend, _ENGINES)
    return import_module(_ENGINES[backend])


def job_of(
    deployment: Deployment, traffic: Traffic, policy: Policy, fleet: Fleet, timeline_rows: int
) -> tuple[Job, NDArray[np.bool], dict[str, int]]:
    """Return an engine's job for the requests that can be served, and then what `servable` does."""
    pools = pools_of(deployment, fleet)
    served, failures = servable(deployment, traffic, fleet)
    requests, tree = Requests(_NO_COUNTS, _NO_COUNTS, _NO_TIMES, _NO_COUNTS, _NO_COUNTS, _NO_TIMES), None
    if served.any():
        kept = traffic[served] if failures else traffic
        requests = _requests(kept)
        tree = _tree(kept, requests) if pools[0].caches else None
    records = blank_records(
        requests, timeline_rows, fleet.replicas, caches=pools[0].caches, transfers=len(pools) > 1
    )
    return Job(requests, pools, policy, records, ROUTERS.index(fleet.router), tree), served, failures


def pools_of(deployment: Deployment, fleet: Fleet) -> tuple[Pool, ...]:
    """Return the replicas that prefill, if some are set apart for it, and then those that answer."""
    if not isinstance(fleet, Fleet):
        raise InputError(f"fleet must be a Fleet, as Fleet(4) is; got {fleet!r}.")
    if not fleet.prefill_replicas:
        return (Pool(deployment.limits, deployment.cost, fleet.replicas, deployment.prefix_caching),)
    first, decoders = fleet.prefill or deployment, fleet.replicas - fleet.prefill_replicas
    shapes = {
        (each.model.kv_bytes(), each.model.parameters, each.placement.kv_bytes)
        for each in (first, deployment)
    }
    if len(shapes) > 1:
        raise InputError("the two pools must have the same model and KV type.", key=("scheduler", "prefill"))
    # Every GPU moves its own share, so the side with the larger shares sets the pace.
    senders, receivers = (each.placement.tensor * each.placement.stages for each in (first, deployment))
    page_bytes = deployment.page_bytes / deployment.placement.stages * max(receivers / senders, 1)
    page_s = page_bytes / (transfer_gb_s(deployment, fleet) * 1e9)
    return (
        Pool(first.limits, first.cost, fleet.prefill_replicas, first.prefix_caching, hands_over=True),
        Pool(deployment.limits._replace(only_decodes=True), deployment.cost, decoders, receive_page_s=page_s),
    )


def transfer_gb_s(deployment: Deployment, fleet: Fleet) -> float:
    """Return a GPU's rate for KV: over the link if the whole fleet fits one host, and else the network."""
    if fleet.transfer_gb_s:
        return fleet.transfer_gb_s
    first = fleet.prefill or deployment
    gpus = first.gpus * fleet.prefill_replicas + deployment.gpus * (fleet.replicas - fleet.prefill_replicas)
    rates = []
    for gpu in (first.gpu, deployment.gpu):
        shares_a_host = gpu.link and gpus <= gpu.link.gpus_per_node and first.gpu == deployment.gpu
        rate = gpu.link and (gpu.link.bandwidth_gb_s if shares_a_host else gpu.link.between_nodes_gb_s)
        if not rate:
            way = "network between its hosts" if gpu.link else "link"
            raise InputError(
                f"{gpu.name} has no {way} to send KV over. Set transfer_gb_s.", key=("scheduler",)
            )
        rates.append(rate)
    return min(rates)


def servable(
    deployment: Deployment, traffic: Traffic, fleet: Fleet | None = None
) -> tuple[NDArray[np.bool], dict[str, int]]:
    """Return which requests the server accepts, and how many it refuses for each reason."""
    limit, room = deployment.max_model_len, _longest_in_memory(deployment)
    longest_prompt = _longest_in_memory(fleet.prefill) - 1 if fleet and fleet.prefill else room
    served = np.ones(len(traffic), bool)
    inputs, outputs = traffic.input_tokens, traffic.output_tokens
    if inputs.min() and outputs.min() and inputs.max() + outputs.max() <= min(limit, room, longest_prompt):
        return served, {}
    total, failures = inputs + outputs, {}
    for reason, refused in (
        ("no output tokens", outputs == 0),
        ("no input tokens", inputs == 0),
        (f"more tokens than the server's limit of {limit:,} (engine.max_model_len)", total > limit),
        (f"more tokens than the {room:,} that the KV memory can hold", total > room),
        (f"a longer prompt than the {longest_prompt:,} that the prefill pool takes", inputs > longest_prompt),
    ):
        if count := int(np.count_nonzero(refused & served)):
            failures[reason] = count
            served &= ~refused
    return served, failures


def _longest_in_memory(deployment: Deployment) -> int:
    """The last output token takes no KV, but the drafts that are checked beside the one before it do."""
    memory, speculation = deployment.limits.memory, deployment.limits.speculation
    ahead = speculation.drafts + speculation.lookahead
    return longest_request(memory, memory.pages, deployment.max_model_len - 1 + ahead) + 1 - ahead


def _nanoseconds(seconds: NDArray[np.float64] | None, count: int) -> Times:
    times_ns = np.zeros(count, np.int64)
    if seconds is not None:
        for part in chunks(count):
            times_ns[part] = seconds[part] * 1e9 + 0.5
    return times_ns


def _requests(traffic: Traffic) -> Requests:
    count, turns = len(traffic), (_NO_COUNTS, _NO_TIMES)
    if traffic.conversation is not None:
        turns = traffic.previous_turns(), _nanoseconds(traffic.think_s, count)
    if traffic.concurrency is not None:
        return Requests(traffic.input_tokens, traffic.output_tokens, _NO_TIMES, traffic.concurrency, *turns)
    arrival_ns = _nanoseconds(traffic.arrival_s, count)
    return Requests(traffic.input_tokens, traffic.output_tokens, arrival_ns, _NO_COUNTS, *turns)


def unshared_tokens(traffic: Traffic) -> NDArray[np.int32]:
    """Return each prompt's tokens that no earlier request had. No prefix cache can spare it those."""
    tree, count = _tree(traffic, _requests(traffic)), len(traffic)
    first_user, nodes, users = np.full(len(tree.end), count), tree.leaf, np.arange(count)
    while len(nodes):
        is_first = users < first_user[nodes]
        nodes, users = nodes[is_first], users[is_first]
        np.minimum.at(first_user, nodes, users)
        nodes = tree.parent[nodes]
    nodes = tree.leaf.copy()
    while (is_own := (first_user[nodes] == np.arange(count)) & (nodes > 0)).any():
        nodes[is_own] = tree.parent[nodes[is_own]]
    return np.asarray(np.maximum(traffic.input_tokens - tree.end[nodes], 1), np.int32)


def _tree(traffic: Traffic, requests: Requests) -> Tree:
    if traffic.prefixes is not None:
        require_fitting(traffic.prefixes, traffic.input_tokens)
    tree = tree_of(traffic.prefixes or unshared(len(traffic)), traffic.input_tokens)
    return (
        tree
        if traffic.conversation is None
        else with_turns(tree, requests.previous_turn, traffic.output_tokens)
    )
