"""Small configs, for tests to vary."""

import json

from hwbed import load_model

SMALL = {
    "num_hidden_layers": 6,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 1000,
    "max_position_embeddings": 512,
}
MLA = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 24,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 20,
    "v_head_dim": 12,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "n_shared_experts": 2,
    "first_k_dense_replace": 1,
}


def load_small(folder, model_type="llama", **keys):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, **SMALL, **keys}, indent=1))
    return load_model(folder)
