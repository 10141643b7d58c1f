"""Fits one table by every score, and tests each fit against ordinary VI on other rows."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from hwbed.core.errors import InputError, about, require_packages
from hwbed.core.study import Context, Result
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.model import Model
from hwbed.methods.pvi.plan import AUTO, REGULARISERS, SCORES, SIMULATED
from hwbed.methods.pvi.probe import probe
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.study.datasets import Dataset, shipped, users_table
from hwbed.methods.pvi.study.fitter import Fitter
from hwbed.methods.pvi.study.settings import Pvi, Regressions

_FOLDS = 5
_EVALUATION_DRAWS = 2000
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

    def run(self, context: Context) -> Result:
        data, by_paper = self.dataset(context), self.plan.uses_paper_protocol
        rows = data.rows(context.device)
        folds = (Context(context.seed).rng("folds").permutation(len(rows)) - context.repeat) % _FOLDS
        test, validation, train = (
            rows[torch.as_tensor(chosen, device=context.device)]
            for chosen in (folds == 0, folds == 1, folds > (1 if by_paper else 0))
        )
        model = data.model_for(train)
        total = len(self.scores) * (len(self._choices) if by_paper else 1) + 1
        fitter = Fitter(self.name, self.plan, context, total, _MAY_OVERFIT)
        arms = {} if model.likelihood is None else {"vi": fitter("vi", model, train, family=self.plan.family)}
        if by_paper:
            chosen = [self._by_the_paper(fitter, score, model, train, validation) for score in self.scores]
        else:
            chosen = [self._by_default(fitter, score, model, train) for score in self.scores]
        arms |= {score: each.tested for score, each in zip(self.scores, chosen, strict=True)}
        tested = [
            pd.DataFrame({"arm": arm, "row": np.flatnonzero(folds == 0), "score": score}).assign(
                value=found.evaluate(test.y, test.x, score=score, draws=_EVALUATION_DRAWS).tolist()
            )
            for arm, found in arms.items()
            for score in self.scores
        ]
        first = chosen[0].diagnosed
        parameters = first.summary()[["mean", "sd"]]
        if "vi" in arms:
            parameters = parameters.join(arms["vi"].summary()[["mean", "sd"]].add_prefix("vi_"))
        diagnosis = fitter.diagnose(first, test)
        if not diagnosis.index.equals(parameters.index):  # A simplex is judged whole.
            parameters = parameters.reindex(parameters.index.union(diagnosis.index, sort=False))
        scores = pd.concat(tested, ignore_index=True)
        return fitter.result(
            {"Every fit gives every test row a finite score": bool(np.isfinite(scores["value"]).all())},
            candidates=[row for each in chosen for row in each.candidates],
            test_scores=scores,
            parameters=parameters.join(diagnosis).rename(data.labels).reset_index(),
        )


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
        return [_checked(", ".join(settings.target or ()), users_table(settings), settings)]
    tables = {name: shipped(name, plan.rows, np.random.default_rng(0)) for name in plan.sets}
    return [_checked(name, data, settings) for name, data in tables.items()]
