"""Finds the constants that the measurements determine, and their values.

The fit is robust least squares on the logarithm of predicted over measured time, with a weak pull
towards the starting values. It runs on asinh(value / unit), which is logarithmic for large values
and lets a constant reach 0. Tables fit the GPU's constants first. Whole steps and runs then fit their
stack's slowdowns and host times, so that they leave other stacks as they were.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import qr
from scipy.optimize import least_squares

from hwbed.core.arrays import Floats
from hwbed.core.hardware.calibration import HOST_CONSTANTS, MIXED_CONSTANTS, SLOWDOWNS
from hwbed.core.hardware.gpu import Gpu
from hwbed.core.study import unwatched
from hwbed.sim.calibration.knobs import GPU_KNOBS, KNOBS, STACK_KNOBS, spread
from hwbed.sim.calibration.samples import RUN, WHOLE, Counts, Samples, served_with
from hwbed.sim.cost.constants import Constants, same_release
from hwbed.sim.stacks.stack import load_stack

FOLDS = 3
_LEAST_GAIN = 1.5  # The data must know a constant this many times better than the start does.
_MOST_REPLAYED_TRIALS = 6
_TILE_KNOBS = ("mixed_tile_rows", "mixed_setup_keys")


@dataclass(frozen=True)
class Fit:
    constants: Constants
    determined: list[str]
    entangled: list[str]
    """Constants that move the predictions, but too little or too much like another to be told apart.

    A GPU's keep their starting values. A stack's take their share of the miss.
    """
    held_out_s: list[Floats]
    """Each set's predictions by fits that did not see those rows. Without `validate`, the fit's own."""


class _Problem:
    def __init__(self, gpu: Gpu, start: Constants, data: Sequence[Samples], names: Sequence[str]) -> None:
        self.gpu, self.start, self.data, self.names = gpu, start, data, list(names)
        self.unit, self.doubt, least, most = np.array([KNOBS[name] for name in names]).reshape(-1, 4).T
        self.low, self.high = np.arcsinh(least / self.unit), np.arcsinh(most / self.unit)
        self.origin = self.point(start)
        # A replayed run jumps a little as its schedule changes, so its slopes need a wide step.
        self.replays = any(part.kind == RUN for part in data)
        self.step = 0.2 * self.doubt if self.replays else np.full(len(names), 1e-5)
        self.whitening = np.linalg.inv(np.linalg.cholesky(spread(names)))
        files = Counter(part.kind for part in data)
        scales = []
        for part in data:
            shares = np.ones(len(part.measured_s)) if part.weights is None else part.weights
            # Runs are independent. Other files of one kind share the model's misses, in part.
            rows = min(len(shares), part.kind.evidence) / (1 if part.kind == RUN else files[part.kind] ** 0.5)
            scales.append(np.sqrt(rows * shares / shares.sum()))
        self.scale = np.concatenate(scales)

    def point(self, constants: Constants) -> Floats:
        values = np.array([constants.value(name) for name in self.names], float)
        return np.asarray(np.clip(np.arcsinh(values / self.unit), self.low, self.high))

    def constants(self, point: Floats) -> Constants:
        values = (np.sinh(point) * self.unit).tolist()
        return self.start.changed(dict(zip(self.names, values, strict=True)))

    def deviations(self, point: Floats, *, roughly: bool = False) -> Floats:
        """Return each row's miss, in units of its expected error."""
        constants, parts = self.constants(point), []
        for part in self.data:
            predict_s = part.sketch_s if roughly and part.sketch_s else part.predict_s
            parts.append(np.log(predict_s(self.gpu, constants) / part.measured_s) / part.kind.noise)
        return np.concatenate(parts)

    def slopes(self, point: Floats) -> Floats:
        """Return the slopes of the deviations."""
        here = self.deviations(point, roughly=True)
        steps = np.where(point + self.step > self.high, -self.step, self.step)
        return np.column_stack(
            [(self.deviations(point + move, roughly=True) - here) / move.sum() for move in np.diag(steps)]
        )

    def weighed(self, point: Floats, slopes: Floats) -> Floats:
        """Turn slopes of the deviations into those of the residuals."""
        return np.asarray((self.scale * _tempering(self.deviations(point)))[:, None] * slopes)

    def solve(self, kept: NDArray[np.bool] | slice = slice(None), slopes: Floats | None = None) -> Constants:
        """Fit the kept rows. Given `slopes` are taken to hold everywhere, which saves replaying for more."""
        if not self.names:
            return self.start

        def residuals(point: Floats) -> Floats:
            misses = self.scale * _tempered(self.deviations(point))
            return np.concatenate([misses[kept], _tempered(self.whitening @ (point - self.origin))])

        def jacobian(point: Floats) -> Floats:
            misses = self.weighed(point, self.slopes(point) if slopes is None else slopes)
            pull = _tempering(self.whitening @ (point - self.origin))[:, None] * self.whitening
            return np.vstack([misses[kept], pull])

        # Mixed attention is bound by its reads or by its tiles, and each case has a minimum of its own.
        tiles = np.isin(self.names, _TILE_KNOBS) * self.doubt
        solutions = [
            least_squares(
                residuals,
                np.clip(first, self.low + 0.01, self.high - 0.01),
                jacobian,
                (self.low, self.high),
                x_scale=self.doubt,
                ftol=1e-2 if self.replays else 1e-5,
                max_nfev=_MOST_REPLAYED_TRIALS * (1 if slopes is None else 2) if self.replays else 60,
            )
            for first in ([self.origin, self.origin + tiles] if tiles.any() else [self.origin])
        ]
        return self.constants(min(solutions, key=lambda solution: solution.cost).x)


def _tempered(deviations: Floats) -> Floats:
    """Return values whose squares grow linearly past two deviations, so that outliers pull gently."""
    return np.asarray(deviations * np.sqrt(2 / (1 + np.sqrt(1 + deviations * deviations / 4))))


def _tempering(deviations: Floats) -> Floats:
    """Return the slope of `_tempered`."""
    root = np.sqrt(1 + deviations * deviations / 4)
    return np.asarray(np.sqrt((1 + root) / 2) / root)


def _matters(gpu: Gpu, start: Constants, data: Sequence[Samples], name: str) -> bool:
    """Say if a constant changes a table's predictions, or the step cost of a measured server."""
    problem = _Problem(gpu, start, data, [name])
    ends = [problem.origin - problem.doubt, problem.origin + problem.doubt]
    low, high = map(problem.constants, np.clip(ends, problem.low, problem.high))
    for part in data:
        if part.deployment is None or name in GPU_KNOBS:
            changes = not np.allclose(part.predict_s(gpu, low), part.predict_s(gpu, high), 1e-10, 0)
        else:
            one, other = (served_with(part.deployment, gpu, each).cost for each in (low, high))
            # Timed steps pass over the front end.
            changes = one != (other if part.kind == RUN else other._replace(front=one.front))
        if changes:
            return True
    return False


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


def _fit_some(
    gpu: Gpu,
    start: Constants,
    data: Sequence[Samples],
    names: Collection[str],
    loose: Collection[str],
    validate: bool,
) -> Fit:
    """Fit all of `names` that matter, then again without the undetermined ones, unless those are `loose`."""
    problem = _Problem(gpu, start, data, [name for name in names if _matters(gpu, start, data, name)])
    constants, mattering, chosen, slopes = problem.solve(), problem.names, set[str](), None
    if mattering:
        point = problem.point(constants)
        slopes = problem.slopes(point)
        # Pivoted QR takes the constants in order of what the data add about each, given those before it.
        triangle, order = qr(problem.weighed(point, slopes) * problem.doubt, mode="r", pivoting=True)
        gains = np.abs(np.diag(triangle))
        chosen = {mattering[index] for index, gain in zip(order, gains, strict=False) if gain > _LEAST_GAIN}
    free = [name for name in mattering if name in chosen or name in loose]
    if free != mattering:
        problem, slopes = _Problem(gpu, start, data, free), None
        constants = problem.solve()

    folds, held_out = _folds(data), [np.array(part.predict_s(gpu, constants)) for part in data]
    for fold in np.unique(np.concatenate(folds)) if validate else ():
        blind = problem.solve(np.concatenate(folds) != fold, slopes if problem.replays else None)
        for part, member, predicted in zip(data, folds, held_out, strict=True):
            if (member == fold).any():
                predicted[member == fold] = part.predict_s(gpu, blind)[member == fold]
    determined = [name for name in mattering if name in chosen]
    return Fit(constants, determined, [name for name in mattering if name not in chosen], held_out)


def _left_to_steps(gpu: Gpu, whole: Sequence[Samples], fixed: Collection[str]) -> list[str]:
    """Return the GPU's constants of mixed attention, if nothing else rests on them. They have no slowdown."""
    stack = load_stack(str(whole[0].stack))
    others = any(not same_release(each.stack, stack) for each in gpu.coverage)
    if others or stack.engine != "vllm" or all(part.kind == RUN for part in whole):
        return []
    unknown = [
        name for name in (*MIXED_CONSTANTS, "resident_tiles") if getattr(gpu.calibration, name) is None
    ]
    return [name for name in unknown if name not in fixed]


def fit(
    gpu: Gpu,
    start: Constants,
    data: Sequence[Samples],
    *,
    neutral: bool = False,
    validate: bool = True,
    progress: Callable[[float], None] = unwatched,
) -> Fit:
    """Fit the data, whose steps and runs must be of one stack.

    With `neutral` no slowdown changes, and the GPU's constants are fitted to steps and runs as well.
    """
    tables, whole = ([part for part in data if (part.kind in WHOLE) == wanted] for wanted in (False, True))
    if neutral or not whole:
        found = _fit_some(gpu, start, data, [*GPU_KNOBS, *HOST_CONSTANTS], (), validate)
        held = [name for name in SLOWDOWNS if whole and _matters(gpu, start, whole, name)]
        return replace(found, entangled=found.entangled + held)
    first = _fit_some(gpu, start, tables, GPU_KNOBS, (), validate) if tables else Fit(start, [], [], [])
    progress(0.3)
    names = [*_left_to_steps(gpu, whole, first.determined), *STACK_KNOBS]
    second = _fit_some(gpu, first.constants, whole, names, STACK_KNOBS, validate)
    determined = first.determined + second.determined
    entangled = [name for name in dict.fromkeys(first.entangled + second.entangled) if name not in determined]
    of_tables, of_whole = iter(first.held_out_s), iter(second.held_out_s)
    held_out = [next(of_whole if part.kind in WHOLE else of_tables) for part in data]
    return Fit(second.constants, determined, entangled, held_out)
