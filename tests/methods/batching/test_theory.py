"""The closed forms, on the paper's linear costs for Qwen3-8B on RTX PRO 6000."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize

from hwbed import sim
from hwbed.methods import batching
from hwbed.methods.batching.controller import best_threshold
from hwbed.methods.batching.hazard import fit_hazard, rising_hazard
from hwbed.methods.batching.theory import eb_token_cost

COST = batching.LinearCost(6.014e-3, 49.14e-6, 13.503e-3, 80.36e-6, alpha_mixed=6.014e-3, beta_mixed=93e-6)
INPUT, OUTPUT, P0, SLOTS, KV_TOKENS = 512, 256, 1 / 256, 1024, 429_184
THETA0 = batching.optimal_threshold(COST, P0)


@pytest.mark.parametrize(
    ("right_side", "theta"), [(0.001, 0.043420), (0.01, 0.129045), (0.1, 0.340466), (1, 0.682156)]
)
def test_threshold_equation(right_side, theta):
    equal_alphas = COST._replace(alpha_prefill=1, alpha_decode=1)
    assert batching.optimal_threshold(equal_alphas, right_side) == pytest.approx(theta, abs=5e-7)


def test_threshold_and_token_cost():
    assert pytest.approx(0.056740, abs=5e-7) == THETA0
    assert int(THETA0 * SLOTS) == 58
    assert eb_token_cost(COST, INPUT, OUTPUT) == pytest.approx(59.547e-6, abs=5e-10)


def test_the_threshold_maximises_throughput():
    best = optimize.minimize_scalar(
        lambda theta: -batching.eb_throughput(COST, INPUT, OUTPUT, SLOTS, theta),
        bounds=(0.001, 0.999),
        options={"xatol": 1e-9},
    )
    assert best.x == pytest.approx(THETA0, rel=1e-4)


def test_throughputs():
    assert batching.eb_throughput(COST, INPUT, OUTPUT, SLOTS, THETA0) == pytest.approx(20.280, abs=5e-4)
    assert batching.eb_throughput(COST, INPUT, OUTPUT, SLOTS, 0.8) == pytest.approx(19.037, abs=5e-4)
    assert batching.mb_throughput(COST, INPUT, OUTPUT, SLOTS) == pytest.approx(13.711, abs=5e-4)


@pytest.mark.parametrize("theta", [THETA0, 0.8])
def test_monte_carlo_eb_agrees(theta):
    rng, seconds, finished = np.random.default_rng(0), 0.0, 0
    while finished < 500_000:  # so that sampling error is about 0.06%
        running = SLOTS
        while SLOTS - running < int(theta * SLOTS):
            seconds += COST.alpha_decode + COST.beta_decode * running
            running -= rng.binomial(running, P0)
        seconds += COST.alpha_prefill + COST.beta_prefill * INPUT * (SLOTS - running)
        finished += SLOTS - running
    assert finished / seconds == pytest.approx(
        batching.eb_throughput(COST, INPUT, OUTPUT, SLOTS, theta), rel=0.005
    )


@pytest.mark.parametrize(("eta", "correction"), [(0, 0), (1e-8, 1.2337e-4), (1e-6, 0.012337)])
def test_rising_hazard_correction(eta, correction):
    assert batching.threshold_correction(COST, P0, eta, SLOTS) == pytest.approx(correction, rel=5e-5)


@pytest.mark.parametrize(
    ("eta", "exact", "first_order_error"), [(1e-8, 1.2415e-4, 0.01), (1e-6, 0.01834, 0.35)]
)
def test_the_correction_is_the_first_order_of_the_fluid_optimum(eta, exact, first_order_error):
    def survival(t):
        return math.exp(-P0 * t - eta * t * t / 2)

    def slope(t):  # of a cycle's seconds per finished request, with a decode phase of t steps
        cycle_s = (
            COST.alpha_prefill
            + COST.alpha_decode * t
            + COST.beta_decode * SLOTS * integrate.quad(survival, 0, t)[0]
        )
        step_s = COST.alpha_decode + COST.beta_decode * SLOTS * survival(t)
        return step_s * (1 - survival(t)) - cycle_s * (P0 + eta * t) * survival(t)

    rise = 1 - survival(optimize.brentq(slope, 1, 100, xtol=1e-13)) - THETA0
    assert rise == pytest.approx(exact, rel=5e-4, abs=5e-7)  # The tabulated optimum is good to about this.
    assert batching.threshold_correction(COST, P0, eta, SLOTS) == pytest.approx(rise, rel=first_order_error)


@pytest.mark.parametrize(("theta", "paper", "code"), [(THETA0, 563, 545), (0.8, 696, 543)])
def test_memory_safe_batch(theta, paper, code):
    assert batching.paper_safe_batch_size(KV_TOKENS, INPUT, P0, theta) == paper
    assert batching.safe_batch_size(KV_TOKENS, INPUT, P0, theta) == code


@pytest.mark.parametrize(("theta", "slots"), [(THETA0, 82.48), (0.8, 210.81)])
def test_crossover(theta, slots):
    assert batching.crossover_batch_size(COST, INPUT, OUTPUT, theta) == pytest.approx(slots, abs=0.005)
    below, above = (batching.eb_advantage(COST, INPUT, OUTPUT, slots + step, theta) for step in (-1, 1))
    assert below < 0 < above


def test_there_is_no_crossover_when_mixing_is_free():
    assert batching.crossover_batch_size(COST._replace(beta_mixed=50e-6), INPUT, OUTPUT, 0.5) == math.inf


def test_hazard_fit():
    lengths = np.random.RandomState(42).randint(192, 321, 500)
    raw, floored = fit_hazard(lengths), rising_hazard(lengths)
    assert (raw.first, raw.last) == (199, 315)
    assert (raw.p0, raw.eta, floored.p0) == pytest.approx((-0.06107, 3.171e-4, 0.003879), rel=2e-4)
    theta = best_threshold(COST, floored, SLOTS, theta_min=0.01)
    assert theta == pytest.approx(6 * batching.optimal_threshold(COST, floored.p0))
    assert theta == pytest.approx(0.3393, abs=5e-5)


def test_hazard_fit_is_numpys_weighted_least_squares():
    lengths = np.ceil(np.random.default_rng(0).gamma(3, 40, 500)).astype(np.int64)
    fit = fit_hazard(lengths)
    t = np.arange(fit.first, fit.last + 1)
    survivors, ending = (lengths >= t[:, None]).sum(1), (lengths == t[:, None]).sum(1)
    assert (fit.eta, fit.p0) == pytest.approx(np.polyfit(t, ending / survivors, 1, w=np.sqrt(survivors)))


def test_constant_lengths_have_a_flat_hazard():
    assert rising_hazard(np.full(100, 256))[:2] == (1 / 256, 0)


@pytest.mark.parametrize(
    "call",
    [
        lambda: batching.eb_throughput(COST, INPUT, OUTPUT, SLOTS, 1.0),
        lambda: batching.mb_throughput(COST, INPUT, math.nan, SLOTS),
        lambda: batching.optimal_threshold(COST, 0),
        lambda: batching.safe_batch_size(KV_TOKENS, INPUT, P0, 0.5, tolerance=2),
        lambda: batching.linear_cost(sim.deploy("l40s", "qwen3-8b"), INPUT, OUTPUT, 0),
    ],
)
def test_bad_arguments(call):
    with pytest.raises(ValueError, match="must"):
        call()


@pytest.mark.parametrize("clients", [16, 64, 256])
@pytest.mark.parametrize(
    ("gpu", "model"),
    [("rtx-pro-6000-server", "qwen3-8b"), ("h200-sxm", "qwen3-8b"), ("b200-sxm", "qwen3-32b")],
)
def test_probed_closed_forms_predict_the_engine(gpu, model, clients):
    deployment = sim.deploy(gpu, model, max_num_batched_tokens=100_000)
    outputs = np.random.default_rng(0).geometric(P0, 60_000)
    traffic = sim.Traffic(np.full(len(outputs), INPUT), outputs, concurrency=clients)
    mean = outputs.mean()
    cost = batching.linear_cost(
        deployment, INPUT, mean, clients, context=INPUT + mean
    )  # Long outputs weigh more.
    mb, eb = (
        sim.simulate(deployment, traffic, policy).metrics()["request_throughput"]
        for policy in (batching.scheduler("mb"), batching.scheduler("eb", theta=0.25))
    )
    # The formulas are fluid limits: 16 slots are coarse for them, and they have no drain.
    assert mb == pytest.approx(batching.mb_throughput(cost, INPUT, mean, clients), rel=0.03)
    assert eb == pytest.approx(batching.eb_throughput(cost, INPUT, mean, clients, 0.25), rel=0.04)
