"""The families whose layers are mostly Mamba or convolutions, and their kin."""

from collections.abc import Mapping

from hwbed.core.models.blocks import feed_forward, layer_types, recurrent, variations
from hwbed.core.models.blocks.attention import grouped_attention
from hwbed.core.models.blocks.family import FULL, LINEAR, Family, Mtp, Names, nothing
from hwbed.core.models.usual_family import FEED_FORWARD_NAMES, LLAMA, TIED, W123, like

_MAMBA = {"mamba_conv_bias": True, "mamba_d_conv": 4, "mamba_expand": 2}
_MAMBA2 = {**_MAMBA, "mamba_d_state": 256, "mamba_n_groups": 1, "mamba_n_heads": 128, "mamba_rms_norm": True}
_BAMBA = like(
    LLAMA,
    _MAMBA2,
    mixers={FULL: grouped_attention, LINEAR: recurrent.mamba2},
    layer_type=layer_types.bamba,
    names=FEED_FORWARD_NAMES,
)
_FALCON_H1 = like(
    _BAMBA,
    {"mamba_rms_norm": False},
    mixers=dict.fromkeys((FULL, "hybrid"), variations.falcon_h1_mixer),
    layer_type=layer_types.all_full,
)
_GRANITE_MOE = like(
    LLAMA,
    feed_forward=variations.granite_feed_forward,
    names=Names(
        moe="block_sparse_moe",
        router="router.layer",
        projections=("input_linear", "input_linear", "output_linear"),
    ),
)
_JAMBA = like(
    _BAMBA,
    {"mamba_d_state": 16},
    mixers={FULL: grouped_attention, LINEAR: recurrent.mamba},
    layer_type=layer_types.jamba,
    layer_keys=variations.jamba_keys,
    positions="none",
)
_LFM2 = like(
    LLAMA,
    {**TIED, "conv_L_cache": 3},
    mixers={FULL: grouped_attention, "conv": recurrent.short_convolution},
    layer_type=layer_types.lfm2,
    aliases={
        "first_k_dense_replace": "num_dense_layers",
        "intermediate_size": "block_ff_dim",
        "tie_word_embeddings": "tie_embedding",
    },
    names=Names(
        output="out_proj", mlp="feed_forward", moe="feed_forward", projections=W123, expert_projections=W123
    ),
    qk_norm="per head",
)
_NEMOTRON_H = like(
    LLAMA,
    {**_MAMBA2, "mamba_ssm_cache_dtype": "float32"},
    mixers={
        FULL: grouped_attention,
        LINEAR: recurrent.mamba2,
        "mlp": feed_forward.dense,
        "moe": feed_forward.routed,
    },
    feed_forward=nothing,
    layer_type=layer_types.nemotron_h,
    aliases={
        "layer_types": "layers_block_type",
        "mamba_conv_bias": "use_conv_bias",
        "mamba_d_conv": "conv_kernel",
        "mamba_d_head": "mamba_head_dim",
        "mamba_d_state": "ssm_state_size",
        "mamba_n_groups": "n_groups",
        "mamba_n_heads": "mamba_num_heads",
        "shared_intermediate_size": "moe_shared_expert_intermediate_size",
    },
    names=Names("backbone.layers", "mixer", recurrence="mixer", mlp="mixer", moe="mixer"),
    gated=False,
    positions="none",
    mtp=Mtp(kinds=(FULL, "moe"), split="outputs", quantizable=True),
)

MAMBA_FAMILIES: Mapping[str, Family] = {
    "bamba": _BAMBA,
    "falcon_h1": _FALCON_H1,
    "granitemoe": _GRANITE_MOE,
    "granitemoehybrid": like(
        _GRANITE_MOE,
        {**_MAMBA2, "shared_intermediate_size": 1024},
        mixers=_BAMBA.mixers,
        layer_type=layer_types.bamba,
    ),
    "granitemoeshared": _GRANITE_MOE,
    "jamba": _JAMBA,
    "lfm2": like(
        _LFM2,
        {"block_auto_adjust_ff_dim": True, "block_ffn_dim_multiplier": 1.0, "block_multiple_of": 256},
        layer_keys=variations.lfm2_keys,
    ),
    "lfm2_moe": like(_LFM2, {"first_k_dense_replace": 2}),
    "nemotron_h": _NEMOTRON_H,
}
