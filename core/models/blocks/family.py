"""What a family's code fixes and its `config.json` does not say, and one layer as the blocks see it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from hwbed.core.models.hf_config import Config
from hwbed.core.models.layers import Layer

FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"

Block = Callable[["Site"], Layer]
"""Describes a part of a layer, as a layer that has only that part."""

NOTHING = Layer((), blocks=0)


@dataclass(frozen=True)
class Names:
    """The modules of a checkpoint, by which a quantization config chooses among them."""

    layers: str = "model.layers"
    attention: str = "self_attn"
    output: str = "o_proj"
    recurrence: str = "mamba"
    mlp: str = "mlp"
    moe: str = "mlp"
    router: str = "gate"
    shared: str = "shared_experts"
    shared_within_moe: bool = True
    latent: tuple[str, str] = ("fc1_latent_proj", "fc2_latent_proj")
    """The products into and out of the smaller space that some experts work in."""
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    expert_projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Mtp:
    """A family's modules that predict further tokens. Each is a projection and a layer."""

    count_key: str = "num_nextn_predict_layers"
    kinds: tuple[str, ...] = (FULL,)
    dense: bool = False
    """The feed-forward block has no experts, even where the model's have."""
    projection: str = "eh_proj"
    split: Literal["outputs", "none"] = "none"
    quantizable: bool = False


@dataclass(frozen=True)
class Family:
    mixers: Mapping[str, Block]
    """For each entry of `layer_types` that the family can have, the block that mixes tokens."""
    feed_forward: Block
    layer_type: Callable[[Config, int], str]
    """Gives a layer's type when the config lists none."""
    layer_keys: Callable[["Site"], Mapping[str, Any]] | None = None
    """Gives the values that one layer has in place of the config's."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of transformers for the keys that real configs omit."""
    nested_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Those that are omitted only within a `text_config`."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """The family's own name for a usual key."""
    names: Names = Names()
    norms_per_layer: int = 2
    norm_bias: bool = False
    qk_norm: Literal["none", "per head", "whole"] = "none"
    """`use_qk_norm`, where the family has a default for it, turns this on and off."""
    qkv_bias: bool = False
    """Query, key and value have biases, whatever `attention_bias` says."""
    output_bias: bool = True
    """`attention_bias` covers the output projection too."""
    attention_sinks: bool = False
    router_bias: bool = False
    gated: bool = True
    """The feed-forward block has three matrices, not two."""
    positions: Literal["rotary", "two rotaries", "learned", "none"] = "rotary"
    """With two rotaries, the sliding layers have one of their own that is never scaled."""
    mtp: Mtp | None = None
    extra_parameters: Callable[[Config], tuple[int, int]] | None = None
    """Gives the parameters of further input tables, and of whatever else lies outside the layers."""
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Site:
    """One layer that is to be described. MTP layers are numbered on from the model's last."""

    config: Config
    family: Family
    index: int
    kind: str
    hidden: int
    layers: int

    @property
    def is_mtp(self) -> bool:
        return self.index >= self.layers


def joined(*parts: Layer) -> Layer:
    return Layer(
        matrices=tuple(matrix for part in parts for matrix in part.matrices),
        attention=tuple(keys for part in parts for keys in part.attention),
        recurrence=next((part.recurrence for part in parts if part.recurrence), None),
        experts=next((part.experts for part in parts if part.experts), None),
        mlp_width=sum(part.mlp_width for part in parts),
        small_parameters=sum(part.small_parameters for part in parts),
        blocks=sum(part.blocks for part in parts),
    )


def nothing(site: Site) -> Layer:
    return NOTHING
