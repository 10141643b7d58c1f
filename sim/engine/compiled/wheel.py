"""Decoding requests at a constant cost per step, for the plain case: full attention, and one token a step.

They all advance together, so no step has to visit them. A request on the wheel has computed its `computed`
plus the wheel's `tick`. It is filed under the tick at which it finishes. It needs a new block once every
`block_size` ticks, so the wheel also counts the requests that need one at each residue.

Every other case visits each request, in `walk.py`.
"""

from hwbed.sim.cost.attention import NO_LIMIT
from hwbed.sim.cost.pages import pages_held
from hwbed.sim.engine.compiled.state import NONE, Rank
from hwbed.sim.engine.fleet import Pool
from hwbed.sim.engine.records import Record, count_gaps


def suits(pool: Pool) -> bool:
    limits, size = pool.limits, pool.limits.memory.block_size
    is_full = not limits.memory.windows and all(kind.span >= NO_LIMIT for kind in pool.cost.attention)
    is_one_token = limits.stages == limits.stream_interval == 1 and not limits.speculation.drafts
    return is_full and is_one_token and not size & (size - 1)


def _growth(r: Rank, tick: int) -> int:
    """Return the place of the count for a tick. The ring of finishing requests comes after these."""
    place: int = tick & (r.pool.limits.memory.block_size - 1)
    return place


def _due(r: Rank, tick: int) -> int:
    size: int = r.pool.limits.memory.block_size
    return size + (tick & r.state.wheel.ring_mask)  # type: ignore[no-any-return]


def computed_of(r: Rank, request: Record) -> int:
    computed: int = request.computed + request.on_wheel * r.state.wheel.tick
    return computed


def _count(r: Rank, request: Record, sign: int) -> None:
    wheel = r.state.wheel
    computed = request.computed + wheel.tick
    wheel.count += sign
    wheel.keys += sign * computed
    wheel.squares += sign * computed * computed
    r.wheel[_growth(r, -request.computed)] += sign


def join(r: Rank, number: int) -> None:
    request = r.requests[number]
    request.computed, request.on_wheel = request.computed - r.state.wheel.tick, 1
    _count(r, request, 1)
    place = _due(r, request.final - request.computed)
    request.next, r.wheel[place] = r.wheel[place] - 1, number + 1
    r.state.wheel.fresh += 1


def _leave(r: Rank, request: Record) -> None:
    _count(r, request, -1)
    request.computed, request.on_wheel = request.computed + r.state.wheel.tick, 0
    request.pages = pages_held(r.pool.limits.memory, request.computed, request.computed)
    request.generated = request.streamed = request.computed - request.input_tokens + 1


def take_off_newest(r: Rank, request: Record) -> None:
    """The newest request is the first under its tick."""
    wheel = r.state.wheel
    r.wheel[_due(r, request.final - request.computed)] = request.next + 1
    _leave(r, request)
    if wheel.fresh:
        wheel.fresh -= 1
    else:
        request.streamed_ns = wheel.turned_ns


def pages_due(r: Rank) -> int:
    pages: int = r.wheel[_growth(r, r.state.wheel.tick)] * r.pool.limits.memory.block_pages
    return pages


def turns_to_a_finish(r: Rank, most: int) -> int:
    """Return how many turns, from the one under way, finish no request."""
    turns = 0
    while turns < most and r.wheel[_due(r, r.state.wheel.tick + turns)] == 0:
        turns += 1
    return turns


def turn(r: Rank) -> None:
    """Schedule a token for every request on the wheel."""
    wheel, batch = r.state.wheel, r.state.batch
    r.state.free_pages -= pages_due(r)
    wheel.tick += 1
    wheel.squares += 2 * wheel.keys + wheel.count
    wheel.keys += wheel.count
    wheel.is_turning = 1
    batch.decodes, batch.decode_tokens, batch.contexts = wheel.count, wheel.count, wheel.keys
    for kind in range(r.pool.cost.attention_kinds):
        batch.reads[kind].keys, batch.reads[kind].squares = wheel.keys, wheel.squares


def emit_turn(r: Rank, now_ns: int) -> int:
    """Stream the tokens of a turn. Return the requests that it finishes, linked from the oldest on."""
    wheel, number = r.state.wheel, r.state.newest
    if wheel.count > wheel.fresh:
        count_gaps(r.gap_counts, now_ns - wheel.turned_ns, wheel.count - wheel.fresh)
    while wheel.fresh:  # Those that joined since the last turn are the newest on the wheel.
        request = r.requests[number]
        if request.on_wheel:
            count_gaps(r.gap_counts, now_ns - request.streamed_ns, 1)
            wheel.fresh -= 1
        number = request.older
    r.totals["emitted_tokens"] += wheel.count
    wheel.is_turning, wheel.turned_ns = 0, now_ns
    place, oldest = _due(r, wheel.tick), NONE
    while r.wheel[place]:
        number = r.wheel[place] - 1
        request = r.requests[number]
        r.wheel[place], request.next, oldest = request.next + 1, oldest, number
        _leave(r, request)
    return oldest
