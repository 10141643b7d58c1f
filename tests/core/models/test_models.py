import json
import sys

import pytest

from hwbed import InputError, load_model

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
# Parameters and sliding layers of the same configs, built by transformers 5.27.1.
BUILT = [
    ("llama", {}, 686304, 0),
    (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "head_dim": 24},
        669024,
        0,
    ),
    ("mistral", {}, 686304, 6),
    ("mistral", {"sliding_window": None}, 686304, 0),
    ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, 1725408, 0),
    ("granite", {}, 686304, 0),
    ("smollm3", {}, 590304, 0),
    ("phi3", {"sliding_window": 64}, 686304, 6),
    ("olmo2", {}, 687072, 0),
    ("olmoe", {"num_experts": 4, "num_experts_per_tok": 2}, 1726176, 0),
    ("gemma", {}, 2802144, 0),
    ("gemma2", {}, 2803296, 3),
    ("gemma3_text", {"sliding_window": 32}, 2806368, 5),
    ("qwen2", {"sliding_window": 64}, 687264, 0),
    ("qwen2", {"sliding_window": 64, "use_sliding_window": True, "max_window_layers": 4}, 687264, 2),
    ("qwen3", {"attention_bias": True}, 1728288, 0),
    (
        "qwen2_moe",
        {
            "num_experts": 4,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "shared_expert_intermediate_size": 72,
            "decoder_sparse_step": 2,
        },
        716352,
        0,
    ),
    (
        "qwen3_moe",
        {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40, "mlp_only_layers": [0, 3]},
        641952,
        0,
    ),
    ("deepseek_v2", {**MLA, "q_lora_rank": None}, 1015152, 0),
    ("deepseek_v3", {**MLA, "q_lora_rank": 28}, 962904, 0),
    (
        "glm4_moe",
        {
            "n_routed_experts": 8,
            "num_experts_per_tok": 2,
            "moe_intermediate_size": 40,
            "n_shared_experts": 1,
            "first_k_dense_replace": 1,
            "attention_bias": True,
            "use_qk_norm": True,
            "head_dim": 32,
        },
        1070304,
        0,
    ),
    ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 16}, 2184156, 3),
]
# Parameters, active parameters, and KV bytes of the first token and of one past any window.
PUBLISHED = {
    "Meta-Llama-3.1-8B": (8_030_261_248, None, 131_072, None),
    "Meta-Llama-3.1-70B": (70_553_706_496, None, 327_680, None),
    "Qwen3-0.6B": (596_049_920, None, 114_688, None),
    "Qwen3-8B": (8_190_735_360, None, 147_456, None),
    "Qwen3-32B": (32_762_123_264, None, 262_144, None),
    "Qwen3-30B-A3B": (30_532_122_624, 3_353_032_704, 98_304, None),
    "Mixtral-8x7B-v0.1": (46_702_792_704, 12_879_925_248, 131_072, None),
    "DeepSeek-V3": (671_026_404_352, 37_552_282_624, 70_272, None),
    "gemma-3-27b-it": (27_432_406_640, None, 507_904, 81_920),
    "gpt-oss-20b": (20_914_757_184, 4_187_440_704, 49_152, 24_576),
    "gpt-oss-120b": (116_829_156_672, 5_711_982_912, 73_728, 36_864),
}


@pytest.fixture
def small(tmp_path):
    def load(model_type="llama", **keys):
        (tmp_path / "config.json").write_text(
            json.dumps({"model_type": model_type, **SMALL, **keys}, indent=1)
        )
        return load_model(tmp_path)

    return load


def assert_published(model, name):
    parameters, active, first, later = PUBLISHED[name]
    assert (model.parameters, model.active_parameters) == (parameters, active or parameters)
    assert (model.kv_bytes(1), model.kv_bytes(1025) - model.kv_bytes(1024)) == (first, later or first)


@pytest.mark.parametrize("name", PUBLISHED)
def test_real_configs(data, name):
    assert_published(load_model(data / "model-configs" / f"{name}.json"), name)


@pytest.mark.parametrize("name", list(PUBLISHED)[:7])
def test_shipped_models(name):
    assert_published(load_model(name.removeprefix("Meta-").removesuffix("-v0.1")), name)


def test_real_quantized_checkpoints(data):
    deepseek, oss = (
        load_model(data / f"model-configs/{name}.json") for name in ("DeepSeek-V3", "gpt-oss-120b")
    )
    assert (deepseek.dense.bits, deepseek.experts.arithmetic) == (8, "fp8")
    assert (oss.dense.bits, oss.experts.bits) == (16, 4.25)


@pytest.mark.parametrize(("model_type", "keys", "parameters", "sliding"), BUILT)
def test_families_agree_with_transformers(small, model_type, keys, parameters, sliding):
    model = small(model_type, **keys)
    assert (model.parameters, model.sliding_layers) == (parameters, sliding)
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = transformers.AutoConfig.for_model(model_type, **SMALL | keys, pad_token_id=None)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    assert built.num_parameters() == parameters


def compressed(weights, activations=None):
    group = {"weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}}


FP4 = {"num_bits": 4, "type": "float", "group_size": 16}


@pytest.mark.parametrize(
    ("quantization", "bits", "arithmetic"),
    [
        ({"quant_method": "fp8"}, 8, "fp8"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, 4 + 20 / 128, "bf16"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, 8, "bf16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, 4.5, "fp4"),
        (compressed(FP4), 4.5, "bf16"),
        (compressed(FP4, FP4), 4.5, "fp4"),
        (compressed({"num_bits": 8, "type": "float", "group_size": None}, {"num_bits": 8}), 8, "fp8"),
    ],
)
def test_quantization(small, quantization, bits, arithmetic):
    dense = small(quantization_config=quantization).dense
    assert (dense.bits, dense.arithmetic) == (bits, arithmetic)


def test_an_uncounted_vision_tower_is_disclosed(small):
    model = small("llava", text_config={"model_type": "llama", **SMALL}, vision_config={})
    assert model.parameters == small().parameters
    assert "vision tower" in model.notes[0]


def test_yarn_extends_the_length(small):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    assert small(rope_scaling=rope).max_length == 2048


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"model_type": "mamba", "architectures": ["MambaForCausalLM"]},
            r"line 2.*'mamba' \(MambaForCausalLM",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"layer_types": ["linear_attention"] * 6}, "linear_attention"),
        ({"quantization_config": {"quant_method": "aqlm"}}, "aqlm"),
        ({"hidden_size": None}, "hidden_size: this is required"),
        ({"hidden_size": -4}, "line 4: hidden_size: expected a positive"),
        ({"num_key_value_heads": 4}, "does not divide"),
        ({"num_local_experts": 2, "num_experts_per_tok": 3}, "more than the 2 experts"),
    ],
)
def test_refusals(small, keys, message):
    with pytest.raises(InputError, match=message):
        small(**keys)


def test_a_hub_id_loads_the_config_that_the_client_fetches(tmp_path, monkeypatch):
    gpt2 = {
        "model_type": "gpt2",
        "n_layer": 6,
        "n_embd": 768,
        "n_head": 12,
        "n_positions": 1024,
        "vocab_size": 50257,
    }
    (tmp_path / "config.json").write_text(json.dumps(gpt2))
    served = {("distilbert/distilgpt2", "config.json"): tmp_path / "config.json"}
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *request, revision: served[request])
    assert load_model("distilbert/distilgpt2").parameters == 81_912_576
    with pytest.raises(InputError, match="could not be fetched"):
        load_model("distilbert/absent")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="pip install huggingface_hub"):
        load_model("Qwen/Qwen3-8B")
