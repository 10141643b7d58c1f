"""A language model, reduced to what its serving cost depends on."""

from dataclasses import dataclass, field
from typing import Literal

Arithmetic = Literal["bf16", "fp8", "fp4"]


@dataclass(frozen=True)
class Attention:
    """One layer's attention. A pair is one query token meeting one key token, over all heads."""

    query_heads: int
    kv_heads: int
    """1 for latent attention (MLA), whose one compressed vector serves every head."""
    kv_elements_per_head: int
    prefill_flops_per_pair: int
    decode_flops_per_pair: int
    latent: bool = False


@dataclass(frozen=True)
class Weights:
    """A group of parameters that are stored and multiplied alike."""

    parameters: int
    bits: float = 16
    """Per parameter, scales included."""
    arithmetic: Arithmetic = "bf16"

    @property
    def bytes(self) -> float:
        return self.parameters * self.bits / 8


@dataclass(frozen=True)
class Model:
    name: str
    layers: int
    hidden_size: int
    ffn_width: int
    """The widest feed-forward activation of one token, over the experts that it visits."""
    vocab_size: int
    max_length: int
    attention: Attention
    sliding_layers: int
    window: int
    """The tokens that a sliding layer keeps; 0 without such layers."""
    dense: Weights
    """What every token passes through, but for the embeddings and the output head."""
    experts: Weights
    """All routed experts."""
    expert_layers: int
    expert_count: int
    experts_per_token: int
    embedding_parameters: int
    """The input tables, and the output head unless it is tied to them."""
    vision_parameters: int = 0
    notes: tuple[str, ...] = ()
    """What this description leaves out."""
    source: str = field(default="", compare=False)
    """What a scenario can give to find it again: its shipped name, its id, or its config's absolute path."""

    @property
    def parameters(self) -> int:
        return self.dense.parameters + self.experts.parameters + self._unquantized_parameters

    @property
    def active_parameters(self) -> int:
        """All parameters, less the experts that a token does not choose."""
        return self.parameters - self.experts.parameters + self.active_expert_parameters

    @property
    def active_expert_parameters(self) -> int:
        return self.experts.parameters * self.experts_per_token // max(self.expert_count, 1)

    @property
    def expert_width(self) -> float:
        return self.experts.parameters / (3 * self.hidden_size * self.expert_count * self.expert_layers)

    @property
    def weight_bytes(self) -> float:
        return self.dense.bytes + self.experts.bytes + 2 * self._unquantized_parameters

    @property
    def _unquantized_parameters(self) -> int:
        return self.embedding_parameters + self.vision_parameters

    def key_bytes(self, gpus: int = 1, element_bytes: int = 2) -> int:
        """Return the KV bytes of one token in one layer, on each of `gpus` GPUs."""
        return element_bytes * self.attention.kv_elements_per_head * -(-self.attention.kv_heads // gpus)

    def kv_bytes(self, tokens: int = 1) -> int:
        """Return the KV bytes of a sequence on one GPU. Sliding layers hold only their window."""
        full = (self.layers - self.sliding_layers) * tokens
        return self.key_bytes() * (full + self.sliding_layers * min(tokens, self.window))
