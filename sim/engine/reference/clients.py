"""The readable engine's clients and routers, which join its replicas into a fleet."""

import heapq
import itertools
from collections import Counter, deque
from collections.abc import Iterator

import simpy

from hwbed.sim.engine.fleet import PREFIX_AWARE, ROUND_ROBIN, Job, may_take, pieces_of
from hwbed.sim.engine.records import later_ns
from hwbed.sim.engine.reference.clock import Sleeper
from hwbed.sim.engine.reference.prefix_cache import Blocks
from hwbed.sim.engine.reference.rank import Rank
from hwbed.sim.engine.reference.replica import Process, Replica
from hwbed.sim.engine.reference.request import Request
from hwbed.sim.traffic.prefixes import Pieces


def _blocks(job: Job, pieces: Pieces | None, index: int) -> Blocks:
    if job.tree is None or pieces is None:
        return Blocks(index, [])
    block_size, blocks = job.pools[0].limits.memory.block_size, Blocks(index, [])
    for node in job.tree.path(index):
        count = min(job.tree.end[node], job.tree.tokens[index]) // block_size
        blocks.shared += [(node, place) for place in range(len(blocks.shared), count)]
    piece = pieces.leaf[index]
    while piece:
        blocks.stops.add(pieces.end[piece])
        piece = pieces.parent[piece]
    return blocks


class Clients:
    def __init__(self, env: simpy.Environment, job: Job) -> None:
        self.job, self.requests, self.records = job, job.requests, job.records
        turns, numbers = len(job.records.totals) + 1, itertools.count()
        self.sleeper = Sleeper(env, turns - 1, turns)
        self.pools = [
            [
                Replica(Sleeper(env, number, turns), job, pool, number, self.finish, self.fetch)
                for number in itertools.islice(numbers, pool.replicas)
            ]
            for pool in job.pools
        ]
        previous = self.requests.previous_turn.tolist() or [-1] * len(self.requests.input_tokens)
        self.openers = deque(index for index, last in enumerate(previous) if last < 0)
        self.next_turn = {last: index for index, last in enumerate(previous) if last >= 0}
        self.replies: list[tuple[int, int]] = []  # a heap of times and requests
        self.conversations, self.pieces = 0, pieces_of(job)
        self.routed = Counter[int]()
        self.prefilled: dict[int, tuple[Replica, Rank, Request]] = {}

    def next_send(self) -> tuple[int, int] | None:
        """Return the time and the request. A closed loop opens a conversation as soon as there is room."""
        sends = self.replies[:1]
        if self.openers and len(self.requests.arrival_ns):
            sends.append((int(self.requests.arrival_ns[self.openers[0]]), self.openers[0]))
        elif self.openers and self.conversations < self.requests.concurrency[self.openers[0]]:
            sends.append((self.sleeper.now_ns, self.openers[0]))
        return min(sends, default=None)

    def sender(self) -> Process:
        while True:
            time_ns, index = self.next_send() or (None, -1)
            if time_ns is None or not self.sleeper.is_due(time_ns):
                yield self.sleeper.sleep(time_ns)
                continue
            if self.openers and index == self.openers[0]:
                self.openers.popleft()
                self.conversations += 1
            else:
                heapq.heappop(self.replies)
            self.records.sent_ns[index] = time_ns
            self.route(0, index)

    def route(self, pool: int, index: int) -> None:
        inputs, own = int(self.requests.input_tokens[index]), self.job.pools[pool]
        outputs = 1 if own.hands_over else int(self.requests.output_tokens[index])
        blocks = _blocks(self.job, self.pieces, index) if own.caches else Blocks(index, [])
        request = Request(index, inputs, outputs, blocks, prompt=inputs)
        replica, rank = self.choose(pool, request)
        self.routed[pool] += 1
        if len(self.records.replica):
            self.records.replica[index] = replica.number
        replica.next_rank = replica.ranks.index(rank) + 1
        rank.deliver(request, self.sleeper.now_ns)
        replica.sleeper.notify()

    def choose(self, pool: int, request: Request) -> tuple[Replica, Rank]:
        """Ties go to the first replica, and within a replica to each rank in turn."""
        replicas = self.pools[pool]
        if self.job.router == PREFIX_AWARE:
            ranks = [(replica, rank) for replica in replicas for rank in replica.ranks]
            least = min(rank.load for _, rank in ranks)
            able = [pair for pair in ranks if may_take(pair[1].load, least)]
            return min(able, key=lambda it: (-len(it[1].memory.cache.leading(request.blocks)), it[1].load))
        if self.job.router == ROUND_ROBIN:
            replica = replicas[self.routed[pool] % len(replicas)]
        else:
            replica = min(replicas, key=lambda each: each.load)
        in_turn = replica.ranks[replica.next_rank :] + replica.ranks[: replica.next_rank]
        return replica, min(in_turn, key=lambda rank: rank.load)

    def finish(self, replica: Replica, rank: Rank, request: Request) -> None:
        now_ns, index = self.sleeper.now_ns, request.index
        if replica.pool.hands_over:
            self.prefilled[index] = replica, rank, request
            self.records.transfers[index] = replica.number, now_ns, 0
            self.route(1, index)
            return
        self.records.finished_ns[index] = now_ns
        if (turn := self.next_turn.get(index)) is None:
            self.conversations -= 1
        else:
            heapq.heappush(self.replies, (later_ns(now_ns, self.requests.think_ns[turn] / 1e9), turn))
        self.sleeper.notify()

    def fetch(self, request: Request, earliest_ns: int, seconds: float) -> int:
        """Start to copy a prompt's KV from the rank that prefilled it, which sends one at a time."""
        replica, rank, source = self.prefilled.pop(request.index)
        rank.send_free_ns = source.ready_ns = later_ns(max(earliest_ns, rank.send_free_ns), seconds)
        rank.sending.append(source)
        replica.sleeper.notify()
        self.records.transfers[request.index]["received_ns"] = source.ready_ns
        return source.ready_ns


def _started(job: Job) -> tuple[simpy.Environment, Clients, list[Replica]]:
    env = simpy.Environment()
    clients = Clients(env, job)
    replicas = list(itertools.chain(*clients.pools))
    for process in (clients.sender(), *(replica.server() for replica in replicas)):
        env.process(process)
    return env, clients, replicas


def _count_used_pages(replicas: list[Replica]) -> None:
    for replica in replicas:
        memories = (rank.memory for rank in replica.ranks)
        replica.totals["used_pages"] = sum(each.layout.pages - each.free_pages for each in memories)


def serve(job: Job) -> Iterator[None]:
    """Fill the job's records, pausing now and then."""
    env, _, replicas = _started(job)
    for events in itertools.count(1):
        if env.peek() == simpy.core.Infinity:
            break
        env.step()
        if events % 1000 == 0:
            yield
    _count_used_pages(replicas)


class Stepper:
    """Runs a job whose requests are sent one at a time, in order. Those never sent are left out."""

    def __init__(self, job: Job) -> None:
        self._env, self._clients, self._replicas = _started(job)
        self._clients.openers.clear()

    def send(self, index: int, time_ns: int) -> None:
        self._clients.requests.arrival_ns[index] = time_ns
        self._clients.openers.append(index)
        self._clients.sleeper.notify()
        self.run_until(time_ns)

    def run_until(self, time_ns: int) -> None:
        """Do all that happens up to this time, and at it."""
        while self._env.peek() < (time_ns + 1) * (len(self._replicas) + 1):
            self._env.step()

    def running(self) -> int:
        return sum(len(rank.running) for replica in self._replicas for rank in replica.ranks)

    def drain(self) -> None:
        self._env.run()
        _count_used_pages(self._replicas)
