"""The shipped problems whose minimisers are known."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from torch import Tensor

from hwbed.core.arrays import Floats
from hwbed.methods.mmfld.balls import Ball, Box
from hwbed.methods.mmfld.domain import Domain
from hwbed.methods.mmfld.schemes import Functional
from hwbed.methods.mmfld.simplex import Simplex
from hwbed.methods.mmfld.spectraplex import Spectraplex
from hwbed.methods.mmfld.study.exact import Law, simplex_law, weighted_law

TEMPERATURE = 0.1
TARGET = (1 / 2, 1 / 3, 1 / 6)
_RIDGE = 0.25
_DRAWS = 200_000


@dataclass(frozen=True)
class Problem:
    domain: Domain
    target: Floats
    solve: Callable[[], Law]
    barrier: float = 0.0

    def functional(self, device: str, *, projected_step: float = 0.0) -> Functional:
        """On a face the barrier is infinite. For the projected scheme it is softened to log(x + δ), with δ
        such that the push from a face is one standard deviation of that step's noise."""
        target = torch.tensor(self.target, device=device)
        softening = self.barrier * math.sqrt(projected_step / (2 * TEMPERATURE))

        def on_simplex(x: Tensor) -> Tensor:
            value = (x.mean(0) - target).square().sum()
            return value - self.barrier / len(x) * (x + softening).log().sum() if self.barrier else value

        def elsewhere(x: Tensor) -> Tensor:
            return ((x.mean(0) - target).square().sum() + _RIDGE / len(x) * (x * x).sum()) / 2

        return on_simplex if isinstance(self.domain, Simplex) else elsewhere

    def distance(self, particles: Tensor) -> float:
        return self.solve().distance(particles.cpu().numpy(), self.domain.margin(particles).cpu().numpy())


def _weighted(domain: Domain, target: Floats, draw: Callable[[np.random.Generator], Floats]) -> Problem:
    def margin(points: Floats) -> Floats:
        return domain.margin(torch.from_numpy(points)).numpy()

    def solve() -> Law:
        return weighted_law(draw(np.random.default_rng(0)), margin, target, TEMPERATURE, _RIDGE)

    return Problem(domain, target, cache(solve))


@cache
def simplex(barrier: float = 0.0) -> Problem:
    target = np.array(TARGET)
    return Problem(Simplex(3), target, cache(lambda: simplex_law(target, TEMPERATURE, barrier)), barrier)


@cache
def ball() -> Problem:
    def draw(rng: np.random.Generator) -> Floats:
        cube = rng.uniform(-1, 1, (2 * _DRAWS, 3))
        inside: Floats = cube[(cube**2).sum(1) < 1]
        return inside

    return _weighted(Ball(3), np.array([0.9, 0.3, 0.0]), draw)


@cache
def box() -> Problem:
    lower, upper = [0.0, -1.0], [1.0, 2.0]
    return _weighted(Box(lower, upper), np.array([0.9, 1.5]), lambda r: r.uniform(lower, upper, (_DRAWS, 2)))


@cache
def spectraplex(order: int) -> Problem:
    def draw(rng: np.random.Generator) -> Floats:
        factors = rng.standard_normal((_DRAWS, order, order + 1))
        wishart: Floats = factors @ factors.transpose(0, 2, 1)
        wishart /= np.trace(wishart, axis1=1, axis2=2)[:, None, None]
        return wishart

    leading = 0.5 ** np.arange(order)
    target = 0.7 * np.outer(leading, leading) / (leading @ leading) + 0.3 * np.eye(order) / order
    return _weighted(Spectraplex(order), target, draw)
