"""kSoS bands and their estimator, against closed forms and other libraries."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from mapie.regression import ConformalizedQuantileRegressor, SplitConformalRegressor
from scipy.optimize import minimize
from scipy.stats import kruskal
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.gaussian_process.kernels import Matern
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, QuantileRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import check_estimator

from hwbed import InputError
from hwbed.methods.ksos import KsosRegressor, conformal, fit_bands, tuning
from hwbed.methods.ksos.dual import Dual, Weights
from hwbed.methods.ksos.kernel import FeatureMap

X5, R5 = np.array([-1, -0.5, 0, 0.5, 1]), np.array([0.5, -0.2, 1, -0.1, 0.3])
FIXED = {"length_scale": 1.0, "penalty": 0.03, "width_weight": 10, "rank": 4, "folds": 2}


def sample(n, seed=0, *, skewed=False):
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (n, 1))
    noise = rng.exponential(size=n) - 1 if skewed else rng.normal(size=n)
    return x, x[:, 0] + (0.2 + np.abs(x[:, 0])) * noise


def calibrated(regressor=None, **options):
    model = KsosRegressor(regressor or LinearRegression(), **FIXED | options)
    return model.fit(*sample(80)).calibrate(*sample(199, 1))


def coverage(intervals, y):
    return np.mean((intervals[:, 0] <= y) & (y <= intervals[:, 1]))


def primal_optimum(x, r, penalty, b=10, trace=1, frobenius=1):
    """Minimise over A = LLᵀ by SLSQP, with scikit-learn's kernel and a Cholesky factor."""
    n = len(r)
    features = np.linalg.cholesky(Matern(0.5, nu=2.5)(x.reshape(n, -1)) + 1e-8 * np.eye(n))

    def bands(flat):
        return np.square(features @ flat.reshape(2, n, 3)).sum(2)

    def cost(flat):
        factors, f = flat.reshape(2, n, 3), bands(flat)
        norms = trace * np.square(flat).sum() + frobenius * np.square(factors.mT @ factors).sum()
        return (b / n * f.sum() + norms + penalty * np.square(f[0] - f[1]).sum()) / 10

    enclosed = {"type": "ineq", "fun": lambda flat: (bands(flat) - [-r, r]).ravel()}
    start = np.tile(np.random.default_rng(0).normal(size=3 * n), 2)
    found = minimize(
        cost, start, constraints=enclosed, method="SLSQP", options={"ftol": 1e-10, "maxiter": 500}
    )
    return 10 * found.fun, bands(found.x).T


@pytest.mark.parametrize("penalty", [0, 0.5, 3, 100, math.inf])
def test_one_point_has_a_closed_form(penalty):
    bands = fit_bands([0], [1], length_scale=1, penalty=penalty, width_weight=1, tol=1e-9)
    lower = 1 if penalty == math.inf else max(0, (penalty - 1) / (penalty + 1))
    np.testing.assert_allclose(bands([0]), [[lower, 1]], atol=1e-6)
    if penalty == 3:
        assert (bands.primal, bands.dual) == pytest.approx((5, 5))


@pytest.mark.parametrize(
    ("penalty", "optimum", "asymmetry"),
    [(0.001, 8.89134, 0.976), (1, 10.10882, 0.898), (1000, 15.50855, 0.0029)],
)
def test_five_points_reach_the_optimum_of_an_independent_primal_solve(penalty, optimum, asymmetry):
    bands = fit_bands(X5, R5, length_scale=0.5, penalty=penalty)
    assert (
        bands.primal == pytest.approx(optimum, abs=1e-5) and 0 <= bands.gap < 1e-6 and bands.violation < 1e-6
    )
    assert np.abs(np.diff(bands(X5))).max() == pytest.approx(asymmetry, rel=0.02)
    value, heights = primal_optimum(X5, R5, penalty)
    assert value == pytest.approx(optimum, abs=1e-5)
    np.testing.assert_allclose(bands(X5), heights, atol=1e-3)


def test_other_weights_and_columns_agree_with_the_primal_solve():
    rng = np.random.default_rng(3)
    x, r = rng.uniform(size=(6, 2)), rng.normal(size=6)
    weights = {"width_weight": 3, "trace_weight": 2, "frobenius_weight": 0.1}
    bands = fit_bands(x, r, length_scale=0.5, penalty=0.2, **weights)
    assert bands.primal == pytest.approx(primal_optimum(x, r, 0.2, *weights.values())[0], rel=1e-5)


def test_symmetric_bands_are_the_limit_of_the_penalty():
    limit, near = (fit_bands(X5, R5, length_scale=0.5, penalty=each) for each in (math.inf, 1e6))
    assert limit.primal == pytest.approx(near.primal, rel=1e-5) and not np.diff(limit(X5)).any()


@pytest.mark.parametrize("steps", [1, 3])
def test_an_unfinished_solve_warns_and_still_brackets_the_optimum(steps):
    with pytest.warns(ConvergenceWarning, match="gap is .* violation"):
        bands = fit_bands(X5, 30 * R5, length_scale=0.5, penalty=1, max_iter=steps)
    assert not bands.converged and (steps > 1 or bands.violation > 1)
    assert bands.dual < fit_bands(X5, 30 * R5, length_scale=0.5, penalty=1).primal < bands.primal
    assert conformal.scores(conformal.around_zero(bands(X5)), 30 * R5).max() < 1e-9


def test_two_thousand_rows_with_an_isolated_one_fit_in_few_steps():
    x, r = sample(2000, skewed=True)
    x[0], r[0] = 1e6, 2
    bands = fit_bands(x, r, length_scale=0.5, penalty=0.001, rank=10)
    assert bands.gap < 1e-6 and bands.iterations < 40
    assert conformal.scores(conformal.around_zero(bands(x)), r).max() < 1e-6


def test_a_newton_step_stays_on_its_device():
    features, residuals = (
        torch.ones(shape, dtype=torch.float64, device="meta") for shape in ((3, 9, 4), (3, 9))
    )
    dual = Dual(features, residuals, residuals[:, 0], Weights())
    moves = dual.direction(point := dual.start(), residuals, residuals[:, :1], top=2)
    assert all(
        each.is_meta and each.dtype == torch.float64 for each in (*moves, dual.solution(point, 0).matrices)
    )


def test_batched_folds_equal_separate_fits_that_never_saw_the_fold(monkeypatch):
    monkeypatch.setattr(tuning, "_TOL", 1e-8)
    x, r = map(torch.tensor, sample(12))
    folds, penalties = torch.arange(12).tensor_split(2), (0, 1, math.inf)
    features = FeatureMap.of(x, 0.3, 12, np.random.default_rng(0))(x)
    found = tuning.out_of_fold(features, r, penalties, folds, Weights())
    for heights, penalty in zip(found, penalties, strict=True):
        alone = fit_bands(x[:6].tolist(), r[:6].tolist(), length_scale=0.3, penalty=penalty, tol=1e-8)
        np.testing.assert_allclose(heights[6:], alone(x[6:].tolist()), atol=1e-3)


def test_weighted_hsic_is_the_trace_formula_on_the_resample():
    rng = np.random.default_rng(0)
    (u, v), rows = rng.normal(size=(2, 20)), rng.integers(20, size=20)
    g, k = (np.abs(s)[:, None] + np.abs(s) - np.abs(s[:, None] - s) for s in (u[rows], v[rows]))
    centring = np.eye(20) - 1 / 20
    expected = np.trace(g @ centring @ k @ centring) / 400
    assert tuning.hsic(u, v, np.bincount(rows, minlength=20)[None] / 20) == pytest.approx([expected])


def test_the_permutation_test_agrees_with_scipys():
    rng = np.random.default_rng(1)
    groups = rng.normal(size=(4, 20)) + np.array([[0], [0], [0], [0.5]])
    assert tuning.kruskal_wallis_p(groups, rng) == pytest.approx(kruskal(*groups).pvalue, abs=0.04)


@pytest.mark.parametrize("criterion", ["interval_score", "hsic"])
def test_the_criterion_chooses_the_bands_and_skewed_noise_gets_asymmetric_ones(criterion):
    options = {"length_scale": (0.5, 10), "penalty": (0.001, math.inf), "criterion": criterion, "rank": 6}
    model = KsosRegressor(LinearRegression(), **FIXED | options).fit(*sample(200, skewed=True))
    chosen = model.tuning_[model.tuning_[f"chosen_by_{criterion}"]]
    assert chosen[["length_scale", "penalty"]].to_numpy().tolist() == [[model.bands_.length_scale, 0.001]]
    assert model.bands_.penalty == 0.001


def test_the_width_weight_is_chosen_out_of_fold_and_keeps_the_coverage():
    # At so long a scale, only a large weight lets the bands follow the noise.
    options = FIXED | {"length_scale": 3, "width_weight": (1000, 10)}
    tuned, fixed = (
        KsosRegressor(LinearRegression(), **each).fit(*sample(200)).calibrate(*sample(1999, 1))
        for each in (options, options | {"width_weight": 10})
    )
    assert (tuned.width_weight_, fixed.width_weight_) == (1000, 10) and fixed.tuning_ is None
    x, y = sample(5000, 2)
    scores = [conformal.interval_scores(each.predict_interval(x), y, 0.1).mean() for each in (tuned, fixed)]
    assert scores[0] < 0.97 * scores[1]
    assert coverage(tuned.predict_interval(x), y) == pytest.approx(0.9, abs=0.02)


def test_the_search_follows_the_best_length_scale_to_larger_weights():
    def tried(scale, penalties, weight):
        loss = abs(scale - {1: 2, 10: 3, 100: 4}[weight.width]) - weight.width / 1000
        return [tuning._Candidate(scale, 0, weight.width, 1, loss, None)]

    found = tuning._search(tried, [1, 2, 3, 4], [0], [Weights(1), Weights(10), Weights(100)])
    assert [(each.width_weight, each.length_scale) for each in found[4:]] == [
        (10, 2),
        (10, 3),
        (100, 3),
        (100, 4),
    ]


@pytest.mark.parametrize(
    ("count", "alpha", "rank"),
    [(1999, 0.1, 1800), (9, 0.1, 9), (10, 0.1, 10), (99, 0.29, 71), (8, 0.1, math.inf)],
)
def test_the_margin_is_the_right_order_statistic(count, alpha, rank):
    assert conformal.margin(np.arange(count, 0, -1.0), alpha) == rank


def test_the_conformal_step_agrees_with_mapie():
    (x, y), (own_x, own_y), (new, _) = sample(60), sample(199, 1), sample(20, 2)
    line = LinearRegression().fit(x, y)
    lines = [QuantileRegressor(quantile=each, alpha=0).fit(x, y) for each in (0.05, 0.95, 0.5)]

    def ours(lower, upper):
        raw, fresh = (np.column_stack([lower.predict(at), upper.predict(at)]) for at in (own_x, new))
        return conformal.widened(fresh, conformal.margin(conformal.scores(raw, own_y), 0.1))

    split = SplitConformalRegressor(line, confidence_level=0.9).conformalize(own_x, own_y)
    np.testing.assert_allclose(ours(line, line), split.predict_interval(new)[1][..., 0], atol=1e-7)
    cqr = ConformalizedQuantileRegressor(lines, confidence_level=0.9, prefit=True).conformalize(own_x, own_y)
    theirs = cqr.predict_interval(new, symmetric_correction=True)[1][..., 0]
    np.testing.assert_allclose(ours(*lines[:2]), theirs, atol=1e-7)


def test_an_empty_interval_becomes_its_midpoint():
    np.testing.assert_allclose(
        conformal.widened(np.array([[0.0, 1], [0, 6]]), -2), [[0.5, 0.5], [2, 4]], atol=1e-7
    )


def test_leaving_each_row_out_covers_exactly_the_nominal_share():
    model, (x, y) = calibrated(), sample(20, 5)
    intervals = [
        model.calibrate(np.delete(x, row, 0), np.delete(y, row)).predict_interval(x[[row]])[0]
        for row in range(20)
    ]
    assert coverage(np.array(intervals), y) == 0.9


def test_repeated_rows_keep_their_coverage():
    rng = np.random.default_rng(0)
    x, y = rng.integers(2, size=(400, 1)), 0.1 * rng.integers(3, size=400) + 1e3
    model = KsosRegressor(LinearRegression(), **FIXED).fit(x[:100], y[:100]).calibrate(x[100:], y[100:])
    assert coverage(model.predict_interval(x[100:]), y[100:]) >= 0.9


def test_a_regressor_that_interpolates_still_gets_adaptive_bands():
    tree = DecisionTreeRegressor(random_state=0)
    model = KsosRegressor(tree, **FIXED).fit(*sample(300)).calibrate(*sample(999, 1))
    assert not hasattr(tree, "tree_") and model.scale_ > 0.5
    edge, middle = np.diff(model.predict_interval([[0.9], [0]]))[:, 0]
    assert edge > 2 * middle
    with pytest.raises(InputError, match="prefit regressor seen these rows"):
        KsosRegressor(model.regressor_, prefit=True).fit(*sample(300))


@pytest.mark.parametrize(("x_unit", "y_unit"), [(1e9, 1e-12), (1e-9, 1e12)])
def test_units_do_not_matter(x_unit, y_unit):
    def moved(x, y):
        return (x + 5) * x_unit, (y - 3) * y_unit

    model = (
        KsosRegressor(LinearRegression(), **FIXED).fit(*moved(*sample(80))).calibrate(*moved(*sample(199, 1)))
    )
    expected = calibrated().predict_interval(X5[:, None])
    np.testing.assert_allclose(
        model.predict_interval((X5[:, None] + 5) * x_unit) / y_unit + 3, expected, atol=1e-6
    )


def test_a_pipeline_on_a_frame_with_text_and_its_pickle():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"size": rng.normal(size=300).astype("float32"), "shop": rng.choice(["calm", "wild"], 300)}
    )
    y = frame["size"] + np.where(frame["shop"] == "wild", 5, 0.5) * rng.normal(size=300)
    encode = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["shop"]), remainder="passthrough"
    )
    model = KsosRegressor(make_pipeline(encode, LinearRegression()), **FIXED)
    model.fit(frame[:150], y[:150]).calibrate(frame[150:], y[150:])
    new = pd.DataFrame({"size": 0.0, "shop": ["calm", "wild", "unseen"]})
    intervals = model.predict_interval(new)
    assert np.diff(intervals)[1] > 3 * np.diff(intervals)[0] and np.isfinite(intervals).all()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(model)).predict_interval(new), intervals)
    with pytest.raises(ValueError, match="feature names"):
        model.predict_interval(new[["shop", "size"]])


def test_numbers_held_as_objects_are_not_categories():
    (x, y), new = sample(80), X5[:, None]
    model = KsosRegressor(LinearRegression(), **FIXED).fit(pd.DataFrame(x, dtype=object), y)
    model.calibrate(*sample(199, 1))
    np.testing.assert_allclose(model.predict_interval(new), calibrated().predict_interval(new))


def test_gaps_in_x_need_a_transformer():
    x, y = sample(60)
    x[7] = np.nan
    model = KsosRegressor(DecisionTreeRegressor(max_depth=2), **FIXED)
    with pytest.raises(InputError, match=r"NaN .* row 7.* imputer"):
        model.fit(x, y)
    model.set_params(transformer=SimpleImputer()).fit(x, y).calibrate(*sample(30, 1))
    assert np.isfinite(model.predict_interval(x)).all()


def test_a_prefit_regressor_is_not_refitted():
    line = LinearRegression().fit(*sample(10, 9))
    before = line.predict(X5[:, None])
    prefit, frozen = calibrated(line, prefit=True), clone(calibrated(FrozenEstimator(line)))
    frozen.fit(*sample(80)).calibrate(*sample(199, 1))
    np.testing.assert_array_equal(prefit.predict(X5[:, None]), before)
    np.testing.assert_allclose(prefit.predict_interval(X5[:, None]), frozen.predict_interval(X5[:, None]))


def test_training_rows_among_the_calibration_rows_are_noticed():
    (x, y), (new_x, new_y) = sample(60), sample(40, 1)
    model = KsosRegressor(LinearRegression(), **FIXED, random_state=None).fit(x, y)
    with pytest.raises(InputError, match="rows that `fit` was given"):
        model.calibrate(x[::-2], y[::-2])
    with pytest.warns(UserWarning, match="10 of these 50 rows were also given to `fit`"):
        model.calibrate(np.concatenate([x[:10], new_x]), np.concatenate([y[:10], new_y]))
    model.fit(x.round(1), y.round()).calibrate(new_x.round(1), new_y.round())  # Repeats by chance are fine.


def test_an_interval_with_no_width_warns():
    model = calibrated()
    model.scores_ = model.scores_ - 100
    with pytest.warns(UserWarning, match="1 of 1 intervals have no width"):
        assert np.ptp(model.predict_interval([[0.0]])) == 0


def test_calls_out_of_order_and_too_few_calibration_rows():
    model, new = KsosRegressor(LinearRegression(), **FIXED), [[0.0]]
    with pytest.raises(NotFittedError):
        model.calibrate(*sample(20))
    with pytest.raises(NotFittedError, match="calibrate"):
        calibrated().fit(*sample(40)).predict_interval(new)
    with pytest.raises(InputError, match="rows that `fit` was given"):
        model.fit(*sample(40)).calibrate(*sample(40))
    with pytest.warns(UserWarning, match="infinite.* at least 9 .* there are 8"):
        model.calibrate(*sample(8, 1))
    with pytest.warns(UserWarning, match="infinite"):
        assert model.predict_interval(new).tolist() == [[-math.inf, math.inf]]
    assert np.isfinite(model.predict_interval(new, alpha=0.2)).all()


def test_scikit_learns_estimator_checks():
    model = KsosRegressor(LinearRegression(), **FIXED | {"rank": 1, "tol": 0.1})
    statuses = [each["status"] for each in check_estimator(model, on_skip=None)]
    assert statuses.count("passed") > 40


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"regressor": LinearRegression}, "must be an object with predict"),
        ({"alpha": 90}, "0.1 gives 90%"),
        ({"criterion": "hisc"}, "Did you mean 'hsic'"),
        ({"penalty": [1, -1]}, "penalty.* 0 or more"),
        ({"length_scale": []}, "at least one value"),
        ({"width_weight": [10, -1]}, "width_weight.* 0 or more"),
        ({"length_scale": "auto"}, "length_scale must be"),
        ({"frobenius_weight": 0}, "above 0"),
        ({"device": "gpu"}, "device 'gpu'"),
        ({"folds": 11}, "at least 22 samples"),
        ({"y": np.ones(19)}, "20 rows, but y has 19"),
        ({"y": np.ones((20, 2))}, "one number for each row"),
        ({"y": [1] * 19 + [math.inf]}, "row 19"),
        ({"y": np.ones(20)}, "Is y constant"),
        ({"X": np.arange(20)}, "2D array"),
        ({"X": pd.DataFrame({"day": pd.date_range("2020", periods=20), "size": 1.0})}, "or a `transformer`"),
        ({"X": np.ones((0, 1))}, "0 sample"),
    ],
)
def test_bad_input_to_the_estimator(options, message):
    given = dict(zip("Xy", sample(20), strict=True)) | {"regressor": DummyRegressor()} | options
    x, y = given.pop("X"), given.pop("y")
    with pytest.raises(InputError, match=message):
        KsosRegressor(**given).fit(x, y)


@pytest.mark.parametrize(
    ("x", "residuals", "message"),
    [
        ([], [], "empty"),
        ([1, 2], [1], "2 rows"),
        ([1], [math.nan], "NaN"),
        (["a"], [1], "numbers"),
        ([1], [0], "is 0"),
    ],
)
def test_bad_input_to_the_bands(x, residuals, message):
    with pytest.raises(InputError, match=message):
        fit_bands(x, residuals, length_scale=1, penalty=1)
