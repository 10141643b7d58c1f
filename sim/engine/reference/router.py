"""The readable engine's clients and router."""

import itertools
from collections.abc import Iterator

import simpy

from hwbed.sim.engine.fleet import PREFIX_AWARE, ROUND_ROBIN, Job, may_take
from hwbed.sim.engine.reference.prefix_cache import Blocks
from hwbed.sim.engine.reference.replica import SEND, Process, Replica, Request, moment, now_ns
from hwbed.sim.traffic.prefixes import path_of


def _blocks(job: Job, index: int, tokens: int) -> Blocks:
    if job.prefixes is None:
        return Blocks(index, [])
    path, size, block_size = path_of(job.prefixes, index), job.prefixes.tokens_per_id, job.limits.block_size
    last_tokens = range(block_size - 1, min(tokens, len(path) * size), block_size)
    return Blocks(index, [(path[last // size], last) for last in last_tokens])


def _route(replicas: list[Replica], router: int, request: Request) -> Replica:
    """Ties go to the first replica."""
    if router == ROUND_ROBIN:
        return replicas[request.index % len(replicas)]
    if router == PREFIX_AWARE:
        least = min(each.load for each in replicas)
        able = [each for each in replicas if may_take(each.load, least)]
        return min(able, key=lambda each: (-len(each.cache.leading(request.blocks)), each.load))
    return min(replicas, key=lambda each: each.load)


def _clients(job: Job, replicas: list[Replica]) -> Process:
    inputs, outputs, arrival_ns, concurrency = (column.tolist() for column in job.requests)
    first = replicas[0]  # A closed loop has no other.
    for index, tokens in enumerate(inputs):
        if arrival_ns:
            yield moment(first.env, arrival_ns[index], SEND)
        while concurrency and index - first.completed >= concurrency[index]:
            first.completion = first.env.event()
            yield first.completion
        job.records.sent_ns[index] = now_ns(first.env)
        request = Request(index, tokens, outputs[index], _blocks(job, index, tokens))
        replica = _route(replicas, job.router, request)
        if len(replicas) > 1:
            job.records.replica[index] = replicas.index(replica)
        (replica.in_transit if concurrency else replica.waiting).append(request)
        if not replica.arrival.triggered:
            replica.arrival.succeed()


def serve(job: Job) -> Iterator[None]:
    """Fill the job's records, pausing now and then."""
    env = simpy.Environment()
    replicas = [Replica(env, job, number) for number in range(len(job.records.totals))]
    clients = env.process(_clients(job, replicas))
    for replica in replicas:
        env.process(replica.server(len(job.requests.input_tokens)))
    for events in itertools.count(1):
        if clients.processed and not any(replica.load for replica in replicas):
            break
        env.step()
        if events % 1000 == 0:
            yield
    for replica in replicas:
        replica.totals["used_pages"] = job.limits.pages - replica.free_pages
