"""Fits one table by every score, and tests each fit against ordinary VI on other rows."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from hwbed.core.errors import InputError, about, require_packages
from hwbed.core.study import Context, Result
from hwbed.methods.pvi.choice import Choice, trained
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.model import Model
from hwbed.methods.pvi.plan import AUTO, REGULARISERS, SCORES, SIMULATED
from hwbed.methods.pvi.probe import probe
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.study.comparison import MATTERS
from hwbed.methods.pvi.study.datasets import Dataset, shipped, users_table
from hwbed.methods.pvi.study.fitter import Fitter
from hwbed.methods.pvi.study.settings import Pvi, Regressions

_FOLDS = 5
_EVALUATION_DRAWS = 2000
_CONTROL_NATS = 1.5 * MATTERS  # A little more, as the luck of its few rows often halves it.
_WEIGHTS = (0.1, 1.0)
_MAY_OVERFIT = "With no regulariser, more steps can overfit. Leave out `regularisers` and `weights`."


class _Chosen(NamedTuple):
    tested: Fit
    diagnosed: Fit
    candidates: list[dict[str, Any]]


def _allows(model: Model, rows: Rows, score: str) -> bool:
    try:
        probe(model, rows, [score])
    except InputError:
        return False
    return True


@dataclass(frozen=True)
class Regression:
    name: str
    given: Dataset | None
    """The user's table. A shipped set is made from the run's seed."""
    plan: Regressions
    scores: tuple[str, ...]
    regularisers: tuple[str, ...]
    has_headline: bool = False

    def dataset(self, context: Context) -> Dataset:
        return self.given or shipped(self.name, self.plan.rows, Context(context.seed).rng("regressions"))

    @property
    def _choices(self) -> list[tuple[str | None, float]]:
        weights = self.plan.weights or _WEIGHTS
        return [(None, 0.0), *((name, weight) for name in self.regularisers for weight in weights)]

    def _by_default(self, fitter: Fitter, score: str, model: Model, train: Rows) -> _Chosen:
        found = fitter(score, model, train, family=self.plan.family, regulariser=AUTO)
        name, weight = ("ordinary VI", 0) if found.method == "vi" else (found.regulariser, found.weight)
        row = {"arm": score, "regulariser": name or "none", "weight": weight, "chosen": True}
        return _Chosen(found, found, [row])

    def _by_the_paper(self, fitter: Fitter, score: str, model: Model, train: Rows, other: Rows) -> _Chosen:
        unit = float(train.y.std(0).mean()) if score in SIMULATED else 1
        fits = [
            fitter(score, model, train, family=self.plan.family, regulariser=name, weight=weight * unit)
            for name, weight in self._choices
        ]
        values = [float(each.evaluate(other.y, other.x, draws=_EVALUATION_DRAWS).mean()) for each in fits]
        best = int(np.argmax(values))
        candidates = [
            {"arm": score, "regulariser": name or "none", "weight": weight}
            | {"validation": values[index], "chosen": index == best}
            for index, (name, weight) in enumerate(self._choices)
        ]
        return _Chosen(fits[best], fits[0], candidates)

    def _contenders(self, fitter: Fitter, model: Model, train: Rows, fits: dict[str, Fit]) -> dict[str, Fit]:
        """Return the fits of the headline and its control.

        The headline tests a predictive fit even where the default passed it over. The control is ordinary VI
        on fewer rows: estimating k parameters from n rows costs about k/2n nats a row.
        """
        rows = round(1 / (2 * _CONTROL_NATS / len(fits["vi"].summary()) + 1 / len(train)))
        kept = torch.as_tensor(fitter.context.rng("control").permutation(len(train)) < max(rows, 2))

        def fitted(arm: str) -> Fit:
            if arm == "control":
                return fitter(
                    "vi", model, train[kept.to(train.y.device)], family=fits["vi"]._problem.plan.family
                )
            if arm == "log" and (passed_over := fits[arm]._passed_over):
                return trained(model, train, Choice(passed_over))
            return fits[arm]

        return fitter.each(("vi", "log", "control"), fitted)

    def run(self, context: Context) -> Result:
        data, by_paper = self.dataset(context), self.plan.uses_paper_protocol
        rows = data.rows(context.device)
        folds = (Context(context.seed).rng("folds").permutation(len(rows)) - context.repeat) % _FOLDS
        test, validation, train = (
            rows[torch.as_tensor(chosen, device=context.device)]
            for chosen in (folds == 0, folds == 1, folds > (1 if by_paper else 0))
        )
        model = data.model_for(train)
        total = len(self.scores) * (len(self._choices) if by_paper else 1) + 1 + self.has_headline
        fitter = Fitter(self.name, self.plan, context, total, _MAY_OVERFIT)

        def fitted(arm: str) -> _Chosen:
            if arm == "vi":
                found = fitter(arm, model, train, family=self.plan.family)
                return _Chosen(found, found, [])
            if by_paper:
                return self._by_the_paper(fitter, arm, model, train, validation)
            return self._by_default(fitter, arm, model, train)

        def tested(fits: dict[str, Fit], scores: tuple[str, ...]) -> pd.DataFrame:
            tables = [
                pd.DataFrame({"arm": arm, "row": np.flatnonzero(folds == 0), "score": score}).assign(
                    value=found.evaluate(test.y, test.x, score=score, draws=_EVALUATION_DRAWS).tolist()
                )
                for arm, found in fits.items()
                for score in scores
            ]
            return pd.concat(tables, ignore_index=True)

        chosen = fitter.each(self.scores if model.likelihood is None else ("vi", *self.scores), fitted)
        fits = {arm: each.tested for arm, each in chosen.items()}
        tables = {"test_scores": tested(fits, self.scores)}
        if self.has_headline and {"vi", "log"} <= set(fits):
            tables["headline_scores"] = tested(self._contenders(fitter, model, train, fits), ("log",))
        if predictive := [each for arm, each in chosen.items() if arm != "vi"]:
            tables["candidates"] = pd.DataFrame([row for each in predictive for row in each.candidates])
            parameters = _parameters(fitter, predictive[0].diagnosed, fits.get("vi"), test)
            tables["parameters"] = parameters.rename(data.labels).reset_index()
        is_finite = bool(np.isfinite(tables["test_scores"]["value"]).all())
        return fitter.result({"Every fit gives every test row a finite score": is_finite}, **tables)


def _parameters(fitter: Fitter, found: Fit, ordinary: Fit | None, test: Rows) -> pd.DataFrame:
    parameters = found.summary()[["mean", "sd"]]
    if ordinary is not None:
        parameters = parameters.join(ordinary.summary()[["mean", "sd"]].add_prefix("vi_"))
    diagnosis = fitter.diagnose(found, test)
    if not diagnosis.index.equals(parameters.index):  # A simplex is judged whole.
        parameters = parameters.reindex(parameters.index.union(diagnosis.index, sort=False))
    return parameters.join(diagnosis)


def _checked(name: str, data: Dataset, settings: Pvi) -> Regression:
    plan, rows = settings.regressions, data.rows("cpu")
    with about("model" if settings.model else "data"):
        model = data.model_for(rows)
        probe(model, rows, [])
    scores = tuple(score for score in plan.scores or SCORES if _allows(model, rows, score))
    if plan.scores and (settings.data is not None or not scores):  # Shipped sets take those that they can.
        with about("regressions", "scores"):
            probe(model, rows, list(plan.scores))
    if plan.regularisers and "posterior" in plan.regularisers:
        with about("regressions", "regularisers"):
            probe(model, rows, [None])
    possible = REGULARISERS if model.likelihood else ("prior",)
    given = None if settings.data is None else data
    return Regression(name, given, plan, scores, plan.regularisers or possible)


def planned(settings: Pvi) -> list[Regression]:
    """Refuses bad data, a bad model, and a score that the model cannot give."""
    plan = settings.regressions
    if plan.family == "flow":
        require_packages("the flow family needs one more package", "zuko")
    if settings.data is not None:
        return [
            replace(
                _checked(", ".join(settings.target or ()), users_table(settings), settings), has_headline=True
            )
        ]
    tables = {name: shipped(name, plan.rows, np.random.default_rng(0)) for name in plan.sets}
    first, *others = (_checked(name, data, settings) for name, data in tables.items())
    return [replace(first, has_headline=True), *others]
