"""The `ksos-conformal` study's three kinds of cell."""

import math
import time
import warnings
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.methods.ksos import conformal
from hwbed.methods.ksos.bands import Bands, fit_bands
from hwbed.methods.ksos.estimator import WILD_ROWS, KsosRegressor
from hwbed.methods.ksos.study import arms, measures, rivals
from hwbed.methods.ksos.study.problems import Problem, Rows
from hwbed.methods.ksos.study.settings import KsosConformal

_FIVE_POINTS = (-1, -0.5, 0, 0.5, 1), (0.5, -0.2, 1, -0.1, 0.3)
# Points, residuals, b, λ_p and the optimum. The first has a closed form; the tests solve the others' primal.
KNOWN_OPTIMA = (
    ((0,), (1,), 1, 3, 5.0),
    (*_FIVE_POINTS, 10, 0.001, 8.89134),
    (*_FIVE_POINTS, 10, 1, 10.10882),
    (*_FIVE_POINTS, 10, 1000, 15.50855),
)
_DRAWN_ROWS = 500


def _figures(bands: Bands) -> dict[str, Any]:
    names = "length_scale", "penalty", "primal", "dual", "gap", "violation", "iterations"
    return {name: getattr(bands, name) for name in names}


class Optima:
    def run(self, context: Context) -> Result:
        rows, fit = [], partial(fit_bands, length_scale=0.5, device=context.device)
        for x, residuals, b, penalty, optimum in KNOWN_OPTIMA:
            bands = fit(x, residuals, penalty=penalty, width_weight=b)
            rows.append({"points": len(x), "optimum": optimum} | _figures(bands))
        return Result({"gap": max(row["gap"] for row in rows)}, tables={"optima": pd.DataFrame(rows)})


def _seed(context: Context) -> int:
    return int(context.rng("fit").integers(2**31))


def _fitted(settings: KsosConformal, train: Rows, process: Any, context: Context) -> KsosRegressor:
    regressor = settings.regressor.load() if settings.regressor else process
    seed = _seed(context)
    unseeded = [name for name, value in regressor.get_params().items() if value is None]
    regressor.set_params(**{name: seed for name in unseeded if name.endswith("random_state")})
    options = settings.model_dump(include={"alpha", "robust", "folds", "rank"})
    options |= {"length_scale": settings.length_scales, "penalty": (*settings.penalties, math.inf)}
    model = KsosRegressor(regressor, device=context.device, random_state=seed, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", WILD_ROWS)  # The study never calls `predict`, and counts them.
        return model.fit(train.x, train.y)


def _sound_rows(model: KsosRegressor, train: Rows) -> tuple[Floats, Floats]:
    """Return the inputs and the residuals that the bands were fitted to."""
    x, residuals = model._inputs(train.x), model.residuals_ / model.scale_
    return np.delete(x, model.wild_rows_, 0), np.delete(residuals, model.wild_rows_)


def require_fits(regressor: Any, problem: Problem) -> None:
    """Try the user's regressor once, on the columns that it will get."""
    train = problem.draw(np.random.default_rng(0))[0]
    try:
        regressor.fit(train.x, train.y)
        regressor.predict(train.x[:2])
    except Exception as error:
        columns = ", ".join(train.x.columns[:20])
        raise InputError(
            f"it fails on your table ({type(error).__name__}: {error}). It gets a DataFrame of numbers, with "
            f"any text already encoded: {columns}."
        ) from error


def _checks(model: KsosRegressor, train: Rows, held_out: Rows) -> dict[str, bool]:
    with warnings.catch_warnings():
        # Empty intervals show in the worst group's coverage.
        warnings.filterwarnings("ignore", ".* intervals have no width")
        intervals = model.calibrate(held_out.x, held_out.y).predict_interval(held_out.x)
    misses = int((~(conformal.scores(intervals, held_out.y) <= 0)).sum())
    allowed = (len(intervals) + 1) * model.alpha
    x, residuals = _sound_rows(model, train)
    outside = conformal.scores(conformal.around_zero(model.bands_(x, device=model.device)), residuals).max()
    return {
        "The bands enclose every residual that they were fitted to": bool(outside < 1e-6),
        "No dual value exceeds its feasible primal value": model.bands_.gap > -1e-9,
        "Intervals miss fewer than (N + 1)α of their N calibration rows": misses < allowed,
    }


@dataclass(frozen=True)
class Large:
    settings: KsosConformal
    problem: Problem

    def run(self, context: Context) -> Result:
        train, held_out = self.problem.draw(context.rng("large"))
        process, start = rivals.gaussian_process(train), time.perf_counter()
        model = _fitted(self.settings, train, process, context)
        metrics = {"rows": len(train.y), "seconds": time.perf_counter() - start} | _figures(model.bands_)
        return Result(metrics, checks=_checks(model, train, held_out))


@dataclass(frozen=True)
class Compared:
    """Every arm on one draw of a problem. They are one cell because the kSoS arms share their tuning."""

    settings: KsosConformal
    problem: Problem

    def run(self, context: Context) -> Result:
        alpha, (train, held_out) = self.settings.alpha, self.problem.draw(context.rng(self.problem.name))
        process = rivals.gaussian_process(train)
        model = _fitted(self.settings, train, process, context)
        context.progress(0.5)
        centre, x = np.ravel(model._centring.predict(held_out.x)), model._inputs(held_out.x)
        seed = _seed(context)
        bands = _bands_by_arm(model, train, seed)
        raw: dict[str, Floats] = {}
        towards: dict[str, Floats | None] = {}
        for arm, fitted in bands.items():
            raw[arm], towards[arm] = model._raw_intervals(centre, x, fitted)
        raw[arms.CONSTANT] = centre[:, None] + np.zeros(2)
        raw[arms.SHIFTED] = centre[:, None] + rivals.shortest_window(model.residuals_, alpha)
        raw[arms.FOREST], leaf = rivals.quantile_forest(train, held_out, alpha, self.settings.trees, seed)
        raw[arms.GP] = rivals.homoscedastic(process, train, held_out, alpha)
        raw[arms.VARYING_GP] = rivals.heteroscedastic(process, train, held_out, alpha)
        context.progress(0.9)
        groups, rng = measures.groups_of(np.column_stack([x, centre])), context.rng("splits")
        orders = np.array([rng.permutation(len(x)) for _ in range(self.settings.splits)])
        found = {
            arm: measures.measured(each, held_out.y, groups, orders, alpha, towards.get(arm))
            for arm, each in raw.items()
        }
        tables = {
            "arms": pd.DataFrame([{"arm": arm} | row for arm, row in found.items()]),
            "fits": pd.DataFrame([{"arm": arm} | _figures(each) for arm, each in bands.items()]),
            "candidates": pd.DataFrame(model.tuning_),
        }
        if self.problem.table is None and context.repeat == 0:
            tables["examples"] = _examples(raw, towards, held_out, alpha)
        metrics = found[arms.KSOS] | _figures(model.bands_) | {"forest_leaf_size": leaf}
        metrics["wild_rows"] = len(model.wild_rows_)
        return Result(metrics, tables, checks=_checks(model, train, held_out))


def _bands_by_arm(model: KsosRegressor, train: Rows, seed: int) -> dict[str, Bands]:
    table, (x, residuals) = model.tuning_, _sound_rows(model, train)
    assert table is not None
    chosen = {
        arms.HSIC: table[table["chosen_by_hsic"]].iloc[0],
        arms.SYMMETRIC: table[table["penalty"] == math.inf].nsmallest(1, "interval_score").iloc[0],
    }
    solver = model._solver(seed)
    return {arms.KSOS: model.bands_} | {
        arm: fit_bands(x, residuals, length_scale=row["length_scale"], penalty=row["penalty"], **solver)
        for arm, row in chosen.items()
    }


def _examples(
    raw: dict[str, Floats], towards: dict[str, Floats | None], held_out: Rows, alpha: float
) -> pd.DataFrame:
    points, tables = held_out.x.assign(y=held_out.y), []
    for arm in (arms.KSOS, arms.FOREST, arms.SHIFTED):
        lower, upper = conformal.fitted_to(raw[arm], held_out.y, alpha, towards.get(arm)).T
        tables.append(points.assign(arm=arm, lower=lower, upper=upper).head(_DRAWN_ROWS))
    return pd.concat(tables, ignore_index=True)
