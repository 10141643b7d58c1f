"""The owner of one rank's KV memory: its pages, its prefix cache, and the cache's tier on the CPU."""

from dataclasses import replace

from hwbed.sim.cost.pages import Memory, request_pages
from hwbed.sim.engine.reference.prefix_cache import PrefixCache
from hwbed.sim.engine.reference.request import Request


class KvMemory:
    def __init__(self, layout: Memory, caches: bool) -> None:
        self.layout, self.caches, self.free_pages = layout, caches, layout.pages
        self.cache, self.cpu_cache = PrefixCache(layout), PrefixCache(layout)

    def missing(self, request: Request, tokens: int) -> int:
        """Return the pages that these further tokens take. It is negative where a window drops more."""
        start, end = request.computed, request.computed + tokens
        return request_pages(self.layout, start, end, request.prompt, request.junction) - request.pages

    def take(self, request: Request, pages: int) -> None:
        request.pages += pages
        self.free_pages -= pages

    def evict(self) -> None:
        """Cached blocks that no request uses count as free, so allocation has already taken their place."""
        self.cache.evict_to(max(self.free_pages, self.layout.least_cache_pages))

    def hit(self, request: Request) -> tuple[int, int, int]:
        """Return the tokens that a prompt can skip, its cached blocks, and the pages of those in use."""
        self.evict()
        keys = self.cache.leading(request.blocks)[: self._most_blocks(request)]
        in_use = sum(key in self.cache.users for key in keys)
        tokens = self.cache.resumable(request.blocks, len(keys)) * self.layout.block_size
        return tokens, len(keys), in_use * self.layout.block_pages

    def cpu_hit(self, request: Request) -> int:
        blocks = min(len(self.cpu_cache.leading(request.blocks)), self._most_blocks(request))
        return self.cpu_cache.resumable(request.blocks, blocks) * self.layout.block_size

    def _most_blocks(self, request: Request) -> int:
        """The last token is always computed, for its logits."""
        return (request.prompt - 1) // self.layout.block_size

    def share(self, request: Request, junction: int, pages: int) -> None:
        request.junction, request.pages = junction, pages
        if len(self.cache.leading(request.blocks)) > self._most_blocks(request):
            request.blocks.shared.pop()  # The request computes its own copy of this block.

    def publish(self, request: Request) -> None:
        if self.caches:
            self.cache.hold(request.blocks, max(request.computed // self.layout.block_size, request.junction))

    def store_prompt(self, request: Request) -> None:
        """Keep checkpoints where the prompt parted from the cached ones, and at its last whole block."""
        if not self.caches:
            return
        for count in (request.junction, self._most_blocks(request)):
            self.cache.keep_checkpoint(request.blocks, count)
        if self.layout.cpu_blocks:
            copy, last = (
                replace(request.blocks, held=[]),
                (request.input_tokens - 1) // self.layout.block_size,
            )
            for count in (min(len(self.cpu_cache.leading(copy)), last), last):
                self.cpu_cache.keep_checkpoint(copy, count)
            self.cpu_cache.hold(copy, request.input_tokens // self.layout.block_size)
            self.cpu_cache.release(copy)
            self.cpu_cache.evict_to(self.layout.cpu_blocks * self.layout.cached_block_pages)

    def release(self, request: Request) -> None:
        self.evict()
        self.publish(request)
        blocks = request.computed // self.layout.block_size
        if self.caches and self.layout.state_pages and blocks > request.prompt // self.layout.block_size:
            self.cache.keep_checkpoint(request.blocks, blocks)
        self.free_pages += request.pages - self.cache.release(request.blocks) * self.layout.block_pages
        request.pages = 0
        self.evict()
