"""PEARL's guarantee: the accounting, the samplers, and the audit on neighbouring corpora."""

import math
import random

import dp_accounting
import numpy as np
import pytest
import torch
from dp_accounting.pld import privacy_loss_distribution
from pearl_parts import (
    ADDED,
    CORPUS,
    MEASURE_REFILLS,
    QUESTION,
    REFILL_ALL,
    TOKENIZER,
    Logged,
    Script,
    logged,
    private,
    sharp_model,
)
from scipy import special, stats

from hwbed.methods.pearl import accounting, mechanism, rag, retrieval
from hwbed.methods.pearl.groups import Groups, tally
from hwbed.methods.pearl.mechanism import Plan, Step, respond
from hwbed.methods.pearl.noise import Noise
from hwbed.methods.pearl.prompts import TEMPLATE, Prompt
from hwbed.methods.pearl.retrieval import Index
from hwbed.methods.pearl.study.audit import MOST_SHARE, audit

model = pytest.fixture(sharp_model, scope="module", name="model")


@pytest.mark.parametrize(("epsilon", "rho"), [(1, 0.020820), (3, 0.173483), (8, 1.049136), (5.298526, 0.5)])
def test_epsilon_and_rho_convert_both_ways(epsilon, rho):
    assert accounting.rho_of(epsilon, 1e-5) == pytest.approx(rho, abs=1e-6)
    assert accounting.epsilon_of(rho, 1e-5) == pytest.approx(epsilon, abs=2e-5)


def test_the_worked_example_is_what_an_answer_uses():
    plan = Plan(accounting.rho_of(8, 1e-5), 16, 8)
    _, noise = logged(Script(["A", ".", " B", "."], [2]), plan)
    assert accounting.token_epsilon(noise.tokens[0][1]) == pytest.approx(0.561018, abs=1e-6)
    assert 2 / noise.tokens[0][0].max() == pytest.approx(0.222809, abs=1e-6)  # τ
    assert noise.sigmas == [pytest.approx(0.19296, abs=1e-5)]


@pytest.mark.parametrize(
    ("epsilon", "shards", "ceiling"), [(8, 8, 0.00019), (8, 32, 0.13867), (8, 64, 0.99922), (3, 64, 0.02924)]
)
def test_the_ceiling_is_reached_when_every_shard_is_sure(epsilon, shards, ceiling):
    rho = Plan(accounting.rho_of(epsilon, 1e-5), 16, 8).token_rho
    assert accounting.best_token_probability(49_152, shards, rho) == pytest.approx(ceiling, abs=1e-4, rel=0)
    logits, noise = torch.zeros(2, 49_152), Logged(rho)
    logits[1, 7] = 30
    noise.choose(tally(logits, torch.tensor([0, shards])).utility, 8 / shards, rho)
    expected = accounting.best_token_probability(49_152, shards, rho)
    assert special.softmax(noise.tokens[0][0])[7] == pytest.approx(expected)


class Flipped(Script):
    """The worst neighbour: one shard's vote and gap go from one end to the other, beyond the clips."""

    def __init__(self, flipped):
        super().__init__([" a.", " b."], [[-9 if flipped else 9] + [1] * 7], shards=8)
        logits = torch.tensor([[-99.0, 9, -9], [-99, -9, 9]])[[0, flipped, *[0] * 3, *[1] * 4]]
        self.utility = tally(logits, torch.tensor([0] + [1] * 8)).utility
        self.ends = frozenset()

    def after(self, prefix):
        return Step(self.utility, super().after(prefix).drops)


@pytest.mark.parametrize("thresholds", [REFILL_ALL, MEASURE_REFILLS])
def test_the_worst_neighbour_loses_exactly_what_each_release_is_charged(thresholds):
    plan = Plan(accounting.rho_of(8, 1e-5), 6, 2)
    first, second = (lambda noise, f=f: respond(Flipped(f), plan, thresholds, noise) for f in (0, 1))
    found = audit(first, second, plan.rho, seed=0)
    assert found.releases > 10
    assert (found.worst_share, found.rho) == pytest.approx((1, plan.rho))


@pytest.mark.parametrize(("epsilon", "thresholds", "measured"), [(1, REFILL_ALL, 0), (8, MEASURE_REFILLS, 6)])
def test_dp_accounting_finds_no_more_than_the_stated_epsilon(epsilon, thresholds, measured):
    plan = Plan(accounting.rho_of(epsilon, 1e-5), 6, 2)
    _, noise = logged(Flipped(0), plan, thresholds)
    assert (len(noise.sigmas), noise.spent) == (1 + measured, pytest.approx(plan.rho))
    # One shard of 8 moves a gap by 4/8. The draft's six gaps are released together, and each refill's alone.
    moves = [4 * math.sqrt(6) / 8] + [4 / 8] * measured
    renyi = dp_accounting.rdp.RdpAccountant()
    exact = privacy_loss_distribution.identity(value_discretization_interval=1e-3)
    for multiplier in np.divide(noise.sigmas, moves):
        renyi.compose(dp_accounting.GaussianDpEvent(multiplier))
        exact = exact.compose(
            privacy_loss_distribution.from_gaussian_mechanism(multiplier, value_discretization_interval=1e-3)
        )
    # The exact losses of the sampler's own temperatures, between two tokens that are tied on average.
    for logits, rho in noise.tokens:
        renyi.compose(dp_accounting.ZCDpEvent(rho))
        spread = np.ptp(logits) / np.ptp(Flipped(0).utility) * np.ptp(Flipped(0).utility - Flipped(1).utility)
        sides = (dict(enumerate(special.log_softmax([sign * spread / 2, 0]))) for sign in (1, -1))
        exact = exact.compose(
            privacy_loss_distribution.from_two_probability_mass_functions(
                *sides, value_discretization_interval=1e-3
            )
        )
    assert 0.65 * epsilon < exact.get_epsilon_for_delta(1e-5) < renyi.get_epsilon(1e-5) < epsilon


def test_the_samplers_have_their_distributions():
    noise, utility = Noise(math.inf, random.Random(0)), np.array([0, 1, 2, -1.0])
    counts = np.bincount([noise.choose(utility, 2, 0.5) for _ in range(4000)])  # ε₀ = 2, so τ = 1
    assert stats.chisquare(counts, 4000 * special.softmax(utility)).pvalue > 0.01
    assert stats.kstest(noise.measure(np.full(4000, 5.0), 3, 0.5), stats.norm(5, 3).cdf).pvalue > 0.01


def test_the_filter_refuses_a_release_past_its_cap():
    noise = Noise(1.0)
    noise.measure(np.zeros(1), 1, 0.6)
    with pytest.raises(RuntimeError, match="cap"):
        noise.choose(np.zeros(2), 1, 0.6)


def audited(model, monkeypatch, without=CORPUS, added=(ADDED, *CORPUS), **options):
    """Audit `PrivateRag.ask` itself, by handing it the audit's noise."""

    def asking(documents):
        def ask(noise):
            monkeypatch.setattr(rag, "Noise", lambda cap: noise)
            return private(model, documents, **options).ask(QUESTION, epsilon=8, max_tokens=6)

        return ask

    return audit(asking(without), asking(added), accounting.rho_of(8, 1e-5), seed=1)


@pytest.mark.parametrize("without", [CORPUS, ["w50"]], ids=["replaces a passage", "fills an empty shard"])
def test_neighbouring_corpora_stay_within_the_budget(model, monkeypatch, without):
    found = audited(model, monkeypatch, without, [ADDED, *without])
    assert 0.3 < found.worst_share <= MOST_SHARE


def ranked(index, question):
    passages = {tokens: text for _, each in index._documents for tokens, text in each.items()}
    return sorted(passages, key=lambda tokens: (index._score(question, passages[tokens]), tokens))[::-1]


def global_top_k(self, question, shards):
    return (ranked(self, question)[:2] * 4)[:8]


def grouped_by_rank(self, question, shards):
    best = ranked(self, question)
    return [best[place][1:] + best[place + 1][1:] for place in range(0, 16, 2)]


def ids_by_position(documents):
    return ((f"line {place}", text) for place, text in enumerate(documents))


def unnoised_gaps(groups, sentences, rho, noise):
    return mechanism.raw_gaps(groups, sentences)


def budget_from_raw_gaps(groups, prefix, most, rho, noise, sample=mechanism._sentences):
    return sample(groups, prefix, most, rho / (1 + abs(groups.after(prefix).drops.mean())), noise)


def top_k_tokens(self, utility, spread, rho, choose=Noise.choose):
    return choose(self, np.where(utility >= np.sort(utility)[-5], utility, -1e9), spread, rho)


def one_sided_sensitivity(self, utility, spread, rho, choose=Noise.choose):
    return choose(self, utility, spread / 2, rho)


@pytest.mark.parametrize(
    ("owner", "name", "leak"),
    [
        (Index, "retrieve", global_top_k),
        (Index, "retrieve", grouped_by_rank),
        (retrieval, "identified", ids_by_position),
        (mechanism, "noisy_gaps", unnoised_gaps),
        (mechanism, "_sentences", budget_from_raw_gaps),
        (Noise, "choose", top_k_tokens),
        (Noise, "choose", one_sided_sensitivity),
    ],
)
def test_the_audit_catches_a_planted_leak(model, monkeypatch, owner, name, leak):
    monkeypatch.setattr(owner, name, leak)
    assert audited(model, monkeypatch).worst_share > 1.5


def test_a_document_changes_no_bit_of_another_shards_logits(model):
    prompt = Prompt.of(TOKENIZER, TEMPLATE, QUESTION)
    one, other = (Groups(model, TOKENIZER, prompt, [(5, 6), (7,), last], 40) for last in ((), (9,) * 40))
    for groups in (one, other):
        groups.after((3, 4))
    assert one._decoder._mask.shape == other._decoder._mask.shape
    assert torch.equal(one._decoder.logits[:3], other._decoder.logits[:3])
    assert not torch.equal(one._decoder.logits[3], other._decoder.logits[3])


def test_logits_that_are_not_finite_stay_in_bounds():
    logits = torch.tensor([[0, 1.0], [math.nan, math.nan], [math.inf, -math.inf], [math.inf, math.nan]])
    step = tally(logits, torch.tensor([0, 1, 1, 1]))
    assert step.utility == pytest.approx([2, -2 / 3])
    assert np.isfinite(step.drops).all()
