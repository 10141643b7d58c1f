"""The PVI library, against closed forms, scipy and statsmodels, and on bad input."""

import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import logsumexp
from statsmodels.genmod import families
from statsmodels.genmod.generalized_linear_model import GLM
from torch import distributions as D

from hwbed import InputError
from hwbed.methods import pvi
from hwbed.methods.pvi import scores
from hwbed.methods.pvi.families import Family, Pin
from hwbed.methods.pvi.model import Forecast, isolated
from hwbed.methods.pvi.plan import Plan
from hwbed.methods.pvi.rows import Rows, read_rows
from hwbed.methods.pvi.space import Space
from hwbed.methods.pvi.start import Start
from hwbed.methods.pvi.study.examples import FEET, GAUSSIAN, GOLF, HOLED, TRIES, standard_normal_at
from hwbed.methods.pvi.training import Problem, Trainer, new_trainer

CPU = torch.device("cpu")
PUTTS = {"feet": FEET, "tries": TRIES}
NORMAL = {"mean": D.Normal(0.0, 1.0)}
SIMULATOR = pvi.Model(NORMAL, simulator=lambda theta, _: theta["mean"] + torch.randn_like(theta["mean"]))
COIN = pvi.Model({"p": D.Beta(1.0, 1.0)}, likelihood=lambda theta, _: D.Bernoulli(theta["p"]))
unconverged = pytest.mark.filterwarnings("ignore:.*did not converge")


def normal(count, sd=1):
    """Evenly spaced quantiles, whose variance is exactly sd²."""
    values = stats.norm.ppf((np.arange(count) + 0.5) / count)
    return torch.tensor(sd * values / values.std())


def plan(**changes):
    options = {"score": "log", "family": "diagonal", "regulariser": None, "weight": 0, "alpha": 0.1}
    budget = {"draws": 20, "steps": 1, "learning_rate": 0.1, "batch_size": None, "seed": 0}
    return Plan(**options | budget | changes)


def test_the_gaussian_examples_limiting_scores():
    y, noise = normal(400, 2), normal(500)[:, None]
    shuffled = noise[torch.randperm(500, generator=torch.Generator().manual_seed(0))]
    for spread, log, crps in ((math.sqrt(3), -2.1121, 1.1284), (0, -2.9189, 1.2199)):
        found = scores.log_score(D.Normal(spread * noise, 1).log_prob(y)).mean()
        assert found == pytest.approx(log, abs=2e-3)
        assert -scores.crps(math.hypot(spread, 1) * shuffled, y).mean() == pytest.approx(crps, abs=0.01)


def test_crps_of_vectors_is_the_energy_score():
    with isolated(0, CPU):
        by_row, shared = torch.randn(20, 2000, 3), torch.randn(2000, 1, 3)
    exact = (math.sqrt(2) / 2 - 1) * stats.chi.mean(3)
    assert scores.crps(by_row, torch.zeros(2000, 3)).mean() == pytest.approx(exact, abs=0.01)
    assert scores.crps(shared, torch.zeros(1, 3)) == pytest.approx(exact, abs=0.02)


def test_the_interval_score_agrees_with_numpys_quantiles():
    simulated, y = np.random.default_rng(0).normal(size=(50, 3, 2)), np.array([[0, 3], [-4, 1], [0, 0]])
    low, high = np.quantile(simulated, [0.05, 0.95], axis=0, method="weibull")
    loss = high - low + 20 * (np.maximum(low - y, 0) + np.maximum(y - high, 0))
    found = scores.interval_score(torch.tensor(simulated), torch.tensor(y), 0.1)
    np.testing.assert_allclose(found, -loss.sum(1))


def test_the_quadratic_score_is_proper_and_unbiased():
    found = pvi.fit(COIN, [1] * 6 + [0] * 4, score="quadratic", regulariser=None, steps=80)
    assert found.summary()["mean"]["p"] == pytest.approx(0.6, abs=0.02)  # Doubling f² would give 0.4.
    pairs = [torch.tensor([a, b]) for a in (0.2, 0.8) for b in (0.2, 0.8)]
    each = [
        scores.score_of(Forecast(COIN, {"p": p}, Rows(torch.ones(1), None)), "quadratic", 0.1) for p in pairs
    ]
    assert sum(each) / 4 == pytest.approx(2 * 0.5 - 0.5**2 - 0.5**2)


@pytest.mark.parametrize(("model", "score"), [(GAUSSIAN, "log"), (GAUSSIAN, "interval"), (SIMULATOR, "crps")])
def test_a_narrow_model_gets_the_missing_variance(model, score):
    found = pvi.fit(model, normal(60, 2), score=score, regulariser=None, draws=300, steps=100)
    assert found.summary()["sd"]["mean"] == pytest.approx(math.sqrt(3), abs=0.1)
    assert found.predict(draws=10_000).std() == pytest.approx(2, abs=0.1)


def test_a_correct_model_and_a_single_draw_both_collapse():
    assert pvi.fit(GAUSSIAN, normal(30, 0.9), regulariser=None, steps=80).summary()["sd"]["mean"] < 0.1
    with pytest.warns(pvi.FitWarning, match="Too few draws"):
        found = pvi.fit(GAUSSIAN, normal(30, 2), regulariser=None, draws=1, steps=120)
    assert found.summary()["sd"]["mean"] < 0.1


def test_ordinary_vi_finds_the_posterior_from_minibatches():
    found = pvi.fit_vi(GAUSSIAN, normal(2000, 2) + 1, batch_size=500, draws=20, steps=80).summary()
    assert found.loc["mean", "sd"] == pytest.approx(1 / math.sqrt(2001), rel=0.1)
    assert found.loc["mean", "mean"] == pytest.approx(2000 / 2001, abs=0.02)


def test_the_regularisers_have_their_closed_forms():
    y, values = normal(10, 2) + 1, {}
    for name, weight in ((None, 0), ("prior", 3), ("posterior", 3)):
        trainer = new_trainer(GAUSSIAN, Rows(y, None), plan(regulariser=name, weight=weight, draws=20_000))
        with isolated(0, CPU):
            values[name] = float(trainer.objective().detach()) * len(y)
    q = D.Normal(trainer.family.centre, trainer.family.widths / 2)
    divergence = float(D.kl_divergence(q, NORMAL["mean"]))
    expected = float((D.Normal(q.mean, 1).log_prob(y) - q.variance / 2).sum())
    assert values["prior"] - values[None] == pytest.approx(-3 * divergence, abs=0.05)
    assert values["posterior"] - values[None] == pytest.approx(3 * (expected - divergence), abs=0.1)


def test_golf_starts_at_maximum_likelihood_and_ends_at_the_best_mixture():
    counts, design = np.c_[HOLED, TRIES - HOLED], np.c_[FEET, np.ones(19)]
    reference = GLM(counts, design, family=families.Binomial()).fit()
    assert [*reference.params, reference.llf] == pytest.approx([-0.2557, 2.2312, -180.96], rel=2e-4)
    bayes = pvi.fit_vi(GOLF["logistic"], HOLED, PUTTS, family="full-rank", steps=80).summary()
    np.testing.assert_allclose(bayes["mean"], reference.params, rtol=0.01)
    np.testing.assert_allclose(bayes["sd"], reference.bse, rtol=0.05)

    intercepts = 1.790 + 0.444 * normal(2000)  # The optimum, by quadrature
    theta = {"slope": torch.full_like(intercepts, -0.2096), "intercept": intercepts}
    best = scores.score_of(Forecast(GOLF["logistic"], theta, read_rows(HOLED, PUTTS)), "log", 0.1)
    assert best.sum() == pytest.approx(-84.11, abs=0.02)
    papers = {"regulariser": None, "family": "diagonal"}
    found = pvi.fit(GOLF["logistic"], HOLED, pd.DataFrame(PUTTS), draws=200, steps=120, **papers)
    assert found.evaluate(HOLED, PUTTS).sum() == pytest.approx(-84.11, abs=0.4)
    assert found.summary()["sd"].tolist() == pytest.approx([0, 0.444], abs=0.03)
    assert found.predict(PUTTS, draws=3).shape == (3, 19)


def test_golfs_geometric_model_agrees_with_scipy():
    spreads = np.array([0.02, 0.03])
    holed = 2 * stats.norm.cdf(np.arcsin((4.25 - 1.68) / 24 / FEET) / spreads[:, None]) - 1
    forecast = Forecast(GOLF["geometric"], {"angle_sd": torch.tensor(spreads)}, read_rows(HOLED, PUTTS))
    expected = logsumexp(stats.binom.logpmf(HOLED, TRIES, holed), axis=0, b=0.5)
    np.testing.assert_allclose(scores.score_of(forecast, "log", 0.1), expected, atol=1e-3)


def test_constraints_and_their_jacobian_give_conjugate_posteriors():
    priors = {"rate": D.Gamma(2.0, 1.0).expand([2]), "share": D.Dirichlet(torch.ones(3))}
    space = Space(priors, torch.zeros(0).double())
    assert list(space.parts()) == ["rate[0]", "rate[1]", "share"]
    model = pvi.Model({"rate": priors["rate"]}, likelihood=lambda theta, _: D.Poisson(theta["rate"]))
    found = pvi.fit_vi(model, [[0, 9], [1, 5]], steps=80)
    assert found.summary()["mean"].tolist() == pytest.approx([3 / 3, 16 / 3], rel=0.05)
    assert found.sample(5)["rate"].shape == found.predict(draws=5).shape == (5, 2)


@pytest.mark.parametrize(("name", "size"), [("diagonal", 2), ("full-rank", 2), ("flow", 1), ("flow", 3)])
def test_a_familys_density_follows_from_its_jacobian(name, size, monkeypatch):
    with isolated(0, CPU):
        noise, factor = torch.randn(1, size).double(), torch.rand(size, size).tril() + torch.eye(size)
        family = Family(name, Start(torch.ones(size), factor, torch.rand(size)), 0.5, noise)
        for weight in family.parameters():
            weight.data += 0.2 * torch.randn_like(weight)

    def draw(given):
        monkeypatch.setattr(torch, "randn", lambda *_, **__: given)
        return family(1, density=True)

    jacobian = torch.autograd.functional.jacobian(lambda given: draw(given)[0], noise).reshape(size, size)
    expected = D.Normal(0, 1).log_prob(noise).sum() - jacobian.slogdet().logabsdet
    torch.testing.assert_close(draw(noise)[1][0], expected, atol=1e-5, rtol=0)


def test_a_flow_finds_two_peaks():
    y = torch.cat([normal(30, 0.15) - 1, normal(30, 0.15) + 1]).float()
    model = pvi.Model(NORMAL, simulator=lambda theta, _: theta["mean"])
    found = pvi.fit(model, y, score="crps", family="flow", regulariser=None, draws=200, steps=80)
    draws = found.sample(2000)["mean"]
    assert draws.dtype == torch.float32 and (draws.abs() < 0.5).float().mean() < 0.1  # A Gaussian has 0.38.


@unconverged
@pytest.mark.parametrize(("level", "scale"), [(3e-5, 1e-6), (5e6, 1e3)])
def test_the_datas_scale_and_a_kink_do_not_matter(level, scale):
    priors = {"mean": D.Normal(0, 1e5 * scale)}
    model = pvi.Model(priors, likelihood=lambda theta, _: D.Laplace(theta["mean"], scale))
    found = pvi.fit_vi(model, (level + scale * normal(100)).tolist(), steps=20).summary().loc["mean"]
    assert abs(found["mean"] - level) < 0.1 * scale and 0.07 * scale < found["sd"] < 0.16 * scale


def test_the_diagnosis_flags_a_slope_but_not_two_terms_that_can_stand_in_for_each_other():
    rng = np.random.default_rng(0)
    x = rng.normal(size=600)
    y = rng.normal(0, 2, 600) + rng.normal(1, 3, 600) * x
    model = pvi.Model(
        dict.fromkeys(("a", "b", "slope"), D.Normal(0, 3)),
        likelihood=lambda t, x: D.Normal(t["a"] + t["b"] + t["slope"] * x, 1),
    )
    found = pvi.fit(model, y[:100], x[:100], score="crps", regulariser=None, draws=50, steps=80)
    before = found.summary(draws=100)
    table = pvi.diagnose(found, y[100:], x[100:], draws=500)
    assert table["heterogeneous"].to_dict() == {"a": False, "b": False, "slope": True}
    assert before["sd"][["a", "b"]].max() > 1 and found.summary(draws=100).equals(before)
    with pytest.raises(InputError, match="10 or more held-out rows"):
        pvi.diagnose(found, y[:3], x[:3])


def test_stratified_control_samples_are_standard_normal():
    rng = np.random.default_rng(0)
    values = np.concatenate([standard_normal_at(rng.random(), 3, rng) for _ in range(300)])
    assert stats.kstest(values, "norm").pvalue > 0.01


@unconverged
def test_a_fit_is_seeded_and_leaves_everything_as_it_was():
    layer, y = torch.nn.Linear(1, 1), normal(10).float()
    model = pvi.Model(NORMAL, likelihood=lambda theta, x: D.Normal(theta["mean"] * layer(x)[:, 0], 1))
    state, checking = torch.get_rng_state(), D.Distribution._validate_args
    with torch.no_grad():
        first, same, other = (pvi.fit(model, y, y[:, None], steps=2, seed=seed) for seed in (0, 0, 1))
    assert first.objective.tolist() == same.objective.tolist() != other.objective.tolist()
    assert torch.equal(state, torch.get_rng_state()) and D.Distribution._validate_args == checking
    assert layer.weight.grad is None


def test_every_tensor_of_a_step_follows_the_datas_device():
    y = torch.zeros(8, 2, device="meta")
    priors = {"mean": D.MultivariateNormal(torch.zeros(2), torch.eye(2)), "sd": D.Uniform(0, 1).expand([2])}
    model = pvi.Model(priors, likelihood=lambda theta, _: D.Normal(theta["mean"], theta["sd"]))
    start, chosen = (
        Start(torch.zeros(4), torch.eye(4), torch.ones(4)),
        plan(regulariser="posterior", weight=1),
    )
    with isolated(0, CPU):
        family = Family("flow", start, 1, y)
        problem = Problem(
            model, Space(priors, y), Rows(y, None), replace(chosen, score="interval", batch_size=4)
        )
        assert Trainer(problem, family, Pin(slice(1), family.centre, family.widths)).objective().is_meta


def test_skipped_steps_and_drift_are_reported():
    calls = []

    def flaky(theta, _):
        calls.append(len(theta["mean"]) == 30)
        return theta["mean"] * (math.nan if calls[-1] and sum(calls) in faulty else 1)

    model, faulty = pvi.Model(NORMAL, simulator=flaky), (2, 5)
    with pytest.warns(pvi.FitWarning) as caught:
        found = pvi.fit(
            model, normal(9) + 20, score="crps", regulariser=None, draws=30, steps=80, learning_rate=0.01
        )
    assert "skipped 2 of 80" in str(caught[0].message) and "did not converge" in str(caught[1].message)
    assert found.skipped_steps == 2 and not found.converged and np.isnan(found.objective[[1, 4]]).all()
    faulty = range(83, 1000)
    with pytest.raises(InputError, match="20 steps running, from step 3"):
        pvi.fit(model, normal(9), score="crps", regulariser=None, draws=30)


def line(theta, x):
    return D.Normal(theta["mean"] * x, 1)


X = np.linspace(1, 2, 7)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y": X[:, None]}, r"here \[8, 9, 1\]; got \[8, 9\]"),
        ({"likelihood": lambda t, x: D.Normal(t["mean"][:, 0] * x, 1)}, r"RuntimeError.*theta\['mean'\] as"),
        ({"likelihood": lambda t, x: D.Normal(t["mean"] * x[:, None, None], 1)}, "must have the shape"),
        ({"likelihood": lambda t, x: line(t, torch.tensor(X)), "x": None}, "differs by row as x"),
        ({"likelihood": lambda t, x: D.Independent(line(t, x), 1)}, "cannot form one event"),
        ({"likelihood": lambda t, x: line(t, x - x.mean())}, "changes with the other rows"),
        ({"likelihood": lambda t, x: t["mean"] * x}, "must return a torch distribution"),
        ({"likelihood": lambda t, x: D.Normal(x, t["mean"])}, "each prior's support"),
        ({"likelihood": lambda t, x: D.Poisson((t["mean"] * x).exp())}, "Check y's values"),
        (
            {"likelihood": lambda t, x: D.Bernoulli(logits=t["mean"] * x), "score": "crps"},
            "Bernoulli has none",
        ),
        ({"score": "quadratic"}, "This Normal does not"),
        ({"priors": NORMAL | {"idle": D.Normal(0, 1)}}, "no gradient in 'idle'"),
        ({"priors": {"mean": D.Poisson(1.0)}}, "must be continuous"),
        ({"priors": {"mean": 1.0}}, "must be a torch distribution"),
        ({"likelihood": None}, "either a likelihood or a simulator"),
        ({"simulator": lambda t, x: line(t, x).rsample(), "score": "log"}, "log score needs a likelihood"),
        ({"simulator": lambda t, x: line(t, x).rsample(), "regulariser": "posterior"}, "needs a likelihood"),
        ({"simulator": lambda t, x: line(t, x).sample()}, "no gradient in 'mean'"),
        ({"simulator": lambda t, x: line(t, x).rsample().round()}, "no gradient in 'mean'"),
        ({"simulator": lambda t, x: t["mean"] + torch.randn_like(x)}, "every draw the same noise"),
        ({"simulator": lambda t, x: t["mean"] * (1.9 - x).log()}, "NaN or an infinity in row 6"),
        ({"y": [1, 2, math.nan]}, "y has NaN or an infinity in row 2"),
        ({"y": []}, "a row for each"),
        ({"x": pd.DataFrame({"a": list("abcdefg")})}, r"x\['a'\] must be an array of numbers"),
        ({"x": X[:5]}, "7 rows, and x has 5"),
        ({"score": "crsp"}, "Did you mean 'crps'"),
        ({"score": "interval", "alpha": 0}, "alpha must be"),
        ({"score": "interval", "draws": 10}, "at least 19"),
        ({"weight": 2}, "needs a regulariser"),
    ],
)
def test_bad_input_is_refused_before_any_step(changes, message):
    given = {"priors": NORMAL, "likelihood": line, "simulator": None, "y": X, "x": X}
    given |= ({"likelihood": None, "score": "crps"} if "simulator" in changes else {}) | changes
    with pytest.raises(InputError, match=message):
        model = pvi.Model(**{name: given.pop(name) for name in ("priors", "likelihood", "simulator")})
        pvi.fit(model, **given, progress=lambda _: pytest.fail("ran"))


@unconverged
def test_new_rows_must_be_like_the_old():
    found = pvi.fit_vi(pvi.Model(NORMAL, likelihood=line), X, X, steps=1)
    for call, message in (
        (lambda: found.predict(), "x must be as it was"),
        (lambda: found.evaluate(X, X[:, None]), "x must be as it was"),
        (lambda: found.evaluate(X[:, None], X), "one outcome had the shape"),
        (lambda: pvi.diagnose(found, X, X), "only uncertainty"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize(
    ("prior", "likelihood", "y", "message"),
    [
        (D.Normal(0.0, 10.0), lambda m: D.Normal(m, 1.0), np.linspace(-9, 9, 40), "Too few draws"),
        (
            D.Normal(0.0, 1.0),
            lambda m: D.Normal(m, 1e4),
            np.linspace(4e4, 6e4, 40),
            "did not converge",
        ),
        (
            D.Normal(0.5, 0.1),
            lambda m: D.Binomial(2, probs=m),
            np.tile([0, 1, 2], 9),
            "draws that the model refuses",
        ),
    ],
)
def test_a_fit_that_looks_settled_but_is_wrong_warns(prior, likelihood, y, message):
    model = pvi.Model({"m": prior}, likelihood=lambda theta, x: likelihood(theta["m"]))
    with pytest.warns(pvi.FitWarning) as caught:
        pvi.fit(model, y, regulariser=None, draws=100, steps=100, learning_rate=0.3)
    assert any(message in str(each.message) for each in caught)


@pytest.mark.filterwarnings("ignore:.*did not converge")
def test_whole_number_inputs_keep_their_digits_and_unused_columns_are_ignored():
    table = pd.DataFrame({"time": 1_700_000_000 + np.arange(20), "name": "text"})
    model = pvi.Model(
        {"b": D.Normal(0.0, 5.0)}, likelihood=lambda theta, x: D.Normal(theta["b"] * (x["time"] - 1.7e9), 0.1)
    )
    found = pvi.fit_vi(model, np.arange(20), table[["time"]], steps=5)
    assert found.predict(table).mean(0).numpy() == pytest.approx(np.arange(20), abs=0.1)
    assert torch.get_default_dtype() == torch.float32
