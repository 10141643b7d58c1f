import csv
import json

import huggingface_hub.constants
import pydantic
import pytest
from small_configs import MLA, SMALL, load_small

from hwbed import InputError, load_model
from hwbed.core.models.catalog import ModelSetting
from hwbed.core.models.layers import BF16
from hwbed.core.models.precision import (
    FP8,
    FP8_BLOCK,
    INT4,
    INT8,
    MXFP4,
    NF4,
    NVFP4,
    quantized,
    with_precision,
)
from hwbed.core.settings import Sources

FP4_FORMAT = {"num_bits": 4, "type": "float", "group_size": 16}
FP8_FORMAT = {"num_bits": 8, "type": "float", "group_size": None}
INT8_FORMAT = {"num_bits": 8, "type": "int"}
QUARK_FP4 = {"dtype": "fp4", "group_size": 32}
QUARK_FP8 = {"weight": {"dtype": "fp8_e4m3"}, "input_tensors": {"dtype": "fp8_e4m3"}}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128}
GPTQ = {**AWQ, "quant_method": "gptq"}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
SIDECAR = {
    "quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
}


def group(weights, activations=None, targets=("Linear",)):
    return {"weights": weights, "input_activations": activations, "targets": targets}


def compressed(*groups, **keys):
    return {
        "quant_method": "compressed-tensors",
        "config_groups": dict(zip("ab", groups, strict=False)),
        **keys,
    }


@pytest.fixture
def stored(tmp_path):
    """Load twelve layers of DeepSeek's kind, of which all but the first have experts."""
    return lambda config: load_small(
        tmp_path, "deepseek_v3", **MLA, num_hidden_layers=12, quantization_config=config
    )


def precisions(model):
    """Map `INDEX.MODULE` to its precision, with `INDEX.experts` for the routed experts."""
    found = {}
    for each in model.groups:
        for index in each.indices:
            found |= {
                f"{index}.{matrix.name}": matrix.precision
                for matrix in each.layer.matrices
                if matrix.quantizable
            }
            if each.layer.experts:
                found[f"{index}.experts"] = each.layer.experts.matrices[0].precision
    return found


@pytest.mark.parametrize(
    ("config", "name", "bits", "arithmetic"),
    [
        ({"quant_method": "fp8"}, "fp8", 8, "fp8"),
        (AWQ, "int4", 4 + 20 / 128, "bf16"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8", 8, "bf16"),
        (MODELOPT, "nvfp4", 4.5, "fp4"),
        ({"quant_algo": "FP8", "ignore": ["lm_head"]}, "fp8", 8, "fp8"),
        ({"quant_method": "mxfp8"}, "mxfp8", 8.25, "fp8"),
        (
            {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
            "nf4",
            4.5,
            "bf16",
        ),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "int8", 8, "int8"),
        (compressed(group(FP4_FORMAT)), "nvfp4", 4.5, "bf16"),
        (compressed(group(FP4_FORMAT, FP4_FORMAT)), "nvfp4", 4.5, "fp4"),
        (compressed(group(FP8_FORMAT, FP8_FORMAT)), "fp8", 8, "fp8"),
        (compressed(group(INT8_FORMAT, INT8_FORMAT)), "int8", 8, "int8"),
        (compressed(group({"num_bits": 4, "type": "int", "group_size": 32})), "int4", 4.5, "bf16"),
        ({"quant_method": "quark", "global_quant_config": QUARK_FP8}, "fp8", 8, "fp8"),
    ],
)
def test_formats_cover_the_layers_but_no_router_or_head(stored, config, name, bits, arithmetic):
    model = stored(config)
    assert {(it.name, it.bits, it.arithmetic) for it in precisions(model).values()} == {
        (name, bits, arithmetic)
    }
    assert {matrix.precision for matrix in model.matrices() if matrix.name == "mlp.gate"} == {BF16}
    assert model.head.precision == BF16


ATTENTION = {f"1.self_attn.{name}" for name in ("q_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj")}
DENSE = {f"0.mlp.{name}_proj" for name in ("gate", "up", "down")}
SHARED = {f"1.mlp.shared_experts.{name}_proj" for name in ("gate", "up", "down")}
W8A8 = group(FP8_FORMAT, FP8_FORMAT)


@pytest.mark.parametrize(
    ("config", "left"),
    [
        (
            {"quant_method": "fp8", "ignored_layers": ["model.layers.1.self_attn.o_proj"]},
            {"1.self_attn.o_proj"},
        ),
        ({"quant_method": "fp8", "modules_to_not_convert": ["gate", "model.layers.0.mlp.gate"]}, set()),
        ({"quant_method": "fp8", "ignored_layers": ["model.layers.1.mlp.experts.3.up_proj"]}, {"1.experts"}),
        (
            {"quant_method": "fp8", "ignored_layers": ["model.layers.0.mlp.gate_up_proj"]},
            DENSE - {"0.mlp.down_proj"},
        ),
        ({**MODELOPT, "ignore": ["model.layers.1.*"]}, {*ATTENTION, *SHARED, "1.experts"}),
        ({**MODELOPT, "exclude_modules": ["*.1.self_attn*", "layers.0.mlp"]}, ATTENTION | DENSE),
        ({**MODELOPT, "ignore": ["model.layers.1.mlp.experts.*"]}, {"1.experts"}),
        ({**AWQ, "modules_to_not_convert": ["layers.1.mlp.shared"]}, SHARED),
        (
            {**GPTQ, "dynamic": {r"+:.*\.1\..*o_proj": {}, r"-:.*\.1\.self_attn": {}}},
            ATTENTION - {"1.self_attn.o_proj"},
        ),
        (
            {"quant_method": "bitsandbytes", "llm_int8_skip_modules": ["model.layers.1.self_attn", "attn"]},
            ATTENTION,
        ),
        (compressed(W8A8, ignore=[r"re:.*mlp\.(gate|up|down)_proj$", "re:self_attn", "re:.*gate$"]), DENSE),
        (compressed(W8A8, ignore=[r"re:model\.layers\.1\.(?!mlp)"]), ATTENTION),
        (compressed(W8A8, ignore=[r"re:.*layers\.1\.mlp\.experts\.\d+\..*"]), {"1.experts"}),
    ],
)
def test_each_method_matches_names_in_its_own_way(stored, config, left):
    assert {name for name, precision in precisions(stored(config)).items() if precision == BF16} == left


@pytest.mark.parametrize("prefix", ["language_model.model", "model.language_model"])
def test_names_under_a_wrapper(tmp_path, prefix):
    config = {**MODELOPT, "ignore": ["language_model.lm_head", f"{prefix}.layers.0.mlp*"]}
    model = load_small(
        tmp_path, "llava", text_config={"model_type": "llama", **SMALL}, quantization_config=config
    )
    assert {name for name, precision in precisions(model).items() if precision == BF16} == DENSE
    assert (model.head.precision, [each.indices for each in model.groups]) == (BF16, [(0,), (1, 2, 3, 4, 5)])


@pytest.mark.parametrize(
    ("config", "experts"),
    [
        (compressed(W8A8, group(FP4_FORMAT, FP4_FORMAT, [r"re:.*\.experts\..*"])), "nvfp4"),
        ({"quant_method": "fp8", "store_dtype": "mxfp4"}, "mxfp4"),
        (
            {
                "quant_method": "quark",
                "global_quant_config": {"weight": QUARK_FP4, "input_tensors": QUARK_FP4},
                "layer_quant_config": {"*self_attn*": QUARK_FP8},
            },
            "mxfp4",
        ),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.1.self_attn.o_proj": {"quant_algo": "FP8"},
                    "model.layers.1.mlp.experts.0.up_proj": {"quant_algo": "NVFP4"},
                },
            },
            "nvfp4",
        ),
    ],
)
def test_mixed_formats(stored, config, experts):
    found = precisions(stored(config))
    assert (found["1.self_attn.o_proj"], found["1.experts"].name) == (FP8, experts)


def test_a_quantized_head_and_kv_cache(stored):
    assert stored({**GPTQ, "lm_head": True}).head.precision == INT4
    assert stored({**MODELOPT, "ignore": ["*gate"]}).head.precision == NVFP4
    assert stored(compressed(group(FP8_FORMAT, FP8_FORMAT, ["Linear", "lm_head"]))).head.precision == FP8
    assert stored(compressed(W8A8, kv_cache_scheme=FP8_FORMAT)).fp8_kv
    assert stored({**MODELOPT, "kv_cache_scheme": FP8_FORMAT}).fp8_kv
    assert not stored(MODELOPT).fp8_kv


def test_matrices_in_different_formats_are_not_fused(stored):
    model = stored({"quant_method": "fp8", "ignored_layers": ["model.layers.0.mlp.up_proj"]})
    assert not any(matrix.fused for matrix in model.groups[0].layer.matrices)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "aqlm"}, "line .*'aqlm'"),
        ({"bits": 4}, "quant_method: this is required"),
        ({"quant_algo": "W4A8_AWQ"}, "'W4A8_AWQ'"),
        ({"quant_algo": "MIXED_PRECISION"}, "quantized_layers"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "two sizes"),
        ({**MODELOPT, "ignore": "lm_head"}, "expected a list"),
        ({**MODELOPT, "ignore": [f"*{number}x" for number in range(3000)]}, "limit of 2,000"),
        (compressed(W8A8, ignore=["re:(unclosed"]), "not a valid regular expression"),
        (compressed(W8A8, ignore=["re:((a{999}){999}){999}"]), "repeats"),
        (compressed(W8A8, ignore=[r"re:(.|..|...)*(.|..)*(.|..)*(?=\1\2\3!)"]), "takes too long"),
    ],
)
def test_refusals(stored, monkeypatch, config, message):
    monkeypatch.setattr("hwbed.core.models.quantization.patterns.MOST_REGEX_S", 0.02)
    with pytest.raises(InputError, match=message):
        stored(config)


@pytest.fixture
def snapshot(tmp_path, monkeypatch):
    """The folder of own/tiny in an offline cache of the Hub, where files are links."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--own--tiny"
    for part in ("refs", "blobs", f"snapshots/{'a' * 40}"):
        (repository / part).mkdir(parents=True)
    (repository / "refs/main").write_text("a" * 40)
    (repository / "blobs/1").write_text(json.dumps({"model_type": "llama", **SMALL}))
    (repository / part / "config.json").symlink_to(repository / "blobs/1")
    return repository / part


def test_a_sidecar_is_read_and_recorded(snapshot):
    (snapshot / "hf_quant_config.json").write_text(json.dumps(SIDECAR))
    for name in ("own/tiny", str(snapshot), load_model(snapshot).source):
        sources = Sources()
        model = pydantic.TypeAdapter(ModelSetting).validate_python(name, context=sources)
        assert (model.quantization, model.fp8_kv, set(precisions(model).values())) == (
            "modelopt",
            True,
            {FP8},
        )
        assert [path.name for path in sources.files] == ["config.json", "hf_quant_config.json"]


def test_a_sidecar_that_cannot_be_asked_for_is_disclosed(snapshot):
    assert "could not be asked" in load_model("own/tiny").notes[0]
    (absent := snapshot.parents[1] / ".no_exist" / snapshot.name).mkdir(parents=True)
    (absent / "hf_quant_config.json").touch()
    assert load_model("own/tiny").notes == ()


def test_the_configs_own_quantization_goes_before_a_sidecar(tmp_path):
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(SIDECAR))
    assert load_small(tmp_path, quantization_config=AWQ).quantization == "awq"
    assert (
        load_small(tmp_path, quantization_config={"quant_algo": "MIXED_PRECISION"}).quantization == "modelopt"
    )


@pytest.mark.parametrize("precision", [FP8, FP8_BLOCK, INT4, INT8, MXFP4, NF4, NVFP4])
def test_another_precision_and_back(stored, precision):
    changed = with_precision(stored({**MODELOPT, "ignore": ["model.layers.3.*"]}), precision)
    assert set(precisions(changed).values()) == {precision}
    assert quantized(changed, "bf16") == stored(None)


def test_quantized_reaches_the_mtp_layers():
    model = load_model("deepseek-v3")
    assert model.mtp[0].layer.experts.matrices[0].precision == FP8_BLOCK
    precision = quantized(model, "fp4", bits=5).mtp[0].layer.experts.matrices[0].precision
    assert (precision.arithmetic, precision.bits) == ("fp4", 5)


@pytest.mark.parametrize(
    ("folder", "method", "dense", "experts", "head"),
    [
        ("deepseek-ai--DeepSeek-V4-Flash", "fp8", {"fp8"}, "mxfp4", "bf16"),
        ("moonshotai--Kimi-K2.5", "compressed-tensors", {"bf16"}, "int4", "bf16"),
        ("moonshotai--Kimi-K3", "mxfp4", {"bf16"}, "mxfp4", "bf16"),
        ("nvidia--DeepSeek-V4-Flash-NVFP4", "fp8", {"fp8"}, "nvfp4", "bf16"),
        ("nvidia--GLM-5.2-NVFP4", "modelopt_fp4", {"bf16"}, "nvfp4", "bf16"),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4", "modelopt_mixed", {"fp8", "nvfp4"}, "nvfp4", "nvfp4"),
        ("openai--gpt-oss-120b", "mxfp4", {"bf16"}, "mxfp4", "bf16"),
        ("sgl-project--DeepSeek-V4-Flash-FP8", "fp8", {"fp8"}, "fp8", "bf16"),
    ],
)
def test_real_checkpoints(data, folder, method, dense, experts, head):
    model = load_model(data / "model-folders" / folder)
    found = precisions(model)
    assert {it.name for name, it in found.items() if name.endswith(".experts")} == {experts}
    assert {it.name for name, it in found.items() if not name.endswith(".experts")} == dense
    assert (model.quantization, model.head.precision.name) == (method, head)


def test_weights_on_one_gpu_are_what_vllm_logs(data):
    """Left out: gpt-oss, whose experts vLLM pads, and a bitsandbytes config with no skipped modules."""
    with (data / "startup_logs/logs.csv").open() as file:
        rows = [
            row
            for row in csv.DictReader(file)
            if row["reported_weights_gib"] and "parallel" not in row["flags"]
        ]
    rows = [row for row in rows if "gpt-oss" not in row["config"] and "bnb" not in row["config"]]
    assert len(rows) > 15
    for row in rows:
        model = load_model(data / "startup_logs" / row["config"] if "/" in row["config"] else row["config"])
        if "quantization=fp8" in row["flags"]:
            model = quantized(model, "fp8")
        gib = (model.weight_bytes + model.rope_bytes) / 2**30
        assert gib == pytest.approx(float(row["reported_weights_gib"]), rel=0.01), row["model"]
