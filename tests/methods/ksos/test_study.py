"""The `ksos-conformal` study: its measures, its rivals, and both shipped scenarios at a tiny size."""

import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import hwbed
from hwbed.core.study import Context, Outcome
from hwbed.methods.ksos import conformal, tuning
from hwbed.methods.ksos.study import arms, cells, cells_of, claims, hardware, measures, rivals
from hwbed.methods.ksos.study.problems import Problem
from hwbed.methods.ksos.study.settings import KsosConformal
from hwbed.methods.ksos.study.summary import summarize

TINY = {
    "repeats": 1,
    "hardware": {"check": False, "gpus": ["h200-sxm"]},
    "length_scales": [1],
    "penalties": [0.01],
    "width_weights": [10],
    "folds": 2,
    "rank": 3,
    "trees": 2,
    "splits": 2,
}
GENERATED = {"benchmark.train_rows": 30, "benchmark.held_out_rows": 60, "benchmark.large_rows": 40}


@pytest.fixture(autouse=True)
def quickly(monkeypatch, request):
    """Tune briefly, and record the hardware view's steps in the quick scenario's test alone."""
    monkeypatch.setattr(rivals, "_LEAF_SIZES", (10, 40))
    monkeypatch.setattr(tuning, "_MAX_ITER", 1)
    if "quick" not in request.node.name:
        for solver in ("out_of_fold", "fit_bands"):
            monkeypatch.setattr(hardware, solver, lambda *_, **__: hardware.torch.ones(2) + 1)


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    size = rng.uniform(50, 200, 60)
    return pd.DataFrame(
        {"size": size, "town": rng.choice(["a", "b"], 60), "price": size * rng.gamma(9, 300, 60)}
    )


def test_worst_group_coverage_has_no_noise_floor_and_finds_a_real_gap():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(400, 10))
    groups = measures.groups_of(x)
    perfect = rng.random((300, 400)) < 0.9
    assert (perfect @ groups / groups.sum(0)).min(1).mean() < 0.84  # the plain minimum
    assert np.mean([measures.worst_group_coverage(each, groups) for each in perfect]) == pytest.approx(
        0.9, abs=0.01
    )
    assert measures.worst_group_coverage(perfect[0] & (x[:, 3] < np.quantile(x[:, 3], 0.8)), groups) == 0


def test_a_column_of_few_values_is_grouped_by_them():
    assert measures.groups_of(np.repeat([[0.0], [1], [2]], [15, 84, 1], 0)).sum(0).tolist() == [100, 15, 84]


def test_measures_of_gaussian_intervals_match_their_closed_form():
    rng = np.random.default_rng(0)
    y, orders = rng.normal(size=20_000), np.array([rng.permutation(20_000) for _ in range(3)])
    found = measures.measured(np.zeros((20_000, 2)), y, np.ones((20_000, 1)), orders, 0.1)
    assert list(found.values()) == pytest.approx([0.9, 2 * 1.645, 0.9, 4.125], rel=0.02)
    assert [measures.calibration_rows(rows, 0.1) for rows in (18, 67, 3000)] == [9, 29, 1499]


def test_the_rivals_are_sound_before_calibration():
    window = rivals.shortest_window(-np.log(np.linspace(1e-4, 1, 10_000)), 0.1)
    assert window == pytest.approx([0, math.log(10)], abs=0.01)
    train, held_out = Problem("symmetric", 150, 500).draw(np.random.default_rng(0))
    process, edge = rivals.gaussian_process(train), held_out.x["x"].abs().to_numpy() > 0.5
    for raw, adapts in (
        (rivals.homoscedastic(process, train, held_out, 0.1), False),
        (rivals.heteroscedastic(process, train, held_out, 0.1), True),
        (rivals.quantile_forest(train, held_out, 0.1, 8, 0), True),
    ):
        assert 0.75 < (conformal.scores(raw, held_out.y) <= 0).mean() < 0.97
        assert (np.diff(raw)[edge].mean() > 1.2 * np.diff(raw)[~edge].mean()) == adapts


@pytest.mark.parametrize(
    ("coverages", "verdict"),
    [([0.899, 0.9, 0.901], "holds"), ([0.87, 0.871, 0.872], "fails"), ([0.88, 0.9, 0.92], "inconclusive")],
)
def test_coverage_is_judged_by_its_whole_interval(coverages, verdict):
    assert (
        claims.of_coverage("", pd.DataFrame({"arm": arms.KSOS, "coverage": coverages}), 0.1).verdict
        == verdict
    )


@pytest.mark.parametrize(
    ("ours", "fewer_rows", "verdict"),
    [(0.9, 1.05, "holds"), (0.99, 1.05, "fails"), (0.9, 0.95, "inconclusive")],
)
def test_the_headline_pairs_arms_by_seed_and_needs_its_control(ours, fewer_rows, verdict):
    shares = {arms.KSOS: ours, arms.SYMMETRIC: 1, arms.CONTROL: fewer_rows}
    rows = [(arm, seed, share * (3 + seed / 4)) for arm, share in shares.items() for seed in range(5)]
    runs = pd.DataFrame(rows, columns=["arm", "repeat", "interval_score"]).sample(frac=1, random_state=0)
    assert claims.of_headline("", runs, 0.5)[0].verdict == verdict


@pytest.mark.parametrize(
    ("broken", "left"),
    [("rivals.quantile_forest", [arms.KSOS, arms.SYMMETRIC, arms.CONTROL]), ("cells._fitted", [arms.FOREST])],
)
def test_one_arms_failure_keeps_the_others(broken, left, monkeypatch):
    monkeypatch.setattr(f"hwbed.methods.ksos.study.{broken}", lambda *_, **__: 1 / 0)
    benchmark = {"noises": ["skewed"], "tables": [], "train_rows": 30, "held_out_rows": 60}
    options = {key: value for key, value in TINY.items() if key != "repeats"}
    settings = KsosConformal.model_validate(options | {"rivals": ["forest"], "benchmark": benchmark})
    cell = cells_of(settings)[0]
    result = cell.work.run(Context())
    assert "ZeroDivisionError" in result.warnings[0] and not result.checks["Every arm finished"]
    assert summarize([Outcome({}, settings, cell, 0, result)]).tables["comparison"]["arm"].tolist() == left


def test_the_quick_scenario(run_on_cuda):
    overrides = TINY | GENERATED | {"most_rows": 60, "benchmark.noises": ["skewed"]}
    results = run_on_cuda("ksos-conformal", overrides=overrides)
    assert results.ok, results.failures
    assert results.overview["comparison"].groupby("problem").size().to_dict() == {"diabetes": 6, "skewed": 7}
    roles = results.claims.query("role != 'detail'")
    assert (
        roles["role"].tolist() == ["headline", "control"]
        and roles["statement"].str.startswith("skewed").all()
    )
    assert results.headline.startswith("This run cannot tell")
    assert results.overview["payoff"]["measured_gain"][0] != "not measured"
    verdicts = results.claims.set_index("statement")["verdict"]
    assert verdicts["The solver reaches 4 known optima"] == "holds"
    assert verdicts["kSoS is tuned and fitted on 40 rows"] == "holds"
    assert {"comparison", "intervals", "hardware_view"} <= {chart.name for chart in results.charts}


def test_the_full_scenario_fails_on_a_wrong_optimum(monkeypatch):
    monkeypatch.setattr(cells, "KNOWN_OPTIMA", [((0,), (1,), 1, 3, 5.001)])
    overrides = TINY | GENERATED | {"benchmark.noises": ["symmetric"], "benchmark.tables": []}
    results = hwbed.run("ksos-conformal-full", overrides=overrides, device="cpu")
    assert not results.failures and len(results.overview["comparison"]) == 10
    failed = results.claims.query("kind == 'check' and verdict != 'holds'")
    assert not results.ok and failed["statement"].tolist() == ["The solver reaches 1 known optima"]


def test_your_table_and_regressor_with_a_failed_cell(table, tmp_path, monkeypatch):
    table.to_csv(tmp_path / "mine.csv", index=False)
    code = (
        "from sklearn.dummy import DummyRegressor\nmodel = DummyRegressor(strategy='constant', constant=-1e7)"
    )
    (tmp_path / "mine.py").write_text(code)
    real = cells.Compared.run
    monkeypatch.setattr(
        cells.Compared, "run", lambda self, context: real(self, context) if context.repeat else 1 / 0
    )
    own = {"data": tmp_path / "mine.csv", "target": "price", "regressor": f"{tmp_path}/mine.py:model"}
    own |= {"rivals": ["constant", "asymmetric-constant"], "trees": None}
    results = hwbed.run("ksos-conformal", overrides=TINY | own | {"repeats": 3}, device="cpu")
    assert len(results.failures) == 1 and results.conclusion.startswith("On mine.csv, kSoS intervals are")
    widths = results.overview["comparison"].set_index("arm")["width"]
    assert widths[arms.CONSTANT] > 2e7 > 10 * widths[arms.SHIFTED]  # The absurd regressor was used.
    assert results.claims["measured"].str.contains("too few seeds for an interval: 2").any()


@pytest.mark.parametrize(
    ("change", "overrides", "message"),
    [
        (None, {"target": None}, "name the column to predict: size, town, price"),
        (None, {"target": "prize"}, "Did you mean 'price'"),
        (None, {"columns": ["size", "price"]}, "price is the target"),
        (None, {"alpha": 0.01}, "at least 396 rows; it has 60"),
        (None, {"benchmark.train_rows": 50}, "`data` replaces the benchmark"),
        (None, {"data": None}, "there is no `data`"),
        (None, {"data": None, "target": None, "benchmark.train_rows": 5}, "train_rows.* 20 or more"),
        (
            None,
            {"data": None, "target": None, "benchmark": {"noises": [], "tables": []}},
            "nothing to compare",
        ),
        (None, {"regressor": "mine.py:model"}, "regressor must be an object with predict"),
        (None, {"regressor": "mine.py:classifier"}, "it fails on your table.*already encoded: size, town="),
        ({"price": 1}, {}, "the same in every row"),
        ({"size": 1, "town": "a"}, {}, "no other column varies"),
        ({"size": [1.0] * 59 + [None]}, {}, "size"),
    ],
)
def test_bad_input_is_refused_before_any_work(change, overrides, message, table, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table.assign(**change or {}).to_csv("mine.csv", index=False)
    (tmp_path / "mine.py").write_text("from sklearn.svm import SVC\nmodel, classifier = 3, SVC()")
    overrides = {"data": "mine.csv", "target": "price"} | overrides
    with pytest.raises(hwbed.InputError, match=message):
        hwbed.run("ksos-conformal", overrides=overrides, progress=lambda *_: pytest.fail("ran"))


def test_without_the_extra_a_run_says_what_to_install(tmp_path):
    code = """
import sys; sys.modules.update(torch=None, sklearn=None, quantile_forest=None)
import hwbed, hwbed.methods.ksos
try: hwbed.run("ksos-conformal")
except hwbed.InputError as error: print(error)
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert "pip install torch scikit-learn quantile-forest" in printed
