import json
import pickle
import sys
from dataclasses import replace
from pathlib import Path

import pydantic
import pytest
from ruamel.yaml import YAML
from small_configs import MLA, SMALL, load_small

from hwbed import InputError, load_model
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.precision import quantized

COUNTS = YAML(typ="safe").load(Path(__file__).with_name("counts.yaml"))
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


# Families that transformers lacks: parameters, and whether they include the MTP layers.
# DeepSeek-V4's are those of transformers for the same dimensions, and MiniMax-M3's those without its tower.
# The others are recalled from the publishers' pages.
ELSEWHERE = {
    "MiniMaxAI--MiniMax-M3": (426.2e9, False),
    "XiaomiMiMo--MiMo-7B-Base": (7.83e9, True),
    "moonshotai--Kimi-K2-Instruct": (1.026e12, False),
    "moonshotai--Kimi-K3": (2.78e12, False),
    "nvidia--Llama-3_3-Nemotron-Super-49B-v1": (49.9e9, False),
    "sgl-project--DeepSeek-V4-Flash-FP8": (COUNTS["folders"]["deepseek-ai--DeepSeek-V4-Flash"], False),
    "sgl-project--DeepSeek-V4-Pro-FP8": (COUNTS["folders"]["deepseek-ai--DeepSeek-V4-Pro"], False),
}


@pytest.fixture
def small(tmp_path):
    return lambda *model_type, **keys: load_small(tmp_path, *model_type, **keys)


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


@pytest.mark.parametrize(
    ("name", "folder"),
    [
        ("deepseek-v3", "model-folders/deepseek-ai--DeepSeek-V3"),
        ("gemma-3-27b", "startup_logs/configs/gemma-3-27b-it"),
        ("gpt-oss-20b", "model-folders/openai--gpt-oss-20b"),
        ("gpt-oss-120b", "model-folders/openai--gpt-oss-120b"),
        ("llama-4-scout", "model-folders/meta-llama--Llama-4-Scout-17B-16E-Instruct"),
        ("qwen3-235b-a22b", "model-folders/Qwen--Qwen3-235B-A22B"),
        ("qwen3.5-35b-a3b", "model-folders/Qwen--Qwen3.5-35B-A3B"),
    ],
)
def test_a_shipped_model_is_its_real_config(data, name, folder):
    assert load_model(name) == replace(load_model(data / folder), name=name, notes=())


def test_every_real_folder_has_its_size(data):
    folders = [folder for folder in (data / "model-folders").iterdir() if folder.is_dir()]
    assert {folder.name for folder in folders} == {*COUNTS["folders"], *ELSEWHERE}
    for folder in folders:
        model = load_model(folder)
        expected, with_mtp = ELSEWHERE.get(folder.name) or (COUNTS["folders"][folder.name], False)
        mtp = sum(group.layer.dense_parameters for group in model.mtp) if with_mtp else 0
        # Where a config omits its tower, transformers builds a default one.
        exact = folder.name not in ELSEWHERE and not any("usual size" in note for note in model.notes)
        assert model.parameters + mtp == pytest.approx(expected, rel=0 if exact else 0.005), folder.name


@pytest.mark.parametrize(("model_type", "keys", "parameters"), COUNTS["defaults"])
def test_the_default_configs_of_transformers(tmp_path, model_type, keys, parameters):
    config = pytest.importorskip("transformers").AutoConfig.for_model(model_type, **keys)
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert load_model(tmp_path).parameters == pytest.approx(parameters, rel=1e-4)


@pytest.mark.parametrize(("model_type", "keys", "parameters", "sliding"), BUILT)
def test_families_agree_with_transformers(small, model_type, keys, parameters, sliding):
    model = small(model_type, **keys)
    assert model.parameters == parameters
    assert sum(layers for layers, keys in model.attentions() if keys.window) == sliding
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    config = transformers.AutoConfig.for_model(model_type, **SMALL | keys, pad_token_id=None)
    with torch.device("meta"):
        built = transformers.AutoModelForCausalLM.from_config(config)
    assert built.num_parameters() == parameters


def test_an_uncounted_vision_tower_is_disclosed(small):
    model = small("unheard_of", text_config={"model_type": "llama", **SMALL}, vision_config={})
    assert model.parameters == small().parameters
    assert "vision tower" in model.notes[0]


def test_a_text_config_omits_the_sizes_that_are_its_defaults(small):
    clip = {
        "hidden_size": 1024,
        "image_size": 336,
        "intermediate_size": 4096,
        "num_hidden_layers": 24,
        "patch_size": 14,
    }
    model = small("llava", text_config={"model_type": "llama"}, vision_config=clip)
    assert model.parameters == pytest.approx(7_062_902_784, rel=1e-6)


@pytest.mark.parametrize(
    ("model_type", "rope", "longest", "yarn", "table_positions"),
    [
        ("llama", None, 512, 0, 512),
        (
            "llama",
            {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512},
            512,
            2048,
            2048,
        ),
        ("llama", {"type": "linear", "factor": 2}, 1024, 0, 1024),
        (
            "llama",
            {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64},
            512,
            0,
            512,
        ),
        ("gemma3_text", {"rope_type": "linear", "factor": 8.0}, 512, 0, 8 * 512 + 512),
        ("qwen2_vl", {"type": "mrope", "mrope_section": [2, 3, 3]}, 512, 0, 4 * 512),
        ("gpt2", None, 512, 0, 0),
    ],
)
def test_lengths_and_rotary_tables(small, model_type, rope, longest, yarn, table_positions):
    for key in ("rope_scaling", "rope_parameters"):
        model = small(model_type, head_dim=16, **{key: rope})
        assert (model.max_length, model.yarn_length, model.rope_bytes) == (
            longest,
            yarn,
            table_positions * 16 * 2,
        )


def test_a_model_is_a_value_with_a_short_record():
    model = load_model("deepseek-v3")
    assert {model} == {pickle.loads(pickle.dumps(model))}
    record = pydantic.TypeAdapter(ModelSetting).dump_python
    assert len(json.dumps(record(model))) < 400
    assert record(model)["digest"] == record(replace(model, source="elsewhere"))["digest"]
    assert record(model)["digest"] != record(quantized(model, "fp8"))["digest"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"model_type": "mamba", "architectures": ["MambaForCausalLM"]},
            r"line 2.*'mamba' \(MambaForCausalLM",
        ),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"layer_types": ["linear_attention"] * 6}, "linear_attention"),
        ({"layer_types": ["full_attention"] * 5}, "5 entries for 6 layers"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M*M*MX"}, "of the type 'X'"),
        ({"model_type": "bamba"}, "no attention"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, "draft model"),
        ({"draft_vocab_size": 32000}, "draft model"),
        ({"num_hidden_layers": 10**9}, "limit of 1,000"),
        ({"vocab_size": 10**400}, "at most"),
        ({"num_experts_per_tok": 2}, "how many experts"),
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

    def download(model_id, name, revision):
        if (model_id, name) != ("distilbert/distilgpt2", "config.json"):
            raise pytest.importorskip("huggingface_hub.errors").EntryNotFoundError(name)
        return tmp_path / name

    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    assert load_model("distilbert/distilgpt2").parameters == 81_912_576
    with pytest.raises(InputError, match="could not be fetched"):
        load_model("distilbert/absent")


def test_a_missing_extra_gives_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(InputError, match="pip install huggingface_hub"):
        load_model("Qwen/Qwen3-8B")
