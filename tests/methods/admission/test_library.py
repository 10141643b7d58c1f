"""The oracle and the paper's policy, against closed forms, the whole linear programme and the Azure trace."""

import re

import numpy as np
import pytest
from scipy.optimize import linprog

from hwbed import InputError, sim
from hwbed.core.study import Context
from hwbed.methods.admission import fluid_oracle
from hwbed.methods.admission.oracle import certify
from hwbed.methods.admission.planning import bonus, confidence
from hwbed.methods.admission.saddle import Problem, Samples, solve
from hwbed.methods.admission.study.environments import Linear, Orthogonal
from hwbed.methods.admission.study.episode import LOST, Market, play
from hwbed.methods.admission.study.policies import LEARNER, ORACLE, make_policy, policy_names


def episode(name, market, seed=0, alpha=0.01, oracle=None, dwell=1, **options):
    policy = make_policy(name, market, oracle or market.oracle(), np.random.default_rng(seed), alpha, dwell)
    return play(policy, market, **options)


@pytest.mark.parametrize(
    ("budget", "value", "mixture", "price", "fixed"),
    [
        ((0.5, 0.5), 1, (0.5, 0.5), 0, 0.75),
        ((0.25, 0.25), 0.75, (0.5, 0.5), 1, 0.4375),
        ((0.1, 0.3), 0.64, (0.25, 0.75), 1.2, 0.51),
    ],
)
def test_orthogonal_resources(budget, value, mixture, price, fixed):
    oracle = Orthogonal(budget=budget).market(Context()).oracle()
    assert (oracle.value, oracle.fixed[oracle.best_fixed].value) == pytest.approx((value, fixed), abs=1e-6)
    assert (*oracle.mixture.values(), *oracle.prices) == pytest.approx((*mixture, price, price), abs=1e-3)
    assert oracle.certificate.holds


@pytest.fixture(scope="module")
def azure(data):
    return sim.read_trace(data / "traces/AzureLLMInferenceTrace_conv.csv")[:5000]


def test_the_azure_oracle(azure):
    market = Linear(noise=0).market(azure, Context())
    oracle = market.oracle()
    assert [*market.budget.values(), oracle.value] == pytest.approx([0.169013, 0.173267, 0.527169], abs=1e-6)
    assert [each.value for each in oracle.fixed.values()] == pytest.approx(
        [0.424660, 0.431040, 0.410736], abs=1e-6
    )
    assert (*oracle.mixture.values(), *oracle.prices) == pytest.approx(
        (0.459, 0.541, 0, 1.658, 1.218), abs=1e-3
    )


def test_the_noisy_azure_case_is_near_the_oracle(azure):
    ratios = []
    for seed in range(5):
        market = Linear().market(azure, Context(repeat=seed))
        played = episode(LEARNER, market, seed, oracle=(oracle := market.oracle()))
        ratios.append(played.rewards.mean() / oracle.value)
        assert played.spent.max() <= 1
    assert 0.93 <= np.mean(ratios) < 1


def whole_programme(samples, budget, bonuses, capacity=None, in_turn=False):
    """HiGHS, with a variable for each request's admission, at most its configuration's weight."""
    count, sizes = len(samples), [len(each.rewards) for each in samples]
    gains = np.concatenate([*(each.rewards / len(each.rewards) for each in samples), bonuses])
    use = np.vstack(
        [*(each.consumption / len(each.rewards) for each in samples), np.zeros((count, len(budget)))]
    ).T
    below = np.hstack([np.eye(sum(sizes)), -np.repeat(np.eye(count), sizes, axis=0)])
    limits, is_weight = np.append(budget, np.zeros(sum(sizes))), np.arange(len(gains)) >= sum(sizes)
    rows, owners = [use, below], np.repeat([*range(count), -1], [*sizes, count])
    for owner, resource in np.argwhere(np.isfinite(capacity)) if capacity is not None else ():
        rows.append(use[resource] * (owners == owner))
        rows[-1][sum(sizes) + owner] = -capacity[owner, resource] * in_turn
        limits = np.append(limits, capacity[owner, resource] * (not in_turn))
    return -linprog(-gains, np.vstack(rows), limits, [is_weight], [1]).fun


@pytest.mark.parametrize("seed", range(12))
def test_column_generation_equals_the_whole_programme(seed):
    """Odd seeds have whole numbers, which tie. Units far apart must not matter."""
    rng = np.random.default_rng(seed)
    count, resources = rng.integers(1, 5, 2)
    draw = (lambda *shape: rng.integers(0, 3, shape) * 1.0) if seed % 2 else lambda *shape: rng.random(shape)
    samples = [Samples(draw(n) - 0.1, draw(n, resources)) for n in rng.integers(1, 30, count)]
    budget, units, bonuses = (
        rng.uniform(0.02, 0.6, resources),
        10.0 ** rng.integers(-9, 12, resources),
        rng.random(count),
    )
    oracle = fluid_oracle({str(k): (r * 1e-6, a * units) for k, (r, a) in enumerate(samples)}, budget * units)
    assert oracle.certificate.holds
    assert oracle.value * 1e6 == pytest.approx(whole_programme(samples, budget, 0 * bonuses), rel=1e-7)
    plan = solve(Problem(samples, budget, bonuses)).plan
    value = certify(samples, budget, plan).lower + plan.mixture(count) @ bonuses
    assert value == pytest.approx(whole_programme(samples, budget, bonuses), rel=1e-7)
    scales, capacity = (
        rng.uniform(0.5, 2, (count, 1 + resources)),
        rng.choice([0.05, 0.2, np.inf], (count, resources)),
    )
    true = [Samples(r * own[0], a * own[1:]) for (r, a), own in zip(samples, scales, strict=True)]
    for in_turn in (False, True):
        value = solve(Problem(samples, budget, None, scales, capacity, in_turn)).value
        assert value == pytest.approx(whole_programme(true, budget, 0 * bonuses, capacity, in_turn), rel=1e-5)


def test_the_certificate_refuses_an_even_mixture_and_wrong_prices():
    market = Orthogonal().market(Context())
    samples, budget, plan = list(market.population.values()), np.array([0.1, 0.3]), market.oracle().plan
    even = tuple(
        each._replace(weight=each.weight / 2 / plan.mixture(2)[each.configuration]) for each in plan.columns
    )
    assert certify(samples, budget, plan._replace(columns=even)).overspent == pytest.approx(1, abs=1e-3)
    for wrong in (plan._replace(columns=even), plan._replace(prices=(1.2, 1.21))):
        assert not certify(samples, budget, wrong).holds


@pytest.mark.parametrize("huge", [1e9, 1e12, 1e19])
def test_one_huge_request_upsets_nothing(huge):
    oracle = fluid_oracle({"a": ([huge / 1000, 1, 2], [huge, 1, 1])}, [0.5])
    assert oracle.certificate.holds and oracle.value == pytest.approx(5 / 6)


def test_the_bonus():
    assert (value := confidence(np.array([0.1, 0.3]), 5000, 2, 2)) == pytest.approx(50.0613, abs=1e-4)
    assert bonus(np.array([100, 1e-9]), 0.1, 2, value) == pytest.approx([0.141508, 20], abs=1e-6)


@pytest.mark.parametrize("name", [LEARNER, ORACLE])
def test_tied_rewards_still_admit(name):
    uses = np.broadcast_to(np.eye(2)[:, None], (2, 4000, 2))
    population = {str(k): Samples(np.ones(1), uses[k, :1]) for k in range(2)}
    market = Market(population, {"a": 0.25, "b": 0.25}, np.ones((2, 4000)), uses)
    assert (market.oracle().value, *market.oracle().prices) == pytest.approx((0.5, 1, 1))
    played = episode(name, market)
    assert played.rewards.mean() > 0.9 * 0.5
    assert played.spent[2000] == pytest.approx([0.5, 0.5], abs=0.08)  # evenly, not all at first


@pytest.mark.parametrize("name", policy_names(["c1", "c2"]), ids=ascii)
@pytest.mark.parametrize("horizon", [1, 3, 300])
def test_no_policy_exceeds_its_budget(name, horizon):
    played = episode(name, Orthogonal(budget=(0.02, 0.4), horizon=horizon).market(Context()))
    assert played.spent.max() <= 1 and (horizon < 300 or played.accepted.any())


def test_regret_less_luck_has_the_mean_of_regret_and_less_spread():
    oracle, pairs = Orthogonal().market(Context()).oracle(), []
    for seed in range(150):
        played = episode("random", Orthogonal(horizon=200).market(Context(seed)), seed, oracle=oracle)
        pairs.append((200 * 0.64 - played.rewards.sum(), played.regret(oracle)))
    plain, adjusted = np.transpose(pairs)
    assert abs(np.mean(plain - adjusted)) < 3 * np.std(plain - adjusted) / 150**0.5
    assert adjusted.min() >= 0 and plain.mean() > 20


def test_a_switch_loses_the_periods_until_it_is_ready():
    market = Orthogonal(horizon=3000).market(Context())
    played = episode(LEARNER, market, alpha=0.1, dwell=320, ready_at=np.arange(3000) + 7)
    assert 2 < played.switches < 12 and np.count_nonzero(played.chosen == LOST) == 7 * played.switches
    assert not played.accepted[played.chosen == LOST].any() and played.rewards.mean() > 0.51


@pytest.mark.parametrize(
    ("requests", "budget", "message"),
    [
        ({"a": [1, 2, 3]}, [1], "(rewards, consumption)"),
        ({}, [1], "at least one"),
        ({"a": ([1, np.nan], [1, 1])}, [1], "rewards of a[1]: must be finite"),
        ({"a": ([1], [[-1]])}, [1], "consumption of a[0, 0]"),
        ({"a": ([1], [[1]])}, [1, 1], "consumption [n, 2]"),
    ],
)
def test_bad_requests(requests, budget, message):
    with pytest.raises(InputError, match=re.escape(message)):
        fluid_oracle(requests, budget)
