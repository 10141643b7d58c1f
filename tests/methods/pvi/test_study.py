"""The `pvi` study: both shipped scenarios at a tiny size, and the user's table and model."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.core.study import Context, Outcome
from hwbed.methods.pvi import Fit
from hwbed.methods.pvi.probe import probe
from hwbed.methods.pvi.study import cells, cells_of, claims, comparison, datasets
from hwbed.methods.pvi.study.settings import EXPERIMENTS, SETS, Gaussian, Pvi
from hwbed.methods.pvi.study.summary import summarize

TINY = {"repeats": 1, "hardware": {"check": False, "gpus": ["h200-sxm"]}}
MODELS = """
import torch
from torch.distributions import Normal
from hwbed.methods import pvi

def simulate(theta, x):
    mean = theta["slopes"] * x["dose"][:, None]
    return mean + 0.1 * torch.randn_like(mean)

simulator = pvi.Model({"slopes": Normal(0.0, 1.0).expand([2])}, simulator=simulate)
wrong = pvi.Model({"slope": Normal(0.0, 1.0)}, likelihood=lambda t, x: Normal(t["slope"] * x["doze"], 1))
"""


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    """Score regressions with few draws, and find each start in one round."""
    real = Fit.evaluate

    def evaluate(fit, y, x=None, **options):
        return real(fit, y, x, **options | ({} if x is None else {"draws": 100}))

    monkeypatch.setattr(Fit, "evaluate", evaluate)
    monkeypatch.setattr("hwbed.methods.pvi.start._ROUNDS", 1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("pvi"), np.random.default_rng(0)
    dose = rng.uniform(1, 2, 150)
    table = pd.DataFrame(
        {"dose": dose, "a": dose * rng.normal(size=150), "b": dose + rng.normal(0, 0.1, 150)}
    )
    table = table.assign(cured=np.where(table["a"] > 0, "yes", "no"), site=list("pqr") * 50)
    table.to_csv(path / "mine.csv", index=False)
    table.assign(year=2020, b=table["b"].where(table.index != 3)).to_csv(path / "bad.csv", index=False)
    table[:20].to_csv(path / "short.csv", index=False)
    (path / "mine.py").write_text(MODELS)
    return path


def test_the_quick_scenario(run_on_cuda):
    overrides = TINY | {f"{part}.steps": 1 for part in EXPERIMENTS}
    overrides |= {f"{part}.rows": 50 for part in ("gaussian", "bias", "slopes", "simulator")}
    overrides |= {"control.sizes": [10, 20], "control.data_sets": 1, "bias.draws": [1], "golf.folds": 2}
    overrides |= {"slopes.sizes": [20, 30], "slopes.controls": 1, "slopes.trials": 1}
    overrides |= {"regressions": {"steps": 1, "rows": 50, "sets": ["slope-sd-0.5"]}}
    results = run_on_cuda("pvi", overrides=overrides)
    assert results.ok, results.failures
    assert {"spreads", "golf", "angles"} <= {chart.name for chart in results.charts}
    gaussian = results.overview["gaussian"].set_index("arm")
    assert gaussian.loc["vi", "sd"] == pytest.approx(1 / np.sqrt(51), rel=0.15)
    golf = results.overview["golf_scores"].set_index(["model", "arm"])
    assert (golf["held_out"] < 0).all() and golf["in_sample"]["logistic", "log"] > golf["in_sample"][
        "logistic", "vi"
    ]
    roles = results.claims.query("role != 'detail'")
    assert roles["role"].tolist() == ["headline", "control"] and "10 rows" in roles["measured"].iloc[0]
    assert any("gaussian, log: The fit did not converge" in warning for warning in results.warnings)


def test_the_full_scenario():
    sizes = {"steps": 1, "rows": 50, "weights": [1], "sets": ["correct", "varying-logit"]}
    overrides = TINY | dict.fromkeys(EXPERIMENTS) | {"parts": ["regressions"]}
    overrides |= {f"regressions.{name}": value for name, value in sizes.items()}
    results = hwbed.run("pvi-full", overrides=overrides, device="cpu")
    assert results.ok, results.failures
    assert results.conclusion.startswith("On 2 regressions")
    tried = results.tables["candidates"]
    assert set(tried["arm"]) == {"log", "crps", "interval", "quadratic"}
    assert set(tried["regulariser"]) == {"none", "prior", "posterior"}
    best = tried.groupby(["set", "arm"], sort=False)["validation"].max()
    assert tried.query("chosen")["validation"].tolist() == best.tolist()


@pytest.mark.parametrize("name", SETS)
def test_each_shipped_set_suits_its_model(name):
    data = datasets.shipped(name, 50, np.random.default_rng(0))
    rows = data.rows("cpu")
    probe(data.model_for(rows), rows, ["log"])
    assert len(rows) == (442 if name == "diabetes" else 50)


def test_your_simulator_on_your_table(folder):
    mine = {"data": folder / "mine.csv", "target": ["a", "b"], "model": f"{folder}/mine.py:simulator"}
    mine |= {
        "features": "dose",
        "regressions": {"steps": 50, "scores": ["crps"], "weights": [30], "draws": 30},
    }
    results = hwbed.run("pvi", overrides=TINY | mine, device="cpu")
    assert results.ok, results.failures
    assert results.conclusion.startswith("For a, b, PVI's held-out crps score")
    assert set(results.claims["kind"]) == {"check"}
    spreads = results.overview["regression_parameters"]["sd"]
    assert spreads[0] == pytest.approx(1, abs=0.3) and spreads[1] < spreads[0] / 2
    assert results.overview["regressions"]["regulariser"].tolist() == ["none"]


def test_the_built_in_regression_reads_text_and_repeats_test_other_rows(folder):
    given = {"data": folder / "mine.csv", "target": "cured", "features": ["dose", "site"]}
    (cell,) = cells_of(Pvi.model_validate(given | {"regressions": {"steps": 1}}))
    assert cell.work.scores == ("log", "quadratic")
    plan = {"steps": 1, "scores": ["log"], "regularisers": ["prior"], "weights": [1]}
    (cell,) = cells_of(Pvi.model_validate(given | {"regressions": plan}))
    first, second = (cell.work.run(Context(repeat=repeat)).tables for repeat in (0, 1))
    assert not set(first["test_scores"]["row"]) & set(second["test_scores"]["row"])
    assert "slope of site=q" in first["parameters"]["parameter"].tolist()


def test_the_answer_rests_on_rows_and_on_most_splits():
    gains = np.tile([0.1, 0.3], 10)
    scores = [
        (row % 3, arm, row, value) for row in range(20) for arm, value in (("vi", 0), ("log", gains[row]))
    ]
    flags = [(name, 0.5, 0.1, repeat < times) for name, times in (("a", 1), ("b", 2)) for repeat in range(3)]
    raw = {
        "candidates": pd.DataFrame([{"arm": "log", "regulariser": "prior", "weight": 10.0, "chosen": True}]),
        "test_scores": pd.DataFrame(scores, columns=["repeat", "arm", "row", "value"]).assign(score="log"),
        "parameters": pd.DataFrame(flags, columns=["parameter", "sd", "gain", "heterogeneous"]),
    }
    found = comparison.regressions({name: table.assign(set="y") for name, table in raw.items()})
    assert (
        "beats ordinary VI in held-out log score: +0.2 a row (95% interval +0.15 to +0.25)"
        in found.conclusion
    )
    assert found.conclusion.endswith(": b (sd 0.5).") and found.claims[0].verdict == "holds"


@pytest.mark.parametrize(
    ("alarms", "sets", "verdict"), [(0, 12, "inconclusive"), (0, 80, "holds"), (9, 40, "fails")]
)
def test_a_false_alarm_rate_needs_enough_data_sets(alarms, sets, verdict):
    tests = pd.DataFrame({"repeat": 0, "data_set": range(sets + 1), "parameter": "x1"})
    tests = tests.assign(varying=tests["data_set"] == sets, heterogeneous=tests["data_set"] < alarms)
    spreads = pd.DataFrame(
        {"repeat": 0, "set": "", "rows": 9, "arm": "log", "slope": ["x1", "x2"], "sd": 1.0}
    )
    assert claims.slopes({"diagnoses": tests, "slopes": spreads}).claims[1].verdict == verdict


def test_the_scenario_keeps_ordinary_vi_on_nearly_separable_classes(monkeypatch):
    def diagnose(found, *_, **__):  # It refits for each of 31 parameters, and has tests of its own.
        return found.summary()[[]].assign(gain=0.0, heterogeneous=False)

    monkeypatch.setattr("hwbed.methods.pvi.study.fitter.diagnose", diagnose)
    mine = {"data": "sklearn:breast_cancer", "target": "target"}
    mine["regressions"] = {"scores": ["log"], "steps": 80, "draws": 19}
    results = hwbed.run("pvi", overrides=TINY | mine, device="cpu")
    assert results.ok and "kept ordinary VI's fit" in results.conclusion
    assert (results.overview["regressions"]["test_log"] > -0.15).all()
    headline = results.claims.query("role == 'headline'")["measured"].item()
    assert "95% interval" in headline  # It tests the predictive fit that was passed over.
    parameters = results.overview["regression_parameters"]
    assert parameters["mean"].tolist() == parameters["vi_mean"].tolist()


def test_a_default_that_loses_to_ordinary_vi_fails_a_check():
    scores = pd.DataFrame({"arm": ["vi", "log"] * 10, "row": np.arange(20) // 2, "score": "log"})
    raw = {
        "candidates": pd.DataFrame([{"arm": "log", "regulariser": "prior", "weight": 1.0, "chosen": True}]),
        "test_scores": scores.assign(value=np.tile([0, -1, 0, -2.0], 5)),
        "parameters": pd.DataFrame([{"parameter": "a", "sd": 1.0, "gain": 0.0, "heterogeneous": False}]),
    }
    found = comparison.regressions({name: table.assign(set="y") for name, table in raw.items()})
    assert [(each.kind, each.verdict) for each in found.claims] == [("claim", "fails"), ("check", "fails")]


@pytest.mark.parametrize(
    ("gain", "known", "verdict"), [(0.1, 0.02, "holds"), (0.005, 0.02, "fails"), (0.1, 0, "inconclusive")]
)
def test_the_headline_needs_its_control_and_a_gain_that_matters(gain, known, verdict):
    noise = np.tile([-0.01, 0.01], 10)
    values = {"vi": 0 * noise, "log": gain + noise, "control": noise - known}
    scores = pd.DataFrame(values).reset_index(names="row").melt("row", var_name="arm").assign(set="y")
    assert comparison._headline(scores)[0].verdict == verdict


@pytest.mark.parametrize(("broken", "left"), [("fit_vi", "log"), ("fit", "vi")])
def test_one_arms_failure_keeps_the_others(broken, left, monkeypatch):
    monkeypatch.setattr(f"hwbed.methods.pvi.study.fitter.{broken}", lambda *_, **__: 1 / 0)
    monkeypatch.setattr(cells, "_matches_closed_form", lambda *_: True)
    plan = {"steps": 1, "rows": 50}
    chosen = {"sets": ["correct"], "weights": [1], "regularisers": ["prior"]}
    settings = Pvi.model_validate({"gaussian": plan, "regressions": plan | chosen})
    outcomes = [Outcome({}, settings, cell, 0, cell.work.run(Context())) for cell in cells_of(settings)]
    assert not any(each.result.checks["Every arm finished"] for each in outcomes)
    assert set(outcomes[1].result.tables["test_scores"]["arm"]) == {left}
    assert left in summarize(outcomes).tables["gaussian"]["arm"].tolist()


def test_a_wrong_score_fails_a_check(monkeypatch):
    monkeypatch.setattr("hwbed.methods.pvi.scores.log_score", lambda values: values.mean(0))
    checks = cells.gaussian(Gaussian(rows=50, steps=10), Context()).checks
    assert [statement for statement, holds in checks.items() if not holds] == [
        "On the Gaussian example, each fit's log score and CRPS match their closed forms"
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"target": None}, "set `target`"),
        ({"target": "aa"}, "no column 'aa'"),
        ({"target": "site"}, "must have two values"),
        ({"target": ["a", "b"]}, "predicts one column"),
        ({"features": ["a"]}, "a is the target"),
        ({"likelihood": "poisson"}, "needs counts"),
        ({"data": "bad.csv"}, "bad.csv.*5"),
        ({"data": "bad.csv", "features": ["year"]}, "year is constant"),
        ({"data": "short.csv"}, "50 or more rows"),
        ({"regressions.scores": ["log", "quadratic"]}, "scores.*quadratic score needs"),
        ({"model": "mine.py:wrong"}, "model.*KeyError: 'doze'"),
        ({"model": "mine.py:simulate"}, "must be a pvi.Model"),
        ({"golf.folds": 3}, "not in `parts`"),
        ({"data": None}, "there is no `data`"),
    ],
)
def test_bad_input_is_refused_before_any_work(overrides, message, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with pytest.raises(hwbed.InputError, match=message):
        given = {"data": "mine.csv", "target": "a"} | overrides
        hwbed.run("pvi", overrides=given, progress=lambda *_: pytest.fail("ran"))


def test_without_torch_a_run_says_what_to_install(tmp_path):
    code = """
import sys; sys.modules["torch"] = None
from hwbed.methods.pvi.study import STUDY
try: STUDY.cells(STUDY.settings())
except ValueError as error: print(error)
"""
    assert "pip install torch" in subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, text=True
    )
