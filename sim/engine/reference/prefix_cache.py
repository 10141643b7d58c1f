"""vLLM's prefix cache, block by block. This is the definition that the compiled one must match."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field


@dataclass
class Blocks:
    """A request's full blocks. A key stands for vLLM's hash of a block and all before it."""

    request: int
    shared: list[Hashable]
    """The keys of the leading blocks, which other requests may have too."""
    held: list[Hashable] = field(default_factory=list)

    def key(self, place: int) -> Hashable:
        return self.shared[place] if place < len(self.shared) else ("own", self.request, place)


class PrefixCache:
    def __init__(self) -> None:
        self.users: Counter[Hashable] = Counter()
        self.idle: OrderedDict[Hashable, None] = OrderedDict()
        """Cached, but counted as free. The first is evicted first."""

    def leading(self, blocks: Blocks) -> list[Hashable]:
        keys: Iterator[Hashable] = map(blocks.key, itertools.count())
        return list(itertools.takewhile(lambda key: key in self.users or key in self.idle, keys))

    def hold(self, blocks: Blocks, count: int) -> None:
        """Extend the request to `count` full blocks: cached ones are shared, and new ones published."""
        for place in range(len(blocks.held), count):
            blocks.held.append(key := blocks.key(place))
            self.users[key] += 1
            self.idle.pop(key, None)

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
                self.idle[key] = None
        return in_use

    def evict_to(self, free_blocks: int) -> None:
        while len(self.idle) > free_blocks:
            self.idle.popitem(last=False)
