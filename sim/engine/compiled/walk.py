"""Decoding requests one by one, where the wheel does not suit: they go from `ready` to `flying`, and back.

These loops are most of such a run's time. So each handles only the usual request and stops at any other, its
sums are local, and its indices are unsigned and so unchecked.
"""

import functools

import numpy as np
from numpy.typing import NDArray

from hwbed.sim.cost.attention import NO_LIMIT, keys_read
from hwbed.sim.engine.compiled.state import NONE, Rank, merge, move_front, push
from hwbed.sim.engine.compiled.wheel import join
from hwbed.sim.engine.limits import Speculation, accepted_drafts, luck
from hwbed.sim.engine.records import count_gaps

_RANGES, _RANGE_BITS = 512, 23


@functools.lru_cache(maxsize=16)
def acceptance_table(speculation: Speculation) -> NDArray[np.int8]:
    """Return the drafts accepted in each range of draws, or -1 where the draw's low bits matter."""
    edges = np.arange(_RANGES + 1)[:, None] / _RANGES
    accepted = (np.array(speculation.rates) > edges).sum(axis=1, dtype=np.int8)
    return np.where(accepted[:-1] == accepted[1:], accepted[1:], np.int8(-1))


def add_decodes(r: Rank, first: int, count: int, tokens: int, contexts: int, squares: int) -> None:
    """Add a chain of requests to the batch. The layers that read every key need only the sums."""
    batch, cost = r.state.batch, r.pool.cost
    batch.decodes += count
    batch.decode_tokens += tokens
    batch.contexts += contexts
    for kind in range(cost.attention_kinds):
        own, reads = cost.attention[kind], batch.reads[kind]
        if own.span >= NO_LIMIT:
            reads.keys += contexts
            reads.squares += squares
            continue
        number, all_keys, all_squares = first, reads.keys, reads.squares
        for _ in range(count):
            request = r.requests[np.uint32(number)]
            keys = keys_read(own, float(request.input_tokens + request.generated))
            number, all_keys, all_squares = request.next, all_keys + keys, all_squares + keys * keys
        reads.keys, reads.squares = all_keys, all_squares


def _sweep(r: Rank, most: int, drafts: int) -> tuple[int, int, int, int, int]:
    s, layout, number, batch = r.state, r.pool.limits.memory, r.state.ready.first, r.state.batch.number
    # Without windows, the only change to a request's pages is one more block.
    stride, block_pages = 0 if layout.window_kinds else layout.block_size, layout.block_pages
    last, left, free_pages, contexts, squares, accepted = NONE, most, s.free_pages, 0, 0, 0
    while left:
        request = r.requests[np.uint32(number)]
        computed, grows = request.computed, np.int64(request.computed > request.steady_until)
        if computed > request.steady_until + stride or free_pages < grows * block_pages:
            break
        request.steady_until += grows * stride
        request.pages += grows * block_pages
        free_pages, kept = free_pages - grows * block_pages, 0
        if drafts:
            draw = luck(request.index, computed)
            kept = r.acceptance[draw >> _RANGE_BITS]
            if kept < 0:
                kept = accepted_drafts(r.pool.limits.speculation, draw)
            kept = min(kept, drafts, request.final - computed - 1)
        request.computed, request.batch = computed + 1 + kept, batch
        contexts, squares = contexts + computed + 1, squares + (computed + 1) * (computed + 1)
        last, number, left, accepted = number, request.next, left - 1, accepted + kept
    s.free_pages = free_pages
    return last, most - left, contexts, squares, accepted


def sweep(r: Rank, most: int, tokens: int) -> int:
    """Give `tokens` to the first ready request, which has its pages, and to others. Return their count."""
    first = r.state.ready.first
    # The call with a constant compiles to a loop that has no drafts in it.
    last, count, contexts, squares, accepted = (
        _sweep(r, most, tokens - 1) if tokens > 1 else _sweep(r, most, 0)
    )
    add_decodes(r, first, count, count * tokens, contexts, squares)
    move_front(r.state.ready, r.state.flying, r.requests, last, count)
    if tokens > 1:
        r.totals["drafted_steps"] += count
        r.totals["accepted_tokens"] += accepted
        r.totals["rejected_tokens"] += count * (tokens - 1) - accepted
    return count


def _emit_alike(r: Rank, now_ns: int) -> tuple[int, int]:
    """Stream the leading requests in flight that have one gap and go on. Return the last, and their count."""
    flying, batch = r.state.flying, r.state.committed
    number, last, left, emitted = flying.first, NONE, flying.count, 0
    streamed_ns = r.requests[np.uint32(number)].streamed_ns
    while left:
        request = r.requests[np.uint32(number)]
        if request.batch != batch or request.streamed_ns != streamed_ns or request.computed == request.final:
            break
        generated = request.computed - request.input_tokens + 1
        emitted += generated - request.generated
        request.generated, request.streamed_ns = generated, now_ns
        last, number, left = number, request.next, left - 1
    r.totals["emitted_tokens"] += emitted
    count_gaps(r.gap_counts, now_ns - streamed_ns, flying.count - left)
    return last, flying.count - left


def _emit(r: Rank, number: int, now_ns: int) -> None:
    request = r.requests[number]
    generated = request.computed - request.input_tokens + 1
    r.totals["emitted_tokens"] += generated - request.generated
    request.generated = generated
    if request.streamed == 0:
        request.first_token_ns = now_ns
    elif generated - request.streamed >= r.pool.limits.stream_interval or request.computed == request.final:
        count_gaps(r.gap_counts, now_ns - request.streamed_ns, 1)
    else:
        return
    request.streamed, request.streamed_ns = generated, now_ns


def land(r: Rank, now_ns: int) -> None:
    """Emit the oldest batch's tokens. Where every token is streamed, `streamed` only says that one was."""
    s, first, last, count = r.state, NONE, NONE, 0
    # A pipeline splits its decodes anew in each exclusive step, which would dissolve a wheel at once.
    may_join = s.uses_wheels and (r.pool.limits.stages == 1 or not s.batch.exclusive) and s.ready.count == 0
    while s.flying.count and r.requests[s.flying.first].batch == s.committed:
        number = s.flying.first
        request, end, run = r.requests[number], number, 1
        is_finished = request.computed == request.final
        if r.pool.limits.stream_interval == 1 and request.streamed and not (is_finished or may_join):
            end, run = _emit_alike(r, now_ns)
        else:
            _emit(r, number, now_ns)
        s.flying.first, s.flying.count = r.requests[end].next, s.flying.count - run
        if is_finished:
            push(s.finished, r.requests, number)
        elif not (may_join and join(r, number)):
            may_join = False
            if count:
                r.requests[last].next = number
            first, last, count = first if count else number, end, count + run
    if count:
        merge(s.ready, r.requests, first, last, count)
