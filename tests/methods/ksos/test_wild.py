"""The default kSoS intervals when a few rows are mistyped, and far from the data."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.datasets import load_diabetes
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from hwbed.methods.ksos import KsosRegressor, conformal

FIXED = {"length_scale": 1.0, "penalty": 0.03, "width_weight": 10, "rank": 6, "folds": 3}
pytestmark = pytest.mark.filterwarnings("ignore:Wild rows move")


def sample(n, seed):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 1))
    return x, 3 * x[:, 0] + (0.2 + np.abs(x[:, 0])) * rng.normal(size=n)


def width_on_diabetes(regressor, targets=(), inputs=(), **options):
    x, y = load_diabetes(return_X_y=True)
    for row, factor in targets:
        y[row] *= factor
    x[list(inputs), 2] = 50
    model = KsosRegressor(regressor, **FIXED | options).fit(x[:240], y[:240])
    return np.diff(model.calibrate(x[240:400], y[240:400]).predict_interval(x[400:])).mean()


@pytest.mark.parametrize("regressor", [LinearRegression(), KNeighborsRegressor(10)], ids=repr)
@pytest.mark.parametrize(
    "targets",
    [[(0, 100)], [(0, -10), (1, 1e3), (2, 1e9), (250, 100), (251, -100)], [(row, 30) for row in range(10)]],
    ids=["one", "of every size", "ten"],
)
def test_wild_targets_leave_the_width_as_it_was(regressor, targets):
    assert width_on_diabetes(regressor, targets) == pytest.approx(width_on_diabetes(regressor), rel=0.1)


@pytest.mark.filterwarnings("ignore:.*have no width")
def test_the_papers_method_encloses_a_wild_target():
    assert width_on_diabetes(LinearRegression(), [(0, 100)], robust=False) > 500


def test_wild_inputs_neither_flatten_the_regressor_nor_hide_their_column():
    x, y = sample(200, 0)
    x[:6] = 1e4  # Some are in every fold, so none has a large residual.
    model = KsosRegressor(LinearRegression(), **FIXED).fit(x, y).calibrate(*sample(300, 1))
    middle, edge = np.diff(model.predict_interval([[0.0], [0.9]]))[:, 0]
    assert 2 * middle < edge < 5  # Exactly 0.66 and 3.6


def test_wild_rows_are_named_and_predict_is_still_the_regressors():
    x, y = sample(100, 0)
    y[17] = 1e3
    with pytest.warns(UserWarning, match="1 of 100, at 17,"):
        model = KsosRegressor(LinearRegression(), **FIXED).fit(x, y)
    assert model.wild_rows_.tolist() == [17]
    np.testing.assert_allclose(model.predict(x), LinearRegression().fit(x, y).predict(x))


def test_a_small_noisy_group_is_not_taken_for_mistakes():
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=800), np.arange(800) % 20 == 0])
    y = rng.normal(size=800) * np.where(x[:, 1], 20, 1)
    model = KsosRegressor(LinearRegression(), **FIXED).fit(x[:300], y[:300]).calibrate(x[300:], y[300:])
    assert np.diff(model.predict_interval([[0, 1]])) > 30 and not len(model.wild_rows_)


def test_coverage_is_exact_with_wild_rows_everywhere():
    (x, y), (new_x, new_y) = sample(80, 0), sample(30, 1)
    y[0], new_y[0], new_x[1] = 1e3, -1e3, 1e3
    model = KsosRegressor(LinearRegression(), **FIXED).fit(x, y)
    for alpha in (0.1, 0.5):  # One widens the bands, and one shrinks them.
        covered = 0
        for row in range(30):
            model.calibrate(np.delete(new_x, row, 0), np.delete(new_y, row))
            covered += conformal.scores(model.predict_interval(new_x[[row]], alpha=alpha), new_y[[row]]) <= 0
        assert covered == round(30 * (1 - alpha))


def test_intervals_keep_their_width_where_the_bands_are_thin_and_far_from_the_data():
    x, y = sample(400, 0)
    y = (y - 3 * x[:, 0]) * np.exp(-8 * x[:, 0] ** 2)
    model = KsosRegressor(LinearRegression(), **FIXED).fit(x[:200], y[:200]).calibrate(x[200:], y[200:])
    usual = np.diff(model.predict_interval(x))
    assert usual.min() > 0 and np.diff(model.predict_interval([[-30.0], [3.0]])).min() > 0.9 * usual.mean()


def test_a_regressor_that_needs_its_wild_rows_still_fits():
    x, y = sample(90, 0)
    frame = pd.DataFrame({"x": x[:, 0], "shop": ["rare"] * 4 + ["usual"] * 86})
    y[:4] = 100, -100, 300, -300
    encoder = make_column_transformer((OneHotEncoder(), ["shop"]), remainder="passthrough")
    model = KsosRegressor(make_pipeline(encoder, LinearRegression()), **FIXED).fit(frame, y)
    assert model.wild_rows_.tolist() == [0, 1, 2, 3]


def test_a_pickle_of_the_first_release_keeps_the_papers_method():
    model = KsosRegressor(LinearRegression(), robust=False, **FIXED).fit(*sample(80, 0))
    x = sample(9, 2)[0]
    expected = model.calibrate(*sample(99, 1)).predict_interval(x)
    for name in ("robust", "wild_rows_", "_centring", "_floor"):
        delattr(model, name)
    loaded = pickle.loads(pickle.dumps(model))
    assert loaded.get_params()["robust"] is False
    np.testing.assert_array_equal(loaded.predict_interval(x), expected)
