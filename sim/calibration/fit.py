"""Finds the constants that the measurements determine, and their values.

The fit is robust least squares on the logarithm of predicted over measured time, with a weak pull
towards the starting values. It runs on asinh(value / unit), which is logarithmic for large values
and lets a constant reach 0.
"""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import qr
from scipy.optimize import least_squares

from hwbed.core.arrays import Floats
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.study import unwatched
from hwbed.sim.calibration.samples import RUN, Counts, Samples
from hwbed.sim.cost.constants import Constants

FOLDS = 3
_LEAST_GAIN = 1.5  # The data must know a constant this many times better than the start does.


class Knob(NamedTuple):
    unit: float
    doubt: float
    """How far the starting value may be off, on the fit's scale."""
    least: float = 0.0
    most: float = 1e9


_EFFICIENCY = Knob(0.01, 0.2, 0.001, 1.0)
_MICROSECONDS = Knob(1.0, 0.7)
KNOBS = {
    "weight_bandwidth_efficiency": _EFFICIENCY,
    "matmul_efficiency": _EFFICIENCY,
    "fp8_efficiency": _EFFICIENCY,
    "fp4_efficiency": _EFFICIENCY,
    "matmul_overlap": Knob(1.0, 0.3, 0.0, 1.0),
    "matmul_launch_us": _MICROSECONDS,
    "quantize_launch_us": _MICROSECONDS,
    "small_kernel_us": _MICROSECONDS,
    "expert_efficiency": _EFFICIENCY,
    "expert_launch_us": _MICROSECONDS,
    "sustained_clock": Knob(0.01, 0.1, 0.3, 1.5),
    "kv_bandwidth_efficiency": _EFFICIENCY,
    "attention_efficiency": _EFFICIENCY,
    "attention_launch_us": _MICROSECONDS,
    "prefill_setup_keys": Knob(30.0, 0.7),
    "decode_setup_ns": Knob(5.0, 0.7),
    "uneven_context_cost": Knob(0.1, 0.5, 0.0, 1.0),
    "mixed_tile_rows": Knob(1.0, 0.4, 1.0),
    "mixed_setup_keys": Knob(30.0, 0.7),
    "mixed_padding_ns": Knob(0.02, 1.0),
    "resident_tiles": Knob(1.0, 0.4, 1.0),
    "link_latency_us": _MICROSECONDS,
    "link_hop_us": Knob(1.0, 1.5),
    "link_efficiency": Knob(0.01, 0.5, 0.001, 1.0),
    "link_contention": Knob(0.5, 1.0),
    "step_overhead_ms": Knob(1.0, 1.0),
    "request_overhead_us": Knob(5.0, 1.0),
    "eager_layer_us": Knob(10.0, 0.5),
}
_TILE_KNOBS = ("mixed_tile_rows", "mixed_setup_keys")


@dataclass(frozen=True)
class Fit:
    constants: Constants
    determined: list[str]
    entangled: list[str]
    """Constants that move the predictions, but too little or too much like another to be told apart."""
    held_out_s: list[Floats]
    """Each set's predictions by fits that did not see those rows. Without `validate`, the fit's own."""


class _Problem:
    def __init__(self, gpu: Gpu, start: Constants, data: Sequence[Samples], names: Sequence[str]) -> None:
        self.gpu, self.start, self.data, self.names = gpu, start, data, list(names)
        self.unit, self.doubt, least, most = np.array([KNOBS[name] for name in names]).reshape(-1, 4).T
        self.low, self.high = np.arcsinh(least / self.unit), np.arcsinh(most / self.unit)
        self.origin = self.point(start)
        # A replayed run jumps a little as its schedule changes, so its slopes need a wide step.
        self.step = 0.1 * self.doubt if any(part.kind == RUN for part in data) else np.full(len(names), 1e-5)
        files = Counter(part.kind for part in data)
        self.scales = []
        for part in data:
            shares = np.ones(len(part.measured_s)) if part.weights is None else part.weights
            # Runs are independent. Other files of one kind share the model's misses, in part.
            rows = min(len(shares), part.kind.evidence) / (1 if part.kind == RUN else files[part.kind] ** 0.5)
            self.scales.append(np.sqrt(rows * shares / shares.sum()))

    def point(self, constants: Constants) -> Floats:
        values = np.array([getattr(constants, name) for name in self.names], float)
        return np.asarray(np.clip(np.arcsinh(values / self.unit), self.low, self.high))

    def constants(self, point: Floats) -> Constants:
        values = (np.sinh(point) * self.unit).tolist()
        return replace(self.start, **dict(zip(self.names, values, strict=True)))

    def misses(self, point: Floats) -> Floats:
        constants, parts = self.constants(point), []
        for part, scale in zip(self.data, self.scales, strict=True):
            log_ratios = np.log(part.predict_s(self.gpu, constants) / part.measured_s)
            parts.append(scale * _tempered(log_ratios / part.kind.noise))
        return np.concatenate(parts)

    def slopes(self, function: Callable[[Floats], Floats], point: Floats) -> Floats:
        here, steps = function(point), np.where(point + self.step > self.high, -self.step, self.step)
        return np.column_stack([(function(point + move) - here) / move.sum() for move in np.diag(steps)])

    def solve(self, kept: "np.typing.NDArray[np.bool] | slice" = slice(None)) -> Constants:
        if not self.names:
            return self.start

        def residuals(point: Floats) -> Floats:
            return np.concatenate([self.misses(point)[kept], _tempered((point - self.origin) / self.doubt)])

        # Mixed attention is bound by its reads or by its tiles, and each case has a minimum of its own.
        tiles = np.isin(self.names, _TILE_KNOBS) * self.doubt
        solutions = [
            least_squares(
                residuals,
                np.clip(first, self.low + 0.01, self.high - 0.01),
                functools.partial(self.slopes, residuals),
                (self.low, self.high),
                x_scale=self.doubt,
                ftol=1e-5,
                max_nfev=60,
            )
            for first in ([self.origin, self.origin + tiles] if tiles.any() else [self.origin])
        ]
        return self.constants(min(solutions, key=lambda solution: solution.cost).x)


def _tempered(deviations: Floats) -> Floats:
    """Return values whose squares grow linearly past two deviations, so that outliers pull gently."""
    return np.asarray(deviations * np.sqrt(2 / (1 + np.sqrt(1 + deviations * deviations / 4))))


def _matters(gpu: Gpu, start: Constants, data: Sequence[Samples], name: str) -> bool:
    problem = _Problem(gpu, start, data, [name])
    ends = [problem.origin - problem.doubt, problem.origin + problem.doubt]
    low, high = np.clip(ends, problem.low, problem.high)
    return bool(np.abs(problem.misses(high) - problem.misses(low)).max() > 1e-9)


def _folds(data: Sequence[Samples]) -> list[Counts]:
    """Hold out whole shapes, whole traces and whole workloads. A lone trace is held out a third at a time."""
    files, seen, folds = Counter(part.kind for part in data), Counter[object](), []
    workloads = list(dict.fromkeys(part.workload for part in data if part.kind == RUN))
    for part in data:
        count = len(part.measured_s)
        if part.groups is not None:
            folds.append(part.groups % FOLDS)
        elif part.kind == RUN:
            folds.append(np.full(count, workloads.index(part.workload) % FOLDS))
        elif files[part.kind] > 1:
            folds.append(np.full(count, seen[part.kind] % FOLDS))
        else:
            folds.append(np.arange(count) * FOLDS // count)
        seen[part.kind] += 1
    return folds


def fit(
    gpu: Gpu,
    start: Constants,
    data: Sequence[Samples],
    *,
    validate: bool = True,
    progress: Callable[[float], None] = unwatched,
) -> Fit:
    """Fit every constant that matters, then again with only those that the data determine."""
    loose = _Problem(gpu, start, data, [name for name in KNOBS if _matters(gpu, start, data, name)])
    guess = loose.solve()
    progress(0.35)
    # Pivoted QR takes the constants in order of what the data add about each, given those before it.
    slopes = loose.slopes(loose.misses, loose.point(guess)) * loose.doubt
    triangle, order = qr(slopes, mode="r", pivoting=True)
    gains = np.abs(np.diag(triangle))
    chosen = {loose.names[index] for index, gain in zip(order, gains, strict=False) if gain > _LEAST_GAIN}
    problem = _Problem(gpu, start, data, [name for name in loose.names if name in chosen])
    constants = problem.solve()

    folds, held_out = _folds(data), [np.array(part.predict_s(gpu, constants)) for part in data]
    for fold in np.unique(np.concatenate(folds)) if validate else ():
        progress(0.55 + 0.45 * fold / FOLDS)
        blind = problem.solve(np.concatenate(folds) != fold)
        for part, member, predicted in zip(data, folds, held_out, strict=True):
            predicted[member == fold] = part.predict_s(gpu, blind)[member == fold]
    return Fit(constants, problem.names, [name for name in loose.names if name not in chosen], held_out)
