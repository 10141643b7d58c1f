"""Says which parameters differ from row to row, by whether their spread predicts held-out rows better.

The spread alone cannot say so. Under a correct model it shrinks only like n^(-1/4), against the posterior's
n^(-1/2), so their ratio grows with n even when nothing varies.
"""

import math
from typing import Any

import pandas as pd
import torch
from scipy.special import stdtr
from torch import Tensor

from hwbed.core.arguments import require_number
from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.pvi.choice import Choice, trained
from hwbed.methods.pvi.families import Family, Pin
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.fitting import warn_of_faults
from hwbed.methods.pvi.model import isolated
from hwbed.methods.pvi.plan import WORST_SCORE
from hwbed.methods.pvi.rows import read_rows
from hwbed.methods.pvi.training import History, Trainer

LEAST_ROWS = 10


def _paired_test(gains: Tensor, tests: int) -> dict[str, float]:
    gain, error = float(gains.mean()), float(gains.std()) / math.sqrt(len(gains))
    tail = float(stdtr(len(gains) - 1, -gain / error)) if error > 0 else 1.0
    return {"gain": gain, "standard_error": error, "p_value": min(tail * tests, 1)}


def diagnose(
    fit: Fit, y: Any, x: Any = None, *, level: float = 0.05, draws: int = 2000, seed: int = 0
) -> pd.DataFrame:
    """Test each parameter on independent rows that the fit has not seen.

    A parameter is `heterogeneous` if holding it at one value lowers the fit's score on these rows, both as
    the fit stands and in a new fit, where the others can make up for it. Each is a one-sided paired t test,
    and `p_value` is Bonferroni's over the parameters, so `level` is meant to bound the chance of any false
    alarm. `gain` is the score per row that the spread earns, in the last test that was run.

    It costs one more fit for each parameter that passes the first test. Where a default fit kept ordinary
    VI, whose spread is only uncertainty, the predictive fit that it passed over is made and tested.
    """
    if not isinstance(fit, Fit) or (fit.method == "vi" and fit._passed_over is None):
        raise InputError("diagnose takes the result of pvi.fit. Ordinary VI's spread is only uncertainty.")
    if not fit._has_rows:
        raise InputError("diagnose refits, and a loaded fit has no training rows. Diagnose before saving.")
    require_number("level", level)
    if level >= 1:
        raise InputError(f"level must be below 1; got {level}.")
    rows = read_rows(y, fit._fitted_columns(x), fit._problem.rows.y)
    if len(rows) < LEAST_ROWS:
        raise InputError(f"a diagnosis needs {LEAST_ROWS} or more held-out rows; got {len(rows)}.")
    if fit._passed_over is not None:
        fit = trained(fit._problem.model, fit._problem.rows, Choice(fit._passed_over))
    problem, family = fit._problem, fit._family

    def scores(found: Fit) -> Tensor:
        values = found.evaluate(rows.y, rows.x, draws=draws, seed=seed).double()
        return values.clamp(min=WORST_SCORE)

    free, parts = scores(fit), problem.space.parts()
    with isolated(seed, rows.y.device), torch.no_grad():
        centre = family(draws)[0].mean(0)
    table = {}
    for name, columns in parts.items():
        pin = Pin(columns, centre, family.widths)
        test = _paired_test(free - scores(Fit(problem, family, History([], True), pin=pin)), len(parts))
        if test["p_value"] < level:
            # From the fit's own end, a spread that has collapsed could not grow to make up for this one.
            with isolated(problem.plan.seed, rows.y.device):
                fresh = Family(*family.recipe)
            pin = Pin(columns, fresh.centre, fresh.widths)
            refitted = Fit(problem, fresh, Trainer(problem, fresh, pin).run(unwatched), pin=pin)
            warn_of_faults(refitted, f"The fit with {name} held fixed")
            again = _paired_test(free - scores(refitted), len(parts))
            test = again | {"p_value": max(test["p_value"], again["p_value"])}
        table[name] = test | {"heterogeneous": test["p_value"] < level}
    return pd.DataFrame.from_dict(table, orient="index").rename_axis("parameter")
