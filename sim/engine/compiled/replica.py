"""A replica of the compiled engine, and the loop that runs the replicas and the clients in order of time."""

from hwbed.sim.cost.pages import context_pages
from hwbed.sim.engine.compiled.clients import (
    add_load,
    answer,
    discard,
    has_room,
    next_send,
    notify,
    route,
    send,
)
from hwbed.sim.engine.compiled.coasting import coast, start_coasting
from hwbed.sim.engine.compiled.memory import free
from hwbed.sim.engine.compiled.rank import commit, retire, schedule
from hwbed.sim.engine.compiled.state import NEVER, NONE, Rank, Table, pop, push
from hwbed.sim.engine.compiled.timing import flight, launch
from hwbed.sim.engine.compiled.world import World, set_wake
from hwbed.sim.engine.limits import ranks_share_phase
from hwbed.sim.engine.policy import HISTORY, Decide
from hwbed.sim.engine.records import Record, later_ns, record_step

DONE, PAUSED, FULL = range(3)
"""Why `advance` returns. With FULL, it needs more request records."""


def _fetch(w: World, r: Rank, now_ns: int) -> None:
    """Time the transfers that a rank has just asked for. A request's twin is the record before its own."""
    s, number = r.state, r.state.unfetched
    while number != NONE:
        request, source = w.requests[number], w.requests[number - 1]
        sender = w.ranks[source.rank]
        seconds = context_pages(r.pool.limits.memory, request.prompt) * r.pool.receive_page_s
        end_ns = later_ns(max(now_ns, s.copy_free_ns, sender.send_free_ns), seconds)
        s.copy_free_ns = sender.send_free_ns = request.ready_ns = source.ready_ns = end_ns
        w.records.transfers[request.index]["received_ns"] = end_ns
        push(sender.sending, w.requests, number - 1)
        notify(w, sender.replica, sender.sending)
        number = NONE if number == s.loading.last else request.next
    s.unfetched = NONE


def _finish(w: World, r: Rank, number: int, now_ns: int) -> None:
    request, records, s = w.requests[number], w.records, r.state
    history, row = w.histories[s.number], s.completed % HISTORY
    history[row, 0], history[row, 1] = request.input_tokens, request.output_tokens
    retire(r, request)
    add_load(w, s, -1)
    if request.preemptions:  # Zeros that are never written take no memory.
        records.preemptions[request.index] += request.preemptions
    if r.pool.caches:
        records.cached_tokens[request.index] = request.cached_tokens
    if len(records.replica):
        records.replica[request.index] = s.replica
    if r.pool.hands_over:
        transfer = records.transfers[request.index]
        transfer["replica"], transfer["prefilled_ns"] = s.replica, now_ns
        route(w, 1, number + 1, now_ns)
    else:
        answer(w, request, now_ns)
        discard(w, number + 1 - len(w.pools))


def _earlier(time_ns: int, queue: Record, requests: Table, after_ns: int) -> int:
    if queue.count and after_ns < requests[queue.first].ready_ns < time_ns:
        return int(requests[queue.first].ready_ns)
    return time_ns


def _act(w: World, decide: Decide, number: int, now_ns: int) -> None:
    replica, stages = w.replicas[number], w.stages[number]
    pool = w.pools[replica.pool].settings
    limits, ranks = pool.limits, range(replica.first_rank, replica.first_rank + pool.limits.ranks)
    totals, gaps, running = w.records.totals[number], w.records.gap_counts, 0
    # numba cannot return a tuple of records, so no function makes a `Rank`.
    shared, rank = (
        (w.requests, w.pieces, w.nodes, w.lanes, w.wheels, w.slots, gaps, w.acceptance),
        replica.first_rank,
    )
    first = Rank(w.ranks[rank], pool, totals, *shared)
    if replica.quiet_steps:
        coast(w, first, decide, now_ns)
    ends = replica.planned > replica.committed and flight(stages, limits, replica.committed).end_ns == now_ns
    for rank in ranks:
        r = Rank(w.ranks[rank], pool, totals, *shared)
        while r.state.sending.count and w.requests[r.state.sending.first].ready_ns <= now_ns:
            sent = pop(r.state.sending, w.requests)
            free(r, w.requests[sent])
            discard(w, sent)
        if ends:
            commit(r, now_ns)
            while r.state.finished.count:
                _finish(w, r, pop(r.state.finished, w.requests), now_ns)
        running += r.state.running
    seen_ns = now_ns
    if ends:
        step = flight(stages, limits, replica.committed)
        record_step(
            w.records.timeline[number], totals, step, totals["completed"] == len(w.records.finished_ns)
        )
        replica.committed += 1
        if limits.async_scheduling and running:
            seen_ns = replica.planned_ns
    wake_ns, is_stalled, may_idle = NEVER, False, ranks_share_phase(limits)
    while not is_stalled and replica.planned - replica.committed < limits.stages:
        is_empty = True
        for rank in ranks:
            r = Rank(w.ranks[rank], pool, totals, *shared)
            schedule(r, decide, w.histories[rank], w.states[rank], replica, now_ns, seen_ns, may_idle)
            is_empty &= r.state.batch.decodes + r.state.batch.chunks == 0
            if r.state.unfetched != NONE:
                _fetch(w, r, now_ns)
        if is_empty and may_idle:
            may_idle = False
            continue
        if not is_empty:
            launch(w, number, pool, now_ns)
        is_stalled, seen_ns, may_idle = is_empty and seen_ns == now_ns, now_ns, ranks_share_phase(limits)
    if replica.planned > replica.committed:
        wake_ns = flight(stages, limits, replica.committed).end_ns
        wake_ns += start_coasting(w, first)
    if is_stalled:
        for rank in ranks:
            own = w.ranks[rank]
            for queue in (own.incoming, own.loading, own.sending):
                wake_ns = _earlier(wake_ns, queue, w.requests, now_ns)
    set_wake(w.wakes, number, wake_ns)


def advance(w: World, decide: Decide, events: int) -> int:
    clients = w.clients[0]
    for _ in range(events):
        (send_ns, index), wake_ns = next_send(w, clients.now_ns), w.wakes[1, 0]
        if wake_ns <= send_ns:
            if wake_ns >= clients.until_ns:
                return DONE
            clients.now_ns = wake_ns
            _act(w, decide, w.wakes[1, 1], wake_ns)
        elif has_room(w):
            clients.now_ns = send_ns
            route(w, 0, send(w, index, send_ns), send_ns)
        else:
            return FULL
    return PAUSED
