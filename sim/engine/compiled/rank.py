"""The compiled scheduler of one rank. Each function does what the reference's method of its name does."""

from hwbed.sim.cost.attention import chunk_reads
from hwbed.sim.cost.pages import most_pages, pages_held
from hwbed.sim.engine.compiled.memory import (
    cpu_hit,
    evict,
    free,
    hit,
    missing,
    publish_chunk,
    share,
    steady_until,
    take,
)
from hwbed.sim.engine.compiled.state import NEVER, NONE, UNSTEADY, Rank, drop_last, pop, push, push_front
from hwbed.sim.engine.compiled.walk import add_decodes, land, sweep
from hwbed.sim.engine.compiled.wheel import (
    computed_of,
    dissolve,
    generated_of,
    is_in_flight,
    land_wheel,
    pages_due,
    ready_count,
    take_off_newest,
    turn,
)
from hwbed.sim.engine.limits import (
    most_decodes,
    output_pages,
    prefill_budget,
    share_after_preemption,
)
from hwbed.sim.engine.policy import NO_GATE, Decide, History, Plan, Server, State, pages_to_admit
from hwbed.sim.engine.records import Record, later_ns

FAILED = -(2**62)
"""A plan's `admit` when the policy raised an error, which numba would otherwise print and ignore."""


def _stop_running(r: Rank, request: Record) -> None:
    s = r.state
    if request.older == NONE:
        s.oldest = request.newer
    else:
        r.requests[request.older].newer = request.newer
    if request.newer == NONE:
        s.newest = request.older
    else:
        r.requests[request.newer].older = request.older
    s.running -= 1


def _is_prefilling(r: Rank) -> bool:
    if r.state.running == 0:
        return False
    newest = r.requests[r.state.newest]
    return bool(newest.wheel == NONE and newest.computed < newest.prompt)


def _preempt_last(r: Rank) -> None:
    s, number = r.state, r.state.newest
    victim = r.requests[number]
    if victim.wheel != NONE:
        take_off_newest(r, victim)
    elif victim.computed >= victim.prompt:
        drop_last(s.ready, r.requests)
    _stop_running(r, victim)
    free(r, victim)
    r.totals["discarded_tokens"] += victim.computed
    victim.preemptions += 1
    s.backlog += victim.input_tokens + victim.generated - max(victim.prompt - victim.computed, 0)
    victim.prompt, victim.computed = victim.input_tokens + victim.generated, 0
    push_front(s.waiting, r.requests, number)
    s.batch.stopped = 1
    if r.pool.limits.reserve.decay:
        generated, asked, number = 0, 0, s.oldest
        while number != NONE:
            other = r.requests[number]
            generated += generated_of(r, other)
            asked, number = asked + other.output_tokens, other.newer
        s.reserve_share = share_after_preemption(r.pool.limits.reserve, generated, s.running, asked)


def _make_room(r: Rank, number: int, pages: int) -> bool:
    """Preempt until the pages are free. With no request's `number`, they are those that the wheel needs."""
    s = r.state
    while (pages_due(r) if number == NONE else pages) > s.free_pages:
        s.batch.stopped, newest = 1, s.newest
        if is_in_flight(r, r.requests[newest]):
            return False
        _preempt_last(r)
        if newest == number:
            return False
    return True


def _walk_decodes(r: Rank) -> int:
    """Find the first ready request its pages, sweep up all those that follow it easily, and repeat."""
    s, speculation, budget = r.state, r.pool.limits.speculation, r.pool.limits.max_num_batched_tokens
    whole, spent = 1 + speculation.drafts, 0
    while s.ready.count and s.batch.decodes < s.batch.most_decodes and spent < budget:
        number, tokens = s.ready.first, min(whole, budget - spent)
        request, each = r.requests[number], tokens + speculation.budget_tokens
        if request.computed > request.steady_until or tokens < whole:
            pages = missing(r, request, tokens + speculation.lookahead)
            if not _make_room(r, number, pages):
                break
            take(r, request, pages)
            request.steady_until = steady_until(r, request.computed, tokens + speculation.lookahead)
        most = min(s.ready.count, s.batch.most_decodes - s.batch.decodes)
        if spent + most * each > budget:
            most = min(most, (budget - spent - tokens) // each + 1)
        spent += each * sweep(r, most, tokens)
        if tokens < whole:
            request.steady_until = UNSTEADY
    return spent


def spend_reserve(r: Rank) -> None:
    reserve = r.pool.limits.reserve
    r.state.reserve_share = max(r.state.reserve_share - reserve.decay, reserve.floor)


def _continue_decodes(r: Rank) -> int:
    s, spent = r.state, ready_count(r)
    if spent:
        fits = s.ready.count == 0 and spent <= min(s.batch.most_decodes, r.pool.limits.max_num_batched_tokens)
        # Preempting until the sum fits evicts the same requests as allocating one by one.
        if not (fits and _make_room(r, NONE, 0)):
            dissolve(r)
        spent = ready_count(r)
    if spent:
        turn(r)
    elif s.ready.count:
        spent = _walk_decodes(r)
    if spent:
        spend_reserve(r)
    return spent


def _is_received(r: Rank, request: Record) -> bool:
    return bool(r.pool.receive_page_s > 0 and request.generated == 0)


def _add_chunk(r: Rank, number: int, tokens: int) -> None:
    batch, cost, request = r.state.batch, r.pool.cost, r.requests[number]
    if _is_received(r, request):
        context = request.computed + 1
        add_decodes(r, number, 1, tokens, context, context * context)
    else:
        batch.chunks += 1
        batch.tokens += tokens
        batch.longest = max(batch.longest, tokens)
        batch.prefill_keys += request.computed + tokens
        for kind in range(cost.attention_kinds):
            reads = batch.reads[kind]
            keys, pairs = chunk_reads(cost.attention[kind], float(request.computed), float(tokens))
            reads.prefill_keys += keys
            reads.pairs += pairs
            reads.most_keys = max(reads.most_keys, keys)
    batch.budget -= tokens
    r.state.backlog -= tokens
    request.computed, request.batch = request.computed + tokens, batch.number
    publish_chunk(r, request)
    if request.computed >= request.prompt:
        push(r.state.flying, r.requests, number)


def _continue_prefill(r: Rank) -> None:
    number = r.state.newest
    request = r.requests[number]
    tokens = min(request.prompt - request.computed, r.state.batch.budget)
    pages = missing(r, request, tokens)
    if tokens > 0 and _make_room(r, number, pages):
        take(r, request, pages)
        _add_chunk(r, number, tokens)


def _pages_needed(r: Rank, request: Record, plan: Plan, chunk_pages: int, shared: int) -> int:
    s, limits = r.state, r.pool.limits
    prompt_pages = most_pages(limits.memory, request.prompt) - shared
    needed = pages_to_admit(limits, plan.gate if s.running else NO_GATE, chunk_pages, prompt_pages)
    if limits.reserve.tokens == 0 or s.running + s.loading.count == 0:
        return needed
    own = prompt_pages + output_pages(limits, request.prompt, request.final)
    if own > s.free_pages:
        return own
    later, number = 0, s.oldest if s.running else s.loading.first
    for place in range(1, s.running + s.loading.count + 1):
        other = r.requests[number]
        later += output_pages(limits, max(computed_of(r, other), other.prompt), other.final)
        number = other.newer if place < s.running else s.loading.first if place == s.running else other.next
    return max(needed, own + int(s.reserve_share * later))


def _start_loading(r: Rank, number: int, cached: int, tokens: int, now_ns: int) -> None:
    """The replica times a transfer from another pool, once the rank has been scheduled."""
    s, request, layout = r.state, r.requests[number], r.pool.limits.memory
    request.loaded, request.ready_ns = tokens, NEVER
    if not _is_received(r, request):
        r.totals["loaded_tokens"] += tokens - cached
        seconds = (tokens - cached) // layout.block_size * layout.load_block_s
        s.copy_free_ns = request.ready_ns = later_ns(max(now_ns, s.copy_free_ns), seconds)
    elif s.unfetched == NONE:
        s.unfetched = number
    push(s.loading, r.requests, number)


def _start_running(r: Rank, number: int, start: int) -> None:
    s, request = r.state, r.requests[number]
    request.older, request.newer = s.newest, NONE
    if s.running:
        r.requests[s.newest].newer = number
    else:
        s.oldest = number
    s.newest, request.computed, request.order, request.steady_until = number, start, s.admitted, UNSTEADY
    s.running += 1
    s.admitted += 1
    s.backlog -= start
    r.totals["reused_tokens"] += start
    if request.batch >= 0:
        r.totals["resumed_tokens"] += start
    else:
        request.cached_tokens = start


def _admit(r: Rank, plan: Plan, now_ns: int) -> None:
    s, limits = r.state, r.pool.limits
    allowed = plan.admit if s.running else max(plan.admit, 1)
    while allowed > 0 and s.batch.budget > 0:
        arrived = s.loading.count > 0 and r.requests[s.loading.first].ready_ns <= now_ns
        if not arrived and (s.waiting.count == 0 or s.running + s.loading.count >= limits.max_num_seqs):
            return
        queue = s.loading if arrived else s.waiting
        request = r.requests[queue.first]
        piece, cached, shared = hit(r, request)
        if arrived:
            start = max(cached, request.loaded)
        else:
            start = max(cached, request.prompt - 1 if _is_received(r, request) else cpu_hit(r, request))
        must_load = not arrived and (start > cached or _is_received(r, request))
        left = request.prompt - start
        tokens = min(left, s.batch.budget)
        if tokens < left <= s.batch.whole_budget and not must_load and not limits.chunked_prefill:
            return
        pages = pages_held(limits.memory, start, start + tokens) - shared
        if must_load:
            pages, shared = most_pages(limits.memory, request.prompt), 0
        if not arrived and _pages_needed(r, request, plan, pages, shared) > s.free_pages:
            s.blocked = 1
            return
        number = pop(queue, r.requests)
        if must_load:
            _start_loading(r, number, cached, start, now_ns)
            take(r, request, pages)
            continue
        take(r, request, -request.pages)
        share(r, request, piece, shared)
        take(r, request, pages)
        _start_running(r, number, start)
        _add_chunk(r, number, tokens)
        allowed -= 1


def _clear(r: Rank, number: int) -> None:
    batch = r.state.batch
    batch.number = number
    batch.decodes = batch.decode_tokens = batch.contexts = batch.exclusive = batch.stopped = 0
    batch.chunks = batch.tokens = batch.longest = batch.prefill_keys = 0
    for kind in range(r.pool.cost.attention_kinds):
        reads = batch.reads[kind]
        reads.keys = reads.squares = reads.prefill_keys = reads.pairs = reads.most_keys = 0.0


def ask_policy(
    r: Rank, decide: Decide, history: History, state: State, prefilling: int, after_prefill: bool
) -> Plan:
    s = r.state
    view = Server(
        s.waiting.count + s.loading.count,
        s.running - prefilling,
        prefilling,
        s.admitted,
        s.completed,
        s.blocked > 0,
        s.loading.count,
        r.pool.limits.memory.pages - s.free_pages,
        after_prefill,
    )
    plan = decide(view, r.pool.limits, r.pool.cost, history, state)
    if plan.admit == FAILED:
        raise RuntimeError(
            "the policy raised an error, or indexed past an array. The simpy backend shows where"
        )
    s.batch.exclusive, s.blocked = not (plan.decode and plan.prefill), 0
    return plan


def schedule(
    r: Rank, decide: Decide, history: History, state: State, replica: Record, now_ns: int, seen_ns: int
) -> None:
    s, batch = r.state, r.state.batch
    while s.incoming.count and r.requests[s.incoming.first].ready_ns <= seen_ns:
        s.backlog += r.requests[s.incoming.first].prompt
        push(s.waiting, r.requests, pop(s.incoming, r.requests))
    _clear(r, replica.planned)
    if s.waiting.count + s.loading.count + s.running == 0:
        return
    prefilling = int(_is_prefilling(r))
    plan = ask_policy(r, decide, history, state, prefilling, replica.after_prefill > 0)
    decoding = s.running - prefilling
    batch.most_decodes = most_decodes(r.pool.limits, decoding, batch.exclusive > 0)
    # The second round makes progress where the plan left the batch empty. As a loop, it is compiled once.
    for is_forced in range(2):
        spent = _continue_decodes(r) if plan.decode or is_forced else 0
        if is_forced:
            admits = s.running == 0
        else:
            batch.budget = batch.whole_budget = prefill_budget(r.pool.limits, spent, s.backlog)
            admits = (plan.prefill or decoding == 0) and not batch.stopped
            if admits and prefilling:
                _continue_prefill(r)
                admits = not batch.stopped
        if admits and s.waiting.count + s.loading.count:
            _admit(r, plan, now_ns)
        if batch.decodes + batch.chunks:
            break
    evict(r)


def commit(r: Rank, now_ns: int) -> None:
    """End the oldest batch in flight, and put the requests that it finishes in the `finished` queue."""
    s = r.state
    if s.uses_wheels:
        land_wheel(r, now_ns)
    if s.flying.count:
        land(r, now_ns)
    s.committed += 1


def retire(r: Rank, request: Record) -> None:
    _stop_running(r, request)
    if r.pool.hands_over:
        take(r, request, missing(r, request, 0))
    else:
        free(r, request)
    r.state.completed += 1
    r.totals["completed"] += 1
