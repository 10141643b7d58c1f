"""The toy: one layer of experts that learns a regression on clusters. It needs numba, and not torch.

Its gradient is written out by hand, since torch's overhead on products this small would allow too few seeds
to decide a claim. `layer.SparseMoe` is the readable definition, and the tests hold the two equal.
"""

from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from hwbed.core import jit
from hwbed.methods.moe.study.settings import Training

_CLUSTERS, _POINTS, _VALIDATION_POINTS, _PROBED_POINTS = 8, 8192, 1024, 1024
_Array = NDArray[Any]
_MATRIX = types.float32[:, ::1]
_SIGNATURE = types.float64(
    *(types.UniTuple(_MATRIX, count) for count in (3, 3, 2)),
    *(types.int64[::1], types.int64, types.boolean, types.float64, types.float64[::1]),
)


def _multiply(vector: _Array, matrix: _Array, first: int, out: _Array) -> None:
    """out = vector @ the rows of `matrix` from `first` on."""
    for column in range(len(out)):
        out[column] = 0
    for row in range(len(vector)):
        value, line = vector[row], matrix[first + row]
        for column in range(len(out)):
            out[column] += value * line[column]


def _route(inputs: _Array, rows: _Array, router: _Array, k: int, visits: _Array) -> tuple[_Array, _Array]:
    """Return each token's probabilities and its k experts, and count the visits."""
    experts = len(visits)
    probabilities, chosen = np.empty((len(rows), experts), router.dtype), np.empty((len(rows), k), np.int64)
    left = np.empty(experts, router.dtype)
    for token in range(len(rows)):
        _multiply(inputs[rows[token]], router, 0, left)
        most, total = left[0], 0.0
        for expert in range(experts):
            most = max(most, left[expert])
        for expert in range(experts):
            probabilities[token, expert] = np.exp(left[expert] - most)
            total += probabilities[token, expert]
        for expert in range(experts):
            probabilities[token, expert] /= total
        for place in range(k):
            best = 0
            for expert in range(experts):
                if left[expert] > left[best]:
                    best = expert
            chosen[token, place], left[best] = best, -np.inf
            visits[best] += 1
    return probabilities, chosen


def add_gradient(
    weights: tuple[_Array, _Array, _Array],
    gradient: tuple[_Array, _Array, _Array],
    points: tuple[_Array, _Array],
    rows: _Array,
    k: int,
    renormalise: bool,
    balance: float,
    visits: _Array,
) -> float:
    """Add the gradient of these rows' mean squared error and balance loss, and return the error alone.

    The weights are the router's [hidden, experts], and the experts' one under another: [experts × hidden,
    width] and [experts × width, hidden]. `visits` must come in as zeros.
    """
    (router, up, down), (to_router, to_up, to_down), (inputs, targets) = weights, gradient, points
    (hidden, experts), width, kind = router.shape, up.shape[1], router.dtype
    probabilities, chosen = _route(inputs, rows, router, k, visits)
    inner, answers, gates = np.empty((k, width), kind), np.empty((k, hidden), kind), np.empty(k, kind)
    error, to_answer, to_inner = np.empty(hidden, kind), np.empty(hidden, kind), np.empty(width, kind)
    to_logits, squares = np.empty(experts, kind), 0.0
    for token in range(len(rows)):
        x, chances, total = inputs[rows[token]], probabilities[token], 0.0
        for place in range(k):
            total += chances[chosen[token, place]]
        for i in range(hidden):
            error[i] = -targets[rows[token], i]
        for place in range(k):
            expert = chosen[token, place]
            gates[place] = chances[expert] / total if renormalise else chances[expert]
            _multiply(x, up, expert * hidden, inner[place])
            for j in range(width):
                inner[place, j] = max(inner[place, j], 0)
            _multiply(inner[place], down, expert * width, answers[place])
            for i in range(hidden):
                error[i] += gates[place] * answers[place, i]
        along_output = 0.0
        for i in range(hidden):
            squares += error[i] * error[i]
            output = error[i] + targets[rows[token], i]
            error[i] *= 2 / (len(rows) * hidden)
            along_output += error[i] * output

        # Through the softmaxes: that of the balance loss, then that of the gates.
        load, weight = 0.0, balance * experts / (k * len(rows) ** 2)
        for expert in range(experts):
            load += visits[expert] * chances[expert]
        for expert in range(experts):
            to_logits[expert] = weight * chances[expert] * (visits[expert] - load)
            if not renormalise:
                to_logits[expert] -= chances[expert] * along_output
        for place in range(k):
            expert, along_answer = chosen[token, place], 0.0
            for i in range(hidden):
                along_answer += error[i] * answers[place, i]
                to_answer[i] = gates[place] * error[i]
            to_logits[expert] += gates[place] * (along_answer - (along_output if renormalise else 0.0))
            for j in range(width):
                to_inner[j] = 0
                if inner[place, j] > 0:
                    for i in range(hidden):
                        to_inner[j] += down[expert * width + j, i] * to_answer[i]
                        to_down[expert * width + j, i] += inner[place, j] * to_answer[i]
            for i in range(hidden):
                for j in range(width):
                    to_up[expert * hidden + i, j] += x[i] * to_inner[j]
        for i in range(hidden):
            for expert in range(experts):
                to_router[i, expert] += x[i] * to_logits[expert]
    return float(squares / (len(rows) * hidden))


class Clusters:
    """Each of eight Gaussian clusters has its own noisy map, tanh(xA), to be learnt."""

    examples = _POINTS

    def __init__(self, settings: Training, rng: np.random.Generator) -> None:
        size, count = settings.hidden, _POINTS + _VALIDATION_POINTS
        centres = rng.normal(size=(_CLUSTERS, size))
        maps = rng.normal(size=(_CLUSTERS, size, size)) / size**0.5
        cluster = rng.integers(_CLUSTERS, size=count)
        inputs = centres[cluster] + 0.5 * rng.normal(size=(count, size))
        targets = np.tanh((inputs @ maps)[cluster, np.arange(count)]) + 0.1 * rng.normal(size=(count, size))
        self.settings, self.points = settings, (inputs.astype(np.float32), targets.astype(np.float32))

    def learner(self, k: int, gate: str, rate: float, seed: int) -> "ToyLearner":
        return ToyLearner(self, k, gate, rate, seed)


class ToyLearner:
    def __init__(self, task: Clusters, k: int, gate: str, rate: float, seed: int) -> None:
        self.settings, self.points, self.rate = task.settings, task.points, rate
        self.k, self.renormalise = k, gate == "renormalised"
        hidden, width, experts = self.settings.hidden, self.settings.expert_width, self.settings.experts
        shapes = (hidden, experts), (experts * hidden, width), (experts * width, hidden)
        ends = np.cumsum([rows * columns for rows, columns in shapes])
        self.flat = np.random.default_rng([seed, 1]).standard_normal(ends[-1], np.float32)
        self.flat_gradient, self.mean, self.square = np.zeros((3, ends[-1]), np.float32)
        self.weights, self.gradient = (
            tuple(part.reshape(shape) for part, shape in zip(np.split(flat, ends[:-1]), shapes, strict=True))
            for flat in (self.flat, self.flat_gradient)
        )
        for part, inputs in zip(self.weights, (hidden, hidden, width), strict=True):
            part /= inputs**0.5
        self.visits, self.steps = np.zeros(experts), 0
        self.add_gradient = jit.compiled(add_gradient, _SIGNATURE, allocates=True)

    def differentiate(self, rows: _Array) -> float:
        self.flat_gradient.fill(0)
        self.visits.fill(0)
        options = self.k, self.renormalise, float(self.settings.balance), self.visits
        return float(self.add_gradient(self.weights, self.gradient, self.points, rows, *options))

    def descend(self, batches: _Array) -> None:
        with np.errstate(all="ignore"):  # A run that diverges is reported as such.
            for rows in batches:
                self.differentiate(rows)
                direction = self._adam() if self.settings.optimiser == "adam" else self.flat_gradient
                self.flat -= self.rate * direction

    def _adam(self) -> _Array:
        self.steps += 1
        self.mean += 0.1 * (self.flat_gradient - self.mean)
        self.square += 0.001 * (self.flat_gradient**2 - self.square)
        size = np.sqrt(self.square / (1 - 0.999**self.steps)) + 1e-8
        return np.asarray(self.mean / (1 - 0.9**self.steps) / size)

    def squared_gradient(self) -> float:
        self.differentiate(np.arange(_PROBED_POINTS))
        return float(np.square(self.flat_gradient, dtype=float).sum())

    def validate(self) -> tuple[float, float]:
        loss = self.differentiate(np.arange(_POINTS, _POINTS + _VALIDATION_POINTS))
        return loss, float(self.visits.max() / self.visits.mean())
