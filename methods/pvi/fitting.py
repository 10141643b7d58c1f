"""Fits a model by predictive variational inference, or by ordinary VI."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from hwbed.core.errors import InputError
from hwbed.core.study import unwatched
from hwbed.methods.pvi.families import Family
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.model import Forecast, Model, isolated
from hwbed.methods.pvi.plan import ALPHA, Plan, require_score
from hwbed.methods.pvi.probe import probe
from hwbed.methods.pvi.rows import read_rows
from hwbed.methods.pvi.space import Space
from hwbed.methods.pvi.start import find_start
from hwbed.methods.pvi.training import Problem, Trainer

FEW_DRAWS = "Too few draws explain each row"
_LEAST_EFFECTIVE = 5
_MOST_BIAS = (
    0.025  # The log score's is half of 1/effective − 1/draws. At this, a spread is about 7% too wide.
)
_CHECKED_DRAWS = 1000


class FitWarning(UserWarning):
    """A fit skipped steps, did not converge, left a parameter's range, or had too few draws."""


def warn_of_faults(found: Fit, name: str = "The fit") -> None:
    steps = len(found.objective)
    if found.skipped_steps:
        message = f"{name} skipped {found.skipped_steps:,} of {steps:,} steps for NaN or overflow"
        warnings.warn(f"{message}, which may bias it. Check the priors' supports.", FitWarning, stacklevel=3)
    if not found.converged:
        message = f"{name} did not converge in {steps:,} steps. Give it more"
        warnings.warn(f"{message}, or priors on the data's scale.", FitWarning, stacklevel=3)
    try:  # Training runs without torch's checks, and may have gained from an invalid parameter.
        found._try_draws(_CHECKED_DRAWS)
    except InputError as error:
        warnings.warn(f"{name} has draws that the model refuses: {error}", FitWarning, stacklevel=3)


def new_trainer(model: Model, y: Any, x: Any, plan: Plan) -> Trainer:
    rows = read_rows(y, x)
    probe(model, rows, [plan.score] + [None] * (plan.regulariser == "posterior"))
    with isolated(plan.seed, rows.y.device), torch.enable_grad():
        space = Space(model.priors, rows.y)
        start = find_start(model, space, rows, per_row=plan.score is not None)
        family = Family(plan.family, start, 1 if plan.score is None else 0.5, rows.y)
    return Trainer(Problem(model, space, rows, plan), family)


def finish(trainer: Trainer, progress: Callable[[float], None] = unwatched) -> Fit:
    problem = trainer.problem
    with isolated(problem.plan.seed + 1, problem.rows.y.device), torch.enable_grad():
        return Fit(problem, trainer.family, trainer.run(progress), trainer.pin)


def _effective_draws(trainer: Trainer) -> float:
    """Return the median row's effective sample size, among draws weighted by their likelihood."""
    problem = trainer.problem
    with isolated(problem.plan.seed, problem.rows.y.device), torch.no_grad():
        theta = problem.space.constrain(trainer.family(problem.plan.draws)[0])
        weights = Forecast(problem.model, theta, next(trainer.batches)).log_likelihood.softmax(0)
    return float(1 / weights.square().sum(0).nanmedian())


def fit(
    model: Model,
    y: Any,
    x: Any = None,
    *,
    score: str = "log",
    family: str = "diagonal",
    regulariser: str | None = None,
    weight: float | None = None,
    alpha: float = ALPHA,
    draws: int = 100,
    steps: int = 1000,
    learning_rate: float = 0.1,
    batch_size: int | None = None,
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> Fit:
    """Find the q whose mixture ∫ p(y | x, θ) q(θ) dθ maximises Σᵢ score(yᵢ) + weight · regulariser.

    `y` has a row for each observation. `x` is an array, or a DataFrame or mapping of arrays, which the
    model gets as a dict of tensors. The fit runs on their device, in float32 if they are such tensors and
    otherwise in float64.

    - `score`: "log"; "crps", for numbers or vectors; "interval", for the central 1 − `alpha`; or
      "quadratic", for a few possible values. A simulator takes "crps" or "interval".
    - `family`: "diagonal", "full-rank" or "flow", over the unconstrained parameters.
    - `regulariser`: "prior" is −KL(q ‖ prior), and "posterior" the ELBO. Its `weight` is 1 by default.
    - `draws`: of θ, in each step. Too few bias the log score, and one collapses q to a point.
    - `batch_size`: rows in each step. By default, all.

    Raises `InputError` for a bad model or data. Any doubt about the result is a `FitWarning`.
    """
    require_score(score, draws, alpha)
    plan = Plan(
        score=score,
        family=family,
        regulariser=regulariser,
        weight=float(regulariser is not None) if weight is None else weight,
        alpha=alpha,
        draws=draws,
        steps=steps,
        learning_rate=learning_rate,
        batch_size=batch_size,
        seed=seed,
    )
    trainer = new_trainer(model, y, x, plan)
    found = finish(trainer, progress)
    warn_of_faults(found)
    effective = _effective_draws(trainer) if score == "log" else math.inf
    if effective < _LEAST_EFFECTIVE or 1 / effective - 1 / draws > _MOST_BIAS:
        message = (
            f"{FEW_DRAWS} (in effect {effective:.1f} of {draws:,}), so the log score's spread is biased."
        )
        warnings.warn(f"{message} Raise draws, or use crps.", FitWarning, stacklevel=2)
    return found


def fit_vi(
    model: Model,
    y: Any,
    x: Any = None,
    *,
    family: str = "diagonal",
    draws: int = 100,
    steps: int = 1000,
    learning_rate: float = 0.1,
    batch_size: int | None = None,
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> Fit:
    """Approximate the Bayesian posterior by maximising the ELBO. The arguments are those of `fit`."""
    plan = Plan(
        score=None,
        family=family,
        regulariser="posterior",
        weight=1,
        alpha=ALPHA,
        draws=draws,
        steps=steps,
        learning_rate=learning_rate,
        batch_size=batch_size,
        seed=seed,
    )
    found = finish(new_trainer(model, y, x, plan), progress)
    warn_of_faults(found)
    return found
