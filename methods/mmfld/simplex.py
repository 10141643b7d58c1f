"""The probability simplex, with the mirror map φ = Σ x log x."""

import math

import torch
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.methods.mmfld.domain import SUM_TOLERANCE, Domain, Normal, growth, row_sums

_SHORT_ROW = 8


def _totals(x: Tensor) -> Tensor:
    """Return the rows' sums. Over a short row, it is faster to repeat them than to broadcast."""
    return x @ x.new_ones(x.shape[1], x.shape[1]) if x.shape[1] <= _SHORT_ROW else row_sums(x)


def _normalized(x: Tensor) -> Tensor:
    return x / _totals(x)


def nearest_probabilities(x: Tensor) -> Tensor:
    """Project rows on the simplex: subtract the one level that leaves a positive part of sum 1."""
    ordered = x.sort(descending=True).values
    top = ordered[:, :1]  # Measured from here, huge entries keep their precision.
    counts = torch.arange(1, x.shape[1] + 1, device=x.device)
    level = (((ordered - top).cumsum(1) - 1) / counts).amax(1, keepdim=True)
    return _normalized((x - top - level).clamp_(min=0))


class Simplex(Domain):
    """Vectors of `dimension` positive numbers that sum to 1. The margin is the smallest."""

    def __init__(self, dimension: int) -> None:
        require_count("dimension", dimension, least=2)
        self.shape = (int(dimension),)

    def __repr__(self) -> str:
        return f"Simplex({self.shape[0]})"

    def contains(self, particles: Tensor) -> Tensor:
        return (self.margin(particles) > 0) & ((row_sums(particles)[:, 0] - 1).abs() < SUM_TOLERANCE)

    def margin(self, particles: Tensor) -> Tensor:
        return particles.amin(1)

    def _center(self, device: torch.device) -> Tensor:
        return torch.full((), 1 / self.shape[0], dtype=torch.float64, device=device)

    def _uniform(self, count: int, normal: Normal) -> Tensor:
        return _normalized(normal((2, count, *self.shape)).square().sum(0))

    def _mirror(self, x: Tensor, normal: Normal) -> tuple[Tensor, Tensor]:
        return x.log(), normal(x.shape) / x.sqrt()

    def _unmirror(self, y: Tensor) -> Tensor:
        return _normalized((y - y.amax(1, keepdim=True)).exp_())  # `softmax` is slow on short rows.

    def _project(self, x: Tensor) -> Tensor:
        return nearest_probabilities(x)

    def _stable_step(self, x: Tensor, push: Tensor, heat: float, normal: Normal) -> Tensor:
        """x is the squared moduli of a complex unit vector. To first order this is the mirror diffusion."""
        moved = _normalized(growth(push - _totals(push * x)).mul_(x))
        real = moved.sqrt_().add_(normal(x.shape), alpha=math.sqrt(heat / 2))
        imaginary = normal(x.shape)
        return _normalized(real.square_().addcmul_(imaginary, imaginary, value=heat / 2))
