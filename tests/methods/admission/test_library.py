"""The oracle and the gate, against closed forms, the whole linear programme and the Azure trace."""

import json
import re

import numpy as np
import pytest
from scipy.optimize import linprog

from hwbed import InputError, sim
from hwbed.core.study import Context
from hwbed.methods.admission import Gate, fluid_oracle
from hwbed.methods.admission.gate import bonus, confidence
from hwbed.methods.admission.oracle import certify
from hwbed.methods.admission.saddle import Samples, solve
from hwbed.methods.admission.study.environments import Linear, Orthogonal
from hwbed.methods.admission.study.episode import (
    LEARNER,
    LOST,
    ORACLE,
    Market,
    make_policy,
    play,
    policy_names,
)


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


def test_the_noisy_azure_case_over_twenty_seeds(azure):
    ratios = []
    for seed in range(20):
        market = Linear().market(azure, Context(repeat=seed))
        played = episode(LEARNER, market, seed, oracle=(oracle := market.oracle()))
        ratios.append(played.rewards.mean() / oracle.value)
        assert played.spent.max() <= 1
    assert 0.93 <= np.mean(ratios) < 1


def whole_programme(samples, budget, bonuses):
    """A variable for each request's admission, at most its configuration's weight."""
    count, sizes = len(samples), [len(each.rewards) for each in samples]
    gains = np.concatenate([*(each.rewards / len(each.rewards) for each in samples), bonuses])
    use = np.vstack(
        [*(each.consumption / len(each.rewards) for each in samples), np.zeros((count, len(budget)))]
    ).T
    below = np.hstack([np.eye(sum(sizes)), -np.repeat(np.eye(count), sizes, axis=0)])
    limits, is_weight = np.append(budget, np.zeros(sum(sizes))), np.arange(len(gains)) >= sum(sizes)
    return -linprog(-gains, np.vstack([use, below]), limits, [is_weight], [1]).fun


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
    plan = solve(samples, budget, bonus=bonuses)
    value = certify(samples, budget, plan).lower + plan.mixture(count) @ bonuses
    assert value == pytest.approx(whole_programme(samples, budget, bonuses), rel=1e-7)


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
    gate = chosen()
    assert not gate.offer(1, [huge, 0])
    assert sum(accepted for _, accepted in drive(gate, range(299))) > 60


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


def new_gate(**changes):
    terms = {
        "configurations": ["a", "b"],
        "budget": [30, 90],
        "horizon": 300,
        "most_reward": 2,
        "most_consumption": 1,
    }
    return Gate(**terms | changes)


def drive(gate, periods):
    decisions = []
    for period in periods:
        name, reward = gate.choose(), 2 * np.random.default_rng(period).random()
        decisions.append((name, gate.offer(reward, [name == "a", name == "b"], at_most=[1, 1])))
        if decisions[-1][1]:
            gate.refund([name == "b", name == "a"])
    return decisions


def test_each_configuration_is_sampled_before_any_is_admitted():
    gate = new_gate(budget=[1e9, 1e9])
    assert drive(gate, range(3))[:2] == [("a", False), ("b", False)] and gate.remaining != (1e9, 1e9)


@pytest.mark.parametrize("dwell", [1, 40])
@pytest.mark.parametrize("stop", [0, 1, 101])
def test_a_restored_gate_goes_on_exactly(tmp_path, stop, dwell):
    whole, part = new_gate(dwell=dwell), new_gate(dwell=dwell)
    decisions = drive(whole, range(300))
    drive(part, range(stop))
    part.choose()
    part.save(tmp_path / "gate.json")
    restored = Gate.load(tmp_path / "gate.json")
    assert drive(restored, range(stop, 300)) == decisions[stop:]
    assert (restored.remaining, restored.prices, restored.mixture) == (
        whole.remaining,
        whole.prices,
        whole.mixture,
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "Upgrade"),
        ({"observed": [[1], []]}, "damaged"),
        ({"random": {}}, "damaged"),
        ({"remaining": [1]}, "damaged"),
        ({"remaining": [1, 1e6]}, "damaged"),
    ],
)
def test_a_damaged_or_newer_gate_is_refused(tmp_path, changes, message):
    new_gate().save(path := tmp_path / "gate.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(InputError, match=message):
        Gate.load(path)


def chosen(**changes):
    (gate := new_gate(**changes)).choose()
    return gate


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: new_gate(budget=[1, -2]), "budget[1]: must be above zero; got -2"),
        (lambda: new_gate(budget={"gpu": 1}), "expected a list"),
        (lambda: new_gate(most_consumption=[1, 2, 3]), "a number for each resource"),
        (lambda: new_gate(configurations=["a", "a"]), "a is listed twice"),
        (lambda: new_gate(configurations="ab"), "expected a list"),
        (lambda: new_gate(horizon=0), "horizon"),
        (lambda: new_gate(alpha=-1), "alpha"),
        (lambda: new_gate().offer(1, [1, 1]), "call choose()"),
        (lambda: new_gate().refund([1, 0]), "more than `at_most`"),
        (lambda: new_gate().save("no/such/folder"), "cannot write"),
        (lambda: chosen().offer(float("nan"), [1, 1]), "reward: must be a finite number; got nan"),
        (lambda: chosen().offer(1, [1, np.nan]), "finite and not negative"),
        (lambda: chosen().offer(1, [1, 1], at_most=[2, 0.5]), "less than the consumption"),
        (lambda: chosen().offer(1, {0: 5, 1: 5}), "a list of 2"),
        (lambda: new_gate(seed=-1), "seed"),
        (lambda: fluid_oracle({"a": [1, 2, 3]}, [1]), "(rewards, consumption)"),
        (lambda: chosen().offer(1, [1]), "a list of 2"),
        (lambda: drive(new_gate(horizon=2), range(3)), "horizon of 2 periods is over"),
        (lambda: fluid_oracle({}, [1]), "at least one"),
        (lambda: fluid_oracle({"a": ([1, np.nan], [1, 1])}, [1]), "rewards of a[1]: must be finite"),
        (lambda: fluid_oracle({"a": ([1], [[-1]])}, [1]), "consumption of a[0, 0]"),
        (lambda: fluid_oracle({"a": ([1], [[1]])}, [1, 1]), "consumption [n, 2]"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(InputError, match=re.escape(message)):
        call()


def test_a_refused_offer_changes_nothing():
    gate, other = chosen(), new_gate()
    with pytest.raises(InputError):
        gate.offer(1, [1, -1])
    assert drive(gate, range(50)) == drive(other, range(50))
