"""Trust Region Masking as a library: the bounds, the mask, the loss and the mismatch of two models."""

import copy
import itertools
import math
from dataclasses import astuple

import ml_dtypes
import numpy as np
import pytest
import tiny_models
import torch
from scipy.stats import entropy
from torch.distributions import Categorical, kl_divergence
from torch.utils._python_dispatch import TorchDispatchMode

from hwbed import InputError, emu
from hwbed.methods import trm
from hwbed.methods.trm.rollouts import Sampler, round_weights
from hwbed.methods.trm.study.enumeration import enumerate_pair, random_pairs

NAN, INF = math.nan, math.inf
WIDE = trm.TrustRegion(max_kl=1e6)
PROMPTS = [[5, 9, 3, 7], [11], [4, 4]]


def exactly(value):
    return pytest.approx(value, abs=1e-6)


def independent(first, length):
    return [np.tile([first, 1 - first], (2**level, 1)) for level in range(length)]


def batch(dtype=torch.float32, vocabulary=11):
    """Four responses; the second and the last stray far. The third has a gap, as for a tool's output."""
    draw = torch.Generator().manual_seed(0)
    old, noise = torch.randn(2, 4, 5, vocabulary, generator=draw)
    new = old + noise * torch.tensor([0.05, 2, 0.05, 2])[:, None, None]
    mask = torch.tensor([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 0]])
    return new.to(dtype), old.to(dtype), torch.randint(vocabulary, (4, 5), generator=draw), mask


def loss_and_gradient(new, old, tokens, mask, advantages, **options):
    new = new.clone().requires_grad_()
    log_probs = trm.token_log_probs(new, tokens, mask), trm.token_log_probs(old, tokens, mask)
    loss, verdict = trm.trm_loss(*log_probs, advantages, mask, kl=trm.token_kl(new, old, mask), **options)
    loss.backward()
    return loss.item(), new.grad, verdict


def test_the_papers_example_of_the_bounds():
    bounds = trm.error_bounds(4096, 1e-4, sequence_kl=0.01)
    assert astuple(bounds) == exactly((1677.312, 34.952533, 8.192))
    assert bounds.tightest == bounds.mixed
    unknown = trm.error_bounds(4096, 1e-4)
    assert unknown.mixed == pytest.approx(1.5 * unknown.pinsker_marginal)


def test_two_binary_tokens_by_hand():
    pair, rewards = enumerate_pair(independent(0.5, 2), independent(0.6, 2)), np.array([1.0, 0, 0, 0])
    found = [each @ rewards for each in (pair.rollout, pair.trained, pair.surrogate)]
    assert [*found, pair.error(rewards), pair.max_kl] == exactly([0.25, 0.36, 0.1, 0.01, 0.020411])
    bounds = trm.error_bounds(2, pair.max_kl, sequence_kl=pair.sequence_kl)
    assert astuple(bounds) == exactly((0.040822, 0.076975, 0.115462))


def test_enumeration_against_a_search_of_every_reward():
    rng = np.random.default_rng(0)
    old, new = ([rng.dirichlet([1, 1], 2**level) for level in range(3)] for _ in range(2))
    paths = [(y[0], y[0] * 2 + y[1], y[0] * 4 + y[1] * 2 + y[2]) for y in itertools.product((0, 1), repeat=3)]
    mu, pi = (np.array([[p[t].flat[y[t]] for t in range(3)] for y in paths]) for p in (old, new))
    errors = []
    for rewards in map(np.array, itertools.product((0, 1), repeat=8)):
        before = mu.prod(1) @ rewards
        errors.append(pi.prod(1) @ rewards - before - mu.prod(1) @ ((rewards - before) * (pi / mu).sum(1)))
    pair = enumerate_pair(old, new)
    assert pair.worst_error == pytest.approx(np.abs(errors).max())
    assert pair.sequence_kl == pytest.approx(entropy(mu.prod(1), pi.prod(1)))
    assert pair.max_kl == pytest.approx(entropy(np.vstack(old), np.vstack(new), axis=1).max())


def test_no_bound_is_violated_on_1000_pairs_with_their_worst_rewards():
    pairs = random_pairs(1000, 6, np.random.default_rng(0))
    assert len(pairs) == 1000
    for name in ("classical", "pinsker_marginal", "mixed"):
        assert 0.15 < (pairs["worst_error"] / pairs[name]).max() <= 1  # Near enough for a slip to show.


def test_the_kl_of_a_routing_flip():
    old, new = torch.tensor([[[[0.9, 0.1]]], [[[0.001, 0.999]]]], dtype=torch.float64).log()
    assert trm.token_kl(new, old, torch.ones(1, 1)).item() == exactly(5.891997)


def test_the_sampled_estimators():
    new = torch.tensor([[0.1], [0.001]], dtype=torch.float64).log()
    verdict = trm.sequence_mask(new, new.flip(0), torch.ones(2, 1))
    assert verdict.max_kl.tolist() == exactly([10.603796, 10.603796])
    assert verdict.mean_kl.tolist() == exactly([94.394830, 3.615170])


@pytest.mark.parametrize(
    ("region", "expected"), [("max", [0, 1, 1, 1]), ("mean", [1, 0, 0, 0]), ("combined", [1, 0, 1, 0])]
)
def test_a_spike_and_a_drift_fail_different_regions(region, expected):
    kl, zeros, mask = torch.zeros(4, 100), torch.zeros(4, 100), torch.ones(4, 100)
    kl[0, 7], kl[1], kl[2], kl[3, 0], mask[3, 1:] = 0.06, 0.01, 0.0015, 0.01, 0  # Padding dilutes no mean.
    verdict = trm.sequence_mask(zeros, zeros, mask, region=region, kl=kl)
    assert verdict.accepted.tolist() == expected
    assert verdict.acceptance == sum(expected) / 4


@pytest.mark.parametrize("exact", [True, False])
def test_the_default_learns_from_long_bfloat16_rollouts_and_rejects_real_faults(exact):
    draw = torch.Generator().manual_seed(0)
    new = 3 * torch.randn(6, 512, 40, generator=draw) - 150  # GPT-2's logits are this far below zero.
    old = new.bfloat16().float()
    old[4] = old[4].roll(1, 0)  # off by one position
    tokens = torch.multinomial(old.softmax(-1).flatten(0, 1), 1, generator=draw).view(6, 512)
    old[5, 9, tokens[5, 9]] += 20  # one token on which the policies are opposed
    new[5, 9, tokens[5, 9]] -= 20
    mask = torch.ones(6, 512)
    sampled = [trm.token_log_probs(each, tokens, mask) for each in (new.requires_grad_(), old)]
    kl = trm.token_kl(new, old, mask) if exact else None
    loss, verdict = trm.trm_loss(*sampled, torch.ones(6), mask, kl=kl)
    loss.backward()
    assert verdict.accepted.tolist() == new.grad.flatten(1).any(1).tolist() == [True] * 4 + [False] * 2
    assert torch.equal(trm.sequence_mask(*sampled, mask, kl=kl).accepted, verdict.accepted)
    assert trm.sequence_mask(*sampled, mask, kl=kl, region="max").acceptance == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_chunked_logits_agree_with_torch_distributions(dtype, monkeypatch):
    monkeypatch.setattr("hwbed.methods.trm.logits.CHUNK_VALUES", 33)
    new, old, tokens, mask = batch(dtype)
    old[..., 3] = -INF  # as after top-k
    before = old.clone()
    wide = new.double().requires_grad_()
    trained, rollout = Categorical(logits=wide / 0.7), Categorical(logits=old.double() / 0.7)
    kl = trm.token_kl(new.requires_grad_(), old, mask, temperature=0.7)
    log_probs = trm.token_log_probs(new, tokens, mask, temperature=0.7)
    assert kl.dtype == log_probs.dtype == torch.float32 and not kl.requires_grad
    torch.testing.assert_close(kl, (kl_divergence(rollout, trained) * mask).float())
    torch.testing.assert_close(log_probs, (trained.log_prob(tokens) * mask).float())
    weights = torch.linspace(-1, 2, 20).view(4, 5)
    log_probs.backward(weights)
    trained.log_prob(tokens).backward(weights.double() * mask)
    torch.testing.assert_close(new.grad, wide.grad.to(dtype))
    assert torch.equal(old, before)


def test_no_float32_copy_of_the_logits_is_made(monkeypatch):
    sizes = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            made = operation(*args, **kwargs or {})
            if getattr(made, "dtype", None) == torch.float32:
                sizes.append(made.numel())
            return made

    monkeypatch.setattr("hwbed.methods.trm.logits.CHUNK_VALUES", 2000)
    inputs = batch(torch.bfloat16, vocabulary=1000)
    with Watch():
        loss_and_gradient(*inputs, torch.ones(4))
    assert max(sizes) == 2000


@pytest.mark.parametrize(("per", "count"), [("response", 4), ("token", 11)])
def test_the_loss_counts_rejected_responses_in_its_divisor(per, count):
    new, old, tokens, mask = batch(torch.float64)  # The terms nearly cancel, past what float32 can check.
    advantages = torch.tensor([1.0, 5, -2, 3], dtype=torch.float64)
    loss, gradient, verdict = loss_and_gradient(new, old, tokens, mask, advantages, per=per)
    new.requires_grad_()
    expected = -sum(
        advantages[i] * new[i, t].softmax(0)[tokens[i, t]] / old[i, t].softmax(0)[tokens[i, t]]
        for i, t in mask.nonzero().tolist()
        if i in (0, 2)
    )
    (expected / count).backward()
    assert verdict.accepted.tolist() == [True, False, True, False]
    assert loss == pytest.approx(expected.item() / count)
    torch.testing.assert_close(gradient, new.grad)
    for shaped in (advantages[:, None], advantages[:, None].repeat(1, 5)):
        assert loss_and_gradient(new.detach(), old, tokens, mask, shaped, per=per)[0] == loss


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("junk", [NAN, -INF, INF])
def test_padding_changes_nothing(junk, dtype):
    new, old, tokens, mask = batch(dtype)
    advantages, padding = torch.ones(4, 5), mask == 0
    clean = loss_and_gradient(new, old, tokens, mask, advantages)
    sampled = [trm.token_log_probs(each, tokens, mask).to(dtype) for each in (new, old)]
    clean_sampled = trm.trm_loss(*sampled, advantages, mask, region=WIDE)[0]
    for each in (new, old, advantages, *sampled):
        each[padding] = junk
    dirty = loss_and_gradient(new, old, tokens.masked_fill(padding, -100), mask.float(), advantages)
    assert dirty[0] == clean[0] != 0 and torch.equal(dirty[1], clean[1])
    loss, _ = trm.trm_loss(sampled[0].requires_grad_(), sampled[1], advantages, mask, region=WIDE)
    loss.backward()
    assert loss == clean_sampled and torch.equal(sampled[0].grad != 0, ~padding)


def test_a_batch_that_is_all_rejected_has_a_zero_gradient():
    new = torch.tensor([[-INF, -1], [-0.1, -1], [-3, -1]], requires_grad=True)
    old = torch.tensor([[-1, -1], [-9999.0, -1], [-1, -1]])
    for mask in (torch.ones(3, 2), torch.zeros(3, 2)):
        loss, verdict = trm.trm_loss(new, old, torch.ones(3), mask, region="combined")
        assert loss == 0 == verdict.acceptance and not verdict.mean_kl.isnan().any()
        assert torch.equal(torch.autograd.grad(loss, new)[0], torch.zeros(3, 2))


def test_a_token_that_the_trainer_rules_out_rejects_its_response():
    new, old, tokens, mask = batch()
    new[0, 0, tokens[0, 0]] = -INF
    _, gradient, verdict = loss_and_gradient(new, old, tokens, mask, torch.ones(4), region=WIDE)
    assert verdict.max_kl[0] == INF and verdict.acceptance == 0.75
    assert gradient.isfinite().all() and not gradient[0].any()


def test_rows_of_padding_are_not_responses():
    zeros, mask = torch.zeros(2, 3), torch.tensor([[1, 1, 0], [0, 0, 0]])
    loss, verdict = trm.trm_loss(zeros, zeros, torch.ones(2), mask)
    assert (loss, verdict.acceptance, verdict.accepted.tolist()) == (-2, 1, [True, False])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"log_probs": torch.tensor([[0, 0, 0], [0, 0, NAN]])}, "log_probs is NaN at response 1, token 2"),
        ({"log_probs": torch.ones(2, 3)}, "not logits"),
        ({"log_probs": torch.zeros(2, 3, 7)}, r"must be \[2, 3\]"),
        ({"log_probs": np.zeros((2, 3))}, "torch tensor"),
        ({"log_probs": torch.zeros(2, 3, device="meta")}, "is on meta"),
        ({"rollout_log_probs": torch.full((2, 3), -INF)}, "cannot have sampled"),
        ({"advantages": torch.ones(3)}, "advantages must be"),
        ({"advantages": torch.tensor([1, NAN])}, "advantages is NaN"),
        ({"advantages": torch.tensor([1, INF])}, "advantages is infinite"),
        ({"response_mask": torch.ones(0, 3)}, "not empty"),
        ({"response_mask": torch.full((2, 3), 0.5)}, "neither 0 nor 1"),
        ({"kl": -torch.ones(2, 3)}, "kl is negative"),
        ({"region": "maxi"}, "Did you mean 'max'"),
        ({"region": 0.05}, "or a TrustRegion"),
        ({"per": "tokens"}, "Did you mean 'token'"),
    ],
)
def test_bad_tensors_are_named(change, message):
    good = dict.fromkeys(("log_probs", "rollout_log_probs"), torch.zeros(2, 3))
    with pytest.raises(InputError, match=message):
        trm.trm_loss(**good | {"advantages": torch.ones(2), "response_mask": torch.ones(2, 3)} | change)


def test_bad_logits_and_numbers_are_named():
    new, old, tokens, mask = batch()
    spoiled = new.clone()
    spoiled[1, 2, 6] = NAN
    for call, message in [
        (lambda: trm.token_kl(spoiled, old, mask), "^logits hold NaN.* response 1, token 2"),
        (lambda: trm.token_kl(new, spoiled.nan_to_num(INF), mask), "^rollout_logits hold"),
        (lambda: trm.token_kl(new, old[..., :9], mask), "vocabulary of 11"),
        (lambda: trm.token_kl(new, old, mask, temperature=0), "temperature"),
        (lambda: trm.token_log_probs(spoiled, tokens, mask), "logits hold NaN"),
        (lambda: trm.token_log_probs(new, tokens + 11, mask), "outside 0 to 10"),
        (lambda: trm.token_log_probs(new, tokens.float(), mask), "integer ids"),
        (trm.TrustRegion, "needs max_kl"),
        (lambda: trm.TrustRegion(mean_kl=NAN), "mean_kl must be"),
        (lambda: trm.error_bounds(2.5, 0.1), "length must be"),
        (lambda: trm.error_bounds(2, -0.1), "max_kl must be"),
        (lambda: trm.error_bounds(2, 0.1, sequence_kl=0.3), "cannot exceed"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def alone(model, prompt, response):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + response.tolist()])).logits[0, len(prompt) - 1 : -1]
    return Categorical(logits=logits / 0.8)


def test_mismatch_agrees_with_scoring_each_response_alone(monkeypatch):
    monkeypatch.setattr("hwbed.methods.trm.mismatch._SPAN", 4)
    model = tiny_models.llama(num_hidden_layers=1)
    rollout = copy.deepcopy(model)
    emu.quantize_model(rollout, "nvfp4", backend="numpy")
    options = {"new_tokens": 10, "temperature": 0.8, "stop_tokens": range(6), "batch_size": 2}
    found = trm.measure_mismatch(model, rollout, PROMPTS, **options)
    lengths, kls = found.response_mask.sum(1).tolist(), []
    assert min(lengths) < max(lengths) > 4
    for row, (prompt, length) in enumerate(zip(PROMPTS, lengths, strict=True)):
        response = found.tokens[row, :length]
        assert (response[:-1] >= 6).all() and (length == 10 or response[-1] < 6)
        new, old = alone(model, prompt, response), alone(rollout, prompt, response)
        kls.append(kl_divergence(old, new))
        torch.testing.assert_close(found.kl[row, :length], kls[-1])
        torch.testing.assert_close(found.log_probs[row, :length], new.log_prob(response))
        torch.testing.assert_close(found.rollout_log_probs[row, :length], old.log_prob(response))
    peaks = sorted(float(kl[:4].max()) for kl in kls)
    table = found.by_length(regions={"mine": trm.TrustRegion(max_kl=peaks[1] + 1e-5)}).set_index("length")
    assert list(table.index) == [1, 2, 4, 8, 10]
    assert table.loc[4, "accepted_mine"] == 2 / 3
    assert table.loc[4, "classical"] == pytest.approx(12 * peaks[2], rel=1e-3)
    assert table.loc[10, "mean_kl"] == pytest.approx(torch.cat(kls).mean().item(), rel=1e-3)
    with pytest.raises(InputError, match="at most 10 tokens"):
        found.by_length([11])


def test_mismatch_turns_dropout_off_and_leaves_the_model_as_it_was():
    model = tiny_models.gpt2().train()
    model.transformer.drop.eval()
    modes = [module.training for module in model.modules()]
    assert trm.measure_mismatch(model, model, PROMPTS, new_tokens=3).kl.max() < 1e-5
    assert [module.training for module in model.modules()] == modes
    for prompts, message in [
        ([], "no prompts"),
        (["hi"], "token ids"),
        ([[64]], "below 64"),
        ([[]], "one or"),
    ]:
        with pytest.raises(InputError, match=message):
            trm.measure_mismatch(model, model, prompts)
    with pytest.raises(InputError, match="reads 1,024"):
        trm.measure_mismatch(model, model, PROMPTS, new_tokens=1024)
    with pytest.raises(InputError, match="causal language model"):
        trm.measure_mismatch(model, torch.nn.Linear(2, 2), PROMPTS)


def test_sampled_responses_rescore_to_their_own_log_probabilities():
    model = tiny_models.llama(num_hidden_layers=1)
    responses = Sampler(6, range(12), torch.Generator().manual_seed(0)).sample(model, PROMPTS * 2, 4)[1:]
    assert not responses.mask.all()
    rescored = trm.token_log_probs(responses.logits(model), responses.tokens, responses.mask)
    torch.testing.assert_close(rescored, responses.log_probs)


@pytest.mark.parametrize(("format", "largest"), [("int8", 127), ("fp8", 448)])
def test_eight_bit_rollouts_have_a_scale_for_each_output(format, largest):
    model = tiny_models.gpt2()
    weight, head = model.transformer.h[0].mlp.c_fc.weight.detach(), model.lm_head.weight.clone()
    scale = weight.abs().amax(0).numpy() / largest  # GPT-2 stores [inputs, outputs].
    steps = weight.numpy() / scale
    rounded = np.rint(steps) if format == "int8" else steps.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    round_weights(model, format)
    np.testing.assert_allclose(weight, rounded * scale, rtol=1e-6)
    assert torch.equal(model.lm_head.weight, head)
