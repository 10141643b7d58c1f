"""The scikit-learn estimator: a regressor, bands around its residuals, and their calibration."""

import contextlib
import math
import warnings
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.utils import _safe_indexing, indexable
from sklearn.utils.validation import check_is_fitted, check_random_state, validate_data

from hwbed.core.arguments import require_count, require_number
from hwbed.core.arrays import Floats, Mask
from hwbed.core.errors import InputError, require_choice
from hwbed.methods.ksos import conformal
from hwbed.methods.ksos.bands import Bands, checked_weights, fit_bands, require_device, require_penalty
from hwbed.methods.ksos.dual import Weights
from hwbed.methods.ksos.floor import Floor
from hwbed.methods.ksos.grid import CRITERIA, LENGTH_SCALES, PENALTIES, WIDTH_WEIGHTS
from hwbed.methods.ksos.inputs import BandInputs, require_regressor, vector
from hwbed.methods.ksos.overlap import require_fresh, row_hashes
from hwbed.methods.ksos.tuning import tune
from hwbed.methods.ksos.wild import screen

WILD_ROWS = "Wild rows move the regressor"


class KsosRegressor(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """Wraps a regressor. Call `fit`, then `calibrate` on other rows, then `predict_interval`.

    An interval holds a new y with probability at least 1 − `alpha`, on average over x, if the new row and the
    calibration rows are exchangeable.

    regressor: It is cloned. The bands are fitted to its out-of-fold residuals, and it is then refitted.
    prefit: Use the regressor as it is. The rows given to `fit` must then be new to it.
    length_scale: The kernel's length scale, or several. Columns are standardised and divided by √columns.
    penalty: The symmetry penalty λ_p, or several. At 0 the bands are independent, and at inf they are equal.
    width_weight: How much narrow bands count against smooth ones, b, or several.
    criterion: How to choose, out of fold: "interval_score" (ours) or "hsic" (the paper's, reconstructed).
    robust: Our addition. Intervals are built without wild (outlying) fitting rows, shrink in proportion, and
        do not thin far from the data. False is the paper's method, which encloses every residual.
    transformer: Makes the numbers that the bands depend on. By default X, with a DataFrame's text one-hot.
    folds: For the residuals, and for choosing.
    rank, trace_weight, frobenius_weight, tol, max_iter, device: As in `fit_bands`.
    random_state: Seeds the folds, the landmarks and the bootstrap.

    `fit` sets `regressor_` (fitted to every row), `wild_rows_` (their positions), `residuals_`, `scale_` (the
    root mean square of those that are not wild), `bands_` (in units of it), `width_weight_` and `tuning_` (a
    row for each candidate, or None if there is one). `calibrate` sets `scores_`.
    """

    def __init__(
        self,
        regressor: Any,
        *,
        alpha: float = 0.1,
        prefit: bool = False,
        length_scale: float | Sequence[float] = LENGTH_SCALES,
        penalty: float | Sequence[float] = PENALTIES,
        criterion: str = "interval_score",
        robust: bool = True,
        transformer: Any = None,
        folds: int = 5,
        rank: int = 20,
        width_weight: float | Sequence[float] = WIDTH_WEIGHTS,
        trace_weight: float = 1.0,
        frobenius_weight: float = 1.0,
        tol: float = 1e-6,
        max_iter: int = 100,
        device: str = "cpu",
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.regressor = regressor
        self.alpha = alpha
        self.prefit = prefit
        self.length_scale = length_scale
        self.penalty = penalty
        self.criterion = criterion
        self.robust = robust
        self.transformer = transformer
        self.folds = folds
        self.rank = rank
        self.width_weight = width_weight
        self.trace_weight = trace_weight
        self.frobenius_weight = frobenius_weight
        self.tol = tol
        self.max_iter = max_iter
        self.device = device
        self.random_state = random_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Release 0.1.0 had only the paper's method, and its pickles keep it."""
        if "robust" not in state:
            state = state | {"robust": False}
            if "regressor_" in state:
                state |= {"wild_rows_": np.zeros(0, int), "_centring": state["regressor_"], "_floor": None}
        super().__setstate__(state)

    def _checked_grid(self) -> tuple[list[float], list[float], list[Weights]]:
        """Refuse bad parameters before the long work. Return what to choose from, in rising order."""
        require_regressor(self.regressor, prefit=self.prefit)
        _require_alpha(self.alpha)
        require_choice("criterion", self.criterion, CRITERIA)
        for name, least in (("folds", 2), ("rank", 1), ("max_iter", 1)):
            require_count(name, getattr(self, name), least=least)
        if not isinstance(self.robust, bool | np.bool_):
            raise InputError(f"robust must be True or False; got {self.robust!r}.")
        require_number("tol", self.tol)
        require_device(self.device)
        given = self.length_scale, self.penalty, self.width_weight
        scales, penalties, widths = (np.array(each, object).ravel() for each in given)
        if not (scales.size and penalties.size and widths.size):
            raise InputError("length_scale, penalty and width_weight each need at least one value.")
        for scale in scales:
            require_number("length_scale", scale)
        for penalty in penalties:
            require_penalty(penalty)
        weights = {checked_weights(width, self.trace_weight, self.frobenius_weight) for width in widths}
        rising = sorted(weights, key=lambda each: each.width)
        return sorted(set(map(float, scales))), sorted(set(map(float, penalties))), rising

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the regressor, choose and fit the bands, and forget any calibration."""
        scales, penalties, weights = self._checked_grid()
        inputs, seed = BandInputs(self.transformer, X, y, robust=self.robust), _seed(self.random_state)
        x = inputs(X)
        y = vector("y", y, len(x))
        if len(y) < 2 * self.folds:
            need = f"{self.folds} folds need at least {2 * self.folds} samples"
            raise InputError(f"{need}; got n_samples={len(y)}.")
        regressor, centring, wild, residuals = self._regressors(X, x, y, seed)
        kept_x, kept = x[~wild], residuals[~wild]
        scale = math.hypot(*kept) / math.sqrt(len(kept))
        if not scale:
            raise InputError(
                "the regressor predicts every y exactly, so there is nothing to fit bands to. Is y constant, "
                "or has a prefit regressor seen these rows?"
            )
        scaled = kept / scale
        tuning, chosen = None, (scales[0], penalties[0], weights[0].width)
        if len(scales) * len(penalties) * len(weights) > 1:
            tuning = tune(
                torch.as_tensor(kept_x, device=self.device),
                torch.as_tensor(scaled, device=self.device),
                length_scales=scales,
                penalties=penalties,
                rank=self.rank,
                weights=weights,
                folds=self.folds,
                alpha=self.alpha,
                seed=seed,
                shrink=self.robust,
            )
            chosen = tuple(tuning[tuning[f"chosen_by_{self.criterion}"]].iloc[0, :3])
        bands = self._bands(kept_x, scaled, chosen, seed)
        validate_data(self, X, skip_check_array=True)
        self.regressor_, self.residuals_, self.scale_ = regressor, residuals, scale
        self.bands_, self.tuning_, self.n_iter_ = bands, tuning, bands.iterations
        self.width_weight_ = float(chosen[2])
        self._inputs, self._fitted_on = inputs, row_hashes(x, y)
        self.wild_rows_, self._centring = np.flatnonzero(wild), centring
        self._floor = Floor.under(bands, kept_x) if self.robust else None
        if hasattr(self, "scores_"):
            del self.scores_
        if centring is not regressor:
            self._warn_if_moved(X, wild)
        return self

    def _bands(self, x: Floats, residuals: Floats, chosen: Sequence[float], seed: int) -> Bands:
        options: dict[str, Any] = dict(zip(("length_scale", "penalty", "width_weight"), chosen, strict=True))
        fixed = "rank", "trace_weight", "frobenius_weight", "tol", "max_iter", "device"
        options |= {name: getattr(self, name) for name in fixed}
        return fit_bands(x, residuals, random_state=seed, **options)

    def _regressors(self, X: Any, x: Floats, y: Floats, seed: int) -> tuple[Any, Any, Mask, Floats]:
        """Return the regressor of all rows, that of the sound ones, the wild rows, and out-of-fold errors."""
        folds = list(KFold(self.folds, shuffle=True, random_state=seed % 2**32).split(x))

        def residuals_without(wild: Mask) -> Floats:
            splits = [(train[~wild[train]], test) for train, test in folds]
            predicted = cross_val_predict(self.regressor, X, y, cv=splits)
            return y - vector("the regressor's prediction", predicted, len(y))

        wild, regressor = np.zeros(len(y), bool), self.regressor
        if self.prefit:
            residuals = y - _predicted(regressor, X, len(y))
        else:
            residuals, regressor = residuals_without(wild), clone(regressor)
            regressor.fit(X, y)
        if not self.robust:
            return regressor, regressor, wild, residuals
        if not self.prefit:
            # The regressor may fail without a row, as when its encoder refuses unseen categories.
            with contextlib.suppress(ValueError):
                wild, refitted = screen(residuals, x, residuals_without)
                centring = regressor
                if wild.any():
                    centring = clone(self.regressor)
                    centring.fit(_safe_indexing(indexable(X)[0], np.flatnonzero(~wild)), y[~wild])
                return regressor, centring, wild, refitted
        return regressor, regressor, *screen(residuals, x, lambda _: residuals)

    def _warn_if_moved(self, X: Any, wild: Mask) -> None:
        moved = _predicted(self.regressor_, X, len(wild)) - _predicted(self._centring, X, len(wild))
        if math.hypot(*moved[~wild]) / math.sqrt((~wild).sum()) > self.scale_ / 2:
            rows = ", ".join(map(str, self.wild_rows_[:10]))
            warnings.warn(
                f"{WILD_ROWS}: {wild.sum():,} of {len(wild):,}, at {rows}, counting from 0. The intervals "
                "leave them out, but `predict` does not. If they are mistakes, correct or drop them.",
                stacklevel=3,
            )

    def _band_inputs(self, X: Any) -> Floats:
        check_is_fitted(self)
        if isinstance(X, pd.DataFrame) or self.transformer is not None or np.ndim(np.asarray(X)) == 2:
            validate_data(self, X, skip_check_array=True, reset=False)
        return self._inputs(X)

    def _raw_intervals(self, centre: Floats, x: Floats, bands: Bands) -> tuple[Floats, Floats | None]:
        """Return the intervals before calibration, and what it shrinks them towards, if anything."""
        reach = bands(x, device=self.device)
        if self._floor is not None:
            reach = np.maximum(reach, self._floor(x))
        intervals = centre[:, None] + conformal.around_zero(self.scale_ * reach)
        return intervals, None if self._floor is None else centre

    def calibrate(self, X: Any, y: Any) -> Self:
        """Score rows that neither `fit` nor the regressor has seen. They replace any earlier ones."""
        x = self._band_inputs(X)
        y = vector("y", y, len(x))
        require_fresh(row_hashes(x, y), self._fitted_on)
        raw, centre = self._raw_intervals(_predicted(self._centring, X, len(x)), x, self.bands_)
        self.scores_: Floats = conformal.scores(raw, y, centre)
        self._margin(self.alpha)
        return self

    def _margin(self, alpha: float) -> float:
        _require_alpha(alpha)
        if len(self.scores_) < (least := conformal.fewest_points(alpha)):
            warnings.warn(
                f"Intervals are infinite: alpha = {alpha:g} needs at least {least:,} calibration points, "
                f"and there are {len(self.scores_):,}.",
                stacklevel=3,
            )
        return conformal.margin(self.scores_, alpha)

    def predict(self, X: Any) -> Floats:
        """Return the regressor's predictions. On skewed noise, one can lie outside its interval."""
        rows = len(self._band_inputs(X))
        return _predicted(self.regressor_, X, rows)

    def predict_interval(self, X: Any, *, alpha: float | None = None) -> Floats:
        """Return [rows, 2]: the lower and upper ends. An interval that would be empty warns."""
        x = self._band_inputs(X)
        if not hasattr(self, "scores_"):
            advice = "Call `calibrate`, on rows that `fit` did not see, before `predict_interval`."
            raise NotFittedError(advice)
        margin = self._margin(self.alpha if alpha is None else alpha)
        raw, centre = self._raw_intervals(_predicted(self._centring, X, len(x)), x, self.bands_)
        intervals = conformal.widened(raw, margin, centre)
        if len(points := np.flatnonzero(intervals[:, 0] == intervals[:, 1])):
            warnings.warn(
                f"{len(points):,} of {len(x):,} intervals have no width, the first in row {points[0]}. Do "
                "not trust those: calibration narrowed them all, and the bands were already thin there.",
                stacklevel=2,
            )
        return intervals


def _predicted(regressor: Any, X: Any, rows: int) -> Floats:
    return vector("the regressor's prediction", regressor.predict(X), rows)


def _seed(random_state: int | np.random.RandomState | None) -> int:
    if random_state is None or isinstance(random_state, np.random.RandomState):
        return int(check_random_state(random_state).randint(2**31))
    require_count("random_state", random_state, least=0)
    return random_state


def _require_alpha(alpha: float) -> None:
    require_number("alpha", alpha)
    if alpha >= 1:
        raise InputError(f"alpha is the share of misses, below 1: 0.1 gives 90% intervals. Got {alpha!r}.")
