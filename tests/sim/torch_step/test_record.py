"""The recorder: each operation's work by hand, what CUDA would choose, and the memory in use."""

import math
from functools import partial

import pytest
import tiny_models
import torch
from torch import nn
from torch.nn import functional
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from hwbed import InputError, sim
from hwbed.sim.torch_step import values


def totals(step):
    operations = sim.record_operations(step)
    return operations["flops"].sum(), operations["bytes"].sum(), operations["kernel"].sum()


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


X, W, ROWS = torch.ones(8, 16), torch.ones(32, 16), torch.tensor([1, 5])


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (lambda: functional.linear(X, W), (2 * 8 * 16 * 32, 4 * (128 + 512 + 256), 1)),
        (torch.inference_mode()(lambda: functional.linear(X, W)), (2 * 8 * 16 * 32, 4 * 896, 1)),
        (lambda: torch.empty(8, 32).addmm_(X, W.T), (2 * 8 * 16 * 32, 4 * (128 + 512 + 2 * 256), 1)),
        (lambda: W @ X[0], (2 * 32 * 16, 4 * (512 + 16 + 32), 1)),
        (lambda: X.view(2, -1).t()[1:].unsqueeze(0).detach(), (0, 0, 0)),
        (lambda: X * X, (0, 4 * 2 * 128, 1)),
        (lambda: X + X[0].expand(8, 16), (0, 4 * (128 + 16 + 128), 1)),
        (lambda: X.mul_(1), (0, 4 * 2 * 128, 1)),
        (lambda: X.fill_(1), (0, 4 * 128, 1)),
        (lambda: torch.zeros_like(W), (0, 4 * 512, 1)),
        (lambda: X.bfloat16(), (0, 6 * 128, 1)),
        (lambda: functional.embedding(ROWS, W), (0, 4 * 2 * 32 + 16, 1)),
        (lambda: W.index_copy_(0, ROWS, X[:2]), (0, 4 * 2 * 32 + 16, 1)),
        (lambda: torch._foreach_mul_([X, W], 1), (0, 4 * 2 * 640, 1)),
    ],
)
def test_flops_bytes_and_kernels_by_hand(step, expected):
    assert totals(step) == expected


@pytest.mark.parametrize(
    ("call", "flops"),
    [
        (lambda a, b: torch.linalg.cholesky(a), 72),
        (lambda a, b: torch.cholesky_inverse(a), 144),
        (lambda a, b: torch.cholesky_solve(b, a), 2 * 36 * 3),
        (lambda a, b: torch.linalg.solve_triangular(a, b, upper=True), 36 * 3),
        (lambda a, b: torch.linalg.solve(a, b), 144 + 2 * 36 * 3),
        (lambda a, b: torch.linalg.lu_solve(*torch.linalg.lu_factor(a), b), 144 + 2 * 36 * 3),
        (lambda a, b: torch.linalg.inv(a), 2 * 216),
        (lambda a, b: torch.linalg.qr(b), 4 * 9 * 5),
        (lambda a, b: torch.linalg.eigh(a), 9 * 216),
        (lambda a, b: torch.linalg.svd(b, full_matrices=False), 14 * 54 + 8 * 27),
    ],
)
def test_a_batch_of_factorisations_has_the_textbooks_flops(call, flops):
    square, tall = torch.eye(6).repeat(5, 1, 1), torch.ones(5, 6, 3)
    assert totals(lambda: call(square, tall))[0] == pytest.approx(5 * flops)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize("causal", [False, True])
def test_fused_attention_counts_the_pairs_that_it_computes(causal, device):
    q, k, v = (torch.ones(2, 3, 10, 8, requires_grad=True, device=device) for _ in range(3))
    forward = 2 * 3 * (55 if causal else 100) * 4 * 8

    def attend():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    assert totals(attend)[0] == forward
    assert totals(lambda: attend().sum().backward())[0] == 3.5 * forward


def test_a_training_step_matches_torchs_counter_and_six_flops_a_weight():
    model, tokens = tiny_models.llama(attn_implementation="eager"), torch.ones(2, 5, dtype=torch.long)

    def step():
        model(tokens, labels=tokens).loss.backward()

    with FlopCounterMode(display=False) as counter:
        step()
    operations = sim.record_operations(step)
    weights = sum(each.weight.numel() for each in model.modules() if isinstance(each, torch.nn.Linear))
    assert operations["flops"].sum() == counter.get_total_flops()
    assert operations.query("operation == 'mm'")["flops"].sum() == 6 * weights * 10


def test_only_a_result_of_the_device_makes_python_wait():
    weight = torch.nn.Parameter(torch.ones(4))
    weight.grad, optimizer = torch.ones(4), torch.optim.AdamW([weight], foreach=True)
    optimizer.step()
    assert not sim.record_operations(optimizer.step)["waits"].any()
    for step in (lambda: X.sum().item(), lambda: X[X > 0], X.nonzero):
        assert sim.record_operations(step)["waits"].sum() == 1


def test_arithmetic_without_a_formula_is_named():
    estimate = sim.estimate_step(sim.record_operations(lambda: torch.linalg.eigh(torch.eye(3))), "l40s")
    assert estimate.uncounted == ("_linalg_eigh",)
    assert math.isfinite(estimate.seconds)


@pytest.mark.parametrize(
    "step",
    [
        lambda: torch.addbmm(torch.ones(8, 32), X[None], W.T[None]),
        lambda: functional.bilinear(X, X, torch.ones(2, 16, 16)),
        lambda: torch.fft.rfft(X),
    ],
)
def test_no_product_is_silently_free(step):
    assert sim.estimate_step(sim.record_operations(step), "l40s").uncounted


def test_torchs_fused_encoder_layer_is_seen_through():
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
    assert totals(torch.no_grad()(lambda: layer(X[None])))[0] == 2 * 8 * (4 * 256 + 2 * 512) + 4 * 64 * 16


def test_a_host_scalar_at_a_freed_tensors_address_is_no_kernel():
    values = torch.ones(3)

    def step():
        for _ in range(200):
            values.sum()
            torch.tensor(2.0).item()

    operations = sim.record_operations(step)
    assert operations.query("operation == '_local_scalar_dense'")["kernel"].tolist() == [False] * 200


def kernels(step, **options):
    return sim.record_operations(step, **options).query("kernel")


def peak(step, **options):
    return sim.estimate_step(sim.record_operations(step, **options), "h100-sxm").peak_bytes


@pytest.mark.parametrize(
    ("dtype", "key_heads", "options", "expected"),
    [
        (torch.bfloat16, 4, {"is_causal": True, "dropout_p": 0.1}, "flash_attention"),
        (torch.bfloat16, 2, {"enable_gqa": True}, "flash_attention"),
        (torch.bfloat16, 4, {"attn_mask": meta(16, 16, dtype=torch.bool)}, "efficient_attention"),
        (torch.float32, 4, {}, "efficient_attention"),
        (torch.float32, 2, {"enable_gqa": True}, "product"),
        (torch.float64, 4, {}, "product"),
    ],
)
def test_attention_gets_the_kernel_that_cuda_would_choose(dtype, key_heads, options, expected):
    query, key = meta(1, 4, 16, 8, dtype=dtype).requires_grad_(), meta(1, key_heads, 16, 8, dtype=dtype)
    attend = partial(functional.scaled_dot_product_attention, query, key, key, **options)
    families = kernels(lambda: attend().sum().backward()).query("flops > 0")["family"]
    assert set(families.str.removesuffix("_backward")) == {expected}


@pytest.mark.parametrize("device_type", ["cuda", "meta", "cpu"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_autocast_follows_cudas_rules_through_a_checkpoint(device_type, reentrant):
    layer, x, seen = nn.Linear(8, 8, device="meta"), meta(4, 8).requires_grad_(), []

    def block(x):
        y = layer(x)
        seen.append((y.dtype, y.softmax(-1).dtype, functional.layer_norm(y, [8]).dtype, y.relu().dtype))
        return y.exp()

    def step():
        with torch.autocast(device_type, torch.bfloat16):
            loss = checkpoint(block, x, use_reentrant=reentrant).sum()
        loss.backward()

    assert kernels(step).query("flops > 0")["dtype"].tolist() == ["bfloat16"] * 4
    assert seen == [(torch.bfloat16, torch.float32, torch.float32, torch.bfloat16)] * 2
    assert layer.weight.grad.dtype == torch.float32


def test_torch_is_as_it_was_after_a_step_that_fails():
    before = torch.autocast.__init__, torch.is_autocast_enabled, torch.cuda.synchronize
    with pytest.raises(ZeroDivisionError):
        sim.record_operations(lambda: 1 / 0)
    assert (torch.autocast.__init__, torch.is_autocast_enabled, torch.cuda.synchronize) == before
    with pytest.raises(RuntimeError, match="meta"):
        meta(1).item()


@pytest.mark.parametrize("groups", [1, 4, 256])
def test_a_convolutions_backward_pass_is_twice_its_forward(groups):
    layer = nn.Conv2d(256, 256, 3, padding=1, groups=groups, bias=False, device="meta")
    image = meta(2, 256, 7, 7).requires_grad_()
    forward = 2 * (2 * 49) * 256 * (256 // groups) * 9
    found = kernels(lambda: layer(image).sum().backward()).query("flops > 0")
    assert found["flops"].tolist() == [forward, 2 * forward]


def test_channels_stay_last_and_nothing_is_copied_in_inference():
    layers = nn.Sequential(nn.Conv2d(8, 8, 3), nn.Dropout(), nn.Conv2d(8, 8, 3)).half().to("meta").eval()
    image = meta(2, 8, 9, 9, dtype=torch.half)
    first, last = (
        kernels(torch.inference_mode()(partial(layers, image.contiguous(memory_format=layout))))
        for layout in (torch.contiguous_format, torch.channels_last)
    )
    assert last["operation"].tolist() == ["convolution", "add_"] * 2
    assert (first["scratch_bytes"].gt(0).sum(), last["scratch_bytes"].sum()) == (2, 0)


SMALL = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "vocab_size": 64}


def test_a_mask_with_padding_changes_the_attention_kernel():
    model, tokens = sim.weightless_model(SMALL), meta(2, 8, dtype=torch.long)
    padded = torch.ones(2, 8, dtype=torch.long).tril(6)

    def attention(mask):
        found = kernels(lambda: model(tokens, attention_mask=mask.to("meta"), labels=tokens).loss.backward())
        return {family for family in found["family"] if family.endswith("attention")}

    assert attention(tokens) == attention(torch.ones_like(padded)) == {"flash_attention"}
    assert attention(padded) == {"efficient_attention"}


def test_meta_tensors_answer_with_true_values_where_they_can_and_each_read_waits():
    x, read = meta(6, 4), []

    def step():
        counts = torch.arange(6, device="meta") % 4
        counts[0] += 7
        read.extend([counts.tolist(), len(x[counts > 1]), f"{x.sum():.1f}", bool(x.isnan().any())])
        read.append(x.topk(2).indices.flatten().bincount().tolist())

    assert sim.record_operations(step)["waits"].sum() == 6
    assert read == [[7, 1, 2, 3, 0, 1], 3, "1.0", False, [3, 3, 3, 3]]


def test_a_loop_on_unknown_values_is_refused(monkeypatch):
    def converge():
        while meta(3).norm() > 1e-6:
            pass

    monkeypatch.setattr(values, "_MOST_GUESSES", 20)
    with pytest.raises(InputError, match="give it a fixed number of rounds"):
        sim.record_operations(converge)


def test_the_peak_of_a_training_step_by_hand():
    """AdamW's state counts from the start, although this first step makes it at its end."""
    layer, unused, size = nn.Linear(1000, 1000, bias=False, device="meta"), meta(500), 4_000_000

    def peak_with(rows, **options):
        x, optimizer = meta(rows, 1000), torch.optim.AdamW(layer.parameters(), **options)

        def step():
            layer(x).relu_().sum().backward()
            optimizer.step()
            optimizer.zero_grad()

        return peak(step, resident=[unused]) - 2000

    assert peak_with(1) == pytest.approx(5 * size + 4000, abs=16)  # foreach keeps a root of the state
    assert peak_with(1, fused=True) == pytest.approx(4 * size + 8000, abs=16)
    assert peak_with(10_000) == pytest.approx(3 * size + 3 * 10 * size, abs=16)


def test_the_peak_is_what_torchs_allocator_reaches():
    def training(device):
        model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.LayerNorm(512), nn.Linear(512, 64)).to(device)
        x = torch.ones(2000, 64, device=device)
        return lambda: model(x).square().mean().backward(), 4 * (x.numel() + 2 * 64 * 512 + 3 * 512 + 64)

    step, resident = training("cpu")
    with profile(profile_memory=True, acc_events=True) as seen:
        step()
    events = [each for each in seen.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = torch.tensor([each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())])
    assert peak(training("meta")[0]) == pytest.approx(resident + changes.cumsum(0).max().item(), rel=0.02)


def test_checkpoints_trade_a_forward_pass_for_memory():
    blocks = [nn.Sequential(nn.Linear(8, 512), nn.GELU(), nn.Linear(512, 8)).to("meta") for _ in range(8)]

    def step(call):
        x = meta(4096, 8).requires_grad_()
        for block in blocks:
            x = call(block, x)
        x.sum().backward()

    plain, saving = partial(step, nn.Module.__call__), partial(step, partial(checkpoint, use_reentrant=True))
    assert totals(saving)[0] == pytest.approx(4 / 3 * totals(plain)[0])
    assert peak(saving) < peak(plain) / 4


def test_a_compiled_closure_over_plain_tensors_is_a_training_step():
    weight, x = meta(64, 64).requires_grad_(), meta(8, 64)
    optimizer, loss = torch.optim.SGD([weight]), torch.compile(lambda: (x @ weight).sum(), fullgraph=True)
    operations = sim.record_operations(lambda: optimizer.step(lambda: loss().backward()))
    assert operations.query("flops > 0")["phase"].tolist() == ["forward", "backward"]
    assert operations.attrs["gradient_bytes"] == operations.attrs["weight_bytes"] == 4 * 64 * 64


def test_a_warm_up_leaves_out_what_only_the_first_call_does():
    cache = {}

    def step():
        cache["table"] = cache["table"].neg_() if cache else meta(100).cos()

    assert kernels(step, warm_up=True)["operation"].tolist() == ["neg_"]


def test_a_config_alone_gives_the_checkpoints_weights(data):
    model = sim.weightless_model(data / "model-configs/Meta-Llama-3.1-70B.json")
    assert sum(each.numel() for each in model.parameters() if each.is_meta) == 70_553_706_496


def test_a_config_cannot_name_a_kernel_to_fetch():
    model = sim.weightless_model(SMALL | {"attn_implementation": "someone/kernel"})
    assert model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sim.record_operations(X), "a function that runs one step; got Tensor"),
        (
            lambda: sim.record_operations(X.neg, resident=["model"]),
            "modules, optimisers and tensors; got str",
        ),
        (lambda: sim.weightless_model({"model_type": "lama"}), "model_type is 'lama'"),
        (lambda: sim.weightless_model(SMALL, hidden_size="wide"), "cannot build this llama model"),
        (lambda: sim.weightless_model(SMALL, hiden_size=8), "Did you mean 'hidden_size'"),
        (lambda: sim.weightless_model("no-such-model"), "no-such-model"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(InputError, match=message):
        call()
