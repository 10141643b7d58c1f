"""Finds a step size from the cloud as it stands, whatever the units of the functional and the domain."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from hwbed.methods.mmfld.domain import Domain, Normal
from hwbed.methods.mmfld.schemes import Functional, evaluate, move

_CHANGE = 0.1  # On a quadratic this is η times the curvature, and the variance is then 5% too large.
_MOST_HEAT = 0.05  # λη times the dimension: the share of the way to the uniform law that noise goes in a step
_MOST_GROWTH = 2
_LARGEST = 1e30
_TRIES = 30
_RESOLUTION = 1e-6


def _mean_length(moves: Tensor) -> float:
    """A root mean square would let the few particles at a kink or a barrier stall all the others."""
    return float(moves.flatten(1).norm(dim=1).mean())


@dataclass(frozen=True)
class StepSizer:
    functional: Functional
    domain: Domain
    scheme: str
    temperature: float
    normal: Normal

    def _drift_change(self, x: Tensor, gradient: Tensor, step_size: float) -> float:
        """Return how much the drift changes over one step, as a share of that step.

        Noise finds each particle's own curvature. It averages out of the cloud's moments, so a step without
        noise finds theirs. Coordinates are measured in the cloud's spread, since the stiff ones are narrow.
        """
        step = partial(move, self.domain, self.scheme)
        first = step(x, gradient, step_size, 0, x.new_zeros) - x
        ends = [step(x, gradient, step_size, heat, self.normal) for heat in (0, self.temperature * step_size)]
        unit = x.std(0, correction=0) + (ends[1] - x).abs().mean(0) + _RESOLUTION * x.abs().mean(0)
        unit = unit.clamp(min=torch.finfo(x.dtype).tiny)
        changes = []
        for end in ends:
            drift = step(end, evaluate(self.functional, end)[1], step_size, 0, x.new_zeros) - end
            distance = _mean_length((end - x) / unit) + _RESOLUTION
            changes.append(_mean_length((drift - first) / unit) / distance)
        return max(changes)

    def next_size(self, x: Tensor, gradient: Tensor, last: float | None) -> float:
        """Return a step size over which the drift changes by about a tenth, and at most twice the `last`."""
        noise = self.temperature * math.prod(self.domain.shape)
        most = _MOST_HEAT / noise if noise else _LARGEST
        size = (most if noise else 1.0) if last is None else last
        if last is not None:
            most = min(most, _MOST_GROWTH * last)
        for _ in range(_TRIES):
            change = self._drift_change(x, gradient, size)
            tried, size = size, min(size * _CHANGE / max(change, _CHANGE / 10), most)
            if 1 / _MOST_GROWTH <= size / tried <= _MOST_GROWTH:
                break
        return max(size, 1 / _LARGEST)
