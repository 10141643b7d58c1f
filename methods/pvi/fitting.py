"""Fits a model by predictive variational inference, or by ordinary VI."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from hwbed.core.errors import InputError, require_choice
from hwbed.core.study import unwatched
from hwbed.methods.pvi.choice import Choice, choose, family_for, trained
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.model import Forecast, Model, isolated
from hwbed.methods.pvi.plan import ALPHA, AUTO, DRAWS, REGULARISERS, Plan, require_score
from hwbed.methods.pvi.probe import probe
from hwbed.methods.pvi.rows import read_rows

FEW_DRAWS = "Too few draws explain each row"
MAY_OVERFIT = "With no regulariser, more steps can overfit. Use regulariser='auto', the default."
_MOST_ADDED_DRAWS = 1000
_MOST_ADDED_SCORES = 2**21  # Draws times rows in a step
_LEAST_EFFECTIVE = 5
# The log score's bias is half of 1/effective − 1/draws. At this, a spread is about 7% too wide.
_MOST_BIAS = 0.025
_CHECKED_DRAWS = 1000
_TRIALS_SHARE = 0.6  # The share of the reported progress that cross-validation takes


class FitWarning(UserWarning):
    """A fit skipped steps, did not converge, left a parameter's range, or had too few draws."""


def warn_of_faults(found: Fit, name: str = "The fit") -> None:
    steps = len(found.objective)
    if found.skipped_steps:
        message = f"{name} skipped {found.skipped_steps:,} of {steps:,} steps for NaN or overflow"
        warnings.warn(f"{message}, which may bias it. Check the priors' supports.", FitWarning, stacklevel=3)
    if not found.converged:
        advice = "Give it more, or priors on the data's scale."
        if not found.weight and found._problem.model.likelihood is not None:
            advice = MAY_OVERFIT
        warnings.warn(f"{name} did not converge in {steps:,} steps. {advice}", FitWarning, stacklevel=3)
    try:  # Training runs without torch's checks, and may have gained from an invalid parameter.
        found._try_draws(_CHECKED_DRAWS)
    except InputError as error:
        warnings.warn(f"{name} has draws that the model refuses: {error}", FitWarning, stacklevel=3)


def _within(progress: Callable[[float], None], start: float, end: float) -> Callable[[float], None]:
    return lambda share: progress(start + (end - start) * share)


def _effective_draws(found: Fit) -> float:
    """Return the median row's effective sample size, among draws weighted by their likelihood."""
    problem = found._problem
    with isolated(problem.plan.seed, problem.rows.y.device), torch.no_grad():
        theta = found._theta(problem.plan.draws)
        chunks = problem.rows.chunks(problem.plan.draws)
        weights = (Forecast(problem.model, theta, chunk).log_likelihood.softmax(0) for chunk in chunks)
        return float(1 / torch.cat([each.square().sum(0) for each in weights]).nanmedian())


def _draws_needed(found: Fit) -> int:
    """Return the fit's own draws, or else enough to leave the log score half of the bias that is allowed."""
    plan = found._problem.plan
    if plan.score != "log":
        return plan.draws
    effective = _effective_draws(found)
    excess = max((1 / effective - 1 / plan.draws) / _MOST_BIAS, _LEAST_EFFECTIVE / effective)
    return max(math.ceil(2 * excess * plan.draws), DRAWS) if excess > 1 else plan.draws


def fit(
    model: Model,
    y: Any,
    x: Any = None,
    *,
    score: str = "log",
    family: str = AUTO,
    regulariser: str | None = AUTO,
    weight: float | None = None,
    alpha: float = ALPHA,
    draws: int | None = None,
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
    - `family`: "diagonal", "full-rank" or "flow", over the unconstrained parameters. "auto" is diagonal,
      or full-rank if a likelihood has fewer than ten rows for each parameter.
    - `regulariser`: "auto" cross-validates "prior" against ordinary VI, and returns ordinary VI unless PVI
      clearly predicts better; the result's `method` says which. "prior" is −KL(q ‖ prior), and "posterior"
      the ELBO, each with a `weight` of 1 by default. None is the paper's default, which can overfit badly.
    - `draws`: of θ, in each step. Too few bias the log score, and one collapses q to a point. By default
      100, and the fit is made again with up to 1,000 if those were too few.
    - `batch_size`: rows in each step. By default, all.

    Raises `InputError` for a bad model or data. Any doubt about the result is a `FitWarning`.
    """
    first_draws = DRAWS if draws is None else draws
    require_score(score, first_draws, alpha)
    if regulariser is not None:
        require_choice("regulariser", regulariser, (AUTO, *REGULARISERS))
    named = None if regulariser == AUTO else regulariser
    given_weight = float(named is not None) if weight is None else weight
    form = "diagonal" if family == AUTO else family  # "auto" is resolved once the rows are known.
    plan = Plan(score, form, named, given_weight, alpha, first_draws, steps, learning_rate, batch_size, seed)
    rows = read_rows(y, x)
    probe(model, rows, [score, None] if regulariser == "posterior" else [score])
    plan = replace(plan, family=family_for(family, model, rows))
    choice, done = Choice(plan), 0.0
    if regulariser == AUTO and weight is None:
        choice, done = choose(model, rows, plan, _within(progress, 0, _TRIALS_SHARE)), _TRIALS_SHARE
    found = trained(model, rows, choice, _within(progress, done, 1))
    needed, used = _draws_needed(found), plan.draws
    affordable = min(_MOST_ADDED_DRAWS, _MOST_ADDED_SCORES // min(batch_size or len(rows), len(rows)))
    if draws is None and min(needed, affordable) > used:
        used = min(needed, affordable)
        found = trained(model, rows, Choice(replace(choice.plan, draws=used)), _within(progress, 1, 1))
        needed = _draws_needed(found)
    warn_of_faults(found)
    if needed > used:
        message = f"{FEW_DRAWS} (in effect {_effective_draws(found):.1f} of {used:,})"
        advice = f"Raise draws to {needed:,} or more."
        warnings.warn(f"{message}, so the log score's spread is biased. {advice}", FitWarning, stacklevel=2)
    return found


def fit_vi(
    model: Model,
    y: Any,
    x: Any = None,
    *,
    family: str = AUTO,
    draws: int = DRAWS,
    steps: int = 1000,
    learning_rate: float = 0.1,
    batch_size: int | None = None,
    seed: int = 0,
    progress: Callable[[float], None] = unwatched,
) -> Fit:
    """Approximate the Bayesian posterior by maximising the ELBO. The arguments are those of `fit`."""
    form = "diagonal" if family == AUTO else family
    # Ordinary VI has no score: it is the posterior regulariser alone, with a weight of 1.
    plan = Plan(None, form, "posterior", 1, ALPHA, draws, steps, learning_rate, batch_size, seed)
    rows = read_rows(y, x)
    probe(model, rows, [None])
    plan = replace(plan, family=family_for(family, model, rows))
    found = trained(model, rows, Choice(plan), progress)
    warn_of_faults(found)
    return found
