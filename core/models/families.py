"""The transformer families that hwbed can cost, as data. A new family is a row."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Family:
    """What a family's code fixes and its `config.json` does not say."""

    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The values of transformers for the keys that real configs omit."""
    norms_per_layer: int = 2
    qk_norm: Literal["none", "per head", "whole"] = "none"
    qkv_bias: bool = False
    """Query, key and value have biases, whatever `attention_bias` says."""
    output_bias: bool = True
    """`attention_bias` covers the output projection too."""
    gated: bool = True
    """The feed-forward block has three matrices, not two."""
    norm_bias: bool = False
    learned_positions: bool = False
    attention_sinks: bool = False


_TIED = {"tie_word_embeddings": True}
_GEMMA = {**_TIED, "head_dim": 256}
_NO_WINDOW = {"use_sliding_window": False, "max_window_layers": 28}
_QWEN2 = Family(_NO_WINDOW, qkv_bias=True)
_QWEN3 = Family({**_NO_WINDOW, "head_dim": 128}, qk_norm="per head")
_QWEN3_MOE = Family({"use_sliding_window": False}, qk_norm="per head")

FAMILIES: Mapping[str, Family] = {
    "deepseek_v2": Family(),
    "deepseek_v3": Family(),
    "gemma": Family(_GEMMA),
    "gemma2": Family({**_GEMMA, "sliding_window": 4096, "sliding_window_pattern": 2}, norms_per_layer=4),
    "gemma3_text": Family(
        {
            **_GEMMA,
            "max_position_embeddings": 131_072,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
            "vocab_size": 262_208,
        },
        norms_per_layer=4,
        qk_norm="per head",
    ),
    "glm4_moe": Family(output_bias=False),
    "gpt2": Family(
        {**_TIED, "attention_bias": True, "mlp_bias": True},
        gated=False,
        norm_bias=True,
        learned_positions=True,
    ),
    "gpt_oss": Family(
        {"attention_bias": True, "head_dim": 64, "mlp_bias": True, "sliding_window_pattern": 2},
        attention_sinks=True,
    ),
    "granite": Family(),
    "kimi_k2": Family(),
    "llama": Family(),
    "mistral": Family({"sliding_window": 4096}),
    "mixtral": Family(),
    "olmo2": Family(qk_norm="whole"),
    "olmoe": Family(qk_norm="whole"),
    "phi3": Family(),
    "qwen2": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen2_moe": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_vl_moe_text": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3,
    "smollm3": Family({**_TIED, "use_sliding_window": False}),
}
