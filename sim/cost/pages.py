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
    """A block in the prefix cache, which needs every layer's keys and the state at its end."""
    step_tokens: int
    """The most that one request computes in a step."""
    cpu_blocks: int = 0
    """The size of the cache's second tier."""
    load_block_s: float = 0.0
    """The time to copy a block from there."""


def pages_held(memory: Memory, start: int, end: int) -> int:
    """Return a request's pages while it computes the tokens from `start` to `end`."""
    blocks = (end + memory.block_size - 1) // memory.block_size
    pages = memory.state_pages + memory.block_pages * blocks
    for kind in range(memory.window_kinds):
        window = memory.windows[kind]
        first = start - start % window.tokens if window.chunked else max(start - window.tokens + 1, 0)
        pages += window.pages * (blocks - first // memory.block_size)
    return pages


def most_pages(memory: Memory, tokens: int) -> int:
    """Return the most that a request holds on its way to this length."""
    blocks = (tokens + memory.block_size - 1) // memory.block_size
    pages = memory.state_pages + memory.block_pages * blocks
    for kind in range(memory.window_kinds):
        window = memory.windows[kind]
        reach = window.tokens - 1 + memory.step_tokens
        pages += window.pages * min(blocks, (reach + memory.block_size - 1) // memory.block_size + 1)
    return pages
