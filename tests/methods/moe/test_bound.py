"""The bound, the solvable model and the fit, against published tables, brute force and other solvers."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar

from hwbed import InputError
from hwbed.methods.moe import Bound, fit_bound, read_logs, solvable_errors
from hwbed.methods.moe.fit import choose_rates


@pytest.mark.parametrize(
    ("a", "c", "real", "whole", "least"),
    [
        (1, 0, 64, 64, 16),
        (16, 0, 4, 4, 64),
        (10, 0, 6.4, 6, 50.622788),
        (128, 0, 1, 1, 192),
        (16, 8, 10.246211, 10, 95.035151),
    ],
)
def test_the_table_of_optima(a, c, real, whole, least):
    bound = Bound(a, 1, 64)
    assert bound.continuous_k(c) == pytest.approx(real, abs=1e-6)
    assert bound.integer_k(c) == whole
    assert bound.at_flops(whole, 1, c) == pytest.approx(least, abs=1e-6)


def test_the_table_of_values_and_the_price_of_missing():
    values = Bound(16, 1, 64).at_flops(2 ** np.arange(7), 1)
    assert values == pytest.approx([80, 67.882, 64, 67.882, 80, 101.823, 136], abs=1e-3)
    assert values[3:5] / values[2] - 1 == pytest.approx([0.0607, 0.25], abs=1e-4)


def random_cases(count):
    rng = np.random.default_rng(0)
    for _ in range(count):
        a, b, c = 10 ** rng.uniform([-1, -3, -2], [2, 1, 2])
        yield a, b, c * (rng.random() < 0.7), int(rng.integers(1, 513))


def test_the_closed_form_equals_brute_force_on_1000_cases():
    interior = 0
    for a, b, c, experts in random_cases(1000):
        brute = min(range(1, experts + 1), key=lambda k: (a + b * experts / k) * math.sqrt(c + k))
        assert Bound(a, b, experts).integer_k(c) == brute
        interior += 1 < brute < experts
    assert 500 < interior < 950


def test_the_routing_term_is_the_papers_and_its_optimum_is_brute_forces():
    gap, noise, switching, ks = 2, 5, 3, np.arange(1, 17)
    papers = ((gap + switching * (1 - ks / 16)) * (1 + 16 / ks) + noise) / 10
    assert Bound(gap + noise, gap, 16, switching).at_steps(ks, 100) == pytest.approx(papers)
    routings, dense = 10 ** np.random.default_rng(1).uniform(-3, 1, 300), 0
    for (a, b, c, experts), routing in zip(random_cases(300), routings, strict=True):
        bound, ks = Bound(a, b, experts, routing), np.arange(1, experts + 1)
        assert bound.integer_k(c) == ks[bound.at_flops(ks, 1, c).argmin()]
        dense += bound.integer_k(c) == experts
    assert 30 < dense < 270
    bound = Bound(16, 1, 64, 2)
    bends = np.diff(bound.at_flops(np.arange(1, 65), 1), 2)
    assert 2 + (bends < 0).argmax() == pytest.approx(bound.convex_up_to, abs=1)


def test_the_papers_constants_give_its_result():
    assert Bound.from_paper(16).continuous_k() == pytest.approx(2)
    assert Bound.from_paper(128).integer_k(9.05) == 27  # Qwen3-30B-A3B


def test_the_real_optimum_is_what_scipy_finds():
    for a, b, c, experts in random_cases(30):
        bound = Bound(a, b, experts)
        found = minimize_scalar(bound.at_flops, bounds=(1, experts), args=(1, c), method="bounded")
        assert bound.continuous_k(c) == pytest.approx(found.x, rel=1e-3)


def test_the_bound_is_convex_only_up_to_3s_but_always_in_log_k():
    bound = Bound(16, 1, 64)
    bends = np.diff(bound.at_flops(np.arange(1, 65), 1), 2)  # centred at K = 2, 3, ...
    assert bound.convex_up_to == 12
    assert (bends[:11] > 0).all() and (bends[11:] < 0).all()  # the first negative one is at 13
    for a, b, c, experts in random_cases(100):
        bound, ks = Bound(a, b, experts + 1), np.linspace(1, experts + 1, 50)
        bends = np.diff(bound.at_flops(ks, 1), 2)
        assert (bends[ks[2:] <= bound.convex_up_to] > 0).all()
        assert (bends[ks[:-2] >= bound.convex_up_to] < 0).all()
        assert (np.diff(bound.at_flops(np.geomspace(1, experts + 1), 1, c), 2) > 0).all()


def test_a_constant_of_zero_puts_k_at_an_end():
    assert (Bound(0, 1, 8).integer_k(3), Bound(1, 0, 8).integer_k(3)) == (8, 1)


def test_the_variance_of_a_rescaled_subset_is_the_term_in_b():
    v = np.arange(1, 9)
    for k, moment in {1: 1632, 2: 816, 4: 408, 8: 204}.items():
        subsets = itertools.combinations(v, k)
        assert np.mean([(8 / k) ** 2 * np.square(each).sum() for each in subsets]) == pytest.approx(moment)
        assert Bound(0, v @ v, 8).at_steps(k, 1) == pytest.approx(moment)


@pytest.mark.parametrize(
    ("k", "after_100", "shared"),
    [
        (1, 0.21702, 0.11797),
        (2, 0.10844, 0.104),
        (4, 0.06076, 0.10406),
        (8, 0.03837, 0.11742),
        (16, 0.02751, 0.14532),
    ],
)
def test_the_solvable_table_whose_u_vanishes_when_rates_are_tuned(k, after_100, shared):
    def mean(rate):
        return solvable_errors(k, 16, rate, 1600 // k)[:-1].mean()

    assert solvable_errors(k, 16, 0.02, 100)[-1] == pytest.approx(after_100, abs=5e-6)
    assert mean(0.4 / math.sqrt(1600 / k)) == pytest.approx(shared, abs=5e-6)
    assert minimize_scalar(mean, bounds=(1e-4, k / 16), method="bounded").fun == pytest.approx(
        0.10237, abs=5e-6
    )


def test_simulated_training_matches_the_solvable_model():
    rng, errors = np.random.default_rng(0), np.ones((2000, 16))
    for _ in range(100):
        chosen = rng.permuted(np.tile(np.arange(16) < 4, (2000, 1)), axis=1)
        errors -= chosen * 0.02 * 4 * (errors + rng.normal(size=errors.shape))
    # 32,000 squares have a standard error of about 0.8%.
    assert np.square(errors).mean() == pytest.approx(solvable_errors(4, 16, 0.02, 100)[-1], rel=0.03)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Bound(1, 1, 8).at_steps([1, 9], 10), "from 1 to the 8 experts"),
        (lambda: Bound(1, 1, 8).at_flops(2, -5), "the budget must be finite and above 0; got -5"),
        (lambda: Bound(1, 1, 8).integer_k(-1), "fixed cost"),
        (lambda: Bound(1, 1, 8).best_k([1, 2], [1, math.nan]), "got nan"),
        (lambda: Bound(math.nan, 1, 8), "got nan"),
        (lambda: Bound(0, 0, 8), "both be 0"),
        (lambda: Bound(1, 1, 0), "experts must be"),
        (lambda: solvable_errors(1, 16, 0.125, 5), "below 2K/M"),
    ],
    ids=["k", "budget", "fixed", "cost", "nan", "zeros", "experts", "unstable"],
)
def test_bad_arguments(call, cause):
    with pytest.raises(InputError, match=cause):
        call()


def planted(b, seeds=1, noise=0.0):
    runs = pd.DataFrame(
        itertools.product((1, 2, 4, 8), (100, 400), range(seeds)), columns=["k", "steps", "seed"]
    )
    scatter = np.random.default_rng(0).lognormal(0, noise, len(runs))
    gradient = (3 + b * 8 / runs["k"]) / np.sqrt(runs["steps"]) * scatter
    return runs.assign(gradient=gradient, loss=2 + gradient)


@pytest.mark.parametrize(("quantity", "floor"), [("gradient", 0), ("loss", 2)])
def test_the_fit_recovers_planted_constants(quantity, floor):
    fit = fit_bound(planted(0.5), 8, quantity)
    assert (fit.bound.a, fit.bound.b, fit.floor) == pytest.approx((3, 0.5, floor))
    assert fit.held_out_error < 1e-9 and fit.knows_k and fit.ratio_interval is None


def test_the_routing_term_is_fitted_only_where_it_helps():
    runs = pd.DataFrame(itertools.product((1, 2, 4, 8, 16), (100, 400)), columns=["k", "steps"])
    for routing in (0, 2):
        gradient = Bound(3, 0.5, 16, routing).at_steps(runs["k"], runs["steps"])
        bound = fit_bound(runs.assign(gradient=gradient), 16).bound
        assert (bound.a, bound.b, bound.routing) == pytest.approx((3, 0.5, routing))
    assert fit_bound(planted(0.5, seeds=10, noise=0.1), 8).bound.routing == 0


def test_the_interval_holds_the_planted_ratio():
    fit = fit_bound(planted(0.5, seeds=10, noise=0.1), 8)
    assert 0.1 < fit.ratio_interval[0] < 0.5 / 3 < fit.ratio_interval[1] < 0.25
    assert fit.advantage_interval[0] > 0


def test_a_held_out_k_has_no_say_in_its_own_prediction():
    runs = planted(0.5)
    runs.loc[runs["k"] == 2, "gradient"] *= 2
    points = fit_bound(runs, 8, "gradient").points.query("k == 2")
    assert points["held_out"].to_numpy() == pytest.approx(points["observed"] / 2)


@pytest.mark.parametrize(
    ("loss", "misfit"),
    [
        (lambda k, t: 2 + (16 + 128 / k) / t**0.5, ""),
        (lambda k, t: 1.7 + (4 + 32 / k) / t**0.3, "they fall as T^-0.3, not as the bound's T^-0.5"),
        (lambda k, t: 2 + 24 / t**0.5 + 0.4 / k, "their floor depends on K"),
    ],
    ids=["bound", "power", "floor"],
)
def test_losses_of_another_form_are_flagged(loss, misfit):
    runs = pd.DataFrame(
        itertools.product((2, 4, 8, 16), np.geomspace(1000, 10_000, 7)), columns=["k", "steps"]
    )
    noise = np.random.default_rng(0).normal(0, 0.001, len(runs))
    assert fit_bound(runs.assign(loss=loss(runs["k"], runs["steps"]) + noise), 128, "loss").misfit == misfit


def test_runs_that_worsen_with_k_are_flagged():
    fit = fit_bound(planted(-0.2), 8)
    assert fit.bound.b == 0 and "no better than ignoring K" in fit.failure


def test_shared_and_tuned_rates_are_chosen_apart_and_never_where_they_diverged():
    losses = {1: (5, 2, 1), 2: (1, 2, 9), 4: (3, 2, math.inf)}
    runs = pd.DataFrame(
        {"k": k, "steps": 10, "rate": rate, "loss": loss}
        for k, row in losses.items()
        for rate, loss in zip((0.1, 1, 10), row, strict=True)
    )
    assert list(choose_rates(runs, "shared")["rate"]) == [1, 1, 1]
    assert list(choose_rates(runs, "tuned")["rate"]) == [10, 0.1, 1]
    with pytest.raises(InputError, match="without diverging"):
        choose_rates(runs.query("rate == 10"), "shared")


def test_a_log_by_step_gives_back_its_constants(tmp_path):
    rows = pd.DataFrame(itertools.product((1, 2, 8), range(1, 1001)), columns=["K", "Step"])
    scale, steps = 3 + 0.5 * 8 / rows["K"], rows["Step"]
    # These squares have the running mean scale/√T.
    rows["grad_norm"] = np.sqrt(scale * (np.sqrt(steps) - np.sqrt(steps - 1)))
    rows["loss"] = 2 + scale / np.sqrt(steps)
    rows.loc[(steps < 50) | (steps % 300 == 0), "grad_norm"] = 50  # a warm-up, and later spikes
    rows = pd.concat([rows, pd.DataFrame({"K": [1], "Step": [500], "eval_loss": [2.5]})])
    rows.sample(frac=1, random_state=0).to_csv(tmp_path / "log.csv", index=False, sep=";", decimal=",")
    runs = read_logs(tmp_path / "log.csv", 8)
    for quantity, tolerance in (("loss", 1e-9), ("gradient", 0.005)):
        bound = fit_bound(runs, 8, quantity).bound
        assert (bound.a, bound.b) == pytest.approx((3, 0.5), rel=tolerance)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("k,step,loss\n1,10,2\n2,10,nan\n", "line 3: loss must be a number"),
        ("k,step,loss\n1,10,2\n16,10,2\n", "line 3: k is 16, more than the 8 experts"),
        ("k,step,loss\n1,10,2\n1,10,3\n", "line 3: step repeats"),
        ("k,step,grad_norm\n1,10,-2\n", "grad_norm must be above 0"),
        ("k,steps,loss,experts\n1,10,2,4\n", "Set logs.experts to 4"),
        ("k,step,loss\n1,0,2\n", "past step 0"),
        ("k,step,loss\n1,10,2\n2,10,1\n", "3 values of K or more"),
        ("k,step,loss\n1,10,2\n2,10,1\n4,10,1\n", "two step counts"),
        ("k,steps,loss\n1,10,1\n2,20,2\n4,40,3\n", "does not fall"),
        ("k,step,loss,rate\n1,10,2,0.1\n1,20,1,0.2\n", "rate changes from step to step"),
        ("top,step,loss\n1,10,2\n", "no known columns"),
    ],
    ids=[
        "nan",
        "k",
        "repeat",
        "negative",
        "experts",
        "start",
        "two-ks",
        "one-length",
        "rising",
        "schedule",
        "header",
    ],
)
def test_bad_logs(tmp_path, text, cause):
    (tmp_path / "log.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        fit_bound(read_logs(tmp_path / "log.csv", 8), 8, "loss")


def test_the_default_fit_is_to_the_loss_when_k_explains_only_that():
    runs = pd.DataFrame([(k, steps) for k in (1, 2, 4, 8) for steps in (100, 400)], columns=["k", "steps"])
    bound = (3 + 0.5 * 8 / runs["k"]) / runs["steps"] ** 0.5
    blind = runs.assign(gradient=runs["steps"] ** -0.5, loss=2 + bound)
    fit = fit_bound(blind, 8)
    assert (fit.quantity, fit.bound.b / fit.bound.a) == ("loss", pytest.approx(1 / 6))
    assert fit_bound(blind.assign(gradient=bound), 8).quantity == "gradient"
    assert fit_bound(blind, 8, "gradient").bound.b == pytest.approx(0, abs=1e-9)
