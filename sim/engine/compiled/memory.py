"""The owner of a rank's KV memory in the compiled engine."""

from hwbed.sim.cost.pages import pages_held
from hwbed.sim.engine.compiled.prefix_cache import Cache, evict_to, find, hold, publish, release
from hwbed.sim.engine.compiled.state import Rank
from hwbed.sim.engine.records import Record


def _gpu_cache(r: Rank) -> Cache:
    return Cache(r.pieces, r.nodes, r.lanes, r.state.number, len(r.pieces) * r.lanes)


def _cpu_cache(r: Rank) -> Cache:
    own = len(r.pieces) * r.lanes
    return Cache(r.pieces, r.nodes, r.lanes, r.state.number + r.lanes // 2, (own + len(r.nodes)) // 2)


def missing(r: Rank, request: Record, tokens: int) -> int:
    pages: int = pages_held(r.pool.limits.memory, request.computed, request.computed + tokens) - request.pages
    return pages


def steady_until(r: Rank, computed: int, tokens: int) -> int:
    """Return the most tokens computed at which a step of `tokens` more holds the same pages as now."""
    layout = r.pool.limits.memory
    size = layout.block_size
    last: int = (computed + tokens + size - 1) // size * size - tokens
    for kind in range(layout.window_kinds):
        span = layout.windows[kind].tokens
        if layout.windows[kind].chunked:
            last = min(last, (computed // span + 1) * span - 1)
        else:
            last = min(last, (max(computed - span + 1, 0) // size + 1) * size + span - 2)
    return last


def take(r: Rank, request: Record, pages: int) -> None:
    request.pages += pages
    r.state.free_pages -= pages


def evict(r: Rank) -> None:
    if r.pool.caches:
        pages = r.pool.limits.memory.cached_block_pages
        if r.nodes[r.state.number].cached * pages > r.state.free_pages:
            evict_to(_gpu_cache(r), r.state.free_pages // pages)


def hit(r: Rank, request: Record) -> tuple[int, int, int]:
    """Return the last piece that the request would share, the tokens cached, and the pages in use."""
    if not r.pool.caches:
        return 0, 0, 0
    evict(r)
    layout = r.pool.limits.memory
    piece, blocks, in_use = find(_gpu_cache(r), request, (request.prompt - 1) // layout.block_size)
    return piece, blocks * layout.block_size, in_use * layout.block_pages


def cpu_hit(r: Rank, request: Record) -> int:
    size: int = r.pool.limits.memory.block_size
    if not r.pool.caches or r.pool.limits.memory.cpu_blocks == 0:
        return 0
    return find(_cpu_cache(r), request, (request.prompt - 1) // size)[1] * size


def share(r: Rank, request: Record, piece: int, pages: int) -> None:
    request.pages = pages
    if r.pool.caches:
        request.piece = piece
        hold(_gpu_cache(r), request)


def publish_chunk(r: Rank, request: Record) -> None:
    """Put a chunk in the cache, and after the last one the whole prompt in the CPU's tier."""
    if not r.pool.caches:
        return
    layout = r.pool.limits.memory
    publish(_gpu_cache(r), request, request.computed // layout.block_size)
    if layout.cpu_blocks and request.computed >= request.prompt:
        cache = _cpu_cache(r)
        hold(cache, request)
        release(cache, request, request.input_tokens // layout.block_size)
        evict_to(cache, layout.cpu_blocks)


def free(r: Rank, request: Record) -> None:
    layout = r.pool.limits.memory
    evict(r)
    if r.pool.caches:
        request.pages -= (
            release(_gpu_cache(r), request, request.computed // layout.block_size) * layout.block_pages
        )
    take(r, request, -request.pages)
    evict(r)
