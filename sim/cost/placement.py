"""How a model is laid over GPUs, and how the engine runs it there."""

from typing import NamedTuple

from hwbed.core.models.model import Model


class Placement(NamedTuple):
    tensor: int = 1
    data: int = 1
    """Ranks that each hold the dense weights and serve their own requests, but share the experts."""
    stages: int = 1
    """Of the pipeline. Each has a run of the layers, on GPUs of its own."""
    expert_parallel: bool = False
    """Each GPU holds whole experts, not a slice of every one."""
    kv_bytes: int = 2

    @property
    def stage_gpus(self) -> int:
        return self.tensor * self.data

    @property
    def gpus(self) -> int:
        return self.stage_gpus * self.stages


class Drafter(NamedTuple):
    """What proposes tokens, under speculative decoding."""

    model: Model
    """What one of its passes runs."""
    passes: int
    copies: int = 1
    """How many such models are loaded: a checkpoint may have an MTP layer for each position."""


class Execution(NamedTuple):
    eager: bool = False
    """Nothing is compiled, and there is no CUDA graph."""
    decode_graph_tokens: int = 0
    """The largest step of decodes that runs in a CUDA graph."""
    prefill_graph_tokens: int = 0
    """The same for a step with a prefill, whose attention is launched between the graph's pieces."""
    pads_graphs: bool = False
    async_scheduling: bool = False
    all_to_all: bool = False
    """Ranks send each token only to its experts' GPUs. Otherwise every GPU gathers all tokens."""
    stream_interval: int = 1
    api_servers: int = 1
    parses_templates: bool = False
    """The API server parses the chat template again for each request."""
    drafter: Drafter | None = None


def stage_layers(layers: int, stages: int, stage: int) -> int:
    """Split as vLLM does: spare layers go to the stages before the last, which has the head."""
    return layers // stages + (stages - 1 - layers % stages <= stage < stages - 1)
