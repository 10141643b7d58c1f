"""Tries ACE's defaults on two Bayesian model choices, beside the paper's weight and plain trajectory balance.

Each log reward is −BIC/2 of linear Gaussian regressions on scikit-learn's data, so it is far from 0. Both
spaces are small enough for the exact total variation. The table has medians over the seeds, with their range.
"""

from functools import cache

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.datasets import load_diabetes, load_wine

from hwbed.core.arrays import Floats, Mask
from hwbed.methods import ace
from hwbed.methods.ace.environment import Indices, States

EVALUATIONS = 16_000
SEEDS = range(3)


class Predictors:
    """Chooses the columns that predict the last one, in any order."""

    def __init__(self, data: Floats, choices: int) -> None:
        self.data, self.start = data - data.mean(0), np.zeros(choices, dtype=int)
        self.score = cache(self._score)

    def _score(self, target: int, inputs: tuple[int, ...]) -> float:
        x, y, rows = self.data[:, inputs], self.data[:, target], len(self.data)
        variance = np.square(y - x @ np.linalg.lstsq(x, y)[0]).mean()
        return float(-rows * np.log(2 * np.pi * np.e * variance) - len(inputs) * np.log(rows)) / 2

    def forward_mask(self, states: States) -> Mask:
        return np.column_stack([states == 0, np.ones(len(states), dtype=bool)])

    def step(self, states: States, actions: Indices) -> States:
        return states + np.eye(len(self.start), dtype=int)[actions]

    def backward_mask(self, states: States) -> Mask:
        return states > 0

    def backward_step(self, states: States, actions: Indices) -> States:
        return states - np.eye(len(self.start), dtype=int)[actions]

    def features(self, states: States) -> States:
        return states

    def log_reward(self, states: States) -> Floats:
        return np.array([self.score(-1, tuple(np.flatnonzero(state))) for state in states])


class Graphs(Predictors):
    """Builds a Bayesian network over the columns, an edge at a time. A state is its adjacency matrix."""

    def __init__(self, data: Floats) -> None:
        self.nodes = data.shape[1]
        super().__init__(data, self.nodes**2)

    def _edges(self, states: States) -> NDArray[np.int64]:
        return states.reshape(-1, self.nodes, self.nodes)

    def forward_mask(self, states: States) -> Mask:
        paths = np.linalg.matrix_power(self._edges(states) + np.eye(self.nodes, dtype=int), self.nodes)
        return super().forward_mask(states + paths.swapaxes(1, 2).reshape(states.shape))  # No cycles.

    def log_reward(self, states: States) -> Floats:
        return np.array(
            [
                sum(self.score(node, tuple(np.flatnonzero(parents))) for node, parents in enumerate(edges.T))
                for edges in self._edges(states)
            ]
        )


def rows(task: str, environment: Predictors) -> list[dict[str, object]]:
    exact, made = ace.Exact(environment), []
    for method in ("ace", "ace-paper", "tb"):
        runs = [
            ace.train(environment, evaluations=EVALUATIONS, seed=seed, method=method, device="cpu")
            for seed in SEEDS
        ]
        errors = [exact.total_variation(run.sampler) for run in runs]
        weights = pd.concat(run.trace for run in runs).get("weight")
        made.append(
            {
                "task": task,
                "log Z": round(exact.log_z),
                "method": method,
                "total variation": f"{np.median(errors):.3f} ({min(errors):.3f} to {max(errors):.3f})",
                "w": "" if weights is None else f"{weights.min():.3f} to {weights.max():.3f}",
            }
        )
    return made


if __name__ == "__main__":
    diabetes = Predictors(np.column_stack(load_diabetes(return_X_y=True)), 10)
    wine = Graphs(load_wine().data[:, :5])
    table = pd.DataFrame([*rows("diabetes predictors", diabetes), *rows("wine networks", wine)])
    print(table.to_string(index=False))
