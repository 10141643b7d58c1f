"""What a layer is made of: matrices, the keys that it attends to, recurrent state and experts."""

from dataclasses import dataclass
from typing import Literal

Arithmetic = Literal["bf16", "fp8", "int8", "fp4"]


@dataclass(frozen=True)
class Precision:
    """How a matrix is stored and multiplied."""

    name: str = "bf16"
    """The format of the weights: bf16, fp32, fp8, mxfp8, int8, nvfp4, mxfp4, int4, nf4 and so on."""
    bits: float = 16
    """Per parameter, scales and zero points included."""
    arithmetic: Arithmetic = "bf16"
    """What the product runs in, on a GPU that has it. Formats that quantize only weights say bf16."""
    block: tuple[int, int] = (1, 1)
    """The outputs and inputs that share a scale, where a split over GPUs may not cut them. FP8's are 128."""


BF16 = Precision()
FP32 = Precision("fp32", 32)


@dataclass(frozen=True)
class Matrix:
    name: str
    """Its module within the layer, as the checkpoint names it: `self_attn.q_proj`."""
    inputs: int
    outputs: int
    split: Literal["outputs", "inputs", "none"]
    """What tensor parallelism divides. A block's first products split outputs, and its last splits inputs."""
    fused: str = ""
    """Matrices of a layer with the same label run as one product: `qkv_proj`."""
    most_shards: int = 0
    """Past this many GPUs it is copied, and not split further, as KV heads are. 0 is no limit."""
    precision: Precision = BF16
    quantizable: bool = True
    """False for routers, and whatever else vLLM keeps at 16 bits under every method."""

    @property
    def parameters(self) -> int:
        return self.inputs * self.outputs

    @property
    def bytes(self) -> float:
        return self.parameters * self.precision.bits / 8

    def shards(self, gpus: int) -> int:
        return 1 if self.split == "none" else min(gpus, self.most_shards or gpus)


@dataclass(frozen=True)
class Attention:
    """One set of keys that a layer attends to. A pair is one query token meeting one key, over all heads."""

    query_heads: int
    kv_heads: int
    """1 for latent attention (MLA) and for an indexer, whose one vector serves every head."""
    kv_elements_per_head: int
    """Of a key and its value together."""
    prefill_flops_per_pair: int
    decode_flops_per_pair: int
    kind: Literal["grouped", "latent", "indexer"] = "grouped"
    """An indexer scores every key to choose those of sparse attention. Each GPU runs all its heads."""
    window: int = 0
    """A query sees only this many of the latest tokens, and older ones are dropped. 0 is no limit."""
    chunked: bool = False
    """The window does not slide: a query sees back to the start of its own stretch of `window` tokens."""
    top_keys: int = 0
    """Sparse attention: every key is kept, and a query reads at most this many. 0 is no limit."""
    stride: int = 1
    """This many tokens are compressed into one key."""
    shared: bool = False
    """The keys are another layer's, so they take no memory here."""
    fixed_bytes: int = 0
    """One head's bytes for a key, where the layer has a format of its own whatever the KV type."""
    fp8_bytes: int = 0
    """One head's bytes for a key in an FP8 cache, where that is not one for each element."""
    sinks: bool = False

    def key_bytes(self, gpus: int = 1, element_bytes: int = 2) -> int:
        """Return the bytes of one key on each of `gpus` GPUs."""
        special = self.fixed_bytes or (self.fp8_bytes if element_bytes == 1 else 0)
        return (special or element_bytes * self.kv_elements_per_head) * -(-self.kv_heads // gpus)


@dataclass(frozen=True)
class Recurrence:
    """A layer that keeps a state of fixed size for each request. Its heads split over the GPUs."""

    kind: Literal["mamba", "mamba2", "gated-delta", "kda", "convolution"]
    heads: int
    """The count that tensor parallelism must divide."""
    state_bytes: int
    """Of one request, with the convolution's."""
    flops_per_token: int
    """Without the projections, which are among the layer's matrices."""
    width: int
    """The elements of one token that enter the convolution."""


@dataclass(frozen=True)
class Experts:
    """Routed experts. The router and any shared experts are among the layer's own matrices."""

    count: int
    chosen: int
    matrices: tuple[Matrix, ...]
    """One expert's, with the product back to the token's width last."""
    biases: int = 0
    """Of one expert."""

    @property
    def width(self) -> int:
        return self.matrices[-1].inputs

    @property
    def token_width(self) -> int:
        """What travels to an expert and back: the hidden size, unless the experts work in a smaller space."""
        return self.matrices[-1].outputs

    @property
    def parameters(self) -> int:
        return self.count * (sum(matrix.parameters for matrix in self.matrices) + self.biases)

    @property
    def bytes(self) -> float:
        return self.count * (sum(matrix.bytes for matrix in self.matrices) + 2 * self.biases)


@dataclass(frozen=True)
class Layer:
    matrices: tuple[Matrix, ...]
    """Those that every token passes through."""
    attention: tuple[Attention, ...] = ()
    recurrence: Recurrence | None = None
    experts: Experts | None = None
    mlp_width: int = 0
    """Of the feed-forward block that every token passes through: a dense one, or shared experts."""
    small_parameters: int = 0
    """Norms, biases, convolutions and sinks, which stay at 16 bits."""
    blocks: int = 2
    """Residual blocks, each with a norm and, on several GPUs, an all-reduce. Nemotron-H's layers have one."""

    @property
    def dense_parameters(self) -> int:
        return sum(matrix.parameters for matrix in self.matrices) + self.small_parameters

    @property
    def dense_bytes(self) -> float:
        return sum(matrix.bytes for matrix in self.matrices) + 2 * self.small_parameters


@dataclass(frozen=True)
class LayerGroup:
    """Layers that are alike in shape and precision."""

    indices: tuple[int, ...]
    layer: Layer

    @property
    def count(self) -> int:
        return len(self.indices)
