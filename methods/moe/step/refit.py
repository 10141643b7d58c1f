"""Fits the step's constants to published steps, and scores them on models that the fit did not see."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.optimize import least_squares

from hwbed.core.arrays import Floats
from hwbed.methods.moe.step.published import Published
from hwbed.methods.moe.step.search import fastest
from hwbed.methods.moe.step.timing import Tuning, step_parts
from hwbed.methods.moe.step.work import Work

_SCATTER = 0.1  # of a step's log time. Larger misses count for less and less.
_PRIOR_SPREAD = 0.4  # of a constant's logarithm
_COVERAGE = 0.9
_Mask = NDArray[np.bool]


def _quantile(values: Floats, weights: Floats, share: float) -> float:
    return float(np.quantile(values, share, weights=weights, method="inverted_cdf"))


@dataclass(frozen=True)
class Corpus:
    """Published steps, with the work of each."""

    table: pd.DataFrame
    work: Work

    @classmethod
    def of(cls, steps: Sequence[Published]) -> "Corpus":
        """Raises `InputError` for a job that does not fit. No fitted constant has a say in any layout."""
        rows, works = [], []
        for job, seconds, memory_gb in steps:
            layout, memory, work = fastest(job, job.model.experts_per_token, Tuning())
            works.append(work)
            rows.append(
                {
                    "model": job.model.name.rpartition("--")[2],
                    "family": job.model.model_type.replace("kimi_k2", "deepseek_v3"),
                    "gpu": job.gpu.name,
                    "architecture": job.gpu.arch.name,
                    "gpus": job.gpus,
                    "framework": job.recipe.framework,
                    "precision": job.recipe.precision,
                    "layout": str(layout),
                    "micro_batch": layout.micro_batch,
                    "measured_s": seconds,
                    "measured_gb": memory_gb,
                    "predicted_gb": memory.needed / 1e9,
                }
            )
        return cls(pd.DataFrame(rows), Work(*np.array(works).T))

    @cached_property
    def weights(self) -> Floats:
        """A job that is published again with each release counts once, unless its kernels changed."""
        jobs = self.table.assign(fused=self.work.fused, automodel=self.work.automodel)
        keys = ["model", "gpu", "gpus", "precision", "layout", "micro_batch", "fused", "automodel"]
        return np.asarray(1 / jobs.groupby(keys)["model"].transform("size"), float)

    @cached_property
    def _measured_s(self) -> Floats:
        return self.table["measured_s"].to_numpy(float)

    def log_errors(self, tuning: Tuning) -> Floats:
        return np.asarray(np.log(sum(step_parts(self.work, tuning).values()) / self._measured_s))

    def fit(self, rows: _Mask) -> Tuning:
        prior = np.log(Tuning())

        def residuals(moves: Floats) -> Floats:
            errors = self.log_errors(Tuning(*np.exp(prior + moves)))[rows] / _SCATTER
            softened = np.sign(errors) * np.sqrt(2 * (np.sqrt(1 + errors**2) - 1))
            return np.concatenate([softened * np.sqrt(self.weights[rows]), moves / _PRIOR_SPREAD])

        moves = least_squares(residuals, np.zeros(len(prior)), ftol=1e-4).x
        return Tuning(*np.exp(prior + moves).tolist())

    def held_out(self, by: str) -> Floats:
        """Return each step's log error, from a fit without any step that shares its value of `by`."""
        errors, labels = np.empty(len(self.table)), self.table[by].to_numpy()
        for label in np.unique(labels):
            errors[labels == label] = self.log_errors(self.fit(labels != label))[labels == label]
        return errors

    def band(self, errors: Floats, rows: _Mask) -> float:
        """Return the factor that holds nine in ten of these jobs, also when each model counts once."""
        weights = self.weights[rows]
        by_model = weights / pd.Series(weights).groupby(self.table["model"].to_numpy()[rows]).transform("sum")
        sizes = np.abs(errors[rows])
        return float(
            np.exp(max(_quantile(sizes, np.asarray(each), _COVERAGE) for each in (weights, by_model)))
        )


def scored(corpus: Corpus) -> pd.DataFrame:
    """Return each step's error with its model left out, and whether the other models' band holds it."""
    errors, models = corpus.held_out("model"), corpus.table["model"].to_numpy()
    bands = {model: corpus.band(errors, models != model) for model in np.unique(models)}
    covered = np.exp(np.abs(errors)) <= [bands[model] for model in models]
    return corpus.table.assign(error=np.expm1(errors), covered=covered)


def refitted(corpus: Corpus, steps: pd.DataFrame) -> dict[str, Any]:
    """Return the contents of `fitted.json`, from what `scored` gave."""
    everything = np.ones(len(steps), bool)
    return {
        "tuning": {name: round(value, 4) for name, value in corpus.fit(everything)._asdict().items()},
        "band": round(corpus.band(np.log1p(steps["error"].to_numpy()), everything), 2),
        "steps": len(steps),
        "models": steps["model"].nunique(),
        "median_error": round(float(steps["error"].abs().median()), 3),
        "architectures": sorted(steps["architecture"].unique()),
    }
