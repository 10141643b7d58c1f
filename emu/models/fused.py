"""The layers that a server joins into one matrix. They need one format, and one tensor scale.

vLLM keeps only the largest of a group's divisors, for weights and for inputs, and rescales nothing. The
table follows vLLM 0.36's models, under both the checkpoints' names and transformers'. A group is formed
whatever the family, since sharing a scale without need costs next to nothing.
"""

from collections.abc import Iterable

FUSED = (
    # With the gates of Bailing-V3, Kimi-K3, GLM5-Next, OLMo-Hybrid, Ricursive and Beam.
    ("q_proj", "k_proj", "v_proj", "b_proj", "f_a_proj", "g_a_proj", "g_proj", "output_gate_proj"),
    ("query", "key", "value"),  # BERT
    ("wq", "wk", "wv"),  # Molmo2, and Mistral's own files
    ("q", "k", "v"),  # Qwen2.5-Omni
    ("wq_du", "wk_dv", "wv_dv", "wr_du", "gate_attn", "attn_sink_proj"),  # Inkling
    ("linear_q", "linear_k", "linear_v"),  # Cohere's speech models
    ("query_net", "key_net", "value_net"),
    ("key_value_projection", "key_gate_projection"),
    ("key_proj", "value_proj"),  # Qwen4-Exp
    ("q_conv1d", "k_conv1d", "v_conv1d"),  # Kimi-K3
    ("q_a_proj", "kv_a_proj_with_mqa", "kv_proj", "g_proj"),  # DeepSeek, Kimi
    ("wq_a", "wkv", "wkv_a_with_mqa"),  # DeepSeek-V4, and Mistral's own files
    ("wkv", "wgate"),  # DeepSeek-V4's compressors
    ("kv_proj", "gate_proj"),
    ("wk", "weights_proj"),  # DeepSeek-V3.2's indexer
    ("in_proj_qkv", "in_proj_z"),  # Qwen3.5
    ("in_proj_b", "in_proj_a"),
    ("input_mix_weight_down", "block_inject_weight"),  # Qwen4-Exp
    ("gate_proj", "up_proj", "dense_h_to_4h"),  # The last is GLM-4V's.
    ("w1", "w3"),
    ("fc1", "fc3"),  # dots.ocr
)
_NESTED = ("forget_gate",)
"""Modules that transformers puts between a member and the rest of its group."""


def fused_groups(layers: Iterable[str]) -> list[tuple[str, ...]]:
    """Split layers' names into the groups that share a scale. A layer that is joined to none is alone."""
    names = list(layers)
    siblings: dict[str, dict[str, str]] = {}
    for name in names:
        *parents, last = (part for part in name.split(".") if part not in _NESTED)
        siblings.setdefault(".".join(parents), {})[last] = name
    group_of: dict[str, tuple[str, ...]] = {name: (name,) for name in names}
    for present in siblings.values():
        for members in FUSED:
            found = [present[member] for member in members if member in present]
            joined = tuple(dict.fromkeys(name for each in found for name in group_of[each]))
            group_of.update(dict.fromkeys(joined, joined))
    return list(dict.fromkeys(group_of.values()))
