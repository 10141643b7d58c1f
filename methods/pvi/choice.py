"""Chooses, on rows that each trial fit has not seen, whether a predictive fit is worth having.

The paper's objective has no regulariser by default. It then overfits as maximum likelihood does, and on
separable classes it has no optimum. So the default tries PVI with the prior as its regulariser against
ordinary VI, and keeps ordinary VI unless PVI clearly predicts better. This rule is ours.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from hwbed.core.errors import require_choice
from hwbed.core.study import unwatched
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.model import Model, isolated
from hwbed.methods.pvi.plan import AUTO, FAMILIES, SIMULATED, WORST_SCORE, Plan
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.space import Space
from hwbed.methods.pvi.training import new_trainer

_FOLDS = 5
_ENOUGH_HELD_OUT = 1000
_TRIAL_STEPS = 200
_SCORING_DRAWS = 1000
_LEAST_NATS = math.log(20)
_ROWS_A_PARAMETER = 10


class Choice(NamedTuple):
    plan: Plan
    passed_over: Plan | None = None
    """The predictive fit that did not beat ordinary VI, if `plan` is ordinary VI."""


def trained(model: Model, rows: Rows, choice: Choice, progress: Callable[[float], None] = unwatched) -> Fit:
    trainer = new_trainer(model, rows, choice.plan)
    return Fit(trainer.problem, trainer.family, trainer.run(progress), choice.passed_over)


def family_for(name: str, model: Model, rows: Rows) -> str:
    """Resolve "auto": diagonal, unless there are few rows for the parameters.

    Independent spreads each add their own variance to a prediction, where correlated ones would cancel. With
    about as many parameters as rows, a fitted noise then grows without bound.
    """
    require_choice("family", name, (AUTO, *FAMILIES))
    if name != AUTO:
        return name
    with isolated(0, rows.y.device):
        size = Space(model.priors, rows.y).size
    has_few_rows = size > 1 and len(rows) < _ROWS_A_PARAMETER * size
    return "full-rank" if has_few_rows and model.likelihood is not None else "diagonal"


def is_clear_gain(gains: Tensor, score: str) -> bool:
    """Whether the total gain exceeds the noise of the rows that lose.

    A t test would count a few large gains as noise, and those are what a wrong model gives. It would also
    pass many tiny gains, as on separable classes, where one miss that these rows lack undoes them all. So
    the held-out rows must also be 20 times as likely.
    """
    noise = float(gains.clamp(max=0).norm())
    return float(gains.sum()) > noise + (_LEAST_NATS if score == "log" else 0)


def _folds(rows: Rows, seed: int) -> list[Tensor]:
    """Return masks of held-out rows. A large table needs only the first few."""
    with isolated(seed, rows.y.device):
        fold = torch.randperm(len(rows), device=rows.y.device) % _FOLDS
    return [fold == index for index in range(_needed_folds(len(rows)))]


def _needed_folds(rows: int) -> int:
    return min(math.ceil(_FOLDS * _ENOUGH_HELD_OUT / rows), _FOLDS)


def _steps_a_trial(steps: int) -> int:
    return min(steps, max(_TRIAL_STEPS, steps // _FOLDS))


def trial_steps(rows: int, steps: int) -> int:
    """Return the steps that `choose` takes with each of its two plans."""
    return _needed_folds(rows) * _steps_a_trial(steps)


def choose(model: Model, rows: Rows, plan: Plan, progress: Callable[[float], None]) -> Choice:
    """`plan` has no regulariser. A simulator has no ordinary VI, so its rival is that plan."""
    assert plan.score is not None
    plain = plan if model.likelihood is None else plan.ordinary()
    if len(rows) < _FOLDS:  # Too few to hold out, or for ordinary VI to be overconfident.
        return Choice(plain, None if plain is plan else replace(plan, regulariser="prior", weight=1))
    folds = _folds(rows, plan.seed)
    steps = _steps_a_trial(plan.steps)

    def report(done: int, share: float) -> None:
        progress((done + share) / (2 * len(folds)))

    def held_out_scores(tried: Plan, done: int) -> Tensor:
        scores = []
        for index, held in enumerate(folds, start=done):
            found = trained(model, rows[~held], Choice(replace(tried, steps=steps)), partial(report, index))
            test = rows[held]
            scores.append(found.evaluate(test.y, test.x, score=plan.score, draws=_SCORING_DRAWS))
        return torch.cat(scores).double().clamp(min=WORST_SCORE)

    plain_scores = held_out_scores(plain, 0)
    # A score in the outcome's units curves as the log score does, once it is divided by its typical size.
    weight = -float(plain_scores.median()) if plan.score in SIMULATED else 1.0
    regularised = replace(plan, regulariser="prior", weight=abs(weight))
    if is_clear_gain(held_out_scores(regularised, len(folds)) - plain_scores, plan.score):
        return Choice(regularised)
    return Choice(plain, None if plain is plan else regularised)
