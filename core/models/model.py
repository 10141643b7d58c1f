"""A language model, reduced to what its serving cost depends on: groups of layers, and a head."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from hwbed.core.models.layers import Attention, Experts, LayerGroup, Matrix


@dataclass(frozen=True)
class Model:
    """Made by `load_model`."""

    name: str
    hidden_size: int
    vocab_size: int
    max_length: int
    """The longest request that the config allows, as the newest vLLM reads it."""
    groups: tuple[LayerGroup, ...]
    head: Matrix
    tied_head: bool = False
    """The head is the input table, and has no weights of its own."""
    table_parameters: int = 0
    """The input tables: of tokens, and any of positions or for each layer."""
    small_parameters: int = 0
    """What else lies outside the layers, such as the last norm."""
    tower_parameters: int = 0
    """Encoders of images and sound, with their projectors. They take memory, and no time on text."""
    rope_bytes: int = 0
    """The tables of the rotary embedding, which each GPU holds for every position that the config has."""
    mtp: tuple[LayerGroup, ...] = ()
    """The checkpoint's layers that predict further tokens. They are loaded only for speculative decoding."""
    quantization: str = ""
    """The checkpoint's method, as vLLM names it: fp8, modelopt_fp4, awq, compressed-tensors and so on."""
    fp8_kv: bool = False
    """The checkpoint asks for an FP8 KV cache."""
    yarn_length: int = 0
    """The length that YaRN's factor gives, which older releases of vLLM take in place of `max_length`."""
    notes: tuple[str, ...] = ()
    """What this description leaves out."""
    model_type: str = ""
    """The config's, by which an engine may choose a default."""
    source: str = field(default="", compare=False)
    """What a scenario can give to find it again: its shipped name, its id, or its config's absolute path."""

    @cached_property
    def digest(self) -> str:
        """Of the whole description, wherever it was found."""
        return hashlib.sha256(repr(replace(self, source="")).encode()).hexdigest()[:16]

    @property
    def layers(self) -> int:
        return sum(group.count for group in self.groups)

    def attentions(self) -> Iterator[tuple[int, Attention]]:
        """Yield each set of keys, after the number of layers that have it."""
        return ((group.count, each) for group in self.groups for each in group.layer.attention)

    def routed(self) -> Iterator[tuple[int, Experts]]:
        """Yield each kind of experts, after the number of layers that have it."""
        return ((group.count, group.layer.experts) for group in self.groups if group.layer.experts)

    def matrices(self) -> Iterator[Matrix]:
        """Yield one matrix of each kind in the layers, the experts' too."""
        for group in self.groups:
            yield from group.layer.matrices
            yield from group.layer.experts.matrices if group.layer.experts else ()

    @property
    def expert_layers(self) -> int:
        return sum(layers for layers, _ in self.routed())

    @property
    def expert_count(self) -> int:
        return max((experts.count for _, experts in self.routed()), default=0)

    @property
    def experts_per_token(self) -> int:
        return max((experts.chosen for _, experts in self.routed()), default=0)

    @property
    def expert_width(self) -> int:
        return max((experts.width for _, experts in self.routed()), default=0)

    @property
    def ffn_width(self) -> int:
        """The widest feed-forward activation of one token, over the experts that it visits."""
        layers = (group.layer for group in self.groups)
        return max(
            it.mlp_width + (it.experts.chosen * it.experts.width if it.experts else 0) for it in layers
        )

    @property
    def dense_parameters(self) -> int:
        """What every token passes through, but for the input tables and the head."""
        return (
            sum(group.count * group.layer.dense_parameters for group in self.groups) + self.small_parameters
        )

    @property
    def expert_parameters(self) -> int:
        return sum(layers * experts.parameters for layers, experts in self.routed())

    @property
    def active_expert_parameters(self) -> int:
        return sum(layers * each.parameters * each.chosen // each.count for layers, each in self.routed())

    @property
    def embedding_parameters(self) -> int:
        """The input tables, and the head unless it is tied to them."""
        return self.table_parameters + (0 if self.tied_head else self.head.parameters)

    @property
    def parameters(self) -> int:
        """All of them, but for the MTP layers."""
        layers = self.dense_parameters + self.expert_parameters
        return layers + self.embedding_parameters + self.tower_parameters

    @property
    def active_parameters(self) -> int:
        """All parameters, less the experts that a token does not choose."""
        return self.parameters - self.expert_parameters + self.active_expert_parameters

    @property
    def weight_bytes(self) -> float:
        """What `parameters` take, each at its own precision."""
        dense = sum(group.count * group.layer.dense_bytes for group in self.groups)
        experts = sum(layers * each.bytes for layers, each in self.routed())
        plain = self.table_parameters + self.small_parameters + self.tower_parameters
        return dense + experts + 2 * plain + (0 if self.tied_head else self.head.bytes)

    def kv_bytes(self, tokens: int = 1) -> int:
        """Return the bytes of a sequence's keys at 16 bits on one GPU, without any recurrent state."""
        return sum(
            layers * each.key_bytes() * min(tokens, each.window or tokens) // each.stride
            for layers, each in self.attentions()
            if not each.shared
        )
