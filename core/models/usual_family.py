"""Llama's family, from which every other is described by its differences."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from hwbed.core.models.blocks import feed_forward, layer_types
from hwbed.core.models.blocks.attention import grouped_attention
from hwbed.core.models.blocks.family import FULL, SLIDING, Family, Names

LLAMA = Family(
    mixers={FULL: grouped_attention, SLIDING: grouped_attention},
    feed_forward=feed_forward.dense_or_routed,
    layer_type=layer_types.by_window,
)


def like(family: Family, defaults: Mapping[str, Any] | None = None, **changes: Any) -> Family:
    return replace(family, defaults={**family.defaults, **(defaults or {})}, **changes)


TIED = {"tie_word_embeddings": True}
BIASED = {"attention_bias": True, "mlp_bias": True}
W123 = ("w1", "w3", "w2")
MIXTRAL_NAMES = Names(moe="block_sparse_moe", expert_projections=W123)
FEED_FORWARD_NAMES = Names(mlp="feed_forward", moe="feed_forward", router="router", shared="shared_expert")
