"""Fits one table by every score, chooses each one's regulariser on validation rows, and tests it."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch

from hwbed.core.errors import InputError, about, require_packages
from hwbed.core.study import Context, Result
from hwbed.methods.pvi.datasets import Dataset, shipped, users
from hwbed.methods.pvi.fitter import Fitter
from hwbed.methods.pvi.model import Model
from hwbed.methods.pvi.plan import REGULARISERS, SCORES, SIMULATED
from hwbed.methods.pvi.probe import probe
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.settings import Pvi, Regressions

_FOLDS = 5
_EVALUATION_DRAWS = 2000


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
    """The user's. A shipped set is made from the run's seed."""
    plan: Regressions
    scores: tuple[str, ...]
    regularisers: tuple[str, ...]

    def dataset(self, context: Context) -> Dataset:
        return self.given or shipped(self.name, self.plan.rows, Context(context.seed).rng("regressions"))

    def run(self, context: Context) -> Result:
        data = self.dataset(context)
        rows = data.rows(context.device)
        folds = (Context(context.seed).rng("folds").permutation(len(rows)) - context.repeat) % _FOLDS
        test, validation, train = (
            rows[torch.as_tensor(chosen, device=context.device)]
            for chosen in (folds == 0, folds == 1, folds > 1)
        )
        model = data.model_for(train)
        choices = [
            (None, 0.0),
            *((name, weight) for name in self.regularisers for weight in self.plan.weights),
        ]
        fitter = Fitter(self.name, self.plan, context, len(self.scores) * len(choices) + 1)
        arms = {} if model.likelihood is None else {"vi": fitter("vi", model, train, family=self.plan.family)}
        candidates: list[dict[str, Any]] = []
        plain = {}
        for score in self.scores:
            unit = float(train.y.std(0).mean()) if score in SIMULATED else 1
            fits = [
                fitter(score, model, train, family=self.plan.family, regulariser=name, weight=weight * unit)
                for name, weight in choices
            ]
            values = [
                float(each.evaluate(validation.y, validation.x, draws=_EVALUATION_DRAWS).mean())
                for each in fits
            ]
            best = int(np.argmax(values))
            arms[score], plain[score] = fits[best], fits[0]
            candidates += [
                {"arm": score, "regulariser": name or "none", "weight": weight}
                | {"validation": values[index], "chosen": index == best}
                for index, (name, weight) in enumerate(choices)
            ]
        tested = [
            pd.DataFrame({"arm": arm, "row": np.flatnonzero(folds == 0), "score": score}).assign(
                value=found.evaluate(test.y, test.x, score=score, draws=_EVALUATION_DRAWS).tolist()
            )
            for arm, found in arms.items()
            for score in self.scores
        ]
        first = plain[self.scores[0]]
        parameters = first.summary()[["mean", "sd"]]
        if "vi" in arms:
            parameters = parameters.join(arms["vi"].summary()[["mean", "sd"]].add_prefix("vi_"))
        diagnosis = fitter.diagnose(first, test)
        if not diagnosis.index.equals(parameters.index):  # A simplex is judged whole.
            parameters = parameters.reindex(parameters.index.union(diagnosis.index, sort=False))
        return fitter.result(
            candidates=candidates,
            test_scores=pd.concat(tested, ignore_index=True),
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
    return Regression(
        name, None if settings.data is None else data, plan, scores, plan.regularisers or possible
    )


def planned(settings: Pvi) -> list[Regression]:
    """Refuses bad data, a bad model, and a score that the model cannot give."""
    plan = settings.regressions
    if plan.family == "flow":
        require_packages("the flow family needs one more package", "zuko")
    if settings.data is not None:
        return [_checked(", ".join(settings.target or ()), users(settings), settings)]
    return [
        _checked(name, shipped(name, plan.rows, np.random.default_rng(0)), settings) for name in plan.sets
    ]
