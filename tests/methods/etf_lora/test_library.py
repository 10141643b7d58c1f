import copy
import itertools
import math

import numpy as np
import peft
import pytest
import scipy.linalg
import tiny_models
import torch
from torch import nn

from hwbed import InputError
from hwbed.methods.etf_lora import build_frame, coherence, gradient_capture, initialize, welch_bound
from hwbed.methods.etf_lora.designs import hadamard, steiner_system
from hwbed.methods.etf_lora.exact import exact_frame
from hwbed.methods.etf_lora.frames import shuffled

TOKENS = torch.arange(2, 14).reshape(2, 6)


def cosines(matrix):
    columns = np.asarray(matrix, dtype=float) / np.linalg.norm(matrix, axis=0)
    return np.abs(columns.T @ columns)[~np.eye(columns.shape[1], dtype=bool)]


def assert_tight(matrix, tolerance=1e-5):
    """Equal columns and equal singular values, at any scale."""
    matrix = torch.as_tensor(matrix).detach().flatten(1).double().numpy()
    for values in (np.linalg.norm(matrix, axis=0), scipy.linalg.svdvals(matrix)):
        np.testing.assert_allclose(values, values.mean(), rtol=tolerance)


def lora(model, targets, **options):
    return peft.get_peft_model(model, peft.LoraConfig(**{"r": 4, "target_modules": targets} | options)).eval()


def linear(width=24, **options):
    torch.manual_seed(0)
    return lora(nn.Sequential(nn.Linear(width, 10), nn.Linear(10, 12)), ["0", "1"], **options)


def named(model, part):
    return [weight for name, weight in model.named_parameters() if part in name]


def state(model):
    return copy.deepcopy(model.state_dict())


def changed(model, before):
    return [name for name, value in model.state_dict().items() if not torch.equal(value, before[name])]


def train_a_little(model):
    with torch.no_grad():
        for weight in named(model, "lora_"):
            weight += 0.1


@pytest.mark.parametrize(
    ("rank", "width", "bound"),
    [(2, 3, 0.5), (3, 6, 0.447214), (7, 28, 1 / 3), (8, 9, 0.125), (8, 768, 0.351936), (8, 8, 0), (1, 1, 0)],
)
def test_welch_bound(rank, width, bound):
    assert welch_bound(rank, width) == pytest.approx(bound, abs=1e-6)


def test_coherence_of_the_classical_28_lines():
    columns = -np.ones((8, 28))
    for column, pair in enumerate(itertools.combinations(range(8), 2)):
        columns[pair, column] = 3
    assert coherence(columns) == pytest.approx(1 / 3, abs=1e-12)
    assert gradient_capture(np.ones((1, 8)), columns.T) == pytest.approx(0, abs=1e-12)  # They span only 7.


def test_coherence_sees_pairs_in_different_blocks():
    matrix = np.random.default_rng(0).standard_normal((30, 900))
    matrix[:, 899] = -2 * matrix[:, 3] + 0.5 * matrix[:, 4]
    assert coherence(matrix) == pytest.approx(cosines(matrix).max(), abs=1e-12)
    assert coherence(torch.tensor(matrix).float() * 1e-30) == pytest.approx(coherence(matrix), abs=1e-6)


@pytest.mark.parametrize(
    ("construction", "sizes"),
    [
        ("orthonormal", [(1, 1), (8, 8), (9, 4)]),
        ("line", [(1, 5)]),
        ("simplex", [(2, 3), (8, 9), (63, 64)]),
        ("Paley", [(3, 6), (5, 10), (13, 26), (19, 38), (41, 82), (63, 126)]),
        ("Steiner", [(6, 16), (7, 28), (28, 64), (35, 120), (66, 144), (155, 496)]),
        ("Tremain", [(15, 36), (51, 136)]),
        ("Steiner complement", [(10, 16), (21, 28), (36, 64)]),
        ("Tremain complement", [(21, 36)]),
    ],
)
def test_exact_frames_are_equiangular_at_the_welch_bound(construction, sizes):
    for rank, width in sizes:
        frame = build_frame(rank, width)
        assert (frame.construction, frame.exact, frame.matrix.shape) == (construction, True, (rank, width))
        assert_tight(frame.matrix, 1e-10)
        np.testing.assert_allclose(cosines(frame.matrix.numpy()), welch_bound(rank, width), atol=1e-12)
        assert frame.coherence == pytest.approx(frame.lower_bound, abs=1e-12)


def test_no_frame_is_called_exact_where_none_exists():
    assert [width for width in range(8, 100) if exact_frame(8, width)] == [8, 9]
    assert [rank for rank in range(1, 769) if exact_frame(rank, 768)] == [1, 767, 768]
    assert exact_frame(11, 22) is None  # 21 is not a sum of two squares.


def test_designs():
    for order in (1, 2, 12, 20, 28, 36, 52):
        signs = hadamard(order)
        assert (np.abs(signs) == 1).all()
        assert (signs @ signs.T == order * np.eye(order)).all()
    for points in (7, 9, 13, 15, 19):
        incidence = steiner_system(3, points).astype(int)
        assert (incidence.sum(1) == 3).all()
        assert ((incidence.T @ incidence)[~np.eye(points, dtype=bool)] == 1).all()
    assert hadamard(6) is steiner_system(3, 11) is None


def test_the_frame_at_a_real_size():
    plain, frame = build_frame(8, 768, steps=0), build_frame(8, 768)
    assert (frame.exact, frame.lower_bound) == (False, pytest.approx(0.541, abs=1e-3))
    assert frame.lower_bound < frame.coherence < 0.8 < 0.95 < plain.coherence
    for each in (plain, frame):
        assert_tight(each.matrix, 1e-10)
        found = cosines(each.matrix.numpy())
        assert found.max() == pytest.approx(each.coherence)
        assert np.sqrt(np.mean(found**2)) == pytest.approx(0.351936, abs=1e-6)


@pytest.mark.parametrize(
    ("rank", "width", "best"),
    [(2, 7, math.cos(math.pi / 7)), (5, 7, 0.4 * math.cos(math.pi / 7)), (3, 7, 3**-0.5), (4, 12, 0.5)],
)
def test_small_frames_come_near_the_best_known_packings(rank, width, best):
    frame = build_frame(rank, width)
    assert_tight(frame.matrix, 1e-10)
    assert best - 1e-9 < frame.coherence < best + 0.02


def test_capture_matches_the_projector_and_averages_rank_over_width():
    rng = np.random.default_rng(0)
    gradient, matrix = rng.standard_normal((3, 40)) * np.logspace(0, 2, 40), rng.standard_normal((5, 40))
    matrix[4] = matrix[0] + matrix[1]
    kept = gradient @ scipy.linalg.pinv(matrix) @ matrix
    assert gradient_capture(gradient, matrix) == pytest.approx(np.sum(kept**2) / np.sum(gradient**2))
    frame = build_frame(5, 40, steps=5).matrix
    shares = [gradient_capture(gradient, shuffled(frame, rng)) for _ in range(300)]
    assert abs(np.mean(shares) - 5 / 40) < 4 * np.std(shares) / math.sqrt(300)
    assert gradient_capture(np.eye(40)[:1], frame) == pytest.approx(5 / 40)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: build_frame(0, 4), "rank must be"),
        (lambda: build_frame(2, 4.0), "width must be"),
        (lambda: build_frame(2, 4, steps=-1), "steps must be"),
        (lambda: coherence([1.0, 2.0]), "real matrix"),
        (lambda: coherence(nn.Linear(2, 2)), "got a Linear"),
        (lambda: coherence([[1, math.nan]]), "NaN"),
        (lambda: coherence([[1, 0], [1, 0]]), "column 1"),
        (lambda: gradient_capture(np.zeros((2, 3)), np.ones((1, 3))), "all zeros"),
        (lambda: gradient_capture(np.ones((3, 2)), np.ones((1, 3))), "outputs, width"),
    ],
)
def test_bad_sizes_and_matrices(call, message):
    with pytest.raises(InputError, match=message):
        call()


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(12, 2)

    def forward(self, x):
        return self.attention(x, x, x)[0]


def convolution(kind, **options):
    return lora(nn.Sequential(kind(4, 6, 2, groups=options.pop("groups", 1))), ["0"], **options)


MODELS = {
    "patterns": lambda: lora(tiny_models.llama(), "all-linear", rank_pattern={"v_proj": 28}, use_rslora=True),
    "Conv1D": lambda: lora(tiny_models.gpt2(), ["c_attn", "c_proj"], fan_in_fan_out=True),
    "embedding": lambda: lora(tiny_models.llama(), ["embed_tokens"]),
    "DoRA": lambda: lora(tiny_models.llama(), ["embed_tokens", "q_proj"], use_dora=True),
    "Conv1d": lambda: convolution(nn.Conv1d, lora_bias=True),
    "Conv2d": lambda: convolution(nn.Conv2d, use_dora=True),
    "Conv3d": lambda: convolution(nn.Conv3d),
    "attention": lambda: lora(Attention(), ["attention"]),
    "wide rank": lambda: linear(r=24),
}
SHAPES = {"Conv1d": (1, 4, 3), "Conv2d": (1, 4, 3, 3), "Conv3d": (1, 4, 3, 3, 3), "attention": (3, 12)}


def outputs(model, name):
    if shape := (SHAPES | {"wide rank": (3, 24)}).get(name):
        return model(torch.randn(shape, generator=torch.Generator().manual_seed(0)))
    return model(TOKENS).logits


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_layer_gets_a_frame_and_keeps_its_outputs(name):
    model = MODELS[name]()
    drawn = [*named(model, "lora_A"), *(weight.T for weight in named(model, "lora_embedding_B"))]
    norms, before, expected = [weight.norm().item() for weight in drawn], state(model), outputs(model, name)
    stream = torch.get_rng_state()
    report = initialize(model, steps=3)
    assert torch.equal(torch.get_rng_state(), stream)
    assert len(report) == len(drawn) == len(changed(model, before))
    for weight, norm in zip(drawn, norms, strict=True):  # These are the parameters from before the call.
        assert_tight(weight)
        assert weight.norm().item() == pytest.approx(norm, rel=1e-5)
    measured = sorted(cosines(weight.detach().flatten(1).numpy()).max() for weight in drawn)
    np.testing.assert_allclose(sorted(report["coherence"]), measured, atol=1e-5)
    torch.testing.assert_close(after := outputs(model, name), expected, rtol=0, atol=0)
    after.square().sum().backward()
    assert all(weight.grad.any() for weight in [*named(model, "lora_B"), *named(model, "lora_embedding_A")])

    train_a_little(model)
    trained = state(model)
    with pytest.raises(InputError, match="would change the model's outputs"):
        initialize(model)
    assert not changed(model, trained)
    initialize(model, discard=True, steps=0)
    torch.testing.assert_close(outputs(model, name), expected)


def test_the_report_names_exact_frames_and_layers_differ():
    model = lora(tiny_models.llama(), ["q_proj", "v_proj"], rank_pattern={"v_proj": 28})
    done = []
    report = initialize(model, steps=3, progress=done.append)
    assert list(report["construction"]) == ["low coherence", "Steiner"] * 2
    np.testing.assert_allclose(report.loc[report["exact"], ["coherence", "welch_bound"]], 1 / 7, atol=1e-6)
    assert done == [0.25, 0.5, 0.75, 1]
    first, second = named(model, "q_proj.lora_A")
    assert gradient_capture(first, second) < 0.2  # Unrelated row spaces share 4/64.


def test_fused_experts_and_diagonal_blocks_get_a_frame_each():
    experts = lora(tiny_models.mixtral(), [], target_parameters=["experts.down_proj"])
    blocks = linear(use_bdlora=peft.BdLoraConfig(target_modules_bd_a=["0", "1"], nblocks=2))
    for model, rank in ((experts, 4), (blocks, 2)):
        assert set(initialize(model, steps=3)["rank"]) == {rank}
        for weight in named(model, "lora_A"):
            for block in weight.split(rank):
                assert_tight(block)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # peft shares one tensor, or copies it.
def test_a_tied_head_stays_tied(dtype):
    model = lora(
        tiny_models.llama(tie_word_embeddings=True).to(dtype), ["embed_tokens"], ensure_weight_tying=True
    )
    assert len(initialize(model, steps=3)) == 2
    (head,), (embedding,) = named(model, "lm_head.lora_A"), named(model, "lora_embedding_B")
    assert torch.equal(head, embedding.T)
    assert_tight(head)


def test_bfloat16_is_kept_and_its_rounding_reported():
    model = linear().bfloat16()
    report = initialize(model, steps=3)
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert report["tightness_error"].between(1e-5, 0.02).all()


def test_only_the_chosen_adapters_change():
    model = linear()
    train_a_little(model)
    for name in ("second", "third"):
        model.add_adapter(name, peft.LoraConfig(r=3, target_modules=["0"]))
    model.set_adapter("second")
    before = state(model)
    initialize(model, steps=3)
    assert changed(model, before) == ["base_model.model.0.lora_A.second.weight"]
    assert list(initialize(model, adapter=["second", "third"], steps=3)["adapter"]) == ["second", "third"]
    assert not torch.allclose(*named(model, "lora_A.second"), *named(model, "lora_A.third"), atol=0.05)
    assert not named(model, "lora_A.third")[0].requires_grad


def test_norms_controls_and_seeds():
    def weight(**options):
        model = linear(width=48)
        initialize(model, steps=3, **options)
        return named(model, "lora_A")[0].detach()

    default = named(linear(width=48), "lora_A")[0].norm().item()
    assert weight(kind="gaussian").norm().item() == pytest.approx(default)
    torch.testing.assert_close(weight(norm="unit").norm(dim=0), torch.ones(48))
    control = weight(norm="unit", kind="gaussian")
    assert control.square().sum().item() == pytest.approx(48)
    assert control.norm(dim=0).std() > 0.1
    assert torch.equal(weight(seed=5), weight(seed=5))
    assert not torch.equal(weight(seed=5), weight(seed=6))
    with torch.autocast("cpu"):
        under_autocast = weight()
    assert torch.equal(under_autocast, weight())


def test_sgd_moves_along_the_projected_gradient_and_stops_at_the_floor():
    torch.manual_seed(0)
    model = lora(nn.Sequential(nn.Linear(24, 5, bias=False)), ["0"], lora_alpha=8).double()
    initialize(model, norm="unit", steps=3)
    layer, target = model.base_model.model[0], torch.randn(5, 24, dtype=torch.float64)
    a = layer.lora_A["default"].weight.requires_grad_(False)
    gradient, rate = layer.weight - target, 4 / 24 / 2**2  # This rate makes the step exactly −GP.
    optimizer = torch.optim.SGD(named(model, "lora_B"), lr=rate)
    for _ in range(2):
        optimizer.zero_grad()
        loss = (model(torch.eye(24, dtype=torch.float64)).T - target).square().sum() / 2
        loss.backward()
        optimizer.step()
        torch.testing.assert_close(layer.get_delta_weight("default"), -rate * 2**2 * gradient @ a.T @ a)
    assert loss.item() == pytest.approx((1 - gradient_capture(gradient, a)) * gradient.square().sum() / 2)


def test_a_saved_adapter_loads_with_plain_peft(tmp_path):
    model = linear()
    initialize(model, steps=3)
    train_a_little(model)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(linear().unload(), tmp_path)
    assert torch.equal(loaded(torch.eye(24)), model(torch.eye(24)))


def merged():
    model = linear()
    model.merge_adapter()
    return model


def emptied():
    model = linear()
    nn.init.zeros_(named(model, "lora_A")[1])
    return model


def adalora():
    return peft.get_peft_model(
        nn.Sequential(nn.Linear(24, 24)), peft.AdaLoraConfig(target_modules=["0"], total_step=2)
    )


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: nn.Linear(3, 3), {}, "no LoRA layers"),
        (linear, {"adapter": "defualt"}, "Did you mean 'default'"),
        (linear, {"adapter": []}, "no LoRA adapter is named"),
        (linear, {"kind": "etf"}, "unknown kind"),
        (linear, {"norm": 1.0}, "unknown norm"),
        (linear, {"seed": -1}, "seed must be"),
        (linear, {"discard": "no"}, "True or False"),
        (lambda: linear(init_lora_weights="pissa"), {}, "made from the base weights"),
        (lambda: linear(init_lora_weights="olora"), {"discard": True}, "made from the base weights"),
        (lambda: linear(init_lora_weights=False), {}, "is not zero"),
        (merged, {}, "unmerge_adapter"),
        (emptied, {}, "norm to keep"),
        (adalora, {"discard": True}, "no plain LoRA factors"),
    ],
)
def test_a_refusal_names_its_cause_and_changes_nothing(make, options, message):
    model = make()
    before = state(model)
    with pytest.raises(InputError, match=message):
        initialize(model, **options)
    assert not changed(model, before)


def test_a_model_without_values_is_refused():
    with pytest.raises(InputError, match="meta device"):
        initialize(linear().to("meta"))
    with pytest.raises(InputError, match="got a str"):
        initialize("distilbert/distilgpt2")


def test_an_interruption_changes_nothing(monkeypatch):
    model, calls, real = linear(), itertools.count(), torch.Tensor.copy_
    before = state(model)

    def second_write_fails(target, values):
        if next(calls) == 1:
            assert changed(model, before)
            raise KeyboardInterrupt
        return real(target, values)

    monkeypatch.setattr(torch.Tensor, "copy_", second_write_fails)
    with pytest.raises(KeyboardInterrupt):
        initialize(model, steps=0)
    assert not changed(model, before)
