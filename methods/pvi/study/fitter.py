"""Runs a cell's fits under one budget, and keeps their progress and warnings."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

import pandas as pd

from hwbed.core.study import Context, Result
from hwbed.methods.pvi.diagnosis import diagnose
from hwbed.methods.pvi.fitted import Fit
from hwbed.methods.pvi.fitting import MAY_OVERFIT, FitWarning, fit, fit_vi
from hwbed.methods.pvi.model import Model
from hwbed.methods.pvi.rows import Rows
from hwbed.methods.pvi.study.settings import Budget, Fitting
from hwbed.methods.shared.experiment.arms import ArmRuns, run_arms
from hwbed.methods.shared.torch_setup import seed_of

Value = TypeVar("Value")


@dataclass
class Fitter:
    name: str
    budget: Budget
    context: Context
    total: int
    """How many fits the cell makes, for its progress."""
    unregularised_advice: str = "Give it more."
    """The advice when a fit with no regulariser does not converge. The shipped experiments have optima."""
    fits: list[Fit] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def each(self, arms: Iterable[Any], run: Callable[[Any], Value]) -> dict[Any, Value]:
        """Return what the arms that finish give. Any other fails the cell's check."""
        ran = run_arms(arms, run)
        self.failures += ran.failures
        return ran.finished

    @contextmanager
    def _noting(self, arm: str) -> Iterator[None]:
        with warnings.catch_warnings(record=True, action="always", category=FitWarning) as caught:
            yield
        for each in caught:  # A scenario has no argument `regulariser`.
            text = str(each.message).replace(MAY_OVERFIT, self.unregularised_advice)
            self.faults.append(f"{self.name}, {arm}: {text}")

    def __call__(self, arm: str, model: Model, rows: Rows, *, stream: int = 0, **options: Any) -> Fit:
        """`arm` is "vi", or a score, by default with no regulariser. One stream's arms share their draws."""
        options = self.budget.model_dump(include=set(Fitting.model_fields), exclude_none=True) | options
        options.setdefault("family", "diagonal")
        options["seed"] = seed_of(self.context, f"fit {stream}")
        options["progress"] = lambda done: self.context.progress((len(self.fits) + done) / self.total)
        with self._noting(arm):
            if arm == "vi":
                self.fits.append(fit_vi(model, rows.y, rows.x, **options))
            else:
                options.setdefault("regulariser", None)
                self.fits.append(fit(model, rows.y, rows.x, score=arm, **options))
        return self.fits[-1]

    def diagnose(self, found: Fit, held_out: Rows) -> pd.DataFrame:
        with self._noting("diagnosis"):
            return diagnose(found, held_out.y, held_out.x, seed=seed_of(self.context, "diagnosis"))

    def result(self, checks: Mapping[str, bool] | None = None, **tables: Any) -> Result:
        finite = all(draws.isfinite().all() for each in self.fits for draws in each.sample().values())
        metrics = {
            "fits": len(self.fits),
            "unconverged_fits": sum(not each.converged for each in self.fits),
            "skipped_steps": sum(each.skipped_steps for each in self.fits),
        }
        frames = {name: pd.DataFrame(rows).reset_index(drop=True) for name, rows in tables.items()}
        checks = {"Every fit's parameters are finite": finite, **(checks or {})}
        result = Result(metrics, frames, checks=checks, warnings=list(dict.fromkeys(self.faults)))
        return ArmRuns({}, self.failures).reported(result)
