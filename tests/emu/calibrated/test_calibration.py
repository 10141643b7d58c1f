import copy
import itertools
import weakref

import numpy as np
import pytest
import tiny_models
import torch
import transformers
from torch import nn

from hwbed import InputError, emu
from hwbed.emu.calibrated import budget, rounding
from hwbed.emu.calibrated.walk import Walk
from hwbed.emu.models.taps import Tap, tapped
from hwbed.emu.models.torch_model import plan_model

WINDOWS = np.random.default_rng(0).integers(2, 64, (12, 24))
NVFP4 = emu.FORMATS["nvfp4"]
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    # Its layers take different masks, and its experts are transposed and interleaved, and have biases.
    "gpt_oss": SIZES | HEADS | {"num_local_experts": 3, "num_experts_per_tok": 2, "sliding_window": 4},
    "llama4_text": SIZES | HEADS | {"num_local_experts": 2, "intermediate_size_mlp": 32},
    "opt": SIZES | {"num_attention_heads": 2, "ffn_dim": 32, "word_embed_proj_dim": 16},  # layers outside
    "bert": SIZES | {"num_attention_heads": 2},
    "albert": SIZES | {"num_attention_heads": 2, "embedding_size": 16},  # one block, run twice
    "t5": {"vocab_size": 64, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_layers": 2, "num_heads": 2},
}


def built(family):
    if family not in FAMILIES:
        return getattr(tiny_models, family)()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    is_causal = family not in ("bert", "albert", "t5")
    model = (transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel).from_config(config)
    for each in model.parameters():
        each.data += 0.1 * torch.randn_like(each)
    return model.eval()


def planned(model):
    return [each for each in plan_model(model, NVFP4, (), activations=False) if not each.kept_because]


def formats_of(model):
    return {each.name: NVFP4 for each in planned(model)}


@torch.no_grad()
def output(model):
    tokens = torch.tensor(WINDOWS)
    return model(tokens, **({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}))[0]


def kl(model, other):
    ours, theirs = (output(each).double().log_softmax(-1) for each in (model, other))
    return float((ours.exp() * (ours - theirs)).sum(-1).mean())


class Seen(Tap):
    def __init__(self):
        self.inputs = []

    def before(self, x, expert):
        self.inputs.append(x.flatten(0, -2))
        return x


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mixtral", *FAMILIES])
def test_a_block_at_a_time_sees_a_real_pass_and_gptq_beats_rounding(family):
    model = built(family)
    plain, taps = output(model), [(each, Seen()) for each in planned(model)]
    with tapped(taps):
        torch.testing.assert_close(output(model), plain)  # Experts now run in our own loop.
    real = {each.name: float(torch.cat(tap.inputs).abs().max()) for each, tap in taps}
    before = copy.deepcopy(model.train().state_dict())
    assert rounding.input_peaks(model, WINDOWS, formats_of(model)) == pytest.approx(real, rel=1e-5)
    assert bool(Walk(model, WINDOWS, real).blocks) == (family != "albert")
    costs = budget.sensitivities(model, WINDOWS, real, [NVFP4], activations=True)
    assert all(cost > 0 for (name, _), cost in costs.items() if "pooler" not in name)
    assert model.training and all(each.requires_grad and each.grad is None for each in model.parameters())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    nearest = copy.deepcopy(model.eval())
    emu.quantize_model(nearest, "nvfp4")
    emu.quantize_model(model, "nvfp4", method="gptq", calibration=WINDOWS)
    assert (output(model) - plain).square().sum() < 0.8 * (output(nearest) - plain).square().sum()


def test_blocks_that_feed_more_than_the_next_are_not_run_apart():
    class Dense(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))

        def forward(self, x):
            for block in self.blocks:
                x = x + block(x)
            return x

    model, x = Dense(), torch.randn(5, 16)
    second = x + model.blocks[0](x)
    last = (second + model.blocks[1](second)).detach()
    assert rounding.input_peaks(model, x, formats_of(model))["blocks.2"] == float(last.abs().max())


def test_each_block_is_calibrated_on_the_rounded_ones_before_it_and_only_one_is_held(monkeypatch):
    model, peaks, copies = tiny_models.llama(num_hidden_layers=3), {}, []
    make = Walk.working_copy

    def watched(walk, name):
        assert not any(each() for each in copies)
        block, matrices = make(walk, name)
        copies.extend(weakref.ref(each) for each in block.parameters())
        return block, matrices

    monkeypatch.setattr(Walk, "working_copy", watched)
    done = {
        each.layer: each.weight
        for each in rounding.gptq_layers(model, WINDOWS, formats_of(model), peaks=peaks)
    }
    assert done.keys() == peaks.keys() and len(copies) == 27
    q, k, v, o = (done[f"model.layers.1.self_attn.{name}_proj"].tensor_scale for name in "qkvo")
    assert q == k == v != o
    for name, weight in done.items():
        if "layers.2" not in name:
            model.get_submodule(name).weight.data = torch.from_numpy(emu.dequantize(weight))
    last = "model.layers.2.mlp.down_proj"
    assert peaks[last] == pytest.approx(rounding.input_peaks(model, WINDOWS, {last: NVFP4})[last], rel=1e-5)


def test_hessians_that_do_not_fit_together_take_turns(monkeypatch):
    model, runs, run = tiny_models.mixtral(), [], rounding.Stage.run
    monkeypatch.setattr(rounding, "HESSIAN_BYTES", 1)
    monkeypatch.setattr(rounding.Stage, "run", lambda stage: runs.append(run(stage)))
    done = [(each.layer, each.expert) for each in rounding.gptq_layers(model, WINDOWS, formats_of(model))]
    assert len(done) == len(set(done)) == 8 and len(runs) == 6  # q, k and v share one.


def test_an_expert_with_no_tokens_is_rounded_to_nearest():
    model = built("gpt_oss")
    mlp = model.model.layers[0].mlp
    mlp.router.bias.data[1] = -100
    done = {
        (each.layer, each.expert): each.weight
        for each in rounding.gptq_layers(model, WINDOWS, formats_of(model))
    }
    for expert in range(3):
        nearest = emu.quantize(mlp.experts.down_proj[expert].T, "nvfp4")
        assert (done["model.layers.0.mlp.experts.down_proj", expert] == nearest) == (expert == 1)


@pytest.mark.parametrize("seed", [None, 3])
def test_calibration_fixes_the_input_scale_and_larger_inputs_clip(seed):
    format = emu.get_format("nvfp4", hadamard_seed=seed)
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(6, 32)
    emu.quantize_model(layer, format, activations=True, calibration=x)
    scale = emu.quantize(x, format).tensor_scale
    for given in (x[:1], 5 * x):
        rounded = emu.dequantize(emu.quantize(given, format, tensor_scale=scale))
        torch.testing.assert_close(layer(given), torch.from_numpy(rounded) @ layer.weight.T)
    assert layer(50 * x).norm() < 5 * layer(x).norm()


@pytest.mark.parametrize("activations", [False, True])
def test_a_layers_estimated_cost_is_near_the_kl_of_rounding_it_alone(activations):
    model = tiny_models.llama()
    model.model.layers[0].mlp.up_proj.weight.data *= 0.2
    names = [name for name in formats_of(model) if name.endswith(("o_proj", "down_proj"))]
    costs = budget.sensitivities(model, WINDOWS, names, [NVFP4, "fp8"], activations=activations)
    for name in names:
        alone = copy.deepcopy(model)
        emu.quantize_model(alone.get_submodule(name), "nvfp4", activations=activations)
        assert costs[name, NVFP4] == pytest.approx(kl(model, alone), rel=0.35)
        assert 0 < costs[name, "fp8"] < costs[name, NVFP4] / 5


def test_a_budget_is_kept_and_goes_to_the_sensitive_layers():
    model = tiny_models.llama()
    for name in ("self_attn.o_proj", "mlp.down_proj"):  # The second block now adds next to nothing.
        model.model.layers[1].get_submodule(name).weight.data *= 0.02
    divergences = []
    for bits in (4.5, 6, 10):
        mixed = copy.deepcopy(model)
        report = emu.quantize_model(mixed, "nvfp4", calibration=WINDOWS, bits=bits).set_index("layer")
        layers = report[report.index.str.endswith("_proj")]
        inputs = layers["shape"].str.partition("x")[2].astype(int)
        own = np.where(layers["qsnr_db"] < 25, 4.5, np.where(layers["quantized"], 8 + 16 / inputs, 16))
        assert bits - 0.5 < np.average(own, weights=layers["values"]) <= bits
        assert len(set(own[:3])) == len(set(own[4:6])) == 1 and (bits == 10 or set(own[11:]) == {4.5})
        divergences.append(kl(model, mixed))
    assert divergences[0] > 2 * divergences[1] > 20 * divergences[2]


def test_weight_only_experts_never_get_fp8():
    model = tiny_models.mixtral()
    names = list(formats_of(model))
    for activations, expected in ((False, NVFP4), (True, "fp8")):
        chosen = budget.choose_formats(model, WINDOWS, names[-2:], NVFP4, 9, activations=activations)
        assert set(chosen.values()) == {expected} and all("experts" in name for name in chosen)


def test_spending_is_close_to_the_best_of_all_choices():
    rng = np.random.default_rng(0)
    for sizes, costs in zip(rng.integers(1, 4, (5, 6)), rng.lognormal(0, 1.5, (5, 6)), strict=True):
        menus = [
            [budget.Option(None, bits * size, share * cost) for bits, share in ((4.5, 1), (8, 0.07), (16, 0))]
            for size, cost in zip(sizes, costs, strict=True)
        ]
        allowed, chosen = 7 * sizes.sum(), budget.spend(menus, 7 * sizes.sum())
        fitting = (each for each in itertools.product(*menus) if sum(o.bits for o in each) <= allowed)
        best = min(sum(o.cost for o in each) for each in fitting)
        assert sum(o.bits for o in chosen) <= allowed and sum(o.cost for o in chosen) <= 1.2 * best


def test_windows_have_the_tokenizers_special_tokens(tmp_path):
    text = " ".join(tiny_models.WORDS)
    windows = emu.calibration_windows(tiny_models.tokenizer(bos=True), text, 100, 11)
    assert sorted(windows.tolist()) == [[1, *range(start, start + 10)] for start in range(2, 62, 10)]
    assert emu.calibration_windows(tiny_models.tokenizer(), text).shape == (1, 62)
    assert emu.calibration_windows(tiny_models.tokenizer(), f"{text} " * 100, 3, 8).shape == (3, 8)
    tiny_models.bert(tmp_path)
    windows = emu.calibration_windows(
        transformers.AutoTokenizer.from_pretrained(tmp_path), "the lamp " * 9, 2, 6
    )
    assert windows.tolist() == [[2, 5, 8, 5, 8, 3]] * 2
    for bad, message in (("w1 w2", "has 2 tokens"), ("unknown " * 20, "one token over and over")):
        with pytest.raises(InputError, match=message):
            emu.calibration_windows(tiny_models.tokenizer(), bad)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": None}, "need `calibration`"),
        ({"method": "awq"}, "unknown method"),
        ({"method": "rtn"}, "nothing uses `calibration`"),
        ({"bits": 4}, "from mixfp4's own 4.5"),
        ({"bits": float("nan")}, "bits must be a finite number"),
        ({"calibration": "some text"}, "calibration_windows"),
        ({"calibration": [[1, 2], [3]]}, "calibration_windows"),
        ({"calibration": [1, 2]}, r"got the shape \[2\]"),
        ({"calibration": [[1, 64]]}, "another model's"),
        ({"calibration": [[1.0, 2.0]]}, "does not run on the calibration data"),
        ({}, "the input of model.layers.1.self_attn.q_proj is nan"),
    ],
)
def test_bad_input_leaves_the_model_as_it_was(options, message):
    model = tiny_models.llama()
    model.model.layers[1].input_layernorm.weight.data[0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(InputError, match=message):
        emu.quantize_model(model, **{"method": "gptq", "calibration": WINDOWS} | options)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, equal_nan=True)
