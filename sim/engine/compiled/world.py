"""All the arrays of a compiled run, and the order in which its replicas act."""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.engine.compiled import state, wheel
from hwbed.sim.engine.compiled.prefix_cache import NODE, PIECE, blank_nodes
from hwbed.sim.engine.compiled.state import NEVER, NONE, Table
from hwbed.sim.engine.compiled.walk import acceptance_table
from hwbed.sim.engine.fleet import Job, Pool, pieces_of
from hwbed.sim.engine.policy import HISTORY
from hwbed.sim.engine.records import Counts, Record, Records, Requests

_FIRST_REQUESTS = 1024
Numbers = NDArray[np.int64]


class World(NamedTuple):
    traffic: Requests
    records: Records
    router: int
    clients: Table
    next_turn: Counts
    replies: Numbers
    """[conversations, 2]: a heap of times and requests."""
    pools: Table
    replicas: Table
    stages: Table
    ranks: Table
    requests: Table
    histories: Numbers
    states: NDArray[np.float64]
    wheels: Table
    slots: NDArray[np.int32]
    """The wheels' counts and rings."""
    acceptance: NDArray[np.int8]
    """Of the last pool. One that only prefills checks no drafts."""
    pieces: Table
    leaf: Numbers
    nodes: Table
    lanes: int
    loads: NDArray[np.int32]
    """Each replica's unfinished requests, and then each rank's."""
    wakes: Numbers
    """[2 × leaves, 2]: a tournament of the replicas' times and numbers, whose winner is in row 1."""


def set_wake(wakes: Numbers, replica: int, time_ns: int) -> None:
    place = len(wakes) // 2 + replica
    wakes[place, 0] = time_ns
    while place > 1:
        left = place & ~1
        winner = left + (wakes[left + 1, 0] < wakes[left, 0])
        place >>= 1
        wakes[place, 0], wakes[place, 1] = wakes[winner, 0], wakes[winner, 1]


@functools.lru_cache(maxsize=16)
def _as_record(pool: Pool) -> Record:
    """A study often runs one server several times."""
    record = np.zeros(1, state.record_type(Pool))[0]
    state.fill(record, pool)
    return record


def _tables(job: Job, ring: int, stages: int) -> tuple[Table, Table, Table]:
    pools = np.zeros(len(job.pools), state.POOL)
    counts = [pool.replicas for pool in job.pools]
    pools["first_replica"][1:] = counts[:-1]
    replicas = np.zeros(sum(counts), state.REPLICA)
    replicas["pool"] = np.repeat(range(len(counts)), counts)
    sizes = np.repeat([pool.limits.ranks for pool in job.pools], counts)
    replicas["first_rank"] = np.cumsum(sizes) - sizes
    ranks = np.zeros(sizes.sum(), state.RANK)
    ranks["number"], ranks["replica"] = np.arange(len(ranks)), np.repeat(np.arange(len(sizes)), sizes)
    ranks["oldest"] = ranks["newest"] = ranks["unfetched"] = NONE
    ranks["first_wheel"] = ranks["resting"] = ranks["number"] * stages
    ranks["ring_mask"], first = ring - 1, 0
    for number, pool in enumerate(job.pools):
        pools["settings"][number] = _as_record(pool)
        own = ranks[first : (first := first + pool.replicas * pool.limits.ranks)]
        own["free_pages"], own["reserve_share"] = pool.limits.memory.pages, pool.limits.reserve.start
        own["uses_wheels"] = wheel.suits(pool)
    return pools, replicas, ranks


def _cache(job: Job) -> tuple[Table, Numbers, Table, int]:
    first, tree = job.pools[0], pieces_of(job)
    if tree is None:
        return np.zeros(0, PIECE), np.zeros(0, np.int64), np.zeros(0, NODE), 0
    table = np.zeros(len(tree.end), PIECE)
    table["parent"], table["end"] = tree.parent, tree.end
    tiers = 2 if first.limits.memory.cpu_blocks else 1
    lanes = tiers * first.replicas * first.limits.ranks
    nodes = blank_nodes(len(table) * lanes + tiers * len(tree.leaf), lanes, first.limits.memory.checkpoints)
    return table, tree.leaf, nodes, lanes


def blank_world(job: Job) -> World:
    traffic, plain = job.requests, [pool for pool in job.pools if wheel.suits(pool)]
    ring = 1 << int(traffic.output_tokens.max()).bit_length() if plain else 1
    stages = max(pool.limits.stages for pool in job.pools)
    pools, replicas, ranks = _tables(job, ring, stages)
    clients = np.zeros(1, state.CLIENTS)
    clients["free"], clients["until_ns"] = NONE, NEVER
    next_turn, later = np.full(len(traffic.previous_turn), NONE, np.int32), traffic.previous_turn >= 0
    next_turn[traffic.previous_turn[later]] = np.flatnonzero(later)
    wakes = np.full((2 << (len(replicas) - 1).bit_length(), 2), NEVER)
    wakes[len(wakes) // 2 :, 1] = np.arange(len(wakes) // 2)
    slots = ring + max((pool.limits.memory.block_size for pool in plain), default=0)
    wheels = np.zeros(len(ranks) * stages, state.WHEEL)
    wheels["first_slot"], wheels["batch"] = np.arange(len(wheels)) * slots, NONE
    return World(
        traffic,
        job.records,
        job.router,
        clients,
        next_turn,
        np.empty((len(later) - later.sum(), 2), np.int64),
        pools,
        replicas,
        np.zeros((len(replicas), stages), state.STAGE),
        ranks,
        np.empty(_FIRST_REQUESTS, state.REQUEST),
        np.zeros((len(ranks), HISTORY, 2), np.int64),
        np.tile(np.array(job.policy.initial_state, float), (len(ranks), 1)),
        wheels,
        np.zeros(len(wheels) * slots, np.int32),
        acceptance_table(job.pools[-1].limits.speculation),
        *_cache(job),
        np.zeros(len(replicas) + len(ranks), np.int32),
        wakes,
    )


def with_more_requests(w: World) -> World:
    """Make room for more unfinished requests. Memory so follows the queue, and not the whole traffic."""
    most = len(w.pools) * (len(w.traffic.input_tokens) + 1)
    requests = np.empty(min(4 * len(w.requests), most), state.REQUEST)
    requests.view(np.uint8)[: w.requests.nbytes] = w.requests.view(np.uint8)
    return w._replace(requests=requests)
