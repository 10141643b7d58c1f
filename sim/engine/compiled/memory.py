"""The owner of a rank's KV memory in the compiled engine."""

import numpy as np

from hwbed.sim.cost.pages import request_pages
from hwbed.sim.engine.compiled.prefix_cache import (
    Cache,
    evict_to,
    find,
    hold,
    keep_checkpoint,
    publish,
    release,
    resumable,
)
from hwbed.sim.engine.compiled.state import Rank
from hwbed.sim.engine.records import Record


def _gpu_cache(r: Rank) -> Cache:
    layout = r.pool.limits.memory
    mirror = len(r.nodes) // 2 if layout.checkpoints else len(r.nodes)
    own = len(r.pieces) * r.lanes
    return Cache(r.pieces, r.nodes, r.lanes, r.state.number, own, mirror, layout.cached_block_pages)


def _cpu_cache(r: Rank) -> Cache:
    c = _gpu_cache(r)
    return Cache(
        c.pieces, c.nodes, c.lanes, c.lane + c.lanes // 2, (c.own + c.mirror) // 2, c.mirror, c.block_pages
    )


def missing(r: Rank, request: Record, tokens: int) -> int:
    start, end = request.computed, request.computed + tokens
    return int(
        request_pages(r.pool.limits.memory, start, end, request.prompt, request.junction) - request.pages
    )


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
        evict_to(_gpu_cache(r), max(r.state.free_pages, r.pool.limits.memory.least_cache_pages))


def hit(r: Rank, request: Record) -> tuple[int, int, int, int]:
    """Return the last piece that the request would share, and then what the reference's `hit` does."""
    if not r.pool.caches:
        return 0, 0, 0, 0
    evict(r)
    layout = r.pool.limits.memory
    piece, blocks, in_use = find(_gpu_cache(r), request, (request.prompt - 1) // layout.block_size)
    tokens = resumable(_gpu_cache(r), request, blocks) * layout.block_size
    return piece, tokens, blocks, in_use * layout.block_pages


def cpu_hit(r: Rank, request: Record) -> int:
    size: int = r.pool.limits.memory.block_size
    if not r.pool.caches or r.pool.limits.memory.cpu_blocks == 0:
        return 0
    blocks = find(_cpu_cache(r), request, (request.prompt - 1) // size)[1]
    return resumable(_cpu_cache(r), request, blocks) * size


def share(r: Rank, request: Record, piece: int, junction: int, pages: int) -> None:
    request.junction, request.pages = junction, pages
    if r.pool.caches:
        request.piece = piece
        hold(_gpu_cache(r), request)


def publish_chunk(r: Rank, request: Record) -> None:
    """Put a chunk in the cache, and after the last one do what the reference's `store_prompt` does."""
    if not r.pool.caches:
        return
    layout = r.pool.limits.memory
    publish(_gpu_cache(r), request, request.computed // layout.block_size)
    if request.computed < request.prompt:
        return
    for blocks in (np.int64(request.junction), (request.prompt - 1) // layout.block_size):
        keep_checkpoint(_gpu_cache(r), layout, request, int(blocks))
    if layout.cpu_blocks:
        cache, last = _cpu_cache(r), (request.input_tokens - 1) // layout.block_size
        for blocks in (find(cache, request, last)[1], last):
            keep_checkpoint(cache, layout, request, blocks)
        hold(cache, request)
        release(cache, request, request.input_tokens // layout.block_size)
        evict_to(cache, layout.cpu_blocks * layout.cached_block_pages)


def free(r: Rank, request: Record) -> None:
    layout = r.pool.limits.memory
    evict(r)
    if r.pool.caches:
        cache, blocks = _gpu_cache(r), request.computed // layout.block_size
        if layout.state_pages and blocks > request.prompt // layout.block_size:
            keep_checkpoint(cache, layout, request, blocks)
        request.pages -= release(cache, request, max(blocks, request.junction)) * layout.block_pages
    take(r, request, -request.pages)
    evict(r)
