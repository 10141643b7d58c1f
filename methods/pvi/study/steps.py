"""The `pvi` study's representative steps."""

from collections.abc import Callable

from hwbed.core.study import Context
from hwbed.methods.pvi.choice import family_for
from hwbed.methods.pvi.model import Model, validating
from hwbed.methods.pvi.plan import ALPHA, DRAWS, Plan
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.study.cells import images, slope_rows
from hwbed.methods.pvi.study.datasets import regression
from hwbed.methods.pvi.study.examples import HINGE
from hwbed.methods.pvi.study.regressions import planned
from hwbed.methods.pvi.study.settings import Budget, Fitting, Pvi
from hwbed.methods.pvi.training import new_trainer


def _step(model: Model, rows: Rows, budget: Budget, score: str, family: str) -> Callable[[], object]:
    sizes = {"draws": DRAWS} | budget.model_dump(include=set(Fitting.model_fields), exclude_none=True)
    family = family_for(family, model, rows)
    plan = Plan(score=score, family=family, regulariser=None, weight=0, alpha=ALPHA, seed=0, **sizes)
    return validating(False)(new_trainer(model, rows, plan).step)


def representative(settings: Pvi, context: Context) -> dict[str, Callable[[], object]]:
    if "regressions" in settings.parts:
        work = planned(settings)[0]
        data, score = work.dataset(context), work.scores[0]
        rows = data.rows(context.device)
        first = _step(data.model_for(rows), rows, work.plan, score, work.plan.family)
    else:
        rows, score = slope_rows(settings.slopes.rows, 1, context.rng("steps"), context), "log"
        first = _step(regression(rows, "normal"), rows, settings.slopes, score, "diagonal")
    steps = {f"regression, {score} score": first}
    if "simulator" in settings.parts:
        rows, _ = images(settings.simulator.rows, context)
        steps["simulator, flow"] = _step(HINGE, rows, settings.simulator, "crps", "flow")
    return steps
