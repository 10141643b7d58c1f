"""The `ksos-conformal` study's three kinds of cell."""

import math
import time
import warnings
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from hwbed.core.arrays import Floats
from hwbed.core.errors import InputError
from hwbed.core.study import Context, Result
from hwbed.methods.ksos import conformal
from hwbed.methods.ksos.bands import Bands, fit_bands
from hwbed.methods.ksos.estimator import WILD_ROWS, KsosRegressor
from hwbed.methods.ksos.inputs import BandInputs
from hwbed.methods.ksos.study import arms, measures, rivals
from hwbed.methods.ksos.study.problems import Problem, Rows
from hwbed.methods.ksos.study.settings import KsosConformal
from hwbed.methods.shared.experiment.arms import run_arms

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


def _fitted(
    settings: KsosConformal, train: Rows, process: Any, context: Context, *, symmetric: bool = False
) -> KsosRegressor:
    regressor = settings.regressor.load() if settings.regressor else process
    seed = _seed(context)
    unseeded = [name for name, value in regressor.get_params().items() if value is None]
    regressor.set_params(**{name: seed for name in unseeded if name.endswith("random_state")})
    options = settings.model_dump(include={"alpha", "robust", "folds", "rank"})
    options |= {"length_scale": settings.length_scales, "width_weight": settings.width_weights}
    options["penalty"] = math.inf if symmetric else (*settings.penalties, math.inf)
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


class _Raw(NamedTuple):
    """An arm's intervals before calibration."""

    intervals: Floats
    towards: Floats | None = None
    """What calibration shrinks them towards, if anything."""


@dataclass
class _Draw:
    """One draw of a problem, and the fits that its arms share. Each is made when an arm first needs it."""

    settings: KsosConformal
    train: Rows
    held_out: Rows
    context: Context
    fits: list[dict[str, Any]] = field(default_factory=list)

    @cached_property
    def process(self) -> Any:
        return rivals.gaussian_process(self.train)

    @cached_property
    def model(self) -> KsosRegressor:
        return _fitted(self.settings, self.train, self.process, self.context)

    @cached_property
    def centre(self) -> Floats:
        return np.ravel(self.model._centring.predict(self.held_out.x))

    def _of_bands(self, arm: str, model: KsosRegressor, centre: Floats, bands: Bands, weight: float) -> _Raw:
        self.fits.append({"arm": arm, "width_weight": weight} | _figures(bands))
        return _Raw(*model._raw_intervals(centre, model._inputs(self.held_out.x), bands))

    def _other_choice(self, arm: str) -> _Raw:
        """Fit the best of those candidates of kSoS's tuning that this arm may choose."""
        table = self.model.tuning_
        assert table is not None
        allowed = {
            arms.SYMMETRIC: table["penalty"] == math.inf,
            arms.UNTUNED: table["width_weight"] == table["width_weight"].min(),
            arms.HSIC: table["chosen_by_hsic"],
        }
        chosen = tuple(table[allowed[arm]].nsmallest(1, "interval_score").iloc[0, :3])
        bands = self.model._bands(*_sound_rows(self.model, self.train), chosen, _seed(self.context))
        return self._of_bands(arm, self.model, self.centre, bands, chosen[2])

    def _control(self) -> _Raw:
        count = max(round(self.settings.control_rows * len(self.train.y)), 2 * self.settings.folds)
        fewer = self.train[:count]
        model = _fitted(self.settings, fewer, rivals.gaussian_process(fewer), self.context, symmetric=True)
        centre = np.ravel(model._centring.predict(self.held_out.x))
        return self._of_bands(arms.CONTROL, model, centre, model.bands_, model.width_weight_)

    def raw(self, arm: str) -> _Raw:
        train, held_out, alpha = self.train, self.held_out, self.settings.alpha
        match arm:
            case arms.KSOS:
                return self._of_bands(
                    arm, self.model, self.centre, self.model.bands_, self.model.width_weight_
                )
            case arms.CONTROL:
                return self._control()
            case arms.CONSTANT:
                return _Raw(self.centre[:, None] + np.zeros(2))
            case arms.SHIFTED:
                return _Raw(self.centre[:, None] + rivals.shortest_window(self.model.residuals_, alpha))
            case arms.FOREST:
                trees, seed = self.settings.trees, _seed(self.context)
                return _Raw(rivals.quantile_forest(train, held_out, alpha, trees, seed))
            case arms.GP:
                return _Raw(rivals.homoscedastic(self.process, train, held_out, alpha))
            case arms.VARYING_GP:
                return _Raw(rivals.heteroscedastic(self.process, train, held_out, alpha))
        return self._other_choice(arm)


@dataclass(frozen=True)
class Compared:
    """Every arm on one draw of a problem. They are one cell because the kSoS arms share their tuning."""

    settings: KsosConformal
    problem: Problem
    has_control: bool

    def run(self, context: Context) -> Result:
        settings, (train, held_out) = self.settings, self.problem.draw(context.rng(self.problem.name))
        draw = _Draw(settings, train, held_out, context)
        names = [arms.KSOS, arms.SYMMETRIC, *(arms.RIVALS[name] for name in settings.rivals)]
        ran = run_arms([*names, arms.CONTROL] if self.has_control else names, draw.raw)
        context.progress(0.9)
        columns = BandInputs(None, train.x, train.y, robust=settings.robust)(held_out.x)
        if arms.KSOS in ran.finished:
            columns = np.column_stack([columns, draw.centre])
        groups, rng = measures.groups_of(columns), context.rng("splits")
        orders = np.array([rng.permutation(len(columns)) for _ in range(settings.splits)])
        found = {
            arm: measures.measured(raw.intervals, held_out.y, groups, orders, settings.alpha, raw.towards)
            for arm, raw in ran.finished.items()
        }
        tables = {"arms": pd.DataFrame([{"arm": arm} | row for arm, row in found.items()])}
        if draw.fits:
            tables["fits"] = pd.DataFrame(draw.fits)
        if arms.KSOS not in found:
            return ran.reported(Result({}, tables))
        model = draw.model
        tables["candidates"] = pd.DataFrame(model.tuning_)
        if self.problem.table is None and context.repeat == 0:
            tables["examples"] = _examples(ran.finished, held_out, settings.alpha)
        metrics = found[arms.KSOS] | _figures(model.bands_)
        metrics |= {"width_weight": model.width_weight_, "wild_rows": len(model.wild_rows_)}
        return ran.reported(Result(metrics, tables, checks=_checks(model, train, held_out)))


def _examples(raws: dict[str, _Raw], held_out: Rows, alpha: float) -> pd.DataFrame:
    points, tables = held_out.x.assign(y=held_out.y), []
    for arm, raw in raws.items():
        if arm in (arms.KSOS, arms.SYMMETRIC, arms.FOREST):
            lower, upper = conformal.fitted_to(raw.intervals, held_out.y, alpha, raw.towards).T
            tables.append(points.assign(arm=arm, lower=lower, upper=upper).head(_DRAWN_ROWS))
    return pd.concat(tables, ignore_index=True)
