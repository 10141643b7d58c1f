"""Maximises Σᵢ score(mixture, yᵢ) + weight · regulariser by Adam, and says whether that settled."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hwbed.core.errors import InputError
from hwbed.methods.pvi.families import Family, Pin
from hwbed.methods.pvi.model import Forecast, Model, isolated
from hwbed.methods.pvi.plan import SIMULATED, Plan
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.scores import score_of
from hwbed.methods.pvi.space import Space
from hwbed.methods.pvi.start import find_start

_MOST_SKIPPED_IN_A_ROW = 20
_LEAST_JUDGED = 20
_STANDARD_ERRORS = 4
_FAR = 10  # units from the start
_SCORE_SLOPE = 0.02  # For one unit: in nats a row, or as a share of a simulated score
_ELBO_SLOPE = 0.2  # In nats for one unit, so about that share of the posterior's spread


@dataclass(frozen=True)
class Problem:
    model: Model
    space: Space
    rows: Rows
    plan: Plan


@dataclass(frozen=True)
class History:
    objective: list[float]
    """Per row, at each step. NaN marks a step that was skipped."""
    converged: bool


def _batches(rows: Rows, size: int | None) -> Iterator[Rows]:
    while size is None or size >= len(rows):
        yield rows
    while True:
        order = torch.randperm(len(rows), device=rows.y.device)
        for start in range(0, len(rows) - size + 1, size):
            yield rows[order[start : start + size]]


class Trainer:
    def __init__(self, problem: Problem, family: Family, pin: Pin | None = None) -> None:
        self.problem, self.family, self.pin = problem, family, pin
        self.batches = _batches(problem.rows, problem.plan.batch_size)
        groups = family.rates() + ([] if pin is None else [([pin.shift], 1.0)])
        self.weights = [weight for weights, _ in groups for weight in weights]
        rate = problem.plan.learning_rate
        self.optimizer = torch.optim.Adam(
            [{"params": weights, "lr": rate * share, "peak": rate * share} for weights, share in groups],
            betas=(0.6, 0.95),  # Short: momentum rings, and a collapsing spread's gradient shrinks.
            eps=1e-20,  # A score in the outcome's units may be tiny.
            foreach=True,
        )

    def objective(self) -> Tensor:
        """Return an estimate of the objective per row, from the next batch."""
        model, space, plan = self.problem.model, self.problem.space, self.problem.plan
        vectors, log_density = self.family(plan.draws, density=plan.weight > 0)
        forecast = Forecast(model, space.constrain(vectors), next(self.batches))
        terms = []
        if plan.score is not None:
            pinned = self.pin and Forecast(model, space.constrain(self.pin(vectors)), forecast.rows)
            terms.append(score_of(pinned or forecast, plan.score, plan.alpha).mean())
        if plan.weight > 0:
            divergence = (log_density - space.log_prior(vectors, forecast.theta)).mean()
            terms.append(-plan.weight / len(self.problem.rows) * divergence)
            if plan.regulariser == "posterior":
                terms.append(plan.weight * forecast.log_likelihood.mean())
        return sum(terms[1:], terms[0])

    def step(self) -> tuple[float, Tensor]:
        """Return the objective and the loss's gradient. If either is not finite, skip, and return NaN."""
        objective = self.objective()
        # This leaves alone the .grad of any weights that the user's function holds.
        gradients = torch.autograd.grad(-objective, self.weights)
        flat = torch.cat([each.flatten() for each in gradients])
        value = float(objective.detach() + 0 * flat.square().sum())
        if not math.isfinite(value):
            return math.nan, flat
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient
        self.optimizer.step()
        return value, flat

    def _settled(self, gradients: list[Tensor], objective: float) -> bool:
        """Whether each mean's and spread's late gradient is, on average, small or within its noise."""
        if len(gradients) < _LEAST_JUDGED:
            return False
        plan, late = self.problem.plan, torch.stack(gradients)
        if plan.score is None:
            small = _ELBO_SLOPE / len(self.problem.rows)
        else:
            small = _SCORE_SLOPE * (abs(objective) if plan.score in SIMULATED else 1)
        if self.family.shift.abs().max() > _FAR:  # The unit was wrong, so a small slope means nothing.
            small = 0
        noise = _STANDARD_ERRORS * late.std(0) / math.sqrt(len(late))
        return bool((late.mean(0).abs() <= noise.clamp(min=small)).all())

    def run(self, progress: Callable[[float], None]) -> History:
        with isolated(self.problem.plan.seed + 1, self.problem.rows.y.device), torch.enable_grad():
            return self._take_steps(progress)

    def _take_steps(self, progress: Callable[[float], None]) -> History:
        steps, judged = self.problem.plan.steps, 2 * self.problem.space.size
        values: list[float] = []
        late, skips = [], 0
        for step in range(steps):
            for group in self.optimizer.param_groups:
                group["lr"] = group["peak"] * min(1.5 * (1 - step / steps), 1) ** 2
            value, gradient = self.step()
            values.append(value)
            skips = skips + 1 if math.isnan(value) else 0
            if skips == min(_MOST_SKIPPED_IN_A_ROW, steps):
                raise InputError(
                    f"the objective or its gradient was NaN or infinite in {skips} steps running, from "
                    f"step {step + 2 - skips}. Give each parameter a prior whose support keeps it valid, "
                    "look for a root or a logarithm of 0, or lower learning_rate."
                )
            if not skips and step >= 0.75 * steps:
                late.append(gradient[:judged].clone())
            progress((step + 1) / steps)
        last = next(value for value in reversed(values) if not math.isnan(value))
        return History(values, self._settled(late, last))


def new_trainer(model: Model, rows: Rows, plan: Plan) -> Trainer:
    with isolated(plan.seed, rows.y.device), torch.enable_grad():
        space = Space(model.priors, rows.y)
        start = find_start(model, space, rows, per_row=plan.score is not None)
        family = Family(plan.family, start, 1 if plan.score is None else 0.5, rows.y)
    return Trainer(Problem(model, space, rows, plan), family)
