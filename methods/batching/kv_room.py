"""Puts a rank's KV memory in the paper's terms, where a request takes its input and then a token a step.

Recurrent state, windows and whole blocks make a request start larger and grow more slowly. This part is ours.
"""

from typing import NamedTuple

from hwbed.sim.cost.pages import Memory

_LEAST_GROWTH = 1e-3  # of a request's pages, over its whole output


class Room(NamedTuple):
    """The unit is what one output token adds to a request."""

    capacity: float
    start: float
    """What a request takes once it is prefilled."""


def _mean_pages(memory: Memory, tokens: float) -> float:
    blocks = tokens / memory.block_size + 0.5  # The last is half empty.
    pages = memory.state_pages + memory.block_pages * blocks
    for kind in range(memory.window_kinds):
        window = memory.windows[kind]
        pages += window.pages * min(blocks, window.tokens / memory.block_size + 1)
    return pages


def kv_room(memory: Memory, mean_input: float, mean_output: float) -> Room:
    start = _mean_pages(memory, mean_input)
    end = _mean_pages(memory, mean_input + mean_output)
    end += memory.resume_pages * min(mean_output / memory.block_size, 1.0)
    growth = max(end - start, _LEAST_GROWTH * start)
    return Room(memory.pages * mean_output / growth, start * mean_output / growth)
