"""A fitted distribution of parameters, and its draws, predictions and scores."""

import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.core.errors import InputError
from hwbed.core.io.staging import replace_bytes
from hwbed.methods.pvi import storage
from hwbed.methods.pvi.families import Family, Pin
from hwbed.methods.pvi.model import Forecast, Model, Theta, isolated
from hwbed.methods.pvi.plan import Plan, require_score
from hwbed.methods.pvi.probe import blaming, require_scorable
from hwbed.methods.pvi.rows import Inputs, Rows, named, read_inputs, read_rows
from hwbed.methods.pvi.scores import score_of
from hwbed.methods.pvi.training import History, Problem
from hwbed.methods.shared.torch_setup import usable_device


def _layout(x: Inputs) -> dict[str, list[int]]:
    return {name: list(part.shape[1:]) for name, part in named(x).items()}


class Fit:
    """What `fit` and `fit_vi` return. Its tensors are on the data's device."""

    def __init__(
        self,
        problem: Problem,
        family: Family,
        history: History,
        passed_over: Plan | None = None,
        *,
        pin: Pin | None = None,
    ) -> None:
        self._problem, self._family, self._passed_over, self._pin = problem, family, passed_over, pin
        self._has_rows = True
        self.method = "vi" if problem.plan.score is None else "pvi"
        """It is "vi" from `fit_vi`, and from a default `fit` where PVI predicted no better."""
        self.regulariser, self.weight = problem.plan.regulariser, problem.plan.weight
        self.objective = np.array(history.objective)
        """The objective's estimate per row at each step, or NaN where the step was skipped."""
        self.skipped_steps = sum(map(math.isnan, history.objective))
        """Steps whose objective or gradient was not finite."""
        self.converged = history.converged
        """Whether the last quarter of the steps, if 20 or more, show no drift in any mean or spread."""

    def __repr__(self) -> str:
        plan = self._problem.plan
        return (
            f"Fit({f'{plan.score} score' if plan.score else 'ordinary VI'}, {plan.family}, "
            f"converged={self.converged}, skipped_steps={self.skipped_steps})"
        )

    def save(self, path: str | Path) -> None:
        """Write the fitted distribution, without the model or the rows. A failure leaves any earlier file."""
        history = History(self.objective.tolist(), self.converged)
        replace_bytes(Path(path), storage.to_bytes(self._problem, self._family, history, self._passed_over))

    @classmethod
    def load(cls, path: str | Path, model: Model, *, device: torch.device | str = "cpu") -> Self:
        """Read a saved fit, given the model that was fitted. Other parameters or constraints are refused."""
        if not isinstance(model, Model):
            raise InputError(f"the model must be a pvi.Model; got {type(model).__name__}.")
        found = cls(*storage.read(Path(path), model, usable_device(device)))
        found._has_rows = False
        return found

    def _theta(self, draws: int) -> Theta:
        require_count("draws", draws)
        vectors, _ = self._family(draws)
        return self._problem.space.constrain(vectors if self._pin is None else self._pin(vectors))

    def _try_draws(self, draws: int) -> object:
        rows = self._problem.rows[:8]
        with isolated(0, rows.y.device), torch.no_grad():
            forecast = Forecast(self._problem.model, self._theta(draws), rows)
            with blaming(forecast):
                return forecast.output

    def _fitted_columns(self, x: Any) -> Any:
        """Leave out the columns that fitting did not have."""
        fitted = self._problem.rows.x
        if isinstance(fitted, dict) and isinstance(x, pd.DataFrame) and fitted.keys() <= set(x):
            return x[list(fitted)]
        return x

    def _alike(self, x: Inputs) -> Inputs:
        given, fitted = _layout(x), _layout(self._problem.rows.x)
        if any(given.get(name) != shape for name, shape in fitted.items()) or (given and not fitted):
            rule = f"x must be as it was in fitting, where a row's shape was {fitted or None}"
            raise InputError(f"{rule}; got {given or None}.")
        return x

    def sample(self, draws: int = 1000, *, seed: int = 0) -> dict[str, Tensor]:
        """Return each parameter as [draws, *its shape]."""
        with isolated(seed, self._problem.rows.y.device), torch.no_grad():
            return self._theta(draws)

    def summary(self, *, draws: int = 20_000, seed: int = 0) -> pd.DataFrame:
        """Return each number's mean, sd and quantiles. For PVI they describe a population, not a belief."""
        require_count("draws", draws, least=2)
        theta = self.sample(draws, seed=seed)
        values = torch.cat([each.reshape(draws, -1) for each in theta.values()], 1).double().cpu().numpy()
        labels = [label for each in self._problem.space.parameters for label in each.labels]
        table = dict(zip(("q05", "q50", "q95"), np.quantile(values, [0.05, 0.5, 0.95], axis=0), strict=True))
        index = pd.Index(labels, name="parameter")
        return pd.DataFrame({"mean": values.mean(0), "sd": values.std(0, ddof=1), **table}, index)

    def predict(self, x: Any = None, *, draws: int = 1000, seed: int = 0) -> Tensor:
        """Simulate outcomes as [draws, rows, *outcome], or with no inputs as [draws, *outcome]."""
        y = self._problem.rows.y
        x = self._alike(read_inputs(self._fitted_columns(x), y))
        rows = Rows(y[:1].expand(max(map(len, named(x).values()), default=1), *y.shape[1:]), x)
        parts = []
        with isolated(seed, y.device), torch.no_grad():
            theta = self._theta(draws)
            for chunk in rows.chunks(draws):
                with blaming(forecast := Forecast(self._problem.model, theta, chunk)):
                    parts.append(forecast.simulations)
        return parts[0][:, 0] if x is None else torch.cat(parts, 1)

    def evaluate(
        self,
        y: Any,
        x: Any = None,
        *,
        score: str | None = None,
        alpha: float | None = None,
        draws: int = 4000,
        seed: int = 0,
    ) -> Tensor:
        """Return each row's score. Higher is better, so CRPS and the interval score are negated losses.

        The score and alpha are by default the fit's own, and the log score for `fit_vi`.
        """
        model, fitted = self._problem.model, self._problem.rows.y
        plan = self._passed_over or self._problem.plan
        score, alpha = score or plan.score or "log", plan.alpha if alpha is None else alpha
        require_score(score, draws, alpha)
        rows = read_rows(y, self._fitted_columns(x), fitted)
        self._alike(rows.x)
        if rows.y.shape[1:] != fitted.shape[1:]:
            before, now = list(fitted.shape[1:]), list(rows.y.shape[1:])
            raise InputError(f"one outcome had the shape {before} in fitting; got {now}.")
        parts = []
        with isolated(seed, fitted.device), torch.no_grad():
            theta = self._theta(draws)
            for chunk in rows.chunks(draws):
                with blaming(forecast := Forecast(model, theta, chunk)):
                    require_scorable(forecast, score, fitting=False)
                    parts.append(score_of(forecast, score, alpha))
        scores = torch.cat(parts)
        if len(bad := scores.isnan().nonzero()):
            raise InputError(f"the model gives NaN in row {int(bad[0])}, for some of the fitted parameters.")
        return scores
