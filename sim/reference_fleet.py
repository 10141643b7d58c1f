"""The readable engine's clients and router."""

import itertools
from collections.abc import Iterator

import simpy

from hwbed.sim.cost import StepCost
from hwbed.sim.fleet import PREFIX_AWARE, ROUND_ROBIN, Pool, may_take
from hwbed.sim.memory import Limits
from hwbed.sim.policy import Decide, State
from hwbed.sim.prefixes import path_of
from hwbed.sim.records import Records, Requests, of_replica
from hwbed.sim.reference import SEND, Process, Replica, Request, moment, now_ns
from hwbed.sim.reference_cache import Blocks


def _blocks(pool: Pool, index: int, tokens: int, block_size: int) -> Blocks:
    if pool.prefixes is None:
        return Blocks(index, [])
    path, size = path_of(pool.prefixes, index), pool.prefixes.tokens_per_id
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


def _clients(requests: Requests, pool: Pool, replicas: list[Replica], records: Records) -> Process:
    inputs, outputs, arrival_ns, concurrency = (column.tolist() for column in requests)
    first = replicas[0]  # A closed loop has no other.
    for index, tokens in enumerate(inputs):
        if arrival_ns:
            yield moment(first.env, arrival_ns[index], SEND)
        while concurrency and index - first.completed >= concurrency[index]:
            first.completion = first.env.event()
            yield first.completion
        records.sent_ns[index] = now_ns(first.env)
        request = Request(
            index, tokens, outputs[index], _blocks(pool, index, tokens, first.limits.block_size)
        )
        replica = _route(replicas, pool.router, request)
        if len(replicas) > 1:
            records.replica[index] = replicas.index(replica)
        (replica.in_transit if concurrency else replica.waiting).append(request)
        if not replica.arrival.triggered:
            replica.arrival.succeed()


def serve(
    requests: Requests,
    limits: Limits,
    cost: StepCost,
    decide: Decide,
    state: State,
    records: Records,
    pool: Pool,
) -> Iterator[None]:
    """Fill `records`, pausing now and then."""
    env = simpy.Environment()
    replicas = [
        Replica(env, limits, cost, decide, state.copy(), of_replica(records, number), pool)
        for number in range(len(records.totals))
    ]
    clients = env.process(_clients(requests, pool, replicas, records))
    for replica in replicas:
        env.process(replica.server(len(requests.input_tokens)))
    for events in itertools.count(1):
        if clients.processed and not any(replica.load for replica in replicas):
            break
        env.step()
        if events % 1000 == 0:
            yield
    for replica in replicas:
        replica.totals["used_pages"] = limits.pages - replica.free_pages
