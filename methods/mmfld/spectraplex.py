"""Real symmetric positive matrices of trace 1, with the mirror map φ = tr(X log X − X)."""

import math

import torch
from torch import Tensor

from hwbed.core.arguments import require_count
from hwbed.methods.mmfld.domain import SUM_TOLERANCE, Domain, Normal, growth
from hwbed.methods.mmfld.simplex import nearest_probabilities

_LEAST_EIGENVALUE = 1e-16  # `eigh` cannot tell a smaller one from 0.


def _symmetric(x: Tensor) -> Tensor:
    return (x + x.mT) / 2


def _trace(x: Tensor) -> Tensor:
    return x.diagonal(dim1=1, dim2=2).sum(1)


def _normalized(x: Tensor) -> Tensor:
    return _symmetric(x) / _trace(x)[:, None, None]


def _composed(values: Tensor, vectors: Tensor) -> Tensor:
    composed: Tensor = (vectors * values[:, None]) @ vectors.mT
    return composed


class Spectraplex(Domain):
    """Real symmetric `order` × `order` matrices, positive and of trace 1.

    The margin is the smallest eigenvalue.
    """

    def __init__(self, order: int) -> None:
        require_count("order", order, least=2)
        self.shape = (int(order), int(order))

    def __repr__(self) -> str:
        return f"Spectraplex({self.shape[0]})"

    def contains(self, particles: Tensor) -> Tensor:
        positive: Tensor = torch.linalg.cholesky_ex(particles).info == 0
        symmetric = (particles == particles.mT).flatten(1).all(1)
        return positive & symmetric & ((_trace(particles) - 1).abs() < SUM_TOLERANCE)

    def margin(self, particles: Tensor) -> Tensor:
        least: Tensor = torch.linalg.eigvalsh(particles)[:, 0]
        return least

    def _center(self, device: torch.device) -> Tensor:
        return torch.eye(self.shape[0], dtype=torch.float64, device=device) / self.shape[0]

    def _uniform(self, count: int, normal: Normal) -> Tensor:
        factor = normal((count, self.shape[0], self.shape[0] + 1))
        return _normalized(factor @ factor.mT)

    def _mirror(self, x: Tensor, normal: Normal) -> tuple[Tensor, Tensor]:
        """In X's eigenbasis, the Hessian multiplies entry i, j by (log σᵢ − log σⱼ)/(σᵢ − σⱼ)."""
        values, vectors = torch.linalg.eigh(x)
        values = values.clamp(min=_LEAST_EIGENVALUE)
        logs = values.log()
        gap = logs[:, :, None] - logs[:, None]
        weights = torch.where(gap == 0, 1, gap / gap.expm1()) / values[:, None]
        noise = vectors @ (weights.sqrt() * _symmetric(normal(x.shape))) @ vectors.mT
        return _composed(logs, vectors), noise

    def _unmirror(self, y: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(_symmetric(y))
        return _normalized(_composed((values - values[:, -1:]).exp(), vectors))

    def _project(self, x: Tensor) -> Tensor:
        values, vectors = torch.linalg.eigh(_symmetric(x))
        return _normalized(_composed(nearest_probabilities(values), vectors))

    def _stable_step(self, x: Tensor, push: Tensor, heat: float, normal: Normal) -> Tensor:
        """X is GGᵀ, for an n × (n + 1) matrix G of norm 1. With n + 1 columns a Wishart's density is flat.

        Entry i, j moves by the arithmetic mean of σᵢ and σⱼ times the force, where the mirror map has their
        logarithmic mean. The minimiser is the same.
        """
        values, vectors = torch.linalg.eigh(_symmetric(push))
        gains = growth(values - (push * x).sum((1, 2))[:, None])
        moved = _composed(gains.sqrt(), vectors) @ torch.linalg.cholesky_ex(x).L
        factor = math.sqrt(heat / 2) * normal((len(x), self.shape[0], self.shape[0] + 1))
        factor[:, :, :-1] += moved / moved.square().sum((1, 2), keepdim=True).sqrt()
        return _normalized(factor @ factor.mT)
