"""The families that hwbed can cost, by `model_type`. A new family is a row, and at most a short function."""

from collections.abc import Mapping
from dataclasses import replace

from hwbed.core.models.blocks import attention, feed_forward, latent, layer_types, recurrent, variations
from hwbed.core.models.blocks.attention import grouped_attention
from hwbed.core.models.blocks.family import FULL, LINEAR, SLIDING, Family, Mtp, Names
from hwbed.core.models.mamba_families import MAMBA_FAMILIES
from hwbed.core.models.usual_family import BIASED, FEED_FORWARD_NAMES, LLAMA, MIXTRAL_NAMES, TIED, W123, like


def _sizes(layers: int, hidden: int, width: int, heads: int, vocab: int, positions: int) -> dict[str, int]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_attention_heads": heads,
        "vocab_size": vocab,
        "max_position_embeddings": positions,
    }


# Ungated blocks and layer norms with biases

_CLASSIC = like(LLAMA, BIASED, gated=False, norm_bias=True)
_GPT2 = like(
    _CLASSIC,
    TIED,
    positions="learned",
    aliases={
        "num_hidden_layers": "n_layer",
        "hidden_size": "n_embd",
        "num_attention_heads": "n_head",
        "intermediate_size": "n_inner",
        "max_position_embeddings": "n_positions",
    },
    names=Names("transformer.h", "attn", "c_proj", projections=("", "c_fc", "c_proj")),
)
_STARCODER2 = like(
    _CLASSIC,
    TIED,
    aliases={"attention_bias": "use_bias", "mlp_bias": "use_bias"},
    names=Names(projections=("", "c_fc", "c_proj")),
)

# Qwen

_NO_WINDOW = {"use_sliding_window": False, "max_window_layers": 28}
_QWEN2 = like(
    LLAMA,
    _NO_WINDOW,
    nested_defaults=_sizes(32, 4096, 22016, 32, 151_936, 32_768),
    qkv_bias=True,
    output_bias=False,
    names=Names(shared="shared_expert"),
)
_QWEN3 = like(LLAMA, {**_NO_WINDOW, "head_dim": 128}, qk_norm="per head")
_QWEN3_MOE = like(LLAMA, {"use_sliding_window": False}, qk_norm="per head")
_QWEN3_NEXT = like(
    LLAMA,
    {
        "attn_output_gate": True,
        "full_attention_interval": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
        "mtp_num_hidden_layers": 1,
    },
    mixers={FULL: grouped_attention, LINEAR: recurrent.gated_delta},
    layer_type=layer_types.qwen3_next,
    qk_norm="per head",
    names=Names(shared="shared_expert"),
    mtp=Mtp("mtp_num_hidden_layers", projection="fc", split="outputs"),
)

# Gemma

_GEMMA = like(LLAMA, {**TIED, "head_dim": 256})
_GEMMA2 = like(_GEMMA, {"sliding_window": 4096, "sliding_window_pattern": 2}, norms_per_layer=4)
_GEMMA3 = like(
    _GEMMA2,
    {
        "max_position_embeddings": 131_072,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "sliding_window_pattern": 6,
        "vocab_size": 262_208,
    },
    qk_norm="per head",
    positions="two rotaries",
)
_PER_LAYER_INPUTS = {
    "hidden_size_per_layer_input": 256,
    "vocab_size_per_layer_input": 262_144,
    "sliding_window": 512,
}
_GEMMA3N = like(
    _GEMMA3,
    {
        **_PER_LAYER_INPUTS,
        "altup_num_inputs": 4,
        "laurel_rank": 64,
        "num_kv_shared_layers": 15,
        "max_position_embeddings": 32_768,
        "num_key_value_heads": 2,
        "vocab_size": 262_400,
        "sliding_window_pattern": 5,
    },
    feed_forward=variations.gemma3n_feed_forward,
    layer_keys=variations.gemma3n_keys,
    extra_parameters=variations.gemma_extras,
)
_GEMMA4 = like(
    _GEMMA3,
    {**_PER_LAYER_INPUTS, "global_head_dim": 512, "vocab_size": 262_144},
    feed_forward=variations.gemma4_feed_forward,
    layer_keys=variations.gemma4_keys,
    extra_parameters=variations.gemma_extras,
    aliases={"num_experts_per_tok": "top_k_experts"},
    names=Names(moe="", router="router.proj"),
)

# Latent attention

_DEEPSEEK = like(LLAMA, mixers={FULL: latent.latent_attention}, layer_type=layer_types.all_full, mtp=Mtp())
_DEEPSEEK_V32 = like(
    _DEEPSEEK,
    {"index_skip_topk_offset": 2},
    mixers=dict.fromkeys(
        (FULL, "indexed_attention", "deepseek_sparse_attention"), latent.sparse_latent_attention
    ),
)
_DEEPSEEK_V4 = like(
    LLAMA,
    {"expert_dtype": "fp4", "qk_rope_head_dim": 64},
    mixers=dict.fromkeys(
        (SLIDING, latent.SPARSE_COMPRESSED, latent.DENSE_COMPRESSED), latent.compressed_attention
    ),
    layer_type=latent.compressed_layer_type,
    extra_parameters=latent.hyper_connection_head,
    names=Names("layers", moe="ffn", projections=W123, expert_projections=W123),
    mtp=Mtp(kinds=(SLIDING,), quantizable=True),
    notes=("The tokens that wait in DeepSeek-V4's compressors take memory that is not counted.",),
)
_KIMI_LINEAR = like(
    _DEEPSEEK,
    {"first_k_dense_replace": 1, "linear_conv_kernel_dim": 4, "linear_head_dim": 128, "linear_num_heads": 32},
    mixers={FULL: latent.latent_attention, LINEAR: recurrent.kda},
    feed_forward=variations.kimi_feed_forward,
    layer_type=layer_types.kimi_linear,
    aliases={
        "moe_latent_size": "routed_expert_hidden_size",
        "n_shared_experts": "num_shared_experts",
        "num_experts_per_tok": "num_experts_per_token",
    },
    names=replace(MIXTRAL_NAMES, latent=("routed_expert_down_proj", "routed_expert_up_proj")),
    positions="none",
)

# Others

_COHERE = like(LLAMA, {**TIED, "use_qk_norm": False}, norms_per_layer=1, qk_norm="whole")
_ERNIE = like(
    LLAMA,
    TIED,
    aliases={
        "attention_bias": "use_bias",
        "mlp_bias": "use_bias",
        "n_shared_experts": "moe_num_shared_experts",
        "num_experts_per_tok": "moe_k",
    },
)
_EXAONE4 = like(LLAMA, {"sliding_window": 4096, "sliding_window_pattern": 4}, qk_norm="per head")
_GLM = like(LLAMA, {"attention_bias": True, "head_dim": 128, "partial_rotary_factor": 0.5}, output_bias=False)
_GLM4 = like(_GLM, norms_per_layer=4)
_GLM4_MOE = like(
    LLAMA,
    {"partial_rotary_factor": 0.5, "use_qk_norm": False},
    output_bias=False,
    qk_norm="per head",
    mtp=Mtp(),
)
_GPT_OSS = like(
    LLAMA,
    {**BIASED, "head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    aliases={"num_experts_per_tok": "experts_per_token"},
    names=Names(router="router"),
    attention_sinks=True,
    router_bias=True,
)
_HUNYUAN_MOE = like(
    LLAMA,
    {"n_shared_experts": 1},
    layer_keys=variations.hunyuan_keys,
    aliases={"n_shared_experts": "num_shared_expert", "num_experts_per_tok": "moe_topk"},
    names=Names(router="gate.wg", shared="shared_mlp"),
    qk_norm="per head",
)
_LLAMA4 = like(
    LLAMA,
    {
        "attention_chunk_size": 8192,
        "dense_intermediate_size": 16_384,
        "head_dim": 128,
        "n_shared_experts": 1,
        "no_rope_layer_interval": 4,
    },
    mixers=dict.fromkeys((FULL, "chunked_attention"), grouped_attention),
    layer_type=layer_types.llama4,
    aliases={
        "decoder_sparse_step": "interleave_moe_layer_step",
        "dense_intermediate_size": "intermediate_size_mlp",
    },
    names=FEED_FORWARD_NAMES,
)
_MIMO_V2 = like(
    LLAMA,
    {"add_swa_attention_sink_bias": True, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1},
    layer_type=layer_types.mimo_v2,
    layer_keys=variations.mimo_v2_keys,
    aliases={"sliding_window": "sliding_window_size"},
    positions="two rotaries",
    mtp=Mtp(kinds=(SLIDING,), dense=True),
)
_MINIMAX_M3 = like(
    LLAMA,
    {
        "index_block_size": 128,
        "index_head_dim": 128,
        "index_n_heads": 4,
        "index_topk_blocks": 16,
        "n_shared_experts": 1,
    },
    mixers={
        FULL: grouped_attention,
        **dict.fromkeys(("indexed_attention", "minimax_m3_sparse"), attention.block_sparse_attention),
    },
    layer_type=layer_types.minimax_m3,
    names=MIXTRAL_NAMES,
    qk_norm="per head",
    mtp=Mtp("num_mtp_modules", ("indexed_attention",), quantizable=True),
    notes=("MiniMax-M3's indexer is costed with all its heads on each GPU, though vLLM splits them.",),
)
_NEMOTRON_NAS = like(
    LLAMA,
    mixers={FULL: variations.nas_attention},
    feed_forward=variations.nas_feed_forward,
    layer_type=layer_types.all_full,
)
_STEP = like(
    LLAMA,
    {"first_k_dense_replace": 3, "use_head_wise_attn_gate": True},
    mixers=dict.fromkeys((FULL, SLIDING), attention.head_gated_attention),
    layer_type=layer_types.all_full,
    layer_keys=variations.step_keys,
    aliases={
        "num_experts_per_tok": "moe_top_k",
        "num_key_value_heads": "num_attention_groups",
        "shared_intermediate_size": "share_expert_dim",
    },
    names=Names(moe="moe", shared="share_expert", shared_within_moe=False),
    qk_norm="per head",
    positions="two rotaries",
    mtp=Mtp(kinds=(SLIDING,), dense=True),
)

FAMILIES: Mapping[str, Family] = {
    "apertus": like(LLAMA, gated=False, qk_norm="per head"),
    "arcee": like(LLAMA, gated=False),
    "cohere": _COHERE,
    "cohere2": like(_COHERE, {"sliding_window": 4096, "sliding_window_pattern": 4}),
    "deepseek_ref": like(_DEEPSEEK_V4, {"expert_dtype": "fp8"}),
    "deepseek_v2": _DEEPSEEK,
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK_V32,
    "deepseek_v4": _DEEPSEEK_V4,
    "dots1": like(LLAMA, {"max_window_layers": 62}, qk_norm="per head"),
    "ernie4_5": like(_ERNIE, {"head_dim": 128}),
    "ernie4_5_moe": like(
        _ERNIE,
        {"moe_layer_interval": 1, "moe_layer_start_index": 1},
        layer_keys=variations.ernie_keys,
        mtp=Mtp(dense=True),
    ),
    "exaone4": _EXAONE4,
    "exaone_moe": like(_EXAONE4, aliases={"n_shared_experts": "num_shared_experts"}, mtp=Mtp(dense=True)),
    "gemma": _GEMMA,
    "gemma2": _GEMMA2,
    "gemma3_text": _GEMMA3,
    "gemma3n_text": _GEMMA3N,
    "gemma4_text": _GEMMA4,
    "glm": _GLM,
    "glm4": _GLM4,
    "glm4_moe": _GLM4_MOE,
    "glm4_moe_lite": like(_DEEPSEEK, {"first_k_dense_replace": 1}),
    "glm4v_moe_text": _GLM4_MOE,
    "glm4v_text": _GLM4,
    "glm_moe_dsa": _DEEPSEEK_V32,
    "gpt2": _GPT2,
    "gpt_neox": like(
        _CLASSIC,
        {"partial_rotary_factor": 0.25},
        aliases={"partial_rotary_factor": "rotary_pct"},
        names=Names(
            "gpt_neox.layers", "attention", "dense", projections=("", "dense_h_to_4h", "dense_4h_to_h")
        ),
    ),
    "gpt_oss": _GPT_OSS,
    "granite": LLAMA,
    "hunyuan_v1_dense": like(LLAMA, qk_norm="per head", feed_forward=feed_forward.dense),
    "hunyuan_v1_moe": _HUNYUAN_MOE,
    "internlm3": LLAMA,
    "kimi_k2": _DEEPSEEK,
    "kimi_linear": _KIMI_LINEAR,
    "llama": like(LLAMA, nested_defaults=_sizes(32, 4096, 11008, 32, 32_000, 2048)),
    "llama4_text": _LLAMA4,
    "mimo": like(_QWEN2, mtp=Mtp(projection="input_proj")),
    "mimo_v2": _MIMO_V2,
    "mimo_v2_flash": _MIMO_V2,
    "minimax_m2": like(LLAMA, {"head_dim": 128}, names=MIXTRAL_NAMES, qk_norm="whole"),
    "minimax_m3": _MINIMAX_M3,
    "minimax_m3_vl": _MINIMAX_M3,
    "minimax_m3_vl_text": _MINIMAX_M3,
    "ministral": like(LLAMA, {"sliding_window": 4096}),
    "ministral3": like(LLAMA, {"head_dim": 128}),
    "mistral": like(
        LLAMA,
        {"sliding_window": 4096},
        nested_defaults={**_sizes(32, 4096, 14336, 32, 32_000, 131_072), "num_key_value_heads": 8},
    ),
    "mistral4": _DEEPSEEK,
    "mixtral": like(LLAMA, names=MIXTRAL_NAMES),
    "nemotron": like(LLAMA, {"partial_rotary_factor": 0.5}, gated=False, norm_bias=True),
    "nemotron-nas": _NEMOTRON_NAS,
    "olmo2": like(LLAMA, qk_norm="whole"),
    "olmo3": like(
        LLAMA,
        {"sliding_window": 4096, "sliding_window_pattern": 4},
        qk_norm="whole",
        positions="two rotaries",
    ),
    "olmoe": like(LLAMA, qk_norm="whole"),
    "phi": like(
        _CLASSIC,
        {"partial_rotary_factor": 0.5},
        norms_per_layer=1,
        names=Names(output="dense", projections=("", "fc1", "fc2")),
    ),
    "phi3": LLAMA,
    "phimoe": like(LLAMA, names=MIXTRAL_NAMES, norm_bias=True),
    "qwen2": _QWEN2,
    "qwen2_5_vl": _QWEN2,
    "qwen2_5_vl_text": _QWEN2,
    "qwen2_moe": _QWEN2,
    "qwen2_vl": _QWEN2,
    "qwen2_vl_text": _QWEN2,
    "qwen3": _QWEN3,
    "qwen3_5_moe_text": _QWEN3_NEXT,
    "qwen3_5_text": _QWEN3_NEXT,
    "qwen3_moe": _QWEN3_MOE,
    "qwen3_next": _QWEN3_NEXT,
    "qwen3_vl_moe_text": _QWEN3_MOE,
    "qwen3_vl_text": _QWEN3,
    "seed_oss": like(LLAMA, {"attention_bias": True, "head_dim": 128}, output_bias=False),
    "smollm3": like(LLAMA, {**TIED, "use_sliding_window": False}),
    "solar_open": like(LLAMA, {"head_dim": 128}),
    "starcoder2": _STARCODER2,
    "step3p5": _STEP,
    "step3p7": _STEP,
    **MAMBA_FAMILIES,
}
