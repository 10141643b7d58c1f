"""The shipped experiments, one function a part. Each returns its raw figures as tables."""

import math
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.stats import norm, wasserstein_distance

from hwbed.core.arrays import Floats
from hwbed.core.study import Context, Result
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.fitting import FEW_DRAWS
from hwbed.methods.pvi.rows import Rows, read_rows
from hwbed.methods.pvi.study import examples
from hwbed.methods.pvi.study.datasets import regression
from hwbed.methods.pvi.study.examples import FEATURES, GAUSSIAN, GOLF, HINGE
from hwbed.methods.pvi.study.fitter import Fitter
from hwbed.methods.pvi.study.settings import Bias, Control, Gaussian, Golf, Simulator, Slopes
from hwbed.methods.shared.torch_setup import seeded

_PAIR = ("log", "vi")
_SLOPES = {f"slopes[{index}]": name for index, name in enumerate(FEATURES)}
_CHECKED_ROWS = 20
_BIN_EDGES = np.linspace(0, math.pi, 49)


def _rows(context: Context, y: Any, x: Any = None) -> Rows:
    return read_rows(y, x, torch.empty(0, dtype=torch.float32, device=context.device))


def _spread(found: Fit) -> float:
    return float(found.summary()["sd"].iloc[0])


def _optimum(rows: Rows) -> float:
    """Return the exact log-score optimum of the Gaussian example's spread."""
    return math.sqrt(max(float(rows.y.var(correction=0)) - 1, 0))


def _matches_closed_form(found: Fit, y: Any) -> bool:
    """The Gaussian example's mixture is N(mean, 1 + sd²). Its bulk is compared: draws seldom reach a tail."""
    mean, sd = found.summary().iloc[0][["mean", "sd"]]
    width = math.hypot(sd, 1)
    y = y[(y - mean).abs().argsort()[:_CHECKED_ROWS]]
    z = (y.cpu().numpy() - mean) / width
    logs, crps = (float(found.evaluate(y, score=name, draws=20_000).mean()) for name in ("log", "crps"))
    exact_crps = -width * (z * (2 * norm.cdf(z) - 1) + 2 * norm.pdf(z) - 1 / math.sqrt(math.pi)).mean()
    log_error = abs(logs - (norm.logpdf(z).mean() - math.log(width)))
    return bool(log_error < 0.05 * math.sqrt(width) and abs(crps - exact_crps) < 0.03 * width)


def gaussian_rows(plan: Gaussian, context: Context) -> list[Rows]:
    """Return the training rows and the test rows."""
    return [_rows(context, y) for y in context.rng("gaussian").normal(0, plan.sd, (2, plan.rows))]


def gaussian(plan: Gaussian, context: Context) -> Result:
    arms = ("vi", "log", "crps", "interval")
    train, test = gaussian_rows(plan, context)
    fitter = Fitter("gaussian", plan, context, len(arms))

    def fitted(arm: str) -> dict[str, Any]:
        found = fitter(arm, GAUSSIAN, train)
        exact = 1 / math.sqrt(plan.rows + 1) if arm == "vi" else _optimum(train)
        scores = {
            f"test_{name}": float(found.evaluate(test.y, score=name, draws=2000).mean()) for name in arms[1:]
        }
        return {"arm": arm, "sd": _spread(found), "exact_sd": exact} | scores

    table = list(fitter.each(arms, fitted).values())
    is_exact = all(_matches_closed_form(each, test.y) for each in fitter.fits)
    is_near = any(row["arm"] == "vi" and abs(row["sd"] / row["exact_sd"] - 1) < 0.25 for row in table)
    checks = {
        "On the Gaussian example, each fit's log score and CRPS match their closed forms": is_exact,
        "On the Gaussian example, ordinary VI's spread is within 25% of the exact posterior's": is_near,
    }
    return fitter.result(checks, gaussian=table)


def control(plan: Control, context: Context) -> Result:
    rng, table = context.rng("control"), []
    fitter = Fitter("control", plan, context, len(plan.sizes) * plan.data_sets)
    for index, share in enumerate((np.arange(plan.data_sets) + rng.random(plan.data_sets)) / plan.data_sets):
        for size in sorted(plan.sizes):
            rows = _rows(context, examples.standard_normal_at(share, size, rng))
            found = fitter("log", GAUSSIAN, rows, stream=index)
            table.append({"rows": size, "sd": _spread(found), "exact_sd": _optimum(rows)})
    return fitter.result(control=table)


def bias(plan: Bias, context: Context) -> Result:
    rows = _rows(context, context.rng("gaussian").normal(0, 2, plan.rows))
    fitter = Fitter("bias", plan, context, len(plan.draws))
    fits = fitter.each(sorted(plan.draws), lambda draws: fitter("log", GAUSSIAN, rows, draws=draws))
    table = [{"draws": draws, "sd": _spread(fits[draws]), "exact_sd": _optimum(rows)} for draws in fits]
    fitter.faults = [text for text in fitter.faults if FEW_DRAWS not in text]  # That is the experiment.
    return fitter.result(bias=table)


def golf(plan: Golf, context: Context) -> Result:
    rows = _rows(context, examples.HOLED, {"feet": examples.FEET, "tries": examples.TRIES * 1.0})
    folds = torch.arange(len(rows), device=context.device) % plan.folds
    fitter = Fitter("golf", plan, context, len(GOLF) * len(_PAIR) * (plan.folds + 1))

    def fitted(pair: tuple[str, str]) -> tuple[pd.DataFrame, pd.DataFrame]:
        name, arm = pair
        found, held_out = fitter(arm, GOLF[name], rows), torch.empty_like(rows.y)
        for fold in range(plan.folds):
            test = rows[folds == fold]
            held_out[folds == fold] = fitter(arm, GOLF[name], rows[folds != fold]).evaluate(test.y, test.x)
        shares = found.predict(rows.x, draws=4000).cpu().numpy() / examples.TRIES
        columns = {
            "feet": examples.FEET,
            "holed": examples.HOLED / examples.TRIES,
            "low": np.quantile(shares, 0.05, axis=0),
            "high": np.quantile(shares, 0.95, axis=0),
            "in_sample": found.evaluate(rows.y, rows.x, draws=20_000).tolist(),
            "held_out": held_out.tolist(),
        }
        parameters = found.summary()[["mean", "sd"]].reset_index().assign(model=name, arm=arm)
        return pd.DataFrame({"model": name, "arm": arm, **columns}), parameters

    putts, parameters = zip(*fitter.each(product(GOLF, _PAIR), fitted).values(), strict=True)
    return fitter.result(putts=pd.concat(putts), golf=pd.concat(parameters))


def slope_rows(count: int, spread: float, rng: np.random.Generator, context: Context) -> Rows:
    x, mean = examples.varying_slopes(count, spread, rng)
    return _rows(context, mean + rng.normal(size=count), x)


def slopes(plan: Slopes, context: Context) -> Result:
    rng, spreads = context.rng("slopes"), []
    fitter = Fitter("slopes", plan, context, 2 * len(plan.sizes) + plan.controls + plan.trials)
    for size in sorted(plan.sizes):
        rows = slope_rows(size, plan.spread, rng, context)
        for arm, fit in fitter.each(
            _PAIR, partial(fitter, model=regression(rows, "normal"), rows=rows)
        ).items():
            found = fit.summary()["sd"]
            spreads += [{"rows": size, "arm": arm, "slope": b, "sd": found[a]} for a, b in _SLOPES.items()]

    def diagnosed(index: int) -> pd.DataFrame:
        varying = index >= plan.controls
        rows = slope_rows(2 * plan.rows, plan.spread if varying else 0, rng, context)
        train, test = rows[: plan.rows], rows[plan.rows :]
        model = regression(train, "normal")
        fit = fitter("log", model, train, stream=index, regulariser="prior")  # As a default fit is diagnosed
        table = fitter.diagnose(fit, test).assign(data_set=index, varying=varying)
        return table.rename(_SLOPES).reset_index()

    diagnoses = fitter.each(range(plan.controls + plan.trials), diagnosed)
    return fitter.result(slopes=spreads, diagnoses=pd.concat(diagnoses.values()))


def images(count: int, context: Context) -> tuple[Rows, Floats]:
    angles = examples.hinge_angles(count, context.rng("angles"))
    assert HINGE.simulator is not None
    with seeded(context, "images"):
        return Rows(HINGE.simulator({"angle": _rows(context, angles).y[:, None]}, None)[:, 0], None), angles


def simulator(plan: Simulator, context: Context) -> Result:
    rows, angles = images(2 * plan.rows, context)
    populations, table = {"truth": angles[: plan.rows]}, []
    fitter = Fitter("simulator", plan, context, 2)
    fits = fitter.each(
        ("diagonal", "flow"), lambda name: fitter("crps", HINGE, rows[: plan.rows], family=name)
    )
    for family, found in fits.items():
        populations[family] = found.sample(20_000)["angle"].double().cpu().numpy()
        distance = wasserstein_distance(populations[family], populations["truth"])
        crps = float(found.evaluate(rows.y[plan.rows :], draws=2000).mean())
        table.append({"family": family, "wasserstein_rad": distance, "test_crps": crps})
    shapes = {name: np.histogram(each, _BIN_EDGES, density=True)[0] for name, each in populations.items()}
    centres = (_BIN_EDGES[1:] + _BIN_EDGES[:-1]) / 2
    return fitter.result(simulator=table, angles={"angle": centres, **shapes})
