"""Trains a small MoE at each K, under each budget, for one seed and learning rate."""

import math
import time
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from hwbed.core.arrays import Floats
from hwbed.core.study import Context
from hwbed.methods.moe.study.settings import Training

MAIN, PLAIN_GATE, LONGER = "main", "plain gate", "longer"
"""The arms. The paper's gate cannot teach a router at K = 1, so that K also runs with the plain one."""
LONGER_BY = 0.25
"""The control has this many more steps, which lowers the toy's loss by about the least gain that matters."""
_PROBES = 10  # spaced evenly in log T, since the first steps hold most of the mean
_DIVERGED = 10  # times the untrained model's loss


class Learner(Protocol):
    def descend(self, batches: NDArray[Any]) -> None:
        """Take a step on each row of example numbers."""

    def squared_gradient(self) -> float:
        """Return that of a fixed sample of the training set."""

    def validate(self) -> tuple[float, float]:
        """Return the loss, and the busiest expert's load over the mean."""


class Task(Protocol):
    settings: Training
    examples: int

    def learner(self, k: int, gate: str, rate: float, seed: int) -> Learner: ...


def _time_average(values: Floats, steps: Floats) -> float:
    """Average by trapezoids over rising `steps`. The first value holds from step 0."""
    areas = np.diff(steps, prepend=0) * (values + np.r_[values[0], values[:-1]]) / 2
    return float(areas.sum() / steps[-1] if steps[-1] else values[-1])


def train(task: Task, k: int, gate: str, steps: int, rate: float, seed: int) -> dict[str, float]:
    """Train at the constant rate `rate`/√`steps`. A seed gives every K the same weights and batches."""
    learner = task.learner(k, gate, rate / math.sqrt(steps), seed)
    batches = np.random.default_rng(seed).integers(task.examples, size=(steps, task.settings.batch))
    probed = np.unique(np.geomspace(1, steps + 1, _PROBES).round().astype(int) - 1)
    untrained, _ = learner.validate()
    squares, seconds = [learner.squared_gradient()], []
    for stretch in np.split(batches, probed[1:-1]):
        started = time.perf_counter()
        learner.descend(stretch)
        seconds += [(time.perf_counter() - started) / len(stretch)] * len(stretch)
        squares.append(learner.squared_gradient())
        if not math.isfinite(squares[-1]):
            break
    loss, load = learner.validate()
    measured = {"step_ms": 1e3 * float(np.median(seconds)), "busiest_load": load}
    if not (loss < _DIVERGED * untrained and math.isfinite(squares[-1])):
        return {"loss": math.inf, "gradient": math.inf} | measured
    return {"loss": loss, "gradient": _time_average(np.array(squares), probed.astype(float))} | measured


def _task(settings: Training, rng: np.random.Generator, device: str) -> Task:
    if settings.task == "clusters":
        from hwbed.methods.moe.study.toy import Clusters

        return Clusters(settings, rng)
    from hwbed.methods.moe.study.language import Language

    return Language(settings, settings.corpus(), rng, device)


def train_all(settings: Training, rate: float, seed: int, context: Context) -> pd.DataFrame:
    """Return a row for each arm, budget and K. The largest K takes `steps` under every budget."""
    rng, ks = context.rng(f"training {seed}"), settings.trained_ks
    start, other_start = rng.integers(2**31, size=2).tolist()
    task = _task(settings, rng, context.device)
    done: dict[tuple[str, int, int], dict[str, float]] = {}
    costs: dict[str, Callable[[int], float]] = {
        "steps": lambda k: 1,
        "flops": lambda k: settings.fixed_cost + k,
        "time": lambda k: done[MAIN, k, settings.steps]["step_ms"],
    }
    runs = [(MAIN, budget, k) for budget in ("steps", *settings.budgets) for k in ks]
    if settings.gate == "renormalised" and ks[0] == 1:
        runs += [(PLAIN_GATE, budget, 1) for budget in settings.budgets]
    runs.append((LONGER, settings.judged_budget, ks[1]))
    rows = []
    for arm, budget, k in runs:
        steps = max(round(settings.steps * costs[budget](ks[-1]) / costs[budget](k)), 1)
        gate, own_start = "plain" if arm == PLAIN_GATE else settings.gate, start
        if arm == LONGER:  # With the same weights and batches, it would be easier to detect than a K is.
            steps, own_start = math.ceil(steps * (1 + LONGER_BY)), other_start
        if (arm, k, steps) not in done:
            done[arm, k, steps] = train(task, k, gate, steps, rate, own_start)
        rows.append({"arm": arm, "budget": budget, "k": k, "steps": steps} | done[arm, k, steps])
        context.progress(len(rows) / len(runs))
    return pd.DataFrame(rows)
