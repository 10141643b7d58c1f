"""PVI's defaults on ordinary data, beside ordinary VI, and its saved fits."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy import stats
from sklearn.datasets import load_breast_cancer
from torch import distributions as D

from hwbed import InputError
from hwbed.methods import pvi
from hwbed.methods.pvi.study.examples import GAUSSIAN

pytestmark = pytest.mark.filterwarnings("ignore:.*did not converge")


def linear(columns, *, binary, sd=2.5):
    priors = {"a": D.Normal(0.0, sd), "b": D.Normal(0.0, sd).expand([columns])}

    def likelihood(theta, x):
        mean = theta["a"] + theta["b"][:, 0] @ x.T
        return D.Bernoulli(logits=mean) if binary else D.Normal(mean, theta["noise"])

    return pvi.Model(priors if binary else priors | {"noise": D.HalfNormal(sd)}, likelihood=likelihood)


def quantiles(count, sd):
    return sd * stats.norm.ppf((np.arange(count) + 0.5) / count)


def test_the_default_predicts_nearly_separable_classes():
    x, y = load_breast_cancer(return_X_y=True)
    x, model = (x - x.mean(0)) / x.std(0), linear(30, binary=True)
    budget = {"steps": 80, "draws": 20, "learning_rate": 0.5}
    found = pvi.fit(model, y[::2], x[::2], **budget)
    assert found.evaluate(y[1::2], x[1::2], draws=500).mean() > -0.2
    papers = pvi.fit(model, y[::2], x[::2], regulariser=None, family="diagonal", **budget | {"steps": 200})
    assert papers.evaluate(y[1::2], x[1::2], draws=500).mean() < -math.log(2)


def test_a_fit_with_no_regulariser_is_not_told_to_take_more_steps():
    with pytest.warns(pvi.FitWarning, match="more steps can overfit. Use regulariser='auto'"):
        pvi.fit(GAUSSIAN, quantiles(20, 1), regulariser=None, steps=5)


def test_more_slopes_than_rows_do_not_collapse_the_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(212, 15))
    y = x[:, 0] + rng.normal(size=212)
    found = pvi.fit_vi(linear(15, binary=False, sd=1.0), y[:12], x[:12], steps=40, draws=20)
    assert found.evaluate(y[12:], x[12:], draws=500).mean() > -2.5  # The true model has −1.42.


def test_many_collinear_slopes_do_not_inflate_the_noise():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(220, 1)) + 0.02 * rng.normal(size=(220, 24))
    y = x[:, 0] + 0.1 * rng.normal(size=220)
    found = pvi.fit_vi(linear(24, binary=False, sd=1.0), y[:20], x[:20], steps=100, draws=20)
    assert found.evaluate(y[20:], x[20:], draws=500).mean() > 0.4  # The true model has 0.88.


@pytest.mark.parametrize(("score", "unit"), [("log", 1), ("crps", 1e-4)])
def test_the_default_keeps_the_gain_where_the_model_is_wrong(score, unit):
    model = pvi.Model({"m": D.Normal(0.0, 3.0 * unit)}, likelihood=lambda t, _: D.Normal(t["m"], unit))
    found = pvi.fit(model, quantiles(100, 2 * unit), score=score, steps=40)
    assert (found.method, found.regulariser) == ("pvi", "prior")
    assert found.summary()["sd"]["m"] / unit == pytest.approx(math.sqrt(3), abs=0.15)


def test_where_the_model_is_right_the_default_is_ordinary_vi_and_can_be_diagnosed():
    y, shares = quantiles(40, 1), []
    found = pvi.fit(GAUSSIAN, y, steps=20, progress=shares.append)
    assert found.method == "vi" and found.summary().equals(pvi.fit_vi(GAUSSIAN, y, steps=20).summary())
    assert shares == sorted(shares) and shares[-1] == 1
    assert not pvi.diagnose(found, quantiles(50, 1), draws=200)["heterogeneous"].any()


def test_many_tiny_gains_are_not_enough_and_one_large_one_is():
    from hwbed.methods.pvi.choice import is_clear_gain

    assert not is_clear_gain(torch.full((50,), 0.04), "log")
    assert is_clear_gain(torch.tensor([30.0] + [-0.1] * 49), "log")
    assert not is_clear_gain(torch.tensor([10.5, -10.0] * 10), "log")


def test_too_few_draws_are_raised_unless_they_were_given():
    model = pvi.Model({"m": D.Normal(0.0, 30.0)}, likelihood=lambda theta, _: D.Normal(theta["m"], 1.0))
    found = pvi.fit(model, quantiles(30, 10), regulariser=None, steps=250)
    assert found.summary()["sd"]["m"] == pytest.approx(9.74, rel=0.05)
    with pytest.warns(pvi.FitWarning, match=r"Too few draws.*Raise draws to \d+"):
        biased = pvi.fit(model, quantiles(30, 10), regulariser=None, steps=250, draws=100)
    assert biased.summary()["sd"]["m"] > 1.1 * 9.74


def by_group(theta, x):
    return D.Normal(theta["level"][:, 0][:, x["group"]] * x[0], theta["noise"])


GROUPS = pvi.Model({"level": D.Normal(0.0, 1.0).expand([2]), "noise": D.HalfNormal(1.0)}, likelihood=by_group)
TABLE = pd.DataFrame({"group": [0, 1] * 6, 0: np.linspace(1, 2, 12)})
Y = quantiles(12, 1) + 0.123


@pytest.mark.parametrize(
    "options",
    [
        {"family": "flow", "regulariser": "prior"},
        {"family": "full-rank", "regulariser": None, "score": "interval", "alpha": 0.2},
        {"score": "crps", "seed": np.int64(1)},
    ],
)
def test_a_saved_fit_gives_the_same_answers_and_holds_no_rows(options, tmp_path):
    found = pvi.fit(GROUPS, Y, TABLE, steps=3, draws=200, **options)
    found.save(path := tmp_path / "fit.safetensors")
    state, loaded = torch.get_rng_state(), pvi.Fit.load(path, GROUPS)
    assert torch.equal(state, torch.get_rng_state())
    assert repr(loaded) == repr(found) and loaded.objective.tolist() == found.objective.tolist()
    assert torch.equal(loaded.predict(TABLE, draws=9), found.predict(TABLE, draws=9))
    assert torch.equal(loaded.evaluate(Y, TABLE, draws=99), found.evaluate(Y, TABLE, draws=99))
    assert not any(value.tobytes() in path.read_bytes() for value in Y)
    with pytest.raises(InputError, match="Diagnose before saving"):
        pvi.diagnose(loaded, Y, TABLE)


def test_another_model_a_damaged_file_and_a_newer_one_are_refused(tmp_path):
    found = pvi.fit_vi(GAUSSIAN, torch.tensor(Y).float(), steps=1)
    found.save(path := tmp_path / "fit.safetensors")
    assert torch.equal(pvi.Fit.load(path, GAUSSIAN).predict(), found.predict())
    positive = pvi.Model({"mean": D.HalfNormal(1.0)}, likelihood=GAUSSIAN.likelihood)
    for model, message in ((GROUPS, "fitted with the parameters"), (positive, "other supports")):
        with pytest.raises(InputError, match=f"fit.safetensors.*{message}"):
            pvi.Fit.load(path, model)
    with safe_open(path, "pt") as file:
        described, tensors = json.loads(file.metadata()["hwbed.pvi"]), load_file(path)
    other = tmp_path / "other.safetensors"
    for weights, keys, message in (
        ({"family.shift": torch.tensor([math.nan])}, {}, "not finite"),
        ({"factor": torch.eye(2)}, {}, "do not match"),
        ({}, {"format_version": 2}, "[Uu]pgrade"),
    ):
        save_file(tensors | weights, other, {"hwbed.pvi": json.dumps(described | keys)})
        with pytest.raises(InputError, match=message):
            pvi.Fit.load(other, GAUSSIAN)
    other.write_bytes(path.read_bytes()[:-4])
    with pytest.raises(InputError, match="cut short"):
        pvi.Fit.load(other, GAUSSIAN)
