"""How an engine lays a model's keys and states out in blocks, and the capacity that it logs."""

import bisect
import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from hwbed.core.hardware.gpu import Gpu
from hwbed.core.models.model import Model
from hwbed.sim.cost.pages import Memory, Window, most_pages
from hwbed.sim.cost.placement import Drafter, Placement
from hwbed.sim.stacks.stack import Stack

_FULL, _STATE = (0, False), (-1, False)
_LEAST_LATENT_BLOCK = 128
_PLAIN_FP8_ARCHITECTURES = ("blackwell", "cdna3", "cdna4")
"""Their kernels for sparse attention read FP8 keys that have no scales of their own."""


class Layout(NamedTuple):
    memory: Memory
    """With no pages yet."""
    page_bytes: int
    """On each GPU of a tensor-parallel group, over all stages."""
    whole_block_pages: int
    """One block in every kind of layer."""


def kv_layout(
    gpu: Gpu,
    model: Model,
    drafter: Drafter | None,
    placement: Placement,
    stack: Stack,
    *,
    block_size: int,
    step_tokens: int,
    drafts: int,
    caches: bool,
) -> Layout:
    layers, sizes, state_bytes = Counter[tuple[int, bool]](), Counter[tuple[int, bool]](), 0.0
    widest, base, is_compressed = 0.0, block_size, False
    is_plain = gpu.arch.name in _PLAIN_FP8_ARCHITECTURES
    for copies, each in [(1, model), *([(drafter.copies, drafter.model)] if drafter else [])]:
        for group in each.groups:
            count, kinds = copies * group.count, set()
            for keys in (keys for keys in group.layer.attention if not keys.shared):
                saves = stack.chunks_save_memory if keys.chunked else stack.windows_save_memory
                # Compressed keys make sense only beside a window that is dropped.
                is_compressed |= any(other.stride > 1 for other in group.layer.attention)
                kinds.add(
                    kind := (keys.window, keys.chunked) if keys.window and (saves or is_compressed) else _FULL
                )
                stored = replace(keys, fp8_bytes=0) if keys.fp8_bytes and is_plain else keys
                token_bytes = stored.key_bytes(placement.tensor, placement.kv_bytes) / keys.stride
                sizes[kind] += count * token_bytes  # type: ignore[assignment]
                widest = max(widest, token_bytes)
                base = max(base, _LEAST_LATENT_BLOCK) if keys.kind == "latent" else base
            if own := group.layer.recurrence:
                kinds.add(_STATE)
                state_bytes = max(state_bytes, own.state_bytes / placement.tensor)
            layers.update(dict.fromkeys(kinds, count))
    if state_bytes and widest:  # The block grows until a layer's keys take as much as a layer's state.
        block_size = base * math.ceil(state_bytes / widest / base)
        state_bytes = block_size * widest
    block_bytes = {kind: size * block_size for kind, size in sizes.items()} | {
        _STATE: layers[_STATE] * state_bytes
    }
    padding = _padding(layers, stack) if stack.pads_kv_groups and not is_compressed else {}
    whole = {kind: math.ceil(size * padding.get(kind, 1) - 1e-6) for kind, size in block_bytes.items()}
    page_bytes = math.gcd(*whole.values()) or 1
    pages = {kind: size // page_bytes for kind, size in whole.items()}
    windows = tuple(Window(count, *kind) for kind, count in pages.items() if kind not in (_FULL, _STATE))
    full, state, block = pages.get(_FULL, 0), pages[_STATE], max(sum(pages.values()), 1)
    checkpoints = bool(caches and full and (state or (windows and stack.checkpoints_windows)))
    resume = state if checkpoints and stack.engine == "vllm" else 0
    memory = Memory(
        pages=0,
        block_size=block_size,
        block_pages=full,
        windows=windows,
        window_kinds=len(windows),
        state_pages=(1 + drafts + caches) * state - resume,
        cached_block_pages=full if checkpoints else block,
        step_tokens=step_tokens,
        one_state_pages=state,
        resume_pages=resume,
        checkpoints=checkpoints,
    )
    return Layout(memory, page_bytes, block)


def _padding(layers: Counter[tuple[int, bool]], stack: Stack) -> dict[tuple[int, bool], float]:
    """vLLM puts the layers of each kind in groups of one size, and pads the last group."""
    least, most = min(layers.values(), default=1), max(layers.values(), default=1)
    size = most if most < stack.kv_group_slack * least else least
    return {kind: math.ceil(count / size) * size / count for kind, count in layers.items()}


def longest_request(memory: Memory, pages: int, limit: int) -> int:
    """Return the most tokens of one request that these pages hold, up to `limit`."""
    if most_pages(memory, limit) <= pages:
        return limit
    return bisect.bisect_right(range(1, limit + 1), pages, key=lambda tokens: most_pages(memory, tokens))


def start_up_pages(memory: Memory, tokens: int, in_flight: int) -> int:
    """Return vLLM's bound on one request's pages, with `in_flight` tokens scheduled and not yet done."""
    pages = memory.state_pages + memory.resume_pages
    pages += memory.block_pages * math.ceil(tokens / memory.block_size)
    for window in memory.windows:
        if window.chunked:
            blocks = math.ceil(min(window.tokens + in_flight, tokens) / memory.block_size)
        else:  # A sliding window may start within a block.
            blocks = math.ceil(min(window.tokens - 1 + in_flight, tokens) / memory.block_size) + 1
        pages += window.pages * blocks
    return pages
