"""Paged KV memory: what a request holds of one rank's pool.

A page is the largest unit in which every group of layers takes its blocks. Where all layers attend to
everything, it is one block of tokens in all of them.
"""

from typing import NamedTuple


class Window(NamedTuple):
    """The layers that drop their older keys alike."""

    pages: int
    """For each block."""
    tokens: int
    chunked: bool


class Memory(NamedTuple):
    pages: int
    """In the whole pool."""
    block_size: int
    block_pages: int
    """A block of the layers that keep every key."""
    windows: tuple[Window, ...]
    window_kinds: int
    state_pages: int
    """A request's recurrent state."""
    cached_block_pages: int
    """A block in the prefix cache. Without `checkpoints`, it has all that is needed to resume at its end."""
    step_tokens: int
    """The most that one request computes in a step."""
    cpu_blocks: int = 0
    """The size of the cache's second tier."""
    load_block_s: float = 0.0
    """The time to copy a block from there."""
    one_state_pages: int = 0
    """Of `state_pages`, one copy."""
    resume_pages: int = 0
    """One more copy, which a request holds for the cache once its output has crossed a block's end."""
    checkpoints: bool = False
    """The cache keeps states and windows only at a few points, and a hit must end at one."""
    least_cache_pages: int = 0
    """The cache keeps this much, however full the pool is."""


def pages_held(memory: Memory, start: int, end: int) -> int:
    """Return a request's pages while it computes the tokens from `start` to `end`."""
    blocks = (end + memory.block_size - 1) // memory.block_size
    pages = memory.state_pages + memory.block_pages * blocks
    for kind in range(memory.window_kinds):
        window = memory.windows[kind]
        first = start - start % window.tokens if window.chunked else max(start - window.tokens + 1, 0)
        pages += window.pages * (blocks - first // memory.block_size)
    return pages


def request_pages(memory: Memory, start: int, end: int, prompt: int, junction: int) -> int:
    """Add what the prefix cache makes a request hold. `junction` counts the blocks that it found there."""
    pages = pages_held(memory, start, end)
    if memory.checkpoints:
        blocks = (end + memory.block_size - 1) // memory.block_size
        pages += memory.block_pages * max(junction - blocks, 0)
        pages += memory.resume_pages if blocks > prompt // memory.block_size + 1 else 0
    return pages


def context_pages(memory: Memory, tokens: int) -> int:
    """Return what it takes to go on from this length."""
    return pages_held(memory, tokens, tokens) - memory.state_pages + memory.one_state_pages


def checkpoint_pages(memory: Memory, blocks: int) -> int:
    """Return the pages of the state and the windows at the end of so many blocks."""
    return max(context_pages(memory, blocks * memory.block_size) - blocks * memory.block_pages, 1)


def load_seconds(memory: Memory, start: int, end: int) -> float:
    """Return the time to copy these tokens' KV from the CPU."""
    blocks = float((end - start) // memory.block_size)
    if memory.checkpoints:
        blocks += checkpoint_pages(memory, end // memory.block_size) / memory.cached_block_pages
    return blocks * memory.load_block_s


def most_pages(memory: Memory, tokens: int) -> int:
    """Return the most that a request holds on its way to this length."""
    blocks = (tokens + memory.block_size - 1) // memory.block_size
    pages = memory.state_pages + memory.resume_pages + memory.block_pages * blocks
    for kind in range(memory.window_kinds):
        window = memory.windows[kind]
        reach = window.tokens - 1 + memory.step_tokens
        pages += window.pages * min(blocks, (reach + memory.block_size - 1) // memory.block_size + 1)
    return pages
