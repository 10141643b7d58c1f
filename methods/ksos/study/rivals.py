"""The default regressor, and the rival intervals before calibration. Each is [held-out rows, 2]."""

import math
import warnings
from typing import Any

import numpy as np
from quantile_forest import RandomForestQuantileRegressor
from scipy.optimize import minimize
from scipy.special import ndtri
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.model_selection import cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hwbed.core.arrays import Floats
from hwbed.methods.ksos import conformal
from hwbed.methods.ksos.study.problems import Rows
from hwbed.methods.ksos.wild import MOST_FAR, far_values

_LIKELIHOOD_ROWS = 250
_LEAF_SIZES = (2, 5, 10, 20, 40)
_FEWEST_TRIAL_TREES = 20
_LOG_CHI_SQUARED = -1.2704  # The mean of ln ε², for a standard Gaussian ε


def _likeliest(cost: Any, start: Floats, bounds: Any) -> tuple[Floats, float]:
    """Stop once a step gains only thousandths of a nat, well before scikit-learn would."""
    found = minimize(cost, start, method="L-BFGS-B", jac=True, bounds=bounds, options={"ftol": 1e-5})
    return found.x, float(found.fun)


def gaussian_process(train: Rows) -> Any:
    """Return an unfitted Matérn-5/2 process, whose kernel is fixed at the likeliest on the first rows.

    Rows with a far value are passed over, since one would make it take all the rest for noise.
    """
    kernel = ConstantKernel() * Matern(math.sqrt(train.x.shape[1]), (1e-2, 1e3), nu=2.5) + WhiteKernel(0.3)
    far = far_values(np.column_stack([train.x, train.y])).any(1)
    if far.mean() <= MOST_FAR:
        train = train[np.flatnonzero(~far).tolist()]
    x = StandardScaler().fit_transform(train.x)
    trial = GaussianProcessRegressor(kernel, optimizer=_likeliest, normalize_y=True)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # such as at a flat fit
        trial.fit(x[:_LIKELIHOOD_ROWS], train.y[:_LIKELIHOOD_ROWS])
    fixed = GaussianProcessRegressor(trial.kernel_, optimizer=None, normalize_y=True)
    return make_pipeline(StandardScaler(), fixed)


def homoscedastic(process: Any, train: Rows, held_out: Rows, alpha: float) -> Floats:
    mean, deviation = clone(process).fit(train.x, train.y).predict(held_out.x, return_std=True)
    return np.asarray(mean[:, None] + conformal.around_zero(ndtri(1 - alpha / 2) * deviation[:, None]))


def heteroscedastic(process: Any, train: Rows, held_out: Rows, alpha: float) -> Floats:
    """A second process learns the log variance from out-of-fold errors, and the first is refitted with it."""
    spread = train.y.std()
    squares = np.square((train.y - cross_val_predict(process, train.x, train.y)) / spread)
    logs = Rows(train.x, np.log(squares + 1e-3 * squares.mean()) - _LOG_CHI_SQUARED)
    noise = gaussian_process(logs).fit(logs.x, logs.y)
    refitted = clone(process)
    refitted[-1].set_params(kernel=process[-1].kernel.k1, alpha=np.exp(noise.predict(train.x)))
    mean, deviation = refitted.fit(train.x, train.y).predict(held_out.x, return_std=True)
    deviation = np.sqrt(deviation**2 + spread**2 * np.exp(noise.predict(held_out.x)))
    return np.asarray(mean[:, None] + conformal.around_zero(ndtri(1 - alpha / 2) * deviation[:, None]))


def shortest_window(residuals: Floats, alpha: float) -> Floats:
    """Return the ends of the shortest range that holds 1 − α of the residuals."""
    ordered, held = np.sort(residuals), math.ceil((1 - alpha) * len(residuals) - 1e-9)
    start = int((ordered[held - 1 :] - ordered[: len(ordered) - held + 1]).argmin())
    return ordered[[start, start + held - 1]]


def quantile_forest(train: Rows, held_out: Rows, alpha: float, trees: int, seed: int) -> Floats:
    """Return its α/2 and 1 − α/2 quantiles, at the leaf size with the best out-of-bag interval score."""
    scaler, spread = StandardScaler().fit(train.x), train.y.std()  # Trees split in float32.
    x, y = scaler.transform(train.x), (train.y - train.y.mean()) / spread
    levels = [alpha / 2, 1 - alpha / 2]

    def grown(count: int, leaf: int) -> Any:
        options = {"min_samples_leaf": leaf, "max_samples_leaf": None, "random_state": seed}
        return RandomForestQuantileRegressor(count, **options).fit(x, y)

    def loss(leaf: int) -> float:
        forest = grown(max(trees // 5, min(trees, _FEWEST_TRIAL_TREES)), leaf)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # A row may be in every bag.
            raw = forest.predict(x, quantiles=levels, oob_score=True)
        seen = np.isfinite(raw).all(1)
        intervals = conformal.fitted_to(raw[seen], y[seen], alpha)
        return float(conformal.interval_scores(intervals, y[seen], alpha).mean())

    leaf = min(_LEAF_SIZES, key=loss)
    quantiles = grown(trees, leaf).predict(scaler.transform(held_out.x), quantiles=levels)
    return np.asarray(train.y.mean() + spread * quantiles)
