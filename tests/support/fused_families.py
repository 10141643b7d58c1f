"""Tiny models of the families whose layers vLLM joins, and vLLM's rule for their tensor scales."""

import json
import shutil
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

JOINED = [
    group.split()
    for group in (
        "q_proj k_proj v_proj",
        "gate_proj up_proj",
        "w1 w3",
        "q_a_proj kv_a_proj_with_mqa",
        "in_proj_qkv in_proj_z",
        "in_proj_b in_proj_a",
        "wq_a wkv",
        "wkv wgate",
        "wk weights_proj",
        "query key value",
        "wq wk wv",
        "q k v",
        "wq_du wk_dv wv_dv wr_du",
        "k_proj v_proj",
        "q_proj k_proj",
        "q_proj k_proj g_proj",
        "q_proj k_proj v_proj b_proj",
        "q_proj k_proj v_proj b_proj f_a_proj",
        "q_proj k_proj v_proj b_proj f_a_proj g_a_proj",
        "q_proj k_proj v_proj g_proj",
        "q_proj k_proj v_proj output_gate_proj",
        "q_a_proj kv_a_proj_with_mqa g_proj",
        "q_conv1d k_conv1d v_conv1d",
        "key_proj value_proj",
        "input_mix_weight_down block_inject_weight",
        "gate_proj dense_h_to_4h",
        "fc1 fc3",
    )
]
"""Every `packed_modules_mapping` of vLLM 0.36 with several members."""

_SIZES = {
    2: "num_hidden_layers num_attention_heads num_key_value_heads index_n_heads linear_num_heads o_groups "
    "linear_num_key_heads linear_num_value_heads swa_num_attention_heads swa_num_key_value_heads num_heads "
    "num_experts_per_tok num_experts_per_token top_k_experts encoder_attention_heads decoder_attention_heads",
    1: "n_group topk_group num_expert_group first_k_dense_replace encoder_layers decoder_layers depth",
    3: "num_experts n_routed_experts num_local_experts",
    16: "qk_rope_head_dim qk_nope_head_dim index_topk",
    32: "head_dim v_head_dim index_head_dim linear_head_dim linear_key_head_dim linear_value_head_dim "
    "swa_head_dim global_head_dim kv_lora_rank q_lora_rank o_lora_rank hc_lowrank ple_embed_dim "
    "hidden_size_per_layer_input",
    64: "hidden_size d_model out_hidden_size",
    96: "intermediate_size intermediate_size_mlp moe_intermediate_size shared_expert_intermediate_size "
    "encoder_ffn_dim decoder_ffn_dim",
    80: "vocab_size vocab_size_per_layer_input ngram_vocab_size_base",
}
_LATENT = {"head_dim": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_INDEXED = {"layer_types": ["linear_attention", "indexed_attention"]}
_MLPS = {"mlp_layer_types": ["dense", "sparse"]}
FAMILIES = {
    "llama": {},
    "mixtral": {},
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": {"num_key_value_heads": 1, "qk_rope_head_dim": None, "intermediate_size": None},
    "qwen3_5_text": _HYBRID,
    "qwen3_5_moe_text": _HYBRID,
    "bert": {},
    "whisper": {"decoder_start_token_id": 1, "max_source_positions": 4, "num_mel_bins": 8},
    "molmo2_text": {},
    "qwen2_5_omni_vision_encoder": {"patch_size": 2, "window_size": 8, "fullatt_block_indexes": [0]},
    "inkling_text": {},
    "bailing_hybrid": _LATENT | _HYBRID | _MLPS,
    "kimi_linear": _LATENT | _HYBRID | _MLPS,
    "glm5_next_text": _INDEXED | _MLPS | {"qk_rope_head_dim": None, "head_dim": None},
    "olmo_hybrid": _HYBRID,
    "beam": _MLPS,
    "qwen4_exp_text": _INDEXED
    | {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 16}
    | {"indexer_compress_ratio": 4, "ple_layer_ids": [1], "eos_token_id": 1},
    "glm4v_text": {
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}
    },
}
STACKED = {
    "gemma4_text": {"enable_moe_block": True, "layer_types": ["sliding_attention", "full_attention"]},
    "granitemoe": {},
    "llama4_text": {"num_experts_per_tok": 1},
    "gpt_oss": {},
}
"""Families whose checkpoints stack their experts."""


def tiny(family):
    """Return a model whose layers' largest weights differ, so that a tensor scale shared wrongly shows."""
    kind = transformers.CONFIG_MAPPING[family]
    usual = kind().to_dict()
    sizes = {key: size for size, keys in _SIZES.items() for key in keys.split() if key in usual}
    sizes |= {key: 1 for key in ("pad_token_id", "bos_token_id", "eos_token_id") if usual.get(key)}
    sizes |= (FAMILIES | STACKED)[family]
    config = kind(**{key: value for key, value in sizes.items() if value is not None})
    torch.manual_seed(0)
    if family == "qwen2_5_omni_vision_encoder":
        model = transformers.models.qwen2_5_omni.modeling_qwen2_5_omni.Qwen2_5OmniVisionEncoder(config)
    elif kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and family not in ("bert", "whisper"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    else:
        model = transformers.AutoModel.from_config(config)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.04 * 4 ** torch.rand(()).item())
    return model.eval()


def outputs(model):
    tokens = torch.arange(2, 26)[None]
    with torch.no_grad():
        if model.config.model_type == "whisper":
            sound = torch.linspace(-1, 1, 64).reshape(1, 8, 8).to(model.dtype)
            return model(sound, decoder_input_ids=tokens)[0]
        if model.config.model_type == "qwen2_5_omni_vision_encoder":
            return model(torch.linspace(-1, 1, 16 * 24).reshape(16, 24), torch.tensor([[1, 4, 4]]))[0]
        return model(tokens, use_cache=False)[0]


def as_vllm_reads(folder, out):
    """Copy a checkpoint without hwbed.json, giving a fused group's largest divisor to all its members."""
    tensors = {
        k: v.clone() for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()
    }
    for suffix in ("weight_global_scale", "input_global_scale"):
        for parent in {name.rsplit(".", 2)[0] for name in tensors if name.endswith(suffix)}:
            for group in JOINED:
                names = [f"{parent}.{member}.{suffix}" for member in group]
                if all(name in tensors for name in names):
                    largest = max(tensors[name] for name in names)
                    tensors |= {name: largest.clone() for name in names}
    Path(out).mkdir()
    save_file(tensors, Path(out, "model.safetensors"))
    shutil.copy(Path(folder, "config.json"), out)
    return out


def stated(folder):
    return json.loads(Path(folder, "config.json").read_text())["quantization_config"]
