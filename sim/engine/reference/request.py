"""A request as one pool of the readable engine holds it."""

from dataclasses import dataclass

from hwbed.sim.engine.reference.prefix_cache import Blocks


@dataclass(eq=False)
class Request:
    index: int
    input_tokens: int
    output_tokens: int
    blocks: Blocks
    prompt: int
    """The tokens to prefill: the input, and any output from before a preemption."""
    computed: int = 0
    """Counted as soon as they are scheduled."""
    generated: int = 0
    streamed: int = 0
    streamed_ns: int = 0
    pages: int = 0
    junction: int = 0
    """The blocks that it found in the cache. It computes again those past their last checkpoint."""
    batch: int = -1
    """The number of the last batch that it is in."""
    ready_ns: int = 0
    """When it reaches the engine, and later when a copy of its KV ends."""
    loaded: int = 0
    """The tokens of that copy."""

    @property
    def final(self) -> int:
        """The tokens computed by the last output token, which itself takes no KV."""
        return self.input_tokens + self.output_tokens - 1

    @property
    def decoding(self) -> bool:
        return self.computed >= self.prompt
