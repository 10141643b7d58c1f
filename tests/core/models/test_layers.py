"""What the layers of real models keep for a request. Sizes in bytes are those of vLLM's cache specs."""

from collections import Counter

import pytest
from small_configs import load_small

from hwbed import load_model


@pytest.fixture
def real(data):
    return lambda name: load_model(data / "model-folders" / name)


def tally(model, *fields):
    """Count the layers that have each kind of keys, with one GPU's bytes for a key last."""
    counts = Counter()
    for layers, keys in model.attentions():
        counts[*(getattr(keys, field) for field in fields), keys.key_bytes()] += layers
    return counts


def states(model):
    kinds = [(group.count, group.layer.recurrence) for group in model.groups if group.layer.recurrence]
    (state,) = {state for _, state in kinds}
    return sum(layers for layers, _ in kinds), state.kind, state.state_bytes


def test_gated_delta_net():
    model = load_model("qwen3.5-35b-a3b")
    assert states(model) == (30, "gated-delta", 2_146_304)
    assert model.kv_bytes() == 10 * 2 * 2 * 256 * 2


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Qwen--Qwen3-Next-80B-A3B-Thinking", (36, "gated-delta", 2 * 3 * 8192 + 2 * 32 * 128 * 128)),
        (
            "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
            (40, "mamba2", 2 * 3 * 10_240 + 4 * 128 * 64 * 128),
        ),
        ("moonshotai--Kimi-K3", (69, "kda", 2 * 3 * 3 * 96 * 128 + 4 * 96 * 128 * 128)),
    ],
)
def test_recurrent_state(real, name, expected):
    assert states(real(name)) == expected


def test_chunked_attention():
    model = load_model("llama-4-scout")
    assert tally(model, "window", "chunked") == {(8192, True, 4096): 36, (0, False, 4096): 12}
    assert model.rope_bytes == 2.5 * 2**30


def test_shared_indexers(real):
    model = real("zai-org--GLM-5.2")
    assert tally(model, "kind", "top_keys") == {("latent", 2048, 1152): 78, ("indexer", 0, 132): 21}
    assert [keys.key_bytes(8, element_bytes=1) for keys in model.mtp[0].layer.attention] == [656, 132]


def test_compressed_keys(real):
    assert tally(real("deepseek-ai--DeepSeek-V4-Flash"), "window", "stride", "top_keys") == {
        (128, 1, 0, 584): 43,
        (0, 4, 512, 584): 21,
        (0, 4, 0, 132): 21,
        (0, 128, 0, 584): 20,
    }


def test_block_sparse_attention(real):
    expected = {("grouped", 0, 2048): 3, ("grouped", 2048, 2048): 57, ("indexer", 0, 256): 57}
    assert tally(real("MiniMaxAI--MiniMax-M3"), "kind", "top_keys") == expected


def test_layers_that_differ_in_shape(real):
    assert tally(real("google--gemma-4-26B-A4B"), "window") == {(1024, 8192): 25, (0, 4096): 5}
    assert tally(real("XiaomiMiMo--MiMo-V2-Flash"), "window", "sinks") == {
        (128, True, 5120): 39,
        (0, False, 2560): 9,
    }
    assert tally(real("nvidia--Llama-3_3-Nemotron-Super-49B-v1")) == {(4096,): 49}


def test_layers_that_share_keys_take_no_memory(tmp_path):
    keys = {"layer_types": ["sliding_attention", "full_attention"] * 3, "head_dim": 8, "global_head_dim": 16}
    model = load_small(tmp_path, "gemma4_text", **keys, num_kv_shared_layers=2)
    assert model.kv_bytes() == 2 * (2 * 2 * 8 * 2) + 2 * (2 * 2 * 16 * 2)


def test_latent_experts_and_a_two_block_mtp_module(real):
    model = real("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8")
    assert {(experts.token_width, experts.width) for _, experts in model.routed()} == {(1024, 2688)}
    assert {group.layer.blocks for group in model.groups} == {1}
    (module,) = model.mtp
    assert (module.layer.blocks, module.layer.experts.count, len(module.layer.attention)) == (2, 512, 1)


def test_deepseeks_mtp_module_has_its_published_size():
    """As recalled from its README: 11.5B, without the table and the head that the module shares."""
    (module,) = load_model("deepseek-v3").mtp
    assert module.layer.dense_parameters + module.layer.experts.parameters == pytest.approx(11.5e9, rel=0.01)
