"""The compiled engine's clients and routers."""

from hwbed.sim.engine.compiled.state import NEVER, NONE, push
from hwbed.sim.engine.compiled.world import Numbers, World, set_wake
from hwbed.sim.engine.fleet import PREFIX_AWARE, ROUND_ROBIN, may_take
from hwbed.sim.engine.records import Record, later_ns


def _is_before(replies: Numbers, place: int, time_ns: int, index: int) -> bool:
    return bool(replies[place, 0] < time_ns or (replies[place, 0] == time_ns and replies[place, 1] < index))


def _push_reply(clients: Record, replies: Numbers, time_ns: int, index: int) -> None:
    place = clients.replies
    clients.replies += 1
    while place and not _is_before(replies, (place - 1) // 2, time_ns, index):
        parent = (place - 1) // 2
        replies[place, 0], replies[place, 1], place = replies[parent, 0], replies[parent, 1], parent
    replies[place, 0], replies[place, 1] = time_ns, index


def _pop_reply(clients: Record, replies: Numbers) -> None:
    clients.replies -= 1
    time_ns, index, place = replies[clients.replies, 0], replies[clients.replies, 1], 0
    while 2 * place + 1 < clients.replies:
        child = 2 * place + 1
        child += child + 1 < clients.replies and _is_before(
            replies, child + 1, replies[child, 0], replies[child, 1]
        )
        if not _is_before(replies, child, time_ns, index):
            break
        replies[place, 0], replies[place, 1], place = replies[child, 0], replies[child, 1], child
    replies[place, 0], replies[place, 1] = time_ns, index


def next_send(w: World, now_ns: int) -> tuple[int, int]:
    clients, traffic, time_ns = w.clients[0], w.traffic, NEVER
    index = clients.opener
    if index < len(traffic.input_tokens):
        if len(traffic.arrival_ns):
            time_ns = traffic.arrival_ns[index]
        elif clients.conversations < traffic.concurrency[index]:
            time_ns = now_ns
    if clients.replies and _is_before(w.replies, 0, time_ns, index):
        return w.replies[0, 0], w.replies[0, 1]
    return time_ns, index


def has_room(w: World) -> bool:
    """A request takes a record in each pool, and `discard` gives them back together."""
    return bool(w.clients[0].free != NONE or w.clients[0].used + len(w.pools) <= len(w.requests))


def discard(w: World, first: int) -> None:
    """Note that a pool is done with a request. Its adjacent records are reused after the last pool."""
    w.requests[first].holders -= 1
    if w.requests[first].holders == 0:
        w.requests[first].next, w.clients[0].free = w.clients[0].free, first


def send(w: World, index: int, now_ns: int) -> int:
    """Return the record of a request that a client sends now."""
    clients, traffic = w.clients[0], w.traffic
    if index == clients.opener:
        clients.conversations += 1
        clients.opener += 1
        while clients.opener < len(traffic.previous_turn) and traffic.previous_turn[clients.opener] >= 0:
            clients.opener += 1
    else:
        _pop_reply(clients, w.replies)
    w.records.sent_ns[index] = now_ns
    first: int = clients.free
    if first == NONE:
        first, clients.used = clients.used, clients.used + len(w.pools)
    else:
        clients.free = w.requests[first].next
    for pool in range(len(w.pools)):
        it = w.requests[first + pool]
        it.batch = it.streamed_ns = it.wheel = NONE
        it.index, it.piece = index, w.leaf[index] if len(w.leaf) else 0
        it.prompt = it.input_tokens = traffic.input_tokens[index]
        it.output_tokens = traffic.output_tokens[index] if pool == len(w.pools) - 1 else 1
        it.final = it.input_tokens + it.output_tokens - 1
        it.pages = it.computed = it.generated = it.streamed = it.preemptions = 0
    w.requests[first].holders = len(w.pools)
    return first


def _least(w: World, first: int, count: int) -> int:
    """Return the place of the first of the least loads."""
    loads = w.loads[first : first + count]
    least, place = loads[0], 0
    for other in range(count):
        least = min(least, loads[other])
    while loads[place] != least:
        place += 1
    return place


def _longest_hit(w: World, pool: Record, request: Record) -> int:
    """Return a rank. The deepest piece that any able rank has is where the longest hit ends."""
    first, count = (
        w.replicas[pool.first_replica].first_rank,
        pool.settings.replicas * pool.settings.limits.ranks,
    )
    loads = w.loads[len(w.replicas) + first :]
    chosen, most = _least(w, len(w.replicas) + first, count), 0
    least, piece = loads[chosen], request.piece if pool.settings.caches else 0
    while piece and most == 0:
        nodes = w.nodes[piece * w.lanes :]
        for rank in range(count):
            cached = nodes[rank].cached
            if cached == 0 or not may_take(loads[rank], least):
                continue
            if cached > most or (cached == most and loads[rank] < loads[chosen]):
                chosen, most = rank, cached
        piece = w.pieces[piece].parent
    return int(first + chosen)


def _choose(w: World, pool: Record, request: Record) -> int:
    if w.router == PREFIX_AWARE:
        return _longest_hit(w, pool, request)
    count, number = pool.settings.replicas, pool.first_replica
    if count > 1:
        number += pool.routed % count if w.router == ROUND_ROBIN else _least(w, number, count)
    replica, ranks = w.replicas[number], pool.settings.limits.ranks
    loads, chosen = w.loads[len(w.replicas) + replica.first_rank :], 0
    for turn in range(ranks if ranks > 1 else 0):
        rank = (replica.next_rank + turn) % ranks
        if turn == 0 or loads[rank] < loads[chosen]:
            chosen = rank
    return int(replica.first_rank + chosen)


def add_load(w: World, rank: Record, change: int) -> None:
    w.loads[rank.replica] += change
    w.loads[len(w.replicas) + rank.number] += change


def notify(w: World, number: int, queue: Record) -> None:
    """Wake a replica for a request that has just joined one of its queues, if that is the queue's first."""
    replica, time_ns = w.replicas[number], w.requests[queue.first].ready_ns
    wake_ns = w.wakes[len(w.wakes) // 2 + number, 0]
    has_room = replica.planned - replica.committed < w.pools[replica.pool].settings.limits.stages
    if queue.count == 1 and (has_room or replica.quiet_steps) and time_ns < wake_ns:
        set_wake(w.wakes, number, time_ns)


def route(w: World, pool_number: int, number: int, now_ns: int) -> None:
    pool, request = w.pools[pool_number], w.requests[number]
    rank, front = w.ranks[_choose(w, pool, request)], pool.settings.cost.front
    replica = w.replicas[rank.replica]
    pool.routed += 1
    replica.next_rank, request.rank = rank.number - replica.first_rank + 1, rank.number
    add_load(w, rank, 1)
    work_s = front.request_s + request.input_tokens * front.token_s
    rank.front_free_ns = later_ns(max(rank.front_free_ns, now_ns), work_s)
    request.ready_ns = later_ns(rank.front_free_ns, front.latency_s)
    push(rank.incoming, w.requests, number)
    notify(w, rank.replica, rank.incoming)


def answer(w: World, request: Record, now_ns: int) -> None:
    clients, index = w.clients[0], request.index
    w.records.first_token_ns[index], w.records.finished_ns[index] = request.first_token_ns, now_ns
    if len(w.next_turn) and w.next_turn[index] != NONE:
        turn = w.next_turn[index]
        _push_reply(clients, w.replies, later_ns(now_ns, w.traffic.think_ns[turn] / 1e9), turn)
    else:
        clients.conversations -= 1
