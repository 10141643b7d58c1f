"""Tries `mmfld.minimize` with its default scheme and step size on real data.

Two tasks sample a posterior that is known exactly, and are scored by the largest Kolmogorov-Smirnov distance
over coordinates. Two train the classifier, and are scored by the log loss on every other row, beside a
logistic regression. The rivals are the stable step at a fixed 0.03, and projection at the best of a grid.
Each run has 300 steps and one seed. It needs the `stats` extra.
"""

import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.datasets import load_breast_cancer, load_diabetes, load_digits, load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch import Tensor

from hwbed.methods import mmfld
from hwbed.methods.mmfld.domain import Domain

STEPS = 300


class Task(NamedTuple):
    name: str
    functional: Callable[[Tensor], Tensor]
    domain: Domain
    particles: int
    temperature: float
    loss: Callable[[Tensor], float]
    grid: tuple[float, ...]
    logistic: float = np.nan


def distance_from(laws: list[Any]) -> Callable[[Tensor], float]:
    return lambda x: max(stats.kstest(x[:, i], law.cdf).statistic for i, law in enumerate(laws))


def class_shares() -> Task:
    counts = np.bincount(load_digits().target[:200])
    laws = [stats.beta(count + 1, counts.sum() + len(counts) - count - 1) for count in counts]
    weights = torch.tensor(counts, dtype=torch.float64)
    return Task(
        "shares of ten digits, on a simplex",
        lambda x: -(x.log() @ weights).mean(),
        mmfld.Simplex(len(counts)),
        2000,
        1,
        distance_from(laws),
        (1e-6, 1e-5, 1e-4, 1e-3),
    )


def slopes() -> Task:
    """The box is so wide that the posterior is the Gaussian of least squares."""
    features, y = load_diabetes(return_X_y=True)
    design = features[:, [2, 3, 8]]
    best, squares, *_ = np.linalg.lstsq(design, y - y.mean())
    precision = design.T @ design / (squares[0] / len(y))
    laws = list(map(stats.norm, best, np.sqrt(np.diag(np.linalg.inv(precision)))))
    centre, curvature = torch.tensor(best), torch.tensor(precision)
    return Task(
        "three slopes of diabetes, in a box of ±5,000",
        lambda x: ((x - centre) @ curvature * (x - centre)).sum(1).mean() / 2,
        mmfld.Box([-5000] * 3, [5000] * 3),
        2000,
        1,
        distance_from(laws),
        (10, 100, 1000),
    )


def classifiers() -> Iterator[Task]:
    for name, load in (("breast cancer", load_breast_cancer), ("iris", load_iris)):
        x, y = load(return_X_y=True)
        network = mmfld.TwoLayerNetwork(x[::2], y[::2])
        plain = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[::2], y[::2])

        def loss(neurons: Tensor, network: Any = network, x: Any = x, y: Any = y) -> float:
            return float(log_loss(y[1::2], network.predict_proba(neurons, x[1::2])))

        logistic = log_loss(y[1::2], plain.predict_proba(x[1::2]))
        yield Task(f"classifying {name}", network, network.domain, 256, 0.001, loss, (0.03, 0.3, 3), logistic)


def attempt(task: Task, **options: Any) -> float:
    run = mmfld.minimize(
        task.functional,
        task.domain,
        task.particles,
        temperature=task.temperature,
        steps=STEPS,
        generator=torch.Generator().manual_seed(0),
        **options,
    )
    return task.loss(run.particles)


def main() -> None:
    warnings.simplefilter("ignore", mmfld.StepWarning)
    rows = {
        task.name: {
            "default": attempt(task),
            "fixed 0.03": attempt(task, step_size=0.03),
            "projected": min(attempt(task, scheme="projected", step_size=size) for size in task.grid),
            "logistic": task.logistic,
        }
        for task in (class_shares(), slopes(), *classifiers())
    }
    print(pd.DataFrame(rows).T.round(3).to_string(na_rep=""))


if __name__ == "__main__":
    main()
