"""vLLM's prefix cache, block by block. This is the definition that the compiled one must match."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from hwbed.sim.cost.pages import Memory, checkpoint_pages


@dataclass
class Blocks:
    """A request's full blocks. A key stands for vLLM's hash of a block and all before it."""

    request: int
    shared: list[Hashable]
    """The keys of the leading blocks, which other requests may have too."""
    stops: set[int] = field(default_factory=set)
    """The counts of blocks at which prompts end or part. Only there can others use its checkpoints."""
    held: list[Hashable] = field(default_factory=list)

    def key(self, place: int) -> Hashable:
        return self.shared[place] if place < len(self.shared) else ("own", self.request, place)

    def is_stop(self, count: int) -> bool:
        return count in self.stops and count <= len(self.shared)

    def checkpoint(self, count: int) -> Hashable:
        return ("after", self.key(count - 1)) if self.is_stop(count) else ("own after", self.request, count)


class PrefixCache:
    def __init__(self, layout: Memory) -> None:
        self.layout = layout
        self.users: Counter[Hashable] = Counter()
        self.idle: OrderedDict[Hashable, int] = OrderedDict()
        """The pages of each block and checkpoint that is cached, but counts as free. The first goes first."""
        self.idle_pages = 0
        self.own_checkpoints: dict[int, Hashable] = {}

    def _make_idle(self, key: Hashable, pages: int) -> None:
        self._drop(key)
        self.idle[key] = pages
        self.idle_pages += pages

    def _drop(self, key: Hashable) -> None:
        self.idle_pages -= self.idle.pop(key, 0)

    def leading(self, blocks: Blocks) -> list[Hashable]:
        keys: Iterator[Hashable] = map(blocks.key, itertools.count())
        return list(itertools.takewhile(lambda key: key in self.users or key in self.idle, keys))

    def resumable(self, blocks: Blocks, count: int) -> int:
        """Return how many of `count` cached blocks a request can skip."""
        while count and self.layout.checkpoints and blocks.checkpoint(count) not in self.idle:
            count -= 1
        return count

    def keep_checkpoint(self, blocks: Blocks, count: int) -> None:
        """One that only this request can use lasts until its next."""
        if count and self.layout.checkpoints:
            self._drop(self.own_checkpoints.pop(blocks.request, None))
            self._make_idle(blocks.checkpoint(count), checkpoint_pages(self.layout, count))
            if not blocks.is_stop(count):
                self.own_checkpoints[blocks.request] = blocks.checkpoint(count)

    def hold(self, blocks: Blocks, count: int) -> None:
        """Extend the request to `count` full blocks: cached ones are shared, and new ones published."""
        for place in range(len(blocks.held), count):
            blocks.held.append(key := blocks.key(place))
            self.users[key] += 1
            self._drop(key)

    def release(self, blocks: Blocks) -> int:
        """Release the last block first. Return how many of the blocks others still use."""
        in_use = 0
        while blocks.held:
            key = blocks.held.pop()
            self.users[key] -= 1
            if self.users[key]:
                in_use += 1
            else:
                del self.users[key]
                self._make_idle(key, self.layout.cached_block_pages)
        return in_use

    def evict_to(self, pages: int) -> None:
        while self.idle_pages > pages:
            self._drop(next(iter(self.idle)))
