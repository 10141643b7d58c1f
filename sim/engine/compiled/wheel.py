"""Decoding requests at a constant cost per step, for the plain case: full attention, and one token a step.

Those on a wheel advance together, so no step has to visit them. Each has computed its `computed` plus the
wheel's `tick`, and is filed under the tick at which it finishes. It needs a new block once every `block_size`
ticks, so the wheel also counts the requests that need one at each residue.

A rank has a wheel for each batch that can be in flight. Of those that are not, only the `resting` one holds
requests. They join in order of admission. Every other case visits each request, in `walk.py`.
"""

import numpy as np

from hwbed.sim.cost.attention import NO_LIMIT
from hwbed.sim.cost.pages import pages_held
from hwbed.sim.engine.compiled.state import NONE, UNSTEADY, Rank, merge, push
from hwbed.sim.engine.fleet import Pool
from hwbed.sim.engine.records import Record, count_gaps


def suits(pool: Pool) -> bool:
    limits, size = pool.limits, pool.limits.memory.block_size
    is_full = not limits.memory.windows and all(kind.span >= NO_LIMIT for kind in pool.cost.attention)
    is_one_token = limits.stream_interval == 1 and not limits.speculation.drafts
    return is_full and is_one_token and not size & (size - 1)


def _growth(r: Rank, wheel: Record, tick: int) -> np.uint64:
    """Return the slot of the count for a tick. The ring of finishing requests comes after these."""
    return np.uint64(wheel.first_slot + (tick & (r.pool.limits.memory.block_size - 1)))


def _due(r: Rank, wheel: Record, tick: int) -> np.uint64:
    return np.uint64(wheel.first_slot + r.pool.limits.memory.block_size + (tick & r.state.ring_mask))


def resting(r: Rank) -> Record:
    return r.wheels[np.uint64(r.state.resting)]


def computed_of(r: Rank, request: Record) -> int:
    computed: int = request.computed + (0 if request.wheel == NONE else r.wheels[request.wheel].tick)
    return computed


def generated_of(r: Rank, request: Record) -> int:
    if request.wheel == NONE:
        return int(request.generated)
    return int(computed_of(r, request) - request.input_tokens + 1 - is_in_flight(r, request))


def is_in_flight(r: Rank, request: Record) -> bool:
    batch = request.batch if request.wheel == NONE else r.wheels[request.wheel].batch
    return bool(batch >= r.state.committed)


def ready_count(r: Rank) -> int:
    """Return the requests that a turn would schedule. After a turn, no wheel rests until one lands."""
    wheel = resting(r)
    return int(wheel.count) if wheel.batch < r.state.committed else 0


def _count(r: Rank, wheel: Record, request: Record, sign: int) -> None:
    computed = request.computed + wheel.tick
    wheel.count += sign
    wheel.keys += sign * computed
    wheel.squares += sign * computed * computed
    r.slots[_growth(r, wheel, -request.computed)] += sign


def join(r: Rank, number: int) -> bool:
    """Put a request whose batch has just landed on the resting wheel, unless a newer one is there."""
    s, request = r.state, r.requests[number]
    if resting(r).batch > s.committed:
        s.resting = s.first_wheel
        while resting(r).batch > s.committed:
            s.resting += 1
    wheel = resting(r)
    if wheel.count and request.order < wheel.newest_order:
        return False
    request.computed, request.wheel = request.computed - wheel.tick, s.resting
    _count(r, wheel, request, 1)
    slot = _due(r, wheel, request.final - request.computed)
    request.next, r.slots[slot] = r.slots[slot] - 1, number + 1
    wheel.fresh, wheel.newest_order = wheel.fresh + 1, request.order
    return True


def _leave(r: Rank, wheel: Record, request: Record) -> None:
    _count(r, wheel, request, -1)
    request.computed, request.wheel = request.computed + wheel.tick, NONE
    request.pages = pages_held(r.pool.limits.memory, request.computed, request.computed)
    request.generated = request.streamed = request.computed - request.input_tokens + 1


def take_off_newest(r: Rank, request: Record) -> None:
    """The newest request of the resting wheel is the first under its tick."""
    wheel = resting(r)
    r.slots[_due(r, wheel, request.final - request.computed)] = request.next + 1
    _leave(r, wheel, request)
    if wheel.fresh:
        wheel.fresh -= 1
    else:
        request.streamed_ns = wheel.turned_ns


def dissolve(r: Rank) -> None:
    """Move the resting wheel's requests to the ready queue, for a step that cannot take them all alike."""
    s, count = r.state, resting(r).count
    number, first, last = s.newest, NONE, NONE
    while resting(r).count:
        request = r.requests[number]
        if request.wheel == s.resting:
            take_off_newest(r, request)
            request.steady_until, request.next = UNSTEADY, first
            first, last = number, number if last == NONE else last
        number = request.older
    merge(s.ready, r.requests, first, last, count)


def pages_due(r: Rank) -> int:
    wheel = resting(r)
    pages: int = r.slots[_growth(r, wheel, wheel.tick)] * r.pool.limits.memory.block_pages
    return pages


def turns_to_a_finish(r: Rank, wheel: Record, most: int) -> int:
    """Return how many turns, from the one under way, finish no request."""
    turns = 0
    while turns < most and r.slots[_due(r, wheel, wheel.tick + turns)] == 0:
        turns += 1
    return turns


def turn(r: Rank) -> None:
    """Schedule a token for every request on the resting wheel."""
    wheel, batch = resting(r), r.state.batch
    r.state.free_pages -= pages_due(r)
    count, keys, squares = wheel.count, wheel.keys + wheel.count, wheel.squares + 2 * wheel.keys + wheel.count
    wheel.tick, wheel.keys, wheel.squares, wheel.batch = wheel.tick + 1, keys, squares, batch.number
    batch.decodes, batch.decode_tokens, batch.contexts = count, count, keys
    for kind in range(r.pool.cost.attention_kinds):
        batch.reads[kind].keys, batch.reads[kind].squares = keys, squares


def emit_turn(r: Rank, place: int, now_ns: int) -> None:
    wheel, number = r.wheels[np.uint64(place)], r.state.newest
    if wheel.count > wheel.fresh:
        count_gaps(r.gap_counts, now_ns - wheel.turned_ns, wheel.count - wheel.fresh)
    while wheel.fresh:  # Those that joined since the last turn are the newest on the wheel.
        request = r.requests[number]
        if request.wheel == place:
            count_gaps(r.gap_counts, now_ns - request.streamed_ns, 1)
            wheel.fresh -= 1
        number = request.older
    r.totals["emitted_tokens"] += wheel.count
    wheel.turned_ns = now_ns


def land_wheel(r: Rank, now_ns: int) -> None:
    """Stream the tokens of the oldest batch's wheel, if it has one, and queue the requests that finish."""
    s, place = r.state, r.state.first_wheel
    while r.wheels[np.uint64(place)].batch != s.committed:
        place += 1
        if place == s.first_wheel + r.pool.limits.stages:
            return
    emit_turn(r, place, now_ns)
    wheel, oldest = r.wheels[np.uint64(place)], NONE
    slot = _due(r, wheel, wheel.tick)
    while r.slots[slot]:
        number = r.slots[slot] - 1
        request = r.requests[number]
        r.slots[slot], request.next, oldest = request.next + 1, oldest, number
        _leave(r, wheel, request)
    while oldest != NONE:
        number, oldest = oldest, r.requests[oldest].next
        push(s.finished, r.requests, number)
    if ready_count(r):
        dissolve(r)
    s.resting = place
